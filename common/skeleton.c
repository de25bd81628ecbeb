/* common/skeleton.c: writes skeletons, and reads them without trusting them. */
#include "common/skeleton.h"

#include <string.h>

static const char *shard_fault(const ferry_tensor *tensor)
{
    if (!tensor->global_shape != !tensor->global_offset)
        return "give both its global shape and its global offset, or neither";
    for (int32_t i = 0; tensor->global_shape && i < tensor->ndim; i++)
        if (tensor->global_offset[i] < 0 || tensor->global_shape[i] < tensor->shape[i] ||
            tensor->global_offset[i] > tensor->global_shape[i] - tensor->shape[i])
            return "at its global offset, it does not lie within its global shape";
    return NULL;
}

const char *tensor_measure(const ferry_tensor *tensor, uint64_t *bytes)
{
    uint64_t bits = ferry_dtype_bits(tensor->dtype);
    if (!bits)
        return "its dtype is not a ferry_dtype";
    if (tensor->ndim < 0 || tensor->ndim > FERRY_DIMS_MAX)
        return "it must have from 0 to 32 dimensions";
    if (tensor->ndim && !tensor->shape)
        return "it has dimensions but no shape";

    bool is_empty = false, is_too_large = false;
    for (int32_t i = 0; i < tensor->ndim; i++) {
        if (tensor->shape[i] < 0)
            return "its shape has a negative dimension";
        if (tensor->shape[i] == 0)
            is_empty = true;
        else
            is_too_large |= __builtin_mul_overflow(bits, (uint64_t)tensor->shape[i], &bits);
    }
    *bytes = is_empty ? 0 : bits / 8;
    if (is_too_large || *bytes > POOL_BYTES_MAX)
        return "its shape is past the limit of 4 TiB for one tensor";
    if (!is_empty && bits % 8)
        return "its packed elements do not fill a whole number of bytes";
    return shard_fault(tensor);
}

static size_t record_bytes(size_t ndim, bool is_shard, size_t name_bytes)
{
    return sizeof(struct skeleton_record) + ndim * (is_shard ? 3 : 1) * sizeof(int64_t) +
           align_up(name_bytes + 1, 8);
}

size_t skeleton_record_bytes(const ferry_tensor *tensor, size_t name_bytes)
{
    return record_bytes((size_t)tensor->ndim, tensor->global_shape, name_bytes);
}

/* Returns where the name lies. */
static char *describe(struct skeleton_record *record, ferry_tensor *tensor)
{
    size_t ndim = record->ndim;
    char *name = (char *)(record->dimensions + ndim * (record->is_shard ? 3 : 1));
    *tensor = (ferry_tensor){
        .name = name,
        .shape = record->dimensions,
        .global_shape = record->is_shard ? record->dimensions + ndim : NULL,
        .global_offset = record->is_shard ? record->dimensions + 2 * ndim : NULL,
        .dtype = record->dtype,
        .ndim = record->ndim,
    };
    return name;
}

char *skeleton_put(struct skeleton_record *record, const ferry_tensor *tensor, ferry_tensor *copy)
{
    size_t name_bytes = tensor->name ? strlen(tensor->name) : 0, ndim = (size_t)tensor->ndim;
    *record = (struct skeleton_record){.name_bytes = (uint16_t)name_bytes,
                                       .dtype = (uint8_t)tensor->dtype,
                                       .ndim = (uint8_t)ndim,
                                       .is_shard = tensor->global_shape != NULL};
    for (size_t i = 0; i < ndim; i++) {
        record->dimensions[i] = tensor->shape[i];
        if (record->is_shard) {
            record->dimensions[ndim + i] = tensor->global_shape[i];
            record->dimensions[2 * ndim + i] = tensor->global_offset[i];
        }
    }
    char *name = describe(record, copy);
    size_t padded_bytes = align_up(name_bytes + 1, 8);
    memset(name + padded_bytes - 8, 0, 8);
    if (name_bytes)
        memcpy(name, tensor->name, name_bytes);
    return name + padded_bytes;
}

bool skeleton_header_is_sound(const struct skeleton_header *header, size_t bytes)
{
    return header->magic == SKELETON_MAGIC && header->tensor_count <= FERRY_TENSORS_MAX &&
           span_fits(sizeof *header, header->tensor_count * record_bytes(0, false, 0),
                     header->metadata_offset) &&
           span_fits(header->metadata_offset, header->metadata_bytes, header->blocks_offset) &&
           span_fits(header->blocks_offset, header->block_count * sizeof(uint32_t), bytes);
}

bool skeleton_open(struct skeleton_cursor *cursor, void *skeleton, size_t bytes)
{
    if (bytes < sizeof cursor->header)
        return false;
    memcpy(&cursor->header, skeleton, sizeof cursor->header);
    if (!skeleton_header_is_sound(&cursor->header, bytes))
        return false;
    cursor->at = (char *)skeleton + sizeof cursor->header;
    cursor->end = (char *)skeleton + cursor->header.metadata_offset;
    cursor->remaining = cursor->header.tensor_count;
    return true;
}

struct skeleton_record *skeleton_next(struct skeleton_cursor *cursor, ferry_tensor *tensor)
{
    struct skeleton_record *record = (struct skeleton_record *)cursor->at;
    size_t room = (size_t)(cursor->end - cursor->at);
    if (room < sizeof *record || record->name_bytes > FERRY_TENSOR_NAME_MAX)
        return NULL;
    size_t bytes = record_bytes(record->ndim, record->is_shard, record->name_bytes);
    if (room < bytes || describe(record, tensor)[record->name_bytes] != '\0' ||
        tensor_measure(tensor, &tensor->bytes))
        return NULL;
    cursor->at += bytes;
    cursor->remaining--;
    return record;
}
