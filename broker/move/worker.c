/* broker/move/worker.c: see worker.h.
 *
 * An endpoint is either hot, and stepped on every turn, or cold, with its descriptor armed for one
 * shot. One that has no descriptor, or was told to try again, stays hot and bounds the sleep. */
#include "broker/move/worker.h"

#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "broker/io/loop.h"
#include "common/crowding.h"

#define MICROSECOND INT64_C(1000)
#define THREAD_SPIN (50 * MICROSECOND)
#define COOL_AFTER (500 * MICROSECOND)   /* in a worker that is too busy to sleep */
#define POLLED_SPIN (2000 * MICROSECOND) /* of an endpoint without a descriptor */
#define NAP_MIN (50 * MICROSECOND)
#define POLLED_NAP_MAX (5000 * MICROSECOND)
#define RETRY_NAP_MAX (50000 * MICROSECOND)

struct worker {
    struct worker *conductor; /* itself, if it has no thread */
    int epoll, bell;
    struct list hot;

    /* Endpoints: for a thread those that were woken, for the conductor those that have news. */
    pthread_mutex_t inbox_lock;
    struct list inbox;
    atomic_bool is_asleep;

    /* The conductor's. */
    struct loop *loop;
    struct watch *watch;
    struct duty *duty;

    /* A thread's. */
    pthread_t thread;
    pthread_mutex_t turn;
    atomic_bool is_wanted, is_stopping;
    int64_t crowded_until;
};

static bool has_thread(const struct worker *worker)
{
    return worker->conductor != worker;
}

static int64_t now_of(const struct worker *worker)
{
    if (!has_thread(worker))
        return loop_now(worker->loop);
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * NS_PER_SECOND + time.tv_nsec;
}

static void inbox_put(struct worker *worker, struct list *node)
{
    pthread_mutex_lock(&worker->inbox_lock);
    list_append(&worker->inbox, node);
    bool was_asleep = worker->is_asleep;
    worker->is_asleep = false;
    pthread_mutex_unlock(&worker->inbox_lock);
    if (was_asleep)
        eventfd_write(worker->bell, 1);
}

static struct list *inbox_take(struct worker *worker)
{
    pthread_mutex_lock(&worker->inbox_lock);
    worker->is_asleep = false;
    struct list *node = list_pop(&worker->inbox);
    pthread_mutex_unlock(&worker->inbox_lock);
    return node;
}

static void inbox_forget(struct worker *worker, struct list *node)
{
    pthread_mutex_lock(&worker->inbox_lock);
    list_remove(node);
    pthread_mutex_unlock(&worker->inbox_lock);
}

static void heat(struct endpoint *endpoint, int64_t now)
{
    endpoint->active_at = now;
    list_append(&endpoint->worker->hot, &endpoint->hot);
}

/* Returns whether the descriptor is armed. */
static bool cool(struct endpoint *endpoint)
{
    struct epoll_event event = {.events = EPOLLIN | EPOLLONESHOT, .data.ptr = endpoint};
    if (endpoint->fd < 0 || !endpoint_may_sleep(endpoint) ||
        epoll_ctl(endpoint->worker->epoll, EPOLL_CTL_MOD, endpoint->fd, &event) < 0)
        return false;
    if (!endpoint->is_blocked)
        list_remove(&endpoint->hot);
    return true;
}

static void collect_events(void *context, short ignored)
{
    (void)ignored;
    struct worker *worker = context;
    struct epoll_event events[64];
    int count = epoll_wait(worker->epoll, events, 64, 0);
    for (int i = 0; i < count; i++) {
        struct endpoint *endpoint = events[i].data.ptr;
        eventfd_t rings;
        if (!endpoint)
            eventfd_read(worker->bell, &rings);
        else if (!list_is_listed(&endpoint->hot)) /* a refused connection must not undo back-off */
            heat(endpoint, now_of(worker));
    }
}

