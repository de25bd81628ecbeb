/* broker/core/edge/inbound.c: brings deliveries from the home into a client's lane, in order, and
 * tells the home what became of them. */
#include "broker/core/edge/port.h"
#include "broker/core/edge/replica.h"

#define MAILBOX_WINDOW 32
#define MAILBOX_WINDOWS_PER_POOL 4 /* in bytes */
#define QUICK_PULL_BYTES (1 << 20)

struct delivery_part {
    struct cargo *cargo;
    struct cargo_watcher watcher;
    struct port *port;
};

struct delivery {
    struct list node;
    struct op_message message; /* of its first part */
    uint64_t party;            /* the conversation in which it was handed out */
    uint64_t token, bytes;
    bool is_settled, has_replica, is_slow;
    uint32_t part_count;
    struct delivery_part parts[];
};

/* Whether it was handed out over the link that is up now. */
static bool is_current(const struct port *port, const struct delivery *delivery)
{
    return port->is_linked && delivery->party == port->party.id;
}

static void settle(struct port *port, struct delivery *delivery, enum outcome outcome)
{
    if (delivery->is_settled)
        return;
    delivery->is_settled = true;
    if (!is_current(port, delivery))
        return;
    port->unsettled--;
    if (outcome != OUTCOME_REPLIED)
        party_send(&port->party,
                   (struct op){.type = OP_SETTLE,
                               .outcome = {.id = delivery->message.id, .outcome = outcome}},
                   NULL);
    port_touch(port);
}

static size_t delivery_bytes(const struct op_message *message)
{
    return sizeof(struct delivery) + message->parts * sizeof(struct delivery_part);
}

static void delivery_free(struct delivery *delivery)
{
    if (!delivery)
        return;
    list_remove(&delivery->node);
    for (uint32_t i = 0; i < delivery->part_count; i++) {
        list_remove(&delivery->parts[i].watcher.node);
        cargo_drop(delivery->parts[i].cargo);
    }
    stock_give(&delivery->parts[0].port->space->core->stock, delivery,
               delivery_bytes(&delivery->message));
}

static void drop_cache(struct port *port)
{
    list_remove(&port->caching);
    delivery_free(port->cached);
    port->cached = NULL;
}

void ports_drop_caches(struct space *space)
{
    list_each (node, &space->caching_ports)
        drop_cache(owner_of(node, struct port, caching));
}

/* ---- Arrival ---- */

static void cargo_changed(struct cargo_watcher *watcher)
{
    port_touch(owner_of(watcher, struct delivery_part, watcher)->port);
}

static unsigned landing_of(const struct port *port)
{
    if (port_is_sender(port))
        return LANDING_AS_SENT;
    if (port->settings.flags & (FERRY_LAZY | FERRY_INSPECT))
        return LANDING_NOWHERE;
    return port->settings.flags & FERRY_LAND ? port->settings.pool : LANDING_AS_SENT;
}

static void give_back(struct port *port, struct delivery *delivery, enum outcome outcome)
{
    settle(port, delivery, outcome);
    port->arriving_count--;
    delivery_free(delivery);
}

