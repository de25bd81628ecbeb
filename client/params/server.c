/* client/params/server.c: a server's own thread, which keeps the list of trainers, gathers their
 * collective calls and passes slices to the store.
 *
 * It serves one job. A request from outside that job is refused and changes nothing. After a
 * failure the server stays until every trainer has left, so that each hears the first cause and not
 * of the exits that follow from it. Only `is_stopping` and what `lock` guards are shared with the
 * caller. */
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "client/params/failure.h"
#include "client/params/store.h"

#define DEFAULT_THREADS_MAX 8
#define REQUESTS_PER_TURN 256

struct member {
    enum { MEMBER_EXPECTED, MEMBER_PRESENT, MEMBER_GONE } state;
    uint64_t token;
    char title[128]; /* "trainer 2 (pid 71 on node4)" */
    ferry_message *join;
    ferry_sender *lifeline;
    ferry_ticket *pulse;
    ferry_message *collective;
};

struct ferry_params_server {
    struct store store;
    char name[FERRY_PARAMS_NAME_MAX + 1];
    char *checkpoints;
    ferry_receiver *receiver;
    struct member *members; /* NULL until the first trainer joins */
    uint32_t present, gathered;
    const struct member *leaver; /* the first to leave in good order */
    int failure;
    char cause[CAUSE_BYTES];

    pid_t pid;
    pthread_t thread;
    bool has_thread;
    _Atomic bool is_stopping;
    pthread_mutex_t lock;
    pthread_cond_t ended;
    bool has_ended;
};

static void answer_with(ferry_params_server *server, ferry_message *request, int status)
{
    protocol_answer(server->store.client, request, (struct answer){.status = status},
                    server->store.stream);
}

/* End the job with ferry_last_error() as the cause, unless it has one. */
static void fail_job(ferry_params_server *server, int code)
{
    if (server->failure)
        return;
    server->failure = code == -EHOSTDOWN ? code : -EPIPE;
    snprintf(server->cause, sizeof(server->cause), "%s", ferry_last_error());
    for (uint32_t rank = 0; rank < server->store.trainers; rank++) {
        struct member *member = &server->members[rank];
        if (member->join)
            answer_with(server, member->join, server->failure);
        member->join = NULL;
    }
}

static void fail_here(ferry_params_server *server, int code)
{
    fail_job(server,
             fail(code, "parameter server '%s' failed: %s", server->name, ferry_last_error()));
}

/* ---- Members ------------------------------------------------------------------------------- */

static void dismiss(ferry_params_server *server, struct member *member)
{
    ferry_release(member->join, NULL);
    ferry_release(member->collective, NULL);
    ferry_ticket_release(member->pulse);
    ferry_sender_close(member->lifeline);
    member->join = member->collective = NULL;
    member->state = MEMBER_GONE;
    server->present--;
}

static int check_applicant(const ferry_params_server *server, const struct petition *join)
{
    const struct store *store = &server->store;
    if (join->rank >= join->trainers || join->trainers > FERRY_PARAMS_TRAINERS_MAX ||
        join->server >= join->servers || join->servers > FERRY_PARAMS_SERVERS_MAX ||
        join->count < 1 || join->count > join->servers)
        return fail(-EPROTO, "parameter server '%s' got a malformed request", server->name);
    if (server->failure || server->leaver)
        return fail(-EAGAIN, "parameter server '%s' is still ending a job%s%s", server->name,
                    server->failure ? " that failed: " : "", server->cause);
    if (!server->members)
        return 0;
    if (join->trainers != store->trainers)
        return fail(-EINVAL,
                    "trainer %u counts %u trainers, but the job on parameter server '%s' has %u: "
                    "give each job servers of its own",
                    join->rank, join->trainers, server->name, store->trainers);
    if (join->server != store->server || join->servers != store->servers)
        return fail(-EINVAL,
                    "trainer %u lists parameter server '%s' as number %u of %u, but its job has it "
                    "as %u of %u: give all trainers the same list, with each server once",
                    join->rank, server->name, join->server + 1, join->servers, store->server + 1,
                    store->servers);
    if (server->members[join->rank].state != MEMBER_EXPECTED)
        return fail(-EEXIST,
                    "parameter server '%s' already has a %s: give each trainer its own rank, and "
                    "each job servers of its own",
                    server->name, server->members[join->rank].title);
    return 0;
}

