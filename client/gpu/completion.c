/* client/gpu/completion.c: a message's pending GPU work, and the thread that waits for it.
 *
 * The watcher polls events, in naps of a hundredth of the time that it has waited, so a long kernel
 * costs little CPU and a short copy little delay. Blocking on one event would let a slow stream
 * hold up the messages of the others, and a host function in the stream would stall the caller's
 * compute. With nothing pending it sleeps, but for a look each second at any GPU segments that are
 * mapped. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

#include "client/core/message.h"
#include "client/gpu/state.h"

#define SECOND_NS INT64_C(1000000000)
#define NAP_MIN_NS INT64_C(10000)
#define NAP_MAX_NS INT64_C(1000000)
#define SPIN_NS INT64_C(2000000) /* of a caller who asked to wait, as CUDA itself would */
#define SWEEP_NS SECOND_NS

/* The latest fence on each stream that has done something for the message. Locked. */
struct gpu_work {
    struct gpu *gpu;
    size_t count;
    struct mark {
        struct fence *fence;
        unsigned long long stream;
        bool writes_host;
    } * marks;
    struct fence *herald; /* passes shortly before the end of a large copy to the host */
    struct span host_writes;
};

/* A call that is due once some fences have passed. */
struct pending {
    struct list listed;
    struct list behind; /* those that await later fences of the same stream, and need no polling */
    const struct fence *awaited; /* at the last poll */
    struct fence *herald;        /* until it has passed */
    void (*nearly_done)(void *context);
    void (*done)(void *context, int status);
    void *context;
    size_t passed, count;
    struct fence *fences[];
};

static struct timespec timespec_of(int64_t nanoseconds)
{
    return (struct timespec){nanoseconds / SECOND_NS, nanoseconds % SECOND_NS};
}

static int64_t nap_after(int64_t waited)
{
    int64_t nap = waited / 100;
    return nap < NAP_MIN_NS ? NAP_MIN_NS : nap > NAP_MAX_NS ? NAP_MAX_NS : nap;
}

/* ---- Work ---------------------------------------------------------------------------------- */

/* Locked. */
static struct gpu_work *work_at(struct gpu *gpu, struct gpu_work **slot)
{
    if (!*slot && (*slot = calloc(1, sizeof **slot)))
        (*slot)->gpu = gpu;
    return *slot;
}

/* Locked. */
static struct mark *mark_for(struct gpu *gpu, struct gpu_work **slot, unsigned long long stream)
{
    struct gpu_work *work = work_at(gpu, slot);
    if (!work)
        return NULL;
    for (size_t i = 0; i < work->count; i++)
        if (work->marks[i].stream == stream)
            return &work->marks[i];
    /* A loan that is filled from ever new streams must not collect them all. */
    for (size_t i = 0; work->count >= GROUP_STREAMS && i < work->count; i++) {
        if (cuda.cuEventQuery(work->marks[i].fence->event) == CUDA_SUCCESS) {
            work->marks[i].stream = stream;
            work->marks[i].writes_host = false;
            return &work->marks[i];
        }
    }
    struct mark *marks = reallocarray(work->marks, work->count + 1, sizeof *marks);
    if (!marks)
        return NULL;
    work->marks = marks;
    marks[work->count] = (struct mark){.stream = stream};
    return &marks[work->count++];
}

/* Locked, so that serials are in the order of the stream, whichever threads use it. */
static CUresult fence_record(struct fence *fence, CUstream stream, unsigned long long id)
{
    fence->stream = id;
    fence->serial = ++fence->device->gpu->fence_serial;
    return cuda.cuEventRecord(fence->event, stream);
}

CUresult work_record(struct device *device, struct gpu_work **work, CUstream stream,
                     bool writes_host)
{
    unsigned long long id;
    struct fence *fence = NULL;
    CUresult result = cuda.cuStreamGetId(stream, &id);
    if (!result)
        result = fence_new(device, &fence);

    pthread_mutex_lock(&device->gpu->lock);
    if (!result)
        result = fence_record(fence, stream, id);
    struct mark *mark = result ? NULL : mark_for(device->gpu, work, id);
    fence_drop(mark ? mark->fence : fence);
    if (mark)
        *mark = (struct mark){fence, id, writes_host || mark->writes_host};
    pthread_mutex_unlock(&device->gpu->lock);

    /* Copies that nobody can wait for later must not outlive this call. */
    return mark ? CUDA_SUCCESS : cuda.cuStreamSynchronize(stream);
}