void inbound_deliver(struct port *port, const struct op_message *message, struct annex *annex)
{
    struct delivery *delivery = port->assembling;
    if (!delivery && message->part == 0 && message->parts >= 1 &&
        message->parts <= FERRY_PARTS_MAX) {
        delivery = stock_take(&port->space->core->stock, delivery_bytes(message));
        delivery->message = *message;
        delivery->party = port->party.id;
        port->assembling = delivery;
    }
    if (!delivery || message->id != delivery->message.id || message->part != delivery->part_count)
        return;

    struct delivery_part *part = &delivery->parts[delivery->part_count++];
    part->cargo = replica_obtain(port->space, message, annex, landing_of(port));
    part->port = port;
    part->watcher.changed = cargo_changed;
    if (part->cargo->state != CARGO_READY)
        list_append(&part->cargo->watchers, &part->watcher.node);
    delivery->bytes += message->waybill.bytes;
    delivery->has_replica |= part->cargo->replica && part->cargo->key.landing != LANDING_NOWHERE;
    delivery->is_slow |= part->cargo->replica && message->waybill.bytes > QUICK_PULL_BYTES &&
                         part->cargo->key.landing != LANDING_NOWHERE;
    if (delivery->part_count < delivery->message.parts)
        return;

    port->assembling = NULL;
    port->received++;
    port->unsettled++;
    port->arriving_count++;
    list_append(&port->arriving, &delivery->node);
    drop_cache(port);
    if (!port->lane || (port->is_closed && !port_is_sender(port)))
        give_back(port, delivery, OUTCOME_UNSEEN);
    port_touch(port);
}

/* ---- Publishing ---- */

static void publish(struct port *port, struct delivery *delivery, bool is_failed)
{
    const struct op_message *message = &delivery->message;
    const struct cargo *first = delivery->parts[0].cargo;
    bool is_listed = delivery->part_count > 1 || first->key.landing == LANDING_NOWHERE;
    struct slot_body body = {
        .skeleton = first->body.skeleton,
        .skeleton_bytes = first->body.skeleton_bytes,
        .bytes = delivery->bytes,
        .number = message->number,
        .sent_at = first->replica ? 0 : message->waybill.sent_at,
        .flags = (message->flags & (SLOT_REQUEST | SLOT_GIFT | SLOT_NUMBERED)) |
                 (is_listed ? SLOT_PARTS : 0) | (is_failed ? SLOT_FAILED : 0),
        .parts = (uint16_t)delivery->part_count,
        .deliveries = message->deliveries,
    };
    port->has_had_request |= body.flags & SLOT_REQUEST;
    delivery->token = ring_publish(&port->writer, body, STAMP_READY, delivery);
    list_remove(&delivery->node);
    list_append(&port->published, &delivery->node);
    port->arriving_count--;
    port->client->held_bytes += delivery->bytes;
    port->client->received_messages++;
    port->client->received_bytes += delivery->bytes;
    if (port_is_sender(port))
        settle(port, delivery, is_failed ? OUTCOME_LOST : OUTCOME_ACKNOWLEDGED);
    port_wake(port);
}

static void arrival_failed(struct port *port, struct delivery *delivery, int code,
                           const char *reason)
{
    if (port_is_sender(port)) {
        port_holdup(port, code, reason);
        publish(port, delivery, true);
    } else if (code == -ENOLINK || code == -EBADMSG) {
        struct sentence text = sentence("a message of %s is lost: %s", port->channel, reason);
        /* Otherwise the link's end has been reported, and that notice may still be unread. */
        if (is_current(port, delivery))
            port_fault(port, -ENOLINK, false, text.text);
        give_back(port, delivery, OUTCOME_LOST);
    } else {
        /* The fault is this host's, and would come again. Leave the message to other receivers. */
        struct sentence text = sentence("%s; or receive lazily", reason);
        give_back(port, delivery, OUTCOME_UNSEEN);
        port_fault(port, code, true, text.text);
    }
}

/* Each part is checked for itself when it claims room; this catches a version that is too large. */
static bool parts_can_never_fit(struct port *port, struct delivery *delivery,
                                struct sentence *reason)
{
    uint64_t bytes = 0, room = 0;
    for (uint32_t i = 0; i < delivery->part_count; i++)
        if (delivery->parts[i].cargo->key.landing != LANDING_NOWHERE)
            bytes += delivery->parts[i].cargo->body.bytes;
    for (unsigned i = 0; i < port->space->pool_count; i++)
        room += pool_bytes(&port->space->pools[i]);
    if (bytes <= room)
        return false;
    *reason = sentence("the version needs %s, but broker %s has pools of only %s: raise size in "
                       "[pool.%s]",
                       size_text(bytes).text, port->space->core->self.name, size_text(room).text,
                       port->space->pools[POOL_HOST].name);
    return true;
}

