/* broker/memory/host.c: see host.h.
 *
 * A segment is granted only after the kernel has promised every page of it, so a shortage is an
 * error with a sentence and never a SIGBUS in a client. Pages are huge where that can be had: a
 * client then takes one fault for each 2 MiB that it first touches, instead of 512. */
#include "broker/memory/host.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/mempolicy.h>
#include <linux/mman.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <utlist.h>

#include "broker/io/log.h"
#include "broker/io/loop.h"
#include "common/text.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

#define HUGE_BYTES (UINT64_C(2) << 20)
#define NODES_MAX 1024

struct commit {
    struct host_pool *pool;
    uint32_t segment;
    int status;
    char reason[NOTICE_BYTES];
    struct commit *prev, *next;
};

struct host_pool {
    struct loop *loop;
    struct host_pool_options options;
    struct host_mapping mapping;
    _Atomic uint64_t committed_bytes, huge_bytes;

    pthread_t thread;
    pthread_mutex_t lock; /* guards the queue, and changes to is_stopped */
    pthread_cond_t changed;
    struct commit *queue;
    bool has_thread, is_stopped;
};

int host_memfd_create(const char *name, uint64_t bytes, unsigned flags)
{
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING | flags);
    if (fd < 0)
        return -errno;
    if (ftruncate(fd, (off_t)bytes) < 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0) {
        int rc = -errno;
        close(fd);
        return rc;
    }
    return fd;
}

static int populate(struct host_pool *pool, uint64_t offset, uint64_t bytes)
{
    char *memory = pool->mapping.memory + offset;
    if (madvise(memory, bytes, MADV_POPULATE_WRITE) == 0)
        return 0;
    if (errno != EINVAL)
        return errno == EFAULT ? -ENOMEM : -errno;
    /* Before Linux 5.14. */
    if (fallocate(pool->mapping.fd, 0, (off_t)offset, (off_t)bytes) < 0)
        return -errno;
    for (uint64_t at = 0; at < bytes; at += pool->mapping.description.page_bytes)
        ((volatile char *)memory)[at] = 0;
    return 0;
}

/* Collapsing works even where shmem_enabled is "never", as it is by default. It wants one page of
 * each huge one to be present. Returns the bytes that became huge. */
static uint64_t collapse(struct host_pool *pool, uint64_t offset, uint64_t bytes)
{
    uint64_t start = align_up(offset, HUGE_BYTES), end = (offset + bytes) & ~(HUGE_BYTES - 1);
    if (start >= end)
        return 0;
    for (uint64_t at = start; at < end; at += HUGE_BYTES)
        populate(pool, at, pool->mapping.description.page_bytes);
    if (madvise(pool->mapping.memory + start, end - start, MADV_COLLAPSE) == 0)
        return end - start;
    int error = errno;
    uint64_t huge_bytes = 0;
    for (uint64_t at = start; at < end; at += HUGE_BYTES)
        if (madvise(pool->mapping.memory + at, HUGE_BYTES, MADV_COLLAPSE) == 0)
            huge_bytes += HUGE_BYTES;
    if (huge_bytes < (end - start) / 2)
        log_fallback("small_pages",
                     "pool %s cannot get transparent huge pages (%s), so each client's first touch "
                     "of it is slower; they need Linux 6.1 and unfragmented memory, or set "
                     "huge_pages to 2MiB or no",
                     pool->options.name, strerror(error));
    return huge_bytes;
}

static int commit_range(struct host_pool *pool, uint64_t offset, uint64_t bytes, char *reason,
                        size_t capacity)
{
    const struct host_pool_options *options = &pool->options;
    uint64_t huge_bytes = options->reserved_page_bytes ? bytes : 0;
    if (options->wants_transparent_huge_pages)
        huge_bytes = collapse(pool, offset, bytes);
    /* In small steps, because the conductor cannot map anything during one. */
    for (uint64_t done = 0; done < bytes; done += HUGE_BYTES) {
        int rc =
            populate(pool, offset + done, bytes - done < HUGE_BYTES ? bytes - done : HUGE_BYTES);
        if (rc < 0) {
            snprintf(reason, capacity,
                     "the kernel has no memory for pool %s beyond %s (%s); free some, or lower "
                     "pool.%s.size",
                     options->name, size_text(pool->committed_bytes).text, strerror(-rc),
                     options->name);
            return rc;
        }
    }
    if (offset < pool->mapping.description.bytes) {
        pool->committed_bytes += bytes;
        pool->huge_bytes += huge_bytes;
    }
    return 0;
}

