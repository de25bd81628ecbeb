/* broker/io/loop.c: see loop.h. Timers, duties, posted tasks, and when to spin or sleep.
 *
 * A turn serves descriptors, timers and posted tasks, and then steps the duties, which so act on
 * the whole batch. The loop sleeps only after a turn that found nothing to do. */
#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>
#include <utlist.h>

#include "broker/io/log.h"
#include "broker/io/poller.h"
#include "common/crowding.h"

#define UNSET SIZE_MAX

struct timer {
    struct loop *loop;
    void (*fire)(void *context);
    void *context;
    int64_t when;
    size_t place; /* in the heap, or UNSET */
};

struct duty {
    struct loop *loop;
    struct duty_cycle cycle;
    void *context;
    struct duty *prev, *next;
};

struct task {
    void (*run)(void *context);
    void *context;
    struct task *next;
};

struct loop {
    struct poller *poller;
    int64_t now, spin, worked_at, crowded_until;
    bool is_turning, has_worked;

    struct timer **heap; /* earliest first, with room for every timer that exists */
    size_t heap_count, timer_count, heap_capacity;

    struct duty *duties, *next_duty;

    _Atomic(struct task *) posted; /* newest first */
    atomic_bool may_sleep;         /* only then does a post cost a system call */
    int bell;
    struct watch *bell_watch;
};

static int64_t read_clock(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * NS_PER_SECOND + time.tv_nsec;
}

int64_t loop_now(const struct loop *loop)
{
    return loop->is_turning ? loop->now : read_clock();
}

struct watch *loop_watch(struct loop *loop, int fd, short events,
                         void (*ready)(void *context, short events), void *context)
{
    struct watch *watch = malloc(sizeof *watch);
    if (!watch)
        return NULL;
    *watch = (struct watch){
        .poller = loop->poller, .ready = ready, .context = context, .fd = fd, .events = events};
    if (loop->poller->add(watch) < 0) {
        free(watch);
        return NULL;
    }
    return watch;
}

void loop_rewatch(struct watch *watch, short events)
{
    if (watch->events == events)
        return;
    watch->events = events;
    watch->poller->change(watch);
}

void loop_unwatch(struct watch *watch)
{
    if (!watch)
        return;
    watch->ready = NULL;
    watch->poller->remove(watch);
}

static void heap_put(struct loop *loop, size_t place, struct timer *timer)
{
    loop->heap[place] = timer;
    timer->place = place;
}

/* Put `timer` where it belongs, starting from the vacant `place`. */
static void heap_settle(struct loop *loop, size_t place, struct timer *timer)
{
    struct timer **heap = loop->heap;
    for (; place && timer->when < heap[(place - 1) / 2]->when; place = (place - 1) / 2)
        heap_put(loop, place, heap[(place - 1) / 2]);
    for (size_t child; (child = 2 * place + 1) < loop->heap_count; place = child) {
        if (child + 1 < loop->heap_count && heap[child + 1]->when < heap[child]->when)
            child++;
        if (heap[child]->when >= timer->when)
            break;
        heap_put(loop, place, heap[child]);
    }
    heap_put(loop, place, timer);
}

struct timer *loop_timer(struct loop *loop, void (*fire)(void *context), void *context)
{
    if (loop->timer_count == loop->heap_capacity) {
        size_t capacity = 2 * loop->heap_capacity + 16;
        struct timer **heap = reallocarray(loop->heap, capacity, sizeof(struct timer *));
        if (!heap)
            return NULL;
        loop->heap = heap;
        loop->heap_capacity = capacity;
    }
    struct timer *timer = malloc(sizeof *timer);
    if (!timer)
        return NULL;
    *timer = (struct timer){.loop = loop, .fire = fire, .context = context, .place = UNSET};
    loop->timer_count++;
    return timer;
}

void loop_timer_set(struct timer *timer, int64_t when)
{
    struct loop *loop = timer->loop;
    timer->when = when;
    if (when != INT64_MAX) {
        heap_settle(loop, timer->place == UNSET ? loop->heap_count++ : timer->place, timer);
    } else if (timer->place != UNSET) {
        struct timer *last = loop->heap[--loop->heap_count];
        if (last != timer)
            heap_settle(loop, timer->place, last);
        timer->place = UNSET;
    }
}

void loop_timer_free(struct timer *timer)
{
    if (!timer)
        return;
    loop_timer_set(timer, INT64_MAX);
    timer->loop->timer_count--;
    free(timer);
}

static void fire_timers(struct loop *loop)
{
    /* Bounded, because a timer may set itself to a time that has passed. */
    for (size_t left = loop->heap_count; left && loop->heap_count; left--) {
        struct timer *timer = loop->heap[0];
        if (timer->when > loop->now)
            break;
        loop_timer_set(timer, INT64_MAX);
        timer->fire(timer->context);
    }
}

struct duty *loop_add_duty(struct loop *loop, const struct duty_cycle *cycle, void *context)
{
    struct duty *duty = malloc(sizeof *duty);
    if (!duty)
        return NULL;
    *duty = (struct duty){.loop = loop, .cycle = *cycle, .context = context};
    /* The first duty, the core, goes last: it acts on what the others found in the same turn. */
    DL_PREPEND(loop->duties, duty);
    loop->has_worked = true;
    return duty;
}

