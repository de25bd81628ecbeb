/* tests/gpu/simulator.c: a CUDA driver with two GPUs, linked in place of the CUDA runtime.
 *
 * It lets the GPU code and its tests run on any machine. Streams are threads, so a missing
 * dependency is a real race; shared allocations are memfds; kernels run on the CPU. It refuses what
 * the driver refuses where the library relies on that: work without a context or on another GPU's
 * stream, pinning twice, and copies outside an allocation or across the edge of pinned memory. It
 * proves nothing about the driver itself, or about speed. */
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <utlist.h>

#include "client/gpu/table.h"
#include "common/cuda/driver.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter) */

#define GPUS 2
#define GPU_BYTES (UINT64_C(2) << 30) /* as each process sees it */
#define PATIENCE_US 20000000

void simulate_table(const void *table, unsigned blocks);
void simulate_steps(const void *table, unsigned count);

const bool gpu_is_simulated = true;

enum step_kind { STEP_COPY, STEP_WAIT, STEP_TABLE, STEP_PARAMS, STEP_GATED_COPY };

struct CUevent_st {
    CUstream stream;
    uint64_t steps;
};

struct step {
    struct step *prev, *next;
    enum step_kind kind;
    void *from, *to, *owned;
    uint64_t count;
    struct CUevent_st awaited;
    _Atomic int *gate;
};

struct CUstream_st {
    CUstream next;
    CUcontext context;
    unsigned long long id;
    uint64_t issued, finished;
    struct step *steps;
    bool has_thread;
};

struct CUctx_st {
    int gpu, references;
    uint64_t used_bytes;
    CUresult fault;
    CUstream legacy;
};

struct CUfunc_st {
    const char *name;
    size_t table_bytes;
};