void work_record_herald(struct device *device, struct gpu_work **work, CUstream stream)
{
    struct fence *fence;
    if (fence_new(device, &fence))
        return;
    bool is_recorded = cuda.cuEventRecord(fence->event, stream) == CUDA_SUCCESS;
    pthread_mutex_lock(&device->gpu->lock);
    bool is_kept = is_recorded && work_at(device->gpu, work);
    fence_drop(is_kept ? (*work)->herald : fence);
    if (is_kept)
        (*work)->herald = fence;
    pthread_mutex_unlock(&device->gpu->lock);
}

void work_note_host_writes(struct gpu *gpu, struct gpu_work **work, struct span written,
                           bool keeps_earlier)
{
    pthread_mutex_lock(&gpu->lock);
    if (work_at(gpu, work)) {
        if (keeps_earlier)
            span_widen(&written, (*work)->host_writes);
        (*work)->host_writes = written;
    }
    pthread_mutex_unlock(&gpu->lock);
}

bool gpu_work_may_write(struct gpu_work *work, const void *data)
{
    pthread_mutex_lock(&work->gpu->lock);
    struct span span = work->host_writes;
    pthread_mutex_unlock(&work->gpu->lock);
    if ((uintptr_t)data < span.low || (uintptr_t)data >= span.high)
        return false;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    bool writes = work_writes_host(work->gpu, &work);
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    return writes;
}

bool work_writes_host(struct gpu *gpu, struct gpu_work *const *work)
{
    bool writes = false;
    pthread_mutex_lock(&gpu->lock);
    for (size_t i = 0; *work && i < (*work)->count; i++) {
        struct mark *mark = &(*work)->marks[i];
        if (mark->writes_host && cuda.cuEventQuery(mark->fence->event) == CUDA_SUCCESS)
            mark->writes_host = false;
        writes |= mark->writes_host;
    }
    pthread_mutex_unlock(&gpu->lock);
    return writes;
}

CUresult work_order_after_host_writes(struct gpu *gpu, struct gpu_work *const *work,
                                      CUstream stream)
{
    CUresult result = CUDA_SUCCESS;
    pthread_mutex_lock(&gpu->lock);
    for (size_t i = 0; *work && i < (*work)->count && !result; i++)
        if ((*work)->marks[i].writes_host)
            result = cuda.cuStreamWaitEvent(stream, (*work)->marks[i].fence->event, 0);
    pthread_mutex_unlock(&gpu->lock);
    return result;
}

void gpu_work_free(struct gpu_work *work)
{
    if (!work)
        return;
    pthread_mutex_lock(&work->gpu->lock);
    for (size_t i = 0; i < work->count; i++)
        fence_drop(work->marks[i].fence);
    fence_drop(work->herald);
    pthread_mutex_unlock(&work->gpu->lock);
    free(work->marks);
    free(work);
}

/* ---- Waiting ------------------------------------------------------------------------------- */

/* The fences of `work` as they are now, with room for `more`. */
static struct pending *pending_new(struct gpu *gpu, struct gpu_work *work, size_t more,
                                   bool takes_herald)
{
    pthread_mutex_lock(&gpu->lock);
    size_t count = work ? work->count : 0;
    struct pending *pending = calloc(1, sizeof *pending + (count + more) * sizeof(struct fence *));
    for (; pending && pending->count < count; pending->count++) {
        struct mark *mark = &work->marks[pending->count];
        mark->fence->references++;
        pending->fences[pending->count] = mark->fence;
    }
    if (pending && work && takes_herald) {
        pending->herald = work->herald;
        work->herald = NULL;
    }
    pthread_mutex_unlock(&gpu->lock);
    return pending;
}

static void pending_free(struct gpu *gpu, struct pending *pending)
{
    pthread_mutex_lock(&gpu->lock);
    for (size_t i = 0; i < pending->count; i++)
        fence_drop(pending->fences[i]);
    fence_drop(pending->herald);
    pthread_mutex_unlock(&gpu->lock);
    free(pending);
}

/* CUDA_ERROR_NOT_READY until every fence has passed or failed: one GPU's failure does not end the
 * work of another. */
static CUresult pending_poll(struct pending *pending)
{
    CUresult verdict = CUDA_SUCCESS;
    for (size_t i = pending->passed; i < pending->count; i++) {
        pending->awaited = pending->fences[i];
        CUresult result = cuda.cuEventQuery(pending->awaited->event);
        if (result == CUDA_ERROR_NOT_READY)
            return result;
        if (result)
            verdict = result;
        else if (i == pending->passed)
            pending->passed++;
    }
    return verdict;
}

static CUresult pending_poll_politely(struct pending *pending)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    CUresult result = pending_poll(pending);
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    return result;
}

