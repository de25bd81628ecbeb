/* broker/io/clients.c: see clients.h.
 *
 * A connection is freed only from the loop's own callbacks, never inside an action of the core. A
 * client is gone at its hang-up or at its process's exit, whichever comes first: a forked child may
 * hold the socket open. Only one that has used a GPU must have exited. */
#include "broker/io/clients.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>
#include <utlist.h>

#include "broker/io/listener.h"
#include "broker/io/log.h"
#include "broker/io/outbox.h"
#include "broker/io/tenant.h"
#include "common/text.h"

#ifndef SO_PEERPIDFD
#define SO_PEERPIDFD 77 /* Linux 6.5 */
#endif

#define HANG_UP (POLLHUP | POLLRDHUP | POLLERR)
#define EXIT_GRACE_NS INT64_C(30000000000) /* stands in for an exit that cannot be watched */

struct connection {
    struct clients *clients;
    struct connection *prev, *next;
    struct ucred peer;
    struct outbox outbox;
    int process, kick; /* a pidfd and an eventfd, or -1 */
    struct watch *socket_watch, *process_watch, *kick_watch;
    struct timer *timer; /* for the hello, or for the grace after a hang-up */
    struct tenant *tenant;
    struct client *client; /* NULL until the hello */
    bool is_muted;         /* it is neither read nor answered any more */
};

struct clients {
    struct loop *loop;
    struct listener *listener;
    struct tenant *tenants;
    struct connection *ungreeted, *attached;
    struct {
        struct request request;
        char tail[WIRE_TAIL_MAX];
    } packet;
};

static void close_if_open(int fd)
{
    if (fd >= 0)
        close(fd);
}

static void forget(void *context)
{
    struct connection *connection = context;
    struct connection **list =
        connection->client ? &connection->clients->attached : &connection->clients->ungreeted;
    DL_DELETE(*list, connection);
    connection->is_muted = true;
    if (connection->client)
        core_client_gone(connection->client);
    loop_unwatch(connection->socket_watch);
    loop_unwatch(connection->process_watch);
    loop_unwatch(connection->kick_watch);
    loop_timer_free(connection->timer);
    outbox_clear(&connection->outbox);
    close(connection->outbox.socket);
    close_if_open(connection->process);
    close_if_open(connection->kick);
    free(connection);
}

static void mute(struct connection *connection)
{
    connection->is_muted = true;
    outbox_clear(&connection->outbox);
}

/* Only our direction is shut, so that the client's own hang-up can still be told from it. */
void clients_expel(void *context, const char *reason)
{
    struct connection *connection = context;
    if (connection->is_muted)
        return;
    log_warning("expelled the client with pid %d of user %u: %s", connection->peer.pid,
                connection->peer.uid, reason);
    mute(connection);
    shutdown(connection->outbox.socket, SHUT_WR);
    loop_rewatch(connection->socket_watch, POLLRDHUP);
    loop_unwatch(connection->kick_watch);
    connection->kick_watch = NULL;
}

static void watch_socket(struct connection *connection)
{
    if (!connection->is_muted)
        loop_rewatch(connection->socket_watch,
                     POLLRDHUP | (connection->outbox.waiting ? POLLOUT : POLLIN));
}

static void post(struct connection *connection, const struct letter *letter)
{
    if (!connection->is_muted && !outbox_send(&connection->outbox, letter))
        clients_expel(connection, "it does not read its responses");
    watch_socket(connection);
}

void clients_respond(void *context, const struct response *response, const void *tail,
                     size_t tail_bytes, int fd)
{
    post(context, &(struct letter){*response, tail, tail_bytes, {fd}, fd >= 0});
}

static void refuse(struct connection *connection, uint32_t id, uint32_t type, int status,
                   const char *reason)
{
    clients_respond(connection, &(struct response){.id = id, .type = type, .status = status},
                    reason, strlen(reason) + 1, -1);
}

