/* broker/io/poller_epoll.c: readiness from epoll, for hosts and containers that forbid io_uring. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "broker/io/poller.h"

#define BATCH_MAX 256
#define NS_PER_MS 1000000
#define FINE_TIMEOUT_MAX (INT64_C(10) * NS_PER_MS)

_Static_assert(EPOLLIN == POLLIN && EPOLLOUT == POLLOUT && EPOLLRDHUP == POLLRDHUP &&
                   EPOLLHUP == POLLHUP && EPOLLERR == POLLERR,
               "poll's events serve for epoll");

struct epoll_poller {
    struct poller poller;
    int fd, count;
    struct epoll_event batch[BATCH_MAX];
    struct watch *removed; /* the batch may still name them */
};

static int control(struct watch *watch, int operation)
{
    struct epoll_poller *epoll = (struct epoll_poller *)watch->poller;
    struct epoll_event event = {.events = (unsigned short)watch->events, .data.ptr = watch};
    return epoll_ctl(epoll->fd, operation, watch->fd, &event) < 0 ? -errno : 0;
}

static int add(struct watch *watch)
{
    return control(watch, EPOLL_CTL_ADD);
}

static void change(struct watch *watch)
{
    control(watch, EPOLL_CTL_MOD);
}

static void remove_watch(struct watch *watch)
{
    struct epoll_poller *epoll = (struct epoll_poller *)watch->poller;
    control(watch, EPOLL_CTL_DEL);
    watch->next = epoll->removed;
    epoll->removed = watch;
}

static void free_removed(struct epoll_poller *epoll)
{
    while (epoll->removed) {
        struct watch *watch = epoll->removed;
        epoll->removed = watch->next;
        free(watch);
    }
}

static void wait_for_events(struct poller *poller, int64_t timeout)
{
    struct epoll_poller *epoll = (struct epoll_poller *)poller;
    free_removed(epoll);
    /* epoll_wait() counts in milliseconds, and old sandboxes do not know epoll_pwait2(). */
    if (timeout > 0 && timeout < FINE_TIMEOUT_MAX) {
        ppoll(&(struct pollfd){.fd = epoll->fd, .events = POLLIN}, 1,
              &(struct timespec){.tv_nsec = timeout}, NULL);
        timeout = 0;
    }
    int64_t milliseconds = timeout / NS_PER_MS;
    epoll->count = epoll_wait(epoll->fd, epoll->batch, BATCH_MAX,
                              milliseconds > INT_MAX ? INT_MAX : (int)milliseconds);
}

static bool dispatch(struct poller *poller)
{
    struct epoll_poller *epoll = (struct epoll_poller *)poller;
    bool has_notified = false;
    for (int i = 0; i < epoll->count; i++)
        has_notified |= watch_notify(epoll->batch[i].data.ptr, epoll->batch[i].events);
    return has_notified;
}

static void destroy(struct poller *poller)
{
    struct epoll_poller *epoll = (struct epoll_poller *)poller;
    free_removed(epoll);
    close(epoll->fd);
    free(epoll);
}

int poller_create_epoll(struct poller **poller)
{
    int fd = epoll_create1(EPOLL_CLOEXEC);
    if (fd < 0)
        return -errno;
    struct epoll_poller *epoll = calloc(1, sizeof *epoll);
    if (!epoll) {
        close(fd);
        return -ENOMEM;
    }
    epoll->fd = fd;
    epoll->poller = (struct poller){.name = "epoll",
                                    .add = add,
                                    .change = change,
                                    .remove = remove_watch,
                                    .wait = wait_for_events,
                                    .dispatch = dispatch,
                                    .destroy = destroy};
    *poller = &epoll->poller;
    return 0;
}
