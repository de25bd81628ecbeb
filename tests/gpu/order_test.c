/* tests/gpu/order_test.c: calls keep the stream's order, and do not wait for it. Each test holds a
 * stream up with a kernel that ends only when the test says so. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/gpu/support.h"

static const size_t sizes[] = {1000, 3 * MiB}; /* merged by default, and not */

static ferry_client *client;
static ferry_sender *sender;
static ferry_receiver *receiver;
static CUstream stream;

static struct broker *begin(const char *channel)
{
    struct broker *broker = broker_start(&with_gpu_pool);
    client = client_of(broker, "worker");
    receiver = receiver_of(client, channel, NULL);
    sender = sender_of(client, channel, NULL);
    gpu_start();
    stream = stream_new();
    /* Loading kernels waits for the whole GPU. */
    assert_ok(ferry_stream_configure(client, GPU0, stream, NULL));
    return broker;
}

static void assert_nothing_arrives(void)
{
    ferry_message *message;
    assert_fails(ferry_recv(receiver, BRIEFLY, &message), ETIMEDOUT);
}

static void assert_arrives(uint64_t seed)
{
    ferry_message *message = receive(receiver);
    assert_true(payload_matches(message, seed));
    assert_ok(ferry_settle(message, FERRY_ACKNOWLEDGE));
    ferry_release(message, NULL);
}

static void send_and_release(ferry_message *draft, CUstream on)
{
    assert_ok(ferry_send(sender, draft, on, SOON));
    ferry_release(draft, on);
}

static void send_while_a_kernel_writes(const char *channel)
{
    begin(channel);
    for (int i = 0; i < 2; i++) {
        void *values = pattern_on(GPU0, sizes[i], 1);
        ferry_message *draft = draft_on(client, GPU0, sizes[i]);
        memory_fill(GPU0, payload_of(draft)->data, sizes[i], 2);
        CUstream on = i ? stream : NULL;
        struct gate *gate = gated_copy(on, payload_of(draft)->data, values, sizes[i]);
        send_and_release(draft, on);
        assert_nothing_arrives();
        gate_open(gate);
        assert_arrives(1);
    }
}

static void a_mailbox_sees_what_a_running_kernel_writes(void **state)
{
    (void)state;
    send_while_a_kernel_writes("mailbox/m");
}

static void a_queue_sees_what_a_running_kernel_writes(void **state)
{
    (void)state;
    send_while_a_kernel_writes("queue/q");
}

static void a_topic_sees_what_a_running_kernel_writes(void **state)
{
    (void)state;
    send_while_a_kernel_writes("topic/t");
}

/* Every way of merging, with both sizes and both pools. */
static void in_every_mode(void (*check)(ferry_device pool, size_t bytes, uint64_t seed))
{
    begin("mailbox/m");
    for (uint64_t i = 0; i < 12; i++) {
        assert_ok(ferry_stream_configure(client, GPU0, stream, STREAM_OPTIONS(ALL_STREAMS(i / 4))));
        check((ferry_device)(i % 2), sizes[i / 2 % 2], 10 * (i + 1));
    }
}

static void fill_between_two_writes(ferry_device pool, size_t bytes, uint64_t seed)
{
    void *source = pattern_on(GPU0, bytes, seed + 1);
    void *wanted = pattern_on(GPU0, bytes, seed), *later = pattern_on(GPU0, bytes, seed + 2);
    ferry_message *draft = draft_on(client, pool, bytes);
    struct gate *gate = gated_copy(stream, source, wanted, bytes);
    assert_ok(fill_from(draft, GPU0, source, stream));
    gate_open(gated_copy(stream, source, later, bytes));
    assert_fails(ferry_synchronize(draft, FERRY_NOW), ETIMEDOUT);
    send_and_release(draft, stream);
    gate_open(gate);
    assert_arrives(seed);
}

static void a_fill_takes_the_source_as_it_is_at_that_point_of_the_stream(void **state)
{
    (void)state;
    in_every_mode(fill_between_two_writes);
}

