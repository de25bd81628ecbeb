/* tests/system/harness.h: real ferryd processes, child clients and patterned tensors for cmocka.
 *
 * Every helper fails the running test rather than return an error. The harness owns the processes
 * and the folder that it makes: list tests with SYSTEM_TEST or PLACED_TESTS, and none outlives its
 * test, even one that crashes. A broker that does not then stop cleanly fails the test.
 *
 *   FERRY_BUILD          the build folder; default: the one that holds this program
 *   FERRY_FULL=1         the long form of long tests
 *   FERRY_TEST_FILTER    run only the tests that match this pattern (* and ?)
 *   FERRY_TEST_SKIP      leave out those that match this one, such as *REMOTE*
 *   FERRY_TEST_LOGS=1    print the brokers' logs after each test, and not only after a failed one
 *   ASAN_OPTIONS=        if set at all, brokers name the functions in a sanitizer's report
 *   FERRY_TEST_PROVIDER  the fabric's provider; default tcp
 *   FERRY_TEST_ADDRESS   the address on which brokers listen; default 127.0.0.1
 *   FERRY_TEST_FABRIC    further lines for the [fabric] section */
#pragma once
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include <cmocka.h>
#include <jansson.h>

#include "tensorferry.h"

#define KiB (UINT64_C(1) << 10)
#define MiB (UINT64_C(1) << 20)
#define GiB (UINT64_C(1) << 30)
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* ---- Tests --------------------------------------------------------------------------------- */

#define PATIENCE_SECONDS 20.0
#define SOON ferry_deadline(PATIENCE_SECONDS) /* for what must happen */
#define BRIEFLY ferry_deadline(0.05)          /* for what must not */

bool is_long_form(void);
double seconds_now(void);
void sleep_seconds(double seconds);

/** Check a call of the library, and show ferry_last_error() if it went otherwise. */
#define assert_ok(call) check_status((call), 0, #call, __FILE__, __LINE__)
#define assert_fails(call, code) check_status((call), -(code), #call, __FILE__, __LINE__)
#define assert_contains(text, part) check_contains((text), (part), __FILE__, __LINE__)
#define assert_error_mentions(part) assert_contains(ferry_last_error(), part)