void loop_remove_duty(struct duty *duty)
{
    if (!duty)
        return;
    struct loop *loop = duty->loop;
    if (loop->next_duty == duty)
        loop->next_duty = duty->next;
    DL_DELETE(loop->duties, duty);
    free(duty);
}

static bool step_duties(struct loop *loop)
{
    bool has_worked = false;
    for (struct duty *duty = loop->duties; duty; duty = loop->next_duty) {
        loop->next_duty = duty->next;
        has_worked |= duty->cycle.step(duty->context);
    }
    return has_worked;
}

void loop_post(struct loop *loop, void (*run)(void *context), void *context)
{
    struct task *task = malloc(sizeof *task);
    if (!task) {
        log_error("out of memory");
        abort();
    }
    *task = (struct task){.run = run, .context = context, .next = loop->posted};
    while (!atomic_compare_exchange_weak(&loop->posted, &task->next, task))
        continue;
    if (atomic_exchange(&loop->may_sleep, false))
        eventfd_write(loop->bell, 1);
}

static bool run_posted(struct loop *loop)
{
    if (!loop->posted)
        return false;
    struct task *newest = atomic_exchange(&loop->posted, NULL), *oldest = NULL, *task, *next;
    LL_FOREACH_SAFE (newest, task, next)
        LL_PREPEND(oldest, task);
    LL_FOREACH_SAFE (oldest, task, next) {
        task->run(task->context);
        free(task);
    }
    return true;
}

static void silence_bell(void *context, short events)
{
    (void)events;
    struct loop *loop = context;
    eventfd_t rings;
    eventfd_read(loop->bell, &rings);
}

/* Returns how long the loop may sleep. */
static int64_t prepare_to_sleep(struct loop *loop, int64_t wake_at)
{
    for (struct duty *duty = loop->duties; duty && wake_at; duty = loop->next_duty) {
        loop->next_duty = duty->next;
        int64_t latest =
            duty->cycle.prepare_to_sleep ? duty->cycle.prepare_to_sleep(duty->context) : INT64_MAX;
        wake_at = latest < wake_at ? latest : wake_at;
    }
    if (loop->heap_count && loop->heap[0]->when < wake_at)
        wake_at = loop->heap[0]->when;
    loop->may_sleep = true;
    if (loop->posted)
        return 0;
    int64_t now = read_clock();
    return wake_at == INT64_MAX ? INT64_MAX : wake_at > now ? wake_at - now : 0;
}

void loop_turn(struct loop *loop, int64_t deadline)
{
    int64_t timeout = 0;
    if (!loop->has_worked) {
        bool is_crowded = loop->now < loop->crowded_until;
        if (is_crowded || loop->now - loop->worked_at >= loop->spin)
            timeout = prepare_to_sleep(loop, deadline);
        /* The client that we are waiting for may be waiting for this very core. */
        if (timeout == 0 && !is_crowded) {
            sched_yield();
            if (read_clock() - loop->now > CROWDED_YIELD_NS)
                loop->crowded_until = loop->now + CROWDED_PAUSE_NS;
        }
    }
    loop->poller->wait(loop->poller, timeout);
    atomic_store_explicit(&loop->may_sleep, false, memory_order_relaxed);

    loop->now = read_clock();
    loop->is_turning = true;
    loop->has_worked = loop->poller->dispatch(loop->poller);
    fire_timers(loop);
    loop->has_worked |= run_posted(loop);
    bool has_stepped = step_duties(loop);
    loop->has_worked |= has_stepped;
    if (loop->has_worked)
        loop->worked_at = loop->spin ? read_clock() : loop->now;
    loop->is_turning = false;
}

const char *loop_name(const struct loop *loop)
{
    return loop->poller->name;
}

void loop_set_spin(struct loop *loop, int64_t nanoseconds)
{
    loop->spin = nanoseconds;
}

static int create_poller(enum loop_kind kind, struct poller **poller)
{
    if (kind != LOOP_EPOLL) {
        int rc = poller_create_uring(poller);
        if (rc == 0 || kind == LOOP_IO_URING)
            return rc;
        log_fallback("epoll",
                     "io_uring is not available (%s), so the broker runs on epoll; allow io_uring "
                     "in the seccomp profile and in kernel.io_uring_disabled, or set "
                     "broker.loop = epoll",
                     strerror(-rc));
    }
    return poller_create_epoll(poller);
}

int loop_create(enum loop_kind kind, struct loop **created)
{
    struct loop *loop = calloc(1, sizeof *loop);
    if (!loop)
        return -ENOMEM;
    int rc = create_poller(kind, &loop->poller);
    if (rc < 0) {
        free(loop);
        return rc;
    }
    loop->now = read_clock();
    loop->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (loop->bell >= 0)
        loop->bell_watch = loop_watch(loop, loop->bell, POLLIN, silence_bell, loop);
    if (!loop->bell_watch) {
        rc = -errno;
        loop_destroy(loop);
        return rc;
    }
    *created = loop;
    return 0;
}

void loop_destroy(struct loop *loop)
{
    while (run_posted(loop))
        continue;
    loop_unwatch(loop->bell_watch);
    loop->poller->destroy(loop->poller);
    if (loop->bell >= 0)
        close(loop->bell);
    free(loop->heap);
    free(loop);
}