static bool step_endpoints(struct worker *worker, int64_t now)
{
    bool has_worked = false;
    list_each (node, &worker->hot) {
        struct endpoint *endpoint = owner_of(node, struct endpoint, hot);
        endpoint->is_woken = false;
        bool is_active = endpoint_step(endpoint);
        has_worked |= is_active;
        if (endpoint->state == ENDPOINT_FAILED)
            list_remove(node);
        else if (is_active)
            endpoint->active_at = now;
        else if (now - endpoint->active_at > COOL_AFTER && !endpoint->is_blocked)
            cool(endpoint);
        if (endpoint->has_news) {
            endpoint->has_news = false;
            inbox_put(worker->conductor, &endpoint->reported);
        }
    }
    return has_worked;
}

/* The longer an endpoint has been quiet, the less often it is asked. */
static int64_t next_poll(const struct endpoint *endpoint, int64_t now)
{
    int64_t quiet = now - endpoint->active_at, nap = NAP_MIN + quiet / 8;
    int64_t longest = endpoint->fd < 0 ? POLLED_NAP_MAX : RETRY_NAP_MAX;
    if (endpoint->fd < 0 && quiet < POLLED_SPIN && now >= endpoint->worker->crowded_until)
        return 0;
    return now + (nap < longest ? nap : longest);
}

static int64_t prepare_to_sleep(void *context)
{
    struct worker *worker = context;
    int64_t wake_at = INT64_MAX, now = now_of(worker);
    list_each (node, &worker->hot) {
        struct endpoint *endpoint = owner_of(node, struct endpoint, hot);
        if (endpoint->is_woken || (endpoint->fd >= 0 && !cool(endpoint)))
            return 0;
        if (list_is_listed(node) && next_poll(endpoint, now) < wake_at)
            wake_at = next_poll(endpoint, now);
    }
    pthread_mutex_lock(&worker->inbox_lock);
    bool is_asleep = wake_at && list_is_empty(&worker->inbox);
    worker->is_asleep = is_asleep;
    pthread_mutex_unlock(&worker->inbox_lock);
    return is_asleep ? wake_at : 0;
}

bool worker_step(void *conductor)
{
    struct worker *worker = conductor;
    worker->is_asleep = false; /* so that its own news rings no bell */
    bool has_worked = step_endpoints(worker, now_of(worker));
    for (struct list *node; (node = inbox_take(worker));) {
        struct endpoint *endpoint = owner_of(node, struct endpoint, reported);
        endpoint->report(endpoint->owner);
        has_worked = true;
    }
    return has_worked;
}

static void *run(void *context)
{
    struct worker *worker = context;
    for (int64_t worked_at = 0; !worker->is_stopping;) {
        pthread_mutex_lock(&worker->turn);
        int64_t now = now_of(worker);
        collect_events(worker, 0);
        for (struct list *node; (node = inbox_take(worker));)
            heat(owner_of(node, struct endpoint, woken), now);
        bool has_worked = step_endpoints(worker, now);
        if (has_worked)
            worked_at = now = now_of(worker);
        bool may_spin = now - worked_at < THREAD_SPIN && now >= worker->crowded_until;
        int64_t wake_at = has_worked || may_spin ? 0 : prepare_to_sleep(worker);
        pthread_mutex_unlock(&worker->turn);

        /* The ring that announces the stop may have been collected in this very turn. */
        if (wake_at > now && !worker->is_stopping) {
            struct timespec nap = {(wake_at - now) / NS_PER_SECOND,
                                   (wake_at - now) % NS_PER_SECOND};
            ppoll(&(struct pollfd){.fd = worker->epoll, .events = POLLIN}, 1,
                  wake_at == INT64_MAX ? NULL : &nap, NULL);
        } else if (!has_worked) {
            sched_yield(); /* whoever it waits for may be waiting for this very core */
            if (now_of(worker) - now > CROWDED_YIELD_NS)
                worker->crowded_until = now + CROWDED_PAUSE_NS;
        }
        /* A mutex is not fair: without this, a busy thread would keep it for ever. */
        while (worker->is_wanted)
            sched_yield();
    }
    return NULL;
}

