/* broker/core/home/entry.c: what a home holds, and its deliveries. An origin keeps a message's
 * memory until the entry's last reference goes, so each handout can still be pulled. */
#include "broker/core/edge/cargo.h"
#include "broker/core/home/channel.h"

static size_t entry_bytes(uint32_t parts)
{
    return sizeof(struct entry) + parts * sizeof(struct part);
}

struct entry *entry_new(struct channel *channel, const struct op_message *message, uint32_t parts)
{
    struct core *core = channel->space->core;
    struct entry *entry = stock_take(&core->stock, entry_bytes(parts));
    entry->channel = channel;
    entry->serial = ++core->last_id;
    entry->number = message->number;
    entry->flags = message->flags & (SLOT_REQUEST | SLOT_GIFT);
    entry->references = 1;
    entry->part_count = parts;
    channel->references++;
    core->entry_count++;
    return entry;
}

static void tell_producer(struct member *producer, uint64_t cargo, enum outcome outcome,
                          uint32_t readers, uint32_t flags)
{
    if (producer)
        member_send(producer,
                    (struct op){.type = OP_OUTCOME, .outcome = {cargo, outcome, readers, flags}},
                    NULL);
}

static void part_clear(struct part *part, enum outcome outcome)
{
    struct entry *entry = part->entry;
    if (!part->is_present)
        return;
    tell_producer(part->producer, part->waybill.cargo, outcome, entry->readers, OUTCOME_IS_FINAL);
    entry->bytes -= part->waybill.bytes;
    entry->present--;
    list_remove(&part->produced);
    annex_drop(part->image);
    free(part->holders);
    *part = (struct part){0};
}

void entry_set_part(struct entry *entry, uint32_t index, struct member *producer,
                    const struct op_message *message, struct annex *annex)
{
    struct part *part = &entry->parts[index];
    part_clear(part, OUTCOME_DROPPED);
    *part = (struct part){.entry = entry,
                          .waybill = message->waybill,
                          .image = annex_share(annex),
                          .producer = producer,
                          .is_present = true};
    list_append(&producer->parts, &part->produced);
    entry->bytes += part->waybill.bytes;
    entry->present++;
}

void entry_report(struct entry *entry)
{
    uint32_t flags = (entry->is_retained ? OUTCOME_IS_KEPT : 0) |
                     (entry->was_abandoned ? OUTCOME_WAS_ABANDONED : 0);
    for (uint32_t i = 0; i < entry->part_count; i++)
        tell_producer(entry->parts[i].producer, entry->parts[i].waybill.cargo, entry->outcome,
                      entry->readers, flags);
}

void entry_drop(struct entry *entry, enum outcome outcome)
{
    bool is_news = outcome != OUTCOME_NONE && entry->outcome == OUTCOME_NONE;
    if (is_news)
        entry->outcome = outcome;
    if (--entry->references) {
        if (is_news)
            entry_report(entry);
        return;
    }
    for (uint32_t i = 0; i < entry->part_count; i++)
        part_clear(&entry->parts[i], entry->outcome);
    struct core *core = entry->channel->space->core;
    entry->channel->references--;
    core->entry_count--;
    channel_touch(entry->channel);
    stock_give(&core->stock, entry, entry_bytes(entry->part_count));
}

void entry_refuse(struct member *producer, const struct op_message *message, enum outcome outcome)
{
    tell_producer(producer, message->waybill.cargo, outcome, 0,
                  OUTCOME_IS_FINAL | OUTCOME_WAS_REFUSED);
}

struct handout *handout_new(struct member *member, struct entry *entry, enum handout_kind kind)
{
    struct core *core = member->channel->space->core;
    struct handout *handout = stock_take(&core->stock, sizeof *handout);
    handout->id = ++core->last_id;
    handout->kind = kind;
    handout->member = member;
    handout->entry = entry;
    entry->references++;
    member->handout_count++;
    list_append(&member->handouts, &handout->node);
    HASH_ADD(hh, core->handouts, id, sizeof handout->id, handout);
    return handout;
}

struct handout *handout_find(struct member *member, uint64_t id)
{
    struct handout *handout;
    HASH_FIND(hh, member->channel->space->core->handouts, &id, sizeof id, handout);
    return handout && handout->member == member ? handout : NULL;
}

/* The message itself if it is small, else its origin's address, a NUL and its name. */
static struct annex *part_annex(struct part *part, struct link *link, uint16_t *flags)
{
    struct annex *image = annex_share(part->image);
    struct link *source = part->producer ? part->producer->key.link : NULL;
    if (!image && source && link_is_local(source) && !link_is_local(link))
        image = cargo_pack(cargo_original(part->entry->channel->space, part->waybill.cargo));
    if (image) {
        *flags |= MESSAGE_HAS_IMAGE;
        return image;
    }
    if (!source || source == link)
        return NULL;
    char origin[2 * (FERRY_NAME_MAX + 1)];
    int bytes =
        snprintf(origin, sizeof origin, "%s%c%s", source->peer.address, 0, source->peer.name);
    return annex_new(origin, (size_t)bytes);
}

void handout_deliver(struct handout *handout)
{
    struct member *member = handout->member;
    struct entry *entry = handout->entry;
    member->delivered++;
    for (uint32_t i = 0; i < entry->part_count; i++) {
        struct op op = {.type = OP_DELIVER,
                        .message = {.waybill = entry->parts[i].waybill,
                                    .id = handout->id,
                                    .number = entry->number,
                                    .deliveries = entry->deliveries,
                                    .flags = handout->kind == HANDOUT_DELIVERY ? entry->flags : 0,
                                    .part = (uint16_t)i,
                                    .parts = (uint16_t)entry->part_count}};
        struct annex *annex = part_annex(&entry->parts[i], member->key.link, &op.message.flags);
        member_send(member, op, annex);
    }
}

void handout_settle(struct handout *handout, enum outcome outcome)
{
    struct member *member = handout->member;
    struct entry *entry = handout->entry;
    enum handout_kind kind = handout->kind;
    struct core *core = member->channel->space->core;
    HASH_DEL(core->handouts, handout);
    list_remove(&handout->node);
    member->handout_count--;
    stock_give(&core->stock, handout, sizeof *handout);

    if (kind == HANDOUT_DELIVERY && member->channel->kind != KIND_TOPIC) {
        /* The queue's reference is left as the last, so the producer is told once, not twice. */
        entry->references--;
        queue_settled(entry, outcome);
        return;
    }
    if (kind == HANDOUT_DELIVERY)
        topic_settled(member, entry, outcome);
    entry_drop(entry, kind == HANDOUT_REPLY ? outcome : OUTCOME_NONE);
}
