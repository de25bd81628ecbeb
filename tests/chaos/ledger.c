/* tests/chaos/ledger.c: what excuses a missing job, and the audit that finds any other. */
#include "tests/chaos/cargo.h"

#define RECEIVERS_MAX 64
#define PATIENCE 30 /* seconds */

void ledger_note_break(struct ledger *ledger, unsigned one, unsigned other)
{
    ledger->mishaps[one][other]++;
    ledger->mishaps[other][one]++;
}

void ledger_note_death(struct ledger *ledger, unsigned broker)
{
    for (unsigned other = 0; other < ledger->broker_count; other++)
        ledger_note_break(ledger, broker, other);
}

bool job_is_owed(const struct ledger *ledger, const struct job *job)
{
    return job->is_sent && !job->is_done && !(ledger->habits & HABIT_PURGES) &&
           job->mishaps == ledger->mishaps[job->source][job->home];
}

static const struct job *first_owed(const struct ledger *ledger)
{
    for (const struct job *job = ledger->jobs; job < ledger->jobs + ledger->job_count; job++)
        if (job_is_owed(ledger, job))
            return job;
    return NULL;
}

/* A consumer at one home. */
struct auditor {
    struct worker worker;
    struct session session;
    ferry_receiver *receivers[RECEIVERS_MAX];
    size_t count;
};

static const char *const queues[] = {"queue/jobs", "queue/jobs.dead"};

static void auditor_arrive(struct auditor *auditor, struct ledger *ledger, unsigned home,
                           int64_t give_up)
{
    static const char *const others[] = {"topic/news", "queue/calls", "queue/calls.dead"};
    *auditor = (struct auditor){
        .worker = {.ledger = ledger, .role = ROLE_CONSUMER, .broker = home, .home = home}};
    if (!session_open(&auditor->session, &auditor->worker, PATIENCE))
        violation("the auditor cannot connect: %s", ferry_last_error());
    /* These go first, because they may hold the memory that a job needs. */
    for (size_t i = 0; i < sizeof others / sizeof *others; i++)
        ferry_delete(auditor->session.client, others[i], give_up, NULL);
}

/* A job from another host may wait for room that the jobs behind it hold, so each pass adds a
 * receiver, which gets past one more. */
static void auditor_collect(struct auditor *auditor, int64_t give_up)
{
    const ferry_channel_options options = {.size = sizeof options, .max_deliveries = 1000000};
    struct session *session = &auditor->session;
    for (int i = 0; i <= has_habit(session, HABIT_SETS_ASIDE) && auditor->count < RECEIVERS_MAX;
         i++)
        if (ferry_receiver_open(session->client, queues[i], &options, give_up,
                                &auditor->receivers[auditor->count++]) < 0)
            violation("the auditor cannot open %s: %s", queues[i], ferry_last_error());
    for (size_t i = 0; i < auditor->count; i++) {
        for (ferry_message *message; (message = cargo_take(session, auditor->receivers[i]));) {
            cargo_do_job(session, message);
            ferry_release(message, NULL);
        }
    }
}

/* Returns how many jobs were left that nobody was owed. */
static uint64_t auditor_leave(struct auditor *auditor, int64_t give_up)
{
    while (auditor->count)
        ferry_receiver_close(auditor->receivers[--auditor->count]);
    uint64_t left[2] = {0};
    for (int i = 0; i < 2; i++)
        ferry_purge(auditor->session.client, queues[i], give_up, &left[i]);
    ferry_disconnect(auditor->session.client);
    return left[0] + left[1];
}

struct audit ledger_audit(struct ledger *ledger)
{
    struct auditor auditors[LEDGER_BROKERS];
    const unsigned count = ledger->broker_count;
    int64_t give_up = ferry_deadline(PATIENCE);
    for (unsigned home = 0; home < count; home++)
        auditor_arrive(&auditors[home], ledger, home, give_up);
    const struct job *owed;
    do {
        for (unsigned home = 0; home < count; home++)
            auditor_collect(&auditors[home], give_up);
    } while ((owed = first_owed(ledger)) && ferry_deadline(0) < give_up);
    if (owed)
        violation("job %td, from %s to %s, was lost while both lived", owed - ledger->jobs,
                  ledger->names[owed->source], ledger->names[owed->home]);

    struct audit audit = {0};
    for (unsigned home = 0; home < count; home++)
        audit.purged += auditor_leave(&auditors[home], give_up);
    for (uint32_t number = 0; number < ledger->job_count; number++) {
        const struct job *job = &ledger->jobs[number];
        if (job->is_refused && job->is_done)
            violation("job %u was delivered although its send failed", number);
        if (ledger->habits & HABIT_PURGES)
            continue;
        audit.sent += job->is_sent;
        audit.lost += job->is_sent && !job->is_done;
    }
    return audit;
}
