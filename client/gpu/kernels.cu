/* client/gpu/kernels.cu: gather, scatter and cast, for a table that is passed by value or uploaded.
 * __grid_constant__ lets a kernel index its arguments where they lie, without a copy per thread. */
#include "client/gpu/tiles.cuh"

template <unsigned bytes> struct table_by_value {
    uint64_t words[bytes / sizeof(uint64_t)];
};

#define BY_VALUE_KERNEL(name, bytes)                                                               \
    extern "C" __global__ __launch_bounds__(TABLE_THREADS) void name(                              \
        const __grid_constant__ table_by_value<bytes> table)                                       \
    {                                                                                              \
        move_tile((const table_header *)table.words, blockIdx.x, threadIdx.x);                     \
    }

BY_VALUE_KERNEL(ferry_move_small, TABLE_SMALL_BYTES)
BY_VALUE_KERNEL(ferry_move_medium, TABLE_MEDIUM_BYTES)
BY_VALUE_KERNEL(ferry_move_large, TABLE_LARGE_BYTES)

extern "C" __global__
__launch_bounds__(TABLE_THREADS) void ferry_move_uploaded(const table_header *__restrict__ table)
{
    move_tile(table, blockIdx.x, threadIdx.x);
}
