/* broker/core/home/channel.c: channels and their members coming and going. */
#include "broker/core/home/channel.h"

#include "broker/core/edge/direct.h"

/* ---- Channels ---- */

struct channel *channel_find(struct space *space, const char *name)
{
    struct channel *channel;
    HASH_FIND_STR(space->channels, name, channel);
    return channel;
}

struct channel *channel_make(struct space *space, const char *name, enum channel_kind kind)
{
    struct channel *channel = channel_find(space, name);
    if (channel)
        return channel;
    size_t name_bytes = strlen(name);
    channel = must_allocate(sizeof *channel + name_bytes + 1);
    memcpy(channel->name, name, name_bytes + 1);
    channel->space = space;
    channel->kind = kind;
    channel->max_bytes = UINT64_MAX;
    channel->max_messages = kind == KIND_TOPIC ? DEFAULT_VERSIONS_AHEAD : DEFAULT_MAX_MESSAGES;
    channel->max_deliveries = DEFAULT_MAX_DELIVERIES;
    channel->retain = 1;
    struct list *lists[] = {&channel->senders,    &channel->receivers,   &channel->wanting,
                            &channel->credited,   &channel->putting,     &channel->asking,
                            &channel->ready,      &channel->again,       &channel->out,
                            &channel->unfinished, &channel->newly_asking};
    for (size_t i = 0; i < sizeof lists / sizeof(struct list *); i++)
        list_init(lists[i]);
    HASH_ADD_KEYPTR(hh, space->channels, channel->name, name_bytes, channel);
    channel_touch(channel);
    return channel;
}

static void channel_serve(struct task *task)
{
    struct channel *channel = owner_of(task, struct channel, serve);
    if (channel->kind == KIND_TOPIC)
        topic_serve(channel);
    else
        queue_serve(channel);
    for (struct list *node; (node = list_pop(&channel->newly_asking));) {
        struct member *receiver = owner_of(node, struct member, newly_asking);
        if (receiver->delivered < receiver->limit)
            member_send(receiver, (struct op){.type = OP_EMPTY, .ask.serial = receiver->ask_serial},
                        NULL);
    }
    admission_serve(channel);

    /* A finish is remembered until a receiver has seen the end that it leads to. */
    bool remembers = channel->finished_count && !channel->end_was_seen && !channel->is_deleted;
    if (channel->references || remembers)
        return;
    if (!channel->is_deleted)
        HASH_DEL(channel->space->channels, channel);
    list_remove(&channel->serve.node);
    free(channel->finishers);
    free(channel->absentees);
    free(channel);
}

void channel_touch(struct channel *channel)
{
    task_schedule(&channel->space->core->agenda.soon, &channel->serve, channel_serve);
}

void channel_count_lost(struct channel *channel, uint64_t count)
{
    channel->lost_total += count;
    channel->space->lost_total += count;
}

struct member *channel_slowest(struct channel *channel)
{
    struct member *slowest = NULL;
    uint64_t most = 0;
    list_each (node, &channel->receivers) {
        struct member *receiver = owner_of(node, struct member, in_channel);
        uint64_t behind = receiver->handout_count;
        if (channel->kind == KIND_TOPIC && !(receiver->flags & FERRY_ALL_VERSIONS))
            continue;
        if (receiver->owed)
            behind += channel->version - receiver->owed->number + 1;
        if (!slowest || behind > most) {
            slowest = receiver;
            most = behind;
        }
    }
    return slowest;
}

static void channel_configure(struct channel *channel, const struct port_settings *settings)
{
    uint64_t max_bytes = channel->max_bytes, max_messages = channel->max_messages;
    if (settings->max_bytes)
        channel->max_bytes = settings->max_bytes;
    if (settings->max_messages)
        channel->max_messages = settings->max_messages;
    if (settings->max_deliveries)
        channel->max_deliveries = settings->max_deliveries;
    if (settings->senders)
        channel->expected_senders = settings->senders;
    if (settings->retain)
        channel->retain = settings->retain < 0 ? 0 : (uint32_t)settings->retain;
    if (max_bytes == channel->max_bytes && max_messages == channel->max_messages)
        return;
    admission_recall(channel);
    list_each (node, &channel->senders)
        mailbox_pair(channel, owner_of(node, struct member, in_channel));
}

