/* client/core/heap.c: blocks from the broker, extents cut from them, and long-lived allocations. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "client/core/port.h"
#include "client/gpu/gpu.h"

#define EXTENT_BYTES_LEAST (UINT64_C(256) << 10)
#define EXTENT_BYTES_MOST (UINT64_C(8) << 20)
#define PIECES_PER_EXTENT 4 /* at the least */
#define IDLE_EXTENTS_KEPT 2
/* Endpoints. Every draft misses once the pool grants no more extents. */
#define REAPED_PER_MISS 64
#define WARMED_BYTES (FERRY_ALIGNMENT + 4096)
#define RECHECK_NS INT64_C(50000000)

struct extent {
    struct list node;
    struct piece whole;
    struct ranges ranges;
    size_t pieces_in_use;
    /* Pieces that were dropped, newest first. A stream asks for the same size again, so they go
     * back to `ranges` only when another size is wanted. */
    struct list resting;
};

void heap_init(struct heap *heap)
{
    for (unsigned pool = 0; pool < POOLS_MAX; pool++)
        list_init(&heap->extents[pool]);
    list_init(&heap->spare_pieces);
}

static void extent_free(struct extent *extent)
{
    list_each (node, &extent->resting)
        free(owner_of(node, struct piece, spare));
    ranges_destroy(&extent->ranges);
    free(extent);
}

void heap_destroy(struct heap *heap)
{
    for (unsigned pool = 0; pool < POOLS_MAX; pool++)
        list_each (node, &heap->extents[pool])
            extent_free(owner_of(node, struct extent, node));
    list_each (node, &heap->spare_pieces)
        free(owner_of(node, struct piece, spare));
    free(heap->allocations);
}

void heap_return_block(ferry_client *client, uint32_t block)
{
    marks_add(client->page->freed, CLIENT_BLOCKS_MAX, block % CLIENT_BLOCKS_MAX);
    client_kick(client);
}

/* ---- Extents. All locked. ---- */

static uint64_t largest_extent(const ferry_client *client, unsigned pool)
{
    uint64_t share = client->pools[pool].bytes / 64 / FERRY_ALIGNMENT * FERRY_ALIGNMENT;
    return share < EXTENT_BYTES_MOST ? share : EXTENT_BYTES_MOST;
}

/* They grow with use, so that a thousand quiet clients hold little. */
static uint64_t next_extent(const ferry_client *client, unsigned pool, uint64_t piece_bytes)
{
    uint64_t bytes = client->heap.extent_bytes[pool], most = largest_extent(client, pool);
    if (bytes < piece_bytes * PIECES_PER_EXTENT)
        bytes = piece_bytes * PIECES_PER_EXTENT;
    if (bytes < EXTENT_BYTES_LEAST)
        bytes = EXTENT_BYTES_LEAST;
    return bytes < most ? bytes : most;
}

static void extent_return(ferry_client *client, struct extent *extent)
{
    unsigned pool = address_pool(extent->whole.address);
    client->heap.extent_bytes[pool] -= extent->whole.bytes;
    client->heap.idle_bytes[pool] -= extent->whole.bytes;
    heap_return_block(client, extent->whole.block);
    list_remove(&extent->node);
    extent_free(extent);
}

/* Returns whether anything was given back. */
static bool trim(ferry_client *client)
{
    struct heap *heap = &client->heap;
    bool has_returned = false;
    heap->trim_serial = client->page->trim_serial;
    loans_reap_in_turn(client, SIZE_MAX);
    for (unsigned pool = 0; pool < client->pool_count; pool++) {
        list_each (node, &heap->extents[pool]) {
            struct extent *extent = owner_of(node, struct extent, node);
            if (!extent->pieces_in_use) {
                extent_return(client, extent);
                has_returned = true;
            }
        }
    }
    return has_returned;
}

static struct piece *piece_new(struct heap *heap)
{
    struct list *spare = list_pop(&heap->spare_pieces);
    return spare ? owner_of(spare, struct piece, spare) : malloc(sizeof(struct piece));
}

