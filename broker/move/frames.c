/* broker/move/frames.c: see frames.h. */
#include "broker/move/frames.h"

#include <errno.h>

int frames_write(struct fifo *fifo, enum frame_kind kind, const void *frame, size_t bytes)
{
    struct frame_header header = {kind, (uint32_t)bytes};
    size_t total = sizeof header + align_up(bytes, 8);
    char *place = fifo_extend(fifo, total);
    if (!place)
        return -ENOMEM;
    memset(place + total - 8, 0, 8);
    memcpy(place, &header, sizeof header);
    if (bytes)
        memcpy(place + sizeof header, frame, bytes);
    return 0;
}

int frames_read(struct frame_reader *reader, const void *data, size_t bytes, frame_handler *handle,
                void *context)
{
    if (bytes % 8)
        return -EPROTO;
    struct frame_header *header = &reader->header;
    for (const char *next = data, *end = next + bytes; next < end;) {
        if (!header->kind) {
            memcpy(header, next, sizeof *header);
            next += sizeof *header;
            reader->filled = 0;
        }
        if (header->kind < FRAME_CORE || header->kind > FRAME_POLL ||
            header->bytes > LINK_FRAME_MAX)
            return -EPROTO;
        size_t missing = align_up(header->bytes, 8) - reader->filled, left = (size_t)(end - next);
        size_t taken = missing < left ? missing : left;
        const void *frame = next;
        if (reader->filled || taken < missing) {
            memcpy((char *)reader->frame + reader->filled, next, taken);
            reader->filled += taken;
            frame = reader->frame;
        }
        next += taken;
        if (taken < missing)
            break;
        enum frame_kind kind = header->kind;
        header->kind = 0;
        int rc = handle(context, kind, frame, header->bytes);
        if (rc < 0)
            return rc;
    }
    return 0;
}
