/* broker/move/rail.h: one link's RMA reads over one NIC or connection.
 *
 * The conductor submits slices and collects them; the rail's worker turns them into reads, which
 * may finish in any order. A slice is the rail's until it is collected or recalled. */
#pragma once
#include "broker/move/endpoint.h"

/* For one namespace: the region of each pool, here and at the peer, or -1. */
struct pool_map {
    int16_t local[POOLS_MAX], remote[POOLS_MAX];
};

/* A place in a pull, and how much lies after it. */
struct cursor {
    const struct pull_range *range;
    uint64_t offset, bytes;
};

/** Step over at most `most` bytes of one range, and return them as a range of their own. */
struct pull_range cursor_take(struct cursor *cursor, uint64_t most);

struct slice {
    struct list node;
    const struct pool_map *map;
    struct cursor whole; /* checked against the sizes of the regions */
    /* The rail's. */
    struct cursor unposted;
    unsigned reads;
};

struct rail;

/** NULL without memory. */
struct rail *rail_create(struct endpoint *endpoint, const struct region *regions,
                         unsigned remote_count);

/** After endpoint_stop(): free the rail, and append every slice that it has to `slices`. */
void rail_destroy(struct rail *rail, struct list *slices);

/** While the worker is held, before the first slice. `keys` may be unaligned. */
void rail_set_keys(struct rail *rail, const void *keys);

void rail_submit(struct rail *rail, struct slice *slice);

/** A slice whose bytes have all arrived, or NULL. */
struct slice *rail_collect(struct rail *rail);

/** A count that rises with every finished read. */
uint64_t rail_progress(const struct rail *rail);
