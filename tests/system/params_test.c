/* tests/system/params_test.c: the parameter service's C API, with real processes and brokers. */
#include <glob.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/system/params_job.h"

static struct job job;

/* What the processes of a test tell each other. */
static struct {
    _Atomic int count, steps[JOB_PARTS_MAX];
    float values[64];
} * shared;

static void begin(void **state, uint32_t trainers, uint32_t servers)
{
    struct places places = places_start(state, &(struct broker_options){.pool_size = "128MiB"});
    job = (struct job){{places.source, places.home}, .trainers = trainers, .servers = servers};
    memset(shared, 0, sizeof *shared);
}

static void declare(const ferry_tensor *keys, size_t count, ferry_params_group_options *options)
{
    assert_ok(ferry_params_declare(trainer, keys, count, options, SOON, NULL));
}

static void wait_for_all(void)
{
    assert_ok(ferry_params_wait(trainer, NULL, NULL, SOON));
}

static void reduce(const ferry_tensor *gradient, const ferry_tensor *result)
{
    assert_ok(ferry_params_reduce(trainer, gradient, result, 1, NULL));
    wait_for_all();
}

static void pull(const ferry_tensor *result)
{
    assert_ok(ferry_params_pull(trainer, result, 1, NULL));
    wait_for_all();
}

/* ---- Synchronous rounds -------------------------------------------------------------------- */

static float gradient_at(uint32_t of_rank, int round, size_t key, int64_t i)
{
    /* Magnitudes so far apart that any other order of addition rounds otherwise. */
    uint32_t mixed =
        ((uint32_t)i + (uint32_t)key * 977 + (uint32_t)round * 31 + of_rank * 7919) * 2654435761u;
    return (float)(int32_t)mixed / (float)(1u << mixed % 29);
}

static void check_sum(const ferry_tensor *part, int64_t first, int round, size_t key)
{
    for (int64_t i = 0; i < *part->shape; i++) {
        float sum = 0;
        for (uint32_t of_rank = 0; of_rank < job.trainers; of_rank++)
            sum += gradient_at(of_rank, round, key, first + i);
        assert_true(((float *)part->data)[i] == sum);
    }
}

static void check_view(const ferry_tensor *result, int round, size_t key)
{
    const ferry_tensor *shard;
    size_t count;
    int64_t covered = 0;
    assert_ok(ferry_params_view(trainer, result->name, &shard, &count));
    for (; count--; covered += *shard++->shape) {
        assert_int_equal(*shard->global_offset, covered);
        check_sum(shard, covered, round, key);
    }
    assert_int_equal(covered, *result->shape);
}

static void exchange_in_every_way(void)
{
    enum { KEYS = 24, AS_ONE = 0, APART, AFTER_WAITING, AS_VIEW, WAYS };
    static const int64_t sizes[] = {0, 1, 63, 300000, 5000, 70001, 7, 16384};
    static char names[KEYS][8];
    ferry_tensor keys[KEYS];
    for (size_t key = 0; key < KEYS; key++) {
        snprintf(names[key], sizeof names[key], "k%zu", key);
        keys[key] = vector_of(names[key], sizes[key % COUNT_OF(sizes)], 0);
        if ((key + rank) % 3 == 0)
            assert_ok(ferry_alloc(own_client, 4 * (size_t)*keys[key].shape + 4, FERRY_HOST, SOON,
                                  &keys[key].data));
    }
    declare(keys, KEYS, GROUP_OPTIONS(.rule = FERRY_PARAMS_SUM, .slice_bytes = 256 * KiB));

    unsigned seed = rank;
    for (int round = 0; round < 12; round++) {
        int ways[KEYS];
        size_t start = (size_t)rand_r(&seed);
        sleep_seconds(rand_r(&seed) % 5 * 1e-3);
        for (size_t turn = 0; turn < KEYS; turn++) {
            size_t key = (start + turn * 7) % KEYS;
            ferry_tensor *tensor = &keys[key];
            for (int64_t i = 0; i < *tensor->shape; i++)
                ((float *)tensor->data)[i] = gradient_at(rank, round, key, i);
            ways[key] = rand_r(&seed) % WAYS;
            if (ways[key] == AS_ONE || ways[key] == AS_VIEW)
                assert_ok(ferry_params_reduce(trainer, tensor, ways[key] ? NULL : tensor, 1, NULL));
            else
                assert_ok(ferry_params_push(trainer, tensor, 1, NULL));
            if (ways[key] == APART)
                assert_ok(ferry_params_pull(trainer, tensor, 1, NULL));
            if (rand_r(&seed) % 8 == 0) /* sends half-filled slices, differently on each trainer */
                ferry_params_wait(trainer, tensor->name, NULL, FERRY_NOW);
        }
        for (size_t key = 0; key < KEYS; key++) {
            assert_ok(ferry_params_wait(trainer, names[key], NULL, SOON));
            if (ways[key] == AFTER_WAITING) {
                assert_ok(ferry_params_pull(trainer, &keys[key], 1, NULL));
                assert_ok(ferry_params_wait(trainer, names[key], NULL, SOON));
            }
            if (ways[key] == AS_VIEW)
                check_view(&keys[key], round, key);
            else
                check_sum(&keys[key], 0, round, key);
        }
    }
    for (size_t key = (3 - rank % 3) % 3; key < KEYS; key += 3)
        assert_ok(ferry_free(own_client, keys[key].data, NULL));
}

