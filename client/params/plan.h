/* client/params/plan.h: how a group's keys are cut up and placed.
 *
 * The keys are laid end to end, and that run of bytes is cut into equal slices, which are dealt to
 * the servers in turn. So a large key is split, small ones are fused, and all servers get the same
 * load. A piece is the part of one key that lies in one slice: slices travel, pieces are summed.
 *
 *   keys     |        fc.weight        |b|  conv  |b|b|
 *   slices   | server 0 | server 1 | server 0 | server 1 |
 *
 * Trainers and servers work the plan out alike, from the declaration and nothing else. */
#pragma once
#include <stdbool.h>

#include "tensorferry_params.h"

struct plan_key {
    const char *name;
    const int64_t *shape;
    int32_t ndim;
    ferry_dtype dtype;
    uint64_t elements;
    uint32_t first_piece, piece_count; /* an empty key has none */
};

struct plan_piece {
    uint32_t key, slice;
    int64_t begin, elements; /* within the key */
    uint64_t offset;         /* in bytes within the slice; a multiple of FERRY_ALIGNMENT */
    char name[9];            /* of its tensor in messages */
};

struct plan_slice {
    uint32_t first_piece, piece_count, server;
    uint64_t bytes;
};

struct plan {
    void *declaration; /* owns the names and shapes */
    size_t declaration_bytes;
    ferry_params_rule rule;
    uint32_t staleness;
    uint64_t slice_limit, bytes;
    struct plan_key *keys;
    struct plan_piece *pieces;
    struct plan_slice *slices;
    uint32_t key_count, piece_count, slice_count;
};

/** Write a declaration, for the caller to free(). plan_build() checks the rest. */
int plan_declare(const ferry_tensor *keys, size_t count, const ferry_params_group_options *options,
                 void **declaration, size_t *bytes);

/** Copy and check a declaration, and plan the job's group number `group`. Destroy the plan even if
 * this fails. */
int plan_build(struct plan *plan, const void *declaration, size_t bytes, uint32_t group,
               uint32_t servers);
void plan_destroy(struct plan *plan);

/** -EINVAL, naming the first difference, unless trainer `rank` declared what trainer 0 did. */
int plan_compare(const struct plan *first, const struct plan *other, uint32_t rank);

/** A piece as a message holds it. */
ferry_tensor plan_tensor(const struct plan *plan, uint32_t index, void *data, ferry_device device);

/** A message's tensors if they are `count` pieces from `first`, and otherwise NULL. */
const ferry_tensor *plan_tensors_of(const struct plan *plan, uint32_t first, uint32_t count,
                                    const ferry_message *message);

static inline bool plan_has_optimizer(const struct plan *plan)
{
    return plan->rule == FERRY_PARAMS_SGD || plan->rule == FERRY_PARAMS_ADAMW;
}

static inline size_t plan_element_bytes(const struct plan_key *key)
{
    return key->dtype == FERRY_FLOAT32 ? 4 : 2;
}

static inline uint64_t plan_padded(uint64_t bytes)
{
    return (bytes + FERRY_ALIGNMENT - 1) / FERRY_ALIGNMENT * FERRY_ALIGNMENT;
}

/** Earlier groups go first, and in a group the earlier keys. */
static inline uint64_t plan_priority(uint32_t group, uint32_t piece)
{
    return (uint64_t)group << 32 | piece;
}

/* A type as errors show it: "float32[64, 3]". */
struct type_text {
    char text[160];
};
struct type_text plan_type_text(ferry_dtype dtype, const int64_t *shape, int32_t ndim);

bool plan_key_has_type(const struct plan_key *key, ferry_dtype dtype, const int64_t *shape,
                       int32_t ndim);
