/* tests/gpu/process_test.c: GPU tensors between processes, whatever they see and however they end.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/gpu/support.h"

#define BYTES (3 * MiB + 1)

static struct broker *broker;

static ferry_receiver *open_receiver(const char *channel, const ferry_channel_options *options)
{
    return receiver_of(client_of(broker, "receiver"), channel, options);
}

static void lend_twice(void *unused)
{
    (void)unused;
    gpu_start();
    ferry_client *client = client_of(broker, "lender");
    ferry_sender *sender = sender_of(client, "mailbox/m", NULL);
    ferry_message *draft = draft_on(client, GPU0, 100 * MiB);
    for (uint64_t seed = 1; seed <= 2; seed++) {
        memory_fill(GPU0, payload_of(draft)->data, 100 * MiB, seed);
        assert_ok(ferry_send(sender, draft, NULL, SOON));
        assert_ok(ferry_reclaim(draft, SOON));
    }
    child_report_and_hang();
}

static void a_pool_tensor_reaches_another_process_with_no_copy(void **state)
{
    (void)state;
    broker = broker_start(&with_gpu_pool);
    pid_t lender = child_start(lend_twice, NULL);
    gpu_start();
    ferry_receiver *receiver = open_receiver("mailbox/m", NULL);
    const void *places[2];
    for (uint64_t seed = 1; seed <= 2; seed++) {
        ferry_message *message = receive(receiver);
        assert_int_equal(payload_of(message)->device, GPU0);
        assert_true(payload_matches(message, seed));
        places[seed - 1] = payload_of(message)->data;
        ferry_release(message, NULL);
    }
    child_await(lender);
    assert_ptr_equal(places[0], places[1]);
    assert_int_equal(stat_of(broker, "clients", "lender", "copied_bytes"), 0);
    assert_int_equal(stat_of(broker, "clients", "receiver", "copied_bytes"), 0);
}

/* From ordinary device memory, and gone as soon as the library lets it. */
static void send_from_device_and_exit(void *unused)
{
    (void)unused;
    gpu_start();
    ferry_client *client = client_of(broker, "sender");
    ferry_sender *sender = sender_of(client, "queue/q", NULL);
    ferry_message *draft = draft_on(client, FERRY_HOST, 200 * MiB);
    assert_ok(fill_from(draft, GPU0, pattern_on(GPU0, 200 * MiB, 1), NULL));
    assert_ok(ferry_send(sender, draft, NULL, SOON));
    ferry_release(draft, NULL);
    assert_ok(ferry_flush(sender, SOON));
    ferry_disconnect(client);
}

static bool has_loaded_the_driver(void)
{
    char line[512];
    bool found = false;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        found |= strstr(line, "libcuda.so") != NULL;
    fclose(maps);
    return found;
}

static void host_tensors_alone_create_no_context(void **state)
{
    (void)state;
    broker = broker_start(&with_gpu_pool);
    child_join(child_start(send_from_device_and_exit, NULL));
    ferry_client *client = client_of(broker, "cpu");
    ferry_receiver *receiver = receiver_of(client, "queue/q", NULL);
    ferry_message *message = receive(receiver);
    assert_true(payload_matches(message, 1));

    ferry_message *draft = draft_on(client, FERRY_HOST, 200 * MiB);
    assert_ok(ferry_fill(draft, payload_of(message), 1, NULL));
    assert_ok(ferry_synchronize(draft, SOON));
    assert_ok(ferry_send(sender_of(client, "queue/back", NULL), draft, NULL, SOON));
    ferry_release(draft, NULL);
    ferry_release(message, NULL);
    assert_false(has_loaded_the_driver());

    uint64_t bytes;
    assert_ok(ferry_pool_size(client, GPU0, &bytes));
    assert_null(cuda_load());
    for (int device = 0, is_active; device < gpu_count; device++) {
        unsigned flags;
        assert_cuda(cuda.cuDevicePrimaryCtxGetState(device, &flags, &is_active));
        assert_false(is_active);
    }
}

static void send_one(void *channel)
{
    gpu_start();
    ferry_client *client = client_of(broker, "sender");
    ferry_sender *sender = sender_of(client, channel, NULL);
    send_on(client, sender, GPU0, BYTES, 1);
    assert_ok(ferry_flush(sender, SOON));
}

static void the_same_gpu_is_meant_under_another_number(void **state)
{
    (void)state;
    if (gpu_count < 2 || getenv("CUDA_VISIBLE_DEVICES"))
        skip();
    broker = broker_start(&with_gpu_pool);
    child_join(child_start(send_one, "queue/q"));
    setenv("CUDA_VISIBLE_DEVICES", "1,0", 1);
    gpu_start();
    ferry_client *client = client_of(broker, "renumbered");
    ferry_message *message = receive(receiver_of(client, "queue/q", NULL));
    assert_int_equal(payload_of(message)->device, FERRY_CUDA(1));
    assert_true(payload_matches(message, 1));
    uint64_t bytes;
    assert_ok(ferry_pool_size(client, FERRY_CUDA(1), &bytes));
    assert_fails(ferry_pool_size(client, FERRY_CUDA(0), &bytes), ENODEV);
}

