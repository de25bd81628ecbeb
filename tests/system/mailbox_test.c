/* tests/system/mailbox_test.c: mailboxes keep order, have one owner and report a dead end. */
#include "tests/system/route.h"

static void messages_of_every_size_arrive_in_order(void **state)
{
    static const size_t sizes[] = {0, 1, 255, 4 * KiB, 60 * KiB, 64 * KiB, 64 * KiB + 1, 3 * MiB};
    struct route route = route_open(state, "mailbox/inbox", NULL);
    for (unsigned round = 0; round < 3; round++) {
        for (size_t i = 0; i < COUNT_OF(sizes); i++)
            route_send(&route, sizes[COUNT_OF(sizes) - 1 - i], i);
        for (size_t i = 0; i < COUNT_OF(sizes); i++)
            assert_int_equal(consume_pattern(route.receiver), i);
    }
    assert_nothing_comes(route.receiver);
    route_close(&route);
}

enum { STREAM_LENGTH = 3000, STREAMS = 3 };

struct stream {
    const struct route *route;
    uint64_t first;
};

static void send_stream(void *argument)
{
    const struct stream *stream = argument;
    ferry_client *client = client_of(stream->route->source, "streamer");
    ferry_sender *sender = sender_of(client, stream->route->channel, NULL);
    for (uint64_t i = 0; i < STREAM_LENGTH; i++)
        send_pattern(client, sender, i % 100 ? 100 : LARGE, stream->first + i);
    ferry_disconnect(client);
}

static void each_of_several_senders_keeps_its_order(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", CHANNEL_OPTIONS(.max_messages = 64));
    pid_t senders[STREAMS];
    uint64_t seen[STREAMS] = {0};
    for (uint64_t i = 0; i < STREAMS; i++)
        senders[i] = child_start(send_stream, &(struct stream){&route, i * STREAM_LENGTH});
    for (unsigned i = 0; i < STREAMS * STREAM_LENGTH; i++) {
        uint64_t seed = consume_pattern(route.receiver);
        assert_int_equal(seed % STREAM_LENGTH, seen[seed / STREAM_LENGTH]++);
    }
    for (unsigned i = 0; i < STREAMS; i++)
        child_join(senders[i]);
    route_close(&route);
}

static void a_sender_waits_for_an_owner_until_its_deadline(void **state)
{
    struct route route = route_plan(state, "mailbox/inbox", NULL);
    route.sender = sender_of(route.producer, route.channel, NULL);
    ferry_message *draft = pattern_draft(route.producer, SMALL, 1);
    int64_t deadline = ferry_deadline(0.1);
    assert_fails(ferry_send(route.sender, draft, NULL, deadline), ETIMEDOUT);
    assert_true(ferry_deadline(0) >= deadline);
    assert_error_mentions("mailbox/inbox");

    route.receiver = receiver_of(route.consumer, route.channel, NULL);
    assert_nothing_comes(route.receiver);
    assert_ok(ferry_send(route.sender, draft, NULL, SOON));
    ferry_release(draft, NULL);
    assert_int_equal(consume_pattern(route.receiver), 1);
    route_close(&route);
}

static void a_second_owner_is_refused_until_the_first_leaves(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", NULL);
    ferry_receiver *second;
    assert_fails(ferry_receiver_open(route.producer, route.channel, NULL, SOON, &second), EBUSY);
    assert_error_mentions("mailbox/inbox");
    route_send(&route, SMALL, 1);
    assert_int_equal(consume_pattern(route.receiver), 1);

    ferry_receiver_close(route.receiver);
    wait_until(ferry_receiver_open(route.producer, route.channel, NULL, SOON, &second) == 0);
    route_close(&route);
}

static void an_owner_can_close_and_open_again_at_once(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", NULL);
    for (unsigned i = 0; i < 50; i++) {
        ferry_receiver_close(route.receiver);
        route.receiver = receiver_of(route.consumer, route.channel, NULL);
    }
    route_close(&route);
}

