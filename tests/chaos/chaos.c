/* tests/chaos/chaos.c: kills and stops real clients and brokers while the workload runs.
 *
 *   chaos [--client-kills N] [--broker-kills N] [--seed N]
 *
 * The run is a series of rounds, each with at most one broker's death. After each, the survivors
 * must end by themselves, the ledger must balance, and every broker must be back at no memory in
 * use and at the descriptors that it began with. The seed fixes the plan, but not the timing. */
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/chaos/workload.h"
#include "tests/system/harness.h"

enum { BROKERS = 3, HOMES = 2, WORKERS = ROLE_COUNT * HOMES + 4, KILLS_PER_ROUND = 50 };

static struct {
    unsigned client_kills, broker_kills;
    uint64_t seed;
} plan;

struct chaos {
    struct ledger ledger;
    struct worker workers[WORKERS];
    /* The rest is the supervisor's alone. */
    pid_t pids[WORKERS];
    struct broker *brokers;
    int64_t descriptors_per_link; /* 0 until it is measured */
    int64_t descriptors[BROKERS]; /* at the start, apart from those of links */
    uint64_t random;
    unsigned client_kills, broker_kills, stops;
    struct audit total;
};

_Noreturn void violation(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "violation in process %d: ", getpid());
    vfprintf(stderr, format, arguments);
    fprintf(stderr, "\n");
    va_end(arguments);
    fail();
    abort();
}

void host_sleep(int64_t nanoseconds)
{
    sleep_seconds((double)nanoseconds / 1e9);
}

void host_call_begins(void)
{
}

void host_call_ended(const char *call, int status)
{
    (void)call, (void)status;
}

static void work(void *worker)
{
    worker_run(worker);
}

static void hire(struct chaos *chaos, unsigned index, unsigned first_home)
{
    struct worker *worker = &chaos->workers[index];
    *worker = (struct worker){.ledger = &chaos->ledger,
                              .role = index % ROLE_COUNT,
                              .broker = (unsigned)random_below(&chaos->random, BROKERS),
                              .home = (first_home + index / ROLE_COUNT % HOMES) % BROKERS,
                              .random = random_below(&chaos->random, UINT64_MAX)};
    chaos->pids[index] = child_start(work, worker);
}

static void wait_a_moment(struct chaos *chaos)
{
    host_sleep((int64_t)random_below(&chaos->random, 30000000));
}

static void kill_one_client(struct chaos *chaos, unsigned index, unsigned first_home)
{
    wait_a_moment(chaos);
    child_kill(chaos->pids[index]);
    chaos->client_kills++;
    hire(chaos, index, first_home);
}

static void kill_one_broker(struct chaos *chaos, unsigned index)
{
    ledger_note_death(&chaos->ledger, index);
    broker_kill(&chaos->brokers[index]);
    /* Again, for those that connected between the first note and the death. */
    ledger_note_death(&chaos->ledger, index);
    chaos->broker_kills++;
    wait_a_moment(chaos);
    broker_restart(&chaos->brokers[index]);
}

