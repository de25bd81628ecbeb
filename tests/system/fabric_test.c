/* tests/system/fabric_test.c: one pass over all that crosses a link, with few broker starts, so
 * that it also suits the slow virtual machine in which verbs runs. */
#include <stdio.h>

#include "tests/system/harness.h"

static const struct broker_options roomy = {.pool_size = "192MiB"};

static void every_kind_of_channel_crosses_a_link(void **state)
{
    (void)state;
    static const char *const channels[] = {"mailbox/a", "queue/a", "topic/a"};
    static const size_t sizes[] = {1, 4 * KiB, 70 * KiB + 3, MiB + 1};
    struct broker *brokers = cluster_start(2, &roomy);
    ferry_client *near = client_of(&brokers[0], "near"), *far = client_of(&brokers[1], "far");
    uint64_t alone = process_resident_bytes(brokers[0].pid), seed = 0;
    for (size_t i = 0; i < 2 * COUNT_OF(channels); i++) {
        const char *channel = channel_at(channels[i / 2], &brokers[i % 2]);
        ferry_receiver *receiver = receiver_of(far, channel, NULL);
        ferry_sender *sender =
            sender_of(near, channel, CHANNEL_OPTIONS(.retain = FERRY_RETAIN_NONE));
        for (size_t s = 0; s < COUNT_OF(sizes); s++) {
            send_pattern(near, sender, sizes[s], ++seed);
            assert_int_equal(consume_pattern(receiver), seed);
        }
        if (i == 0) {
            print_message("the first link added %.1f MiB\n",
                          (double)(process_resident_bytes(brokers[0].pid) - alone) / MiB);
            send_pattern(near, sender, 64 * MiB, ++seed);
            assert_int_equal(consume_pattern(receiver), seed);
        }
        ferry_sender_close(sender);
        ferry_receiver_close(receiver);
    }
    assert_true(stat_of(&brokers[1], "peers", "b0", "bytes_in") > (int64_t)(64 * MiB));
    assert_true(stat_of(&brokers[0], "peers", "b1", "bytes_out") > (int64_t)(64 * MiB));
    ferry_disconnect(near);
    ferry_disconnect(far);
    assert_all_memory_returns();
}

static int receive_if_whole(ferry_receiver *receiver, int64_t deadline)
{
    ferry_message *message;
    int status = ferry_recv(receiver, deadline, &message);
    if (status == 0) {
        assert_int_equal(pattern_seed(message), 1);
        ferry_release(message, NULL);
    }
    return status;
}

static void a_peer_that_is_killed_in_a_transfer_and_restarted_starts_afresh(void **state)
{
    (void)state;
    struct broker *brokers = cluster_start(2, &roomy);
    ferry_client *sink = client_of(&brokers[1], "sink"), *source = client_of(&brokers[0], "source");
    ferry_receiver *receiver = receiver_of(sink, "mailbox/box@b0", CHANNEL_OPTIONS(.prefetch = 2));
    ferry_sender *sender = sender_of(source, "mailbox/box", NULL);
    send_pattern(source, sender, 64 * MiB, 1);
    wait_until(stat_of(&brokers[1], "peers", "b0", "bytes_in") > (int64_t)MiB);
    broker_kill(&brokers[0]);

    /* It may have won the race, and then comes before or after the report of the lost link. */
    int status = receive_if_whole(receiver, SOON);
    if (status == 0)
        status = receive_if_whole(receiver, SOON);
    assert_true(status == -EHOSTDOWN || status == -ENOLINK);
    assert_error_mentions("b0");
    wait_until((receive_if_whole(receiver, FERRY_NOW), used_bytes(&brokers[1]) < 32 * MiB));
    ferry_disconnect(source);

    broker_restart(&brokers[0]);
    source = client_of(&brokers[0], "source");
    /* The lost message may be reported apart from the lost link. */
    ferry_message *message;
    status = ferry_recv(receiver, BRIEFLY, &message);
    assert_fails(status == -ENOLINK ? ferry_recv(receiver, BRIEFLY, &message) : status, ETIMEDOUT);
    send_pattern(source, sender_of(source, "mailbox/box", NULL), 3 * MiB, 2);
    assert_int_equal(consume_pattern(receiver), 2);
    ferry_disconnect(source);
    ferry_disconnect(sink);
    assert_all_memory_returns();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(every_kind_of_channel_crosses_a_link),
        SYSTEM_TEST(a_peer_that_is_killed_in_a_transfer_and_restarted_starts_afresh),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
