/* tests/chaos/workload.c: the roles.
 *
 * Each role opens one port, uses it for a while and leaves, so that opening and closing meet every
 * fault too. Every broker is home to one channel of each kind. */
#include "tests/chaos/workload.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/chaos/cargo.h"

#define REQUESTS_MAX 4

const char *role_name(enum role role)
{
    static const char *const names[] = {"producer",  "consumer",   "requester", "server",
                                        "publisher", "subscriber", "janitor"};
    return names[role];
}

/* A port's life is over when its broker has died, and otherwise now and then. */
static bool carries_on(struct session *session)
{
    return !session->is_lost && !session->farewell && !session->ledger->is_over &&
           pick(session, 60);
}

static void succeed(struct session *session)
{
    session->ledger->successes[session->worker->role]++;
}

static ferry_channel_options with_bounds(struct session *session, ferry_channel_options options)
{
    options.size = sizeof options;
    if (has_habit(session, HABIT_BOUNDS_BYTES))
        options.max_bytes = session->ledger->tensor_bytes_max << pick(session, 4);
    options.max_deliveries =
        has_habit(session, HABIT_SETS_ASIDE) ? 1 + (uint32_t)pick(session, 3) : 1000000;
    return options;
}

/* Now and then a port is closed with business unfinished. */
static void perhaps_close(struct session *session, ferry_receiver **receiver)
{
    if (pick(session, 40) == 0) {
        ferry_receiver_close(*receiver);
        *receiver = NULL;
    }
}

static ferry_sender *open_sender(struct session *session, const char *channel,
                                 ferry_channel_options options)
{
    ferry_sender *sender;
    options = with_bounds(session, options);
    int status = timed(
        session, ferry_sender_open(session->client, channel, &options, session->deadline, &sender));
    return status == 0 ? sender : NULL;
}

static ferry_receiver *open_receiver(struct session *session, const char *channel,
                                     ferry_channel_options options)
{
    ferry_receiver *receiver;
    options = with_bounds(session, options);
    options.prefetch = pick(session, 2) ? 0 : (uint32_t)pick(session, 5);
    options.flags |= pick(session, 5) ? 0 : FERRY_LAZY;
    int status = timed(session, ferry_receiver_open(session->client, channel, &options,
                                                    session->deadline, &receiver));
    return status == 0 ? receiver : NULL;
}

/* Send a draft as a gift, as a loan that is overwritten as soon as it is back, or as neither, and
 * release it. `sent` is set at once, because a death may follow. */
static int dispatch(struct session *session, ferry_sender *sender, ferry_message *draft,
                    ferry_send_options options, ferry_ticket **ticket, _Atomic bool *sent)
{
    enum { GIFT, LOAN } manner = pick(session, 4);
    options.size = sizeof options;
    options.flags |= manner == GIFT ? FERRY_SEND_GIFT : 0;
    void *stream = some_stream(session);
    int status =
        timed(session, ferry_post(sender, draft, &options, stream, session->deadline, ticket));
    if (status == 0 && sent)
        *sent = true;
    if (status == 0 && manner == GIFT)
        return 0;
    /* Only a job may be done twice. */
    if (status == 0 && session->worker->role == ROLE_PRODUCER && pick(session, 8) == 0)
        timed(session, ferry_send(sender, draft, stream, session->deadline));
    if (status < 0 ||
        (manner == LOAN && timed(session, ferry_reclaim(draft, session->deadline)) == 0))
        cargo_overwrite(session, draft);
    ferry_release(draft, NULL);
    return status;
}

/* ---- Queues: every job that was sent is done ----------------------------------------------- */

static ferry_channel_options queue_options(struct session *session)
{
    return (ferry_channel_options){.max_messages = 2u << pick(session, 5)};
}

static void produce(struct session *session, const char *channel, uint32_t mishaps)
{
    struct ledger *ledger = session->ledger;
    ferry_sender *sender = open_sender(session, channel, queue_options(session));
    while (sender && carries_on(session)) {
        uint32_t number = ledger->job_count++;
        if (number >= LEDGER_JOBS_MAX)
            violation("the ledger is full");
        struct job *job = &ledger->jobs[number];
        job->source = (uint8_t)session->worker->broker;
        job->home = (uint8_t)session->worker->home;
        job->mishaps = mishaps;
        ferry_message *draft = cargo_draft(session, 0, number);
        if (!draft)
            continue;
        /* A send that still waits for the GPU dies with its process. */
        _Atomic bool *sent = !ledger->stream ? &job->is_sent : NULL;
        ferry_ticket *ticket = NULL;
        if (dispatch(session, sender, draft, (ferry_send_options){0},
                     pick(session, 8) ? NULL : &ticket, sent) < 0) {
            job->is_refused = true;
            continue;
        }
        succeed(session);
        if (pick(session, 3) == 0 && timed(session, ferry_flush(sender, session->deadline)) == 0) {
            job->is_sent = true;
            job->is_accepted = mishaps == ledger->mishaps[job->source][job->home];
        }
        if (ticket && timed(session, ferry_await_readers(ticket, 1, session->deadline)) == 0 &&
            !job->is_done)
            violation("job %u was acknowledged, but nobody did it", number);
        ferry_ticket_release(ticket);
        if (has_habit(session, HABIT_FINISHES) && pick(session, 8) == 0) {
            timed(session, ferry_finish(sender, session->deadline));
            break;
        }
    }
    ferry_sender_close(sender);
}

