/* tests/system/topic_test.c: a version is whole or absent, and every subscriber gets its own. */
#include "tests/system/route.h"

#define ALL_VERSIONS CHANNEL_OPTIONS(.flags = FERRY_ALL_VERSIONS)

static int try_publish(const struct route *route, size_t bytes, uint64_t version, int64_t deadline)
{
    ferry_message *draft = pattern_draft(route->producer, bytes, version);
    int status = ferry_post(route->sender, draft,
                            SEND_OPTIONS(.flags = FERRY_SEND_NUMBERED, .version = version), NULL,
                            deadline, NULL);
    ferry_release(draft, NULL);
    return status;
}

static void publish(const struct route *route, uint64_t version)
{
    assert_ok(try_publish(route, LARGE, version, SOON));
    assert_ok(ferry_flush(route->sender, SOON));
}

static void publish_part(ferry_client *client, ferry_sender *sender, uint64_t version,
                         uint32_t part, uint32_t parts)
{
    ferry_message *draft = pattern_draft(client, part % 2 ? SMALL : LARGE, version * 100 + part);
    assert_ok(ferry_post(sender, draft,
                         SEND_OPTIONS(.flags = FERRY_SEND_NUMBERED, .version = version,
                                      .part = part, .parts = parts),
                         NULL, SOON, NULL));
    ferry_release(draft, NULL);
    assert_ok(ferry_flush(sender, SOON));
}

static void expect_parts(ferry_receiver *receiver, uint64_t version, uint32_t parts)
{
    ferry_message *message = receive(receiver);
    assert_int_equal(info_of(message).version, version);
    assert_int_equal(info_of(message).parts, parts);
    size_t count, bytes;
    const ferry_tensor *tensors = ferry_tensors(message, &count);
    assert_int_equal(count, parts);
    for (uint32_t part = 0; part < parts; part++) {
        uint64_t seed = version * 100 + part;
        assert_memory_equal(ferry_metadata(message, part, &bytes), &seed, sizeof seed);
        assert_true(pattern_matches(tensors[part].data, tensors[part].bytes, seed));
    }
    ferry_release(message, NULL);
}

static void versions_are_numbered_by_the_topic_or_the_publisher(void **state)
{
    struct route route = route_open(state, "topic/weights", ALL_VERSIONS);
    route_send(&route, SMALL, 0);
    route_send(&route, LARGE, 0);
    ferry_message *first = receive(route.receiver), *second = receive(route.receiver);
    assert_int_equal(info_of(second).version, info_of(first).version + 1);
    ferry_release(first, NULL);
    ferry_release(second, NULL);

    publish(&route, 500);
    assert_fails(try_publish(&route, SMALL, 500, SOON), ESTALE);
    assert_fails(try_publish(&route, LARGE, 499, SOON), ESTALE);
    assert_error_mentions("500");
    assert_int_equal(consume_pattern(route.receiver), 500);
    route_send(&route, SMALL, 0);
    ferry_message *next = receive(route.receiver);
    assert_int_equal(info_of(next).version, 501);
    ferry_release(next, NULL);
    route_delete(&route);
}

static void a_late_joiner_gets_the_newest_version_after_its_publisher_has_gone(void **state)
{
    struct route route = route_plan(state, "topic/weights", NULL);
    route.sender = sender_of(route.producer, route.channel, NULL);
    for (uint64_t version = 0; version < 5; version++)
        publish(&route, version);
    ferry_disconnect(route.producer);
    route.producer = NULL;
    overwrite_free_memory(route.source);
    route.receiver = receiver_of(route.consumer, route.channel, NULL);
    assert_int_equal(consume_pattern(route.receiver), 4);
    assert_nothing_comes(route.receiver);
    route_delete(&route);
}

static void several_versions_can_be_retained(void **state)
{
    struct route route = route_plan(state, "topic/weights", NULL);
    route.sender = sender_of(route.producer, route.channel, CHANNEL_OPTIONS(.retain = 3));
    for (uint64_t version = 1; version <= 5; version++)
        publish(&route, version);
    route.receiver = receiver_of(route.consumer, route.channel, ALL_VERSIONS);
    for (uint64_t version = 3; version <= 5; version++)
        assert_int_equal(consume_pattern(route.receiver), version);
    assert_int_equal(consume_pattern(receiver_of(route.consumer, route.channel, NULL)), 5);
    uint64_t dropped;
    assert_ok(ferry_purge(route.consumer, route.channel, SOON, &dropped));
    assert_int_equal(dropped, 3);
    route_close(&route);
}