static void a_killed_owner_is_reported_once_and_can_be_replaced(void **state)
{
    struct route route = route_plan(state, "mailbox/inbox", NULL);
    pid_t owner = start_victim(&route);
    route.sender = sender_of(route.producer, route.channel, NULL);
    ferry_ticket *taken = route_post(&route, LARGE, 1, NULL);
    ferry_ticket *waiting = route_post(&route, LARGE, 2, NULL);
    child_await(owner);
    child_kill(owner);
    assert_fails(ferry_await_readers(taken, 1, SOON), EPIPE);
    assert_fails(ferry_await_readers(waiting, 1, SOON), EPIPE);
    ferry_ticket_release(taken);
    ferry_ticket_release(waiting);

    ferry_message *draft = pattern_draft(route.producer, SMALL, 3);
    assert_fails(ferry_send(route.sender, draft, NULL, SOON), EPIPE);
    assert_fails(ferry_send(route.sender, draft, NULL, BRIEFLY), ETIMEDOUT);
    route.receiver = receiver_of(route.consumer, route.channel, NULL);
    assert_ok(ferry_send(route.sender, draft, NULL, SOON));
    ferry_release(draft, NULL);
    assert_int_equal(consume_pattern(route.receiver), 3);
    route_close(&route);
}

static void send_three_and_hang(void *argument)
{
    const struct route *route = argument;
    ferry_client *client = client_of(route->source, "victim");
    ferry_sender *sender = sender_of(client, route->channel, NULL);
    for (uint64_t seed = 0; seed < 3; seed++)
        send_pattern(client, sender, seed ? LARGE : SMALL, seed);
    pattern_draft(client, MiB, 99);
    assert_ok(ferry_flush(sender, SOON));
    child_report_and_hang();
}

static void what_a_killed_sender_sent_still_arrives_whole(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", NULL);
    pid_t sender = child_start(send_three_and_hang, &route);
    child_await(sender);
    ferry_message *held = receive(route.receiver);
    child_kill(sender);
    wait_until(stat_of(route.source, "clients", "victim", "pid") < 0);
    overwrite_free_memory(route.source);

    assert_int_equal(pattern_seed(held), 0);
    ferry_release(held, NULL);
    assert_int_equal(consume_pattern(route.receiver), 1);
    assert_int_equal(consume_pattern(route.receiver), 2);
    assert_nothing_comes(route.receiver);
    route_close(&route);
}

static void closing_loses_nothing_that_was_sent_or_received(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", NULL);
    route_send(&route, SMALL, 1);
    route_send(&route, LARGE, 2);
    ferry_disconnect(route.producer);
    ferry_message *small = receive(route.receiver), *large = receive(route.receiver);
    ferry_disconnect(route.consumer);
    overwrite_free_memory(route.sink);
    assert_int_equal(pattern_seed(small), 1);
    assert_int_equal(pattern_seed(large), 2);
    ferry_release(small, NULL);
    ferry_release(large, NULL);
    assert_all_memory_returns();
}

static void a_full_mailbox_pushes_back_and_loses_nothing(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", CHANNEL_OPTIONS(.max_messages = 4));
    uint64_t sent = 0;
    for (; sent < 4; sent++)
        route_send(&route, SMALL, sent);
    for (int status = 0; status == 0 || is_unanswered(status); sent += status == 0) {
        assert_true(sent < 100);
        ferry_message *draft = pattern_draft(route.producer, SMALL, sent);
        status = ferry_send(route.sender, draft, NULL, BRIEFLY);
        assert_true(status == 0 || status == -ETIMEDOUT);
        ferry_release(draft, NULL);
    }
    assert_error_mentions("max_messages");
    for (uint64_t seed = 0; seed < sent; seed++)
        assert_int_equal(consume_pattern(route.receiver), seed);
    route_send(&route, SMALL, 1000);
    assert_int_equal(consume_pattern(route.receiver), 1000);
    route_close(&route);
}

