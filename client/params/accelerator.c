/* client/params/accelerator.c: accelerator.h on the CUDA driver. A server may share its process
 * with a trainer, so nothing here uses the default stream unless a caller names it. */
#include "client/params/accelerator.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "client/params/failure.h"
#include "client/params/launch.h"
#include "common/cuda/driver.h"

#define HIGHEST_PRIORITY (-100) /* the driver clamps it */
#define ZEROS_BYTES ((size_t)4 << 20)

enum { STREAM_COPIES, STREAM_LAUNCHES, STREAMS };

extern const unsigned long long params_kernels[];

struct accelerator {
    ferry_client *client;
    ferry_device device;
    CUdevice handle;
    CUcontext context;
    CUstream streams[STREAMS];
    CUmodule module;
    CUfunction kernel;
    char *table; /* pinned */
    CUdeviceptr uploaded;
};

static void enter(const struct accelerator *gpu)
{
    cuda.cuCtxPushCurrent(gpu->context);
}

static int leave(CUresult result, const char *purpose)
{
    cuda.cuCtxPopCurrent(NULL);
    return result ? fail(cuda_errno(result), "cannot %s: %s", purpose, cuda_explain(result)) : 0;
}

static int open_streams(struct accelerator *gpu)
{
    /* They carry no compute of the caller's, so there is nothing for a copy to run beside. */
    ferry_stream_options merged = {.size = sizeof(merged),
                                   .host_to_device = FERRY_STREAM_MERGED,
                                   .device_to_host = FERRY_STREAM_MERGED,
                                   .device_to_device = FERRY_STREAM_MERGED};
    int rc = 0;
    for (int i = 0; rc == 0 && i < STREAMS; i++) {
        enter(gpu);
        rc = leave(cuda.cuStreamCreateWithPriority(&gpu->streams[i], CU_STREAM_NON_BLOCKING,
                                                   HIGHEST_PRIORITY),
                   "create a stream");
        if (rc == 0)
            rc = ferry_stream_configure(gpu->client, gpu->device, gpu->streams[i], &merged);
    }
    return rc;
}

int accelerator_open(ferry_client *client, ferry_device device, struct accelerator **opened)
{
    const char *obstacle = cuda_load();
    if (obstacle)
        return fail(-ENODEV, "no GPU can be used: %s", obstacle);
    struct accelerator *gpu = malloc(sizeof(*gpu));
    if (!gpu)
        return fail_out_of_memory();
    *gpu = (struct accelerator){.client = client, .device = device};
    CUresult result = cuda.cuDeviceGet(&gpu->handle, device - FERRY_CUDA(0));
    if (!result)
        result = cuda.cuDevicePrimaryCtxRetain(&gpu->context, gpu->handle);
    if (result) {
        free(gpu);
        return fail(-ENODEV, "cannot open cuda:%d: %s", device - FERRY_CUDA(0),
                    cuda_explain(result));
    }
    int rc = open_streams(gpu);
    if (rc < 0)
        accelerator_close(gpu);
    else
        *opened = gpu;
    return rc;
}

void accelerator_close(struct accelerator *gpu)
{
    if (!gpu)
        return;
    enter(gpu);
    for (int i = 0; i < STREAMS && gpu->streams[i]; i++) {
        ferry_stream_configure(gpu->client, gpu->device, gpu->streams[i], NULL);
        cuda.cuStreamDestroy(gpu->streams[i]);
    }
    if (gpu->table)
        cuda.cuMemFreeHost(gpu->table);
    if (gpu->uploaded)
        cuda.cuMemFree(gpu->uploaded);
    if (gpu->module)
        cuda.cuModuleUnload(gpu->module);
    cuda.cuCtxPopCurrent(NULL);
    cuda.cuDevicePrimaryCtxRelease(gpu->handle);
    free(gpu);
}

void *accelerator_stream(const struct accelerator *gpu, unsigned which)
{
    return gpu->streams[which];
}

int accelerator_drain(struct accelerator *gpu, void *stream)
{
    enter(gpu);
    return leave(cuda.cuStreamSynchronize(stream), "finish the GPU's copies");
}

int accelerator_mark(struct accelerator *gpu, void **event, void *stream)
{
    enter(gpu);
    CUresult result =
        *event ? CUDA_SUCCESS : cuda.cuEventCreate((CUevent *)event, CU_EVENT_DISABLE_TIMING);
    return leave(result ? result : cuda.cuEventRecord(*event, stream), "use the stream");
}

int accelerator_follow(struct accelerator *gpu, void *stream, void *event)
{
    enter(gpu);
    return leave(cuda.cuStreamWaitEvent(stream, event, 0), "use the stream");
}

