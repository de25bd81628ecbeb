/* tests/gpu/simulator_params.c: a launch of the parameter server's kernel, on the host's. */
#include <stdlib.h>

#include "client/params/launch.h"

void simulate_steps(const void *table, unsigned count);

void simulate_steps(const void *table, unsigned count)
{
    const struct launch_row *rows = table;
    for (size_t i = 0, blocks = 0; i < count; i++) {
        if (rows[i].first_block != blocks)
            abort();
        blocks += (rows[i].step.elements + LAUNCH_TILE_ELEMENTS - 1) / LAUNCH_TILE_ELEMENTS;
        step_portable(&rows[i].step, 0, rows[i].step.elements);
    }
}
