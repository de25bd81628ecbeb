/* broker/io/tenant.c: see tenant.h. */
#include "broker/io/tenant.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "broker/io/log.h"
#include "broker/io/loop.h"
#include "broker/io/pulse.h"
#include "broker/links/links.h"
#include "broker/memory/cuda_pool.h"
#include "broker/move/staging.h"
#include "common/text.h"

struct gpu_commit {
    struct tenant *tenant;
    unsigned pool;
    uint32_t segment;
    int status;
    char reason[NOTICE_BYTES];
};

/* A client may have written to the cell while it was spare, and its next user is not to blame. */
void *tenant_cell_map(void *context, uint32_t cell)
{
    struct tenant *tenant = context;
    void *memory = cells_at(&tenant->cells, cell);
    if (memory)
        tenant_cell_wipe(tenant, cell);
    return memory;
}

void tenant_cell_wipe(void *context, uint32_t cell)
{
    struct tenant *tenant = context;
    if (tenant->is_stopped)
        return;
    int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    if (fallocate(tenant->cells.fd, mode, (off_t)(cell * CELL_BYTES), CELL_BYTES) < 0)
        memset(cells_at(&tenant->cells, cell), 0, CELL_BYTES);
}

static void on_host_committed(void *context, uint32_t segment, const char *reason)
{
    struct tenant *tenant = context;
    core_segment_committed(tenant->space, POOL_HOST, segment, reason);
}

static void on_gpu_committed(void *context)
{
    struct gpu_commit *commit = context;
    if (!commit->tenant->is_stopped)
        core_segment_committed(commit->tenant->space, commit->pool, commit->segment,
                               commit->status ? commit->reason : NULL);
    free(commit);
}

void tenant_commit(void *context, unsigned pool, uint32_t segment)
{
    struct tenant *tenant = context;
    if (tenant->is_stopped)
        return;
    if (pool == POOL_HOST) {
        host_pool_commit(tenant->host, segment);
        return;
    }
    struct gpu_commit *commit = malloc(sizeof *commit);
    if (!commit) {
        log_error("out of memory");
        abort();
    }
    *commit = (struct gpu_commit){.tenant = tenant, .pool = pool, .segment = segment};
    commit->status =
        cuda_pool_commit(tenant->gpus[pool], segment, commit->reason, sizeof commit->reason);
    loop_post(tenant->loop, on_gpu_committed, commit);
}

void tenant_decommit(void *context, unsigned pool, uint32_t segment)
{
    struct tenant *tenant = context;
    cuda_pool_decommit(tenant->gpus[pool], segment);
}

int tenant_segment(struct tenant *tenant, uint32_t pool, uint32_t segment, uint32_t *generation)
{
    if (pool == POOL_HOST || pool >= tenant->pool_count || segment >= GPU_SEGMENTS_MAX)
        return -ENOENT;
    struct namespace_page *page = cells_at(&tenant->cells, 0);
    *generation = page->generation[pool][segment];
    return *generation % 2 ? cuda_pool_export(tenant->gpus[pool], segment) : -ENOENT;
}

struct host_pool_options tenant_host_options(const struct config *config, struct section *pool)
{
    enum huge_pages pages = config_number(pool, KEY_POOL_HUGE_PAGES);
    bool has_node = config_text(pool, KEY_POOL_NUMA_NODE);
    return (struct host_pool_options){
        .name = pool->name,
        .bytes = (uint64_t)config_number(pool, KEY_POOL_SIZE),
        .tail_bytes = config_staging_bytes(config, config_text(pool, KEY_POOL_NAMESPACE)),
        .reserved_page_bytes = pages == HUGE_PAGES_1GIB   ? 1U << 30
                               : pages == HUGE_PAGES_2MIB ? 2U << 20
                                                          : 0,
        .wants_transparent_huge_pages = pages == HUGE_PAGES_AUTO,
        .numa_node = has_node ? (int)config_number(pool, KEY_POOL_NUMA_NODE) : -1,
    };
}

