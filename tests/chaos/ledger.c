/* tests/chaos/ledger.c: what excuses a missing job, and the audit that finds any other. */
#include "tests/chaos/cargo.h"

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

static const struct job *first_owed(const struct ledger *ledger, unsigned home)
{
    for (const struct job *job = ledger->jobs; job < ledger->jobs + ledger->job_count; job++)
        if (job->home == home && job_is_owed(ledger, job))
            return job;
    return NULL;
}

static const char *const queues[] = {"queue/jobs", "queue/jobs.dead"};

static void drain(struct session *session, const char *queue, int64_t give_up)
{
    ferry_receiver *receiver;
    ferry_channel_options options = {.size = sizeof options, .max_deliveries = 1000000};
    if (ferry_receiver_open(session->client, queue, &options, give_up, &receiver) < 0)
        violation("the auditor cannot open %s: %s", queue, ferry_last_error());
    for (ferry_message *message; (message = cargo_take(session, receiver));) {
        cargo_do_job(session, message);
        ferry_release(message, NULL);
    }
    ferry_receiver_close(receiver);
}

/* Returns how many jobs were left that nobody was owed. */
static uint64_t collect_jobs(struct session *session)
{
    const struct ledger *ledger = session->ledger;
    int64_t give_up = ferry_deadline(30);
    const struct job *owed;
    do {
        drain(session, queues[0], give_up);
        if (has_habit(session, HABIT_SETS_ASIDE))
            drain(session, queues[1], give_up);
        owed = first_owed(ledger, session->worker->home);
    } while (owed && ferry_deadline(0) < give_up);
    if (owed)
        violation("job %td, from %s to %s, was lost while both lived", owed - ledger->jobs,
                  ledger->names[owed->source], ledger->names[owed->home]);
    uint64_t left[2] = {0};
    for (int i = 0; i < 2; i++)
        ferry_purge(session->client, queues[i], give_up, &left[i]);
    return left[0] + left[1];
}

struct audit ledger_audit(struct ledger *ledger)
{
    static const char *const others[] = {"topic/news", "queue/calls", "queue/calls.dead"};
    struct worker auditors[LEDGER_BROKERS];
    struct session sessions[LEDGER_BROKERS];
    /* These go first, because they may hold the memory that a job needs. */
    for (unsigned home = 0; home < ledger->broker_count; home++) {
        auditors[home] =
            (struct worker){.ledger = ledger, .role = ROLE_CONSUMER, .broker = home, .home = home};
        if (!session_open(&sessions[home], &auditors[home], 30))
            violation("the auditor cannot connect: %s", ferry_last_error());
        for (size_t i = 0; i < sizeof others / sizeof *others; i++)
            ferry_delete(sessions[home].client, others[i], ferry_deadline(30), NULL);
    }
    struct audit audit = {0};
    for (unsigned home = 0; home < ledger->broker_count; home++) {
        audit.purged += collect_jobs(&sessions[home]);
        ferry_disconnect(sessions[home].client);
    }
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
