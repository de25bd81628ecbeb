/* broker/move/staging.c: a pipeline through pinned slots on both sides of a link.
 *
 * The destination cuts a pull into slices and keeps a window of them under way, so that the
 * source's copy, the network and its own copy overlap. A slice skips the steps for a side in host
 * memory:
 *
 *   destination                               source
 *   takes an inbound slot       -- ASK -->    takes an outbound slot, and copies from its GPU
 *                              <-- READY --
 *   reads the source's slot     -- DONE -->   frees the slot
 *   copies to its GPU
 *
 * An outbound slot is held only by a slice that has all else it needs, so no two brokers deadlock.
 * The source does not check who owns what it is asked for, any more than for a plain read: the core
 * confirms a whole pull afterwards. A slot is reused only once its copy has ended. */
#include "broker/move/staging.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "broker/io/log.h"
#include "broker/io/loop.h"
#include "broker/move/copier.h"
#include "common/list.h"

#define SLOTS 32 /* each way, in a namespace */
/* Slices under way on a link, each way. One stalled peer leaves slots for the others. */
#define WINDOW 16
#define SLICE_BYTES (STAGING_BYTES / 2 / SLOTS)
#define SLICE_RUNS_MAX 256
#define REASON_BYTES 200

enum frame_type { FRAME_ASK = 1, FRAME_READY, FRAME_FAILED, FRAME_DONE };

/* FRAME_DONE ends after `slice`, FRAME_READY after `offset`, and FRAME_FAILED after `text`. */
struct frame {
    uint32_t type, slice;
    uint64_t offset;               /* READY: of the slot, in the source's host pool */
    char text[FERRY_NAME_MAX + 1]; /* ASK: the namespace; FAILED: the reason */
    uint32_t pool, count;
    struct copier_run runs[SLICE_RUNS_MAX];
};

struct area {
    struct area *next;
    char name[FERRY_NAME_MAX + 1];
    char *host;
    uint64_t offset;
    uint32_t free_slots[2]; /* bit sets: outbound, then inbound */
    struct copier *copiers[POOLS_MAX];
};

struct slot_hold {
    struct area *area; /* NULL while no slot is held */
    bool is_inbound;
    unsigned index;
};

/* A pull of ours. */
struct errand {
    struct errand *prev, *next;
    struct pull *pull;
    size_t range; /* the next slice begins `consumed` bytes into this one */
    uint64_t consumed;
    unsigned slices; /* under way */
    char failure[REASON_BYTES];
};

enum slice_state { SLICE_IDLE, SLICE_ASKED, SLICE_READING, SLICE_UPLOADING };

/* Ranges of an errand that lie in one pool on each side. */
struct slice {
    struct pipeline *pipeline;
    struct errand *errand;
    enum slice_state state;
    struct slot_hold slot;
    unsigned remote_pool, local_pool;
    uint64_t bytes;
    size_t count;
    struct pull read;
    struct copier_move upload;
    struct pull_range ranges[SLICE_RUNS_MAX];
    struct copier_run runs[SLICE_RUNS_MAX];
};

enum order_state { ORDER_IDLE, ORDER_WAITING, ORDER_COPYING, ORDER_READY };

/* A slice that the peer has asked for. */
struct order {
    struct pipeline *pipeline;
    enum order_state state;
    struct area *area;
    struct copier *copier;
    struct slot_hold slot;
    uint64_t bytes;
    struct copier_move download;
    struct copier_run runs[SLICE_RUNS_MAX];
    struct order *prev, *next; /* while it waits for a slot */
};

/* One link's share. It outlives the link until its last copy has ended. */
struct pipeline {
    struct pipeline *prev, *next;
    struct staging *staging;
    struct route *route; /* NULL once the link has ended */
    struct errand *errands;
    unsigned copies; /* with a copier */
    /* Allocated on first use, since most links never stage. */
    struct slice *slices;
    struct order *orders;
};

struct staging {
    struct detour detour;
    struct loop *loop;
    struct timer *soon;
    struct area *areas;
    struct pipeline *pipelines;
    struct order *waiting;
};

static void advance(struct staging *staging);

/* ---- Slots --------------------------------------------------------------------------------- */

static struct area *area_named(struct staging *staging, const char *name)
{
    struct area *area = staging->areas;
    while (area && strcmp(area->name, name) != 0)
        area = area->next;
    return area;
}

