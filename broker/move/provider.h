/* broker/move/provider.h: libfabric itself, and the NICs that one of its providers offers.
 *
 * All that is known about providers by name is in provider.c. The other files go by what fi_getinfo
 * reported. The library is loaded at run time, so that a broker without a fabric pays nothing. */
#pragma once
#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include "broker/links/links.h"
#include "broker/move/ip.h"
#include "broker/move/reason.h"

/* The library's exported functions. Everything else is reached through its objects. */
extern struct libfabric {
    __typeof__(fi_getinfo) *getinfo;
    __typeof__(fi_dupinfo) *dupinfo;
    __typeof__(fi_freeinfo) *freeinfo;
    __typeof__(fi_fabric) *fabric;
    __typeof__(fi_strerror) *strerror;
    uint32_t version;
} libfabric;

struct nic {
    char name[64];
    struct fi_info *info;
    struct fid_fabric *fabric;
    union ip_address address; /* of a named interface, on TCP */
};

struct provider {
    const char *name;
    struct nic nics[RAILS_MAX];
    unsigned nic_count;
    uint32_t packet_bytes; /* the largest send that takes the provider's fast path */
    bool is_tcp;
    bool follows_route; /* no NIC is named: data takes the way of the control connection */
    bool pins_memory, reaches_gpus;
    bool needs_wait_set; /* its fi_trywait() does not clear the descriptor */
    /* EFA has a descriptor, but only fi_cq_sread() clears and re-arms it, and it
     * does not fire when a refused packet is due to be sent again. */
    bool must_be_polled;
};

/** Load the library for good. Call it before starting any thread. */
int libfabric_load(const char *path, struct reason *reason);

/** Find "tcp", "verbs" or "efa" on the NICs in the comma-separated `names`, or else on all. */
int provider_open(struct provider *provider, const char *name, const char *names,
                  struct reason *reason);
void provider_drop_nic(struct provider *provider, unsigned index);
void provider_close(struct provider *provider);

/** A shallow copy of a NIC's description, bound to `address` unless that is NULL. */
struct fi_info nic_info_at(const struct nic *nic, const union ip_address *address);

/** Explain a libfabric error code, and return a negative errno for it. */
int explain_call(struct reason *reason, long code, const char *call);
