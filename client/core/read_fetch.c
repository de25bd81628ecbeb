/* client/core/read_fetch.c: brings boxes of tensors from another host.
 *
 * Two batches take turns. Each has a window of the host pool: while the broker pulls into one, the
 * other is copied out. A box that is too much for a batch is halved until it fits.
 *
 * A window is a block of its own, so the broker keeps it from reuse if a pull outlives this call.
 * Nothing can give the caller's memory that protection, so a pull goes straight into an allocation
 * of the caller's only if neither a deadline nor a signal can end the wait for it. */
#include <stdlib.h>
#include <string.h>

#include "client/core/copy_host.h"
#include "client/core/read.h"

#define WINDOW_BYTES (UINT64_C(8) << 20)
#define WINDOWS_PER_POOL 16 /* so a small pool gives no more than an eighth to one read */
#define WINDOW_ALIGNMENT 16 /* the widest element */
#define BATCH_NUMBERS (8 * FETCH_RANGES_MAX)

/* A box on its way, with strides spelled out. */
struct slab {
    uint32_t part;
    pool_address source;
    struct copy_side from, to;
    int32_t ndim;
    int64_t shape[FERRY_DIMS_MAX], from_strides[FERRY_DIMS_MAX], to_strides[FERRY_DIMS_MAX];
};

/* How a box lies in memory: a pattern of runs, which its first `outer_ndim` axes repeat. */
struct pattern {
    uint64_t run_bytes, run_count, stride, repeats;
    int32_t outer_ndim;
};

struct batch {
    struct call call;
    bool is_in_flight;
    struct piece *window;
    uint32_t part, block;
    uint64_t window_used, run_count;
    size_t range_count, copy_count, number_count;
    struct fetch_range ranges[FETCH_RANGES_MAX];
    struct copy copies[FETCH_RANGES_MAX]; /* out of the window */
    int64_t numbers[BATCH_NUMBERS];       /* their shapes and strides */
};

struct fetch {
    ferry_client *client;
    ferry_message *message;
    void *stream;
    int64_t deadline;
    uint64_t window_bytes;
    struct batch *filling, *other;
    struct batch batches[2];
};

static struct pattern pattern_of(const struct slab *slab, ferry_dtype dtype, const int64_t *strides)
{
    struct pattern pattern = {ferry_dtype_bits(dtype) / 8, 1, 0, 1, 0};
    int32_t i = slab->ndim - 1;
    for (; i >= 0 && (slab->shape[i] == 1 || (uint64_t)strides[i] == pattern.run_bytes); i--)
        pattern.run_bytes *= slab->shape[i];
    pattern.stride = i >= 0 ? (uint64_t)strides[i] : pattern.run_bytes;
    for (; i >= 0 &&
           (slab->shape[i] == 1 || (uint64_t)strides[i] == pattern.run_count * pattern.stride);
         i--)
        pattern.run_count *= slab->shape[i];
    pattern.outer_ndim = i + 1;
    for (; i >= 0; i--)
        pattern.repeats *= slab->shape[i];
    return pattern;
}

static uint64_t pattern_bytes(struct pattern pattern)
{
    return pattern.run_bytes * pattern.run_count * pattern.repeats;
}

static void batch_clear(struct batch *batch)
{
    batch->is_in_flight = false;
    batch->window_used = batch->run_count = 0;
    batch->range_count = batch->copy_count = batch->number_count = 0;
}

static int batch_finish(struct fetch *fetch, struct batch *batch)
{
    if (!batch->is_in_flight)
        return 0;
    int status = rpc_end(fetch->client, &batch->call, fetch->deadline);
    if (status == 0 && batch->copy_count)
        status = copy_all(fetch->client, batch->copies, batch->copy_count, fetch->stream,
                          &fetch->message->work);
    batch_clear(batch);
    return status;
}

/* Send the batch that was being filled, and finish the other so that it can be filled next. */
static int take_turns(struct fetch *fetch)
{
    struct batch *batch = fetch->filling;
    if (batch->range_count) {
        batch->call = (struct call){.request = {.type = REQUEST_FETCH,
                                                .port = {.handle = fetch->message->port_handle,
                                                         .part = batch->part,
                                                         .token = fetch->message->token,
                                                         .block = batch->block}},
                                    .tail = batch->ranges,
                                    .tail_bytes = batch->range_count * sizeof *batch->ranges};
        int status = rpc_begin(fetch->client, &batch->call, fetch->deadline);
        if (status < 0)
            return status;
        batch->is_in_flight = true;
    }
    fetch->filling = fetch->other;
    fetch->other = batch;
    return batch_finish(fetch, fetch->filling);
}