static const char *explain_shortage(int rc, char *reason, size_t capacity)
{
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    if (rc == -EMFILE)
        snprintf(reason, capacity,
                 "the broker has used all of its %lu file descriptors; raise its ulimit -n, or "
                 "LimitNOFILE",
                 files.rlim_cur);
    else
        snprintf(reason, capacity, "the broker is short of resources (%s)", strerror(-rc));
    return reason;
}

void clients_respond_document(void *context, const struct response *response, const char *document,
                              size_t bytes)
{
    struct connection *connection = context;
    /* An unread document stays in the broker's memory. */
    if (outbox_is_behind(&connection->outbox)) {
        refuse(connection, response->id, response->type, -ENOBUFS,
               "this client has too many unread responses; ask again");
        return;
    }
    char reason[NOTICE_BYTES];
    int fd = host_memfd_create("ferry-document", bytes, 0), rc = fd;
    if (fd >= 0 && pwrite(fd, document, bytes, 0) != (ssize_t)bytes)
        rc = -ENOMEM;
    if (rc < 0)
        refuse(connection, response->id, response->type, rc,
               explain_shortage(rc, reason, sizeof reason));
    else
        clients_respond(connection, response, NULL, 0, fd);
    close_if_open(fd);
}

int clients_bell_open(void *context)
{
    (void)context;
    int bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return bell < 0 ? -errno : bell;
}

/* Clients share a bell's flags and counter, and one that is blocking and full would stop us. */
void clients_bell_ring(void *context, int bell)
{
    (void)context;
    if (poll(&(struct pollfd){.fd = bell, .events = POLLOUT}, 1, 0) != 0)
        eventfd_write(bell, 1);
}

void clients_bell_close(void *context, int bell)
{
    (void)context;
    close(bell);
}

static void on_kick(void *context, short events)
{
    (void)events;
    struct connection *connection = context;
    eventfd_t kicks;
    struct iovec into = {&kicks, sizeof kicks};
    if (preadv2(connection->kick, &into, 1, -1, RWF_NOWAIT) < 0 && errno != EAGAIN)
        eventfd_read(connection->kick, &kicks);
    core_client_kicked(connection->client);
}

static void on_process_exit(void *context, short events)
{
    (void)events;
    forget(context);
}

static void on_hang_up(struct connection *connection)
{
    if (!connection->client || !core_client_awaits_exit(connection->client)) {
        forget(connection);
        return;
    }
    mute(connection);
    loop_unwatch(connection->socket_watch);
    connection->socket_watch = NULL;
    if (connection->process < 0) {
        log_fallback("no_pidfd",
                     "the broker cannot watch a client's process, so GPU memory is reused 30 s "
                     "after its hang-up; use Linux 6.5, or share the PID namespace with clients");
        loop_timer_set(connection->timer, loop_now(connection->clients->loop) + EXIT_GRACE_NS);
    }
}

/* A pidfd, or a negative errno. A process in another PID namespace has no number here. */
static int open_process(const struct connection *connection)
{
    int fd;
    socklen_t bytes = sizeof fd;
    if (getsockopt(connection->outbox.socket, SOL_SOCKET, SO_PEERPIDFD, &fd, &bytes) == 0)
        return fd;
    if (connection->peer.pid <= 0)
        return errno == EMFILE ? -EMFILE : -ENOSYS;
    fd = (int)syscall(SYS_pidfd_open, connection->peer.pid, 0);
    return fd < 0 ? -errno : fd;
}

static int watch_client(struct connection *connection)
{
    struct loop *loop = connection->clients->loop;
    int process = connection->process = open_process(connection);
    if (process == -EMFILE || process == -ENFILE || process == -ESRCH)
        return process;
    connection->kick = clients_bell_open(NULL);
    if (connection->kick < 0)
        return connection->kick;
    connection->kick_watch = loop_watch(loop, connection->kick, POLLIN, on_kick, connection);
    if (process >= 0)
        connection->process_watch = loop_watch(loop, process, POLLIN, on_process_exit, connection);
    return connection->kick_watch && (process < 0 || connection->process_watch) ? 0 : -ENOMEM;
}

