/* common/list.h: intrusive doubly linked lists, in which a member knows whether it is listed and
 * can leave without naming its list. A zeroed node is unlisted; a head needs list_init(). */
#pragma once
#include <stdbool.h>
#include <stddef.h>

struct list {
    struct list *next, *previous;
};

#define owner_of(node, type, member) ((type *)(void *)((char *)(node)-offsetof(type, member)))

/* The loop's body may remove `node`, but no other member. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `node` is being declared */
#define list_each(node, head)                                                                      \
    for (struct list *node = (head)->next, *node##_after = (node)->next; (node) != (head);         \
         (node) = node##_after, node##_after = (node)->next)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline void list_init(struct list *head)
{
    head->next = head->previous = head;
}

static inline bool list_is_empty(const struct list *head)
{
    return head->next == head;
}

static inline bool list_is_listed(const struct list *node)
{
    return node->next != NULL;
}

/** Put `node` before `position`, which for a head means last. Does nothing if it is listed. */
static inline void list_append(struct list *position, struct list *node)
{
    if (list_is_listed(node))
        return;
    node->next = position;
    node->previous = position->previous;
    position->previous->next = node;
    position->previous = node;
}

/** Does nothing if `node` is unlisted. */
static inline void list_remove(struct list *node)
{
    if (!list_is_listed(node))
        return;
    node->previous->next = node->next;
    node->next->previous = node->previous;
    node->next = node->previous = NULL;
}

/** Remove and return the first node, or NULL. */
static inline struct list *list_pop(struct list *head)
{
    struct list *node = head->next;
    if (node == head)
        return NULL;
    head->next = node->next;
    node->next->previous = head;
    node->next = node->previous = NULL;
    return node;
}
