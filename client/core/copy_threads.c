/* client/core/copy_threads.c: see copy_threads.h. The caller and the helpers claim shares of the
 * job under one lock, so a helper that starts late, or never gets a core, delays nobody. */
#include "client/core/copy_threads.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/core/copy_host.h"

#define SHARE_BYTES (UINT64_C(1) << 20)

struct copiers {
    pthread_mutex_t lock;
    pthread_cond_t has_work, is_idle;
    bool is_taken, is_stopping;

    /* What is not yet claimed: from share `share` of the copy `next`, up to `end`. */
    const struct copy *next, *end;
    uint64_t share;
    bool is_streamed;
    unsigned claims; /* that are being copied */

    pid_t process;
    unsigned helper_count;
    pthread_t helpers[];
};

/* One of the `shares` equal slices of a large copy, or several small copies, whole. */
struct claim {
    const struct copy *first, *end;
    uint64_t share, shares;
};

static uint64_t host_bytes(const struct copy *copy)
{
    return copy_is_on_host(copy) ? copy_bytes(copy) : 0;
}

static struct claim claim_next(struct copiers *copiers)
{
    const struct copy *first = copiers->next;
    uint64_t bytes = host_bytes(first), shares = bytes / SHARE_BYTES;
    if (shares > 1) {
        struct claim claim = {first, first + 1, copiers->share++, shares};
        if (copiers->share == shares) {
            copiers->share = 0;
            copiers->next++;
        }
        return claim;
    }
    while (++copiers->next < copiers->end && (bytes += host_bytes(copiers->next)) <= SHARE_BYTES)
        continue;
    return (struct claim){first, copiers->next, 0, 1};
}

static void copy_claim(struct claim claim, bool is_streamed)
{
    for (const struct copy *copy = claim.first; copy < claim.end; copy++) {
        if (!copy_is_on_host(copy))
            continue;
        struct host_copy plan;
        host_copy_plan(&plan, copy, is_streamed);
        uint64_t steps = plan.axes[0].count, each = (steps + claim.shares - 1) / claim.shares;
        uint64_t first = claim.share * each;
        if (first < steps)
            host_copy_run(&plan, first, steps - first < each ? steps - first : each);
    }
}

/* Called with the lock, which it drops while it copies. */
static void work(struct copiers *copiers)
{
    while (copiers->next != copiers->end) {
        struct claim claim = claim_next(copiers);
        bool is_streamed = copiers->is_streamed;
        copiers->claims++;
        pthread_mutex_unlock(&copiers->lock);
        copy_claim(claim, is_streamed);
        pthread_mutex_lock(&copiers->lock);
        copiers->claims--;
    }
}

static void *help(void *context)
{
    struct copiers *copiers = context;
    pthread_setname_np(pthread_self(), "ferry-copy");
    pthread_mutex_lock(&copiers->lock);
    for (;;) {
        work(copiers);
        if (!copiers->claims)
            pthread_cond_signal(&copiers->is_idle);
        if (copiers->is_stopping)
            break;
        pthread_cond_wait(&copiers->has_work, &copiers->lock);
    }
    pthread_mutex_unlock(&copiers->lock);
    return NULL;
}

bool copiers_run(struct copiers *copiers, const struct copy *copies, size_t count, bool is_streamed)
{
    pthread_mutex_lock(&copiers->lock);
    bool is_free = !copiers->is_taken;
    if (is_free) {
        copiers->is_taken = true;
        copiers->next = copies;
        copiers->end = copies + count;
        copiers->is_streamed = is_streamed;
        pthread_cond_broadcast(&copiers->has_work);
        work(copiers);
        while (copiers->claims)
            pthread_cond_wait(&copiers->is_idle, &copiers->lock);
        copiers->next = copiers->end = NULL;
        copiers->is_taken = false;
    }
    pthread_mutex_unlock(&copiers->lock);
    return is_free;
}

int copiers_create(unsigned threads, struct copiers **created)
{
    unsigned helpers = threads - 1;
    struct copiers *copiers = malloc(sizeof *copiers + helpers * sizeof(pthread_t));
    if (!copiers)
        return -ENOMEM;
    *copiers = (struct copiers){.lock = PTHREAD_MUTEX_INITIALIZER,
                                .has_work = PTHREAD_COND_INITIALIZER,
                                .is_idle = PTHREAD_COND_INITIALIZER,
                                .process = getpid()};

    /* Signals belong to the program's own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = 0;
    while (!error && copiers->helper_count < helpers) {
        error = pthread_create(&copiers->helpers[copiers->helper_count], NULL, help, copiers);
        copiers->helper_count += !error;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        copiers_destroy(copiers);
    else
        *created = copiers;
    return -error;
}

void copiers_destroy(struct copiers *copiers)
{
    /* A forked child has the records of the helpers, but not the threads. */
    if (copiers && copiers->process == getpid()) {
        pthread_mutex_lock(&copiers->lock);
        copiers->is_stopping = true;
        pthread_cond_broadcast(&copiers->has_work);
        pthread_mutex_unlock(&copiers->lock);
        for (unsigned i = 0; i < copiers->helper_count; i++)
            pthread_join(copiers->helpers[i], NULL);
    }
    free(copiers);
}
