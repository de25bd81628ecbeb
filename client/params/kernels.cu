/* client/params/kernels.cu: the kernel that does many steps in one launch. Built with -fmad=false,
 * so that it gives the host's bits. */
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "client/params/launch.h"

typedef float lanes;
#define LANES 1
#define INLINE static __device__ __forceinline__

INLINE lanes lanes_load(const void *array, size_t at, ferry_dtype dtype)
{
    if (dtype == FERRY_FLOAT32)
        return ((const float *)array)[at];
    return dtype == FERRY_FLOAT16 ? __half2float(((const __half *)array)[at])
                                  : __bfloat162float(((const __nv_bfloat16 *)array)[at]);
}

INLINE void lanes_store(void *array, size_t at, lanes value, ferry_dtype dtype, bool)
{
    if (dtype == FERRY_FLOAT32)
        ((float *)array)[at] = value;
    else if (dtype == FERRY_FLOAT16)
        ((__half *)array)[at] = __float2half_rn(value);
    else
        ((__nv_bfloat16 *)array)[at] = __float2bfloat16_rn(value);
}

#define lanes_sqrt __fsqrt_rn
#include "client/params/formulas.h"

extern "C" __global__ void __launch_bounds__(LAUNCH_THREADS)
    ferry_params_steps(const launch_row *rows, unsigned count)
{
    unsigned low = 0;
    for (unsigned high = count; high - low > 1;) {
        unsigned middle = (low + high) / 2;
        if (rows[middle].first_block <= blockIdx.x)
            low = middle;
        else
            high = middle;
    }
    size_t begin = (blockIdx.x - rows[low].first_block) * LAUNCH_TILE_ELEMENTS;
    size_t end = min(begin + LAUNCH_TILE_ELEMENTS, rows[low].step.elements);
    step_sweep(&rows[low].step, begin + threadIdx.x, end, LAUNCH_THREADS);
}
