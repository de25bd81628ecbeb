/* client/core/client.c: connecting, surviving a fork, and saying goodbye. */
#include "client/core/client.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "client/core/copy_threads.h"
#include "client/core/port.h"
#include "client/gpu/gpu.h"
#include "common/text.h"

#define HUGE_PAGE_BYTES (UINT64_C(2) << 20)
#define GPU_SENDS_PATIENCE 60.0 /* seconds */

const char *ferry_version(void)
{
    return FERRY_VERSION;
}

int options_convert(void *options, size_t size, const void *given)
{
    size_t given_size = *(const size_t *)given;
    memset(options, 0, size);
    if (given_size < sizeof(size_t) || given_size > 4096)
        return fail(-EINVAL, "a struct's `size` is %zu: set it to the struct's sizeof", given_size);
    for (size_t i = size; i < given_size; i++)
        if (((const char *)given)[i])
            return fail(-EINVAL, "an option is set that libtensorferry " FERRY_VERSION
                                 " does not have: upgrade the library");
    memcpy(options, given, given_size < size ? given_size : size);
    return 0;
}

int client_fail(ferry_client *client)
{
    if (client->is_forked)
        return fail(-ECHILD,
                    "this client belongs to the process that forked this one: connect anew");
    return fail(-ECONNRESET,
                "the broker at %s has gone, and its messages with it: connect anew once it is back",
                client->socket_path);
}

void client_kick(ferry_client *client)
{
    eventfd_write(client->kick_fd, 1);
}

/* ---- Pools ---- */

int client_pool_on(ferry_client *client, ferry_device device)
{
    if (device == FERRY_HOST)
        return POOL_HOST;
    if (device < 0)
        return fail(-EINVAL, "%d is not a device: use FERRY_HOST or FERRY_CUDA(n)", device);
    if (client->pool_count == 1)
        return fail(-ENODEV,
                    "the broker has no GPU pool: use the host pool, or give ferryd a [pool.gpu%d] "
                    "section with device = cuda:%d",
                    device - 1, device - 1);
    return gpu_pool_on(client, device);
}

int ferry_pool_size(ferry_client *client, ferry_device device, uint64_t *bytes)
{
    int pool = client->is_forked ? client_fail(client) : client_pool_on(client, device);
    if (pool < 0)
        return pool;
    *bytes = client->pools[pool].bytes;
    return 0;
}

int client_map(ferry_client *client, pool_address address, uint64_t bytes, bool writable,
               int64_t deadline, void **memory, ferry_device *device)
{
    unsigned pool = address_pool(address);
    if (pool >= client->pool_count ||
        !span_fits(address_offset(address), bytes, client->pools[pool].bytes))
        return fail(-EPROTO, "a message points outside the pools: its sender is at fault");
    if (pool != POOL_HOST)
        return gpu_map(client, address, bytes, writable, deadline, memory, device);
    *memory = (writable ? client->host_writable : client->host_readable) + address;
    *device = FERRY_HOST;
    return 0;
}

static uint64_t host_alignment(const ferry_client *client)
{
    uint64_t page_bytes = client->pools[POOL_HOST].page_bytes;
    return page_bytes > HUGE_PAGE_BYTES ? page_bytes : HUGE_PAGE_BYTES;
}

static size_t host_mapping_bytes(const ferry_client *client)
{
    return align_up(client->pools[POOL_HOST].bytes, host_alignment(client));
}

/* The kernel uses the pool's huge pages only in an aligned mapping, and does not align one itself.
 */
static char *map_host_pool(ferry_client *client, int protection)
{
    size_t bytes = host_mapping_bytes(client), slack = host_alignment(client);
    char *room =
        mmap(NULL, bytes + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED)
        return NULL;
    size_t before = align_up((uintptr_t)room, slack) - (uintptr_t)room;
    if (mmap(room + before, bytes, protection, MAP_SHARED | MAP_FIXED, client->host_fd, 0) ==
        MAP_FAILED) {
        munmap(room, bytes + slack);
        return NULL;
    }
    if (before)
        munmap(room, before);
    munmap(room + before + bytes, slack - before);
    /* A core dump would commit and write all of it. */
    madvise(room + before, bytes, MADV_DONTDUMP);
    return room + before;
}

/* ---- Fork ---- */

static pthread_mutex_t everyone_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list everyone = {&everyone, &everyone};

static void close_descriptors(ferry_client *client)
{
    int *fds[] = {&client->socket, &client->kick_fd, &client->host_fd, &client->cells.fd};
    for (size_t i = 0; i < sizeof fds / sizeof *fds; i++)
        close_fd(fds[i]);
}

static void before_fork(void)
{
    pthread_mutex_lock(&everyone_lock);
    list_each (node, &everyone)
        client_lock(owner_of(node, ferry_client, everywhere));
}

