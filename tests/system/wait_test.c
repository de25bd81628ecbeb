/* tests/system/wait_test.c: deadlines, waiting for several things, and sleeping when idle. */
#include <poll.h>
#include <signal.h>
#include <sys/time.h>
#include <unistd.h>

#include "tests/system/route.h"

typedef int wait_function(ferry_wait_item *items, size_t count, int64_t deadline);

/* ferry_wait(), as an event loop would do it. */
static int wait_by_poll(ferry_wait_item *items, size_t count, int64_t deadline)
{
    int ready;
    for (;;) {
        wait_until(!is_unanswered(ready = ferry_arm(items, count)));
        if (ready)
            return ready;
        struct pollfd fds[16];
        for (size_t i = 0; i < count; i++)
            fds[i] = (struct pollfd){.fd = items[i].fd, .events = POLLIN};
        int64_t left = deadline - ferry_deadline(0);
        if (left <= 0 || poll(fds, count, (int)(left / 1000000) + 1) == 0)
            return -ETIMEDOUT;
    }
}

/* Wait for the items from `first` on, of which only that one may be ready. */
static void expect_ready(wait_function *wait, ferry_wait_item *items, size_t first, size_t count)
{
    assert_int_equal(wait(items + first, count - first, SOON), 1);
    assert_true(items[first].ready);
    if (first + 1 < count)
        assert_fails(wait(items + first + 1, count - first - 1, BRIEFLY), ETIMEDOUT);
}

static void check_every_kind_of_wait(void **state, wait_function *wait)
{
    struct route route = route_open(state, "queue/full", CHANNEL_OPTIONS(.max_messages = 3));
    ferry_receiver *inbox = receiver_of(route.producer, channel_at("mailbox/in", route.home), NULL);
    ferry_message *loan = pattern_draft(route.producer, LARGE, 1);
    assert_ok(ferry_send(route.sender, loan, NULL, SOON));
    ferry_ticket *question =
        route_post(&route, SMALL, 2, SEND_OPTIONS(.flags = FERRY_SEND_REQUEST));
    ferry_ticket *followed = route_post(&route, SMALL, 3, NULL);

    const char *other = channel_at("queue/other", route.home);
    ferry_sender *blocked = sender_of(route.producer, other, CHANNEL_OPTIONS(.max_messages = 1));
    send_pattern(route.producer, blocked, SMALL, 4);
    ferry_message *extra = pattern_draft(route.producer, SMALL, 5);
    assert_fails(ferry_send(blocked, extra, NULL, BRIEFLY), ETIMEDOUT);

    ferry_wait_item items[] = {{.handle = inbox, .kind = FERRY_WAIT_RECV},
                               {.handle = loan, .kind = FERRY_WAIT_RECLAIM},
                               {.handle = question, .kind = FERRY_WAIT_REPLY},
                               {.handle = followed, .kind = FERRY_WAIT_READERS, .count = 1},
                               {.handle = blocked, .kind = FERRY_WAIT_SEND}};
    assert_fails(wait(items, COUNT_OF(items), BRIEFLY), ETIMEDOUT);

    ferry_sender *to_inbox = sender_of(route.consumer, channel_at("mailbox/in", route.home), NULL);
    send_pattern(route.consumer, to_inbox, LARGE, 6);
    expect_ready(wait, items, 0, COUNT_OF(items));
    ferry_message *message;
    assert_ok(ferry_recv(inbox, FERRY_NOW, &message));
    ferry_release(message, NULL);

    consume_pattern(route.receiver);
    expect_ready(wait, items, 1, COUNT_OF(items));
    assert_ok(ferry_reclaim(loan, FERRY_NOW));

    message = receive(route.receiver);
    ferry_message *reply = pattern_draft(route.consumer, LARGE, 7);
    assert_ok(ferry_reply(message, reply, NULL, SOON));
    ferry_release(message, NULL);
    ferry_release(reply, NULL);
    expect_ready(wait, items, 2, COUNT_OF(items));
    assert_ok(ferry_await_reply(question, FERRY_NOW, &reply));

    consume_pattern(route.receiver);
    expect_ready(wait, items, 3, COUNT_OF(items));
    assert_ok(ferry_await_readers(followed, 1, FERRY_NOW));

    ferry_receiver *drain =
        receiver_of(route.consumer, channel_at("queue/other", route.home), NULL);
    consume_pattern(drain);
    expect_ready(wait, items, 4, COUNT_OF(items));
    assert_ok(ferry_send(blocked, extra, NULL, SOON));
    assert_int_equal(wait(&(ferry_wait_item){.handle = blocked, .kind = FERRY_WAIT_FLUSH}, 1, SOON),
                     1);
    assert_int_equal(consume_pattern(drain), 5);

    ferry_release(reply, NULL);
    ferry_release(loan, NULL);
    ferry_release(extra, NULL);
    ferry_ticket_release(question);
    ferry_ticket_release(followed);
    route_close(&route);
}

