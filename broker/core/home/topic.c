/* broker/core/home/topic.c: versions, their subscribers, and the tree by which hosts relay them.
 *
 * A complete version stays in the channel while it is retained or owed to somebody. A subscriber
 * is owed one version at most, unless it wants them all; then it is owed every later one too. */
#include "broker/core/home/channel.h"

#define RELAY_FAN_OUT 2

static struct entry *version_at(struct list *head, struct list *node)
{
    return node == head ? NULL : owner_of(node, struct entry, node);
}

static struct entry *version_after(struct entry *version)
{
    return version_at(&version->channel->ready, version->node.next);
}

static bool wants_all(const struct member *receiver)
{
    return receiver->flags & FERRY_ALL_VERSIONS;
}

/* ---- A version's life ---- */

static void retire_if_unneeded(struct entry *version)
{
    struct channel *channel = version->channel;
    if (version->is_retained || version->owed || !list_is_listed(&version->node))
        return;
    list_remove(&version->node);
    channel->depth--;
    channel->bytes -= version->bytes;
    entry_drop(version, OUTCOME_NONE);
}

static void unretain(struct entry *version)
{
    if (version->is_retained) {
        version->is_retained = false;
        version->channel->retained_count--;
        entry_report(version);
    }
    retire_if_unneeded(version);
}

static void trim_retained(struct channel *channel)
{
    list_each (node, &channel->ready) {
        if (channel->retained_count <= channel->retain)
            break;
        unretain(owner_of(node, struct entry, node));
    }
}

static void owe(struct member *receiver, struct entry *version)
{
    version->owed++;
    if (!receiver->owed)
        receiver->owed = version;
    if (wants_all(receiver) && version->awaited++ == 0) {
        version->channel->awaited_count++;
        version->channel->awaited_bytes += version->bytes;
    }
}

static void stop_awaiting(struct member *receiver, struct entry *version)
{
    if (wants_all(receiver) && --version->awaited == 0) {
        version->channel->awaited_count--;
        version->channel->awaited_bytes -= version->bytes;
        channel_touch(version->channel);
    }
}

/* Move past the version that it is owed, which it has been handed or will not get. */
static void pass(struct member *receiver, bool was_handed)
{
    struct entry *version = receiver->owed;
    receiver->owed = wants_all(receiver) ? version_after(version) : NULL;
    if (!was_handed)
        stop_awaiting(receiver, version);
    version->owed--;
    retire_if_unneeded(version);
}

static void drop_unfinished(struct entry *version)
{
    list_remove(&version->node);
    version->channel->unfinished_count--;
    entry_drop(version, OUTCOME_DROPPED);
}

void topic_drop_unfinished(struct channel *channel)
{
    list_each (node, &channel->unfinished)
        drop_unfinished(owner_of(node, struct entry, node));
}

static void complete(struct channel *channel, struct entry *version)
{
    list_remove(&version->node);
    channel->unfinished_count--;
    list_each (node, &channel->unfinished)
        if (owner_of(node, struct entry, node)->number <= version->number)
            drop_unfinished(owner_of(node, struct entry, node));

    list_append(&channel->ready, &version->node);
    channel->has_version = true;
    channel->version = version->number;
    channel->depth++;
    channel->bytes += version->bytes;
    channel->messages_total++;
    channel->bytes_total += version->bytes;
    list_each (node, &channel->receivers) {
        struct member *receiver = owner_of(node, struct member, in_channel);
        if (receiver->owed && !wants_all(receiver))
            pass(receiver, false);
        owe(receiver, version);
    }
    if (!channel->retain) {
        retire_if_unneeded(version);
        return;
    }
    /* The old one first, so that its origin never counts both as kept. */
    channel->retained_count++;
    version->is_retained = true;
    trim_retained(channel);
    entry_report(version);
}

/* Nobody gets it from now on, and those who wait for versions are not held up by it. */
static void skip_void_versions(struct channel *channel)
{
    list_each (node, &channel->receivers) {
        struct member *receiver = owner_of(node, struct member, in_channel);
        while (receiver->owed && receiver->owed->is_void)
            pass(receiver, false);
    }
}

void topic_lose(struct entry *version)
{
    struct channel *channel = version->channel;
    if (version->present < version->part_count) {
        drop_unfinished(version);
        return;
    }
    unretain(version);
    skip_void_versions(channel);
}