static void with_nothing_retained_only_present_subscribers_get_a_version(void **state)
{
    struct route route =
        route_open(state, "topic/weights", CHANNEL_OPTIONS(.retain = FERRY_RETAIN_NONE));
    ferry_message *loan = pattern_draft(route.producer, LARGE, 1);
    assert_ok(ferry_send(route.sender, loan, NULL, SOON));
    assert_ok(ferry_flush(route.sender, SOON));
    assert_int_equal(consume_pattern(route.receiver), 1);
    assert_ok(ferry_reclaim(loan, SOON));
    ferry_release(loan, NULL);
    assert_nothing_comes(receiver_of(route.consumer, route.channel, NULL));
    route_close(&route);
}

static void a_retained_loan_comes_back_when_it_is_superseded(void **state)
{
    struct route route = route_open(state, "topic/weights", NULL);
    ferry_message *loan = pattern_draft(route.producer, LARGE, 1);
    assert_ok(ferry_send(route.sender, loan, NULL, SOON));
    assert_int_equal(consume_pattern(route.receiver), 1);
    assert_fails(ferry_reclaim(loan, BRIEFLY), ETIMEDOUT);
    route_send(&route, LARGE, 2);
    assert_ok(ferry_reclaim(loan, SOON));
    ferry_release(loan, NULL);
    route_delete(&route);
}

static void a_version_appears_only_when_all_its_parts_are_in(void **state)
{
    struct route route = route_open(state, "topic/weights", NULL);
    ferry_client *other = client_of(route.sink, "other rank");
    ferry_sender *other_sender = sender_of(other, route.channel, NULL);
    for (uint64_t version = 1; version <= 3; version++) {
        publish_part(route.producer, route.sender, version, 2, 4);
        publish_part(other, other_sender, version, 3, 4);
        publish_part(other, other_sender, version, 0, 4);
        assert_nothing_comes(route.receiver);
        publish_part(route.producer, route.sender, version, 1, 4);
        expect_parts(route.receiver, version, 4);
    }
    ferry_disconnect(other);
    route_delete(&route);
}

static void parts_that_contradict_each_other_are_refused(void **state)
{
    struct route route = route_open(state, "topic/weights", NULL);
    publish_part(route.producer, route.sender, 1, 0, 2);
    const ferry_send_options *wrong[] = {
        SEND_OPTIONS(.flags = FERRY_SEND_NUMBERED, .version = 1, .part = 0, .parts = 2),
        SEND_OPTIONS(.flags = FERRY_SEND_NUMBERED, .version = 1, .part = 1, .parts = 3),
        SEND_OPTIONS(.flags = FERRY_SEND_NUMBERED, .version = 1, .part = 2, .parts = 2),
        SEND_OPTIONS(.part = 1, .parts = 2),
    };
    ferry_message *draft = pattern_draft(route.producer, SMALL, 9);
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_fails(ferry_post(route.sender, draft, wrong[i], NULL, SOON, NULL), EINVAL);
    ferry_release(draft, NULL);
    publish_part(route.producer, route.sender, 1, 1, 2);
    expect_parts(route.receiver, 1, 2);
    route_delete(&route);
}

static void publish_half_and_hang(void *argument)
{
    const struct route *route = argument;
    ferry_client *client = client_of(route->source, "victim");
    publish_part(client, sender_of(client, route->channel, NULL), 2, 0, 2);
    child_report_and_hang();
}

static void a_dead_publishers_unfinished_version_is_dropped(void **state)
{
    struct route route = route_open(state, "topic/weights", NULL);
    publish_part(route.producer, route.sender, 1, 0, 2);
    publish_part(route.producer, route.sender, 1, 1, 2);
    pid_t victim = child_start(publish_half_and_hang, &route);
    child_await(victim);
    assert_int_equal(route_stat(&route, "senders"), 2);
    child_kill(victim);
    wait_until(route_stat(&route, "senders") == 1);
    overwrite_free_memory(route.source);
    expect_parts(route.receiver, 1, 2);

    /* Were the dead part still there, this would complete the version. */
    publish_part(route.producer, route.sender, 2, 1, 2);
    assert_nothing_comes(route.receiver);
    publish_part(route.producer, route.sender, 2, 0, 2);
    expect_parts(route.receiver, 2, 2);
    route_delete(&route);
}

