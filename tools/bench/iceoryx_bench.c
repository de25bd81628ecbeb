/* The mailbox round trip beside iceoryx 2.0's: loan, publish, poll, release. */
#include <iceoryx_binding_c/log.h>
#include <iceoryx_binding_c/publisher.h>
#include <iceoryx_binding_c/runtime.h>
#include <iceoryx_binding_c/subscriber.h>
#include <stdio.h>
#include <unistd.h>

#include "tools/bench/rally.h"

struct iceoryx_rally {
    struct rally rally;
    iox_pub_storage_t publisher_storage;
    iox_sub_storage_t subscriber_storage;
    iox_pub_t publisher;
    iox_sub_t subscriber;
};

static void iceoryx_open(struct rally *rally)
{
    static const char *const names[] = {"ferry-bench-near", "ferry-bench-far"};
    struct iceoryx_rally *peer = (struct iceoryx_rally *)rally;
    iox_set_loglevel(Iceoryx_LogLevel_Error);
    iox_runtime_init(names[rally->end]);
    iox_pub_options_t publishing;
    iox_sub_options_t subscribing;
    iox_pub_options_init(&publishing);
    iox_sub_options_init(&subscribing);
    peer->publisher =
        iox_pub_init(&peer->publisher_storage, "bench", "rally", names[!rally->end], &publishing);
    peer->subscriber =
        iox_sub_init(&peer->subscriber_storage, "bench", "rally", names[rally->end], &subscribing);
    while (!iox_pub_has_subscribers(peer->publisher))
        usleep(1000);
}

static void iceoryx_send(struct rally *rally)
{
    iox_pub_t publisher = ((struct iceoryx_rally *)rally)->publisher;
    void *payload;
    REQUIRE(iox_pub_loan_chunk(publisher, &payload, rally->bytes) == AllocationResult_SUCCESS);
    rally_write(rally, payload);
    iox_pub_publish_chunk(publisher, payload);
}

static void iceoryx_receive(struct rally *rally)
{
    iox_sub_t subscriber = ((struct iceoryx_rally *)rally)->subscriber;
    const void *payload;
    while (iox_sub_take_chunk(subscriber, &payload) != ChunkReceiveResult_SUCCESS)
        continue;
    rally_read(rally, payload);
    iox_sub_release_chunk(subscriber, payload);
}

static void start_roudi(void)
{
    const char *config = bench_path("roudi.toml");
    FILE *file = fopen(config, "we");
    REQUIRE(file);
    fputs("[general]\nversion = 1\n[[segment]]\n[[segment.mempool]]\nsize = 8192\ncount = 64\n",
          file);
    REQUIRE(fclose(file) == 0);
    bench_spawn((const char *[]){"iox-roudi", "-l", "error", "-m", "off", "-c", config, NULL});
}

static void compare(void *broker)
{
    struct ferry_rally ours = {.rally = {.bytes = 4 * KIB, .trips = 20000},
                               .broker = *(struct bench_broker *)broker,
                               .spin_ns = ALWAYS_SPIN};
    struct iceoryx_rally peer = {
        .rally = {iceoryx_open, iceoryx_send, iceoryx_receive, .bytes = 4 * KIB, .trips = 10000}};
    struct bench_side mailbox = ferry_rally_start(&ours), iceoryx = rally_start(&peer.rally);
    bench_compare("handoff", "us", 101, mailbox, iceoryx, NULL);
}

/* RouDi signals its clients when it stops, so they are children, and have ended by then. */
static void handoff(void)
{
    struct bench_broker broker = bench_broker("local", "[pool.host]\nsize = 64MiB");
    start_roudi();
    bench_join(bench_fork(compare, &broker));
}

BENCH_MAIN({"handoff", handoff})
