/* broker/core/pool.h: who has which part of a pool, and who waits for one.
 *
 * A block is reused only when its last reference goes: its client's, each message's that borrows
 * it, and each pull's that writes to it. */
#pragma once
#include "broker/core/state.h"
#include "common/ranges.h"

enum segment_state { SEGMENT_ABSENT, SEGMENT_COMMITTING, SEGMENT_COMMITTED };

struct segment {
    enum segment_state state;
    uint32_t blocks; /* that overlap it */
    bool was_used;   /* since the last sweep */
};

struct pool {
    struct space *space;
    unsigned index;
    char name[FERRY_NAME_MAX + 1];
    struct pool_config config;
    struct ranges ranges;
    struct segment *segments;
    uint32_t segment_count;
    uint64_t committed_bytes;
    uint64_t client_bytes; /* in blocks that clients allocated */
    uint64_t extent_bytes; /* of those, in extents */
    uint64_t kept_bytes;   /* in blocks of retained versions */
    struct alarm sweep;
};

struct block {
    struct pool *pool;
    struct range *range;
    uint32_t references;
    uint32_t keeps;        /* retained versions that borrow it */
    struct client *client; /* that allocated it, or NULL for the broker */
    uint32_t number;       /* in that client's table */
    bool is_extent;
    bool is_granted; /* the client has been told of it ... */
    bool is_owned;   /* ... and has not given it back */
    uint64_t seen;   /* while reading the skeleton with this serial */
};

/* A request for room in up to two pools, which gets all of it or none. */
#define CLAIM_PARTS 2

struct claim {
    struct claim_part {
        unsigned pool;
        uint64_t bytes; /* 0 if unused */
        struct block *block;
    } parts[CLAIM_PARTS];
    struct client *client;
    uint64_t extent_bytes; /* a client would rather have an extent of this size */
    /** The blocks are the claimant's if `code` is 0. */
    void (*done)(struct claim *claim, int code, const char *reason);
    /** Optional: it has to wait for somebody to let go. Called once. */
    void (*blocked)(struct claim *claim);

    struct space *space;
    struct task task;
    struct list waiting;
    bool has_room, is_blocked;
};

void pool_init(struct pool *pool, struct space *space, unsigned index,
               const struct pool_config *config);
void pool_destroy(struct pool *pool);

static inline uint64_t pool_bytes(const struct pool *pool)
{
    return pool->config.description.bytes;
}

/** The broker's view of host pool memory, or NULL unless all of it is committed. */
char *space_memory(struct space *space, pool_address address, uint64_t bytes);

static inline pool_address block_address(const struct block *block)
{
    return address_make(block->pool->index, block->range->offset);
}

bool block_contains(const struct block *block, pool_address address, uint64_t bytes);

/** NULL is ignored. */
void block_drop(struct block *block);
void block_set_kept(struct block *block, bool is_kept);

/** `done` is called later, in the agenda's list `when` at the earliest. */
void claim_submit(struct space *space, struct claim *claim, struct list *when);

/** Does nothing unless it is pending. */
void claim_cancel(struct claim *claim);

/** Why a pending claim waits: the limit, and who holds the memory. */
struct sentence claim_explain(const struct claim *claim);
