/* client/gpu/after.c: calls that are due after a caller's stream, and what becomes of a release,
 * which cannot fail, when that stream cannot be followed. */
#include <stdlib.h>

#include "client/gpu/state.h"

/* A release that came while its stream was capturing, when CUDA cannot be asked about the stream's
 * earlier work. It waits for a caller to name the stream again, which shows that it still exists.
 */
struct parked {
    struct list listed;
    struct gpu_work *work;
    uint64_t gpus;
    CUstream stream;
    void (*done)(void *context, int status);
    void *context;
};

static void unpark(struct gpu *gpu, CUstream stream)
{
    struct list due;
    list_init(&due);
    pthread_mutex_lock(&gpu->lock);
    list_each (node, &gpu->parked) {
        if (owner_of(node, struct parked, listed)->stream == stream) {
            list_remove(node);
            list_append(&due, node);
        }
    }
    pthread_mutex_unlock(&gpu->lock);
    list_each (node, &due) {
        struct parked release = *owner_of(node, struct parked, listed);
        free(owner_of(node, struct parked, listed));
        if (work_follow(gpu, release.work, release.gpus, stream, NULL, release.done,
                        release.context))
            gpu_outlast(gpu->client, release.work, release.gpus, stream, release.done,
                        release.context);
    }
}

int gpu_after(ferry_client *client, struct gpu_work *work, uint64_t gpus, void *stream,
              void (*nearly_done)(void *context), void (*done)(void *context, int status),
              void *context)
{
    struct gpu *gpu;
    int status = gpu_of(client, &gpu);
    if (status)
        return status;
    unpark(gpu, stream);
    return work_follow(gpu, work, gpus, stream, nearly_done, done, context);
}

/* False if it is capturing. Any other failure means that nothing runs on it. */
static bool drain(CUstream stream)
{
    if (stream_is_capturing(stream))
        return false;
    cuda.cuStreamSynchronize(stream);
    return true;
}

void gpu_outlast(ferry_client *client, struct gpu_work *work, uint64_t gpus, void *stream,
                 void (*done)(void *context, int status), void *context)
{
    struct gpu *gpu = client->gpu;
    bool is_drained = !gpu || !stream || drain(stream);
    for (uint64_t rest = gpu && stream_is_default(stream) ? gpus : 0; rest && is_drained;
         rest &= rest - 1) {
        struct device *device = gpu->devices[__builtin_ctzll(rest)];
        CUstreamCaptureMode entered = device_enter(device);
        is_drained = drain(stream);
        device_leave(entered);
    }
    if (is_drained) {
        while (gpu_work_wait(work, FERRY_FOREVER) == -EINTR)
            continue;
        done(context, 0);
        return;
    }
    /* With no memory for the record, the message is kept until the process exits. */
    struct parked *parked = malloc(sizeof *parked);
    if (!parked)
        return;
    *parked = (struct parked){
        .work = work, .gpus = gpus, .stream = stream, .done = done, .context = context};
    pthread_mutex_lock(&gpu->lock);
    list_append(&gpu->parked, &parked->listed);
    pthread_mutex_unlock(&gpu->lock);
}
