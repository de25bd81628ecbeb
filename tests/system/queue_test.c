/* tests/system/queue_test.c: each message of a queue goes to one consumer, and none is lost. */
#include <sys/mman.h>

#include "tests/system/route.h"

static void messages_wait_for_a_consumer_and_outlive_their_sender(void **state)
{
    struct route route = route_plan(state, "queue/jobs", NULL);
    route.sender = sender_of(route.producer, route.channel, NULL);
    for (uint64_t seed = 0; seed < 10; seed++)
        route_send(&route, seed % 2 ? SMALL : LARGE, seed);
    assert_ok(ferry_flush(route.sender, SOON));
    ferry_disconnect(route.producer);
    assert_int_equal(route_stat(&route, "depth"), 10);
    overwrite_free_memory(route.source);

    route.receiver = receiver_of(route.consumer, route.channel, NULL);
    for (uint64_t seed = 0; seed < 10; seed++)
        assert_int_equal(consume_pattern(route.receiver), seed);
    ferry_disconnect(route.consumer);
    assert_all_memory_returns();
    wait_until(route_stat(&route, "depth") < 0);
}

enum { JOBS = 3000, WORKERS = 3 };

struct crew {
    const struct route *route;
    _Atomic unsigned times_done[JOBS];
};

static void work_until_the_end(void *argument)
{
    struct crew *crew = argument;
    ferry_client *client = client_of(crew->route->sink, "worker");
    ferry_receiver *receiver =
        receiver_of(client, crew->route->channel, CHANNEL_OPTIONS(.prefetch = 8));
    child_report();
    ferry_message *message;
    int status;
    while ((status = ferry_recv(receiver, SOON, &message)) == 0) {
        crew->times_done[pattern_seed(message)]++;
        assert_ok(ferry_settle(message, FERRY_ACKNOWLEDGE));
        ferry_release(message, NULL);
    }
    assert_fails(status, ENODATA);
    ferry_disconnect(client);
}