/* Starts its parts, and returns the state of the least advanced, or of one that has failed. */
static enum cargo_state advance(struct port *port, struct delivery *delivery, struct cargo **worst)
{
    bool asks_for_relay = port->kind == KIND_TOPIC && is_current(port, delivery);
    *worst = delivery->parts[0].cargo;
    for (uint32_t i = 0; i < delivery->part_count; i++) {
        struct cargo *cargo = delivery->parts[i].cargo;
        if (cargo->state == CARGO_NEW)
            replica_start(cargo, asks_for_relay ? port->party.link : NULL, delivery->message.id, i);
        if (cargo->state == CARGO_FAILED) {
            *worst = cargo;
            break;
        }
        if (cargo->state < (*worst)->state)
            *worst = cargo;
    }
    return (*worst)->state;
}

static void set_held_up(struct port *port, const char *reason)
{
    if (port->is_linked && !port_is_sender(port) && (reason || port->is_held_up))
        port_holdup(port, reason ? -ETIMEDOUT : 0, reason ? reason : "");
    port->is_held_up = reason;
}

/* Nobody has asked for what a mailbox pulls ahead, so it must leave its owner room to reply. */
static bool is_too_far_ahead(struct port *port, const struct delivery *delivery,
                             uint64_t filling_bytes)
{
    if (port->kind != KIND_MAILBOX || port_is_sender(port) || port->settings.prefetch ||
        !delivery->has_replica || delivery->parts[0].cargo->state != CARGO_NEW)
        return false;
    uint64_t ahead = filling_bytes +
                     excess(port->writer.sent_bytes, atomic_load(&port->writer.ring->taken_bytes));
    uint64_t window = pool_bytes(&port->space->pools[POOL_HOST]) / MAILBOX_WINDOWS_PER_POOL;
    return ahead && ahead + delivery->bytes > window;
}

/* A delivery claims room only once those before it have theirs, so none can block its elders. */
static void advance_arrivals(struct port *port)
{
    uint64_t filling_bytes = 0;
    set_held_up(port, NULL);
    for (struct list *node = port->arriving.next; node != &port->arriving;) {
        struct delivery *delivery = owner_of(node, struct delivery, node);
        bool can_publish = node == port->arriving.next && ring_reserve(&port->writer) == 0;
        struct sentence reason;
        struct cargo *worst;
        if (can_publish && delivery->part_count > 1 &&
            parts_can_never_fit(port, delivery, &reason)) {
            arrival_failed(port, delivery, -EMSGSIZE, reason.text);
            node = port->arriving.next;
            continue;
        }
        if (is_too_far_ahead(port, delivery, filling_bytes))
            return;
        enum cargo_state state = advance(port, delivery, &worst);
        if (state == CARGO_SEEKING) {
            if (replica_lacks_room(worst->replica))
                set_held_up(port, claim_explain(&worst->replica->claim).text);
            return;
        }
        if (!can_publish || state == CARGO_FILLING)
            filling_bytes += delivery->bytes;
        if (can_publish && state == CARGO_READY)
            publish(port, delivery, false);
        else if (can_publish && state == CARGO_FAILED)
            arrival_failed(port, delivery, worst->replica->code,
                           annex_text(worst->replica->reason));
        node = can_publish && state != CARGO_FILLING ? port->arriving.next : node->next;
    }
}

/* ---- Asking ---- */

static bool is_on_demand(const struct port *port)
{
    return port->settings.flags & FERRY_INSPECT ||
           (port->kind != KIND_MAILBOX && !port->settings.prefetch);
}

void inbound_answer_ask(struct port *port, uint64_t serial)
{
    if (port->lane && !port_is_sender(port) && port->asked > port->taken &&
        serial == port->ask_serial) {
        atomic_store(&port->lane->refused, serial);
        port_wake(port);
    }
}

