/* tools/bench/gpu_common.h: what the GPU benchmarks share. CUDA does not survive fork, so a case
 * starts its brokers and children before it calls gpu_begin(). */
#pragma once
#include <cuda_runtime_api.h>

#include "tools/bench/harness.h"

#define GPU0 FERRY_CUDA(0)
#define CUDA(call)                                                                                 \
    do {                                                                                           \
        cudaError_t error = (call);                                                                \
        if (error)                                                                                 \
            bench_fail("%s: %s", #call, cudaGetErrorString(error));                                \
    } while (0)

extern ferry_client *client;
extern cudaStream_t stream;

void gpu_begin(struct bench_broker broker);

/** Options for the group of `stream`, as in CONFIGURE(.device_to_host = FERRY_STREAM_OWN). */
#define CONFIGURE(...)                                                                             \
    MUST(ferry_stream_configure(                                                                   \
        client, GPU0, stream,                                                                      \
        &(ferry_stream_options){.size = sizeof(ferry_stream_options), __VA_ARGS__}))

/** Memory in which every byte is MARK, which a receiver can check. */
#define MARK 0x3c
void *device_memory(size_t bytes);
void *pinned_memory(size_t bytes);

/* Tensors in device memory, each an allocation of its own. */
struct tensors {
    ferry_tensor *items;
    size_t count, bytes;
};

void tensors_add(struct tensors *tensors, size_t bytes);
struct tensors tensors_of(size_t count, size_t bytes);
ferry_message *draft_for(const struct tensors *tensors, ferry_device pool);

/** A tensor's last byte. */
char mark_of(const ferry_tensor *tensor);
void set_mark(const ferry_tensor *tensor, char mark);

/** Fail unless each tensor of the message ends in MARK. */
void require_marks(const ferry_message *message);
