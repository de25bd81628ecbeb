/* broker/move/fifo.h: bytes that wait for a connection to take them. A zeroed fifo is empty. */
#pragma once
#include <stdlib.h>
#include <string.h>

#define FIFO_KEPT_BYTES (256 * 1024) /* a larger buffer is freed once a burst has drained */

struct fifo {
    char *memory;
    size_t head, tail, capacity;
};

static inline size_t fifo_bytes(const struct fifo *fifo)
{
    return fifo->tail - fifo->head;
}

static inline char *fifo_front(const struct fifo *fifo)
{
    return fifo->memory + fifo->head;
}

/** Add `bytes` at the back, for the caller to fill. NULL without memory. */
static inline char *fifo_extend(struct fifo *fifo, size_t bytes)
{
    if (fifo->capacity - fifo->tail < bytes) {
        /* Leave as much free as is moved, so that moving costs a constant for each byte. */
        size_t held = fifo_bytes(fifo), wanted = 2 * held + bytes;
        if (wanted > fifo->capacity) {
            char *memory = realloc(fifo->memory, wanted);
            if (!memory)
                return NULL;
            fifo->memory = memory;
            fifo->capacity = wanted;
        }
        memmove(fifo->memory, fifo_front(fifo), held);
        fifo->head = 0;
        fifo->tail = held;
    }
    fifo->tail += bytes;
    return fifo->memory + fifo->tail - bytes;
}

static inline void fifo_clear(struct fifo *fifo)
{
    free(fifo->memory);
    *fifo = (struct fifo){0};
}

static inline void fifo_consume(struct fifo *fifo, size_t bytes)
{
    fifo->head += bytes;
    if (fifo->head != fifo->tail)
        return;
    fifo->head = fifo->tail = 0;
    if (fifo->capacity > FIFO_KEPT_BYTES)
        fifo_clear(fifo);
}