static void read_between_two_reads(ferry_device pool, size_t bytes, uint64_t seed)
{
    void *target = pattern_on(GPU0, bytes, seed + 1);
    void *before = memory_on(GPU0, bytes), *after = memory_on(GPU0, bytes);
    send_on(client, sender, pool, bytes, seed);
    ferry_message *message = receive(receiver);
    struct gate *gate = gated_copy(stream, before, target, bytes);
    assert_ok(read_into(message, GPU0, target, stream));
    gate_open(gated_copy(stream, after, target, bytes));
    ferry_release(message, stream);
    sleep_seconds(0.01);
    gate_open(gate);
    assert_cuda(cuda.cuStreamSynchronize(stream));
    assert_true(memory_matches(GPU0, before, bytes, seed + 1));
    assert_true(memory_matches(GPU0, after, bytes, seed));
}

static void a_read_writes_its_target_at_that_point_of_the_stream(void **state)
{
    (void)state;
    in_every_mode(read_between_two_reads);
}

static void memory_is_not_reused_while_a_kernel_reads_it(void **state)
{
    (void)state;
    begin("mailbox/m");
    void *result = memory_on(GPU0, MiB);
    ferry_message *draft = draft_on(client, GPU0, MiB);
    memory_fill(GPU0, payload_of(draft)->data, MiB, 1);
    assert_ok(ferry_send(sender, draft, NULL, SOON));

    ferry_message *message = receive(receiver);
    struct gate *gate = gated_copy(stream, result, payload_of(message)->data, MiB);
    ferry_release(message, stream);
    assert_fails(ferry_reclaim(draft, BRIEFLY), ETIMEDOUT);
    gate_open(gate);
    assert_ok(ferry_reclaim(draft, SOON));
    memory_fill(GPU0, payload_of(draft)->data, MiB, 2);
    assert_true(memory_matches(GPU0, result, MiB, 1));
}

static void freed_memory_is_not_granted_while_a_kernel_uses_it(void **state)
{
    (void)state;
    begin("mailbox/m");
    void *most, *again, *result = memory_on(GPU0, KiB);
    assert_ok(ferry_alloc(client, 300 * MiB, GPU0, SOON, &most));
    struct gate *gate = gated_copy(stream, result, most, KiB);
    assert_ok(ferry_free(client, most, stream));
    assert_fails(ferry_alloc(client, 300 * MiB, GPU0, BRIEFLY, &again), ETIMEDOUT);
    gate_open(gate);
    assert_ok(ferry_alloc(client, 300 * MiB, GPU0, SOON, &again));
}

static void a_host_message_outlasts_a_pending_read_on_any_stream(void **state)
{
    (void)state;
    begin("mailbox/m");
    void *target = memory_on(GPU0, KiB);
    ferry_message *draft = pattern_draft(client, KiB, 1);
    assert_ok(ferry_send(sender, draft, NULL, SOON));
    ferry_message *message = receive(receiver);
    struct gate *gate = gated_copy(stream, NULL, NULL, 0);
    assert_ok(read_into(message, GPU0, target, stream));
    ferry_release(message, NULL);
    assert_fails(ferry_reclaim(draft, BRIEFLY), ETIMEDOUT);
    gate_open(gate);
    assert_ok(ferry_reclaim(draft, SOON));
    assert_true(memory_matches(GPU0, target, KiB, 1));
}

static void ordinary_host_memory_is_done_with_on_return_though_the_stream_is_busy(void **state)
{
    (void)state;
    begin("mailbox/m");
    for (int i = 0; i < 2; i++) {
        void *host = pattern_on(FERRY_HOST, sizes[i], 1);
        ferry_message *draft = draft_on(client, GPU0, sizes[i]);
        struct gate *gate = gated_copy(stream, NULL, NULL, 0);
        assert_ok(fill_from(draft, FERRY_HOST, host, stream));
        pattern_fill(host, sizes[i], 2);
        send_and_release(draft, stream);
        gate_open(gate);

        ferry_message *message = receive(receiver);
        gate = gated_copy(stream, NULL, NULL, 0);
        assert_ok(read_into(message, FERRY_HOST, host, stream));
        assert_true(pattern_matches(host, sizes[i], 1));
        gate_open(gate);
        ferry_release(message, stream);
    }
}

