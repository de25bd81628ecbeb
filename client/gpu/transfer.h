/* client/gpu/transfer.h: one call's work on one GPU.
 *
 * The first failure sticks, and makes every later step do nothing, so routes are written as plain
 * sequences. Whatever was started before it is still recorded in the message's work. */
#pragma once
#include "client/gpu/plan.h"
#include "client/gpu/state.h"

#define BATCH_RUNS_MAX 1024

/* Bytes that are neighbours both in scratch and in host memory: one job for a copy engine. */
struct run {
    uintptr_t host;
    uint64_t offset, bytes;
};

/* Too large for a caller's stack, and so kept from call to call. */
struct batch {
    struct list spare;
    struct table table;
    size_t run_count;
    struct run runs[BATCH_RUNS_MAX];
};

struct transfer {
    struct device *device;
    struct group *group;
    ferry_stream_options options;
    struct gpu_work **work;
    struct batch *batch;
    int status;

    CUstream caller;  /* the caller's stream, or its proxy on this GPU */
    CUstream compute; /* for kernels and merged copies: `caller`, or one that it will wait for */
    bool is_started;  /* `compute` has something of the message's, which may outlast the call ... */
    bool writes_host; /* ... and write to its host tensors */

    /* Private. */
    CUstream given;
    struct device *home; /* of the given stream */
    CUstreamCaptureMode entered;
};

/** Begin work after what is on `stream`, and make the GPU current. Close it even if this fails. */
void transfer_open(struct transfer *transfer, struct gpu *gpu, ferry_device device, CUstream stream,
                   struct gpu_work **work);

/** Make the caller's stream wait for `compute`, record that, and return the status. */
int transfer_close(struct transfer *transfer);

/** Make a CUDA call, unless something has failed. */
#define TRANSFER_TRY(transfer, purpose, call)                                                      \
    do {                                                                                           \
        CUresult tried = (transfer)->status ? CUDA_SUCCESS : (call);                               \
        if (tried)                                                                                 \
            (transfer)->status = fail_cuda(tried, purpose);                                        \
    } while (0)

CUstream transfer_stream(struct transfer *transfer, enum group_stream which);

/** Make `follower`, on the current GPU, wait for what is now on `leader`, which is on `device`. */
void transfer_follow(struct transfer *transfer, CUstream follower, struct device *device,
                     CUstream leader);

/** Scratch that `stream` may overwrite, or NULL. */
struct scratch *transfer_scratch(struct transfer *transfer, uint64_t bytes, CUstream stream);

/** Launch the batch's table, if it has any jobs, and clear it. */
void transfer_launch(struct transfer *transfer, CUstream stream);

/** Add a whole plan to the table, launching it on `stream` whenever it is full. */
void transfer_add(struct transfer *transfer, const struct plan *plan, CUstream stream);

/** Add what is now on `stream` to the message's work, even after a failure. */
void transfer_record(struct transfer *transfer, CUstream stream, bool writes_host);

/* ---- Routes -------------------------------------------------------------------------------- */

enum route {
    ROUTE_WITHIN,
    ROUTE_TO_MESSAGE,   /* to the message's tensors in the host pool */
    ROUTE_FROM_MESSAGE, /* from them */
    ROUTE_TO_CALLER,    /* to any other host memory */
    ROUTE_FROM_CALLER,
    ROUTE_TO_PEER, /* another GPU */
    ROUTES
};

/* Those of a call's copies that take one route on one GPU. */
struct selection {
    const ferry_client *client;
    const struct copy *next, *end;
    enum route route;
    ferry_device device;
    size_t count;
    uint64_t bytes; /* on the host's side */
};

/** The next of them, or NULL. */
const struct copy *selection_next(struct selection *selection);

/** Carry the selected copies, which have one side in host memory. */
void transfer_with_host(struct transfer *transfer, struct selection selection);
