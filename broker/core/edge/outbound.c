/* broker/core/edge/outbound.c: takes messages from a client's lane and puts them to the home.
 *
 * A slot is taken as soon as it appears, so that its blocks are safe, but goes to the home only
 * when the GPU has finished with it and with all before it. */
#include "broker/core/edge/port.h"

/* A client that is granted room and does not use it must not keep others out. */
#define GRANT_LAPSE (500 * MILLISECONDS)

static void return_room(struct port *port, uint32_t messages, uint64_t bytes, bool is_recall)
{
    if (port->is_linked && (messages || is_recall))
        party_send(&port->party,
                   (struct op){.type = OP_RETURN, .room = {bytes, messages, is_recall}}, NULL);
}

/* ---- Verdicts ---- */

static void judge(struct cargo *cargo, uint32_t flags)
{
    struct port *port = cargo->port;
    if (!port->lane)
        return;
    ring_judge(port->reader.ring, cargo->token, cargo->outcome | flags);
    port_wake(port);
}

void outbound_release(struct cargo *cargo)
{
    struct port *port = cargo->port;
    judge(cargo, VERDICT_RELEASED);
    if (--port->cargo_count == 0 && !port->client)
        port_touch(port);
}

/* Drop the reference that stood for the home. */
static void conclude(struct cargo *cargo, enum outcome outcome)
{
    if (cargo->outcome == OUTCOME_NONE)
        cargo->outcome = outcome == OUTCOME_NONE ? OUTCOME_DROPPED : outcome;
    list_remove(&cargo->node);
    cargo_set_kept(cargo, false);
    if (cargo->references > 1)
        judge(cargo, 0);
    if (!cargo->port->client)
        port_touch(cargo->port);
    cargo_drop(cargo);
}

static void count_lost(struct port *port, uint64_t count)
{
    port->lost += count;
    if (port->lane)
        atomic_store(&port->lane->lost, port->lost);
}

static void publish_acceptance(struct port *port)
{
    if (port->lane && !port->unaccepted && list_is_empty(&port->unready)) {
        atomic_store(&port->lane->accepted, port->reader.taken);
        port_wake(port);
    }
}

/* ---- Taking slots ---- */

static void borrow(struct block *block, void *cargo)
{
    block->references++;
    cargo_add_block(cargo, block);
}

/* Returns NULL, or what is wrong with the slot. */
static const char *check_payment(struct port *port, struct cargo *cargo)
{
    const struct slot_body *body = &cargo->body;
    if (!port_is_sender(port)) {
        cargo->handout = inbound_claim_request(port, body->number);
        cargo->party = port->party.id;
    } else if (body->flags & SLOT_CREDIT) {
        if (!port->credits || body->bytes > CREDIT_BYTES)
            return "it sent a message without credit";
        port->credits--;
        cargo->reserved_bytes = CREDIT_BYTES;
    } else {
        if (!port->grant_serial || body->bytes > port->grant_bytes)
            return "it sent a message without a grant";
        port->grant_serial = 0;
        list_remove(&port->grant_lapse.node);
        cargo->reserved_bytes = port->grant_bytes;
    }
    if (body->parts < 1 || body->parts > FERRY_PARTS_MAX || body->part >= body->parts ||
        body->bytes > POOL_BYTES_MAX * POOLS_MAX)
        return "it sent a malformed slot";
    return NULL;
}

static void take(struct port *port)
{
    struct client *client = port->client;
    struct core *core = port->space->core;
    struct slot_body body;
    uint64_t token;
    if (port->cargo_count > RING_SLOTS || ring_take(&port->reader, &body, &token) == -EPROTO) {
        client_expel(client, "it broke the chain of its lane");
        return;
    }
    struct cargo *cargo = cargo_new(
        (struct cargo_key){port->space, core->self.incarnation, ++core->last_id, LANDING_ORIGINAL});
    cargo->state = CARGO_READY;
    cargo->body = body;
    cargo->token = token;
    cargo->port = port;
    port->cargo_count++;
    client->sent_messages++;
    client->sent_bytes += body.bytes;

    const char *fault = check_payment(port, cargo);
    if (!fault && !client_visit_blocks(client, body.skeleton, body.skeleton_bytes, borrow, cargo))
        fault = "it sent a malformed skeleton";
    if (fault) {
        client_expel(client, fault);
        cargo_drop(cargo);
    } else {
        list_append(&port->unready, &cargo->node);
    }
}

