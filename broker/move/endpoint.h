/* broker/move/endpoint.h: one RDM endpoint, with its own completion queue, for exactly one peer.
 *
 * Closing an endpoint is the only way to stop a transfer that every provider honours, so nothing is
 * shared between peers. It becomes ready once a greeting with the link's token has gone each way;
 * the side that dialled speaks first, so only that side ever connects. Its first error is final.
 *
 * It belongs to its worker's thread, and to whoever holds that worker (worker.h). */
#pragma once
#include <rdma/fi_endpoint.h>
#include <stdatomic.h>

#include "broker/move/domain.h"
#include "common/list.h"

#define ENDPOINT_NAME_MAX 128
#define ENDPOINT_DEPTH 256 /* operations in each direction */
/* More than a jumbo frame, so that a path which loses full-sized packets never becomes ready. */
#define GREETING_BYTES_MAX 9216

enum endpoint_state { ENDPOINT_GREETING, ENDPOINT_READY, ENDPOINT_FAILED };

/* The first member of whatever is posted. */
struct operation {
    struct fi_context2 context;
};

/* The stream or rail that works on a ready endpoint. */
struct endpoint_user {
    /** Post what is waiting. Returns whether it posted anything. */
    bool (*post)(void *user);
    void (*complete)(void *user, struct operation *operation, size_t bytes);
};

struct endpoint_options {
    const struct provider *provider;
    const struct nic *nic;
    struct domain *shared_domain;    /* or NULL, for one of its own */
    const union ip_address *address; /* to bind, on TCP */
    uint64_t token;
    uint32_t packet_bytes; /* that both sides can take */
    bool speaks_first;
};

struct endpoint {
    struct domain *domain, own_domain;
    struct fid_ep *ep;
    struct fid_cq *cq;
    struct fid_av *av;
    struct fid_wait *wait_set;
    fi_addr_t peer;
    int fd; /* -1 if the provider has to be polled */

    const struct endpoint_user *calls;
    void *user;
    bool has_news;   /* for the conductor: the state changed, or the user has finished something */
    bool is_blocked; /* the provider said to try again */

    _Atomic enum endpoint_state state;
    struct reason failure; /* written before the state */

    struct {
        struct operation sending, receiving;
        uint64_t sent[GREETING_BYTES_MAX / 8], received[GREETING_BYTES_MAX / 8]; /* token first */
        size_t bytes;
        struct fid_mr *mr;
        bool speaks_first, is_listening, has_heard, has_spoken;
    } greeting;
    bool needs_cuda_calls; /* to reach a GPU pool, which is better staged then */

    /* The worker's. */
    struct worker *worker;
    struct list hot, woken, reported;
    int64_t active_at;
    bool is_woken;               /* since its last step */
    void (*report)(void *owner); /* on the conductor's thread; it may close the endpoint */
    void *owner;
};

/** -EADDRINUSE if the port is taken. After a failure too, call endpoint_close(). */
int endpoint_open(struct endpoint *endpoint, const struct endpoint_options *options,
                  struct reason *reason);

/** Once this returns, the provider touches no memory for it. Its domain stays open for the user's
 * own registrations to be closed, until endpoint_close(). */
void endpoint_stop(struct endpoint *endpoint);
void endpoint_close(struct endpoint *endpoint);

int endpoint_name(struct endpoint *endpoint, void *name, size_t *bytes, struct reason *reason);

/** `name` has ENDPOINT_NAME_MAX readable bytes. */
int endpoint_aim(struct endpoint *endpoint, const void *name, struct reason *reason);

/** Post and reap. Returns whether anything happened. */
bool endpoint_step(struct endpoint *endpoint);

/** Whether the descriptor will tell of everything that happens from now on. */
bool endpoint_may_sleep(struct endpoint *endpoint);

/** Take the result of posting an operation, and return whether it was posted. */
bool endpoint_posted(struct endpoint *endpoint, ssize_t result, const char *call);
