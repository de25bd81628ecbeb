/* broker/move/worker.h: a thread's share of the endpoints: which to poll, and when to sleep.
 *
 * The conductor is a worker, as a duty of its loop, and a rail may have one with a thread of its
 * own. Only endpoints that were active lately are polled; the others cost nothing until their
 * descriptor fires. Every function here is called on the conductor's thread. */
#pragma once
#include <pthread.h>

#include "broker/move/endpoint.h"

struct worker;

/** The conductor's own. NULL on failure, with errno. */
struct worker *worker_create(struct loop *loop);

/** One with a thread, whose endpoints report through `conductor`. */
struct worker *worker_spawn(struct worker *conductor, const char *name, pthread_t *thread);

/** It must have no endpoints left. NULL is ignored. */
void worker_destroy(struct worker *worker);

/** Stop the worker between two steps, to open, aim or close its endpoints, and let it go on. */
void worker_hold(struct worker *worker);
void worker_release(struct worker *worker);

/** While the worker is held. */
int worker_add(struct worker *worker, struct endpoint *endpoint);
void worker_remove(struct endpoint *endpoint);

/** There is something new to post on this endpoint. */
void worker_wake(struct endpoint *endpoint);

/** One duty cycle of the conductor's worker. Returns whether it found work. */
bool worker_step(void *conductor);