static struct piece *newest_resting(struct extent *extent)
{
    struct list *resting = &extent->resting;
    return list_is_empty(resting) ? NULL : owner_of(resting->next, struct piece, spare);
}

static struct piece *cut_anew(struct heap *heap, struct extent *extent, uint64_t bytes)
{
    for (struct list *node; (node = list_pop(&extent->resting));) {
        ranges_give(&extent->ranges, owner_of(node, struct piece, spare)->range);
        list_append(heap->spare_pieces.next, node);
    }
    struct range *range = ranges_take(&extent->ranges, bytes, FIT_BEST);
    if (!range)
        return NULL;
    struct piece *piece = piece_new(heap);
    if (!piece) {
        ranges_give(&extent->ranges, range);
        return NULL;
    }
    *piece = extent->whole;
    piece->address += range->offset;
    piece->memory += range->offset;
    piece->bytes = bytes;
    piece->extent = extent;
    piece->range = range;
    return piece;
}

static struct piece *reuse_or_cut(struct heap *heap, struct list *extents, uint64_t bytes)
{
    struct piece *piece;
    list_each (node, extents) {
        if ((piece = newest_resting(owner_of(node, struct extent, node))) &&
            piece->bytes == bytes) {
            list_remove(&piece->spare);
            return piece;
        }
    }
    list_each (node, extents)
        if ((piece = cut_anew(heap, owner_of(node, struct extent, node), bytes)))
            return piece;
    return NULL;
}

static struct piece *cut(struct heap *heap, unsigned pool, uint64_t bytes)
{
    struct list *extents = &heap->extents[pool];
    struct piece *piece = reuse_or_cut(heap, extents, bytes);
    if (!piece)
        return NULL;
    struct extent *extent = piece->extent;
    piece->references = 1;
    if (extent->pieces_in_use++ == 0)
        heap->idle_bytes[pool] -= extent->whole.bytes;
    if (extents->next != &extent->node) {
        list_remove(&extent->node);
        list_append(extents->next, &extent->node);
    }
    return piece;
}

void heap_warm(struct heap *heap)
{
    struct list *extents = &heap->extents[POOL_HOST];
    const struct piece *piece = list_is_empty(extents)
                                    ? NULL
                                    : newest_resting(owner_of(extents->next, struct extent, node));
    if (!piece)
        return;
    /* Not the front, where a small skeleton lies and may well stay as it is. */
    char *end = piece->memory + (piece->bytes < WARMED_BYTES ? piece->bytes : WARMED_BYTES);
    for (char *line = piece->memory + FERRY_ALIGNMENT; line < end; line += 64)
        *line = 0;
}

void piece_drop(ferry_client *client, struct piece *piece)
{
    if (--piece->references)
        return;
    struct heap *heap = &client->heap;
    struct extent *extent = piece->extent;
    if (!extent) {
        list_append(heap->spare_pieces.next, &piece->spare);
        heap_return_block(client, piece->block);
        return;
    }
    list_append(extent->resting.next, &piece->spare);
    if (--extent->pieces_in_use)
        return;
    unsigned pool = address_pool(piece->address);
    heap->idle_bytes[pool] += extent->whole.bytes;
    if (heap->idle_bytes[pool] > IDLE_EXTENTS_KEPT * largest_extent(client, pool))
        extent_return(client, extent);
}

/* ---- Blocks ---- */

/* One call for a stretch costs a sixth of the page faults that writing to it would. */
static void fault_in(ferry_client *client, const struct piece *block)
{
    uint64_t pool_bytes = client->pools[POOL_HOST].bytes;
    for (uint64_t at = block->address / FAULT_IN_BYTES * FAULT_IN_BYTES;
         at < block->address + block->bytes; at += FAULT_IN_BYTES) {
        _Atomic uint64_t *word = &client->faulted_in[at / FAULT_IN_BYTES / 64];
        uint64_t bit = UINT64_C(1) << at / FAULT_IN_BYTES % 64;
        if (!(*word & bit) && !(atomic_fetch_or(word, bit) & bit))
            madvise(client->host_writable + at,
                    pool_bytes - at < FAULT_IN_BYTES ? pool_bytes - at : FAULT_IN_BYTES,
                    MADV_POPULATE_READ);
    }
}

