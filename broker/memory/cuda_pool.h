/* broker/memory/cuda_pool.h: a pool in one GPU's memory.
 *
 * It is one range of addresses, cut into segments that take device memory only while they are
 * committed. Each is an allocation of its own that clients import from a descriptor. The device
 * gets the memory back once the broker and every client have let go of it, so a client's view
 * outlives the broker. Any thread may call these functions. In a build without CUDA no pool opens.
 */
#pragma once
#include <stdbool.h>

#include "common/wire.h"

#define CUDA_SEGMENT_BYTES (UINT64_C(64) << 20)

struct cuda_pool;
struct links_pool;

/** Open `bytes` on `device`, which is "cuda:N" in this process's numbering or "GPU-" and a UUID.
 * This creates a CUDA context and the driver's threads, so block signals first. Commits nothing.
 * NULL with the reason. */
struct cuda_pool *cuda_pool_open(const char *device, uint64_t bytes, char *reason, size_t capacity);

/** NULL is ignored. */
void cuda_pool_destroy(struct cuda_pool *pool);

/** Sizes and the GPU's UUID, for struct pool_config. */
const struct pool_description *cuda_pool_description(const struct cuda_pool *pool);

/** Put device memory behind a segment, which takes well under a millisecond as a rule. */
int cuda_pool_commit(struct cuda_pool *pool, uint32_t segment, char *reason, size_t capacity);
void cuda_pool_decommit(struct cuda_pool *pool, uint32_t segment);

/** A new descriptor for a committed segment, which the caller closes. -ENOENT for any other. */
int cuda_pool_export(struct cuda_pool *pool, uint32_t segment);

/** For GPUDirect: commit every segment for good, and fill in all of `offer` but its `space_name`
 * and `index`. What it refers to stays the pool's. On failure the pool is left with nothing
 * committed. */
int cuda_pool_offer(struct cuda_pool *pool, struct links_pool *offer, char *reason,
                    size_t capacity);

/** Undo an offer, and give every segment back. */
void cuda_pool_withdraw(struct cuda_pool *pool);

/** The CUcontext in which the pool is mapped. */
void *cuda_pool_context(const struct cuda_pool *pool);

/** Between these two calls no segment is committed or given back. */
void cuda_pool_hold(struct cuda_pool *pool);
void cuda_pool_let_go(struct cuda_pool *pool);

/** While it is held: the device address of these bytes, or 0 unless all of them are committed. */
uint64_t cuda_pool_locate(const struct cuda_pool *pool, uint64_t offset, uint64_t bytes);