/* It will not be sent after all. */
static void cancel(struct port *port, struct cargo *cargo, enum outcome outcome)
{
    if (port_is_sender(port))
        return_room(port, 1, cargo->reserved_bytes, false);
    else if (cargo->handout && cargo->party == port->party.id)
        party_send(&port->party,
                   (struct op){.type = OP_SETTLE,
                               .outcome = {.id = cargo->handout, .outcome = OUTCOME_DEAD_END}},
                   NULL);
    conclude(cargo, outcome);
}

static void put(struct port *port, struct cargo *cargo)
{
    bool is_reply = !port_is_sender(port);
    if (!port->is_linked || (is_reply && (!cargo->handout || cargo->party != port->party.id))) {
        if (!is_reply) {
            port_fault(
                port, -EHOSTDOWN, false,
                sentence("a message was lost with the link to broker %s: send it again", port->home)
                    .text);
            count_lost(port, 1);
        }
        conclude(cargo, OUTCOME_LOST);
        return;
    }
    const struct slot_body *body = &cargo->body;
    struct annex *image = link_is_local(port->party.link) ? NULL : cargo_pack(cargo);
    uint16_t flags = body->flags & (SLOT_REQUEST | SLOT_GIFT | SLOT_NUMBERED);
    party_send(&port->party,
               (struct op){.type = is_reply ? OP_REPLY : OP_PUT,
                           .message = {.waybill = {cargo->key.origin, cargo->key.id, body->bytes,
                                                   body->sent_at},
                                       .id = cargo->handout,
                                       .number = flags & SLOT_REQUEST ? cargo->token : body->number,
                                       .reserved_bytes = cargo->reserved_bytes,
                                       .flags = flags | (image ? MESSAGE_HAS_IMAGE : 0),
                                       .part = body->part,
                                       .parts = body->parts}},
               image);
    port->unaccepted += !is_reply;
    list_remove(&cargo->node);
    list_append(&port->at_home, &cargo->node);
}

bool outbound_take(struct port *port)
{
    /* A receiver's ring is not even looked at, and so takes no memory, until it has a request. */
    if (!port_is_sender(port) && !port->has_had_request)
        return false;
    bool has_news = false;
    while (!port->client->is_expelled && ring_is_announced(&port->reader)) {
        take(port);
        has_news = true;
    }
    list_each (node, &port->unready) {
        struct cargo *cargo = owner_of(node, struct cargo, node);
        uint64_t stamp = atomic_load(&port->reader.ring->slots[token_slot(cargo->token)].stamp);
        if (!(stamp & STAMP_READY))
            break;
        has_news = true;
        if (stamp & STAMP_VOID) {
            port_fault(port, -EIO, false, "a message was not sent, because its GPU work failed");
            count_lost(port, 1);
            cancel(port, cargo, OUTCOME_LOST);
        } else {
            put(port, cargo);
        }
    }
    if (has_news) {
        publish_acceptance(port);
        if (port->is_closed)
            port_touch(port);
    }
    return has_news;
}

/* ---- Room ---- */

/* Take back a grant, unless the client has just used it. */
static bool revoke_grant(struct port *port)
{
    uint32_t serial = port->grant_serial;
    if (!serial || !atomic_compare_exchange_strong(&port->lane->grant, &serial, serial + 1))
        return false;
    return_room(port, 1, port->grant_bytes, false);
    port->grant_serial = 0;
    list_remove(&port->grant_lapse.node);
    port_wake(port);
    return true;
}

static void grant_lapsed(struct alarm *alarm)
{
    revoke_grant(owner_of(alarm, struct port, grant_lapse));
}

static uint32_t revoke_credits(struct port *port)
{
    uint32_t count =
        port->lane ? (uint32_t)least(atomic_exchange(&port->lane->credits, 0), port->credits) : 0;
    port->credits -= count;
    return count;
}

static void send_want(struct port *port)
{
    if (port->is_linked && !port->is_closed)
        party_send(&port->party,
                   (struct op){.type = OP_WANT, .want = {port->want, port->want_serial}}, NULL);
}

