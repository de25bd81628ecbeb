/* broker/links/links.h: this broker's links to other brokers, as the daemon sees them.
 *
 * Everything here belongs to the conductor's thread. The order of life is links_create(),
 * links_add_pool() for each pool, links_start(), and at the end links_destroy() before
 * core_destroy(). A broker without a [fabric] section calls none of it, and never loads libfabric.
 */
#pragma once
#include "broker/core/core.h"

#define LINKS_DEFAULT_PORT 7461
#define LINKS_MAX 4096 /* at once, dialled and accepted together */
#define RAILS_MAX 32

struct links;
struct loop;
struct detour;

/* A [peer.NAME] section. */
struct peer_config {
    const char *name;
    const char *address; /* HOST, HOST:PORT or [IPV6]:PORT */
};

/* The [fabric] section: each field is the key of that name. NULL or 0 selects the default. */
struct links_config {
    const char *listen;    /* default 0.0.0.0:7461; port 0 takes a free one */
    const char *advertise; /* HOST or HOST:PORT; default: `listen`, or this host's name for "any" */
    const char *key_file;  /* required: 32 bytes or more */
    const char *provider;  /* auto (default), tcp, verbs or efa */
    const char *nics;      /* names with commas; default: all RDMA devices, or TCP's own route */
    const char *data_ports; /* FIRST-LAST; default: any free ports */
    const char *rendezvous; /* a shared folder, where DIR/NAME holds the address of broker NAME */
    const char *library;    /* default libfabric.so.1 */
    const char *threads;    /* whether rails have their own: auto (default), yes or no */
    int64_t peer_timeout;   /* nanoseconds; default 5 s */
    uint32_t rails;         /* default: one for each NIC, or on TCP up to 4 by the cores */

    const struct peer_config *peers;
    size_t peer_count;
};

/* Memory that peers may read and that pulls may fill. It outlives the links. */
struct links_pool {
    const char *space_name;
    unsigned index; /* in its namespace: POOL_HOST, or a GPU pool that is wholly mapped for good */
    void *memory;
    uint64_t bytes; /* of the whole mapping, with any staging area at its tail */
    /* GPU pools only. */
    int cuda_ordinal;
    int dmabuf;             /* a descriptor for all of it, or -1 */
    const char *pci_bus_id; /* as 0000:17:00.0, or NULL */
};

/** Check the values and read the key file, without opening anything else. For `ferryd --check`. */
int links_config_check(const struct links_config *config, char *reason, size_t capacity);

/** Load libfabric, choose the provider and bind the port. Copies `config`. It sets environment
 * variables, so call it before starting any thread, and with the daemon's signals blocked.
 * `self` comes with its name and incarnation, and gets its address here. NULL with the reason. */
struct links *links_create(struct loop *loop, const struct links_config *config,
                           struct peer_identity *self, char *reason, size_t capacity);

/** Whether registration pins memory, so that host pools must be committed before they are added. */
bool links_need_committed_pools(const struct links *links);

/** Whether the provider offers to reach GPU memory. links_add_pool() has the last word. */
bool links_reach_gpus(const struct links *links);

/** Register a pool for remote reading. A GPU pool that fails, or is never added, is staged. */
int links_add_pool(struct links *links, const struct links_pool *pool, char *reason,
                   size_t capacity);

/** Begin to accept peers. `detour` (broker/move/route.h) carries the pulls that touch pools which
 * are not registered; if it is NULL, they fail. */
int links_start(struct links *links, struct core *core, const struct detour *detour, char *reason,
                size_t capacity);

/** End every link and every pull, telling the core. NULL is ignored. */
void links_destroy(struct links *links);

/** Replace the configured peers. Links that are up stay up. Failure changes nothing. */
int links_set_peers(struct links *links, const struct peer_config *peers, size_t count,
                    char *reason, size_t capacity);

/* The three actions of struct core_io. */
int links_dial(struct links *links, struct link *link, const char *target, char *reason,
               size_t capacity);
void links_transmit(void *transport, const void *frame, size_t bytes);
void links_pull(void *transport, struct pull *pull);

/** Add two members to a report:
 *   fabric   {provider, reason, libfabric, listen, address, nics[], rails, threads, refused}
 *   peers[]  {name, address, is_configured, state, provider, nics[], links, rails_up,
 *             rail_failures, bytes_in, bytes_out, staged_bytes, last_error} */
void links_describe(struct links *links, struct json_t *report);
