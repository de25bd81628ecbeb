/* client/core/draft.c: lays a message out in the pools, and fills it.
 *
 * A draft has one piece in each pool that it uses, with the skeleton at the front of the host's,
 * and a reference to each allocation that it lends. A stream asks for the same layout again and
 * again, so a spare draft keeps its last one, and then only has to be placed. */
#include <stdlib.h>
#include <string.h>

#include "client/core/message.h"
#include "common/skeleton.h"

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

/* ---- Laying out ---- */

static int measure_records(const ferry_layout *layout, struct measures *measures)
{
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
        measures->metadata_offset += skeleton_record_bytes(tensor, name_bytes);
        measures->lent_count += is_lent(tensor);
    }
    return 0;
}

/* Chooses a pool, too, for each tensor that is neither lent nor shared. */
static int write_records(ferry_message *draft, const ferry_layout *layout)
{
    struct measures *measures = &draft->measures;
    char *at = draft->skeletons + sizeof(struct skeleton_header);
    ferry_device device = FERRY_HOST;
    int pool = POOL_HOST;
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
        measures->bytes += tensor->bytes;
        if (is_lent(given))
            continue;
        if (given->device != device && (pool = client_pool_on(draft->client, given->device)) < 0)
            return pool;
        tensor->device = device = given->device;
        draft->addresses[i] = address_make((unsigned)pool, 0);
        measures->area_bytes[pool] += align_up(tensor->bytes, FERRY_ALIGNMENT);
        measures->pools |= 1U << pool;
    }
    return 0;
}

static int lay_out(ferry_message *draft, const ferry_layout *layout)
{
    struct measures *measures = &draft->measures;
    *measures = (struct measures){.tensor_count = layout->count,
                                  .metadata_offset = sizeof(struct skeleton_header),
                                  .metadata_bytes = layout->metadata_bytes};
    int code = measure_records(layout, measures);
    if (code)
        return code;
    size_t most_pieces = measures->lent_count + draft->client->pool_count;
    uint64_t most_bytes = measures->metadata_offset + align_up(layout->metadata_bytes, 8) +
                          most_pieces * sizeof(uint32_t);
    if (layout->metadata_bytes > FERRY_SKELETON_MAX || most_bytes > FERRY_SKELETON_MAX)
        return fail(-EMSGSIZE, "the names, shapes and metadata are past the limit of 256 MiB: send "
                               "large metadata as a uint8 tensor, or split the message");
    if (!message_reserve(draft, skeletons, most_bytes) || !message_reserve(draft, parts, 1) ||
        !message_reserve(draft, tensors, layout->count) ||
        !message_reserve(draft, addresses, layout->count) ||
        !message_reserve(draft, pieces, most_pieces))
        return fail_out_of_memory();
    measures->skeleton_room = align_up(most_bytes, FERRY_ALIGNMENT);
    measures->area_bytes[POOL_HOST] = measures->skeleton_room;
    measures->pools = 1U << POOL_HOST;
    code = write_records(draft, layout);
    measures->is_complete = !code;
    return code;
}

static bool are_same_numbers(const int64_t *given, const int64_t *kept, int32_t count)
{
    for (int32_t i = 0; i < count; i++)
        if (!given || given[i] != kept[i])
            return false;
    return true;
}

static bool is_same_tensor(const ferry_tensor *given, const ferry_tensor *kept)
{
    if (given->dtype != kept->dtype || given->ndim != kept->ndim ||
        given->same_as != kept->same_as || is_lent(given) != is_lent(kept) ||
        !given->global_shape != !kept->global_shape ||
        !given->global_offset != !kept->global_offset ||
        !are_same_numbers(given->shape, kept->shape, kept->ndim) ||
        strcmp(given->name ? given->name : "", kept->name) != 0)
        return false;
    if (kept->global_shape &&
        !(are_same_numbers(given->global_shape, kept->global_shape, kept->ndim) &&
          are_same_numbers(given->global_offset, kept->global_offset, kept->ndim)))
        return false;
    return is_lent(given) ? is_row_major(given) : given->same_as || given->device == kept->device;
}

static bool is_laid_out_as(const ferry_message *draft, const ferry_layout *layout)
{
    const struct measures *measures = &draft->measures;
    bool is_same = measures->is_complete && measures->tensor_count == layout->count &&
                   measures->metadata_bytes == layout->metadata_bytes;
    for (size_t i = 0; is_same && i < layout->count; i++)
        is_same = is_same_tensor(&layout->tensors[i], &draft->tensors[i]);
    return is_same;
}

/* ---- Placing ---- */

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

/* A draft's piece of one pool, and how much of it has been given out. */
struct area {
    struct piece *piece;
    uint64_t used;
};