uint64_t topic_purge(struct channel *channel)
{
    uint64_t dropped = channel->depth + channel->unfinished_count;
    topic_drop_unfinished(channel);
    list_each (node, &channel->ready) {
        struct entry *version = owner_of(node, struct entry, node);
        version->is_void = true;
        unretain(version);
    }
    skip_void_versions(channel);
    channel->has_version = false;
    channel->version = 0;
    return dropped;
}

/* ---- Publishers ---- */

static struct entry *unfinished_version(struct channel *channel, uint64_t number)
{
    list_each (node, &channel->unfinished)
        if (owner_of(node, struct entry, node)->number == number)
            return owner_of(node, struct entry, node);
    return NULL;
}

static int check_number(struct channel *channel, const struct want *want, struct sentence *reason)
{
    if (!(want->flags & SLOT_NUMBERED))
        return 0;
    if (channel->has_version && want->version <= channel->version) {
        *reason =
            sentence("%s already has version %ju, so version %ju comes too late: use a higher "
                     "number, or purge the topic to start again",
                     channel->name, channel->version, want->version);
        return -ESTALE;
    }
    struct entry *version = unfinished_version(channel, want->version);
    if (version && version->part_count != want->parts) {
        *reason = sentence("version %ju of %s has %u parts, not %u: all its publishers must agree",
                           want->version, channel->name, version->part_count, want->parts);
        return -EINVAL;
    }
    /* A part whose publisher has left may be replaced, as when a job starts again. */
    struct member *rival =
        version && want->part < want->parts ? version->parts[want->part].producer : NULL;
    if (rival && !rival->is_closed) {
        *reason = sentence("part %u of version %ju of %s has already come from %.150s: give each "
                           "publisher a part of its own",
                           want->part, want->version, channel->name, rival->label);
        return -EINVAL;
    }
    return 0;
}

/* A rank that runs ahead must leave room for the parts of the others, which are always let in. */
static int check_new_version(struct channel *channel, const struct want *want,
                             struct sentence *reason)
{
    uint64_t bytes = 0;
    list_each (node, &channel->unfinished)
        bytes += owner_of(node, struct entry, node)->bytes;
    if (channel->unfinished_count >= UNFINISHED_VERSIONS_MAX)
        *reason =
            sentence("%s is at its limit of %d unfinished versions: check that every part has "
                     "a publisher, or purge the topic",
                     channel->name, UNFINISHED_VERSIONS_MAX);
    else if (want->bytes > excess(channel->max_bytes, bytes))
        *reason =
            sentence("%s is at its max_bytes of %s with %u unfinished versions: check that every "
                     "part has a publisher, or purge the topic",
                     channel->name, size_text(channel->max_bytes).text, channel->unfinished_count);
    else
        return 0;
    return -ETIMEDOUT;
}

int topic_admits(struct channel *channel, const struct want *want, struct sentence *reason)
{
    int code = check_number(channel, want, reason);
    if (code)
        return code;
    /* Parts reserve nothing against each other, because together they make one version. */
    uint64_t ahead = channel->awaited_count + (want->parts > 1 ? 0 : channel->reserved_messages);
    if (channel->strict_count &&
        (ahead >= channel->max_messages ||
         want->bytes > channel->max_bytes - least(channel->awaited_bytes, channel->max_bytes))) {
        *reason = sentence("%s waits for %.150s, which takes every version and is %ju behind: let "
                           "it catch up, or raise max_messages (%u) or max_bytes",
                           channel->name, channel_slowest(channel)->label, channel->awaited_count,
                           channel->max_messages);
        return -ETIMEDOUT;
    }
    return want->parts > 1 && !unfinished_version(channel, want->version)
               ? check_new_version(channel, want, reason)
               : 0;
}

