/* tools/bench/gpu_step.cu: a training step's stand-in. It does a fixed amount of arithmetic on
 * every multiprocessor, and rewrites each of its values. */
#include <stdint.h>

extern "C" __global__ void step(float *values, uint64_t count, unsigned iterations)
{
    for (uint64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
         i += gridDim.x * blockDim.x) {
        float value = values[i];
        for (unsigned k = 0; k < iterations; k++)
            value = value * 0.999f + 0.5f;
        values[i] = value;
    }
}
