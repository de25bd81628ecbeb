/* client/params/transfers.c: push, pull, reduce, wait and view, on the caller's side. A call checks
 * all of its tensors before it stages any, so one that fails has started nothing. */
#include <errno.h>
#include <unistd.h>
#include <utlist.h>

#include "client/params/accelerator.h"
#include "client/params/failure.h"
#include "client/params/trainer.h"

#define INTERRUPT_CHECK_SECONDS 0.1

struct transfer {
    const ferry_tensor *gradients, *results;
    size_t count;
    bool pulls; /* with NULL `results`, into views */
    void *stream;
    struct key **keys;
    ferry_device gpu;
};

int trainer_check(const ferry_params_trainer *trainer)
{
    if (!trainer)
        return fail(-EINVAL, "the trainer is NULL");
    if (trainer->pid != getpid())
        return fail(-ECHILD, "this trainer belongs to the process that this one was forked from");
    return 0;
}

static int check_job(const ferry_params_trainer *trainer)
{
    return trainer->failure ? fail(trainer->failure, "%s", trainer->cause) : 0;
}

static int find_key(ferry_params_trainer *trainer, const char *name, struct key **found)
{
    if (!name)
        return fail(-EINVAL, "a tensor has no name: give it that of its key");
    HASH_FIND_STR(trainer->keys, name, *found);
    return *found ? 0 : fail(-ENOENT, "there is no key '%.300s': declare it first", name);
}

/* Calls mostly list keys as they were declared, and a neighbour is in the cache when the table of
 * names is not. */
static struct key *neighbour_named(struct key *key, const char *name)
{
    struct key *next = key + 1;
    bool is_in_group = next < key->group->keys + key->group->plan.key_count;
    return name && is_in_group && strcmp(next->plan->name, name) == 0 ? next : NULL;
}

/* ---- Checking ------------------------------------------------------------------------------ */

/* Of a tensor whose dtype and shape are those of a key. */
static int check_memory(const ferry_tensor *tensor)
{
    int64_t element = ferry_dtype_bits(tensor->dtype) / 8, stride = element;
    bool is_contiguous = true;
    for (int32_t i = tensor->ndim; i-- > 0; stride *= tensor->shape[i])
        is_contiguous &= !tensor->strides || tensor->shape[i] == 1 || tensor->strides[i] == stride;
    if (stride == 0)
        return 0;
    if (!tensor->data || tensor->device < FERRY_HOST)
        return fail(-EINVAL, "key '%.300s' is given no memory", tensor->name);
    if (!is_contiguous || (uintptr_t)tensor->data % (uintptr_t)element)
        return fail(-EINVAL,
                    "key '%.300s' is given memory that is not contiguous and aligned: copy it",
                    tensor->name);
    return 0;
}

int trainer_check_sources(const ferry_tensor *tensors, size_t count)
{
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < count; i++)
        rc = check_memory(&tensors[i]);
    return rc;
}

static int check_tensor(struct transfer *transfer, const struct key *key,
                        const ferry_tensor *tensor)
{
    const struct plan_key *plan = key->plan;
    if (!plan_key_has_type(plan, tensor->dtype, tensor->shape, tensor->ndim))
        return fail(-EINVAL, "key '%.300s' was declared as %s, but is given %s", plan->name,
                    plan_type_text(plan->dtype, plan->shape, plan->ndim).text,
                    plan_type_text(tensor->dtype, tensor->shape, tensor->ndim).text);
    ferry_device used = transfer->gpu ? transfer->gpu : key->group->trainer->device;
    if (tensor->device != FERRY_HOST && used && tensor->device != used)
        return fail(-EINVAL,
                    "key '%.300s' is on cuda:%d, but this trainer uses cuda:%d: run one for "
                    "each GPU",
                    plan->name, tensor->device - FERRY_CUDA(0), used - FERRY_CUDA(0));
    if (tensor->device > FERRY_HOST)
        transfer->gpu = tensor->device;
    return check_memory(tensor);
}