#define wait_until(condition)                                                                      \
    for (double wait_began = seconds_now(); !(condition);)                                         \
    keep_waiting(wait_began, #condition, __FILE__, __LINE__)

/** Whether a call ran out of its grace before the broker, perhaps short of a core, had answered. */
bool is_unanswered(int status);

/** assert_fails(), for a short call whose sentence must be the broker's own. */
#define assert_broker_refuses(call, code)                                                          \
    do {                                                                                           \
        int last_status;                                                                           \
        wait_until(!is_unanswered(last_status = (call)));                                          \
        check_status(last_status, -(code), #call, __FILE__, __LINE__);                             \
    } while (0)

#define SYSTEM_TEST(test) HARNESS_TEST(#test, test, PLACED_TOGETHER)

/* A test that calls places_start(), with its parties spread over brokers in one way or in all. */
#define TEST_PLACED(test, placement) HARNESS_TEST(#test "/" #placement, test, placement)
#define PLACED_TESTS(test)                                                                         \
    TEST_PLACED(test, PLACED_TOGETHER), TEST_PLACED(test, PLACED_REMOTE_SENDER),                   \
        TEST_PLACED(test, PLACED_REMOTE_RECEIVER), TEST_PLACED(test, PLACED_APART)

/* ---- Brokers ------------------------------------------------------------------------------- */

#define BROKERS_MAX 64

struct broker_options {
    const char *pool_size; /* of the host pool; default "64MiB" */
    const char *ini;       /* appended to the configuration; it opens its own sections */
};

struct broker {
    char name[16];
    char socket[108];
    char address[80]; /* host:port; empty without a fabric */
    char config[128], log[128];
    pid_t pid; /* 0 while it does not run */
};

/** One broker with no fabric, ready for clients. `options` may be NULL. */
struct broker *broker_start(const struct broker_options *options);

/** An array of brokers named b0, b1 and so on, which share a key and know each other by name. */
struct broker *cluster_start(unsigned count, const struct broker_options *options);

void broker_stop(struct broker *broker); /* SIGTERM, and it must exit with 0 */
void broker_kill(struct broker *broker);
void broker_restart(struct broker *broker);    /* on the same socket and address */
char *broker_log(const struct broker *broker); /* the caller frees it */

/** SIGSTOP and SIGCONT, for a broker or a child. The process has stopped when this returns. */
void process_pause(pid_t pid);
void process_resume(pid_t pid);
unsigned process_descriptors(pid_t pid);
uint64_t process_resident_bytes(pid_t pid); /* private memory: pools and lanes are left out */
double process_cpu_seconds(pid_t pid);

enum placement { PLACED_TOGETHER, PLACED_REMOTE_SENDER, PLACED_REMOTE_RECEIVER, PLACED_APART };

/* Where a test's senders, channels and receivers are. Any of the three may be the same broker. */
struct places {
    struct broker *source, *home, *sink;
};

struct places places_start(void **state, const struct broker_options *options);

/** "KIND/NAME@BROKER", or `channel` itself if `home` has no fabric. It lasts for 16 more calls. */
const char *channel_at(const char *channel, const struct broker *home);

/** A path in the test's private folder. It lasts for 16 more calls. */
const char *scratch_path(const char *name);

/** A path in the build folder, such as "bin/ferry". It lasts for 16 more calls. */
const char *build_path(const char *name);

/* ---- Stats --------------------------------------------------------------------------------- */

/** What `ferry stats --json` shows, taken by a client named "observer". The caller owns it. */
json_t *broker_stats(const struct broker *broker);

/** The entry of the list `list` that has this name, or NULL. */
json_t *stats_entry(json_t *stats, const char *list, const char *name);

/** One number, as in stat_of(broker, "channels", "queue/jobs", "depth"); -1 with no such entry. */
int64_t stat_of(const struct broker *broker, const char *list, const char *name, const char *field);

/** The bytes in use in all of a broker's pools. */
uint64_t used_bytes(const struct broker *broker);

/** Wait until no running broker has a byte in use. */
#define assert_all_memory_returns() check_memory_returns(__FILE__, __LINE__)

/* ---- Child processes ----------------------------------------------------------------------- */

/** Run `body` in a fork, which must connect anew. A failed assertion there aborts the child. */
pid_t child_start(void (*body)(void *argument), void *argument);
void child_join(pid_t child); /* it must exit with 0 */
void child_kill(pid_t child);

/** In a child: let the parent's child_await() return, and carry on or wait to be killed. */
void child_report(void);
_Noreturn void child_report_and_hang(void);
void child_await(pid_t child);

/* ---- Clients and tensors ------------------------------------------------------------------- */

ferry_client *client_of(const struct broker *broker, const char *name);

/** Options in place, as in CHANNEL_OPTIONS(.prefetch = 4). */
#define CHANNEL_OPTIONS(...)                                                                       \
    (&(ferry_channel_options){.size = sizeof(ferry_channel_options), __VA_ARGS__})
#define SEND_OPTIONS(...) (&(ferry_send_options){.size = sizeof(ferry_send_options), __VA_ARGS__})
ferry_sender *sender_of(ferry_client *client, const char *channel,
                        const ferry_channel_options *options);
ferry_receiver *receiver_of(ferry_client *client, const char *channel,
                            const ferry_channel_options *options);

/** Bytes that depend on the seed and on their position, so that no shift or swap goes unseen. */
void pattern_fill(void *memory, size_t bytes, uint64_t seed);
bool pattern_matches(const void *memory, size_t bytes, uint64_t seed);

/** A draft of one uint8 tensor, "data", that holds a pattern, with the seed as its metadata. */
ferry_message *pattern_draft(ferry_client *client, size_t bytes, uint64_t seed);

/** Check every byte of such a message, and return its seed. */
uint64_t pattern_seed(const ferry_message *message);

/** Send such a message and release it. */
void send_pattern(ferry_client *client, ferry_sender *sender, size_t bytes, uint64_t seed);

/** Receive such a message, check it, acknowledge it, release it and return its seed. */
uint64_t consume_pattern(ferry_receiver *receiver);

ferry_message *receive(ferry_receiver *receiver);
ferry_message_info info_of(const ferry_message *message);

/* ---- Behind the macros --------------------------------------------------------------------- */

#define HARNESS_TEST(name, test, placement)                                                        \
    {                                                                                              \
        name, harness_run, NULL, harness_teardown, &(struct harness_case)                          \
        {                                                                                          \
            test, placement                                                                        \
        }                                                                                          \
    }

struct harness_case {
    void (*test)(void **state);
    enum placement placement;
};

void harness_run(void **state);
int harness_teardown(void **state);
void check_status(int status, int expected, const char *call, const char *file, int line);
void check_contains(const char *text, const char *part, const char *file, int line);
void check_memory_returns(const char *file, int line);
void keep_waiting(double began, const char *condition, const char *file, int line);
