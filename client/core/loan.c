/* client/core/loan.c: messages that have been sent, until they come back, and their replies. */
#include <stdlib.h>
#include <sys/eventfd.h>

#include "client/core/port.h"
#include "client/gpu/gpu.h"

/* Reaping touches the reader's cache lines, so it is done for several messages at once. */
#define REAP_EVERY 16
#define REAP_BYTES (256 << 10)
#define TIME_EVERY 16

/* ---- Tickets. All locked. ---- */

static void ticket_free_if_over(ferry_ticket *ticket)
{
    struct endpoint *endpoint = ticket->endpoint;
    bool awaits_reply =
        ticket->is_request && ticket->outcome == OUTCOME_REPLIED && ticket->reply == REPLY_NONE;
    if (ticket->has_slot && !ticket->loan && !awaits_reply) {
        ticket->has_slot = false;
        ring_recycle(&endpoint->writer, token_slot(ticket->token));
        if (!endpoint->writer.in_flight)
            list_remove(&endpoint->lender);
    }
    if (!ticket->has_slot && !ticket->is_held) {
        endpoint->references--;
        list_append(endpoint->port->client->spare_tickets.next, &ticket->node);
    }
}

static void end_loan(ferry_ticket *ticket)
{
    ferry_message *draft = ticket->loan;
    if (!draft)
        return;
    ticket->loan = NULL;
    list_remove(&ticket->node);
    message_loan_ended(draft);
}

static void read_verdict(ferry_ticket *ticket, bool is_dropped)
{
    struct slot *slot = &ticket->endpoint->writer.ring->slots[token_slot(ticket->token)];
    uint32_t verdict = slot->verdict, readers = slot->readers;
    if (ticket->outcome == OUTCOME_NONE)
        ticket->outcome = verdict & OUTCOME_MASK;
    if (ticket->outcome == OUTCOME_NONE && is_dropped)
        ticket->outcome = OUTCOME_DEAD_END;
    bool is_acknowledged =
        ticket->outcome == OUTCOME_ACKNOWLEDGED || ticket->outcome == OUTCOME_REPLIED;
    ticket->was_abandoned = verdict & VERDICT_ABANDONED;
    ticket->readers = readers ? readers : is_acknowledged;
    if (verdict & VERDICT_RELEASED || is_dropped)
        end_loan(ticket);
    ticket_free_if_over(ticket);
}

static void collect_replies(struct endpoint *endpoint)
{
    while (ring_has_next(&endpoint->reader)) {
        struct slot_body body;
        uint64_t token;
        int code = ring_take(&endpoint->reader, &body, &token);
        if (code == -EPROTO)
            return;
        ferry_ticket *ticket = ring_record(&endpoint->writer, token_slot(body.number));
        if (ticket && (ticket->token != body.number || ticket->reply != REPLY_NONE))
            ticket = NULL;
        if (!ticket || !ticket->is_held || code)
            endpoint_judge(endpoint, token, OUTCOME_ACKNOWLEDGED | VERDICT_RELEASED);
        if (!ticket)
            continue;
        ticket->reply = ticket->is_held && !code ? REPLY_ARRIVED : REPLY_NEVER;
        ticket->reply_slot = body;
        ticket->reply_token = token;
        ticket_free_if_over(ticket);
    }
}

/* The other end of a direct lane has closed or gone, and gives no verdict on what it has left. */
static void sweep(struct endpoint *endpoint, uint32_t state)
{
    for (uint32_t index = 0; index < endpoint->writer.used; index++) {
        ferry_ticket *ticket = ring_record(&endpoint->writer, index);
        if (!ticket)
            continue;
        if (state >= END_DETACHED && ticket->reply == REPLY_NONE)
            ticket->reply = REPLY_NEVER;
        bool is_dropped =
            state >= END_DETACHED || (endpoint->side == SIDE_SENDER &&
                                      token_sequence(ticket->token) > endpoint->writer.ring->taken);
        read_verdict(ticket, is_dropped);
    }
}

