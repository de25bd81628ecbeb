/* client/params/store.c: rounds, as tasks with dependency counts.
 *
 *   synchronous    each trainer's push -> piece.compute -> each trainer's order.reply
 *   asynchronous   one eligible order -> piece.compute -> piece.served -> order.reply, next order
 *
 * An order's reply counts its pieces, so a slice goes back as soon as it alone is done. */
#include "client/params/store.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "client/params/failure.h"

#define MIB 1048576.0
/* Larger results leave the cache before they are read, so they are not written through it. */
#define CACHED_GROUP_BYTES_MAX (UINT64_C(8) << 20)

struct order {
    struct task reply;
    struct order *prev, *next;
    struct share *share;
    ferry_message *request;
    struct petition petition;
};

static bool is_synchronous(const struct share *share)
{
    return share->plan.staleness == 0;
}

static char *result_for(const struct piece *piece, uint32_t rank)
{
    return piece->result + (is_synchronous(piece->share) ? 0 : rank * piece->share->result_bytes);
}

static bool wants_result(const struct petition *petition)
{
    return petition->verb == VERB_PULL || petition->verb == VERB_REDUCE;
}

/* ---- Replies ------------------------------------------------------------------------------- */

static void close_order(struct store *store, struct order *order)
{
    ferry_release(order->request, store->stream);
    DL_DELETE(store->orders, order);
    free(order);
}

static void reply(struct task *task)
{
    struct order *order = container_of(task, struct order, reply);
    const struct petition *petition = &order->petition;
    struct share *share = order->share;
    struct store *store = share->store;
    size_t count = 0;
    for (uint32_t i = petition->first; i < petition->first + petition->count; i++) {
        struct piece *piece = &share->pieces[i];
        if (is_synchronous(share))
            piece->orders[petition->rank] = NULL;
        if (!wants_result(petition))
            continue;
        store->scratch[count] =
            plan_tensor(&share->plan, i, result_for(piece, petition->rank), store->device);
        store->scratch[count++].flags = FERRY_TENSOR_LEND;
    }
    struct answer answer = {0};
    ferry_message *draft;
    int rc = protocol_draft(store->client, &answer, sizeof(answer), NULL, 0, store->scratch, count,
                            &draft);
    if (rc == 0) {
        /* This fails if the trainer is gone, which its lifeline reports. */
        ferry_reply(order->request, draft, store->stream, ferry_deadline(PATIENCE_SECONDS));
        ferry_release(draft, store->stream);
    } else if (!store->failure) {
        store->failure = rc;
        snprintf(store->cause, sizeof(store->cause), "%s", ferry_last_error());
    }
    close_order(store, order);
}

/* ---- Steps --------------------------------------------------------------------------------- */

/* Make the piece's step the one that `petition` asks for, on `input_count` inputs from its rank's.
 */
static void prepare_step(struct piece *piece, const struct petition *petition, uint32_t input_count)
{
    const struct share *share = piece->share;
    struct step *step = &piece->step;
    ferry_params_rule rule = share->plan.rule;
    char *result = result_for(piece, petition->rank);
    bool is_read = is_synchronous(share) || wants_result(petition);
    step->result = is_read && result != (char *)step->master ? result : NULL;
    step->inputs = piece->inputs + petition->rank;
    step->input_count = input_count;
    step->scale = rule == FERRY_PARAMS_SUM ? 1 : 1 / (float)share->store->trainers;

    if (petition->verb == VERB_INIT) {
        step->kind = STEP_SET;
        step->scale = 1;
    } else if (petition->verb == VERB_PULL) {
        step->kind = STEP_READ;
        step->input_count = 0;
    } else if (plan_has_optimizer(&share->plan)) {
        step->kind = rule == FERRY_PARAMS_SGD ? STEP_SGD : STEP_ADAMW;
        step_tune(step, &petition->tuning, ++piece->steps);
        /* SGD adds the decay to the gradient, of which an asynchronous push is only a share. */
        if (step->kind == STEP_SGD && !is_synchronous(share))
            step->decay *= step->scale;
    } else if (is_synchronous(share)) {
        step->kind = STEP_SUM;
    } else {
        step->kind = STEP_SGD; /* a running total is plain SGD at a rate of -1 */
        step->rate = -1;
    }
}

static void finish_round(struct task *task)
{
    struct piece *piece = container_of(task, struct piece, compute);
    struct store *store = piece->share->store;
    /* The last reply may be followed by the next round, or by the end of the piece. */
    uint32_t takers = piece->step.input_count;
    atomic_store(&task->missing, store->trainers);
    for (uint32_t rank = 0; rank < takers; rank++)
        work_satisfy(store->work, &piece->orders[rank]->reply);
}

