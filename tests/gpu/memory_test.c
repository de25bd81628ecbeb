/* tests/gpu/memory_test.c: pools share the card with the job. These tests need it to themselves. */
#include <fcntl.h>
#include <unistd.h>

#include "broker/links/links.h"
#include "broker/memory/cuda_pool.h"
#include "tests/gpu/support.h"

static size_t available(void)
{
    size_t bytes, total;
    assert_cuda(cuda.cuMemGetInfo(&bytes, &total));
    return bytes;
}

static void a_pool_takes_memory_as_needed_and_gives_it_back(void **state)
{
    (void)state;
    ferry_client *client = client_of(broker_start(&with_gpu_pool), "worker");
    ferry_receiver *receiver = receiver_of(client, "mailbox/m", NULL);
    ferry_sender *sender = sender_of(client, "mailbox/m", NULL);
    gpu_start();
    CUstream busy = stream_new();
    size_t before = available();
    for (uint64_t seed = 1; seed <= 2; seed++) {
        send_on(client, sender, GPU0, 250 * MiB, seed);
        ferry_message *message = receive(receiver);
        assert_true(payload_matches(message, seed));
        assert_true(available() <= before - 192 * MiB);
        /* The job's kernels never pause for it. */
        struct gate *gate = gated_copy(busy, NULL, NULL, 0);
        ferry_release(message, NULL);
        /* The sender learns of the release on its next call; after that the client stays idle. */
        assert_ok(ferry_flush(sender, SOON));
        if (seed == 1)
            wait_until(available() + 32 * MiB >= before);
        gate_open(gate);
    }
}

struct hoard {
    size_t count;
    CUdeviceptr blocks[256];
};

static void hoard_all(struct hoard *hoard)
{
    for (size_t bytes = 64 * GiB; bytes >= 4 * MiB; bytes /= 2)
        while (!cuda.cuMemAlloc(&hoard->blocks[hoard->count], bytes))
            assert_true(++hoard->count < COUNT_OF(hoard->blocks));
}

static void hoard_free(struct hoard *hoard)
{
    while (hoard->count)
        assert_cuda(cuda.cuMemFree(hoard->blocks[--hoard->count]));
}

static void a_full_gpu_fails_a_copy_clearly_and_for_no_longer(void **state)
{
    (void)state;
    ferry_client *client = client_of(broker_start(NULL), "worker");
    gpu_start();
    void *source = pattern_on(GPU0, 20 * MiB, 1);
    ferry_message *draft = draft_on(client, FERRY_HOST, 20 * MiB);
    assert_ok(ferry_stream_configure(client, GPU0, NULL, NULL));

    struct hoard hoard = {0};
    hoard_all(&hoard);
    assert_fails(fill_from(draft, GPU0, source, NULL), ENOMEM);
    assert_error_mentions("free some device memory");
    hoard_free(&hoard);
    assert_ok(fill_from(draft, GPU0, source, NULL));
    assert_ok(ferry_synchronize(draft, SOON));
    assert_true(payload_matches(draft, 1));
}

static void a_full_gpu_fails_an_allocation_and_harms_no_other_client(void **state)
{
    (void)state;
    if (gpu_is_simulated)
        skip(); /* there each process has a card to itself */
    struct broker *broker = broker_start(&with_gpu_pool);
    ferry_client *greedy = client_of(broker, "greedy"), *other = client_of(broker, "other");
    gpu_start();
    ferry_message *held = draft_on(other, GPU0, MiB);
    memory_fill(GPU0, payload_of(held)->data, MiB, 1);

    struct hoard hoard = {0};
    void *memory;
    hoard_all(&hoard);
    assert_fails(ferry_alloc(greedy, 300 * MiB, GPU0, SOON, &memory), ENOMEM);
    assert_error_mentions("the GPU is out of memory");
    assert_true(payload_matches(held, 1));
    ferry_release(pattern_draft(other, MiB, 2), NULL);
    hoard_free(&hoard);
    assert_ok(ferry_alloc(greedy, 300 * MiB, GPU0, SOON, &memory));
}

/* The half of GPUDirect that needs no NIC. */
static void a_pool_is_offered_to_the_fabric_whole_or_not_at_all(void **state)
{
    (void)state;
    gpu_start();
    char reason[200];
    uint64_t bytes = 2 * CUDA_SEGMENT_BYTES + 2 * MiB;
    struct cuda_pool *pool = cuda_pool_open("cuda:0", bytes, reason, sizeof reason);
    assert_non_null(pool);
    struct links_pool offer = {0};
    size_t before = available();
    if (cuda_pool_offer(pool, &offer, reason, sizeof reason) < 0) {
        print_message("not offered: %s\n", reason);
        assert_int_equal(cuda_pool_export(pool, 0), -ENOENT);
    } else {
        print_message("offered %s a dmabuf\n", offer.dmabuf < 0 ? "without" : "with");
        assert_int_equal(offer.bytes, bytes);
        assert_true(offer.dmabuf < 0 || fcntl(offer.dmabuf, F_GETFD) >= 0);
        assert_int_equal(close(cuda_pool_export(pool, 2)), 0);
        memory_fill(GPU0, offer.memory, bytes, 1);
        assert_true(memory_matches(GPU0, offer.memory, bytes, 1));
        cuda_pool_withdraw(pool);
    }
    wait_until(available() + 32 * MiB >= before);
    cuda_pool_destroy(pool);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(a_pool_takes_memory_as_needed_and_gives_it_back),
        SYSTEM_TEST(a_full_gpu_fails_a_copy_clearly_and_for_no_longer),
        SYSTEM_TEST(a_full_gpu_fails_an_allocation_and_harms_no_other_client),
        SYSTEM_TEST(a_pool_is_offered_to_the_fabric_whole_or_not_at_all),
    };
    return gpu_run_tests(argc, argv, tests, COUNT_OF(tests));
}