void loans_reap(struct endpoint *endpoint)
{
    /* Read first, so that all that the other end did before it left is seen below. */
    uint32_t state = endpoint->is_direct ? peer_end(endpoint)->state : END_OPEN;
    state = state < END_DEAD ? state : END_DEAD;
    endpoint->unreaped_bytes = 0;
    if (endpoint->has_requested)
        collect_replies(endpoint);
    if (!endpoint->writer.in_flight)
        return;
    uint32_t index;
    for (struct marks_drain judged = marks_drain(endpoint->writer.ring->judged, RING_MARKS);
         marks_next(&judged, &index);) {
        ferry_ticket *ticket = ring_record(&endpoint->writer, index);
        if (ticket)
            read_verdict(ticket, false);
    }
    uint64_t moment = endpoint->writer.sent << 2 | state;
    if (state != END_OPEN && moment != endpoint->swept) {
        endpoint->swept = moment;
        sweep(endpoint, state);
    }
}

void loans_reap_in_turn(ferry_client *client, size_t most)
{
    const struct list *last = client->lenders.previous;
    bool was_last = false;
    for (struct list *node; most-- && !was_last && (node = list_pop(&client->lenders));) {
        struct endpoint *endpoint = owner_of(node, struct endpoint, lender);
        was_last = node == last;
        list_append(&client->lenders, node);
        loans_reap(endpoint);
        endpoint_tidy(endpoint);
    }
}

void loans_abandon(struct endpoint *endpoint)
{
    sweep(endpoint, END_DEAD);
}

void ticket_let_go(ferry_ticket *ticket)
{
    if (ticket->unfinished_reply)
        message_let_go(ticket->unfinished_reply);
    else if (ticket->reply == REPLY_ARRIVED)
        endpoint_judge(ticket->endpoint, ticket->reply_token,
                       OUTCOME_ACKNOWLEDGED | VERDICT_RELEASED);
    ticket->is_held = false;
    ticket->endpoint->port->client->references--;
    ticket_free_if_over(ticket);
}

/* ---- Publishing ---- */

int loan_reserve(struct endpoint *endpoint)
{
    struct list *spares = &endpoint->port->client->spare_tickets;
    if (endpoint->writer.in_flight == FERRY_IN_FLIGHT_MAX)
        loans_reap(endpoint);
    int code = ring_reserve(&endpoint->writer);
    if (!code && list_is_empty(spares)) {
        ferry_ticket *ticket = calloc(1, sizeof *ticket);
        if (ticket)
            list_append(spares, &ticket->node);
        else
            code = -ENOMEM;
    }
    return code == -ENOMEM ? fail_out_of_memory() : code;
}

ferry_ticket *loan_publish(struct endpoint *endpoint, ferry_message *draft, struct slot_body body,
                           bool is_ready)
{
    ferry_client *client = endpoint->port->client;
    ferry_ticket *ticket = owner_of(list_pop(&client->spare_tickets), ferry_ticket, node);
    memset(ticket, 0, offsetof(ferry_ticket, token));
    ticket->endpoint = endpoint;
    ticket->loan = draft;
    ticket->has_slot = true;
    ticket->is_request = body.flags & SLOT_REQUEST;
    if (ticket->is_request && !endpoint->has_requested) {
        endpoint->has_requested = true;
        atomic_store(&endpoint->lane->has_requests, 1);
    }
    body.skeleton = draft->skeleton;
    body.skeleton_bytes = draft->skeleton_bytes;
    body.bytes = draft->bytes;
    body.deliveries = 1;
    body.sent_at = endpoint->writer.sent % TIME_EVERY == 0 ? clock_now() : 0;
    ticket->token = ring_publish(&endpoint->writer, body, is_ready ? STAMP_READY : 0, ticket);
    /* The broker must take its references now, but a client has nothing to see yet. */
    if (is_ready || !endpoint->is_direct)
        endpoint_wake(endpoint);

    draft->is_frozen = true;
    list_append(&draft->loans, &ticket->node);
    list_append(&client->lenders, &endpoint->lender);
    endpoint->references++;
    endpoint->unreaped_bytes +=
        body.bytes > REAP_BYTES / REAP_EVERY ? body.bytes : REAP_BYTES / REAP_EVERY;
    if (!is_ready) {
        draft->holds++;
        endpoint->references++;
        endpoint->unready++;
        client->gpu_sends++;
    }
    return ticket;
}

void loan_prepare_next(struct endpoint *endpoint)
{
    if (endpoint->unreaped_bytes >= REAP_BYTES)
        loans_reap(endpoint);
    heap_warm(&endpoint->port->client->heap);
}

struct deferral {
    struct endpoint *endpoint;
    ferry_message *draft;
    uint64_t token;
};

