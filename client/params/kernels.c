/* client/params/kernels.c: the portable kernel, which also finishes the vector kernels' tails, and
 * the choice among them. Narrowing rounds to the nearest even value, and a NaN stays one. */
#include "client/params/kernels.h"

#include <math.h>
#include <string.h>

typedef float lanes;
#define LANES 1
#define INLINE static inline __attribute__((always_inline))

INLINE float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof(value));
    return value;
}

INLINE uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof(bits));
    return bits;
}

INLINE float widen_half(uint32_t half)
{
    uint32_t sign = (half & 0x8000) << 16, shifted = (half & 0x7fff) << 13;
    if ((half & 0x7c00) == 0x7c00)
        return float_of(sign | 0x7f800000 | shifted);
    if ((half & 0x7c00) == 0)
        return float_of(sign | bits_of((float)(half & 0x3ff) * 0x1p-24f));
    return float_of(sign | (shifted + ((127 - 15) << 23)));
}

INLINE uint16_t narrow_half(float value)
{
    uint32_t sign = bits_of(value) >> 16 & 0x8000, bits = bits_of(value) & 0x7fffffff;
    if (isnan(value))
        return sign | 0x7e00 | (bits >> 13 & 0x3ff);
    if (fabsf(value) >= 65520.0f)
        return sign | 0x7c00;
    if (fabsf(value) < 0x1p-14f) /* beside 0.5, a float's last place is the least half */
        return sign | (bits_of(fabsf(value) + 0.5f) - bits_of(0.5f));
    return sign | (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

INLINE uint16_t narrow_brain(float value)
{
    uint32_t bits = bits_of(value);
    return isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE lanes lanes_load(const void *array, size_t at, ferry_dtype dtype)
{
    if (dtype == FERRY_FLOAT32)
        return ((const float *)array)[at];
    uint32_t narrow = ((const uint16_t *)array)[at];
    return dtype == FERRY_BFLOAT16 ? float_of(narrow << 16) : widen_half(narrow);
}

INLINE void lanes_store(void *array, size_t at, lanes value, ferry_dtype dtype, bool bypass_cache)
{
    (void)bypass_cache;
    if (dtype == FERRY_FLOAT32)
        ((float *)array)[at] = value;
    else
        ((uint16_t *)array)[at] = dtype == FERRY_FLOAT16 ? narrow_half(value) : narrow_brain(value);
}

#define lanes_sqrt sqrtf
#include "client/params/formulas.h"

void step_portable(const struct step *step, size_t begin, size_t end)
{
    step_sweep(step, begin, end, LANES);
}

const struct kernel_variant *kernel_variants(size_t *count)
{
    static const struct kernel_variant variants[] = {
#ifdef __x86_64__
        {"avx512", step_avx512},
        {"avx2", step_avx2},
#endif
        {"portable", step_portable},
    };
    size_t skipped = 0;
#ifdef __x86_64__
    /* Every CPU with AVX2 has F16C too. */
    skipped = !__builtin_cpu_supports("avx2") ? 2 : !__builtin_cpu_supports("avx512f") ? 1 : 0;
#endif
    *count = sizeof(variants) / sizeof(*variants) - skipped;
    return variants + skipped;
}

void step_tune(struct step *step, const ferry_params_tuning *tuning, uint64_t number)
{
    if (step->kind == STEP_SGD) {
        step->rate = (float)tuning->learning_rate;
        step->decay = (float)tuning->weight_decay;
        step->momentum = (float)tuning->momentum;
        step->is_nesterov = tuning->flags & FERRY_PARAMS_NESTEROV;
    } else if (step->kind == STEP_ADAMW) {
        step->rate = (float)(tuning->learning_rate / (1 - pow(tuning->beta1, (double)number)));
        step->decay = (float)(1 - tuning->learning_rate * tuning->weight_decay);
        step->first_gain = (float)(1 - tuning->beta1);
        step->beta2 = (float)tuning->beta2;
        step->second_gain = (float)(1 - tuning->beta2);
        step->second_correction = (float)(1 / sqrt(1 - pow(tuning->beta2, (double)number)));
        step->epsilon = (float)tuning->epsilon;
    }
}
