/* common/ranges.c: the allocator of offsets. No two free ranges are ever neighbours. */
#include "common/ranges.h"

#include <stdlib.h>

enum order { BY_SIZE, BY_OFFSET };
enum { LEFT, RIGHT };

static bool precedes(const struct range *a, const struct range *b, enum order order)
{
    if (order == BY_SIZE && a->bytes != b->bytes)
        return a->bytes < b->bytes;
    return a->offset < b->offset;
}

static uint64_t largest_in(const struct range *tree)
{
    return tree ? tree->largest_below : 0;
}

static struct range *refresh(struct range *tree, enum order order)
{
    if (order == BY_OFFSET) {
        uint64_t left = largest_in(tree->children[order][LEFT]);
        uint64_t right = largest_in(tree->children[order][RIGHT]);
        uint64_t below = left > right ? left : right;
        tree->largest_below = tree->bytes > below ? tree->bytes : below;
    }
    return tree;
}

static struct range *tree_with(struct range *tree, struct range *range, enum order order)
{
    if (!tree) {
        range->children[order][LEFT] = range->children[order][RIGHT] = NULL;
        return refresh(range, order);
    }
    int side = precedes(range, tree, order) ? LEFT : RIGHT;
    struct range *child = tree_with(tree->children[order][side], range, order);
    if (child->priority <= tree->priority) {
        tree->children[order][side] = child;
        return refresh(tree, order);
    }
    tree->children[order][side] = child->children[order][!side];
    child->children[order][!side] = refresh(tree, order);
    return refresh(child, order);
}

static struct range *tree_join(struct range *left, struct range *right, enum order order)
{
    if (!left || !right)
        return left ? left : right;
    if (left->priority > right->priority) {
        left->children[order][RIGHT] = tree_join(left->children[order][RIGHT], right, order);
        return refresh(left, order);
    }
    right->children[order][LEFT] = tree_join(left, right->children[order][LEFT], order);
    return refresh(right, order);
}

static struct range *tree_without(struct range *tree, struct range *range, enum order order)
{
    if (tree == range)
        return tree_join(tree->children[order][LEFT], tree->children[order][RIGHT], order);
    int side = precedes(range, tree, order) ? LEFT : RIGHT;
    tree->children[order][side] = tree_without(tree->children[order][side], range, order);
    return refresh(tree, order);
}

static void hole_add(struct ranges *ranges, struct range *range)
{
    range->is_free = true;
    for (enum order order = BY_SIZE; order <= BY_OFFSET; order++)
        ranges->roots[order] = tree_with(ranges->roots[order], range, order);
}

static void hole_remove(struct ranges *ranges, struct range *range)
{
    range->is_free = false;
    for (enum order order = BY_SIZE; order <= BY_OFFSET; order++)
        ranges->roots[order] = tree_without(ranges->roots[order], range, order);
}

static struct range *record_new(struct ranges *ranges)
{
    struct list *spare = list_pop(&ranges->spare);
    if (spare)
        return owner_of(spare, struct range, neighbours);
    struct range *range = calloc(1, sizeof *range);
    if (range) {
        ranges->seed = ranges->seed * 1664525 + 1013904223;
        range->priority = ranges->seed;
    }
    return range;
}

bool ranges_init(struct ranges *ranges, uint64_t bytes)
{
    *ranges = (struct ranges){0};
    list_init(&ranges->all);
    list_init(&ranges->spare);
    struct range *whole = record_new(ranges);
    if (!whole)
        return false;
    whole->bytes = bytes;
    list_append(&ranges->all, &whole->neighbours);
    hole_add(ranges, whole);
    return true;
}

void ranges_destroy(struct ranges *ranges)
{
    list_each (node, &ranges->all)
        free(owner_of(node, struct range, neighbours));
    list_each (node, &ranges->spare)
        free(owner_of(node, struct range, neighbours));
}

static struct range *best_hole(struct range *tree, uint64_t bytes)
{
    struct range *best = NULL;
    while (tree) {
        if (tree->bytes >= bytes)
            best = tree;
        tree = tree->children[BY_SIZE][tree->bytes >= bytes ? LEFT : RIGHT];
    }
    return best;
}

static struct range *highest_hole(struct range *tree, uint64_t bytes)
{
    while (tree) {
        if (largest_in(tree->children[BY_OFFSET][RIGHT]) >= bytes)
            tree = tree->children[BY_OFFSET][RIGHT];
        else if (tree->bytes < bytes)
            tree = tree->children[BY_OFFSET][LEFT];
        else
            break;
    }
    return tree;
}

struct range *ranges_take(struct ranges *ranges, uint64_t bytes, enum range_fit fit)
{
    struct range *hole = fit == FIT_BEST ? best_hole(ranges->roots[BY_SIZE], bytes)
                                         : highest_hole(ranges->roots[BY_OFFSET], bytes);
    struct range *range = !hole || hole->bytes == bytes ? hole : record_new(ranges);
    if (!range)
        return NULL;
    hole_remove(ranges, hole);
    if (range != hole) {
        range->bytes = bytes;
        hole->bytes -= bytes;
        if (fit == FIT_BEST) {
            range->offset = hole->offset;
            hole->offset += bytes;
            list_append(&hole->neighbours, &range->neighbours);
        } else {
            range->offset = hole->offset + hole->bytes;
            list_append(hole->neighbours.next, &range->neighbours);
        }
        hole_add(ranges, hole);
    }
    ranges->used_bytes += bytes;
    return range;
}

static void absorb_if_free(struct ranges *ranges, struct range *range, struct list *node)
{
    if (node == &ranges->all)
        return;
    struct range *neighbour = owner_of(node, struct range, neighbours);
    if (!neighbour->is_free)
        return;
    hole_remove(ranges, neighbour);
    if (neighbour->offset < range->offset)
        range->offset = neighbour->offset;
    range->bytes += neighbour->bytes;
    list_remove(node);
    list_append(ranges->spare.next, node);
}

void ranges_give(struct ranges *ranges, struct range *range)
{
    ranges->used_bytes -= range->bytes;
    absorb_if_free(ranges, range, range->neighbours.previous);
    absorb_if_free(ranges, range, range->neighbours.next);
    hole_add(ranges, range);
}

uint64_t ranges_largest_free(const struct ranges *ranges)
{
    return largest_in(ranges->roots[BY_OFFSET]);
}