static int commit_segment(struct host_pool *pool, uint32_t segment, char *reason, size_t capacity)
{
    const struct pool_description *description = &pool->mapping.description;
    uint64_t offset = segment * description->segment_bytes, bytes = description->bytes - offset;
    bytes = bytes < description->segment_bytes ? bytes : description->segment_bytes;
    return commit_range(pool, offset, bytes, reason, capacity);
}

int host_pool_commit_all(struct host_pool *pool, char *reason, size_t capacity)
{
    const struct pool_description *description = &pool->mapping.description;
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i * description->segment_bytes < description->bytes; i++)
        rc = commit_segment(pool, i, reason, capacity);
    return rc;
}

static void announce(void *context)
{
    struct commit *commit = context;
    struct host_pool *pool = commit->pool;
    if (!pool->is_stopped)
        pool->options.committed(pool->options.context, commit->segment,
                                commit->status ? commit->reason : NULL);
    free(commit);
}

static void *serve_commits(void *context)
{
    struct host_pool *pool = context;
    pthread_setname_np(pthread_self(), "ferryd-commit");
    pthread_mutex_lock(&pool->lock);
    while (!pool->is_stopped) {
        struct commit *commit = pool->queue;
        if (!commit) {
            pthread_cond_wait(&pool->changed, &pool->lock);
            continue;
        }
        DL_DELETE(pool->queue, commit);
        pthread_mutex_unlock(&pool->lock);
        commit->status =
            commit_segment(pool, commit->segment, commit->reason, sizeof commit->reason);
        loop_post(pool->loop, announce, commit);
        pthread_mutex_lock(&pool->lock);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

void host_pool_commit(struct host_pool *pool, uint32_t segment)
{
    struct commit *commit = calloc(1, sizeof *commit);
    if (!commit) {
        log_error("out of memory");
        abort();
    }
    commit->pool = pool;
    commit->segment = segment;
    if (!pool->has_thread && !pool->is_stopped) {
        commit->status = -pthread_create(&pool->thread, NULL, serve_commits, pool);
        pool->has_thread = commit->status == 0;
    }
    if (!pool->has_thread) {
        snprintf(commit->reason, sizeof commit->reason,
                 "the broker cannot start a thread to fill pool %s (%s); raise its task limit",
                 pool->options.name, strerror(-commit->status));
        loop_post(pool->loop, announce, commit);
        return;
    }
    pthread_mutex_lock(&pool->lock);
    DL_APPEND(pool->queue, commit);
    pthread_cond_signal(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

static uint64_t page_bytes_of(const struct host_pool_options *options)
{
    return options->reserved_page_bytes ? options->reserved_page_bytes
                                        : (uint64_t)sysconf(_SC_PAGESIZE);
}

static uint64_t mapped_bytes_of(const struct host_pool_options *options)
{
    uint64_t page_bytes = page_bytes_of(options);
    return align_up(options->bytes, page_bytes) + align_up(options->tail_bytes, page_bytes);
}

static uint64_t count_pages(const char *folder, const char *name)
{
    char path[256];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return host_read_number(path, 0);
}

static int check_pages(const struct host_pool_options *options, bool needs_them_now, char *reason,
                       size_t capacity)
{
    char node[64], folder[160];
    snprintf(node, sizeof node, "/sys/devices/system/node/node%d", options->numa_node);
    if (options->numa_node >= 0 && access(node, F_OK) < 0) {
        snprintf(reason, capacity,
                 "this machine has no NUMA node %d; set pool.%s.numa_node to one that lscpu lists",
                 options->numa_node, options->name);
        return -ENODEV;
    }
    if (!options->reserved_page_bytes)
        return 0;
    snprintf(folder, sizeof folder, "%s/hugepages/hugepages-%lukB",
             options->numa_node >= 0 ? node : "/sys/kernel/mm", options->reserved_page_bytes >> 10);
    uint64_t needed = mapped_bytes_of(options) / options->reserved_page_bytes;
    uint64_t available = count_pages(folder, "nr_overcommit_hugepages");
    if (needs_them_now)
        available += count_pages(folder, "free_hugepages") - count_pages(folder, "resv_hugepages");
    else
        available += count_pages(folder, "nr_hugepages");
    if (available >= needed)
        return 0;
    snprintf(reason, capacity,
             "pool %s needs %lu huge pages of %s, and %lu are %s; raise %s/nr_hugepages, or set "
             "pool.%s.huge_pages = auto",
             options->name, needed, size_text(options->reserved_page_bytes).text, available,
             needs_them_now ? "free" : "reserved", folder, options->name);
    return -ENOMEM;
}

int host_pool_check(const struct host_pool_options *options, char *reason, size_t capacity)
{
    return check_pages(options, false, reason, capacity);
}

/* The kernel aligns such a mapping for huge pages only if it expects to use them. */
static int map_aligned(struct host_mapping *mapping)
{
    uint64_t page_bytes = mapping->description.page_bytes;
    uint64_t alignment = page_bytes > HUGE_BYTES ? page_bytes : HUGE_BYTES;
    char *room = mmap(NULL, mapping->bytes + alignment, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED)
        return -errno;
    uint64_t lead = align_up((uintptr_t)room, alignment) - (uintptr_t)room;
    if (mmap(room + lead, mapping->bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
             mapping->fd, 0) == MAP_FAILED) {
        int rc = -errno;
        munmap(room, mapping->bytes + alignment);
        return rc;
    }
    mapping->memory = room + lead;
    munmap(room, lead);
    munmap(mapping->memory + mapping->bytes, alignment - lead);
    madvise(mapping->memory, mapping->bytes, MADV_DONTDUMP);
    return 0;
}

static int bind_to_node(const struct host_mapping *mapping, int node)
{
    uint64_t nodes[NODES_MAX / 64] = {0};
    nodes[node / 64] = UINT64_C(1) << node % 64;
    long rc =
        syscall(SYS_mbind, mapping->memory, mapping->bytes, MPOL_BIND, nodes, NODES_MAX + 1, 0);
    return rc < 0 ? -errno : 0;
}

static int open_memory(struct host_pool *pool, char *reason, size_t capacity)
{
    const struct host_pool_options *options = &pool->options;
    struct host_mapping *mapping = &pool->mapping;
    unsigned flags = 0;
    if (options->reserved_page_bytes)
        flags = MFD_HUGETLB | (unsigned)__builtin_ctzll(options->reserved_page_bytes)
                                  << HUGETLB_FLAG_ENCODE_SHIFT;
    mapping->fd = host_memfd_create("ferry-pool", mapping->bytes, flags);
    int rc = mapping->fd < 0 ? mapping->fd : map_aligned(mapping);
    if (rc < 0) {
        snprintf(reason, capacity,
                 "cannot make the %s of pool %s (%s); lower its size, or lift the limits of "
                 "ulimit -v and -f",
                 size_text(mapping->bytes).text, options->name, strerror(-rc));
        return rc;
    }
    if (options->numa_node >= 0 && (rc = bind_to_node(mapping, options->numa_node)) < 0) {
        snprintf(reason, capacity,
                 "cannot bind pool %s to NUMA node %d (%s); allow mbind and that node's memory, or "
                 "remove pool.%s.numa_node",
                 options->name, options->numa_node, strerror(-rc), options->name);
        return rc;
    }
    madvise(mapping->memory, mapping->bytes,
            options->wants_transparent_huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    uint64_t tail = mapping->description.bytes;
    return commit_range(pool, tail, mapping->bytes - tail, reason, capacity);
}

struct host_pool *host_pool_create(struct loop *loop, const struct host_pool_options *options,
                                   char *reason, size_t capacity)
{
    if (check_pages(options, true, reason, capacity) < 0)
        return NULL;
    struct host_pool *pool = malloc(sizeof *pool);
    if (!pool) {
        snprintf(reason, capacity, "out of memory");
        return NULL;
    }
    uint64_t page_bytes = page_bytes_of(options);
    *pool = (struct host_pool){
        .loop = loop,
        .options = *options,
        .mapping = {.bytes = mapped_bytes_of(options),
                    .description = {.bytes = align_up(options->bytes, page_bytes),
                                    .segment_bytes = align_up(HOST_SEGMENT_BYTES, page_bytes),
                                    .page_bytes = page_bytes}},
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    if (open_memory(pool, reason, capacity) < 0) {
        host_pool_destroy(pool);
        return NULL;
    }
    return pool;
}

void host_pool_stop(struct host_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    pool->is_stopped = true;
    pthread_cond_signal(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
    if (pool->has_thread)
        pthread_join(pool->thread, NULL);
    pool->has_thread = false;
}

void host_pool_destroy(struct host_pool *pool)
{
    host_pool_stop(pool);
    struct commit *commit, *next;
    DL_FOREACH_SAFE (pool->queue, commit, next)
        free(commit);
    if (pool->mapping.memory)
        munmap(pool->mapping.memory, pool->mapping.bytes);
    if (pool->mapping.fd >= 0)
        close(pool->mapping.fd);
    free(pool);
}

const struct host_mapping *host_pool_mapping(const struct host_pool *pool)
{
    return &pool->mapping;
}

uint64_t host_pool_huge_bytes(const struct host_pool *pool)
{
    return pool->huge_bytes;
}
