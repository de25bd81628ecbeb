/* client/core/copy.h: the one description of a copy, shared by fills, reads and landings. */
#pragma once
#include <stdbool.h>

#include "tensorferry.h"

struct gpu_work;

/* What a GPU may assume of one side. Without these it is correct, but the call may have to wait. */
enum {
    SIDE_IN_MESSAGE =
        1,           /* part of the message that `work` follows, and kept until that has ended */
    SIDE_PADDED = 2, /* the bytes after it, up to a multiple of FERRY_ALIGNMENT, are nobody's */
};

struct copy_side {
    void *data;
    const int64_t *strides; /* in bytes; NULL for row-major */
    ferry_dtype dtype;
    ferry_device device;
    unsigned flags;
};

/* Never empty. The dtypes are equal or convertible, and packed ones have no strides. */
struct copy {
    struct copy_side from, to;
    const int64_t *shape;
    int32_t ndim;
};

/** A device in a set of GPUs, in which the host is nothing. */
static inline uint64_t gpu_bit(ferry_device device)
{
    return device == FERRY_HOST ? 0 : UINT64_C(1) << (device - FERRY_CUDA(0));
}

bool copy_can_convert(ferry_dtype from, ferry_dtype to);

/** Make all the copies, and count their bytes. Those within host memory are done on return. The
 * others are ordered on `stream` and added to `*work`; the descriptions need not outlive the call.
 * Called without the client's lock. */
int copy_all(ferry_client *client, const struct copy *copies, size_t count, void *stream,
             struct gpu_work **work);

struct copiers;

/** Stop a client's copy threads. NULL is ignored. */
void copiers_destroy(struct copiers *copiers);
