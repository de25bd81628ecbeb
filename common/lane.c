/* common/lane.c: both ends of a ring, and notices. */
#include "common/lane.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int ring_reserve(struct ring_writer *writer)
{
    if (writer->spare_count || writer->used < writer->capacity)
        return 0;
    if (writer->capacity == RING_SLOTS)
        return -ENOSPC;

    uint32_t capacity = writer->capacity ? writer->capacity * 4 : 4;
    if (capacity > RING_SLOTS)
        capacity = RING_SLOTS;
    void **records = realloc(writer->records, capacity * sizeof(void *));
    if (!records)
        return -ENOMEM;
    writer->records = records;
    uint16_t *spare = realloc(writer->spare, capacity * sizeof *spare);
    if (!spare)
        return -ENOMEM;
    writer->spare = spare;
    memset(records + writer->capacity, 0, (capacity - writer->capacity) * sizeof(void *));
    writer->capacity = capacity;
    writer->used += !writer->used; /* slot 0 is where the first message appears */
    return 0;
}

uint64_t ring_publish(struct ring_writer *writer, struct slot_body body, unsigned stamp,
                      void *record)
{
    struct ring *ring = writer->ring;
    uint32_t index = writer->next;
    if (writer->spare_count) {
        writer->next = writer->spare[--writer->spare_count];
    } else {
        writer->next = writer->used++;
        atomic_store_explicit(&ring->slots_used, writer->used, memory_order_relaxed);
    }
    writer->records[index] = record;
    writer->in_flight++;
    writer->sent_bytes += body.bytes;

    struct slot *slot = &ring->slots[index];
    /* The old stamp goes first, or a death here would leave an old message looking unreleased. */
    atomic_store_explicit(&slot->stamp, 0, memory_order_relaxed);
    atomic_store_explicit(&slot->readers, 0, memory_order_relaxed);
    atomic_store_explicit(&slot->verdict, 0, memory_order_release);
    /* Patching `body` first would stall its copy behind the stores above, and give the polling
     * reader time to take the line back half way. */
    slot->body = body;
    slot->body.next = (uint16_t)writer->next;
    atomic_store_explicit(&slot->stamp, ++writer->sent << STAMP_SHIFT | stamp,
                          memory_order_release);
    atomic_store_explicit(&ring->sent, writer->sent, memory_order_relaxed);
    atomic_store_explicit(&ring->sent_bytes, writer->sent_bytes, memory_order_relaxed);
    return slot_token(writer->sent, index);
}

void ring_recycle(struct ring_writer *writer, uint32_t index)
{
    writer->records[index] = NULL;
    writer->spare[writer->spare_count++] = (uint16_t)index;
    writer->in_flight--;
}

void ring_writer_destroy(struct ring_writer *writer)
{
    free(writer->records);
    free(writer->spare);
    *writer = (struct ring_writer){.ring = writer->ring};
}

int ring_take(struct ring_reader *reader, struct slot_body *body, uint64_t *token)
{
    struct ring *ring = reader->ring;
    struct slot *slot = &ring->slots[reader->next];
    *body = slot->body;
    atomic_signal_fence(memory_order_seq_cst); /* check the copy, never the slot again */
    if (body->next >= RING_SLOTS || body->next == reader->next)
        return -EPROTO;

    *token = slot_token(++reader->taken, reader->next);
    reader->next = body->next;
    reader->taken_bytes += body->bytes;
    atomic_store_explicit(&ring->taken_bytes, reader->taken_bytes, memory_order_relaxed);
    atomic_store_explicit(&ring->taken, reader->taken, memory_order_release);
    return atomic_load_explicit(&slot->stamp, memory_order_relaxed) & STAMP_VOID ? -ECANCELED : 0;
}

void notice_write(struct notice *notice, int code, const char *text)
{
    uint32_t writing = atomic_load(&notice->serial) | 1;
    atomic_store(&notice->serial, writing);
    atomic_thread_fence(memory_order_seq_cst);
    notice->code = code;
    snprintf(notice->text, sizeof notice->text, "%s", text);
    atomic_store(&notice->serial, writing + 1);
}

uint32_t notice_read(struct notice *notice, int *code, char *text)
{
    uint32_t serial = atomic_load(&notice->serial);
    *code = notice->code;
    memcpy(text, notice->text, NOTICE_BYTES);
    text[NOTICE_BYTES - 1] = '\0';
    atomic_thread_fence(memory_order_seq_cst);
    bool is_whole = serial % 2 == 0 && serial == atomic_load(&notice->serial);
    return is_whole && *code < 0 ? serial : 0;
}
