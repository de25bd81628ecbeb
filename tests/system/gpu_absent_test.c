/* tests/system/gpu_absent_test.c: where no GPU can be had, asking for one gets the reason. This
 * holds in builds with and without CUDA. The tests that need a GPU are in tests/gpu. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/system/harness.h"

static void a_gpu_pool_that_cannot_be_had_stops_the_broker(void **state)
{
    (void)state;
    char command[1024], output[2048] = "";
    snprintf(command, sizeof command,
             "'%s' --set broker.socket='%s' --set pool.host.size=16MiB "
             "--set pool.gpu0.device=cuda:0 --set pool.gpu0.size=64MiB 2>&1",
             build_path("bin/ferryd"), scratch_path("socket"));
    FILE *ferryd = popen(command, "r"); /* NOLINT(cert-env33-c) */
    assert_true(fread(output, 1, sizeof output - 1, ferryd) > 0);
    assert_int_equal(pclose(ferryd), 1 << 8);
    assert_contains(output, "gpu0");
    assert_contains(output, "cuda:0 cannot be used: ");
}

static void gpu_tensors_are_refused_and_host_tensors_go_on(void **state)
{
    (void)state;
    ferry_client *client = client_of(broker_start(NULL), "worker");
    ferry_receiver *receiver = receiver_of(client, "mailbox/m", NULL);
    ferry_sender *sender = sender_of(client, "mailbox/m", NULL);
    void *memory;
    assert_fails(ferry_alloc(client, 1, FERRY_CUDA(0), SOON, &memory), ENODEV);

    size_t count;
    ferry_message *draft = pattern_draft(client, KiB, 1);
    ferry_tensor source = *ferry_tensors(draft, &count);
    source.device = FERRY_CUDA(0);
    source.data = &memory;
    assert_fails(ferry_fill(draft, &source, 1, NULL), ENODEV);
    assert_error_mentions("CUDA");
    assert_fails(ferry_stream_configure(client, FERRY_CUDA(0), NULL, NULL), ENODEV);

    assert_ok(ferry_synchronize(draft, FERRY_NOW));
    assert_ok(ferry_send(sender, draft, NULL, SOON));
    ferry_release(draft, NULL);
    assert_int_equal(consume_pattern(receiver), 1);
    ferry_disconnect(client);
}

int main(void)
{
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(a_gpu_pool_that_cannot_be_had_stops_the_broker),
        SYSTEM_TEST(gpu_tensors_are_refused_and_host_tensors_go_on),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
