/* broker/move/provider.c: see provider.h. */
#include "broker/move/provider.h"

#include <dlfcn.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define OLDEST_VERSION FI_VERSION(1, 17)
/* From here on "net" is called "tcp", and EFA uses its device's RDMA without being asked. */
#define NATIVE_TCP_VERSION FI_VERSION(1, 18)
/* Before it, EFA makes all memory remotely writable, and fi_close() waits for a dead peer. */
#define SAFE_EFA_VERSION FI_VERSION(2, 5)

struct libfabric libfabric;

/* Defaults only: an operator's own value stands. */
static const char *const environment[][2] = {
    /* Cached registrations are remotely writable, and outlive fi_close(). */
    {"FI_MR_CACHE_MAX_COUNT", "0"},
    /* An endpoint has one peer, and rxm sizes its queues by this. */
    {"FI_UNIVERSE_SIZE", "8"},
    /* rxm pins thousands of these for each endpoint. */
    {"FI_OFI_RXM_BUFFER_SIZE", "2048"},
    /* Without a shared receive queue, closing posts to a freed endpoint (libfabric up to 2.6). */
    {"FI_OFI_RXM_USE_SRX", "1"},
    {"FI_OFI_RXM_MSG_RX_SIZE", "128"},
    /* EFA's shared-memory path would leave files in /dev/shm, and install signal handlers. */
    {"FI_EFA_ENABLE_SHM_TRANSFER", "0"},
    /* libinfinipath would turn crashes into exit status 1, and leave files behind. */
    {"IPATH_NO_BACKTRACE", "1"},
};

#ifdef __SANITIZE_ADDRESS__
/* libfabric 1.17 loses some 700 bytes for each TCP endpoint that it closes. */
const char *__lsan_default_suppressions(void)
{
    return "leak:libfabric.so";
}
#endif

int explain_call(struct reason *reason, long code, const char *call)
{
    return explain(reason, -code < FI_ERRNO_OFFSET ? (int)code : -EIO, "%s: %s", call,
                   libfabric.strerror((int)-code));
}

/* Libraries that libfabric depends on install signal handlers as they load. */
static void *load_keeping_signals(const char *path)
{
    struct sigaction actions[SIGSYS + 1];
    for (int number = 1; number <= SIGSYS; number++)
        sigaction(number, NULL, &actions[number]);
    void *library = dlopen(path, RTLD_NOW | RTLD_NODELETE);
    for (int number = 1; number <= SIGSYS; number++)
        sigaction(number, &actions[number], NULL);
    return library;
}

int libfabric_load(const char *path, struct reason *reason)
{
    for (size_t i = 0; i < sizeof environment / sizeof *environment; i++)
        setenv(environment[i][0], environment[i][1], 0);
    void *library = load_keeping_signals(path);
    if (!library)
        return explain(reason, -ENOENT,
                       "cannot load libfabric (%s); install it (Debian: libfabric1), or name it "
                       "with fabric.library",
                       dlerror());
    __typeof__(fi_version) *version = dlsym(library, "fi_version");
    libfabric = (struct libfabric){.getinfo = dlsym(library, "fi_getinfo"),
                                   .dupinfo = dlsym(library, "fi_dupinfo"),
                                   .freeinfo = dlsym(library, "fi_freeinfo"),
                                   .fabric = dlsym(library, "fi_fabric"),
                                   .strerror = dlsym(library, "fi_strerror")};
    if (!version || !libfabric.getinfo || !libfabric.dupinfo || !libfabric.freeinfo ||
        !libfabric.fabric || !libfabric.strerror)
        return explain(reason, -ELIBBAD, "%s is not libfabric; correct fabric.library", path);
    libfabric.version = version();
    if (libfabric.version < OLDEST_VERSION)
        return explain(reason, -ELIBBAD,
                       "libfabric %u.%u has no TCP provider that can safely abort a transfer; "
                       "install 1.17 or later, and name it with fabric.library",
                       FI_MAJOR(libfabric.version), FI_MINOR(libfabric.version));
    return 0;
}

/* The newest that both the headers and the library know. 1.18 changed no struct of 1.17. */
static uint32_t api_version(void)
{
    uint32_t headers = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION);
    uint32_t known = headers > NATIVE_TCP_VERSION ? headers : NATIVE_TCP_VERSION;
    return known < libfabric.version ? known : libfabric.version;
}