void accelerator_free_event(struct accelerator *gpu, void *event)
{
    if (!event)
        return;
    enter(gpu);
    cuda.cuEventDestroy(event);
    cuda.cuCtxPopCurrent(NULL);
}

int accelerator_upload(struct accelerator *gpu, void *to, const void *from, size_t bytes)
{
    CUstream stream = gpu->streams[STREAM_COPIES];
    enter(gpu);
    CUresult result = cuda.cuMemcpyHtoDAsync((uintptr_t)to, from, bytes, stream);
    return leave(result ? result : cuda.cuStreamSynchronize(stream), "copy state to the GPU");
}

int accelerator_download(struct accelerator *gpu, void *to, const void *from, size_t bytes)
{
    CUstream stream = gpu->streams[STREAM_COPIES];
    enter(gpu);
    CUresult result = cuda.cuMemcpyDtoHAsync(to, (uintptr_t)from, bytes, stream);
    return leave(result ? result : cuda.cuStreamSynchronize(stream), "copy state from the GPU");
}

int accelerator_alloc(struct accelerator *gpu, size_t bytes, void **memory)
{
    void *zeros = calloc(1, ZEROS_BYTES);
    if (!zeros)
        return fail_out_of_memory();
    CUdeviceptr address = 0;
    enter(gpu);
    int rc = leave(cuda.cuMemAlloc(&address, bytes), "allocate the optimizer's state on the GPU");
    *memory = cuda_pointer(address);
    for (size_t done = 0; rc == 0 && done < bytes; done += ZEROS_BYTES)
        rc = accelerator_upload(gpu, cuda_pointer(address + done), zeros,
                                bytes - done < ZEROS_BYTES ? bytes - done : ZEROS_BYTES);
    free(zeros);
    return rc;
}

void accelerator_free(struct accelerator *gpu, void *memory)
{
    if (!memory)
        return;
    enter(gpu);
    cuda.cuMemFree((uintptr_t)memory);
    cuda.cuCtxPopCurrent(NULL);
}

int accelerator_prepare(struct accelerator *gpu)
{
    enter(gpu);
    CUresult result = cuda.cuModuleLoadData(&gpu->module, params_kernels);
    if (!result)
        result = cuda.cuModuleGetFunction(&gpu->kernel, gpu->module, "ferry_params_steps");
    if (!result)
        result = cuda.cuMemHostAlloc((void **)&gpu->table, LAUNCH_TABLE_BYTES, 0);
    if (!result)
        result = cuda.cuMemAlloc(&gpu->uploaded, LAUNCH_TABLE_BYTES);
    return leave(result, "load the server's kernel");
}

static size_t steps_that_fit(const struct step *const *steps, size_t count)
{
    size_t fitting = 0;
    for (size_t bytes = 0; fitting < count; fitting++) {
        bytes += sizeof(struct launch_row) + steps[fitting]->input_count * sizeof(void *);
        if (bytes > LAUNCH_TABLE_BYTES)
            break;
    }
    return fitting;
}

static CUresult launch(struct accelerator *gpu, const struct step *const *steps, unsigned count)
{
    struct launch_row *rows = (struct launch_row *)gpu->table;
    size_t blocks = 0, bytes = count * sizeof(*rows);
    for (unsigned i = 0; i < count; i++) {
        size_t input_bytes = steps[i]->input_count * sizeof(void *);
        rows[i] = (struct launch_row){*steps[i], blocks};
        rows[i].step.inputs = cuda_pointer(gpu->uploaded + bytes);
        memcpy(gpu->table + bytes, steps[i]->inputs, input_bytes);
        bytes += input_bytes;
        blocks += (steps[i]->elements + LAUNCH_TILE_ELEMENTS - 1) / LAUNCH_TILE_ELEMENTS;
    }
    CUstream stream = gpu->streams[STREAM_LAUNCHES];
    CUresult result = cuda.cuMemcpyHtoDAsync(gpu->uploaded, rows, bytes, stream);
    if (!result)
        result = cuda.cuLaunchKernel(gpu->kernel, (unsigned)blocks, 1, 1, LAUNCH_THREADS, 1, 1, 0,
                                     stream, (void *[]){&gpu->uploaded, &count}, NULL);
    return result ? result : cuda.cuStreamSynchronize(stream);
}

int accelerator_run(struct accelerator *gpu, const struct step *const *steps, size_t count)
{
    CUresult result = CUDA_SUCCESS;
    enter(gpu);
    for (size_t done = 0, batch; done < count && !result; done += batch) {
        batch = steps_that_fit(steps + done, count - done);
        result = launch(gpu, steps + done, (unsigned)batch);
    }
    return leave(result, "run the server's kernel");
}
