/* broker/memory/host.h: host pools, which are sealed memfds that get their pages on demand.
 *
 * A pool belongs to the conductor's thread. Touching fresh pages is slow, so each pool commits its
 * segments on a thread of its own, which is started by the first request. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/wire.h"

#define HOST_SEGMENT_BYTES (UINT64_C(64) << 20)

struct host_pool;
struct loop;

struct host_pool_options {
    const char *name;
    uint64_t bytes;
    uint64_t tail_bytes;          /* after those, for the broker's own use, and committed at once */
    uint64_t reserved_page_bytes; /* of the hugetlbfs pages to use; 0 for ordinary memory */
    bool wants_transparent_huge_pages;
    int numa_node; /* or -1 */

    /** On the conductor: a host_pool_commit() has ended. `reason` is NULL on success. */
    void (*committed)(void *context, uint32_t segment, const char *reason);
    void *context;
};

/* What never changes once the pool exists. */
struct host_mapping {
    int fd;
    char *memory;
    uint64_t bytes; /* with the tail, which begins at description.bytes */
    struct pool_description description;
};

/** NULL with the reason. */
struct host_pool *host_pool_create(struct loop *loop, const struct host_pool_options *options,
                                   char *reason, size_t capacity);

/** Wait for the committing thread. Results that it has posted to the loop are then dropped. */
void host_pool_stop(struct host_pool *pool);
void host_pool_destroy(struct host_pool *pool);

const struct host_mapping *host_pool_mapping(const struct host_pool *pool);
void host_pool_commit(struct host_pool *pool, uint32_t segment);

/** Commit every segment on the caller's thread, before the loop runs. */
int host_pool_commit_all(struct host_pool *pool, char *reason, size_t capacity);

/** Committed bytes that lie in huge pages. */
uint64_t host_pool_huge_bytes(const struct host_pool *pool);

/** Whether this host could have such a pool. Huge pages that are in use count, since the broker
 * whose file is being checked may be running, and hold them. */
int host_pool_check(const struct host_pool_options *options, char *reason, size_t capacity);

/** A zero-filled memfd whose size nobody can change, or a negative errno. */
int host_memfd_create(const char *name, uint64_t bytes, unsigned flags);

/** The least of the machine's memory and the limits of this process's control groups. */
uint64_t host_memory_limit(void);

/** The number in a file of /sys or /proc, or `otherwise` if it has none. */
uint64_t host_read_number(const char *path, uint64_t otherwise);
