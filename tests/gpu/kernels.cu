/* tests/gpu/kernels.cu: a kernel that runs for as long as a test wants it to. */
#include <stdint.h>

#define PATIENCE_NS 20000000000ull

static __device__ uint64_t now()
{
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

extern "C" __global__ void gated_copy(volatile int *gate, const char *from, char *to,
                                      uint64_t bytes)
{
    if (threadIdx.x == 0) {
        for (uint64_t began = now(); !gate[0] && !gate[1];)
            if (now() - began > PATIENCE_NS)
                gate[1] = 1;
    }
    __syncthreads();
    for (uint64_t i = threadIdx.x; i < bytes; i += blockDim.x)
        to[i] = from[i];
}