bool outbound_poll(struct port *port)
{
    if (!port_is_sender(port))
        return outbound_take(port);

    /* Read before the slots: a new want proves that the last grant's slot is already there. */
    struct lane *lane = port->lane;
    bool is_finishing = atomic_load(&lane->is_finishing);
    uint32_t serial = atomic_load(&lane->want_serial);
    bool has_new_want = serial != port->want_serial && serial % 2 == 0;
    struct want want = {0};
    if (has_new_want) {
        want = lane->want;
        atomic_thread_fence(memory_order_seq_cst);
        has_new_want = serial == atomic_load(&lane->want_serial);
    }
    bool has_news = outbound_take(port) || has_new_want;

    if (has_new_want) {
        if (port->grant_serial && !revoke_grant(port)) {
            return_room(port, 1, port->grant_bytes, false);
            port->grant_serial = 0;
        }
        port->want = want;
        port->want_serial = serial;
        send_want(port);
    }
    if (is_finishing && !port->has_sent_finish && port->is_linked) {
        port->has_sent_finish = has_news = true;
        party_send(&port->party, (struct op){.type = OP_FINISH}, NULL);
    }
    return has_news;
}

static void granted(struct port *port, const struct op *op)
{
    struct core *core = port->space->core;
    if (!port->lane || op->room.serial != port->want_serial || !port->want.is_active ||
        port->grant_serial) {
        return_room(port, 1, op->room.bytes, false);
        return;
    }
    port->want.is_active = false;
    port->grant_serial = op->room.serial;
    port->grant_bytes = op->room.bytes;
    atomic_store(&port->lane->grant, port->grant_serial);
    alarm_set(&core->agenda, &port->grant_lapse, core_now(core) + GRANT_LAPSE, grant_lapsed);
}

static void outcome_known(struct port *port, const struct op *op)
{
    struct cargo *cargo = cargo_original(port->space, op->outcome.id);
    if (!cargo || cargo->port != port || !list_is_listed(&cargo->node))
        return;
    enum outcome outcome = op->outcome.outcome & OUTCOME_MASK;
    if (port->lane && op->outcome.readers)
        atomic_store(&port->reader.ring->slots[token_slot(cargo->token)].readers,
                     op->outcome.readers);
    if (op->outcome.flags & OUTCOME_WAS_REFUSED)
        count_lost(port, 1);
    if (op->outcome.flags & OUTCOME_IS_FINAL) {
        conclude(cargo, outcome);
        return;
    }
    if (cargo->outcome == OUTCOME_NONE)
        cargo->outcome = outcome;
    cargo_set_kept(cargo, op->outcome.flags & OUTCOME_IS_KEPT);
    judge(cargo, op->outcome.flags & OUTCOME_WAS_ABANDONED ? VERDICT_ABANDONED : 0);
}

void outbound_receive(struct port *port, const struct op *op, const struct annex *annex)
{
    switch (op->type) {
    case OP_GRANT:
        granted(port, op);
        break;
    case OP_CREDIT:
        if (port->lane) {
            port->credits += op->room.messages;
            atomic_fetch_add(&port->lane->credits, op->room.messages);
        }
        break;
    case OP_RECALL: {
        uint32_t count = revoke_credits(port);
        return_room(port, count, (uint64_t)count * CREDIT_BYTES, true);
        return;
    }
    case OP_REFUSE:
        if (!port->lane || op->status.count != port->want_serial)
            return;
        port->want.is_active &= op->status.code == -ETIMEDOUT;
        port_holdup(port, op->status.code, annex_text(annex));
        atomic_store(&port->lane->refused, port->want_serial);
        break;
    case OP_ACCEPTED:
        port->unaccepted = excess(port->unaccepted, op->status.count);
        publish_acceptance(port);
        return;
    case OP_OUTCOME:
        outcome_known(port, op);
        return;
    default:
        return;
    }
    port_wake(port);
}

/* ---- Links and ends ---- */

void outbound_linked(struct port *port)
{
    port->has_sent_finish = false;
    if (port->want.is_active)
        send_want(port);
}

uint64_t outbound_unlinked(struct port *port)
{
    uint64_t lost = 0;
    list_each (node, &port->at_home) {
        struct cargo *cargo = owner_of(node, struct cargo, node);
        lost += cargo->outcome == OUTCOME_NONE;
        conclude(cargo, OUTCOME_LOST);
    }
    count_lost(port, port->unaccepted);
    port->unaccepted = 0;
    publish_acceptance(port);
    revoke_credits(port);
    if (port->lane)
        revoke_grant(port);
    return lost;
}

void outbound_detach(struct port *port)
{
    list_each (node, &port->unready)
        cancel(port, owner_of(node, struct cargo, node), OUTCOME_DEAD_END);
    list_remove(&port->grant_lapse.node);
}
