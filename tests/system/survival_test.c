/* tests/system/survival_test.c: a job outlasts dead brokers, stopped clients and a long life. */
#include <unistd.h>

#include "tests/system/route.h"

static void old_views_stay_readable_and_old_handles_fail_after_a_restart(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", NULL);
    ferry_sender *queue = sender_of(route.producer, "queue/jobs", NULL);
    ferry_message *loan = pattern_draft(route.producer, LARGE, 1);
    ferry_message *unsent = pattern_draft(route.producer, SMALL, 2), *message;
    ferry_ticket *ticket;
    void *block;
    assert_ok(ferry_post(route.sender, loan, SEND_OPTIONS(.flags = FERRY_SEND_REQUEST), NULL, SOON,
                         &ticket));
    assert_ok(ferry_alloc(route.producer, MiB, FERRY_HOST, SOON, &block));
    ferry_message *view = receive(route.receiver);

    broker_kill(route.home);
    broker_restart(route.home);
    overwrite_free_memory(route.home);
    assert_int_equal(pattern_seed(view), 1);
    assert_int_equal(pattern_seed(unsent), 2);

    ferry_receiver *receiver;
    char *json;
    assert_fails(ferry_recv(route.receiver, FERRY_FOREVER, &message), ECONNRESET);
    assert_error_mentions(route.home->socket);
    assert_fails(ferry_send(route.sender, unsent, NULL, FERRY_FOREVER), ECONNRESET);
    assert_fails(ferry_send(queue, unsent, NULL, FERRY_FOREVER), ECONNRESET);
    assert_fails(ferry_reclaim(loan, FERRY_FOREVER), ECONNRESET);
    assert_fails(ferry_await_reply(ticket, FERRY_FOREVER, &message), ECONNRESET);
    assert_fails(ferry_await_readers(ticket, 1, FERRY_FOREVER), ECONNRESET);
    assert_fails(ferry_finish(queue, FERRY_FOREVER), ECONNRESET);
    assert_fails(ferry_settle(view, FERRY_ACKNOWLEDGE), ECONNRESET);
    assert_fails(ferry_alloc(route.producer, 8, FERRY_HOST, FERRY_FOREVER, &(void *){NULL}),
                 ECONNRESET);
    assert_fails(ferry_receiver_open(route.consumer, "queue/jobs", NULL, FERRY_FOREVER, &receiver),
                 ECONNRESET);
    assert_fails(ferry_stats(route.producer, NULL, FERRY_FOREVER, &json), ECONNRESET);
    assert_int_equal(
        ferry_wait(&(ferry_wait_item){.handle = route.receiver, .kind = FERRY_WAIT_RECV}, 1,
                   FERRY_FOREVER),
        1);

    /* A draft belongs to the pool that it was made in. */
    ferry_client *fresh = client_of(route.home, "fresh");
    assert_fails(ferry_send(sender_of(fresh, "queue/jobs", NULL), unsent, NULL, SOON), EINVAL);
    ferry_disconnect(fresh);

    ferry_free(route.producer, block, NULL);
    ferry_ticket_release(ticket);
    ferry_release(loan, NULL);
    ferry_release(unsent, NULL);
    route_close(&route);
    assert_int_equal(pattern_seed(view), 1);
    ferry_release(view, NULL);
}

/* docs/reliability.md shows this function. */
static int receive_across_restarts(ferry_client **client, ferry_receiver **receiver,
                                   int64_t deadline, ferry_message **message)
{
    int status = *receiver ? ferry_recv(*receiver, deadline, message) : -ECONNRESET;
    while (status == -ECONNRESET || status == -ECONNREFUSED || status == -ENOENT) {
        ferry_disconnect(*client); /* messages that are still held stay readable */
        *client = NULL;
        *receiver = NULL;
        if ((status = ferry_connect(NULL, deadline, client)) == 0 &&
            (status = ferry_receiver_open(*client, "queue/jobs", NULL, deadline, receiver)) == 0)
            status = ferry_recv(*receiver, deadline, message);
        if (status == 0 || ferry_deadline(0) >= deadline)
            break;
        usleep(50000);
    }
    return status;
}

