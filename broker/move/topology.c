/* broker/move/topology.c: see topology.h. */
#include "broker/move/topology.h"

#include <hwloc.h>
#include <stdlib.h>
#include <sys/param.h>

#define SAMPLE_BYTES (64u << 20) /* of a pool, to see where its pages are */

struct topology {
    hwloc_topology_t machine;
    hwloc_obj_t nics[RAILS_MAX]; /* NULL where hwloc does not know the device */
    unsigned nic_count;
};

struct topology *topology_load(const struct provider *provider)
{
    struct topology *topology = calloc(1, sizeof *topology);
    if (!topology || hwloc_topology_init(&topology->machine) < 0) {
        free(topology);
        return NULL;
    }
    hwloc_topology_set_io_types_filter(topology->machine, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    if (hwloc_topology_load(topology->machine) < 0) {
        topology_free(topology);
        return NULL;
    }
    topology->nic_count = provider->nic_count;
    for (hwloc_obj_t device = NULL; (device = hwloc_get_next_osdev(topology->machine, device));)
        for (unsigned i = 0; i < provider->nic_count; i++)
            if (device->name && strcmp(device->name, provider->nics[i].name) == 0)
                topology->nics[i] = device;
    return topology;
}

void topology_free(struct topology *topology)
{
    if (topology)
        hwloc_topology_destroy(topology->machine);
    free(topology);
}

static hwloc_obj_t home_of(const struct topology *topology, hwloc_obj_t device)
{
    return hwloc_get_non_io_ancestor_obj(topology->machine, device);
}

/* The more ancestors two devices share, the fewer bridges lie between them. */
static int shared_ancestors(hwloc_obj_t one, hwloc_obj_t other)
{
    int count = 0;
    for (; one; one = one->parent)
        for (hwloc_obj_t ancestor = other; ancestor; ancestor = ancestor->parent)
            count += ancestor == one;
    return count;
}

uint32_t topology_near_nics(const struct topology *topology, const struct links_pool *pool)
{
    hwloc_nodeset_t nodes = topology ? hwloc_bitmap_alloc() : NULL;
    if (!nodes)
        return UINT32_MAX;
    hwloc_obj_t gpu = NULL;
    if (pool->index == POOL_HOST)
        hwloc_get_area_memlocation(topology->machine, pool->memory, MIN(pool->bytes, SAMPLE_BYTES),
                                   nodes, HWLOC_MEMBIND_BYNODESET);
    else if (pool->pci_bus_id)
        gpu = hwloc_get_pcidev_by_busidstring(topology->machine, pool->pci_bus_id);

    uint32_t nearest = 0, unknown = 0;
    for (int best = 0, i = 0; i < (int)topology->nic_count; i++) {
        hwloc_obj_t nic = topology->nics[i];
        if (!nic) {
            unknown |= 1u << i;
            continue;
        }
        int nearness = gpu ? shared_ancestors(gpu, nic)
                           : hwloc_bitmap_intersects(nodes, home_of(topology, nic)->nodeset);
        if (nearness > best)
            nearest = 0;
        best = MAX(best, nearness);
        nearest |= (uint32_t)(nearness == best) << i;
    }
    hwloc_bitmap_free(nodes);
    return nearest | unknown;
}

void topology_bind(const struct topology *topology, unsigned nic, pthread_t thread)
{
    hwloc_cpuset_t cores = topology && topology->nics[nic] ? hwloc_bitmap_alloc() : NULL;
    if (!cores)
        return;
    /* Never beyond the cores that the operator gave the broker. */
    if (hwloc_get_thread_cpubind(topology->machine, thread, cores, 0) == 0 &&
        hwloc_bitmap_and(cores, cores, home_of(topology, topology->nics[nic])->cpuset) == 0 &&
        !hwloc_bitmap_iszero(cores))
        hwloc_set_thread_cpubind(topology->machine, thread, cores, 0);
    hwloc_bitmap_free(cores);
}