/* Device memory or, with no context, pinned host memory. */
struct range {
    struct range *next;
    char *start;
    uint64_t bytes;
    CUcontext context;
    bool is_writable;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct CUctx_st contexts[GPUS];
static int visible;
static CUstream streams;
static struct range *ranges;
static _Thread_local CUcontext stack[8];
static _Thread_local int depth;

#define CURRENT (stack[depth])
#define NEED_CONTEXT()                                                                             \
    if (!CURRENT || CURRENT->fault)                                                                \
    return CURRENT ? CURRENT->fault : CUDA_ERROR_INVALID_CONTEXT

static void unlock(pthread_mutex_t **held)
{
    pthread_mutex_unlock(*held);
}

#define LOCKED()                                                                                   \
    __attribute__((cleanup(unlock))) pthread_mutex_t *held = &lock;                                \
    pthread_mutex_lock(held)

/* ---- Devices and contexts ------------------------------------------------------------------ */

CUresult cuInit(unsigned flags)
{
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (list = list ? list : "0,1"; (*list == '0' || *list == '1') && visible < GPUS;) {
        contexts[visible++].gpu = *list - '0';
        list += list[1] ? 2 : 1;
    }
    return visible ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorString(CUresult error, const char **text)
{
    *text = error == CUDA_ERROR_OUT_OF_MEMORY     ? "out of memory"
            : error == CUDA_ERROR_NO_DEVICE       ? "no CUDA-capable device is detected"
            : error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
            : error == CUDA_ERROR_INVALID_CONTEXT ? "invalid device context"
                                                  : "invalid argument";
    return CUDA_SUCCESS;
}

/* A function that only gives an answer. */
#define ANSWER(name, statement, ...)                                                               \
    CUresult name(__VA_ARGS__)                                                                     \
    {                                                                                              \
        statement;                                                                                 \
        return CUDA_SUCCESS;                                                                       \
    }

/* clang-format off */
ANSWER(cuDeviceGetCount, *count = visible, int *count)
ANSWER(cuDeviceGetUuid, memset(uuid, 0xa0 + contexts[device].gpu, sizeof *uuid), CUuuid *uuid, CUdevice device)
ANSWER(cuDeviceTotalMem, *bytes = GPU_BYTES, size_t *bytes, CUdevice device)
ANSWER(cuDeviceGetAttribute, *value = name == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, int *value, CUdevice_attribute name, CUdevice device)
ANSWER(cuDevicePrimaryCtxRetain, LOCKED(); (*context = &contexts[device])->references++, CUcontext *context, CUdevice device)
ANSWER(cuDevicePrimaryCtxRelease, LOCKED(); contexts[device].references--, CUdevice device)
ANSWER(cuDevicePrimaryCtxGetState, *is_active = contexts[device].references > 0, CUdevice device, unsigned *flags, int *is_active)
ANSWER(cuCtxPushCurrent, stack[++depth] = context, CUcontext context)
ANSWER(cuCtxPopCurrent, depth--, CUcontext *context)
ANSWER(cuCtxGetDevice, NEED_CONTEXT(); *device = (CUdevice)(CURRENT - contexts), CUdevice *device)
ANSWER(cuThreadExchangeStreamCaptureMode, , CUstreamCaptureMode *mode)
ANSWER(cuStreamIsCapturing, *status = CU_STREAM_CAPTURE_STATUS_NONE, CUstream stream, CUstreamCaptureStatus *status)
ANSWER(cuStreamDestroy, , CUstream stream)
ANSWER(cuEventCreate, NEED_CONTEXT(); *event = calloc(1, sizeof **event), CUevent *event, unsigned flags)
ANSWER(cuEventDestroy, free(event), CUevent event)
ANSWER(cuMemGetInfo, NEED_CONTEXT(); LOCKED(); *available = (*total = GPU_BYTES) - CURRENT->used_bytes, size_t *available, size_t *total)
ANSWER(cuMemGetAllocationGranularity, *bytes = 2 << 20, size_t *bytes, const CUmemAllocationProp *properties, CUmemAllocationGranularity_flags flags)
ANSWER(cuModuleLoadData, NEED_CONTEXT(); *module = (CUmodule)CURRENT, CUmodule *module, const void *image)
ANSWER(cuModuleUnload, , CUmodule module)
/* clang-format on */

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    *device = ordinal;
    return ordinal >= 0 && ordinal < visible ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

/* ---- Memory -------------------------------------------------------------------------------- */

/* Locked. */
static struct range *range_at(const void *address)
{
    struct range *range = ranges;
    while (range && (uintptr_t)address - (uintptr_t)range->start >= range->bytes)
        range = range->next;
    return range;
}

/* Locked. */
static bool is_device_memory(const char *address, uint64_t bytes, bool for_writing)
{
    for (const char *end = address + bytes; address < end;) {
        struct range *range = range_at(address);
        if (!range || !range->context || (for_writing && !range->is_writable))
            return false;
        address = range->start + range->bytes;
    }
    return true;
}

static CUresult range_add(void *start, uint64_t bytes, CUcontext context)
{
    LOCKED();
    if (range_at(start))
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    struct range *range = malloc(sizeof *range);
    *range = (struct range){ranges, start, bytes, context, true};
    ranges = range;
    if (context)
        context->used_bytes += bytes;
    return CUDA_SUCCESS;
}

static CUresult range_remove(void *start)
{
    LOCKED();
    struct range *range = range_at(start);
    if (!range || range->start != start)
        abort();
    if (range->context)
        range->context->used_bytes -= range->bytes;
    LL_DELETE(ranges, range);
    free(range);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes)
{
    NEED_CONTEXT();
    void *memory;
    if (bytes > GPU_BYTES - CURRENT->used_bytes || posix_memalign(&memory, 256, bytes))
        return CUDA_ERROR_OUT_OF_MEMORY;
    *address = (uintptr_t)memory;
    return range_add(memory, bytes, CURRENT);
}

static void *reserve(void *address, size_t bytes)
{
    return mmap(address, bytes, PROT_NONE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1, 0);
}

/* clang-format off */
ANSWER(cuMemFree, cuCtxSynchronize(); range_remove(cuda_pointer(address)); free(cuda_pointer(address)), CUdeviceptr address)
ANSWER(cuMemHostAlloc, NEED_CONTEXT(); range_add(*memory = malloc(bytes), bytes, NULL), void **memory, size_t bytes, unsigned flags)
ANSWER(cuMemFreeHost, range_remove(memory); free(memory), void *memory)
ANSWER(cuMemHostUnregister, range_remove(memory), void *memory)
ANSWER(cuMemAddressReserve, *address = (uintptr_t)reserve(NULL, bytes), CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr wish, unsigned long long flags)
ANSWER(cuMemAddressFree, munmap(cuda_pointer(address), bytes), CUdeviceptr address, size_t bytes)
ANSWER(cuMemRelease, close((int)handle), CUmemGenericAllocationHandle handle)
ANSWER(cuMemUnmap, range_remove(cuda_pointer(address)); reserve(cuda_pointer(address), bytes), CUdeviceptr address, size_t bytes)
ANSWER(cuMemExportToShareableHandle, *(int *)fd = dup((int)handle), void *fd, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type, unsigned long long flags)
ANSWER(cuMemImportFromShareableHandle, *handle = (unsigned)dup((int)(intptr_t)fd), CUmemGenericAllocationHandle *handle, void *fd, CUmemAllocationHandleType type)
/* clang-format on */

CUresult cuMemHostRegister(void *memory, size_t bytes, unsigned flags)
{
    NEED_CONTEXT();
    return range_add(memory, bytes, NULL);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags)
{
    int fd = memfd_create("simulated-gpu", MFD_CLOEXEC);
    *handle = (unsigned)fd;
    return ftruncate(fd, (off_t)bytes) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    NEED_CONTEXT();
    if (lseek((int)handle, 0, SEEK_END) != (off_t)bytes ||
        range_add(cuda_pointer(address), bytes, CURRENT) ||
        mmap(cuda_pointer(address), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, (int)handle, 0) ==
            MAP_FAILED)
        return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *access,
                        size_t count)
{
    LOCKED();
    bool is_writable = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    range_at(cuda_pointer(address))->is_writable = is_writable;
    mprotect(cuda_pointer(address), bytes, PROT_READ | (is_writable ? PROT_WRITE : 0));
    return CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr address, size_t bytes,
                                       CUmemRangeHandleType type, unsigned long long flags)
{
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **values,
                                CUdeviceptr address)
{
    LOCKED();
    struct range *range = range_at(cuda_pointer(address));
    for (unsigned i = 0; range && i < count; i++) {
        if (names[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(unsigned *)values[i] = range->context ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
        else if (names[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL && range->context)
            *(int *)values[i] = (int)(range->context - contexts);
        else if (names[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
            *(CUdeviceptr *)values[i] = (uintptr_t)range->start;
        else if (names[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
            *(size_t *)values[i] = range->bytes;
    }
    return CUDA_SUCCESS;
}

/* ---- Streams ------------------------------------------------------------------------------- */

/* Locked. */
static CUstream stream_new(void)
{
    CUstream stream = calloc(1, sizeof *stream);
    *stream = (struct CUstream_st){streams, CURRENT, .id = streams ? streams->id + 1 : 1};
    return streams = stream;
}

/* Locked. */
static CUstream resolve(CUstream stream)
{
    if (stream && stream != CU_STREAM_LEGACY)
        return stream;
    if (!CURRENT)
        abort();
    return CURRENT->legacy ? CURRENT->legacy : (CURRENT->legacy = stream_new());
}

/* Locked. */
static CUresult reach(struct CUevent_st point, bool waits)
{
    while (waits && point.stream && point.stream->finished < point.steps)
        pthread_cond_wait(&changed, &lock);
    if (!point.stream || point.stream->context->fault)
        return point.stream ? point.stream->context->fault : CUDA_SUCCESS;
    return point.stream->finished < point.steps ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

static struct CUevent_st end_of(CUstream stream)
{
    return (struct CUevent_st){resolve(stream), resolve(stream)->issued};
}

static void perform(CUcontext context, struct step *step)
{
    for (int waited = 0; step->gate && !step->gate[0] && !step->gate[1]; waited += 1000) {
        usleep(1000);
        if (waited > PATIENCE_US)
            step->gate[1] = 1;
    }
    pthread_mutex_lock(&lock);
    if (step->kind == STEP_WAIT)
        reach(step->awaited, true);
    if (step->kind == STEP_GATED_COPY && !is_device_memory(step->to, step->count, true))
        context->fault = CUDA_ERROR_ILLEGAL_ADDRESS;
    bool is_lost = context->fault;
    pthread_mutex_unlock(&lock);

    if (step->kind == STEP_TABLE && !is_lost)
        simulate_table(step->from, (unsigned)step->count);
    else if (step->kind == STEP_PARAMS && !is_lost)
        simulate_steps(step->from, (unsigned)step->count);
    else if (step->count && !is_lost)
        memcpy(step->to, step->from, step->count);
}

static void *drain(void *argument)
{
    CUstream stream = argument;
    LOCKED();
    for (struct step *step; (step = stream->steps);) {
        pthread_mutex_unlock(&lock);
        perform(stream->context, step);
        pthread_mutex_lock(&lock);
        DL_DELETE(stream->steps, step);
        free(step->owned);
        free(step);
        stream->finished++;
        pthread_cond_broadcast(&changed);
    }
    stream->has_thread = false;
    return NULL;
}

/* Locked. */
static CUresult issue(CUstream stream, struct step step)
{
    stream = resolve(stream);
    if (step.kind != STEP_WAIT && stream->context != CURRENT)
        abort();
    struct step *queued = malloc(sizeof *queued);
    *queued = step;
    DL_APPEND(stream->steps, queued);
    stream->issued++;
    pthread_t thread;
    if (!stream->has_thread &&
        (pthread_create(&thread, NULL, drain, stream) || pthread_detach(thread)))
        abort();
    stream->has_thread = true;
    return stream->context->fault;
}

#define FORWARD(name, expression, ...)                                                             \
    CUresult name(__VA_ARGS__)                                                                     \
    {                                                                                              \
        LOCKED();                                                                                  \
        return expression;                                                                         \
    }

/* clang-format off */
ANSWER(cuStreamCreateWithPriority, NEED_CONTEXT(); LOCKED(); *stream = stream_new(), CUstream *stream, unsigned flags, int priority)
ANSWER(cuStreamGetId, LOCKED(); *id = resolve(stream)->id, CUstream stream, unsigned long long *id)
ANSWER(cuStreamGetCtx, LOCKED(); *context = resolve(stream)->context, CUstream stream, CUcontext *context)
FORWARD(cuStreamQuery, reach(end_of(stream), false), CUstream stream)
FORWARD(cuStreamSynchronize, reach(end_of(stream), true), CUstream stream)
FORWARD(cuEventQuery, reach(*event, false), CUevent event)
FORWARD(cuStreamWaitEvent, issue(stream, (struct step){.kind = STEP_WAIT, .awaited = *event}), CUstream stream, CUevent event, unsigned flags)
/* clang-format on */

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    LOCKED();
    if (resolve(stream)->context != CURRENT || (event->stream && event->stream->context != CURRENT))
        abort();
    *event = end_of(stream);
    return CURRENT->fault;
}

CUresult cuCtxSynchronize(void)
{
    LOCKED();
    for (CUstream stream = streams; stream; stream = stream->next)
        if (stream->context == CURRENT)
            reach(end_of(stream), true);
    return CURRENT->fault;
}

/* ---- Copies and kernels -------------------------------------------------------------------- */

static void *duplicate(const void *memory, size_t bytes)
{
    return memcpy(malloc(bytes), memory, bytes);
}

/* As with CUDA, ordinary memory is read or written before the call returns. Only a small upload
 * gets by without waiting for the stream. */
static CUresult cross(bool is_upload, char *device, char *host, size_t bytes, CUstream stream)
{
    NEED_CONTEXT();
    LOCKED();
    struct range *pinned = range_at(host);
    if (!is_device_memory(device, bytes, is_upload) || range_at(host + bytes - 1) != pinned)
        return CUDA_ERROR_INVALID_VALUE;
    struct step step = {.from = is_upload ? host : device, .to = is_upload ? device : host};
    step.count = bytes;
    if (!pinned && is_upload && bytes <= TABLE_BYTES_MAX)
        step.from = step.owned = duplicate(host, bytes);
    issue(stream, step);
    return pinned || step.owned ? CUDA_SUCCESS : reach(end_of(stream), true);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream)
{
    return cross(true, cuda_pointer(to), (char *)from, bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    return cross(false, cuda_pointer(from), to, bytes, stream);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t bytes, CUstream stream)
{
    LOCKED();
    struct step step = {.from = cuda_pointer(from), .to = cuda_pointer(to), .count = bytes};
    if (!is_device_memory(step.from, bytes, false) ||
        range_at(step.from)->context != from_context || !is_device_memory(step.to, bytes, true) ||
        range_at(step.to)->context != to_context)
        return CUDA_ERROR_INVALID_VALUE;
    return issue(stream, step);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    static struct CUfunc_st functions[] = {
        {"ferry_move_small", TABLE_SMALL_BYTES},
        {"ferry_move_medium", TABLE_MEDIUM_BYTES},
        {"ferry_move_large", TABLE_LARGE_BYTES},
        {"ferry_move_uploaded", 0},
        {"ferry_params_steps", 0},
        {"gated_copy", 0},
    };
    for (*function = functions; *function < functions + sizeof functions / sizeof *functions;
         ++*function)
        if (strcmp((*function)->name, name) == 0)
            return CUDA_SUCCESS;
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra)
{
    NEED_CONTEXT();
    struct step step = {.kind = STEP_TABLE, .count = blocks};
    if (strcmp(function->name, "gated_copy") == 0)
        step = (struct step){.kind = STEP_GATED_COPY,
                             .gate = *(void **)arguments[0],
                             .from = *(void **)arguments[1],
                             .to = *(void **)arguments[2],
                             .count = *(uint64_t *)arguments[3]};
    else if (strcmp(function->name, "ferry_params_steps") == 0)
        step = (struct step){.kind = STEP_PARAMS,
                             .from = *(void **)arguments[0],
                             .count = *(unsigned *)arguments[1]};
    else if (function->table_bytes)
        step.from = step.owned = duplicate(arguments[0], function->table_bytes);
    else
        step.from = *(void **)arguments[0];
    LOCKED();
    return issue(stream, step);
}

/* ---- The runtime's part -------------------------------------------------------------------- */

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *found)
{
    *found = cudaDriverEntryPointSuccess;
#define OFFER(offered) *function = strcmp(name, #offered) == 0 ? (void *)(offered) : *function;
    CUDA_FUNCTIONS(OFFER)
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error)
{
    return "simulated";
}

/* NOLINTEND(misc-unused-parameters,readability-non-const-parameter) */
