/* client/params/courier.c: the trainer's thread, which sends slices and takes in their results
 * while the caller computes. It never waits for a GPU or for a server, except to say goodbye.
 *
 * Gradients leave on one stream and results arrive on another, so both directions of the bus are
 * busy at once. Each follows the event that the caller's stream left on the key. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <utlist.h>

#include "client/params/accelerator.h"
#include "client/params/failure.h"
#include "client/params/trainer.h"

#define GOODBYE_SECONDS 2.0

struct courier {
    ferry_params_trainer *trainer;
    struct agenda agenda;
    size_t sent;
    /* Room for the pieces of the largest exchange so far. */
    ferry_tensor *layout, *sources;
    ferry_read_request *reads;
    size_t room;
};

void courier_ring(ferry_params_trainer *trainer)
{
    if (!trainer->is_rung)
        eventfd_write(trainer->bell, 1);
    trainer->is_rung = true;
}

void slice_make_due(struct slice *slice)
{
    if (!slice->is_due)
        ranking_add(&slice->group->trainer->due, &slice->ranked);
    slice->is_due = true;
}

void exchange_drop(struct exchange *exchange, void *stream)
{
    if (--exchange->holders)
        return;
    ferry_release(exchange->reply, stream);
    free(exchange);
}

static struct key *key_of(const ferry_params_group *group, uint32_t piece)
{
    return &group->keys[group->plan.pieces[piece].key];
}

/* A piece of the caller's memory. */
static ferry_tensor piece_of(const ferry_params_group *group, uint32_t index, struct place place)
{
    size_t skipped =
        (size_t)group->plan.pieces[index].begin * plan_element_bytes(key_of(group, index)->plan);
    return plan_tensor(&group->plan, index, place.data + skipped, place.device);
}

static int make_room(struct courier *courier, size_t pieces)
{
    if (pieces <= courier->room)
        return 0;
    free(courier->layout);
    free(courier->sources);
    free(courier->reads);
    courier->layout = calloc(pieces, sizeof(*courier->layout));
    courier->sources = calloc(pieces, sizeof(*courier->sources));
    courier->reads = calloc(pieces, sizeof(*courier->reads));
    courier->room = pieces;
    return courier->layout && courier->sources && courier->reads ? 0 : fail_out_of_memory();
}

/* ---- Losing a server ----------------------------------------------------------------------- */

static int lose(struct link *link, int rc)
{
    if (rc != -EPIPE && rc != -ENOMSG && rc != -EHOSTDOWN && rc != -ENOLINK && rc != -ECONNRESET)
        return fail(rc, "the exchange with parameter server '%s' failed: %s", link->title,
                    ferry_last_error());
    link->is_lost = true;
    if (rc == -EPIPE || rc == -ENOMSG)
        return fail(-EPIPE, "parameter server '%s' has died: restart the job", link->title);
    return fail(rc == -ENOLINK ? -EHOSTDOWN : rc, "parameter server '%s' cannot be reached: %s",
                link->title, ferry_last_error());
}

/* The job's failure, if a server has reported one or is gone. A report goes first, since it names
 * the cause and a loss may only follow from that. */
static int hear_news(ferry_params_trainer *trainer, int otherwise)
{
    char cause[CAUSE_BYTES];
    snprintf(cause, sizeof(cause), "%s", ferry_last_error());
    int loss = 0;
    for (uint32_t i = 0; i < trainer->identity.servers; i++) {
        struct link *link = &trainer->links[i];
        ferry_message *report;
        int rc = ferry_await_reply(link->join, FERRY_NOW, &report);
        if (rc == 0) {
            struct answer answer;
            rc = protocol_read_answer(report, &answer);
            ferry_release(report, NULL);
            return rc < 0 ? rc : fail(-EPROTO, "parameter server '%s' quit the job", link->title);
        }
        if (rc == -ETIMEDOUT)
            continue;
        rc = lose(link, rc);
        if (!loss)
            snprintf(cause, sizeof(cause), "%s", ferry_last_error());
        loss = loss ? loss : rc;
    }
    return fail(loss ? loss : otherwise, "%s", cause);
}

