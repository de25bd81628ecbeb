/* One producer and two competing consumers. Each message is written, read and acknowledged. */
#include <stdalign.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>
#include <zmq.h>

#include "tools/bench/harness.h"

#define BYTES (4 * KIB)
#define CONSUMERS 2
#define PREFETCH 128
#define MESSAGES 40000 /* in one round */
#define IDLE_CLIENTS 500
#define IDLE_CHANNELS 10000

/* A consumer's account of what it has read, in shared memory. */
struct tally {
    alignas(128) _Atomic uint64_t sum;
};

struct line {
    struct tally *tallies;
    unsigned consumer;
    uint64_t sent;

    struct bench_broker broker;
    ferry_client *client;
    ferry_sender *sender;

    char endpoint[128];
    void *socket;
    unsigned credits[CONSUMERS];
};

static void count_payload(struct line *line, uint64_t word)
{
    struct tally *tally = &line->tallies[line->consumer];
    atomic_store_explicit(&tally->sum, tally->sum + word, memory_order_release);
}

/* Messages hold 1, 2, 3 and so on, so the sum shows that each was read once. */
static uint64_t unread(const struct line *line)
{
    uint64_t sum = line->sent * (line->sent + 1) / 2;
    for (unsigned i = 0; i < CONSUMERS; i++)
        sum -= line->tallies[i].sum;
    return sum;
}

static void start_consumers(struct line *line, void (*consume)(void *line))
{
    line->tallies = bench_shared(CONSUMERS * sizeof *line->tallies);
    for (line->consumer = 0; line->consumer < CONSUMERS; line->consumer++)
        bench_fork(consume, line);
}

static void ferry_consume(void *context)
{
    struct line *line = context;
    ferry_receiver *receiver = bench_receiver(bench_connect(line->broker, NULL), "queue/work",
                                              &(ferry_channel_options){.prefetch = PREFETCH});
    for (;;) {
        ferry_message *message;
        MUST(ferry_recv(receiver, FERRY_FOREVER, &message));
        uint64_t word = bench_read(bench_payload(message), BYTES);
        MUST(ferry_settle(message, FERRY_ACKNOWLEDGE));
        ferry_release(message, NULL);
        count_payload(line, word);
    }
}

static double ferry_rate(void *context)
{
    static const ferry_send_options gift = {.size = sizeof gift, .flags = FERRY_SEND_GIFT};
    struct line *line = context;
    double began = bench_now();
    for (unsigned i = 0; i < MESSAGES; i++) {
        ferry_message *draft = bench_draft(line->client, BYTES);
        bench_write(bench_payload(draft), BYTES, ++line->sent);
        MUST(ferry_post(line->sender, draft, &gift, NULL, FERRY_FOREVER, NULL));
    }
    while (unread(line))
        usleep(50);
    return MESSAGES / (bench_now() - began);
}

static struct bench_side ferry_line(struct line *line)
{
    line->broker = bench_broker("local", "[pool.host]\nsize = 256MiB");
    start_consumers(line, ferry_consume);
    line->client = bench_connect(line->broker, NULL);
    line->sender = bench_sender(line->client, "queue/work", NULL);
    return (struct bench_side){ferry_rate, line};
}

/* ZeroMQ's pattern for this is credit-based flow from a ROUTER to DEALERs, with no broker. */
static void zeromq_consume(void *context)
{
    struct line *line = context;
    void *socket = zmq_socket(zmq_ctx_new(), ZMQ_DEALER);
    char name = (char)('a' + line->consumer);
    REQUIRE(zmq_setsockopt(socket, ZMQ_ROUTING_ID, &name, 1) == 0);
    REQUIRE(zmq_connect(socket, line->endpoint) == 0);
    for (unsigned i = 0; i < PREFETCH; i++)
        REQUIRE(zmq_send(socket, "", 0, 0) == 0);
    zmq_msg_t message;
    zmq_msg_init(&message);
    for (;;) {
        REQUIRE(zmq_msg_recv(&message, socket, 0) == BYTES);
        count_payload(line, bench_read(zmq_msg_data(&message), BYTES));
        REQUIRE(zmq_send(socket, "", 0, 0) == 0);
    }
}

static unsigned zeromq_take_credit(struct line *line)
{
    char name;
    REQUIRE(zmq_recv(line->socket, &name, 1, 0) == 1 && zmq_recv(line->socket, NULL, 0, 0) == 0);
    line->credits[name - 'a']++;
    return name - 'a';
}

static void zeromq_await_acknowledgements(struct line *line)
{
    for (unsigned i = 0; i < CONSUMERS; i++)
        while (line->credits[i] < PREFETCH)
            zeromq_take_credit(line);
}

static double zeromq_rate(void *context)
{
    struct line *line = context;
    double began = bench_now();
    for (unsigned i = 0; i < MESSAGES; i++) {
        unsigned consumer = line->credits[1] > line->credits[0];
        if (!line->credits[consumer])
            consumer = zeromq_take_credit(line);
        line->credits[consumer]--;
        char name = (char)('a' + consumer);
        zmq_msg_t message;
        REQUIRE(zmq_msg_init_size(&message, BYTES) == 0);
        bench_write(zmq_msg_data(&message), BYTES, ++line->sent);
        REQUIRE(zmq_send(line->socket, &name, 1, ZMQ_SNDMORE) == 1);
        REQUIRE(zmq_msg_send(&message, line->socket, 0) == BYTES);
    }
    zeromq_await_acknowledgements(line);
    double seconds = bench_now() - began;
    REQUIRE(!unread(line));
    return MESSAGES / seconds;
}

static struct bench_side zeromq_line(struct line *line)
{
    snprintf(line->endpoint, sizeof line->endpoint, "ipc://%s", bench_path("zeromq"));
    start_consumers(line, zeromq_consume);
    line->socket = zmq_socket(zmq_ctx_new(), ZMQ_ROUTER);
    REQUIRE(zmq_bind(line->socket, line->endpoint) == 0);
    zeromq_await_acknowledgements(line);
    return (struct bench_side){zeromq_rate, line};
}

static void queue_rate(void)
{
    struct line ours = {0}, peer = {0};
    struct bench_side queue = ferry_line(&ours), zeromq = zeromq_line(&peer);
    bench_compare("queue-rate", "messages/s", 21, queue, zeromq, NULL);
}

static void queue_scale(void)
{
    struct line crowded = {0}, alone = {0};
    struct bench_side ours = ferry_line(&crowded), baseline = ferry_line(&alone);
    ferry_client *idler = NULL;
    for (unsigned i = 0; i < IDLE_CHANNELS; i++) {
        if (i % (IDLE_CHANNELS / IDLE_CLIENTS) == 0)
            idler = bench_connect(crowded.broker, NULL);
        char name[32];
        snprintf(name, sizeof name, "queue/idle-%u", i);
        bench_receiver(idler, name, &(ferry_channel_options){.prefetch = 1});
    }
    bench_compare("queue-scale", "messages/s", 151, ours, baseline, NULL);
}

BENCH_MAIN({"queue-rate", queue_rate}, {"queue-scale", queue_scale})
