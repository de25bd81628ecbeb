/* broker/core/edge/plan.h: how a message's tensors are laid out again on another host.
 *
 * Neighbours stay neighbours, so that many small tensors are one read, and tensors that share bytes
 * go on sharing them. The copy has one host area, which begins with the skeleton, and at most one
 * GPU area. */
#pragma once
#include "broker/core/state.h"

struct plan {
    struct pull_range
        *runs; /* `local` is an offset in an area, with its pool; the caller frees it */
    size_t run_count;
    uint64_t host_bytes, gpu_bytes;
    bool has_gpu_source;
};

/** Lay out a private copy of a skeleton, and turn its addresses into offsets in the areas. Host
 * tensors go to the pool `for_host` and GPU tensors to `for_gpu`. False if it is malformed. */
bool plan_make(struct plan *plan, void *skeleton, size_t bytes, unsigned for_host,
               unsigned for_gpu);

/** Turn those offsets into addresses. False if a tensor lies outside its area. */
bool plan_place(struct plan *plan, void *skeleton, size_t bytes, pool_address host_area,
                pool_address gpu_area);
