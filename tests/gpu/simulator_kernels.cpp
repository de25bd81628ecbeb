/* tests/gpu/simulator_kernels.cpp: the library's own kernel code, one thread after another. */
#include "client/gpu/tiles.cuh"

extern "C" void simulate_table(const void *table, unsigned blocks)
{
    for (unsigned block = 0; block < blocks; block++)
        for (unsigned thread = 0; thread < TABLE_THREADS; thread++)
            move_tile(static_cast<const table_header *>(table), block, thread);
}