static int check_key(ferry_params_trainer *trainer, struct transfer *transfer, size_t index)
{
    const ferry_tensor *gradient = transfer->gradients ? &transfer->gradients[index] : NULL;
    const ferry_tensor *result = transfer->results ? &transfer->results[index] : NULL;
    const char *name = (gradient ? gradient : result)->name;
    struct key *key = index ? neighbour_named(transfer->keys[index - 1], name) : NULL;
    int rc = key ? 0 : find_key(trainer, name, &key);
    if (rc < 0)
        return rc;
    if (gradient && result && result->name != name &&
        (!result->name || strcmp(result->name, name) != 0))
        return fail(-EINVAL, "result %zu must have the name of its gradient, '%.300s'", index,
                    name);
    if (key->call == trainer->calls)
        return fail(-EINVAL, "key '%.300s' is given twice", name);
    if (key->is_pulling || (gradient && key->is_pushing))
        return fail(-EBUSY, "key '%.300s' is still being %s: wait for it first", name,
                    key->is_pushing ? "pushed" : "pulled");
    if (!gradient && !key->has_result)
        return fail(-ENODATA, "key '%.300s' has no result yet: push it first", name);
    key->call = trainer->calls;
    transfer->keys[index] = key;
    if (gradient)
        rc = check_tensor(transfer, key, gradient);
    return rc == 0 && result && result->data ? check_tensor(transfer, key, result) : rc;
}

/* ---- Ordering with the GPU ----------------------------------------------------------------- */

static int open_gpu(ferry_params_trainer *trainer, ferry_device device)
{
    int rc = accelerator_open(trainer->client, device, &trainer->gpu);
    if (rc < 0)
        return rc;
    uint64_t bytes;
    trainer->device = device;
    trainer->has_gpu_pool = ferry_pool_size(trainer->client, device, &bytes) == 0;
    trainer->out_stream = accelerator_stream(trainer->gpu, 0);
    trainer->in_stream = accelerator_stream(trainer->gpu, 1);
    return 0;
}

static bool is_on_gpu(const ferry_tensor *tensors, size_t index)
{
    return tensors && tensors[index].data && tensors[index].device != FERRY_HOST;
}

/* A request lets the server overwrite the last result, so that must have landed before it leaves.
 */
static int order_with_gpu(ferry_params_trainer *trainer, const struct transfer *transfer)
{
    int rc = trainer->gpu ? 0 : open_gpu(trainer, transfer->gpu);
    if (rc == 0 && trainer->landed && transfer->gpu)
        rc = accelerator_follow(trainer->gpu, transfer->stream, trainer->landed);
    for (size_t i = 0; rc == 0 && i < transfer->count; i++) {
        struct key *key = transfer->keys[i];
        if (!is_on_gpu(transfer->gradients, i) && key->target.device != FERRY_HOST &&
            (transfer->gradients || key->group->plan.staleness))
            rc = accelerator_drain(trainer->gpu, trainer->in_stream);
        if (rc == 0 && (is_on_gpu(transfer->gradients, i) || is_on_gpu(transfer->results, i)))
            rc = accelerator_mark(trainer->gpu, &key->ready, transfer->stream);
    }
    return rc;
}

/* ---- Staging ------------------------------------------------------------------------------- */

void key_drop_view(struct key *key, void *stream)
{
    struct exchange **holders = key->group->holders + key->plan->first_piece;
    for (uint32_t i = 0; key->has_view && i < key->plan->piece_count; i++) {
        if (holders[i])
            exchange_drop(holders[i], stream);
        holders[i] = NULL;
    }
    key->has_view = false;
}

static struct place place_of(const ferry_tensor *tensors, size_t index)
{
    return tensors && tensors[index].data
               ? (struct place){tensors[index].data, tensors[index].device}
               : (struct place){0};
}

static void stage(ferry_params_trainer *trainer, const struct transfer *transfer, size_t index)
{
    struct key *key = transfer->keys[index];
    ferry_params_group *group = key->group;
    bool pushes = transfer->gradients;
    key_drop_view(key, transfer->stream);
    if (!key->is_pushing)
        DL_APPEND(trainer->open_keys, key);
    if (pushes) {
        key->source = place_of(transfer->gradients, index);
        key->is_pushing = key->has_result = true;
    }
    if (transfer->pulls) {
        key->target = place_of(transfer->results, index);
        key->has_view = !key->target.data;
        key->is_pulling = true;
    }
    uint32_t first = key->plan->first_piece, count = key->plan->piece_count;
    for (uint32_t i = first; i < first + count; i++) {
        struct slice *slice = &group->slices[group->plan.pieces[i].slice];
        if (pushes) {
            group->stages[i].push = STAGE_STAGED;
            if (slice->staged_pushes++ == 0)
                DL_APPEND(trainer->staged, slice);
        }
        if (transfer->pulls)
            group->stages[i].pull = STAGE_STAGED;
        if (pushes ? slice->staged_pushes == slice->plan->piece_count
                   : group->stages[i].push == STAGE_IDLE)
            slice_make_due(slice);
    }
    key->pending += count * (pushes + transfer->pulls);
    trainer->pending += (uint64_t)count * (pushes + transfer->pulls);
}

