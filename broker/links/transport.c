/* broker/links/transport.c: see transport.h. */
#include "broker/links/transport.h"

#include <netinet/tcp.h>
#include <poll.h>
#include <sys/param.h>
#include <unistd.h>

#include "broker/io/log.h"
#include "broker/io/loop.h"

#define OUTPUT_MAX (4 * CONTROL_BODY_MAX) /* for a peer that talks but does not listen */

static void on_ready(void *context, short events);

static struct loop *loop_of(const struct transport *transport)
{
    return transport->host->fabric.loop;
}

static void fail(void *context, const char *reason)
{
    struct transport *transport = context;
    if (transport->is_failed)
        return;
    transport->is_failed = true;
    explain(&transport->failure, 0, "%s", reason);
    loop_timer_set(transport->timer, 0);
}

static void close_socket(struct transport *transport)
{
    loop_unwatch(transport->watch);
    transport->watch = NULL;
    if (transport->fd < 0)
        return;
    /* io_uring may keep the file for a little longer, and the peer should know now. */
    shutdown(transport->fd, SHUT_RDWR);
    close(transport->fd);
    transport->fd = -1;
}

/* Each stage has a peer_timeout of its own. */
static void enter(struct transport *transport, enum transport_state state)
{
    transport->state = state;
    transport->heard_at = loop_now(loop_of(transport));
}

static void watch_socket(struct transport *transport, int fd, short events)
{
    transport->fd = fd;
    transport->watch = loop_watch(loop_of(transport), fd, events, on_ready, transport);
    if (!transport->watch)
        fail(transport, "out of memory");
}

static void say(struct transport *transport, enum control_type type, const void *body,
                size_t body_bytes, const void *tail, size_t tail_bytes)
{
    struct fifo *output = &transport->tls.output;
    if (fifo_bytes(output) > OUTPUT_MAX)
        fail(transport, "it does not read its control connection");
    else if (control_write(output, type, body, body_bytes, tail, tail_bytes) < 0)
        fail(transport, "out of memory");
    else
        loop_rewatch(transport->watch, POLLIN | POLLOUT);
}

/* ---- What the paths report ----------------------------------------------------------------- */

static void on_offer(void *context, const struct path_offer *offer, const struct region_key *keys,
                     unsigned key_count)
{
    say(context, CONTROL_OFFER, offer, sizeof *offer, keys, key_count * sizeof *keys);
}

static void on_paths_ready(void *context)
{
    struct transport *transport = context;
    struct link_host *host = transport->host;
    if (transport->is_failed)
        return;
    if (route_start(transport->route, host->detour) < 0) {
        fail(transport, "out of memory");
        return;
    }
    if (transport->has_dialled) {
        core_link_up(transport->link, transport, &transport->identity);
    } else if (!(transport->link = core_link_accept(host->core, transport, &transport->identity))) {
        fail(transport, "out of memory");
        return;
    }
    transport->state = TRANSPORT_UP;
    transport->peer->was_linked = true;
    transport->peer->last_error.text[0] = '\0';
    if (host->fabric.provider.follows_route)
        interface_of(&transport->local, transport->interface);
    log_info("link %s %s is up, on %s%s%s", transport->has_dialled ? "to" : "from",
             transport->peer->name, host->fabric.provider.name,
             *transport->interface ? " through " : "", transport->interface);
}

static int on_frame(void *context, const void *frame, size_t bytes)
{
    struct transport *transport = context;
    return transport->state == TRANSPORT_UP ? core_link_receive(transport->link, frame, bytes)
                                            : -EPROTO;
}

/* ---- Hellos -------------------------------------------------------------------------------- */

static void leave_strangers(struct transport *transport)
{
    transport->host->stranger_count -= list_is_listed(&transport->stranger);
    list_remove(&transport->stranger);
}

static void say_hello(struct transport *transport)
{
    const struct link_host *host = transport->host;
    const struct fabric *fabric = &host->fabric;
    struct remote_region *regions = calloc(fabric->region_count + 1, sizeof *regions);
    if (!regions) {
        fail(transport, "out of memory");
        return;
    }
    for (unsigned i = 0; i < fabric->region_count; i++) {
        regions[i].bytes = fabric->regions[i].bytes;
        regions[i].pool = fabric->regions[i].pool;
        memcpy(regions[i].space_name, fabric->regions[i].space_name, sizeof regions->space_name);
    }
    say(transport, CONTROL_HELLO, &host->hello, sizeof host->hello, regions,
        fabric->region_count * sizeof *regions);
    free(regions);
    leave_strangers(transport);
    enter(transport, TRANSPORT_AWAITING_HELLO);
}

