/* tests/simulation/kernel.c: the system calls of the library, answered from the simulated world.
 *
 * The linker routes them here (--wrap). Descriptors are numbered far above any real one, so a call
 * that the library starts to make, and that is not listed, fails at once with EBADF. */
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "tests/simulation/world.h"

#define FIRST_DESCRIPTOR (1 << 28)
#define DESCRIPTORS_MAX 1024

static struct descriptor {
    struct file *file;
    const struct process *owner;
} descriptors[DESCRIPTORS_MAX];

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
__typeof__(malloc) __real_malloc;
__typeof__(calloc) __real_calloc;
__typeof__(realloc) __real_realloc;
__typeof__(free) __real_free;
__typeof__(mmap) __real_mmap;
__typeof__(madvise) __real_madvise;
extern char __data_start[], _end[];

/* ---- Memory -------------------------------------------------------------------------------- */

void *world_allocate(size_t bytes)
{
    return __real_calloc(1, bytes);
}

void world_free(void *memory)
{
    __real_free(memory);
}

void *__wrap_realloc(void *memory, size_t bytes)
{
    world.current->allocations += !memory;
    return __real_realloc(memory, bytes);
}

void *__wrap_reallocarray(void *memory, size_t count, size_t bytes)
{
    return __wrap_realloc(memory, count * bytes);
}

void *__wrap_malloc(size_t bytes)
{
    world.current->allocations++;
    return __real_malloc(bytes);
}

void *__wrap_calloc(size_t count, size_t bytes)
{
    world.current->allocations++;
    return __real_calloc(count, bytes);
}

char *__wrap_strdup(const char *text)
{
    return memcpy(__wrap_malloc(strlen(text) + 1), text, strlen(text) + 1);
}

void __wrap_free(void *memory)
{
    world.current->allocations -= memory != NULL;
    __real_free(memory);
}

/* Every process sees a broker's memory at the broker's own address. The library reserves room for a
 * pool before it maps it there, so that reservation is answered with the pool. */
void *__wrap_mmap(void *address, size_t bytes, int protection, int flags, int fd, off_t offset)
{
    if (protection == PROT_NONE)
        return world.current->dialled->pool;
    return fd < 0 ? __real_mmap(address, bytes, protection, flags, fd, offset)
                  : descriptor_file(fd)->memory + offset;
}

int __wrap_munmap(void *address, size_t bytes)
{
    (void)address, (void)bytes;
    return 0;
}

int __wrap_madvise(void *address, size_t bytes, int advice)
{
    return advice == MADV_DONTNEED ? __real_madvise(address, bytes, advice) : 0;
}

/* ---- Descriptors --------------------------------------------------------------------------- */

int descriptor_open(struct file *file)
{
    for (int i = 0; i < DESCRIPTORS_MAX; i++)
        if (!descriptors[i].file) {
            descriptors[i] = (struct descriptor){file, world.current};
            return FIRST_DESCRIPTOR + i;
        }
    violation("it is out of descriptors");
}

struct file *descriptor_file(int fd)
{
    unsigned index = (unsigned)fd - FIRST_DESCRIPTOR;
    if (index >= DESCRIPTORS_MAX || descriptors[index].owner != world.current)
        violation("it uses a descriptor that it does not have");
    return descriptors[index].file;
}

static void descriptor_close(struct descriptor *descriptor)
{
    if (descriptor->file->is_socket && descriptor->file->connection)
        connection_hang_up(descriptor->file->connection);
    *descriptor = (struct descriptor){0};
}

unsigned descriptors_close_all(const struct process *process)
{
    unsigned count = 0;
    for (int i = 0; i < DESCRIPTORS_MAX; i++)
        if (descriptors[i].owner == process) {
            descriptor_close(&descriptors[i]);
            count++;
        }
    return count;
}

int __wrap_close(int fd)
{
    descriptor_file(fd);
    descriptor_close(&descriptors[fd - FIRST_DESCRIPTOR]);
    return 0;
}

static int refuse(int code)
{
    errno = code;
    return -1;
}

/* ---- Sockets and eventfds ------------------------------------------------------------------ */

int __wrap_socket(int domain, int type, int protocol)
{
    (void)domain, (void)type, (void)protocol;
    struct file *file = world_allocate(sizeof *file);
    file->is_socket = true;
    return descriptor_open(file);
}

int __wrap_connect(int fd, const struct sockaddr_un *address, socklen_t bytes)
{
    (void)bytes;
    struct file *socket = descriptor_file(fd);
    if (!(socket->connection = connection_open(address->sun_path, socket)))
        return refuse(ECONNREFUSED);
    world.current->dialled = socket->connection->host;
    return 0;
}

