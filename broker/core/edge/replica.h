/* broker/core/edge/replica.h: brings another broker's message into this one's pools.
 *
 *   ask the home whom to pull from (topics) -> pin -> skeleton -> room -> pull -> confirm
 *
 * A link's end frees the source's memory, so what was pulled counts only once the source has
 * confirmed its pin over that same link. Whatever fails at a relay is tried again at the origin. */
#pragma once
#include "broker/core/edge/cargo.h"
#include "broker/core/edge/plan.h"

/* A pull, and who hears of its end. */
struct transfer {
    struct pull pull;
    void (*done)(struct transfer *transfer, const char *reason);
};

void transfer_start(struct transfer *transfer, struct link *link, struct space *space,
                    const struct pull_range *ranges, size_t count,
                    void (*done)(struct transfer *, const char *));

enum replica_step {
    STEP_IDLE,
    STEP_LOCATING,
    STEP_PINNING,
    STEP_SKELETON, /* room for a large one, and its pull */
    STEP_ROOM,
    STEP_PULLING,
    STEP_CONFIRMING,
};

struct replica {
    struct cargo *cargo;
    enum replica_step step;
    struct party party; /* a lazy one stays, with its pin, for as long as it lives */
    struct annex *image, *origin_address;
    uint64_t source; /* the incarnation that this attempt pulls from */
    uint64_t handout;
    uint32_t part;

    struct annex *skeleton; /* a private copy */
    struct pull_range skeleton_range;
    struct plan plan;
    struct claim claim;
    struct transfer transfer;
    bool is_pulling;

    int code;
    struct annex *reason;
};

/** A reference to the cargo that serves a delivery: the original, a replica that is already there,
 * or a new one. `annex` is the OP_DELIVER's. */
struct cargo *replica_obtain(struct space *space, const struct op_message *message,
                             struct annex *annex, unsigned landing);

/** Start a cargo that is CARGO_NEW. If `home` is not NULL, it is asked for a relay first. */
void replica_start(struct cargo *cargo, struct link *home, uint64_t handout, uint32_t part);

static inline bool replica_lacks_room(const struct replica *replica)
{
    return list_is_listed(&replica->claim.waiting) && !replica->claim.has_room;
}

/** That its origin failed it, with that broker's name. */
struct sentence replica_explain_loss(const struct replica *replica, const char *reason);

void replica_free(struct replica *replica);
