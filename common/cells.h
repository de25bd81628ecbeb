/* common/cells.h: one process's mapping of a namespace's cells. The file is far larger than what is
 * ever used, so it is mapped a stretch at a time, on first use. */
#pragma once
#include "common/lane.h"

#define CELLS_FILE_BYTES (CELL_BYTES * CELLS_MAX)
#define CELLS_PER_STRETCH 128

struct cells {
    int fd;
    char *stretches[CELLS_MAX / CELLS_PER_STRETCH];
};

/** Cell `index`, or NULL if there is no such cell or it cannot be mapped. */
void *cells_at(struct cells *cells, uint32_t index);

/** Unmap everything. The descriptor remains the caller's. */
void cells_unmap(struct cells *cells);
