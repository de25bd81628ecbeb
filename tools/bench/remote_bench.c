/* tools/bench/remote_bench.c: large messages between two brokers on loopback, and the same bytes
 * over a plain socket and over ZeroMQ.
 *
 * Every contender sends from memory that is filled already, stamps each message at both ends, and
 * lands it as one contiguous buffer, where the stamps are checked. A round ends when the sender
 * knows that the receiver has it all. Nothing is pinned. */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zmq.h>

#include "tools/bench/rally.h"
#include "tools/ferry-demo/resnet.h"

#define ROUNDS 15
#define BULK_BYTES (64 * MIB)
#define BULK_MESSAGES 8
#define BUFFERS 2 /* at each end: one is on its way while the other is turned round */
#define BIG_POOL "[pool.host]\nsize = 2GiB"

struct work {
    size_t bytes;
    unsigned messages, buffers;
};

static const struct work bulk = {BULK_BYTES, BULK_MESSAGES, BUFFERS};

static void stamp(char *first, char *end, uint64_t number)
{
    memcpy(first, &number, sizeof number);
    memcpy(end - sizeof number, &number, sizeof number);
}

static void check_stamps(const char *first, const char *end, uint64_t number)
{
    REQUIRE(memcmp(first, &number, sizeof number) == 0 &&
            memcmp(end - sizeof number, &number, sizeof number) == 0);
}

static double rate_since(double began, const struct work *work)
{
    return (double)work->bytes * work->messages / (bench_now() - began) / 1e9;
}

/* ---- tensorferry --------------------------------------------------------------------------- */

struct ferry_feed {
    struct work work;
    struct bench_broker brokers[2];
    ferry_sender *sender;
    ferry_message *drafts[BUFFERS];
    uint64_t sent;
};

static char *end_of(const ferry_message *message)
{
    size_t count;
    const ferry_tensor *tensors = ferry_tensors(message, &count);
    return (char *)tensors[count - 1].data + tensors[count - 1].bytes;
}

static void ferry_sink(void *context)
{
    struct ferry_feed *feed = context;
    ferry_client *client = bench_connect(feed->brokers[1], NULL);
    ferry_receiver *receiver = bench_receiver(client, "mailbox/sink", NULL);
    for (uint64_t number = 1;; number++) {
        ferry_message *message;
        MUST(ferry_recv(receiver, FERRY_FOREVER, &message));
        check_stamps(bench_payload(message), end_of(message), number);
        ferry_release(message, NULL);
    }
}

static double ferry_rate(void *context)
{
    struct ferry_feed *feed = context;
    ferry_ticket *ticket = NULL;
    double began = bench_now();
    for (unsigned i = 0; i < feed->work.messages; i++) {
        ferry_message *draft = feed->drafts[feed->sent % feed->work.buffers];
        if (feed->sent >= feed->work.buffers)
            MUST(ferry_reclaim(draft, FERRY_FOREVER));
        stamp(bench_payload(draft), end_of(draft), ++feed->sent);
        MUST(ferry_post(feed->sender, draft, NULL, NULL, FERRY_FOREVER,
                        i + 1 == feed->work.messages ? &ticket : NULL));
    }
    MUST(ferry_await_readers(ticket, 1, FERRY_FOREVER));
    ferry_ticket_release(ticket);
    return rate_since(began, &feed->work);
}

/* A NULL `layout` is one tensor. */
static struct bench_side ferry_start(struct ferry_feed *feed, const ferry_layout *layout,
                                     const char *fabric)
{
    bench_cluster(feed->brokers, 2, BIG_POOL, fabric);
    bench_fork(ferry_sink, feed);
    ferry_client *client = bench_connect(feed->brokers[0], NULL);
    feed->sender = bench_sender(client, "mailbox/sink@b1", NULL);
    for (unsigned i = 0; i < feed->work.buffers; i++) {
        if (layout)
            MUST(ferry_draft(client, layout, FERRY_FOREVER, &feed->drafts[i]));
        else
            feed->drafts[i] = bench_draft(client, feed->work.bytes);
        size_t count;
        const ferry_tensor *tensors = ferry_tensors(feed->drafts[i], &count);
        for (size_t t = 0; t < count; t++)
            memset(tensors[t].data, 1, tensors[t].bytes);
    }
    return (struct bench_side){ferry_rate, feed};
}

