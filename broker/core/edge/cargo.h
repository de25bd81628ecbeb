/* broker/core/edge/cargo.h: the bytes of a message, in this broker's pools.
 *
 * An original borrows the blocks of the client that sent it, and returns that client's slot when
 * its last reference goes. A replica is a copy of another broker's original, which all receivers
 * on this host share. A peer reads either only while it has pinned it. */
#pragma once
#include "broker/core/link.h"
#include "broker/core/pool.h"

/* Where a replica's tensors go: a pool's number, or one of these. */
enum {
    LANDING_AS_SENT = POOLS_MAX, /* GPU tensors in a GPU pool if there is one, others on the host */
    LANDING_NOWHERE,             /* lazy: the skeleton alone */
    LANDING_ORIGINAL,
};

enum cargo_state {
    CARGO_NEW,
    CARGO_SEEKING, /* its source, its skeleton or room */
    CARGO_FILLING, /* it has all its room */
    CARGO_READY,
    CARGO_FAILED
};

/* Told of each change of a replica's state. It may stop watching, but do nothing else at once. */
struct cargo_watcher {
    struct list node;
    void (*changed)(struct cargo_watcher *watcher);
};

struct cargo {
    struct cargo_key {
        struct space *space;
        uint64_t origin, id, landing;
    } key;
    UT_hash_handle hh;
    uint32_t references;
    enum cargo_state state;
    bool is_unlisted;
    struct slot_body body; /* a replica has only `skeleton`, `skeleton_bytes` and `bytes` */
    struct block **blocks, *few_blocks[CLAIM_PARTS];
    uint32_t block_count;
    struct list watchers;
    struct replica *replica;

    /* An original. */
    struct port *port;
    struct list node; /* among the port's, while it waits for a GPU or is at the home */
    uint64_t token, reserved_bytes;
    uint64_t handout, party; /* of a reply: what it answers, and in which conversation */
    enum outcome outcome;
    bool is_kept;
};

/** With one reference. */
struct cargo *cargo_new(struct cargo_key key);
struct cargo *cargo_find(struct cargo_key key);

/** Let nobody else find it. */
void cargo_unlist(struct cargo *cargo);

struct cargo *cargo_original(struct space *space, uint64_t id);

/** A replica that has the tensors, or is on its way to having them. */
struct cargo *cargo_any_replica(struct space *space, uint64_t origin, uint64_t id);

/** Takes over a reference. */
void cargo_add_block(struct cargo *cargo, struct block *block);
void cargo_drop_blocks(struct cargo *cargo);
void cargo_set_kept(struct cargo *cargo, bool is_kept);

/** The topic that retains the largest message in this namespace's pools. */
const char *cargo_largest_keeper(struct space *space);

/** The longest stretch of a pool in which no retained version lies. */
uint64_t cargo_widest_unkept(const struct pool *pool);

void cargo_announce(struct cargo *cargo);
void cargo_drop(struct cargo *cargo);

/** The whole message as one annex, or NULL if it is too large, on a GPU, or NULL. */
struct annex *cargo_pack(struct cargo *cargo);

/** OP_PIN, OP_CONFIRM and OP_UNPIN. False if the op makes no sense. */
bool pins_receive(struct link *link, const struct op *op, const struct annex *annex);
void pins_link_down(struct link *link);
