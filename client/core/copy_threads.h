/* client/core/copy_threads.h: threads that share one large host copy, and otherwise sleep. */
#pragma once
#include "client/core/copy.h"

#define COPY_THREADS_MAX 256

/** Start enough helpers to make `threads`, at most COPY_THREADS_MAX, with the caller. Returns 0 or
 * a negative errno. */
int copiers_create(unsigned threads, struct copiers **created);

/** Make those of the copies that lie within host memory, with the helpers. Returns false, having
 * done nothing, while they are helping another thread. */
bool copiers_run(struct copiers *copiers, const struct copy *copies, size_t count,
                 bool is_streamed);
