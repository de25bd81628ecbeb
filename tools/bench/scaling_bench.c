/* The time and the memory that one more tensor, channel, client or peer costs, among many and among
 * a tenth as many. Each measurement has fresh processes, so none reuses what another has grown. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tools/bench/harness.h"

#define ROUNDS 3
#define PEERS 60
#define POOL "[pool.host]\nsize = 256MiB"

struct trial {
    struct bench_broker broker;
    size_t count;
    double seconds, bytes; /* for all `count` */
};

/* Resident memory apart from pools, which are committed ahead of their use. */
static double resident_bytes(pid_t process)
{
    char line[512];
    snprintf(line, sizeof line, "/proc/%d/smaps", process);
    FILE *file = fopen(line, "re");
    REQUIRE(file);
    double bytes = 0;
    for (bool is_pool = false; fgets(line, sizeof line, file);) {
        if (line[strspn(line, "0123456789abcdef")] == '-')
            is_pool = strstr(line, "memfd:") && strstr(line, "pool");
        else if (!is_pool && strncmp(line, "Rss:", 4) == 0)
            bytes += strtod(line + 4, NULL) * KIB;
    }
    fclose(file);
    return bytes;
}

static void trial_begin(struct trial *trial, pid_t process)
{
    trial->bytes = -resident_bytes(process);
    trial->seconds = -bench_now();
}

static void trial_end(struct trial *trial, pid_t process)
{
    trial->seconds += bench_now();
    trial->bytes += resident_bytes(process);
}

static void send_small(ferry_client *client, ferry_sender *sender)
{
    ferry_message *draft = bench_draft(client, 64);
    MUST(ferry_send(sender, draft, NULL, FERRY_FOREVER));
    MUST(ferry_flush(sender, FERRY_FOREVER));
    ferry_release(draft, NULL);
}

/* One message is drafted, filled, sent, received and read back by name. */
static void tensors(void *context)
{
    struct trial *trial = context;
    static const int64_t shape[] = {16};
    static float values[16];
    ferry_tensor *sources = calloc(trial->count, sizeof *sources);
    ferry_read_request *requests = calloc(trial->count, sizeof *requests);
    REQUIRE(sources && requests);
    for (size_t i = 0; i < trial->count; i++) {
        char *name;
        REQUIRE(asprintf(&name, "layers.%06zu.weight", i) > 0);
        requests[i].into = sources[i] = (ferry_tensor){
            .name = name, .data = values, .shape = shape, .ndim = 1, .dtype = FERRY_FLOAT32};
    }
    ferry_client *client = bench_connect(trial->broker, NULL);
    ferry_sender *sender = bench_sender(client, "queue/model", NULL);
    ferry_receiver *receiver = bench_receiver(client, "queue/model", NULL);
    ferry_layout layout = {.size = sizeof layout, .tensors = sources, .count = trial->count};
    ferry_message *draft, *message;
    ferry_release(bench_draft(client, 64 * MIB), NULL); /* commits the pool */

    trial_begin(trial, getpid());
    MUST(ferry_draft(client, &layout, FERRY_FOREVER, &draft));
    MUST(ferry_fill(draft, sources, trial->count, NULL));
    MUST(ferry_send(sender, draft, NULL, FERRY_FOREVER));
    MUST(ferry_recv(receiver, FERRY_FOREVER, &message));
    MUST(ferry_read(message, requests, trial->count, NULL, FERRY_FOREVER));
    trial_end(trial, getpid());
}

/* Each queue is opened, given a message that keeps it alive, and closed. */
static void channels(void *context)
{
    struct trial *trial = context;
    ferry_client *client = bench_connect(trial->broker, NULL);
    trial_begin(trial, trial->broker.pid);
    for (size_t i = 0; i < trial->count; i++) {
        char name[48];
        snprintf(name, sizeof name, "queue/%06zu", i);
        ferry_sender *sender = bench_sender(client, name, NULL);
        send_small(client, sender);
        ferry_sender_close(sender);
    }
    trial_end(trial, trial->broker.pid);
}

/* Each client connects, sends a message to one shared queue, and stays. */
static void clients(void *context)
{
    struct trial *trial = context;
    trial_begin(trial, trial->broker.pid);
    for (size_t i = 0; i < trial->count; i++) {
        ferry_client *client = bench_connect(trial->broker, NULL);
        send_small(client, bench_sender(client, "queue/shared", NULL));
    }
    trial_end(trial, trial->broker.pid);
}

static void ping_peer(ferry_client *client, size_t peer)
{
    char name[32];
    snprintf(name, sizeof name, "b%zu", peer);
    MUST(ferry_ping(client, name, ferry_deadline(60)));
}

/* Each peer is dialled and pinged. One more goes first, and pays for what only the first link does.
 */
static void peers(void *context)
{
    struct trial *trial = context;
    ferry_client *client = bench_connect(trial->broker, NULL);
    ping_peer(client, PEERS);
    trial_begin(trial, trial->broker.pid);
    for (size_t i = 0; i < trial->count; i++)
        ping_peer(client, i);
    trial_end(trial, trial->broker.pid);
}

/* `hubs` has a broker for each trial, the warm-up included; without it, plain ones are started. */
static void compare(const char *items, void (*run)(void *trial), size_t many,
                    const struct bench_broker *hubs)
{
    double times[2][ROUNDS], sizes[2][ROUNDS];
    struct trial *trial = bench_shared(sizeof *trial);
    for (int turn = hubs ? -1 : 0; turn < 2 * ROUNDS; turn++) {
        int is_few = turn > 0 && turn % 2;
        trial->broker = hubs ? *hubs++ : bench_broker("local", POOL);
        trial->count = is_few ? many / 10 : many;
        bench_join(bench_fork(run, trial));
        bench_stop(trial->broker.pid);
        if (turn >= 0) {
            times[is_few][turn / 2] = trial->seconds * 1e6 / (double)trial->count;
            sizes[is_few][turn / 2] = trial->bytes / (double)trial->count;
        }
    }
    char name[64];
    snprintf(name, sizeof name, "scaling-%s-time", items);
    bench_report(name, "us", times[0], times[1], ROUNDS, NULL);
    snprintf(name, sizeof name, "scaling-%s-memory", items);
    bench_report(name, "bytes", sizes[0], sizes[1], ROUNDS, NULL);
}

static void scaling(void)
{
    compare("tensors", tensors, 100000, NULL);
    compare("channels", channels, 100000, NULL);
    compare("clients", clients, 1000, NULL);
    struct bench_broker cluster[PEERS + 1 + 2 * ROUNDS + 1];
    bench_cluster(cluster, sizeof cluster / sizeof *cluster, "[pool.host]\nsize = 16MiB", NULL);
    compare("peers", peers, PEERS, cluster + PEERS + 1);
}

BENCH_MAIN({"scaling", scaling})
