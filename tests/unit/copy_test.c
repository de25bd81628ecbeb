/* Host copies, beside a loop that moves one element at a time and arithmetic that rounds slowly. */
#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "client/core/copy_host.h"
#include "client/core/copy_rows.h"
#include "client/core/copy_threads.h"

#define DIMS 5

static uint64_t random_below(uint64_t *seed, uint64_t bound)
{
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return (*seed >> 32) % bound;
}

static char *random_bytes(uint64_t *seed, size_t count)
{
    char *bytes = malloc(count + 8);
    for (size_t i = 0; i < count; i += 8) {
        random_below(seed, 1);
        uint64_t word = *seed ^ *seed >> 29;
        memcpy(bytes + i, &word, 8);
    }
    return bytes;
}

/* The value of the 16 bits of a float16 or bfloat16, with infinity as the next power of two. */
static double value_of(uint16_t bits, ferry_dtype dtype)
{
    int digits = dtype == FERRY_FLOAT16 ? 10 : 7, bias = dtype == FERRY_FLOAT16 ? 15 : 127;
    int exponent = (bits & 0x7fff) >> digits, fraction = bits & ((1 << digits) - 1);
    double size = exponent ? ldexp((1 << digits) + fraction, exponent - bias - digits)
                           : ldexp(fraction, 1 - bias - digits);
    return bits & 0x8000 ? -size : size;
}

static uint16_t infinity_of(ferry_dtype dtype)
{
    return dtype == FERRY_FLOAT16 ? 0x7c00 : 0x7f80;
}

/* Converts as a row long enough for vectors and as a lone element, which must agree. */
static void convert(void *to, ferry_dtype to_dtype, const void *from, ferry_dtype from_dtype)
{
    char row[8 * 4];
    int64_t bytes = ferry_dtype_bits(to_dtype) / 8;
    copy_converted(row, bytes, to_dtype, from, 0, from_dtype, 8);
    copy_converted(to, 0, to_dtype, from, 0, from_dtype, 1);
    assert_memory_equal(to, row + 7 * bytes, bytes);
}

static uint16_t narrowed(float value, ferry_dtype dtype)
{
    uint16_t bits;
    convert(&bits, dtype, &value, FERRY_FLOAT32);
    return bits;
}

static const ferry_dtype halves[] = {FERRY_FLOAT16, FERRY_BFLOAT16};

static void every_half_widens_exactly(void **state)
{
    (void)state;
    for (int kind = 0; kind < 2; kind++) {
        ferry_dtype dtype = halves[kind], other = halves[1 - kind];
        for (uint32_t each = 0; each <= UINT16_MAX; each++) {
            uint16_t bits = each, magnitude = each & 0x7fff, crossed;
            float wide;
            convert(&wide, FERRY_FLOAT32, &bits, dtype);
            assert_int_equal(!!signbit(wide), bits >> 15);
            if (magnitude < infinity_of(dtype))
                assert_true(wide == value_of(bits, dtype));
            else
                assert_true(magnitude == infinity_of(dtype) ? isinf(wide) : isnan(wide));
            convert(&crossed, other, &bits, dtype);
            assert_int_equal(crossed, narrowed(wide, other));
        }
    }
}

static void narrowing_rounds_to_nearest_and_ties_to_even(void **state)
{
    (void)state;
    for (int kind = 0; kind < 2; kind++) {
        ferry_dtype dtype = halves[kind];
        for (uint16_t low = 0; low < infinity_of(dtype); low++) {
            float tie = (float)((value_of(low, dtype) + value_of(low + 1, dtype)) / 2);
            assert_int_equal(narrowed((float)value_of(low, dtype), dtype), low);
            assert_int_equal(narrowed(nextafterf(tie, 0), dtype), low);
            assert_int_equal(narrowed(tie, dtype), low + low % 2);
            assert_int_equal(narrowed(-tie, dtype), 0x8000 | (low + low % 2));
            assert_int_equal(narrowed(nextafterf(tie, INFINITY), dtype), low + 1);
        }
        assert_int_equal(narrowed(0x1p-149f, dtype), 0);
        assert_int_equal(narrowed(0x1.fffffep127f, dtype), infinity_of(dtype));
        assert_int_equal(narrowed(INFINITY, dtype), infinity_of(dtype));
    }
}

