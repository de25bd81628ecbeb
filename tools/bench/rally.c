/* tools/bench/rally.c: see rally.h. */
#include "tools/bench/rally.h"

#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

void rally_write(struct rally *rally, void *payload)
{
    if (rally->is_touched)
        bench_write(payload, rally->bytes, rally->sent);
}

void rally_read(struct rally *rally, const void *payload)
{
    if (rally->is_touched)
        REQUIRE(bench_read(payload, rally->bytes) == rally->received);
}

static void serve(struct rally *rally)
{
    rally->sent++;
    rally->send(rally);
}

static void take(struct rally *rally)
{
    rally->received++;
    rally->receive(rally);
}

/* A round has one trip more than is timed, which wakes the far end. */
static void play_far_end(void *context)
{
    struct rally *rally = context;
    rally->end = END_FAR;
    bench_pin(1);
    rally->open(rally);
    for (char order; read(rally->orders, &order, 1) == 1;) {
        for (unsigned i = 0; i <= rally->trips; i++) {
            take(rally);
            serve(rally);
        }
    }
}

static double microseconds_per_trip(void *context)
{
    struct rally *rally = context;
    REQUIRE(write(rally->orders, "", 1) == 1);
    serve(rally);
    take(rally);
    double began = bench_now();
    for (unsigned i = 0; i < rally->trips; i++) {
        serve(rally);
        take(rally);
    }
    return (bench_now() - began) * 1e6 / rally->trips;
}

struct bench_side rally_start(struct rally *rally)
{
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0);
    rally->orders = ends[END_FAR];
    rally->far_end = bench_fork(play_far_end, rally);
    close(ends[END_FAR]);
    rally->orders = ends[END_NEAR];
    bench_pin(0);
    rally->open(rally);
    return (struct bench_side){microseconds_per_trip, rally};
}

static void open_mailboxes(struct rally *rally)
{
    struct ferry_rally *ours = (struct ferry_rally *)rally;
    pid_t far_end = rally->end == END_FAR ? getpid() : rally->far_end;
    char names[2][64];
    for (int end = END_NEAR; end <= END_FAR; end++)
        snprintf(names[end], sizeof names[end], "mailbox/%d-%d", far_end, end);
    ours->client = bench_connect(ours->broker, &(ferry_options){.spin_ns = ours->spin_ns});
    ours->receiver = bench_receiver(ours->client, names[rally->end], NULL);
    ours->sender = bench_sender(ours->client, names[!rally->end], NULL);
}

static void send_fresh(struct rally *rally)
{
    static const ferry_send_options gift = {.size = sizeof gift, .flags = FERRY_SEND_GIFT};
    struct ferry_rally *ours = (struct ferry_rally *)rally;
    ferry_message *draft = bench_draft(ours->client, rally->bytes);
    rally_write(rally, bench_payload(draft));
    MUST(ferry_post(ours->sender, draft, &gift, NULL, FERRY_FOREVER, NULL));
}

static void send_again(struct rally *rally)
{
    struct ferry_rally *ours = (struct ferry_rally *)rally;
    if (ours->draft)
        MUST(ferry_reclaim(ours->draft, FERRY_FOREVER));
    else
        ours->draft = bench_draft(ours->client, rally->bytes);
    rally_write(rally, bench_payload(ours->draft));
    MUST(ferry_send(ours->sender, ours->draft, NULL, FERRY_FOREVER));
}

static void receive_message(struct rally *rally)
{
    ferry_message *message;
    MUST(ferry_recv(((struct ferry_rally *)rally)->receiver, FERRY_FOREVER, &message));
    rally_read(rally, bench_payload(message));
    ferry_release(message, NULL);
}

struct bench_side ferry_rally_start(struct ferry_rally *ours)
{
    ours->rally.open = open_mailboxes;
    ours->rally.send = ours->is_reused ? send_again : send_fresh;
    ours->rally.receive = receive_message;
    return rally_start(&ours->rally);
}
