/* tests/system/reply_test.c: requests on mailboxes and queues get their own reply, or an error. */
#include "tests/system/route.h"

static ferry_ticket *request(const struct route *route, size_t bytes, uint64_t seed)
{
    return route_post(route, bytes, seed, SEND_OPTIONS(.flags = FERRY_SEND_REQUEST));
}

static void answer(const struct route *route, ferry_message *message, size_t bytes)
{
    assert_true(info_of(message).flags & FERRY_IS_REQUEST);
    ferry_message *reply = pattern_draft(route->consumer, bytes, pattern_seed(message) + 1000);
    assert_ok(ferry_reply(message, reply, NULL, SOON));
    ferry_release(reply, NULL);
    ferry_release(message, NULL);
}

static void expect_answer(ferry_ticket *ticket, uint64_t seed)
{
    ferry_message *reply;
    assert_ok(ferry_await_reply(ticket, SOON, &reply));
    ferry_ticket_release(ticket);
    assert_int_equal(pattern_seed(reply), seed + 1000);
    ferry_release(reply, NULL);
}

static void expect_failure(ferry_ticket *ticket, int code)
{
    ferry_message *reply;
    assert_fails(ferry_await_reply(ticket, SOON, &reply), code);
    ferry_ticket_release(ticket);
}

static void check_replies_in_any_order(void **state, const char *name)
{
    enum { IN_FLIGHT = 101 };
    struct route route = route_open(state, name, NULL);
    ferry_ticket *tickets[IN_FLIGHT];
    ferry_message *requests[IN_FLIGHT];
    for (uint64_t i = 0; i < IN_FLIGHT; i++)
        tickets[i] = request(&route, i % 5 ? SMALL : LARGE, i);
    for (uint64_t i = 0; i < IN_FLIGHT; i++)
        requests[i] = receive(route.receiver);
    assert_fails(ferry_await_reply(tickets[0], BRIEFLY, &(ferry_message *){NULL}), ETIMEDOUT);
    for (uint64_t i = 0; i < IN_FLIGHT; i++)
        answer(&route, requests[i * 37 % IN_FLIGHT], i % 3 ? SMALL : LARGE);
    for (uint64_t i = 0; i < IN_FLIGHT; i++)
        expect_answer(tickets[i * 11 % IN_FLIGHT], i * 11 % IN_FLIGHT);
    assert_nothing_comes(route.receiver);
    route_close(&route);
}

static void a_mailbox_replies_in_any_order(void **state)
{
    check_replies_in_any_order(state, "mailbox/server");
}

static void a_queue_replies_in_any_order(void **state)
{
    check_replies_in_any_order(state, "queue/server");
}

static void a_requester_learns_that_the_owner_died(void **state)
{
    struct route route = route_plan(state, "mailbox/server", NULL);
    pid_t server = start_victim(&route);
    route.sender = sender_of(route.producer, route.channel, NULL);
    ferry_ticket *taken = request(&route, LARGE, 1), *waiting = request(&route, SMALL, 2);
    child_await(server);
    child_kill(server);
    expect_failure(taken, EPIPE);
    expect_failure(waiting, EPIPE);
    route_close(&route);
}

static void another_worker_answers_for_one_that_died(void **state)
{
    struct route route = route_open(state, "queue/server", NULL);
    pid_t worker = start_victim(&route);
    ferry_ticket *ticket = request(&route, LARGE, 1);
    child_await(worker);
    child_kill(worker);
    answer(&route, receive(route.receiver), LARGE);
    expect_answer(ticket, 1);
    route_close(&route);
}

static void a_requester_learns_that_the_only_worker_died(void **state)
{
    struct route route = route_plan(state, "queue/server", NULL);
    pid_t worker = start_victim(&route);
    route.sender = sender_of(route.producer, route.channel, NULL);
    ferry_ticket *ticket = request(&route, LARGE, 1);
    child_await(worker);
    child_kill(worker);
    ferry_message *reply;
    for (int tries = 0; tries == 0 || !strstr(ferry_last_error(), "has died"); tries++) {
        assert_true(tries < 3000);
        assert_fails(ferry_await_reply(ticket, ferry_deadline(0.01), &reply), ETIMEDOUT);
    }
    route.receiver = receiver_of(route.consumer, route.channel, NULL);
    answer(&route, receive(route.receiver), LARGE);
    expect_answer(ticket, 1);
    route_close(&route);
}