static void sums_are_exact_in_rank_order_whatever_the_order_of_arrival(void **state)
{
    begin(state, 4, 3);
    job_run(&job, exchange_in_every_way);
    assert_all_memory_returns();
}

static void reduce_from_the_pool(void)
{
    ferry_tensor key = vector_of("w", 1 << 20, 0);
    assert_ok(ferry_alloc(own_client, 4 * MiB, FERRY_HOST, SOON, &key.data));
    vector_set(&key, 5);
    declare(&key, 1, NULL);
    reduce(&key, NULL);
    assert_int_equal(stat_of(job.brokers[0], "clients", "trainer", "copied_bytes"), 0);
    assert_int_equal(stat_of(job.brokers[0], "clients", "ps0", "copied_bytes"), 0);
    pull(&key);
    assert_int_equal(stat_of(job.brokers[0], "clients", "trainer", "copied_bytes"), 4 * MiB);
    assert_ok(ferry_free(own_client, key.data, NULL));
}

static void pool_gradients_and_views_are_never_copied(void **state)
{
    begin(state, 1, 2);
    job_run(&job, reduce_from_the_pool);
}

static void declare_and_forget(void)
{
    ferry_tensor key = vector_of("w", 2 << 20, 0);
    for (int i = 0; i < 12; i++) {
        ferry_params_group *group;
        assert_ok(ferry_params_declare(trainer, &key, 1, NULL, SOON, &group));
        vector_set(&key, (float)(i + 2 * rank));
        assert_ok(ferry_params_reduce(trainer, &key, &key, 1, NULL));
        assert_ok(ferry_params_forget(group, SOON));
        assert_true(vector_is(&key, (float)i + 1));
    }
}

static void forgetting_a_group_finishes_it_and_frees_its_memory(void **state)
{
    begin(state, 2, 2);
    job_run(&job, declare_and_forget);
}

/* ---- Asynchronous rounds ------------------------------------------------------------------- */

#define STALENESS 3

static void run_ahead(void)
{
    ferry_tensor ones = vector_of("w", 50000, 1), total = vector_of("w", 50000, 0);
    declare(&ones, 1, GROUP_OPTIONS(.rule = FERRY_PARAMS_SUM, .staleness = STALENESS));
    if (rank == 1) {
        wait_until(shared->count);
        reduce(&ones, &total);
        return;
    }
    for (int push = 1; push <= STALENESS; push++) {
        reduce(&ones, &total);
        assert_true(vector_is(&total, (float)push));
    }
    assert_ok(ferry_params_reduce(trainer, &ones, &total, 1, NULL));
    wait_until(ferry_params_wait(trainer, NULL, NULL, BRIEFLY) == -ETIMEDOUT &&
               strstr(ferry_last_error(), "waiting for trainer 1"));
    shared->count = 1;
    wait_for_all();
    assert_true(vector_is(&total, STALENESS + 2));
    /* The slow one leaves, and then holds up nobody. */
    for (int push = 0; push < 10; push++)
        reduce(&ones, &total);
    assert_true(vector_is(&total, STALENESS + 12));
}