static uint64_t channel_purge(struct channel *channel)
{
    channel_touch(channel);
    return channel->kind == KIND_TOPIC ? topic_purge(channel)
                                       : queue_purge(channel, OUTCOME_DROPPED);
}

static void member_close(struct member *member, bool is_crash);

static uint64_t channel_delete(struct channel *channel)
{
    uint64_t dropped = channel_purge(channel);
    struct sentence reason =
        sentence("%s was deleted: open it again to use a new channel of that name", channel->name);
    HASH_DEL(channel->space->channels, channel);
    channel->is_deleted = true;
    struct list *sides[] = {&channel->senders, &channel->receivers};
    for (int side = 0; side < 2; side++) {
        list_each (node, sides[side]) {
            struct member *member = owner_of(node, struct member, in_channel);
            member_fault(member, -EIDRM, true, reason.text);
            member_close(member, false);
        }
    }
    return dropped;
}

void channels_delete(struct space *space)
{
    while (space->channels)
        channel_delete(space->channels);
}

/* ---- Members ---- */

struct member *member_find(struct link *link, uint64_t party)
{
    struct member_key key = {link, party};
    struct member *member;
    HASH_FIND(hh, link->core->members, &key, sizeof key, member);
    return member;
}

void member_send(struct member *member, struct op op, struct annex *annex)
{
    op.party = member->key.party;
    link_send(member->key.link, &op, annex);
}

void member_fault(struct member *member, int code, bool is_final, const char *text)
{
    member_send(member, (struct op){.type = OP_FAULT, .status = {.code = code, .flag = is_final}},
                annex_new(text, strlen(text)));
}

static void inspection_begin(struct member *member)
{
    struct channel *channel = member->channel;
    struct list *lists[] = {&channel->out, &channel->again, &channel->ready};
    for (int i = 0; i < 3; i++) {
        list_each (node, lists[i]) {
            struct entry *entry = owner_of(node, struct entry, node);
            if (entry->is_void)
                continue;
            struct handout *handout = handout_new(member, entry, HANDOUT_INSPECTION);
            list_remove(&handout->node);
            list_append(&member->snapshot, &handout->node);
        }
    }
}

static void inspection_continue(struct member *member)
{
    for (struct list *node;
         member->delivered < member->limit && (node = list_pop(&member->snapshot));) {
        list_append(&member->handouts, node);
        handout_deliver(owner_of(node, struct handout, node));
    }
    if (list_is_empty(&member->snapshot) && !member->saw_end) {
        member->saw_end = true;
        member_send(member, (struct op){.type = OP_END}, NULL);
    }
}

static void member_add(struct link *link, const struct op *op, struct channel *channel,
                       const char *client)
{
    struct member *member = must_allocate(sizeof *member);
    struct sentence label = link_is_local(link) ? sentence("%s", client)
                                                : sentence("%s on %s", client, link->peer.name);
    member->key = (struct member_key){link, op->party};
    member->channel = channel;
    member->identity = link->peer.incarnation ^ op->open.port;
    member->role = op->open.settings.role;
    member->flags = op->open.settings.flags;
    member->label = memcpy(must_allocate(strlen(label.text) + 1), label.text, strlen(label.text));
    list_init(&member->parts);
    list_init(&member->handouts);
    list_init(&member->snapshot);
    list_append(&link->members, &member->on_link);
    HASH_ADD(hh, link->core->members, key, sizeof member->key, member);
    channel->references++;
    channel_touch(channel);

    if (member->role == ROLE_RECEIVER && member->flags & FERRY_INSPECT) {
        inspection_begin(member);
        return;
    }
    member->flags &= ~(uint32_t)FERRY_INSPECT;
    channel_configure(channel, &op->open.settings);
    if (member->role == ROLE_SENDER) {
        list_append(&channel->senders, &member->in_channel);
        channel->sender_count++;
        channel->unfinished_senders++;
        mailbox_pair(channel, member);
        return;
    }
    list_append(&channel->receivers, &member->in_channel);
    channel->receiver_count++;
    if (channel->kind == KIND_TOPIC)
        topic_subscribe(member);
    if (channel->kind == KIND_MAILBOX)
        list_each (node, &channel->senders)
            mailbox_pair(channel, owner_of(node, struct member, in_channel));
}