static int welcome(ferry_params_server *server, const struct petition *join, struct member *member)
{
    ferry_client *client = server->store.client;
    int64_t deadline = ferry_deadline(2); /* its owner is there, unless it has just died */
    char channel[CHANNEL_BYTES];
    protocol_lifeline(channel, join, "");
    struct answer answer = {.is_on_gpu = server->store.device != FERRY_HOST};
    ferry_message *draft = NULL;
    int rc = ferry_sender_open(client, channel, NULL, deadline, &member->lifeline);
    if (rc == 0)
        rc = protocol_draft(client, &answer, sizeof(answer), NULL, 0, NULL, 0, &draft);
    if (rc == 0)
        rc = protocol_request(member->lifeline, draft, NULL, deadline, &member->pulse);
    ferry_release(draft, NULL);
    if (rc < 0)
        ferry_sender_close(member->lifeline);
    return rc == -ETIMEDOUT ? -EAGAIN : rc;
}

static int admit(ferry_params_server *server, const struct petition *join, ferry_message *request,
                 const char *who, size_t who_bytes)
{
    int rc = check_applicant(server, join);
    if (rc < 0)
        return rc;
    struct member *members = server->members;
    if (!members && !(members = calloc(join->trainers, sizeof(*members))))
        return fail_out_of_memory();
    struct member member = {.state = MEMBER_PRESENT, .token = join->token, .join = request};
    rc = welcome(server, join, &member);
    if (rc < 0) {
        if (!server->members)
            free(members);
        return rc;
    }
    snprintf(member.title, sizeof(member.title), "trainer %u (%.*s)", join->rank,
             who_bytes < 100 ? (int)who_bytes : 100, who);
    members[join->rank] = member;
    server->members = members;
    server->present++;
    server->store.trainers = join->trainers;
    server->store.server = join->server;
    server->store.servers = join->servers;
    server->store.servers_in_pool = server->store.device == FERRY_HOST ? join->count : 1;
    return 0;
}

static int fail_for_leaver(const ferry_params_server *server, const char *key)
{
    return fail(-EPIPE,
                "%s has left the job, and others wait for it%s%.300s%s: have all trainers take "
                "the same steps",
                server->leaver->title, key ? " to push key '" : "", key ? key : "", key ? "'" : "");
}

static void see_off(ferry_params_server *server, const struct petition *leave,
                    ferry_message *request, const char *why, size_t why_bytes)
{
    struct member *member = &server->members[leave->rank];
    int length = why_bytes < CAUSE_BYTES ? (int)why_bytes : CAUSE_BYTES;
    if (leave->status == -EPIPE || leave->status == -EHOSTDOWN) {
        fail_job(server, fail(leave->status, "%.*s", length, why));
    } else if (leave->status) {
        fail_job(server, fail(-EPIPE, "%s gave up: %.*s", member->title, length, why));
    } else if (!server->failure) {
        server->leaver = server->leaver ? server->leaver : member;
        const char *key = store_drop_trainer(&server->store, leave->rank);
        if (key || server->gathered)
            fail_job(server, fail_for_leaver(server, key));
    }
    answer_with(server, request, 0);
    dismiss(server, member);
}

static void mourn(ferry_params_server *server, struct member *member)
{
    ferry_message *reply = NULL;
    int rc = ferry_await_reply(member->pulse, FERRY_NOW, &reply);
    if (rc == -ETIMEDOUT)
        return;
    ferry_release(reply, NULL);
    if (rc == -ECONNRESET)
        fail_here(server, rc);
    else
        fail_job(server,
                 fail(-EPIPE, "%s has died, or its host is lost: restart the job", member->title));
    dismiss(server, member);
}

/* Answers with -ETIMEDOUT and a clause that names them, or with 0 if it waits for nobody. */
static int name_laggards(ferry_params_server *server, const struct petition *ask)
{
    const struct share *share = ask->count ? store_find(&server->store, ask->group) : NULL;
    if (ask->count && (!share || ask->first >= share->plan.piece_count ||
                       !piece_is_here(&share->pieces[ask->first])))
        return 0;
    char names[CAUSE_BYTES / 2] = "";
    uint32_t laggards = 0;
    for (uint32_t rank = 0; rank < server->store.trainers; rank++) {
        const struct member *member = &server->members[rank];
        bool lags = share ? store_waits_for(&share->pieces[ask->first], ask->rank, rank)
                          : server->gathered && !member->collective;
        if (!lags || ++laggards > 3)
            continue;
        size_t used = strlen(names);
        if (member->state == MEMBER_EXPECTED)
            snprintf(names + used, sizeof(names) - used, "%strainer %u (which has not joined)",
                     used ? ", " : "", rank);
        else
            snprintf(names + used, sizeof(names) - used, "%s%s", used ? ", " : "", member->title);
    }
    if (laggards > 3)
        return fail(-ETIMEDOUT, "%s and %u more", names, laggards - 3);
    return laggards ? fail(-ETIMEDOUT, "%s", names) : 0;
}

