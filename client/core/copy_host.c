/* client/core/copy_host.c: see copy_host.h. Axes are ordered so that the destination is written in
 * order, and joined wherever both sides allow; a transposition goes tile by tile, so that each line
 * that is read is used up while it is still in the cache. */
#include "client/core/copy_host.h"

#include <stdlib.h>
#include <string.h>

#include "client/core/copy_rows.h"

#define TILE_ITEMS 32
#define STREAMED_ROW_BYTES 2048 /* the partial lines at a row's ends cost more below this */

uint64_t copy_bytes(const struct copy *copy)
{
    uint64_t items = 1, bits = ferry_dtype_bits(copy->to.dtype);
    for (int32_t i = 0; i < copy->ndim; i++)
        items *= (uint64_t)copy->shape[i];
    return items * bits / 8;
}

void copy_strides(const struct copy_side *side, const int64_t *shape, int32_t ndim,
                  int64_t *strides)
{
    int64_t dense = ferry_dtype_bits(side->dtype) / 8;
    for (int32_t i = ndim - 1; i >= 0; i--) {
        strides[i] = side->strides ? side->strides[i] : dense;
        dense *= shape[i];
    }
}

static void sort_axes(struct host_copy *plan, const struct copy *copy)
{
    int64_t from_steps[FERRY_DIMS_MAX], to_steps[FERRY_DIMS_MAX];
    copy_strides(&copy->from, copy->shape, copy->ndim, from_steps);
    copy_strides(&copy->to, copy->shape, copy->ndim, to_steps);
    for (int32_t i = 0; i < copy->ndim; i++) {
        if (copy->shape[i] == 1)
            continue;
        int at = plan->axis_count++;
        for (; at > 0 && llabs(plan->axes[at - 1].to_step) < llabs(to_steps[i]); at--)
            plan->axes[at] = plan->axes[at - 1];
        plan->axes[at] = (struct copy_axis){copy->shape[i], from_steps[i], to_steps[i]};
    }
}

static void join_axes(struct host_copy *plan)
{
    struct copy_axis *outer = plan->axes;
    for (int i = 1; i < plan->axis_count; i++) {
        struct copy_axis inner = plan->axes[i];
        if (outer->from_step == inner.count * inner.from_step &&
            outer->to_step == inner.count * inner.to_step)
            inner.count *= outer->count;
        else
            outer++;
        *outer = inner;
    }
    plan->axis_count = (int)(outer - plan->axes) + 1;
}

/* If the source runs along another axis than the last, make that one the last but one. */
static void choose_tiles(struct host_copy *plan)
{
    int last = plan->axis_count - 1, nearest = last;
    for (int i = 0; i < last; i++) {
        int64_t step = llabs(plan->axes[i].from_step);
        if (step && step < llabs(plan->axes[nearest].from_step))
            nearest = i;
    }
    if (nearest == last)
        return;
    struct copy_axis moved = plan->axes[nearest];
    memmove(&plan->axes[nearest], &plan->axes[nearest + 1], (last - 1 - nearest) * sizeof moved);
    plan->axes[last - 1] = moved;
    plan->is_tiled = true;
}

void host_copy_plan(struct host_copy *plan, const struct copy *copy, bool is_streamed)
{
    plan->from = copy->from.data;
    plan->to = copy->to.data;
    plan->from_dtype = copy->from.dtype;
    plan->to_dtype = copy->to.dtype;
    plan->is_tiled = false;
    plan->is_streamed = is_streamed;
    plan->axis_count = 0;
    if (!copy->from.strides && !copy->to.strides && copy->from.dtype == copy->to.dtype) {
        plan->item_bytes = 1;
        plan->axes[plan->axis_count++] = (struct copy_axis){(int64_t)copy_bytes(copy), 1, 1};
        return;
    }
    plan->item_bytes = ferry_dtype_bits(copy->to.dtype) / 8;
    sort_axes(plan, copy);
    if (!plan->axis_count)
        plan->axes[plan->axis_count++] = (struct copy_axis){1, 0, 0};
    join_axes(plan);
    choose_tiles(plan);
}

static void copy_row(const struct host_copy *plan, char *to, const char *from, struct copy_axis row)
{
    size_t bytes = row.count * plan->item_bytes;
    if (plan->from_dtype != plan->to_dtype)
        copy_converted(to, row.to_step, plan->to_dtype, from, row.from_step, plan->from_dtype,
                       row.count);
    else if (row.from_step != plan->item_bytes || row.to_step != plan->item_bytes)
        copy_items(to, row.to_step, from, row.from_step, row.count, plan->item_bytes);
    else if (plan->is_streamed && bytes >= STREAMED_ROW_BYTES)
        copy_stream(to, from, bytes);
    else
        memcpy(to, from, bytes);
}

static int64_t tile_side(int64_t remaining)
{
    return remaining < TILE_ITEMS ? remaining : TILE_ITEMS;
}

static void copy_tiles(const struct host_copy *plan, char *to, const char *from,
                       struct copy_axis down, struct copy_axis across)
{
    for (int64_t top = 0; top < down.count; top += TILE_ITEMS) {
        int64_t bottom = top + tile_side(down.count - top);
        for (int64_t left = 0; left < across.count; left += TILE_ITEMS) {
            struct copy_axis row = across;
            row.count = tile_side(across.count - left);
            for (int64_t i = top; i < bottom; i++)
                copy_row(plan, to + i * down.to_step + left * row.to_step,
                         from + i * down.from_step + left * row.from_step, row);
        }
    }
}

/* `axis` stands in for the plan's axis number `depth`. */
static void copy_axes(const struct host_copy *plan, char *to, const char *from,
                      struct copy_axis axis, int depth)
{
    int inner = plan->axis_count - 1 - depth;
    if (inner == 0)
        copy_row(plan, to, from, axis);
    else if (inner == 1 && plan->is_tiled)
        copy_tiles(plan, to, from, axis, plan->axes[depth + 1]);
    else
        for (int64_t i = 0; i < axis.count; i++)
            copy_axes(plan, to + i * axis.to_step, from + i * axis.from_step, plan->axes[depth + 1],
                      depth + 1);
}

void host_copy_run(const struct host_copy *plan, int64_t first, int64_t count)
{
    struct copy_axis slice = plan->axes[0];
    slice.count = count;
    copy_axes(plan, plan->to + first * slice.to_step, plan->from + first * slice.from_step, slice,
              0);
    if (plan->is_streamed)
        copy_stream_fence();
}