static bool slot_take(struct slot_hold *slot, struct area *area, bool is_inbound)
{
    uint32_t *free_slots = &area->free_slots[is_inbound];
    if (!*free_slots)
        return false;
    *slot = (struct slot_hold){area, is_inbound, (unsigned)__builtin_ctz(*free_slots)};
    *free_slots &= *free_slots - 1;
    return true;
}

static void slot_free(struct slot_hold *slot)
{
    if (slot->area)
        slot->area->free_slots[slot->is_inbound] |= 1u << slot->index;
    slot->area = NULL;
}

static uint64_t slot_offset(const struct slot_hold *slot)
{
    return slot->area->offset + (slot->is_inbound * SLOTS + slot->index) * SLICE_BYTES;
}

static void name_the_fallback(void)
{
    log_fallback("gpu_staging", "the fabric cannot reach a GPU pool here or on a peer, so its "
                                "tensors are staged through pinned host memory");
}

/* ---- The source ---------------------------------------------------------------------------- */

static void order_refuse(struct order *order, const char *reason)
{
    struct pipeline *pipeline = order->pipeline;
    struct frame frame = {.type = FRAME_FAILED, .slice = (uint32_t)(order - pipeline->orders)};
    snprintf(frame.text, sizeof frame.text, "%s", reason);
    if (pipeline->route)
        route_tell(pipeline->route, &frame, offsetof(struct frame, pool));
    slot_free(&order->slot);
    order->state = ORDER_IDLE;
}

static void order_copied(struct copier_move *move)
{
    struct order *order = owner_of(move, struct order, download);
    struct pipeline *pipeline = order->pipeline;
    pipeline->copies--;
    if (move->failure || !pipeline->route) {
        order_refuse(order, move->failure ? move->failure : "the link has ended");
        advance(pipeline->staging);
        return;
    }
    struct frame frame = {.type = FRAME_READY,
                          .slice = (uint32_t)(order - pipeline->orders),
                          .offset = slot_offset(&order->slot)};
    order->state = ORDER_READY;
    route_count_staged(pipeline->route, order->bytes);
    route_tell(pipeline->route, &frame, offsetof(struct frame, text));
}

static void start_orders(struct staging *staging)
{
    struct order *order, *next;
    DL_FOREACH_SAFE (staging->waiting, order, next) {
        if (!slot_take(&order->slot, order->area, false))
            continue;
        DL_DELETE(staging->waiting, order);
        order->state = ORDER_COPYING;
        order->download.host = order->area->host + slot_offset(&order->slot);
        order->pipeline->copies++;
        copier_start(order->copier, &order->download);
    }
}

static int take_order(struct pipeline *pipeline, const struct frame *frame, size_t bytes)
{
    const size_t head = offsetof(struct frame, runs);
    if (bytes < head || frame->count < 1 || frame->count > SLICE_RUNS_MAX ||
        bytes != head + frame->count * sizeof *frame->runs || frame->text[FERRY_NAME_MAX])
        return -EPROTO;
    if (!pipeline->orders && !(pipeline->orders = calloc(WINDOW, sizeof *pipeline->orders)))
        return -ENOMEM;
    struct order *order = &pipeline->orders[frame->slice];
    if (order->state != ORDER_IDLE)
        return -EPROTO;

    order->pipeline = pipeline;
    order->bytes = 0;
    for (uint32_t i = 0; i < frame->count; i++) {
        order->runs[i] = frame->runs[i];
        if (order->runs[i].bytes > SLICE_BYTES - order->bytes)
            return -EPROTO;
        order->bytes += order->runs[i].bytes;
    }
    order->area = area_named(pipeline->staging, frame->text);
    order->copier =
        order->area && frame->pool < POOLS_MAX ? order->area->copiers[frame->pool] : NULL;
    if (!order->copier) {
        order_refuse(order, "its broker has no such GPU pool");
        return 0;
    }
    name_the_fallback();
    order->download =
        (struct copier_move){.runs = order->runs, .count = frame->count, .done = order_copied};
    order->state = ORDER_WAITING;
    DL_APPEND(pipeline->staging->waiting, order);
    return 0;
}

/* ---- The destination ----------------------------------------------------------------------- */

