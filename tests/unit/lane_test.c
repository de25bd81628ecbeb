/* A ring's chain of slots, its marks and notices, from one thread. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "common/lane.h"

struct ends {
    struct lane lane;
    struct ring_writer writer;
    struct ring_reader reader;
};

static int set_up(void **state)
{
    struct ends *ends = aligned_alloc(alignof(struct ends), sizeof *ends);
    memset(ends, 0, sizeof *ends);
    ends->writer.ring = ends->reader.ring = &ends->lane.forward;
    *state = ends;
    return 0;
}

static int tear_down(void **state)
{
    ring_writer_destroy(&((struct ends *)*state)->writer);
    free(*state);
    return 0;
}

static uint64_t pass_one(struct ends *ends, uint64_t number)
{
    struct slot_body body = {.number = number};
    uint64_t token;
    assert_int_equal(ring_reserve(&ends->writer), 0);
    assert_false(ring_has_next(&ends->reader));
    uint64_t published = ring_publish(&ends->writer, body, STAMP_READY, ends);
    assert_true(ring_has_next(&ends->reader));
    assert_int_equal(ring_take(&ends->reader, &body, &token), 0);
    assert_int_equal(token, published);
    assert_int_equal(body.number, number);
    return token;
}

static size_t recycle_judged(struct ends *ends)
{
    size_t count = 0;
    uint32_t index;
    for (struct marks_drain judged = marks_drain(ends->lane.forward.judged, RING_MARKS);
         marks_next(&judged, &index); count++) {
        assert_ptr_equal(ring_record(&ends->writer, index), ends);
        assert_true(index < ends->lane.forward.slots_used);
        ring_recycle(&ends->writer, index);
    }
    return count;
}

static void messages_come_back_in_any_order_and_held_ones_block_nothing(void **state)
{
    struct ends *ends = *state;
    uint64_t held[100] = {0};
    unsigned seed = 1;
    pass_one(ends, 0); /* never released */
    for (uint64_t number = 1; number < UINT64_C(3) * RING_SLOTS; number++) {
        uint64_t *token = &held[rand_r(&seed) % 100];
        if (*token) {
            ring_judge(&ends->lane.forward, *token, VERDICT_RELEASED);
            assert_int_equal(recycle_judged(ends), 1);
        }
        *token = pass_one(ends, number);
    }
    assert_int_equal(ends->lane.forward.slots_used, 1 + 100 + 1);
}

static void a_ring_holds_its_limit_and_no_more(void **state)
{
    struct ends *ends = *state;
    for (uint64_t number = 0; number < FERRY_IN_FLIGHT_MAX; number++)
        ring_judge(&ends->lane.forward, pass_one(ends, number), VERDICT_RELEASED);
    assert_int_equal(ring_reserve(&ends->writer), -ENOSPC);
    assert_int_equal(recycle_judged(ends), FERRY_IN_FLIGHT_MAX);
    assert_int_equal(recycle_judged(ends), 0);
    pass_one(ends, 0);
}

static void a_broken_chain_is_refused(void **state)
{
    struct ends *ends = *state;
    struct slot_body body = {0};
    uint64_t token;
    assert_int_equal(ring_reserve(&ends->writer), 0);
    ring_publish(&ends->writer, body, 0, ends);
    assert_true(ring_is_announced(&ends->reader));
    assert_false(ring_has_next(&ends->reader));
    const uint16_t wrong[] = {0, RING_SLOTS, UINT16_MAX};
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
        ends->lane.forward.slots[0].body.next = wrong[i];
        assert_int_equal(ring_take(&ends->reader, &body, &token), -EPROTO);
        assert_int_equal(ends->reader.taken, 0);
    }
}

static void one_sleep_is_rung_once(void **state)
{
    struct lane_end *end = &((struct ends *)*state)->lane.ends[SIDE_RECEIVER];
    uint32_t rung = 0, sleeps = UINT32_MAX - 1;
    assert_false(lane_must_wake(end, &rung));
    for (int i = 0; i < 3; i++) {
        lane_will_sleep(end, &sleeps);
        assert_true(lane_must_wake(end, &rung));
        assert_false(lane_must_wake(end, &rung));
    }
}

static void a_half_written_notice_is_not_read(void **state)
{
    struct notice *notice = &((struct ends *)*state)->lane.fault;
    char text[NOTICE_BYTES];
    int code;
    assert_int_equal(notice_read(notice, &code, text), 0);
    notice_write(notice, -EPIPE, "gone");
    assert_int_not_equal(notice_read(notice, &code, text), 0);
    assert_int_equal(code, -EPIPE);
    assert_string_equal(text, "gone");
    notice->serial++;
    assert_int_equal(notice_read(notice, &code, text), 0);
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(messages_come_back_in_any_order_and_held_ones_block_nothing),
        TEST(a_ring_holds_its_limit_and_no_more),
        TEST(a_broken_chain_is_refused),
        TEST(one_sleep_is_rung_once),
        TEST(a_half_written_notice_is_not_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
