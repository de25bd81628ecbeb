/* client/gpu/transfer.c: the steps that routes are made of. */
#include "client/gpu/transfer.h"

#include <stdlib.h>

CUstream transfer_stream(struct transfer *transfer, enum group_stream which)
{
    CUstream stream = transfer->caller;
    TRANSFER_TRY(transfer, "create a stream",
                 group_stream(transfer->device, transfer->group, which, &stream));
    return stream;
}

void transfer_follow(struct transfer *transfer, CUstream follower, struct device *device,
                     CUstream leader)
{
    bool is_foreign = device != transfer->device;
    if (follower == leader && !is_foreign)
        return;
    /* Also after a failure, since what was started must still be waited for. */
    struct fence *fence = NULL;
    if (is_foreign)
        cuda.cuCtxPushCurrent(device->context);
    CUresult result = fence_new(device, &fence);
    if (!result)
        result = cuda.cuEventRecord(fence->event, leader);
    if (is_foreign)
        cuda.cuCtxPopCurrent(NULL);
    if (!result)
        result = cuda.cuStreamWaitEvent(follower, fence->event, 0);
    TRANSFER_TRY(transfer, "order two streams", result);

    pthread_mutex_lock(&device->gpu->lock);
    fence_drop(fence);
    pthread_mutex_unlock(&device->gpu->lock);
}

static struct batch *batch_take(struct gpu *gpu)
{
    pthread_mutex_lock(&gpu->lock);
    struct list *spare = list_pop(&gpu->spare_batches);
    pthread_mutex_unlock(&gpu->lock);
    struct batch *batch = spare ? owner_of(spare, struct batch, spare) : calloc(1, sizeof *batch);
    if (batch) {
        table_clear(&batch->table);
        batch->run_count = 0;
    }
    return batch;
}

void transfer_open(struct transfer *transfer, struct gpu *gpu, ferry_device device, CUstream stream,
                   struct gpu_work **work)
{
    *transfer = (struct transfer){.work = work, .given = stream, .caller = stream};
    if ((transfer->status = device_open(gpu, device - 1, &transfer->device)))
        return;
    transfer->entered = device_enter(transfer->device);
    transfer->home = transfer->device;

    unsigned long long id;
    int status = stream ? device_of_stream(gpu, stream, &transfer->home) : 0;
    if (!status && !(status = stream_identify(stream, &id)) &&
        !(status = group_find(transfer->device, id, &transfer->group, &transfer->options)) &&
        !(transfer->batch = batch_take(gpu)))
        status = fail_out_of_memory();
    if ((transfer->status = status))
        return;

    if (transfer->home != transfer->device) {
        transfer->caller = transfer_stream(transfer, STREAM_PROXY);
        transfer_follow(transfer, transfer->caller, transfer->home, stream);
    }
    bool is_apart = transfer->options.device_to_device == FERRY_STREAM_OWN;
    transfer->compute = is_apart ? transfer_stream(transfer, STREAM_WITHIN) : transfer->caller;
    transfer_follow(transfer, transfer->compute, transfer->device, transfer->caller);
}

void transfer_record(struct transfer *transfer, CUstream stream, bool writes_host)
{
    CUresult result = work_record(transfer->device, transfer->work, stream, writes_host);
    TRANSFER_TRY(transfer, "copy on the GPU", result);
}

int transfer_close(struct transfer *transfer)
{
    if (!transfer->device)
        return transfer->status;
    if (transfer->batch) {
        struct gpu *gpu = transfer->device->gpu;
        transfer_follow(transfer, transfer->given, transfer->device, transfer->compute);
        if (transfer->is_started)
            transfer_record(transfer, transfer->compute, transfer->writes_host);
        pthread_mutex_lock(&gpu->lock);
        list_append(&gpu->spare_batches, &transfer->batch->spare);
        pthread_mutex_unlock(&gpu->lock);
    }
    device_leave(transfer->entered);
    return transfer->status;
}

struct scratch *transfer_scratch(struct transfer *transfer, uint64_t bytes, CUstream stream)
{
    struct scratch *scratch = NULL;
    TRANSFER_TRY(transfer, "allocate device memory for a copy",
                 scratch_take(transfer->device, transfer->group, transfer->options.scratch_bytes,
                              bytes, stream, &scratch));
    return scratch;
}

void transfer_launch(struct transfer *transfer, CUstream stream)
{
    static const size_t capacities[] = {TABLE_SMALL_BYTES, TABLE_MEDIUM_BYTES, TABLE_LARGE_BYTES};
    struct table *table = &transfer->batch->table;
    if (!table->tiles)
        return;
    if (!transfer->status)
        transfer->status = device_load_kernels(transfer->device);

    size_t bytes = table_finish(table), kernel = 0;
    void *argument = &table->image;
    struct scratch *uploaded = NULL;
    if (bytes <= transfer->options.argument_bytes) {
        while (capacities[kernel] < bytes)
            kernel++;
    } else if ((uploaded = transfer_scratch(transfer, bytes, stream))) {
        kernel = KERNEL_COUNT - 1;
        argument = &uploaded->address;
        TRANSFER_TRY(transfer, "upload a table of tensors",
                     cuda.cuMemcpyHtoDAsync(uploaded->address, &table->image, bytes, stream));
    }
    TRANSFER_TRY(transfer, "launch a copy on the GPU",
                 cuda.cuLaunchKernel(transfer->device->kernels[kernel], table->tiles, 1, 1,
                                     TABLE_THREADS, 1, 1, 0, stream, &argument, NULL));
    if (uploaded)
        scratch_put(transfer->device, uploaded, stream);
    table_clear(table);
}

void transfer_add(struct transfer *transfer, const struct plan *plan, CUstream stream)
{
    struct table *table = &transfer->batch->table;
    for (uint64_t first = 0; first < plan->count; first += JOB_UNITS_MAX) {
        if (!table_has_room(table, plan))
            transfer_launch(transfer, stream);
        table_add(table, plan, first, smaller(plan->count - first, JOB_UNITS_MAX));
    }
}