static int query(const char *provider_name, uint64_t extra_caps, struct fi_info **list)
{
    struct fi_info *hints = libfabric.dupinfo(NULL);
    if (!hints)
        return -FI_ENOMEM;
    hints->caps = FI_MSG | FI_SEND | FI_RECV | FI_RMA | FI_READ | FI_REMOTE_READ | extra_caps;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->control_progress = hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->av_type = FI_AV_TABLE;
    hints->fabric_attr->prov_name = strdup(provider_name);
    int rc = libfabric.getinfo(api_version(), NULL, NULL, 0, hints, list);
    libfabric.freeinfo(hints);
    return rc;
}

/* This also keeps out tcp;ofi_rxm, which crashes when it is closed during a transfer. */
static bool is_usable(const struct fi_info *info, const char *provider_name)
{
    return strcmp(info->fabric_attr->prov_name, provider_name) == 0 &&
           strcmp(info->fabric_attr->name, "efa-direct") != 0;
}

static int rank_address(const struct fi_info *info)
{
    const union ip_address *address = info->src_addr;
    if (info->addr_format == FI_SOCKADDR_IN)
        return 2;
    return info->addr_format == FI_SOCKADDR_IN6 && address &&
           !IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr);
}

/* EFA lists device rdmap0s6 as domain rdmap0s6-rdm. */
static void name_device(const struct fi_info *info, char name[64])
{
    snprintf(name, 64, "%s", info->domain_attr->name);
    char *suffix = strrchr(name, '-');
    if (suffix && strcmp(suffix, "-rdm") == 0)
        *suffix = '\0';
}

/* A device is listed once for each of its addresses. NULL for `device` matches any. */
static const struct fi_info *best_entry(const struct fi_info *list, const char *provider_name,
                                        const char *device)
{
    const struct fi_info *best = NULL;
    for (const struct fi_info *info = list; info; info = info->next) {
        char name[64];
        name_device(info, name);
        if (is_usable(info, provider_name) && (!device || strcmp(name, device) == 0) &&
            (!best || rank_address(info) > rank_address(best)))
            best = info;
    }
    return best;
}

static int find_interface(struct nic *nic, struct reason *reason)
{
    struct ifaddrs *list;
    if (getifaddrs(&list) < 0)
        return explain(reason, -errno, "cannot list the network interfaces: %m");
    for (struct ifaddrs *entry = list; entry; entry = entry->ifa_next) {
        const union ip_address *address = (const void *)entry->ifa_addr;
        if (!address || !(entry->ifa_flags & IFF_UP) || strcmp(entry->ifa_name, nic->name) != 0 ||
            nic->address.any.sa_family == AF_INET)
            continue;
        if (entry->ifa_addr->sa_family == AF_INET ||
            (entry->ifa_addr->sa_family == AF_INET6 &&
             !IN6_IS_ADDR_LINKLOCAL(&((struct sockaddr_in6 *)entry->ifa_addr)->sin6_addr)))
            memcpy(&nic->address, entry->ifa_addr,
                   entry->ifa_addr->sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6);
    }
    freeifaddrs(list);
    if (nic->address.any.sa_family == AF_UNSPEC)
        return explain(reason, -ENODEV,
                       "no interface %s is up with an address (compare fabric.nics with `ip addr`)",
                       nic->name);
    return 0;
}

static int add_nic(struct provider *provider, const char *name, struct reason *reason)
{
    for (unsigned i = 0; i < provider->nic_count; i++)
        if (strcmp(provider->nics[i].name, name) == 0)
            return 0;
    if (provider->nic_count == RAILS_MAX)
        return explain(reason, -E2BIG, "more than %d NICs; choose with fabric.nics", RAILS_MAX);
    struct nic *nic = &provider->nics[provider->nic_count++];
    snprintf(nic->name, sizeof nic->name, "%s", name);
    return 0;
}

static int compare_nics(const void *left, const void *right)
{
    return strverscmp(((const struct nic *)left)->name, ((const struct nic *)right)->name);
}

/* Rail i meets the peer's rail i, so the order is the operator's, or else that of the names. */
static int name_nics(struct provider *provider, const struct fi_info *list,
                     const char *provider_name, const char *names, struct reason *reason)
{
    char name[64];
    int rc = 0;
    if (names) {
        for (int length; rc == 0 && sscanf(names, " %63[^, \t]%n", name, &length) == 1;) {
            rc = add_nic(provider, name, reason);
            names += length + strspn(names + length, ", \t");
        }
    } else if (provider->is_tcp) {
        rc = add_nic(provider, "any", reason);
    } else {
        for (const struct fi_info *info = list; info && rc == 0; info = info->next) {
            name_device(info, name);
            if (is_usable(info, provider_name) && !strstr(name, "-xrc"))
                rc = add_nic(provider, name, reason);
        }
        qsort(provider->nics, provider->nic_count, sizeof *provider->nics, compare_nics);
    }
    if (rc == 0 && provider->nic_count == 0)
        return explain(reason, -ENODEV, "it has no usable device");
    return rc;
}

