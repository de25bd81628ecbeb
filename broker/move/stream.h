/* broker/move/stream.h: a link's frames, whole and in order, as libfabric sends.
 *
 * Frames are packed into numbered packets, each with the link's token. A packet is kept until the
 * peer acknowledges it. That bounds what the peer must buffer, and lets the stream go on through a
 * new endpoint, on another NIC, with nothing lost or doubled. All on the conductor's thread. */
#pragma once
#include "broker/move/endpoint.h"
#include "broker/move/frames.h"

#define STREAM_PACKET_MIN 64
#define STREAM_BACKLOG_MAX (UINT64_C(1) << 30)

struct stream;

/* What each side tells the other, in every packet and every heartbeat. Neither ever falls. */
struct receipt {
    uint64_t packets; /* delivered */
    uint64_t pulled;  /* bytes read from the other's pools, which it cannot count itself */
};

struct traffic {
    uint64_t bytes_in, bytes_out, staged_bytes, rail_failures;
};

/** Counts into `traffic`. NULL without memory. */
struct stream *stream_create(uint64_t token, uint32_t packet_bytes, struct traffic *traffic);
void stream_destroy(struct stream *stream);

/** Go on through this endpoint, from the first packet that is not acknowledged. */
int stream_attach(struct stream *stream, struct endpoint *endpoint, struct reason *reason);

/** After endpoint_stop(). */
void stream_detach(struct stream *stream);

/** -ENOBUFS past STREAM_BACKLOG_MAX. */
int stream_write(struct stream *stream, enum frame_kind kind, const void *frame, size_t bytes);

/** Pass on the frames that have arrived. -EPROTO if the peer broke the protocol. */
int stream_deliver(struct stream *stream, frame_handler *handle, void *context);

void stream_count_pulled(struct stream *stream, uint64_t bytes);
struct receipt stream_receipt(const struct stream *stream);
int stream_take_receipt(struct stream *stream, const struct receipt *receipt);

/** Whether a packet that was waiting at the last call is the oldest one still. */
bool stream_is_stalled(struct stream *stream);
