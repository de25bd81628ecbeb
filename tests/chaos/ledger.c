/* tests/chaos/ledger.c: what excuses a missing job, and the audit that finds any other. */
#include "tests/chaos/cargo.h"

#define RECEIVERS_MAX 64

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

/* Returns how many jobs were left that nobody was owed. A job from another host may wait for room
 * that the jobs behind it hold, so each pass adds a receiver, which gets past one more. */
static uint64_t collect_jobs(struct session *session)
{
    const struct ledger *ledger = session->ledger;
    const ferry_channel_options options = {.size = sizeof options, .max_deliveries = 1000000};
    int64_t give_up = ferry_deadline(30);
    ferry_receiver *receivers[RECEIVERS_MAX];
    size_t count = 0;
    const struct job *owed;
    do {
        for (int i = 0; i <= has_habit(session, HABIT_SETS_ASIDE) && count < RECEIVERS_MAX; i++)
            if (ferry_receiver_open(session->client, queues[i], &options, give_up,
                                    &receivers[count++]) < 0)
                violation("the auditor cannot open %s: %s", queues[i], ferry_last_error());
        for (size_t i = 0; i < count; i++) {
            for (ferry_message *message; (message = cargo_take(session, receivers[i]));) {
                cargo_do_job(session, message);
                ferry_release(message, NULL);
            }
        }
        owed = first_owed(ledger, session->worker->home);
    } while (owed && ferry_deadline(0) < give_up);
    while (count)
        ferry_receiver_close(receivers[--count]);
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
