/* tests/simulation/gpu.c: a stream whose work ends late, and now and then fails.
 *
 * The library's completion thread does nothing without its client's lock. So it is played by the
 * process's own fiber, wherever that is about to take the lock or sleeps without it. */
#include "client/gpu/gpu.h"
#include "tests/simulation/world.h"

struct completion {
    struct list node;
    int64_t at;
    void (*done)(void *context, int status);
    void *context;
};

// NOLINTNEXTLINE(bugprone-reserved-identifier): the linker's name
int __wrap_gpu_after(ferry_client *client, struct gpu_work *work, uint64_t gpus, void *stream,
                     void (*nearly_done)(void *context), void (*done)(void *context, int status),
                     void *context)
{
    (void)client, (void)work, (void)gpus, (void)stream, (void)nearly_done;
    struct completion *completion = world_allocate(sizeof *completion);
    int64_t delay = (int64_t)chance(chance(8) ? 100 * MICROSECOND : 3 * MILLISECOND);
    *completion = (struct completion){.at = world.now + delay, .done = done, .context = context};
    list_append(&world.current->completions, &completion->node);
    return 0;
}

static int64_t next_completion(const struct process *process)
{
    return list_is_empty(&process->completions) || process->is_completing
               ? FERRY_FOREVER
               : owner_of(process->completions.next, struct completion, node)->at;
}

void gpu_catch_up(void)
{
    struct process *process = world.current;
    while (next_completion(process) <= world.now) {
        struct completion *completion =
            owner_of(list_pop(&process->completions), struct completion, node);
        process->is_completing = true;
        guards_drop(completion->context);
        completion->done(completion->context, process->gpu_may_fail && chance(30) == 0 ? -1 : 0);
        process->is_completing = false;
        world_free(completion);
    }
}

void gpu_sleep_until(int64_t time)
{
    int64_t due = next_completion(world.current);
    process_sleep_until(due < time ? due : time);
    gpu_catch_up();
}

void gpu_drain(void)
{
    while (!list_is_empty(&world.current->completions))
        gpu_sleep_until(FERRY_FOREVER);
}