static void member_close(struct member *member, bool is_crash)
{
    struct channel *channel = member->channel;
    if (member->is_closed)
        return;
    member->is_closed = true;
    list_remove(&member->in_channel);
    list_remove(&member->asking);
    list_remove(&member->newly_asking);
    channel_touch(channel);

    if (member->flags & FERRY_INSPECT) {
        list_each (node, &member->snapshot)
            handout_settle(owner_of(node, struct handout, node), OUTCOME_UNSEEN);
    } else if (member->role == ROLE_SENDER) {
        channel->sender_count--;
        channel->unfinished_senders -= !member->has_finished;
        if (channel->kind == KIND_QUEUE && !member->has_finished)
            queue_sender_left(member, is_crash);
        admission_leave(member);
        /* Even a version to which it had not yet added will never be whole now. */
        if (is_crash && member->has_sent_parts)
            topic_drop_unfinished(channel);
    } else {
        channel->receiver_count--;
        if (channel->kind == KIND_TOPIC)
            topic_unsubscribe(member);
        else if (channel->kind == KIND_MAILBOX)
            mailbox_owner_left(channel, member);
    }
}

void channel_report_losses(struct channel *channel, uint64_t count, const char *text)
{
    channel_count_lost(channel, count);
    core_log(channel->space->core, LOG_WARNING, "%s", text);
    if (!channel->receiver_count)
        channel->unreported_losses += count;
    list_each (node, &channel->receivers)
        member_fault(owner_of(node, struct member, in_channel), -ENOLINK, false, text);
}

/* What it has put is lost now, unless it came whole. */
static void member_lose_parts(struct member *member, const char *reason)
{
    struct channel *channel = member->channel;
    uint64_t lost = 0;
    for (struct list *node; (node = list_pop(&member->parts));) {
        struct part *part = owner_of(node, struct part, produced);
        struct entry *entry = part->entry;
        part->producer = NULL;
        if (part->image || entry->is_void)
            continue;
        /* One that a receiver already has is lost only if it comes back. */
        entry->is_void = true;
        if (!list_is_listed(&entry->node) || entry->is_out)
            continue;
        lost++;
        if (channel->kind == KIND_TOPIC)
            topic_lose(entry);
        else
            queue_lose(entry);
    }
    if (lost)
        channel_report_losses(channel, lost,
                              sentence("%s lost %ju message%s with broker %s, which held the "
                                       "tensors (%s): send again",
                                       channel->name, lost, lost == 1 ? "" : "s",
                                       member->key.link->peer.name, reason)
                                  .text);
}

static void member_remove(struct member *member, enum outcome unsettled, const char *reason)
{
    member_close(member, true);
    while (!list_is_empty(&member->handouts))
        handout_settle(owner_of(member->handouts.next, struct handout, node), unsettled);
    member_lose_parts(member, reason);
    HASH_DEL(member->key.link->core->members, member);
    list_remove(&member->on_link);
    list_remove(&member->putting);
    member->channel->references--;
    channel_touch(member->channel);
    free(member->label);
    free(member);
}

void home_link_down(struct link *link, const char *reason)
{
    list_each (node, &link->members)
        member_remove(owner_of(node, struct member, on_link), OUTCOME_DEAD_END, reason);
}

