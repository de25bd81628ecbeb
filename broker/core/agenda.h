/* broker/core/agenda.h: work for later in this step, and for later in time.
 *
 * The core's objects never call each other in a circle: they put a task on the agenda. Tasks and
 * alarms are embedded in their owners, and list_remove() cancels either. */
#pragma once
#include <stdint.h>

#include "common/list.h"

struct task {
    struct list node;
    void (*run)(struct task *task);
};

struct alarm {
    struct list node;
    int64_t at;
    void (*ring)(struct alarm *alarm);
};

struct agenda {
    struct list soon;
    struct list settled; /* run only when nothing else is left, so that they see every effect */
    struct list alarms;
    int64_t next_alarm; /* no alarm is earlier */
};

void agenda_init(struct agenda *agenda);

/** Does nothing if the task is already waiting. */
static inline void task_schedule(struct list *when, struct task *task, void (*run)(struct task *))
{
    task->run = run;
    list_append(when, &task->node);
}

void alarm_set(struct agenda *agenda, struct alarm *alarm, int64_t at,
               void (*ring)(struct alarm *));

/** Ring the alarms that are due, and return whether there were any. */
bool agenda_ring(struct agenda *agenda, int64_t now);

/** Run one task, and return whether there was one. */
bool agenda_run(struct agenda *agenda);
