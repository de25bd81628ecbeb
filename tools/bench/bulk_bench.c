/* Large tensors from ordinary memory, timed until every receiver has looked at them. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "tools/bench/harness.h"

struct feed {
    struct bench_broker broker;
    const char *channel;
    unsigned receivers, repeats;
    uint64_t *source;
    size_t bytes;

    ferry_client *client;
    ferry_sender *sender;
    int ready[2];
};

/* The first and the last word of each message hold the same fresh number. */
static void receive_for_ever(void *context)
{
    struct feed *feed = context;
    ferry_client *client = bench_connect(feed->broker, NULL);
    ferry_receiver *receiver = bench_receiver(client, feed->channel, NULL);
    REQUIRE(write(feed->ready[1], "", 1) == 1);
    for (uint64_t last = 0;;) {
        ferry_message *message;
        MUST(ferry_recv(receiver, FERRY_FOREVER, &message));
        const uint64_t *words = bench_payload(message);
        REQUIRE(words[0] > last && words[feed->bytes / sizeof *words - 1] == words[0]);
        last = words[0];
        ferry_release(message, NULL);
    }
}

static double send_rate(void *context)
{
    static const ferry_send_options gift = {.size = sizeof gift, .flags = FERRY_SEND_GIFT};
    struct feed *feed = context;
    int64_t length = (int64_t)feed->bytes;
    ferry_tensor source = {.data = feed->source, .shape = &length, .ndim = 1, .dtype = FERRY_UINT8};
    double began = bench_now();
    for (unsigned i = 0; i < feed->repeats; i++) {
        feed->source[feed->bytes / sizeof *feed->source - 1] = ++feed->source[0];
        ferry_message *draft = bench_draft(feed->client, feed->bytes);
        ferry_ticket *ticket;
        MUST(ferry_fill(draft, &source, 1, NULL));
        MUST(ferry_post(feed->sender, draft, &gift, NULL, FERRY_FOREVER, &ticket));
        MUST(ferry_await_readers(ticket, feed->receivers, FERRY_FOREVER));
        ferry_ticket_release(ticket);
    }
    return (double)feed->bytes * feed->repeats / (bench_now() - began) / 1e9;
}

static struct bench_side feed_start(struct feed *feed, uint32_t copy_threads)
{
    char report;
    REQUIRE(pipe(feed->ready) == 0);
    for (unsigned i = 0; i < feed->receivers; i++) {
        bench_fork(receive_for_ever, feed);
        REQUIRE(read(feed->ready[0], &report, 1) == 1);
    }
    bool is_topic = strncmp(feed->channel, "topic/", 6) == 0;
    ferry_channel_options options = {.retain = is_topic ? FERRY_RETAIN_NONE : 0};
    feed->client = bench_connect(feed->broker, &(ferry_options){.copy_threads = copy_threads});
    feed->sender = bench_sender(feed->client, feed->channel, &options);
    return (struct bench_side){send_rate, feed};
}

struct plain_copy {
    const struct feed *feed;
    void *destination;
};

static double memcpy_rate(void *context)
{
    struct plain_copy *copy = context;
    const struct feed *feed = copy->feed;
    double began = bench_now();
    for (unsigned i = 0; i < feed->repeats; i++) {
        memcpy(copy->destination, feed->source, feed->bytes);
        __asm__ volatile("" ::: "memory"); /* or only the last copy would be made */
    }
    return (double)feed->bytes * feed->repeats / (bench_now() - began) / 1e9;
}

static void against_memcpy(const char *name, size_t bytes, unsigned repeats, uint32_t copy_threads)
{
    char ini[64];
    snprintf(ini, sizeof ini, "[pool.host]\nsize = %zuMiB", 2 * bytes / MIB + 64);
    struct feed feed = {.broker = bench_broker("local", ini),
                        .channel = "mailbox/bulk",
                        .receivers = 1,
                        .repeats = repeats,
                        .bytes = bytes};
    struct bench_side ours = feed_start(&feed, copy_threads);
    feed.source = bench_private(bytes);
    struct plain_copy copy = {&feed, bench_private(bytes)};
    bench_compare(name, "GB/s", 15, ours, (struct bench_side){memcpy_rate, &copy}, NULL);
}

static void copy_send(void)
{
    against_memcpy("copy-send", 64 * MIB, 8, 1);
}

static void copy_threads(void)
{
    against_memcpy("copy-threads", GIB, 2, 12);
}

static void fan_out(void)
{
    struct feed many = {.broker = bench_broker("local", "[pool.host]\nsize = 2304MiB"),
                        .channel = "topic/many",
                        .receivers = 8,
                        .repeats = 2,
                        .bytes = GIB};
    struct feed one = many;
    one.channel = "topic/one";
    one.receivers = 1;
    struct bench_side ours = feed_start(&many, 1), baseline = feed_start(&one, 1);
    many.source = one.source = bench_private(GIB);
    bench_compare("fan-out", "GB/s", 11, ours, baseline, NULL);
}

BENCH_MAIN({"copy-send", copy_send}, {"copy-threads", copy_threads}, {"fan-out", fan_out})