/* ---- Sending ------------------------------------------------------------------------------- */

/* What can be sent for a piece now, or 0. A pull waits for the push that came before it. */
static enum verb verb_for(const struct slice *slice, uint32_t piece, bool pushes_go)
{
    struct piece_stages stages = slice->group->stages[piece];
    if (stages.push == STAGE_STAGED && pushes_go)
        return slice->group->is_initializing ? VERB_INIT
               : stages.pull == STAGE_STAGED ? VERB_REDUCE
                                             : VERB_PUSH;
    return stages.push == STAGE_IDLE && stages.pull == STAGE_STAGED ? VERB_PULL : 0;
}

static int queue_run(struct slice *slice, enum verb verb, uint32_t first, uint32_t count)
{
    ferry_params_group *group = slice->group;
    ferry_params_trainer *trainer = group->trainer;
    struct exchange *exchange = malloc(sizeof(*exchange));
    if (!exchange)
        return fail_out_of_memory();
    *exchange = (struct exchange){.link = &trainer->links[slice->plan->server],
                                  .slice = slice,
                                  .petition = trainer->identity,
                                  .holders = 1};
    exchange->petition.verb = verb;
    exchange->petition.group = group->number;
    exchange->petition.first = first;
    exchange->petition.count = count;
    exchange->petition.tuning = group->tuning;
    for (uint32_t i = first; i < first + count; i++) {
        if (verb != VERB_PULL)
            group->stages[i].push = STAGE_SENT;
        if (verb == VERB_PULL || verb == VERB_REDUCE)
            group->stages[i].pull = STAGE_SENT;
    }
    DL_APPEND(exchange->link->unsent, exchange);
    return 0;
}

/* With the lock: make an exchange of each run of pieces that have the same to send. */
static int queue_slice(struct slice *slice)
{
    bool pushes_go = slice->must_flush || slice->staged_pushes == slice->plan->piece_count;
    if (pushes_go && slice->staged_pushes) {
        DL_DELETE(slice->group->trainer->staged, slice);
        slice->staged_pushes = 0;
    }
    slice->is_due = slice->must_flush = false;
    int rc = 0;
    uint32_t end = slice->plan->first_piece + slice->plan->piece_count;
    for (uint32_t first = slice->plan->first_piece, next; rc == 0 && first < end; first = next) {
        enum verb verb = verb_for(slice, first, pushes_go);
        for (next = first + 1; next < end && verb_for(slice, next, pushes_go) == verb;)
            next++;
        if (verb)
            rc = queue_run(slice, verb, first, next - first);
    }
    return rc;
}

static int find_staging(struct slice *slice, ferry_device device, char **staging)
{
    void **memory = &slice->staging[device != FERRY_HOST];
    int rc = *memory ? 0
                     : ferry_alloc(slice->group->trainer->client, slice->plan->bytes, device,
                                   ferry_deadline(PATIENCE_SECONDS), memory);
    *staging = *memory;
    if (rc < 0)
        return fail(rc == -ETIMEDOUT ? -ENOMEM : rc, "no room for a copy of the gradients: %s",
                    ferry_last_error());
    return 0;
}

