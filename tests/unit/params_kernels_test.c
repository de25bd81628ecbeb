/* tests/unit/params_kernels_test.c: the server's arithmetic, on every variant that this CPU runs.
 */
#include <math.h>
#include <setjmp.h>
#include <stdalign.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "client/params/kernels.h"

#define HALVES 65536
#define ELEMENTS (3 * STEP_GRAIN + 13)

static const struct kernel_variant *variants;
static size_t variant_count;

static void convert(step_kernel *kernel, enum step_kind kind, ferry_dtype dtype, uint16_t *narrow,
                    float *wide, size_t count)
{
    struct step step = {.kind = kind, .dtype = dtype, .master = wide, .scale = 1};
    step.inputs = (const void *[]){narrow};
    step.input_count = 1;
    step.result = kind == STEP_READ ? narrow : NULL;
    kernel(&step, 0, count);
}

static double value_of(unsigned bits, int fraction_bits)
{
    int exponent_max = (1 << (15 - fraction_bits)) - 1, bias = exponent_max / 2;
    int exponent = (int)(bits & 0x7fff) >> fraction_bits;
    unsigned one = 1u << fraction_bits, fraction = bits % one;
    double value = exponent == exponent_max ? (fraction ? NAN : INFINITY)
                   : exponent               ? ldexp(one + fraction, exponent - bias - fraction_bits)
                                            : ldexp(fraction, 1 - bias - fraction_bits);
    return bits & 0x8000 ? -value : value;
}

static void check_conversions(step_kernel *kernel, ferry_dtype dtype, int fraction_bits)
{
    static uint16_t narrow[HALVES];
    static float wide[HALVES];
    for (unsigned i = 0; i < HALVES; i++)
        narrow[i] = (uint16_t)i;
    convert(kernel, STEP_SET, dtype, narrow, wide, HALVES);
    for (unsigned i = 0; i < HALVES; i++)
        assert_true(isnan(wide[i]) ? isnan(value_of(i, fraction_bits))
                                   : wide[i] == value_of(i, fraction_bits));
    convert(kernel, STEP_READ, dtype, narrow, wide, HALVES);
    for (unsigned i = 0; i < HALVES; i++)
        assert_true(isnan(wide[i]) ? isnan(value_of(narrow[i], fraction_bits)) : narrow[i] == i);

    /* Just below, at and just above the middle between neighbours, the last of which is infinity.
     */
    unsigned finite = 0x8000 - (1u << fraction_bits);
    for (int side = -1; side <= 1; side++) {
        for (unsigned i = 0; i < finite; i++) {
            unsigned lower = i + 1 < finite ? i : i - 1;
            double gap = value_of(lower + 1, fraction_bits) - value_of(lower, fraction_bits);
            float middle = (float)(value_of(i, fraction_bits) + gap / 2);
            wide[i] = side ? nextafterf(middle, (float)side * INFINITY) : middle;
        }
        convert(kernel, STEP_READ, dtype, narrow, wide, finite);
        for (unsigned i = 0; i < finite; i++)
            assert_int_equal(narrow[i], side ? i + (side > 0) : i + i % 2);
    }
}

static void every_16_bit_value_widens_exactly_and_rounds_to_even(void **state)
{
    (void)state;
    for (size_t i = 0; i < variant_count; i++) {
        print_message("%s\n", variants[i].name);
        check_conversions(variants[i].run, FERRY_FLOAT16, 10);
        check_conversions(variants[i].run, FERRY_BFLOAT16, 7);
    }
}

static void sums_accumulate_in_float32(void **state)
{
    (void)state;
    /* In bfloat16, 256 + 1 is 256. */
    uint16_t large[32], one[32], result[32];
    for (int i = 0; i < 32; i++)
        large[i] = 0x4380, one[i] = 0x3f80;
    struct step step = {.inputs = (const void *[]){large, one, one, one, one},
                        .input_count = 5,
                        .result = result,
                        .dtype = FERRY_BFLOAT16,
                        .scale = 1};
    for (size_t i = 0; i < variant_count; i++) {
        memset(result, 0, sizeof result);
        variants[i].run(&step, 0, 31);
        assert_true(value_of(result[0], 7) == 260 && value_of(result[30], 7) == 260);
        assert_int_equal(result[31], 0);
    }
}

struct outcome {
    alignas(FERRY_ALIGNMENT) float result[ELEMENTS];
    float master[ELEMENTS], first[ELEMENTS], second[ELEMENTS];
};

static void take_steps(step_kernel *kernel, struct step step, size_t divide_at, struct outcome *out)
{
    static float wide[ELEMENTS + 1], gradients[3][ELEMENTS + 1];
    ferry_params_tuning tuning = {
        sizeof tuning, 0.01,  0.1,  0.9,
        0.9,           0.999, 1e-8, .flags = step.bypass_cache ? FERRY_PARAMS_NESTEROV : 0};
    memset(out, 0, sizeof *out);
    unsigned seed = 7;
    for (uint64_t number = 1; number <= 4; number++) {
        for (int rank = 0; rank < 3; rank++) {
            for (int i = 0; i <= ELEMENTS; i++)
                wide[i] = (float)(rand_r(&seed) % 20001 - 10000) / 3001;
            convert(step_portable, STEP_READ, step.dtype, (uint16_t *)gradients[rank], wide,
                    ELEMENTS + 1);
        }
        const void *inputs[] = {gradients[0], gradients[1], (char *)gradients[2] + 4};
        step.inputs = inputs;
        step.input_count = 3;
        step.scale = 1.0f / 3;
        step.result = out->result;
        step.master = out->master, step.first = out->first, step.second = out->second;
        step_tune(&step, &tuning, number);
        kernel(&step, divide_at, ELEMENTS - 1);
        kernel(&step, 0, divide_at);
    }
}

static void all_variants_give_the_same_bits_however_a_step_is_divided(void **state)
{
    (void)state;
    static const ferry_dtype dtypes[] = {FERRY_FLOAT32, FERRY_BFLOAT16, FERRY_FLOAT16};
    static struct outcome expected, actual;
    for (int i = 0; i < 3 * 4 * 2; i++) {
        struct step step = {.dtype = dtypes[i % 3], .kind = i / 3 % 4, .bypass_cache = i / 12};
        take_steps(step_portable, step, 0, &expected);
        assert_true(expected.result[1] != 0);
        for (size_t variant = 0; variant < variant_count; variant++) {
            take_steps(variants[variant].run, step, STEP_GRAIN, &actual);
            assert_memory_equal(&actual, &expected, sizeof actual);
        }
    }
}

int main(void)
{
    variants = kernel_variants(&variant_count);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_16_bit_value_widens_exactly_and_rounds_to_even),
        cmocka_unit_test(sums_accumulate_in_float32),
        cmocka_unit_test(all_variants_give_the_same_bits_however_a_step_is_divided),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