static void make_ready(struct deferral deferral, bool is_void)
{
    struct endpoint *endpoint = deferral.endpoint;
    ferry_client *client = deferral.draft->client;
    client_lock(client);
    ferry_ticket *ticket = ring_record(&endpoint->writer, token_slot(deferral.token));
    if (ticket && ticket->token == deferral.token) {
        atomic_fetch_or(&endpoint->writer.ring->slots[token_slot(deferral.token)].stamp,
                        STAMP_READY | (is_void ? STAMP_VOID : 0));
        endpoint_wake(endpoint);
    }
    if (--endpoint->unready == 0 && endpoint->is_direct && endpoint->port->is_flushing &&
        endpoint->port->bell >= 0)
        eventfd_write(endpoint->port->bell, 1);
    if (--client->gpu_sends == 0)
        pthread_cond_broadcast(&client->progress);
    endpoint->references--;
    message_let_go(deferral.draft);
    endpoint_tidy(endpoint);
    client_unlock(client);
}

/* A core that has slept for a millisecond takes tens of microseconds to wake, and may as well spend
 * them while the last bytes cross the bus. */
static void gpu_has_nearly_finished(void *context)
{
    struct deferral *deferral = context;
    client_lock(deferral->draft->client);
    endpoint_wake(deferral->endpoint);
    client_unlock(deferral->draft->client);
}

static void gpu_has_finished(void *context, int status)
{
    struct deferral deferral = *(struct deferral *)context;
    free(context);
    make_ready(deferral, status < 0);
}

int loan_defer(struct endpoint *endpoint, ferry_message *draft, uint64_t token, void *stream)
{
    struct deferral deferral = {endpoint, draft, token}, *copy = malloc(sizeof *copy);
    if (copy)
        *copy = deferral;
    int code = copy ? gpu_after(draft->client, draft->work, draft->gpus, stream,
                                gpu_has_nearly_finished, gpu_has_finished, copy)
                    : fail_out_of_memory();
    if (code) {
        free(copy);
        make_ready(deferral, true);
    }
    return code;
}

/* ---- Waiting for what was sent ---- */

bool reclaim_is_ready(ferry_message *draft)
{
    ferry_client *client = draft->client;
    if (client_is_lost(client))
        return true;
    client_lock(client);
    for (struct list *first = NULL; !list_is_empty(&draft->loans) && first != draft->loans.next;) {
        first = draft->loans.next;
        ferry_ticket *ticket = owner_of(first, ferry_ticket, node);
        struct endpoint *endpoint = ticket->endpoint;
        read_verdict(ticket, false); /* which, if it is there, spares the reader's marks a visit */
        if (first == draft->loans.next)
            loans_reap(endpoint);
        endpoint_tidy(endpoint);
    }
    bool is_ready = list_is_empty(&draft->loans);
    client_unlock(client);
    return is_ready;
}

int ferry_reclaim(ferry_message *draft, int64_t deadline)
{
    if (!draft->is_draft)
        return fail(-EINVAL, "only a draft can be reclaimed, and this message was received");
    int code = wait_for(draft, FERRY_WAIT_RECLAIM, 0, deadline);
    if (code == -ETIMEDOUT)
        return fail(code,
                    "the draft is still on loan: a receiver has not released it, or a channel "
                    "still holds it (`ferry stats` shows which)");
    if (code || (code = client_check(draft->client)) ||
        (draft->work && (code = gpu_work_wait(draft->work, deadline_with_grace(deadline)))))
        return code;
    draft->is_frozen = false;
    return 0;
}

static bool ticket_is_ready(ferry_ticket *ticket, bool for_reply, uint32_t readers)
{
    ferry_client *client = ticket->endpoint->port->client;
    if (client_is_lost(client))
        return true;
    client_lock(client);
    loans_reap(ticket->endpoint);
    bool is_ready = for_reply ? !ticket->is_request || ticket->reply != REPLY_NONE ||
                                    (ticket->outcome && ticket->outcome != OUTCOME_REPLIED)
                              : ticket->readers >= readers || ticket->outcome;
    client_unlock(client);
    return is_ready;
}

bool reply_is_ready(ferry_ticket *ticket)
{
    return ticket_is_ready(ticket, true, 0);
}

bool readers_are_ready(ferry_ticket *ticket, uint32_t count)
{
    return ticket_is_ready(ticket, false, count);
}

