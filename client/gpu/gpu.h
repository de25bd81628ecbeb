/* client/gpu/gpu.h: all that the rest of the library asks of CUDA.
 *
 * Nothing here runs until a GPU tensor or a stream is used. Every function is called without the
 * client's lock, from any thread, and reports failure through fail(). In a build without CUDA they
 * all fail with -ENODEV and say so. */
#pragma once
#include "client/core/copy.h"
#include "common/wire.h"

struct gpu;      /* a client's mappings, pinned segments, streams and completion thread */
struct gpu_work; /* the copies that were started for one message; NULL while there are none */

/** The number of the pool that lies on `device`, or -ENODEV. Creates no context. */
int gpu_pool_on(ferry_client *client, ferry_device device);

/** Map the segments behind `bytes` at `address`, which the caller holds. Each pool has one range of
 * addresses for writing, so neighbours in the pool are neighbours in this process. */
int gpu_map(ferry_client *client, pool_address address, uint64_t bytes, bool writable,
            int64_t deadline, void **memory, ferry_device *device);

/** copy_all() for copies with a GPU on at least one side. */
int gpu_copy(ferry_client *client, const struct copy *copies, size_t count, void *stream,
             struct gpu_work **work);

/** Call `done` once `work` and everything now on `stream` have finished, with 0 or a negative
 * errno. It runs on the completion thread or, if nothing is pending, before this returns; on
 * failure it is never called. NULL means the default stream of each of `gpus`, and if they are
 * several, so does a stream of another. Shortly before a large copy ends, that thread may call
 * `nearly_done`, if any. */
int gpu_after(ferry_client *client, struct gpu_work *work, uint64_t gpus, void *stream,
              void (*nearly_done)(void *context), void (*done)(void *context, int status),
              void *context);

/** For a release that gpu_after() has refused: call `done` all the same, and no sooner. It blocks,
 * or if the stream is capturing a graph, leaves the call to the next gpu_after() on that stream. */
void gpu_outlast(ferry_client *client, struct gpu_work *work, uint64_t gpus, void *stream,
                 void (*done)(void *context, int status), void *context);

/** A stream on `device` that waits for none of the application's. */
int gpu_own_stream(ferry_client *client, ferry_device device, void **stream);

/** Whether a copy of `work` may still be writing the host tensor at `data`. */
bool gpu_work_may_write(struct gpu_work *work, const void *data);

/** Block until `work` has finished. */
int gpu_work_wait(struct gpu_work *work, int64_t deadline);

/** Only once it has finished. NULL is ignored. */
void gpu_work_free(struct gpu_work *work);

/** In a forked child: stop keeping the GPU contexts of the parent alive. Makes no CUDA call. */
void gpu_forsake_parent(void);

/** Undo everything, with nothing pending. May be called from a `done`. NULL is ignored. */
void gpu_destroy(struct gpu *gpu);
