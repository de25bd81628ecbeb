/* How a message's tensors are joined into reads for another host. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "broker/core/edge/plan.h"
#include "common/skeleton.h"

enum { TENSORS_MOST = 1000, HOST_AREA = 1 << 20 };

struct span {
    pool_address address;
    int64_t bytes;
};

static uint64_t skeleton[8 * TENSORS_MOST];

static size_t describe(const struct span *spans, size_t count)
{
    char *at = (char *)skeleton + sizeof(struct skeleton_header);
    for (size_t i = 0; i < count; i++) {
        struct skeleton_record *record = (struct skeleton_record *)at;
        ferry_tensor tensor = {.dtype = FERRY_UINT8, .ndim = 1, .shape = &spans[i].bytes}, copy;
        at = skeleton_put(record, &tensor, &copy);
        record->address = spans[i].address;
    }
    uint32_t bytes = (uint32_t)(at - (char *)skeleton);
    struct skeleton_header header = {SKELETON_MAGIC, (uint32_t)count, bytes, 0, bytes, 0};
    memcpy(skeleton, &header, sizeof header);
    return bytes;
}

/* Plans them, checks that some read brings each tensor to its new address, and counts the reads. */
static size_t count_reads(const struct span *spans, size_t count, unsigned for_gpu)
{
    size_t bytes = describe(spans, count);
    struct plan plan;
    struct skeleton_cursor cursor;
    assert_true(plan_make(&plan, skeleton, bytes, POOL_HOST, for_gpu));
    assert_true(plan_place(&plan, skeleton, bytes, HOST_AREA, address_make(for_gpu, 0)));
    assert_true(skeleton_open(&cursor, skeleton, bytes));
    for (size_t i = 0; i < count; i++) {
        ferry_tensor tensor;
        pool_address address = skeleton_next(&cursor, &tensor)->address;
        size_t matches = 0;
        for (const struct pull_range *run = plan.runs; run < plan.runs + plan.run_count; run++)
            matches += span_fits(address - run->local, tensor.bytes, run->bytes) &&
                       address - run->local == spans[i].address - run->remote;
        assert_int_equal(matches, tensor.bytes != 0);
        assert_int_equal(address_pool(address), address_pool(spans[i].address) ? for_gpu : 0);
        assert_int_equal(address % FERRY_ALIGNMENT, spans[i].address % FERRY_ALIGNMENT);
    }
    free(plan.runs);
    return plan.run_count;
}

static void neighbours_share_one_read_in_any_order(void **state)
{
    (void)state;
    struct span spans[TENSORS_MOST];
    for (size_t i = 0; i < TENSORS_MOST; i++)
        spans[i] = (struct span){4096 + i * 37 % TENSORS_MOST * 512, 257 + (int64_t)i % 256};
    assert_int_equal(count_reads(spans, TENSORS_MOST, POOL_HOST), 1);
}

static void shared_bytes_travel_once_and_gaps_not_at_all(void **state)
{
    (void)state;
    const struct span spans[] = {{8192, 4096}, {8192, 4096}, {8204, 100},
                                 {65540, 7},   {4096, 0},    {address_make(2, 8192), 9}};
    assert_int_equal(count_reads(spans, 6, POOL_HOST), 3);
    assert_int_equal(count_reads(spans, 6, 1), 3);
}

static void a_tensor_outside_any_pool_is_refused(void **state)
{
    (void)state;
    const struct span wrong[] = {{address_make(POOLS_MAX, 0), 1}, {POOL_BYTES_MAX, 1}, {0, -1}};
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
        struct plan plan;
        assert_false(plan_make(&plan, skeleton, describe(&wrong[i], 1), POOL_HOST, POOL_HOST));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(neighbours_share_one_read_in_any_order),
        cmocka_unit_test(shared_bytes_travel_once_and_gaps_not_at_all),
        cmocka_unit_test(a_tensor_outside_any_pool_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
