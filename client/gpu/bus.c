/* client/gpu/bus.c: copies between a GPU and host memory.
 *
 * A large one goes through scratch, a slice at a time. One kernel packs or unpacks all the tensors
 * of a slice, in the caller's stream order and at the speed of device memory. A copy engine carries
 * the slice on another stream, in one piece for each run of neighbours. So on the way out the
 * caller's stream waits for the kernel alone, and on the way in the bus need not wait for the
 * caller. */
#include <stdlib.h>

#include "client/core/copy_host.h"
#include "client/gpu/transfer.h"

#define OVERLAP_BYTES_MIN (UINT64_C(1) << 20) /* less crosses the bus sooner than streams meet */
#define DIRECT_BYTES_MAX (UINT64_C(1) << 20)  /* that a kernel carries over the bus by itself */
#define HERALD_BYTES (UINT64_C(4) << 20) /* cross the bus in the time that a core takes to wake */

struct crossing {
    struct transfer *transfer;
    bool is_upload;
    bool is_pool;
    CUstream bus, kernels;
    uint64_t remaining; /* an estimate, which sizes the scratch */
    struct scratch *scratch;
    uint64_t used;
    bool has_begun;
    uint64_t before_herald; /* bytes still to carry until it is due, or 0 */
    uint64_t gap;           /* bytes after the last run that may be carried along with it */
};

static void carry(struct crossing *crossing, CUdeviceptr device, uintptr_t host, uint64_t bytes)
{
    struct transfer *transfer = crossing->transfer;
    for (uint64_t piece; bytes; device += piece, host += piece, bytes -= piece) {
        piece = smaller(bytes, host_pool_segment_rest(transfer->device->gpu, host));
        if (crossing->before_herald)
            piece = smaller(piece, align_up(crossing->before_herald, FERRY_ALIGNMENT));
        if (crossing->is_upload)
            TRANSFER_TRY(transfer, "copy to the GPU",
                         cuda.cuMemcpyHtoDAsync(device, cuda_pointer(host), piece, crossing->bus));
        else
            TRANSFER_TRY(transfer, "copy from the GPU",
                         cuda.cuMemcpyDtoHAsync(cuda_pointer(host), device, piece, crossing->bus));
        if (crossing->before_herald && piece >= crossing->before_herald)
            work_record_herald(transfer->device, transfer->work, crossing->bus);
        crossing->before_herald -= smaller(crossing->before_herald, piece);
    }
}

static void slice_flush(struct crossing *crossing)
{
    struct transfer *transfer = crossing->transfer;
    struct batch *batch = transfer->batch;
    if (!crossing->scratch)
        return;
    if (!crossing->is_upload) {
        transfer_launch(transfer, crossing->kernels);
        transfer_follow(transfer, crossing->bus, transfer->device, crossing->kernels);
    }
    for (struct run *run = batch->runs; run < batch->runs + batch->run_count; run++)
        carry(crossing, crossing->scratch->address + run->offset, run->host, run->bytes);
    if (crossing->is_upload) {
        transfer_follow(transfer, crossing->kernels, transfer->device, crossing->bus);
        transfer_launch(transfer, crossing->kernels);
    }
    scratch_put(transfer->device, crossing->scratch,
                crossing->is_upload ? crossing->kernels : crossing->bus);
    crossing->scratch = NULL;
    crossing->used = batch->run_count = 0;
}

/* On the way out the bus idles until the first slice is packed, so that one is short. */
static bool slice_open(struct crossing *crossing)
{
    bool is_short =
        !crossing->is_upload && !crossing->has_begun && crossing->remaining > SCRATCH_BYTES_MAX;
    crossing->has_begun = true;
    crossing->scratch =
        transfer_scratch(crossing->transfer, is_short ? SCRATCH_MEDIUM_BYTES : crossing->remaining,
                         crossing->is_upload ? crossing->bus : crossing->kernels);
    return crossing->scratch;
}

/* The run in which the bytes at `host` would lie. Scratch repeats the host's alignment, so that a
 * plan which was made for one holds for the other. */
static struct run run_for(const struct crossing *crossing, uintptr_t host, size_t *index)
{
    const struct batch *batch = crossing->transfer->batch;
    *index = batch->run_count;
    /* Elsewhere, neighbours may have been pinned apart, and no copy can span both. */
    if (batch->run_count && crossing->is_pool) {
        struct run last = batch->runs[batch->run_count - 1];
        if (host - (last.host + last.bytes) <= crossing->gap) {
            --*index;
            return (struct run){last.host, last.offset, host - last.host};
        }
    }
    return (struct run){host, crossing->used + (host - crossing->used) % FERRY_ALIGNMENT, 0};
}