static void errand_fail(struct errand *errand, const char *reason)
{
    if (!*errand->failure)
        snprintf(errand->failure, sizeof errand->failure, "%s", reason);
    errand->range = errand->pull->count;
}

static void slice_end(struct slice *slice, const char *failure)
{
    if (failure)
        errand_fail(slice->errand, failure);
    slice->errand->slices--;
    slot_free(&slice->slot);
    slice->state = SLICE_IDLE;
}

static void slice_uploaded(struct copier_move *move)
{
    struct slice *slice = owner_of(move, struct slice, upload);
    slice->pipeline->copies--;
    slice_end(slice, move->failure);
    advance(slice->pipeline->staging);
}

static void slice_was_read(struct pull *read, const char *reason)
{
    struct slice *slice = owner_of(read, struct slice, read);
    struct pipeline *pipeline = slice->pipeline;
    if (slice->remote_pool != POOL_HOST) {
        uint32_t done[] = {FRAME_DONE, (uint32_t)(slice - pipeline->slices)};
        route_tell(pipeline->route, done, sizeof done);
    }
    if (!reason && (slice->remote_pool != POOL_HOST || slice->local_pool != POOL_HOST))
        route_count_staged(pipeline->route, slice->bytes);
    if (reason || slice->local_pool == POOL_HOST) {
        slice_end(slice, reason);
        /* Not at once: this may be the route's last word as its link ends. */
        loop_timer_set(pipeline->staging->soon, 0);
        return;
    }
    slice->state = SLICE_UPLOADING;
    slice->upload = (struct copier_move){.is_upload = true,
                                         .host = slice->slot.area->host + slot_offset(&slice->slot),
                                         .runs = slice->runs,
                                         .count = slice->count,
                                         .done = slice_uploaded};
    pipeline->copies++;
    copier_start(slice->slot.area->copiers[slice->local_pool], &slice->upload);
}

/* Point the ranges at the slots, where they lie packed, and read them. */
static void slice_read(struct slice *slice, uint64_t remote_slot)
{
    uint64_t packed = 0;
    for (size_t i = 0; i < slice->count; packed += slice->ranges[i++].bytes) {
        struct pull_range *range = &slice->ranges[i];
        slice->runs[i] = (struct copier_run){address_offset(range->local), range->bytes};
        if (slice->remote_pool != POOL_HOST)
            range->remote = address_make(POOL_HOST, remote_slot + packed);
        if (slice->local_pool != POOL_HOST)
            range->local = address_make(POOL_HOST, slot_offset(&slice->slot) + packed);
    }
    slice->read = *slice->errand->pull;
    slice->read.ranges = slice->ranges;
    slice->read.count = slice->count;
    slice->state = SLICE_READING;
    route_read(slice->pipeline->route, &slice->read, slice_was_read);
}

static void slice_ask(struct slice *slice)
{
    struct frame frame = {.type = FRAME_ASK,
                          .slice = (uint32_t)(slice - slice->pipeline->slices),
                          .pool = slice->remote_pool,
                          .count = (uint32_t)slice->count};
    snprintf(frame.text, sizeof frame.text, "%s", slice->errand->pull->space_name);
    for (size_t i = 0; i < slice->count; i++)
        frame.runs[i] =
            (struct copier_run){address_offset(slice->ranges[i].remote), slice->ranges[i].bytes};
    slice->state = SLICE_ASKED;
    route_tell(slice->pipeline->route, &frame,
               offsetof(struct frame, runs) + slice->count * sizeof *frame.runs);
}

static void slice_cut(struct slice *slice, struct errand *errand)
{
    slice->count = 0;
    slice->bytes = 0;
    while (errand->range < errand->pull->count && slice->count < SLICE_RUNS_MAX &&
           slice->bytes < SLICE_BYTES) {
        const struct pull_range *range = &errand->pull->ranges[errand->range];
        if (address_pool(range->remote) != slice->remote_pool ||
            address_pool(range->local) != slice->local_pool)
            break;
        uint64_t bytes = range->bytes - errand->consumed;
        bytes = bytes < SLICE_BYTES - slice->bytes ? bytes : SLICE_BYTES - slice->bytes;
        if (bytes)
            slice->ranges[slice->count++] = (struct pull_range){
                range->remote + errand->consumed, range->local + errand->consumed, bytes};
        slice->bytes += bytes;
        errand->consumed += bytes;
        if (errand->consumed == range->bytes) {
            errand->range++;
            errand->consumed = 0;
        }
    }
}

