/* broker/io/tenant.h: what stands behind one namespace of the core: its cells, its pools, and who
 * may attach. No descriptor of one tenant is ever given to a client of another. */
#pragma once
#include "broker/core/core.h"
#include "broker/io/access.h"
#include "broker/memory/host.h"
#include "common/cells.h"

struct links;
struct staging;

/* Counters as of an earlier report, from which the monitor works out rates. */
struct sample {
    struct json_t *counts;
    int64_t at;
};

struct tenant {
    struct tenant *next;
    const char *name;
    struct loop *loop;
    struct space *space;
    struct access access;

    struct cells cells;
    struct pulse *pulse;
    struct host_pool *host;
    struct cuda_pool *gpus[POOLS_MAX];   /* by their numbers, so [POOL_HOST] is NULL */
    struct section *sections[POOLS_MAX]; /* of each pool */
    unsigned pool_count;
    bool is_stopped;

    struct sample older, newer;
};

/* What all tenants share. `links` and `staging` are NULL without a fabric. */
struct premises {
    const struct config *config; /* it outlives the tenants */
    struct loop *loop;
    struct core *core;
    struct links *links;
    struct staging *staging;
};

/** Make the pools of [namespace.NAME] in a zeroed `tenant`, and add it to the core. Even after a
 * failure, the tenant is to be stopped and closed. */
int tenant_open(struct tenant *tenant, const struct premises *premises, const char *name,
                char *reason, size_t capacity);

/** Tell clients that the broker has stopped, and from now on leave their memory as it is. */
void tenant_stop(struct tenant *tenant);

/** After the core and the loop have been destroyed. */
void tenant_close(struct tenant *tenant);

struct host_pool_options tenant_host_options(const struct config *config, struct section *pool);

/** A new descriptor for a segment of a GPU pool; -ENOENT unless it is committed. */
int tenant_segment(struct tenant *tenant, uint32_t pool, uint32_t segment, uint32_t *generation);

/* The actions of struct core_io. */
void *tenant_cell_map(void *context, uint32_t cell);
void tenant_cell_wipe(void *context, uint32_t cell);
void tenant_commit(void *context, unsigned pool, uint32_t segment);
void tenant_decommit(void *context, unsigned pool, uint32_t segment);
