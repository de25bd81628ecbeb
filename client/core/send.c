/* client/core/send.c: finds room for a draft in its channel, and publishes it.
 *
 * On a direct lane the sender counts for itself. Otherwise it pays with a credit, or states its
 * want and is granted room. Nothing is published before that, so a failed send has sent nothing. */
#include <string.h>

#include "client/core/port.h"

#define SEND_FLAGS (FERRY_SEND_GIFT | FERRY_SEND_REQUEST | FERRY_SEND_NUMBERED)

/* ---- Room at the home. All locked. ---- */

static void state_want(struct port *port, bool is_active)
{
    struct lane *lane = port->brokered.lane;
    port->want.is_active = is_active;
    atomic_store(&lane->want_serial, port->want_serial + 1);
    atomic_thread_fence(memory_order_seq_cst);
    lane->want = port->want;
    port->want_serial += port->want_serial + 2 ? 2 : 4;
    atomic_store(&lane->want_serial, port->want_serial);
    endpoint_wake(&port->brokered);
}

static void withdraw_want(struct port *port)
{
    if (port->want.is_active)
        state_want(port, false);
}

static bool is_same_want(const struct want *a, const struct want *b)
{
    return a->bytes == b->bytes && a->version == b->version && a->part == b->part &&
           a->parts == b->parts && a->flags == b->flags;
}

static bool may_use_credit(const struct port *port, const struct want *want)
{
    return want->bytes <= CREDIT_BYTES && port->brokered.lane->credits;
}

/* The error if the home has refused the want for good, else 0. */
static int refusal(struct port *port, char *text)
{
    struct lane *lane = port->brokered.lane;
    int code;
    return port->want.is_active && lane->refused == port->want_serial &&
                   notice_read(&lane->holdup, &code, text) && code != -ETIMEDOUT &&
                   code != -EHOSTDOWN
               ? code
               : 0;
}

/* Returns the slot's flag for how it is paid, -EAGAIN, or another error. */
static int pay(struct port *port, const struct want *want)
{
    struct lane *lane = port->brokered.lane;
    bool is_stated = port->want.is_active && is_same_want(&port->want, want);
    uint32_t grant = port->want_serial;
    if (is_stated && atomic_compare_exchange_strong(&lane->grant, &grant, 0)) {
        port->want.is_active = false;
        return 0;
    }
    for (uint32_t credits = lane->credits; credits && want->bytes <= CREDIT_BYTES;)
        if (atomic_compare_exchange_weak(&lane->credits, &credits, credits - 1))
            return SLOT_CREDIT;

    char text[NOTICE_BYTES];
    int code = is_stated ? refusal(port, text) : 0;
    if (code) {
        port->want.is_active = false;
        return fail(code, "%s", text);
    }
    if (!is_stated || grant == port->want_serial + 1) {
        port->want = *want;
        state_want(port, true);
    }
    return -EAGAIN;
}

/* ---- Room on a direct lane. All locked. ---- */

static bool fits(const struct endpoint *endpoint, uint64_t bytes)
{
    const struct ring_writer *writer = &endpoint->writer;
    return writer->sent - endpoint->peer_taken < endpoint->lane->max_messages &&
           writer->sent_bytes - endpoint->peer_taken_bytes + bytes <= endpoint->lane->max_bytes;
}

static bool has_direct_room(struct endpoint *endpoint, uint64_t bytes)
{
    if (fits(endpoint, bytes))
        return true;
    if (!endpoint->lacks_room)
        atomic_store(&endpoint->lane->want_serial, 1);
    endpoint->lacks_room = true;
    endpoint->peer_taken = endpoint->writer.ring->taken;
    endpoint->peer_taken_bytes = endpoint->writer.ring->taken_bytes;
    return fits(endpoint, bytes);
}

static bool owner_has_left(const struct port *port)
{
    return port->active_count && peer_end(port->active[0])->state != END_OPEN;
}

static int report_dead_end(struct port *port, bool only_if_lost)
{
    struct endpoint *endpoint = port->active[0];
    uint64_t sent = endpoint->writer.sent, unread = sent - endpoint->writer.ring->taken;
    if (only_if_lost && !unread)
        return 0;
    int code = sent ? fail(-EPIPE,
                           "%s, the owner of %s, has gone and left %ju messages unread: send again "
                           "once it has a new one",
                           endpoint->peer_name, port->channel, unread)
                    : 0;
    port_retire(port, 0);
    return code;
}