static void a_nan_stays_a_nan_whatever_its_payload(void **state)
{
    (void)state;
    static const uint32_t nans[] = {0x7f800001, 0x7fc00000, 0x7fffffff, 0xffffffff, 0xff800100};
    for (int kind = 0; kind < 2; kind++) {
        for (size_t i = 0; i < sizeof nans / sizeof *nans; i++) {
            uint16_t bits;
            convert(&bits, halves[kind], &nans[i], FERRY_FLOAT32);
            assert_true((bits & 0x7fff) > infinity_of(halves[kind]));
        }
    }
}

/* Memory for one side: permuted, padded, reversed or, for a source, broadcast; seldom aligned. */
struct layout {
    char *memory;
    size_t bytes, first;
    int64_t strides[DIMS];
    bool is_dense;
};

static struct layout random_layout(uint64_t *seed, const struct copy *copy, ferry_dtype dtype,
                                   bool may_broadcast)
{
    struct layout layout = {.is_dense = random_below(seed, 3) == 0};
    layout.first = random_below(seed, 64);
    int order[DIMS];
    for (int i = 0; i < copy->ndim; i++) {
        int other = layout.is_dense || random_below(seed, 2) ? i : (int)random_below(seed, i + 1);
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
    size_t span = ferry_dtype_bits(dtype) / 8, slack = layout.first;
    for (int i = copy->ndim - 1; i >= 0; i--) {
        int axis = order[i];
        uint64_t twist = layout.is_dense ? 9 : random_below(seed, 8);
        span += twist == 0 ? random_below(seed, 9) : 0;
        layout.strides[axis] = twist == 1 ? -span : twist == 2 && may_broadcast ? 0 : span;
        layout.first += twist == 1 ? span * (copy->shape[axis] - 1) : 0;
        span *= copy->shape[axis];
    }
    layout.bytes = span + slack;
    layout.memory = random_bytes(seed, layout.bytes);
    return layout;
}

struct trial {
    struct copy copy;
    int64_t shape[DIMS];
    struct layout from, to;
    char *expected;
};

static void trial_make(struct trial *trial, uint64_t seed, uint64_t most_items)
{
    static const ferry_dtype dtypes[] = {FERRY_FLOAT32, FERRY_FLOAT16, FERRY_BFLOAT16,
                                         FERRY_UINT8,   FERRY_INT64,   FERRY_COMPLEX128};
    struct copy *copy = &trial->copy;
    *copy = (struct copy){.shape = trial->shape, .ndim = (int32_t)random_below(&seed, DIMS + 1)};
    uint64_t items = 1, kind = random_below(&seed, 6);
    for (int i = 0; i < copy->ndim; i++) {
        uint64_t room = most_items / items;
        uint64_t most = i == copy->ndim - 1 ? room : (uint64_t)sqrt((double)room);
        trial->shape[i] = 1 + (int64_t)random_below(&seed, most);
        items *= trial->shape[i];
    }
    copy->from.dtype = dtypes[kind];
    copy->to.dtype = dtypes[kind < 3 ? random_below(&seed, 3) : kind];
    trial->from = random_layout(&seed, copy, copy->from.dtype, true);
    trial->to = random_layout(&seed, copy, copy->to.dtype, false);
    copy->from.data = trial->from.memory + trial->from.first;
    copy->to.data = trial->to.memory + trial->to.first;
    copy->from.strides = trial->from.is_dense ? NULL : trial->from.strides;
    copy->to.strides = trial->to.is_dense ? NULL : trial->to.strides;

    trial->expected = memcpy(malloc(trial->to.bytes), trial->to.memory, trial->to.bytes);
    for (uint64_t item = 0; item < items; item++) {
        char *from = copy->from.data, *to = trial->expected + trial->to.first;
        int64_t rest = (int64_t)item;
        for (int i = 0; i < copy->ndim; rest /= trial->shape[i++]) {
            from += rest % trial->shape[i] * trial->from.strides[i];
            to += rest % trial->shape[i] * trial->to.strides[i];
        }
        if (copy->from.dtype == copy->to.dtype)
            memcpy(to, from, ferry_dtype_bits(copy->to.dtype) / 8);
        else
            copy_converted(to, 0, copy->to.dtype, from, 0, copy->from.dtype, 1);
    }
}

/* The bytes between the elements must be untouched too. */
static bool trial_end(struct trial *trial)
{
    bool is_right = memcmp(trial->to.memory, trial->expected, trial->to.bytes) == 0;
    free(trial->from.memory);
    free(trial->to.memory);
    free(trial->expected);
    return is_right;
}

static void any_strides_give_the_same_values(void **state)
{
    (void)state;
    for (uint64_t seed = 1; seed <= 2000; seed++) {
        struct trial trial;
        struct host_copy plan;
        trial_make(&trial, seed, 6000);
        host_copy_plan(&plan, &trial.copy, seed % 2);
        int64_t steps = plan.axes[0].count, first = (int64_t)seed % steps;
        host_copy_run(&plan, first, steps - first);
        host_copy_run(&plan, 0, first);
        if (!trial_end(&trial))
            fail_msg("seed %d", (int)seed);
    }
}

static void packed_elements_are_copied_as_bytes(void **state)
{
    (void)state;
    char from[] = "abcdefgh", to[] = "........";
    struct copy copy = {.from = {.data = from, .dtype = FERRY_FLOAT6_E2M3FN},
                        .to = {.data = to, .dtype = FERRY_FLOAT6_E2M3FN},
                        .shape = (int64_t[]){2, 4},
                        .ndim = 2};
    struct host_copy plan;
    host_copy_plan(&plan, &copy, false);
    host_copy_run(&plan, 0, plan.axes[0].count);
    assert_string_equal(to, "abcdef..");
}

struct caller {
    struct copiers *copiers;
    uint64_t seed;
    unsigned wrong;
};

static void *copy_with_helpers(void *context)
{
    enum { COPIES = 12 };
    struct caller *caller = context;
    for (int round = 0; round < 3; round++) {
        struct trial trials[COPIES];
        struct copy copies[COPIES + 1] = {[COPIES] = {.to.device = FERRY_CUDA(0)}};
        for (int i = 0; i < COPIES; i++) {
            trial_make(&trials[i], caller->seed++, i % 4 ? 3000 : 900000);
            copies[i] = trials[i].copy;
        }
        while (!copiers_run(caller->copiers, copies, COPIES + 1, round % 2))
            sched_yield();
        for (int i = 0; i < COPIES; i++)
            caller->wrong += !trial_end(&trials[i]);
    }
    return NULL;
}

static void helpers_share_the_copies_of_two_callers(void **state)
{
    (void)state;
    struct copiers *copiers;
    assert_int_equal(copiers_create(4, &copiers), 0);
    struct caller one = {copiers, 10000, 0}, other = {copiers, 20000, 0};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, copy_with_helpers, &other), 0);
    copy_with_helpers(&one);
    pthread_join(thread, NULL);
    copiers_destroy(copiers);
    assert_int_equal(one.wrong + other.wrong, 0);
}