/* ---- Ops ---- */

/* Rather than call a mailbox empty, say that its messages are out of the broker's reach. */
static bool has_direct_messages(struct channel *channel, struct sentence *reason)
{
    struct member *owner = channel->kind == KIND_MAILBOX ? channel_slowest(channel) : NULL;
    if (!owner || !link_is_local(owner->key.link))
        return false;
    uint64_t depth = direct_depth(port_find(channel->space->core, owner->key.party));
    *reason = sentence("the messages of %s (%ju now) go straight to %.150s, which alone can see "
                       "them: let it receive them, or delete the mailbox",
                       channel->name, depth, owner->label);
    return depth;
}

/* Returns 0 or why not, and does a purge or a delete on the spot. */
static int open_check(struct space *space, const struct channel_name *name, const struct op *op,
                      uint64_t *dropped, struct sentence *reason)
{
    struct channel *channel = channel_find(space, name->local);
    uint32_t role = op->open.settings.role;
    bool inspects = role == ROLE_RECEIVER && op->open.settings.flags & FERRY_INSPECT;
    if (channel && (role == ROLE_PURGE || inspects) && has_direct_messages(channel, reason))
        return -EBUSY;
    if (role == ROLE_PURGE || role == ROLE_DELETE) {
        if (channel) {
            *dropped = role == ROLE_PURGE ? channel_purge(channel) : channel_delete(channel);
            return 0;
        }
        *reason = sentence("broker %s has no channel %s: `ferry list` shows those that it has",
                           space->core->self.name, name->local);
        return -ENOENT;
    }
    if (!channel && HASH_COUNT(space->channels) >= space->quotas.channels) {
        *reason = sentence("broker %s is at its limit of %u channels: delete some, or raise "
                           "max_channels in [namespace.%s]",
                           space->core->self.name, space->quotas.channels, space->name);
        return -EDQUOT;
    }
    if (channel && name->kind == KIND_MAILBOX && role == ROLE_RECEIVER && channel->receiver_count &&
        !inspects) {
        *reason = sentence("%s is owned by %s: a mailbox has one receiver, so use another name or "
                           "a queue",
                           channel->name, channel_slowest(channel)->label);
        return -EBUSY;
    }
    return 0;
}

static bool home_open(struct link *link, const struct op *op, const struct annex *annex)
{
    const char *texts[3], *at = annex_text(annex), *end = at + (annex ? annex->bytes : 0);
    for (int i = 0; i < 3; i++) {
        if (at >= end || !text_is_utf8(at, strlen(at)))
            return false;
        texts[i] = at;
        at += strlen(at) + 1;
    }
    struct channel_name name;
    struct sentence reason;
    if (op->open.settings.role < ROLE_SENDER || op->open.settings.role > ROLE_DELETE ||
        member_find(link, op->party) ||
        channel_name_parse(texts[1], &name, reason.text, sizeof reason.text) < 0)
        return false;

    struct op answer = {.type = OP_OPENED, .party = op->party};
    struct space *space = space_find(link->core, texts[0]);
    if (space) {
        answer.status.code = open_check(space, &name, op, &answer.status.count, &reason);
    } else {
        answer.status.code = -ENOENT;
        reason = sentence("broker %s has no namespace %s: add [namespace.%s] to its configuration",
                          link->core->self.name, texts[0], texts[0]);
    }
    link_say(link, &answer, answer.status.code ? reason.text : "");
    if (!answer.status.code && op->open.settings.role <= ROLE_RECEIVER)
        member_add(link, op, channel_make(space, name.local, name.kind), texts[2]);
    return true;
}

static void home_put(struct member *sender, const struct op_message *message, struct annex *annex)
{
    struct channel *channel = sender->channel;
    admission_use(sender, 1, message->reserved_bytes);
    sender->newly_accepted++;
    sender->has_sent = true;
    list_append(&channel->putting, &sender->putting);
    if (sender->is_closed)
        entry_refuse(sender, message, OUTCOME_DROPPED);
    else if (channel->kind == KIND_TOPIC)
        topic_put(sender, message, annex);
    else
        queue_put(sender, message, annex);
}