static int start(ferry_params_trainer *trainer, struct transfer transfer)
{
    int rc = trainer_check(trainer);
    if (rc < 0)
        return rc;
    if (transfer.count && !transfer.gradients && !transfer.results)
        return fail(-EINVAL, "the tensors are NULL");
    transfer.keys = calloc(transfer.count + 1, sizeof(struct key *));
    if (!transfer.keys)
        return fail_out_of_memory();
    pthread_mutex_lock(&trainer->lock);
    trainer->calls++;
    rc = check_job(trainer);
    for (size_t i = 0; rc == 0 && i < transfer.count; i++)
        rc = check_key(trainer, &transfer, i);
    if (rc == 0 && (transfer.gpu || trainer->gpu))
        rc = order_with_gpu(trainer, &transfer);
    for (size_t i = 0; rc == 0 && i < transfer.count; i++)
        stage(trainer, &transfer, i);
    if (trainer->due)
        courier_ring(trainer);
    pthread_mutex_unlock(&trainer->lock);
    free(transfer.keys);
    return rc;
}

int ferry_params_push(ferry_params_trainer *trainer, const ferry_tensor *gradients, size_t count,
                      void *stream)
{
    return start(trainer,
                 (struct transfer){.gradients = gradients, .count = count, .stream = stream});
}

int ferry_params_pull(ferry_params_trainer *trainer, const ferry_tensor *results, size_t count,
                      void *stream)
{
    return start(trainer, (struct transfer){
                              .results = results, .count = count, .pulls = true, .stream = stream});
}

int ferry_params_reduce(ferry_params_trainer *trainer, const ferry_tensor *gradients,
                        const ferry_tensor *results, size_t count, void *stream)
{
    if (count && !gradients)
        return fail(-EINVAL, "the gradients are NULL");
    return start(trainer, (struct transfer){.gradients = gradients,
                                            .results = results,
                                            .count = count,
                                            .pulls = true,
                                            .stream = stream});
}

/* ---- Waiting ------------------------------------------------------------------------------- */

void trainer_flush(ferry_params_trainer *trainer)
{
    for (struct slice *slice = trainer->staged; slice; slice = slice->next) {
        slice->must_flush = true;
        slice_make_due(slice);
    }
    if (trainer->due)
        courier_ring(trainer);
}

int trainer_sleep(ferry_params_trainer *trainer, int64_t deadline)
{
    if (trainer->failure)
        return check_job(trainer);
    int64_t until = trainer->is_interrupted ? ferry_deadline(INTERRUPT_CHECK_SECONDS) : deadline;
    if (condition_wait(&trainer->changed, &trainer->lock, until < deadline ? until : deadline))
        return 0;
    if (until >= deadline)
        return -ETIMEDOUT;
    pthread_mutex_unlock(&trainer->lock);
    int is_interrupted = trainer->is_interrupted(trainer->context);
    pthread_mutex_lock(&trainer->lock);
    return is_interrupted ? fail(-EINTR, "the wait for the parameter servers was interrupted") : 0;
}

static int explain_timeout(ferry_params_trainer *trainer, const struct key *key, int64_t deadline)
{
    if (!key)
        for (key = trainer->open_keys; !key->pending;)
            key = key->next;
    if (deadline == FERRY_NOW)
        return fail(-ETIMEDOUT, "key '%.300s' is still under way", key->plan->name);
    const ferry_params_group *group = key->group;
    uint32_t piece = key->plan->first_piece;
    while (group->stages[piece].push == STAGE_IDLE && group->stages[piece].pull == STAGE_IDLE)
        piece++;
    uint32_t server = group->plan.slices[group->plan.pieces[piece].slice].server;
    return trainer_explain_timeout(trainer, server, key, piece);
}

/* Returns whether a result landed on the GPU. */
static bool close_key(ferry_params_trainer *trainer, struct key *key)
{
    bool has_landed = key->is_pulling && key->target.device != FERRY_HOST;
    if (key->is_pushing || key->is_pulling)
        DL_DELETE(trainer->open_keys, key);
    key->is_pushing = key->is_pulling = key->is_awaited = false;
    return has_landed;
}

static int follow_results(ferry_params_trainer *trainer, void *stream)
{
    int rc = accelerator_mark(trainer->gpu, &trainer->landed, trainer->in_stream);
    return rc < 0 ? rc : accelerator_follow(trainer->gpu, stream, trainer->landed);
}