static void an_uploaded_table_does_not_wait_for_the_stream(void **state)
{
    (void)state;
    enum { COUNT = 5000, BYTES = 64 };
    static ferry_tensor tensors[COUNT];
    static char names[COUNT][8];
    begin("mailbox/m");
    char *source = pattern_on(GPU0, COUNT * BYTES, 1), *expected = malloc(COUNT * BYTES);
    int64_t size = BYTES;
    for (int i = 0; i < COUNT; i++) {
        snprintf(names[i], sizeof names[i], "%d", i);
        tensors[i] = (ferry_tensor){.name = names[i], .shape = &size, .ndim = 1};
        tensors[i].dtype = FERRY_UINT8;
    }
    ferry_layout layout = {.size = sizeof layout, .tensors = tensors, .count = COUNT};
    ferry_message *draft;
    assert_ok(ferry_draft(client, &layout, SOON, &draft));
    for (size_t i = 0; i < COUNT; i++) {
        tensors[i].data = source + i * BYTES;
        tensors[i].device = GPU0;
    }
    struct gate *gate = gated_copy(stream, NULL, NULL, 0);
    for (int i = 0; i < 8; i++)
        assert_ok(ferry_fill(draft, tensors, COUNT, stream));
    gate_open(gate);
    assert_ok(ferry_synchronize(draft, SOON));
    pattern_fill(expected, COUNT * BYTES, 1);
    for (size_t i = 0; i < COUNT; i++)
        assert_memory_equal(payload_of(draft)[i].data, expected + i * BYTES, BYTES);
}

static void the_later_of_two_fills_wins_whatever_their_streams(void **state)
{
    (void)state;
    begin("mailbox/m");
    void *first = pattern_on(GPU0, KiB, 1), *second = pattern_on(GPU0, KiB, 2);
    ferry_message *draft = draft_on(client, FERRY_HOST, KiB);
    CUstream other = stream_new();
    struct gate *gate = gated_copy(stream, NULL, NULL, 0);
    assert_ok(fill_from(draft, GPU0, first, stream));
    assert_ok(fill_from(draft, GPU0, second, other));
    send_and_release(draft, other);
    assert_nothing_arrives();
    gate_open(gate);
    assert_arrives(2);
}

static void a_stalled_stream_holds_up_no_other(void **state)
{
    (void)state;
    begin("queue/q");
    ferry_sender *second = sender_of(client, "queue/q", NULL);
    void *slow = pattern_on(GPU0, 3 * MiB, 1), *quick = pattern_on(GPU0, 3 * MiB, 2);
    CUstream other = stream_new();
    ferry_message *drafts[2] = {draft_on(client, FERRY_HOST, 3 * MiB),
                                draft_on(client, FERRY_HOST, 3 * MiB)};
    struct gate *gate = gated_copy(stream, NULL, NULL, 0);
    assert_ok(fill_from(drafts[0], GPU0, slow, stream));
    send_and_release(drafts[0], stream);
    assert_ok(fill_from(drafts[1], GPU0, quick, other));
    assert_ok(ferry_send(second, drafts[1], other, SOON));
    assert_arrives(2);
    gate_open(gate);
    assert_arrives(1);
}

static void messages_keep_their_order_behind_one_that_waits(void **state)
{
    (void)state;
    begin("mailbox/m");
    void *source = pattern_on(GPU0, KiB, 1);
    ferry_message *draft = draft_on(client, FERRY_HOST, KiB);
    struct gate *gate = gated_copy(stream, NULL, NULL, 0);
    assert_ok(fill_from(draft, GPU0, source, stream));
    send_and_release(draft, stream);
    send_pattern(client, sender, KiB, 2);
    assert_nothing_arrives();
    gate_open(gate);
    assert_arrives(1);
    assert_arrives(2);
}

