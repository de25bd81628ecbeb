/* broker/core/home/queue.c: queues, and the part of a mailbox that passes through its home.
 *
 * A mailbox is a queue with one receiver, which delivers nothing twice and keeps nothing for an
 * owner who is not there. Where owner and sender are both local, the home only introduces them. */
#include "broker/core/home/channel.h"

#define DEAD_SUFFIX ".dead"

static void enter(struct channel *channel, struct entry *entry)
{
    list_append(&channel->ready, &entry->node);
    channel->depth++;
    channel->bytes += entry->bytes;
    channel->messages_total++;
    channel->bytes_total += entry->bytes;
    channel_touch(channel);
}

static void leave(struct entry *entry)
{
    list_remove(&entry->node);
    entry->channel->depth--;
    entry->channel->bytes -= entry->bytes;
    channel_touch(entry->channel);
}

void queue_put(struct member *sender, const struct op_message *message, struct annex *annex)
{
    struct channel *channel = sender->channel;
    /* A paired sender had this room from an earlier owner, and may since have overtaken it. */
    if (channel->kind == KIND_MAILBOX && (!channel->receiver_count || sender->is_paired)) {
        channel_count_lost(channel, 1);
        entry_refuse(sender, message, OUTCOME_DEAD_END);
        member_fault(
            sender, -EPIPE, false,
            sentence("the owner of %s has gone: send again once it has a new one", channel->name)
                .text);
        return;
    }
    struct entry *entry = entry_new(channel, message, 1);
    if (channel->kind != KIND_MAILBOX)
        entry->flags &= (uint16_t)~SLOT_GIFT;
    entry_set_part(entry, 0, sender, message, annex);
    enter(channel, entry);
}

void queue_lose(struct entry *entry)
{
    leave(entry);
    entry_drop(entry, OUTCOME_LOST);
}

uint64_t queue_purge(struct channel *channel, enum outcome outcome)
{
    uint64_t dropped = channel->depth - channel->unacknowledged;
    struct list *lists[] = {&channel->again, &channel->ready};
    for (int i = 0; i < 2; i++) {
        list_each (node, lists[i]) {
            struct entry *entry = owner_of(node, struct entry, node);
            leave(entry);
            entry_drop(entry, outcome);
        }
    }
    return dropped;
}

/* ---- Failed deliveries ---- */

static bool holds_the_dead(const struct channel *channel)
{
    size_t bytes = strlen(channel->name), suffix_bytes = strlen(DEAD_SUFFIX);
    return strcmp(channel->name + bytes - suffix_bytes, DEAD_SUFFIX) == 0;
}

/* False if the place for the dead is full, so that the message must go on taking up room here. */
static bool set_aside(struct entry *entry)
{
    struct channel *channel = entry->channel;
    size_t bytes = least(strlen(channel->name), FERRY_NAME_MAX - strlen(DEAD_SUFFIX));
    while (!text_is_utf8(channel->name, bytes))
        bytes--;
    struct channel *dead = channel_make(
        channel->space, sentence("%.*s" DEAD_SUFFIX, (int)bytes, channel->name).text, KIND_QUEUE);
    if (dead->depth >= dead->max_messages) {
        core_log(channel->space->core, LOG_WARNING,
                 "%s: a message failed %u times and comes again, because %s is full: purge that",
                 channel->name, entry->deliveries, dead->name);
        return false;
    }
    core_log(channel->space->core, LOG_WARNING, "%s: a message failed %u times and moves to %s",
             channel->name, entry->deliveries, dead->name);
    channel->set_aside_total++;
    channel->space->set_aside_total++;

    leave(entry);
    channel->references--;
    dead->references++;
    entry->channel = dead;
    entry->flags = 0;
    entry->outcome = OUTCOME_SET_ASIDE;
    entry_report(entry);
    enter(dead, entry);
    return true;
}

/* They are delivered before any that have not had a turn, and in their first order. */
static void requeue(struct entry *entry)
{
    struct list *again = &entry->channel->again, *position = again;
    while (position->previous != again &&
           owner_of(position->previous, struct entry, node)->serial > entry->serial)
        position = position->previous;
    list_remove(&entry->node);
    list_append(position, &entry->node);
    channel_touch(entry->channel);
}

void queue_settled(struct entry *entry, enum outcome outcome)
{
    struct channel *channel = entry->channel;
    entry->is_out = false;
    channel->unacknowledged--;
    entry->deliveries -= outcome == OUTCOME_UNSEEN;

    if (outcome == OUTCOME_ACKNOWLEDGED || outcome == OUTCOME_REPLIED) {
        entry->readers = 1;
    } else if (channel->is_deleted) {
        outcome = OUTCOME_DROPPED;
    } else if (channel->kind == KIND_MAILBOX) {
        outcome = outcome == OUTCOME_UNSEEN ? OUTCOME_DEAD_END : outcome;
        channel_count_lost(channel, outcome != OUTCOME_REQUEUED);
    } else if (entry->is_void) {
        struct sentence loss = sentence("%s lost a message with the broker that held its tensors: "
                                        "send it again",
                                        channel->name);
        /* A receiver that could not pull it has been told so by its own broker. */
        if (outcome == OUTCOME_LOST)
            channel_count_lost(channel, 1);
        else
            channel_report_losses(channel, 1, loss.text);
        outcome = OUTCOME_LOST;
    } else {
        if (outcome == OUTCOME_DEAD_END && entry->flags & SLOT_REQUEST) {
            entry->was_abandoned = true;
            entry_report(entry);
        }
        if (entry->deliveries < channel->max_deliveries || holds_the_dead(channel) ||
            !set_aside(entry))
            requeue(entry);
        return;
    }
    leave(entry);
    entry_drop(entry, outcome);
}

