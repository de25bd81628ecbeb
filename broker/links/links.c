/* broker/links/links.c: see links.h. The listening port, and the daemon's way to the transports. */
#include <jansson.h>
#include <limits.h>
#include <sys/param.h>
#include <unistd.h>

#include "broker/io/listener.h"
#include "broker/io/log.h"
#include "broker/links/config.h"
#include "broker/links/transport.h"
#include "common/text.h"

#define STRANGERS_MAX 512
#define BIND_ATTEMPTS 50
#define BIND_PAUSE_MICROSECONDS 20000

struct links {
    struct link_host host;
    struct cluster_key key;
    char *rendezvous;
    char listen[ADDRESS_TEXT_MAX];
    int socket; /* bound, until the listener takes it */
    struct listener *listener;
};

static int bind_listener(struct links *links, const union ip_address *address)
{
    int fd = links->socket =
        socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -errno;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (ip_is_v6(address))
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    /* io_uring lets go of a killed broker's port a little after its exit. */
    for (int attempt = 1; bind(fd, &address->any, ip_size(address)) < 0; attempt++) {
        if (errno != EADDRINUSE || attempt == BIND_ATTEMPTS)
            return -errno;
        usleep(BIND_PAUSE_MICROSECONDS);
    }
    return 0;
}

static int explain_port(const struct links *links, int status, struct reason *reason)
{
    return explain(reason, status, "cannot listen on %s: %s; change fabric.listen", links->listen,
                   strerror(-status));
}

static int open_port(struct links *links, const struct link_settings *settings,
                     struct reason *reason)
{
    struct resolved resolved;
    resolve_now(settings->listen, &resolved);
    if (!resolved.count)
        return explain(reason, -EINVAL, "fabric.listen: %s", resolved.failure.text);
    union ip_address *bound = &resolved.addresses[0];
    ip_format(bound, ip_port(bound), links->listen);
    int rc = bind_listener(links, bound);
    if (rc < 0)
        return explain_port(links, rc, reason);
    getsockname(links->socket, &bound->any, &(socklen_t){sizeof *bound});
    ip_format(bound, ip_port(bound), links->listen);

    struct hello *hello = &links->host.hello;
    struct host_port advertise = settings->advertise;
    int port = advertise.port > 0 ? advertise.port : ip_port(bound);
    if (!advertise.host[0] && ip_is_wildcard(bound)) {
        gethostname(advertise.host, sizeof advertise.host);
        hello->flags |= HELLO_GUESSED_ADDRESS;
    }
    if (advertise.host[0])
        host_port_format(advertise.host, port, hello->identity.address);
    else
        ip_format(bound, port, hello->identity.address);
    return 0;
}

static int set_up(struct links *links, struct loop *loop, const struct links_config *config,
                  struct reason *reason)
{
    struct link_host *host = &links->host;
    struct link_settings settings;
    int rc;
    if ((rc = link_settings_read(config, &settings, reason)) < 0 ||
        (rc = peers_configure(&host->peers, config->peers, config->peer_count, reason)) < 0 ||
        (rc = open_port(links, &settings, reason)) < 0 ||
        (rc = fabric_open(&host->fabric, loop, &settings.fabric, reason)) < 0)
        return rc;
    links->key = settings.key;
    if (!(host->tls = tls_context(&links->key)))
        return explain(reason, -ENOTSUP, "OpenSSL does not offer TLS 1.3");
    if (config->rendezvous && *config->rendezvous &&
        !(links->rendezvous = strdup(config->rendezvous)))
        return explain(reason, -ENOMEM, "out of memory");

    struct hello *hello = &host->hello;
    host->peer_timeout = settings.peer_timeout;
    hello->version = LINK_VERSION;
    hello->flags |= host->fabric.is_polled ? HELLO_POLLED : 0;
    hello->rail_count = host->fabric.rail_count;
    hello->nic_count = host->fabric.provider.nic_count;
    for (unsigned i = 0; i < hello->nic_count; i++) {
        const char *name = host->fabric.provider.nics[i].name;
        HASH_VALUE(name, strlen(name), hello->nic_names[i]);
    }
    hello->packet_bytes = host->fabric.provider.packet_bytes;
    hello->heartbeat_ns = settings.peer_timeout / HEARTBEATS_PER_TIMEOUT;
    snprintf(hello->provider, sizeof hello->provider, "%s", host->fabric.provider.name);
    return 0;
}