static void a_trainer_runs_ahead_by_the_staleness_and_no_further(void **state)
{
    begin(state, 2, 2);
    job_run(&job, run_ahead);
}

static void race(void)
{
    enum { PUSHES = 60 };
    ferry_tensor ones = vector_of("w", 90000, 1), value = vector_of("w", 90000, 0);
    declare(&value, 1,
            GROUP_OPTIONS(TUNING(.learning_rate = 4), 64 * KiB, FERRY_PARAMS_SGD, .staleness = 2));
    for (int push = 1; push <= PUSHES; push++) {
        reduce(&ones, &value);
        for (int64_t i = 0; i < *value.shape; i += 997) {
            int seen = (int)-((float *)value.data)[i];
            assert_true(seen >= push + 3 * (push - 2) && seen <= push + 3 * (push + 2));
        }
    }
    shared->count++;
    wait_until(shared->count == 4);
    pull(&value);
    assert_true(vector_is(&value, -4 * PUSHES));
}

static void asynchronous_pushes_are_each_applied_once_and_never_too_stale(void **state)
{
    begin(state, 4, 2);
    job_run(&job, race);
}

/* ---- Checkpoints --------------------------------------------------------------------------- */

static ferry_tensor weights;

static void declare_weights(int64_t elements)
{
    weights = vector_of("layer.weight", elements, 1 + (float)rank);
    ferry_params_tuning *adamw = TUNING(0.01, 0.1, .beta1 = 0.9, .beta2 = 0.99, .epsilon = 1e-8);
    declare(&weights, 1, GROUP_OPTIONS(adamw, .rule = FERRY_PARAMS_ADAMW));
    pull(&weights);
    assert_true(vector_is(&weights, 1));
}

static void take_steps(int first, int last)
{
    ferry_tensor gradient = vector_of(weights.name, *weights.shape, 0);
    for (int step = first; step <= last; step++) {
        vector_set(&gradient, gradient_at(rank, step, 0, 0));
        reduce(&gradient, &weights);
        if (shared->values[step] == 0)
            shared->values[step] = *(float *)weights.data;
        assert_true(vector_is(&weights, shared->values[step]));
    }
}

static void train_and_save(void)
{
    declare_weights(40000);
    assert_fails(ferry_params_restore(trainer, "run", SOON), ENOENT);
    take_steps(1, 2);
    assert_ok(ferry_params_save(trainer, "run", SOON));
    take_steps(3, 4);
    assert_ok(ferry_params_save(trainer, "run", SOON));
    take_steps(5, 9);
    assert_ok(ferry_params_save(trainer, "later", SOON));
}

static void restore_and_continue(void)
{
    declare_weights(40000);
    assert_ok(ferry_params_restore(trainer, "run", SOON));
    pull(&weights);
    assert_true(vector_is(&weights, shared->values[4]));
    take_steps(5, 9);
}

static void restore_into_another_model(void)
{
    declare_weights(job.servers == 2 ? 41000 : 40000);
    assert_fails(ferry_params_restore(trainer, "run", SOON), EINVAL);
    assert_error_mentions(job.servers == 2 ? "layer.weight" : "saved by 2 servers");
    assert_fails(ferry_params_save(trainer, "../run", SOON), EINVAL);
    pull(&weights);
    assert_true(vector_is(&weights, 1));
}