enum { RESTARTS = 4 };

static void keep_receiving(void *argument)
{
    setenv("FERRY_SOCKET", ((const struct broker *)argument)->socket, 1);
    ferry_client *client = NULL;
    ferry_receiver *receiver = NULL;
    ferry_message *messages[RESTARTS];
    for (unsigned i = 0; i < RESTARTS; i++) {
        assert_ok(receive_across_restarts(&client, &receiver, SOON, &messages[i]));
        child_report();
    }
    for (unsigned i = 0; i < RESTARTS; i++)
        assert_int_equal(pattern_seed(messages[i]), i);
}

static void a_job_reconnects_and_carries_on(void **state)
{
    (void)state;
    struct broker *broker = broker_start(NULL);
    pid_t job = child_start(keep_receiving, broker);
    for (unsigned i = 0; i < RESTARTS; i++) {
        ferry_client *client = client_of(broker, "producer");
        send_pattern(client, sender_of(client, "queue/jobs", NULL), LARGE, i);
        ferry_disconnect(client);
        child_await(job);
        if (i % 2)
            broker_stop(broker);
        else
            broker_kill(broker);
        broker_restart(broker);
    }
    child_join(job);
}

static void reconnecting_leaks_no_descriptor(void **state)
{
    (void)state;
    struct broker *broker = broker_start(NULL);
    unsigned before = process_descriptors(getpid());
    for (unsigned i = 0; i < 3; i++) {
        ferry_client *client = client_of(broker, "job");
        ferry_receiver *receiver = receiver_of(client, "mailbox/self", NULL);
        send_pattern(client, sender_of(client, "mailbox/self", NULL), SMALL, i);
        ferry_message *view = receive(receiver);
        broker_kill(broker);
        broker_restart(broker);
        ferry_disconnect(client);
        ferry_release(view, NULL);
    }
    assert_int_equal(process_descriptors(getpid()), before);
}

static void hold_through_a_pause(void *argument)
{
    const struct route *route = argument;
    ferry_client *client = client_of(route->sink, "sleeper");
    ferry_receiver *receiver = receiver_of(client, route->channel, NULL);
    ferry_message *own = pattern_draft(client, LARGE, 9), *view = receive(receiver), *next;
    child_report();
    assert_ok(ferry_recv(receiver, FERRY_FOREVER, &next));
    assert_int_equal(pattern_seed(view), 1);
    assert_int_equal(pattern_seed(own), 9);
    assert_int_equal(pattern_seed(next), 2);
    assert_ok(ferry_settle(view, FERRY_ACKNOWLEDGE));
    assert_ok(ferry_settle(next, FERRY_ACKNOWLEDGE));
}

static void a_stopped_client_is_not_evicted_and_its_tensors_are_intact(void **state)
{
    const char *chosen = getenv("FERRY_TEST_PAUSE_SECONDS");
    double seconds = chosen ? strtod(chosen, NULL) : is_long_form() ? 8 : 0.5;
    struct route route = route_plan(state, "queue/jobs", NULL);
    route.sender = sender_of(route.producer, route.channel, NULL);
    ferry_ticket *ticket = route_post(&route, LARGE, 1, NULL);
    pid_t sleeper = child_start(hold_through_a_pause, &route);
    child_await(sleeper);
    process_pause(sleeper);
    for (double began = seconds_now(); seconds_now() - began < seconds; sleep_seconds(seconds / 8))
        overwrite_free_memory(route.sink);
    assert_int_equal(stat_of(route.sink, "clients", "sleeper", "pid"), sleeper);
    assert_fails(ferry_await_readers(ticket, 1, FERRY_NOW), ETIMEDOUT);

    route_send(&route, LARGE, 2);
    process_resume(sleeper);
    child_join(sleeper);
    assert_ok(ferry_await_readers(ticket, 1, SOON));
    ferry_ticket_release(ticket);
    route_close(&route);
}

enum { KEPT = 40, WINDOW = 4 };

