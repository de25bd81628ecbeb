/* broker/move/fabric.h: what all links share: the provider, the regions, and each rail's worker.
 *
 * Where registration pins memory, each rail has one domain, in which every pool is registered once.
 * Elsewhere registration is free, so each endpoint has a domain and keys of its own, which end with
 * it. The conductor owns all of this; nothing changes once the first link is up. */
#pragma once
#include "broker/move/topology.h"
#include "broker/move/worker.h"

struct fabric_options {
    const char *library, *provider, *nics;
    unsigned rails;                 /* 0: by the NICs and the cores */
    int threads;                    /* negative: by the cores */
    uint16_t first_port, last_port; /* 0: any */
};

struct fabric {
    struct loop *loop;
    struct provider provider;
    struct reason choice; /* why this provider */
    bool is_polled, has_threads;
    struct topology *topology;
    uint16_t first_port, last_port, next_port;

    struct region *regions;
    unsigned region_count;

    struct worker *conductor;
    unsigned rail_count;
    struct worker *workers[RAILS_MAX];
    struct domain domains[RAILS_MAX];
};

/** After a failure too, call fabric_close(). */
int fabric_open(struct fabric *fabric, struct loop *loop, const struct fabric_options *options,
                struct reason *reason);
void fabric_close(struct fabric *fabric);

int fabric_add_pool(struct fabric *fabric, const struct links_pool *pool, struct reason *reason);

static inline unsigned fabric_nic_of_rail(const struct fabric *fabric, unsigned rail)
{
    return rail % fabric->provider.nic_count;
}

/** endpoint_open() on one of the data ports. On TCP with no named NIC, it binds `local`. */
int fabric_open_endpoint(struct fabric *fabric, struct endpoint *endpoint,
                         struct endpoint_options options, const union ip_address *local,
                         struct reason *reason);