static void a_restored_run_continues_bit_for_bit_even_after_a_torn_save(void **state)
{
    begin(state, 2, 2);
    job_run(&job, train_and_save);
    glob_t files;
    assert_int_equal(glob(scratch_path("checkpoints/run.*"), 0, NULL, &files), 0);
    assert_int_equal(files.gl_pathc, 2);
    globfree(&files);
    /* As if the job had died once server 0 alone had written the next generation. */
    assert_int_equal(rename(scratch_path("checkpoints/later.0-of-2.1.safetensors"),
                            scratch_path("checkpoints/run.0-of-2.3.safetensors")),
                     0);
    job_run(&job, restore_and_continue);
    job_run(&job, restore_into_another_model);
    job.servers = 1;
    job_run(&job, restore_into_another_model);
}

/* ---- Mistakes ------------------------------------------------------------------------------ */

static void disagree(void)
{
    ferry_tensor keys[] = {vector_of("same", 8, 1), vector_of("fc.bias", rank == 2 ? 12 : 10, 1)};
    assert_fails(ferry_params_declare(trainer, keys, 2, NULL, SOON, NULL), EINVAL);
    assert_error_mentions("key 'fc.bias' is float32[10] on trainer 0 and float32[12] on trainer 2");
    assert_fails(ferry_params_declare(trainer, keys, rank ? 1 : 2, NULL, SOON, NULL), EINVAL);
    assert_error_mentions("trainer 0 declares key 'fc.bias' and trainer 1 does not");
    assert_fails(
        ferry_params_declare(trainer, keys, 1, GROUP_OPTIONS(.staleness = rank), SOON, NULL),
        EINVAL);
    assert_error_mentions("staleness");
    declare(keys, 1, NULL);
    reduce(keys, keys);
}

static void trainers_that_disagree_on_a_key_are_told_which_and_may_go_on(void **state)
{
    begin(state, 3, 2);
    job_run(&job, disagree);
}

static void outgrow_the_pool(void)
{
    ferry_tensor keys[] = {vector_of("fits", 4 << 20, 1), vector_of("more", 6 << 20, 1)};
    declare(&keys[0], 1, NULL);
    assert_fails(ferry_params_declare(trainer, &keys[1], 1, NULL, SOON, NULL), EPIPE);
    assert_error_mentions("key 'more' and the gradients of 3 trainers: they need 160 MiB");
}

static void a_pool_that_early_trainers_could_fill_is_refused_at_once(void **state)
{
    begin(state, 3, 2);
    job_start_servers(&job, -EPIPE);
    job_start_trainers(&job, outgrow_the_pool);
    job_finish(&job);
}

static void make_mistakes(void)
{
    ferry_tensor key = vector_of("w", 8, 1), twice[] = {key, key}, wrong = key;
    wrong.dtype = FERRY_INT32;
    assert_fails(ferry_params_declare(trainer, &wrong, 1, NULL, SOON, NULL), EINVAL);
    assert_fails(ferry_params_declare(trainer, twice, 2, NULL, SOON, NULL), EEXIST);
    ferry_params_group_options *sgd = GROUP_OPTIONS(TUNING(-1), .rule = FERRY_PARAMS_SGD);
    assert_fails(ferry_params_declare(trainer, &key, 1, sgd, SOON, NULL), EINVAL);
    assert_error_mentions("learning_rate");
    assert_fails(ferry_params_push(trainer, &key, 1, NULL), ENOENT);
    declare(&key, 1, NULL);
    assert_fails(ferry_params_pull(trainer, &key, 1, NULL), ENODATA);
    assert_fails(ferry_params_push(trainer, &wrong, 1, NULL), EINVAL);
    assert_error_mentions("'w' was declared as float32[8], but is given int32[8]");
    wrong = key;
    wrong.strides = &(int64_t){8};
    assert_fails(ferry_params_push(trainer, &wrong, 1, NULL), EINVAL);
    assert_fails(ferry_params_push(trainer, twice, 2, NULL), EINVAL);
    assert_ok(ferry_params_push(trainer, &key, 1, NULL));
    assert_fails(ferry_params_push(trainer, &key, 1, NULL), EBUSY);
    assert_fails(ferry_params_save(trainer, "run", SOON), EINVAL);

    ferry_params_trainer *other;
    ferry_params_options options = {sizeof options, .servers = "ps0"};
    assert_fails(ferry_params_join(own_client, &options, SOON, &other), EEXIST);
    options.servers = "nobody";
    assert_fails(ferry_params_join(own_client, &options, BRIEFLY, &other), ETIMEDOUT);
    assert_error_mentions("ferry params serve nobody");
    options.servers = "ps0,,ps1";
    assert_fails(ferry_params_join(own_client, &options, SOON, &other), EINVAL);
    ferry_params_server *server;
    assert_fails(ferry_params_serve(own_client, "ps0", NULL, SOON, &server), EBUSY);
    ferry_sender *stranger = sender_of(own_client, "mailbox/params.ps0", NULL);
    send_pattern(own_client, stranger, 100, 1);
    pull(&key);
    assert_true(vector_is(&key, 1));
}

