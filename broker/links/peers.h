/* broker/links/peers.h: the other brokers by name: where they are, and what has passed between.
 *
 * A peer outlives its links, so its counters never fall. Of those that are neither configured nor
 * in use, only the latest are remembered. */
#pragma once
#include <uthash.h>

#include "broker/links/address.h"
#include "broker/move/stream.h"

#define PEERS_REMEMBERED_MAX 1024

struct peer {
    char name[FERRY_NAME_MAX + 1];
    char address[ADDRESS_TEXT_MAX];
    bool is_configured, was_linked;
    unsigned users;
    struct traffic traffic;
    struct reason last_error; /* empty since its last link came up */
    struct list forgettable;
    UT_hash_handle hh;
};

struct peers {
    struct peer *by_name;
    struct list forgettable;
    size_t forgettable_count;
};

void peers_init(struct peers *peers);
void peers_clear(struct peers *peers);

int peers_check(const struct peer_config *configs, size_t count, struct reason *reason);
int peers_configure(struct peers *peers, const struct peer_config *configs, size_t count,
                    struct reason *reason);

struct peer *peers_find(struct peers *peers, const char *name);

/** Find or add a peer, and keep it until peers_release(). NULL without memory. */
struct peer *peers_hold(struct peers *peers, const char *name);
void peers_release(struct peers *peers, struct peer *peer);
