/* client/core/draft.c: lays a message out in the pools, and fills it.
 *
 * A draft has one piece in each pool that it uses, with the skeleton at the front of the host's,
 * and a reference to each allocation that it lends. */
#include <stdlib.h>
#include <string.h>

#include "client/core/message.h"
#include "common/skeleton.h"

struct measures {
    uint32_t pools;                 /* a bit for each that has an area */
    uint64_t area_bytes[POOLS_MAX]; /* of those */
    uint64_t records_bytes;         /* with the header */
    size_t lent_count;
};

#define fail_tensor(tensor, index, format, ...)                                                    \
    fail(-EINVAL, "tensor %zu (\"%.200s\"): " format, index, (tensor)->name ? (tensor)->name : "", \
         __VA_ARGS__)

static bool is_lent(const ferry_tensor *tensor)
{
    return tensor->flags & FERRY_TENSOR_LEND && !tensor->same_as;
}

static bool is_row_major(const ferry_tensor *tensor)
{
    int64_t stride = ferry_dtype_bits(tensor->dtype) / 8;
    for (int32_t i = tensor->ndim; tensor->strides && i--; stride *= tensor->shape[i])
        if (tensor->shape[i] > 1 && tensor->strides[i] != stride)
            return false;
    return true;
}

static int measure_records(const ferry_layout *layout, struct measures *measures)
{
    measures->records_bytes = sizeof(struct skeleton_header);
    measures->lent_count = 0;
    for (size_t i = 0; i < layout->count; i++) {
        const ferry_tensor *tensor = &layout->tensors[i];
        size_t name_bytes = tensor->name ? strnlen(tensor->name, FERRY_TENSOR_NAME_MAX + 1) : 0;
        uint64_t bytes;
        const char *fault = name_bytes > FERRY_TENSOR_NAME_MAX
                                ? "its name is past the limit of 4095 bytes"
                                : tensor_measure(tensor, &bytes);
        if (!fault && tensor->same_as > i)
            fault = "same_as must be 1 more than the index of an earlier tensor";
        if (!fault && is_lent(tensor) && bytes && !is_row_major(tensor))
            fault = "only a contiguous tensor can be lent: have it copied instead";
        if (fault)
            return fail_tensor(tensor, i, "%s", fault);
        measures->records_bytes += skeleton_record_bytes(tensor, name_bytes);
        measures->lent_count += is_lent(tensor);
    }
    return 0;
}

/* Writes the records, and gives each tensor that is neither lent nor shared an offset in an area.
 */
static int lay_out(ferry_message *draft, const ferry_layout *layout, struct measures *measures)
{
    char *at = draft->skeletons + sizeof(struct skeleton_header);
    ferry_device device = FERRY_HOST;
    int pool = POOL_HOST;
    measures->pools = 1U << POOL_HOST;
    measures->area_bytes[POOL_HOST] = 0;
    for (size_t i = 0; i < layout->count; i++) {
        const ferry_tensor *given = &layout->tensors[i];
        ferry_tensor *tensor = &draft->tensors[i];
        at = skeleton_put((struct skeleton_record *)at, given, tensor);
        tensor_measure(tensor, &tensor->bytes);
        tensor->same_as = given->same_as;
        tensor->flags = is_lent(given) ? FERRY_TENSOR_LEND : 0;
        if (given->same_as) {
            if (tensor->bytes > draft->tensors[given->same_as - 1].bytes)
                return fail_tensor(tensor, i, "it is larger than tensor %u, whose bytes it shares",
                                   given->same_as - 1);
            continue;
        }
        draft->bytes += tensor->bytes;
        if (is_lent(given))
            continue;
        if (given->device != device && (pool = client_pool_on(draft->client, given->device)) < 0)
            return pool;
        device = given->device;
        uint64_t offset = measures->pools & 1U << pool ? measures->area_bytes[pool] : 0;
        draft->addresses[i] = address_make((unsigned)pool, offset);
        measures->area_bytes[pool] = offset + align_up(tensor->bytes, FERRY_ALIGNMENT);
        measures->pools |= 1U << pool;
    }
    draft->tensor_count = layout->count;
    return 0;
}

/* Locked. */
static int lend(ferry_message *draft, const ferry_layout *layout)
{
    struct heap *heap = &draft->client->heap;
    uint64_t serial = ++heap->draft_serial;
    for (size_t i = 0; i < layout->count; i++) {
        ferry_tensor *tensor = &draft->tensors[i];
        if (!is_lent(tensor))
            continue;
        char *data = layout->tensors[i].data;
        struct piece *piece = allocation_find(heap, data, tensor->bytes);
        if (!piece)
            return fail_tensor(tensor, i, "%s",
                               "it cannot be lent, because it does not lie within memory from this "
                               "client's ferry_alloc(): allocate it there, or have it copied");
        if (piece->seen != serial) {
            piece->seen = serial;
            piece->references++;
            draft->pieces[draft->piece_count++] = piece;
        }
        tensor->data = data;
        tensor->device = piece->device;
        draft->addresses[i] = piece->address + (uint64_t)(data - piece->memory);
        draft->lends = true;
    }
    return 0;
}

