/* client/gpu/device.c: a client's GPUs, with their contexts, kernels and events. */
#include <stdlib.h>

#include "client/gpu/state.h"

extern const unsigned long long ferry_kernels[];

int fail_cuda(CUresult result, const char *purpose)
{
    const char *advice = "";
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        advice = "; free some device memory, such as a framework's cache, and try again";
    else if (result == CUDA_ERROR_NOT_INITIALIZED)
        advice = "; CUDA does not survive fork, so start this process afresh (\"spawn\")";
    else if (result >= CUDA_ERROR_ILLEGAL_ADDRESS && result <= CUDA_ERROR_LAUNCH_FAILED)
        advice = "; if a kernel of this process has crashed, CUDA is lost until it restarts";
    return fail(cuda_errno(result), "cannot %s: %s%s", purpose, cuda_explain(result), advice);
}

int gpu_of(ferry_client *client, struct gpu **gpu)
{
    if (client->is_forked)
        return client_fail(client);
    if ((*gpu = client->gpu))
        return 0;
    const char *obstacle = cuda_load();
    if (obstacle)
        return fail(-ENODEV, "no GPU can be used: %s", obstacle);

    struct gpu *made = malloc(sizeof *made);
    if (!made)
        return fail_out_of_memory();
    *made = (struct gpu){
        .client = client,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .setup_lock = PTHREAD_MUTEX_INITIALIZER,
        .watcher = {.lock = PTHREAD_MUTEX_INITIALIZER, .has_news = PTHREAD_COND_INITIALIZER},
    };
    list_init(&made->spare_batches);
    list_init(&made->parked);
    list_init(&made->watcher.arrivals);
    if (atomic_compare_exchange_strong(&client->gpu, gpu, made))
        *gpu = made;
    else
        free(made);
    return 0;
}

static int device_create(struct gpu *gpu, int ordinal)
{
    int count = 0;
    CUresult result = cuda.cuDeviceGetCount(&count);
    if (result)
        return fail_cuda(result, "count the GPUs");
    if (ordinal >= count)
        return fail(-ENODEV,
                    "there is no cuda:%d: this process sees %d GPU%s; check CUDA_VISIBLE_DEVICES",
                    ordinal, count, count == 1 ? "" : "s");
    struct device *device = malloc(sizeof *device);
    if (!device)
        return fail_out_of_memory();
    *device = (struct device){.gpu = gpu, .ordinal = ordinal};
    list_init(&device->spare_fences);
    list_init(&device->groups);
    for (int i = 0; i < SCRATCH_KINDS; i++)
        list_init(&device->scratch[i]);

    result = cuda.cuDeviceGet(&device->handle, ordinal);
    if (!result)
        result = cuda.cuDevicePrimaryCtxRetain(&device->context, device->handle);
    if (result) {
        free(device);
        return fail_cuda(result, "open the GPU");
    }
    /* Before any work can reach a pool: should this process die, its memory must outlast that. */
    gpu->client->page->uses_gpu = 1;
    gpu->devices[ordinal] = device;
    return 0;
}

int device_open(struct gpu *gpu, int ordinal, struct device **device)
{
    if (ordinal < 0 || ordinal >= DEVICES_MAX)
        return fail(-ENODEV, "there is no cuda:%d; a device is FERRY_HOST or FERRY_CUDA(0 to %d)",
                    ordinal, DEVICES_MAX - 1);
    int status = 0;
    if (!gpu->devices[ordinal]) {
        pthread_mutex_lock(&gpu->setup_lock);
        if (!gpu->devices[ordinal])
            status = device_create(gpu, ordinal);
        pthread_mutex_unlock(&gpu->setup_lock);
    }
    *device = gpu->devices[ordinal];
    return status;
}

int device_of_stream(struct gpu *gpu, CUstream stream, struct device **device)
{
    CUcontext context;
    CUdevice handle;
    CUresult result = cuda.cuStreamGetCtx(stream, &context);
    if (!result && !(result = cuda.cuCtxPushCurrent(context))) {
        result = cuda.cuCtxGetDevice(&handle);
        cuda.cuCtxPopCurrent(NULL);
    }
    if (result)
        return fail_cuda(result, "use the stream");
    int status = device_open(gpu, (int)handle, device);
    if (!status && (*device)->context != context)
        return fail(-EINVAL, "the stream is not in its GPU's primary context, which the CUDA "
                             "runtime uses; make it with cudaStreamCreate()");
    return status;
}