/* Add a plan whose host side is row-major, over as many slices as it takes. */
static void slice_add(struct crossing *crossing, struct plan *plan, bool is_padded)
{
    struct transfer *transfer = crossing->transfer;
    struct batch *batch = transfer->batch;
    uint64_t *side = crossing->is_upload ? &plan->from : &plan->to, start = *side;
    unsigned unit = crossing->is_upload ? plan->from_bytes : plan->to_bytes;

    for (uint64_t first = 0; first < plan->count && !transfer->status;) {
        if (!crossing->scratch && !slice_open(crossing))
            return;
        size_t index;
        struct run run = run_for(crossing, start + first * unit, &index);
        uint64_t offset = run.offset + run.bytes;
        if (offset + unit > crossing->scratch->bytes || index == BATCH_RUNS_MAX ||
            !table_has_room(&batch->table, plan)) {
            slice_flush(crossing);
            continue;
        }
        uint64_t count = smaller(plan->count - first, (crossing->scratch->bytes - offset) / unit);
        *side = crossing->scratch->address + offset - first * unit;
        table_add(&batch->table, plan, first, count);
        first += count;

        run.bytes += count * unit;
        batch->runs[index] = run;
        batch->run_count = index + 1;
        crossing->used = run.offset + run.bytes;
        crossing->remaining -= smaller(crossing->remaining, count * unit);
        /* The pool's padding can always be read, but written only if it is known to be nobody's. */
        bool may_cross = crossing->is_upload || is_padded;
        crossing->gap = may_cross ? (0 - (run.host + run.bytes)) % FERRY_ALIGNMENT : 0;
    }
}

/* The message's tensors stay where they are until its work has ended, so nothing here waits. */
static void cross_with_message(struct crossing *crossing, struct selection selection)
{
    struct transfer *transfer = crossing->transfer;
    struct gpu *gpu = transfer->device->gpu;
    bool is_upload = crossing->is_upload;
    ferry_stream_use use =
        is_upload ? transfer->options.host_to_device : transfer->options.device_to_host;
    bool follows_writes = work_writes_host(gpu, transfer->work);
    bool is_merged = use == FERRY_STREAM_MERGED || (use == FERRY_STREAM_AUTO && !follows_writes &&
                                                    selection.bytes < OVERLAP_BYTES_MIN);
    crossing->kernels = transfer->compute;
    crossing->bus = is_merged
                        ? transfer->compute
                        : transfer_stream(transfer, is_upload ? STREAM_TO_DEVICE : STREAM_TO_HOST);
    if (follows_writes)
        TRANSFER_TRY(transfer, "order two streams",
                     work_order_after_host_writes(gpu, transfer->work,
                                                  is_upload ? transfer->compute : crossing->bus));
    if (follows_writes && is_upload)
        TRANSFER_TRY(transfer, "order two streams",
                     work_order_after_host_writes(gpu, transfer->work, crossing->bus));
    transfer->is_started = true;
    if (!is_upload && selection.bytes > SCRATCH_BYTES_MAX)
        crossing->before_herald = selection.bytes - HERALD_BYTES;

    struct span touched = SPAN_EMPTY;
    for (const struct copy *copy; !transfer->status && (copy = selection_next(&selection));) {
        const struct copy_side *host = is_upload ? &copy->from : &copy->to;
        uintptr_t low, high, shift;
        side_bounds(copy, host, &low, &high);
        span_widen(&touched, (struct span){low, high});
        if ((transfer->status = host_pool_pin(gpu, low, high, &shift)))
            break;
        struct plan plan;
        plan_make(&plan, copy);
        *(is_upload ? &plan.from : &plan.to) += shift;

        if (is_merged && selection.count == 1 && plan_is_plain(&plan)) {
            carry(crossing, is_upload ? plan.to : plan.from, is_upload ? plan.from : plan.to,
                  plan.count);
        } else if ((is_merged && selection.bytes <= DIRECT_BYTES_MAX) ||
                   !side_is_row_major(copy, host)) {
            /* A full table must not be launched ahead of the slice that it shares. */
            if (!table_has_room(&transfer->batch->table, &plan) || plan.count > JOB_UNITS_MAX)
                slice_flush(crossing);
            transfer_add(transfer, &plan, transfer->compute);
            transfer->writes_host |= !is_upload;
        } else {
            if (!crossing->scratch)
                transfer_launch(transfer, transfer->compute);
            slice_add(crossing, &plan, host->flags & SIDE_PADDED);
        }
    }
    slice_flush(crossing);
    transfer_launch(transfer, transfer->compute);
    if (is_upload)
        return;
    work_note_host_writes(gpu, transfer->work, touched, follows_writes);
    if (is_merged)
        transfer->writes_host = true;
    else
        transfer_record(transfer, crossing->bus, true);
}

