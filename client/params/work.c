/* client/params/work.c: the threads behind work.h. One lock guards the ready steps; the owner's
 * tasks are a lock-free stack, whose first entry rings its bell. */
#include "client/params/work.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "client/params/failure.h"
#include "client/params/runtime.h"

/* Waking a thread costs more than this many additions. */
#define INLINE_ELEMENTS_MAX 8192
/* Small enough that an urgent step waits some tens of microseconds at most. */
#define PART_ELEMENTS (512 * (size_t)STEP_GRAIN)
#define LAUNCH_STEPS_MAX 1024

struct work {
    step_kernel *kernel;
    struct accelerator *gpu;
    int bell;
    _Atomic(struct task *) owned;
    _Atomic int failure;
    char failure_text[CAUSE_BYTES];

    pthread_mutex_t lock;
    pthread_cond_t has_work;
    struct ranked *ready;
    bool is_stopping;
    uint32_t thread_count;
    pthread_t threads[];
};

/* With the lock held. Returns false when it is time to stop. */
static bool await_ready(struct work *work)
{
    while (!work->ready && !work->is_stopping)
        pthread_cond_wait(&work->has_work, &work->lock);
    return !work->is_stopping;
}

static void *run_on_host(void *argument)
{
    struct work *work = argument;
    pthread_mutex_lock(&work->lock);
    while (await_ready(work)) {
        struct task *task = container_of(work->ready, struct task, ranked);
        size_t begin = task->parts_taken++ * PART_ELEMENTS, end = begin + PART_ELEMENTS;
        if (task->parts_taken == task->parts) {
            ranking_take(&work->ready);
            end = task->step->elements;
        }
        bool has_more = work->ready;
        pthread_mutex_unlock(&work->lock);
        if (has_more) /* each thread wakes the next, which spares the owner */
            pthread_cond_signal(&work->has_work);

        work->kernel(task->step, begin, end);
        if (atomic_fetch_sub(&task->parts_left, 1) == 1)
            task->done(task);
        pthread_mutex_lock(&work->lock);
    }
    pthread_mutex_unlock(&work->lock);
    return NULL;
}

static void *run_on_gpu(void *argument)
{
    struct work *work = argument;
    struct task *tasks[LAUNCH_STEPS_MAX];
    const struct step *steps[LAUNCH_STEPS_MAX];
    int rc = 0;
    while (rc == 0) {
        size_t count = 0;
        pthread_mutex_lock(&work->lock);
        bool goes_on = await_ready(work);
        for (; goes_on && work->ready && count < LAUNCH_STEPS_MAX; count++) {
            tasks[count] = container_of(ranking_take(&work->ready), struct task, ranked);
            steps[count] = tasks[count]->step;
        }
        pthread_mutex_unlock(&work->lock);
        if (!goes_on)
            return NULL;
        rc = accelerator_run(work->gpu, steps, count);
        for (size_t i = 0; rc == 0 && i < count; i++)
            tasks[i]->done(tasks[i]);
    }
    snprintf(work->failure_text, sizeof(work->failure_text), "%s", ferry_last_error());
    work->failure = rc;
    eventfd_write(work->bell, 1);
    return NULL;
}

static void hand_to_owner(struct work *work, struct task *task)
{
    struct task *newest = atomic_load(&work->owned);
    do
        task->next = newest;
    while (!atomic_compare_exchange_weak(&work->owned, &newest, task));
    if (!newest)
        eventfd_write(work->bell, 1);
}

void work_satisfy(struct work *work, struct task *task)
{
    if (atomic_fetch_sub(&task->missing, 1) != 1)
        return;
    const struct step *step = task->step;
    if (!step) {
        hand_to_owner(work, task);
    } else if (!work->gpu && step->elements * (step->input_count + 1) <= INLINE_ELEMENTS_MAX) {
        work->kernel(step, 0, step->elements);
        task->done(task);
    } else {
        task->parts = (uint32_t)((step->elements + PART_ELEMENTS - 1) / PART_ELEMENTS);
        task->parts_taken = 0;
        atomic_store_explicit(&task->parts_left, task->parts, memory_order_relaxed);
        pthread_mutex_lock(&work->lock);
        bool was_empty = !work->ready;
        ranking_add(&work->ready, &task->ranked);
        pthread_mutex_unlock(&work->lock);
        if (was_empty)
            pthread_cond_signal(&work->has_work);
    }
}

int work_run_owned(struct work *work)
{
    if (work->failure)
        return fail(work->failure, "%s", work->failure_text);
    struct task *oldest = NULL;
    for (struct task *task = atomic_exchange(&work->owned, NULL), *older; task; task = older) {
        older = task->next;
        task->next = oldest;
        oldest = task;
    }
    int count = 0;
    for (struct task *task = oldest, *newer; task; task = newer, count++) {
        newer = task->next;
        task->done(task);
    }
    return count;
}

int work_bell(const struct work *work)
{
    return work->bell;
}

int work_start(struct accelerator *gpu, uint32_t threads, struct work **started)
{
    if (gpu)
        threads = 1;
    struct work *work = calloc(1, sizeof(*work) + threads * sizeof(pthread_t));
    if (!work)
        return fail_out_of_memory();
    size_t variants;
    work->kernel = kernel_variants(&variants)->run;
    work->gpu = gpu;
    pthread_mutex_init(&work->lock, NULL);
    pthread_cond_init(&work->has_work, NULL);
    int rc = bell_create(&work->bell);
    if (rc == 0 && gpu)
        rc = accelerator_prepare(gpu);
    while (rc == 0 && work->thread_count < threads) {
        rc = thread_spawn(&work->threads[work->thread_count], "params-work",
                          work->gpu ? run_on_gpu : run_on_host, work);
        work->thread_count += rc == 0;
    }
    if (rc < 0)
        work_stop(work);
    else
        *started = work;
    return rc;
}

void work_stop(struct work *work)
{
    if (!work)
        return;
    pthread_mutex_lock(&work->lock);
    work->is_stopping = true;
    pthread_cond_broadcast(&work->has_work);
    pthread_mutex_unlock(&work->lock);
    for (uint32_t i = 0; i < work->thread_count; i++)
        pthread_join(work->threads[i], NULL);
    if (work->bell >= 0)
        close(work->bell);
    pthread_cond_destroy(&work->has_work);
    pthread_mutex_destroy(&work->lock);
    free(work);
}