/* Start the errand's next slice. False if that has to wait for a slot. */
static bool slice_start(struct pipeline *pipeline, struct slice *slice, struct errand *errand)
{
    const struct pull_range *range = &errand->pull->ranges[errand->range];
    slice->pipeline = pipeline;
    slice->errand = errand;
    slice->remote_pool = address_pool(range->remote);
    slice->local_pool = address_pool(range->local);
    if (slice->local_pool != POOL_HOST) {
        struct area *area = area_named(pipeline->staging, errand->pull->space_name);
        if (!area) {
            errand_fail(errand, "this broker has no staging memory for its GPU pools");
            return true;
        }
        if (!slot_take(&slice->slot, area, true))
            return false;
    }
    errand->slices++;
    slice_cut(slice, errand);
    if (!slice->count)
        slice_end(slice, NULL);
    else if (slice->remote_pool == POOL_HOST)
        slice_read(slice, 0);
    else
        slice_ask(slice);
    return true;
}

/* Start one slice, if the window and the slots allow. Errands take turns, so that a small message
 * does not wait for all of a large one. */
static bool start_a_slice(struct pipeline *pipeline)
{
    struct errand *errand = pipeline->errands;
    while (errand && errand->range == errand->pull->count)
        errand = errand->next;
    if (!errand)
        return false;
    if (!pipeline->slices && !(pipeline->slices = calloc(WINDOW, sizeof *pipeline->slices))) {
        errand_fail(errand, "the broker is out of memory");
        return true;
    }
    for (struct slice *slice = pipeline->slices; slice < pipeline->slices + WINDOW; slice++) {
        if (slice->state != SLICE_IDLE)
            continue;
        if (!slice_start(pipeline, slice, errand))
            return false;
        DL_DELETE(pipeline->errands, errand);
        DL_APPEND(pipeline->errands, errand);
        return true;
    }
    return false;
}

static void finish_errands(struct pipeline *pipeline)
{
    struct errand *errand, *next;
    DL_FOREACH_SAFE (pipeline->errands, errand, next) {
        if (errand->slices || errand->range < errand->pull->count)
            continue;
        DL_DELETE(pipeline->errands, errand);
        core_pull_done(errand->pull, *errand->failure ? errand->failure : NULL);
        free(errand);
    }
}

/* Hand out free slots, report finished pulls, and forget ended links whose copies are over. */
static void advance(struct staging *staging)
{
    start_orders(staging);
    struct pipeline *pipeline = staging->pipelines, *next;
    while (pipeline) {
        /* Links take turns too: whichever was served goes to the back. */
        next = pipeline->next;
        if (start_a_slice(pipeline)) {
            DL_DELETE(staging->pipelines, pipeline);
            DL_APPEND(staging->pipelines, pipeline);
            next = next ? next : pipeline;
        }
        pipeline = next;
    }
    DL_FOREACH_SAFE (staging->pipelines, pipeline, next) {
        finish_errands(pipeline);
        if (pipeline->route || pipeline->copies)
            continue;
        DL_DELETE(staging->pipelines, pipeline);
        free(pipeline->slices);
        free(pipeline->orders);
        free(pipeline);
    }
}

/* ---- The detour ---------------------------------------------------------------------------- */

static void *pipeline_open(void *context, struct route *route)
{
    struct pipeline *pipeline = malloc(sizeof *pipeline);
    if (pipeline) {
        *pipeline = (struct pipeline){.staging = context, .route = route};
        DL_APPEND(pipeline->staging->pipelines, pipeline);
    }
    return pipeline;
}

static int pipeline_pull(void *state, struct pull *pull)
{
    struct pipeline *pipeline = state;
    struct errand *errand = calloc(1, sizeof *errand);
    if (!errand)
        return -ENOMEM;
    name_the_fallback();
    errand->pull = pull;
    DL_APPEND(pipeline->errands, errand);
    loop_timer_set(pipeline->staging->soon, 0);
    return 0;
}

