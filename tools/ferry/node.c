/* node.c: launchers already know which node this is and where the first one runs. This file reads
 * that from their variables and arguments, so that a job needs no configuration of its own. */
#include "tools/ferry/node.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define NODES_MAX 4096
#define CLAIM_ATTEMPTS 100
#define JOB_NAME_MAX 96

/* The value of one of torchrun's options, which may be spelled with dashes or underscores. */
static const char *job_option(const struct call *call, const char *name)
{
    for (char **word = call->operands; *word; word++) {
        const char *given = *word, *wanted = name;
        for (; *wanted && (*given == *wanted || (*given == '_' && *wanted == '-')); wanted++)
            given++;
        if (!*wanted && (*given == '=' || !*given))
            return *given ? given + 1 : word[1];
    }
    return NULL;
}

static const char *first_variable(const char *const *names)
{
    for (; *names; names++) {
        const char *value = getenv(*names);
        if (value && *value)
            return value;
    }
    return NULL;
}

#define FIRST_VARIABLE(...) first_variable((const char *const[]){__VA_ARGS__, NULL})

/* -1 if no launcher says. */
static long node_rank(const struct call *call)
{
    const char *text = job_option(call, "--node-rank");
    if (!text)
        text = FIRST_VARIABLE("PET_NODE_RANK", "GROUP_RANK", "NODE_RANK", "SLURM_NODEID");
    return text && isdigit((unsigned char)*text) ? strtol(text, NULL, 10) : -1;
}

/* HOST or HOST:PORT of the job's first node, or NULL. */
static const char *job_master(const struct call *call)
{
    const char *master = job_option(call, "--rdzv-endpoint");
    if (!master)
        master = job_option(call, "--master-addr");
    return master ? master : FIRST_VARIABLE("PET_RDZV_ENDPOINT", "PET_MASTER_ADDR", "MASTER_ADDR");
}

/* Something that all of a job's nodes agree on, and that other jobs with the same key do not. */
static void name_job(const struct call *call, char name[JOB_NAME_MAX])
{
    const char *slurm = FIRST_VARIABLE("SLURM_JOB_ID"), *master = job_master(call);
    const char *detail = job_option(call, "--rdzv-id");
    if (!detail)
        detail = job_option(call, "--master-port");
    if (!detail)
        detail = FIRST_VARIABLE("PET_RDZV_ID", "PET_MASTER_PORT", "MASTER_PORT");
    if (slurm)
        detail = FIRST_VARIABLE("SLURM_STEP_ID");
    snprintf(name, JOB_NAME_MAX, "%s%s%s",
             slurm    ? slurm
             : master ? master
                      : "job",
             detail ? "-" : "", detail ? detail : "");
    for (; *name; name++)
        if (!isalnum((unsigned char)*name) && *name != '.')
            *name = '-';
}

static bool is_loopback(const char *host)
{
    return !strncmp(host, "127.", 4) || !strcmp(host, "::1") || !strcmp(host, "localhost");
}

static bool spell(const struct sockaddr *address, char host[NI_MAXHOST])
{
    socklen_t length =
        address->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
    return getnameinfo(address, length, host, NI_MAXHOST, NULL, 0, NI_NUMERICHOST) == 0;
}

/* This host's address on the route to `target`. Connecting a UDP socket sends nothing. */
static bool address_towards(const char *target, char host[NI_MAXHOST])
{
    struct addrinfo *found, hints = {.ai_socktype = SOCK_DGRAM};
    if (getaddrinfo(target, "1", &hints, &found) != 0)
        return false;
    bool is_found = false;
    for (const struct addrinfo *each = found; each && !is_found; each = each->ai_next) {
        struct sockaddr_storage own = {0};
        socklen_t length = sizeof own;
        int probe = socket(each->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        is_found = connect(probe, each->ai_addr, each->ai_addrlen) == 0 &&
                   getsockname(probe, (struct sockaddr *)&own, &length) == 0 &&
                   spell((struct sockaddr *)&own, host) && !strchr(host, '%') &&
                   (!is_loopback(host) || is_loopback(target));
        close(probe);
    }
    freeaddrinfo(found);
    return is_found;
}

static bool first_interface(int family, char host[NI_MAXHOST])
{
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) < 0)
        return false;
    bool is_found = false;
    for (const struct ifaddrs *each = interfaces; each && !is_found; each = each->ifa_next)
        is_found = each->ifa_addr && each->ifa_addr->sa_family == family &&
                   (each->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP &&
                   spell(each->ifa_addr, host) && !strchr(host, '%');
    freeifaddrs(interfaces);
    return is_found;
}