static void receive_blind(void *unused)
{
    (void)unused;
    setenv("CUDA_VISIBLE_DEVICES", gpu_count > 1 ? "1" : "", 1);
    ferry_message *message;
    assert_fails(ferry_recv(open_receiver("queue/q", NULL), SOON, &message), ENODEV);
    assert_error_mentions("GPU");
}

static void a_receiver_that_cannot_see_the_gpu_is_told_and_loses_nothing(void **state)
{
    (void)state;
    broker = broker_start(&with_gpu_pool);
    child_join(child_start(send_one, "queue/q"));
    child_join(child_start(receive_blind, NULL));
    gpu_start();
    assert_true(payload_matches(receive(open_receiver("queue/q", NULL)), 1));
}

static void write_to_a_shared_view(void *unused)
{
    (void)unused;
    gpu_start();
    ferry_message *message = receive(open_receiver("topic/t", NULL));
    gate_open(gated_copy(NULL, payload_of(message)->data, pattern_on(GPU0, KiB, 2), KiB));
    assert_int_not_equal(cuda.cuStreamSynchronize(NULL), CUDA_SUCCESS);
}

static void no_receiver_can_change_what_another_sees(void **state)
{
    (void)state;
    broker = broker_start(&with_gpu_pool);
    child_join(child_start(send_one, "topic/t"));
    child_join(child_start(write_to_a_shared_view, NULL));
    gpu_start();
    ferry_message *mine = receive(open_receiver("topic/t", NULL));
    assert_ok(ferry_make_writable(mine, FERRY_WRITABLE_GPU, NULL, SOON));
    assert_ok(ferry_synchronize(mine, SOON));
    assert_true(payload_matches(mine, 1));
    memory_fill(GPU0, payload_of(mine)->data, BYTES, 3);
    assert_true(payload_matches(receive(open_receiver("topic/t", NULL)), 1));
}

static void a_receiver_chooses_where_a_message_lands(void **state)
{
    (void)state;
    broker = broker_start(&with_gpu_pool);
    gpu_start();
    ferry_client *client = client_of(broker, "sender");
    for (int pair = 0; pair < 4; pair++) {
        char channel[16];
        snprintf(channel, sizeof channel, "mailbox/%d", pair);
        ferry_device from = pair / 2, to = pair % 2;
        ferry_receiver *receiver =
            open_receiver(channel, CHANNEL_OPTIONS(.flags = FERRY_LAND, .device = to));
        send_on(client, sender_of(client, channel, NULL), from, BYTES, (uint64_t)pair + 1);
        ferry_message *message = receive(receiver);
        assert_int_equal(payload_of(message)->device, to);
        assert_true(payload_matches(message, (uint64_t)pair + 1));

        assert_ok(ferry_land(message, !to, NULL, SOON));
        assert_ok(ferry_synchronize(message, SOON));
        assert_int_equal(payload_of(message)->device, !to);
        assert_true(payload_matches(message, (uint64_t)pair + 1));
        ferry_release(message, NULL);
    }
}

static void hang_with_kernels_in_flight(void *unused)
{
    (void)unused;
    gpu_start();
    ferry_client *client = client_of(broker, "doomed");
    ferry_message *held = receive(receiver_of(client, "queue/in", NULL));
    ferry_message *draft = draft_on(client, GPU0, BYTES);
    gated_copy(NULL, payload_of(draft)->data, payload_of(held)->data, BYTES);
    assert_ok(ferry_send(sender_of(client, "queue/out", NULL), draft, NULL, SOON));
    child_report_and_hang();
}

static void a_process_killed_with_kernels_in_flight_harms_nobody(void **state)
{
    (void)state;
    broker = broker_start(&with_gpu_pool);
    pid_t doomed = child_start(hang_with_kernels_in_flight, NULL);
    gpu_start();
    ferry_client *client = client_of(broker, "survivor");
    ferry_sender *sender = sender_of(client, "queue/in", NULL);
    ferry_receiver *results = receiver_of(client, "queue/out", NULL);
    send_on(client, sender, GPU0, BYTES, 1);
    child_await(doomed);
    child_kill(doomed);

    ferry_message *message = receive(receiver_of(client, "queue/in", NULL)), *unfinished;
    assert_int_equal(info_of(message).deliveries, 2);
    assert_true(payload_matches(message, 1));
    assert_fails(ferry_recv(results, BRIEFLY, &unfinished), ETIMEDOUT);
    assert_ok(ferry_settle(message, FERRY_ACKNOWLEDGE));
    ferry_release(message, NULL);
    ferry_disconnect(client);
    assert_all_memory_returns();
}

