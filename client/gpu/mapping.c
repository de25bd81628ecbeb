/* client/gpu/mapping.c: the pools as GPUs see them in this process.
 *
 * A GPU pool has two ranges of addresses, one writable and one not, into which segments are mapped
 * when they are first needed. A mapping keeps its device memory alive, so it is dropped once the
 * broker has given the segment back, which it does only while nobody holds any of it.
 *
 * The host pool is pinned a segment at a time, once, through a mapping of its own. CUDA refuses a
 * copy that crosses the edge of a pinned range, so pinning the addresses that the application sees
 * would break the application's own copies of large tensors. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/gpu/state.h"

#define HUGE_PAGE_BYTES (UINT64_C(2) << 20)

struct pool_mapping {
    struct device *device;
    uint64_t span, segment_bytes;
    uint32_t segment_count;
    CUdeviceptr base[2];                              /* by writability */
    _Atomic uint32_t generation[2][GPU_SEGMENTS_MAX]; /* of what is mapped, or 0 */
};

struct pinned_pool {
    char *reservation, *base;
    uint64_t reserved_bytes, bytes, segment_bytes;
    atomic_bool is_pinned[];
};

static bool is_gpu_of(const struct pool_description *pool, int ordinal)
{
    CUdevice handle;
    CUuuid uuid;
    return !cuda.cuDeviceGet(&handle, ordinal) && !cuda.cuDeviceGetUuid(&uuid, handle) &&
           memcmp(uuid.bytes, pool->gpu_uuid, sizeof uuid.bytes) == 0;
}

int gpu_pool_on(ferry_client *client, ferry_device device)
{
    struct gpu *gpu;
    if (client->pool_count == 1)
        return fail(-ENODEV,
                    "the broker has no GPU pool; add [pool.gpu0] with device = cuda:%d and a size "
                    "to its configuration, or use the host pool",
                    device - 1);
    int count = 0, status = gpu_of(client, &gpu);
    if (status)
        return status;
    for (unsigned pool = 1; pool < client->pool_count; pool++) {
        struct pool_mapping *mapping = gpu->pools[pool];
        if (mapping ? FERRY_CUDA(mapping->device->ordinal) == device
                    : is_gpu_of(&client->pools[pool], device - 1))
            return (int)pool;
    }
    CUresult result = cuda.cuDeviceGetCount(&count);
    if (result)
        return fail_cuda(result, "count the GPUs");
    if (device < 1 || device > count)
        return fail(-ENODEV,
                    "there is no cuda:%d: this process sees %d GPU%s; check CUDA_VISIBLE_DEVICES",
                    device - 1, count, count == 1 ? "" : "s");
    return fail(-ENODEV,
                "none of the broker's GPU pools is on the GPU that this process calls cuda:%d; add "
                "one to its configuration, or use the host pool",
                device - 1);
}

/* ---- GPU pools ----------------------------------------------------------------------------- */

static int mapping_open(struct gpu *gpu, unsigned pool)
{
    const struct pool_description *description = &gpu->client->pools[pool];
    int count = 0, ordinal = 0;
    CUresult result = cuda.cuDeviceGetCount(&count);
    if (result)
        return fail_cuda(result, "count the GPUs");
    while (ordinal < count && !is_gpu_of(description, ordinal))
        ordinal++;
    if (ordinal == count) {
        const uint8_t *uuid = description->gpu_uuid;
        return fail(-ENODEV,
                    "the tensors are on GPU-%02x%02x%02x%02x, which this process cannot see; add "
                    "it to CUDA_VISIBLE_DEVICES, or send them through the host pool",
                    uuid[0], uuid[1], uuid[2], uuid[3]);
    }

    struct device *device;
    int status = device_open(gpu, ordinal, &device);
    if (status)
        return status;
    struct pool_mapping *mapping = calloc(1, sizeof *mapping), *none = NULL;
    if (!mapping)
        return fail_out_of_memory();
    mapping->device = device;
    mapping->span = align_up(description->bytes, description->page_bytes);
    mapping->segment_bytes = description->segment_bytes;
    mapping->segment_count = (uint32_t)((mapping->span - 1) / description->segment_bytes + 1);

    CUstreamCaptureMode entered = device_enter(device);
    result = cuda.cuMemAddressReserve(&mapping->base[0], 2 * mapping->span, 0, 0, 0);
    mapping->base[1] = mapping->base[0] + mapping->span;
    if (result || !atomic_compare_exchange_strong(&gpu->pools[pool], &none, mapping)) {
        if (!result)
            cuda.cuMemAddressFree(mapping->base[0], 2 * mapping->span);
        free(mapping);
    }
    device_leave(entered);
    return result ? fail_cuda(result, "reserve addresses for the GPU pool") : 0;
}

struct segment_place {
    CUdeviceptr address;
    uint64_t bytes;
    _Atomic uint32_t *generation;
};

