/* Mailbox round trips beside their limits: a cache line, an eventfd, and a smaller message. */
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "tools/bench/rally.h"

#define POOL "[pool.host]\nsize = 64MiB"
#define MODE_ROUNDS_MIN 10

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

struct mode {
    double ours[BENCH_ROUNDS_MAX], line[BENCH_ROUNDS_MAX];
    size_t rounds;
};

static int compare_doubles(const void *one, const void *other)
{
    double difference = *(const double *)one - *(const double *)other;
    return (difference > 0) - (difference < 0);
}

/* The time that parts the machine's two modes, or 0 if the line's times show only one. */
static double mode_boundary(const double *times, size_t count)
{
    double sorted[count];
    for (size_t i = 0; i < count; i++)
        sorted[i] = times[i];
    qsort(sorted, count, sizeof *sorted, compare_doubles);
    double fast = sorted[MODE_ROUNDS_MIN], slow = sorted[count - 1 - MODE_ROUNDS_MIN];
    return slow > 2.5 * fast ? sqrt(fast * slow) : 0;
}

/* A round counts for a mode if the line was in that mode both before and after it. */
static void sort_rounds(const double *ours, const double *line, double boundary, struct mode *fast,
                        struct mode *slow)
{
    fast->rounds = slow->rounds = 0;
    for (size_t i = 0; i < BENCH_ROUNDS_MAX; i++) {
        if ((line[i] < boundary) != (line[i + 1] < boundary))
            continue;
        struct mode *mode = line[i] < boundary ? fast : slow;
        mode->ours[mode->rounds] = ours[i];
        mode->line[mode->rounds++] = (line[i] + line[i + 1]) / 2;
    }
}

static void handoff_limit(void)
{
    struct ferry_rally ours = {.rally = {.bytes = 4 * KIB, .trips = 20000},
                               .broker = bench_broker("local", POOL),
                               .spin_ns = ALWAYS_SPIN};
    struct line_rally bare = {{open_nothing, line_send, line_receive, .trips = 40000},
                              bench_shared(64)};
    struct bench_side mailbox = ferry_rally_start(&ours), line = rally_start(&bare.rally);
    double our_times[BENCH_ROUNDS_MAX], line_times[BENCH_ROUNDS_MAX + 1];
    mailbox.measure(mailbox.context);
    line_times[0] = line.measure(line.context);
    for (size_t i = 0; i < BENCH_ROUNDS_MAX; i++) {
        our_times[i] = mailbox.measure(mailbox.context);
        line_times[i + 1] = line.measure(line.context);
    }

    struct mode fast, slow;
    sort_rounds(our_times, line_times, mode_boundary(line_times, BENCH_ROUNDS_MAX + 1), &fast,
                &slow);
    if (fast.rounds < MODE_ROUNDS_MIN || slow.rounds < MODE_ROUNDS_MIN)
        sort_rounds(our_times, line_times, 0, &fast, &slow); /* it was noise, not a mode */
    bench_report("handoff-limit", "us", slow.ours, slow.line, slow.rounds,
                 fast.rounds ? "the machine's slow mode" : "the machine showed only one mode");
    if (fast.rounds)
        bench_report("handoff-limit-fast", "us", fast.ours, fast.line, fast.rounds,
                     "the machine's fast mode");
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
