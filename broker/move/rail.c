/* broker/move/rail.c: see rail.h. */
#include "broker/move/rail.h"

#include <rdma/fi_rma.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "broker/move/worker.h"

#define PIECES_MAX 4 /* in one read; no provider takes more */

struct read {
    struct operation operation;
    struct slice *slice;
    struct read *next_free;
};

struct rail {
    struct endpoint *endpoint;
    const struct region *regions;
    size_t pieces_max, read_bytes_max;

    pthread_mutex_t lock;
    struct list submitted, finished;
    _Atomic uint64_t progress;

    /* The worker's. */
    struct slice *posting;
    struct list reading;
    struct read reads[ENDPOINT_DEPTH], *free_reads;

    unsigned key_count;
    struct region_key keys[];
};

struct pull_range cursor_take(struct cursor *cursor, uint64_t most)
{
    while (cursor->offset == cursor->range->bytes) {
        cursor->range++;
        cursor->offset = 0;
    }
    const struct pull_range *range = cursor->range;
    struct pull_range piece = {range->remote + cursor->offset, range->local + cursor->offset,
                               MIN(MIN(most, cursor->bytes), range->bytes - cursor->offset)};
    cursor->offset += piece.bytes;
    cursor->bytes -= piece.bytes;
    return piece;
}

static struct slice *pop_slice(struct rail *rail, struct list *list)
{
    pthread_mutex_lock(&rail->lock);
    struct list *node = list_pop(list);
    pthread_mutex_unlock(&rail->lock);
    return node ? owner_of(node, struct slice, node) : NULL;
}

static void push_slice(struct rail *rail, struct list *list, struct slice *slice)
{
    pthread_mutex_lock(&rail->lock);
    list_append(list, &slice->node);
    pthread_mutex_unlock(&rail->lock);
}

static bool post_read(struct rail *rail, struct slice *slice)
{
    struct endpoint *endpoint = rail->endpoint;
    struct iovec into[PIECES_MAX];
    struct fi_rma_iov from[PIECES_MAX];
    void *descriptors[PIECES_MAX];
    struct cursor cursor = slice->unposted;
    size_t count = 0;
    for (size_t room = rail->read_bytes_max; count < rail->pieces_max && room && cursor.bytes;) {
        struct pull_range piece = cursor_take(&cursor, room);
        int local = slice->map->local[address_pool(piece.local)];
        struct region_key remote = rail->keys[slice->map->remote[address_pool(piece.remote)]];
        into[count] =
            (struct iovec){rail->regions[local].memory + address_offset(piece.local), piece.bytes};
        descriptors[count] = fi_mr_desc(endpoint->domain->regions[local]);
        from[count++] = (struct fi_rma_iov){remote.base + address_offset(piece.remote), piece.bytes,
                                            remote.key};
        room -= piece.bytes;
    }
    struct read *read = rail->free_reads;
    struct fi_msg_rma message = {.msg_iov = into,
                                 .desc = descriptors,
                                 .iov_count = count,
                                 .addr = endpoint->peer,
                                 .rma_iov = from,
                                 .rma_iov_count = count,
                                 .context = read};
    if (!endpoint_posted(endpoint, fi_readmsg(endpoint->ep, &message, FI_COMPLETION), "fi_readmsg"))
        return false;
    rail->free_reads = read->next_free;
    read->slice = slice;
    slice->unposted = cursor;
    slice->reads++;
    return true;
}

static bool post(void *user)
{
    struct rail *rail = user;
    bool has_posted = false;
    while (rail->free_reads) {
        if (!rail->posting && !(rail->posting = pop_slice(rail, &rail->submitted)))
            break;
        list_append(&rail->reading, &rail->posting->node);
        if (!post_read(rail, rail->posting))
            break;
        has_posted = true;
        if (!rail->posting->unposted.bytes)
            rail->posting = NULL;
    }
    return has_posted;
}

static void complete(void *user, struct operation *operation, size_t bytes)
{
    (void)bytes;
    struct rail *rail = user;
    struct read *read = (struct read *)operation;
    struct slice *slice = read->slice;
    read->next_free = rail->free_reads;
    rail->free_reads = read;
    rail->progress++;
    if (--slice->reads || slice->unposted.bytes)
        return;
    list_remove(&slice->node);
    push_slice(rail, &rail->finished, slice);
    rail->endpoint->has_news = true;
}

struct rail *rail_create(struct endpoint *endpoint, const struct region *regions,
                         unsigned remote_count)
{
    static const struct endpoint_user calls = {post, complete};
    struct rail *rail = calloc(1, sizeof *rail + remote_count * sizeof *rail->keys);
    if (!rail)
        return NULL;
    const struct fi_info *info = endpoint->domain->nic->info;
    rail->endpoint = endpoint;
    rail->regions = regions;
    rail->key_count = remote_count;
    rail->pieces_max = MIN(MIN(info->tx_attr->iov_limit, info->tx_attr->rma_iov_limit), PIECES_MAX);
    rail->read_bytes_max = info->ep_attr->max_msg_size;
    pthread_mutex_init(&rail->lock, NULL);
    list_init(&rail->submitted);
    list_init(&rail->finished);
    list_init(&rail->reading);
    for (size_t i = 0; i < MIN(info->tx_attr->size, ENDPOINT_DEPTH); i++) {
        rail->reads[i].next_free = rail->free_reads;
        rail->free_reads = &rail->reads[i];
    }
    endpoint->calls = &calls;
    endpoint->user = rail;
    return rail;
}

void rail_destroy(struct rail *rail, struct list *slices)
{
    struct list *lists[] = {&rail->finished, &rail->reading, &rail->submitted};
    for (size_t i = 0; i < 3; i++)
        for (struct list *node; (node = list_pop(lists[i]));)
            list_append(slices, node);
    free(rail);
}

void rail_set_keys(struct rail *rail, const void *keys)
{
    memcpy(rail->keys, keys, rail->key_count * sizeof *rail->keys);
}

void rail_submit(struct rail *rail, struct slice *slice)
{
    slice->unposted = slice->whole;
    slice->reads = 0;
    push_slice(rail, &rail->submitted, slice);
    worker_wake(rail->endpoint);
}

struct slice *rail_collect(struct rail *rail)
{
    return pop_slice(rail, &rail->finished);
}

uint64_t rail_progress(const struct rail *rail)
{
    return rail->progress;
}