static void copy_on_host(const struct copy *copy)
{
    struct host_copy plan;
    host_copy_plan(&plan, copy, false);
    host_copy_run(&plan, 0, plan.axes[0].count);
}

/* The CPU packs or unpacks strided memory that the GPU cannot address. */
static void cross_strided(struct crossing *crossing, const struct copy *copy)
{
    struct transfer *transfer = crossing->transfer;
    const struct copy_side *host = crossing->is_upload ? &copy->from : &copy->to;
    struct copy_side packed = {.data = malloc(side_bytes(copy, host)), .dtype = host->dtype};
    if (!packed.data) {
        transfer->status = fail_out_of_memory();
        return;
    }
    struct copy first = *copy, second = *copy;
    first.to = second.from = packed;
    if (crossing->is_upload)
        copy_on_host(&first);

    struct plan plan;
    plan_make(&plan, crossing->is_upload ? &second : &first);
    slice_add(crossing, &plan, false);
    slice_flush(crossing);
    CUresult result = cuda.cuStreamSynchronize(crossing->bus);
    TRANSFER_TRY(transfer, "copy on the GPU", result);

    if (!crossing->is_upload && !transfer->status)
        copy_on_host(&second);
    free(packed.data);
}

/* A caller's tensor may lie in the host pool too, and then crosses the bus at its full rate. The
 * pinned mapping is writable, so it must not stand in for a read-only one as a target. */
static void use_pinned_mapping(struct crossing *crossing, const struct copy *copy,
                               struct plan *plan)
{
    struct transfer *transfer = crossing->transfer;
    struct gpu *gpu = transfer->device->gpu;
    const ferry_client *client = gpu->client;
    uintptr_t low, high, shift;
    side_bounds(copy, crossing->is_upload ? &copy->from : &copy->to, &low, &high);
    uint64_t pool_bytes = client->pools[POOL_HOST].bytes;
    bool is_in_pool = span_fits(low - (uintptr_t)client->host_writable, high - low, pool_bytes) ||
                      (crossing->is_upload &&
                       span_fits(low - (uintptr_t)client->host_readable, high - low, pool_bytes));
    if (is_in_pool && !(transfer->status = host_pool_pin(gpu, low, high, &shift)))
        *(crossing->is_upload ? &plan->from : &plan->to) += shift;
}

/* The caller's host memory is done with when the call returns, on a stream that does not wait for
 * the caller's unless that may still be writing the source. */
static void cross_with_caller(struct crossing *crossing, struct selection selection)
{
    struct transfer *transfer = crossing->transfer;
    bool is_upload = crossing->is_upload, is_ordered = false;
    bool is_idle = cuda.cuStreamQuery(transfer->compute) == CUDA_SUCCESS;
    crossing->bus = transfer_stream(transfer, STREAM_BLOCKING);
    crossing->kernels = is_upload ? transfer->compute : crossing->bus;
    transfer->is_started |= is_upload;

    for (const struct copy *copy; !transfer->status && (copy = selection_next(&selection));) {
        if (!is_upload && !is_ordered &&
            !gpu_pool_is_frozen(transfer->device->gpu, copy->from.data)) {
            transfer_follow(transfer, crossing->bus, transfer->device, transfer->compute);
            is_ordered = true;
        }
        if (!side_is_row_major(copy, is_upload ? &copy->from : &copy->to)) {
            cross_strided(crossing, copy);
            continue;
        }
        struct plan plan;
        plan_make(&plan, copy);
        use_pinned_mapping(crossing, copy, &plan);
        if (plan_is_plain(&plan) && is_upload && is_idle)
            carry(crossing, plan.to, plan.from, plan.count);
        else if (plan_is_plain(&plan) && !is_upload)
            carry(crossing, plan.from, plan.to, plan.count);
        else
            slice_add(crossing, &plan, false);
    }
    slice_flush(crossing);
    CUresult result = cuda.cuStreamSynchronize(crossing->bus);
    TRANSFER_TRY(transfer, "copy on the GPU", result);
}

void transfer_with_host(struct transfer *transfer, struct selection selection)
{
    struct crossing crossing = {
        .transfer = transfer,
        .is_upload = selection.route == ROUTE_FROM_MESSAGE || selection.route == ROUTE_FROM_CALLER,
        .is_pool = selection.route == ROUTE_FROM_MESSAGE || selection.route == ROUTE_TO_MESSAGE,
        .remaining = selection.bytes + (selection.count - 1) * FERRY_ALIGNMENT,
    };
    if (crossing.is_pool)
        cross_with_message(&crossing, selection);
    else
        cross_with_caller(&crossing, selection);
}
