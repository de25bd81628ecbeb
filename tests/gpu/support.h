/* tests/gpu/support.h: what the GPU tests add to the system tests' harness.
 *
 * Each test runs in a process of its own, because a crashed kernel ruins CUDA for a process and
 * because CUDA does not survive fork: a test starts its children first, and calls gpu_start()
 * after. With --list a program prints the names of its tests. */
#pragma once
#include "common/cuda/driver.h"
#include "tests/system/harness.h"

#define GPU0 FERRY_CUDA(0)
#define assert_cuda(call) assert_string_equal(cuda_explain(call), cuda_explain(CUDA_SUCCESS))

extern const bool gpu_is_simulated;

/** How many GPUs the program saw when it began. */
extern int gpu_count;

/** The main() of a GPU test program. It skips them all if there is no GPU. */
int gpu_run_tests(int argc, char **argv, const struct CMUnitTest *tests, size_t count);

/** 512 MiB on the host, and a pool of that size on cuda:0. */
extern const struct broker_options with_gpu_pool;

/** Make cuda:0 current on this thread. */
void gpu_start(void);

/** A function of the real driver that the library has no use for. */
void *driver_function(const char *name);

CUstream stream_new(void);

/* Memory of any kind. It is never freed, and the test may read and write it only through these. */
void *memory_on(ferry_device device, size_t bytes);
void *pinned_memory(size_t bytes);
void memory_write(ferry_device device, void *memory, const void *from, size_t bytes);
void memory_read(ferry_device device, const void *memory, void *to, size_t bytes);
void memory_fill(ferry_device device, void *memory, size_t bytes, uint64_t seed);
bool memory_matches(ferry_device device, const void *memory, size_t bytes, uint64_t seed);
void *pattern_on(ferry_device device, size_t bytes, uint64_t seed);

/* Messages of one uint8 tensor, "data". */
ferry_message *draft_on(ferry_client *client, ferry_device device, size_t bytes);
const ferry_tensor *payload_of(const ferry_message *message);
int fill_from(ferry_message *draft, ferry_device device, void *memory, CUstream stream);
int read_into(ferry_message *message, ferry_device device, void *memory, CUstream stream);
bool payload_matches(const ferry_message *message, uint64_t seed);

/** Send a pattern from the pool on `device`, and release it. */
void send_on(ferry_client *client, ferry_sender *sender, ferry_device device, size_t bytes,
             uint64_t seed);

/* A kernel that runs until its gate is opened, and then copies `bytes`, which may be 0. */
struct gate {
    _Atomic int is_open, has_given_up;
};

struct gate *gated_copy(CUstream stream, void *to, const void *from, uint64_t bytes);

/** The same with a gate in pinned memory of the test's own. */
struct gate *gated_copy_at(struct gate *gate, CUstream stream, void *to, const void *from,
                           uint64_t bytes);

/** Fails the test if the kernel had to give up, which means that something waited for it. */
void gate_open(struct gate *gate);

#define STREAM_OPTIONS(...)                                                                        \
    (&(ferry_stream_options){.size = sizeof(ferry_stream_options), __VA_ARGS__})
#define ALL_STREAMS(use) .host_to_device = (use), .device_to_host = (use), .device_to_device = (use)
