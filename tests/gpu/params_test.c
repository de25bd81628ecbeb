/* tests/gpu/params_test.c: the parameter service with trainers, servers or both on the GPU. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/params/kernels.h"
#include "tests/gpu/support.h"
#include "tests/system/params_job.h"

#define KEYS 9
#define ELEMENTS_MAX 300001

static struct job job;
static const int64_t sizes[] = {ELEMENTS_MAX, 5, 2049};
static const ferry_dtype dtypes[] = {FERRY_FLOAT32, FERRY_BFLOAT16, FERRY_FLOAT16};

/* One key as the host's portable kernel works it out. */
struct model {
    float master[ELEMENTS_MAX], first[ELEMENTS_MAX], second[ELEMENTS_MAX], result[ELEMENTS_MAX];
};

static size_t bytes_of(const ferry_tensor *key)
{
    return (size_t)*key->shape * ferry_dtype_bits(key->dtype) / 8;
}

static void *values_for(const ferry_tensor *key, unsigned seed, uint32_t of_rank)
{
    static float wide[ELEMENTS_MAX], values[2][ELEMENTS_MAX];
    seed = 2 * seed + of_rank;
    for (int64_t i = 0; i < *key->shape; i++)
        wide[i] = (float)(rand_r(&seed) % 2001 - 1000) / 701;
    struct step narrow = {
        .kind = STEP_READ, .dtype = key->dtype, .master = wide, .result = values[of_rank]};
    step_portable(&narrow, 0, (size_t)*key->shape);
    return values[of_rank];
}

static void expect(struct model *model, const ferry_tensor *key, enum step_kind kind,
                   const ferry_params_tuning *tuning, unsigned round)
{
    const void *inputs[] = {values_for(key, round, 0), values_for(key, round, 1)};
    struct step step = {inputs,
                        model->result,
                        model->master,
                        model->first,
                        model->second,
                        .input_count = round ? 2 : 1,
                        .kind = round ? kind : STEP_SET,
                        .dtype = key->dtype,
                        .scale = round ? 0.5f : 1};
    step_tune(&step, tuning, round);
    step_portable(&step, 0, (size_t)*key->shape);
}

static void check_results(const ferry_tensor *keys, const struct model *models, CUstream stream)
{
    static float actual[ELEMENTS_MAX];
    assert_ok(ferry_params_wait(trainer, NULL, stream, SOON));
    assert_cuda(cuda.cuStreamSynchronize(stream));
    for (int key = 0; key < KEYS; key++) {
        memory_read(keys[key].device, keys[key].data, actual, bytes_of(&keys[key]));
        assert_true(memcmp(actual, models[key].result, bytes_of(&keys[key])) == 0);
    }
}

static void train_by(ferry_params_rule rule, enum step_kind kind)
{
    static char names[KEYS][8];
    static struct model models[KEYS];
    memset(models, 0, sizeof models);
    ferry_params_tuning *tuning = TUNING(0.01, 0.1, 0.9, 0.9, 0.99, .epsilon = 1e-8);
    CUstream stream = stream_new();
    ferry_tensor keys[KEYS];
    for (int key = 0; key < KEYS; key++) {
        /* Host memory, the GPU's own and the GPU's pool, mixed in one slice. */
        int memory = (key + key / 3 + (int)rank) % 3;
        ferry_tensor *tensor = &keys[key];
        snprintf(names[key], sizeof names[key], "k%d", key);
        *tensor = (ferry_tensor){names[key], .shape = &sizes[key % 3], .ndim = 1,
                                 .dtype = dtypes[key / 3], .device = memory ? GPU0 : FERRY_HOST};
        if (memory == 2)
            assert_ok(ferry_alloc(own_client, bytes_of(tensor), GPU0, SOON, &tensor->data));
        else
            tensor->data = memory_on(tensor->device, bytes_of(tensor));
        memory_write(tensor->device, tensor->data, values_for(tensor, 0, rank), bytes_of(tensor));
        expect(&models[key], tensor, kind, tuning, 0);
    }
    ferry_params_group *group;
    assert_ok(ferry_params_declare(trainer, keys, KEYS, GROUP_OPTIONS(tuning, MiB, .rule = rule),
                                   SOON, &group));
    for (unsigned round = 1; round <= 3; round++) {
        for (int key = 0; key < KEYS; key++) {
            memory_write(keys[key].device, keys[key].data, values_for(&keys[key], round, rank),
                         bytes_of(&keys[key]));
            expect(&models[key], &keys[key], kind, tuning, round);
        }
        assert_ok(ferry_params_reduce(trainer, keys, keys, KEYS, stream));
        check_results(keys, models, stream);
        if (kind == STEP_SUM || round != 2)
            continue;
        /* A round that a checkpoint undoes leaves no trace. */
        assert_ok(ferry_params_save(trainer, "run", SOON));
        assert_ok(ferry_params_reduce(trainer, keys, keys, KEYS, stream));
        assert_ok(ferry_params_restore(trainer, "run", SOON));
        assert_ok(ferry_params_pull(trainer, keys, KEYS, stream));
        check_results(keys, models, stream);
    }
    assert_ok(ferry_params_forget(group, SOON));
}

