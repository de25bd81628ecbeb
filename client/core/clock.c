/* client/core/clock.c: deadlines, and spinning or sleeping until them. */
#include <sched.h>
#include <time.h>

#include "client/core/client.h"
#include "common/crowding.h"

#define SECOND INT64_C(1000000000)

int64_t clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

int64_t ferry_deadline(double seconds)
{
    const double century = 100 * 365.25 * 86400;
    return seconds >= 0 && seconds < century ? clock_now() + (int64_t)(seconds * (double)SECOND)
                                             : FERRY_FOREVER;
}

int64_t deadline_with_grace(int64_t deadline)
{
    int64_t grace = clock_now() + FERRY_GRACE_NS;
    return deadline > grace ? deadline : grace;
}

bool yield_until(int64_t *now, int64_t until)
{
    static _Atomic int64_t crowded_until;
    int64_t before = *now;
    if (before >= until || before < crowded_until)
        return false;
    sched_yield();
    *now = clock_now();
    if (*now - before > CROWDED_YIELD_NS)
        crowded_until = *now + CROWDED_PAUSE_NS;
    return true;
}

int poll_until(struct pollfd *fds, size_t count, int64_t deadline)
{
    struct timespec timeout = {0};
    if (deadline != FERRY_FOREVER) {
        int64_t now = clock_now(), left = deadline > now ? deadline - now : 0;
        timeout = (struct timespec){left / SECOND, left % SECOND};
    }
    int ready = ppoll(fds, count, deadline == FERRY_FOREVER ? NULL : &timeout, NULL);
    return ready < 0 ? -errno : ready > 0;
}

void client_await_progress(ferry_client *client, int64_t deadline)
{
    struct timespec until = {deadline / SECOND, deadline % SECOND};
    pthread_cond_clockwait(&client->progress, &client->lock, CLOCK_MONOTONIC, &until);
}