/* Lend each gradient if it lies where its server reads, and otherwise a copy of it that does. */
static int draft_gradients(struct courier *courier, struct exchange *exchange)
{
    ferry_params_trainer *trainer = courier->trainer;
    const ferry_params_group *group = exchange->slice->group;
    const struct petition *petition = &exchange->petition;
    bool needs_fill = false;
    int rc = make_room(courier, petition->count);
    for (uint32_t i = 0; rc == 0 && i < petition->count; i++) {
        uint32_t index = petition->first + i;
        const struct key *key = key_of(group, index);
        ferry_tensor *source = &courier->sources[i], *lent = &courier->layout[i];
        *lent = *source = piece_of(group, index, key->source);
        lent->flags = FERRY_TENSOR_LEND;
        if (source->device != FERRY_HOST) {
            exchange->stream = trainer->out_stream;
            if (!exchange->link->is_on_gpu || !trainer->has_gpu_pool)
                lent->device = FERRY_HOST;
            if ((rc = accelerator_follow(trainer->gpu, exchange->stream, key->ready)) < 0)
                break;
        }
        size_t bytes = (size_t)*source->shape * plan_element_bytes(key->plan);
        if (lent->device == source->device &&
            ferry_is_lendable(trainer->client, source->data, bytes) > 0) {
            source->data = NULL;
            continue;
        }
        char *staging;
        if ((rc = find_staging(exchange->slice, lent->device, &staging)) == 0)
            lent->data = staging + group->plan.pieces[index].offset;
        needs_fill = true;
    }
    if (rc == 0)
        rc = protocol_draft(trainer->client, petition, sizeof(*petition), NULL, 0, courier->layout,
                            petition->count, &exchange->draft);
    if (rc == 0 && needs_fill)
        rc = ferry_fill(exchange->draft, courier->sources, petition->count, exchange->stream);
    return rc;
}

/* Send a link's exchanges in order, until one has to wait for room. */
static int send_unsent(struct courier *courier, struct link *link)
{
    for (struct exchange *exchange; (exchange = link->unsent);) {
        int rc = 0;
        if (!exchange->draft)
            rc = exchange->slice && exchange->petition.verb != VERB_PULL
                     ? draft_gradients(courier, exchange)
                     : protocol_draft(courier->trainer->client, &exchange->petition,
                                      sizeof(exchange->petition), exchange->tail,
                                      exchange->tail_bytes, NULL, 0, &exchange->draft);
        if (rc < 0)
            return rc == -ECONNRESET ? lose(link, rc) : rc;
        rc = protocol_request(link->sender, exchange->draft, exchange->stream, FERRY_NOW,
                              &exchange->ticket);
        if (rc == -ETIMEDOUT)
            break;
        if (rc < 0)
            return lose(link, rc);
        DL_DELETE(link->unsent, exchange);
        DL_APPEND(link->sent, exchange);
        courier->sent++;
    }
    return 0;
}

/* One slice at a time, so that an urgent one overtakes those that still wait to be copied. */
static int send_due(struct courier *courier, bool *is_ending)
{
    ferry_params_trainer *trainer = courier->trainer;
    for (;;) {
        struct link *link = NULL;
        int rc = 0;
        pthread_mutex_lock(&trainer->lock);
        *is_ending = trainer->is_ending;
        if (!*is_ending && trainer->due) {
            struct slice *slice = container_of(ranking_take(&trainer->due), struct slice, ranked);
            link = &trainer->links[slice->plan->server];
            rc = queue_slice(slice);
        } else if (!*is_ending && trainer->posted) {
            struct exchange *exchange = trainer->posted;
            link = exchange->link;
            DL_DELETE(trainer->posted, exchange);
            DL_APPEND(link->unsent, exchange);
        } else {
            trainer->is_rung = false;
        }
        pthread_mutex_unlock(&trainer->lock);
        if (!link || rc < 0)
            return rc;
        bool is_blocked = link->unsent && link->unsent->draft;
        if (!is_blocked && (rc = send_unsent(courier, link)) < 0)
            return rc;
    }
}

/* ---- Receiving ----------------------------------------------------------------------------- */

static int read_results(struct courier *courier, struct exchange *exchange, void **stream)
{
    const ferry_params_group *group = exchange->slice->group;
    const struct petition *petition = &exchange->petition;
    if (!plan_tensors_of(&group->plan, petition->first, petition->count, exchange->reply))
        return fail(-EPROTO, "parameter server '%s' sent other tensors than were asked for",
                    exchange->link->title);
    size_t count = 0;
    int rc = make_room(courier, petition->count);
    for (uint32_t i = petition->first; rc == 0 && i < petition->first + petition->count; i++) {
        const struct key *key = key_of(group, i);
        if (!key->target.data)
            continue;
        courier->reads[count++] = (ferry_read_request){.into = piece_of(group, i, key->target)};
        if (key->target.device != FERRY_HOST) {
            *stream = courier->trainer->in_stream;
            rc = accelerator_follow(courier->trainer->gpu, *stream, key->ready);
        }
    }
    if (rc == 0 && count)
        rc = ferry_read(exchange->reply, courier->reads, count, *stream, FERRY_FOREVER);
    return rc;
}

