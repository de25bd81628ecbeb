/* broker/move/frames.h: frames in a stream of bytes that is cut anywhere at multiples of 8.
 *
 * Each is a header and its bytes, padded to 8. This does no I/O, and trusts nothing that it reads.
 */
#pragma once
#include "broker/core/core.h"
#include "broker/move/fifo.h"

enum frame_kind {
    FRAME_CORE = 1,
    FRAME_DETOUR,
    FRAME_POLL /* empty: reads are on their way to rails that have no descriptor to wake them */
};

struct frame_header {
    uint32_t kind, bytes;
};

/* A negative result stops the reading, and is returned. */
typedef int frame_handler(void *context, enum frame_kind kind, const void *frame, size_t bytes);

/* Zeroed at the start of a stream. */
struct frame_reader {
    struct frame_header header; /* of the frame in progress, if its kind is not 0 */
    size_t filled;
    uint64_t frame[LINK_FRAME_MAX / 8];
};

int frames_write(struct fifo *fifo, enum frame_kind kind, const void *frame, size_t bytes);

/** Pass on every frame that these bytes complete. They are aligned to 8, and so is each frame. */
int frames_read(struct frame_reader *reader, const void *data, size_t bytes, frame_handler *handle,
                void *context);
