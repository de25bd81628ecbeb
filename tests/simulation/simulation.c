/* tests/simulation/simulation.c: one story for each seed, told in a process of its own.
 *
 *   simulation [--first SEED] [--seeds COUNT] [--verbose]
 *
 * A director starts brokers and workers, and for a while kills, pauses and partitions them. Then it
 * mends everything, lets the workers end, has the ledger audited and checks that nothing is left.
 */
#include <getopt.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/simulation/world.h"

#define WORKERS_MAX 9
#define FAILURES_SHOWN 10

enum fault { KILL_CLIENT, PAUSE_CLIENT, KILL_BROKER, PAUSE_BROKER, BREAK_LINK, FAULT_COUNT };

/* Shared with the parent. */
static struct totals {
    uint64_t steps, calls, faults[FAULT_COUNT], successes[ROLE_COUNT], jobs, lost, fingerprint;
} * totals;

static struct story {
    unsigned kinds; /* a bit for each kind of channel that is in use */
    unsigned homes, worker_count;
    uint64_t pool_bytes;
    struct worker *workers[WORKERS_MAX];
    struct process *processes[WORKERS_MAX];
    bool has_janitor, has_died[LEDGER_BROKERS];
} story;

static void print_line(FILE *stream, const char *format, va_list arguments)
{
    fprintf(stream, "%9.3f ms %s: ", (double)(world.now - SECOND) / MILLISECOND,
            world.current ? world.current->name : "the world");
    vfprintf(stream, format, arguments);
    fputc('\n', stream);
}

void trace_line(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_line(stderr, format, arguments);
    va_end(arguments);
}

_Noreturn void violation(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_line(stderr, format, arguments);
    va_end(arguments);
    _exit(1);
}

void host_sleep(int64_t nanoseconds)
{
    int64_t until = world.now + nanoseconds;
    do
        gpu_sleep_until(until);
    while (world.now < until);
}

static void work(void *worker)
{
    worker_run(worker);
    gpu_drain();
}

static void hire(unsigned index)
{
    static unsigned hired, kind;
    /* Neighbours are the two sides of one channel. */
    struct worker *worker = world_allocate(sizeof *worker), *before = story.workers[index];
    while (index % 2 == 0 && !(story.kinds >> (kind = (unsigned)chance(3)) & 1))
        continue;
    worker->ledger = world.ledger;
    worker->role = before ? before->role : 2 * kind + index % 2;
    if (index == 2 && story.has_janitor)
        worker->role = ROLE_JANITOR;
    worker->home = before      ? before->home
                   : index % 2 ? story.workers[index - 1]->home
                               : (unsigned)chance(story.homes);
    worker->broker = (unsigned)chance(world.ledger->broker_count);
    worker->random = chance(UINT64_MAX);
    char name[32];
    snprintf(name, sizeof name, "%s-%u@b%u", role_name(worker->role), ++hired, worker->broker);
    story.workers[index] = worker;
    story.processes[index] = process_start(name, work, worker);
    /* The ledger cannot tell which job a failure took with it. */
    story.processes[index]->gpu_may_fail = worker->role != ROLE_PRODUCER;
}

static void toggle_client_pause(unsigned index)
{
    story.workers[index]->pauses++;
    if (story.processes[index]->is_paused)
        story.processes[index]->is_paused = false;
    else
        process_catch(story.processes[index]);
    trace("%s %s", story.processes[index]->is_paused ? "pauses" : "resumes",
          story.processes[index]->name);
}

static void strike(enum fault fault, int64_t calm)
{
    unsigned client = (unsigned)chance(story.worker_count), count = world.ledger->broker_count;
    unsigned one = (unsigned)chance(count), other = (unsigned)chance(count);
    struct host *host = world.hosts[one];
    if (fault >= KILL_BROKER && !host) {
        host_start(one, story.pool_bytes);
        return;
    }
    totals->faults[fault]++;
    switch (fault) {
    case KILL_CLIENT:
        process_catch(story.processes[client]);
        process_kill(story.processes[client]);
        hire(client);
        break;
    case PAUSE_CLIENT:
        toggle_client_pause(client);
        if (chance(100) == 0)
            host_sleep(600 * MILLISECOND); /* longer than a grant lasts */
        break;
    case KILL_BROKER:
        process_catch(host->process);
        host_kill(one);
        story.has_died[one] = true;
        if (chance(2))
            host_start(one, story.pool_bytes);
        break;
    case PAUSE_BROKER:
        process_catch(host->process);
        host_sleep((int64_t)chance(chance(40) ? calm : 900 * MILLISECOND));
        host->process->is_paused = false;
        break;
    default:
        trace("parts b%u from b%u", one, other);
        world.partitioned_until[one][other] = world.partitioned_until[other][one] =
            world.now + (int64_t)chance(calm);
        network_break(host, world.hosts[other]);
    }
}

