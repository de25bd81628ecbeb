/* tools/bench/harness.h: what the C benchmarks share: brokers, children, pinning and sampling.
 *
 * A program runs the case that its argument names and prints raw samples, one JSON object a line;
 * driver.py turns them into medians, spreads and speedups. Nothing here returns an error: a failure
 * in any process of a benchmark ends them all with its reason. Children die with their parent. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#include "tensorferry.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define BENCH_ROUNDS_MAX 256

struct bench_case {
    const char *name;
    void (*run)(void);
};

int bench_main(int argc, char **argv, const struct bench_case *cases, size_t count);

/** BENCH_MAIN({"handoff", handoff}, {"fan-out", fan_out}) */
#define BENCH_MAIN(...)                                                                            \
    int main(int argc, char **argv)                                                                \
    {                                                                                              \
        static const struct bench_case cases[] = {__VA_ARGS__};                                    \
        return bench_main(argc, argv, cases, sizeof cases / sizeof *cases);                        \
    }

_Noreturn void bench_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/** A call of libtensorferry that must succeed. */
#define MUST(call) ((call) < 0 ? bench_fail("%s: %s", #call, ferry_last_error()) : (void)0)

/** Anything else that must be true. */
#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : bench_fail("%s:%d: %s (%m)", __FILE__, __LINE__, #condition))

/* ---- Sampling ------------------------------------------------------------------------------ */

/** Seconds on the monotonic clock. */
double bench_now(void);

/** One contender. `measure` does one round of work and returns its figure. */
struct bench_side {
    double (*measure)(void *context);
    void *context;
};

/** Warm each side up with one round, then let them take turns, forwards and backwards, so that the
 * machine's drift falls on all alike. samples[side][round] gets the figures. */
void bench_interleave(const struct bench_side *sides, size_t count, size_t rounds,
                      double (*samples)[BENCH_ROUNDS_MAX]);

/** Print one result. `name` is the case, or the case and a suffix for a variant. More is better if
 * `unit` ends in "/s", and less otherwise. `note`, which may be NULL, says how a variant differs.
 */
void bench_report(const char *name, const char *unit, const double *ours, const double *baseline,
                  size_t rounds, const char *note);

/** bench_interleave() and bench_report() for two sides. */
void bench_compare(const char *name, const char *unit, size_t rounds, struct bench_side ours,
                   struct bench_side baseline, const char *note);

/** Fill a payload, a multiple of 64 bytes, with one word; and read all of it to get that word. */
void bench_write(void *payload, size_t bytes, uint64_t word);
uint64_t bench_read(const void *payload, size_t bytes);

/* ---- Processes ----------------------------------------------------------------------------- */

#define BENCH_ANY_CORE (-1)

/** Keep this thread on the `core`th of the cores that the program started with. */
void bench_pin(int core);

/** Zeroed memory, already touched: shared with later children, or private. Never freed. */
void *bench_shared(size_t bytes);
void *bench_private(size_t bytes);

/** Run a function or a program in an unpinned child. A program's output goes to standard error. */
pid_t bench_fork(void (*run)(void *context), void *context);
pid_t bench_spawn(const char *const *argv);

/** Wait for a child, which must succeed; or end it with SIGTERM. The rest are ended at exit. */
void bench_join(pid_t child);
void bench_stop(pid_t child);

/** The path of `name` in a folder that is removed at exit. Never freed. */
const char *bench_path(const char *name);

/** A TCP port of 127.0.0.1 that is free now. */
int bench_free_port(void);

/* ---- Brokers ------------------------------------------------------------------------------- */

struct bench_broker {
    pid_t pid;
    const char *socket;
};

/** Start the ferryd beside this program and wait for it. `ini` follows the name and the socket in
 * [broker], so it may begin with more keys of that section. */
struct bench_broker bench_broker(const char *name, const char *ini);

/** Start brokers b0, b1 and so on, which know each other as peers over TCP on loopback. `fabric`,
 * which may be NULL, is more keys for [fabric]. */
void bench_cluster(struct bench_broker *brokers, size_t count, const char *ini, const char *fabric);

/** `options` may be NULL; its size and socket are filled in. */
ferry_client *bench_connect(struct bench_broker broker, const ferry_options *options);
ferry_sender *bench_sender(ferry_client *client, const char *channel,
                           const ferry_channel_options *options);
ferry_receiver *bench_receiver(ferry_client *client, const char *channel,
                               const ferry_channel_options *options);

/** A draft of one uint8 tensor on the host. */
ferry_message *bench_draft(ferry_client *client, size_t bytes);

/** The bytes of a message's first tensor. */
static inline void *bench_payload(const ferry_message *message)
{
    size_t count;
    return ferry_tensors(message, &count)->data;
}