static int await(ferry_params_trainer *trainer, struct key *key, void *stream, int64_t deadline)
{
    int rc = 0;
    while (rc == 0 && (key ? key->pending : trainer->pending)) {
        trainer_flush(trainer);
        if (key)
            key->is_awaited = true;
        rc = trainer_sleep(trainer, deadline);
    }
    if (key ? key->pending : trainer->pending)
        return rc == -ETIMEDOUT ? explain_timeout(trainer, key, deadline) : rc;
    if (rc == -EINTR)
        return rc;
    bool has_landed = key && close_key(trainer, key);
    while (!key && trainer->open_keys)
        has_landed |= close_key(trainer, trainer->open_keys);
    return has_landed ? follow_results(trainer, stream) : 0;
}

int ferry_params_wait(ferry_params_trainer *trainer, const char *key, void *stream,
                      int64_t deadline)
{
    int rc = trainer_check(trainer);
    if (rc < 0)
        return rc;
    pthread_mutex_lock(&trainer->lock);
    struct key *found = NULL;
    rc = check_job(trainer);
    if (rc == 0 && key)
        rc = find_key(trainer, key, &found);
    if (rc == 0)
        rc = await(trainer, found, stream, deadline);
    pthread_mutex_unlock(&trainer->lock);
    return rc;
}

/* ---- Views --------------------------------------------------------------------------------- */

struct ferry_params_hold {
    uint32_t count;
    struct exchange *exchanges[]; /* for each piece of the key */
};

static int find_view(ferry_params_trainer *trainer, const char *name, struct key **found)
{
    int rc = find_key(trainer, name, found);
    if (rc == 0 && (!(*found)->has_view || (*found)->is_pulling))
        return fail(-ENODATA, "key '%.300s' has no view: pull it with no destination, and wait",
                    name);
    return rc;
}

int ferry_params_view(ferry_params_trainer *trainer, const char *key, const ferry_tensor **shards,
                      size_t *count)
{
    int rc = trainer_check(trainer);
    if (rc < 0)
        return rc;
    if (!shards || !count)
        return fail(-EINVAL, "ferry_params_view() needs places for the shards and their count");
    pthread_mutex_lock(&trainer->lock);
    struct key *found;
    rc = find_view(trainer, key, &found);
    if (rc == 0) {
        *shards = found->group->shards + found->plan->first_piece;
        *count = found->plan->piece_count;
    }
    pthread_mutex_unlock(&trainer->lock);
    return rc;
}

/* With the lock. */
static ferry_params_hold *hold_view(const struct key *key)
{
    uint32_t count = key->plan->piece_count;
    ferry_params_hold *hold = malloc(sizeof(*hold) + count * sizeof(struct exchange *));
    if (!hold)
        return NULL;
    hold->count = count;
    for (uint32_t i = 0; i < count; i++) {
        hold->exchanges[i] = key->group->holders[key->plan->first_piece + i];
        hold->exchanges[i]->holders++;
    }
    return hold;
}

static int repoint_view(const struct key *key, const ferry_params_hold *hold, uint32_t which,
                        void *stream, int64_t deadline)
{
    ferry_params_group *group = key->group;
    int rc = 0;
    pthread_mutex_lock(&group->trainer->repointing);
    for (uint32_t i = 0; rc == 0 && i < hold->count; i++) {
        const struct exchange *exchange = hold->exchanges[i];
        uint32_t piece = key->plan->first_piece + i;
        size_t count;
        rc = ferry_make_writable(exchange->reply, which, stream, deadline);
        group->shards[piece].data =
            ferry_tensors(exchange->reply, &count)[piece - exchange->petition.first].data;
    }
    pthread_mutex_unlock(&group->trainer->repointing);
    return rc;
}

int ferry_params_make_writable(ferry_params_trainer *trainer, const char *key, uint32_t which,
                               void *stream, int64_t deadline, ferry_params_hold **hold)
{
    int rc = trainer_check(trainer);
    if (rc < 0)
        return rc;
    if (!hold)
        return fail(-EINVAL, "ferry_params_make_writable() needs a place for the hold");
    pthread_mutex_lock(&trainer->lock);
    struct key *found;
    rc = find_view(trainer, key, &found);
    ferry_params_hold *made = rc == 0 ? hold_view(found) : NULL;
    pthread_mutex_unlock(&trainer->lock);
    if (!made)
        return rc < 0 ? rc : fail_out_of_memory();
    rc = repoint_view(found, made, which, stream, deadline);
    if (rc < 0)
        ferry_params_release(made, stream);
    else
        *hold = made;
    return rc;
}

void ferry_params_release(ferry_params_hold *hold, void *stream)
{
    for (uint32_t i = 0; hold && i < hold->count; i++)
        exchange_drop(hold->exchanges[i], stream);
    free(hold);
}