/* Pass on messages of 64 bytes to 4 MiB, a few at a time, and keep some small ones for good. */
static void churn(struct route *route, unsigned messages, ferry_message **kept, unsigned *random)
{
    ferry_message *window[WINDOW] = {0};
    for (unsigned i = 0; i < messages; i++) {
        bool is_kept = i % (messages / (KEPT / 2)) == 0;
        int64_t bytes = INT64_C(64) << rand_r(random) % (is_kept ? 8 : 16);
        bytes += rand_r(random) % bytes;
        ferry_tensor tensor = {.name = "x", .dtype = FERRY_UINT8, .ndim = 1, .shape = &bytes};
        ferry_layout layout = {.size = sizeof layout, .tensors = &tensor, .count = 1};
        ferry_message *message;
        assert_ok(ferry_draft(route->producer, &layout, SOON, &message));
        assert_ok(ferry_send(route->sender, message, NULL, SOON));
        ferry_release(message, NULL);
        message = receive(route->receiver);
        assert_ok(ferry_settle(message, FERRY_ACKNOWLEDGE));

        ferry_message **place = is_kept ? kept++ : &window[rand_r(random) % WINDOW];
        ferry_release(*place, NULL);
        *place = message;
        if (i % 50 == 0) {
            ferry_client *visitor = client_of(route->source, "visitor");
            send_pattern(visitor, sender_of(visitor, route->channel, NULL), SMALL, i);
            ferry_disconnect(visitor);
            assert_int_equal(consume_pattern(route->receiver), i);
        }
    }
    for (unsigned i = 0; i < WINDOW; i++)
        ferry_release(window[i], NULL);
}

static void a_long_life_of_mixed_sizes_stays_flat_and_leaves_room(void **state)
{
    struct route route = route_plan(state, "queue/jobs", &(struct broker_options){"256MiB", NULL});
    route.receiver = receiver_of(route.consumer, route.channel, NULL);
    route.sender = sender_of(route.producer, route.channel, NULL);
    ferry_message *kept[KEPT] = {0};
    unsigned random = 1;
    churn(&route, 1000, kept, &random);
    uint64_t resident = process_resident_bytes(route.sink->pid);
    uint64_t others = process_resident_bytes(route.source->pid) + process_resident_bytes(getpid());
    /* The sender and the receiver each get one when they first sleep, which may be later. */
    unsigned descriptors = process_descriptors(route.sink->pid) + 2;
    unsigned own_descriptors = process_descriptors(getpid()) + 2;

    churn(&route, (is_long_form() ? 40000 : 10000) / (route.source == route.sink ? 1 : 5),
          kept + KEPT / 2, &random);
    wait_until(process_descriptors(route.sink->pid) <= descriptors);
    assert_true(process_descriptors(getpid()) <= own_descriptors);
#ifndef __SANITIZE_ADDRESS__ /* which holds on to freed memory */
    assert_in_range(process_resident_bytes(route.sink->pid), 0, resident + MiB);
    assert_in_range(process_resident_bytes(route.source->pid) + process_resident_bytes(getpid()), 0,
                    others + 2 * MiB);
#endif
    void *large;
    assert_true(resident > 0 && others > 0);
    assert_ok(ferry_alloc(route.consumer, 160 * MiB, FERRY_HOST, SOON, &large));
    assert_ok(ferry_free(route.consumer, large, NULL));
    for (unsigned i = 0; i < KEPT; i++)
        ferry_release(kept[i], NULL);
    route_close(&route);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(old_views_stay_readable_and_old_handles_fail_after_a_restart),
        SYSTEM_TEST(a_job_reconnects_and_carries_on),
        SYSTEM_TEST(reconnecting_leaks_no_descriptor),
        TEST_PLACED(a_stopped_client_is_not_evicted_and_its_tensors_are_intact, PLACED_APART),
        TEST_PLACED(a_long_life_of_mixed_sizes_stays_flat_and_leaves_room, PLACED_TOGETHER),
        TEST_PLACED(a_long_life_of_mixed_sizes_stays_flat_and_leaves_room, PLACED_REMOTE_SENDER),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