static int open_host_pool(struct tenant *tenant, const struct premises *premises,
                          struct pool_config *pool, char *reason, size_t capacity)
{
    struct host_pool_options options =
        tenant_host_options(premises->config, tenant->sections[POOL_HOST]);
    options.committed = on_host_committed;
    options.context = tenant;
    tenant->host = host_pool_create(tenant->loop, &options, reason, capacity);
    if (!tenant->host)
        return -ENOMEM;
    const struct host_mapping *mapping = host_pool_mapping(tenant->host);
    pool->description = mapping->description;
    pool->memory = mapping->memory;
    /* Reserved pages are of no use to others anyway, and a node or a cgroup may yet refuse them. */
    pool->is_committed |= options.reserved_page_bytes ||
                          (premises->links && links_need_committed_pools(premises->links));
    int rc = pool->is_committed ? host_pool_commit_all(tenant->host, reason, capacity) : 0;
    if (rc < 0 || !premises->links)
        return rc;
    struct links_pool offer = {.space_name = tenant->name,
                               .index = POOL_HOST,
                               .memory = mapping->memory,
                               .bytes = mapping->bytes,
                               .dmabuf = -1};
    return links_add_pool(premises->links, &offer, reason, capacity);
}

static uint32_t count_segments(const struct pool_description *description)
{
    return (uint32_t)((description->bytes - 1) / description->segment_bytes + 1);
}

/* GPUDirect. If it fails, the pool is left as it was, and is staged. */
static bool offer_to_fabric(struct tenant *tenant, struct links *links, unsigned index)
{
    struct cuda_pool *gpu = tenant->gpus[index];
    struct links_pool offer = {0};
    char reason[NOTICE_BYTES] = "the provider does not reach GPU memory";
    if (config_number(tenant->sections[index], KEY_POOL_GPUDIRECT) == GPUDIRECT_NO) {
        snprintf(reason, sizeof reason, "it has gpudirect = no");
    } else if (links_reach_gpus(links) &&
               cuda_pool_offer(gpu, &offer, reason, sizeof reason) == 0) {
        offer.space_name = tenant->name;
        offer.index = index;
        if (links_add_pool(links, &offer, reason, sizeof reason) == 0)
            return true;
        cuda_pool_withdraw(gpu);
    }
    log_fallback("gpu_staging", "pool %s reaches other hosts through pinned host memory: %s",
                 tenant->sections[index]->name, reason);
    return false;
}

static int open_gpu_pool(struct tenant *tenant, struct links *links, struct pool_config *pools,
                         unsigned index, char *reason, size_t capacity)
{
    struct section *section = tenant->sections[index];
    struct pool_config *pool = &pools[index];
    char device[FERRY_NAME_MAX + 1], cause[NOTICE_BYTES];
    if (config_number(section, KEY_POOL_DEVICE) == DEVICE_BY_UUID)
        snprintf(device, sizeof device, "%s", config_text(section, KEY_POOL_DEVICE));
    else
        snprintf(device, sizeof device, "cuda:%ld", config_number(section, KEY_POOL_DEVICE));
    uint64_t bytes = (uint64_t)config_number(section, KEY_POOL_SIZE);
    struct cuda_pool *gpu = tenant->gpus[index] =
        cuda_pool_open(device, bytes, cause, sizeof cause);
    int rc = gpu ? 0 : -ENODEV;
    if (gpu)
        pool->description = *cuda_pool_description(gpu);
    for (unsigned other = 1; rc == 0 && other < index; other++)
        if (memcmp(pools[other].description.gpu_uuid, pool->description.gpu_uuid, 16) == 0) {
            snprintf(cause, sizeof cause, "pool %s is on that GPU already", pools[other].name);
            rc = -EEXIST;
        }
    if (rc == 0 && links && offer_to_fabric(tenant, links, index))
        pool->is_committed = true;
    else if (pool->is_committed)
        for (uint32_t segment = 0; rc == 0 && segment < count_segments(&pool->description);
             segment++)
            rc = cuda_pool_commit(gpu, segment, cause, sizeof cause);
    pool->is_elastic = !pool->is_committed;
    if (rc < 0)
        snprintf(reason, capacity, "cannot open pool %s on %s: %s", pool->name, device, cause);
    return rc;
}

