/* client/params/ranking.h: a priority queue that allocates nothing. It is a pairing heap whose
 * nodes lie in the things that it orders; the queue itself is a pointer to the first of them. */
#pragma once
#include <stddef.h>
#include <stdint.h>

struct ranked {
    struct ranked *child, *sibling;
    uint64_t priority; /* the lowest goes first */
};

static inline struct ranked *ranking_meld(struct ranked *a, struct ranked *b)
{
    if (!a || !b)
        return a ? a : b;
    struct ranked *first = b->priority < a->priority ? b : a, *second = first == a ? b : a;
    second->sibling = first->child;
    first->child = second;
    return first;
}

static inline void ranking_add(struct ranked **queue, struct ranked *node)
{
    node->child = NULL;
    *queue = ranking_meld(*queue, node);
}

/** Remove and return the first node of a queue that is not empty. */
static inline struct ranked *ranking_take(struct ranked **queue)
{
    struct ranked *first = *queue, *pairs = NULL;
    for (struct ranked *a = first->child, *rest; a; a = rest) {
        struct ranked *b = a->sibling;
        rest = b ? b->sibling : NULL;
        struct ranked *pair = ranking_meld(a, b);
        pair->sibling = pairs;
        pairs = pair;
    }
    *queue = NULL;
    for (struct ranked *rest; pairs; pairs = rest) {
        rest = pairs->sibling;
        *queue = ranking_meld(*queue, pairs);
    }
    return first;
}
