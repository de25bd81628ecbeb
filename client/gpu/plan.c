/* client/gpu/plan.c: simplifies copies and encodes them. */
#include "client/gpu/plan.h"

#include <string.h>

#define UNIT_BYTES_MAX 16

uint64_t side_bytes(const struct copy *copy, const struct copy_side *side)
{
    uint64_t bits = ferry_dtype_bits(side->dtype);
    for (int d = 0; d < copy->ndim; d++)
        bits *= (uint64_t)copy->shape[d];
    return bits / 8;
}

bool side_is_row_major(const struct copy *copy, const struct copy_side *side)
{
    if (!side->strides)
        return true;
    int64_t expected = ferry_dtype_bits(side->dtype) / 8;
    for (int d = copy->ndim - 1; d >= 0; expected *= copy->shape[d--])
        if (copy->shape[d] != 1 && side->strides[d] != expected)
            return false;
    return true;
}

void side_bounds(const struct copy *copy, const struct copy_side *side, uintptr_t *low,
                 uintptr_t *high)
{
    *low = *high = (uintptr_t)side->data;
    if (!side->strides) {
        *high += side_bytes(copy, side);
        return;
    }
    *high += ferry_dtype_bits(side->dtype) / 8;
    for (int d = 0; d < copy->ndim; d++)
        *(side->strides[d] < 0 ? low : high) +=
            (uintptr_t)side->strides[d] * (uintptr_t)(copy->shape[d] - 1);
}

static enum number_format format_of(ferry_dtype dtype)
{
    return dtype == FERRY_FLOAT32   ? FORMAT_FLOAT32
           : dtype == FERRY_FLOAT16 ? FORMAT_FLOAT16
                                    : FORMAT_BFLOAT16;
}

/* Add the next dimension outwards, or fold it into the last if both sides just run on. */
static void add_dimension(struct plan *plan, struct table_dimension dimension)
{
    struct table_dimension *last = plan->ndim ? &plan->dimensions[plan->ndim - 1] : NULL;
    if (last && dimension.from_stride == last->from_stride * (int64_t)last->size &&
        dimension.to_stride == last->to_stride * (int64_t)last->size)
        last->size *= dimension.size;
    else
        plan->dimensions[plan->ndim++] = dimension;
}

/* The first dimension is a run of bytes: move it in the widest units that divide everything. */
static void widen(struct plan *plan)
{
    struct table_dimension *run = plan->dimensions;
    uint64_t bits = plan->from | plan->to | run->size | UNIT_BYTES_MAX;
    for (unsigned d = 1; d < plan->ndim; d++)
        bits |= (uint64_t)plan->dimensions[d].from_stride | (uint64_t)plan->dimensions[d].to_stride;
    unsigned unit = 1u << __builtin_ctzll(bits);
    plan->from_bytes = plan->to_bytes = unit;
    plan->count /= unit;
    *run = (struct table_dimension){run->size / unit, unit, unit};
}

static bool is_misaligned(const struct plan *plan)
{
    uint64_t from = plan->from, to = plan->to;
    for (unsigned d = 0; d < plan->ndim; d++) {
        from |= (uint64_t)plan->dimensions[d].from_stride;
        to |= (uint64_t)plan->dimensions[d].to_stride;
    }
    return from % plan->from_bytes || to % plan->to_bytes;
}

static void add_layout(struct plan *plan, const struct copy *copy)
{
    bool is_raw = plan->from_format == FORMAT_RAW;
    int64_t from_step = ferry_dtype_bits(copy->from.dtype) / 8;
    int64_t to_step = ferry_dtype_bits(copy->to.dtype) / 8;
    /* A raw element is a dimension of bytes, which takes in its contiguous neighbours. */
    if (is_raw)
        add_dimension(plan, (struct table_dimension){(uint64_t)from_step, 1, 1});
    for (int d = copy->ndim - 1; d >= 0; d--) {
        struct table_dimension dimension = {
            .size = (uint64_t)copy->shape[d],
            .from_stride = copy->from.strides ? copy->from.strides[d] : from_step,
            .to_stride = copy->to.strides ? copy->to.strides[d] : to_step,
        };
        if (dimension.size != 1)
            add_dimension(plan, dimension);
        from_step *= copy->shape[d];
        to_step *= copy->shape[d];
    }
    if (is_raw)
        widen(plan);
    if (plan->ndim > 1 && plan->dimensions[0].size == 1)
        memmove(plan->dimensions, plan->dimensions + 1, --plan->ndim * sizeof *plan->dimensions);
}

void plan_make(struct plan *plan, const struct copy *copy)
{
    bool is_cast = copy->from.dtype != copy->to.dtype;
    plan->from = (uintptr_t)copy->from.data;
    plan->to = (uintptr_t)copy->to.data;
    plan->from_format = plan->to_format = FORMAT_RAW;
    plan->from_bytes = plan->to_bytes = 1;
    plan->count = side_bytes(copy, &copy->from);
    plan->ndim = 0;
    if (is_cast) {
        plan->from_format = format_of(copy->from.dtype);
        plan->to_format = format_of(copy->to.dtype);
        plan->from_bytes = ferry_dtype_bits(copy->from.dtype) / 8;
        plan->to_bytes = ferry_dtype_bits(copy->to.dtype) / 8;
        plan->count /= plan->from_bytes;
    }
    if (!side_is_row_major(copy, &copy->from) || !side_is_row_major(copy, &copy->to))
        add_layout(plan, copy);
    plan->is_misaligned = is_cast && is_misaligned(plan);
}

void table_clear(struct table *table)
{
    table->tiles = table->layout_bytes = 0;
    table->image.header = (struct table_header){0};
}

static size_t table_bytes(const struct table *table)
{
    return sizeof(struct table_header) + table->image.header.job_count * sizeof(struct table_job) +
           table->layout_bytes;
}

static size_t layout_bytes(const struct plan *plan)
{
    return plan->ndim ? sizeof(struct table_layout) + plan->ndim * sizeof *plan->dimensions : 0;
}

bool table_has_room(const struct table *table, const struct plan *plan)
{
    return table_bytes(table) + sizeof(struct table_job) + layout_bytes(plan) <= TABLE_BYTES_MAX;
}

void table_add(struct table *table, const struct plan *plan, uint64_t first, uint64_t count)
{
    struct table_job *job = &table->image.jobs[table->image.header.job_count++];
    *job = (struct table_job){
        .from = plan->from,
        .to = plan->to,
        .count = (uint32_t)count,
        .first_tile = table->tiles,
        .unit_bytes = (uint8_t)plan->from_bytes,
        .from_format = (uint8_t)plan->from_format,
        .to_format = (uint8_t)plan->to_format,
        .is_misaligned = plan->is_misaligned,
    };
    table->tiles +=
        1 + (plan_is_plain(plan) ? (job->count - 1) / TILE_BYTES : (job->count - 1) / TILE_UNITS);

    if (!plan->ndim) {
        job->from += first * plan->from_bytes;
        job->to += first * plan->to_bytes;
        return;
    }
    struct table_layout layout = {first, plan->ndim};
    char *place = table->layouts + table->layout_bytes;
    memcpy(place, &layout, sizeof layout);
    memcpy(place + sizeof layout, plan->dimensions, plan->ndim * sizeof *plan->dimensions);
    job->layout = table->layout_bytes + 1;
    table->layout_bytes += (uint32_t)layout_bytes(plan);
}

size_t table_finish(struct table *table)
{
    memcpy(&table->image.jobs[table->image.header.job_count], table->layouts, table->layout_bytes);
    return table_bytes(table);
}
