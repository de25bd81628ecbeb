/* broker/io/loop.h: the conductor's event loop, on io_uring or, where that is forbidden, on epoll.
 *
 * It reports readiness, level-triggered, so one set of callers serves both. Everything but
 * loop_post() belongs to the conductor's thread. Any callback may add, change or remove any watch,
 * timer or duty, its own included, and free it at once. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define NS_PER_SECOND INT64_C(1000000000)

struct loop;
struct watch;
struct timer;
struct duty;

/** CLOCK_MONOTONIC in nanoseconds, as of this turn of the loop. */
int64_t loop_now(const struct loop *loop);

/** Call `ready` while `fd` has any of poll's `events`, or has hung up or failed. */
struct watch *loop_watch(struct loop *loop, int fd, short events,
                         void (*ready)(void *context, short events), void *context);
void loop_rewatch(struct watch *watch, short events);

/** Call it before closing the descriptor. NULL is ignored. */
void loop_unwatch(struct watch *watch);

/** A timer starts unset, and fires once for each time that it is set. */
struct timer *loop_timer(struct loop *loop, void (*fire)(void *context), void *context);
void loop_timer_set(struct timer *timer, int64_t when); /* INT64_MAX unsets it */
void loop_timer_free(struct timer *timer);

/* A role that shares the conductor's thread, and is polled on every turn. */
struct duty_cycle {
    bool (*step)(void *context); /* returns whether it found work */
    /** Called before the loop sleeps. Returns the latest time to wake: 0 forbids the sleep. */
    int64_t (*prepare_to_sleep)(void *context);
};
struct duty *loop_add_duty(struct loop *loop, const struct duty_cycle *cycle, void *context);
void loop_remove_duty(struct duty *duty);

/** From any thread: have `run` called on the conductor's, in the order posted. */
void loop_post(struct loop *loop, void (*run)(void *context), void *context);

/* ---- For the loop's owner ------------------------------------------------------------------ */

enum loop_kind { LOOP_AUTO, LOOP_IO_URING, LOOP_EPOLL };

/** LOOP_AUTO falls back to epoll and says so; a kind that is named is used or refused. */
int loop_create(enum loop_kind kind, struct loop **created);

/** Runs the tasks that are still posted. Every watch, timer and duty must then be gone. */
void loop_destroy(struct loop *loop);

/** "io_uring" or "epoll". */
const char *loop_name(const struct loop *loop);

/** How long the loop goes on polling after its last work, before it sleeps. Initially 0. */
void loop_set_spin(struct loop *loop, int64_t nanoseconds);

/** One turn: wait, until `deadline` at the latest, and then serve whatever is due. */
void loop_turn(struct loop *loop, int64_t deadline);