static void after_fork(void)
{
    list_each (node, &everyone)
        pthread_mutex_unlock(&owner_of(node, ferry_client, everywhere)->lock);
    pthread_mutex_unlock(&everyone_lock);
}

/* A child's write to a view that it inherited is its own, as with any other memory. */
static void make_host_pool_private(ferry_client *client)
{
    char *pool = client->host_writable;
    size_t bytes = host_mapping_bytes(client);
    if (mmap(pool, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
             client->host_fd, 0) == MAP_FAILED) /* strict overcommit; the old one may be gone */
        (void)mmap(pool, bytes, PROT_READ, MAP_SHARED | MAP_FIXED, client->host_fd, 0);
    madvise(pool, bytes, MADV_DONTDUMP);
}

/* The child keeps the mappings, so its views stay readable, and releases nothing. Without the
 * descriptors it can neither hide its parent's death nor take its wake-ups. */
static void after_fork_in_child(void)
{
    list_each (node, &everyone) {
        ferry_client *client = owner_of(node, ferry_client, everywhere);
        client->is_forked = true;
        if (client->host_writable && client->host_fd >= 0)
            make_host_pool_private(client);
        close_descriptors(client);
        list_each (port, &client->ports)
            port_close_descriptors(owner_of(port, struct port, node));
    }
    gpu_forsake_parent();
    after_fork();
}

static void watch_for_forks(void)
{
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

/* ---- Leaving ---- */

static void client_destroy(ferry_client *client)
{
    ports_destroy(client);
    gpu_destroy(client->gpu);
    copiers_destroy(client->copiers);
    message_free_spares(client);
    heap_destroy(&client->heap);
    if (client->page)
        atomic_store(&client->page->said_goodbye, 1);

    pthread_mutex_lock(&everyone_lock);
    list_remove(&client->everywhere);
    if (client->socket >= 0)
        shutdown(client->socket, SHUT_RDWR); /* a child from vfork() may have a copy for a moment */
    close_descriptors(client);
    pthread_mutex_unlock(&everyone_lock);

    if (client->host_writable)
        munmap(client->host_writable, host_mapping_bytes(client));
    if (client->host_readable)
        munmap(client->host_readable, host_mapping_bytes(client));
    cells_unmap(&client->cells);
    pthread_cond_destroy(&client->progress);
    pthread_mutex_destroy(&client->lock);
    free((void *)client->faulted_in);
    free(client->socket_path);
    free(client->inbox);
    free(client);
}

void client_unlock(ferry_client *client)
{
    bool is_last = client->references == 0;
    pthread_mutex_unlock(&client->lock);
    if (is_last)
        client_destroy(client);
}

void ferry_disconnect(ferry_client *client)
{
    if (!client || client->is_forked)
        return;
    client_lock(client);
    /* The process may exit next, and a send that has succeeded should not be lost to that. */
    int64_t deadline = ferry_deadline(GPU_SENDS_PATIENCE);
    while (client->gpu_sends && !client_is_lost(client) && clock_now() < deadline)
        client_await_progress(client, deadline);
    list_each (node, &client->ports)
        port_close(owner_of(node, struct port, node));
    client->references--;
    client_unlock(client);
}

/* ---- Connecting ---- */

static int explain_refusal(const char *path, int code)
{
    if (code == ENOENT || code == ECONNREFUSED || code == ENOTDIR)
        return fail(-code,
                    "no broker is listening at %s: start `ferryd`, wrap the job in `ferry run -- "
                    "COMMAND`, or point FERRY_SOCKET at a running one",
                    path);
    if (code == EACCES)
        return fail(-code,
                    "this user may not use the broker at %s: ask for access in its "
                    "[namespace] section, or start a ferryd of your own",
                    path);
    if (code == EAGAIN)
        return fail(-ETIMEDOUT, "the broker at %s is not accepting clients: is it stopped?", path);
    return fail(-code, "cannot connect to the broker at %s: %s", path, strerror(code));
}

static int dial(ferry_client *client, bool is_named, int64_t deadline)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *path = client->socket_path;
    if (strlen(path) >= sizeof address.sun_path)
        return fail(-ENAMETOOLONG, "the socket's path %s is too long: the limit is %zu bytes", path,
                    sizeof address.sun_path - 1);
    memcpy(address.sun_path, path, strlen(path));

    pthread_mutex_lock(&everyone_lock);
    list_append(&everyone, &client->everywhere);
    client->socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int code = errno;
    pthread_mutex_unlock(&everyone_lock);
    if (client->socket < 0)
        return explain_refusal(path, code);

    deadline = deadline_with_grace(deadline);
    while (connect(client->socket, (struct sockaddr *)&address, sizeof address) < 0) {
        if (errno != EAGAIN || clock_now() >= deadline)
            return explain_refusal(path, errno);
        poll(NULL, 0, 1); /* its backlog is full */
    }
    /* Anybody could have made the default folder. */
    struct ucred broker;
    socklen_t bytes = sizeof broker;
    if (!is_named && getsockopt(client->socket, SOL_SOCKET, SO_PEERCRED, &broker, &bytes) == 0 &&
        broker.uid != geteuid())
        return fail(-EPERM,
                    "the broker at %s runs as another user (%u): name it in FERRY_SOCKET "
                    "if you trust it",
                    path, broker.uid);
    return 0;
}