ssize_t __wrap_send(int fd, const void *packet, size_t bytes, int flags)
{
    (void)flags;
    struct connection *connection = descriptor_file(fd)->connection;
    if (connection->is_cut_off)
        return refuse(EPIPE);
    connection_request(connection, packet, bytes);
    return (ssize_t)bytes;
}

ssize_t __wrap_sendmsg(int fd, const struct msghdr *header, int flags)
{
    static char packet[sizeof(struct request) + WIRE_TAIL_MAX];
    size_t bytes = 0;
    for (size_t i = 0; i < header->msg_iovlen; bytes += header->msg_iov[i++].iov_len)
        if (header->msg_iov[i].iov_len)
            memcpy(packet + bytes, header->msg_iov[i].iov_base, header->msg_iov[i].iov_len);
    return __wrap_send(fd, packet, bytes, flags);
}

ssize_t __wrap_recvmsg(int fd, struct msghdr *header, int flags)
{
    (void)flags;
    struct connection *connection = descriptor_file(fd)->connection;
    struct list *node = list_pop(&connection->responses);
    if (!node)
        return connection->is_cut_off ? 0 : refuse(EAGAIN);
    struct packet *packet = owner_of(node, struct packet, node);
    size_t bytes = packet->bytes, count = 0;
    memcpy(header->msg_iov->iov_base, packet->data, bytes);

    struct cmsghdr *rights = header->msg_control;
    for (; count < WIRE_FDS_MAX && packet->files[count]; count++)
        memcpy(CMSG_DATA(rights) + count * sizeof(int),
               &(int){descriptor_open(packet->files[count])}, sizeof(int));
    rights->cmsg_len = CMSG_LEN(count * sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    header->msg_controllen = count ? rights->cmsg_len : 0;
    header->msg_flags = 0;
    world_free(packet);
    return (ssize_t)bytes;
}

void file_ring(struct file *file)
{
    if (file->count++ == 0 && file->connection)
        connection_kick(file->connection);
    process_wake(file->poller);
}

int __wrap_eventfd_write(int fd, eventfd_t value)
{
    (void)value;
    file_ring(descriptor_file(fd));
    return 0;
}

int __wrap_eventfd_read(int fd, eventfd_t *value)
{
    struct file *file = descriptor_file(fd);
    *value = file->count;
    file->count = 0;
    return *value ? 0 : refuse(EAGAIN);
}

static int look(struct pollfd *fds, nfds_t count, struct process *poller)
{
    int ready = 0;
    for (struct pollfd *fd = fds; fd < fds + count; fd++) {
        struct file *file = descriptor_file(fd->fd);
        bool has_input =
            file->is_socket ? !list_is_empty(&file->connection->responses) : file->count;
        fd->revents = (short)((has_input ? fd->events & POLLIN : 0) |
                              (file->is_socket && file->connection->is_cut_off ? POLLHUP : 0));
        file->poller = poller;
        ready += fd->revents != 0;
    }
    return ready;
}

/* ---- Time and threads ---------------------------------------------------------------------- */

int __wrap_ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout, const void *mask)
{
    (void)mask;
    int64_t until =
        timeout ? world.now + timeout->tv_sec * SECOND + timeout->tv_nsec : FERRY_FOREVER;
    world.current->is_polling = true;
    while (!look(fds, count, world.current) && world.now < until)
        gpu_sleep_until(until);
    world.current->is_polling = false;
    return look(fds, count, NULL);
}

int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
    (void)clock;
    *time = (struct timespec){world.now / SECOND, world.now % SECOND};
    return 0;
}

int __wrap_sched_yield(void)
{
    process_sleep_until(world.now + 5 * MICROSECOND);
    return 0;
}

/* A process has one thread, but the library's static data is common to all of them. */
static bool is_static(const void *lock)
{
    return (const char *)lock >= __data_start && (const char *)lock < _end;
}

int __wrap_pthread_mutex_lock(pthread_mutex_t *lock)
{
    if (!is_static(lock) && !world.current->locks_held)
        gpu_catch_up();
    world.current->locks_held += is_static(lock);
    return 0;
}

int __wrap_pthread_cond_clockwait(pthread_cond_t *condition, pthread_mutex_t *lock, clockid_t clock,
                                  const struct timespec *until)
{
    (void)condition, (void)lock, (void)clock;
    gpu_sleep_until(until->tv_sec * SECOND + until->tv_nsec);
    return 0;
}

int __wrap_pthread_mutex_unlock(pthread_mutex_t *lock)
{
    world.current->locks_held -= is_static(lock);
    return 0;
}

int __wrap_pthread_once(pthread_once_t *once, void (*initialize)(void))
{
    world.current->locks_held++;
    if ((*once)++ == PTHREAD_ONCE_INIT)
        initialize();
    world.current->locks_held--;
    return 0;
}
// NOLINTEND(bugprone-reserved-identifier)
