/* tests/system/polling_test.c: receivers that look now and then, and never wait. */
#include "tests/system/route.h"

#define ROUNDS 50

static void give_up(ferry_receiver *receiver)
{
    ferry_disarm(&(ferry_wait_item){.handle = receiver, .kind = FERRY_WAIT_RECV}, 1);
}

static void assert_nothing_waits(ferry_receiver *receiver)
{
    ferry_message *message;
    assert_fails(ferry_recv(receiver, FERRY_NOW, &message), ETIMEDOUT);
}

/* Only a broker that has used up its grace excuses a try that finds nothing. */
static uint64_t try_pattern(ferry_receiver *receiver)
{
    ferry_message *message;
    int64_t grace = ferry_deadline(0) + FERRY_GRACE_NS;
    int code = ferry_recv(receiver, FERRY_NOW, &message);
    if (code == -ETIMEDOUT && ferry_deadline(0) >= grace)
        return consume_pattern(receiver);
    assert_ok(code);
    uint64_t seed = pattern_seed(message);
    assert_ok(ferry_settle(message, FERRY_ACKNOWLEDGE));
    ferry_release(message, NULL);
    return seed;
}

static void each_try_gets_an_answer_of_its_own(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    for (uint64_t seed = 0; seed < ROUNDS; seed++) {
        assert_nothing_waits(route.receiver);
        give_up(route.receiver);
        route_send(&route, SMALL, seed);
        assert_ok(ferry_flush(route.sender, SOON));
        assert_int_equal(try_pattern(route.receiver), seed);
    }

    /* A broker that has not run since the last answer cannot have given another. */
    assert_nothing_waits(route.receiver);
    process_pause(route.sink->pid);
    give_up(route.receiver);
    int64_t grace = ferry_deadline(0) + FERRY_GRACE_NS;
    assert_nothing_waits(route.receiver);
    assert_true(ferry_deadline(0) >= grace);
    process_resume(route.sink->pid);
    route_close(&route);
}

static void a_subscriber_that_polls_gets_the_latest_version(void **state)
{
    struct route route = route_open(state, "topic/weights", NULL);
    assert_nothing_waits(route.receiver);
    assert_ok(ferry_ping(route.consumer, route.home->name, SOON));
    for (uint64_t seed = 1; seed <= 3; seed++)
        route_send(&route, LARGE, seed);
    assert_ok(ferry_flush(route.sender, SOON));
    assert_int_equal(try_pattern(route.receiver), 3);
    route_delete(&route);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        PLACED_TESTS(each_try_gets_an_answer_of_its_own),
        PLACED_TESTS(a_subscriber_that_polls_gets_the_latest_version),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