/* Device to host pool to device, on a new stream every few rounds: more of them than groups. */
static void *serve(void *argument)
{
    char channel[] = "mailbox/0";
    channel[sizeof channel - 2] += (char)(intptr_t)argument;
    gpu_start();
    ferry_receiver *inbox = receiver_of(client, channel, NULL);
    ferry_sender *outbox = sender_of(client, channel, NULL);
    void *source = memory_on(GPU0, 2 * MiB), *target = memory_on(GPU0, 2 * MiB);
    CUstream own = NULL;
    intptr_t wrong = 0;
    for (uint64_t round = 0; round < 40; round++) {
        uint64_t seed = 100 * (uint64_t)(intptr_t)argument + round, bytes = 1 + round * 50000;
        own = round % 2 ? own : stream_new();
        memory_fill(GPU0, source, bytes, seed);
        ferry_message *message = draft_on(client, round % 3 ? FERRY_HOST : GPU0, bytes);
        assert_ok(fill_from(message, GPU0, source, own));
        assert_ok(ferry_send(outbox, message, own, SOON));
        ferry_release(message, own);
        message = receive(inbox);
        assert_ok(read_into(message, GPU0, target, own));
        ferry_release(message, own);
        assert_cuda(cuda.cuStreamSynchronize(own));
        wrong += !memory_matches(GPU0, target, bytes, seed);
    }
    ferry_sender_close(outbox);
    ferry_receiver_close(inbox);
    return wrong ? argument : NULL;
}

static void threads_share_a_client_on_many_streams(void **state)
{
    (void)state;
    begin("mailbox/m");
    pthread_t threads[4];
    for (intptr_t i = 0; i < 4; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, serve, cuda_pointer(i + 1)), 0);
    for (int i = 0; i < 4; i++) {
        void *failed;
        assert_int_equal(pthread_join(threads[i], &failed), 0);
        assert_null(failed);
    }
    ferry_disconnect(client);
    assert_all_memory_returns();
}

static void the_last_release_may_end_the_client_in_the_background(void **state)
{
    (void)state;
    begin("mailbox/m");
    send_on(client, sender, GPU0, MiB, 1);
    ferry_message *message = receive(receiver);
    ferry_disconnect(client);
    struct gate *gate = gated_copy(stream, NULL, NULL, 0);
    ferry_release(message, stream);
    gate_open(gate);
    assert_all_memory_returns();
}

static void a_graph_capture_is_refused_on_its_stream_and_unharmed_by_others(void **state)
{
    (void)state;
    if (gpu_is_simulated)
        skip();
    begin("mailbox/m");
    __typeof__(cuStreamBeginCapture) *begin_capture = driver_function("cuStreamBeginCapture");
    __typeof__(cuStreamEndCapture) *end_capture = driver_function("cuStreamEndCapture");
    void *source = pattern_on(GPU0, 3 * MiB, 1);
    ferry_message *draft = draft_on(client, FERRY_HOST, 3 * MiB);
    CUstream capturing = stream_new();
    CUgraph graph;

    assert_cuda(begin_capture(capturing, CU_STREAM_CAPTURE_MODE_GLOBAL));
    assert_fails(fill_from(draft, GPU0, source, capturing), EINVAL);
    assert_error_mentions("CUDA graph");
    assert_ok(fill_from(draft, GPU0, source, stream));
    send_and_release(draft, stream);
    assert_arrives(1);
    assert_cuda(end_capture(capturing, &graph));
}

static void a_source_may_be_freed_in_stream_order_straight_after_its_fill(void **state)
{
    (void)state;
    if (gpu_is_simulated)
        skip();
    begin("mailbox/m");
    __typeof__(cuMemAllocAsync) *allocate = driver_function("cuMemAllocAsync");
    __typeof__(cuMemFreeAsync) *release = driver_function("cuMemFreeAsync");
    for (uint64_t i = 0; i < 4; i++) {
        size_t bytes = sizes[i / 2];
        void *wanted = pattern_on(GPU0, bytes, i + 1), *later = pattern_on(GPU0, bytes, 9);
        ferry_message *draft = draft_on(client, (ferry_device)(i % 2), bytes);
        CUdeviceptr source, successor;
        assert_cuda(allocate(&source, bytes, stream));
        struct gate *gate = gated_copy(stream, cuda_pointer(source), wanted, bytes);
        assert_ok(fill_from(draft, GPU0, cuda_pointer(source), stream));
        assert_cuda(release(source, stream));
        assert_cuda(allocate(&successor, bytes, stream));
        gate_open(gated_copy(stream, cuda_pointer(successor), later, bytes));
        send_and_release(draft, stream);
        gate_open(gate);
        assert_arrives(i + 1);
    }
}