static void mend_brokers(void)
{
    for (unsigned i = 0; i < world.ledger->broker_count; i++)
        if (!world.hosts[i])
            host_start(i, story.pool_bytes);
}

/* Keeps the first broker's queues alive, and with them their counts of losses. */
static void anchor(void *is_needed)
{
    ferry_options options = {.size = sizeof options, .socket = world.ledger->sockets[0]};
    ferry_client *client = NULL;
    ferry_sender *sender;
    if (ferry_connect(&options, FERRY_FOREVER, &client) == 0) {
        ferry_sender_open(client, "queue/jobs", NULL, FERRY_FOREVER, &sender);
        ferry_sender_open(client, "queue/jobs.dead", NULL, FERRY_FOREVER, &sender);
    }
    while (*(bool *)is_needed)
        process_sleep_until(FERRY_FOREVER);
    ferry_disconnect(client);
}

static void check_losses_were_reported(uint64_t purged)
{
    uint64_t missing = 0;
    for (uint32_t i = 0; i < world.ledger->job_count; i++) {
        const struct job *job = &world.ledger->jobs[i];
        missing += job->home == 0 && job->is_accepted && !job->is_done;
    }
    if (missing > purged + queue_losses(world.hosts[0]))
        violation("%" PRIu64 " accepted jobs are missing, but b0 reported %" PRIu64, missing,
                  queue_losses(world.hosts[0]));
}

static void direct(void *argument)
{
    (void)argument;
    unsigned count = world.ledger->broker_count;
    mend_brokers();
    bool is_anchored = !(world.ledger->habits & (HABIT_PURGES | HABIT_FINISHES)) && chance(4);
    struct process *keeper = is_anchored ? process_start("anchor", anchor, &is_anchored) : NULL;
    host_sleep(5 * MILLISECOND);
    for (unsigned i = 0; i < story.worker_count; i++)
        hire(i);

    /* Each story has only some kinds of fault, so that the frequent ones do not drown the rest. */
    uint64_t faults = chance(1 << FAULT_COUNT);
    int64_t calm = chance(6) ? 2 * MILLISECOND : 20 * MILLISECOND;
    for (uint64_t turns = 4 + chance(12); turns; turns--) {
        host_sleep((int64_t)chance(calm));
        enum fault fault = (enum fault)chance(FAULT_COUNT);
        if (faults >> fault & 1)
            strike(fault, calm);
    }
    mend_brokers();
    for (unsigned i = 0; i < story.worker_count; i++)
        if (story.processes[i]->is_paused)
            toggle_client_pause(i);
    world.ledger->is_over = true;
    for (unsigned i = 0; i < story.worker_count; i++)
        process_join(story.processes[i]);

    host_sleep(2 * SECOND);
    struct audit audit = ledger_audit(world.ledger);
    totals->jobs += audit.sent;
    totals->lost += audit.lost;
    if (keeper) {
        if (!story.has_died[0])
            check_losses_were_reported(audit.purged);
        is_anchored = false;
        process_wake(keeper);
        process_join(keeper);
    }
    host_sleep(120 * SECOND);
    for (unsigned i = 0; i < count; i++)
        check_host_is_empty(world.hosts[i]);
    for (unsigned i = 0; i < count; i++)
        host_stop(i);
}