static const char *setting(const char *given, const char *variable, const char *otherwise)
{
    const char *value = given && *given ? given : variable ? getenv(variable) : NULL;
    return value && *value ? value : otherwise;
}

static int say_hello(ferry_client *client, const ferry_options *options, int64_t deadline)
{
    const char *name = setting(options->name, NULL, program_invocation_short_name);
    const char *space = setting(options->namespace_name, "FERRY_NAMESPACE", "default");
    if (strlen(name) > FERRY_NAME_MAX || strlen(space) > FERRY_NAME_MAX ||
        (options->name && !text_is_utf8(name, strlen(name))))
        return fail(-EINVAL, "the names of clients and namespaces are UTF-8, of at most %d bytes",
                    FERRY_NAME_MAX);
    char names[2 * FERRY_NAME_MAX + 2];
    struct welcome welcome;
    struct call call = {.request = {.type = REQUEST_HELLO, .hello.version = WIRE_VERSION},
                        .tail = names,
                        .tail_bytes =
                            (size_t)snprintf(names, sizeof names, "%s%c%s", name, 0, space) + 1,
                        .answer = &welcome,
                        .answer_capacity = sizeof welcome};
    int code = rpc(client, &call, deadline);
    if (code)
        return code;
    client->cells.fd = call.fds[0];
    client->host_fd = call.fds[1];
    client->kick_fd = call.fds[2];
    if (call.answer_bytes != sizeof welcome || client->kick_fd < 0 || !welcome.pool_count ||
        welcome.pool_count > POOLS_MAX)
        return fail(-EPROTO, "%s is not the socket of a ferryd of this version",
                    client->socket_path);

    memcpy(client->pools, welcome.pools, sizeof client->pools);
    client->pool_count = welcome.pool_count;
    client->namespace_page = cells_at(&client->cells, 0);
    client->page = cells_at(&client->cells, welcome.cell);
    client->host_writable = map_host_pool(client, PROT_READ | PROT_WRITE);
    client->host_readable = map_host_pool(client, PROT_READ);
    client->faulted_in = calloc(host_mapping_bytes(client) / FAULT_IN_BYTES / 64 + 1, 8);
    if (!client->namespace_page || !client->page || !client->host_writable ||
        !client->host_readable || !client->faulted_in)
        return fail(-ENOMEM,
                    "cannot map the broker's pool of %s twice: raise this process's limit "
                    "of address space (ulimit -v)",
                    size_text(welcome.pools[POOL_HOST].bytes).text);
    return 0;
}

/* One that client_destroy() can take apart, or NULL. */
static ferry_client *client_new(const ferry_options *options, const char *socket_path)
{
    ferry_client *client = calloc(1, sizeof *client);
    if (!client)
        return NULL;
    client->socket_path = strdup(socket_path);
    client->inbox = malloc(sizeof(struct response) + WIRE_TAIL_MAX);
    client->socket = client->kick_fd = client->host_fd = client->cells.fd = -1;
    client->spin_ns = options->spin_ns;
    client->flags = options->flags;
    client->copy_threads = options->copy_threads ? options->copy_threads : 1;
    client->references = 1;
    pthread_mutex_init(&client->lock, NULL);
    pthread_cond_init(&client->progress, NULL);
    heap_init(&client->heap);
    list_init(&client->ports);
    list_init(&client->lenders);
    list_init(&client->spare_drafts);
    list_init(&client->spare_received);
    list_init(&client->spare_tickets);
    list_init(&client->calls);
    if (client->socket_path && client->inbox)
        return client;
    client_destroy(client);
    return NULL;
}

int ferry_connect(const ferry_options *options, int64_t deadline, ferry_client **client)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_for_forks);
    ferry_options chosen;
    int code = options_copy_in(&chosen, sizeof chosen, options);
    if (code)
        return code;
    if (chosen.copy_threads > COPY_THREADS_MAX)
        return fail(-EINVAL, "copy_threads is %u, and may be at most %d", chosen.copy_threads,
                    COPY_THREADS_MAX);

    char usual[4096];
    wire_default_socket(usual, sizeof usual);
    const char *named = setting(chosen.socket, "FERRY_SOCKET", NULL);
    ferry_client *made = client_new(&chosen, named ? named : usual);
    if (!made)
        return fail_out_of_memory();
    if ((code = dial(made, named, deadline)) || (code = say_hello(made, &chosen, deadline)))
        client_destroy(made);
    else
        *client = made;
    return code;
}