/* The next of the NUL-terminated names in a hello, or NULL. */
static const char *take_name(const char **tail, size_t *bytes)
{
    const char *name = *tail;
    size_t length = strnlen(name, *bytes);
    if (length == *bytes || length > FERRY_NAME_MAX || !text_is_utf8(name, length))
        return NULL;
    *tail += length + 1;
    *bytes -= length + 1;
    return name;
}

static int admit(struct connection *connection, const struct request *request, const char *tail,
                 size_t tail_bytes, struct welcome *welcome, char *reason, size_t capacity)
{
    if (request->type != REQUEST_HELLO || request->hello.version != WIRE_VERSION) {
        snprintf(reason, capacity,
                 "this broker is version " FERRY_VERSION " and speaks protocol %d; use a library "
                 "and a ferryd of the same release",
                 WIRE_VERSION);
        return -EPROTO;
    }
    const char *name = take_name(&tail, &tail_bytes), *space_name = take_name(&tail, &tail_bytes);
    if (!name || !space_name) {
        snprintf(reason, capacity,
                 "the names of a client and its namespace must be UTF-8 of at most %d bytes",
                 FERRY_NAME_MAX);
        return -EINVAL;
    }
    struct tenant *tenant = connection->clients->tenants;
    while (tenant && strcasecmp(tenant->name, space_name) != 0)
        tenant = tenant->next;
    if (!tenant) {
        snprintf(reason, capacity,
                 "this broker has no namespace \"%.100s\"; correct FERRY_NAMESPACE, or add "
                 "[namespace.%.100s] to its configuration",
                 space_name, space_name);
        return -ENOENT;
    }
    if (!access_admits(&tenant->access, connection->outbox.socket)) {
        snprintf(
            reason, capacity,
            "user %u may not attach to namespace %.100s; add the user to namespace.%.100s.users",
            connection->peer.uid, tenant->name, tenant->name);
        return -EACCES;
    }
    int rc = watch_client(connection);
    if (rc < 0) {
        explain_shortage(rc, reason, capacity);
        return rc;
    }
    connection->tenant = tenant;
    connection->client = core_client_attach(tenant->space, connection, name, connection->peer.pid,
                                            welcome, reason, capacity);
    return connection->client ? 0 : -EUSERS;
}

static void greet(struct connection *connection, const struct request *request, const char *tail,
                  size_t tail_bytes)
{
    char reason[NOTICE_BYTES];
    struct welcome welcome = {0};
    int rc = admit(connection, request, tail, tail_bytes, &welcome, reason, sizeof reason);
    if (rc < 0) {
        if (rc != -ESRCH)
            log_warning("refused the client with pid %d: %s", connection->peer.pid, reason);
        refuse(connection, request->id, request->type, rc, reason);
        forget(connection);
        return;
    }
    DL_DELETE(connection->clients->ungreeted, connection);
    DL_APPEND(connection->clients->attached, connection);
    loop_timer_set(connection->timer, INT64_MAX);
    const struct tenant *tenant = connection->tenant;
    post(connection, &(struct letter){.response = {.id = request->id, .type = REQUEST_HELLO},
                                      .tail = &welcome,
                                      .tail_bytes = sizeof welcome,
                                      .fds = {tenant->cells.fd, host_pool_mapping(tenant->host)->fd,
                                              connection->kick},
                                      .fd_count = 3});
}

static void lend_segment(struct connection *connection, const struct request *request)
{
    struct response response = {.id = request->id, .type = REQUEST_SEGMENT};
    int fd = tenant_segment(connection->tenant, request->segment.pool, request->segment.index,
                            &response.segment.generation);
    char reason[NOTICE_BYTES];
    if (fd < 0)
        refuse(connection, request->id, request->type, fd,
               fd == -ENOENT ? "that segment of a GPU pool does not exist, or has no memory now"
                             : explain_shortage(fd, reason, sizeof reason));
    else
        clients_respond(connection, &response, NULL, 0, fd);
    close_if_open(fd);
}

