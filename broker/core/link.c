/* broker/core/link.c: ops into frames and out of them, and dialling with back-off. */
#include "broker/core/link.h"

#include "broker/core/edge/cargo.h"
#include "broker/core/home/channel.h"
#include "broker/core/query.h"

#define BACKOFF_LEAST (20 * MILLISECONDS)
#define BACKOFF_MOST (1000 * MILLISECONDS)
#define ANSWER_WAIT (MILLISECONDS / 10)
#define QUICK_ANSWERS_LEAST 8 /* in a row, so that waiting in vain stays rare */

_Static_assert(sizeof(struct op) + ANNEX_MAX <= LINK_FRAME_MAX, "any op fits in a frame");

struct parcel {
    struct op op;
    struct annex *annex;
};

struct annex *annex_new(const void *data, size_t bytes)
{
    struct annex *annex = must_resize(NULL, sizeof *annex + bytes + 1);
    *annex = (struct annex){.references = 1, .bytes = bytes};
    if (data)
        memcpy(annex->data, data, bytes);
    else
        memset(annex->data, 0, bytes);
    annex->data[bytes] = '\0';
    return annex;
}

struct annex *annex_share(struct annex *annex)
{
    if (annex)
        annex->references++;
    return annex;
}

void annex_drop(struct annex *annex)
{
    if (annex && --annex->references == 0)
        free(annex);
}

/* ---- Sharing a frame ----
 *
 * A message draws receipts, and a packet costs more than all else that a small message does. So
 * where messages are being answered at once, receipts wait a moment to travel with the answer. */

static bool is_message(const struct op *op)
{
    return op->type == OP_PUT || op->type == OP_REPLY || op->type == OP_DELIVER;
}

static bool is_receipt(const struct op *op)
{
    return op->type == OP_ACCEPTED || op->type == OP_CREDIT || op->type == OP_OUTCOME ||
           op->type == OP_SETTLE || op->type == OP_ASK;
}

static bool expects_answer(const struct link *link)
{
    return link->answer_due && link->quick_answers >= QUICK_ANSWERS_LEAST;
}

static void note_arrival(struct link *link, const struct op *op)
{
    if (is_message(op) && !expects_answer(link))
        link->answer_due = core_now(link->core) + ANSWER_WAIT;
}

static void note_departure(struct link *link, const struct op *op)
{
    if (is_receipt(op) || !link->answer_due)
        return;
    bool is_quick = is_message(op) && core_now(link->core) < link->answer_due;
    link->quick_answers = is_quick ? link->quick_answers + 1 : 0;
    link->answer_due = 0;
}

/* ---- Ops ---- */

struct party *party_find(struct core *core, uint64_t id)
{
    struct party *party;
    HASH_FIND(hh, core->parties, &id, sizeof id, party);
    return party;
}

/* False if the op makes no sense. One for somebody who has just left does, and is ignored. */
static bool dispatch(struct link *link, const struct op *op, struct annex *annex)
{
    if (op->type >= OP_TYPE_END)
        return false;
    if (op->type >= OP_FIRST_ANSWER) {
        struct party *party = party_find(link->core, op->party);
        if (party && party->link == link)
            party->events->receive(party, op, annex);
        return true;
    }
    switch (op->type) {
    case OP_PIN:
    case OP_CONFIRM:
    case OP_UNPIN:
        return pins_receive(link, op, annex);
    case OP_QUERY:
        query_answer(link, op, annex);
        return true;
    default:
        return home_receive(link, op, annex);
    }
}

static void deliver_locally(struct task *task)
{
    struct link *link = owner_of(task, struct link, deliver);
    /* Handlers queue further ops, which may move the queue. */
    for (size_t at = 0; at < link->queued_bytes; at += sizeof(struct parcel)) {
        struct parcel parcel;
        memcpy(&parcel, link->queue + at, sizeof parcel);
        dispatch(link, &parcel.op, parcel.annex);
        annex_drop(parcel.annex);
    }
    link->queued_bytes = 0;
}

int core_link_receive(struct link *link, const void *frame, size_t bytes)
{
    link->is_used_by_peer = true;
    for (size_t at = 0; at < bytes;) {
        struct op op;
        if (bytes - at < sizeof op)
            return -EPROTO;
        memcpy(&op, (const char *)frame + at, sizeof op);
        at += sizeof op;
        if (op.annex_bytes > ANNEX_MAX || op.annex_bytes > bytes - at)
            return -EPROTO;
        struct annex *annex =
            op.annex_bytes ? annex_new((const char *)frame + at, op.annex_bytes) : NULL;
        at += align_up(op.annex_bytes, 8);
        note_arrival(link, &op);
        bool makes_sense = dispatch(link, &op, annex);
        annex_drop(annex);
        if (!makes_sense)
            return -EPROTO;
    }
    return 0;
}

