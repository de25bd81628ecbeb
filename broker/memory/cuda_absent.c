/* broker/memory/cuda_absent.c: GPU pools and copiers in a build without CUDA. No pool opens, so
 * whatever needs one is never reached. */
#include <stdio.h>
#include <stdlib.h>

#include "broker/memory/cuda_pool.h"
#include "broker/move/copier.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter) */

struct cuda_pool *cuda_pool_open(const char *device, uint64_t bytes, char *reason, size_t capacity)
{
    snprintf(reason, capacity,
             "%s cannot be used: this ferryd was built without CUDA; build it again with nvcc 12.5 "
             "or newer on the PATH",
             device);
    return NULL;
}

void cuda_pool_destroy(struct cuda_pool *pool)
{
}

const struct pool_description *cuda_pool_description(const struct cuda_pool *pool)
{
    abort();
}

int cuda_pool_commit(struct cuda_pool *pool, uint32_t segment, char *reason, size_t capacity)
{
    abort();
}

void cuda_pool_decommit(struct cuda_pool *pool, uint32_t segment)
{
    abort();
}

int cuda_pool_export(struct cuda_pool *pool, uint32_t segment)
{
    abort();
}

void cuda_pool_withdraw(struct cuda_pool *pool)
{
}

int cuda_pool_offer(struct cuda_pool *pool, struct links_pool *offer, char *reason, size_t capacity)
{
    abort();
}

struct copier *copier_create(struct loop *loop, struct cuda_pool *pool, void *host, size_t bytes,
                             char *reason, size_t capacity)
{
    abort();
}

void copier_start(struct copier *copier, struct copier_move *move)
{
    abort();
}

void copier_destroy(struct copier *copier)
{
}

/* NOLINTEND(misc-unused-parameters,readability-non-const-parameter) */
