/* broker/move/staging.h: pulls that touch GPU memory which the fabric cannot reach.
 *
 * Every broker with a fabric has one of these, even without a GPU, since its peers may have one.
 * The order of life is staging_create(), staging_add_space(), links_start() with staging_detour(),
 * and at the end staging_destroy() between links_destroy() and core_destroy(), while the pools and
 * the loop still exist. Everything belongs to the conductor's thread. */
#pragma once
#include "broker/move/route.h"

/* What a namespace with GPU pools needs at the tail of its host pool, besides the pool itself. */
#define STAGING_BYTES (UINT64_C(128) << 20)

struct cuda_pool;
struct loop;
struct staging;

struct staging *staging_create(struct loop *loop);

/** Serve a namespace that has GPU pools. `host` is the mapping that links_add_pool() was given, in
 * which STAGING_BYTES from the page-aligned `offset` are committed and used by nothing else.
 * `gpus[i]` is the namespace's pool number i + 1. */
int staging_add_space(struct staging *staging, const char *name, char *host, uint64_t offset,
                      struct cuda_pool *const *gpus, unsigned count, char *reason, size_t capacity);

const struct detour *staging_detour(struct staging *staging);

/** Finish the pulls that remain, telling the core. NULL is ignored. */
void staging_destroy(struct staging *staging);