/* ---- A plain socket ------------------------------------------------------------------------ */

struct socket_feed {
    struct work work;
    int fd;
    char *memory;
    uint64_t sent;
};

static void socket_sink(void *context)
{
    const struct socket_feed *feed = context;
    const struct work *work = &feed->work;
    char *memory = bench_private(work->buffers * work->bytes);
    for (uint64_t number = 1;; number++) {
        char *buffer = memory + number % work->buffers * work->bytes;
        REQUIRE(recv(feed->fd, buffer, work->bytes, MSG_WAITALL) == (ssize_t)work->bytes);
        check_stamps(buffer, buffer + work->bytes, number);
        if (number % work->messages == 0)
            REQUIRE(write(feed->fd, "", 1) == 1);
    }
}

static double socket_rate(void *context)
{
    struct socket_feed *feed = context;
    const struct work *work = &feed->work;
    double began = bench_now();
    for (unsigned i = 0; i < work->messages; i++) {
        char *buffer = feed->memory + feed->sent % work->buffers * work->bytes;
        stamp(buffer, buffer + work->bytes, ++feed->sent);
        REQUIRE(write(feed->fd, buffer, work->bytes) == (ssize_t)work->bytes);
    }
    char answer;
    REQUIRE(read(feed->fd, &answer, 1) == 1);
    return rate_since(began, work);
}

