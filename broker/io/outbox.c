/* broker/io/outbox.c: see outbox.h. A letter to a client that has hung up counts as sent. */
#include "broker/io/outbox.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>
#include <utlist.h>

#define UNREAD_BYTES_MAX 65536 /* as the kernel counts them: some 80 small responses */

/* A letter with its own copies of the tail and the descriptors. */
struct parcel {
    struct parcel *prev, *next;
    struct letter letter;
    char tail[];
};

static struct letter lacking_descriptors(const struct letter *letter)
{
    static const char sentence[] =
        "the broker has run out of file descriptors; raise its ulimit -n, or LimitNOFILE";
    return (struct letter){
        .response = {.id = letter->response.id, .type = letter->response.type, .status = -EMFILE},
        .tail = sentence,
        .tail_bytes = sizeof sentence};
}

static int transmit(int socket, const struct letter *letter)
{
    struct iovec parts[] = {{(void *)&letter->response, sizeof letter->response},
                            {(void *)letter->tail, letter->tail_bytes}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof letter->fds)] = {0};
    size_t fd_bytes = letter->fd_count * sizeof(int);
    if (fd_bytes) {
        message.msg_control = control;
        message.msg_controllen = CMSG_SPACE(fd_bytes);
        struct cmsghdr *header = (struct cmsghdr *)control;
        header->cmsg_len = CMSG_LEN(fd_bytes);
        header->cmsg_level = SOL_SOCKET;
        header->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(header), letter->fds, fd_bytes);
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? -errno : 0;
}

/* False if it has to wait. */
static bool deliver(int socket, const struct letter *letter)
{
    int rc = transmit(socket, letter);
    if (rc == -ETOOMANYREFS) {
        struct letter refusal = lacking_descriptors(letter);
        rc = transmit(socket, &refusal);
    }
    return rc != -EAGAIN && rc != -ENOBUFS && rc != -ENOMEM;
}

static void close_descriptors(const struct letter *letter)
{
    for (size_t i = 0; i < letter->fd_count; i++)
        close(letter->fds[i]);
}

/* The letter with descriptors of its own, or else one that says why it has none. */
static struct letter duplicate(const struct letter *letter)
{
    struct letter copy = *letter;
    for (copy.fd_count = 0; copy.fd_count < letter->fd_count; copy.fd_count++) {
        copy.fds[copy.fd_count] = fcntl(letter->fds[copy.fd_count], F_DUPFD_CLOEXEC, 0);
        if (copy.fds[copy.fd_count] < 0) {
            close_descriptors(&copy);
            return lacking_descriptors(letter);
        }
    }
    return copy;
}

bool outbox_send(struct outbox *outbox, const struct letter *letter)
{
    if (!outbox->waiting && deliver(outbox->socket, letter))
        return true;
    if (outbox->bytes > OUTBOX_BYTES_MAX || outbox->fd_count + letter->fd_count > OUTBOX_FDS_MAX)
        return false;
    struct letter copy = duplicate(letter);
    struct parcel *parcel = malloc(sizeof *parcel + copy.tail_bytes);
    if (!parcel) {
        close_descriptors(&copy);
        return false;
    }
    if (copy.tail_bytes)
        memcpy(parcel->tail, copy.tail, copy.tail_bytes);
    parcel->letter = copy;
    parcel->letter.tail = parcel->tail;
    DL_APPEND(outbox->waiting, parcel);
    outbox->bytes += sizeof *parcel + copy.tail_bytes;
    outbox->fd_count += copy.fd_count;
    return true;
}

static void drop_first(struct outbox *outbox)
{
    struct parcel *parcel = outbox->waiting;
    DL_DELETE(outbox->waiting, parcel);
    outbox->bytes -= sizeof *parcel + parcel->letter.tail_bytes;
    outbox->fd_count -= parcel->letter.fd_count;
    close_descriptors(&parcel->letter);
    free(parcel);
}

void outbox_flush(struct outbox *outbox)
{
    while (outbox->waiting && deliver(outbox->socket, &outbox->waiting->letter))
        drop_first(outbox);
}

void outbox_clear(struct outbox *outbox)
{
    while (outbox->waiting)
        drop_first(outbox);
}

bool outbox_is_behind(const struct outbox *outbox)
{
    int unread = 0;
    ioctl(outbox->socket, SIOCOUTQ, &unread);
    return outbox->waiting || unread > UNREAD_BYTES_MAX;
}