struct links *links_create(struct loop *loop, const struct links_config *config,
                           struct peer_identity *self, char *reason, size_t capacity)
{
    struct reason cause = {"out of memory"};
    struct links *links = calloc(1, sizeof *links);
    if (links) {
        links->socket = -1;
        links->host.hello.identity = *self;
        list_init(&links->host.transports);
        list_init(&links->host.strangers);
        peers_init(&links->host.peers);
    }
    if (tell(links ? set_up(links, loop, config, &cause) : -ENOMEM, &cause, reason, capacity) < 0) {
        links_destroy(links);
        return NULL;
    }
    *self = links->host.hello.identity;
    return links;
}

bool links_need_committed_pools(const struct links *links)
{
    return links->host.fabric.provider.pins_memory;
}

bool links_reach_gpus(const struct links *links)
{
    return links->host.fabric.provider.reaches_gpus;
}

int links_add_pool(struct links *links, const struct links_pool *pool, char *reason,
                   size_t capacity)
{
    struct reason cause;
    return tell(fabric_add_pool(&links->host.fabric, pool, &cause), &cause, reason, capacity);
}

static void on_accepted(void *context, int fd)
{
    struct link_host *host = context;
    if (host->transport_count - host->stranger_count >= LINKS_MAX) {
        log_warning("refused a connection: this broker has its limit of %d links", LINKS_MAX);
        host->refused++;
        close(fd);
        return;
    }
    /* Dropping the oldest means that idle connections cannot lock real peers out. */
    if (host->stranger_count == STRANGERS_MAX)
        transport_end(owner_of(host->strangers.next, struct transport, stranger),
                      "too many others are waiting to finish the handshake");
    transport_accept(host, fd);
}

static int start_listening(struct links *links, struct reason *reason)
{
    if (listen(links->socket, SOMAXCONN) < 0)
        return explain_port(links, -errno, reason);
    links->listener =
        listener_create(links->host.fabric.loop, links->socket, on_accepted, &links->host);
    links->socket = -1;
    return links->listener ? 0 : explain(reason, -ENOMEM, "out of memory");
}

int links_start(struct links *links, struct core *core, const struct detour *detour, char *reason,
                size_t capacity)
{
    struct link_host *host = &links->host;
    const struct fabric *fabric = &host->fabric;
    const struct peer_identity *self = &host->hello.identity;
    struct reason cause;
    host->core = core;
    host->detour = detour;
    /* Only now: pinning the pools may have taken longer than a peer waits for a handshake. */
    int rc = start_listening(links, &cause);
    if (rc == 0 && links->rendezvous)
        rc = rendezvous_publish(links->rendezvous, self->name, self->address, &cause);
    if (tell(rc, &cause, reason, capacity) < 0)
        return rc;
    log_info("the fabric listens on %s, with provider %s of libfabric %u.%u (%s)", links->listen,
             fabric->provider.name, FI_MAJOR(libfabric.version), FI_MINOR(libfabric.version),
             fabric->choice.text);
    for (unsigned rail = 0; rail < fabric->rail_count; rail++)
        log_info("rail %u uses NIC %s, on %s thread", rail,
                 fabric->provider.nics[fabric_nic_of_rail(fabric, rail)].name,
                 fabric->has_threads ? "its own" : "the main");
    return 0;
}

void links_destroy(struct links *links)
{
    if (!links)
        return;
    struct link_host *host = &links->host;
    if (links->rendezvous)
        rendezvous_withdraw(links->rendezvous, host->hello.identity.name,
                            host->hello.identity.address);
    listener_destroy(links->listener);
    if (links->socket >= 0)
        close(links->socket);
    while (!list_is_empty(&host->transports))
        transport_end(owner_of(host->transports.next, struct transport, member), SHUTTING_DOWN);
    fabric_close(&host->fabric);
    SSL_CTX_free(host->tls);
    peers_clear(&host->peers);
    free(links->rendezvous);
    free(links);
}

int links_set_peers(struct links *links, const struct peer_config *peers, size_t count,
                    char *reason, size_t capacity)
{
    struct reason cause;
    return tell(peers_configure(&links->host.peers, peers, count, &cause), &cause, reason,
                capacity);
}

