/* tests/fuzz/frames_fuzz.c: a link's stream must give the same frames wherever it is cut. */
#include "broker/move/frames.h"
#include "tests/fuzz/fuzz.h"

static int digest_frame(void *context, enum frame_kind kind, const void *frame, size_t bytes)
{
    uint64_t *digest = context;
    require(bytes <= LINK_FRAME_MAX && (uintptr_t)frame % 8 == 0);
    *digest = *digest * 31 + kind;
    for (size_t i = 0; i < bytes; i++)
        *digest = *digest * 31 + ((const uint8_t *)frame)[i];
    return 0;
}

static uint64_t digest_stream(const uint8_t *data, size_t size, size_t piece_bytes)
{
    static struct frame_reader reader;
    reader.header = (struct frame_header){0};
    uint64_t digest = 0;
    int status = 0;
    for (size_t at = 0; at < size && status == 0; at += piece_bytes) {
        size_t bytes = size - at < piece_bytes ? size - at : piece_bytes;
        void *piece = exact_copy(data + at, bytes);
        status = frames_read(&reader, piece, bytes, digest_frame, &digest);
        free(piece);
    }
    return digest + (uint64_t)status;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    size_t whole = size & ~(size_t)7;
    require(digest_stream(data, whole, whole) == digest_stream(data, whole, 8 << size % 8));
    return 0;
}
