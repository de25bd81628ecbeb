/* tests/gpu/support.c: runs GPU tests, and gives them memory, messages and a long kernel. */
#include "tests/gpu/support.h"

#include <cuda_runtime_api.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define EXIT_SKIPPED 77
#define GATES 64

extern const unsigned long long test_kernels[];

__attribute__((weak)) const bool gpu_is_simulated = false;
int gpu_count;

const struct broker_options with_gpu_pool = {
    .pool_size = "512MiB",
    .ini = "[pool.gpu0]\ndevice = cuda:0\nsize = 512MiB\n",
};

static CUfunction gated_kernel;
static struct gate *gates;
static _Atomic unsigned gates_used;

static int status_of(pid_t child)
{
    int status;
    return waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

static int count_gpus(void)
{
    pid_t child = fork();
    if (child)
        return status_of(child);
    int count = 0;
    const char *obstacle = cuda_load();
    if (obstacle)
        fprintf(stderr, "skipped: %s\n", obstacle);
    else
        cuda.cuDeviceGetCount(&count);
    _exit(count);
}

int gpu_run_tests(int argc, char **argv, const struct CMUnitTest *tests, size_t count)
{
    if (argc == 2 && strcmp(argv[1], "--list") == 0) {
        for (size_t i = 0; i < count; i++)
            puts(tests[i].name);
        return 0;
    }
    if ((gpu_count = count_gpus()) <= 0)
        return gpu_count ? EXIT_FAILURE : EXIT_SKIPPED;

    const char *filter = getenv("FERRY_TEST_FILTER");
    bool has_failed = false;
    for (size_t i = 0; i < count; i++) {
        if (filter && fnmatch(filter, tests[i].name, 0))
            continue;
        pid_t child = fork();
        if (child == 0) {
            const struct CMUnitTest one[] = {tests[i]};
            int failures = cmocka_run_group_tests_name(tests[i].name, one, NULL, NULL);
            fflush(NULL);
            _exit(failures);
        }
        if (status_of(child)) {
            fprintf(stderr, "FAILED: %s\n", tests[i].name);
            has_failed = true;
        }
    }
    return has_failed;
}

static void enter(ferry_device device)
{
    CUcontext context;
    assert_cuda(cuda.cuDevicePrimaryCtxRetain(&context, device - 1));
    assert_cuda(cuda.cuCtxPushCurrent(context));
}

void gpu_start(void)
{
    assert_null(cuda_load());
    enter(GPU0);
    if (gated_kernel)
        return;
    CUmodule module;
    assert_cuda(cuda.cuModuleLoadData(&module, test_kernels));
    assert_cuda(cuda.cuModuleGetFunction(&gated_kernel, module, "gated_copy"));
    gates = memset(pinned_memory(GATES * sizeof *gates), 0, GATES * sizeof *gates);
}

void *driver_function(const char *name)
{
    void *function;
    enum cudaDriverEntryPointQueryResult found;
    assert_int_equal(cudaGetDriverEntryPointByVersion(name, &function, 12000, 0, &found), 0);
    return function;
}

CUstream stream_new(void)
{
    CUstream stream;
    assert_cuda(cuda.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
    return stream;
}

void *memory_on(ferry_device device, size_t bytes)
{
    if (device == FERRY_HOST)
        return malloc(bytes);
    CUdeviceptr address;
    enter(device);
    assert_cuda(cuda.cuMemAlloc(&address, bytes));
    cuda.cuCtxPopCurrent(NULL);
    return cuda_pointer(address);
}

void *pinned_memory(size_t bytes)
{
    void *memory;
    assert_cuda(cuda.cuMemHostAlloc(&memory, bytes, CU_MEMHOSTALLOC_PORTABLE));
    return memory;
}

/* On a stream of its own, so that it waits for nothing that the test has left pending. */
static void move(ferry_device device, bool is_upload, void *to, const void *from, size_t bytes)
{
    static _Thread_local CUstream streams[2];
    if (device == FERRY_HOST) {
        memcpy(to, from, bytes);
        return;
    }
    enter(device);
    CUstream stream = streams[device - 1] ? streams[device - 1] : stream_new();
    streams[device - 1] = stream;
    assert_cuda(is_upload ? cuda.cuMemcpyHtoDAsync((uintptr_t)to, from, bytes, stream)
                          : cuda.cuMemcpyDtoHAsync(to, (uintptr_t)from, bytes, stream));
    assert_cuda(cuda.cuStreamSynchronize(stream));
    cuda.cuCtxPopCurrent(NULL);
}

void memory_write(ferry_device device, void *memory, const void *from, size_t bytes)
{
    move(device, true, memory, from, bytes);
}

void memory_read(ferry_device device, const void *memory, void *to, size_t bytes)
{
    move(device, false, to, memory, bytes);
}

void memory_fill(ferry_device device, void *memory, size_t bytes, uint64_t seed)
{
    void *pattern = malloc(bytes);
    pattern_fill(pattern, bytes, seed);
    memory_write(device, memory, pattern, bytes);
    free(pattern);
}

bool memory_matches(ferry_device device, const void *memory, size_t bytes, uint64_t seed)
{
    void *copy = malloc(bytes);
    memory_read(device, memory, copy, bytes);
    bool matches = pattern_matches(copy, bytes, seed);
    free(copy);
    return matches;
}

void *pattern_on(ferry_device device, size_t bytes, uint64_t seed)
{
    void *memory = memory_on(device, bytes);
    memory_fill(device, memory, bytes, seed);
    return memory;
}

ferry_message *draft_on(ferry_client *client, ferry_device device, size_t bytes)
{
    int64_t shape = (int64_t)bytes;
    ferry_tensor tensor = {
        .name = "data", .shape = &shape, .ndim = 1, .dtype = FERRY_UINT8, .device = device};
    ferry_layout layout = {.size = sizeof layout, .tensors = &tensor, .count = 1};
    ferry_message *draft;
    assert_ok(ferry_draft(client, &layout, SOON, &draft));
    return draft;
}

const ferry_tensor *payload_of(const ferry_message *message)
{
    size_t count;
    return ferry_tensors(message, &count);
}

static ferry_tensor payload_at(const ferry_message *message, ferry_device device, void *memory)
{
    ferry_tensor tensor = *payload_of(message);
    tensor.device = device;
    tensor.data = memory;
    return tensor;
}

int fill_from(ferry_message *draft, ferry_device device, void *memory, CUstream stream)
{
    ferry_tensor source = payload_at(draft, device, memory);
    return ferry_fill(draft, &source, 1, stream);
}

int read_into(ferry_message *message, ferry_device device, void *memory, CUstream stream)
{
    ferry_read_request request = {.into = payload_at(message, device, memory)};
    return ferry_read(message, &request, 1, stream, SOON);
}

bool payload_matches(const ferry_message *message, uint64_t seed)
{
    const ferry_tensor *tensor = payload_of(message);
    return memory_matches(tensor->device, tensor->data, tensor->bytes, seed);
}

void send_on(ferry_client *client, ferry_sender *sender, ferry_device device, size_t bytes,
             uint64_t seed)
{
    ferry_message *draft = draft_on(client, device, bytes);
    memory_fill(device, payload_of(draft)->data, bytes, seed);
    assert_ok(ferry_send(sender, draft, NULL, SOON));
    ferry_release(draft, NULL);
}

struct gate *gated_copy(CUstream stream, void *to, const void *from, uint64_t bytes)
{
    assert_true(gates_used < GATES);
    return gated_copy_at(&gates[gates_used++], stream, to, from, bytes);
}

struct gate *gated_copy_at(struct gate *gate, CUstream stream, void *to, const void *from,
                           uint64_t bytes)
{
    void *arguments[] = {&gate, &from, &to, &bytes};
    assert_cuda(cuda.cuLaunchKernel(gated_kernel, 1, 1, 1, 1024, 1, 1, 0, stream, arguments, NULL));
    return gate;
}

void gate_open(struct gate *gate)
{
    assert_false(gate->has_given_up);
    gate->is_open = 1;
}