static void ask(struct port *port)
{
    uint64_t waiting = port->arriving_count + excess(port->writer.sent, port->taken), allowance;
    if (is_on_demand(port))
        allowance = excess(port->asked > port->taken, waiting);
    else if (port->settings.prefetch)
        allowance = excess(port->settings.prefetch, port->unsettled);
    else
        allowance = excess(MAILBOX_WINDOW, waiting);

    uint64_t slots = excess(FERRY_IN_FLIGHT_MAX, port->writer.in_flight + port->arriving_count);
    if (!slots)
        set_held_up(port,
                    "this receiver is at its limit of 16000 unreleased messages: release some");
    else if (port->settings.prefetch && !allowance && !waiting)
        set_held_up(port, "this receiver has as many unsettled messages as its prefetch allows: "
                          "acknowledge some");
    /* A caller that only tries need not wait out its grace for a long pull or a limit. */
    if (port->is_held_up ||
        (port->arriving_count && owner_of(port->arriving.next, struct delivery, node)->is_slow))
        inbound_answer_ask(port, port->ask_serial);

    uint64_t limit = port->received + least(allowance, slots);
    if (limit == port->limit && port->ask_serial == port->sent_ask_serial)
        return;
    port->limit = limit;
    port->sent_ask_serial = port->ask_serial;
    party_send(&port->party, (struct op){.type = OP_ASK, .ask = {limit, port->ask_serial}}, NULL);
}

void inbound_advance(struct port *port)
{
    advance_arrivals(port);
    if (port->has_ended && !port->arriving_count && !atomic_load(&port->lane->is_ended)) {
        atomic_store(&port->lane->is_ended, 1);
        port_wake(port);
    }
    if (!port_is_sender(port) && port->is_linked && !port->is_closed)
        ask(port);
}

/* ---- Verdicts ---- */

static void unpublish(struct port *port, struct delivery *delivery)
{
    ring_recycle(&port->writer, token_slot(delivery->token));
    port->client->held_bytes -= delivery->bytes;
    /* The newest version stays for the hosts that this one relays to, until memory is short. */
    bool is_newest = token_sequence(delivery->token) == port->writer.sent && !port->arriving_count;
    if (port->kind == KIND_TOPIC && is_newest && !port->is_closed && delivery->has_replica &&
        list_is_empty(&port->space->claims)) {
        drop_cache(port);
        list_remove(&delivery->node);
        port->cached = delivery;
        list_append(&port->space->caching_ports, &port->caching);
    } else {
        delivery_free(delivery);
    }
}

/* Returns whether the client has released it. */
static bool read_verdict(struct port *port, struct delivery *delivery)
{
    uint32_t verdict = atomic_load(&port->writer.ring->slots[token_slot(delivery->token)].verdict);
    enum outcome outcome = verdict & OUTCOME_MASK;
    if (outcome == OUTCOME_REPLIED)
        outbound_take(port); /* the reply was published first, and settles it */
    if (outcome == OUTCOME_ACKNOWLEDGED || outcome == OUTCOME_REPLIED)
        settle(port, delivery, OUTCOME_ACKNOWLEDGED);
    else if (verdict)
        settle(port, delivery, outcome == OUTCOME_DEAD_END ? outcome : OUTCOME_REQUEUED);
    return verdict & VERDICT_RELEASED;
}