static void add_ranges(struct batch *batch, const struct slab *slab, struct pattern pattern,
                       pool_address destination)
{
    for (uint64_t repeat = 0; repeat < pattern.repeats; repeat++) {
        pool_address source = slab->source;
        uint64_t rest = repeat;
        for (int32_t i = pattern.outer_ndim - 1; i >= 0; rest /= slab->shape[i--])
            source += rest % slab->shape[i] * slab->from_strides[i];
        batch->ranges[batch->range_count++] = (struct fetch_range){
            source, destination, pattern.run_bytes, pattern.run_count, pattern.stride};
        destination += pattern.run_bytes * pattern.run_count;
    }
    batch->run_count += pattern.run_count * pattern.repeats;
    batch->part = slab->part;
}

static int add_through_window(struct fetch *fetch, const struct slab *slab, struct pattern pattern)
{
    struct batch *batch = fetch->filling;
    if (!batch->window) {
        int status = heap_alloc_block(fetch->client, POOL_HOST, fetch->window_bytes,
                                      fetch->deadline, &batch->window);
        if (status < 0)
            return status;
    }
    struct piece *piece = batch->window;
    add_ranges(batch, slab, pattern, piece->address + batch->window_used);
    batch->block = piece->block;

    int64_t *shape = batch->numbers + batch->number_count, *strides = shape + slab->ndim;
    batch->number_count += 2 * slab->ndim;
    memcpy(shape, slab->shape, slab->ndim * sizeof *shape);
    memcpy(strides, slab->to_strides, slab->ndim * sizeof *strides);
    batch->copies[batch->copy_count++] = (struct copy){
        .from = {piece->memory + batch->window_used, NULL, slab->from.dtype, FERRY_HOST, 0},
        .to = {slab->to.data, strides, slab->to.dtype, slab->to.device, 0},
        .shape = shape,
        .ndim = slab->ndim};
    batch->window_used += align_up(pattern_bytes(pattern), WINDOW_ALIGNMENT);
    return 0;
}

/* The caller's allocation, if the slab can be pulled straight into it. */
static struct piece *direct_destination(struct fetch *fetch, const struct slab *slab,
                                        uint64_t bytes)
{
    ferry_client *client = fetch->client;
    if (fetch->deadline != FERRY_FOREVER || (client->flags & FERRY_INTERRUPTIBLE) ||
        slab->to.device != FERRY_HOST || slab->to.dtype != slab->from.dtype ||
        pattern_of(slab, slab->to.dtype, slab->to_strides).run_bytes != bytes)
        return NULL;
    client_lock(client);
    struct piece *piece = allocation_find(&client->heap, slab->to.data, bytes);
    client_unlock(client);
    return piece;
}

static bool batch_has_room(const struct fetch *fetch, const struct slab *slab,
                           struct pattern pattern, const struct piece *direct)
{
    const struct batch *batch = fetch->filling;
    if (batch->range_count) {
        bool is_same_block = direct ? batch->block == direct->block : batch->copy_count > 0;
        if (batch->part != slab->part || !is_same_block)
            return false;
    }
    return batch->range_count + pattern.repeats <= FETCH_RANGES_MAX &&
           batch->run_count + pattern.run_count * pattern.repeats <= FETCH_RUNS_MAX &&
           (direct || (batch->window_used + pattern_bytes(pattern) <= fetch->window_bytes &&
                       batch->number_count + 2 * slab->ndim <= BATCH_NUMBERS));
}

static int add_slab(struct fetch *fetch, struct slab *slab);

static int add_halves(struct fetch *fetch, struct slab *slab)
{
    int32_t axis = 0;
    while (slab->shape[axis] == 1)
        axis++;
    pool_address source = slab->source;
    char *destination = slab->to.data;
    int64_t count = slab->shape[axis], half = count / 2;

    slab->shape[axis] = half;
    int status = add_slab(fetch, slab);
    slab->shape[axis] = count - half;
    slab->source = source + half * slab->from_strides[axis];
    slab->to.data = destination + half * slab->to_strides[axis];
    if (status == 0)
        status = add_slab(fetch, slab);
    slab->shape[axis] = count;
    return status;
}