void topic_put(struct member *sender, const struct op_message *message, struct annex *annex)
{
    struct channel *channel = sender->channel;
    struct want want = {.version = message->number,
                        .part = message->part,
                        .parts = message->parts,
                        .flags = message->flags};
    struct sentence reason;
    int code = check_number(channel, &want, &reason);
    if (code) {
        /* Another publisher came between its grant and its put. */
        member_fault(sender, code, false, reason.text);
        entry_refuse(sender, message, OUTCOME_DROPPED);
        return;
    }
    bool is_numbered = message->flags & SLOT_NUMBERED;
    struct entry *version = is_numbered ? unfinished_version(channel, message->number) : NULL;
    if (!version) {
        version = entry_new(channel, message, is_numbered ? message->parts : 1);
        version->number = is_numbered ? message->number : channel->version + 1;
        version->flags = SLOT_NUMBERED;
        version->deliveries = 1;
        list_append(&channel->unfinished, &version->node);
        channel->unfinished_count++;
    }
    sender->has_sent_parts |= version->part_count > 1;
    entry_set_part(version, is_numbered ? message->part : 0, sender, message, annex);
    if (version->present == version->part_count)
        complete(channel, version);
}

/* ---- Subscribers ---- */

void topic_subscribe(struct member *receiver)
{
    struct channel *channel = receiver->channel;
    struct entry *start = NULL;
    channel->strict_count += wants_all(receiver);
    trim_retained(channel);
    list_each (node, &channel->ready) {
        struct entry *version = owner_of(node, struct entry, node);
        if (version->is_retained && !(start && wants_all(receiver)))
            start = version;
    }
    for (; start; start = wants_all(receiver) ? version_after(start) : NULL)
        owe(receiver, start);
}

void topic_unsubscribe(struct member *receiver)
{
    receiver->channel->strict_count -= wants_all(receiver);
    while (receiver->owed)
        pass(receiver, false);
}

void topic_settled(struct member *receiver, struct entry *version, enum outcome outcome)
{
    stop_awaiting(receiver, version);
    if (outcome == OUTCOME_ACKNOWLEDGED) {
        version->readers++;
        entry_report(version);
    }
}

void topic_serve(struct channel *channel)
{
    trim_retained(channel);
    list_each (node, &channel->asking) {
        struct member *receiver = owner_of(node, struct member, asking);
        while (receiver->owed && receiver->delivered < receiver->limit) {
            bool is_handed = !receiver->owed->is_void;
            if (is_handed)
                handout_deliver(handout_new(receiver, receiver->owed, HANDOUT_DELIVERY));
            pass(receiver, is_handed);
        }
        if (receiver->delivered >= receiver->limit)
            list_remove(node);
    }
}

/* ---- Relays ---- */

static bool still_subscribes(struct core *core, const struct holder *holder)
{
    struct member_key key = {holder->link, holder->party};
    struct member *member;
    HASH_FIND(hh, core->members, &key, sizeof key, member);
    return member && !member->is_closed &&
           member->key.link->peer.incarnation == holder->incarnation;
}

/* The first host to ask pulls from the origin, and each later one from the earliest that still has
 * its subscriber and serves fewer than two. Only earlier hosts are named, so none waits in a ring.
 */
static struct link *choose_relay(struct core *core, struct part *part, uint64_t asker)
{
    /* Nobody can be waiting on the latest to ask once they have left, so they may ask anew. */
    while (part->holder_count && !still_subscribes(core, &part->holders[part->holder_count - 1]))
        part->holder_count--;

    struct holder *chosen = NULL;
    for (size_t i = 0; i < part->holder_count; i++) {
        struct holder *holder = &part->holders[i];
        if (holder->incarnation == asker)
            return NULL;
        if (!chosen && holder->served < RELAY_FAN_OUT && still_subscribes(core, holder))
            chosen = holder;
    }
    if (!chosen)
        return NULL;
    chosen->served++;
    return chosen->link;
}

void topic_answer_where(struct link *link, const struct op *op)
{
    struct op answer = {.type = OP_SOURCE, .party = op->party};
    struct handout *handout;
    HASH_FIND(hh, link->core->handouts, &op->where.handout, sizeof op->where.handout, handout);
    if (!handout || handout->member->key.link != link ||
        op->where.part >= handout->entry->part_count) {
        link_send(link, &answer, NULL);
        return;
    }
    struct part *part = &handout->entry->parts[op->where.part];
    struct link *relay = choose_relay(link->core, part, link->peer.incarnation);
    answer.pin.origin = relay ? relay->peer.incarnation : 0;
    link_say(link, &answer, relay ? relay->peer.address : "");

    part->holders = must_resize(part->holders, (part->holder_count + 1) * sizeof *part->holders);
    part->holders[part->holder_count++] =
        (struct holder){link->peer.incarnation, handout->member->key.party, link, 0};
}
