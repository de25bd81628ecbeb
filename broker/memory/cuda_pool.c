/* broker/memory/cuda_pool.c: GPU pools on CUDA's virtual memory calls. */
#include "broker/memory/cuda_pool.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "broker/links/links.h"
#include "common/cuda/driver.h"

#define UUID_TEXT_BYTES 41

struct segment {
    CUmemGenericAllocationHandle handle;
    bool is_committed;
};

struct cuda_pool {
    struct pool_description description;
    int ordinal, dmabuf;
    CUdevice device;
    CUcontext context;
    CUmemAllocationProp properties;
    CUdeviceptr base;
    uint64_t span; /* the pool's size in whole pages */
    char pci_bus_id[16];
    pthread_rwlock_t lock; /* over `segments` */
    uint32_t segment_count;
    struct segment segments[GPU_SEGMENTS_MAX];
};

static int attribute(const struct cuda_pool *pool, CUdevice_attribute which)
{
    int value = 0;
    cuda.cuDeviceGetAttribute(&value, which, pool->device);
    return value;
}

static bool is_named(int ordinal, const char *name)
{
    char text[UUID_TEXT_BYTES];
    snprintf(text, sizeof text, "cuda:%d", ordinal);
    if (strcasecmp(name, text) == 0)
        return true;

    CUdevice device;
    CUuuid uuid;
    if (cuda.cuDeviceGet(&device, ordinal) || cuda.cuDeviceGetUuid(&uuid, device))
        return false;
    char *end = stpcpy(text, "GPU");
    for (int i = 0; i < 16; i++) {
        bool opens_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        end += snprintf(end, 4, "%s%02x", opens_group ? "-" : "", (unsigned char)uuid.bytes[i]);
    }
    return strcasecmp(name, text) == 0;
}

static bool find_device(struct cuda_pool *pool, const char *name, char *reason, size_t capacity)
{
    int count = 0;
    cuda.cuDeviceGetCount(&count);
    while (pool->ordinal < count && !is_named(pool->ordinal, name))
        pool->ordinal++;
    if (pool->ordinal == count) {
        snprintf(reason, capacity,
                 "there is no GPU %s: this process sees %d, numbered from cuda:0; check `device` "
                 "and CUDA_VISIBLE_DEVICES",
                 name, count);
        return false;
    }

    size_t total = 0;
    CUuuid uuid = {0};
    cuda.cuDeviceGet(&pool->device, pool->ordinal);
    cuda.cuDeviceTotalMem(&total, pool->device);
    cuda.cuDeviceGetUuid(&uuid, pool->device);
    memcpy(pool->description.gpu_uuid, uuid.bytes, sizeof uuid.bytes);

    uint64_t limit = GPU_SEGMENTS_MAX * CUDA_SEGMENT_BYTES;
    limit = total < limit ? total : limit;
    if (!attribute(pool, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED))
        snprintf(reason, capacity, "%s cannot share its memory between processes", name);
    else if (pool->description.bytes > limit)
        snprintf(reason, capacity, "a pool on %s can have at most %" PRIu64 " MiB; lower `size`",
                 name, limit >> 20);
    else
        return true;
    return false;
}

static CUresult reserve(struct cuda_pool *pool)
{
    pool->properties = (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = pool->ordinal},
    };
    size_t page;
    CUresult result = cuda.cuMemGetAllocationGranularity(&page, &pool->properties,
                                                         CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    if (result)
        return result;
    pool->description.page_bytes = page;
    pool->span = align_up(pool->description.bytes, page);
    pool->segment_count = (uint32_t)(align_up(pool->span, CUDA_SEGMENT_BYTES) / CUDA_SEGMENT_BYTES);
    return cuda.cuMemAddressReserve(&pool->base, pool->span, 0, 0, 0);
}