static void tell_story(uint64_t seed)
{
    static struct ledger ledger;
    static const char *const names[] = {"b0", "b1", "b2", "b3"};
    static const int64_t spins[] = {FERRY_SPIN_NEVER, FERRY_SPIN_NEVER, 0, 20 * MICROSECOND};
    world.random = seed * UINT64_C(0x2545f4914f6cdd1d);
    world.now = SECOND;
    world.ledger = &ledger;
    world.slice_max = UINT64_C(200) << chance(5);
    world.latency_max = 50 * MICROSECOND << chance(6);
    list_init(&world.processes);

    ledger.broker_count = 1 + (unsigned)chance(LEDGER_BROKERS);
    memcpy(ledger.names, names, sizeof names);
    memcpy(ledger.sockets, names, sizeof names);
    ledger.tensor_bytes_max = 64 * 1024;
    ledger.spin_ns = spins[chance(4)];
    ledger.timeout_ns = 10 * MILLISECOND << chance(3);
    ledger.lateness_ns = 150 * MILLISECOND;
    ledger.habits = habits_at_random(&world.random);
    ledger.may_lack_memory = chance(10) == 0;
    ledger.stream = chance(4) ? NULL : &world;

    story.has_janitor = ledger.habits & HABIT_PURGES || chance(4) == 0;
    story.kinds = 1 + (unsigned)chance(7);
    story.homes = ledger.broker_count > 1 && chance(3) == 0 ? 2 : 1;
    story.worker_count = 2 + (unsigned)chance(WORKERS_MAX - 1);
    story.pool_bytes = UINT64_C(256) * 1024 << chance(5);
    world_run(process_start("director", direct, NULL));

    totals->steps += world.steps;
    totals->calls += ledger.calls;
    totals->fingerprint = world.random ^ (uint64_t)world.now;
    for (enum role role = 0; role < ROLE_COUNT; role++)
        totals->successes[role] += ledger.successes[role];
}

static bool passes(uint64_t seed)
{
    pid_t child = fork();
    if (child == 0) {
        alarm(120);
        tell_story(seed);
        _exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    if (status)
        fprintf(stderr,
                "seed %" PRIu64 " failed%s%s: see simulation --first %" PRIu64
                " --seeds 1 --verbose\n",
                seed, WIFSIGNALED(status) ? " with " : "",
                WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "", seed);
    return status == 0;
}

static bool repeats_exactly(uint64_t seed)
{
    struct totals before = *totals;
    bool is_same = passes(seed) && totals->fingerprint == before.fingerprint;
    *totals = before;
    if (!is_same)
        fprintf(stderr, "seed %" PRIu64 " took another course the second time\n", seed);
    return is_same;
}

static void report(uint64_t seeds)
{
    printf("%" PRIu64 " seeds, %" PRIu64 " steps, %" PRIu64 " calls; %" PRIu64
           " client kills, %" PRIu64 " broker kills, %" PRIu64 " broken links, %" PRIu64
           " pauses; %" PRIu64 " jobs (%" PRIu64 " lost with a broker or link), %" PRIu64
           " replies, %" PRIu64 " versions\n",
           seeds, totals->steps, totals->calls, totals->faults[KILL_CLIENT],
           totals->faults[KILL_BROKER], totals->faults[BREAK_LINK],
           totals->faults[PAUSE_CLIENT] + totals->faults[PAUSE_BROKER], totals->jobs, totals->lost,
           totals->successes[ROLE_REQUESTER], totals->successes[ROLE_SUBSCRIBER]);
}

int main(int argc, char **argv)
{
    static const struct option options[] = {{"first", required_argument, NULL, 'f'},
                                            {"seeds", required_argument, NULL, 's'},
                                            {"verbose", no_argument, NULL, 'v'},
                                            {0}};
    uint64_t first = 1, seeds = 1000;
    int option;
    while ((option = getopt_long(argc, argv, "", options, NULL)) != -1 && option != '?') {
        if (option == 'v')
            world.is_verbose = true;
        else
            *(option == 'f' ? &first : &seeds) = strtoull(optarg, NULL, 10);
    }
    if (option == '?' || optind < argc || seeds == 0) {
        fprintf(stderr, "usage: simulation [--first SEED] [--seeds COUNT] [--verbose]\n");
        return 2;
    }
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    setvbuf(stdout, NULL, _IOLBF, 0);
    unsetenv("FERRY_NAMESPACE");
    totals = mmap(NULL, sizeof *totals, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    unsigned failures = 0;
    uint64_t done = 0;
    for (; done < seeds && failures < FAILURES_SHOWN; done++) {
        if (done && done % 5000 == 0)
            report(done);
        failures += !passes(first + done) || (done % 100 == 50 && !repeats_exactly(first + done));
    }
    report(done);
    for (enum role role = 0; role < ROLE_COUNT && done >= 100; role++)
        if (totals->successes[role] < done / 10) {
            fprintf(stderr, "the %ss hardly ever succeeded\n", role_name(role));
            failures++;
        }
    return failures != 0;
}
