/* common/skeleton.h: the description of a message, as it lies in a pool and crosses a link.
 *
 *   header | one record per tensor | metadata | the numbers of the blocks that it borrows
 *
 * A record is followed by its shape, then its global shape and offset if it is a shard, then its
 * name and a NUL. Everything is padded to 8 bytes. The blocks are listed apart so that a broker can
 * keep a message alive without reading its tensors. */
#pragma once
#include <stdbool.h>

#include "common/wire.h"

#define SKELETON_MAGIC 0x31544b53u /* "SKT1" */

struct skeleton_header {
    uint32_t magic, tensor_count;
    uint32_t metadata_offset, metadata_bytes;
    uint32_t blocks_offset, block_count;
};

struct skeleton_record {
    pool_address address;
    uint16_t name_bytes;
    uint8_t dtype, ndim, is_shard, reserved[3];
    int64_t dimensions[];
};

_Static_assert(sizeof(struct skeleton_header) == 24, "wire layout");
_Static_assert(sizeof(struct skeleton_record) == 16, "wire layout");

/** Work out a tensor's size from its dtype and shape. Returns NULL, or what is wrong with it. */
const char *tensor_measure(const ferry_tensor *tensor, uint64_t *bytes);

size_t skeleton_record_bytes(const ferry_tensor *tensor, size_t name_bytes);

/** Write a tensor's record, with no address yet, and point `copy` at its name and shapes there.
 * Returns where the next one goes. */
char *skeleton_put(struct skeleton_record *record, const ferry_tensor *tensor, ferry_tensor *copy);

/** Whether the sections that a header names lie in order within `bytes`. */
bool skeleton_header_is_sound(const struct skeleton_header *header, size_t bytes);

struct skeleton_cursor {
    struct skeleton_header header;
    char *at, *end;
    uint32_t remaining;
};

/** Start to read a private, 8-byte aligned copy of a skeleton. False if it is malformed. */
bool skeleton_open(struct skeleton_cursor *cursor, void *skeleton, size_t bytes);

/** Check the next record and describe it, all but `data` and `device`, with pointers into the copy.
 * Returns NULL if it is malformed. Call it while `remaining` is not 0. */
struct skeleton_record *skeleton_next(struct skeleton_cursor *cursor, ferry_tensor *tensor);