static void competing_consumers_get_each_message_once_and_then_the_end(void **state)
{
    struct route route = route_plan(state, "queue/jobs", NULL);
    struct crew *crew =
        mmap(NULL, sizeof *crew, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    crew->route = &route;
    pid_t workers[WORKERS];
    for (unsigned i = 0; i < WORKERS; i++)
        child_await(workers[i] = child_start(work_until_the_end, crew));
    route.sender = sender_of(route.producer, route.channel, NULL);
    for (uint64_t seed = 0; seed < JOBS; seed++)
        route_send(&route, seed % 50 ? SMALL : LARGE, seed);
    assert_ok(ferry_finish(route.sender, SOON));
    for (unsigned i = 0; i < WORKERS; i++)
        child_join(workers[i]);
    for (unsigned i = 0; i < JOBS; i++)
        assert_int_equal(crew->times_done[i], 1);
    munmap(crew, sizeof *crew);
    route_close(&route);
}

static void prefetch_bounds_what_one_consumer_is_given(void **state)
{
    struct route route = route_open(state, "queue/jobs", CHANNEL_OPTIONS(.prefetch = 3));
    for (uint64_t seed = 0; seed < 10; seed++)
        route_send(&route, SMALL, seed);
    ferry_message *first = receive(route.receiver);
    assert_ok(ferry_flush(route.sender, SOON));
    ferry_receiver *other = receiver_of(route.consumer, route.channel, NULL);
    for (uint64_t seed = 3; seed < 10; seed++)
        assert_int_equal(consume_pattern(other), seed);
    assert_nothing_comes(other);

    ferry_receiver_close(route.receiver);
    assert_int_equal(consume_pattern(other) + consume_pattern(other), 1 + 2);
    assert_ok(ferry_settle(first, FERRY_ACKNOWLEDGE));
    ferry_release(first, NULL);
    assert_nothing_comes(other);
    route_close(&route);
}

static void a_consumer_that_does_not_ask_is_given_nothing(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    ferry_receiver *busy = receiver_of(route.consumer, route.channel, NULL);
    for (uint64_t seed = 0; seed < 5; seed++) {
        route_send(&route, SMALL, seed);
        assert_int_equal(consume_pattern(busy), seed);
    }
    route_close(&route);
}

static void requeued_and_unsettled_messages_come_again_with_a_count(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    ferry_ticket *ticket = route_post(&route, LARGE, 1, NULL);
    ferry_message *first = receive(route.receiver);
    assert_int_equal(info_of(first).deliveries, 1);
    assert_ok(ferry_settle(first, FERRY_REQUEUE));

    ferry_message *second = receive(route.receiver);
    assert_int_equal(info_of(second).deliveries, 2);
    ferry_release(second, NULL);
    assert_fails(ferry_await_readers(ticket, 1, BRIEFLY), ETIMEDOUT);

    ferry_message *third = receive(route.receiver);
    assert_int_equal(info_of(third).deliveries, 3);
    assert_ok(ferry_settle(third, FERRY_ACKNOWLEDGE));
    ferry_release(third, NULL);
    assert_ok(ferry_await_readers(ticket, 1, SOON));
    ferry_ticket_release(ticket);
    assert_nothing_comes(route.receiver);

    overwrite_free_memory(route.sink);
    assert_int_equal(pattern_seed(first), 1);
    ferry_release(first, NULL);
    route_close(&route);
}

static void a_killed_consumers_message_goes_to_another(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    pid_t victim = start_victim(&route);
    route_send(&route, LARGE, 1);
    child_await(victim);
    assert_nothing_comes(route.receiver);
    child_kill(victim);
    ferry_message *message = receive(route.receiver);
    assert_int_equal(pattern_seed(message), 1);
    assert_int_equal(info_of(message).deliveries, 2);
    assert_ok(ferry_settle(message, FERRY_ACKNOWLEDGE));
    ferry_release(message, NULL);
    route_close(&route);
}

static void acknowledge_one_and_hang(void *argument)
{
    const struct route *route = argument;
    ferry_receiver *receiver = receiver_of(client_of(route->sink, "victim"), route->channel,
                                           CHANNEL_OPTIONS(.prefetch = 4));
    assert_ok(ferry_settle(receive(receiver), FERRY_ACKNOWLEDGE));
    child_report_and_hang();
}

static void a_death_keeps_acknowledgements_and_does_not_count_against_unseen_messages(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    route_send(&route, SMALL, 1);
    route_send(&route, SMALL, 2);
    pid_t victim = child_start(acknowledge_one_and_hang, &route);
    child_await(victim);
    child_kill(victim);
    ferry_message *message = receive(route.receiver);
    assert_int_equal(pattern_seed(message), 2);
    assert_int_equal(info_of(message).deliveries, 1);
    assert_ok(ferry_settle(message, FERRY_ACKNOWLEDGE));
    ferry_release(message, NULL);
    assert_nothing_comes(route.receiver);
    route_close(&route);
}

static void a_message_that_kills_every_consumer_is_set_aside(void **state)
{
    struct route route = route_plan(state, "queue/jobs", NULL);
    route.sender = sender_of(route.producer, route.channel, CHANNEL_OPTIONS(.max_deliveries = 3));
    ferry_ticket *ticket = route_post(&route, LARGE, 13, NULL);
    for (unsigned i = 0; i < 3; i++) {
        pid_t victim = start_victim(&route);
        child_await(victim);
        child_kill(victim);
    }
    assert_fails(ferry_await_readers(ticket, 1, SOON), ENOMSG);
    ferry_ticket_release(ticket);
    assert_nothing_comes(receiver_of(route.consumer, route.channel, NULL));
    assert_int_equal(stat_of(route.home, "channels", "queue/jobs.dead", "depth"), 1);

    const char *dead = channel_at("queue/jobs.dead", route.home);
    ferry_message *seen =
        receive(receiver_of(route.consumer, dead, CHANNEL_OPTIONS(.flags = FERRY_INSPECT)));
    assert_int_equal(info_of(seen).bytes, LARGE);
    ferry_release(seen, NULL);
    assert_int_equal(consume_pattern(receiver_of(route.consumer, dead, NULL)), 13);
    route_close(&route);
}

static void a_failing_message_stays_while_the_dead_queue_is_full(void **state)
{
    struct route route = route_open(state, "queue/jobs", CHANNEL_OPTIONS(.max_deliveries = 1));
    ferry_receiver *dead =
        receiver_of(route.consumer, "queue/jobs.dead", CHANNEL_OPTIONS(.max_messages = 1));
    for (uint64_t seed = 1; seed <= 2; seed++) {
        route_send(&route, SMALL, seed);
        ferry_release(receive(route.receiver), NULL);
    }
    assert_int_equal(consume_pattern(route.receiver), 2);
    assert_int_equal(consume_pattern(dead), 1);
    route_close(&route);
}

static void check_bound(void **state, const ferry_channel_options *options, size_t bytes,
                        const char *name)
{
    struct route route = route_open(state, "queue/jobs", options);
    for (uint64_t seed = 0; seed < 3; seed++)
        route_send(&route, bytes, seed);
    ferry_message *draft = pattern_draft(route.producer, bytes, 3);
    assert_broker_refuses(ferry_send(route.sender, draft, NULL, ferry_deadline(0.3)), ETIMEDOUT);
    assert_error_mentions(name);
    assert_int_equal(route_stat(&route, "depth"), 3);

    assert_int_equal(consume_pattern(route.receiver), 0);
    assert_ok(ferry_send(route.sender, draft, NULL, SOON));
    ferry_release(draft, NULL);
    for (uint64_t seed = 1; seed < 4; seed++)
        assert_int_equal(consume_pattern(route.receiver), seed);
    assert_nothing_comes(route.receiver);
    route_close(&route);
}

static void a_bound_in_messages_pushes_back(void **state)
{
    check_bound(state, CHANNEL_OPTIONS(.max_messages = 3), SMALL, "max_messages");
}

static void a_bound_in_bytes_pushes_back(void **state)
{
    check_bound(state, CHANNEL_OPTIONS(.max_bytes = 3 * MiB + 512 * KiB), MiB, "max_bytes");
}

static void a_message_above_the_bound_in_bytes_is_refused_at_once(void **state)
{
    struct route route = route_open(state, "queue/jobs", CHANNEL_OPTIONS(.max_bytes = MiB));
    ferry_message *draft = pattern_draft(route.producer, 2 * MiB, 1);
    assert_fails(ferry_send(route.sender, draft, NULL, SOON), EMSGSIZE);
    assert_error_mentions("max_bytes");
    ferry_release(draft, NULL);
    route_send(&route, SMALL, 2);
    assert_int_equal(consume_pattern(route.receiver), 2);
    route_close(&route);
}

static void an_idle_sender_keeps_no_room_from_the_others(void **state)
{
    struct route route = route_open(state, "queue/jobs", CHANNEL_OPTIONS(.max_messages = 8));
    route_send(&route, SMALL, 0);
    consume_pattern(route.receiver);
    ferry_client *client = client_of(route.sink, "other");
    ferry_sender *other = sender_of(client, route.channel, NULL);
    for (uint64_t seed = 0; seed < 8; seed++)
        send_pattern(client, other, SMALL, seed);
    ferry_disconnect(client);
    for (uint64_t seed = 0; seed < 8; seed++)
        assert_int_equal(consume_pattern(route.receiver), seed);
    route_close(&route);
}

static void send_one_and_hang(void *argument)
{
    const struct route *route = argument;
    ferry_client *client = client_of(route->source, "victim");
    ferry_sender *sender = sender_of(client, route->channel, NULL);
    send_pattern(client, sender, LARGE, 1);
    assert_ok(ferry_flush(sender, SOON));
    child_report_and_hang();
}

static void the_end_needs_every_finish_and_every_acknowledgement(void **state)
{
    struct route route = route_open(state, "queue/jobs", CHANNEL_OPTIONS(.senders = 2));
    assert_ok(ferry_finish(route.sender, SOON));
    pid_t crasher = child_start(send_one_and_hang, &route);
    child_await(crasher);
    child_kill(crasher);
    ferry_sender_close(sender_of(route.producer, route.channel, NULL));
    assert_int_equal(consume_pattern(route.receiver), 1);
    assert_nothing_comes(route.receiver);

    route.sender = sender_of(route.producer, route.channel, NULL);
    route_send(&route, SMALL, 2);
    assert_ok(ferry_finish(route.sender, SOON));
    ferry_message *last = receive(route.receiver), *none;
    assert_nothing_comes(route.receiver);
    assert_ok(ferry_settle(last, FERRY_ACKNOWLEDGE));
    assert_fails(ferry_recv(route.receiver, SOON, &none), ENODATA);
    assert_fails(ferry_recv(route.receiver, SOON, &none), ENODATA);
    ferry_release(last, NULL);
    route_close(&route);
}

static void a_consumer_that_comes_after_the_finish_gets_everything_and_the_end(void **state)
{
    struct route route = route_plan(state, "queue/jobs", NULL);
    route.sender = sender_of(route.producer, route.channel, NULL);
    route_send(&route, SMALL, 1);
    assert_ok(ferry_finish(route.sender, SOON));
    ferry_message *late = pattern_draft(route.producer, SMALL, 2), *none;
    assert_true(ferry_send(route.sender, late, NULL, BRIEFLY) < 0);
    ferry_release(late, NULL);
    ferry_sender_close(route.sender);

    route.receiver = receiver_of(route.consumer, route.channel, NULL);
    assert_int_equal(consume_pattern(route.receiver), 1);
    assert_fails(ferry_recv(route.receiver, SOON, &none), ENODATA);
    route_close(&route);
}

static void inspecting_consumes_nothing_and_purging_drops_what_waits(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    for (uint64_t seed = 0; seed < 4; seed++)
        route_send(&route, LARGE + seed, seed);
    assert_ok(ferry_flush(route.sender, SOON));
    ferry_receiver *inspector =
        receiver_of(route.consumer, route.channel, CHANNEL_OPTIONS(.flags = FERRY_INSPECT));
    ferry_message *message;
    for (uint64_t seed = 0; seed < 4; seed++) {
        message = receive(inspector);
        assert_int_equal(ferry_find(message, "data")->shape[0], LARGE + seed);
        ferry_release(message, NULL);
    }
    assert_fails(ferry_recv(inspector, SOON, &message), ENODATA);

    message = receive(route.receiver);
    assert_int_equal(info_of(message).deliveries, 1);
    uint64_t dropped;
    assert_ok(ferry_purge(route.consumer, route.channel, SOON, &dropped));
    assert_int_equal(dropped, 3);
    assert_nothing_comes(route.receiver);
    overwrite_free_memory(route.sink);
    assert_int_equal(pattern_seed(message), 0);
    assert_ok(ferry_settle(message, FERRY_ACKNOWLEDGE));
    ferry_release(message, NULL);
    assert_fails(ferry_purge(route.consumer, channel_at("queue/none", route.home), SOON, NULL),
                 ENOENT);
    route_close(&route);
}

static void deleting_fails_both_ends_and_frees_the_name(void **state)
{
    struct route route = route_open(state, "queue/jobs", CHANNEL_OPTIONS(.max_messages = 2));
    route_send(&route, LARGE, 1);
    route_send(&route, SMALL, 2);
    assert_ok(ferry_flush(route.sender, SOON));
    ferry_message *held = receive(route.receiver), *none;
    uint64_t dropped;
    assert_ok(ferry_delete(route.consumer, route.channel, SOON, &dropped));
    assert_int_equal(dropped, 1);
    assert_fails(ferry_recv(route.receiver, SOON, &none), EIDRM);
    ferry_message *draft = pattern_draft(route.producer, LARGE, 3);
    assert_fails(ferry_send(route.sender, draft, NULL, SOON), EIDRM);
    ferry_release(draft, NULL);
    overwrite_free_memory(route.sink);
    assert_int_equal(pattern_seed(held), 1);
    ferry_release(held, NULL);

    route.sender = sender_of(route.producer, route.channel, NULL);
    route.receiver = receiver_of(route.consumer, route.channel, NULL);
    for (uint64_t seed = 10; seed < 15; seed++)
        route_send(&route, SMALL, seed);
    for (uint64_t seed = 10; seed < 15; seed++)
        assert_int_equal(consume_pattern(route.receiver), seed);
    route_close(&route);
}

static int64_t bytes_sent_by(const struct broker *broker)
{
    json_t *stats = broker_stats(broker), *peer;
    size_t index;
    int64_t total = 0;
    json_array_foreach (json_object_get(stats, "peers"), index, peer)
        total += json_integer_value(json_object_get(peer, "bytes_out"));
    json_decref(stats);
    return total;
}

static void the_payload_crosses_the_network_once(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    route_send(&route, 16 * MiB, 1);
    assert_int_equal(consume_pattern(route.receiver), 1);
    wait_until(bytes_sent_by(route.source) >= (int64_t)(16 * MiB));
    assert_in_range(bytes_sent_by(route.source), 16 * MiB, 17 * MiB);
    assert_in_range(bytes_sent_by(route.home) + bytes_sent_by(route.sink), 0, MiB);
    route_close(&route);
}

static void a_message_lost_with_its_source_is_reported_and_counted(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    route_send(&route, LARGE, 1);
    route_send(&route, SMALL, 2);
    assert_ok(ferry_flush(route.sender, SOON));
    broker_kill(route.source);

    /* The small message lies at the home, and survives. The report may come on either side of it,
     * and twice if the pull fails before the home has noticed. */
    unsigned reports = 0;
    for (bool has_arrived = false; !has_arrived || !reports;) {
        ferry_message *message;
        int status = ferry_recv(route.receiver, SOON, &message);
        if (status < 0) {
            assert_fails(status, ENOLINK);
            assert_error_mentions(route.source->name);
            reports++;
            continue;
        }
        assert_int_equal(pattern_seed(message), 2);
        assert_ok(ferry_settle(message, FERRY_ACKNOWLEDGE));
        ferry_release(message, NULL);
        has_arrived = true;
    }
    assert_in_range(reports, 1, 2);
    wait_until(route_stat(&route, "lost_total") == 1);
    route_close(&route);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(a_failing_message_stays_while_the_dead_queue_is_full),
        PLACED_TESTS(messages_wait_for_a_consumer_and_outlive_their_sender),
        PLACED_TESTS(competing_consumers_get_each_message_once_and_then_the_end),
        PLACED_TESTS(prefetch_bounds_what_one_consumer_is_given),
        PLACED_TESTS(a_consumer_that_does_not_ask_is_given_nothing),
        PLACED_TESTS(requeued_and_unsettled_messages_come_again_with_a_count),
        PLACED_TESTS(a_killed_consumers_message_goes_to_another),
        PLACED_TESTS(a_death_keeps_acknowledgements_and_does_not_count_against_unseen_messages),
        PLACED_TESTS(a_message_that_kills_every_consumer_is_set_aside),
        PLACED_TESTS(a_bound_in_messages_pushes_back),
        PLACED_TESTS(a_bound_in_bytes_pushes_back),
        PLACED_TESTS(a_message_above_the_bound_in_bytes_is_refused_at_once),
        PLACED_TESTS(an_idle_sender_keeps_no_room_from_the_others),
        PLACED_TESTS(the_end_needs_every_finish_and_every_acknowledgement),
        PLACED_TESTS(a_consumer_that_comes_after_the_finish_gets_everything_and_the_end),
        PLACED_TESTS(inspecting_consumes_nothing_and_purging_drops_what_waits),
        PLACED_TESTS(deleting_fails_both_ends_and_frees_the_name),
        TEST_PLACED(the_payload_crosses_the_network_once, PLACED_APART),
        TEST_PLACED(a_message_lost_with_its_source_is_reported_and_counted, PLACED_APART),
        TEST_PLACED(a_message_lost_with_its_source_is_reported_and_counted, PLACED_REMOTE_SENDER),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