static int open_pools(struct tenant *tenant, const struct premises *premises,
                      struct pool_config *pools, char *reason, size_t capacity)
{
    tenant->pool_count = 1;
    config_each (premises->config, SECTION_POOL, section) {
        if (!config_pool_is_in(section, tenant->name))
            continue;
        bool is_host = config_number(section, KEY_POOL_DEVICE) == DEVICE_HOST;
        unsigned index = is_host ? POOL_HOST : tenant->pool_count++;
        tenant->sections[index] = section;
        pools[index] = (struct pool_config){
            .name = section->name,
            .inbound_bytes = (uint64_t)config_number(section, KEY_POOL_INBOUND),
            .is_committed = config_number(section, KEY_POOL_COMMIT) == COMMIT_AT_START};
    }
    int rc = open_host_pool(tenant, premises, &pools[POOL_HOST], reason, capacity);
    for (unsigned index = 1; rc == 0 && index < tenant->pool_count; index++)
        rc = open_gpu_pool(tenant, premises->links, pools, index, reason, capacity);
    if (rc < 0 || !premises->staging || tenant->pool_count == 1)
        return rc;
    return staging_add_space(premises->staging, tenant->name, pools[POOL_HOST].memory,
                             pools[POOL_HOST].description.bytes, tenant->gpus + 1,
                             tenant->pool_count - 1, reason, capacity);
}

int tenant_open(struct tenant *tenant, const struct premises *premises, const char *name,
                char *reason, size_t capacity)
{
    tenant->name = name;
    tenant->loop = premises->loop;
    tenant->cells.fd = host_memfd_create("ferry-cells", CELLS_FILE_BYTES, 0);
    if (tenant->cells.fd < 0) {
        snprintf(reason, capacity,
                 "cannot make the sparse file that holds the lanes (%s); allow memfd_create, and "
                 "lift the limits of ulimit -f and -n",
                 strerror(-tenant->cells.fd));
        return tenant->cells.fd;
    }
    struct pool_config pools[POOLS_MAX] = {0};
    int rc = open_pools(tenant, premises, pools, reason, capacity);
    if (rc < 0)
        return rc;
    tenant->space = core_add_space(premises->core, name, pools, tenant->pool_count, tenant);
    if (tenant->space)
        tenant->pulse = pulse_start(cells_at(&tenant->cells, 0));
    if (!tenant->pulse) {
        snprintf(reason, capacity, "namespace %s lacks %s", name,
                 tenant->space ? "a thread; raise the limit on tasks"
                               : "address space; lift the limit of ulimit -v");
        return -ENOMEM;
    }
    for (unsigned i = 0; i < tenant->pool_count; i++)
        log_info("pool %s has %s on %s, in namespace %s", pools[i].name,
                 size_text(pools[i].description.bytes).text,
                 config_text(tenant->sections[i], KEY_POOL_DEVICE), name);
    return 0;
}

void tenant_stop(struct tenant *tenant)
{
    tenant->is_stopped = true;
    pulse_stop(tenant->pulse);
    tenant->pulse = NULL;
    if (tenant->host)
        host_pool_stop(tenant->host);
}

void tenant_close(struct tenant *tenant)
{
    for (unsigned i = 0; i < tenant->pool_count; i++)
        cuda_pool_destroy(tenant->gpus[i]);
    if (tenant->host)
        host_pool_destroy(tenant->host);
    cells_unmap(&tenant->cells);
    if (tenant->cells.fd >= 0)
        close(tenant->cells.fd);
    access_clear(&tenant->access);
}