static void discard(struct worker *worker)
{
    int error = errno;
    loop_remove_duty(worker->duty);
    loop_unwatch(worker->watch);
    if (worker->epoll >= 0)
        close(worker->epoll);
    if (worker->bell >= 0)
        close(worker->bell);
    free(worker);
    errno = error;
}

static struct worker *allocate(void)
{
    struct worker *worker = malloc(sizeof *worker);
    if (!worker)
        return NULL;
    *worker = (struct worker){.conductor = worker,
                              .epoll = epoll_create1(EPOLL_CLOEXEC),
                              .bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                              .inbox_lock = PTHREAD_MUTEX_INITIALIZER,
                              .turn = PTHREAD_MUTEX_INITIALIZER};
    list_init(&worker->hot);
    list_init(&worker->inbox);
    struct epoll_event event = {.events = EPOLLIN};
    if (worker->epoll >= 0 && worker->bell >= 0 &&
        epoll_ctl(worker->epoll, EPOLL_CTL_ADD, worker->bell, &event) == 0)
        return worker;
    discard(worker);
    return NULL;
}

struct worker *worker_create(struct loop *loop)
{
    static const struct duty_cycle cycle = {worker_step, prepare_to_sleep};
    struct worker *worker = allocate();
    if (!worker)
        return NULL;
    worker->loop = loop;
    worker->watch = loop_watch(loop, worker->epoll, POLLIN, collect_events, worker);
    worker->duty = loop_add_duty(loop, &cycle, worker);
    if (worker->watch && worker->duty)
        return worker;
    discard(worker);
    return NULL;
}

struct worker *worker_spawn(struct worker *conductor, const char *name, pthread_t *thread)
{
    struct worker *worker = allocate();
    if (!worker)
        return NULL;
    worker->conductor = conductor;
    if ((errno = pthread_create(&worker->thread, NULL, run, worker))) {
        discard(worker);
        return NULL;
    }
    pthread_setname_np(worker->thread, name);
    *thread = worker->thread;
    return worker;
}

void worker_destroy(struct worker *worker)
{
    if (!worker)
        return;
    if (has_thread(worker)) {
        worker->is_stopping = true;
        eventfd_write(worker->bell, 1);
        pthread_join(worker->thread, NULL);
    }
    discard(worker);
}

void worker_hold(struct worker *worker)
{
    worker->is_wanted = true;
    pthread_mutex_lock(&worker->turn);
    worker->is_wanted = false;
}

void worker_release(struct worker *worker)
{
    pthread_mutex_unlock(&worker->turn);
}

int worker_add(struct worker *worker, struct endpoint *endpoint)
{
    struct epoll_event event = {.events = EPOLLONESHOT, .data.ptr = endpoint};
    if (endpoint->fd >= 0 && epoll_ctl(worker->epoll, EPOLL_CTL_ADD, endpoint->fd, &event) < 0)
        return -errno;
    endpoint->worker = worker;
    worker_wake(endpoint);
    return 0;
}

void worker_remove(struct endpoint *endpoint)
{
    struct worker *worker = endpoint->worker;
    if (!worker)
        return;
    if (endpoint->fd >= 0)
        epoll_ctl(worker->epoll, EPOLL_CTL_DEL, endpoint->fd, NULL);
    list_remove(&endpoint->hot);
    inbox_forget(worker, &endpoint->woken);
    inbox_forget(worker->conductor, &endpoint->reported);
}

void worker_wake(struct endpoint *endpoint)
{
    struct worker *worker = endpoint->worker;
    if (has_thread(worker)) {
        inbox_put(worker, &endpoint->woken);
    } else {
        endpoint->is_woken = true;
        heat(endpoint, now_of(worker));
    }
}
