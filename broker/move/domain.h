/* broker/move/domain.h: a libfabric domain, with the pools that are registered in it.
 *
 * A domain belongs to the thread of its endpoints. Pools are never remotely writable, and their
 * keys are random wherever the provider lets the caller choose. */
#pragma once
#include <rdma/fi_domain.h>

#include "broker/move/provider.h"

#define REGIONS_MAX 1024

/* A registered pool. Its place in the broker's list of regions is also its place in each domain. */
struct region {
    char space_name[FERRY_NAME_MAX + 1];
    unsigned pool;
    char *memory;
    uint64_t bytes;
    int cuda_ordinal, dmabuf;
    uint32_t near_nics; /* one bit for each NIC */
};

/* What a peer needs in order to read a region. */
struct region_key {
    uint64_t base, key;
};

struct domain {
    const struct nic *nic;
    struct fid_domain *fid;
    struct fid_mr **regions;
    unsigned region_count;
};

/** On TCP, a domain serves one family of addresses: that of `address`, which may be NULL. */
int domain_open(struct domain *domain, const struct nic *nic, const union ip_address *address,
                struct reason *reason);

/** Its endpoints must be closed. A domain that is zeroed or failed to open is ignored. */
void domain_close(struct domain *domain);

/** Register the next region, for reads from it and into it. */
int domain_expose(struct domain *domain, const struct region *region, struct reason *reason);

/** Keep only the first `count` regions. */
void domain_withdraw(struct domain *domain, unsigned count);

struct region_key domain_key(const struct domain *domain, unsigned index,
                             const struct region *region);

/** Register memory for sends and receives. */
int domain_register_buffer(struct domain *domain, void *memory, size_t bytes, struct fid_mr **mr,
                           struct reason *reason);