/* A configured peer keeps the name that it has here. Any other goes by its own. */
static int identify(struct transport *transport, const struct hello *hello)
{
    struct peers *peers = &transport->host->peers;
    struct peer_identity *identity = &transport->identity;
    struct host_port advertised;
    struct reason ignored;
    *identity = hello->identity;
    /* Its host's name may mean nothing elsewhere, while this address is known to work. */
    if ((hello->flags & HELLO_GUESSED_ADDRESS) && !ip_is_loopback(&transport->remote) &&
        host_port_parse(identity->address, &advertised, &ignored) == 0)
        ip_format(&transport->remote, advertised.port, identity->address);
    if (transport->peer && transport->peer->is_configured)
        return 0;
    struct peer *named = peers_hold(peers, identity->name);
    if (!named)
        return -ENOMEM;
    if (transport->peer)
        transport->peer->last_error.text[0] = '\0';
    peers_release(peers, transport->peer);
    transport->peer = named;
    if (!named->is_configured)
        memcpy(named->address, identity->address, sizeof named->address);
    return 0;
}

static int open_paths(struct transport *transport, const struct control_message *message)
{
    static const struct paths_events events = {on_offer, on_paths_ready, on_frame, fail};
    struct link_host *host = transport->host;
    const struct hello *ours = &host->hello, *theirs = &message->hello;
    struct traffic *traffic = &transport->peer->traffic;
    struct paths_options agreed = {
        .fabric = &host->fabric,
        .traffic = traffic,
        .peer_name = transport->peer->name,
        .local = transport->local,
        .remote = transport->remote,
        .packet_bytes = MIN(ours->packet_bytes, theirs->packet_bytes),
        .rail_count = MIN(ours->rail_count, theirs->rail_count),
        .nic_count = MIN(ours->nic_count, theirs->nic_count),
        .remote_region_count = (unsigned)(message->tail_bytes / sizeof(struct remote_region)),
        .has_dialled = transport->has_dialled,
        .events = &events,
        .context = transport};
    hello_pair_rails(ours, theirs, agreed.rails);
    if (tls_token(&transport->tls, &agreed.token) < 0)
        return -EIO;
    agreed.stream = transport->stream = stream_create(agreed.token, agreed.packet_bytes, traffic);
    agreed.route = transport->route =
        route_create(&(struct route_options){.fabric = &host->fabric,
                                             .stream = agreed.stream,
                                             .traffic = traffic,
                                             .regions = message->tail,
                                             .region_count = agreed.remote_region_count,
                                             .is_peer_polled = theirs->flags & HELLO_POLLED,
                                             .fail = fail,
                                             .context = transport});
    return agreed.stream && agreed.route && (transport->paths = paths_create(&agreed)) ? 0
                                                                                       : -ENOMEM;
}

static int take_hello(struct transport *transport, const struct control_message *message,
                      struct reason *reason)
{
    const struct hello *ours = &transport->host->hello, *theirs = &message->hello;
    if (identify(transport, theirs) < 0)
        return explain(reason, -ENOMEM, "out of memory");
    if (strcmp(ours->provider, theirs->provider) != 0)
        return explain(reason, -EPROTO,
                       "it uses provider %s, and this broker %s; set the same fabric.provider on "
                       "both",
                       theirs->provider, ours->provider);
    enter(transport, TRANSPORT_OPENING_PATHS);
    transport->heartbeat_ns = MIN(ours->heartbeat_ns, theirs->heartbeat_ns);
    loop_timer_set(transport->timer, transport->heard_at + transport->heartbeat_ns);
    int rc = open_paths(transport, message);
    return rc < 0 ? explain(reason, rc, "cannot set the link up: %s", strerror(-rc)) : 0;
}

static int take_message(struct transport *transport, const struct control_message *message,
                        struct reason *reason)
{
    bool is_greeted = transport->state >= TRANSPORT_OPENING_PATHS;
    if (message->type == CONTROL_GOODBYE)
        return explain(reason, -ECONNRESET, "it ended the link, saying \"%s\"",
                       message->goodbye.reason);
    if (message->type == CONTROL_HELLO && !is_greeted)
        return take_hello(transport, message, reason);
    int rc = -EPROTO;
    if (message->type == CONTROL_OFFER && is_greeted)
        rc =
            paths_take_offer(transport->paths, &message->offer, message->tail, message->tail_bytes);
    if (message->type == CONTROL_HEARTBEAT && is_greeted)
        rc = stream_take_receipt(transport->stream, &message->heartbeat);
    return rc < 0 ? explain(reason, rc, "it sent a control message that makes no sense") : 0;
}

