/* broker/io/poller_uring.c: readiness from io_uring.
 *
 * Each watch has at most one single-shot poll in the kernel, and arming it again after its callback
 * makes it level-triggered. Changes are only listed, and go in with the next wait, so a turn costs
 * one system call however much happened in it, and a turn in which nothing happened costs none. */
#include <liburing.h>
#include <stdlib.h>

#include "broker/io/poller.h"

#define RING_ENTRIES 256
#define FEATURES_NEEDED (IORING_FEAT_NODROP | IORING_FEAT_EXT_ARG)

struct uring_poller {
    struct poller poller;
    struct io_uring ring;
    struct watch *changed;
    size_t armed_count;
};

static void list_change(struct watch *watch)
{
    struct uring_poller *uring = (struct uring_poller *)watch->poller;
    if (watch->is_listed)
        return;
    watch->is_listed = true;
    watch->next = uring->changed;
    uring->changed = watch;
}

static int add(struct watch *watch)
{
    list_change(watch);
    return 0;
}

/* False if the kernel takes nothing more before completions are reaped. */
static bool make_room(struct io_uring *ring)
{
    if (!io_uring_sq_space_left(ring))
        io_uring_submit(ring);
    return io_uring_sq_space_left(ring);
}

static void queue_changes(struct uring_poller *uring)
{
    while (uring->changed && make_room(&uring->ring)) {
        struct watch *watch = uring->changed;
        uring->changed = watch->next;
        watch->is_listed = false;
        if (!watch->is_armed && !watch->ready) {
            free(watch);
        } else if (!watch->is_armed) {
            struct io_uring_sqe *sqe = io_uring_get_sqe(&uring->ring);
            io_uring_prep_poll_add(sqe, watch->fd, (unsigned short)watch->events);
            io_uring_sqe_set_data(sqe, watch);
            watch->armed_events = watch->events;
            watch->is_armed = true;
            uring->armed_count++;
        } else if (!watch->is_cancelled &&
                   (!watch->ready || watch->events != watch->armed_events)) {
            struct io_uring_sqe *sqe = io_uring_get_sqe(&uring->ring);
            io_uring_prep_rw(IORING_OP_ASYNC_CANCEL, sqe, -1, watch, 0, 0);
            io_uring_sqe_set_data(sqe, NULL);
            watch->is_cancelled = true;
        }
    }
}

static void wait_for_events(struct poller *poller, int64_t timeout)
{
    struct uring_poller *uring = (struct uring_poller *)poller;
    queue_changes(uring);
    if (timeout == 0 || uring->changed) {
        io_uring_submit(&uring->ring);
    } else if (timeout == INT64_MAX) {
        io_uring_submit_and_wait(&uring->ring, 1);
    } else {
        struct __kernel_timespec limit = {timeout / NS_PER_SECOND, timeout % NS_PER_SECOND};
        struct io_uring_cqe *first;
        io_uring_submit_and_wait_timeout(&uring->ring, &first, 1, &limit, NULL);
    }
}

static bool dispatch(struct poller *poller)
{
    struct uring_poller *uring = (struct uring_poller *)poller;
    bool has_notified = false;
    struct io_uring_cqe *cqe;
    while (io_uring_peek_cqe(&uring->ring, &cqe) == 0) {
        struct watch *watch = io_uring_cqe_get_data(cqe);
        int result = cqe->res;
        io_uring_cqe_seen(&uring->ring, cqe);
        if (!watch)
            continue;
        watch->is_armed = watch->is_cancelled = false;
        uring->armed_count--;
        list_change(watch);
        if (result != -ECANCELED)
            has_notified |= watch_notify(watch, result < 0 ? POLLERR : (unsigned)result);
    }
    return has_notified;
}

/* A poll keeps its file open, so wait for the cancellations: then the ports are really free. */
static void destroy(struct poller *poller)
{
    struct uring_poller *uring = (struct uring_poller *)poller;
    for (int round = 0; round < 100 && (uring->changed || uring->armed_count); round++) {
        queue_changes(uring);
        wait_for_events(poller, uring->armed_count ? NS_PER_SECOND / 100 : 0);
        dispatch(poller);
    }
    io_uring_queue_exit(&uring->ring);
    free(uring);
}

int poller_create_uring(struct poller **poller)
{
    struct uring_poller *uring = calloc(1, sizeof *uring);
    if (!uring)
        return -ENOMEM;
    struct io_uring_params parameters = {0};
    int rc = io_uring_queue_init_params(RING_ENTRIES, &uring->ring, &parameters);
    if (rc < 0) {
        free(uring);
        return rc;
    }
    /* A sandbox may allow the setup and still forbid its use. */
    io_uring_prep_nop(io_uring_get_sqe(&uring->ring));
    rc = io_uring_submit(&uring->ring);
    if ((parameters.features & FEATURES_NEEDED) != FEATURES_NEEDED)
        rc = -EOPNOTSUPP;
    if (rc < 0) {
        destroy(&uring->poller);
        return rc;
    }
    uring->poller = (struct poller){.name = "io_uring",
                                    .add = add,
                                    .change = list_change,
                                    .remove = list_change,
                                    .wait = wait_for_events,
                                    .dispatch = dispatch,
                                    .destroy = destroy};
    *poller = &uring->poller;
    return 0;
}
