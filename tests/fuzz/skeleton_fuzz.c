/* tests/fuzz/skeleton_fuzz.c: skeletons, as a receiver and a pulling broker read them. Each input
 * is tried as it is, and again behind a sound header, so that mutations reach the records. */
#include "common/skeleton.h"
#include "tests/fuzz/fuzz.h"

static void read_skeleton(char *skeleton, size_t size)
{
    const char *end = skeleton + size;
    struct skeleton_cursor cursor;
    if (skeleton_open(&cursor, skeleton, size)) {
        const struct skeleton_header *header = &cursor.header;
        require(span_fits(header->metadata_offset, header->metadata_bytes, size));
        require(span_fits(header->blocks_offset, header->block_count * sizeof(uint32_t), size));
        ferry_tensor tensor;
        while (cursor.remaining && skeleton_next(&cursor, &tensor)) {
            uint64_t bytes;
            require(tensor.name + strlen(tensor.name) < end && tensor.ndim <= FERRY_DIMS_MAX);
            require(!tensor_measure(&tensor, &bytes) && bytes == tensor.bytes);
            for (int d = 0; tensor.global_shape && d < tensor.ndim; d++)
                require(span_fits((uint64_t)tensor.global_offset[d], (uint64_t)tensor.shape[d],
                                  (uint64_t)tensor.global_shape[d]));
        }
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *skeleton = exact_copy(data, size);
    read_skeleton(skeleton, size);
    uint32_t end = (uint32_t)size;
    struct skeleton_header header = {SKELETON_MAGIC, end / 64, end, 0, end, 0};
    if (size >= sizeof header)
        read_skeleton(memcpy(skeleton, &header, sizeof header), size);
    free(skeleton);
    return 0;
}