/* ---- Collective calls ---------------------------------------------------------------------- */

struct collective {
    struct petition petition;
    const char *tail;
    size_t tail_bytes;
};

static struct collective collective_of(const struct member *member)
{
    struct collective call = {0};
    call.tail =
        protocol_read(member->collective, &call.petition, sizeof(call.petition), &call.tail_bytes);
    return call;
}

static bool is_same_call(const struct collective *a, const struct collective *b)
{
    if (a->petition.verb != b->petition.verb || a->petition.group != b->petition.group ||
        a->petition.generation != b->petition.generation)
        return false;
    return a->petition.verb == VERB_DECLARE ||
           (a->tail_bytes == b->tail_bytes && memcmp(a->tail, b->tail, a->tail_bytes) == 0);
}

static int declare(ferry_params_server *server, const struct collective *first)
{
    struct store *store = &server->store;
    uint32_t group = first->petition.group;
    struct plan plan;
    int rc = plan_build(&plan, first->tail, first->tail_bytes, group, store->servers);
    for (uint32_t rank = 1; rc == 0 && rank < store->trainers; rank++) {
        struct collective call = collective_of(&server->members[rank]);
        if (call.tail_bytes == first->tail_bytes &&
            memcmp(call.tail, first->tail, call.tail_bytes) == 0)
            continue;
        struct plan other;
        rc = plan_build(&other, call.tail, call.tail_bytes, group, store->servers);
        if (rc == 0)
            rc = plan_compare(&plan, &other, rank);
        plan_destroy(&other);
    }
    /* All servers see a disagreement alike. A lack of memory is this one's alone, and fatal. */
    if (rc == 0 && (rc = store_declare(store, group, &plan)) < 0) {
        fail_here(server, rc);
        rc = server->failure;
    }
    plan_destroy(&plan);
    return rc;
}

static int carry_out(ferry_params_server *server, struct answer *answer)
{
    struct collective first = collective_of(&server->members[0]);
    for (uint32_t rank = 1; rank < server->store.trainers; rank++) {
        struct collective call = collective_of(&server->members[rank]);
        if (!is_same_call(&first, &call))
            return fail(-EINVAL,
                        "trainers 0 and %u make different collective calls: have all declare, "
                        "forget, save and restore the same things in the same order",
                        rank);
    }
    char name[FERRY_PARAMS_NAME_MAX + 2];
    switch (first.petition.verb) {
    case VERB_MEET:
        return 0;
    case VERB_DECLARE:
        return declare(server, &first);
    case VERB_FORGET:
        return store_forget(&server->store, first.petition.group);
    default:
        snprintf(name, sizeof(name), "%.*s", (int)first.tail_bytes, first.tail);
        int rc =
            checkpoint_serve(&server->store, server->checkpoints, name, &first.petition, answer);
        return rc < 0 ? fail(rc, "parameter server '%s': %s", server->name, ferry_last_error()) : 0;
    }
}

static void gather(ferry_params_server *server, struct member *member, ferry_message *request)
{
    member->collective = request;
    if (++server->gathered < server->store.trainers)
        return;
    struct answer answer = {0};
    answer.status = carry_out(server, &answer);
    for (uint32_t rank = 0; rank < server->store.trainers; rank++) {
        protocol_answer(server->store.client, server->members[rank].collective, answer, NULL);
        server->members[rank].collective = NULL;
    }
    server->gathered = 0;
}

/* ---- The loop ------------------------------------------------------------------------------ */

/* The key whose round can never end, if a trainer has left and this is a synchronous push. */
static const char *doomed_key(ferry_params_server *server, const struct petition *petition)
{
    const struct share *share = server->leaver ? store_find(&server->store, petition->group) : NULL;
    if (!share || share->plan.staleness || petition->verb == VERB_PULL ||
        petition->first >= share->plan.piece_count)
        return NULL;
    return share->plan.keys[share->plan.pieces[petition->first].key].name;
}

