/* broker/links/transport.h: the transport under one of the core's links, from the dial to the
 * teardown.
 *
 * It resolves, connects, proves the key, exchanges hellos and opens the paths. From then on its
 * control connection carries only heartbeats and offers, so payload can never delay those. Whatever
 * goes wrong merely marks the transport; a timer ends it, so no callback has it freed underfoot. */
#pragma once
#include "broker/links/peers.h"
#include "broker/links/tls.h"
#include "broker/links/wire.h"

#define HEARTBEATS_PER_TIMEOUT 5
#define SHUTTING_DOWN "the broker is shutting down" /* the one end that is no fault */

/* What all transports share. */
struct link_host {
    struct fabric fabric;
    struct core *core;
    const struct detour *detour;
    SSL_CTX *tls;
    struct hello hello;
    int64_t peer_timeout;
    struct peers peers;

    struct list transports;
    struct list strangers; /* accepted, and yet to prove the key: oldest first */
    unsigned transport_count, stranger_count;
    uint64_t refused;
};

enum transport_state {
    TRANSPORT_RESOLVING,
    TRANSPORT_CONNECTING,
    TRANSPORT_SHAKING_HANDS,
    TRANSPORT_AWAITING_HELLO,
    TRANSPORT_OPENING_PATHS,
    TRANSPORT_UP
};

struct transport {
    struct link_host *host;
    struct list member, stranger;
    enum transport_state state;
    bool has_dialled, is_failed;
    struct reason failure;
    struct link *link;
    struct peer *peer;
    struct peer_identity identity;

    int fd;
    struct watch *watch;
    struct resolved resolved;
    unsigned next_address;
    union ip_address local, remote;
    char interface[IF_NAMESIZE]; /* of `local`, if the data follows it and the link is up */
    struct tls tls;

    struct timer *timer;
    int64_t heartbeat_ns, heard_at;
    bool was_heard; /* since the last tick */

    struct stream *stream;
    struct route *route;
    struct paths *paths;
};

/** Start to reach `address`, or with a `folder` the broker `name` there. */
int transport_dial(struct link_host *host, struct link *link, const char *name, const char *address,
                   const char *folder);

/** Takes `fd`, also on failure. */
void transport_accept(struct link_host *host, int fd);

/** End it at once, telling the peer and the core why. Not from inside one of its callbacks. */
void transport_end(struct transport *transport, const char *reason);