static void one_thread_waits_for_every_kind_of_thing(void **state)
{
    check_every_kind_of_wait(state, ferry_wait);
}

static void poll_waits_for_every_kind_of_thing(void **state)
{
    check_every_kind_of_wait(state, wait_by_poll);
}

enum { INBOXES = 12, ROUNDS = 100 };

static const char *inbox_name(const struct route *route, unsigned index)
{
    char name[32];
    snprintf(name, sizeof name, "%s/%u", index % 2 ? "mailbox" : "queue", index);
    static char channel[64];
    snprintf(channel, sizeof channel, "%s", channel_at(name, route->home));
    return channel;
}

static void send_to_each_inbox_in_turn(void *argument)
{
    const struct route *route = argument;
    ferry_client *client = client_of(route->source, "scatterer");
    ferry_sender *senders[INBOXES];
    for (unsigned i = 0; i < INBOXES; i++)
        senders[i] = sender_of(client, inbox_name(route, i), NULL);
    for (unsigned i = 0; i < ROUNDS * INBOXES; i++) {
        ferry_message *loan = pattern_draft(client, 8, i);
        assert_ok(ferry_send(senders[i % INBOXES], loan, NULL, SOON));
        assert_ok(ferry_reclaim(loan, SOON));
        ferry_release(loan, NULL);
    }
    ferry_disconnect(client);
}

static void a_sleeper_is_woken_by_whichever_receiver_has_a_message(void **state)
{
    struct route route = route_plan(state, "queue/unused", NULL);
    ferry_wait_item items[INBOXES];
    for (unsigned i = 0; i < INBOXES; i++)
        items[i] =
            (ferry_wait_item){.handle = receiver_of(route.consumer, inbox_name(&route, i), NULL),
                              .kind = FERRY_WAIT_RECV};
    pid_t scatterer = child_start(send_to_each_inbox_in_turn, &route);
    for (unsigned left = ROUNDS * INBOXES; left;) {
        assert_true((left % 3 ? wait_by_poll : ferry_wait)(items, INBOXES, SOON) > 0);
        for (unsigned i = 0; i < INBOXES; i++)
            if (items[i].ready) {
                assert_int_equal(consume_pattern(items[i].handle) % INBOXES, i);
                left--;
            }
    }
    child_join(scatterer);
    route_close(&route);
}

static void trying_once_finds_a_message_that_waits(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    ferry_message *message;
    unsigned late_tries = 0;
    for (uint64_t seed = 0; seed < 3; seed++)
        route_send(&route, SMALL, seed);
    assert_ok(ferry_flush(route.sender, SOON));
    for (uint64_t seed = 0; seed < 3; seed++) {
        /* A try that has used up its grace says only that the machine is overloaded. */
        int status;
        int64_t grace_end;
        do {
            grace_end = ferry_deadline(0) + FERRY_GRACE_NS;
            status = ferry_recv(route.receiver, FERRY_NOW, &message);
        } while (status == -ETIMEDOUT && ferry_deadline(0) >= grace_end && late_tries++ < 80);
        assert_ok(status);
        assert_ok(ferry_settle(message, FERRY_ACKNOWLEDGE));
        ferry_release(message, NULL);
    }
    assert_fails(ferry_recv(route.receiver, FERRY_NOW, &message), ETIMEDOUT);
    route_close(&route);
}

static void one_who_gives_up_leaves_messages_and_room_to_others(void **state)
{
    struct route route = route_open(state, "queue/jobs", CHANNEL_OPTIONS(.max_messages = 1));
    const char *channel = channel_at("queue/jobs", route.home);
    ferry_receiver *idle_receiver = receiver_of(route.consumer, channel, NULL);
    ferry_sender *idle_sender = sender_of(route.producer, channel, NULL);
    ferry_message *draft = pattern_draft(route.producer, LARGE, 9), *message;

    assert_fails(ferry_recv(idle_receiver, FERRY_NOW, &message), ETIMEDOUT);
    ferry_disarm(&(ferry_wait_item){.handle = idle_receiver, .kind = FERRY_WAIT_RECV}, 1);
    assert_nothing_comes(route.receiver);
    route_send(&route, LARGE, 1);

    assert_fails(ferry_send(idle_sender, draft, NULL, FERRY_NOW), ETIMEDOUT);
    ferry_disarm(&(ferry_wait_item){.handle = idle_sender, .kind = FERRY_WAIT_SEND}, 1);
    assert_int_equal(consume_pattern(route.receiver), 1);
    route_send(&route, LARGE, 2);
    assert_int_equal(consume_pattern(route.receiver), 2);
    ferry_release(draft, NULL);
    route_close(&route);
}