static void check_declined_and_abandoned_requests(void **state, const char *name)
{
    struct route route = route_open(state, name, NULL);
    ferry_ticket *declined = request(&route, SMALL, 1);
    consume_pattern(route.receiver);
    expect_failure(declined, ENOMSG);

    ferry_ticket_release(request(&route, SMALL, 2));
    ferry_ticket *wanted = request(&route, SMALL, 3);
    answer(&route, receive(route.receiver), LARGE);
    answer(&route, receive(route.receiver), LARGE);
    expect_answer(wanted, 3);

    route_send(&route, SMALL, 4);
    ferry_message *plain = receive(route.receiver), *reply = pattern_draft(route.consumer, 1, 0);
    assert_false(info_of(plain).flags & FERRY_IS_REQUEST);
    assert_fails(ferry_reply(plain, reply, NULL, SOON), EINVAL);
    assert_ok(ferry_settle(plain, FERRY_ACKNOWLEDGE));
    ferry_release(plain, NULL);
    ferry_release(reply, NULL);
    route_close(&route);
}

static void a_mailbox_request_can_be_declined_or_abandoned(void **state)
{
    check_declined_and_abandoned_requests(state, "mailbox/server");
}

static void a_queue_request_can_be_declined_or_abandoned(void **state)
{
    check_declined_and_abandoned_requests(state, "queue/server");
}

static void request_and_hang(void *argument)
{
    struct route route = *(const struct route *)argument;
    route.producer = client_of(route.source, "victim");
    route.sender = sender_of(route.producer, route.channel, NULL);
    request(&route, LARGE, 1);
    request(&route, SMALL, 2);
    child_report_and_hang();
}

static void check_requester_death(void **state, const char *name)
{
    struct route route = route_open(state, name, NULL);
    pid_t requester = child_start(request_and_hang, &route);
    child_await(requester);
    answer(&route, receive(route.receiver), LARGE);
    ferry_message *orphan = receive(route.receiver);
    child_kill(requester);
    wait_until(stat_of(route.source, "clients", "victim", "pid") < 0);

    ferry_message *reply = pattern_draft(route.consumer, LARGE, 0);
    int status = ferry_reply(orphan, reply, NULL, SOON);
    assert_true(status == 0 || status == -EPIPE);
    if (status < 0)
        assert_ok(ferry_settle(orphan, FERRY_ACKNOWLEDGE));
    assert_ok(ferry_reclaim(reply, SOON));
    ferry_release(reply, NULL);
    ferry_release(orphan, NULL);
    route_close(&route);
}

static void replies_to_a_dead_mailbox_requester_leak_nothing(void **state)
{
    check_requester_death(state, "mailbox/server");
}

static void replies_to_a_dead_queue_requester_leak_nothing(void **state)
{
    check_requester_death(state, "queue/server");
}

static void a_reply_outlives_its_server(void **state)
{
    struct route route = route_open(state, "mailbox/server", NULL);
    ferry_ticket *ticket = request(&route, SMALL, 1);
    answer(&route, receive(route.receiver), LARGE);
    ferry_disconnect(route.consumer);
    route.consumer = NULL;
    overwrite_free_memory(route.sink);
    expect_answer(ticket, 1);
    route_close(&route);
}

static void a_requester_learns_that_the_servers_broker_died(void **state)
{
    struct route route = route_open(state, "mailbox/server", NULL);
    ferry_ticket *ticket = request(&route, LARGE, 1);
    ferry_message *held = receive(route.receiver), *reply;
    broker_kill(route.sink);
    int status = ferry_await_reply(ticket, SOON, &reply);
    assert_fails(status, route.sink == route.home ? EHOSTDOWN : EPIPE);
    ferry_ticket_release(ticket);
    ferry_release(held, NULL);
    route_close(&route);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        PLACED_TESTS(a_mailbox_replies_in_any_order),
        PLACED_TESTS(a_queue_replies_in_any_order),
        PLACED_TESTS(a_requester_learns_that_the_owner_died),
        PLACED_TESTS(another_worker_answers_for_one_that_died),
        TEST_PLACED(a_requester_learns_that_the_only_worker_died, PLACED_TOGETHER),
        TEST_PLACED(a_requester_learns_that_the_only_worker_died, PLACED_APART),
        PLACED_TESTS(a_mailbox_request_can_be_declined_or_abandoned),
        PLACED_TESTS(a_queue_request_can_be_declined_or_abandoned),
        PLACED_TESTS(replies_to_a_dead_mailbox_requester_leak_nothing),
        PLACED_TESTS(replies_to_a_dead_queue_requester_leak_nothing),
        PLACED_TESTS(a_reply_outlives_its_server),
        TEST_PLACED(a_requester_learns_that_the_servers_broker_died, PLACED_REMOTE_SENDER),
        TEST_PLACED(a_requester_learns_that_the_servers_broker_died, PLACED_APART),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