static char *queue_extend(struct link *link, size_t bytes)
{
    if (link->queued_bytes + bytes > link->queue_capacity) {
        link->queue_capacity = 2 * (link->queued_bytes + bytes);
        link->queue = must_resize(link->queue, link->queue_capacity);
    }
    link->queued_bytes += bytes;
    return link->queue + link->queued_bytes - bytes;
}

static void transmit(struct link *link)
{
    link->core->io.transmit(link->transport, link->queue, link->queued_bytes);
    link->queued_bytes = 0;
    link->is_urgent = false;
}

void link_send(struct link *link, const struct op *op, struct annex *annex)
{
    if (link_is_local(link)) {
        struct parcel parcel = {*op, annex};
        memcpy(queue_extend(link, sizeof parcel), &parcel, sizeof parcel);
        task_schedule(&link->core->agenda.soon, &link->deliver, deliver_locally);
        return;
    }
    if (link->state == LINK_UP) {
        struct op header = *op;
        header.annex_bytes = annex ? (uint32_t)annex->bytes : 0;
        size_t bytes = sizeof header + align_up(header.annex_bytes, 8);
        if (link->queued_bytes + bytes > LINK_FRAME_MAX)
            transmit(link);
        char *at = queue_extend(link, bytes);
        memset(at + bytes - 8, 0, 8);
        memcpy(at, &header, sizeof header);
        if (annex)
            memcpy(at + sizeof header, annex->data, annex->bytes);
        list_append(&link->core->talking_links, &link->talking);
        link->is_urgent |= !is_receipt(op);
        note_departure(link, op);
    }
    annex_drop(annex);
}

void link_say(struct link *link, const struct op *op, const char *text)
{
    link_send(link, op, annex_new(text, strlen(text)));
}

void party_send(struct party *party, struct op op, struct annex *annex)
{
    op.party = party->id;
    if (party->link)
        link_send(party->link, &op, annex);
    else
        annex_drop(annex);
}

void links_flush(struct core *core)
{
    list_each (node, &core->talking_links) {
        struct link *link = owner_of(node, struct link, talking);
        if (expects_answer(link) && core_now(core) >= link->answer_due)
            link->quick_answers = 0;
        if (link->is_urgent || !expects_answer(link)) {
            list_remove(node);
            transmit(link);
        }
    }
}

int64_t links_next_flush(struct core *core)
{
    int64_t next = INT64_MAX;
    list_each (node, &core->talking_links) {
        const struct link *link = owner_of(node, struct link, talking);
        if (link->is_urgent || !expects_answer(link))
            return 0;
        next = link->answer_due < next ? link->answer_due : next;
    }
    return next;
}

/* ---- Coming and going ---- */

static struct link *link_new(struct core *core)
{
    struct link *link = must_allocate(sizeof *link);
    link->core = core;
    list_init(&link->parties);
    list_init(&link->members);
    list_init(&link->pins);
    list_append(&core->links, &link->node);
    return link;
}

static void link_free(struct link *link)
{
    list_remove(&link->node);
    list_remove(&link->redial.node);
    free(link->queue);
    free(link);
}

void links_init(struct core *core)
{
    list_init(&core->links);
    list_init(&core->talking_links);
    core->loopback = link_new(core);
    core->loopback->state = LINK_UP;
    core->loopback->peer = core->self;
}

void link_discard_all(struct core *core)
{
    list_each (node, &core->links)
        link_free(owner_of(node, struct link, node));
}

void party_join(struct party *party, struct link *link, const struct party_events *events)
{
    party->id = ++link->core->last_id;
    party->events = events;
    party->link = link;
    list_append(&link->parties, &party->node);
    HASH_ADD(hh, link->core->parties, id, sizeof party->id, party);
    if (link->state == LINK_UP)
        events->up(party);
}

void party_leave(struct party *party)
{
    if (!party->link)
        return;
    HASH_DEL(party->link->core->parties, party);
    list_remove(&party->node);
    party->link = NULL;
}

/* A party's handler may join this link again, or make another party leave it. */
static void parties_set_apart(struct link *link, struct list *apart)
{
    list_init(apart);
    for (struct list *node; (node = list_pop(&link->parties));)
        list_append(apart, node);
}

