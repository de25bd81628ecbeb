/* client/params/launch.h: the table that describes one launch of the GPU's kernel.
 *
 * It is a row for each step, and after them every row's inputs. A block finds its row by binary
 * search and does one tile, so a bias and a huge layer share a launch with no idle blocks. */
#pragma once
#include "client/params/kernels.h"

enum { LAUNCH_THREADS = 256, LAUNCH_TILE_ELEMENTS = 2048, LAUNCH_TABLE_BYTES = 256 * 1024 };

struct launch_row {
    struct step step;
    size_t first_block;
};