static int take_answer(struct pipeline *pipeline, const struct frame *frame, size_t bytes)
{
    struct slice *slice = pipeline->slices ? &pipeline->slices[frame->slice] : NULL;
    if (!slice || slice->state != SLICE_ASKED)
        return -EPROTO;
    if (frame->type == FRAME_READY) {
        if (bytes != offsetof(struct frame, text) || frame->offset > 2 * POOL_BYTES_MAX)
            return -EPROTO;
        slice_read(slice, frame->offset);
        return 0;
    }
    if (bytes != offsetof(struct frame, pool))
        return -EPROTO;
    char reason[REASON_BYTES];
    snprintf(reason, sizeof reason, "the source cannot copy from its GPU: %.150s", frame->text);
    slice_end(slice, reason);
    return 0;
}

static int take_done(struct pipeline *pipeline, const struct frame *frame)
{
    struct order *order = pipeline->orders ? &pipeline->orders[frame->slice] : NULL;
    if (!order || order->state != ORDER_READY)
        return -EPROTO;
    slot_free(&order->slot);
    order->state = ORDER_IDLE;
    return 0;
}

static int pipeline_receive(void *state, const void *data, size_t bytes)
{
    struct pipeline *pipeline = state;
    const struct frame *frame = data;
    if (bytes < offsetof(struct frame, offset) || frame->slice >= WINDOW)
        return -EPROTO;
    loop_timer_set(pipeline->staging->soon, 0);
    switch (frame->type) {
    case FRAME_ASK:
        return take_order(pipeline, frame, bytes);
    case FRAME_READY:
    case FRAME_FAILED:
        return take_answer(pipeline, frame, bytes);
    case FRAME_DONE:
        return take_done(pipeline, frame);
    default:
        return -EPROTO;
    }
}

static void pipeline_close(void *state, const char *reason)
{
    struct pipeline *pipeline = state;
    struct errand *errand;
    pipeline->route = NULL;
    DL_FOREACH (pipeline->errands, errand)
        errand_fail(errand, reason);
    for (int i = 0; pipeline->slices && i < WINDOW; i++)
        if (pipeline->slices[i].state == SLICE_ASKED)
            slice_end(&pipeline->slices[i], reason);
    for (int i = 0; pipeline->orders && i < WINDOW; i++) {
        struct order *order = &pipeline->orders[i];
        if (order->state == ORDER_WAITING)
            DL_DELETE(pipeline->staging->waiting, order);
        if (order->state == ORDER_READY)
            slot_free(&order->slot);
    }
    loop_timer_set(pipeline->staging->soon, 0);
}

static void advance_now(void *context)
{
    advance(context);
}

struct staging *staging_create(struct loop *loop)
{
    struct staging *staging = malloc(sizeof *staging);
    struct timer *soon = staging ? loop_timer(loop, advance_now, staging) : NULL;
    if (!soon) {
        free(staging);
        return NULL;
    }
    *staging = (struct staging){
        .detour = {staging, pipeline_open, pipeline_pull, pipeline_receive, pipeline_close},
        .loop = loop,
        .soon = soon,
    };
    return staging;
}

int staging_add_space(struct staging *staging, const char *name, char *host, uint64_t offset,
                      struct cuda_pool *const *gpus, unsigned count, char *reason, size_t capacity)
{
    struct area *area = malloc(sizeof *area);
    if (!area) {
        snprintf(reason, capacity, "%s", strerror(ENOMEM));
        return -ENOMEM;
    }
    *area = (struct area){.host = host, .offset = offset, .free_slots = {UINT32_MAX, UINT32_MAX}};
    snprintf(area->name, sizeof area->name, "%s", name);
    LL_PREPEND(staging->areas, area);
    for (unsigned i = 0; i < count; i++) {
        area->copiers[i + 1] =
            copier_create(staging->loop, gpus[i], host + offset, STAGING_BYTES, reason, capacity);
        if (!area->copiers[i + 1])
            return -EIO;
    }
    return 0;
}

const struct detour *staging_detour(struct staging *staging)
{
    return &staging->detour;
}

void staging_destroy(struct staging *staging)
{
    if (!staging)
        return;
    struct area *area, *next;
    /* Backwards, because an area's first copier holds the pin. */
    LL_FOREACH (staging->areas, area)
        for (unsigned pool = POOLS_MAX - 1; pool > POOL_HOST; pool--)
            copier_destroy(area->copiers[pool]);
    advance(staging);
    LL_FOREACH_SAFE (staging->areas, area, next)
        free(area);
    loop_timer_free(staging->soon);
    free(staging);
}
