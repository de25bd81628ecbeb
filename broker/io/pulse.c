/* broker/io/pulse.c: a sleeping thread that owns one robust futex.
 *
 * A thread has a single robust list, and the C library uses it, hence a thread of our own. The
 * list's entry stays in private memory, so nothing that a client writes is ever followed. */
#include "broker/io/pulse.h"

#include <linux/futex.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

_Static_assert(PULSE_STOPPED == FUTEX_OWNER_DIED, "the kernel sets this bit");

struct pulse {
    struct robust_list_head head;
    struct robust_list entry;
    _Atomic uint32_t *word;
    pthread_t thread;
    pthread_barrier_t meeting;
};

static void *own_until_stopped(void *context)
{
    struct pulse *pulse = context;
    pulse->entry.next = &pulse->head.list;
    pulse->head.list.next = &pulse->entry;
    pulse->head.futex_offset = (long)((uintptr_t)pulse->word - (uintptr_t)&pulse->entry);
    atomic_store(pulse->word, (uint32_t)gettid());
    syscall(SYS_set_robust_list, &pulse->head, sizeof pulse->head);
    pthread_barrier_wait(&pulse->meeting);
    pthread_barrier_wait(&pulse->meeting);
    return NULL;
}

struct pulse *pulse_start(struct namespace_page *page)
{
    struct pulse *pulse = calloc(1, sizeof *pulse);
    if (!pulse)
        return NULL;
    pulse->word = &page->pulse;
    pthread_barrier_init(&pulse->meeting, NULL, 2);
    if (pthread_create(&pulse->thread, NULL, own_until_stopped, pulse) != 0) {
        free(pulse);
        return NULL;
    }
    pthread_barrier_wait(&pulse->meeting);
    return pulse;
}

void pulse_stop(struct pulse *pulse)
{
    if (!pulse)
        return;
    atomic_store(pulse->word, PULSE_STOPPED);
    pthread_barrier_wait(&pulse->meeting);
    pthread_join(pulse->thread, NULL);
    pthread_barrier_destroy(&pulse->meeting);
    free(pulse);
}
