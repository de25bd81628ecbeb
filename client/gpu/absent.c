/* client/gpu/absent.c: gpu.h in a build without CUDA, where whatever needs a GPU fails. */
#include "client/core/client.h"
#include "client/gpu/gpu.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter) */

static int refuse(void)
{
    return fail(-ENODEV, "this libtensorferry was built without CUDA; build it again with nvcc "
                         "12.5 or newer on the PATH, or use host memory and a NULL stream");
}

int gpu_pool_on(ferry_client *client, ferry_device device)
{
    return refuse();
}

int gpu_map(ferry_client *client, pool_address address, uint64_t bytes, bool writable,
            int64_t deadline, void **memory, ferry_device *device)
{
    return refuse();
}

int gpu_copy(ferry_client *client, const struct copy *copies, size_t count, void *stream,
             struct gpu_work **work)
{
    return refuse();
}

int gpu_after(ferry_client *client, struct gpu_work *work, uint64_t gpus, void *stream,
              void (*nearly_done)(void *context), void (*done)(void *context, int status),
              void *context)
{
    return refuse();
}

void gpu_outlast(ferry_client *client, struct gpu_work *work, uint64_t gpus, void *stream,
                 void (*done)(void *context, int status), void *context)
{
    done(context, 0);
}

int gpu_own_stream(ferry_client *client, ferry_device device, void **stream)
{
    return refuse();
}

bool gpu_work_may_write(struct gpu_work *work, const void *data)
{
    return false;
}

int gpu_work_wait(struct gpu_work *work, int64_t deadline)
{
    return 0;
}

void gpu_work_free(struct gpu_work *work)
{
}

void gpu_forsake_parent(void)
{
}

void gpu_destroy(struct gpu *gpu)
{
}

int ferry_synchronize(ferry_message *message, int64_t deadline)
{
    return message ? 0 : fail(-EINVAL, "ferry_synchronize() needs a message");
}

int ferry_stream_configure(ferry_client *client, ferry_device device, void *stream,
                           const ferry_stream_options *options)
{
    return refuse();
}

/* NOLINTEND(misc-unused-parameters,readability-non-const-parameter) */
