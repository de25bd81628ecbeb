/* tests/system/room_test.c: pools that are nearly full, where a wrong choice waits for ever. */
#include "tests/system/route.h"

static int try_draft(ferry_client *client, int64_t bytes, int64_t deadline)
{
    ferry_tensor tensor = {.dtype = FERRY_UINT8, .ndim = 1, .shape = &bytes};
    ferry_layout layout = {.size = sizeof layout, .tensors = &tensor, .count = 1};
    ferry_message *draft = NULL;
    int code = ferry_draft(client, &layout, deadline, &draft);
    ferry_release(draft, NULL);
    return code;
}

static void publish(const struct route *route, size_t bytes, uint64_t seed)
{
    route_send(route, bytes, seed);
    assert_ok(ferry_flush(route->sender, SOON));
}

static void the_next_version_may_use_the_share_for_other_hosts(void **state)
{
    struct route route = route_open(state, "topic/weights", NULL);
    for (uint64_t seed = 1; seed <= 3; seed++)
        publish(&route, 30 * MiB, seed);
    assert_int_equal(consume_pattern(route.receiver), 3);
    route_delete(&route);
}

static void a_version_that_fits_on_neither_side_of_the_retained_one_fails_at_once(void **state)
{
    struct route route = route_open(state, "topic/weights", NULL);
    publish(&route, 20 * MiB, 1);
    publish(&route, 20 * MiB, 2);
    assert_fails(try_draft(route.producer, 30 * MiB, SOON), EMSGSIZE);
    assert_error_mentions("topic/weights");
    assert_ok(try_draft(route.producer, 23 * MiB, SOON));
    route_delete(&route);
}

static void a_full_pool_says_what_is_retained_and_how_it_is_split(void **state)
{
    struct route route = route_open(state, "topic/weights", NULL);
    publish(&route, 10 * MiB, 1);
    ferry_message *first = pattern_draft(route.producer, 20 * MiB, 2);
    ferry_message *second = pattern_draft(route.producer, 10 * MiB, 3);
    ferry_release(first, NULL);
    assert_broker_refuses(try_draft(route.producer, 30 * MiB, FERRY_NOW), ETIMEDOUT);
    assert_error_mentions("retained by topic/weights");
    assert_error_mentions("largest gap");
    ferry_release(second, NULL);
    route_delete(&route);
}

static void requests_that_are_pulled_ahead_leave_room_for_replies(void **state)
{
    enum { REQUESTS = 10, BYTES = 5 * MiB };
    struct route route = route_open(state, "mailbox/server", NULL);
    ferry_message *model = pattern_draft(route.consumer, 24 * MiB, 0);
    ferry_ticket *tickets[REQUESTS];
    for (uint64_t i = 0; i < REQUESTS; i++)
        tickets[i] = route_post(&route, BYTES, i, SEND_OPTIONS(.flags = FERRY_SEND_REQUEST));
    assert_ok(ferry_flush(route.sender, SOON));
    sleep_seconds(0.2); /* for the pulls, if they are going to take all the room */

    for (uint64_t i = 0; i < REQUESTS; i++) {
        ferry_message *request = receive(route.receiver);
        ferry_message *reply = pattern_draft(route.consumer, BYTES, pattern_seed(request));
        assert_ok(ferry_reply(request, reply, NULL, SOON));
        ferry_release(reply, NULL);
        ferry_release(request, NULL);
        assert_ok(ferry_await_reply(tickets[i], SOON, &reply));
        assert_int_equal(pattern_seed(reply), i);
        ferry_release(reply, NULL);
        ferry_ticket_release(tickets[i]);
    }
    ferry_release(model, NULL);
    route_close(&route);
}

/* Send until the pool says no, and return how many went. */
static uint32_t flood(const struct route *route, ferry_send_options options, size_t bytes)
{
    assert_ok(try_draft(route->producer, (int64_t)bytes, SOON)); /* a first touch may be slow */
    for (uint32_t count = 0;;) {
        int status = try_draft(route->producer, (int64_t)bytes, BRIEFLY);
        if (status == 0) {
            count++;
            options.version = options.parts ? count : 0;
            ferry_ticket_release(route_post(route, bytes, count, &options));
            assert_ok(ferry_flush(route->sender, SOON));
        } else if (!is_unanswered(status) && !strstr(ferry_last_error(), "still putting memory")) {
            assert_error_mentions("left to receivers");
            return count;
        }
    }
}

static void a_fast_producer_leaves_a_worker_room_for_its_results(void **state)
{
    struct route route = route_open(state, "queue/raw", NULL);
    uint32_t count =
        flood(&route, (ferry_send_options){.size = sizeof(ferry_send_options)}, 7 * MiB);
    assert_in_range(count, 6, 8);
    ferry_release(pattern_draft(route.consumer, 7 * MiB, 0), NULL);
    route_delete(&route);
}

static void a_rank_that_runs_ahead_leaves_room_for_a_slow_one(void **state)
{
    struct route route = route_open(state, "topic/weights", NULL);
    ferry_send_options part = {.size = sizeof part, .parts = 2, .flags = FERRY_SEND_NUMBERED};
    part.version = flood(&route, part, 7 * MiB);
    part.part = 1;
    struct route slow = {.producer = client_of(route.source, "slow")};
    slow.sender = sender_of(slow.producer, route.channel, NULL);
    ferry_ticket_release(route_post(&slow, 7 * MiB, 0, &part));
    ferry_release(receive(route.receiver), NULL);
    ferry_disconnect(slow.producer);
    route_delete(&route);
}

static void two_pools_that_are_full_of_large_messages_for_each_other_drain(void **state)
{
    struct route there = route_open(state, "queue/there", NULL);
    struct route back = {.producer = there.consumer};
    const char *channel = channel_at("queue/back", there.home);
    back.sender = sender_of(there.consumer, channel, NULL);
    back.receiver = receiver_of(there.producer, channel, NULL);
    ferry_send_options plain = {.size = sizeof plain};
    uint32_t count = flood(&there, plain, 11 * MiB);
    assert_int_equal(flood(&back, plain, 11 * MiB), count);
    for (uint32_t i = 1; i <= count; i++) {
        assert_int_equal(consume_pattern(there.receiver), i);
        assert_int_equal(consume_pattern(back.receiver), i);
    }
    route_close(&there);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_PLACED(the_next_version_may_use_the_share_for_other_hosts, PLACED_REMOTE_SENDER),
        TEST_PLACED(the_next_version_may_use_the_share_for_other_hosts, PLACED_REMOTE_RECEIVER),
        SYSTEM_TEST(a_version_that_fits_on_neither_side_of_the_retained_one_fails_at_once),
        SYSTEM_TEST(a_fast_producer_leaves_a_worker_room_for_its_results),
        SYSTEM_TEST(a_rank_that_runs_ahead_leaves_room_for_a_slow_one),
        TEST_PLACED(two_pools_that_are_full_of_large_messages_for_each_other_drain,
                    PLACED_REMOTE_SENDER),
        SYSTEM_TEST(a_full_pool_says_what_is_retained_and_how_it_is_split),
        TEST_PLACED(requests_that_are_pulled_ahead_leave_room_for_replies, PLACED_REMOTE_SENDER),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