/* Locked. Returns false if memory for the record ran out. */
static bool adopt(struct heap *heap, const struct piece *block, bool is_extent, uint64_t bytes,
                  struct piece **piece)
{
    unsigned pool = address_pool(block->address);
    if (!is_extent) {
        if ((*piece = piece_new(heap)))
            **piece = *block;
        return *piece;
    }
    struct extent *extent = calloc(1, sizeof *extent);
    if (!extent || !ranges_init(&extent->ranges, block->bytes)) {
        free(extent);
        return false;
    }
    extent->whole = *block;
    list_init(&extent->resting);
    heap->extent_bytes[pool] += block->bytes;
    heap->idle_bytes[pool] += block->bytes;
    list_append(heap->extents[pool].next, &extent->node);
    *piece = cut(heap, pool, bytes);
    return true;
}

static int ask_broker(ferry_client *client, unsigned pool, uint64_t bytes, uint64_t extent_bytes,
                      int64_t deadline, struct piece **piece)
{
    struct call call = {.request = {.type = REQUEST_ALLOC, .alloc = {bytes, extent_bytes, pool}}};
    int code = rpc(client, &call, deadline);
    if (code)
        return code;
    struct piece block = {.address = call.response.alloc.address,
                          .bytes = call.response.alloc.bytes,
                          .block = call.response.alloc.block,
                          .references = 1};
    void *memory = NULL;
    code = client_map(client, block.address, block.bytes, true, deadline, &memory, &block.device);
    block.memory = memory;
    if (!code && pool == POOL_HOST && bytes >= EXTENT_BYTES_LEAST / PIECES_PER_EXTENT)
        fault_in(client, &block);

    client_lock(client);
    if (code || !adopt(&client->heap, &block, call.response.alloc.is_extent, bytes, piece))
        heap_return_block(client, block.block);
    client_unlock(client);
    return code || *piece ? code : fail_out_of_memory();
}

static int allocate(ferry_client *client, unsigned pool, uint64_t bytes, bool may_cut,
                    int64_t deadline, struct piece **piece)
{
    struct heap *heap = &client->heap;
    bool has_timed_out = false;
    int64_t grace = 0; /* one for all its requests */
    bytes = align_up(bytes ? bytes : 1, FERRY_ALIGNMENT);
    may_cut &= bytes <= largest_extent(client, pool) / PIECES_PER_EXTENT;
    for (;;) {
        client_lock(client);
        *piece = may_cut ? cut(heap, pool, bytes) : NULL;
        if (!*piece && may_cut) {
            loans_reap_in_turn(client, REAPED_PER_MISS);
            *piece = cut(heap, pool, bytes);
        }
        bool has_trimmed =
            (has_timed_out || heap->trim_serial != client->page->trim_serial) && trim(client);
        bool has_extents = heap->extent_bytes[pool];
        uint64_t extent_bytes = may_cut && !*piece ? next_extent(client, pool, bytes) : 0;
        client_unlock(client);
        if (*piece)
            return 0;

        /* What we wait for may be our own extents, which only we can see coming free. */
        int64_t now = clock_now();
        grace = grace ? grace : now + FERRY_GRACE_NS;
        if (has_timed_out && now >= deadline && (!has_trimmed || now >= grace))
            return -ETIMEDOUT;
        int64_t until = has_extents && deadline - now > RECHECK_NS ? now + RECHECK_NS : deadline;
        int code = ask_broker(client, pool, bytes, extent_bytes, until, piece);
        if (code != -ETIMEDOUT)
            return code;
        has_timed_out = true;
    }
}

int heap_alloc(ferry_client *client, unsigned pool, uint64_t bytes, int64_t deadline,
               struct piece **piece)
{
    return allocate(client, pool, bytes, true, deadline, piece);
}