bool inbound_poll(struct port *port)
{
    struct ring *ring = port->writer.ring;
    bool has_news = false;
    uint32_t index;
    if (port->writer.in_flight) {
        for (struct marks_drain judged = marks_drain(ring->judged, RING_MARKS);
             marks_next(&judged, &index);) {
            struct delivery *delivery = ring_record(&port->writer, index);
            if (delivery && read_verdict(port, delivery))
                unpublish(port, delivery);
            has_news = true;
        }
    }
    if (!port_is_sender(port)) {
        uint64_t serial = atomic_load(&port->lane->ask_serial);
        uint64_t asked = atomic_load(&port->lane->asked), taken = atomic_load(&ring->taken);
        has_news |= serial != port->ask_serial || asked != port->asked || taken != port->taken;
        port->ask_serial = serial;
        port->asked = asked;
        port->taken = taken;
    }
    if (has_news)
        port_touch(port);
    return has_news;
}

/* ---- What the client asks about its deliveries ---- */

static struct delivery *delivery_find(struct port *port, uint64_t token)
{
    struct delivery *delivery = ring_record(&port->writer, token_slot(token));
    return delivery && delivery->token == token ? delivery : NULL;
}

uint64_t inbound_claim_request(struct port *port, uint64_t token)
{
    struct delivery *delivery = delivery_find(port, token);
    if (!delivery || delivery->is_settled)
        return 0;
    settle(port, delivery, OUTCOME_REPLIED);
    return delivery->party == port->party.id ? delivery->message.id : 0;
}

struct cargo *inbound_cargo(struct port *port, uint64_t token, uint32_t part)
{
    struct delivery *delivery = delivery_find(port, token);
    return delivery && part < delivery->part_count ? delivery->parts[part].cargo : NULL;
}

void inbound_list_parts(struct port *port, const struct request *request)
{
    struct delivery *delivery = delivery_find(port, request->port.token);
    if (!delivery) {
        client_refuse(port->client, request, -EINVAL, "no such message");
        return;
    }
    size_t bytes = delivery->part_count * sizeof(struct part_place);
    struct part_place *places = must_allocate(bytes);
    for (uint32_t i = 0; i < delivery->part_count; i++) {
        const struct cargo *cargo = delivery->parts[i].cargo;
        places[i] = (struct part_place){cargo->body.skeleton, cargo->body.skeleton_bytes,
                                        cargo->key.landing == LANDING_NOWHERE};
    }
    client_respond(port->client, (struct response){.id = request->id, .type = REQUEST_PARTS},
                   places, bytes, -1);
    free(places);
}

/* ---- Links and ends ---- */

static void give_back_arrivals(struct port *port)
{
    list_each (node, &port->arriving)
        give_back(port, owner_of(node, struct delivery, node), OUTCOME_UNSEEN);
}

void inbound_unlinked(struct port *port)
{
    delivery_free(port->assembling);
    port->assembling = NULL;
    port->received = port->limit = port->unsettled = 0;
    /* The home of a queue delivers them again. Any other may yet be pulled from where it lies. */
    if (port->kind == KIND_QUEUE && !port_is_sender(port))
        give_back_arrivals(port);
}

void inbound_close(struct port *port)
{
    /* If we are closing it, the client may be taking one right now. Those stay until it agrees. */
    if (port->lane && !port->is_failed) {
        uint64_t taken = atomic_load(&port->writer.ring->taken);
        list_each (node, &port->published) {
            struct delivery *delivery = owner_of(node, struct delivery, node);
            if (token_sequence(delivery->token) > taken) {
                settle(port, delivery, OUTCOME_UNSEEN);
                unpublish(port, delivery);
            }
        }
    }
    give_back_arrivals(port);
    drop_cache(port);
}

void inbound_detach(struct port *port)
{
    give_back_arrivals(port);
    list_each (node, &port->published) {
        struct delivery *delivery = owner_of(node, struct delivery, node);
        bool was_taken = token_sequence(delivery->token) <= atomic_load(&port->writer.ring->taken);
        if (!port->client->is_expelled)
            read_verdict(port, delivery);
        settle(port, delivery, was_taken ? OUTCOME_DEAD_END : OUTCOME_UNSEEN);
        unpublish(port, delivery);
    }
    ring_writer_destroy(&port->writer);
}