static void converse(struct transport *transport)
{
    struct tls *tls = &transport->tls;
    struct reason reason;
    int rc = tls_pump(tls, &reason);
    if (rc == 0 && tls->is_established && transport->state == TRANSPORT_SHAKING_HANDS) {
        say_hello(transport);
        rc = tls_pump(tls, &reason);
    }
    loop_rewatch(transport->watch, tls->events);
    if (rc > 0) {
        transport->heard_at = loop_now(loop_of(transport));
        transport->was_heard = true;
    }
    while (rc > 0 && !transport->is_failed) {
        struct control_message message;
        rc = control_parse(fifo_front(&tls->input), fifo_bytes(&tls->input), &message, &reason);
        if (rc > 0 && take_message(transport, &message, &reason) < 0)
            rc = -EPROTO;
        if (rc > 0)
            fifo_consume(&tls->input, (size_t)rc);
    }
    if (rc < 0)
        fail(transport, reason.text);
}

/* ---- Connecting ---------------------------------------------------------------------------- */

static void shake_hands(struct transport *transport)
{
    setsockopt(transport->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    enter(transport, TRANSPORT_SHAKING_HANDS);
    if (socket_ends(transport->fd, &transport->local, &transport->remote) < 0)
        fail(transport, "it closed the connection");
    else if (tls_start(&transport->tls, transport->host->tls, transport->fd,
                       transport->has_dialled))
        fail(transport, "out of memory");
    else if (!transport->is_failed)
        converse(transport);
}

/* `error` is what became of the address before. */
static void connect_next(struct transport *transport, int error)
{
    close_socket(transport);
    while (transport->next_address < transport->resolved.count) {
        transport->remote = transport->resolved.addresses[transport->next_address++];
        const union ip_address *address = &transport->remote;
        int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        if (fd >= 0 &&
            (connect(fd, &address->any, ip_size(address)) == 0 || errno == EINPROGRESS)) {
            enter(transport, TRANSPORT_CONNECTING);
            watch_socket(transport, fd, POLLOUT);
            return;
        }
        error = errno;
        if (fd >= 0)
            close(fd);
    }
    char text[ADDRESS_TEXT_MAX];
    struct reason reason;
    ip_format(&transport->remote, ip_port(&transport->remote), text);
    explain(&reason, 0, "cannot connect to %s: %s", text, strerror(error));
    fail(transport, reason.text);
}

static void take_addresses(struct transport *transport)
{
    struct resolved *resolved = &transport->resolved;
    if (recv(transport->fd, resolved, sizeof *resolved, MSG_DONTWAIT) != sizeof *resolved)
        return;
    if (resolved->count)
        connect_next(transport, 0);
    else
        fail(transport, resolved->failure.text);
}

static void on_ready(void *context, short events)
{
    (void)events;
    struct transport *transport = context;
    int error = 0;
    if (transport->is_failed)
        return;
    if (transport->state == TRANSPORT_RESOLVING) {
        take_addresses(transport);
    } else if (transport->state != TRANSPORT_CONNECTING) {
        converse(transport);
    } else {
        getsockopt(transport->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
        if (error)
            connect_next(transport, error);
        else
            shake_hands(transport);
    }
}

/* ---- Time ---------------------------------------------------------------------------------- */

static void time_out(struct transport *transport)
{
    struct reason reason;
    const char *what = transport->state == TRANSPORT_RESOLVING ? "looking its address up took over"
                       : transport->state < TRANSPORT_OPENING_PATHS
                           ? "it did not finish the handshake within"
                           : "it is stopped or cut off: nothing was heard from it for";
    explain(&reason, 0, "%s %g s (fabric.peer_timeout)", what,
            (double)transport->host->peer_timeout / NS_PER_SECOND);
    if (transport->state == TRANSPORT_CONNECTING)
        connect_next(transport, ETIMEDOUT);
    else
        fail(transport, reason.text);
}

static int64_t deadline_of(const struct transport *transport)
{
    bool has_alternative = transport->state == TRANSPORT_CONNECTING &&
                           transport->next_address < transport->resolved.count;
    return transport->heard_at +
           (has_alternative ? transport->heartbeat_ns : transport->host->peer_timeout);
}

static void on_timer(void *context)
{
    struct transport *transport = context;
    int64_t now = loop_now(loop_of(transport));
    /* If it was this broker that stood still, the peer's words are waiting in the socket. */
    if (now >= deadline_of(transport) && transport->state > TRANSPORT_CONNECTING)
        on_ready(transport, POLLIN);
    if (now >= deadline_of(transport) && !transport->is_failed)
        time_out(transport);
    if (transport->paths && !transport->is_failed) {
        struct receipt receipt = stream_receipt(transport->stream);
        say(transport, CONTROL_HEARTBEAT, &receipt, sizeof receipt, NULL, 0);
        if (transport->was_heard)
            paths_check(transport->paths);
        transport->was_heard = false;
    }
    if (transport->is_failed)
        transport_end(transport, transport->failure.text);
    else
        loop_timer_set(transport->timer,
                       MIN(now + transport->heartbeat_ns, deadline_of(transport)));
}

/* ---- Life and death ------------------------------------------------------------------------ */

static struct transport *create(struct link_host *host)
{
    struct transport *transport = calloc(1, sizeof *transport);
    if (!transport || !(transport->timer = loop_timer(host->fabric.loop, on_timer, transport))) {
        free(transport);
        return NULL;
    }
    transport->host = host;
    transport->fd = -1;
    transport->heartbeat_ns = host->hello.heartbeat_ns;
    enter(transport, TRANSPORT_RESOLVING);
    loop_timer_set(transport->timer, transport->heard_at + transport->heartbeat_ns);
    list_append(&host->transports, &transport->member);
    host->transport_count++;
    return transport;
}

int transport_dial(struct link_host *host, struct link *link, const char *name, const char *address,
                   const char *folder)
{
    struct peer *peer = peers_hold(&host->peers, name);
    struct transport *transport = peer ? create(host) : NULL;
    if (!transport) {
        peers_release(&host->peers, peer);
        return -ENOMEM;
    }
    transport->has_dialled = true;
    transport->link = link;
    transport->peer = peer;
    struct reason reason;
    int fd = host->transport_count - host->stranger_count > LINKS_MAX
                 ? explain(&reason, -EMLINK, "this broker has its limit of %d links", LINKS_MAX)
                 : resolve_start(address, folder);
    if (fd >= 0)
        watch_socket(transport, fd, POLLIN);
    else
        fail(transport, fd == -EMLINK ? reason.text : strerror(-fd));
    return 0;
}

void transport_accept(struct link_host *host, int fd)
{
    struct transport *transport = create(host);
    if (!transport) {
        close(fd);
        return;
    }
    list_append(&host->strangers, &transport->stranger);
    host->stranger_count++;
    watch_socket(transport, fd, POLLIN);
    shake_hands(transport);
}

static void log_end(const struct transport *transport, const char *reason, bool is_orderly)
{
    const struct peer *peer = transport->peer;
    char address[ADDRESS_TEXT_MAX];
    if (transport->state == TRANSPORT_UP) {
        log_write(is_orderly ? LOG_INFO : LOG_WARNING, "link %s %s is down: %s",
                  transport->has_dialled ? "to" : "from", peer->name, reason);
    } else if (transport->has_dialled) {
        /* The core dials again and again, which is news only when the answer changes. */
        log_write(is_orderly || strcmp(peer->last_error.text, reason) == 0 ? LOG_DEBUG
                                                                           : LOG_WARNING,
                  "cannot reach %s: %s", peer->name, reason);
    } else if (!is_orderly) {
        ip_format(&transport->remote, ip_port(&transport->remote), address);
        log_warning("refused a connection from %s: %s", address, reason);
        transport->host->refused++;
    }
}

void transport_end(struct transport *transport, const char *reason)
{
    struct link_host *host = transport->host;
    /* A goodbye can overtake the last frames, which travel on another connection. */
    if (transport->state == TRANSPORT_UP)
        paths_drain(transport->paths);
    log_end(transport, reason, strstr(reason, SHUTTING_DOWN) != NULL);
    if (transport->tls.is_established) {
        struct goodbye goodbye = {0};
        struct reason ignored;
        snprintf(goodbye.reason, sizeof goodbye.reason, "%.511s", reason);
        control_write(&transport->tls.output, CONTROL_GOODBYE, &goodbye, sizeof goodbye, NULL, 0);
        tls_pump(&transport->tls, &ignored);
    }
    tls_end(&transport->tls);
    close_socket(transport);

    /* In this order: nothing can confirm or write any more by the time that memory is let go. */
    paths_destroy(transport->paths);
    if (transport->link)
        core_link_down(transport->link, reason);
    route_destroy(transport->route, reason);
    stream_destroy(transport->stream);

    if (transport->peer)
        explain(&transport->peer->last_error, 0, "%s", reason);
    peers_release(&host->peers, transport->peer);
    leave_strangers(transport);
    list_remove(&transport->member);
    host->transport_count--;
    loop_timer_free(transport->timer);
    free(transport);
}
