/* client/core/client.h: one connection to a broker.
 *
 * One lock guards all that a client's threads share. It is never held across a wait, a copy, a
 * request or a CUDA call. A comment says "Locked" where a function needs it; the rest take it.
 *
 * The connection lasts for as long as anything refers to it: the user's handle, each port, each
 * message and each allocation. So the goodbye always follows the last view. */
#pragma once
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>

#include "client/core/error.h"
#include "client/core/heap.h"
#include "common/cells.h"

#define SPIN_NS_MOST 50000 /* unless the user says how long */

struct ferry_client {
    /* Constant once connected. */
    int socket, kick_fd, host_fd;
    struct client_page *page;
    struct namespace_page *namespace_page;
    struct pool_description pools[POOLS_MAX];
    unsigned pool_count;
    char *host_writable, *host_readable; /* two mappings of the whole host pool */
    int64_t spin_ns;                     /* 0 adapts */
    uint32_t flags, copy_threads;
    char *socket_path;

    atomic_bool is_forked, is_cut_off;
    struct gpu *_Atomic gpu;         /* belongs to client/gpu, which creates it on first use */
    struct copiers *_Atomic copiers; /* belongs to copy.c, likewise */
    _Atomic uint64_t *faulted_in;    /* a bit for each stretch of host_writable */
    struct list everywhere;          /* among the process's clients, for fork */

    pthread_mutex_t lock;
    size_t references;
    struct heap heap;
    struct list ports;
    struct list lenders; /* endpoints with loans out */
    struct list spare_drafts, spare_received, spare_tickets;
    size_t spare_bytes;
    size_t gpu_sends; /* that are announced, and not yet ready */

    struct list calls;       /* requests that await their response */
    pthread_cond_t progress; /* a response has come, or a GPU send is ready */
    uint32_t last_call;
    bool is_reading; /* one caller reads the socket for all */
    char *inbox;

    struct cells cells;
};

int64_t clock_now(void);

/** `deadline`, or the end of the grace period if that is later. */
int64_t deadline_with_grace(int64_t deadline);

/** One step of a polite spin: let others use this core, and update `*now`. False once the time is
 * up, or if the core is crowded, when it is better to sleep. */
bool yield_until(int64_t *now, int64_t until);

/** Returns 1 if a descriptor is ready, 0 at the deadline, or a negative errno with no sentence. */
int poll_until(struct pollfd *fds, size_t count, int64_t deadline);

/** Locked. Wait for `progress`, or until the deadline. */
void client_await_progress(ferry_client *client, int64_t deadline);

/** What options_copy_in() does for a caller that was built with another version's header. */
int options_convert(void *options, size_t size, const void *given);

/** Copy a caller's options, which begin with their size, into a struct of today's size. */
static inline int options_copy_in(void *options, size_t size, const void *given)
{
    if (!given)
        memset(options, 0, size);
    else if (*(const size_t *)given == size)
        memcpy(options, given, size);
    else
        return options_convert(options, size, given);
    return 0;
}

/** The error that client_check() found. */
int client_fail(ferry_client *client) __attribute__((cold));

static inline bool client_is_lost(ferry_client *client)
{
    return client->is_forked || client->is_cut_off ||
           (client->namespace_page->pulse & PULSE_STOPPED);
}

/** 0, or -ECHILD or -ECONNRESET. */
static inline int client_check(ferry_client *client)
{
    return client_is_lost(client) ? client_fail(client) : 0;
}

static inline void client_lock(ferry_client *client)
{
    pthread_mutex_lock(&client->lock);
}

/** Unlock, and end the connection if the last reference went meanwhile. */
void client_unlock(ferry_client *client);

/** Wake the broker, after adding to one of the page's marks. */
void client_kick(ferry_client *client);

/** The number of the pool on `device`, or -ENODEV. */
int client_pool_on(ferry_client *client, ferry_device device);

/** Where `bytes` at `address` lie in this process. -EPROTO if that is outside the pools. */
int client_map(ferry_client *client, pool_address address, uint64_t bytes, bool writable,
               int64_t deadline, void **memory, ferry_device *device);

/* One request and its response. */
struct call {
    struct request request;
    const void *tail;
    size_t tail_bytes;
    /* Results. The caller closes the descriptors; the others are -1. */
    struct response response;
    void *answer; /* where the response's tail goes, if it has one */
    size_t answer_capacity, answer_bytes;
    int fds[WIRE_FDS_MAX];
    /* Private. */
    struct list waiting;
    int64_t grace_end;
    bool is_answered;
    char reason[NOTICE_BYTES];
};

/** Make a request and wait for its response. A refusal becomes this thread's error. If a stopped
 * broker answers too late, whatever it granted is given back. */
int rpc(ferry_client *client, struct call *call, int64_t deadline);

/** rpc() in two halves, so that a thread can have several in flight. End each that has begun. */
int rpc_begin(ferry_client *client, struct call *call, int64_t deadline);
int rpc_end(ferry_client *client, struct call *call, int64_t deadline);
