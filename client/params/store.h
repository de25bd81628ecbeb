/* client/params/store.h: a server's share of every group, and the rounds that run on it.
 *
 * It belongs to the server's own thread. Workers touch a piece only between its last input and its
 * `done`, and while they do every trainer in that step has an order on it, so nobody else can. */
#pragma once
#include "client/params/plan.h"
#include "client/params/protocol.h"
#include "client/params/work.h"

struct order; /* a push, pull or reduce that has not been answered */

struct piece {
    struct task compute;
    struct step step;
    struct share *share;
    char *result;   /* asynchronous rounds have one for each trainer, `result_bytes` apart */
    uint64_t steps; /* of the optimizer, so far */

    /* For each trainer. */
    const void **inputs;
    struct order **orders;

    /* Asynchronous rounds serve one trainer at a time. */
    struct task served;
    uint64_t *clocks; /* pushes applied, for each trainer */
    uint32_t serving;
    bool is_busy;
};

struct share {
    struct share *next;
    struct store *store;
    uint32_t group;
    struct plan plan;
    struct piece *pieces; /* as in the plan; those of other servers stay zeroed */
    char *results;        /* in the pool */
    uint64_t result_bytes;
    float *state; /* not in the pool */
};

struct store {
    ferry_client *client;
    struct work *work;
    ferry_device device;
    struct accelerator *gpu;
    void *stream; /* idle but for landings, so that replies and releases need not wait */
    uint32_t trainers, server, servers;
    uint32_t servers_in_pool; /* of the job's, this one included */
    bool has_left[FERRY_PARAMS_TRAINERS_MAX];
    struct share *shares;
    struct order *orders;
    ferry_tensor *scratch; /* has room for the largest slice */
    size_t scratch_count;
    int failure; /* of a reply */
    char cause[CAUSE_BYTES];
};

/** Take on this server's share of a group. The plan is moved out of `plan`. */
int store_declare(struct store *store, uint32_t group, struct plan *plan);
int store_forget(struct store *store, uint32_t group);

/** Only once the workers have stopped. */
void store_destroy(struct store *store);

struct share *store_find(struct store *store, uint32_t group);

/** Start on an INIT, PUSH, PULL or REDUCE. The store owns the request even if this fails, and a
 * failure must end the job. */
int store_take(struct store *store, const struct petition *petition, ferry_message *request);

/** Go on without a trainer. Returns a key whose round now cannot end, or NULL. */
const char *store_drop_trainer(struct store *store, uint32_t rank);

/** Whether `asker`'s order on a piece waits for trainer `rank`. */
bool store_waits_for(const struct piece *piece, uint32_t asker, uint32_t rank);

/** Whether no order is open, so that no worker runs. */
static inline bool store_is_quiet(const struct store *store)
{
    return !store->orders;
}

static inline bool piece_is_here(const struct piece *piece)
{
    return piece->share != NULL;
}

/* ---- checkpoint.c -------------------------------------------------------------------------- */

/** Carry out a FIND, SAVE, PRUNE, CHECK or RESTORE on the files of checkpoint `name`. */
int checkpoint_serve(struct store *store, const char *folder, const char *name,
                     const struct petition *petition, struct answer *answer);