int gpu_work_wait(struct gpu_work *work, int64_t deadline)
{
    if (!work)
        return 0;
    struct pending *pending = pending_new(work->gpu, work, 0, false);
    if (!pending)
        return fail_out_of_memory();
    int status = 0;
    int64_t began = clock_now();
    CUresult result;
    while (!status && (result = pending_poll_politely(pending)) == CUDA_ERROR_NOT_READY) {
        int64_t now = clock_now();
        struct timespec nap = timespec_of(nap_after(now - began));
        if (now >= deadline)
            status = fail(-ETIMEDOUT, "the GPU has not finished this message's copies, which wait "
                                      "for the earlier work on their stream");
        else if (now - began > SPIN_NS && nanosleep(&nap, NULL) < 0 &&
                 (work->gpu->client->flags & FERRY_INTERRUPTIBLE))
            status = fail(-EINTR, "a signal ended the wait");
    }
    pending_free(work->gpu, pending);
    return status || !result ? status : fail_cuda(result, "finish a copy on the GPU");
}

int ferry_synchronize(ferry_message *message, int64_t deadline)
{
    if (!message)
        return fail(-EINVAL, "ferry_synchronize() needs a message");
    if (message->client->is_forked)
        return client_fail(message->client);
    return gpu_work_wait(message->work, deadline);
}

/* ---- The watcher --------------------------------------------------------------------------- */

static void queue_up(struct list *fronts, struct pending *pending)
{
    list_each (node, fronts) {
        struct pending *front = owner_of(node, struct pending, listed);
        struct pending *last = list_is_empty(&front->behind)
                                   ? front
                                   : owner_of(front->behind.previous, struct pending, listed);
        if (last->awaited->stream == pending->awaited->stream &&
            last->awaited->serial <= pending->awaited->serial) {
            list_append(&front->behind, &pending->listed);
            return;
        }
    }
    list_init(&pending->behind);
    list_append(fronts, &pending->listed);
}

/* Put the next of its stream in its place. */
static void step_aside(struct pending *front)
{
    struct list *node = list_pop(&front->behind);
    if (node) {
        struct pending *next = owner_of(node, struct pending, listed);
        list_append(&front->behind, &next->behind);
        list_append(&front->listed, &next->listed);
    }
    list_remove(&front->behind);
    list_remove(&front->listed);
}

static bool announce(struct gpu *gpu, struct pending *pending)
{
    if (!pending->herald || cuda.cuEventQuery(pending->herald->event) != CUDA_SUCCESS)
        return false;
    pthread_mutex_lock(&gpu->lock);
    fence_drop(pending->herald);
    pthread_mutex_unlock(&gpu->lock);
    pending->herald = NULL;
    pending->nearly_done(pending->context);
    return true;
}

/* Make the calls that are due, and return whether there were any. */
static bool settle(struct gpu *gpu, struct list *fronts)
{
    bool found = false;
    list_each (node, fronts) {
        struct pending *pending = owner_of(node, struct pending, listed);
        const struct fence *awaited = pending->awaited;
        CUresult result = pending_poll(pending);
        /* The process is exiting and its kernels may not have stopped, so only a send is told. */
        if (result == CUDA_ERROR_DEINITIALIZED && !pending->nearly_done)
            continue;
        if (result == CUDA_ERROR_NOT_READY) {
            found |= announce(gpu, pending);
            if (pending->awaited != awaited) {
                step_aside(pending);
                queue_up(fronts, pending);
                found = true;
            }
            continue;
        }
        void (*done)(void *, int) = pending->done;
        void *context = pending->context;
        step_aside(pending);
        pending_free(gpu, pending);
        done(context, result ? fail_cuda(result, "finish work on the GPU") : 0);
        found = true;
    }
    return found;
}

static void *watch(void *argument)
{
    struct gpu *gpu = argument;
    struct watcher *watcher = &gpu->watcher;
    struct list fronts;
    list_init(&fronts);
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    prctl(PR_SET_NAME, "ferry-gpu");
    prctl(PR_SET_TIMERSLACK, 1000);

    int64_t last_news = 0, next_sweep = clock_now() + SWEEP_NS;
    pthread_mutex_lock(&watcher->lock);
    while (!watcher->is_stopping) {
        int64_t now = clock_now();
        for (struct list *node; (node = list_pop(&watcher->arrivals)); last_news = now)
            queue_up(&fronts, owner_of(node, struct pending, listed));
        pthread_mutex_unlock(&watcher->lock);
        if (now >= next_sweep) {
            mappings_sweep(gpu);
            next_sweep = now + SWEEP_NS;
        }
        bool found = settle(gpu, &fronts);
        pthread_mutex_lock(&watcher->lock);

        if (found)
            last_news = now;
        if (found || watcher->is_stopping || !list_is_empty(&watcher->arrivals))
            continue;
        bool is_idle = list_is_empty(&fronts);
        struct timespec until =
            timespec_of(is_idle ? next_sweep : now + nap_after(now - last_news));
        if (is_idle && !gpu->mapped_segments)
            pthread_cond_wait(&watcher->has_news, &watcher->lock);
        else
            pthread_cond_clockwait(&watcher->has_news, &watcher->lock, CLOCK_MONOTONIC, &until);
    }
    pthread_mutex_unlock(&watcher->lock);
    if (watcher->is_orphaned)
        gpu_free(gpu);
    return NULL;
}

