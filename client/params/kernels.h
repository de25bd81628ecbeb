/* client/params/kernels.h: the arithmetic of a round, as one pass over the trainers' own buffers.
 *
 * Gradients are added in rank order in float32, and nothing is contracted or reassociated. So every
 * variant, the GPU's included, gives the same bits, however a step is divided among threads. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "tensorferry_params.h"

enum step_kind {
    STEP_SUM,   /* result = gradient, which is scale * (inputs[0] + inputs[1] + ...) */
    STEP_SGD,   /* master and `first` are stepped by the gradient; result = master */
    STEP_ADAMW, /* the same, with `second` too */
    STEP_SET,   /* master = result = gradient */
    STEP_READ,  /* result = master; there are no inputs */
};

struct step {
    const void *const *inputs;
    void *result; /* NULL if `master` serves as the result */
    float *master, *first, *second;
    size_t elements;
    uint32_t input_count;
    enum step_kind kind;
    ferry_dtype dtype; /* of the inputs and the result */
    bool bypass_cache; /* for a result that is aligned to FERRY_ALIGNMENT */
    bool is_nesterov;
    float scale, rate, decay, momentum;
    float first_gain, beta2, second_gain, second_correction, epsilon;
};

/* A step may be divided at any multiple of this many elements. */
#define STEP_GRAIN 128

/** Do elements [begin, end) of a step. */
typedef void step_kernel(const struct step *step, size_t begin, size_t end);

step_kernel step_portable;
#ifdef __x86_64__
step_kernel step_avx2, step_avx512;
#endif

struct kernel_variant {
    const char *name;
    step_kernel *run;
};

/** The variants that this CPU can run, fastest first. */
const struct kernel_variant *kernel_variants(size_t *count);

/** Set the coefficients of a step of SGD or AdamW, which is the `number`th of its parameters. */
void step_tune(struct step *step, const ferry_params_tuning *tuning, uint64_t number);