static struct segment_place place_of(struct pool_mapping *mapping, bool writable, uint32_t segment)
{
    uint64_t offset = segment * mapping->segment_bytes;
    return (struct segment_place){mapping->base[writable] + offset,
                                  smaller(mapping->segment_bytes, mapping->span - offset),
                                  &mapping->generation[writable][segment]};
}

/* With the setup lock, and the device current. */
static void unmap(struct gpu *gpu, struct segment_place place)
{
    if (!*place.generation)
        return;
    *place.generation = 0;
    cuda.cuMemUnmap(place.address, place.bytes);
    gpu->mapped_segments--;
}

static CUresult import(struct device *device, struct segment_place place, bool writable, int fd)
{
    CUmemGenericAllocationHandle handle;
    CUresult result = cuda.cuMemImportFromShareableHandle(&handle, cuda_pointer((CUdeviceptr)fd),
                                                          CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    if (result)
        return result;
    result = cuda.cuMemMap(place.address, place.bytes, 0, handle, 0);
    cuda.cuMemRelease(handle);
    CUmemAccessDesc access = {
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device->ordinal},
        .flags = writable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ,
    };
    if (!result && (result = cuda.cuMemSetAccess(place.address, place.bytes, &access, 1)))
        cuda.cuMemUnmap(place.address, place.bytes);
    return result;
}

static int map_segment(struct gpu *gpu, unsigned pool, uint32_t segment, bool writable,
                       int64_t deadline)
{
    ferry_client *client = gpu->client;
    struct pool_mapping *mapping = gpu->pools[pool];
    struct segment_place place = place_of(mapping, writable, segment);
    uint32_t mapped = *place.generation;
    if (mapped && mapped == client->namespace_page->generation[pool][segment])
        return 0;

    struct call call = {.request = {.type = REQUEST_SEGMENT, .segment = {pool, segment}}};
    int status = rpc(client, &call, deadline);
    if (status)
        return status;
    if (call.fds[0] < 0)
        return fail(-EMFILE, "cannot map the GPU pool: this process has no descriptor to spare; "
                             "raise its limit (ulimit -n)");

    CUresult result = CUDA_SUCCESS;
    CUstreamCaptureMode entered = device_enter(mapping->device);
    pthread_mutex_lock(&gpu->setup_lock);
    if (*place.generation != call.response.segment.generation) {
        unmap(gpu, place);
        if (!(result = import(mapping->device, place, writable, call.fds[0]))) {
            *place.generation = call.response.segment.generation;
            gpu->mapped_segments++;
        }
    }
    pthread_mutex_unlock(&gpu->setup_lock);
    device_leave(entered);
    close(call.fds[0]);
    return result ? fail_cuda(result, "map the GPU pool") : watcher_wake(gpu);
}

int gpu_map(ferry_client *client, pool_address address, uint64_t bytes, bool writable,
            int64_t deadline, void **memory, ferry_device *device)
{
    unsigned pool = address_pool(address);
    uint64_t offset = address_offset(address), segment_bytes = client->pools[pool].segment_bytes;
    struct gpu *gpu;
    int status = gpu_of(client, &gpu);
    if (status || (!gpu->pools[pool] && (status = mapping_open(gpu, pool))))
        return status;

    for (uint64_t segment = offset / segment_bytes;
         bytes && segment * segment_bytes < offset + bytes; segment++)
        if ((status = map_segment(gpu, pool, (uint32_t)segment, writable, deadline)))
            return status;
    *memory = cuda_pointer(gpu->pools[pool]->base[writable] + offset);
    *device = FERRY_CUDA(gpu->pools[pool]->device->ordinal);
    return 0;
}

bool gpu_pool_is_frozen(struct gpu *gpu, const void *memory)
{
    for (unsigned pool = 1; pool < gpu->client->pool_count; pool++) {
        struct pool_mapping *mapping = gpu->pools[pool];
        if (mapping && (uintptr_t)memory - mapping->base[false] < mapping->span)
            return true;
    }
    return false;
}

void mappings_sweep(struct gpu *gpu)
{
    ferry_client *client = gpu->client;
    /* Messages must not wait for the watcher while another thread sets up a GPU. */
    if (pthread_mutex_trylock(&gpu->setup_lock))
        return;
    for (unsigned pool = 1; pool < client->pool_count; pool++) {
        struct pool_mapping *mapping = gpu->pools[pool];
        for (uint32_t i = 0; mapping && i < 2 * mapping->segment_count; i++) {
            struct segment_place place = place_of(mapping, i % 2, i / 2);
            if (!*place.generation ||
                *place.generation == client->namespace_page->generation[pool][i / 2])
                continue;
            CUstreamCaptureMode entered = device_enter(mapping->device);
            unmap(gpu, place);
            device_leave(entered);
        }
    }
    pthread_mutex_unlock(&gpu->setup_lock);
}

/* ---- The host pool ------------------------------------------------------------------------- */