static void check_end(struct session *session, uint32_t earlier_jobs)
{
    const struct ledger *ledger = session->ledger;
    for (uint32_t i = 0; i < earlier_jobs && !has_habit(session, HABIT_SETS_ASIDE); i++)
        if (ledger->jobs[i].home == session->worker->home && job_is_owed(ledger, &ledger->jobs[i]))
            violation("the queue has ended without job %u", i);
    if (!has_habit(session, HABIT_FINISHES))
        violation("the queue has ended, although nobody finished");
}

static void consume(struct session *session, const char *channel)
{
    uint32_t earlier_jobs = session->ledger->job_count;
    ferry_receiver *receiver = open_receiver(session, channel, queue_options(session));
    while (receiver && carries_on(session)) {
        ferry_message *message = cargo_take(session, receiver);
        if (!message)
            continue;
        perhaps_close(session, &receiver);
        enum { ABANDON, REQUEUE } manner = pick(session, 10);
        if (manner == REQUEUE)
            timed(session, ferry_settle(message, FERRY_REQUEUE));
        else if (manner != ABANDON && cargo_do_job(session, message) == 0)
            succeed(session);
        cargo_finish(session, message);
    }
    if (session->farewell == ENODATA)
        check_end(session, earlier_jobs);
    ferry_receiver_close(receiver);
}

/* ---- Calls: each reply finds its request, and a mailbox keeps their order ------------------ */

static void request(struct session *session, const char *channel)
{
    ferry_sender *sender = open_sender(session, channel, (ferry_channel_options){0});
    uint64_t stream = ++session->ledger->last_stream, sent = 0;
    while (sender && carries_on(session)) {
        ferry_ticket *tickets[REQUESTS_MAX];
        size_t count = 0;
        for (uint64_t left = 1 + pick(session, REQUESTS_MAX); left; left--) {
            ferry_message *draft = cargo_draft(session, stream, sent);
            if (!draft ||
                dispatch(session, sender, draft, (ferry_send_options){.flags = FERRY_SEND_REQUEST},
                         &tickets[count], NULL) < 0)
                break;
            count++;
            sent++;
        }
        if (pick(session, 20) == 0) {
            ferry_sender_close(sender);
            sender = NULL;
        }
        for (size_t i = 1; i <= count; i++) {
            ferry_message *reply;
            int status =
                timed(session, ferry_await_reply(tickets[count - i], session->deadline, &reply));
            ferry_ticket_release(tickets[count - i]);
            if (status < 0)
                continue;
            struct label label = cargo_label(reply, 0);
            if (label.stream != stream || label.number != sent - i)
                violation("request %" PRIu64 " got the reply to %" PRIu64, sent - i, label.number);
            cargo_check(session, reply);
            cargo_finish(session, reply);
            succeed(session);
        }
    }
    ferry_sender_close(sender);
}

static void serve(struct session *session, const char *channel)
{
    ferry_channel_options options = {.max_messages = 2u << pick(session, 4)};
    ferry_receiver *receiver = open_receiver(session, channel, options);
    struct label latest[16] = {0};
    while (receiver && carries_on(session)) {
        ferry_message *message = cargo_take(session, receiver);
        if (!message)
            continue;
        struct label label = cargo_label(message, 0), *before = &latest[label.stream % 16];
        if (label.stream == before->stream && !has_habit(session, HABIT_CALLS_A_QUEUE) &&
            (label.number <= before->number ||
             (label.number > before->number + 1 && cargo_is_gapless(session))))
            violation("request %" PRIu64 " came after %" PRIu64, label.number, before->number);
        *before = label;
        perhaps_close(session, &receiver);
        ferry_message *reply =
            pick(session, 10) ? cargo_draft(session, label.stream, label.number) : NULL;
        void *stream = some_stream(session);
        if (reply && timed(session, ferry_reply(message, reply, stream, session->deadline)) == 0)
            succeed(session);
        ferry_release(reply, NULL);
        cargo_finish(session, message);
    }
    ferry_receiver_close(receiver);
}

/* ---- Topics: versions are whole, and only go forward --------------------------------------- */