/* Pinning, mapping and scratch are all new here, and none of them may wait for the GPU. */
static void the_first_large_send_does_not_wait_for_a_running_kernel(void **state)
{
    (void)state;
    begin("mailbox/m");
    size_t bytes = 70 * MiB;
    void *source = pattern_on(GPU0, bytes, 1);
    struct gate *gate = gated_copy(stream, NULL, NULL, 0);
    for (ferry_device pool = FERRY_HOST; pool <= GPU0; pool++) {
        ferry_message *draft = draft_on(client, pool, bytes);
        assert_ok(fill_from(draft, GPU0, source, stream));
        send_and_release(draft, stream);
    }
    gate_open(gate);
    assert_arrives(1);
    assert_arrives(1);
}

static void a_release_that_awaits_a_stalled_stream_holds_up_no_send(void **state)
{
    (void)state;
    begin("mailbox/m");
    void *source = pattern_on(GPU0, KiB, 1);
    ferry_message *stalled = draft_on(client, GPU0, KiB), *quick = draft_on(client, GPU0, KiB);
    CUstream other = stream_new();
    struct gate *gate = gated_copy(stream, NULL, NULL, 0),
                *brief = gated_copy(other, NULL, NULL, 0);
    assert_ok(fill_from(stalled, GPU0, source, stream));
    ferry_release(stalled, other);
    assert_ok(fill_from(quick, GPU0, source, other));
    send_and_release(quick, other);
    gate_open(brief);
    assert_arrives(1);
    gate_open(gate);
}

static void a_message_lands_while_the_default_stream_is_busy(void **state)
{
    (void)state;
    begin("mailbox/m");
    for (ferry_device to = FERRY_HOST; to <= GPU0; to++) {
        const char *channel = to ? "mailbox/up" : "mailbox/down";
        receiver = receiver_of(client, channel, CHANNEL_OPTIONS(.flags = FERRY_LAND, .device = to));
        send_on(client, sender_of(client, channel, NULL), !to, 3 * MiB, 1);
        struct gate *gate = gated_copy(NULL, NULL, NULL, 0);
        assert_arrives(1);
        gate_open(gate);
        assert_cuda(cuda.cuStreamSynchronize(NULL));
    }
}

static void *open_later(void *gate)
{
    sleep_seconds(0.1);
    gate_open(gate);
    return NULL;
}

static void a_copy_on_the_host_waits_for_bytes_that_are_still_on_the_bus(void **state)
{
    (void)state;
    begin("mailbox/m");
    void *host = pattern_on(FERRY_HOST, KiB, 2);
    send_on(client, sender, GPU0, KiB, 1);
    ferry_message *message = receive(receiver);
    pthread_t opener;
    assert_int_equal(pthread_create(&opener, NULL, open_later, gated_copy(stream, NULL, NULL, 0)),
                     0);
    assert_ok(ferry_land(message, FERRY_HOST, stream, SOON));
    assert_ok(read_into(message, FERRY_HOST, host, stream));
    assert_true(pattern_matches(host, KiB, 1));
    pthread_join(opener, NULL);
}

