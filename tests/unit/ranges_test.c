/* The allocator of offsets, against a map of every unit. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "common/ranges.h"

enum { UNITS = 2048, MOST_LIVE = 256, STEPS = 4000, SEEDS = 8 };

struct choice {
    int offset; /* -1 if nothing fits */
    uint64_t largest_hole;
};

/* What the allocator should answer, by looking at every hole. */
static struct choice choose(const bool *is_used, int bytes, enum range_fit fit)
{
    struct choice choice = {-1, 0};
    int chosen_bytes = UNITS + 1;
    for (int start = 0, end; start < UNITS; start = end + 1) {
        for (end = start; end < UNITS && !is_used[end];)
            end++;
        int hole = end - start;
        if ((uint64_t)hole > choice.largest_hole)
            choice.largest_hole = (uint64_t)hole;
        if (hole >= bytes && fit == FIT_HIGHEST) {
            choice.offset = end - bytes;
        } else if (hole >= bytes && hole < chosen_bytes) {
            choice.offset = start;
            chosen_bytes = hole;
        }
    }
    return choice;
}

static void run(unsigned seed)
{
    bool is_used[UNITS] = {false};
    struct range *live[MOST_LIVE] = {NULL};
    struct ranges ranges;
    uint64_t used = 0;
    assert_true(ranges_init(&ranges, UNITS));
    for (int step = 0; step < STEPS; step++) {
        struct range **range = &live[rand_r(&seed) % MOST_LIVE];
        if (*range) {
            memset(is_used + (*range)->offset, false, (*range)->bytes);
            used -= (*range)->bytes;
            ranges_give(&ranges, *range);
            *range = NULL;
            continue;
        }
        int bytes = 1 + rand_r(&seed) % (rand_r(&seed) % 8 ? 16 : 200);
        enum range_fit fit = rand_r(&seed) % 2 ? FIT_BEST : FIT_HIGHEST;
        struct choice expected = choose(is_used, bytes, fit);
        assert_int_equal(ranges_largest_free(&ranges), expected.largest_hole);
        *range = ranges_take(&ranges, (uint64_t)bytes, fit);
        assert_int_equal(*range ? (int)(*range)->offset : -1, expected.offset);
        if (*range) {
            memset(is_used + (*range)->offset, true, (size_t)bytes);
            used += (uint64_t)bytes;
        }
        assert_int_equal(ranges.used_bytes, used);
    }
    for (int i = 0; i < MOST_LIVE; i++)
        if (live[i])
            ranges_give(&ranges, live[i]);
    assert_int_equal(ranges_largest_free(&ranges), UNITS);
    ranges_destroy(&ranges);
}

static void it_picks_the_right_hole_and_coalesces(void **state)
{
    (void)state;
    for (unsigned seed = 1; seed <= SEEDS; seed++)
        run(seed);
}

static void offsets_pass_4_gib(void **state)
{
    (void)state;
    const uint64_t gib = UINT64_C(1) << 30;
    struct ranges ranges;
    assert_true(ranges_init(&ranges, 12 * gib));
    assert_int_equal(ranges_take(&ranges, 5 * gib, FIT_BEST)->offset, 0);
    assert_int_equal(ranges_take(&ranges, 5 * gib, FIT_BEST)->offset, 5 * gib);
    assert_null(ranges_take(&ranges, 5 * gib, FIT_BEST));
    assert_int_equal(ranges_take(&ranges, gib, FIT_HIGHEST)->offset, 11 * gib);
    ranges_destroy(&ranges);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_picks_the_right_hole_and_coalesces),
        cmocka_unit_test(offsets_pass_4_gib),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