static int admit_directly(struct port *port, const struct want *want)
{
    struct endpoint *endpoint = port->active[0];
    withdraw_want(port);
    if (want->bytes > endpoint->lane->max_bytes)
        return fail(-EMSGSIZE, "the message has %s, but %s has a max_bytes of %s: raise that bound",
                    size_text(want->bytes).text, port->channel,
                    size_text(endpoint->lane->max_bytes).text);
    if (!has_direct_room(endpoint, want->bytes))
        return -EAGAIN;
    if (endpoint->lacks_room)
        atomic_store_explicit(&endpoint->lane->want_serial, 0, memory_order_relaxed);
    endpoint->lacks_room = false;
    return 0;
}

/* ---- Sending ---- */

static struct endpoint *way_out(struct port *port)
{
    return port->active_count ? port->active[0] : &port->brokered;
}

static bool should_attach(const struct port *port)
{
    return !port->active_count && port_has_new_lanes(port);
}

/* Locked. Returns the slot's flag for how it is paid, -EAGAIN, or another error. */
static int admit(struct port *port, const struct want *want)
{
    if (owner_has_left(port)) {
        int code = report_dead_end(port, false);
        return code ? code : -EAGAIN;
    }
    int code = loan_reserve(way_out(port));
    if (!code)
        code = port->active_count ? admit_directly(port, want) : pay(port, want);
    port->has_waited = code == -EAGAIN || code == -ENOSPC;
    if (port->has_waited && !port->want.is_active)
        port->want = *want;
    return port->has_waited ? -EAGAIN : code;
}

bool send_is_ready(struct port *port)
{
    if (port_has_fault(port) || !port->has_waited || should_attach(port) || owner_has_left(port))
        return true;
    struct endpoint *endpoint = way_out(port);
    char text[NOTICE_BYTES];
    bool is_ready;
    client_lock(port->client);
    if (loan_reserve(endpoint) == -ENOSPC) {
        is_ready = false;
    } else if (endpoint->is_direct) {
        is_ready = has_direct_room(endpoint, port->want.bytes);
    } else {
        is_ready = may_use_credit(port, &port->want);
        if (!is_ready && !port->want.is_active)
            state_want(port, true);
        is_ready |= (endpoint->lane->grant & ~1U) == port->want_serial || refusal(port, text);
    }
    client_unlock(port->client);
    return is_ready;
}

bool send_is_answered(struct port *port)
{
    struct lane *lane = port->brokered.lane;
    return port->active_count || !port->want.is_active || lane->is_unlinked ||
           lane->refused == port->want_serial;
}

void send_give_up(struct port *port)
{
    client_lock(port->client);
    withdraw_want(port);
    client_unlock(port->client);
}

static int send_timed_out(struct port *port)
{
    struct endpoint *endpoint = way_out(port);
    struct lane *lane = endpoint->lane;
    client_lock(port->client);
    bool lacks_slots = endpoint->writer.in_flight == FERRY_IN_FLIGHT_MAX;
    client_unlock(port->client);
    if (lacks_slots)
        return fail(-ETIMEDOUT,
                    "this sender is at its limit of %d messages that the receivers of %s "
                    "have not released",
                    FERRY_IN_FLIGHT_MAX, port->channel);
    if (!endpoint->is_direct)
        return send_is_answered(port)
                   ? port_timed_out(port, "it has no room")
                   : fail(-ETIMEDOUT, "the home of %s has not answered: is its broker stopped?",
                          port->channel);
    if (endpoint->writer.sent - endpoint->peer_taken >= lane->max_messages)
        return fail(-ETIMEDOUT,
                    "%s is full, at its max_messages of %u, because %s is not receiving: "
                    "receive faster, or raise that bound",
                    port->channel, lane->max_messages, endpoint->peer_name);
    return fail(-ETIMEDOUT,
                "%s is full, at its max_bytes of %s, because %s is not receiving: receive "
                "faster, or raise that bound",
                port->channel, size_text(lane->max_bytes).text, endpoint->peer_name);
}

static int check_draft(const struct port *port, const ferry_message *draft)
{
    if (!draft->is_draft)
        return fail(-EINVAL, "a received message cannot be sent on: fill a draft from its tensors");
    if (draft->client != port->client)
        return fail(-EINVAL, "the draft was made by another client: use that one's sender");
    return 0;
}