static void a_message_on_two_gpus_follows_the_default_stream_of_each(void **state)
{
    (void)state;
    if (gpu_count < 2)
        skip();
    struct broker_options two_pools = {.ini = "[pool.gpu0]\ndevice = cuda:0\nsize = 64MiB\n"
                                              "[pool.gpu1]\ndevice = cuda:1\nsize = 64MiB\n"};
    client = client_of(broker_start(&two_pools), "worker");
    receiver = receiver_of(client, "mailbox/m", NULL);
    sender = sender_of(client, "mailbox/m", NULL);
    gpu_start();
    int64_t size = KiB;
    ferry_tensor tensors[2] = {
        {"a", .shape = &size, .ndim = 1, .dtype = FERRY_UINT8, .device = GPU0},
        {"b", .shape = &size, .ndim = 1, .dtype = FERRY_UINT8, .device = FERRY_CUDA(1)}};
    ferry_message *draft;
    assert_ok(ferry_draft(client,
                          &(ferry_layout){sizeof(ferry_layout), .tensors = tensors, .count = 2},
                          SOON, &draft));
    struct gate *gate = gated_copy(NULL, payload_of(draft)->data, pattern_on(GPU0, KiB, 1), KiB);
    send_and_release(draft, NULL);
    assert_nothing_arrives();
    gate_open(gate);
    assert_arrives(1);
}

static void a_release_during_a_capture_still_waits_for_the_earlier_kernel(void **state)
{
    (void)state;
    if (gpu_is_simulated)
        skip();
    begin("mailbox/m");
    __typeof__(cuStreamBeginCapture) *begin_capture = driver_function("cuStreamBeginCapture");
    __typeof__(cuStreamEndCapture) *end_capture = driver_function("cuStreamEndCapture");
    ferry_message *draft = draft_on(client, GPU0, KiB);
    assert_ok(ferry_send(sender, draft, NULL, SOON));
    ferry_message *message = receive(receiver);
    struct gate *gate = gated_copy(stream, memory_on(GPU0, KiB), payload_of(message)->data, KiB);
    CUgraph graph;
    assert_cuda(begin_capture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    ferry_release(message, stream);
    assert_cuda(end_capture(stream, &graph));

    ferry_release(draft_on(client, FERRY_HOST, KiB), stream);
    assert_fails(ferry_reclaim(draft, BRIEFLY), ETIMEDOUT);
    gate_open(gate);
    assert_ok(ferry_reclaim(draft, SOON));
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(a_mailbox_sees_what_a_running_kernel_writes),
        SYSTEM_TEST(a_queue_sees_what_a_running_kernel_writes),
        SYSTEM_TEST(a_topic_sees_what_a_running_kernel_writes),
        SYSTEM_TEST(a_fill_takes_the_source_as_it_is_at_that_point_of_the_stream),
        SYSTEM_TEST(a_read_writes_its_target_at_that_point_of_the_stream),
        SYSTEM_TEST(memory_is_not_reused_while_a_kernel_reads_it),
        SYSTEM_TEST(freed_memory_is_not_granted_while_a_kernel_uses_it),
        SYSTEM_TEST(a_host_message_outlasts_a_pending_read_on_any_stream),
        SYSTEM_TEST(ordinary_host_memory_is_done_with_on_return_though_the_stream_is_busy),
        SYSTEM_TEST(an_uploaded_table_does_not_wait_for_the_stream),
        SYSTEM_TEST(the_later_of_two_fills_wins_whatever_their_streams),
        SYSTEM_TEST(a_stalled_stream_holds_up_no_other),
        SYSTEM_TEST(messages_keep_their_order_behind_one_that_waits),
        SYSTEM_TEST(threads_share_a_client_on_many_streams),
        SYSTEM_TEST(the_last_release_may_end_the_client_in_the_background),
        SYSTEM_TEST(a_graph_capture_is_refused_on_its_stream_and_unharmed_by_others),
        SYSTEM_TEST(a_source_may_be_freed_in_stream_order_straight_after_its_fill),
        SYSTEM_TEST(the_first_large_send_does_not_wait_for_a_running_kernel),
        SYSTEM_TEST(a_release_that_awaits_a_stalled_stream_holds_up_no_send),
        SYSTEM_TEST(a_message_lands_while_the_default_stream_is_busy),
        SYSTEM_TEST(a_copy_on_the_host_waits_for_bytes_that_are_still_on_the_bus),
        SYSTEM_TEST(a_message_on_two_gpus_follows_the_default_stream_of_each),
        SYSTEM_TEST(a_release_during_a_capture_still_waits_for_the_earlier_kernel),
    };
    return gpu_run_tests(argc, argv, tests, COUNT_OF(tests));
}
