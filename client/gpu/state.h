/* client/gpu/state.h: what the files of client/gpu share.
 *
 * Everything is made on first use and lasts until gpu_destroy(). Work is done in each GPU's primary
 * context, the one that the CUDA runtime and the frameworks use, which is current only for the
 * length of a call. `lock` is for bookkeeping and is never held while CUDA may block; `setup_lock`
 * is for the slow things that happen once, and comes first. */
#pragma once
#include "client/core/client.h"
#include "client/gpu/gpu.h"
#include "common/cuda/driver.h"

#define DEVICES_MAX 64
#define KERNEL_COUNT 4 /* three sizes by value, then the one for an uploaded table */
#define SCRATCH_KINDS 3
#define HIGHEST_PRIORITY (-100) /* of a stream; CUDA clamps it */

struct device {
    struct gpu *gpu;
    int ordinal;
    CUdevice handle;
    CUcontext context;

    CUmodule module;
    CUfunction kernels[KERNEL_COUNT];
    atomic_bool has_kernels;

    /* Locked. */
    CUstream own_stream;
    struct list spare_fences;
    struct list groups;                 /* least recently used first */
    struct list scratch[SCRATCH_KINDS]; /* that no call is using; likewise */
};

struct watcher {
    pthread_mutex_t lock;
    pthread_cond_t has_news;
    pthread_t thread;
    struct list arrivals;
    bool is_running, is_stopping;
    bool is_orphaned; /* the thread itself ended the client, and so cleans up */
};

struct gpu {
    ferry_client *client;
    pthread_mutex_t lock, setup_lock;
    struct device *_Atomic devices[DEVICES_MAX];
    /* Locked. */
    struct list spare_batches;
    struct list parked; /* releases on streams that were capturing */
    uint64_t fence_serial;

    struct watcher watcher;

    /* mapping.c */
    struct pool_mapping *_Atomic pools[POOLS_MAX];
    atomic_uint mapped_segments;
    struct pinned_pool *_Atomic pinned;
};

static inline uint64_t smaller(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

/* ---- device.c ------------------------------------------------------------------------------ */

/** Load the driver and get the client's state, creating no context. */
int gpu_of(ferry_client *client, struct gpu **gpu);

/** The second half of gpu_destroy(), once the watcher has stopped. */
void gpu_free(struct gpu *gpu);

/** A GPU by its number, with its context. */
int device_open(struct gpu *gpu, int ordinal, struct device **device);

/** The GPU that `stream`, which is not NULL, belongs to. */
int device_of_stream(struct gpu *gpu, CUstream stream, struct device **device);

/** Make the device current, and keep this thread from spoiling another's capture of a graph. */
CUstreamCaptureMode device_enter(struct device *device);
void device_leave(CUstreamCaptureMode entered);

/* From here on, whatever takes a device needs it to be current. */

int device_load_kernels(struct device *device);

static inline bool stream_is_default(CUstream stream)
{
    return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

bool stream_is_capturing(CUstream stream);

/** Check that work can be put on a caller's stream, and get the number that is its alone. */
int stream_identify(CUstream stream, unsigned long long *id);

/** fail() for a CUDA call, with what it was for, as in "copy from the GPU". */
int fail_cuda(CUresult result, const char *purpose);

/* An event, shared by whoever waits for it. */
struct fence {
    CUevent event;
    struct device *device;
    unsigned long long stream; /* and its place there, as fence_record() leaves them */
    uint64_t serial;
    unsigned references;
    struct list spare;
};

/** A fence with one reference, yet to be recorded. */
CUresult fence_new(struct device *device, struct fence **fence);

/** Locked. NULL is ignored. */
void fence_drop(struct fence *fence);

/* ---- groups.c ------------------------------------------------------------------------------ */

enum group_stream {
    STREAM_TO_DEVICE,
    STREAM_TO_HOST,
    STREAM_WITHIN,
    STREAM_BLOCKING, /* for copies that the calling thread waits for */
    STREAM_PROXY,    /* stands in for a caller's stream on another GPU */
    GROUP_STREAMS
};

struct group;

/** The group of the caller's stream `id`, and its options with the defaults filled in. */
int group_find(struct device *device, unsigned long long id, struct group **group,
               ferry_stream_options *options);
CUresult group_stream(struct device *device, struct group *group, enum group_stream which,
                      CUstream *stream);

#define SCRATCH_MEDIUM_BYTES (UINT64_C(2) << 20)
#define SCRATCH_BYTES_MAX (UINT64_C(16) << 20)

/* Device memory in which tensors wait, packed, between a kernel and a copy engine. */
struct scratch {
    CUdeviceptr address;
    uint64_t bytes;
    /* Private. */
    CUevent last_use;
    struct group *user;
    struct list listed;
};

/** Scratch for `bytes`, or the largest kind, which work that is put on `stream` may overwrite. */
CUresult scratch_take(struct device *device, struct group *group, uint64_t limit, uint64_t bytes,
                      CUstream stream, struct scratch **scratch);

/** Give it back, for use after the work that is now on `stream`. */
void scratch_put(struct device *device, struct scratch *scratch, CUstream stream);

void groups_destroy(struct device *device);

/* ---- mapping.c ----------------------------------------------------------------------------- */

/** Whether `memory` is in one of the client's shared mappings of the host pool. */
bool host_pool_holds(const ferry_client *client, const void *memory);

/** Pin the host pool's segments under these addresses, with any device current. Adding `shift` to
 * one of them gives the address by which GPUs know it. */
int host_pool_pin(struct gpu *gpu, uintptr_t low, uintptr_t high, uintptr_t *shift);

/** How far one copy can go from `address`: to the end of its pinned segment, if it is in one. */
uint64_t host_pool_segment_rest(struct gpu *gpu, uintptr_t address);

/** Whether `memory` is in a read-only mapping of a GPU pool, which no stream can be writing. */
bool gpu_pool_is_frozen(struct gpu *gpu, const void *memory);

/** Unmap the segments that the broker has given back. */
void mappings_sweep(struct gpu *gpu);
void mappings_destroy(struct gpu *gpu);

/* ---- completion.c -------------------------------------------------------------------------- */

/** Add what is now on `stream` to a message's work. */
CUresult work_record(struct device *device, struct gpu_work **work, CUstream stream,
                     bool writes_host);

/** Say that little is left of the message's copies after what is now on `stream`. Only a hint. */
void work_record_herald(struct device *device, struct gpu_work **work, CUstream stream);

struct span {
    uintptr_t low, high;
};

#define SPAN_EMPTY ((struct span){UINTPTR_MAX, 0})

static inline void span_widen(struct span *span, struct span other)
{
    span->low = other.low < span->low ? other.low : span->low;
    span->high = other.high > span->high ? other.high : span->high;
}

/** Say where new copies write in host memory, and whether earlier ones may still be writing. */
void work_note_host_writes(struct gpu *gpu, struct gpu_work **work, struct span written,
                           bool keeps_earlier);

/** Whether a copy into the message's host tensors may still be under way. */
bool work_writes_host(struct gpu *gpu, struct gpu_work *const *work);

/** Make `stream` wait for those copies. */
CUresult work_order_after_host_writes(struct gpu *gpu, struct gpu_work *const *work,
                                      CUstream stream);

/** The part of gpu_after() that concerns this one call. */
int work_follow(struct gpu *gpu, struct gpu_work *work, uint64_t gpus, CUstream stream,
                void (*nearly_done)(void *context), void (*done)(void *context, int status),
                void *context);

/** Start the thread that watches fences and sweeps mappings, or make it look at them again. */
int watcher_wake(struct gpu *gpu);
