/* client/gpu/routes.c: checks a call's copies, sorts them by GPU and route, and carries those that
 * stay in device memory. */
#include "client/gpu/transfer.h"

/* ---- Checking ------------------------------------------------------------------------------ */

/* The allocation that the last tensor was in. A framework cuts many tensors from one. */
struct allocation {
    CUdeviceptr start;
    size_t bytes;
    ferry_device device;
};

static int allocation_at(uintptr_t address, ferry_device device, struct allocation *allocation)
{
    unsigned type = 0, is_managed = 0;
    int ordinal = 0;
    *allocation = (struct allocation){.device = device};
    CUpointer_attribute names[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void *values[] = {&type, &is_managed, &ordinal, &allocation->start, &allocation->bytes};
    CUresult result =
        cuda.cuPointerGetAttributes(sizeof names / sizeof *names, names, values, address);
    if (result)
        return fail_cuda(result, "look up a tensor's memory");
    if (is_managed)
        return 0;
    if (type != CU_MEMORYTYPE_DEVICE)
        return fail(-EINVAL,
                    "a tensor is said to be on cuda:%d, but %p is not device memory; check its "
                    "`device`, `data` and shape",
                    device - 1, cuda_pointer(address));
    if (FERRY_CUDA(ordinal) != device)
        return fail(-EINVAL,
                    "a tensor is said to be on cuda:%d, but it is on cuda:%d; correct its `device`",
                    device - 1, ordinal);
    return 0;
}

/* A kernel that strayed would cost the process its context, so a mistake is caught here. */
static int side_check(const struct copy *copy, const struct copy_side *side,
                      struct allocation *last)
{
    if (side->device == FERRY_HOST || (side->flags & SIDE_IN_MESSAGE))
        return 0;
    uintptr_t ends[2];
    side_bounds(copy, side, &ends[0], &ends[1]);
    ends[1]--;
    for (int i = 0, status; i < 2; i++)
        if ((side->device != last->device || ends[i] - last->start >= last->bytes) &&
            (status = allocation_at(ends[i], side->device, last)))
            return status;
    return 0;
}

/* Returns in `devices` the set of GPUs that the copies involve. */
static int copies_check(struct gpu *gpu, const struct copy *copies, size_t count, uint64_t *devices)
{
    struct allocation last = {0};
    struct device *device = NULL;
    for (const struct copy *copy = copies; copy < copies + count; copy++) {
        const struct copy_side *sides[] = {&copy->from, &copy->to};
        for (int i = 0, status; i < 2; i++) {
            if (sides[i]->device == FERRY_HOST)
                continue;
            bool is_open = device && FERRY_CUDA(device->ordinal) == sides[i]->device;
            if ((!is_open && (status = device_open(gpu, sides[i]->device - 1, &device))) ||
                (status = side_check(copy, sides[i], &last)))
                return status;
            *devices |= UINT64_C(1) << device->ordinal;
        }
    }
    return 0;
}

/* ---- Sorting ------------------------------------------------------------------------------- */

static bool stays_in_pool(const ferry_client *client, const struct copy_side *side)
{
    return (side->flags & SIDE_IN_MESSAGE) && host_pool_holds(client, side->data);
}

static enum route route_of(const ferry_client *client, const struct copy *copy)
{
    if (copy->from.device == FERRY_HOST)
        return stays_in_pool(client, &copy->from) ? ROUTE_FROM_MESSAGE : ROUTE_FROM_CALLER;
    if (copy->to.device == FERRY_HOST)
        return stays_in_pool(client, &copy->to) ? ROUTE_TO_MESSAGE : ROUTE_TO_CALLER;
    return copy->from.device == copy->to.device ? ROUTE_WITHIN : ROUTE_TO_PEER;
}

/* The GPU whose transfer carries a copy. */
static ferry_device carrier_of(const struct copy *copy)
{
    return copy->from.device == FERRY_HOST ? copy->to.device : copy->from.device;
}

const struct copy *selection_next(struct selection *selection)
{
    while (selection->next < selection->end) {
        const struct copy *copy = selection->next++;
        if (carrier_of(copy) == selection->device &&
            route_of(selection->client, copy) == selection->route)
            return copy;
    }
    return NULL;
}

/* ---- Within and between GPUs --------------------------------------------------------------- */

static void copy_within(struct transfer *transfer, struct selection selection)
{
    transfer->is_started = true;
    for (const struct copy *copy; (copy = selection_next(&selection));) {
        struct plan plan;
        plan_make(&plan, copy);
        transfer_add(transfer, &plan, transfer->compute);
    }
    transfer_launch(transfer, transfer->compute);
}

/* Each GPU's kernel touches only its own memory, and the driver copies from one's scratch to the
 * other's by the best path that it has. So no peer access is needed, whatever the allocator. */
struct relay {
    struct transfer *source, target;
    struct scratch *sent, *received;
    uint64_t remaining, used;
};

/* Called, like all of the relay, with the target's GPU current. */
static void relay_flush(struct relay *relay)
{
    struct transfer *source = relay->source, *target = &relay->target;
    CUstream bus = transfer_stream(target, STREAM_TO_DEVICE);

    cuda.cuCtxPushCurrent(source->device->context);
    transfer_launch(source, source->compute);
    cuda.cuCtxPopCurrent(NULL);
    transfer_follow(target, bus, source->device, source->compute);
    if (relay->sent && relay->received && !source->status)
        TRANSFER_TRY(target, "copy between GPUs",
                     cuda.cuMemcpyPeerAsync(relay->received->address, target->device->context,
                                            relay->sent->address, source->device->context,
                                            relay->used, bus));
    transfer_follow(target, target->compute, target->device, bus);
    transfer_launch(target, target->compute);
    if (relay->received)
        scratch_put(target->device, relay->received, target->compute);

    cuda.cuCtxPushCurrent(source->device->context);
    CUstream tail = transfer_stream(source, STREAM_TO_HOST);
    transfer_follow(source, tail, target->device, bus);
    if (relay->sent)
        scratch_put(source->device, relay->sent, tail);
    cuda.cuCtxPopCurrent(NULL);
    relay->sent = relay->received = NULL;
    relay->used = 0;
}

static void relay_add(struct relay *relay, const struct copy *copy)
{
    struct transfer *source = relay->source, *target = &relay->target;
    struct copy first = *copy, second = *copy;
    struct plan pack, unpack;
    first.to = second.from = (struct copy_side){.dtype = copy->to.dtype};
    plan_make(&pack, &first);
    plan_make(&unpack, &second);

    uint64_t total = side_bytes(copy, &copy->to);
    for (uint64_t done = 0; done < total && !source->status && !target->status;) {
        if (!relay->sent) {
            cuda.cuCtxPushCurrent(source->device->context);
            relay->sent = transfer_scratch(source, relay->remaining, source->compute);
            cuda.cuCtxPopCurrent(NULL);
            relay->received = transfer_scratch(target, relay->remaining,
                                               transfer_stream(target, STREAM_TO_DEVICE));
            continue;
        }
        uint64_t room = relay->sent->bytes - relay->used;
        if (!room || !table_has_room(&source->batch->table, &pack) ||
            !table_has_room(&target->batch->table, &unpack)) {
            relay_flush(relay);
            continue;
        }
        uint64_t bytes = smaller(total - done, room);
        pack.to = relay->sent->address + relay->used - done;
        unpack.from = relay->received->address + relay->used - done;
        table_add(&source->batch->table, &pack, done / pack.to_bytes, bytes / pack.to_bytes);
        table_add(&target->batch->table, &unpack, done / unpack.from_bytes,
                  bytes / unpack.from_bytes);
        done += bytes;
        relay->used += align_up(bytes, FERRY_ALIGNMENT);
    }
}

static void copy_to_peer(struct transfer *source, struct selection selection, ferry_device peer)
{
    struct relay relay = {.source = source};
    struct selection sizing = selection;
    for (const struct copy *copy; (copy = selection_next(&sizing));)
        if (copy->to.device == peer)
            relay.remaining += align_up(side_bytes(copy, &copy->to), FERRY_ALIGNMENT);
    if (!relay.remaining)
        return;

    transfer_open(&relay.target, source->device->gpu, peer, source->given, source->work);
    if (!relay.target.status) {
        source->is_started = relay.target.is_started = true;
        for (const struct copy *copy; (copy = selection_next(&selection));)
            if (copy->to.device == peer)
                relay_add(&relay, copy);
        relay_flush(&relay);
    }
    int status = transfer_close(&relay.target);
    source->status = source->status ? source->status : status;
}

/* ---- The whole call ------------------------------------------------------------------------ */

static int copy_on(struct gpu *gpu, struct selection all, uint64_t devices, CUstream stream,
                   struct gpu_work **work)
{
    struct selection by_route[ROUTES];
    for (int route = 0; route < ROUTES; route++) {
        by_route[route] = all;
        by_route[route].route = route;
    }
    for (const struct copy *copy = all.next; copy < all.end; copy++) {
        if (carrier_of(copy) != all.device)
            continue;
        struct selection *selection = &by_route[route_of(all.client, copy)];
        selection->count++;
        if (copy->from.device == FERRY_HOST)
            selection->bytes += side_bytes(copy, &copy->from);
        else if (copy->to.device == FERRY_HOST)
            selection->bytes += side_bytes(copy, &copy->to);
        all.count++;
    }
    if (!all.count)
        return 0;

    struct transfer transfer;
    transfer_open(&transfer, gpu, all.device, stream, work);
    for (int route = 0; route < ROUTES && !transfer.status; route++) {
        if (!by_route[route].count)
            continue;
        if (route == ROUTE_WITHIN)
            copy_within(&transfer, by_route[route]);
        else if (route != ROUTE_TO_PEER)
            transfer_with_host(&transfer, by_route[route]);
        else
            for (uint64_t rest = devices; rest && !transfer.status; rest &= rest - 1)
                copy_to_peer(&transfer, by_route[route], FERRY_CUDA(__builtin_ctzll(rest)));
    }
    return transfer_close(&transfer);
}

int gpu_copy(ferry_client *client, const struct copy *copies, size_t count, void *stream,
             struct gpu_work **work)
{
    struct gpu *gpu;
    uint64_t devices = 0;
    int status = gpu_of(client, &gpu);
    if (!status)
        status = copies_check(gpu, copies, count, &devices);
    struct selection all = {.client = client, .next = copies, .end = copies + count};
    for (uint64_t rest = devices; rest && !status; rest &= rest - 1) {
        all.device = FERRY_CUDA(__builtin_ctzll(rest));
        status = copy_on(gpu, all, devices, stream, work);
    }
    return status;
}