static void a_rank_that_has_published_its_part_may_leave(void **state)
{
    struct route route = route_open(state, "topic/weights", NULL);
    ferry_client *rank = client_of(route.source, "rank");
    publish_part(rank, sender_of(rank, route.channel, NULL), 1, 0, 2);
    ferry_disconnect(rank);
    wait_until(route_stat(&route, "senders") == 1);
    publish_part(route.producer, route.sender, 1, 1, 2);
    expect_parts(route.receiver, 1, 2);
    route_delete(&route);
}

static void a_slow_subscriber_skips_and_holds_up_nobody(void **state)
{
    struct route route = route_open(state, "topic/weights", NULL);
    ferry_receiver *slow = receiver_of(route.consumer, route.channel, NULL);
    pid_t stopped = start_victim(&route);
    process_pause(stopped);
    for (uint64_t version = 1; version <= 40; version++) {
        assert_ok(try_publish(&route, 4 * MiB, version, SOON));
        assert_int_equal(consume_pattern(route.receiver), version);
    }
    assert_int_equal(consume_pattern(slow), 40);
    process_resume(stopped);
    child_await(stopped);
    child_kill(stopped);
    route_delete(&route);
}

static void a_subscriber_to_all_versions_holds_up_the_publisher_by_name(void **state)
{
    struct route route = route_open(state, "topic/weights", ALL_VERSIONS);
    publish(&route, 1);
    publish(&route, 2);
    uint64_t next = 3;
    int status;
    while ((status = try_publish(&route, LARGE, next, ferry_deadline(0.3))) == 0 ||
           is_unanswered(status)) {
        next += status == 0;
        assert_true(next < 6);
    }
    assert_fails(status, ETIMEDOUT);
    assert_error_mentions("consumer");
    json_t *stats = broker_stats(route.home);
    char *entry = json_dumps(stats_entry(stats, "channels", route.name), 0);
    assert_contains(entry, "consumer");
    free(entry);
    json_decref(stats);

    for (uint64_t version = 1; version < 20; version++) {
        assert_int_equal(consume_pattern(route.receiver), version);
        publish(&route, next++);
    }
    ferry_receiver_close(route.receiver);
    for (unsigned i = 0; i < 5; i++)
        publish(&route, next++);
    route_delete(&route);
}

static void a_publisher_can_wait_for_its_readers(void **state)
{
    struct route route = route_open(state, "topic/weights", NULL);
    ferry_ticket *ticket = route_post(&route, LARGE, 1, NULL);
    ferry_message *held = receive(route.receiver);
    assert_fails(ferry_await_readers(ticket, 1, BRIEFLY), ETIMEDOUT);
    ferry_release(held, NULL);
    assert_ok(ferry_await_readers(ticket, 1, SOON));
    assert_fails(ferry_await_readers(ticket, 3, BRIEFLY), ETIMEDOUT);
    consume_pattern(receiver_of(route.consumer, route.channel, NULL));
    consume_pattern(receiver_of(route.producer, route.channel, NULL));
    assert_ok(ferry_await_readers(ticket, 3, SOON));

    route_send(&route, LARGE, 2);
    assert_fails(ferry_await_readers(ticket, 4, SOON), ENOMSG);
    ferry_ticket_release(ticket);
    route_delete(&route);
}