static int open_nic(const struct provider *provider, struct nic *nic, const struct fi_info *list,
                    const char *provider_name, struct reason *reason)
{
    const struct fi_info *info =
        best_entry(list, provider_name, provider->is_tcp ? NULL : nic->name);
    if (!info)
        return explain(reason, -ENODEV, "it has no device %s (`fi_info -p %s` lists them)",
                       nic->name, provider->name);
    int rc = provider->is_tcp && !provider->follows_route ? find_interface(nic, reason) : 0;
    if (rc < 0)
        return rc;
    nic->info = libfabric.dupinfo(info);
    rc = nic->info ? libfabric.fabric(nic->info->fabric_attr, &nic->fabric, NULL) : -FI_ENOMEM;
    return rc < 0 ? explain_call(reason, rc, "fi_fabric") : 0;
}

/* rxm cuts a larger send up, and in 1.17 fi_close() never returns if half of one has arrived. */
static uint32_t rxm_eager_bytes(void)
{
    const char *setting = getenv("FI_OFI_RXM_BUFFER_SIZE");
    unsigned long bytes = setting ? strtoul(setting, NULL, 0) : 0;
    return (uint32_t)MIN(MAX(bytes, 256), 16384) & ~7u;
}

int provider_open(struct provider *provider, const char *name, const char *names,
                  struct reason *reason)
{
    bool is_tcp = strcmp(name, "tcp") == 0, is_verbs = strcmp(name, "verbs") == 0;
    bool is_efa = strcmp(name, "efa") == 0;
    bool is_net = is_tcp && libfabric.version < NATIVE_TCP_VERSION;
    const char *provider_name = is_net ? "net" : is_verbs ? "verbs;ofi_rxm" : name;
    *provider = (struct provider){.name = name,
                                  .is_tcp = is_tcp,
                                  .follows_route = is_tcp && !names,
                                  .needs_wait_set = is_net,
                                  .must_be_polled = is_efa,
                                  .packet_bytes = is_tcp     ? 16384
                                                  : is_verbs ? rxm_eager_bytes()
                                                             : 8192};
    struct fi_info *list = NULL;
    provider->reaches_gpus = !is_tcp && query(provider_name, FI_HMEM, &list) == 0;
    int rc = provider->reaches_gpus ? 0 : query(provider_name, 0, &list);
    if (rc == -FI_ENODATA)
        return explain(reason, -ENODEV, "libfabric finds no device for it");
    if (rc < 0)
        return explain_call(reason, rc, "fi_getinfo");
    if (is_efa && libfabric.version < SAFE_EFA_VERSION)
        rc = explain(reason, -ELIBBAD,
                     "libfabric %u.%u lets peers write to pools, and hangs when one dies; install "
                     "2.5 or later, and name it with fabric.library",
                     FI_MAJOR(libfabric.version), FI_MINOR(libfabric.version));
    else
        rc = name_nics(provider, list, provider_name, names, reason);
    for (unsigned i = 0; i < provider->nic_count && rc == 0; i++)
        rc = open_nic(provider, &provider->nics[i], list, provider_name, reason);
    libfabric.freeinfo(list);
    if (rc < 0) {
        provider_close(provider);
        return rc;
    }
    for (unsigned i = 0; i < provider->nic_count; i++) {
        const struct fi_info *info = provider->nics[i].info;
        provider->pins_memory |= (info->domain_attr->mr_mode & FI_MR_ALLOCATED) != 0;
        if (info->ep_attr->max_msg_size < provider->packet_bytes)
            provider->packet_bytes = (uint32_t)info->ep_attr->max_msg_size & ~7u;
    }
    return 0;
}

struct fi_info nic_info_at(const struct nic *nic, const union ip_address *address)
{
    struct fi_info info = *nic->info;
    if (address) {
        info.src_addr = (void *)address;
        info.src_addrlen = ip_size(address);
        info.addr_format = ip_is_v6(address) ? FI_SOCKADDR_IN6 : FI_SOCKADDR_IN;
    }
    return info;
}

void provider_drop_nic(struct provider *provider, unsigned index)
{
    struct nic *nic = &provider->nics[index];
    if (nic->fabric)
        fi_close(&nic->fabric->fid);
    libfabric.freeinfo(nic->info);
    memmove(nic, nic + 1, (--provider->nic_count - index) * sizeof *nic);
}

void provider_close(struct provider *provider)
{
    while (provider->nic_count)
        provider_drop_nic(provider, provider->nic_count - 1);
}
