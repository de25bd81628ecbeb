/* Mailbox round trips beside their limits: a cache line, an eventfd, and a smaller message. */
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "tools/bench/rally.h"

#define POOL "[pool.host]\nsize = 64MiB"
#define MODE_ROUNDS_LEAST 20
#define ROUNDS_AT_A_TIME 100
#define ROUNDS_MOST 2000
#define PAUSE_US 10000

/* Neither baseline has anything to open. */
static void open_nothing(struct rally *rally)
{
    (void)rally;
}

struct line_rally {
    struct rally rally;
    _Atomic uint64_t *line;
};

static void line_send(struct rally *rally)
{
    atomic_store_explicit(((struct line_rally *)rally)->line, 2 * rally->sent + rally->end,
                          memory_order_release);
}

static void line_receive(struct rally *rally)
{
    while (atomic_load_explicit(((struct line_rally *)rally)->line, memory_order_acquire) !=
           2 * rally->received + !rally->end)
        continue;
}

struct rounds {
    double ours[ROUNDS_MOST], before[ROUNDS_MOST], after[ROUNDS_MOST]; /* the last two: the line */
    size_t count;
};

struct mode {
    double ours[ROUNDS_MOST], line[ROUNDS_MOST];
    size_t count;
};

static int compare_doubles(const void *one, const void *other)
{
    double difference = *(const double *)one - *(const double *)other;
    return (difference > 0) - (difference < 0);
}

/* The time that parts the machine's two modes, or 0 if the line's times show only one. */
static double mode_boundary(const struct rounds *rounds)
{
    double sorted[ROUNDS_MOST];
    memcpy(sorted, rounds->before, sizeof sorted);
    qsort(sorted, rounds->count, sizeof *sorted, compare_doubles);
    double fast = sorted[MODE_ROUNDS_LEAST], slow = sorted[rounds->count - 1 - MODE_ROUNDS_LEAST];
    return slow > 2.5 * fast ? sqrt(fast * slow) : 0;
}

/* A round counts for a mode if the line was in that mode both before and after it. */
static void sort_rounds(const struct rounds *rounds, double boundary, struct mode *fast,
                        struct mode *slow)
{
    fast->count = slow->count = 0;
    for (size_t i = 0; i < rounds->count; i++) {
        if ((rounds->before[i] < boundary) != (rounds->after[i] < boundary))
            continue;
        struct mode *mode = rounds->before[i] < boundary ? fast : slow;
        mode->ours[mode->count] = rounds->ours[i];
        mode->line[mode->count++] = (rounds->before[i] + rounds->after[i]) / 2;
    }
}

static void handoff_limit(void)
{
    struct ferry_rally ours = {.rally = {.bytes = 4 * KIB, .trips = 2000},
                               .broker = bench_broker("local", POOL),
                               .spin_ns = ALWAYS_SPIN};
    struct line_rally bare = {{open_nothing, line_send, line_receive, .trips = 2000},
                              bench_shared(64)};
    struct bench_side mailbox = ferry_rally_start(&ours), line = rally_start(&bare.rally);
    static struct rounds rounds;
    static struct mode fast, slow;
    mailbox.measure(mailbox.context);

    while (rounds.count < ROUNDS_MOST) {
        for (size_t i = 0; i < ROUNDS_AT_A_TIME; i++, rounds.count++) {
            usleep(PAUSE_US); /* a hypervisor moves cores when they wake */
            rounds.before[rounds.count] = line.measure(line.context);
            rounds.ours[rounds.count] = mailbox.measure(mailbox.context);
            rounds.after[rounds.count] = line.measure(line.context);
        }
        sort_rounds(&rounds, mode_boundary(&rounds), &fast, &slow);
        if (fast.count >= MODE_ROUNDS_LEAST && slow.count >= MODE_ROUNDS_LEAST) {
            bench_report("handoff-limit", "us", slow.ours, slow.line, slow.count,
                         "the machine's slow mode");
            bench_report("handoff-limit-fast", "us", fast.ours, fast.line, fast.count,
                         "the machine's fast mode");
            return;
        }
    }
    sort_rounds(&rounds, 0, &fast, &slow);
    bench_report("handoff-limit", "us", slow.ours, slow.line, slow.count,
                 "the only mode that the machine showed, which may be its fast one");
}

static void handoff_size(void)
{
    struct ferry_rally large = {.rally = {.bytes = GIB, .trips = 20000},
                                .broker = bench_broker("local", "[pool.host]\nsize = 2304MiB"),
                                .spin_ns = ALWAYS_SPIN,
                                .is_reused = true};
    struct ferry_rally small = large;
    small.rally.bytes = 4 * KIB;
    struct bench_side ours = ferry_rally_start(&large), baseline = ferry_rally_start(&small);
    bench_compare("handoff-size", "us", 61, ours, baseline, NULL);
}

struct bell_rally {
    struct rally rally;
    int bells[2];
};

static void bell_send(struct rally *rally)
{
    REQUIRE(eventfd_write(((struct bell_rally *)rally)->bells[!rally->end], 1) == 0);
}

static void bell_receive(struct rally *rally)
{
    eventfd_t rings;
    REQUIRE(eventfd_read(((struct bell_rally *)rally)->bells[rally->end], &rings) == 0);
}

static void handoff_sleeping(void)
{
    struct ferry_rally ours = {.rally = {.bytes = 4 * KIB, .trips = 2000},
                               .broker = bench_broker("local", POOL),
                               .spin_ns = FERRY_SPIN_NEVER};
    struct bell_rally bare = {{open_nothing, bell_send, bell_receive, .trips = 2000},
                              {eventfd(0, EFD_CLOEXEC), eventfd(0, EFD_CLOEXEC)}};
    struct bench_side mailbox = ferry_rally_start(&ours), bells = rally_start(&bare.rally);
    bench_compare("handoff-sleeping", "us", 41, mailbox, bells, NULL);
}

BENCH_MAIN({"handoff-limit", handoff_limit}, {"handoff-size", handoff_size},
           {"handoff-sleeping", handoff_sleeping})