bool host_pool_holds(const ferry_client *client, const void *memory)
{
    uint64_t bytes = client->pools[POOL_HOST].bytes;
    return (uintptr_t)memory - (uintptr_t)client->host_writable < bytes ||
           (uintptr_t)memory - (uintptr_t)client->host_readable < bytes;
}

/* With the setup lock. Aligned, so that the kernel can map the pool's huge pages as such. */
static int pinned_pool_open(struct gpu *gpu)
{
    const struct pool_description *pool = &gpu->client->pools[POOL_HOST];
    uint64_t alignment = pool->page_bytes > HUGE_PAGE_BYTES ? pool->page_bytes : HUGE_PAGE_BYTES;
    struct pinned_pool *pinned =
        calloc(1, sizeof *pinned + (pool->bytes / pool->segment_bytes + 1) * sizeof(atomic_bool));
    if (!pinned)
        return fail_out_of_memory();
    pinned->bytes = align_up(pool->bytes, pool->page_bytes);
    pinned->segment_bytes = pool->segment_bytes;
    pinned->reserved_bytes = pinned->bytes + alignment;
    pinned->reservation = mmap(NULL, pinned->reserved_bytes, PROT_NONE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pinned->reservation != MAP_FAILED) {
        pinned->base = pinned->reservation + (0 - (uintptr_t)pinned->reservation) % alignment;
        if (mmap(pinned->base, pinned->bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                 gpu->client->host_fd, 0) != MAP_FAILED) {
            madvise(pinned->base, pinned->bytes, MADV_DONTFORK);
            gpu->pinned = pinned;
            return 0;
        }
        munmap(pinned->reservation, pinned->reserved_bytes);
    }
    free(pinned);
    return fail(-ENOMEM, "cannot map the host pool for the GPU: this process is out of addresses; "
                         "raise its limit (ulimit -v)");
}

static int pin_segment(struct gpu *gpu, uint64_t segment)
{
    pthread_mutex_lock(&gpu->setup_lock);
    int status = gpu->pinned ? 0 : pinned_pool_open(gpu);
    struct pinned_pool *pinned = gpu->pinned;
    if (!status && !pinned->is_pinned[segment]) {
        uint64_t offset = segment * pinned->segment_bytes;
        CUresult result = cuda.cuMemHostRegister(
            pinned->base + offset, smaller(pinned->segment_bytes, pinned->bytes - offset),
            CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
        pinned->is_pinned[segment] = !result;
        status = result ? fail_cuda(result, "pin the host pool") : 0;
    }
    pthread_mutex_unlock(&gpu->setup_lock);
    return status;
}

int host_pool_pin(struct gpu *gpu, uintptr_t low, uintptr_t high, uintptr_t *shift)
{
    const ferry_client *client = gpu->client;
    const struct pool_description *pool = &client->pools[POOL_HOST];
    uintptr_t base = (uintptr_t)client->host_writable;
    if (low - base >= pool->bytes)
        base = (uintptr_t)client->host_readable;

    uint64_t segment = (low - base) / pool->segment_bytes;
    do {
        int status = gpu->pinned && gpu->pinned->is_pinned[segment] ? 0 : pin_segment(gpu, segment);
        if (status)
            return status;
    } while (++segment * pool->segment_bytes < high - base);
    *shift = (uintptr_t)gpu->pinned->base - base;
    return 0;
}

uint64_t host_pool_segment_rest(struct gpu *gpu, uintptr_t address)
{
    struct pinned_pool *pinned = gpu->pinned;
    if (!pinned || address - (uintptr_t)pinned->base >= pinned->bytes)
        return UINT64_MAX;
    return pinned->segment_bytes - (address - (uintptr_t)pinned->base) % pinned->segment_bytes;
}

static void pinned_pool_destroy(struct gpu *gpu, struct pinned_pool *pinned)
{
    struct device *any = NULL;
    for (int i = 0; !any; i++)
        any = gpu->devices[i];
    CUstreamCaptureMode entered = device_enter(any);
    for (uint64_t segment = 0; segment * pinned->segment_bytes < pinned->bytes; segment++)
        if (pinned->is_pinned[segment])
            cuda.cuMemHostUnregister(pinned->base + segment * pinned->segment_bytes);
    device_leave(entered);
    munmap(pinned->reservation, pinned->reserved_bytes);
    free(pinned);
}

/* The client may be gone already. */
void mappings_destroy(struct gpu *gpu)
{
    if (gpu->pinned)
        pinned_pool_destroy(gpu, gpu->pinned);
    for (unsigned pool = 1; pool < POOLS_MAX; pool++) {
        struct pool_mapping *mapping = gpu->pools[pool];
        if (!mapping)
            continue;
        CUstreamCaptureMode entered = device_enter(mapping->device);
        for (uint32_t i = 0; i < 2 * mapping->segment_count; i++)
            unmap(gpu, place_of(mapping, i % 2, i / 2));
        cuda.cuMemAddressFree(mapping->base[0], 2 * mapping->span);
        device_leave(entered);
        free(mapping);
    }
}
