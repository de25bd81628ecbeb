/* broker/io/outbox.h: responses on their way to one client, in order and without ever blocking. */
#pragma once
#include <stdbool.h>

#include "common/wire.h"

#define OUTBOX_BYTES_MAX (8u << 20)
#define OUTBOX_FDS_MAX 64

struct outbox {
    int socket;
    struct parcel *waiting;
    size_t bytes, fd_count;
};

struct letter {
    struct response response;
    const void *tail;
    size_t tail_bytes;
    int fds[WIRE_FDS_MAX]; /* they remain the caller's */
    size_t fd_count;
};

/** Send a letter, or keep a copy for outbox_flush(). False if the outbox is full. */
bool outbox_send(struct outbox *outbox, const struct letter *letter);

/** Send what waits, as far as the socket takes it. */
void outbox_flush(struct outbox *outbox);
void outbox_clear(struct outbox *outbox);

/** Whether the client has left many responses unread. */
bool outbox_is_behind(const struct outbox *outbox);