static void wrong_calls_and_strangers_leave_the_job_unharmed(void **state)
{
    begin(state, 1, 1);
    job_run(&job, make_mistakes);
}

/* ---- Deaths -------------------------------------------------------------------------------- */

static const char *culprit;

/* Every round that returns is whole; the first that does not names the culprit. */
static void reduce_until_it_fails(void)
{
    ferry_tensor gradient = vector_of("w", 400000, 0), sum = vector_of("w", 400000, 0);
    declare(&gradient, 1, GROUP_OPTIONS(.rule = FERRY_PARAMS_SUM, .slice_bytes = 128 * KiB));
    int rc = 0;
    for (int round = 1; rc == 0; round++) {
        vector_set(&gradient, (float)(round << rank));
        rc = ferry_params_reduce(trainer, &gradient, &sum, 1, NULL);
        rc = rc < 0 ? rc : ferry_params_wait(trainer, NULL, NULL, SOON);
        assert_true(rc < 0 || vector_is(&sum, (float)(round * 7)));
        shared->steps[rank] = round;
    }
    assert_true(rc == -EPIPE || rc == -EHOSTDOWN || rc == -ECONNRESET);
    assert_error_mentions(culprit);
    assert_int_equal(ferry_params_push(trainer, &gradient, 1, NULL), rc);
}

static void kill_in_mid_round(void **state, const char *name, pid_t *victim)
{
    begin(state, 3, 2);
    culprit = name;
    for (int trial = 0; trial < (is_long_form() ? 20 : 4); trial++) {
        shared->steps[0] = 0;
        job_start_servers(&job, -EPIPE);
        job_start_trainers(&job, reduce_until_it_fails);
        wait_until(shared->steps[0] >= 2);
        sleep_seconds(trial * 7e-4);
        child_kill(*victim);
        *victim = 0;
        job_finish(&job);
    }
    assert_all_memory_returns();
}

static void a_killed_trainer_is_named_and_no_half_sum_is_returned(void **state)
{
    kill_in_mid_round(state, "trainer 1 (pid", &job.trainer_pids[1]);
}

static void a_killed_server_is_named_and_no_half_sum_is_returned(void **state)
{
    kill_in_mid_round(state, "parameter server 'ps1", &job.server_pids[1]);
}

static void a_lost_host_is_named(void **state)
{
    begin(state, 3, 1);
    culprit = "trainer 1 (pid";
    job_start_servers(&job, -EPIPE);
    job_start_trainers(&job, reduce_until_it_fails);
    wait_until(shared->steps[0] >= 2);
    process_pause(job.trainer_pids[1]);
    broker_kill(job.brokers[1]);
    job.trainer_pids[1] = 0;
    job_finish(&job);
}

