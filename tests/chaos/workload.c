/* tests/chaos/workload.c: the roles, and the audit of their ledger.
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
    static const char *const names[] = {"producer", "consumer",  "requester",
                                        "server",   "publisher", "subscriber"};
    return names[role];
}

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

/* A port's life is over when its broker has died, and otherwise now and then. */
static bool carries_on(struct session *session)
{
    return !session->is_lost && !session->ledger->is_over && pick(session, 60);
}

static void succeed(struct session *session)
{
    session->ledger->successes[session->worker->role]++;
}

static ferry_sender *open_sender(struct session *session, const char *channel,
                                 ferry_channel_options options)
{
    ferry_sender *sender;
    options.size = sizeof options;
    int status = timed(
        session, ferry_sender_open(session->client, channel, &options, session->deadline, &sender));
    return status == 0 ? sender : NULL;
}

static ferry_receiver *open_receiver(struct session *session, const char *channel,
                                     ferry_channel_options options)
{
    ferry_receiver *receiver;
    options.size = sizeof options;
    options.prefetch = pick(session, 2) ? 0 : (uint32_t)pick(session, 5);
    options.flags |= pick(session, 5) ? 0 : FERRY_LAZY;
    int status = timed(session, ferry_receiver_open(session->client, channel, &options,
                                                    session->deadline, &receiver));
    return status == 0 ? receiver : NULL;
}

/* The next message, checked; or NULL. */
static ferry_message *take(struct session *session, ferry_receiver *receiver)
{
    ferry_wait_item item = {.handle = receiver, .kind = FERRY_WAIT_RECV};
    if (pick(session, 4) == 0)
        timed(session, ferry_wait(&item, 1, session->deadline));
    ferry_message *message;
    if (timed(session, ferry_recv(receiver, session->deadline, &message)) < 0) {
        cargo_release_held(session);
        return NULL;
    }
    if (cargo_check(session, message))
        return message;
    ferry_release(message, NULL);
    return NULL;
}

/* Send a draft as a gift, as a loan that is overwritten as soon as it is back, or as neither, and
 * release it. `sent` is set at once, because a death may follow. */
static int dispatch(struct session *session, ferry_sender *sender, ferry_message *draft,
                    ferry_send_options options, ferry_ticket **ticket, _Atomic bool *sent)
{
    enum { GIFT, LOAN } manner = pick(session, 4);
    options.size = sizeof options;
    options.flags |= manner == GIFT ? FERRY_SEND_GIFT : 0;
    int status =
        timed(session, ferry_post(sender, draft, &options, NULL, session->deadline, ticket));
    if (status == 0 && sent)
        *sent = true;
    if (status == 0 && manner == GIFT)
        return 0;
    if (status < 0 ||
        (manner == LOAN && timed(session, ferry_reclaim(draft, session->deadline)) == 0))
        cargo_overwrite(session, draft);
    ferry_release(draft, NULL);
    return status;
}

/* ---- Queues: every job that was sent is done ----------------------------------------------- */

static ferry_channel_options queue_options(struct session *session)
{
    return (ferry_channel_options){.max_messages = 2u << pick(session, 5),
                                   .max_deliveries = 1000000};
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
        _Atomic bool *sent = ledger->device == FERRY_HOST ? &job->is_sent : NULL;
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
    }
    ferry_sender_close(sender);
}

static void do_job(struct session *session, ferry_message *message)
{
    uint64_t number = cargo_label(message, 0).number;
    if (number >= session->ledger->job_count)
        violation("there is no job %" PRIu64, number);
    session->ledger->jobs[number].is_done = true;
    if (timed(session, ferry_settle(message, FERRY_ACKNOWLEDGE)) == 0)
        succeed(session);
}

static void consume(struct session *session, const char *channel)
{
    ferry_receiver *receiver = open_receiver(session, channel, queue_options(session));
    while (receiver && carries_on(session)) {
        ferry_message *message = take(session, receiver);
        if (!message)
            continue;
        enum { ABANDON, REQUEUE } manner = pick(session, 10);
        if (manner == REQUEUE)
            timed(session, ferry_settle(message, FERRY_REQUEUE));
        else if (manner != ABANDON)
            do_job(session, message);
        cargo_finish(session, message);
    }
    ferry_receiver_close(receiver);
}

/* ---- Mailboxes: streams keep their order, and each reply finds its request ----------------- */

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
        ferry_message *message = take(session, receiver);
        if (!message)
            continue;
        struct label label = cargo_label(message, 0), *before = &latest[label.stream % 16];
        if (label.stream == before->stream && label.number <= before->number)
            violation("request %" PRIu64 " came after %" PRIu64, label.number, before->number);
        *before = label;
        ferry_message *reply =
            pick(session, 10) ? cargo_draft(session, label.stream, label.number) : NULL;
        if (reply && timed(session, ferry_reply(message, reply, NULL, session->deadline)) == 0)
            succeed(session);
        ferry_release(reply, NULL);
        cargo_finish(session, message);
    }
    ferry_receiver_close(receiver);
}

