/* tools/bench/work_queue_bench.c: what a whole server adds to its kernels.
 *
 * A round goes from two trainers' calls to their last wake-up, through the mailbox, the work queue
 * and one worker. The baseline calls the same kernel on the same gradients in a loop. The "alone"
 * variant has the queue and its worker, but no trainers and no messages. */
#include <pthread.h>
#include <stdio.h>
#include <sys/eventfd.h>

#include "client/params/runtime.h"
#include "client/params/work.h"
#include "tensorferry_params.h"
#include "tools/bench/harness.h"

#define KEYS 1000
#define KEY_BYTES (64 * KIB)
#define TRAINERS 2
#define ROUNDS 61
#define KEYS_PER_REPLY 50 /* a server's slices of these keys have about as many */

static const int64_t elements = KEY_BYTES / sizeof(float);

struct member {
    ferry_client *client;
    ferry_params_trainer *trainer;
    uint32_t rank;
    uint64_t slice_bytes;
    ferry_tensor gradients[KEYS];
};

static struct member members[TRAINERS];
static char names[KEYS][16];
static char *loop_results;

static struct sum {
    struct task task;
    struct step step;
    const void *inputs[TRAINERS];
} sums[KEYS];
static struct task replies[KEYS / KEYS_PER_REPLY];
static struct work *queue;

static void *join(void *argument)
{
    struct member *member = argument;
    ferry_params_options options = {sizeof options, "bench", member->rank, .world_size = TRAINERS};
    ferry_params_group_options group = {.size = sizeof group, .slice_bytes = member->slice_bytes};
    MUST(ferry_params_join(member->client, &options, ferry_deadline(30), &member->trainer));
    MUST(ferry_params_declare(member->trainer, member->gradients, KEYS, &group, ferry_deadline(30),
                              NULL));
    return NULL;
}

static double served_round(void *context)
{
    (void)context;
    double began = bench_now();
    for (int rank = 0; rank < TRAINERS; rank++)
        MUST(ferry_params_reduce(members[rank].trainer, members[rank].gradients, NULL, KEYS, NULL));
    for (int rank = 0; rank < TRAINERS; rank++)
        MUST(ferry_params_wait(members[rank].trainer, NULL, NULL, ferry_deadline(30)));
    return (bench_now() - began) * 1e3;
}

static double plain_loop(void *context)
{
    (void)context;
    size_t variants;
    step_kernel *kernel = kernel_variants(&variants)->run;
    double began = bench_now();
    for (size_t key = 0; key < KEYS; key++)
        kernel(&sums[key].step, 0, (size_t)elements);
    return (bench_now() - began) * 1e3;
}

static void finish_sum(struct task *task)
{
    task->missing = TRAINERS;
    work_satisfy(queue, &replies[(container_of(task, struct sum, task) - sums) / KEYS_PER_REPLY]);
}

static void finish_reply(struct task *task)
{
    task->missing = KEYS_PER_REPLY;
}

static double queued_round(void *context)
{
    (void)context;
    double began = bench_now();
    for (size_t first = 0; first < KEYS; first += KEYS_PER_REPLY)
        for (int rank = 0; rank < TRAINERS; rank++)
            for (size_t key = first; key < first + KEYS_PER_REPLY; key++)
                work_satisfy(queue, &sums[key].task);
    for (int replied = 0; replied < KEYS / KEYS_PER_REPLY; replied += work_run_owned(queue)) {
        REQUIRE(poll(&(struct pollfd){work_bell(queue), POLLIN, 0}, 1, 30000) == 1);
        eventfd_read(work_bell(queue), &(eventfd_t){0});
    }
    return (bench_now() - began) * 1e3;
}

static void prepare_sums(void)
{
    for (size_t key = 0; key < KEYS; key++) {
        struct sum *sum = &sums[key];
        *sum = (struct sum){
            .task = {.ranked.priority = key, TRAINERS, &sum->step, finish_sum},
            .step = {sum->inputs, loop_results + key * KEY_BYTES, .elements = (size_t)elements,
                     .input_count = TRAINERS, .dtype = FERRY_FLOAT32, .bypass_cache = true,
                     .scale = 1.0f / TRAINERS},
            .inputs = {members[0].gradients[key].data, members[1].gradients[key].data}};
        replies[key / KEYS_PER_REPLY] =
            (struct task){.missing = KEYS_PER_REPLY, .done = finish_reply};
    }
}

static void compare(ferry_client *client, const char *name, uint64_t slice_bytes, const char *note)
{
    ferry_params_server *server;
    ferry_params_server_options options = {.size = sizeof options, .threads = 1};
    MUST(ferry_params_serve(client, "bench", &options, ferry_deadline(30), &server));
    pthread_t other;
    members[0].slice_bytes = members[1].slice_bytes = slice_bytes;
    REQUIRE(pthread_create(&other, NULL, join, &members[1]) == 0);
    join(&members[0]);
    pthread_join(other, NULL);

    bench_compare(name, "ms", ROUNDS, (struct bench_side){served_round, NULL},
                  (struct bench_side){plain_loop, NULL}, note);
    for (size_t key = 0; key < KEYS; key++) {
        const ferry_tensor *shards;
        size_t count;
        MUST(ferry_params_view(members[0].trainer, names[key], &shards, &count));
        REQUIRE(*(float *)shards->data == *(float *)(loop_results + key * KEY_BYTES));
    }
    for (int rank = 0; rank < TRAINERS; rank++)
        ferry_params_leave(members[rank].trainer);
    MUST(ferry_params_server_wait(server, ferry_deadline(30)));
    ferry_params_server_close(server);
}

static void work_queue(void)
{
    struct bench_broker broker = bench_broker("local", "[pool.host]\nsize = 512MiB\n");
    for (uint32_t rank = 0; rank < TRAINERS; rank++) {
        struct member *member = &members[rank];
        member->client = bench_connect(broker, NULL);
        member->rank = rank;
        float *memory;
        MUST(ferry_alloc(member->client, KEYS * KEY_BYTES, FERRY_HOST, FERRY_FOREVER,
                         (void **)&memory));
        for (int64_t i = 0; i < KEYS * elements; i++)
            memory[i] = (float)(i % 1021 + rank);
        for (int key = 0; key < KEYS; key++) {
            snprintf(names[key], sizeof names[key], "layer.%d", key);
            member->gradients[key] = (ferry_tensor){names[key], memory + key * elements, &elements,
                                                    .ndim = 1, .dtype = FERRY_FLOAT32};
        }
    }
    ferry_client *client = bench_connect(broker, NULL);
    MUST(ferry_alloc(client, KEYS * KEY_BYTES, FERRY_HOST, FERRY_FOREVER, (void **)&loop_results));
    prepare_sums();
    compare(client, "work-queue", 0, NULL);
    compare(client, "work-queue-unfused", KEY_BYTES, "each key in a message of its own");

    MUST(work_start(NULL, 1, &queue));
    bench_compare("work-queue-alone", "ms", ROUNDS, (struct bench_side){queued_round, NULL},
                  (struct bench_side){plain_loop, NULL},
                  "the queue and its worker, with no trainers and no messages");
    work_stop(queue);
}

BENCH_MAIN({"work-queue", work_queue})