static void dawdle(void)
{
    ferry_tensor key = vector_of("w", 1000, 1 + 2 * (float)rank);
    declare(&key, 1, NULL);
    if (rank == 1)
        wait_until(shared->count);
    assert_ok(ferry_params_reduce(trainer, &key, &key, 1, NULL));
    if (rank == 0)
        wait_until(ferry_params_wait(trainer, "w", NULL, BRIEFLY) == -ETIMEDOUT &&
                   strstr(ferry_last_error(), "key 'w' is waiting for trainer 1 (pid"));
    shared->count = 1;
    wait_for_all();
    assert_true(vector_is(&key, 2));
    if (rank == 1)
        return;
    int rc = ferry_params_reduce(trainer, &key, &key, 1, NULL);
    assert_fails(rc < 0 ? rc : ferry_params_wait(trainer, NULL, NULL, SOON), EPIPE);
    assert_error_mentions("has left the job, and others wait for it to push key 'w'");
}

static void a_late_trainer_is_named_and_one_that_leaves_early_fails_the_round(void **state)
{
    begin(state, 2, 1);
    job_start_servers(&job, -EPIPE);
    job_start_trainers(&job, dawdle);
    job_finish(&job);
}

static void give_up(void)
{
    ferry_tensor key = vector_of("w", 1000, 1);
    declare(&key, 1, GROUP_OPTIONS(.staleness = 1));
    shared->count++;
    wait_until(shared->count == 2);
    if (rank == 1) {
        ferry_params_abort(trainer, "its disk is full");
        trainer = NULL;
        return;
    }
    wait_until(ferry_params_wait(trainer, NULL, NULL, SOON) == -EPIPE);
    assert_error_mentions("trainer 1 (pid");
    assert_error_mentions("gave up: its disk is full");
}

static void a_trainer_that_aborts_fails_even_an_asynchronous_job(void **state)
{
    begin(state, 2, 2);
    job_start_servers(&job, -EPIPE);
    job_start_trainers(&job, give_up);
    job_finish(&job);
}

static void idle(void)
{
    ferry_tensor key = vector_of("w", 100000, 1);
    declare(&key, 1, NULL);
    reduce(&key, &key);
    child_report_and_hang();
}

static void an_idle_job_sleeps(void **state)
{
    begin(state, 1, 1);
    job_start_servers(&job, -EPIPE);
    job_start_trainers(&job, idle);
    child_await(job.trainer_pids[0]);
    double before =
        process_cpu_seconds(job.trainer_pids[0]) + process_cpu_seconds(job.server_pids[0]);
    sleep_seconds(0.5);
    double after =
        process_cpu_seconds(job.trainer_pids[0]) + process_cpu_seconds(job.server_pids[0]);
    assert_true(after - before < 0.03);
}

#define NEAR_AND_FAR(test) SYSTEM_TEST(test), TEST_PLACED(test, PLACED_REMOTE_SENDER)

int main(void)
{
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    const struct CMUnitTest tests[] = {
        NEAR_AND_FAR(sums_are_exact_in_rank_order_whatever_the_order_of_arrival),
        SYSTEM_TEST(pool_gradients_and_views_are_never_copied),
        NEAR_AND_FAR(forgetting_a_group_finishes_it_and_frees_its_memory),
        NEAR_AND_FAR(a_trainer_runs_ahead_by_the_staleness_and_no_further),
        NEAR_AND_FAR(asynchronous_pushes_are_each_applied_once_and_never_too_stale),
        SYSTEM_TEST(a_restored_run_continues_bit_for_bit_even_after_a_torn_save),
        NEAR_AND_FAR(trainers_that_disagree_on_a_key_are_told_which_and_may_go_on),
        SYSTEM_TEST(a_pool_that_early_trainers_could_fill_is_refused_at_once),
        SYSTEM_TEST(wrong_calls_and_strangers_leave_the_job_unharmed),
        NEAR_AND_FAR(a_killed_trainer_is_named_and_no_half_sum_is_returned),
        NEAR_AND_FAR(a_killed_server_is_named_and_no_half_sum_is_returned),
        TEST_PLACED(a_lost_host_is_named, PLACED_REMOTE_SENDER),
        NEAR_AND_FAR(a_late_trainer_is_named_and_one_that_leaves_early_fails_the_round),
        NEAR_AND_FAR(a_trainer_that_aborts_fails_even_an_asynchronous_job),
        SYSTEM_TEST(an_idle_job_sleeps),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
