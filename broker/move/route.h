/* broker/move/route.h: how the bytes of a pull travel over one link.
 *
 * Between pools that the fabric reaches, a pull is cut into slices that the rails read. Any other
 * pull takes the detour, which builds it out of plain reads. All on the conductor's thread. */
#pragma once
#include "broker/core/core.h"

struct route;

/* Staging of GPU memory through the host pool. `state` is what open() returned for that link. */
struct detour {
    void *context;
    /** A link is up. NULL ends it. */
    void *(*open)(void *context, struct route *route);
    /** Carry a pull, and finish it with core_pull_done(), never before returning. If it
     * returns -ENOMEM instead, the pull is still the caller's to fail. */
    int (*pull)(void *state, struct pull *pull);
    /** A frame from the peer's route_tell(), aligned to 8 bytes. -EPROTO ends the link. */
    int (*receive)(void *state, const void *frame, size_t bytes);
    /** The link has ended, and every route_read() has had its `done`. The route is not used again.
     * Pulls that remain are still the detour's to finish, once its own copies have ended. */
    void (*close)(void *state, const char *reason);
};

/** Read registered memory: host pools, their staging tails included. `pull` and its ranges stay the
 * caller's and must last until `done`, which comes exactly once, never before this returns, and
 * only when nothing can write to the destination. `reason` is NULL on success. */
void route_read(struct route *route, struct pull *pull,
                void (*done)(struct pull *pull, const char *reason));

/** Copy a frame of 1 to LINK_FRAME_MAX bytes to the peer's detour, in order with the core's. */
void route_tell(struct route *route, const void *frame, size_t bytes);

/** Count bytes that went through staging, for the peer's `staged_bytes`. */
void route_count_staged(struct route *route, uint64_t bytes);
