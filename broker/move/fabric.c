/* broker/move/fabric.c: see fabric.h. */
#include "broker/move/fabric.h"

#include <glob.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "broker/io/log.h"

#define CORES_PER_RAIL 4 /* a thread for each, at both ends of a link, leaves most to the job */
#define TCP_RAILS_MIN 2  /* one connection is bound by the core that sends, even on a small host */
#define TCP_RAILS_MAX 4

static unsigned count_cores(void)
{
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

static unsigned count_rail_threads(const struct provider *provider)
{
    unsigned cores = count_cores(), spare = cores / CORES_PER_RAIL;
    return provider->is_tcp && cores >= TCP_RAILS_MIN ? MAX(spare, TCP_RAILS_MIN) : spare;
}

/* A device may be listed and still not open: its port is down, or the memlock limit is too low. */
static int try_nic(struct fabric *fabric, const struct nic *nic, struct reason *reason)
{
    struct endpoint endpoint;
    union ip_address any = {.v4.sin_family = AF_INET, .v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct endpoint_options options = {.provider = &fabric->provider, .nic = nic};
    if (fabric->provider.is_tcp)
        options.address = fabric->provider.follows_route ? &any : &nic->address;
    int rc = endpoint_open(&endpoint, &options, reason);
    fabric->is_polled |= rc == 0 && endpoint.fd < 0;
    fabric->provider.reaches_gpus &= !endpoint.needs_cuda_calls;
    endpoint_close(&endpoint);
    return rc < 0 ? explain(reason, rc, "NIC %s does not open (%s)", nic->name, reason->text) : 0;
}

static int try_provider(struct fabric *fabric, const char *name, const char *nics,
                        struct reason *reason)
{
    struct provider *provider = &fabric->provider;
    int rc = provider_open(provider, name, nics, reason);
    for (unsigned i = provider->nic_count; rc == 0 && i--;) {
        rc = try_nic(fabric, &provider->nics[i], reason);
        if (rc < 0 && !nics && provider->nic_count > 1) {
            log_fallback("nic", "%s, so it is left out", reason->text);
            provider_drop_nic(provider, i);
            rc = 0;
        }
    }
    if (rc < 0)
        provider_close(provider);
    return rc;
}

static bool has_rdma_device(void)
{
    glob_t devices;
    bool is_found = glob("/sys/class/infiniband/*", 0, NULL, &devices) == 0;
    globfree(&devices);
    return is_found;
}

static int choose_provider(struct fabric *fabric, const struct fabric_options *options,
                           struct reason *reason)
{
    static const char *const best_first[] = {"efa", "verbs", "tcp"};
    bool is_named = strcmp(options->provider, "auto") != 0;
    struct reason failures = {""};
    for (size_t i = 0; i < 3; i++) {
        const char *name = best_first[i];
        if (is_named && strcmp(options->provider, name) != 0)
            continue;
        int rc = try_provider(fabric, name, options->nics, reason);
        if (rc < 0 && is_named)
            return explain(reason, rc,
                           "fabric.provider is %s, but %s; mend that, or choose another", name,
                           reason->text);
        if (rc < 0) {
            explain(&failures, 0, "%s; not %s: %s", failures.text, name, reason->text);
            continue;
        }
        explain(&fabric->choice, 0, "%s%s",
                is_named ? "named in the configuration" : "the best that works", failures.text);
        if (!is_named && fabric->provider.is_tcp && has_rdma_device())
            log_fallback("tcp", "this host has an RDMA device, but TCP is %s", fabric->choice.text);
        return 0;
    }
    return explain(reason, -ENODEV, "no provider works%s", failures.text);
}

static int start_rail(struct fabric *fabric, unsigned rail, struct reason *reason)
{
    unsigned nic = fabric_nic_of_rail(fabric, rail);
    fabric->workers[rail] = fabric->conductor;
    if (fabric->has_threads) {
        char name[16];
        pthread_t thread;
        snprintf(name, sizeof name, "rail-%u", rail);
        if (!(fabric->workers[rail] = worker_spawn(fabric->conductor, name, &thread)))
            return explain(reason, -errno, "cannot start a rail's thread: %m");
        topology_bind(fabric->topology, nic, thread);
    }
    if (!fabric->provider.pins_memory)
        return 0;
    return domain_open(&fabric->domains[rail], &fabric->provider.nics[nic], NULL, reason);
}

int fabric_open(struct fabric *fabric, struct loop *loop, const struct fabric_options *options,
                struct reason *reason)
{
    *fabric = (struct fabric){.loop = loop,
                              .first_port = options->first_port,
                              .last_port = options->last_port,
                              .next_port = options->first_port};
    int rc = libfabric_load(options->library, reason);
    if (rc < 0 || (rc = choose_provider(fabric, options, reason)) < 0)
        return rc;
    const struct provider *provider = &fabric->provider;
    if (fabric->is_polled)
        log_fallback("polled_fabric",
                     "provider %s has no usable wait descriptor, so an idle broker polls it every "
                     "few milliseconds",
                     provider->name);
    if (!provider->follows_route)
        fabric->topology = topology_load(provider);

    unsigned spare = count_rail_threads(provider);
    fabric->has_threads = options->threads < 0 ? spare > 0 : options->threads;
    fabric->rail_count = options->rails;
    if (!options->rails)
        fabric->rail_count =
            MAX(provider->nic_count, provider->follows_route ? MIN(spare, TCP_RAILS_MAX) : 0);
    if (!(fabric->conductor = worker_create(loop)))
        return explain(reason, -errno, "cannot poll the fabric: %m");
    for (unsigned rail = 0; rail < fabric->rail_count && rc == 0; rail++)
        rc = start_rail(fabric, rail, reason);
    return rc;
}

void fabric_close(struct fabric *fabric)
{
    for (unsigned rail = 0; rail < fabric->rail_count; rail++) {
        if (fabric->has_threads)
            worker_destroy(fabric->workers[rail]);
        domain_close(&fabric->domains[rail]);
    }
    worker_destroy(fabric->conductor);
    topology_free(fabric->topology);
    provider_close(&fabric->provider);
    free(fabric->regions);
}

int fabric_add_pool(struct fabric *fabric, const struct links_pool *pool, struct reason *reason)
{
    unsigned index = fabric->region_count;
    if (pool->index != POOL_HOST && !fabric->provider.reaches_gpus)
        return explain(reason, -EOPNOTSUPP, "provider %s does not reach GPU memory",
                       fabric->provider.name);
    if (index == REGIONS_MAX)
        return explain(reason, -E2BIG, "a fabric takes at most %d pools", REGIONS_MAX);
    struct region *regions = reallocarray(fabric->regions, index + 1, sizeof *regions);
    if (!regions)
        return explain(reason, -ENOMEM, "out of memory");
    fabric->regions = regions;
    regions[index] = (struct region){.pool = pool->index,
                                     .memory = pool->memory,
                                     .bytes = pool->bytes,
                                     .cuda_ordinal = pool->cuda_ordinal,
                                     .dmabuf = pool->dmabuf,
                                     .near_nics = topology_near_nics(fabric->topology, pool)};
    snprintf(regions[index].space_name, sizeof regions->space_name, "%s", pool->space_name);

    int rc = 0;
    for (unsigned rail = 0; fabric->provider.pins_memory && rail < fabric->rail_count && !rc;
         rail++)
        rc = domain_expose(&fabric->domains[rail], &regions[index], reason);
    fabric->region_count += rc == 0;
    for (unsigned rail = 0; rail < fabric->rail_count; rail++)
        domain_withdraw(&fabric->domains[rail], fabric->region_count);
    return rc;
}

int fabric_open_endpoint(struct fabric *fabric, struct endpoint *endpoint,
                         struct endpoint_options options, const union ip_address *local,
                         struct reason *reason)
{
    options.provider = &fabric->provider;
    if (!fabric->provider.is_tcp)
        return endpoint_open(endpoint, &options, reason);
    const union ip_address *host = fabric->provider.follows_route ? local : &options.nic->address;
    for (int left = fabric->last_port - fabric->first_port;; left--) {
        uint16_t port = fabric->next_port;
        fabric->next_port = port == fabric->last_port ? fabric->first_port : port + 1;
        union ip_address address = ip_with_port(*host, port);
        options.address = &address;
        int rc = endpoint_open(endpoint, &options, reason);
        if (rc != -EADDRINUSE || !port)
            return rc;
        if (!left)
            return explain(reason, rc,
                           "every port of fabric.data_ports is taken; a link needs %u, so widen it",
                           1 + fabric->rail_count);
        endpoint_close(endpoint);
    }
}
