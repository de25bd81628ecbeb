/* tests/fuzz/packets_fuzz.c: a link's stream, over a pretended provider, with a peer that forges,
 * repeats and reorders packets and receipts. Each proper packet holds its number as a frame. */
#include "broker/move/stream.h"
#include "broker/move/worker.h"
#include "tests/fuzz/draw.h"

#define TOKEN 7
#define PACKET_BYTES 128

struct packet {
    uint64_t token, number;
    struct receipt receipt;
    struct frame_header header;
    uint64_t frame[11];
};

static struct posting {
    void *operation, *into; /* `into` is NULL for a send */
} postings[64];
static size_t posting_count;
static uint64_t last_sent, last_delivered;
static bool is_garbled;

static ssize_t take_posting(void *operation, void *into)
{
    for (size_t i = 0; i < posting_count; i++)
        require(postings[i].operation != operation);
    postings[posting_count++] = (struct posting){operation, into};
    return 0;
}

static ssize_t take_receive(struct fid_ep *ep, void *into, size_t bytes, void *descriptor,
                            fi_addr_t from, void *operation)
{
    require(bytes == PACKET_BYTES);
    return take_posting(operation, into);
}

static ssize_t take_send(struct fid_ep *ep, const void *data, size_t bytes, void *descriptor,
                         fi_addr_t to, void *operation)
{
    const struct packet *packet = data;
    require(bytes <= PACKET_BYTES && packet->token == TOKEN && packet->number <= last_sent + 1);
    last_sent += packet->number > last_sent;
    return draw(1) == 0xff ? -FI_EAGAIN : take_posting(operation, NULL);
}

static int close_nothing(struct fid *fid)
{
    return 0;
}

int domain_register_buffer(struct domain *domain, void *memory, size_t bytes, struct fid_mr **mr,
                           struct reason *reason)
{
    static struct fi_ops ops = {.close = close_nothing};
    static struct fid_mr registration = {.fid.ops = &ops};
    *mr = &registration;
    return 0;
}

bool endpoint_posted(struct endpoint *endpoint, ssize_t result, const char *call)
{
    return result == 0;
}

void worker_wake(struct endpoint *endpoint)
{
}

static int check_frame(void *context, enum frame_kind kind, const void *frame, size_t bytes)
{
    free(exact_copy(frame, bytes));
    require(is_garbled || (bytes == 8 && *(const uint64_t *)frame == ++last_delivered));
    return 0;
}

static size_t forge(struct stream *stream, void *into)
{
    uint64_t number = stream_receipt(stream).packets + draw(1) % 18;
    struct packet packet = {
        TOKEN, number, {draw(1) % (last_sent + 1), draw(1)}, {FRAME_CORE, 8}, {number}};
    size_t bytes = offsetof(struct packet, frame) + 8;
    if (draw(1) >= 0xf0) {
        is_garbled = true;
        scribble(&packet, bytes);
        bytes = draw(1) % (PACKET_BYTES + 1);
    }
    memcpy(into, &packet, bytes);
    return bytes;
}

static void complete_one(struct stream *stream, struct endpoint *endpoint)
{
    size_t index = draw(1) % posting_count;
    struct posting posting = postings[index];
    postings[index] = postings[--posting_count];
    endpoint->calls->complete(stream, posting.operation,
                              posting.into ? forge(stream, posting.into) : 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char zeroes[256];
    struct fid_ep ep = {.msg = &(struct fi_ops_msg){.recv = take_receive, .send = take_send}};
    struct nic nic = {.info = &(struct fi_info){.rx_attr = &(struct fi_rx_attr){.size = 32}}};
    struct endpoint endpoint = {.ep = &ep, .domain = &(struct domain){.nic = &nic}};
    struct traffic traffic = {0};
    struct stream *stream = stream_create(TOKEN, PACKET_BYTES, &traffic);
    draw_from(data, size);
    posting_count = last_sent = last_delivered = is_garbled = 0;
    stream_attach(stream, &endpoint, NULL);
    while (can_draw() && stream_deliver(stream, check_frame, NULL) == 0) {
        unsigned move = draw(1) % 16;
        if (move == 0) {
            stream_detach(stream);
            posting_count = 0;
            stream_attach(stream, &endpoint, NULL);
        } else if (move == 1) {
            struct receipt receipt = {draw_value(), draw_value()};
            require((stream_take_receipt(stream, &receipt) < 0) == (receipt.packets > last_sent));
        } else if (move < 4) {
            stream_write(stream, FRAME_CORE, zeroes, draw(1));
        } else if (move < 8 || !posting_count) {
            endpoint.calls->post(stream);
        } else {
            complete_one(stream, &endpoint);
        }
    }
    require(is_garbled || last_delivered == stream_receipt(stream).packets);
    stream_destroy(stream);
    return 0;
}