/* The host's comes last: a GPU's room is scarcer, and nothing is held while waiting for it. */
static int allocate_areas(ferry_message *draft, struct area *areas, int64_t deadline)
{
    const struct measures *measures = &draft->measures;
    for (unsigned pool = draft->client->pool_count; pool--;) {
        if (!(measures->pools & 1U << pool))
            continue;
        struct area *area = &areas[pool];
        int code =
            heap_alloc(draft->client, pool, measures->area_bytes[pool], deadline, &area->piece);
        if (code)
            return code;
        area->used = pool == POOL_HOST ? measures->skeleton_room : 0;
        draft->pieces[draft->piece_count++] = area->piece;
    }
    return 0;
}

static void place_tensors(ferry_message *draft, struct area *areas)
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
            struct area *area = &areas[address_pool(*address)];
            tensor->data = area->piece->memory + area->used;
            *address = area->piece->address + area->used;
            area->used += align_up(tensor->bytes, FERRY_ALIGNMENT);
        }
        draft->gpus |= gpu_bit(tensor->device);
        struct skeleton_record *record = (struct skeleton_record *)at;
        record->address = *address;
        at += skeleton_record_bytes(tensor, record->name_bytes);
    }
}

/* Completes the private skeleton, and puts a copy at the front of the host's piece. */
static void place_skeleton(ferry_message *draft, const void *metadata, const struct piece *piece)
{
    const struct measures *measures = &draft->measures;
    uint64_t blocks_offset = measures->metadata_offset + align_up(measures->metadata_bytes, 8);
    char *skeleton = draft->skeletons;
    if (measures->metadata_bytes) {
        memset(skeleton + blocks_offset - 8, 0, 8);
        memcpy(skeleton + measures->metadata_offset, metadata, measures->metadata_bytes);
    }
    uint32_t block_count = list_blocks(draft, (uint32_t *)(skeleton + blocks_offset));
    *(struct skeleton_header *)skeleton =
        (struct skeleton_header){.magic = SKELETON_MAGIC,
                                 .tensor_count = (uint32_t)draft->tensor_count,
                                 .metadata_offset = (uint32_t)measures->metadata_offset,
                                 .metadata_bytes = (uint32_t)measures->metadata_bytes,
                                 .blocks_offset = (uint32_t)blocks_offset,
                                 .block_count = block_count};
    draft->parts[0] = (struct message_part){.count = draft->tensor_count,
                                            .metadata = skeleton + measures->metadata_offset,
                                            .metadata_bytes = measures->metadata_bytes};
    draft->part_count = 1;
    draft->skeleton = piece->address;
    draft->skeleton_bytes = (uint32_t)(blocks_offset + block_count * sizeof(uint32_t));

    /* A steady stream writes the same skeleton to the same place. Left alone, its cache lines stay
     * valid in the receiver's core. */
    if (memcmp(piece->memory, skeleton, draft->skeleton_bytes) != 0)
        memcpy(piece->memory, skeleton, draft->skeleton_bytes);
}

static int build(ferry_message *draft, const ferry_layout *layout, int64_t deadline)
{
    int code = is_laid_out_as(draft, layout) ? 0 : lay_out(draft, layout);
    if (!code && draft->measures.lent_count) {
        client_lock(draft->client);
        code = lend(draft, layout);
        client_unlock(draft->client);
    }
    struct area areas[POOLS_MAX];
    if (code || (code = allocate_areas(draft, areas, deadline)))
        return code;
    draft->tensor_count = layout->count;
    draft->bytes = draft->measures.bytes;
    place_tensors(draft, areas);
    place_skeleton(draft, layout->metadata, draft->pieces[draft->piece_count - 1]);
    return 0;
}

int ferry_draft(ferry_client *client, const ferry_layout *layout, int64_t deadline,
                ferry_message **draft)
{
    ferry_layout wanted;
    int code = client_check(client);
    if (code || (code = options_copy_in(&wanted, sizeof wanted, layout)))
        return code;
    if (wanted.count > FERRY_TENSORS_MAX)
        return fail(-EMSGSIZE, "%zu tensors are past the limit of %d in one draft: split them",
                    wanted.count, FERRY_TENSORS_MAX);
    if ((wanted.count && !wanted.tensors) || (wanted.metadata_bytes && !wanted.metadata))
        return fail(-EINVAL, "the layout counts tensors or metadata, but points at none");

    client_lock(client);
    ferry_message *message = message_new(client, true);
    client_unlock(client);
    if (!message)
        return fail_out_of_memory();
    if ((code = build(message, &wanted, deadline)))
        ferry_release(message, NULL);
    else
        *draft = message;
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