static void wreak_havoc(struct chaos *chaos, unsigned client_kills, bool kills_broker)
{
    unsigned first_home = (unsigned)random_below(&chaos->random, BROKERS);
    chaos->ledger.habits = habits_at_random(&chaos->random);
    for (unsigned i = 0; i < WORKERS; i++)
        hire(chaos, i, first_home);
    /* A third are never killed, so that a call that hangs is not hidden by its caller's death. */
    unsigned spared = (unsigned)random_below(&chaos->random, WORKERS);
    uint64_t fatal_turn = random_below(&chaos->random, client_kills);

    for (unsigned turn = 0; turn < client_kills; turn++) {
        unsigned victim =
            (spared + (unsigned)random_below(&chaos->random, WORKERS * 2 / 3)) % WORKERS;
        unsigned sleeper =
            (victim + 1 + (unsigned)random_below(&chaos->random, WORKERS - 1)) % WORKERS;
        unsigned broker = (unsigned)random_below(&chaos->random, BROKERS);
        bool stops_client = random_below(&chaos->random, 3) == 0;
        bool stops_broker = random_below(&chaos->random, 10) == 0;
        if (stops_client) {
            chaos->workers[sleeper].pauses++;
            process_pause(chaos->pids[sleeper]);
        }
        if (stops_broker)
            process_pause(chaos->brokers[broker].pid);
        kill_one_client(chaos, victim, first_home);
        if (stops_broker)
            process_resume(chaos->brokers[broker].pid);
        if (kills_broker && turn == fatal_turn)
            kill_one_broker(chaos, broker);
        if (stops_client) {
            process_resume(chaos->pids[sleeper]);
            chaos->workers[sleeper].pauses++;
        }
        chaos->stops += stops_client + stops_broker;
    }
    chaos->ledger.is_over = true;
    for (unsigned i = 0; i < WORKERS; i++)
        child_join(chaos->pids[i]);
}

/* NULL while descriptors still come and go: a link answers before its rails have connected. */
static json_t *stats_at_rest(const struct broker *broker)
{
    json_t *stats = broker_stats(broker), *peer;
    json_t *rails = json_object_get(json_object_get(stats, "fabric"), "rails");
    bool is_at_rest = json_array_size(json_object_get(stats, "clients")) == 1;
    size_t index;
    json_array_foreach (json_object_get(stats, "peers"), index, peer)
        if (json_integer_value(json_object_get(peer, "links")))
            is_at_rest &= json_equal(json_object_get(peer, "rails_up"), rails);
    if (is_at_rest)
        return stats;
    json_decref(stats);
    return NULL;
}

/* Two brokers have two links if they happen to dial each other at once. */
static int64_t descriptors_beside_links(const struct chaos *chaos, const struct broker *broker)
{
    json_t *stats, *peer;
    wait_until((stats = stats_at_rest(broker)));
    int64_t count =
        json_integer_value(json_object_get(json_object_get(stats, "broker"), "open_files"));
    size_t index;
    json_array_foreach (json_object_get(stats, "peers"), index, peer)
        count -= json_integer_value(json_object_get(peer, "links")) * chaos->descriptors_per_link;
    json_decref(stats);
    return count;
}

static void exercise_link(const struct chaos *chaos, unsigned from, unsigned to)
{
    ferry_client *client = client_of(&chaos->brokers[from], "surveyor");
    wait_until(ferry_ping(client, chaos->brokers[to].name, SOON) == 0);
    ferry_disconnect(client);
}

static void exercise_links(const struct chaos *chaos)
{
    for (unsigned from = 0; from < BROKERS; from++)
        for (unsigned to = 0; to < BROKERS; to++)
            if (to != from)
                exercise_link(chaos, from, to);
}

static void settle_accounts(struct chaos *chaos)
{
    struct audit audit = ledger_audit(&chaos->ledger);
    chaos->total.sent += audit.sent;
    chaos->total.lost += audit.lost;
    assert_all_memory_returns();
    exercise_links(chaos);
    for (unsigned i = 0; i < BROKERS; i++)
        wait_until(descriptors_beside_links(chaos, &chaos->brokers[i]) <= chaos->descriptors[i]);
    memset(chaos->ledger.jobs, 0, chaos->ledger.job_count * sizeof(struct job));
    memset(chaos->ledger.mishaps, 0, sizeof chaos->ledger.mishaps); /* they excuse no later round */
    chaos->ledger.job_count = 0;
    chaos->ledger.is_over = false;
}

/* By the second link, after whatever the first opens for all. */
static void measure_link(struct chaos *chaos)
{
    exercise_link(chaos, 0, 1);
    int64_t before = descriptors_beside_links(chaos, &chaos->brokers[0]);
    exercise_link(chaos, 0, 2);
    chaos->descriptors_per_link = descriptors_beside_links(chaos, &chaos->brokers[0]) - before;
}

