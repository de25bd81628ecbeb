/* broker/move/topology.h: which NICs are near which memory and which cores, from hwloc.
 *
 * Whatever is unknown counts as near, so a NULL topology changes nothing. */
#pragma once
#include <pthread.h>

#include "broker/move/provider.h"

struct topology;

/** NULL if the machine cannot be described. `provider` must outlive it. */
struct topology *topology_load(const struct provider *provider);
void topology_free(struct topology *topology);

/** One bit for each of the NICs that are nearest to a GPU, or to the NUMA nodes of host memory. */
uint32_t topology_near_nics(const struct topology *topology, const struct links_pool *pool);

/** Keep a thread on the cores beside a NIC. */
void topology_bind(const struct topology *topology, unsigned nic, pthread_t thread);