static void a_message_that_is_held_blocks_no_later_ones(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", NULL);
    route_send(&route, SMALL, 7);
    ferry_message *held = receive(route.receiver);
    for (uint64_t batch = 0; batch < 2 * FERRY_IN_FLIGHT_MAX / 500; batch++) {
        for (uint64_t i = 0; i < 500; i++)
            route_send(&route, 8, i);
        for (uint64_t i = 0; i < 500; i++)
            assert_int_equal(consume_pattern(route.receiver), i);
    }
    assert_int_equal(pattern_seed(held), 7);
    ferry_release(held, NULL);
    route_close(&route);
}

static void a_ticket_learns_what_the_owner_decided(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", NULL);
    ferry_ticket *kept = route_post(&route, SMALL, 1, NULL);
    ferry_ticket *refused = route_post(&route, LARGE, 2, NULL);
    ferry_message *first = receive(route.receiver), *second = receive(route.receiver);
    assert_fails(ferry_await_readers(kept, 1, BRIEFLY), ETIMEDOUT);
    assert_ok(ferry_settle(first, FERRY_ACKNOWLEDGE));
    assert_ok(ferry_settle(second, FERRY_REQUEUE));
    assert_fails(ferry_settle(first, FERRY_REQUEUE), EINVAL);
    assert_ok(ferry_await_readers(kept, 1, SOON));
    assert_fails(ferry_await_readers(refused, 1, SOON), ENOMSG);
    assert_nothing_comes(route.receiver);
    ferry_release(first, NULL);
    ferry_release(second, NULL);
    ferry_ticket_release(kept);
    ferry_ticket_release(refused);
    route_close(&route);
}

static void local_mailboxes_work_while_the_broker_is_stopped(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", NULL);
    route_send(&route, SMALL, 0);
    consume_pattern(route.receiver);
    process_pause(route.home->pid);
    for (uint64_t seed = 1; seed < 20000; seed++) {
        route_send(&route, SMALL, seed);
        assert_int_equal(consume_pattern(route.receiver), seed);
    }
    process_resume(route.home->pid);
    route_close(&route);
}

static void direct_messages_are_not_passed_over_by_a_purge_or_an_inspection(void **state)
{
    struct route route = route_open(state, "mailbox/m", NULL);
    route_send(&route, SMALL, 1);
    assert_fails(ferry_purge(route.producer, route.channel, SOON, NULL), EBUSY);
    assert_error_mentions("consumer");
    ferry_receiver *inspector;
    assert_fails(ferry_receiver_open(route.producer, route.channel,
                                     CHANNEL_OPTIONS(.flags = FERRY_INSPECT), SOON, &inspector),
                 EBUSY);
    assert_int_equal(consume_pattern(route.receiver), 1);
    assert_ok(ferry_purge(route.producer, route.channel, SOON, NULL));
    route_close(&route);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(direct_messages_are_not_passed_over_by_a_purge_or_an_inspection),
        PLACED_TESTS(messages_of_every_size_arrive_in_order),
        PLACED_TESTS(each_of_several_senders_keeps_its_order),
        PLACED_TESTS(a_sender_waits_for_an_owner_until_its_deadline),
        PLACED_TESTS(a_second_owner_is_refused_until_the_first_leaves),
        PLACED_TESTS(an_owner_can_close_and_open_again_at_once),
        PLACED_TESTS(a_killed_owner_is_reported_once_and_can_be_replaced),
        PLACED_TESTS(what_a_killed_sender_sent_still_arrives_whole),
        PLACED_TESTS(closing_loses_nothing_that_was_sent_or_received),
        PLACED_TESTS(a_full_mailbox_pushes_back_and_loses_nothing),
        PLACED_TESTS(a_message_that_is_held_blocks_no_later_ones),
        PLACED_TESTS(a_ticket_learns_what_the_owner_decided),
        SYSTEM_TEST(local_mailboxes_work_while_the_broker_is_stopped),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
