/* broker/move/stream.c: see stream.h.
 *
 * Packets are numbered from 1, and always acknowledged <= posted <= packed <= acknowledged +
 * WINDOW. A packet with number 0 carries only a receipt. Receives may complete in any order. */
#include "broker/move/stream.h"

#include <sys/mman.h>

#include "broker/move/worker.h"

#define WINDOW 16
#define RECEIPT_EVERY (WINDOW / 4)
#define RECEIVES (WINDOW + WINDOW / RECEIPT_EVERY) /* with room for the bare receipts */
#define BUFFERS (WINDOW + 1 + RECEIVES)

struct packet {
    uint64_t token, number;
    struct receipt receipt;
    char payload[];
};
_Static_assert(sizeof(struct packet) == 32, "wire layout");

struct buffer {
    struct operation operation;
    struct packet *packet;
    size_t bytes;
    struct list vacant;
    bool is_sending;
};

struct stream {
    uint64_t token;
    size_t packet_bytes;
    char *buffers;
    struct endpoint *endpoint;
    struct fid_mr *mr;
    struct traffic *traffic;
    bool is_broken;

    struct fifo backlog;
    struct buffer sends[WINDOW], bare_receipt;
    uint64_t acknowledged, posted, packed;
    uint64_t awaited; /* the oldest unacknowledged packet at the last check, or 0 */
    uint64_t served;

    struct buffer receives[RECEIVES], *arrived[WINDOW];
    struct list vacant;
    size_t posted_receives;
    struct receipt receipt;
    uint64_t told; /* the packets in the last receipt that went out */
    struct frame_reader reader;
};

