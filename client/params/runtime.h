/* client/params/runtime.h: the threads and sleeps that servers and trainers have in common. */
#pragma once
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>

#include "tensorferry_params.h"

#define CAUSE_BYTES 1024 /* of a sentence that one process passes to another */
#define MILLISECONDS INT64_C(1000000)

#define container_of(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/** Start a thread that takes none of the application's signals. */
int thread_spawn(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/** A non-blocking eventfd; -1 on failure. */
int bell_create(int *bell);

/** pthread_cond_clockwait() to a deadline. Returns false once that has passed. */
bool condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, int64_t deadline);

/** Copy a caller's struct that begins with its size, or zeros for NULL. */
int options_read(void *into, size_t size, const void *given);

/* What a thread waits for besides its bell. Set `count` to 0 and add the items before each wait. */
struct agenda {
    ferry_wait_item *items;
    void **subjects;
    struct pollfd *descriptors;
    size_t count, capacity;
};

int agenda_reserve(struct agenda *agenda, size_t count);
void agenda_destroy(struct agenda *agenda);

static inline void agenda_add(struct agenda *agenda, ferry_wait_kind kind, void *handle,
                              void *subject)
{
    agenda->subjects[agenda->count] = subject;
    agenda->items[agenda->count++] = (ferry_wait_item){.handle = handle, .kind = kind};
}

/** Mark the items that are ready. If none is, sleep until that may have changed, until `bell` rings
 * or until the deadline. */
int agenda_wait(struct agenda *agenda, int bell, int64_t deadline);