/* Locked. */
static int explain_outcome(const ferry_ticket *ticket)
{
    const char *channel = ticket->endpoint->port->channel, *peer = ticket->endpoint->peer_name;
    switch (ticket->outcome) {
    case OUTCOME_REQUEUED:
        return fail(-ENOMSG, "the owner of %s has refused the message", channel);
    case OUTCOME_SET_ASIDE:
        return fail(-ENOMSG, "the message failed too often in %s, and is now in its .dead queue",
                    channel);
    case OUTCOME_DROPPED:
        return fail(-ENOMSG,
                    "%s has dropped the message, because it was purged, superseded or never "
                    "complete, after %u receivers had finished with it",
                    channel, ticket->readers);
    case OUTCOME_LOST:
        return fail(-EHOSTDOWN, "the message to %s was lost between two brokers: send it again",
                    channel);
    default:
        return fail(-EPIPE, "%s%sthe receiver of %s%s went before it had finished with the message",
                    peer ? peer : "", peer ? ", " : "", channel, peer ? "," : "");
    }
}

int ferry_await_readers(ferry_ticket *ticket, uint32_t count, int64_t deadline)
{
    struct port *port = ticket->endpoint->port;
    int code = wait_for(ticket, FERRY_WAIT_READERS, count, deadline);
    if (port->client->is_forked)
        return client_fail(port->client);
    client_lock(port->client);
    if (ticket->readers >= count)
        code = 0;
    else if (code == -ETIMEDOUT)
        code = fail(code, "%u of %u receivers of %s have finished with the message so far",
                    ticket->readers, count, port->channel);
    else if (!code && !(code = client_check(port->client)))
        code = ticket->readers && port->kind != KIND_TOPIC
                   ? fail(-ENOMSG, "a message of %s has only one reader", port->channel)
                   : explain_outcome(ticket);
    client_unlock(port->client);
    return code;
}

/* Locked. */
static int open_reply(ferry_ticket *ticket)
{
    struct endpoint *endpoint = ticket->endpoint;
    struct port *port = endpoint->port;
    if (!ticket->is_request)
        return fail(-EINVAL, "the message was not sent with FERRY_SEND_REQUEST");
    if (ticket->reply == REPLY_HANDED_OVER)
        return fail(-ENOMSG, "the reply has already been returned");
    if (ticket->reply != REPLY_ARRIVED)
        return ticket->outcome == OUTCOME_ACKNOWLEDGED
                   ? fail(-ENOMSG, "the receiver of %s acknowledged the request with no reply",
                          port->channel)
                   : explain_outcome(ticket);
    if (ticket->reply_slot.flags & SLOT_FAILED) {
        char text[NOTICE_BYTES];
        int code;
        if (!notice_read(&port->brokered.lane->holdup, &code, text))
            return fail(-ENOLINK, "the reply from %s was lost on its way", port->channel);
        return fail(code, "the reply from %s could not be brought here: %s", port->channel, text);
    }
    if (!ticket->unfinished_reply)
        ticket->unfinished_reply =
            message_received(endpoint, &ticket->reply_slot, ticket->reply_token);
    return ticket->unfinished_reply ? 0 : fail_out_of_memory();
}

int ferry_await_reply(ferry_ticket *ticket, int64_t deadline, ferry_message **reply)
{
    struct port *port = ticket->endpoint->port;
    int code = wait_for(ticket, FERRY_WAIT_REPLY, 0, deadline);
    if (code == -ETIMEDOUT)
        return fail(code, "no reply has come from %s%s", port->channel,
                    ticket->was_abandoned ? ": the receiver that took the request has died, and no "
                                            "other has answered: start one"
                                          : "");
    if (code || (code = client_check(port->client)))
        return code;
    client_lock(port->client);
    code = open_reply(ticket);
    client_unlock(port->client);
    if (code || (code = message_load(ticket->unfinished_reply, deadline)))
        return code;

    client_lock(port->client);
    *reply = ticket->unfinished_reply;
    ticket->unfinished_reply = NULL;
    ticket->reply = REPLY_HANDED_OVER;
    client_unlock(port->client);
    return 0;
}

void ferry_ticket_release(ferry_ticket *ticket)
{
    if (!ticket || ticket->endpoint->port->client->is_forked)
        return;
    struct endpoint *endpoint = ticket->endpoint;
    ferry_client *client = endpoint->port->client;
    client_lock(client);
    ticket_let_go(ticket);
    endpoint_tidy(endpoint);
    client_unlock(client);
}
