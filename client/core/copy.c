/* client/core/copy.c: chooses how copies are made: by the GPU, by this thread or by several. */
#include "client/core/copy.h"

#include <stdlib.h>
#include <string.h>

#include "client/core/client.h"
#include "client/core/copy_host.h"
#include "client/core/copy_threads.h"
#include "client/gpu/gpu.h"

/* Less than this is done before a sleeping helper would have woken. */
#define THREADED_BYTES (UINT64_C(4) << 20)

/* More than this would not be in the cache by the time that anybody reads it. */
#define STREAMED_BYTES (UINT64_C(16) << 20)

static bool is_convertible(ferry_dtype dtype)
{
    return dtype == FERRY_FLOAT32 || dtype == FERRY_FLOAT16 || dtype == FERRY_BFLOAT16;
}

bool copy_can_convert(ferry_dtype from, ferry_dtype to)
{
    return from == to || (is_convertible(from) && is_convertible(to));
}

static int start_on_gpu(ferry_client *client, const struct copy *copies, size_t count,
                        size_t gpu_count, void *stream, struct gpu_work **work)
{
    if (gpu_count == count)
        return gpu_copy(client, copies, count, stream, work);
    struct copy *chosen = malloc(gpu_count * sizeof *chosen), *next = chosen;
    if (!chosen)
        return fail_out_of_memory();
    for (size_t i = 0; i < count; i++)
        if (!copy_is_on_host(&copies[i]))
            *next++ = copies[i];
    int status = gpu_copy(client, chosen, gpu_count, stream, work);
    free(chosen);
    return status;
}

static int start_copiers(ferry_client *client)
{
    struct copiers *copiers, *none = NULL;
    int status = copiers_create(client->copy_threads, &copiers);
    if (status < 0)
        return fail(status, "cannot start %u copy threads (%s); lower copy_threads",
                    client->copy_threads, strerror(-status));
    if (!atomic_compare_exchange_strong(&client->copiers, &none, copiers))
        copiers_destroy(copiers);
    return 0;
}

static int copy_on_host(ferry_client *client, const struct copy *copies, size_t count,
                        uint64_t bytes)
{
    bool is_streamed = bytes >= STREAMED_BYTES;
    if (client->copy_threads > 1 && bytes >= THREADED_BYTES) {
        int status = client->copiers ? 0 : start_copiers(client);
        if (status < 0 || copiers_run(client->copiers, copies, count, is_streamed))
            return status;
    }
    for (size_t i = 0; i < count; i++) {
        if (!copy_is_on_host(&copies[i]))
            continue;
        struct host_copy plan;
        host_copy_plan(&plan, &copies[i], is_streamed);
        host_copy_run(&plan, 0, plan.axes[0].count);
    }
    return 0;
}

int copy_all(ferry_client *client, const struct copy *copies, size_t count, void *stream,
             struct gpu_work **work)
{
    uint64_t host_bytes = 0, gpu_bytes = 0;
    size_t gpu_count = 0;
    bool must_wait = false;
    for (size_t i = 0; i < count; i++) {
        if (copy_is_on_host(&copies[i])) {
            must_wait = must_wait || (*work && (gpu_work_may_write(*work, copies[i].from.data) ||
                                                gpu_work_may_write(*work, copies[i].to.data)));
            host_bytes += copy_bytes(&copies[i]);
        } else {
            gpu_bytes += copy_bytes(&copies[i]);
            gpu_count++;
        }
    }
    int status = must_wait ? gpu_work_wait(*work, FERRY_FOREVER) : 0;
    /* The GPU goes first, and works while the host does. */
    if (status == 0 && gpu_count)
        status = start_on_gpu(client, copies, count, gpu_count, stream, work);
    if (status == 0)
        status = copy_on_host(client, copies, count, host_bytes);
    if (status == 0)
        atomic_fetch_add_explicit(&client->page->copied_bytes, host_bytes + gpu_bytes,
                                  memory_order_relaxed);
    return status;
}
