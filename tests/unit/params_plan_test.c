/* tests/unit/params_plan_test.c: where keys are placed, and the order in which their work runs. */
#include <errno.h>
#include <semaphore.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "client/params/plan.h"
#include "client/params/work.h"

#define KEYS 300

static int64_t sizes[KEYS];

static int plan_of(struct plan *plan, size_t count, uint64_t slice_bytes, uint32_t servers)
{
    ferry_tensor keys[KEYS];
    for (size_t i = 0; i < count; i++)
        keys[i] = (ferry_tensor){"key", .shape = &sizes[i], .ndim = 1,
                                 .dtype = i % 3 == 1 ? FERRY_BFLOAT16 : FERRY_FLOAT32};
    void *declaration;
    size_t bytes;
    ferry_params_group_options options = {.slice_bytes = slice_bytes};
    assert_int_equal(plan_declare(keys, count, &options, &declaration, &bytes), 0);
    int rc = plan_build(plan, declaration, bytes, 0, servers);
    free(declaration);
    return rc;
}

static void one_huge_layer_loads_all_servers_alike(void **state)
{
    (void)state;
    for (size_t i = 0; i < KEYS; i++)
        sizes[i] = i == 6 ? 102760448 : 64;
    for (uint32_t servers = 1; servers <= 7; servers++) {
        struct plan plan;
        assert_int_equal(plan_of(&plan, KEYS, 0, servers), 0);
        uint64_t loads[7] = {0};
        for (uint32_t i = 0; i < plan.slice_count; i++) {
            assert_true(plan.slices[i].bytes <= 4 << 20);
            loads[plan.slices[i].server] += plan.slices[i].bytes;
        }
        for (uint32_t i = 0; i < servers; i++)
            assert_in_range(loads[i] * servers, plan.bytes - plan.bytes / 1000,
                            plan.bytes + plan.bytes / 1000);
        assert_true(plan.slices[plan.slice_count - 1].piece_count > KEYS - 7);
        plan_destroy(&plan);
    }
}

static void pieces_cover_each_key_once_and_never_overlap_in_a_slice(void **state)
{
    (void)state;
    for (unsigned trial = 0, seed = 1; trial < 300; trial++) {
        size_t count = 1 + (size_t)rand_r(&seed) % KEYS;
        for (size_t i = 0; i < count; i++)
            sizes[i] = rand_r(&seed) % (1 << rand_r(&seed) % 18);
        struct plan plan;
        uint64_t slice_bytes = 256 + (uint64_t)rand_r(&seed) % (1 << rand_r(&seed) % 22);
        assert_int_equal(plan_of(&plan, count, slice_bytes, 1 + trial % 5), 0);
        for (uint32_t index = 0; index < count; index++) {
            const struct plan_key *key = &plan.keys[index];
            int64_t covered = 0;
            for (uint32_t i = key->first_piece; i < key->first_piece + key->piece_count; i++) {
                const struct plan_piece *piece = &plan.pieces[i];
                const struct plan_slice *slice = &plan.slices[piece->slice];
                uint64_t room = i + 1 < slice->first_piece + slice->piece_count ? piece[1].offset
                                                                                : slice->bytes;
                assert_true(piece->key == index && piece->begin == covered && piece->elements > 0);
                assert_true(piece->offset % FERRY_ALIGNMENT == 0);
                assert_true(piece->offset + piece->elements * plan_element_bytes(key) <= room);
                covered += piece->elements;
            }
            assert_int_equal(covered, sizes[index]);
        }
        plan_destroy(&plan);
    }
}