static void publish(struct session *session, const char *channel)
{
    ferry_channel_options options = {.retain = pick(session, 4) ? 1 + !pick(session, 4)
                                                                : FERRY_RETAIN_NONE};
    ferry_sender *sender = open_sender(session, channel, options);
    while (sender && carries_on(session)) {
        uint64_t turn = ++session->ledger->last_version;
        ferry_send_options send = {
            .flags = FERRY_SEND_NUMBERED, .version = turn, .parts = 1 + (uint32_t)pick(session, 3)};
        uint32_t end = send.parts;
        if (has_habit(session, HABIT_RANKS)) {
            send.version = turn / 2;
            send.parts = 2;
            send.part = turn % 2;
            end = send.part + 1;
        }
        for (; send.part < end; send.part++) {
            ferry_message *draft = cargo_draft(session, send.part, send.version);
            if (!draft || dispatch(session, sender, draft, send, NULL, NULL) < 0)
                break;
        }
        if (send.part == end)
            succeed(session);
        host_sleep((int64_t)pick(session, session->ledger->timeout_ns / 20));
    }
    ferry_sender_close(sender);
}

static void subscribe(struct session *session, const char *channel, uint32_t mishaps)
{
    const struct worker *worker = session->worker;
    ferry_channel_options options = {.flags = pick(session, 3) ? 0 : FERRY_ALL_VERSIONS};
    ferry_receiver *receiver = open_receiver(session, channel, options);
    uint64_t newest = 0;
    while (receiver && carries_on(session)) {
        ferry_message *message = cargo_take(session, receiver);
        if (!message)
            continue;
        ferry_message_info info = {.size = sizeof info};
        ferry_describe(message, &info);
        for (uint32_t part = 0; part < info.parts; part++) {
            struct label label = cargo_label(message, part);
            if (label.stream != part || label.number != info.version)
                violation("version %" PRIu64 " has a part of %" PRIu64, info.version, label.number);
        }
        if (info.version <= newest && !has_habit(session, HABIT_PURGES) &&
            mishaps == session->ledger->mishaps[worker->broker][worker->home])
            violation("version %" PRIu64 " came after %" PRIu64, info.version, newest);
        newest = info.version;
        succeed(session);
        cargo_finish(session, message);
    }
    ferry_receiver_close(receiver);
}

/* ---- The janitor looks at any channel, and may empty it ------------------------------------- */

static void tend(struct session *session, const char *channel)
{
    enum { PURGE, DELETE, PING } chore = pick(session, 8);
    ferry_client *client = session->client;
    if (chore == PING) {
        const char *home = session->ledger->names[session->worker->home];
        timed(session, ferry_ping(client, home, session->deadline));
    } else if (chore == PURGE && has_habit(session, HABIT_PURGES)) {
        timed(session, ferry_purge(client, channel, session->deadline, NULL));
    } else if (chore == DELETE && has_habit(session, HABIT_PURGES)) {
        timed(session, ferry_delete(client, channel, session->deadline, NULL));
    } else {
        ferry_receiver *inspector =
            open_receiver(session, channel, (ferry_channel_options){.flags = FERRY_INSPECT});
        while (inspector && carries_on(session)) {
            ferry_message *message = cargo_take(session, inspector);
            if (message) {
                succeed(session);
                cargo_finish(session, message);
            }
        }
        ferry_receiver_close(inspector);
    }
}

/* ---- Lives --------------------------------------------------------------------------------- */

static void play(struct session *session)
{
    const char *calls = has_habit(session, HABIT_CALLS_A_QUEUE) ? "queue/calls" : "mailbox/calls";
    const char *channels[] = {"queue/jobs", calls, "topic/news", "queue/jobs.dead"};
    const struct worker *worker = session->worker;
    uint32_t mishaps = session->ledger->mishaps[worker->broker][worker->home];
    char channel[64];
    snprintf(channel, sizeof channel, "%s@%s",
             channels[worker->role == ROLE_JANITOR ? pick(session, 4) : worker->role / 2],
             session->ledger->names[worker->home]);
    session->farewell = 0;
    session->has_dropped = false;
    switch (worker->role) {
    case ROLE_PRODUCER:
        produce(session, channel, mishaps);
        break;
    case ROLE_CONSUMER:
        consume(session, channel);
        break;
    case ROLE_REQUESTER:
        request(session, channel);
        break;
    case ROLE_SERVER:
        serve(session, channel);
        break;
    case ROLE_PUBLISHER:
        publish(session, channel);
        break;
    case ROLE_SUBSCRIBER:
        subscribe(session, channel, mishaps);
        break;
    default:
        tend(session, channel);
    }
}

void worker_run(struct worker *worker)
{
    struct ledger *ledger = worker->ledger;
    while (!ledger->is_over) {
        struct session session;
        if (session_open(&session, worker, 1)) {
            do {
                play(&session);
                host_sleep((int64_t)pick(&session, ledger->timeout_ns / 10));
            } while (!session.is_lost && !ledger->is_over && pick(&session, 3));
            /* Views outlast their client, and its broker. */
            ferry_disconnect(session.client);
            cargo_release_held(&session);
        }
        host_sleep(ledger->timeout_ns / 10);
    }
}
