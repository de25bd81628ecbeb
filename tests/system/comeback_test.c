/* tests/system/comeback_test.c: senders and subscribers that leave and come again. */
#include "tests/system/route.h"

static void senders_that_come_one_after_another_are_heard_in_that_order(void **state)
{
    struct route route = route_plan(state, "mailbox/inbox", NULL);
    ferry_receiver *owner = receiver_of(route.consumer, route.channel, NULL);
    uint64_t sent = 0, received = 0;
    for (unsigned burst = 1; burst <= 5; burst++) {
        assert_nothing_comes(owner);
        for (unsigned i = 0; i < burst; i++) {
            ferry_client *client = client_of(route.source, "passer-by");
            send_pattern(client, sender_of(client, route.channel, NULL), SMALL, sent++);
            ferry_disconnect(client);
        }
        while (received < sent)
            assert_int_equal(consume_pattern(owner), received++);
    }
    route_close(&route);
}

static void a_sender_that_finishes_after_a_broken_link_ends_the_queue(void **state)
{
    (void)state;
    struct broker *brokers =
        cluster_start(2, &(struct broker_options){.ini = "[fabric]\npeer_timeout = 1s"});
    ferry_client *producer = client_of(&brokers[0], "producer");
    ferry_client *consumer = client_of(&brokers[1], "consumer");
    ferry_receiver *receiver = receiver_of(consumer, "queue/jobs", NULL);
    ferry_sender *sender = sender_of(producer, "queue/jobs@b1", NULL);
    process_pause(brokers[0].pid);
    wait_until(stat_of(&brokers[1], "channels", "queue/jobs", "senders") == 0);
    process_resume(brokers[0].pid);

    /* Until it is back, it counts as crashed. */
    assert_ok(ferry_finish(sender_of(consumer, "queue/jobs", NULL), SOON));
    assert_nothing_comes(receiver);
    wait_until(ferry_finish(sender, SOON) == 0);
    ferry_message *message;
    assert_fails(ferry_recv(receiver, SOON, &message), ENODATA);
    ferry_disconnect(producer);
    ferry_disconnect(consumer);
}

static void subscribers_that_start_again_relay_a_version_again(void **state)
{
    (void)state;
    enum { HOSTS = 3, BYTES = 2 * MiB };
    struct broker *brokers = cluster_start(1 + HOSTS, NULL);
    ferry_client *publisher = client_of(&brokers[0], "publisher"), *servers[HOSTS];
    send_pattern(publisher, sender_of(publisher, "topic/weights", NULL), BYTES, 1);
    for (int64_t start = 1; start <= 2; start++) {
        int64_t sent = 0;
        for (unsigned i = 0; i < HOSTS; i++) {
            servers[i] = client_of(&brokers[1 + i], "server");
            assert_int_equal(consume_pattern(receiver_of(servers[i], "topic/weights@b0", NULL)), 1);
        }
        for (unsigned i = 0; i < HOSTS; i++) {
            ferry_disconnect(servers[i]);
            sent += stat_of(&brokers[1 + i], "peers", "b0", "bytes_in");
        }
        assert_int_equal(sent / BYTES, start);
        wait_until(stat_of(&brokers[0], "channels", "topic/weights", "receivers") == 0);
    }
    assert_ok(ferry_delete(publisher, "topic/weights", SOON, NULL));
    ferry_disconnect(publisher);
    assert_all_memory_returns();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(senders_that_come_one_after_another_are_heard_in_that_order),
        SYSTEM_TEST(a_sender_that_finishes_after_a_broken_link_ends_the_queue),
        SYSTEM_TEST(subscribers_that_start_again_relay_a_version_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