static void keep_shard(struct exchange *exchange, uint32_t index)
{
    ferry_params_group *group = exchange->slice->group;
    const struct plan_key *key = key_of(group, index)->plan;
    size_t count;
    ferry_tensor *shard = &group->shards[index];
    *shard = ferry_tensors(exchange->reply, &count)[index - exchange->petition.first];
    shard->name = key->name;
    shard->global_shape = (const int64_t *)&key->elements;
    shard->global_offset = &group->plan.pieces[index].begin;
    group->holders[index] = exchange;
    exchange->holders++;
}

/* With the lock. Returns whether a caller may be waiting for this. */
static bool finish_pieces(struct exchange *exchange)
{
    const struct petition *petition = &exchange->petition;
    ferry_params_group *group = exchange->slice->group;
    bool is_awaited = false;
    for (uint32_t i = petition->first; i < petition->first + petition->count; i++) {
        struct piece_stages *stages = &group->stages[i];
        struct key *key = key_of(group, i);
        uint32_t done = (stages->push == STAGE_SENT) + (stages->pull == STAGE_SENT);
        stages->push = STAGE_IDLE;
        if (stages->pull == STAGE_STAGED) {
            slice_make_due(exchange->slice);
        } else if (stages->pull == STAGE_SENT) {
            stages->pull = STAGE_IDLE;
            if (!key->target.data)
                keep_shard(exchange, i);
        }
        key->pending -= done;
        group->trainer->pending -= done;
        is_awaited |= key->is_awaited && !key->pending;
    }
    return is_awaited || !group->trainer->pending;
}

static void close_request(struct exchange *exchange)
{
    ferry_ticket_release(exchange->ticket);
    ferry_release(exchange->draft, exchange->stream);
}

static int take_reply(struct courier *courier, struct exchange *exchange)
{
    ferry_params_trainer *trainer = courier->trainer;
    int rc = ferry_await_reply(exchange->ticket, FERRY_NOW, &exchange->reply);
    if (rc < 0)
        return rc == -ETIMEDOUT ? 0 : lose(exchange->link, rc);
    void *stream = NULL;
    if (exchange->slice) {
        struct answer answer;
        rc = protocol_read_answer(exchange->reply, &answer);
        if (rc == 0 && exchange->petition.verb >= VERB_PULL)
            rc = read_results(courier, exchange, &stream);
        if (rc < 0)
            return rc;
    }
    DL_DELETE(exchange->link->sent, exchange);
    courier->sent--;
    close_request(exchange);

    pthread_mutex_lock(&trainer->lock);
    exchange->is_answered = true;
    bool is_awaited = !exchange->slice || finish_pieces(exchange);
    bool is_last_holder = exchange->holders == 1;
    if (!is_last_holder)
        exchange_drop(exchange, stream);
    pthread_mutex_unlock(&trainer->lock);
    if (is_awaited)
        pthread_cond_broadcast(&trainer->changed);
    if (is_last_holder)
        exchange_drop(exchange, stream);
    return 0;
}

static int take_replies(struct courier *courier)
{
    ferry_params_trainer *trainer = courier->trainer;
    struct agenda *agenda = &courier->agenda;
    int rc = agenda_reserve(agenda, courier->sent + 2 * (size_t)trainer->identity.servers);
    if (rc < 0)
        return rc;
    for (uint32_t i = 0; i < trainer->identity.servers; i++) {
        struct link *link = &trainer->links[i];
        agenda_add(agenda, FERRY_WAIT_REPLY, link->join, NULL);
        if (link->unsent)
            agenda_add(agenda, FERRY_WAIT_SEND, link->sender, link);
        for (struct exchange *exchange = link->sent; exchange; exchange = exchange->next)
            agenda_add(agenda, FERRY_WAIT_REPLY, exchange->ticket, exchange);
    }
    rc = agenda_wait(agenda, trainer->bell, FERRY_FOREVER);
    for (size_t i = 0; rc >= 0 && i < agenda->count; i++) {
        if (!agenda->items[i].ready)
            continue;
        if (!agenda->subjects[i])
            rc = fail(-EPIPE, "a parameter server has ended the job");
        else if (agenda->items[i].kind == FERRY_WAIT_SEND)
            rc = send_unsent(courier, agenda->subjects[i]);
        else
            rc = take_reply(courier, agenda->subjects[i]);
    }
    return rc < 0 ? rc : 0;
}

