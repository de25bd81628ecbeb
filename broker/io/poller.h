/* broker/io/poller.h: what the loop needs from the kernel, for loop.c and its two pollers alone. */
#pragma once
#include <poll.h>

#include "broker/io/loop.h"

struct poller;

/* The loop allocates a watch. The poller frees it, once no event can name it any more. */
struct watch {
    struct poller *poller;
    void (*ready)(void *context, short events); /* NULL once it is removed */
    void *context;
    int fd;
    short events;

    /* The poller's own. */
    struct watch *next;
    short armed_events;
    bool is_listed, is_armed, is_cancelled;
};

struct poller {
    const char *name;
    int (*add)(struct watch *watch);
    void (*change)(struct watch *watch);
    void (*remove)(struct watch *watch);
    /** Gather events, waiting up to `timeout` nanoseconds for the first; INT64_MAX is for ever. */
    void (*wait)(struct poller *poller, int64_t timeout);
    /** Call back for what was gathered. Returns whether there was anything. */
    bool (*dispatch)(struct poller *poller);
    void (*destroy)(struct poller *poller);
};

int poller_create_uring(struct poller **poller);
int poller_create_epoll(struct poller **poller);

/** An event may be older than the last change to its watch. */
static inline bool watch_notify(struct watch *watch, unsigned events)
{
    events &= (unsigned short)watch->events | POLLHUP | POLLERR;
    if (!watch->ready || !events)
        return false;
    watch->ready(watch->context, (short)events);
    return true;
}