/* ---- Topics: versions are whole, and only go forward --------------------------------------- */

static void publish(struct session *session, const char *channel)
{
    ferry_channel_options options = {.retain = pick(session, 4) ? 1 : FERRY_RETAIN_NONE};
    ferry_sender *sender = open_sender(session, channel, options);
    while (sender && carries_on(session)) {
        ferry_send_options send = {.flags = FERRY_SEND_NUMBERED,
                                   .version = ++session->ledger->last_version,
                                   .parts = 1 + (uint32_t)pick(session, 3)};
        for (; send.part < send.parts; send.part++) {
            ferry_message *draft = cargo_draft(session, send.part, send.version);
            if (!draft || dispatch(session, sender, draft, send, NULL, NULL) < 0)
                break;
        }
        if (send.part == send.parts)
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
        ferry_message *message = take(session, receiver);
        if (!message)
            continue;
        ferry_message_info info = {.size = sizeof info};
        ferry_describe(message, &info);
        for (uint32_t part = 0; part < info.parts; part++) {
            struct label label = cargo_label(message, part);
            if (label.stream != part || label.number != info.version)
                violation("version %" PRIu64 " has a part of %" PRIu64, info.version, label.number);
        }
        if (info.version <= newest &&
            mishaps == session->ledger->mishaps[worker->broker][worker->home])
            violation("version %" PRIu64 " came after %" PRIu64, info.version, newest);
        newest = info.version;
        succeed(session);
        cargo_finish(session, message);
    }
    ferry_receiver_close(receiver);
}

/* ---- Lives --------------------------------------------------------------------------------- */

static bool session_open(struct session *session, struct worker *worker)
{
    *session = (struct session){.worker = worker, .ledger = worker->ledger};
    ferry_options options = {.size = sizeof options,
                             .socket = worker->ledger->sockets[worker->broker],
                             .name = role_name(worker->role),
                             .spin_ns = worker->ledger->spin_ns};
    return ferry_connect(&options, ferry_deadline(1), &session->client) == 0;
}

static void play(struct session *session)
{
    static const char *const kinds[] = {"queue", "mailbox", "topic"};
    const struct worker *worker = session->worker;
    uint32_t mishaps = session->ledger->mishaps[worker->broker][worker->home];
    char channel[64];
    snprintf(channel, sizeof channel, "%s/chaos@%s", kinds[worker->role / 2],
             session->ledger->names[worker->home]);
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
    default:
        subscribe(session, channel, mishaps);
    }
}

void worker_run(struct worker *worker)
{
    struct ledger *ledger = worker->ledger;
    while (!ledger->is_over) {
        struct session session;
        if (session_open(&session, worker)) {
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

/* ---- The audit ----------------------------------------------------------------------------- */

static bool is_owed(const struct ledger *ledger, const struct job *job)
{
    return job->is_sent && !job->is_done && job->mishaps == ledger->mishaps[job->source][job->home];
}

static void drain(struct ledger *ledger, unsigned home, int64_t give_up)
{
    struct worker auditor = {.ledger = ledger, .role = ROLE_CONSUMER, .broker = home, .home = home};
    struct session session;
    if (!session_open(&session, &auditor))
        violation("the auditor cannot connect: %s", ferry_last_error());
    ferry_receiver *receiver;
    ferry_channel_options options = {.size = sizeof options, .max_deliveries = 1000000};
    if (ferry_receiver_open(session.client, "queue/chaos", &options, give_up, &receiver) < 0)
        violation("the auditor cannot open the queue: %s", ferry_last_error());

    for (uint32_t next = 0;;) {
        ferry_message *message = take(&session, receiver);
        if (message) {
            do_job(&session, message);
            ferry_release(message, NULL);
            continue;
        }
        while (next < ledger->job_count &&
               !(ledger->jobs[next].home == home && is_owed(ledger, &ledger->jobs[next])))
            next++;
        if (next == ledger->job_count)
            break;
        if (ferry_deadline(0) > give_up)
            violation("job %u, from %s to %s, was lost while both lived", next,
                      ledger->names[ledger->jobs[next].source], ledger->names[home]);
    }
    ferry_delete(session.client, "topic/chaos", give_up, NULL);
    ferry_disconnect(session.client);
}

struct audit ledger_audit(struct ledger *ledger)
{
    for (unsigned home = 0; home < ledger->broker_count; home++)
        drain(ledger, home, ferry_deadline(30));
    struct audit audit = {0};
    for (uint32_t number = 0; number < ledger->job_count; number++) {
        const struct job *job = &ledger->jobs[number];
        if (job->is_refused && job->is_done)
            violation("job %u was delivered although its send failed", number);
        audit.sent += job->is_sent;
        audit.done += job->is_done;
        audit.lost += job->is_sent && !job->is_done;
    }
    return audit;
}