static int check_options(const struct port *port, const ferry_send_options *options,
                         bool has_ticket)
{
    bool is_numbered = options->flags & FERRY_SEND_NUMBERED;
    if (options->flags & ~(uint32_t)SEND_FLAGS)
        return fail(-EINVAL, "the send's flags 0x%x are not all known", options->flags);
    if (options->reserved)
        return fail(-EINVAL, "`reserved` is not 0: zero the send's options before filling them in");
    if (port->is_finished)
        return fail(-EINVAL, "this sender of %s has finished: open another", port->channel);
    if (options->flags & FERRY_SEND_REQUEST && (!has_ticket || port->kind == KIND_TOPIC))
        return fail(-EINVAL, "a request needs a ticket, and goes to a mailbox or a queue");
    if (port->kind != KIND_TOPIC && (is_numbered || options->parts > 1))
        return fail(-EINVAL, "%s has no versions or parts: use a topic", port->channel);
    if (options->parts > FERRY_PARTS_MAX || options->part >= (options->parts ? options->parts : 1))
        return fail(-EINVAL, "there is no part %u of %u: they count from 0, and the limit is %d",
                    options->part, options->parts, FERRY_PARTS_MAX);
    if (!is_numbered && (options->parts > 1 || options->version))
        return fail(-EINVAL, "a version in parts needs a number, and a number FERRY_SEND_NUMBERED");
    if (options->version > INT64_MAX)
        return fail(-EINVAL, "a version's number must be below 2^63");
    return 0;
}

/* Returns, still locked, the slot's flag for how it is paid; or, unlocked, an error. */
static int wait_for_room(struct port *port, const struct want *want, int64_t deadline)
{
    for (struct patience patience = {.deadline = deadline};;) {
        int code = port_has_fault(port) ? port_take_fault(port) : 0;
        if (!code && should_attach(port)) {
            if (!(code = port_attach(port, deadline)))
                continue;
        }
        if (code)
            return code;
        client_lock(port->client);
        if ((code = admit(port, want)) >= 0)
            return code;
        client_unlock(port->client);
        if (code == -EAGAIN)
            code = wait_with_grace(port, FERRY_WAIT_SEND, WAIT_SEND_ANSWER, &patience);
        if (!code)
            continue;
        code = code == -ETIMEDOUT ? send_timed_out(port) : code;
        /* One who only tries will be back, and keeps its place in the line. */
        if (!patience.only_tries)
            send_give_up(port);
        return code;
    }
}

int ferry_post(ferry_sender *sender, ferry_message *draft, const ferry_send_options *options,
               void *stream, int64_t deadline, ferry_ticket **ticket)
{
    struct port *port = &sender->port;
    ferry_client *client = port->client;
    if (port->active_count && !client->is_forked)
        ring_approach(&port->active[0]->writer);
    ferry_send_options chosen;
    int code = options_copy_in(&chosen, sizeof chosen, options);
    if (code || (code = check_draft(port, draft)) || (code = check_options(port, &chosen, ticket)))
        return code;

    bool is_gift = chosen.flags & FERRY_SEND_GIFT, is_ready = !message_needs_gpu(draft, stream);
    struct slot_body body = {.number = chosen.version,
                             .part = (uint16_t)chosen.part,
                             .parts = (uint16_t)(chosen.parts ? chosen.parts : 1),
                             .flags = chosen.flags & FERRY_SEND_NUMBERED ? SLOT_NUMBERED : 0};
    struct want want = {draft->bytes, body.number, body.part, body.parts, body.flags, false};
    int payment = wait_for_room(port, &want, deadline);
    if (payment < 0)
        return payment;

    struct endpoint *endpoint = way_out(port);
    bool is_only_reader = is_gift && !draft->lends && list_is_empty(&draft->loans);
    body.flags |= (uint16_t)(payment | (is_only_reader ? SLOT_GIFT : 0) |
                             (chosen.flags & FERRY_SEND_REQUEST ? SLOT_REQUEST : 0));
    ferry_ticket *loan = loan_publish(endpoint, draft, body, is_ready);
    uint64_t token = loan->token;
    withdraw_want(port); /* if a credit came first */
    if (ticket) {
        loan->is_held = true;
        client->references++;
    }
    loan_prepare_next(endpoint);
    if (is_gift && is_ready)
        message_let_go(draft);
    client_unlock(client);

    if (!is_ready) {
        if ((code = loan_defer(endpoint, draft, token, stream))) {
            ferry_ticket_release(ticket ? loan : NULL);
            return code;
        }
        if (is_gift) {
            client_lock(client);
            message_let_go(draft);
            client_unlock(client);
        }
    }
    if (ticket)
        *ticket = loan;
    return 0;
}

