/* client/params/runtime.c: see runtime.h. */
#include "client/params/runtime.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "client/params/failure.h"

#define SECOND (1000 * MILLISECONDS)

int thread_spawn(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int rc = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (rc)
        return fail(-rc, "cannot start a thread: %s; raise `ulimit -u`", strerror(rc));
    pthread_setname_np(*thread, name);
    return 0;
}

int bell_create(int *bell)
{
    *bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int code = errno;
    return *bell < 0 ? fail(-code, "cannot make an eventfd: %s; raise `ulimit -n`", strerror(code))
                     : 0;
}

bool condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, int64_t deadline)
{
    if (deadline <= FERRY_NOW)
        return false;
    struct timespec until = {deadline / SECOND, deadline % SECOND};
    return pthread_cond_clockwait(condition, lock, CLOCK_MONOTONIC, &until) != ETIMEDOUT;
}

int options_read(void *into, size_t size, const void *given)
{
    memset(into, 0, size);
    if (!given)
        return 0;
    size_t given_size = *(const size_t *)given;
    if (given_size < sizeof(size_t))
        return fail(-EINVAL, "a struct has a `size` of %zu: set it to its sizeof", given_size);
    memcpy(into, given, given_size < size ? given_size : size);
    return 0;
}

int agenda_reserve(struct agenda *agenda, size_t count)
{
    agenda->count = 0;
    if (count < agenda->capacity)
        return 0;
    agenda_destroy(agenda);
    size_t capacity = 2 * count + 1;
    agenda->items = calloc(capacity, sizeof(*agenda->items));
    agenda->subjects = calloc(capacity, sizeof(*agenda->subjects));
    agenda->descriptors = calloc(capacity, sizeof(*agenda->descriptors));
    if (!agenda->items || !agenda->subjects || !agenda->descriptors)
        return fail_out_of_memory();
    agenda->capacity = capacity;
    return 0;
}

void agenda_destroy(struct agenda *agenda)
{
    free(agenda->items);
    free(agenda->subjects);
    free(agenda->descriptors);
    *agenda = (struct agenda){0};
}

int agenda_wait(struct agenda *agenda, int bell, int64_t deadline)
{
    int ready = agenda->count ? ferry_arm(agenda->items, agenda->count) : 0;
    if (ready != 0)
        return ready;

    /* The items of one sender are added together, and share a descriptor. */
    struct pollfd *descriptors = agenda->descriptors;
    nfds_t count = 1;
    descriptors[0] = (struct pollfd){.fd = bell, .events = POLLIN};
    for (size_t i = 0; i < agenda->count; i++)
        if (agenda->items[i].fd != descriptors[count - 1].fd)
            descriptors[count++] = (struct pollfd){.fd = agenda->items[i].fd, .events = POLLIN};

    int64_t left = deadline == FERRY_FOREVER ? 0 : deadline - ferry_deadline(0);
    struct timespec timeout = {left > 0 ? left / SECOND : 0, left > 0 ? left % SECOND : 0};
    if (ppoll(descriptors, count, deadline == FERRY_FOREVER ? NULL : &timeout, NULL) < 0) {
        int code = errno;
        return code == EINTR ? 0 : fail(-code, "cannot wait: %s", strerror(code));
    }
    eventfd_t rings;
    if (descriptors[0].revents)
        eventfd_read(bell, &rings);
    return 0;
}