static void train_by_every_rule(void)
{
    gpu_start();
    train_by(FERRY_PARAMS_AVERAGE, STEP_SUM);
    train_by(FERRY_PARAMS_SGD, STEP_SGD);
    train_by(FERRY_PARAMS_ADAMW, STEP_ADAMW);
}

static void reduce_behind_a_kernel(void)
{
    gpu_start();
    CUstream stream = stream_new();
    ferry_tensor host = vector_of("w", ELEMENTS_MAX, 1 + 2 * (float)rank), key = host;
    key.device = GPU0;
    key.data = memory_on(GPU0, bytes_of(&key));
    void *values = memory_on(GPU0, bytes_of(&key));
    memory_write(GPU0, values, host.data, bytes_of(&key));
    memory_write(GPU0, key.data, vector_of("", ELEMENTS_MAX, 9).data, bytes_of(&key));
    assert_ok(ferry_params_declare(trainer, &key, 1, NULL, SOON, NULL));
    /* The first round loads kernels, which waits for the whole GPU. */
    assert_ok(ferry_params_reduce(trainer, &key, &key, 1, stream));
    assert_ok(ferry_params_wait(trainer, NULL, stream, SOON));

    struct gate *gate = gated_copy(stream, key.data, values, bytes_of(&key));
    assert_ok(ferry_params_reduce(trainer, &key, &key, 1, stream));
    assert_fails(ferry_params_wait(trainer, NULL, stream, BRIEFLY), ETIMEDOUT);
    gate_open(gate);
    assert_ok(ferry_params_wait(trainer, NULL, stream, SOON));
    assert_cuda(cuda.cuStreamSynchronize(stream));
    memory_read(GPU0, key.data, host.data, bytes_of(&key));
    assert_true(vector_is(&host, 2));
}

static void write_to_a_view(void)
{
    gpu_start();
    CUstream stream = stream_new();
    ferry_tensor key = vector_of("w", 1000, 3), seen = vector_of("w", 1000, 0),
                 none = {.name = "w"};
    ferry_params_group_options *sgd = GROUP_OPTIONS(TUNING(1), .rule = FERRY_PARAMS_SGD);
    assert_ok(ferry_params_declare(trainer, &key, 1, sgd, SOON, NULL));
    ferry_params_hold *holds[2];
    for (int round = 0; round < 2; round++) {
        const ferry_tensor *shard;
        size_t count;
        assert_ok(ferry_params_pull(trainer, &none, 1, stream));
        assert_ok(ferry_params_wait(trainer, NULL, stream, SOON));
        assert_ok(ferry_params_make_writable(trainer, "w", FERRY_WRITABLE_HOST | FERRY_WRITABLE_GPU,
                                             stream, SOON, &holds[round]));
        assert_ok(ferry_params_view(trainer, "w", &shard, &count));
        assert_true(count == 1 && shard->device == job.device);
        assert_cuda(cuda.cuStreamSynchronize(stream));
        memory_read(shard->device, shard->data, seen.data, bytes_of(&seen));
        assert_true(vector_is(&seen, 3));
        vector_set(&seen, 7);
        memory_write(shard->device, shard->data, seen.data, bytes_of(&seen));
    }
    ferry_params_release(holds[0], stream);
    ferry_params_leave(trainer);
    trainer = NULL;
    ferry_params_release(holds[1], stream);
}

static void run(ferry_device servers_on, bool is_spread, void (*body)(void))
{
    struct broker *first =
        is_spread ? cluster_start(2, &with_gpu_pool) : broker_start(&with_gpu_pool);
    job =
        (struct job){{first, first + is_spread}, .trainers = 2, .servers = 2, .device = servers_on};
    job_run(&job, body);
}

static void host_servers_serve_gpu_trainers(void **state)
{
    (void)state;
    run(FERRY_HOST, false, train_by_every_rule);
}

static void gpu_servers_give_the_bits_of_host_servers(void **state)
{
    (void)state;
    run(GPU0, false, train_by_every_rule);
}

static void gpu_servers_work_across_brokers(void **state)
{
    (void)state;
    run(GPU0, true, train_by_every_rule);
}

static void a_push_takes_what_a_running_kernel_writes(void **state)
{
    (void)state;
    run(FERRY_HOST, false, reduce_behind_a_kernel);
    run(GPU0, false, reduce_behind_a_kernel);
}

static void a_write_to_a_view_leaves_the_parameters_alone(void **state)
{
    (void)state;
    run(FERRY_HOST, false, write_to_a_view);
    run(GPU0, false, write_to_a_view);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(host_servers_serve_gpu_trainers),
        SYSTEM_TEST(gpu_servers_give_the_bits_of_host_servers),
        SYSTEM_TEST(gpu_servers_work_across_brokers),
        SYSTEM_TEST(a_push_takes_what_a_running_kernel_writes),
        SYSTEM_TEST(a_write_to_a_view_leaves_the_parameters_alone),
    };
    return gpu_run_tests(argc, argv, tests, COUNT_OF(tests));
}