struct cuda_pool *cuda_pool_open(const char *device, uint64_t bytes, char *reason, size_t capacity)
{
    const char *obstacle = cuda_load();
    struct cuda_pool *pool = obstacle ? NULL : calloc(1, sizeof *pool);
    if (!pool) {
        snprintf(reason, capacity, "%s cannot be used: %s", device,
                 obstacle ? obstacle : strerror(ENOMEM));
        return NULL;
    }
    pool->description.bytes = bytes;
    pool->description.segment_bytes = CUDA_SEGMENT_BYTES;
    pool->dmabuf = -1;
    /* Two busy copiers would otherwise keep a commit out for ever. */
    pool->lock = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
    if (!find_device(pool, device, reason, capacity)) {
        free(pool);
        return NULL;
    }

    CUresult result = cuda.cuDevicePrimaryCtxRetain(&pool->context, pool->device);
    if (!result) {
        cuda.cuCtxPushCurrent(pool->context);
        result = reserve(pool);
        cuda.cuCtxPopCurrent(NULL);
    }
    if (result) {
        snprintf(reason, capacity, "%s cannot be used: %s", device, cuda_explain(result));
        cuda_pool_destroy(pool);
        return NULL;
    }
    return pool;
}

void cuda_pool_withdraw(struct cuda_pool *pool)
{
    /* An open dmabuf would keep all the memory. */
    if (pool->dmabuf >= 0)
        close(pool->dmabuf);
    pool->dmabuf = -1;
    pool->properties.allocFlags.gpuDirectRDMACapable = 0;
    for (uint32_t segment = 0; segment < pool->segment_count; segment++)
        cuda_pool_decommit(pool, segment);
}

void cuda_pool_destroy(struct cuda_pool *pool)
{
    if (!pool)
        return;
    cuda_pool_withdraw(pool);
    if (pool->base)
        cuda.cuMemAddressFree(pool->base, pool->span);
    if (pool->context)
        cuda.cuDevicePrimaryCtxRelease(pool->device);
    free(pool);
}

const struct pool_description *cuda_pool_description(const struct cuda_pool *pool)
{
    return &pool->description;
}

static uint64_t segment_bytes(const struct cuda_pool *pool, uint32_t segment)
{
    uint64_t rest = pool->span - segment * CUDA_SEGMENT_BYTES;
    return rest < CUDA_SEGMENT_BYTES ? rest : CUDA_SEGMENT_BYTES;
}