static void parties_move(struct link *from, struct link *to)
{
    struct list moving;
    parties_set_apart(from, &moving);
    for (struct list *node; (node = list_pop(&moving));) {
        struct party *party = owner_of(node, struct party, node);
        party->link = to;
        list_append(&to->parties, node);
        party->events->up(party);
    }
}

static bool leads_to(const struct link *link, const char *target)
{
    return link->state == LINK_UP &&
           (strcmp(link->target, target) == 0 || strcmp(link->peer.name, target) == 0 ||
            strcmp(link->peer.address, target) == 0);
}

static struct link *link_leading_to(struct core *core, const char *target)
{
    list_each (node, &core->links) {
        struct link *link = owner_of(node, struct link, node);
        if (leads_to(link, target))
            return link;
    }
    return NULL;
}

static void dial(struct alarm *alarm);

static void link_fail(struct link *link, int code, const char *reason)
{
    struct core *core = link->core;
    link->state = LINK_WAITING;
    link->transport = NULL;
    link->queued_bytes = 0;
    link->is_used_by_peer = false;
    list_remove(&link->talking);
    home_link_down(link, reason);
    pins_link_down(link);

    struct list leaving;
    parties_set_apart(link, &leaving);
    for (struct list *node; (node = list_pop(&leaving));) {
        struct party *party = owner_of(node, struct party, node);
        party_leave(party);
        party->events->down(party, code, reason);
    }
    if (!link->target[0]) {
        link_free(link);
        return;
    }
    link->backoff = link->backoff ? (int64_t)least(2 * link->backoff, BACKOFF_MOST) : BACKOFF_LEAST;
    alarm_set(&core->agenda, &link->redial, core_now(core) + link->backoff, dial);
}

static void dial(struct alarm *alarm)
{
    struct link *link = owner_of(alarm, struct link, redial);
    struct core *core = link->core;
    struct link *other = link_leading_to(core, link->target);
    if (other)
        parties_move(link, other);
    if (list_is_empty(&link->parties)) {
        link_free(link);
        return;
    }
    struct sentence reason = sentence("this broker has no network: give ferryd a [fabric] section, "
                                      "or leave out @%s",
                                      link->target);
    link->state = LINK_DIALLING;
    if (!core->io.dial ||
        core->io.dial(core->io.context, link, link->target, reason.text, sizeof reason.text) < 0)
        link_fail(link, -ENOENT, reason.text);
}

struct link *link_named(struct core *core, const char *target)
{
    struct link *link = *target ? link_leading_to(core, target) : core->loopback;
    if (link)
        return link;
    list_each (node, &core->links) {
        link = owner_of(node, struct link, node);
        if (strcmp(link->target, target) == 0)
            return link;
    }
    link = link_new(core);
    snprintf(link->target, sizeof link->target, "%s", target);
    alarm_set(&core->agenda, &link->redial, 0, dial);
    return link;
}

struct link *link_to_incarnation(struct core *core, uint64_t incarnation)
{
    list_each (node, &core->links) {
        struct link *link = owner_of(node, struct link, node);
        if (link->state == LINK_UP && link->peer.incarnation == incarnation)
            return link;
    }
    return NULL;
}

void core_link_up(struct link *link, void *transport, const struct peer_identity *peer)
{
    struct core *core = link->core;
    struct link *rival = link_to_incarnation(core, peer->incarnation);
    link->state = LINK_UP;
    link->transport = transport;
    link->peer = *peer;
    link->backoff = 0;
    /* Brokers that dialled each other at once settle on one link, where receipts can share frames.
     * If they should disagree they use both, which is merely slower. */
    bool have_crossed = rival && link->target[0] && !rival->target[0];
    bool gives_way =
        have_crossed && (rival->is_used_by_peer || core->self.incarnation > peer->incarnation);
    if (gives_way) {
        list_remove(&link->node);
        list_append(&core->links, &link->node);
    }
    parties_move(link, gives_way ? rival : link);
}

struct link *core_link_accept(struct core *core, void *transport, const struct peer_identity *peer)
{
    struct link *link = link_new(core);
    core_link_up(link, transport, peer);
    /* Whoever waits to dial this peer again can use this link instead. */
    list_each (node, &core->links) {
        struct link *waiting = owner_of(node, struct link, node);
        if (waiting->state == LINK_WAITING && leads_to(link, waiting->target))
            alarm_set(&core->agenda, &waiting->redial, 0, dial);
    }
    return link;
}

void core_link_down(struct link *link, const char *reason)
{
    link_fail(link, -EHOSTDOWN, reason);
}