struct stream *stream_create(uint64_t token, uint32_t packet_bytes, struct traffic *traffic)
{
    struct stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return NULL;
    stream->token = token;
    stream->packet_bytes = packet_bytes;
    stream->traffic = traffic;
    char *next = stream->buffers = mmap(NULL, BUFFERS * stream->packet_bytes,
                                        PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (next == MAP_FAILED) {
        free(stream);
        return NULL;
    }
    /* Most of each buffer is never touched, which a huge page would not notice. */
    madvise(next, BUFFERS * stream->packet_bytes, MADV_NOHUGEPAGE);
    for (size_t i = 0; i < WINDOW; i++, next += packet_bytes)
        stream->sends[i].packet = (void *)next;
    for (size_t i = 0; i < RECEIVES; i++, next += packet_bytes)
        stream->receives[i].packet = (void *)next;
    stream->bare_receipt.packet = (void *)next;
    return stream;
}

void stream_destroy(struct stream *stream)
{
    if (!stream)
        return;
    munmap(stream->buffers, BUFFERS * stream->packet_bytes);
    fifo_clear(&stream->backlog);
    free(stream);
}

static bool send_buffer(struct stream *stream, struct buffer *buffer)
{
    struct endpoint *endpoint = stream->endpoint;
    buffer->packet->token = stream->token;
    buffer->packet->receipt = stream->receipt;
    buffer->is_sending = endpoint_posted(endpoint,
                                         fi_send(endpoint->ep, buffer->packet, buffer->bytes,
                                                 fi_mr_desc(stream->mr), endpoint->peer, buffer),
                                         "fi_send");
    if (buffer->is_sending)
        stream->told = stream->receipt.packets;
    return buffer->is_sending;
}

/* Packing as late as possible makes one packet of all that a step of the core wrote. */
static bool pack(struct stream *stream)
{
    struct buffer *buffer = &stream->sends[(stream->packed + 1) % WINDOW];
    size_t bytes = fifo_bytes(&stream->backlog),
           room = stream->packet_bytes - sizeof(struct packet);
    if (!bytes || stream->packed - stream->acknowledged == WINDOW || buffer->is_sending)
        return false;
    bytes = bytes < room ? bytes : room;
    buffer->packet->number = ++stream->packed;
    memcpy(buffer->packet->payload, fifo_front(&stream->backlog), bytes);
    buffer->bytes = sizeof(struct packet) + bytes;
    fifo_consume(&stream->backlog, bytes);
    stream->traffic->bytes_out += bytes;
    return true;
}

static void post_receives(struct stream *stream)
{
    struct endpoint *endpoint = stream->endpoint;
    size_t depth = endpoint->domain->nic->info->rx_attr->size;
    while (!list_is_empty(&stream->vacant) && stream->posted_receives < depth) {
        struct buffer *buffer = owner_of(stream->vacant.next, struct buffer, vacant);
        if (!endpoint_posted(endpoint,
                             fi_recv(endpoint->ep, buffer->packet, stream->packet_bytes,
                                     fi_mr_desc(stream->mr), FI_ADDR_UNSPEC, buffer),
                             "fi_recv"))
            return;
        list_remove(&buffer->vacant);
        stream->posted_receives++;
    }
}

static bool post(void *user)
{
    struct stream *stream = user;
    uint64_t before = stream->posted;
    while ((stream->posted < stream->packed || pack(stream)) &&
           send_buffer(stream, &stream->sends[(stream->posted + 1) % WINDOW]))
        stream->posted++;
    if (stream->receipt.packets - stream->told >= RECEIPT_EVERY &&
        !stream->bare_receipt.is_sending) {
        stream->bare_receipt.bytes = sizeof(struct packet);
        send_buffer(stream, &stream->bare_receipt);
    }
    post_receives(stream);
    return stream->posted != before;
}

/* Returns whether the packet is one to deliver. Strangers' packets and repeats are dropped. */
static bool admit(struct stream *stream, const struct buffer *buffer)
{
    const struct packet *packet = buffer->packet;
    if (buffer->bytes < sizeof *packet || packet->token != stream->token)
        return false;
    if (stream_take_receipt(stream, &packet->receipt) < 0 ||
        packet->number > stream->receipt.packets + WINDOW)
        stream->is_broken = stream->endpoint->has_news = true;
    return !stream->is_broken && packet->number > stream->receipt.packets &&
           !stream->arrived[packet->number % WINDOW];
}

static void complete(void *user, struct operation *operation, size_t bytes)
{
    struct stream *stream = user;
    struct buffer *buffer = (struct buffer *)operation;
    if (buffer->is_sending) {
        buffer->is_sending = false;
        return;
    }
    stream->posted_receives--;
    buffer->bytes = bytes;
    if (admit(stream, buffer)) {
        stream->arrived[buffer->packet->number % WINDOW] = buffer;
        stream->endpoint->has_news = true;
    } else {
        list_append(&stream->vacant, &buffer->vacant);
    }
}

int stream_attach(struct stream *stream, struct endpoint *endpoint, struct reason *reason)
{
    static const struct endpoint_user calls = {post, complete};
    int rc = domain_register_buffer(endpoint->domain, stream->buffers,
                                    BUFFERS * stream->packet_bytes, &stream->mr, reason);
    if (rc < 0)
        return rc;
    endpoint->calls = &calls;
    endpoint->user = stream;
    stream->endpoint = endpoint;
    stream->posted = stream->acknowledged;
    stream->posted_receives = 0;
    stream->bare_receipt.is_sending = false;
    for (size_t i = 0; i < WINDOW; i++) {
        stream->sends[i].is_sending = false;
        stream->arrived[i] = NULL;
    }
    list_init(&stream->vacant);
    for (size_t i = 0; i < RECEIVES; i++) {
        stream->receives[i].vacant = (struct list){0};
        list_append(&stream->vacant, &stream->receives[i].vacant);
    }
    /* The last receipt may have been lost with the old endpoint. */
    stream->told = stream->receipt.packets ? stream->receipt.packets - RECEIPT_EVERY : 0;
    return 0;
}

void stream_detach(struct stream *stream)
{
    if (stream->endpoint)
        fi_close(&stream->mr->fid);
    stream->endpoint = NULL;
}

int stream_write(struct stream *stream, enum frame_kind kind, const void *frame, size_t bytes)
{
    if (fifo_bytes(&stream->backlog) > STREAM_BACKLOG_MAX)
        return -ENOBUFS;
    if (stream->endpoint)
        worker_wake(stream->endpoint);
    return frames_write(&stream->backlog, kind, frame, bytes);
}

int stream_deliver(struct stream *stream, frame_handler *handle, void *context)
{
    if (stream->is_broken)
        return -EPROTO;
    for (struct buffer *buffer;
         (buffer = stream->arrived[(stream->receipt.packets + 1) % WINDOW]);) {
        size_t bytes = buffer->bytes - sizeof(struct packet);
        stream->arrived[++stream->receipt.packets % WINDOW] = NULL;
        stream->traffic->bytes_in += bytes;
        int rc = frames_read(&stream->reader, buffer->packet->payload, bytes, handle, context);
        list_append(&stream->vacant, &buffer->vacant);
        if ((stream->is_broken = rc < 0))
            return rc;
    }
    return 0;
}

void stream_count_pulled(struct stream *stream, uint64_t bytes)
{
    stream->receipt.pulled += bytes;
    stream->traffic->bytes_in += bytes;
}

struct receipt stream_receipt(const struct stream *stream)
{
    return stream->receipt;
}

int stream_take_receipt(struct stream *stream, const struct receipt *receipt)
{
    if (receipt->packets > stream->packed)
        return -EPROTO;
    if (receipt->pulled > stream->served) {
        stream->traffic->bytes_out += receipt->pulled - stream->served;
        stream->served = receipt->pulled;
    }
    if (receipt->packets <= stream->acknowledged)
        return 0;
    stream->acknowledged = receipt->packets;
    if (stream->posted < stream->acknowledged)
        stream->posted = stream->acknowledged;
    if (stream->endpoint && fifo_bytes(&stream->backlog))
        worker_wake(stream->endpoint);
    return 0;
}

bool stream_is_stalled(struct stream *stream)
{
    uint64_t before = stream->awaited;
    bool is_waiting = stream->packed > stream->acknowledged || fifo_bytes(&stream->backlog);
    stream->awaited = is_waiting ? stream->acknowledged + 1 : 0;
    return is_waiting && stream->awaited == before;
}