static void home_ask(struct member *receiver, const struct op *op)
{
    if (receiver->is_closed)
        return;
    receiver->limit = op->ask.limit;
    receiver->ask_serial = op->ask.serial;
    if (op->ask.serial)
        list_append(&receiver->channel->newly_asking, &receiver->newly_asking);
    if (receiver->flags & FERRY_INSPECT)
        inspection_continue(receiver);
    else if (receiver->limit > receiver->delivered)
        list_append(&receiver->channel->asking, &receiver->asking);
    else
        list_remove(&receiver->asking);
}

/* A reply passes through as an entry that is handed straight to the requester. */
static void home_reply(struct member *receiver, const struct op_message *message,
                       struct annex *annex)
{
    struct handout *handout = handout_find(receiver, message->id);
    struct entry *request = handout && handout->kind == HANDOUT_DELIVERY ? handout->entry : NULL;
    struct member *requester =
        request && request->flags & SLOT_REQUEST ? request->parts[0].producer : NULL;
    if (requester) {
        struct entry *reply = entry_new(receiver->channel, message, 1);
        reply->number = request->number;
        entry_set_part(reply, 0, receiver, message, annex);
        handout_deliver(handout_new(requester, reply, HANDOUT_REPLY));
        entry_drop(reply, OUTCOME_NONE);
    } else {
        entry_refuse(receiver, message, OUTCOME_DEAD_END);
    }
    if (request)
        handout_settle(handout, OUTCOME_REPLIED);
}

static bool message_is_sound(const struct link *link, const struct op_message *message,
                             const struct annex *annex)
{
    return message->waybill.origin == link->peer.incarnation &&
           !(message->flags & MESSAGE_HAS_IMAGE) == !annex && message->parts >= 1 &&
           message->parts <= FERRY_PARTS_MAX && message->part < message->parts;
}

bool home_receive(struct link *link, const struct op *op, struct annex *annex)
{
    if (op->type == OP_OPEN)
        return home_open(link, op, annex);
    if (op->type == OP_WHERE) {
        topic_answer_where(link, op);
        return true;
    }
    struct member *member = member_find(link, op->party);
    if (!member)
        return op->type != 0;
    bool is_sender = member->role == ROLE_SENDER;
    struct handout *handout;
    channel_touch(member->channel);

    switch (op->type) {
    case OP_CLOSE:
        member_close(member, op->status.flag);
        return true;
    case OP_GONE:
        /* It has settled all that reached it. */
        member_remove(member, OUTCOME_UNSEEN, "its sender left");
        return true;
    case OP_WANT:
        if (is_sender && !member->is_closed)
            admission_want(member, &op->want.want, op->want.serial);
        return is_sender;
    case OP_RETURN:
        admission_use(member, op->room.messages, op->room.bytes);
        if (op->room.serial)
            admission_recalled(member);
        return true;
    case OP_PUT:
    case OP_REPLY:
        if (is_sender != (op->type == OP_PUT) || !message_is_sound(link, &op->message, annex))
            return false;
        (is_sender ? home_put : home_reply)(member, &op->message, annex);
        return true;
    case OP_FINISH:
        if (is_sender && !member->is_closed)
            queue_finish(member);
        return is_sender;
    case OP_ASK:
        if (!is_sender)
            home_ask(member, op);
        return !is_sender;
    case OP_SETTLE:
        if (op->outcome.outcome == OUTCOME_NONE || op->outcome.outcome > OUTCOME_UNSEEN ||
            op->outcome.outcome == OUTCOME_REPLIED)
            return false;
        if ((handout = handout_find(member, op->outcome.id)))
            handout_settle(handout, op->outcome.outcome);
        return true;
    default:
        return false;
    }
}