/* Leaves the slab's shape as it was, but not its addresses. */
static int add_slab(struct fetch *fetch, struct slab *slab)
{
    struct pattern pattern = pattern_of(slab, slab->from.dtype, slab->from_strides);
    struct piece *direct = direct_destination(fetch, slab, pattern_bytes(pattern));
    if (fetch->filling->range_count && !batch_has_room(fetch, slab, pattern, direct)) {
        int status = take_turns(fetch);
        if (status < 0)
            return status;
    }
    if (!batch_has_room(fetch, slab, pattern, direct))
        return add_halves(fetch, slab);
    if (!direct)
        return add_through_window(fetch, slab, pattern);
    add_ranges(fetch->filling, slab, pattern,
               direct->address + ((char *)slab->to.data - direct->memory));
    fetch->filling->block = direct->block;
    return 0;
}

static int add_cut(struct fetch *fetch, const struct remote_cut *cut, uint32_t part)
{
    struct copy copy = cut->copy;
    int64_t bytes = (int64_t)copy_bytes(&copy);
    if (ferry_dtype_bits(copy.from.dtype) % 8) {
        copy.from.dtype = copy.to.dtype = FERRY_UINT8;
        copy.shape = &bytes;
        copy.ndim = 1;
    }
    struct slab slab = {
        .part = part, .source = cut->source, .from = copy.from, .to = copy.to, .ndim = copy.ndim};
    for (int32_t i = 0; i < copy.ndim; i++)
        slab.shape[i] = copy.shape[i];
    copy_strides(&copy.from, copy.shape, copy.ndim, slab.from_strides);
    copy_strides(&copy.to, copy.shape, copy.ndim, slab.to_strides);
    return add_slab(fetch, &slab);
}

static uint64_t window_size(const ferry_client *client, const struct remote_cut *cuts, size_t count)
{
    uint64_t most = client->pools[POOL_HOST].bytes / WINDOWS_PER_POOL, wanted = 0;
    if (most > WINDOW_BYTES)
        most = WINDOW_BYTES;
    for (size_t i = 0; i < count && wanted < most; i++) {
        struct copy packed = cuts[i].copy;
        packed.to.dtype = packed.from.dtype;
        wanted += align_up(copy_bytes(&packed), WINDOW_ALIGNMENT);
    }
    return align_up(wanted < most ? wanted : most, FERRY_ALIGNMENT);
}

/* Only a failure leaves a batch in flight, and its reason is the one to keep. */
static void batch_close(struct fetch *fetch, struct batch *batch)
{
    if (batch->is_in_flight) {
        char reason[2 * NOTICE_BYTES] = "";
        strncat(reason, ferry_last_error(), sizeof reason - 1);
        rpc_end(fetch->client, &batch->call, batch->copy_count ? FERRY_NOW : fetch->deadline);
        ferry_set_error("%s", reason);
    }
    if (batch->window) {
        client_lock(fetch->client);
        piece_drop(fetch->client, batch->window);
        client_unlock(fetch->client);
    }
}

int read_fetch(ferry_message *message, const struct remote_cut *cuts, size_t count, void *stream,
               int64_t deadline)
{
    ferry_client *client = message->client;
    int status = client_check(client);
    if (status < 0)
        return status;
    struct fetch *fetch = malloc(sizeof *fetch);
    if (!fetch)
        return fail_out_of_memory();
    fetch->client = client;
    fetch->message = message;
    fetch->stream = stream;
    fetch->deadline = deadline_with_grace(deadline);
    fetch->window_bytes = window_size(client, cuts, count);
    fetch->filling = &fetch->batches[0];
    fetch->other = &fetch->batches[1];
    for (int i = 0; i < 2; i++) {
        batch_clear(&fetch->batches[i]);
        fetch->batches[i].window = NULL;
    }

    uint32_t part = 0;
    for (size_t i = 0; status == 0 && i < count; i++) {
        while (cuts[i].tensor >= message->parts[part].first + message->parts[part].count)
            part++;
        status = add_cut(fetch, &cuts[i], part);
    }
    if (status == 0)
        status = take_turns(fetch);
    if (status == 0)
        status = batch_finish(fetch, fetch->other);

    batch_close(fetch, fetch->filling);
    batch_close(fetch, fetch->other);
    free(fetch);
    return status;
}