static void choose_address(const struct call *call, char host[NI_MAXHOST])
{
    char master[NI_MAXHOST] = "", own_name[HOST_NAME_MAX + 1] = "";
    const char *given = job_master(call);
    if (given && *given == '[')
        snprintf(master, sizeof master, "%.*s", (int)strcspn(given + 1, "]"), given + 1);
    else if (given && strchr(given, ':') == strrchr(given, ':'))
        snprintf(master, sizeof master, "%.*s", (int)strcspn(given, ":"), given);
    else if (given)
        snprintf(master, sizeof master, "%s", given);
    gethostname(own_name, sizeof own_name - 1);

    if (call_has(call, "address"))
        snprintf(host, NI_MAXHOST, "%s", call_text(call, "address"));
    else if (!(*master && address_towards(master, host)) && !address_towards(own_name, host) &&
             !first_interface(AF_INET, host) && !first_interface(AF_INET6, host))
        snprintf(host, NI_MAXHOST, "127.0.0.1");
}

static void claim_path(const struct node *node, char path[2 * PATH_MAX])
{
    snprintf(path, 2 * (size_t)PATH_MAX, "%s/.%s.claim", node->folder, node->name);
}

/* Returns 0, or an errno: EWOULDBLOCK if a living node has the name. A lock, unlike a file, ends
 * with its holder. The loop is for a node that leaves, and removes things, at the same moment. */
static int claim(struct node *node, bool needs_lock)
{
    char path[2 * PATH_MAX];
    claim_path(node, path);
    for (int attempt = 0; attempt < CLAIM_ATTEMPTS; attempt++) {
        if (mkdir(node->folder, 0700) < 0 && errno != EEXIST)
            return errno;
        int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
        if (fd < 0 && errno != ENOENT)
            return errno;
        if (fd < 0)
            continue;
        int refusal = flock(fd, LOCK_EX | LOCK_NB) < 0 ? errno : 0;
        if (refusal != EWOULDBLOCK && !needs_lock)
            refusal = 0; /* Lustre, for one, may be mounted without locks */
        struct stat status;
        if (!refusal && fstat(fd, &status) == 0 && status.st_nlink > 0) {
            node->claim = fd;
            return 0;
        }
        close(fd);
        if (refusal)
            return refusal;
    }
    return ENOENT;
}

int node_join(const struct call *call, const char *key_file, struct node *node)
{
    *node = (struct node){.claim = -1};
    if (access(key_file, R_OK) < 0)
        return fail("cannot read the key %s: %m; make one, on a file system that all nodes share, "
                    "with `(umask 077; head -c 32 /dev/urandom > FILE)`",
                    key_file);
    char job[JOB_NAME_MAX];
    name_job(call, job);
    if (call_has(call, "rendezvous"))
        snprintf(node->folder, sizeof node->folder, "%s", call_text(call, "rendezvous"));
    else
        snprintf(node->folder, sizeof node->folder, "%s.%s", key_file, job);
    choose_address(call, node->host);

    const char *name = call_text(call, "name");
    long rank = node_rank(call);
    int refusal = EWOULDBLOCK;
    if (name) {
        snprintf(node->name, sizeof node->name, "%s", name);
        refusal = claim(node, false);
    } else if (rank >= 0) {
        snprintf(node->name, sizeof node->name, "node-%ld", rank);
        refusal = claim(node, false);
    } else {
        for (int free_rank = 0; free_rank < NODES_MAX && refusal == EWOULDBLOCK; free_rank++) {
            snprintf(node->name, sizeof node->name, "node-%d", free_rank);
            refusal = claim(node, true);
        }
    }
    if (refusal == EWOULDBLOCK)
        return fail("%s is already running in %s; start `ferry run` once per node, and give each "
                    "job a --rendezvous of its own",
                    node->name, node->folder);
    if (refusal)
        return fail("cannot claim the name %s in %s: %s; give --rendezvous a shared folder that "
                    "you can write to, and --name a name if it has no locks",
                    node->name, node->folder, strerror(refusal));
    return STATUS_DONE;
}

void node_leave(struct node *node)
{
    char path[2 * PATH_MAX];
    /* A broker that was killed has left its address behind. */
    snprintf(path, sizeof path, "%s/%s", node->folder, node->name);
    unlink(path);
    claim_path(node, path);
    unlink(path);
    close(node->claim);
    rmdir(node->folder);
}