/* ---- The end ---- */

/* Only a remote sender comes twice, over one link and then another. */
static bool has_finished_before(const struct member *sender)
{
    const struct channel *channel = sender->channel;
    for (uint32_t i = 0; !link_is_local(sender->key.link) && i < channel->finished_count; i++)
        if (channel->finishers[i] == sender->identity)
            return true;
    return false;
}

static void end_absence(const struct member *sender)
{
    struct channel *channel = sender->channel;
    for (uint32_t i = channel->absentee_count; i--;)
        if (channel->absentees[i] == sender->identity)
            channel->absentees[i] = channel->absentees[--channel->absentee_count];
}

void queue_sender_left(struct member *sender, bool is_crash)
{
    struct channel *channel = sender->channel;
    end_absence(sender);
    if (!is_crash || has_finished_before(sender))
        return;
    if (sender->key.link->state == LINK_UP) {
        channel->has_crash = true;
        return;
    }
    channel->absentees =
        must_resize(channel->absentees, (channel->absentee_count + 1) * sizeof(uint64_t));
    channel->absentees[channel->absentee_count++] = sender->identity;
}

void queue_finish(struct member *sender)
{
    struct channel *channel = sender->channel;
    member_send(sender, (struct op){.type = OP_END}, NULL);
    if (sender->has_finished)
        return;
    sender->has_finished = true;
    channel->unfinished_senders--;
    end_absence(sender);

    /* A sender whose link broke before our answer finishes again, and must count once. */
    if (has_finished_before(sender))
        return;
    channel->finishers =
        must_resize(channel->finishers, (channel->finished_count + 1) * sizeof(uint64_t));
    channel->finishers[channel->finished_count++] = sender->identity;
}

static bool has_ended(const struct channel *channel)
{
    if (channel->depth || !channel->finished_count)
        return false;
    if (channel->expected_senders)
        return channel->finished_count >= channel->expected_senders;
    return !channel->unfinished_senders && !channel->has_crash && !channel->absentee_count;
}

static void announce_end(struct channel *channel)
{
    list_each (node, &channel->receivers) {
        struct member *receiver = owner_of(node, struct member, in_channel);
        if (receiver->saw_end)
            continue;
        if (channel->unreported_losses)
            member_fault(receiver, -ENOLINK, false,
                         sentence("%s has ended, but lost %ju messages with the brokers that held "
                                  "their tensors",
                                  channel->name, channel->unreported_losses)
                             .text);
        receiver->saw_end = channel->end_was_seen = true;
        list_remove(&receiver->asking);
        member_send(receiver, (struct op){.type = OP_END}, NULL);
    }
}

/* ---- Delivery ---- */

void queue_serve(struct channel *channel)
{
    while (channel->depth > channel->unacknowledged && !list_is_empty(&channel->asking)) {
        struct member *receiver = owner_of(list_pop(&channel->asking), struct member, asking);
        struct list *from = list_is_empty(&channel->again) ? &channel->ready : &channel->again;
        struct entry *entry = owner_of(list_pop(from), struct entry, node);
        list_append(&channel->out, &entry->node);
        entry->is_out = true;
        channel->unacknowledged++;
        channel->redelivered_total += entry->deliveries++ > 0;
        handout_deliver(handout_new(receiver, entry, HANDOUT_DELIVERY));
        if (receiver->delivered < receiver->limit)
            list_append(&channel->asking, &receiver->asking);
    }
    if (has_ended(channel))
        announce_end(channel);
}

/* ---- Mailboxes ---- */

void mailbox_pair(struct channel *channel, struct member *sender)
{
    if (channel->kind != KIND_MAILBOX || !channel->receiver_count)
        return;
    struct member *owner = owner_of(channel->receivers.next, struct member, in_channel);
    if (!link_is_local(owner->key.link) || !link_is_local(sender->key.link))
        return;
    sender->is_paired = true;
    member_send(sender,
                (struct op){.type = OP_PAIR,
                            .pair = {owner->key.party, channel->max_bytes, channel->max_messages}},
                NULL);
}

void mailbox_owner_left(struct channel *channel, const struct member *owner)
{
    struct sentence reason = sentence("%.150s, the owner of %s, has gone: send again once it has a "
                                      "new one",
                                      owner->label, channel->name);
    channel_count_lost(channel, queue_purge(channel, OUTCOME_DEAD_END));
    admission_recall(channel);
    list_each (node, &channel->senders) {
        struct member *sender = owner_of(node, struct member, in_channel);
        if (sender->has_sent)
            member_fault(sender, -EPIPE, false, reason.text);
        sender->has_sent = sender->is_paired = sender->was_refused = false;
    }
}
