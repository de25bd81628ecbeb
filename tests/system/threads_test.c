/* tests/system/threads_test.c: what the header allows threads to do. It also runs under
 * ThreadSanitizer, with the library and the brokers built the same way. */
#include <pthread.h>
#include <unistd.h>

#include "tests/system/route.h"

enum { PAIRS = 3, MESSAGES = 400 };

struct pair {
    const struct route *route;
    char channel[64];
    ferry_receiver *receiver;
    int handover[2]; /* a pipe of received messages */
};

static void *produce(void *argument)
{
    const struct pair *pair = argument;
    ferry_client *client = pair->route->producer;
    ferry_sender *sender = sender_of(client, pair->channel, NULL);
    for (uint64_t seed = 0; seed < MESSAGES; seed++) {
        ferry_message *draft = pattern_draft(client, seed % 20 ? SMALL : LARGE, seed);
        assert_ok(ferry_send(sender, draft, NULL, SOON));
        if (seed % 10 == 0)
            assert_ok(ferry_reclaim(draft, SOON));
        ferry_release(draft, NULL);
        if (seed % 50 == 0)
            assert_ok(ferry_ping(client, NULL, SOON));
    }
    ferry_sender_close(sender);
    return NULL;
}

static void *take(void *argument)
{
    const struct pair *pair = argument;
    for (unsigned i = 0; i < MESSAGES; i++) {
        ferry_message *message = receive(pair->receiver);
        assert_int_equal(write(pair->handover[1], &message, sizeof message), sizeof message);
    }
    ferry_receiver_close(pair->receiver);
    return NULL;
}

static void *finish(void *argument)
{
    const struct pair *pair = argument;
    for (uint64_t seed = 0; seed < MESSAGES; seed++) {
        ferry_message *message;
        assert_int_equal(read(pair->handover[0], &message, sizeof message), sizeof message);
        assert_int_equal(pattern_seed(message), seed);
        assert_ok(ferry_settle(message, FERRY_ACKNOWLEDGE));
        ferry_release(message, NULL);
    }
    return NULL;
}

static void threads_share_a_client_and_release_each_others_messages(void **state)
{
    static const char *const names[PAIRS] = {"mailbox/a", "queue/b", "mailbox/c"};
    static void *(*const jobs[])(void *) = {produce, take, finish};
    struct route route = route_plan(state, "queue/unused", NULL);
    struct pair pairs[PAIRS];
    pthread_t threads[PAIRS][COUNT_OF(jobs)];
    for (unsigned i = 0; i < PAIRS; i++) {
        struct pair *pair = &pairs[i];
        pair->route = &route;
        snprintf(pair->channel, sizeof pair->channel, "%s", channel_at(names[i], route.home));
        pair->receiver = receiver_of(route.consumer, pair->channel, CHANNEL_OPTIONS(.prefetch = 8));
        assert_int_equal(pipe(pair->handover), 0);
        for (size_t j = 0; j < COUNT_OF(jobs); j++)
            assert_int_equal(pthread_create(&threads[i][j], NULL, jobs[j], pair), 0);
    }
    for (unsigned i = 0; i < PAIRS; i++) {
        for (size_t j = 0; j < COUNT_OF(jobs); j++)
            pthread_join(threads[i][j], NULL);
        close(pairs[i].handover[0]);
        close(pairs[i].handover[1]);
    }
    route_close(&route);
}

static void *allocate_in_turn(void *client)
{
    for (uint64_t seed = 0; seed < 30; seed++) {
        void *memory;
        assert_ok(ferry_alloc(client, 24 * MiB, FERRY_HOST, SOON, &memory));
        pattern_fill(memory, 4 * KiB, (uintptr_t)&memory + seed);
        assert_ok(ferry_ping(client, NULL, SOON));
        assert_true(pattern_matches(memory, 4 * KiB, (uintptr_t)&memory + seed));
        assert_ok(ferry_free(client, memory, NULL));
    }
    return NULL;
}

static void a_thread_that_waits_for_room_does_not_block_the_one_that_frees_it(void **state)
{
    struct route route = route_plan(state, "queue/unused", NULL);
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, allocate_in_turn, route.producer), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
    route_close(&route);
}

static void *wait_for_a_message(void *client)
{
    ferry_receiver *receiver;
    ferry_message *message;
    int status = ferry_receiver_open(client, "queue/empty", NULL, FERRY_FOREVER, &receiver);
    assert_fails(status ? status : ferry_recv(receiver, FERRY_FOREVER, &message), ECONNRESET);
    return NULL;
}

static void *wait_for_room(void *client)
{
    void *memory;
    assert_fails(ferry_alloc(client, 40 * MiB, FERRY_HOST, FERRY_FOREVER, &memory), ECONNRESET);
    return NULL;
}

static void a_brokers_death_wakes_every_thread(void **state)
{
    struct route route = route_plan(state, "queue/empty", NULL);
    void *memory;
    assert_ok(ferry_alloc(route.consumer, 40 * MiB, FERRY_HOST, SOON, &memory));
    pthread_t threads[6];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL,
                                        i % 2 ? wait_for_room : wait_for_a_message, route.producer),
                         0);
    wait_until(route_stat(&route, "receivers") == COUNT_OF(threads) / 2);
    broker_kill(route.home);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
    ferry_free(route.consumer, memory, NULL);
    route_close(&route);
}

int main(void)
{
    /* cmocka can recover from a failure only on the main thread. */
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    const struct CMUnitTest tests[] = {
        PLACED_TESTS(threads_share_a_client_and_release_each_others_messages),
        SYSTEM_TEST(a_thread_that_waits_for_room_does_not_block_the_one_that_frees_it),
        SYSTEM_TEST(a_brokers_death_wakes_every_thread),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