/* Returns 0 once the request has an owner, and otherwise the error to answer it with. */
static int dispatch(ferry_params_server *server, ferry_message *request)
{
    struct petition petition;
    size_t tail_bytes;
    const char *tail = protocol_read(request, &petition, sizeof(petition), &tail_bytes);
    if (!tail || petition.version != PROTOCOL_VERSION || petition.verb < VERB_JOIN ||
        petition.verb > VERB_REDUCE)
        return fail(-EPROTO,
                    "parameter server '%s' does not understand this request: use tensorferry %s "
                    "on both sides",
                    server->name, ferry_version());
    if (petition.verb == VERB_JOIN)
        return admit(server, &petition, request, tail, tail_bytes);

    struct member *member =
        petition.rank < server->store.trainers ? &server->members[petition.rank] : NULL;
    if (!member || member->state != MEMBER_PRESENT || member->token != petition.token)
        return fail(-EPIPE, "parameter server '%s' no longer has this job", server->name);
    if (petition.verb == VERB_LEAVE) {
        see_off(server, &petition, request, tail, tail_bytes);
        return 0;
    }

    bool is_collective = petition.verb >= VERB_MEET && petition.verb < VERB_INIT;
    const char *key = petition.verb >= VERB_INIT ? doomed_key(server, &petition) : NULL;
    if (key || (is_collective && server->leaver))
        fail_job(server, fail_for_leaver(server, key));
    if (server->failure)
        return fail(server->failure, "%s", server->cause);

    if (petition.verb == VERB_ASK) {
        answer_with(server, request, name_laggards(server, &petition));
    } else if (is_collective) {
        if (member->collective)
            return fail(-EBUSY, "another thread of %s is in a collective call", member->title);
        gather(server, member, request);
    } else {
        int rc = store_take(&server->store, &petition, request);
        if (rc < 0)
            fail_here(server, rc);
    }
    return 0;
}

static void send_replies(ferry_params_server *server)
{
    int rc = work_run_owned(server->store.work);
    if (rc >= 0 && server->store.failure)
        rc = fail(server->store.failure, "%s", server->store.cause);
    if (rc < 0)
        fail_here(server, rc);
}

static int take_requests(ferry_params_server *server)
{
    for (int taken = 0; taken < REQUESTS_PER_TURN; taken++) {
        ferry_message *request;
        int rc = ferry_recv(server->receiver, FERRY_NOW, &request);
        if (rc == -ETIMEDOUT)
            break;
        if (rc == -ENOLINK || rc == -EHOSTDOWN || rc == -EPIPE)
            continue; /* the lifeline of whoever sent it will name them */
        if (rc < 0)
            return rc;
        rc = dispatch(server, request);
        if (rc < 0)
            answer_with(server, request, rc);
        send_replies(server);
    }
    return 0;
}

static int turn(ferry_params_server *server, struct agenda *agenda)
{
    int rc = agenda_reserve(agenda, 1 + server->store.trainers);
    if (rc < 0)
        return rc;
    agenda_add(agenda, FERRY_WAIT_RECV, server->receiver, NULL);
    for (uint32_t rank = 0; rank < server->store.trainers; rank++)
        if (server->members[rank].state == MEMBER_PRESENT)
            agenda_add(agenda, FERRY_WAIT_REPLY, server->members[rank].pulse,
                       &server->members[rank]);
    rc = agenda_wait(agenda, work_bell(server->store.work), FERRY_FOREVER);
    send_replies(server);
    /* Requests come first: a trainer that is gone may have said why. */
    if (rc > 0)
        rc = take_requests(server);
    for (size_t i = 1; rc == 0 && i < agenda->count; i++) {
        struct member *member = agenda->subjects[i];
        if (agenda->items[i].ready && member->state == MEMBER_PRESENT)
            mourn(server, member);
    }
    return rc;
}

static void *serve(void *argument)
{
    ferry_params_server *server = argument;
    struct store *store = &server->store;
    struct agenda agenda = {0};
    int rc = 0;
    while (rc == 0 && !server->is_stopping && (!server->members || server->present))
        rc = turn(server, &agenda);
    agenda_destroy(&agenda);
    if (rc < 0)
        fail_here(server, rc);
    else if (server->present)
        fail_job(server, fail(-EPIPE, "parameter server '%s' was stopped", server->name));

    ferry_receiver_close(server->receiver);
    server->receiver = NULL;
    for (uint32_t rank = 0; rank < store->trainers; rank++)
        if (server->members[rank].state == MEMBER_PRESENT)
            dismiss(server, &server->members[rank]);
    pthread_mutex_lock(&server->lock);
    server->has_ended = true;
    pthread_cond_broadcast(&server->ended);
    pthread_mutex_unlock(&server->lock);
    return NULL;
}