static CUresult back(struct cuda_pool *pool, uint32_t segment)
{
    CUdeviceptr address = pool->base + segment * CUDA_SEGMENT_BYTES;
    uint64_t bytes = segment_bytes(pool, segment);
    CUmemGenericAllocationHandle handle;
    CUresult result = cuda.cuMemCreate(&handle, bytes, &pool->properties, 0);
    if (result)
        return result;
    result = cuda.cuMemMap(address, bytes, 0, handle, 0);
    if (!result) {
        CUmemAccessDesc access = {pool->properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        result = cuda.cuMemSetAccess(address, bytes, &access, 1);
        if (result)
            cuda.cuMemUnmap(address, bytes);
    }
    if (result)
        cuda.cuMemRelease(handle);
    else
        pool->segments[segment] = (struct segment){handle, true};
    return result;
}

int cuda_pool_commit(struct cuda_pool *pool, uint32_t segment, char *reason, size_t capacity)
{
    cuda.cuCtxPushCurrent(pool->context);
    pthread_rwlock_wrlock(&pool->lock);
    CUresult result = pool->segments[segment].is_committed ? CUDA_SUCCESS : back(pool, segment);
    pthread_rwlock_unlock(&pool->lock);

    size_t available = 0, total = 0;
    if (result == CUDA_ERROR_OUT_OF_MEMORY && !cuda.cuMemGetInfo(&available, &total))
        snprintf(reason, capacity,
                 "the GPU is out of memory (%zu of %zu MiB are free), so its pool cannot grow; "
                 "free device memory, or hold fewer messages",
                 available >> 20, total >> 20);
    else if (result)
        snprintf(reason, capacity, "the GPU pool cannot grow: %s", cuda_explain(result));
    cuda.cuCtxPopCurrent(NULL);
    return result ? cuda_errno(result) : 0;
}

void cuda_pool_decommit(struct cuda_pool *pool, uint32_t segment)
{
    cuda.cuCtxPushCurrent(pool->context);
    pthread_rwlock_wrlock(&pool->lock);
    if (pool->segments[segment].is_committed) {
        cuda.cuMemUnmap(pool->base + segment * CUDA_SEGMENT_BYTES, segment_bytes(pool, segment));
        cuda.cuMemRelease(pool->segments[segment].handle);
        pool->segments[segment].is_committed = false;
    }
    pthread_rwlock_unlock(&pool->lock);
    cuda.cuCtxPopCurrent(NULL);
}

int cuda_pool_export(struct cuda_pool *pool, uint32_t segment)
{
    int fd = -ENOENT;
    cuda.cuCtxPushCurrent(pool->context);
    cuda_pool_hold(pool);
    if (segment < pool->segment_count && pool->segments[segment].is_committed) {
        CUresult result = cuda.cuMemExportToShareableHandle(
            &fd, pool->segments[segment].handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
        if (result)
            fd = cuda_errno(result);
    }
    cuda_pool_let_go(pool);
    cuda.cuCtxPopCurrent(NULL);
    return fd;
}

int cuda_pool_offer(struct cuda_pool *pool, struct links_pool *offer, char *reason, size_t capacity)
{
    if (!attribute(pool, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)) {
        snprintf(reason, capacity, "the GPU does not support GPUDirect RDMA");
        return -EOPNOTSUPP;
    }
    cuda_pool_withdraw(pool);
    pool->properties.allocFlags.gpuDirectRDMACapable = 1;
    for (uint32_t segment = 0; segment < pool->segment_count; segment++) {
        int status = cuda_pool_commit(pool, segment, reason, capacity);
        if (status) {
            cuda_pool_withdraw(pool);
            return status;
        }
    }

    /* Without a dmabuf, the provider pins the addresses through nvidia-peermem. */
    cuda.cuCtxPushCurrent(pool->context);
    if (attribute(pool, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) &&
        cuda.cuMemGetHandleForAddressRange(&pool->dmabuf, pool->base, pool->span,
                                           CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0))
        pool->dmabuf = -1;
    cuda.cuCtxPopCurrent(NULL);

    snprintf(pool->pci_bus_id, sizeof pool->pci_bus_id, "%04x:%02x:%02x.0",
             attribute(pool, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID) & 0xffff,
             attribute(pool, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) & 0xff,
             attribute(pool, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID) & 0xff);
    offer->memory = cuda_pointer(pool->base);
    offer->bytes = pool->span;
    offer->cuda_ordinal = pool->ordinal;
    offer->dmabuf = pool->dmabuf;
    offer->pci_bus_id = pool->pci_bus_id;
    return 0;
}

void *cuda_pool_context(const struct cuda_pool *pool)
{
    return pool->context;
}

void cuda_pool_hold(struct cuda_pool *pool)
{
    pthread_rwlock_rdlock(&pool->lock);
}

void cuda_pool_let_go(struct cuda_pool *pool)
{
    pthread_rwlock_unlock(&pool->lock);
}

uint64_t cuda_pool_locate(const struct cuda_pool *pool, uint64_t offset, uint64_t bytes)
{
    if (!bytes || !span_fits(offset, bytes, pool->description.bytes))
        return 0;
    uint64_t last = (offset + bytes - 1) / CUDA_SEGMENT_BYTES;
    for (uint64_t segment = offset / CUDA_SEGMENT_BYTES; segment <= last; segment++)
        if (!pool->segments[segment].is_committed)
            return 0;
    return pool->base + offset;
}