static int dial(struct links *links, struct link *link, const char *target, struct reason *reason)
{
    struct link_host *host = &links->host;
    const struct peer *peer = peers_find(&host->peers, target);
    struct host_port parsed;
    explain(reason, 0, "out of memory");
    if (peer && peer->is_configured)
        return transport_dial(host, link, target, peer->address, NULL);
    if (strchr(target, ':')) {
        int rc = host_port_parse(target, &parsed, reason);
        return rc < 0 ? rc : transport_dial(host, link, target, target, NULL);
    }
    if (links->rendezvous && rendezvous_allows(target))
        return transport_dial(host, link, target, target, links->rendezvous);
    return explain(reason, -ENXIO,
                   "broker %s has no peer named %s; add a [peer.%s] section with its address, or "
                   "write @HOST:PORT",
                   host->hello.identity.name, target, target);
}

int links_dial(struct links *links, struct link *link, const char *target, char *reason,
               size_t capacity)
{
    struct reason cause;
    return tell(dial(links, link, target, &cause), &cause, reason, capacity);
}

void links_transmit(void *transport, const void *frame, size_t bytes)
{
    route_write(((struct transport *)transport)->route, FRAME_CORE, frame, bytes);
}

void links_pull(void *transport, struct pull *pull)
{
    route_pull(((struct transport *)transport)->route, pull);
}

/* ---- The report ---------------------------------------------------------------------------- */

static json_t *describe_nics(const struct provider *provider)
{
    json_t *names = json_array();
    for (unsigned i = 0; i < provider->nic_count; i++)
        json_array_append_new(names, json_string(provider->nics[i].name));
    return names;
}

static json_t *describe_peer(const struct peer *peer, const struct provider *provider)
{
    const struct traffic *traffic = &peer->traffic;
    const char *error = peer->last_error.text;
    size_t length = strlen(error);
    while (!text_is_utf8(error, length))
        length--; /* it was cut short inside a character, or quotes a damaged file */
    return json_pack("{ss ss sb ss ss so si si sI sI sI sI ss%}", "name", peer->name, "address",
                     peer->address, "is_configured", peer->is_configured, "state",
                     *error ? "down" : "idle", "provider", provider->name, "nics",
                     describe_nics(provider), "links", 0, "rails_up", 0, "rail_failures",
                     (json_int_t)traffic->rail_failures, "bytes_in", (json_int_t)traffic->bytes_in,
                     "bytes_out", (json_int_t)traffic->bytes_out, "staged_bytes",
                     (json_int_t)traffic->staged_bytes, "last_error", error, length);
}

static void add_link(json_t *entry, const struct transport *transport)
{
    json_t *count = json_object_get(entry, "links"), *rails = json_object_get(entry, "rails_up");
    json_int_t ready = paths_ready_rails(transport->paths);
    json_integer_set(rails,
                     json_integer_value(count) ? MIN(json_integer_value(rails), ready) : ready);
    json_integer_set(count, json_integer_value(count) + 1);
    json_string_set(json_object_get(entry, "state"), "up");
    if (*transport->interface)
        json_object_set_new(entry, "nics", json_pack("[s]", transport->interface));
}

void links_describe(struct links *links, json_t *report)
{
    const struct link_host *host = &links->host;
    const struct fabric *fabric = &host->fabric;
    json_t *peers = json_array(), *by_name = json_object();
    for (const struct peer *peer = host->peers.by_name; peer; peer = peer->hh.next) {
        json_t *entry = describe_peer(peer, &fabric->provider);
        json_object_set(by_name, peer->name, entry);
        json_array_append_new(peers, entry);
    }
    list_each (node, &host->transports) {
        const struct transport *transport = owner_of(node, struct transport, member);
        if (transport->state == TRANSPORT_UP)
            add_link(json_object_get(by_name, transport->peer->name), transport);
    }
    json_decref(by_name);
    json_object_set_new(report, "peers", peers);
    json_object_set_new(
        report, "fabric",
        json_pack("{ss ss so ss ss so si sb sI}", "provider", fabric->provider.name, "reason",
                  fabric->choice.text, "libfabric",
                  json_sprintf("%u.%u", FI_MAJOR(libfabric.version), FI_MINOR(libfabric.version)),
                  "listen", links->listen, "address", host->hello.identity.address, "nics",
                  describe_nics(&fabric->provider), "rails", fabric->rail_count, "threads",
                  fabric->has_threads, "refused", (json_int_t)host->refused));
}