static void join_round(struct piece *piece, struct order *order)
{
    const struct petition *petition = &order->petition;
    struct store *store = piece->share->store;
    if (petition->verb == VERB_PULL) {
        work_satisfy(store->work, &order->reply);
        return;
    }
    if (petition->verb == VERB_INIT)
        atomic_store(&piece->compute.missing, 1);
    if (petition->rank == 0)
        prepare_step(piece, petition, petition->verb == VERB_INIT ? 1 : store->trainers);
    work_satisfy(store->work, &piece->compute);
}

bool store_waits_for(const struct piece *piece, uint32_t asker, uint32_t rank)
{
    const struct share *share = piece->share;
    if (!piece->orders[asker] || rank == asker || share->store->has_left[rank])
        return false;
    if (is_synchronous(share))
        return !piece->orders[rank] && piece->compute.missing < share->store->trainers;
    return piece->clocks[asker] >= piece->clocks[rank] + share->plan.staleness;
}

static bool is_push(const struct order *order)
{
    return order->petition.verb == VERB_PUSH || order->petition.verb == VERB_REDUCE;
}

/* Of the orders that are not too far ahead, serve that of the trainer who is furthest behind. */
static void serve_next(struct piece *piece)
{
    struct store *store = piece->share->store;
    if (piece->is_busy)
        return;
    uint64_t slowest = UINT64_MAX;
    for (uint32_t rank = 0; rank < store->trainers; rank++)
        if (!store->has_left[rank] && piece->clocks[rank] < slowest)
            slowest = piece->clocks[rank];
    for (uint32_t rank = 0; rank < store->trainers; rank++) {
        const struct order *order = piece->orders[rank];
        uint64_t clock = piece->clocks[rank];
        if (!order || store->has_left[rank] ||
            (is_push(order) && clock - slowest >= piece->share->plan.staleness))
            continue;
        if (!piece->is_busy || clock < piece->clocks[piece->serving])
            piece->serving = rank;
        piece->is_busy = true;
    }
    if (!piece->is_busy)
        return;
    prepare_step(piece, &piece->orders[piece->serving]->petition, 1);
    atomic_store(&piece->served.missing, 1);
    atomic_store(&piece->compute.missing, 1);
    work_satisfy(store->work, &piece->compute);
}

static void finish_serving(struct task *task)
{
    struct piece *piece = container_of(task, struct piece, compute);
    work_satisfy(piece->share->store->work, &piece->served);
}

static void after_serving(struct task *task)
{
    struct piece *piece = container_of(task, struct piece, served);
    struct order *order = piece->orders[piece->serving];
    piece->orders[piece->serving] = NULL;
    piece->clocks[piece->serving] += is_push(order);
    piece->is_busy = false;
    work_satisfy(piece->share->store->work, &order->reply);
    serve_next(piece);
}

/* ---- Orders -------------------------------------------------------------------------------- */

static bool is_in_order(const struct share *share, const struct petition *petition)
{
    const struct plan *plan = &share->plan;
    if (petition->first >= plan->piece_count || petition->count < 1 ||
        petition->count > plan->piece_count - petition->first ||
        petition->count > share->store->scratch_count)
        return false;
    if (petition->verb == VERB_INIT && (petition->rank != 0 || !plan_has_optimizer(plan)))
        return false;
    for (uint32_t i = petition->first; i < petition->first + petition->count; i++) {
        const struct piece *piece = &share->pieces[i];
        if (!piece_is_here(piece) || piece->orders[petition->rank])
            return false;
    }
    return true;
}

/* Gradients that a trainer could not put on this server's device are copied there. */
static int bring_near(struct store *store, ferry_message *request)
{
    size_t count;
    const ferry_tensor *tensors = ferry_tensors(request, &count);
    for (size_t i = 0; i < count; i++) {
        if (tensors[i].device == store->device)
            continue;
        int64_t deadline = ferry_deadline(PATIENCE_SECONDS);
        int rc = ferry_land(request, store->device, store->stream, deadline);
        return rc < 0 ? rc : ferry_synchronize(request, FERRY_FOREVER);
    }
    return 0;
}

