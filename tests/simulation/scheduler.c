/* tests/simulation/scheduler.c: fibers, and the clock that they share.
 *
 * A step is one process running for a random number of basic blocks. Time passes with the blocks
 * that are run, and jumps ahead only when every process is asleep. */
#include <errno.h>
#include <sanitizer/common_interface_defs.h>
#include <stdio.h>
#include <sys/mman.h>

#include "tests/simulation/world.h"

#define STACK_BYTES (512 * 1024)
#define BLOCK_NANOSECONDS 50
#define STEPS_MAX 20000000

#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

struct world world;

static struct fiber scheduler;
static int64_t blocks_left;

/* The compiler's own jumps, because swapcontext() makes a system call that costs more than a step.
 */
__attribute__((noinline, no_sanitize_address)) static void jump_to(struct fiber *fiber)
{
    if (!fiber->has_run) {
        fiber->has_run = true;
        setcontext(&fiber->start);
    }
    __builtin_longjmp(fiber->resumption, 1);
}

__attribute__((noinline, no_sanitize_address)) static void switch_to(struct fiber *from,
                                                                     struct fiber *to)
{
    if (__sanitizer_start_switch_fiber)
        __sanitizer_start_switch_fiber(&from->frames, to->stack, to->stack_bytes);
    from->has_run = true;
    if (__builtin_setjmp(from->resumption) == 0)
        jump_to(to);
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(from->frames, NULL, NULL);
}

static void yield(void)
{
    int code = errno;
    switch_to(&world.current->fiber, &scheduler);
    errno = code;
}

/* The compiler calls this from every basic block of the product. */
void __sanitizer_cov_trace_pc(void) // NOLINT(bugprone-reserved-identifier)
{
    if (--blocks_left > 0 || !world.current || world.current->locks_held)
        return;
    struct process *process = world.current;
    if (process->is_wanted) {
        process->is_paused = true;
        process_wake(process->watcher);
    }
    yield();
}

static void process_end(struct process *process)
{
    process->has_ended = true;
    list_remove(&process->node);
    guards_drop_all(process);
    process_wake(process->watcher);
}

static void process_main(void)
{
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(NULL, &scheduler.stack, &scheduler.stack_bytes);
    struct process *process = world.current;
    process->body(process->argument);
    unsigned descriptors = descriptors_close_all(process);
    if (descriptors || process->allocations)
        violation("it ended with %u descriptors and %jd allocations", descriptors,
                  process->allocations);
    process_end(process);
    yield();
}

struct process *process_start(const char *name, void (*body)(void *argument), void *argument)
{
    struct process *process = world_allocate(sizeof *process);
    snprintf(process->name, sizeof process->name, "%s", name);
    process->body = body;
    process->argument = argument;
    list_init(&process->completions);
    struct fiber *fiber = &process->fiber;
    void *stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    *fiber = (struct fiber){.stack = stack, .stack_bytes = STACK_BYTES};
    getcontext(&fiber->start);
    fiber->start.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES};
    makecontext(&fiber->start, process_main, 0);
    list_append(&world.processes, &process->node);
    trace("starts %s", name);
    return process;
}

void process_kill(struct process *process)
{
    trace("kills %s", process->name);
    descriptors_close_all(process);
    process_end(process);
}

void process_sleep_until(int64_t time)
{
    world.current->wake_at = time;
    yield();
}

void process_catch(struct process *process)
{
    process->watcher = world.current;
    process->is_wanted = true;
    process_sleep_until(world.now + MILLISECOND);
    process->watcher = NULL;
    process->is_wanted = false;
    process->is_paused = true;
}

void process_join(struct process *process)
{
    process->watcher = world.current;
    int64_t patience = world.now + 60 * SECOND;
    while (!process->has_ended) {
        if (world.now >= patience)
            violation("%s hangs", process->name);
        process_sleep_until(patience);
    }
}

/* Whether some news may be held up in a paused process, behind a GPU, or on its way to a broker. */
static bool is_news_pending(void)
{
    list_each (node, &world.processes) {
        const struct process *process = owner_of(node, struct process, node);
        if (process->is_paused || !list_is_empty(&process->completions) ||
            (process->host && !list_is_empty(&process->host->events)))
            return true;
    }
    return false;
}

static struct process *choose(void)
{
    struct process *runnable[256], *earliest = NULL;
    size_t count = 0;
    list_each (node, &world.processes) {
        struct process *process = owner_of(node, struct process, node);
        if (process->is_paused)
            continue;
        if (process->wake_at <= world.now)
            runnable[count++] = process;
        else if (!earliest || process->wake_at < earliest->wake_at)
            earliest = process;
    }
    if (count)
        return runnable[chance(count)];
    if (!earliest || earliest->wake_at == FERRY_FOREVER)
        violation("every process sleeps for ever");
    world.now = earliest->wake_at;
    if (is_news_pending())
        return earliest;
    check_at_rest();
    if (earliest->is_polling)
        earliest->timed_out_step = world.steps;
    return earliest;
}

void world_run(struct process *director)
{
    for (world.steps = 1; !director->has_ended; world.steps++) {
        if (world.steps == STEPS_MAX)
            violation("the world never comes to rest");
        struct process *process = world.current = choose();
        int64_t slice = blocks_left = 1 + (int64_t)chance(chance(4) ? world.slice_max : 20);
        process->wake_at = 0;
        switch_to(&scheduler, &process->fiber);
        world.now += (1 + slice - blocks_left) * BLOCK_NANOSECONDS;
        check_after_step(process);
        world.current = NULL;
    }
}
