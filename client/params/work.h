/* client/params/work.h: a server's flat work queue.
 *
 * A task counts its missing inputs, and whoever supplies the last one starts it. There is no graph:
 * a task's `done` satisfies those that depend on it. Where it runs follows from what it is:
 *
 *   no step          on the owner, the thread that talks to the trainers
 *   a GPU's step     on the one launching thread, with all others that are ready
 *   a tiny step      inline
 *   any other step   on the host threads, in parts, lowest priority first */
#pragma once
#include <stdatomic.h>

#include "client/params/accelerator.h"
#include "client/params/ranking.h"

struct task {
    struct ranked ranked;
    _Atomic uint32_t missing;
    const struct step *step;
    void (*done)(struct task *task); /* may arm the task again, or free it */

    /* The queue's own. */
    struct task *next;
    uint32_t parts, parts_taken;
    _Atomic uint32_t parts_left;
};

struct work;

/** Steps run on `gpu`, or if that is NULL on `threads` threads. */
int work_start(struct accelerator *gpu, uint32_t threads, struct work **started);

/** Finish the steps that are running and drop the other tasks. NULL is ignored. */
void work_stop(struct work *work);

/** Supply one input. Any thread may call this. */
void work_satisfy(struct work *work, struct task *task);

/** Run the owner's tasks, and return how many there were, or the error of a failed launch. */
int work_run_owned(struct work *work);

/** Turns readable when work_run_owned() has more to do. The owner reads it, to clear it. */
int work_bell(const struct work *work);