int ferry_send(ferry_sender *sender, ferry_message *draft, void *stream, int64_t deadline)
{
    return ferry_post(sender, draft, NULL, stream, deadline, NULL);
}

int ferry_reply(ferry_message *request, ferry_message *reply, void *stream, int64_t deadline)
{
    (void)deadline; /* a reply needs no room in any channel */
    struct endpoint *endpoint = request->endpoint;
    if (!(request->flags & FERRY_IS_REQUEST))
        return fail(-EINVAL, "this message is not a request, so nobody awaits a reply");
    ferry_client *client = request->client;
    int code = client_check(client);
    if (code || (code = check_draft(endpoint->port, reply)))
        return code;

    bool is_ready = !message_needs_gpu(reply, stream);
    uint64_t token = 0;
    client_lock(client);
    if (request->outcome)
        code = fail(-EINVAL, "the request has already been settled or answered");
    else if ((code = loan_reserve(endpoint)) == -ENOSPC)
        code = fail(code, "this receiver is at its limit of %d replies that are not yet released",
                    FERRY_IN_FLIGHT_MAX);
    if (!code) {
        struct slot_body body = {.number = request->token, .parts = 1};
        token = loan_publish(endpoint, reply, body, is_ready)->token;
        message_settle(request, OUTCOME_REPLIED);
        loan_prepare_next(endpoint);
    }
    client_unlock(client);
    return code || is_ready ? code : loan_defer(endpoint, reply, token, stream);
}

/* ---- Flushing and finishing ---- */

static bool is_flushed(struct port *port)
{
    client_lock(port->client);
    port->is_flushing = port->active_count && port->active[0]->unready;
    bool is_done =
        !port->is_flushing && port->brokered.lane->accepted >= port->brokered.writer.sent;
    client_unlock(port->client);
    return is_done;
}

bool flush_is_ready(struct port *port)
{
    return client_is_lost(port->client) || is_flushed(port) || port->brokered.lane->is_failed;
}

int ferry_flush(ferry_sender *sender, int64_t deadline)
{
    struct port *port = &sender->port;
    struct lane *lane = port->brokered.lane;
    int code = wait_for(sender, FERRY_WAIT_FLUSH, 0, deadline_with_grace(deadline));
    if (code == -ETIMEDOUT)
        return fail(code, "the home of %s has not yet accepted all that was sent", port->channel);
    if (code || (code = client_check(port->client)))
        return code;

    uint64_t lost = lane->lost - port->lost;
    port->lost += lost;
    if ((lost || lane->is_failed) && port_has_fault(port) && (code = port_take_fault(port)))
        return code;
    /* Otherwise an earlier call has reported the loss. */
    client_lock(port->client);
    code = owner_has_left(port) ? report_dead_end(port, true) : 0;
    client_unlock(port->client);
    return code;
}

bool finish_is_ready(struct port *port)
{
    return port_has_fault(port) || port->brokered.lane->is_ended;
}

int ferry_finish(ferry_sender *sender, int64_t deadline)
{
    struct port *port = &sender->port;
    if (port->kind != KIND_QUEUE)
        return fail(-EINVAL, "only a queue has an end, and %s is not one", port->channel);
    int code = ferry_flush(sender, deadline);
    if (code)
        return code;
    port->is_finished = true;
    client_lock(port->client);
    withdraw_want(port);
    atomic_store(&port->brokered.lane->is_finishing, 1);
    endpoint_wake(&port->brokered);
    client_unlock(port->client);

    for (deadline = deadline_with_grace(deadline); !code && !port->brokered.lane->is_ended;)
        code = port_has_fault(port) ? port_take_fault(port)
                                    : wait_for(sender, WAIT_FINISH, 0, deadline);
    return code == -ETIMEDOUT ? port_timed_out(port, "its home has not answered") : code;
}
