/* broker/links/peers.c: see peers.h. */
#include "broker/links/peers.h"

#include <strings.h>

void peers_init(struct peers *peers)
{
    *peers = (struct peers){0};
    list_init(&peers->forgettable);
}

static void unlist(struct peers *peers, struct peer *peer)
{
    peers->forgettable_count -= list_is_listed(&peer->forgettable);
    list_remove(&peer->forgettable);
}

static void forget(struct peers *peers, struct peer *peer)
{
    unlist(peers, peer);
    HASH_DEL(peers->by_name, peer);
    free(peer);
}

void peers_clear(struct peers *peers)
{
    while (peers->by_name)
        forget(peers, peers->by_name);
}

struct peer *peers_find(struct peers *peers, const char *name)
{
    struct peer *peer;
    HASH_FIND_STR(peers->by_name, name, peer);
    /* A name that came from an environment variable has lost its case. */
    for (struct peer *each = peers->by_name; each && !peer; each = each->hh.next)
        if (each->is_configured && strcasecmp(each->name, name) == 0)
            peer = each;
    return peer;
}

struct peer *peers_hold(struct peers *peers, const char *name)
{
    struct peer *peer = peers_find(peers, name);
    if (!peer) {
        if (!(peer = calloc(1, sizeof *peer)))
            return NULL;
        snprintf(peer->name, sizeof peer->name, "%s", name);
        HASH_ADD_STR(peers->by_name, name, peer);
    }
    unlist(peers, peer);
    peer->users++;
    return peer;
}

void peers_release(struct peers *peers, struct peer *peer)
{
    if (!peer || --peer->users || peer->is_configured)
        return;
    if (!peer->was_linked && !peer->last_error.text[0]) {
        forget(peers, peer);
        return;
    }
    list_append(&peers->forgettable, &peer->forgettable);
    if (++peers->forgettable_count > PEERS_REMEMBERED_MAX)
        forget(peers, owner_of(peers->forgettable.next, struct peer, forgettable));
}

int peers_check(const struct peer_config *configs, size_t count, struct reason *reason)
{
    for (size_t i = 0; i < count; i++) {
        struct host_port parsed;
        if (strlen(configs[i].name) > FERRY_NAME_MAX)
            return explain(reason, -EINVAL, "a peer's name has at most %d bytes", FERRY_NAME_MAX);
        if (!configs[i].address)
            return explain(reason, -EINVAL, "[peer.%s] needs an address", configs[i].name);
        if (host_port_parse(configs[i].address, &parsed, reason) < 0)
            return explain(reason, -EINVAL, "peer.%s.address: %s", configs[i].name, reason->text);
        if (!parsed.host[0] || parsed.port == 0)
            return explain(reason, -EINVAL, "peer.%s.address needs a host, and a port other than 0",
                           configs[i].name);
    }
    return 0;
}

int peers_configure(struct peers *peers, const struct peer_config *configs, size_t count,
                    struct reason *reason)
{
    int rc = peers_check(configs, count, reason);
    if (rc < 0)
        return rc;
    struct peer **listed = calloc(count + 1, sizeof(struct peer *));
    if (!listed)
        return explain(reason, -ENOMEM, "out of memory");
    size_t held = 0;
    while (held < count && (listed[held] = peers_hold(peers, configs[held].name)))
        held++;
    for (struct peer *peer = peers->by_name, *next; held == count && peer; peer = next) {
        next = peer->hh.next;
        peer->is_configured = false;
        if (!peer->users && !list_is_listed(&peer->forgettable))
            forget(peers, peer);
    }
    for (size_t i = 0; i < held; i++) {
        struct peer *peer = listed[i];
        if (held == count) {
            peer->is_configured = true;
            snprintf(peer->address, sizeof peer->address, "%s", configs[i].address);
        }
        peers_release(peers, peer);
    }
    free(listed);
    return held == count ? 0 : explain(reason, -ENOMEM, "out of memory");
}