static void crash_a_kernel(void *unused)
{
    (void)unused;
    gpu_start();
    ferry_client *client = client_of(broker, "crasher");
    ferry_sender *sender = sender_of(client, "queue/q", NULL);
    ferry_message *draft = draft_on(client, GPU0, KiB), *next = draft_on(client, FERRY_HOST, KiB);
    void *source = memory_on(GPU0, KiB);
    struct gate *gate = gated_copy(NULL, NULL, source, KiB);
    assert_ok(ferry_send(sender, draft, NULL, SOON));
    ferry_release(draft, NULL);
    gate_open(gate);
    assert_int_not_equal(cuda.cuStreamSynchronize(NULL), CUDA_SUCCESS);

    assert_fails(fill_from(next, GPU0, source, NULL), EIO);
    assert_error_mentions("illegal memory access");
    ferry_release(next, NULL);
    ferry_sender *other = sender_of(client, "queue/q", NULL);
    send_pattern(client, other, KiB, 2);
    assert_ok(ferry_flush(other, SOON));
    ferry_disconnect(client);
    child_report_and_hang();
}

static void what_a_crashed_kernel_was_writing_is_never_delivered(void **state)
{
    (void)state;
    broker = broker_start(&with_gpu_pool);
    child_await(child_start(crash_a_kernel, NULL));
    ferry_client *client = client_of(broker, "receiver");
    ferry_receiver *receiver = receiver_of(client, "queue/q", NULL);
    ferry_message *message;
    assert_int_equal(consume_pattern(receiver), 2);
    assert_fails(ferry_recv(receiver, BRIEFLY, &message), ETIMEDOUT);
    ferry_disconnect(client);
    assert_all_memory_returns();
}

static void a_view_outlives_the_broker(void **state)
{
    (void)state;
    broker = broker_start(&with_gpu_pool);
    child_join(child_start(send_one, "queue/q"));
    gpu_start();
    ferry_receiver *receiver = open_receiver("queue/q", NULL);
    ferry_message *message = receive(receiver), *next;
    broker_kill(broker);
    assert_fails(ferry_recv(receiver, SOON, &next), ECONNRESET);
    sleep_seconds(1.2); /* past a look at the mappings */
    assert_true(payload_matches(message, 1));
    ferry_release(message, NULL);
}

static struct haunt {
    struct gate gate;
    _Atomic bool is_over;
} * haunt;

static void hang_with_a_kernel_and_a_forked_child(void *unused)
{
    (void)unused;
    gpu_start();
    assert_cuda(cuda.cuMemHostRegister(haunt, sizeof *haunt, CU_MEMHOSTREGISTER_DEVICEMAP));
    ferry_client *client = client_of(broker, "doomed");
    int started[2];
    char nothing;
    assert_int_equal(pipe(started), 0);
    if (fork() == 0) {
        close(started[1]);
        for (double began = seconds_now();
             !haunt->is_over && seconds_now() - began < PATIENCE_SECONDS;)
            sleep_seconds(0.01);
        _exit(0);
    }
    close(started[1]);
    assert_int_equal(read(started[0], &nothing, 1), 0);
    ferry_message *draft = draft_on(client, GPU0, 10 * MiB);
    gated_copy_at(&haunt->gate, NULL, payload_of(draft)->data, pattern_on(GPU0, KiB, 2), KiB);
    child_report_and_hang();
}

static void a_killed_process_writes_no_more_though_its_forked_child_lives(void **state)
{
    (void)state;
    haunt = mmap(NULL, sizeof *haunt, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    broker = broker_start(&with_gpu_pool);
    pid_t doomed = child_start(hang_with_a_kernel_and_a_forked_child, NULL);
    gpu_start();
    child_await(doomed);
    child_kill(doomed);
    assert_all_memory_returns();

    ferry_message *heir = draft_on(client_of(broker, "heir"), GPU0, 10 * MiB);
    memory_fill(GPU0, payload_of(heir)->data, 10 * MiB, 1);
    gate_open(&haunt->gate);
    sleep_seconds(0.3);
    bool is_intact = payload_matches(heir, 1);
    haunt->is_over = true;
    assert_true(is_intact);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(a_pool_tensor_reaches_another_process_with_no_copy),
        SYSTEM_TEST(host_tensors_alone_create_no_context),
        SYSTEM_TEST(the_same_gpu_is_meant_under_another_number),
        SYSTEM_TEST(a_receiver_that_cannot_see_the_gpu_is_told_and_loses_nothing),
        SYSTEM_TEST(no_receiver_can_change_what_another_sees),
        SYSTEM_TEST(a_receiver_chooses_where_a_message_lands),
        SYSTEM_TEST(a_process_killed_with_kernels_in_flight_harms_nobody),
        SYSTEM_TEST(what_a_crashed_kernel_was_writing_is_never_delivered),
        SYSTEM_TEST(a_view_outlives_the_broker),
        SYSTEM_TEST(a_killed_process_writes_no_more_though_its_forked_child_lives),
    };
    return gpu_run_tests(argc, argv, tests, COUNT_OF(tests));
}
