/* tools/bench/rally.h: round trips between two pinned processes, over any transport.
 *
 * Every transport goes through the same loop, so each does the same work in the same order. The far
 * end sleeps between rounds, and so leaves its core to the other contender. */
#pragma once
#include <stdint.h>

#include "tools/bench/harness.h"

enum rally_end { END_NEAR, END_FAR };

/* A transport puts this first in a struct of its own. Each process has its own copy. */
struct rally {
    void (*open)(struct rally *rally); /* both ends run it at the same time */
    void (*send)(struct rally *rally);
    void (*receive)(struct rally *rally);
    size_t bytes;
    unsigned trips;  /* in one round */
    bool is_touched; /* the sender writes the whole payload, and the receiver reads it */

    enum rally_end end;
    uint64_t sent, received;
    int orders;
    pid_t far_end;
};

/** Fork the far end and open both. The caller is pinned from now on. */
struct bench_side rally_start(struct rally *rally);

/** A transport calls these on the payload of each message. */
void rally_write(struct rally *rally, void *payload);
void rally_read(struct rally *rally, const void *payload);

/* Two mailboxes. Each message is a fresh draft and a gift, unless `is_reused`. */
struct ferry_rally {
    struct rally rally;
    struct bench_broker broker;
    int64_t spin_ns;
    bool is_reused;

    ferry_client *client;
    ferry_sender *sender;
    ferry_receiver *receiver;
    ferry_message *draft;
};

#define ALWAYS_SPIN INT64_C(1000000000)

struct bench_side ferry_rally_start(struct ferry_rally *ours);
