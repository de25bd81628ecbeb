/* broker/move/domain.c: see domain.h. */
#include "broker/move/domain.h"

#include <openssl/rand.h>
#include <stdlib.h>

#include "common/text.h"

int domain_open(struct domain *domain, const struct nic *nic, const union ip_address *address,
                struct reason *reason)
{
    *domain = (struct domain){.nic = nic};
    struct fi_info info = nic_info_at(nic, address);
    int rc = fi_domain(nic->fabric, &info, &domain->fid, NULL);
    return rc < 0 ? explain_call(reason, rc, "fi_domain") : 0;
}

void domain_close(struct domain *domain)
{
    domain_withdraw(domain, 0);
    free(domain->regions);
    if (domain->fid)
        fi_close(&domain->fid->fid);
    *domain = (struct domain){0};
}

static int register_memory(struct domain *domain, const struct region *region, uint64_t access,
                           struct fid_mr **mr)
{
    const struct fi_info *info = domain->nic->info;
    struct iovec whole = {region->memory, region->bytes};
    struct fi_mr_attr attributes = {.mr_iov = &whole, .iov_count = 1, .access = access};
    size_t key_bytes = info->domain_attr->mr_key_size;
    if (RAND_bytes((unsigned char *)&attributes.requested_key,
                   key_bytes && key_bytes < 8 ? (int)key_bytes : 8) != 1)
        return -FI_EIO;
    if (region->pool != POOL_HOST) {
        attributes.iface = FI_HMEM_CUDA;
        attributes.device.cuda = region->cuda_ordinal;
#ifdef FI_MR_DMABUF
        struct fi_mr_dmabuf dmabuf = {
            .fd = region->dmabuf, .len = region->bytes, .base_addr = region->memory};
        if (region->dmabuf >= 0 && info->fabric_attr->api_version >= FI_VERSION(1, 20)) {
            attributes.dmabuf = &dmabuf;
            return fi_mr_regattr(domain->fid, &attributes, FI_MR_DMABUF, mr);
        }
#endif
    }
    return fi_mr_regattr(domain->fid, &attributes, 0, mr);
}

static int explain_registration(struct reason *reason, int code, const struct domain *domain,
                                uint64_t bytes)
{
    bool is_over_limit = code == -FI_ENOMEM || code == -FI_EPERM;
    return explain(reason, is_over_limit ? -ENOMEM : -EIO, "cannot register %s with NIC %s: %s%s",
                   size_text(bytes).text, domain->nic->name, libfabric.strerror(-code),
                   is_over_limit ? "; raise the memlock limit (ulimit -l, or LimitMEMLOCK=infinity)"
                                 : "");
}

int domain_expose(struct domain *domain, const struct region *region, struct reason *reason)
{
    unsigned index = domain->region_count;
    struct fid_mr **regions = reallocarray(domain->regions, index + 1, sizeof(struct fid_mr *));
    if (!regions)
        return explain(reason, -ENOMEM, "out of memory");
    domain->regions = regions;
    int rc = register_memory(domain, region, FI_READ | FI_REMOTE_READ, &regions[index]);
    if (rc < 0)
        return explain_registration(reason, rc, domain, region->bytes);
    domain->region_count++;
    return 0;
}

void domain_withdraw(struct domain *domain, unsigned count)
{
    while (domain->region_count > count)
        fi_close(&domain->regions[--domain->region_count]->fid);
}

struct region_key domain_key(const struct domain *domain, unsigned index,
                             const struct region *region)
{
    bool is_virtual = domain->nic->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    return (struct region_key){.base = is_virtual ? (uintptr_t)region->memory : 0,
                               .key = fi_mr_key(domain->regions[index])};
}

int domain_register_buffer(struct domain *domain, void *memory, size_t bytes, struct fid_mr **mr,
                           struct reason *reason)
{
    struct region buffer = {.pool = POOL_HOST, .memory = memory, .bytes = bytes};
    int rc = register_memory(domain, &buffer, FI_SEND | FI_RECV, mr);
    return rc < 0 ? explain_registration(reason, rc, domain, bytes) : 0;
}
