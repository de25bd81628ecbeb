/* common/cells.c: maps cells on first use. */
#include "common/cells.h"

#include <sys/mman.h>

#define STRETCH_BYTES (CELL_BYTES * CELLS_PER_STRETCH)

void *cells_at(struct cells *cells, uint32_t index)
{
    if (index >= CELLS_MAX)
        return NULL;
    uint32_t number = index / CELLS_PER_STRETCH;
    if (!cells->stretches[number]) {
        void *stretch = mmap(NULL, STRETCH_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, cells->fd,
                             (off_t)(number * STRETCH_BYTES));
        if (stretch == MAP_FAILED)
            return NULL;
        /* Either would give memory to the holes, which are nearly all of it. */
        madvise(stretch, STRETCH_BYTES, MADV_NOHUGEPAGE);
        madvise(stretch, STRETCH_BYTES, MADV_DONTDUMP);
        cells->stretches[number] = stretch;
    }
    return cells->stretches[number] + index % CELLS_PER_STRETCH * CELL_BYTES;
}

void cells_unmap(struct cells *cells)
{
    for (size_t i = 0; i < CELLS_MAX / CELLS_PER_STRETCH; i++) {
        if (cells->stretches[i]) {
            munmap(cells->stretches[i], STRETCH_BYTES);
            cells->stretches[i] = NULL;
        }
    }
}
