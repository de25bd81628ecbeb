/* client/params/formulas.h: each step's formula, written once for scalars, vectors and the GPU.
 *
 * The file that includes this one defines the type `lanes`, how many floats it has (LANES), the
 * qualifiers of an inlined function (INLINE), and lanes_load(), lanes_store() and lanes_sqrt(). */
#pragma once
#include "client/params/kernels.h"

INLINE lanes gradient_at(const struct step *step, size_t at, ferry_dtype dtype)
{
    lanes sum = lanes_load(step->inputs[0], at, dtype);
    for (uint32_t i = 1; i < step->input_count; i++)
        sum += lanes_load(step->inputs[i], at, dtype);
    return sum * step->scale;
}

INLINE lanes sgd_at(const struct step *step, size_t at, lanes gradient)
{
    lanes value = lanes_load(step->master, at, FERRY_FLOAT32);
    if (step->decay != 0)
        gradient += value * step->decay;
    if (step->momentum != 0) {
        lanes velocity = lanes_load(step->first, at, FERRY_FLOAT32) * step->momentum + gradient;
        lanes_store(step->first, at, velocity, FERRY_FLOAT32, false);
        if (step->is_nesterov)
            gradient += velocity * step->momentum;
        else
            gradient = velocity;
    }
    return value - gradient * step->rate;
}

INLINE lanes adamw_at(const struct step *step, size_t at, lanes gradient)
{
    lanes mean = lanes_load(step->first, at, FERRY_FLOAT32);
    lanes square = lanes_load(step->second, at, FERRY_FLOAT32);
    mean += (gradient - mean) * step->first_gain;
    square = square * step->beta2 + gradient * gradient * step->second_gain;
    lanes_store(step->first, at, mean, FERRY_FLOAT32, false);
    lanes_store(step->second, at, square, FERRY_FLOAT32, false);
    lanes spread = lanes_sqrt(square) * step->second_correction + step->epsilon;
    return lanes_load(step->master, at, FERRY_FLOAT32) * step->decay - mean / spread * step->rate;
}

INLINE void step_at(const struct step *step, size_t at, enum step_kind kind, ferry_dtype dtype)
{
    lanes value = kind == STEP_READ ? lanes_load(step->master, at, FERRY_FLOAT32)
                                    : gradient_at(step, at, dtype);
    if (kind == STEP_SGD)
        value = sgd_at(step, at, value);
    if (kind == STEP_ADAMW)
        value = adamw_at(step, at, value);
    if (kind != STEP_SUM && kind != STEP_READ)
        lanes_store(step->master, at, value, FERRY_FLOAT32, false);
    if (step->result)
        lanes_store(step->result, at, value, dtype, step->bypass_cache);
}

/* Each call below has constant arguments, so each becomes a loop of its own with no dispatch. */

INLINE void sweep(const struct step *step, size_t begin, size_t end, size_t stride,
                  enum step_kind kind, ferry_dtype dtype)
{
    for (size_t at = begin; at + LANES <= end; at += stride)
        step_at(step, at, kind, dtype);
}

INLINE void sweep_dtype(const struct step *step, size_t begin, size_t end, size_t stride,
                        ferry_dtype dtype)
{
    if (step->kind == STEP_SUM)
        sweep(step, begin, end, stride, STEP_SUM, dtype);
    else if (step->kind == STEP_SGD)
        sweep(step, begin, end, stride, STEP_SGD, dtype);
    else if (step->kind == STEP_ADAMW)
        sweep(step, begin, end, stride, STEP_ADAMW, dtype);
    else
        sweep(step, begin, end, stride, step->kind, dtype);
}

/** Do the whole `lanes` that start at begin, begin + stride and so on. */
INLINE void step_sweep(const struct step *shared, size_t begin, size_t end, size_t stride)
{
    const struct step step = *shared; /* no store can alias a copy, so it stays in registers */
    if (step.dtype == FERRY_FLOAT32)
        sweep_dtype(&step, begin, end, stride, FERRY_FLOAT32);
    else if (step.dtype == FERRY_BFLOAT16)
        sweep_dtype(&step, begin, end, stride, FERRY_BFLOAT16);
    else
        sweep_dtype(&step, begin, end, stride, FERRY_FLOAT16);
}
