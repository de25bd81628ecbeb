/* tests/gpu/remote_test.c: GPU tensors between brokers whose fabric cannot reach GPU memory. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/gpu/support.h"

static struct broker *brokers;
static ferry_client *source, *sink;

static void begin(void)
{
    brokers = cluster_start(2, &with_gpu_pool);
    source = client_of(&brokers[0], "source");
    sink = client_of(&brokers[1], "sink");
    gpu_start();
}

static int64_t staged_bytes(int at)
{
    return stat_of(&brokers[at], "peers", brokers[!at].name, "staged_bytes");
}

static void every_pair_of_pools_is_staged_and_shown_as_such(void **state)
{
    (void)state;
    static const size_t sizes[] = {1, 5000, 2 * MiB + 1, 70 * MiB};
    begin();
    for (int pair = 0; pair < 4; pair++) {
        ferry_device from = pair / 2, to = pair % 2;
        char name[16];
        snprintf(name, sizeof name, "queue/%d", pair);
        const char *channel = channel_at(name, &brokers[pair % 2]);
        ferry_sender *sender = sender_of(source, channel, NULL);
        ferry_receiver *receiver =
            receiver_of(sink, channel, CHANNEL_OPTIONS(.flags = FERRY_LAND, .device = to));
        int64_t before[2] = {staged_bytes(0), staged_bytes(1)};
        for (size_t i = 0; i < COUNT_OF(sizes); i++)
            send_on(source, sender, from, sizes[i], i + 1);
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            ferry_message *message = receive(receiver);
            assert_int_equal(payload_of(message)->device, to);
            assert_true(payload_matches(message, i + 1));
            assert_ok(ferry_settle(message, FERRY_ACKNOWLEDGE));
            ferry_release(message, NULL);
        }
        assert_int_equal(staged_bytes(0) - before[0] >= (int64_t)(70 * MiB), from != FERRY_HOST);
        assert_int_equal(staged_bytes(1) - before[1] >= (int64_t)(70 * MiB), from || to);
    }
    json_t *stats = broker_stats(&brokers[1]);
    assert_non_null(stats_entry(stats, "fallbacks", "gpu_staging"));
    json_decref(stats);
    ferry_disconnect(source);
    ferry_disconnect(sink);
    assert_all_memory_returns();
}

static void many_tensors_on_both_devices_keep_their_places(void **state)
{
    (void)state;
    enum { COUNT = 1500 };
    static ferry_tensor tensors[COUNT];
    static int64_t sizes[COUNT];
    static char names[COUNT][8];
    begin();
    for (int i = 0; i < COUNT; i++) {
        snprintf(names[i], sizeof names[i], "%d", i);
        sizes[i] = 1 + i * 7919 % (i % 100 ? 3000 : 3000000);
        tensors[i] = (ferry_tensor){.name = names[i], .shape = &sizes[i], .ndim = 1};
        tensors[i].dtype = FERRY_UINT8;
        tensors[i].device = i % 5 ? GPU0 : FERRY_HOST;
    }
    ferry_layout layout = {.size = sizeof layout, .tensors = tensors, .count = COUNT};
    ferry_message *draft;
    assert_ok(ferry_draft(source, &layout, SOON, &draft));
    for (size_t i = 0; i < COUNT; i++)
        tensors[i].data = pattern_on(tensors[i].device = FERRY_HOST, (size_t)sizes[i], i);
    assert_ok(ferry_fill(draft, tensors, COUNT, NULL));
    ferry_receiver *receiver = receiver_of(sink, "mailbox/m", NULL);
    assert_ok(ferry_send(sender_of(source, "mailbox/m@b1", NULL), draft, NULL, SOON));

    const ferry_tensor *found = payload_of(receive(receiver));
    for (size_t i = 0; i < COUNT; i++) {
        assert_int_equal(found[i].device, i % 5 ? GPU0 : FERRY_HOST);
        assert_true(memory_matches(found[i].device, found[i].data, found[i].bytes, i));
    }
}

static void a_host_without_a_gpu_pool_gets_host_tensors(void **state)
{
    (void)state;
    brokers = cluster_start(2, NULL);
    broker_stop(&brokers[0]);
    FILE *config = fopen(brokers[0].config, "a");
    fprintf(config, "%sgpudirect = no\n", with_gpu_pool.ini);
    fclose(config);
    broker_restart(&brokers[0]);
    char *log = broker_log(&brokers[0]);
    assert_non_null(strstr(log, "it has gpudirect = no"));
    free(log);
    gpu_start();
    source = client_of(&brokers[0], "source");
    ferry_receiver *receiver = receiver_of(client_of(&brokers[1], "sink"), "mailbox/m", NULL);
    send_on(source, sender_of(source, "mailbox/m@b1", NULL), GPU0, 9 * MiB, 1);
    ferry_message *message = receive(receiver);
    assert_int_equal(payload_of(message)->device, FERRY_HOST);
    assert_true(payload_matches(message, 1));
}

static void a_lazy_read_goes_from_one_gpu_to_another(void **state)
{
    (void)state;
    begin();
    size_t bytes = 150 * MiB;
    void *target = memory_on(GPU0, bytes);
    ferry_receiver *receiver =
        receiver_of(sink, "topic/t@b0", CHANNEL_OPTIONS(.flags = FERRY_LAZY));
    send_on(source, sender_of(source, "topic/t", NULL), GPU0, bytes, 1);
    ferry_message *message = receive(receiver);
    assert_null(payload_of(message)->data);
    CUstream stream = stream_new();
    assert_ok(read_into(message, GPU0, target, stream));
    ferry_release(message, stream);
    assert_cuda(cuda.cuStreamSynchronize(stream));
    assert_true(memory_matches(GPU0, target, bytes, 1));
}

/* More often than there are slots to lose. */
static void kill_in_mid_transfer(int victim)
{
    brokers = cluster_start(2, &with_gpu_pool);
    gpu_start();
    for (uint64_t round = 1; round <= 4; round++) {
        source = client_of(&brokers[0], "source");
        sink = client_of(&brokers[1], "sink");
        char channel[24];
        snprintf(channel, sizeof channel, "mailbox/%d@b1", (int)round);
        ferry_receiver *receiver = receiver_of(sink, channel, CHANNEL_OPTIONS(.prefetch = 1));
        ferry_sender *sender = sender_of(source, channel, NULL);
        ferry_message *message, *draft = draft_on(source, GPU0, 400 * MiB);
        send_on(source, sender, GPU0, 40 * MiB, round);
        message = receive(receiver);
        assert_true(payload_matches(message, round));
        ferry_release(message, NULL);

        int64_t before = staged_bytes(1);
        assert_ok(ferry_send(sender, draft, NULL, SOON));
        ferry_release(draft, NULL);
        for (double began = seconds_now(); staged_bytes(1) == before;)
            assert_true(seconds_now() - began < PATIENCE_SECONDS);
        broker_kill(&brokers[victim]);
        ferry_disconnect(source);
        ferry_disconnect(sink);
        assert_all_memory_returns();
        broker_restart(&brokers[victim]);
    }
}

static void the_destination_goes_on_when_the_source_dies(void **state)
{
    (void)state;
    kill_in_mid_transfer(0);
}

static void the_source_goes_on_when_the_destination_dies(void **state)
{
    (void)state;
    kill_in_mid_transfer(1);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(every_pair_of_pools_is_staged_and_shown_as_such),
        SYSTEM_TEST(many_tensors_on_both_devices_keep_their_places),
        SYSTEM_TEST(a_host_without_a_gpu_pool_gets_host_tensors),
        SYSTEM_TEST(a_lazy_read_goes_from_one_gpu_to_another),
        SYSTEM_TEST(the_destination_goes_on_when_the_source_dies),
        SYSTEM_TEST(the_source_goes_on_when_the_destination_dies),
    };
    return gpu_run_tests(argc, argv, tests, COUNT_OF(tests));
}