static void subscribers_share_one_copy_until_the_last_lets_go(void **state)
{
    enum { SUBSCRIBERS = 6 };
    struct route route = route_open(state, "topic/weights", NULL);
    assert_ok(try_publish(&route, 16 * MiB, 1, SOON));
    ferry_message *views[SUBSCRIBERS];
    for (unsigned i = 0; i < SUBSCRIBERS; i++) {
        ferry_client *client = client_of(route.sink, "subscriber");
        views[i] = receive(receiver_of(client, route.channel, NULL));
        ferry_disconnect(client);
    }
    assert_in_range(used_bytes(route.sink), 16 * MiB, 31 * MiB);
    publish(&route, 2);
    for (unsigned i = 1; i < SUBSCRIBERS; i++)
        ferry_release(views[i], NULL);
    assert_int_equal(consume_pattern(route.receiver), 2);
    overwrite_free_memory(route.sink);
    assert_int_equal(pattern_seed(views[0]), 1);
    ferry_release(views[0], NULL);
    wait_until(used_bytes(route.sink) < 16 * MiB);
    route_delete(&route);
}

static void a_version_that_cannot_fit_beside_the_retained_one_fails_at_once(void **state)
{
    struct route route = route_open(state, "topic/weights", NULL);
    assert_ok(try_publish(&route, 40 * MiB, 1, SOON));
    assert_ok(ferry_flush(route.sender, SOON));
    int64_t shape = 40 * MiB;
    ferry_tensor tensor = {.name = "next", .dtype = FERRY_UINT8, .ndim = 1, .shape = &shape};
    ferry_layout layout = {.size = sizeof layout, .tensors = &tensor, .count = 1};
    ferry_message *draft;
    assert_fails(ferry_draft(route.producer, &layout, SOON, &draft), EMSGSIZE);
    assert_error_mentions("topic/weights");
    route_delete(&route);
}

static void a_lazy_subscriber_gets_the_skeleton_and_where_its_shard_lies(void **state)
{
    struct route route = route_open(state, "topic/weights", CHANNEL_OPTIONS(.flags = FERRY_LAZY));
    const int64_t shape[] = {1024, 4096}, whole[] = {4096, 4096}, offset[] = {2048, 0};
    ferry_tensor shard = {.name = "w",
                          .dtype = FERRY_UINT8,
                          .ndim = 2,
                          .shape = shape,
                          .global_shape = whole,
                          .global_offset = offset};
    ferry_layout layout = {.size = sizeof layout, .tensors = &shard, .count = 1};
    ferry_message *draft;
    assert_ok(ferry_draft(route.producer, &layout, SOON, &draft));
    assert_ok(ferry_send(route.sender, draft, NULL, SOON));
    ferry_release(draft, NULL);

    ferry_message *message = receive(route.receiver);
    const ferry_tensor *seen = ferry_find(message, "w");
    assert_memory_equal(seen->global_shape, whole, sizeof whole);
    assert_memory_equal(seen->global_offset, offset, sizeof offset);
    bool is_remote = route.source != route.sink;
    assert_int_equal(seen->data == NULL, is_remote);
    assert_int_equal((info_of(message).flags & FERRY_IS_PARTIAL) != 0, is_remote);
    assert_int_equal(used_bytes(route.sink) < 4 * MiB, is_remote);
    ferry_release(message, NULL);
    route_delete(&route);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        PLACED_TESTS(versions_are_numbered_by_the_topic_or_the_publisher),
        PLACED_TESTS(a_late_joiner_gets_the_newest_version_after_its_publisher_has_gone),
        PLACED_TESTS(several_versions_can_be_retained),
        PLACED_TESTS(with_nothing_retained_only_present_subscribers_get_a_version),
        PLACED_TESTS(a_retained_loan_comes_back_when_it_is_superseded),
        PLACED_TESTS(a_version_appears_only_when_all_its_parts_are_in),
        PLACED_TESTS(parts_that_contradict_each_other_are_refused),
        PLACED_TESTS(a_dead_publishers_unfinished_version_is_dropped),
        PLACED_TESTS(a_rank_that_has_published_its_part_may_leave),
        PLACED_TESTS(a_slow_subscriber_skips_and_holds_up_nobody),
        PLACED_TESTS(a_subscriber_to_all_versions_holds_up_the_publisher_by_name),
        PLACED_TESTS(a_publisher_can_wait_for_its_readers),
        PLACED_TESTS(subscribers_share_one_copy_until_the_last_lets_go),
        PLACED_TESTS(a_version_that_cannot_fit_beside_the_retained_one_fails_at_once),
        PLACED_TESTS(a_lazy_subscriber_gets_the_skeleton_and_where_its_shard_lies),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
