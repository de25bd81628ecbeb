/* client/core/copy_host.h: copies within host memory, of any strides, whole or a slice at a time.
 */
#pragma once
#include "client/core/copy.h"

struct copy_axis {
    int64_t count, from_step, to_step;
};

/* A copy with as few axes as will describe it, the outermost first. There is at least one. */
struct host_copy {
    const char *from;
    char *to;
    ferry_dtype from_dtype, to_dtype;
    int64_t item_bytes; /* at the destination */
    bool is_tiled;      /* the two sides run along different ones of the last two axes */
    bool is_streamed;   /* long rows bypass the cache */
    int axis_count;
    struct copy_axis axes[FERRY_DIMS_MAX];
};

static inline bool copy_is_on_host(const struct copy *copy)
{
    return copy->from.device == FERRY_HOST && copy->to.device == FERRY_HOST;
}

/** How many bytes a copy writes. */
uint64_t copy_bytes(const struct copy *copy);

/** Fill `strides` with those of `side`, which has `shape` and whole bytes for elements. */
void copy_strides(const struct copy_side *side, const int64_t *shape, int32_t ndim,
                  int64_t *strides);

void host_copy_plan(struct host_copy *plan, const struct copy *copy, bool is_streamed);

/** Copy `count` steps of the outermost axis, from step `first`. */
void host_copy_run(const struct host_copy *plan, int64_t first, int64_t count);