/* ---- The caller's side --------------------------------------------------------------------- */

static uint32_t default_threads(void)
{
    cpu_set_t cores;
    int count = sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : INT32_MAX;
    return count < DEFAULT_THREADS_MAX ? (uint32_t)count : DEFAULT_THREADS_MAX;
}

static int start_workers(struct store *store, uint32_t threads)
{
    if (store->device != FERRY_HOST) {
        uint64_t pool_bytes;
        int rc = ferry_pool_size(store->client, store->device, &pool_bytes);
        if (rc == 0)
            rc = accelerator_open(store->client, store->device, &store->gpu);
        if (rc < 0)
            return rc;
        store->stream = accelerator_stream(store->gpu, 0);
    }
    return work_start(store->gpu, threads ? threads : default_threads(), &store->work);
}

static int open_mailbox(ferry_params_server *server, int64_t deadline)
{
    char channel[CHANNEL_BYTES];
    snprintf(channel, sizeof(channel), "mailbox/params.%s", server->name);
    ferry_channel_options options = {.size = sizeof(options),
                                     .max_messages = FERRY_IN_FLIGHT_MAX,
                                     .prefetch = FERRY_IN_FLIGHT_MAX};
    int rc =
        ferry_receiver_open(server->store.client, channel, &options, deadline, &server->receiver);
    if (rc == -EBUSY)
        return fail(rc, "this broker has a parameter server named '%s': choose another name (%s)",
                    server->name, ferry_last_error());
    return rc;
}

int ferry_params_serve(ferry_client *client, const char *name,
                       const ferry_params_server_options *options, int64_t deadline,
                       ferry_params_server **server)
{
    ferry_params_server_options settings;
    int rc = options_read(&settings, sizeof(settings), options);
    if (rc == 0)
        rc = protocol_check_name(name, "server");
    if (rc < 0)
        return rc;
    if (!client || !server)
        return fail(-EINVAL, "ferry_params_serve() needs a client, and a place for the server");
    if (settings.threads > FERRY_PARAMS_THREADS_MAX)
        return fail(-EINVAL, "a server has at most %d threads, not %u", FERRY_PARAMS_THREADS_MAX,
                    settings.threads);
    ferry_params_server *made = calloc(1, sizeof(*made));
    if (!made)
        return fail_out_of_memory();
    made->store.client = client;
    made->store.device = settings.device;
    made->pid = getpid();
    snprintf(made->name, sizeof(made->name), "%s", name);
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->ended, NULL);

    made->checkpoints = strdup(settings.checkpoints ? settings.checkpoints : ".");
    rc = made->checkpoints ? start_workers(&made->store, settings.threads) : fail_out_of_memory();
    if (rc == 0)
        rc = open_mailbox(made, deadline);
    if (rc == 0)
        rc = thread_spawn(&made->thread, "params-server", serve, made);
    made->has_thread = rc == 0;
    if (rc < 0)
        ferry_params_server_close(made);
    else
        *server = made;
    return rc;
}

int ferry_params_server_wait(ferry_params_server *server, int64_t deadline)
{
    if (!server)
        return fail(-EINVAL, "the server is NULL");
    if (server->pid != getpid())
        return fail(-ECHILD, "this server belongs to the process that this one was forked from");
    pthread_mutex_lock(&server->lock);
    while (!server->has_ended && condition_wait(&server->ended, &server->lock, deadline))
        continue;
    bool has_ended = server->has_ended;
    pthread_mutex_unlock(&server->lock);
    if (!has_ended)
        return fail(-ETIMEDOUT, "the job on parameter server '%s' has not ended", server->name);
    return server->failure ? fail(server->failure, "%s", server->cause) : 0;
}

void ferry_params_server_close(ferry_params_server *server)
{
    if (!server || server->pid != getpid())
        return;
    if (server->has_thread) {
        server->is_stopping = true;
        eventfd_write(work_bell(server->store.work), 1);
        pthread_join(server->thread, NULL);
    }
    work_stop(server->store.work);
    store_destroy(&server->store);
    accelerator_close(server->store.gpu);
    ferry_receiver_close(server->receiver);
    pthread_cond_destroy(&server->ended);
    pthread_mutex_destroy(&server->lock);
    free(server->members);
    free(server->checkpoints);
    free(server);
}