int heap_alloc_block(ferry_client *client, unsigned pool, uint64_t bytes, int64_t deadline,
                     struct piece **piece)
{
    return allocate(client, pool, bytes, false, deadline, piece);
}

/* ---- Long-lived allocations ---- */

/* How many begin at or below `memory`. */
static size_t allocations_up_to(const struct heap *heap, const void *memory)
{
    size_t low = 0, high = heap->allocation_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if ((uintptr_t)heap->allocations[middle]->memory <= (uintptr_t)memory)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct piece *allocation_find(struct heap *heap, const void *memory, uint64_t bytes)
{
    size_t count = allocations_up_to(heap, memory);
    struct piece *piece = count ? heap->allocations[count - 1] : NULL;
    return piece && span_fits((uintptr_t)memory - (uintptr_t)piece->memory, bytes, piece->bytes)
               ? piece
               : NULL;
}

int ferry_is_lendable(ferry_client *client, const void *memory, size_t bytes)
{
    if (client->is_forked)
        return false;
    client_lock(client);
    bool is_lendable = allocation_find(&client->heap, memory, bytes);
    client_unlock(client);
    return is_lendable;
}

int ferry_alloc(ferry_client *client, size_t bytes, ferry_device device, int64_t deadline,
                void **memory)
{
    struct heap *heap = &client->heap;
    struct piece *piece;
    int pool = client_is_lost(client) ? client_fail(client) : client_pool_on(client, device);
    if (pool < 0)
        return pool;
    if (bytes > POOL_BYTES_MAX)
        return fail(-EMSGSIZE, "%zu bytes are past the limit of 4 TiB for a pool", bytes);
    int code = heap_alloc(client, (unsigned)pool, bytes, deadline, &piece);
    if (code)
        return code;

    client_lock(client);
    if (heap->allocation_count < heap->allocation_capacity ||
        array_grow(&heap->allocations, &heap->allocation_capacity, heap->allocation_count + 1,
                   sizeof(struct piece *))) {
        size_t at = allocations_up_to(heap, piece->memory);
        memmove(heap->allocations + at + 1, heap->allocations + at,
                (heap->allocation_count++ - at) * sizeof(struct piece *));
        heap->allocations[at] = piece;
        client->references++;
        *memory = piece->memory;
    } else {
        piece_drop(client, piece);
        code = fail_out_of_memory();
    }
    client_unlock(client);
    return code;
}

struct freeing {
    ferry_client *client;
    struct piece *piece;
};

static void finish_free(void *context, int status)
{
    (void)status; /* after a failure nothing runs in this process's context any more */
    struct freeing freeing = *(struct freeing *)context;
    free(context);
    client_lock(freeing.client);
    piece_drop(freeing.client, freeing.piece);
    freeing.client->references--;
    client_unlock(freeing.client);
}

int ferry_free(ferry_client *client, void *memory, void *stream)
{
    struct heap *heap = &client->heap;
    if (!memory || client->is_forked)
        return 0;
    struct freeing *freeing = malloc(sizeof *freeing);
    if (!freeing)
        return fail_out_of_memory();
    client_lock(client);
    size_t count = allocations_up_to(heap, memory);
    struct piece *piece = count ? heap->allocations[count - 1] : NULL;
    if (piece && piece->memory == memory)
        memmove(heap->allocations + count - 1, heap->allocations + count,
                (heap->allocation_count-- - count) * sizeof(struct piece *));
    else
        piece = NULL;
    client_unlock(client);
    if (!piece) {
        free(freeing);
        return fail(-EINVAL, "%p is not from this client's ferry_alloc(), or is already freed",
                    memory);
    }
    *freeing = (struct freeing){client, piece};
    uint64_t gpus = gpu_bit(piece->device);
    if (!stream && !gpus)
        finish_free(freeing, 0);
    else if (gpu_after(client, NULL, gpus, stream, NULL, finish_free, freeing))
        gpu_outlast(client, NULL, gpus, stream, finish_free, freeing);
    return 0;
}
