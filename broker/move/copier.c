/* broker/move/copier.c: a thread for each direction takes moves from a list, and hands them back to
 * the conductor through another list and an eventfd. It launches no kernel and no copy within the
 * device, either of which would take time slices from the job that shares the GPU. */
#include "broker/move/copier.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <utlist.h>

#include "broker/io/loop.h"
#include "broker/memory/cuda_pool.h"
#include "common/cuda/driver.h"

struct direction {
    struct copier *copier;
    CUstream stream;
    pthread_t thread;
    bool has_thread;
    pthread_cond_t has_work;
    struct copier_move *waiting;
};

struct copier {
    struct cuda_pool *pool;
    void *pinned; /* if this copier was the one that pinned it */
    int bell;
    struct watch *watch;

    pthread_mutex_t lock;           /* over the lists and `is_stopping` */
    struct direction directions[2]; /* by is_upload */
    struct copier_move *finished;
    bool is_stopping;
};

static const char *carry(struct cuda_pool *pool, CUstream stream, const struct copier_move *move)
{
    const char *failure = NULL;
    char *host = move->host;
    cuda_pool_hold(pool);
    for (size_t i = 0; i < move->count && !failure; host += move->runs[i++].bytes) {
        uint64_t bytes = move->runs[i].bytes;
        CUdeviceptr device = cuda_pool_locate(pool, move->runs[i].offset, bytes);
        CUresult result = CUDA_SUCCESS;
        if (!device)
            failure = "the GPU pool has no memory at that address";
        else if (move->is_upload)
            result = cuda.cuMemcpyHtoDAsync(device, host, bytes, stream);
        else
            result = cuda.cuMemcpyDtoHAsync(host, device, bytes, stream);
        if (result)
            failure = cuda_explain(result);
    }
    CUresult result = cuda.cuStreamSynchronize(stream);
    cuda_pool_let_go(pool);
    return result ? cuda_explain(result) : failure;
}

static void *run(void *argument)
{
    struct direction *direction = argument;
    struct copier *copier = direction->copier;
    pthread_setname_np(pthread_self(), "ferryd-copier");
    cuda.cuCtxPushCurrent(cuda_pool_context(copier->pool));

    pthread_mutex_lock(&copier->lock);
    while (direction->waiting || !copier->is_stopping) {
        struct copier_move *move = direction->waiting;
        if (!move) {
            pthread_cond_wait(&direction->has_work, &copier->lock);
            continue;
        }
        DL_DELETE(direction->waiting, move);
        pthread_mutex_unlock(&copier->lock);
        move->failure = carry(copier->pool, direction->stream, move);
        pthread_mutex_lock(&copier->lock);
        if (!copier->finished)
            eventfd_write(copier->bell, 1);
        DL_APPEND(copier->finished, move);
    }
    pthread_mutex_unlock(&copier->lock);
    cuda.cuCtxPopCurrent(NULL);
    return NULL;
}

static void report(void *context, short events)
{
    (void)events;
    struct copier *copier = context;
    eventfd_t rings;
    eventfd_read(copier->bell, &rings);

    pthread_mutex_lock(&copier->lock);
    struct copier_move *finished = copier->finished, *move, *next;
    copier->finished = NULL;
    pthread_mutex_unlock(&copier->lock);
    DL_FOREACH_SAFE (finished, move, next)
        move->done(move);
}

static const char *prepare(struct copier *copier, struct loop *loop, void *host, size_t bytes)
{
    copier->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (copier->bell < 0)
        return strerror(errno);
    copier->watch = loop_watch(loop, copier->bell, POLLIN, report, copier);
    if (!copier->watch)
        return strerror(ENOMEM);

    CUresult result = cuda.cuMemHostRegister(host, bytes, CU_MEMHOSTREGISTER_PORTABLE);
    if (!result)
        copier->pinned = host;
    else if (result != CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        return cuda_explain(result);

    for (int i = 0; i < 2; i++) {
        struct direction *direction = &copier->directions[i];
        *direction = (struct direction){.copier = copier, .has_work = PTHREAD_COND_INITIALIZER};
        result = cuda.cuStreamCreateWithPriority(&direction->stream, CU_STREAM_NON_BLOCKING, 0);
        if (result)
            return cuda_explain(result);
        int error = pthread_create(&direction->thread, NULL, run, direction);
        if (error)
            return strerror(error);
        direction->has_thread = true;
    }
    return NULL;
}

struct copier *copier_create(struct loop *loop, struct cuda_pool *pool, void *host, size_t bytes,
                             char *reason, size_t capacity)
{
    const char *failure = strerror(ENOMEM);
    struct copier *copier = malloc(sizeof *copier);
    if (copier) {
        *copier = (struct copier){.pool = pool, .lock = PTHREAD_MUTEX_INITIALIZER};
        cuda.cuCtxPushCurrent(cuda_pool_context(pool));
        failure = prepare(copier, loop, host, bytes);
        cuda.cuCtxPopCurrent(NULL);
    }
    if (!failure)
        return copier;
    snprintf(reason, capacity, "cannot set up %zu MiB of pinned memory to stage GPU tensors: %s",
             bytes >> 20, failure);
    copier_destroy(copier);
    return NULL;
}

void copier_start(struct copier *copier, struct copier_move *move)
{
    struct direction *direction = &copier->directions[move->is_upload];
    pthread_mutex_lock(&copier->lock);
    DL_APPEND(direction->waiting, move);
    pthread_mutex_unlock(&copier->lock);
    pthread_cond_signal(&direction->has_work);
}

void copier_destroy(struct copier *copier)
{
    if (!copier)
        return;
    pthread_mutex_lock(&copier->lock);
    copier->is_stopping = true;
    pthread_mutex_unlock(&copier->lock);

    cuda.cuCtxPushCurrent(cuda_pool_context(copier->pool));
    for (int i = 0; i < 2; i++) {
        struct direction *direction = &copier->directions[i];
        if (direction->has_thread) {
            pthread_cond_signal(&direction->has_work);
            pthread_join(direction->thread, NULL);
        }
        if (direction->stream)
            cuda.cuStreamDestroy(direction->stream);
    }
    if (copier->pinned)
        cuda.cuMemHostUnregister(copier->pinned);
    cuda.cuCtxPopCurrent(NULL);

    if (copier->bell >= 0) {
        report(copier, 0);
        loop_unwatch(copier->watch);
        close(copier->bell);
    }
    free(copier);
}