static void set_up(struct chaos *chaos)
{
    /* A broker that is stopped for a moment, or starved of a core, must not count as dead. */
    const char *ini = "[fabric]\npeer_timeout = 60s";
    chaos->brokers = cluster_start(BROKERS, &(struct broker_options){"64MiB", ini});
    chaos->random = plan.seed;
    struct ledger *ledger = &chaos->ledger;
    ledger->broker_count = BROKERS;
    ledger->tensor_bytes_max = MiB;
    ledger->timeout_ns = 100000000;
    ledger->lateness_ns = 5000000000;
    measure_link(chaos);
    exercise_links(chaos);
    for (unsigned i = 0; i < BROKERS; i++) {
        ledger->sockets[i] = chaos->brokers[i].socket;
        ledger->names[i] = chaos->brokers[i].name;
        chaos->descriptors[i] = descriptors_beside_links(chaos, &chaos->brokers[i]);
    }
}

static void report(const struct chaos *chaos, double seconds)
{
    const struct ledger *ledger = &chaos->ledger;
    printf("%.0f s: %u client kills, %u broker kills, %u stops; %" PRIu64
           " calls, the latest %.3f s "
           "late; %.1f GiB checked; %" PRIu64 " jobs (%" PRIu64 " lost with a broker), %" PRIu64
           " replies, %" PRIu64 " versions\n",
           seconds, chaos->client_kills, chaos->broker_kills, chaos->stops, ledger->calls,
           (double)ledger->worst_lateness_ns / 1e9, (double)ledger->bytes_checked / GiB,
           chaos->total.sent, chaos->total.lost, ledger->successes[ROLE_REQUESTER],
           ledger->successes[ROLE_SUBSCRIBER]);
}

static void nothing_hangs_leaks_or_corrupts(void **state)
{
    (void)state;
    struct chaos *chaos =
        mmap(NULL, sizeof *chaos, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(chaos, MAP_FAILED);
    printf("seed %" PRIu64 "\n", plan.seed);
    set_up(chaos);
    double began = seconds_now();
    unsigned rounds = (plan.client_kills + KILLS_PER_ROUND - 1) / KILLS_PER_ROUND;
    if (rounds < plan.broker_kills)
        rounds = plan.broker_kills;
    for (unsigned round = 1; round <= rounds; round++) {
        wreak_havoc(chaos, (plan.client_kills + rounds - 1) / rounds,
                    chaos->broker_kills < plan.broker_kills * round / rounds);
        settle_accounts(chaos);
        if (round % 10 == 0 || round == rounds)
            report(chaos, seconds_now() - began);
    }
    for (enum role role = 0; role < ROLE_COUNT; role++)
        if (!chaos->ledger.successes[role])
            fail_msg("no %s ever succeeded", role_name(role));
}

int main(int argc, char **argv)
{
    static const struct option options[] = {{"client-kills", required_argument, NULL, 'c'},
                                            {"broker-kills", required_argument, NULL, 'b'},
                                            {"seed", required_argument, NULL, 's'},
                                            {0}};
    plan.client_kills = is_long_form() ? 600 : 150;
    plan.broker_kills = is_long_form() ? 12 : 3;
    plan.seed = 1;
    int option;
    while ((option = getopt_long(argc, argv, "", options, NULL)) != -1 && option != '?') {
        if (option == 'c')
            plan.client_kills = (unsigned)strtoul(optarg, NULL, 10);
        else if (option == 'b')
            plan.broker_kills = (unsigned)strtoul(optarg, NULL, 10);
        else
            plan.seed = strtoull(optarg, NULL, 10);
    }
    if (option == '?' || optind < argc || plan.client_kills == 0) {
        fprintf(stderr, "usage: chaos [--client-kills N] [--broker-kills N] [--seed N]\n");
        return 2;
    }
    const struct CMUnitTest tests[] = {SYSTEM_TEST(nothing_hangs_leaks_or_corrupts)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
