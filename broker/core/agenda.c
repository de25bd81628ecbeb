/* broker/core/agenda.c: tasks and alarms. Nearly every alarm is cancelled before it rings, so they
 * are kept unsorted and looked through only when the earliest one is due. */
#include "broker/core/agenda.h"

void agenda_init(struct agenda *agenda)
{
    list_init(&agenda->soon);
    list_init(&agenda->settled);
    list_init(&agenda->alarms);
    agenda->next_alarm = INT64_MAX;
}

void alarm_set(struct agenda *agenda, struct alarm *alarm, int64_t at, void (*ring)(struct alarm *))
{
    alarm->at = at;
    alarm->ring = ring;
    list_append(&agenda->alarms, &alarm->node);
    if (at < agenda->next_alarm)
        agenda->next_alarm = at;
}

bool agenda_ring(struct agenda *agenda, int64_t now)
{
    if (now < agenda->next_alarm)
        return false;
    struct list due;
    list_init(&due);
    agenda->next_alarm = INT64_MAX;
    list_each (node, &agenda->alarms) {
        int64_t at = owner_of(node, struct alarm, node)->at;
        if (at <= now) {
            list_remove(node);
            list_append(&due, node);
        } else if (at < agenda->next_alarm) {
            agenda->next_alarm = at;
        }
    }
    bool any = !list_is_empty(&due);
    for (struct list *node; (node = list_pop(&due));) {
        struct alarm *alarm = owner_of(node, struct alarm, node);
        alarm->ring(alarm);
    }
    return any;
}

bool agenda_run(struct agenda *agenda)
{
    struct list *node = list_pop(list_is_empty(&agenda->soon) ? &agenda->settled : &agenda->soon);
    if (!node)
        return false;
    struct task *task = owner_of(node, struct task, node);
    task->run(task);
    return true;
}