/* One request for each turn, so that a talkative client starves nobody. */
static void read_request(struct connection *connection)
{
    struct clients *clients = connection->clients;
    const struct request *request = &clients->packet.request;
    ssize_t bytes = recv(connection->outbox.socket, &clients->packet, sizeof clients->packet,
                         MSG_DONTWAIT | MSG_TRUNC);
    if (bytes < 0)
        return;
    size_t tail_bytes = (size_t)bytes - sizeof *request;
    bool is_whole = (size_t)bytes >= sizeof *request && tail_bytes <= WIRE_TAIL_MAX;
    if (!is_whole && !connection->client)
        forget(connection);
    else if (!is_whole || (connection->client && request->type == REQUEST_HELLO))
        clients_expel(connection, "it sent a malformed request");
    else if (!connection->client)
        greet(connection, request, clients->packet.tail, tail_bytes);
    else if (request->type == REQUEST_SEGMENT)
        lend_segment(connection, request);
    else
        core_client_request(connection->client, request, clients->packet.tail, tail_bytes);
}

static void on_socket(void *context, short events)
{
    struct connection *connection = context;
    if (events & HANG_UP) {
        on_hang_up(connection);
    } else if (events & POLLOUT) {
        outbox_flush(&connection->outbox);
        watch_socket(connection);
    } else {
        read_request(connection);
    }
}

/* By user, so that one who connects and stays silent shuts out nobody else. */
static bool has_too_many_ungreeted(const struct clients *clients, uid_t user)
{
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    size_t count = 0;
    const struct connection *connection;
    DL_FOREACH (clients->ungreeted, connection)
        count += connection->peer.uid == user;
    return count > CLIENTS_UNGREETED_MAX || (user != geteuid() && count > files.rlim_cur / 4);
}

static void on_accepted(void *context, int fd)
{
    struct clients *clients = context;
    struct connection *connection = malloc(sizeof *connection);
    if (!connection) {
        close(fd);
        return;
    }
    *connection = (struct connection){
        .clients = clients,
        .outbox.socket = fd,
        .process = -1,
        .kick = -1,
        .socket_watch = loop_watch(clients->loop, fd, POLLIN | POLLRDHUP, on_socket, connection),
        .timer = loop_timer(clients->loop, forget, connection),
    };
    DL_APPEND(clients->ungreeted, connection);
    socklen_t bytes = sizeof connection->peer;
    if (!connection->socket_watch || !connection->timer ||
        getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &connection->peer, &bytes) < 0) {
        forget(connection);
    } else if (has_too_many_ungreeted(clients, connection->peer.uid)) {
        log_warning("refused a connection: too many of user %u have not said hello",
                    connection->peer.uid);
        forget(connection);
    } else {
        loop_timer_set(connection->timer, loop_now(clients->loop) + CLIENT_HELLO_TIMEOUT_NS);
    }
}

struct clients *clients_create(struct loop *loop, int fd, struct tenant *tenants)
{
    struct clients *clients = calloc(1, sizeof *clients);
    if (!clients) {
        close(fd);
        return NULL;
    }
    clients->loop = loop;
    clients->tenants = tenants;
    clients->listener = listener_create(loop, fd, on_accepted, clients);
    if (!clients->listener) {
        free(clients);
        return NULL;
    }
    return clients;
}

void clients_destroy(struct clients *clients)
{
    if (!clients)
        return;
    listener_destroy(clients->listener);
    /* All at once: nobody is to hear of the others' end, or be granted the memory that they hold.
     */
    struct connection *connection, *next;
    DL_FOREACH (clients->attached, connection) {
        mute(connection);
        shutdown(connection->outbox.socket, SHUT_RDWR);
    }
    DL_FOREACH_SAFE (clients->ungreeted, connection, next)
        forget(connection);
    DL_FOREACH_SAFE (clients->attached, connection, next)
        forget(connection);
    free(clients);
}