int store_take(struct store *store, const struct petition *petition, ferry_message *request)
{
    struct share *share = store_find(store, petition->group);
    struct order *order = malloc(sizeof(*order));
    if (!order) {
        ferry_release(request, store->stream);
        return fail_out_of_memory();
    }
    *order = (struct order){.reply = {.missing = petition->count, .done = reply},
                            .share = share,
                            .request = request,
                            .petition = *petition};
    DL_APPEND(store->orders, order);
    if (!share || !is_in_order(share, petition))
        return fail(-EPROTO, "trainer %u sent a slice out of turn", petition->rank);

    const ferry_tensor *gradients = NULL;
    if (petition->verb != VERB_PULL) {
        int rc = bring_near(store, request);
        if (rc < 0)
            return rc;
        gradients = plan_tensors_of(&share->plan, petition->first, petition->count, request);
        if (!gradients)
            return fail(-EPROTO, "trainer %u sent tensors that it did not declare", petition->rank);
    }
    for (uint32_t i = 0; i < petition->count; i++) {
        struct piece *piece = &share->pieces[petition->first + i];
        piece->inputs[petition->rank] = gradients ? gradients[i].data : NULL;
        piece->orders[petition->rank] = order;
        if (is_synchronous(share))
            join_round(piece, order);
        else
            serve_next(piece);
    }
    return 0;
}

const char *store_drop_trainer(struct store *store, uint32_t rank)
{
    store->has_left[rank] = true;
    for (struct share *share = store->shares; share; share = share->next) {
        for (uint32_t i = 0; i < share->plan.piece_count; i++) {
            struct piece *piece = &share->pieces[i];
            if (!piece_is_here(piece))
                continue;
            if (!is_synchronous(share))
                serve_next(piece);
            else if (piece->compute.missing % store->trainers != 0)
                return share->plan.keys[share->plan.pieces[i].key].name;
        }
    }
    return NULL;
}

/* ---- Shares -------------------------------------------------------------------------------- */

struct share *store_find(struct store *store, uint32_t group)
{
    struct share *share;
    LL_SEARCH_SCALAR(store->shares, share, group, group);
    return share;
}

static void destroy_share(struct share *share)
{
    struct store *store = share->store;
    for (uint32_t i = 0; share->pieces && i < share->plan.piece_count; i++) {
        free(share->pieces[i].inputs);
        free(share->pieces[i].orders);
        free(share->pieces[i].clocks);
    }
    if (share->results)
        ferry_free(store->client, share->results, store->stream);
    if (store->gpu)
        accelerator_free(store->gpu, share->state);
    else
        free(share->state);
    free(share->pieces);
    plan_destroy(&share->plan);
    free(share);
}

/* Hands out the float32 arrays of the optimizer's state, or only counts them if `base` is NULL. */
struct carver {
    float *base;
    size_t floats;
};

static float *carve(struct carver *carver, size_t elements)
{
    float *array = carver->base ? carver->base + carver->floats : NULL;
    carver->floats += plan_padded(elements * sizeof(float)) / sizeof(float);
    return array;
}

/* Point the pieces at their memory, and return how many floats of state that takes. */
static size_t lay_out(struct share *share)
{
    const struct plan *plan = &share->plan;
    struct carver carver = {share->state, 0};
    share->result_bytes = 0;
    for (struct piece *piece = share->pieces; piece < share->pieces + plan->piece_count; piece++) {
        struct step *step = &piece->step;
        if (!piece_is_here(piece))
            continue;
        piece->result = share->results ? share->results + share->result_bytes : NULL;
        share->result_bytes += plan_padded(step->elements * ferry_dtype_bits(step->dtype) / 8);
        if (is_synchronous(share) && plan_has_optimizer(plan) && step->dtype == FERRY_FLOAT32)
            step->master = (float *)piece->result;
        else if (!is_synchronous(share) || plan_has_optimizer(plan))
            step->master = carve(&carver, step->elements);
        if (plan_has_optimizer(plan))
            step->first = carve(&carver, step->elements);
        if (plan->rule == FERRY_PARAMS_ADAMW)
            step->second = carve(&carver, step->elements);
    }
    return carver.floats;
}

static int make_piece(struct share *share, uint32_t index)
{
    const struct plan *plan = &share->plan;
    uint32_t trainers = share->store->trainers;
    struct piece *piece = &share->pieces[index];
    *piece = (struct piece){
        .compute = {.ranked.priority = plan_priority(share->group, index),
                    .missing = trainers,
                    .step = &piece->step,
                    .done = is_synchronous(share) ? finish_round : finish_serving},
        .step = {.elements = (size_t)plan->pieces[index].elements,
                 .dtype = plan->keys[plan->pieces[index].key].dtype,
                 .bypass_cache = plan->bytes > CACHED_GROUP_BYTES_MAX},
        .served.done = after_serving,
        .share = share,
        .inputs = calloc(trainers, sizeof(const void *)),
        .orders = calloc(trainers, sizeof(struct order *)),
        .clocks = calloc(trainers, sizeof(uint64_t)),
    };
    return piece->inputs && piece->orders && piece->clocks ? 0 : fail_out_of_memory();
}