/* Checkpoints depend on this: 0xbf9cf968 is the published FNV-1a hash of "foobar". */
static void parameters_are_placed_by_name_and_other_groups_by_number(void **state)
{
    (void)state;
    ferry_tensor key = {"foobar", .shape = &(int64_t){1}, .ndim = 1, .dtype = FERRY_FLOAT32};
    for (ferry_params_rule rule = FERRY_PARAMS_AVERAGE; rule <= FERRY_PARAMS_ADAMW; rule++) {
        void *declaration;
        size_t bytes;
        ferry_params_group_options options = {.rule = rule};
        assert_int_equal(plan_declare(&key, 1, &options, &declaration, &bytes), 0);
        for (uint32_t group = 0; group < 3; group++) {
            struct plan plan;
            assert_int_equal(plan_build(&plan, declaration, bytes, group, 1021), 0);
            assert_int_equal(plan.slices[0].server,
                             rule >= FERRY_PARAMS_SGD ? 0xbf9cf968 % 1021 : group);
            plan_destroy(&plan);
        }
        free(declaration);
    }
}

static void bad_sizes_and_cut_declarations_are_refused(void **state)
{
    (void)state;
    struct plan plan, cut;
    sizes[0] = -1;
    assert_int_equal(plan_of(&plan, 1, 0, 2), -EINVAL);
    plan_destroy(&plan);
    sizes[0] = INT64_MAX;
    assert_int_equal(plan_of(&plan, 1, 0, 2), -EMSGSIZE);
    plan_destroy(&plan);
    sizes[0] = 5;
    assert_int_equal(plan_of(&plan, 3, 0, 2), 0);
    for (size_t bytes = 0; bytes < plan.declaration_bytes; bytes++) {
        assert_int_equal(plan_build(&cut, plan.declaration, bytes, 0, 2), -EPROTO);
        plan_destroy(&cut);
    }
    plan_destroy(&plan);
}

/* ---- The work queue ------------------------------------------------------------------------ */

#define TASKS 50
#define LARGE 200000

static sem_t entered, may_go, finished;
static uint64_t order[TASKS];
static size_t done_count;

static void hold_the_worker(struct task *task)
{
    (void)task;
    sem_post(&entered);
    sem_wait(&may_go);
}

static void note(struct task *task)
{
    order[done_count++] = task->ranked.priority;
    sem_post(&finished);
}

static void steps_start_on_their_last_input_and_run_by_priority(void **state)
{
    (void)state;
    static float input[LARGE], result[LARGE];
    input[LARGE - 1] = 3;
    struct step large = {(const void *[]){input}, result,    .elements = LARGE, .input_count = 1,
                         .dtype = FERRY_FLOAT32,  .scale = 2},
                tiny = large;
    tiny.elements = 16;
    sem_init(&entered, 0, 0), sem_init(&may_go, 0, 0), sem_init(&finished, 0, 0);
    struct work *work;
    assert_int_equal(work_start(NULL, 1, &work), 0);
    struct task holder = {.missing = 1, .step = &large, .done = hold_the_worker};
    work_satisfy(work, &holder);
    sem_wait(&entered);
    assert_true(result[LARGE - 1] == 6);

    /* With the only worker held, a tiny step still runs, and the owner's runs when it asks. */
    struct task inlined = {.missing = 2, .step = &tiny, .done = note};
    struct task owned = {.missing = 1, .done = note};
    work_satisfy(work, &owned);
    work_satisfy(work, &inlined);
    assert_int_equal(done_count, 0);
    work_satisfy(work, &inlined);
    assert_int_equal(done_count, 1);
    assert_int_equal(work_run_owned(work), 1);
    assert_int_equal(done_count, 2);

    done_count = 0;
    struct task tasks[TASKS];
    for (size_t i = 0; i < TASKS; i++) {
        tasks[i] = (struct task){{.priority = i * 37 % TASKS}, 1, &large, .done = note};
        work_satisfy(work, &tasks[i]);
    }
    sem_post(&may_go);
    for (size_t i = 0; i < 2 + TASKS; i++)
        sem_wait(&finished);
    for (size_t i = 0; i < TASKS; i++)
        assert_int_equal(order[i], i);
    work_stop(work);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_huge_layer_loads_all_servers_alike),
        cmocka_unit_test(pieces_cover_each_key_once_and_never_overlap_in_a_slice),
        cmocka_unit_test(parameters_are_placed_by_name_and_other_groups_by_number),
        cmocka_unit_test(bad_sizes_and_cut_declarations_are_refused),
        cmocka_unit_test(steps_start_on_their_last_input_and_run_by_priority),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