static int by_number(const void *left, const void *right)
{
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

static uint32_t list_blocks(const ferry_message *draft, uint32_t *blocks)
{
    uint32_t count = 1;
    for (size_t i = 0; i < draft->piece_count; i++)
        blocks[i] = draft->pieces[i]->block;
    if (draft->piece_count > 1)
        qsort(blocks, draft->piece_count, sizeof *blocks, by_number);
    for (size_t i = 1; i < draft->piece_count; i++)
        if (blocks[i] != blocks[count - 1])
            blocks[count++] = blocks[i];
    return count;
}

static void place_tensors(ferry_message *draft, struct piece *const *areas, uint64_t skeleton_room)
{
    char *at = draft->skeletons + sizeof(struct skeleton_header);
    for (size_t i = 0; i < draft->tensor_count; i++) {
        ferry_tensor *tensor = &draft->tensors[i];
        pool_address *address = &draft->addresses[i];
        if (tensor->same_as) {
            tensor->data = draft->tensors[tensor->same_as - 1].data;
            tensor->device = draft->tensors[tensor->same_as - 1].device;
            *address = draft->addresses[tensor->same_as - 1];
        } else if (!is_lent(tensor)) {
            unsigned pool = address_pool(*address);
            uint64_t offset = address_offset(*address) + (pool == POOL_HOST ? skeleton_room : 0);
            tensor->data = areas[pool]->memory + offset;
            tensor->device = areas[pool]->device;
            *address = areas[pool]->address + offset;
        }
        if (tensor->device != FERRY_HOST)
            draft->gpu = tensor->device;
        struct skeleton_record *record = (struct skeleton_record *)at;
        record->address = *address;
        at += skeleton_record_bytes(tensor, record->name_bytes);
    }
}

static int build(ferry_message *draft, const ferry_layout *layout, int64_t deadline)
{
    ferry_client *client = draft->client;
    struct measures measures;
    int code = measure_records(layout, &measures);
    if (code)
        return code;
    size_t most_pieces = measures.lent_count + client->pool_count;
    uint64_t blocks_offset = measures.records_bytes + align_up(layout->metadata_bytes, 8);
    uint64_t most_bytes = blocks_offset + most_pieces * sizeof(uint32_t);
    if (layout->metadata_bytes > FERRY_SKELETON_MAX || most_bytes > FERRY_SKELETON_MAX)
        return fail(-EMSGSIZE, "the names, shapes and metadata are past the limit of 256 MiB: send "
                               "large metadata as a uint8 tensor, or split the message");
    if (!message_reserve(draft, skeletons, align_up(most_bytes, 8)) ||
        !message_reserve(draft, parts, 1) || !message_reserve(draft, tensors, layout->count) ||
        !message_reserve(draft, addresses, layout->count) ||
        !message_reserve(draft, pieces, most_pieces))
        return fail_out_of_memory();
    if ((code = lay_out(draft, layout, &measures)))
        return code;
    if (measures.lent_count) {
        client_lock(client);
        code = lend(draft, layout);
        client_unlock(client);
    }

    /* The GPU's room is the scarcer, so no host memory is held while waiting for it. */
    uint64_t skeleton_room = align_up(most_bytes, FERRY_ALIGNMENT);
    struct piece *areas[POOLS_MAX];
    measures.area_bytes[POOL_HOST] += skeleton_room;
    for (unsigned pool = client->pool_count - 1; !code && pool != POOL_HOST; pool--)
        if (measures.pools & 1U << pool &&
            !(code = heap_alloc(client, pool, measures.area_bytes[pool], deadline, &areas[pool])))
            draft->pieces[draft->piece_count++] = areas[pool];
    if (code || (code = heap_alloc(client, POOL_HOST, measures.area_bytes[POOL_HOST], deadline,
                                   &areas[POOL_HOST])))
        return code;
    draft->pieces[draft->piece_count++] = areas[POOL_HOST];
    place_tensors(draft, areas, skeleton_room);

    char *metadata = draft->skeletons + measures.records_bytes;
    if (layout->metadata_bytes) {
        memset(draft->skeletons + blocks_offset - 8, 0, 8);
        memcpy(metadata, layout->metadata, layout->metadata_bytes);
    }
    struct skeleton_header *header = (struct skeleton_header *)draft->skeletons;
    *header = (struct skeleton_header){
        .magic = SKELETON_MAGIC,
        .tensor_count = (uint32_t)layout->count,
        .metadata_offset = (uint32_t)measures.records_bytes,
        .metadata_bytes = (uint32_t)layout->metadata_bytes,
        .blocks_offset = (uint32_t)blocks_offset,
        .block_count = list_blocks(draft, (uint32_t *)(draft->skeletons + blocks_offset))};
    draft->parts[0] =
        (struct message_part){0, layout->count, metadata, layout->metadata_bytes, false};
    draft->part_count = 1;
    draft->skeleton = areas[POOL_HOST]->address;
    draft->skeleton_bytes = (uint32_t)(blocks_offset + header->block_count * sizeof(uint32_t));

    /* A steady stream writes the same skeleton to the same place. Left alone, its cache lines stay
     * valid in the receiver's core. */
    if (memcmp(areas[POOL_HOST]->memory, header, draft->skeleton_bytes) != 0)
        memcpy(areas[POOL_HOST]->memory, header, draft->skeleton_bytes);
    return 0;
}

int ferry_draft(ferry_client *client, const ferry_layout *given, int64_t deadline,
                ferry_message **result)
{
    ferry_layout layout;
    int code = client_check(client);
    if (code || (code = options_copy_in(&layout, sizeof layout, given)))
        return code;
    if (layout.count > FERRY_TENSORS_MAX)
        return fail(-EMSGSIZE, "%zu tensors are past the limit of %d in one draft: split them",
                    layout.count, FERRY_TENSORS_MAX);
    if ((layout.count && !layout.tensors) || (layout.metadata_bytes && !layout.metadata))
        return fail(-EINVAL, "the layout counts tensors or metadata, but points at none");

    client_lock(client);
    ferry_message *draft = message_new(client, true);
    client_unlock(client);
    if (!draft)
        return fail_out_of_memory();
    if ((code = build(draft, &layout, deadline)))
        ferry_release(draft, NULL);
    else
        *result = draft;
    return code;
}

/* ---- Filling ---- */

static int check_source(const ferry_tensor *source, const ferry_tensor *tensor, size_t index)
{
    if (source->ndim != tensor->ndim ||
        (tensor->ndim && (!source->shape || memcmp(source->shape, tensor->shape,
                                                   (size_t)tensor->ndim * sizeof(int64_t)) != 0)))
        return fail_tensor(tensor, index, "%s", "the source's shape is not the draft's");
    if (!copy_can_convert(source->dtype, tensor->dtype))
        return fail_tensor(tensor, index,
                           "the source's dtype, %s, cannot become %s: only float32, float16 and "
                           "bfloat16 are converted",
                           ferry_dtype_name(source->dtype) ? ferry_dtype_name(source->dtype) : "?",
                           ferry_dtype_name(tensor->dtype));
    if (source->strides && ferry_dtype_bits(source->dtype) % 8)
        return fail_tensor(tensor, index, "%s", "a packed dtype takes no strides");
    if (source->device < 0)
        return fail_tensor(tensor, index, "%d is not a device", source->device);
    return 0;
}

int ferry_fill(ferry_message *draft, const ferry_tensor *sources, size_t count, void *stream)
{
    if (draft->client->is_forked)
        return client_fail(draft->client);
    if (!draft->is_draft || draft->is_frozen)
        return fail(-EINVAL,
                    "only a draft can be filled, and one that was sent is reclaimed first");
    if (count > draft->tensor_count || (count && !sources))
        return fail(-EINVAL, "there are %zu sources, but the draft has %zu tensors", count,
                    draft->tensor_count);
    if (!message_reserve(draft, copies, count))
        return fail_out_of_memory();

    size_t copy_count = 0;
    for (size_t i = 0; i < count; i++) {
        const ferry_tensor *source = &sources[i], *tensor = &draft->tensors[i];
        int code = source->data ? check_source(source, tensor, i) : 0;
        if (code)
            return code;
        if (!source->data || !tensor->bytes || tensor->same_as || source->data == tensor->data)
            continue;
        draft->copies[copy_count++] =
            (struct copy){.from = {source->data, source->strides, source->dtype, source->device, 0},
                          .to = {tensor->data, NULL, tensor->dtype, tensor->device,
                                 SIDE_IN_MESSAGE | (is_lent(tensor) ? 0 : SIDE_PADDED)},
                          .shape = tensor->shape,
                          .ndim = tensor->ndim};
    }
    return copy_count ? copy_all(draft->client, draft->copies, copy_count, stream, &draft->work)
                      : 0;
}
