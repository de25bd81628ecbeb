/* tests/gpu/chaos_test.c: clients and brokers are killed at random while GPU tensors flow through
 * every kind of channel, on and between two brokers. Every tensor is checked. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "tests/gpu/support.h"

#define WORKERS 6 /* a sender and a receiver for each channel */
#define BYTES_MAX (6 * MiB)
#define KILLS_PER_BROKER_KILL 20

static const char *const channels[] = {"queue/work@b0", "mailbox/work@b1", "topic/work@b0"};
static struct broker *brokers;

static struct tally {
    _Atomic uint64_t checked;
    _Atomic bool is_at_work[WORKERS];
} * tally;

struct worker {
    int number;
    long seed;
    pid_t pid;
    const char *channel;
    ferry_client *client;
    ferry_sender *sender;
    ferry_receiver *receiver;
    CUstream stream;
    void *memory;
};

/* Any other error than these, which deaths bring, fails the test. */
static bool succeeds(int status)
{
    if (status && status != -ETIMEDOUT && status != -ECONNRESET && status != -EHOSTDOWN &&
        status != -ENOLINK && status != -EPIPE && status != -EBUSY && status != -ENOENT &&
        status != -ECONNREFUSED)
        assert_ok(status);
    return status == 0;
}

static int send_one(struct worker *worker)
{
    uint64_t seed = (uint64_t)lrand48();
    int64_t bytes = 1 + (lrand48() % (int64_t)BYTES_MAX >> lrand48() % 8);
    ferry_tensor tensor = {.name = "data", .shape = &bytes, .ndim = 1, .dtype = FERRY_UINT8};
    tensor.device = lrand48() % 3 ? GPU0 : FERRY_HOST;
    ferry_layout layout = {sizeof layout, &tensor, 1, &seed, sizeof seed};
    ferry_message *draft;
    int status = ferry_draft(worker->client, &layout, BRIEFLY, &draft);
    if (status)
        return status;
    assert_cuda(cuda.cuStreamSynchronize(worker->stream));
    memory_fill(GPU0, worker->memory, (size_t)bytes, seed);
    status = fill_from(draft, GPU0, worker->memory, worker->stream);
    if (!status)
        status = ferry_send(worker->sender, draft, worker->stream, BRIEFLY);
    ferry_release(draft, worker->stream);
    return status;
}

static int receive_one(struct worker *worker)
{
    ferry_message *message;
    int status = ferry_recv(worker->receiver, BRIEFLY, &message);
    if (status)
        return status;
    uint64_t seed;
    size_t seed_bytes, bytes = payload_of(message)->bytes;
    memcpy(&seed, ferry_metadata(message, 0, &seed_bytes), sizeof seed);
    status = read_into(message, GPU0, worker->memory, worker->stream);
    ferry_settle(message, FERRY_ACKNOWLEDGE);
    ferry_release(message, worker->stream);
    if (status)
        return status;
    assert_cuda(cuda.cuStreamSynchronize(worker->stream));
    assert_true(memory_matches(GPU0, worker->memory, bytes, seed));
    tally->checked++;
    return 0;
}

static void work(void *argument)
{
    struct worker *worker = argument;
    srand48(worker->seed);
    gpu_start();
    worker->stream = stream_new();
    worker->memory = memory_on(GPU0, BYTES_MAX);
    bool sends = worker->number % 2;
    for (;; sleep_seconds(0.02)) {
        ferry_options options = {.size = sizeof options, .socket = brokers[lrand48() % 2].socket};
        if (!succeeds(ferry_connect(&options, SOON, &worker->client)))
            continue;
        const ferry_channel_options *bound = CHANNEL_OPTIONS(.max_messages = 4);
        int status = sends ? ferry_sender_open(worker->client, worker->channel, bound, BRIEFLY,
                                               &worker->sender)
                           : ferry_receiver_open(worker->client, worker->channel, bound, BRIEFLY,
                                                 &worker->receiver);
        for (bool goes_on = succeeds(status); goes_on;) {
            status = sends ? send_one(worker) : receive_one(worker);
            tally->is_at_work[worker->number] |= status == 0;
            goes_on = succeeds(status) || status == -ETIMEDOUT || status == -EPIPE;
        }
        ferry_disconnect(worker->client);
    }
}

static void worker_start(struct worker *worker)
{
    tally->is_at_work[worker->number] = false;
    worker->seed = lrand48();
    worker->channel = channels[worker->number / 2];
    worker->pid = child_start(work, worker);
}

/* One that has moved a message, since starting CUDA takes most of a worker's life. */
static struct worker *victim_among(struct worker *workers)
{
    long first = lrand48();
    for (int i = 0; i < WORKERS; i++)
        if (tally->is_at_work[(first + i) % WORKERS])
            return &workers[(first + i) % WORKERS];
    return NULL;
}

static void no_death_corrupts_or_leaks_a_gpu_tensor(void **state)
{
    (void)state;
    brokers = cluster_start(2, &with_gpu_pool);
    tally = mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    srand48(1);
    struct worker workers[WORKERS], *victim;
    for (int i = 0; i < WORKERS; i++) {
        workers[i] = (struct worker){.number = i};
        worker_start(&workers[i]);
    }

    int kills = is_long_form() ? 60 : 25;
    for (int kill = 1; kill <= kills; kill++) {
        wait_until((victim = victim_among(workers)));
        if (kill % KILLS_PER_BROKER_KILL == 0) {
            broker_kill(&brokers[kill / KILLS_PER_BROKER_KILL % 2]);
            broker_restart(&brokers[kill / KILLS_PER_BROKER_KILL % 2]);
        }
        sleep_seconds(drand48() / 10);
        if (kill % 4 == 0) {
            process_pause(victim->pid);
            sleep_seconds(drand48() / 10);
        }
        child_kill(victim->pid);
        worker_start(victim);
    }
    uint64_t checked = tally->checked;
    wait_until(tally->checked > checked + 10);
    for (int i = 0; i < WORKERS; i++)
        child_kill(workers[i].pid);

    ferry_client *sweeper = client_of(&brokers[0], "sweeper");
    static const char *const leftovers[] = {"queue/work", "queue/work.dead", "topic/work",
                                            "mailbox/work@b1"};
    for (size_t i = 0; i < COUNT_OF(leftovers); i++)
        succeeds(ferry_delete(sweeper, leftovers[i], SOON, NULL));
    ferry_disconnect(sweeper);
    assert_all_memory_returns();
    print_message("%d client kills, %d broker kills, %lu tensors checked\n", kills,
                  kills / KILLS_PER_BROKER_KILL, (unsigned long)tally->checked);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {SYSTEM_TEST(no_death_corrupts_or_leaks_a_gpu_tensor)};
    return gpu_run_tests(argc, argv, tests, COUNT_OF(tests));
}