/* ---- Ending -------------------------------------------------------------------------------- */

static void abandon(ferry_params_trainer *trainer, struct exchange **list)
{
    struct exchange *exchange, *later;
    DL_FOREACH_SAFE (*list, exchange, later) {
        close_request(exchange);
        exchange_drop(exchange, trainer->in_stream);
    }
    *list = NULL;
}

void courier_say_goodbye(ferry_params_trainer *trainer, int status)
{
    char cause[CAUSE_BYTES];
    snprintf(cause, sizeof(cause), "%s", status ? ferry_last_error() : "");
    struct petition leave = trainer->identity;
    leave.verb = VERB_LEAVE;
    leave.status = status;
    int64_t deadline = ferry_deadline(GOODBYE_SECONDS);
    struct link *links = trainer->links, *end = links + trainer->identity.servers;
    for (struct link *link = links; link < end; link++) {
        ferry_ticket_release(link->join);
        link->join = NULL;
        ferry_message *draft;
        if (!link->welcome || link->is_lost ||
            protocol_draft(trainer->client, &leave, sizeof(leave), cause, strlen(cause), NULL, 0,
                           &draft) < 0)
            continue;
        protocol_request(link->sender, draft, NULL, deadline, &link->join);
        ferry_release(draft, NULL);
    }
    /* The lifeline is held until the server has heard, or it would take this for a death. */
    for (struct link *link = links; link < end; link++) {
        ferry_message *reply = NULL;
        while (link->join && ferry_await_reply(link->join, deadline, &reply) == -EINTR)
            continue;
        ferry_release(reply, NULL);
        ferry_ticket_release(link->join);
        ferry_release(link->welcome, NULL);
        ferry_receiver_close(link->lifeline);
        ferry_sender_close(link->sender);
    }
    ferry_set_error("%s", cause);
}

void *courier_run(void *argument)
{
    ferry_params_trainer *trainer = argument;
    struct courier courier = {.trainer = trainer};
    bool is_ending = false;
    int rc;
    do
        rc = send_due(&courier, &is_ending);
    while (rc == 0 && !is_ending && (rc = take_replies(&courier)) == 0);
    if (rc < 0)
        rc = hear_news(trainer, rc);
    char cause[CAUSE_BYTES];
    snprintf(cause, sizeof(cause), "%s", ferry_last_error());

    pthread_mutex_lock(&trainer->lock);
    if (trainer->gpu) {
        accelerator_drain(trainer->gpu, trainer->out_stream);
        accelerator_drain(trainer->gpu, trainer->in_stream);
    }
    if (rc < 0)
        memcpy(trainer->cause, cause, sizeof(cause));
    else
        rc = trainer->end_status;
    /* To a caller, -ETIMEDOUT and -EINTR would mean that waiting again may help. */
    trainer->failure = rc == 0 || rc == -ETIMEDOUT || rc == -EINTR ? -EPIPE : rc;
    abandon(trainer, &trainer->posted);
    for (uint32_t i = 0; i < trainer->identity.servers; i++) {
        abandon(trainer, &trainer->links[i].unsent);
        abandon(trainer, &trainer->links[i].sent);
    }
    ferry_set_error("%s", trainer->cause);
    pthread_cond_broadcast(&trainer->changed);
    pthread_mutex_unlock(&trainer->lock);

    courier_say_goodbye(trainer, rc);
    agenda_destroy(&courier.agenda);
    free(courier.layout);
    free(courier.sources);
    free(courier.reads);
    return NULL;
}