static int make_pieces(struct share *share)
{
    struct store *store = share->store;
    const struct plan *plan = &share->plan;
    share->pieces = calloc(plan->piece_count + 1, sizeof(*share->pieces));
    if (!share->pieces)
        return fail_out_of_memory();
    for (uint32_t i = 0; i < plan->piece_count; i++) {
        const struct plan_slice *slice = &plan->slices[plan->pieces[i].slice];
        if (slice->server != store->server)
            continue;
        if (slice->piece_count > store->scratch_count) {
            ferry_tensor *grown = realloc(store->scratch, slice->piece_count * sizeof(*grown));
            if (!grown)
                return fail_out_of_memory();
            store->scratch = grown;
            store->scratch_count = slice->piece_count;
        }
        int rc = make_piece(share, i);
        if (rc < 0)
            return rc;
    }
    return 0;
}

static int allocate_state(struct share *share, size_t bytes)
{
    if (share->store->gpu)
        return accelerator_alloc(share->store->gpu, bytes, (void **)&share->state);
    share->state = aligned_alloc(FERRY_ALIGNMENT, bytes);
    if (!share->state)
        return fail(-ENOMEM, "no memory for %zu bytes of optimizer state: add servers", bytes);
    memset(share->state, 0, bytes);
    return 0;
}

/* Its results, and a gradient from every trainer. */
static double pool_bytes_of(const struct share *share)
{
    uint32_t trainers = share->store->trainers;
    return (double)share->result_bytes * (trainers + (is_synchronous(share) ? 1 : trainers));
}

/* A smaller pool would do while the trainers keep in step. But once one is late the others' pushes
 * fill it, and they are released only when the late one's have found room. */
static int check_pool(const struct share *added)
{
    struct store *store = added->store;
    double needed = pool_bytes_of(added);
    for (const struct share *share = store->shares; share; share = share->next)
        needed += pool_bytes_of(share);
    needed *= store->servers_in_pool;
    uint64_t size;
    int rc = ferry_pool_size(store->client, store->device, &size);
    if (rc < 0 || needed <= (double)size)
        return rc;
    return fail(-EMSGSIZE,
                "no room for the results of key '%.200s' and the gradients of %u trainers: they "
                "need %.0f MiB of its broker's %s pool, which has %.0f MiB; raise its size, or add "
                "servers on other hosts",
                added->plan.keys[0].name, store->trainers, ceil(needed / MIB),
                store->gpu ? "GPU" : "host", floor((double)size / MIB));
}

static int allocate(struct share *share)
{
    struct store *store = share->store;
    size_t state_bytes = lay_out(share) * sizeof(float);
    if (!share->result_bytes)
        return 0;
    int rc = check_pool(share);
    if (rc < 0)
        return rc;
    size_t bytes = share->result_bytes * (is_synchronous(share) ? 1 : store->trainers);
    rc = ferry_alloc(store->client, bytes, store->device, ferry_deadline(PATIENCE_SECONDS),
                     (void **)&share->results);
    if (rc < 0)
        return fail(rc == -ETIMEDOUT ? -ENOMEM : rc, "no room for the results of key '%.200s': %s",
                    share->plan.keys[0].name, ferry_last_error());
    if (state_bytes)
        rc = allocate_state(share, state_bytes);
    lay_out(share);
    return rc;
}

int store_declare(struct store *store, uint32_t group, struct plan *plan)
{
    if (store_find(store, group))
        return fail(-EPROTO, "group %u is declared twice", group);
    struct share *share = malloc(sizeof(*share));
    if (!share)
        return fail_out_of_memory();
    *share = (struct share){.store = store, .group = group, .plan = *plan};
    *plan = (struct plan){0};
    int rc = make_pieces(share);
    if (rc == 0)
        rc = allocate(share);
    if (rc < 0)
        destroy_share(share);
    else
        LL_APPEND(store->shares, share);
    return rc;
}

int store_forget(struct store *store, uint32_t group)
{
    struct share *share = store_find(store, group);
    struct order *order;
    DL_SEARCH_SCALAR(store->orders, order, share, share);
    if (!share || order)
        return fail(-EPROTO, "group %u is unknown, or still in use", group);
    LL_DELETE(store->shares, share);
    destroy_share(share);
    return 0;
}

void store_destroy(struct store *store)
{
    struct order *order, *later;
    DL_FOREACH_SAFE (store->orders, order, later)
        close_order(store, order);
    struct share *share, *next;
    LL_FOREACH_SAFE (store->shares, share, next)
        destroy_share(share);
    free(store->scratch);
}
