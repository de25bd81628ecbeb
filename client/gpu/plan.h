/* client/gpu/plan.h: from a copy's description to the kernel's table. Calls no CUDA function. */
#pragma once
#include <stddef.h>

#include "client/core/copy.h"
#include "client/gpu/table.h"

/* A copy in its simplest form: dimensions merged, and units as wide as its alignment allows. A side
 * that is row-major stays so: unit i of it lies i units from its start. */
struct plan {
    uint64_t from, to;
    uint64_t count;                /* of units */
    unsigned from_bytes, to_bytes; /* of one unit */
    enum number_format from_format, to_format;
    bool is_misaligned;
    unsigned ndim; /* 0 if both sides are row-major */
    struct table_dimension dimensions[FERRY_DIMS_MAX + 1];
};

void plan_make(struct plan *plan, const struct copy *copy);

/** Whether a copy engine can do it. */
static inline bool plan_is_plain(const struct plan *plan)
{
    return !plan->ndim && plan->from_format == FORMAT_RAW;
}

/** The bytes of one side's elements. */
uint64_t side_bytes(const struct copy *copy, const struct copy_side *side);
bool side_is_row_major(const struct copy *copy, const struct copy_side *side);

/** The lowest address that a side touches, and the one after its highest. */
void side_bounds(const struct copy *copy, const struct copy_side *side, uintptr_t *low,
                 uintptr_t *high);

struct table {
    uint32_t tiles, layout_bytes;
    struct {
        struct table_header header;
        struct table_job jobs[TABLE_BYTES_MAX / sizeof(struct table_job)];
    } image;
    char layouts[TABLE_BYTES_MAX];
};

void table_clear(struct table *table);
bool table_has_room(const struct table *table, const struct plan *plan);

/** Add `count` units, at most JOB_UNITS_MAX, from unit `first` of the plan. Either of the plan's
 * addresses may have been moved by a multiple of FERRY_ALIGNMENT. */
void table_add(struct table *table, const struct plan *plan, uint64_t first, uint64_t count);

/** Complete `table->image`, and return how many of its bytes count. */
size_t table_finish(struct table *table);