/* Once the lock is let go, `pending` may be done and the client gone. */
static int watcher_tell(struct gpu *gpu, struct pending *pending)
{
    struct watcher *watcher = &gpu->watcher;
    int error = 0;
    pthread_mutex_lock(&watcher->lock);
    if (!watcher->is_running) {
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        error = pthread_create(&watcher->thread, NULL, watch, gpu);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        watcher->is_running = !error;
    }
    if (pending && !error)
        list_append(&watcher->arrivals, &pending->listed);
    pthread_cond_signal(&watcher->has_news);
    pthread_mutex_unlock(&watcher->lock);
    return error ? fail(-error,
                        "cannot start the thread that waits for the GPU: %s; raise the "
                        "limit on threads (ulimit -u)",
                        strerror(error))
                 : 0;
}

int watcher_wake(struct gpu *gpu)
{
    return watcher_tell(gpu, NULL);
}

/* ---- Following a caller's stream ----------------------------------------------------------- */

static int pending_add_stream(struct pending *pending, struct device *device, CUstream stream)
{
    unsigned long long id;
    struct fence **fence = &pending->fences[pending->count];
    CUresult result = CUDA_SUCCESS;
    CUstreamCaptureMode entered = device_enter(device);
    int status = stream_identify(stream, &id);
    if (!status && (result = cuda.cuStreamQuery(stream)) == CUDA_ERROR_NOT_READY &&
        !(result = fence_new(device, fence))) {
        pending->count++;
        pthread_mutex_lock(&device->gpu->lock);
        result = fence_record(*fence, stream, id);
        pthread_mutex_unlock(&device->gpu->lock);
    }
    device_leave(entered);
    return result ? fail_cuda(result, "wait for the stream") : status;
}

static int pending_add_streams(struct gpu *gpu, struct pending *pending, uint64_t gpus,
                               CUstream stream)
{
    struct device *device;
    int status = 0;
    if (!stream_is_default(stream) || (stream && !gpus)) {
        if ((status = device_of_stream(gpu, stream, &device)) ||
            (status = pending_add_stream(pending, device, stream)))
            return status;
        gpus = gpus & (gpus - 1) ? gpus & ~gpu_bit(FERRY_CUDA(device->ordinal)) : 0;
        stream = NULL;
    }
    for (; gpus && !status; gpus &= gpus - 1)
        if (!(status = device_open(gpu, __builtin_ctzll(gpus), &device)))
            status = pending_add_stream(pending, device, stream);
    return status;
}

int work_follow(struct gpu *gpu, struct gpu_work *work, uint64_t gpus, CUstream stream,
                void (*nearly_done)(void *context), void (*done)(void *context, int status),
                void *context)
{
    struct pending *pending = pending_new(gpu, work, 1 + __builtin_popcountll(gpus), nearly_done);
    if (!pending)
        return fail_out_of_memory();
    pending->nearly_done = nearly_done;
    pending->done = done;
    pending->context = context;
    int status = pending_add_streams(gpu, pending, gpus, stream);
    if (!status) {
        CUresult result = pending_poll_politely(pending);
        if (result != CUDA_ERROR_NOT_READY)
            status = result ? fail_cuda(result, "finish work on the GPU") : 0;
        else if (!(status = watcher_tell(gpu, pending)))
            return 0;
    }
    pending_free(gpu, pending);
    if (!status)
        done(context, 0);
    return status;
}

void gpu_destroy(struct gpu *gpu)
{
    if (!gpu)
        return;
    struct watcher *watcher = &gpu->watcher;
    pthread_mutex_lock(&watcher->lock);
    watcher->is_stopping = true;
    watcher->is_orphaned = watcher->is_running && pthread_equal(watcher->thread, pthread_self());
    pthread_cond_signal(&watcher->has_news);
    pthread_mutex_unlock(&watcher->lock);

    if (watcher->is_orphaned) {
        pthread_detach(watcher->thread);
        return;
    }
    if (watcher->is_running)
        pthread_join(watcher->thread, NULL);
    gpu_free(gpu);
}
