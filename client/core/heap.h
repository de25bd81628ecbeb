/* client/core/heap.h: the pool memory that one client holds.
 *
 * A large piece is a whole block from the broker. A small one is cut from an extent, a block that
 * the client keeps, with no system call. The broker sees only blocks: it protects one that is given
 * back while a message still borrows it, but a cut piece is the client's to protect. */
#pragma once
#include "common/list.h"
#include "common/ranges.h"
#include "common/wire.h"

struct piece {
    pool_address address;
    uint64_t bytes;
    char *memory; /* writable */
    ferry_device device;
    uint32_t block; /* the broker's number for the block that it lies in */
    uint32_t references;
    /* Private. */
    struct extent *extent; /* NULL for a whole block */
    struct range *range;
    struct list spare;
    uint64_t seen; /* by the draft with this serial */
};

#define FAULT_IN_BYTES                                                                             \
    (UINT64_C(2) << 20) /* the host pool's pages are mapped in stretches of this */

struct heap {
    struct list extents[POOLS_MAX]; /* the one that last had room comes first */
    uint64_t extent_bytes[POOLS_MAX], idle_bytes[POOLS_MAX];
    struct list spare_pieces;
    uint32_t trim_serial;
    uint64_t draft_serial;

    struct piece **allocations; /* from ferry_alloc(), by address */
    size_t allocation_count, allocation_capacity;
};

void heap_init(struct heap *heap);
void heap_destroy(struct heap *heap);

/** A piece with one reference, aligned to FERRY_ALIGNMENT. Waits for room. */
int heap_alloc(ferry_client *client, unsigned pool, uint64_t bytes, int64_t deadline,
               struct piece **piece);

/** The same, but always a whole block, which the broker protects from reuse by itself. */
int heap_alloc_block(ferry_client *client, unsigned pool, uint64_t bytes, int64_t deadline,
                     struct piece **piece);

/** Locked. Drop a reference; the last gives the memory back. */
void piece_drop(ferry_client *client, struct piece *piece);

/** Locked. Claim the cache lines that the next small draft is likely to get. The core of their last
 * reader has them, is slow to give them up, and does not do so for a mere prefetch. */
void heap_warm(struct heap *heap);

/** Tell the broker that this client is done with a block. */
void heap_return_block(ferry_client *client, uint32_t block);

/** Locked. The live allocation that holds all of these bytes, or NULL. */
struct piece *allocation_find(struct heap *heap, const void *memory, uint64_t bytes);