static void helpers_copy_an_odd_length_to_its_last_byte(void **state)
{
    (void)state;
    uint64_t seed = 1;
    int64_t bytes = (9 << 20) + 13;
    char *from = random_bytes(&seed, bytes), *to = calloc(bytes + 1, 1);
    struct copy copy = {.from = {.data = from, .dtype = FERRY_UINT8},
                        .to = {.data = to, .dtype = FERRY_UINT8},
                        .shape = &bytes,
                        .ndim = 1};
    struct copiers *copiers;
    assert_int_equal(copiers_create(3, &copiers), 0);
    assert_true(copiers_run(copiers, &copy, 1, true));
    assert_int_equal(memcmp(to, from, bytes), 0);
    assert_int_equal(to[bytes], 0);
    copiers_destroy(copiers);
    free(from);
    free(to);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_half_widens_exactly),
        cmocka_unit_test(narrowing_rounds_to_nearest_and_ties_to_even),
        cmocka_unit_test(a_nan_stays_a_nan_whatever_its_payload),
        cmocka_unit_test(any_strides_give_the_same_values),
        cmocka_unit_test(packed_elements_are_copied_as_bytes),
        cmocka_unit_test(helpers_share_the_copies_of_two_callers),
        cmocka_unit_test(helpers_copy_an_odd_length_to_its_last_byte),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
