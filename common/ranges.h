/* common/ranges.h: a coalescing allocator of offsets, whose records lie outside what it manages.
 *
 * A broker cuts its pools with it, and a client its extents. Free ranges are kept in two treaps,
 * one by size and one by offset, so that every operation takes logarithmic time. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "common/list.h"

struct range {
    uint64_t offset, bytes;
    /* The rest is private. */
    struct list neighbours;
    struct range *children[2][2];
    uint64_t largest_below;
    uint32_t priority;
    bool is_free;
};

struct ranges {
    uint64_t used_bytes;
    struct range *roots[2];
    struct list all, spare;
    uint32_t seed;
};

enum range_fit {
    FIT_BEST,   /* the low end of the smallest hole that will do */
    FIT_HIGHEST /* the high end of the highest: keeps small, long-lived things out of the way */
};

/** False if memory ran out. Either way, call ranges_destroy(). The struct must not be moved. */
bool ranges_init(struct ranges *ranges, uint64_t bytes);
void ranges_destroy(struct ranges *ranges);

/** NULL if no hole is large enough, or memory for a record ran out. `bytes` is not 0. */
struct range *ranges_take(struct ranges *ranges, uint64_t bytes, enum range_fit fit);
void ranges_give(struct ranges *ranges, struct range *range);
uint64_t ranges_largest_free(const struct ranges *ranges);