CUstreamCaptureMode device_enter(struct device *device)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuda.cuCtxPushCurrent(device->context);
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

void device_leave(CUstreamCaptureMode entered)
{
    cuda.cuThreadExchangeStreamCaptureMode(&entered);
    cuda.cuCtxPopCurrent(NULL);
}

int gpu_own_stream(ferry_client *client, ferry_device device, void **stream)
{
    struct gpu *gpu;
    struct device *opened;
    int status = gpu_of(client, &gpu);
    if (status || (status = device_open(gpu, device - 1, &opened)))
        return status;
    CUresult result = CUDA_SUCCESS;
    CUstreamCaptureMode entered = device_enter(opened);
    pthread_mutex_lock(&gpu->lock);
    if (!opened->own_stream)
        result = cuda.cuStreamCreateWithPriority(&opened->own_stream, CU_STREAM_NON_BLOCKING,
                                                 HIGHEST_PRIORITY);
    *stream = opened->own_stream;
    pthread_mutex_unlock(&gpu->lock);
    device_leave(entered);
    return result ? fail_cuda(result, "create a stream") : 0;
}

int device_load_kernels(struct device *device)
{
    static const char *const names[KERNEL_COUNT] = {"ferry_move_small", "ferry_move_medium",
                                                    "ferry_move_large", "ferry_move_uploaded"};
    if (device->has_kernels)
        return 0;
    pthread_mutex_lock(&device->gpu->setup_lock);
    CUresult result =
        device->module ? CUDA_SUCCESS : cuda.cuModuleLoadData(&device->module, ferry_kernels);
    for (int i = 0; i < KERNEL_COUNT && !result && !device->has_kernels; i++)
        result = cuda.cuModuleGetFunction(&device->kernels[i], device->module, names[i]);
    device->has_kernels = !result;
    pthread_mutex_unlock(&device->gpu->setup_lock);
    return result ? fail_cuda(result, "load the copy kernels") : 0;
}

bool stream_is_capturing(CUstream stream)
{
    CUstreamCaptureStatus capture;
    CUresult result = cuda.cuStreamIsCapturing(stream, &capture);
    return result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || (!result && capture);
}

int stream_identify(CUstream stream, unsigned long long *id)
{
    if (stream_is_capturing(stream))
        return fail(-EINVAL, "the stream is capturing a CUDA graph, which cannot hold a message; "
                             "call this before or after the graph's launch");
    CUresult result = cuda.cuStreamGetId(stream, id);
    return result ? fail_cuda(result, "use the stream") : 0;
}

CUresult fence_new(struct device *device, struct fence **fence)
{
    pthread_mutex_lock(&device->gpu->lock);
    struct list *spare = list_pop(&device->spare_fences);
    pthread_mutex_unlock(&device->gpu->lock);

    struct fence *made = spare ? owner_of(spare, struct fence, spare) : calloc(1, sizeof *made);
    if (!made)
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result =
        spare ? CUDA_SUCCESS : cuda.cuEventCreate(&made->event, CU_EVENT_DISABLE_TIMING);
    if (result) {
        free(made);
        return result;
    }
    made->device = device;
    made->references = 1;
    *fence = made;
    return CUDA_SUCCESS;
}

void fence_drop(struct fence *fence)
{
    if (fence && --fence->references == 0)
        list_append(&fence->device->spare_fences, &fence->spare);
}

static void device_destroy(struct device *device)
{
    CUstreamCaptureMode entered = device_enter(device);
    groups_destroy(device);
    for (struct list *node; (node = list_pop(&device->spare_fences));) {
        struct fence *fence = owner_of(node, struct fence, spare);
        cuda.cuEventDestroy(fence->event);
        free(fence);
    }
    if (device->own_stream)
        cuda.cuStreamDestroy(device->own_stream);
    if (device->module)
        cuda.cuModuleUnload(device->module);
    device_leave(entered);
    cuda.cuDevicePrimaryCtxRelease(device->handle);
    free(device);
}

void gpu_free(struct gpu *gpu)
{
    mappings_destroy(gpu);
    for (int i = 0; i < DEVICES_MAX; i++)
        if (gpu->devices[i])
            device_destroy(gpu->devices[i]);
    /* A batch begins with its node. */
    for (struct list *batch; (batch = list_pop(&gpu->spare_batches));)
        free(batch);
    free(gpu);
}
