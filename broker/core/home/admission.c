/* broker/core/home/admission.c: who may send, and how much.
 *
 * Room is reserved before a message is sent, so a channel's bounds are exact and a send that times
 * out has sent nothing. A sender asks for each large message. For small ones it is given credits in
 * advance, so that it need not wait for the home at all; they are recalled when others need room.
 */
#include "broker/core/home/channel.h"

#define CREDITS_MOST 256

static void want_end(struct member *sender)
{
    sender->channel->wanting_count -= list_is_listed(&sender->wanting);
    list_remove(&sender->wanting);
}

void admission_want(struct member *sender, const struct want *want, uint32_t serial)
{
    want_end(sender);
    if (!want->is_active)
        return;
    sender->want = *want;
    sender->want_serial = serial;
    sender->was_refused = false;
    list_append(&sender->channel->wanting, &sender->wanting);
    sender->channel->wanting_count++;
}

static void reserve(struct member *sender, uint32_t type, uint64_t messages, uint64_t bytes)
{
    sender->reserved_messages += messages;
    sender->reserved_bytes += bytes;
    sender->channel->reserved_messages += messages;
    sender->channel->reserved_bytes += bytes;
    member_send(sender,
                (struct op){.type = type, .room = {bytes, (uint32_t)messages, sender->want_serial}},
                NULL);
}

void admission_use(struct member *sender, uint64_t messages, uint64_t bytes)
{
    /* Room that was given over an earlier link is not on our books. */
    messages = least(messages, sender->reserved_messages);
    sender->reserved_messages -= messages;
    bytes =
        sender->reserved_messages ? least(bytes, sender->reserved_bytes) : sender->reserved_bytes;
    sender->reserved_bytes -= bytes;
    sender->channel->reserved_messages -= messages;
    sender->channel->reserved_bytes -= bytes;
}

void admission_recall(struct channel *channel)
{
    for (struct list *node; (node = list_pop(&channel->credited));) {
        struct member *sender = owner_of(node, struct member, credited);
        if (!sender->reserved_messages)
            continue;
        sender->is_recalled = true;
        channel->recall_count++;
        member_send(sender, (struct op){.type = OP_RECALL}, NULL);
    }
}

void admission_recalled(struct member *sender)
{
    sender->channel->recall_count -= sender->is_recalled;
    sender->is_recalled = false;
}

void admission_leave(struct member *sender)
{
    want_end(sender);
    admission_use(sender, UINT64_MAX, UINT64_MAX);
    admission_recalled(sender);
    list_remove(&sender->credited);
}

static uint64_t free_messages(const struct channel *channel)
{
    if (channel->kind == KIND_MAILBOX && !channel->receiver_count)
        return 0;
    return excess(channel->max_messages, channel->depth + channel->reserved_messages);
}

static uint64_t free_bytes(const struct channel *channel)
{
    return excess(channel->max_bytes, channel->bytes + channel->reserved_bytes);
}

static void give_credits(struct member *sender)
{
    struct channel *channel = sender->channel;
    if (channel->kind == KIND_TOPIC || sender->is_closed || sender->is_paired ||
        sender->is_recalled || sender->reserved_messages > CREDITS_MOST / 2)
        return;
    uint64_t room = least(free_messages(channel), free_bytes(channel) / CREDIT_BYTES);
    uint64_t count =
        least(room / (channel->wanting_count + 1), CREDITS_MOST - sender->reserved_messages);
    if (!count)
        return;
    reserve(sender, OP_CREDIT, count, count * CREDIT_BYTES);
    list_append(&channel->credited, &sender->credited);
}

static struct sentence why_full(struct channel *channel)
{
    struct member *slowest = channel_slowest(channel);
    if (channel->kind == KIND_MAILBOX && !slowest)
        return sentence("%s has no owner: start its receiver, or use a queue, which keeps messages "
                        "until one comes",
                        channel->name);
    struct sentence holder = slowest ? sentence("%.150s has %ju of them unsettled", slowest->label,
                                                slowest->handout_count)
                                     : sentence("it has no receiver");
    if (!free_messages(channel))
        return sentence("%s is full, at its max_messages of %u, and %s: receive faster, or raise "
                        "that bound",
                        channel->name, channel->max_messages, holder.text);
    return sentence(
        "%s is full, with messages of %s and a max_bytes of %s, and %s: receive faster, "
        "or raise that bound",
        channel->name, size_text(channel->bytes).text, size_text(channel->max_bytes).text,
        holder.text);
}

static void refuse(struct member *sender, int code, const char *reason)
{
    sender->was_refused = true;
    member_send(sender, (struct op){.type = OP_REFUSE, .status = {sender->want_serial, code, 0}},
                annex_new(reason, strlen(reason)));
}

/* Returns whether the sender still waits. */
static bool consider(struct member *sender, bool is_first)
{
    struct channel *channel = sender->channel;
    uint64_t bytes = sender->want.bytes;
    struct sentence reason;
    int code = 0;
    if (bytes > channel->max_bytes) {
        code = -EMSGSIZE;
        reason = sentence("the message has %s, but %s has a max_bytes of %s: raise that bound",
                          size_text(bytes).text, channel->name, size_text(channel->max_bytes).text);
    } else if (channel->kind == KIND_TOPIC) {
        code = topic_admits(channel, &sender->want, &reason);
    } else if (!is_first || !free_messages(channel) || bytes > free_bytes(channel)) {
        /* It is not full until the credits that others sit on have come back. */
        admission_recall(channel);
        if (!sender->was_refused && !channel->recall_count)
            refuse(sender, -ETIMEDOUT, why_full(channel).text);
        return true;
    }
    if (code && (code != -ETIMEDOUT || !sender->was_refused))
        refuse(sender, code, reason.text);
    if (code == -ETIMEDOUT)
        return true;
    want_end(sender);
    if (!code)
        reserve(sender, OP_GRANT, 1, bytes);
    if (!code && bytes <= CREDIT_BYTES)
        give_credits(sender);
    return false;
}

void admission_serve(struct channel *channel)
{
    bool somebody_waits = false;
    list_each (node, &channel->wanting) {
        struct member *sender = owner_of(node, struct member, wanting);
        if (!sender->is_paired)
            somebody_waits |= consider(sender, !somebody_waits);
    }
    for (struct list *node; (node = list_pop(&channel->putting));) {
        struct member *sender = owner_of(node, struct member, putting);
        member_send(sender,
                    (struct op){.type = OP_ACCEPTED, .status.count = sender->newly_accepted}, NULL);
        sender->newly_accepted = 0;
        if (!somebody_waits && list_is_listed(&sender->credited))
            give_credits(sender);
    }
}
