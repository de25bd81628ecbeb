/* broker/core/core.h: the broker's state machines, which do no I/O.
 *
 * Events come in through the functions below and actions go out through struct core_io, so the same
 * code runs in ferryd and in a seeded simulation. One thread owns a core. No action may call back
 * into the core before it returns: its result is a later event. */
#pragma once
#include <stdbool.h>

#include "common/lane.h"

#define LINK_FRAME_MAX 65536 /* the most that one transmit() carries */

struct core;
struct space;  /* a namespace: its own pools, clients and channels */
struct client; /* one attached connection */
struct link;   /* one connection to one run of another broker */
struct json_t;

enum log_level { LOG_ERROR, LOG_WARNING, LOG_INFO, LOG_DEBUG };

struct pull_range {
    pool_address remote, local;
    uint64_t bytes;
};

/* A read from a peer's pools into ours, within the namespace of that name on both. The local side
 * is allocated and committed; the remote side is only what the peer claimed. */
struct pull {
    const char *space_name;
    void *space_context;
    const struct pull_range *ranges;
    size_t count;
};

struct peer_identity {
    uint64_t incarnation; /* random for each run of a broker, never 0 */
    char name[FERRY_NAME_MAX + 1];
    char address[FERRY_NAME_MAX + 1]; /* the host:port at which others can dial it */
};

struct core_io {
    void *context;
    int64_t (*now)(void *context);
    void (*log)(void *context, enum log_level level, const char *text);

    /* Clients. `connection` is what core_client_attach() was given, and `fd` is -1 or a bell. */
    void (*respond)(void *connection, const struct response *response, const void *tail,
                    size_t tail_bytes, int fd);
    /** Respond with `document` in a memfd. */
    void (*respond_document)(void *connection, const struct response *response,
                             const char *document, size_t bytes);
    /** The client broke the protocol: shut its socket down. It stays attached until it is gone. */
    void (*expel)(void *connection, const char *reason);
    int (*bell_open)(void *context); /* an eventfd, or a negative errno */
    void (*bell_ring)(void *context, int bell);
    void (*bell_close)(void *context, int bell);

    /* Memory. */
    void *(*cell_map)(void *space_context, uint32_t cell); /* zeroed; NULL on failure */
    void (*cell_wipe)(void *space_context, uint32_t cell); /* zero it, and free its pages */
    /** Put memory behind a segment, then call core_segment_committed(). */
    void (*commit)(void *space_context, unsigned pool, uint32_t segment);
    /** Give back an unused segment of an elastic pool. A commit of it may follow at once. */
    void (*decommit)(void *space_context, unsigned pool, uint32_t segment);

    /* Links. All are NULL in a broker without a fabric. */
    /** Start one attempt to reach a configured peer's name or a host:port. It ends, in bounded
     * time, in core_link_up() or core_link_down(); the core backs off and dials again. If `target`
     * can never work, return a negative errno with the reason instead. */
    int (*dial)(void *context, struct link *link, const char *target, char *reason,
                size_t capacity);
    /** Copy a frame, and deliver it whole and in order for as long as the link lasts. */
    void (*transmit)(void *transport, const void *frame, size_t bytes);
    /** Start a pull. Call core_pull_done() exactly once, and only when nothing can write to its
     * destination any more, which may be after core_link_down(). */
    void (*pull)(void *transport, struct pull *pull);

    /** Add what the core does not know (peers, rates, fallbacks) to a namespace's report. */
    void (*describe)(void *context, void *space_context, struct json_t *report);
};

struct pool_config {
    const char *name;
    struct pool_description description; /* `bytes` need not be a whole number of segments */
    char *memory;                        /* the broker's mapping of a host pool */
    uint64_t inbound_bytes;              /* kept from clients, so that pulls find room */
    bool is_committed;                   /* all of it has memory already */
    bool is_elastic;                     /* unused segments are given back */
};

/* Zero means the built-in limit. */
struct space_quotas {
    uint32_t clients, channels;
    uint64_t client_bytes; /* allocated by one client, in each pool */
};

struct core *core_create(const struct core_io *io, const struct peer_identity *self);

/** Every client must be gone, every link down and every pull done. */
void core_destroy(struct core *core);

/** Add a namespace, whose first pool is its host pool. NULL if cell 0 cannot be mapped. */
struct space *core_add_space(struct core *core, const char *name, const struct pool_config *pools,
                             unsigned pool_count, void *space_context);
void core_set_quotas(struct space *space, const struct space_quotas *quotas);

/** Of the pool `index`. `reason` is NULL on success; else allocations that need it fail so. */
void core_segment_committed(struct space *space, unsigned index, uint32_t segment,
                            const char *reason);

/** One duty cycle: poll busy lanes, run timers, act on all events so far and transmit the results.
 * Call it after every batch of events. Returns whether there was anything to do. */
bool core_step(struct core *core);

/** Ask clients to wake the broker from now on. Returns when the next step is due: 0 if there is
 * work already, FERRY_FOREVER if nothing is planned. */
int64_t core_prepare_to_sleep(struct core *core);

struct channel_figures {
    const char *name;
    uint64_t depth, bytes, senders, receivers, messages_total, bytes_total;
    bool is_full; /* it makes senders wait */
};

typedef void channel_visitor(void *context, const struct channel_figures *figures);

/** The report behind `ferry stats`, which the caller owns. Its lists of channels take long to make:
 * if `visit` is not NULL, they are left out and it is shown each channel instead. */
struct json_t *core_report(struct space *space, channel_visitor *visit, void *context);

/** Messages that this broker's channels and pools still hold for somebody, for a drain. */
uint64_t core_backlog(const struct core *core);

/** Admit a client whose hello and credentials are in order, and fill in its welcome. NULL, with the
 * reason, if a limit is reached. */
struct client *core_client_attach(struct space *space, void *connection, const char *name, int pid,
                                  struct welcome *welcome, char *reason, size_t capacity);

/** Any request but HELLO and SEGMENT, which need descriptors that the core does not have. */
void core_client_request(struct client *client, const struct request *request, const void *tail,
                         size_t tail_bytes);

/** The client has written to its eventfd. */
void core_client_kicked(struct client *client);

/** After a hang-up: whether a GPU may still be using the client's memory, so that
 * core_client_gone() has to wait for its process to exit. */
bool core_client_awaits_exit(const struct client *client);

/** The one teardown, for goodbyes and crashes alike. The connection is not used again. */
void core_client_gone(struct client *client);

/** A peer dialled us and proved that it has the key. */
struct link *core_link_accept(struct core *core, void *transport, const struct peer_identity *peer);

/** A dial succeeded. Two brokers that dial each other at once simply have two links. */
void core_link_up(struct link *link, void *transport, const struct peer_identity *peer);

/** A dial failed or a link ended; neither `link` nor its transport is used again. The peer must no
 * longer be able to get a confirmation, because the memory that it was reading is now reused. */
void core_link_down(struct link *link, const char *reason);

/** One frame from the peer. After -EPROTO, end the link. */
int core_link_receive(struct link *link, const void *frame, size_t bytes);

/** `reason` is NULL on success. */
void core_pull_done(struct pull *pull, const char *reason);