static void every_call_returns_while_the_broker_is_stopped(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    ferry_message *draft = pattern_draft(route.producer, MiB, 1), *message;
    process_pause(route.home->pid);
    ferry_options options = {.size = sizeof options, .socket = route.home->socket};
    ferry_client *client;
    ferry_sender *sender;
    void *memory;
    char *json;
    assert_fails(ferry_connect(&options, BRIEFLY, &client), ETIMEDOUT);
    assert_fails(ferry_sender_open(route.producer, "queue/new", NULL, BRIEFLY, &sender), ETIMEDOUT);
    assert_fails(ferry_alloc(route.producer, 8 * MiB, FERRY_HOST, BRIEFLY, &memory), ETIMEDOUT);
    assert_fails(ferry_stats(route.producer, NULL, BRIEFLY, &json), ETIMEDOUT);
    assert_fails(ferry_send(route.sender, draft, NULL, BRIEFLY), ETIMEDOUT);
    assert_fails(ferry_recv(route.receiver, BRIEFLY, &message), ETIMEDOUT);
    process_resume(route.home->pid);

    /* What the broker now grants to the calls that gave up must find its way back. */
    assert_ok(ferry_ping(route.producer, NULL, SOON));
    assert_nothing_comes(route.receiver);
    ferry_release(draft, NULL);
    wait_until(ferry_ping(route.producer, NULL, SOON) == 0 && used_bytes(route.home) < 8 * MiB);
    wait_until(stat_of(route.home, "channels", "queue/new", "depth") < 0);
    route_close(&route);
}

static void do_nothing(int signal_number)
{
    (void)signal_number;
}

static void wait_through_signals(void *argument)
{
    const struct broker *broker = argument;
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = do_nothing}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL);
    assert_nothing_comes(receiver_of(client_of(broker, "steady"), "queue/empty", NULL));

    ferry_options options = {
        .size = sizeof options, .socket = broker->socket, .flags = FERRY_INTERRUPTIBLE};
    ferry_client *client;
    ferry_receiver *receiver;
    ferry_message *message;
    wait_until(ferry_connect(&options, SOON, &client) == 0);
    wait_until(ferry_receiver_open(client, "queue/empty", NULL, SOON, &receiver) == 0);
    assert_fails(ferry_recv(receiver, FERRY_FOREVER, &message), EINTR);
}

static void a_signal_ends_only_an_interruptible_wait(void **state)
{
    (void)state;
    child_join(child_start(wait_through_signals, broker_start(NULL)));
}

static void nobody_uses_a_core_while_nothing_happens(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    route_send(&route, LARGE, 1);
    consume_pattern(route.receiver);
    pid_t processes[] = {start_victim(&route), route.source->pid, route.home->pid, route.sink->pid};
    double before[COUNT_OF(processes)], seconds = is_long_form() ? 10 : 1;
    sleep_seconds(0.2);
    for (size_t i = 0; i < COUNT_OF(processes); i++)
        before[i] = process_cpu_seconds(processes[i]);
    sleep_seconds(seconds);
    for (size_t i = 0; i < COUNT_OF(processes); i++)
        assert_true(process_cpu_seconds(processes[i]) - before[i] < seconds / 100);
    child_kill(processes[0]);
    route_close(&route);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        PLACED_TESTS(one_thread_waits_for_every_kind_of_thing),
        PLACED_TESTS(poll_waits_for_every_kind_of_thing),
        PLACED_TESTS(a_sleeper_is_woken_by_whichever_receiver_has_a_message),
        PLACED_TESTS(trying_once_finds_a_message_that_waits),
        PLACED_TESTS(one_who_gives_up_leaves_messages_and_room_to_others),
        SYSTEM_TEST(every_call_returns_while_the_broker_is_stopped),
        SYSTEM_TEST(a_signal_ends_only_an_interruptible_wait),
        TEST_PLACED(nobody_uses_a_core_while_nothing_happens, PLACED_APART),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
