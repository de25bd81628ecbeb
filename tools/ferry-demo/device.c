/* device.c: ordinary CUDA memory, as a trainer has it. */
#include <cuda_runtime_api.h>

#include "tools/ferry-demo/demo.h"

static void check(cudaError_t result)
{
    if (result != cudaSuccess)
        die("CUDA: %s", cudaGetErrorString(result));
}

const char *device_absence(void)
{
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess && count > 0 ? NULL : "CUDA finds no GPU here";
}

char *device_memory(uint64_t bytes)
{
    void *memory;
    check(cudaMalloc(&memory, bytes));
    return memory;
}

char *device_pinned_memory(uint64_t bytes)
{
    void *memory;
    check(cudaMallocHost(&memory, bytes));
    return memory;
}

void device_copy(void *to, const void *from, uint64_t bytes)
{
    check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
    check(cudaDeviceSynchronize());
}