static struct bench_side socket_start(struct socket_feed *feed)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *any = (struct sockaddr *)&address;
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    int near = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    REQUIRE(bind(listener, any, sizeof address) == 0 && listen(listener, 1) == 0);
    REQUIRE(getsockname(listener, any, &(socklen_t){sizeof address}) == 0);
    REQUIRE(connect(near, any, sizeof address) == 0);
    REQUIRE(setsockopt(near, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
    REQUIRE((feed->fd = accept(listener, NULL, NULL)) >= 0);
    bench_fork(socket_sink, feed);
    close(feed->fd);
    close(listener);
    feed->fd = near;
    feed->memory = bench_private(feed->work.buffers * feed->work.bytes);
    return (struct bench_side){socket_rate, feed};
}

/* ---- ZeroMQ -------------------------------------------------------------------------------- */

static void *zeromq_open(int port, bool is_bound)
{
    char address[32];
    snprintf(address, sizeof address, "tcp://127.0.0.1:%d", port);
    void *pair = zmq_socket(zmq_ctx_new(), ZMQ_PAIR);
    REQUIRE(pair && (is_bound ? zmq_bind(pair, address) : zmq_connect(pair, address)) == 0);
    return pair;
}

struct zeromq_feed {
    size_t frame_bytes;
    int port;
    void *pair;
    char *memory;
    uint64_t sent;
};

/* Each frame is a message of its own, so that it is copied into place while it is in the cache. */
static void zeromq_sink(void *context)
{
    const struct zeromq_feed *feed = context;
    void *pair = zeromq_open(feed->port, true);
    char *memory = bench_private(BUFFERS * BULK_BYTES);
    for (uint64_t number = 1;; number++) {
        char *buffer = memory + number % BUFFERS * BULK_BYTES;
        for (size_t offset = 0; offset < BULK_BYTES; offset += feed->frame_bytes)
            REQUIRE(zmq_recv(pair, buffer + offset, feed->frame_bytes, 0) ==
                    (int)feed->frame_bytes);
        check_stamps(buffer, buffer + BULK_BYTES, number);
        REQUIRE(zmq_send(pair, "", 0, 0) == 0);
    }
}

static double zeromq_rate(void *context)
{
    struct zeromq_feed *feed = context;
    double began = bench_now();
    for (unsigned i = 0; i < BULK_MESSAGES + BUFFERS; i++) {
        if (i >= BUFFERS)
            REQUIRE(zmq_recv(feed->pair, NULL, 0, 0) == 0);
        if (i >= BULK_MESSAGES)
            continue;
        char *buffer = feed->memory + feed->sent % BUFFERS * BULK_BYTES;
        stamp(buffer, buffer + BULK_BYTES, ++feed->sent);
        for (size_t offset = 0; offset < BULK_BYTES; offset += feed->frame_bytes) {
            zmq_msg_t frame;
            REQUIRE(zmq_msg_init_data(&frame, buffer + offset, feed->frame_bytes, NULL, NULL) == 0);
            REQUIRE(zmq_msg_send(&frame, feed->pair, 0) >= 0);
        }
    }
    return rate_since(began, &bulk);
}

/* ---- Round trips --------------------------------------------------------------------------- */

struct remote_rally {
    struct rally rally;
    struct bench_broker brokers[2];
    ferry_client *client;
    ferry_sender *sender;
    ferry_receiver *receiver;
};

static void remote_open(struct rally *rally)
{
    struct remote_rally *ours = (struct remote_rally *)rally;
    bench_pin(BENCH_ANY_CORE);
    ours->client = bench_connect(ours->brokers[rally->end], NULL);
    ours->receiver = bench_receiver(ours->client, "mailbox/ball", NULL);
    ours->sender = bench_sender(
        ours->client, rally->end == END_NEAR ? "mailbox/ball@b1" : "mailbox/ball@b0", NULL);
}

static void remote_send(struct rally *rally)
{
    static const ferry_send_options gift = {.size = sizeof gift, .flags = FERRY_SEND_GIFT};
    struct remote_rally *ours = (struct remote_rally *)rally;
    ferry_message *draft = bench_draft(ours->client, rally->bytes);
    rally_write(rally, bench_payload(draft));
    MUST(ferry_post(ours->sender, draft, &gift, NULL, FERRY_FOREVER, NULL));
}

static void remote_receive(struct rally *rally)
{
    ferry_message *message;
    MUST(ferry_recv(((struct remote_rally *)rally)->receiver, FERRY_FOREVER, &message));
    rally_read(rally, bench_payload(message));
    ferry_release(message, NULL);
}

struct zeromq_rally {
    struct rally rally;
    int port;
    void *pair;
};

static void zeromq_rally_open(struct rally *rally)
{
    struct zeromq_rally *theirs = (struct zeromq_rally *)rally;
    bench_pin(BENCH_ANY_CORE);
    theirs->pair = zeromq_open(theirs->port, rally->end == END_FAR);
}

static void zeromq_send(struct rally *rally)
{
    zmq_msg_t message;
    REQUIRE(zmq_msg_init_size(&message, rally->bytes) == 0);
    rally_write(rally, zmq_msg_data(&message));
    REQUIRE(zmq_msg_send(&message, ((struct zeromq_rally *)rally)->pair, 0) >= 0);
}

static void zeromq_receive(struct rally *rally)
{
    zmq_msg_t message;
    zmq_msg_init(&message);
    REQUIRE(zmq_msg_recv(&message, ((struct zeromq_rally *)rally)->pair, 0) == (int)rally->bytes);
    rally_read(rally, zmq_msg_data(&message));
    zmq_msg_close(&message);
}

/* ---- Cases --------------------------------------------------------------------------------- */

static void remote_bulk(void)
{
    struct socket_feed plain = {.work = bulk};
    struct ferry_feed ours = {.work = bulk}, single = {.work = bulk};
    struct bench_side baseline = socket_start(&plain);
    bench_compare("remote-bulk", "GB/s", ROUNDS, ferry_start(&ours, NULL, NULL), baseline, NULL);
    bench_compare("remote-bulk-one-rail", "GB/s", ROUNDS, ferry_start(&single, NULL, "rails = 1"),
                  baseline, "one connection, as the socket has");
}

static void compare_model(const char *name, const ferry_tensor *tensors, size_t count,
                          const char *note)
{
    struct work work = {.messages = 1, .buffers = 1};
    for (size_t i = 0; i < count; i++)
        work.bytes += tensors[i].bytes;
    struct socket_feed plain = {.work = work};
    struct ferry_feed ours = {.work = work};
    ferry_layout layout = {.size = sizeof layout, .tensors = tensors, .count = count};
    struct bench_side baseline = socket_start(&plain);
    bench_compare(name, "GB/s", ROUNDS, ferry_start(&ours, &layout, NULL), baseline, note);
}

static void remote_model(void)
{
    enum { MANY = 18000 };
    static const int64_t length = 30000;
    static ferry_tensor many[MANY];
    static char names[MANY][32];
    compare_model("remote-model-resnet50", resnet_tensors(), RESNET_TENSORS, "161 tensors, 102 MB");
    for (int i = 0; i < MANY; i++) {
        snprintf(names[i], sizeof names[i], "layers.%d.experts.%d.weight", i / 256, i % 256);
        many[i] = (ferry_tensor){
            .name = names[i], .shape = &length, .bytes = length, .dtype = FERRY_UINT8, .ndim = 1};
    }
    compare_model("remote-model-18000", many, MANY, "18,000 tensors, 540 MB");
}

static void remote_small(void)
{
    struct rally trips = {.bytes = 4 * KIB, .trips = 2000, .is_touched = true};
    struct remote_rally ours = {.rally = trips};
    struct zeromq_rally theirs = {.rally = trips, .port = bench_free_port()};
    ours.rally.open = remote_open;
    ours.rally.send = remote_send;
    ours.rally.receive = remote_receive;
    theirs.rally.open = zeromq_rally_open;
    theirs.rally.send = zeromq_send;
    theirs.rally.receive = zeromq_receive;
    bench_cluster(ours.brokers, 2, "", NULL);
    struct bench_side first = rally_start(&ours.rally);
    bench_compare("remote-small", "us", ROUNDS, first, rally_start(&theirs.rally), NULL);
}

static void remote_rails(void)
{
    struct ferry_feed four = {.work = bulk}, one = {.work = bulk};
    struct bench_side baseline = ferry_start(&one, NULL, "rails = 1");
    bench_compare("remote-rails", "GB/s", ROUNDS, ferry_start(&four, NULL, "rails = 4"), baseline,
                  NULL);
}

static void versus_zeromq(void)
{
    enum { SIZES = 6 };
    static const size_t frame_sizes[SIZES] = {64 * KIB, 256 * KIB, MIB,
                                              4 * MIB,  16 * MIB,  64 * MIB};
    static double samples[1 + SIZES][BENCH_ROUNDS_MAX];
    const size_t rounds = 7;
    struct ferry_feed ours = {.work = bulk};
    struct zeromq_feed theirs[SIZES];
    struct bench_side sides[1 + SIZES];
    for (size_t i = 0; i < SIZES; i++) {
        theirs[i] = (struct zeromq_feed){.frame_bytes = frame_sizes[i], .port = bench_free_port()};
        bench_fork(zeromq_sink, &theirs[i]);
    }
    sides[0] = ferry_start(&ours, NULL, NULL);
    char *memory = bench_private(BUFFERS * BULK_BYTES);
    for (size_t i = 0; i < SIZES; i++) {
        theirs[i].pair = zeromq_open(theirs[i].port, false);
        theirs[i].memory = memory;
        sides[1 + i] = (struct bench_side){zeromq_rate, &theirs[i]};
    }
    bench_interleave(sides, 1 + SIZES, rounds, samples);

    size_t best = 0;
    double totals[SIZES] = {0};
    for (size_t i = 0; i < SIZES; i++) {
        for (size_t round = 0; round < rounds; round++)
            totals[i] += samples[1 + i][round];
        best = totals[i] > totals[best] ? i : best;
    }
    char note[64];
    snprintf(note, sizeof note, "its best frames were of %zu KiB", frame_sizes[best] / KIB);
    bench_report("vs-zeromq", "GB/s", samples[0], samples[1 + best], rounds, note);
}

BENCH_MAIN({"remote-bulk", remote_bulk}, {"remote-model", remote_model},
           {"remote-small", remote_small}, {"remote-rails", remote_rails},
           {"vs-zeromq", versus_zeromq})
