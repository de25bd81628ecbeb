/* tests/chaos/workload.h: clients that use every kind of channel at random and check all they see.
 *
 * They use only the public API, so the same code runs as real processes in the chaos test and as
 * fibers in the simulation. All of them share one ledger, which outlives any that is killed; every
 * entry is written by a single store. Only the host declares a broker dead or a link broken, and it
 * does so before the fact. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>

#include "tensorferry.h"

#define LEDGER_BROKERS 4
#define LEDGER_JOBS_MAX (1u << 20)

enum role {
    ROLE_PRODUCER,
    ROLE_CONSUMER,
    ROLE_REQUESTER,
    ROLE_SERVER,
    ROLE_PUBLISHER,
    ROLE_SUBSCRIBER,
    ROLE_JANITOR,
    ROLE_COUNT
};

/* Each run has only some of these, since one may hide what another would show. */
enum habit {
    HABIT_PURGES = 1, /* and deletes, which excuse a missing job and a version out of order */
    HABIT_SETS_ASIDE = 2,
    HABIT_FINISHES = 4,
    HABIT_CALLS_A_QUEUE = 8, /* rather than a mailbox */
    HABIT_BOUNDS_BYTES = 16,
    HABIT_LONG_METADATA = 32,
    HABIT_RANKS = 64, /* the parts of a version come from different publishers */
    HABITS_ALL = 127
};

/* One message to a queue. */
struct job {
    uint8_t source, home;
    _Atomic bool is_sent, is_accepted, is_refused, is_done;
    uint32_t mishaps; /* between its source and its home, before its sender was opened */
};

struct ledger {
    /* Constant while workers run. */
    unsigned broker_count;
    const char *sockets[LEDGER_BROKERS], *names[LEDGER_BROKERS];
    uint64_t tensor_bytes_max;
    void *stream;         /* on which some sends and releases wait, if it is not NULL */
    bool may_lack_memory; /* a pool may fail to grow */
    unsigned habits;
    int64_t spin_ns;
    int64_t timeout_ns;  /* the longest that a call is given */
    int64_t lateness_ns; /* how long after its deadline it may return */

    _Atomic bool is_over, has_refused_a_dial;
    /* The times that a link between two brokers was broken, a death of either included. */
    _Atomic uint32_t mishaps[LEDGER_BROKERS][LEDGER_BROKERS];
    _Atomic uint64_t last_version, last_stream;

    /* Totals. */
    _Atomic uint64_t successes[ROLE_COUNT], bytes_checked, calls;
    _Atomic int64_t worst_lateness_ns;

    _Atomic uint32_t job_count;
    struct job jobs[LEDGER_JOBS_MAX];
};

struct worker {
    struct ledger *ledger;
    enum role role;
    unsigned broker, home;
    uint64_t random;
    _Atomic uint32_t pauses; /* raised by the host before it stops the worker, and after */
};

struct audit {
    uint64_t sent;
    uint64_t lost;   /* sent and never done, with a mishap to show for it */
    uint64_t purged; /* by the audit, which waits only for the jobs that are owed */
};

/** A number below `bound`, from the generator `state`. */
static inline uint64_t random_below(uint64_t *state, uint64_t bound)
{
    uint64_t value = *state += UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return (value ^ value >> 31) % bound;
}

/** Each habit has one chance in four. */
static inline unsigned habits_at_random(uint64_t *state)
{
    uint64_t some = random_below(state, HABITS_ALL + 1);
    return (unsigned)(some & random_below(state, HABITS_ALL + 1));
}

const char *role_name(enum role role);

/** Play a role until the ledger is over, connecting anew whenever the broker dies. */
void worker_run(struct worker *worker);

/** Once all workers have ended and every broker runs: consume what is left in the queues, check
 * that no job is missing without a cause, and delete the other channels. Then no memory should be
 * in use.
 */
struct audit ledger_audit(struct ledger *ledger);

/** Whether a job was sent, is not done, and has no excuse. */
bool job_is_owed(const struct ledger *ledger, const struct job *job);

void ledger_note_break(struct ledger *ledger, unsigned one, unsigned other);
void ledger_note_death(struct ledger *ledger, unsigned broker);

/* Supplied by the host. */
_Noreturn void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));
void host_sleep(int64_t nanoseconds);
/** The worker is about to make a call that may wait, or that call has returned `status`. */
void host_call_begins(void);
void host_call_ended(const char *call, int status);
