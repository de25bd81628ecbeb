/* broker/core/home/channel.h: a channel at its home.
 *
 * A member stands for a port, here or on a peer. An entry stands for a message, or for a version
 * with all its parts. A handout is one delivery of an entry that awaits its outcome.
 *
 * Ops only change the records and mark the channel; it is served once, when the batch is through.
 * A channel and its entries are freed only then, or by the entry's last reference. */
#pragma once
#include "broker/core/link.h"

#define DEFAULT_MAX_MESSAGES 1024
#define DEFAULT_VERSIONS_AHEAD 2
#define DEFAULT_MAX_DELIVERIES 5
#define UNFINISHED_VERSIONS_MAX 64

/* A broker that has asked for a part, and so can pass it on. */
struct holder {
    uint64_t incarnation, party; /* of the subscriber on whose behalf it asked */
    struct link *link;           /* valid only if that member can still be found */
    unsigned served;
};

struct part {
    struct entry *entry;
    struct waybill waybill;
    struct annex *image;
    struct member *producer; /* NULL once its link has ended */
    struct list produced;
    bool is_present;
    struct holder *holders;
    size_t holder_count;
};

struct entry {
    struct channel *channel;
    struct list node;
    uint64_t serial, number, bytes;
    uint32_t references, deliveries, readers;
    uint16_t flags;
    enum outcome outcome;
    bool is_out;  /* a queue's receiver has it */
    bool is_void; /* lost or purged: deliver it no more */
    bool was_abandoned;

    /* A version. */
    bool is_retained;
    uint32_t owed;       /* subscribers that have yet to be handed it */
    uint32_t awaited;    /* subscribers to every version that have yet to finish with it */
    uint32_t present;    /* parts that are in */
    uint32_t part_count; /* 1 for any other entry */
    struct part parts[];
};

enum handout_kind { HANDOUT_DELIVERY, HANDOUT_INSPECTION, HANDOUT_REPLY };

struct handout {
    uint64_t id;
    enum handout_kind kind;
    struct member *member;
    struct entry *entry;
    struct list node;
    UT_hash_handle hh;
};

struct member {
    struct member_key {
        struct link *link;
        uint64_t party;
    } key;
    UT_hash_handle hh;
    struct channel *channel;
    struct list on_link, in_channel;
    enum port_role role;
    uint32_t flags;
    uint64_t identity; /* the same for one port over all its links */
    char *label;       /* the client, for stats and errors */
    bool is_closed;
    struct list parts; /* that it has put, and that are still held */
    struct list handouts;
    uint64_t handout_count;

    /* A sender. */
    struct want want;
    uint32_t want_serial;
    bool was_refused, is_recalled, is_paired, has_sent, has_sent_parts, has_finished;
    uint64_t reserved_messages, reserved_bytes;
    uint64_t newly_accepted;
    struct list wanting, credited, putting;

    /* A receiver. */
    uint64_t limit, delivered, ask_serial;
    bool saw_end;
    struct list asking, newly_asking;
    struct entry *owed;   /* topics: the next version for it */
    struct list snapshot; /* inspection: handouts that are yet to be delivered */
};

struct channel {
    UT_hash_handle hh;
    struct space *space;
    enum channel_kind kind;
    bool is_deleted;
    struct task serve;
    size_t references; /* members and entries */

    uint64_t max_bytes;
    uint32_t max_messages, max_deliveries, expected_senders, retain;

    struct list senders, receivers; /* that are open; inspectors are in neither */
    uint32_t sender_count, receiver_count;
    struct list wanting, credited, putting, asking;
    struct list newly_asking; /* to be told if there is nothing for them */
    uint32_t wanting_count, recall_count;
    uint64_t reserved_messages, reserved_bytes;

    /* Queues and mailboxes: waiting, waiting again, and handed out. Topics: complete versions and
     * unfinished ones, each by number. */
    struct list ready, again, out, unfinished;
    uint64_t depth, bytes, unacknowledged;

    /* A queue's end. */
    uint64_t *finishers,
        *absentees; /* identities; an absentee went with its link, and may return */
    uint32_t finished_count, absentee_count, unfinished_senders;
    bool has_crash, end_was_seen;
    uint64_t unreported_losses;

    /* A topic. */
    bool has_version;
    uint64_t version;
    uint32_t unfinished_count, retained_count, strict_count;
    uint64_t awaited_count, awaited_bytes;

    uint64_t messages_total, bytes_total, redelivered_total, set_aside_total, lost_total;
    uint32_t retired_latency[LATENCY_BUCKETS]; /* of local receivers that are gone */
    char name[];
};

/* channel.c */

/** False if the op makes no sense. */
bool home_receive(struct link *link, const struct op *op, struct annex *annex);
void home_link_down(struct link *link, const char *reason);
void channels_delete(struct space *space);

struct channel *channel_find(struct space *space, const char *name);
struct channel *channel_make(struct space *space, const char *name, enum channel_kind kind);

/** Have the channel served, and freed if nothing is left of it. */
void channel_touch(struct channel *channel);
void channel_count_lost(struct channel *channel, uint64_t count);

/** Count them, log `text`, and tell the receivers. */
void channel_report_losses(struct channel *channel, uint64_t count, const char *text);

struct member *member_find(struct link *link, uint64_t party);
void member_send(struct member *member, struct op op, struct annex *annex);
void member_fault(struct member *member, int code, bool is_final, const char *text);

/** The receiver with the most unsettled messages, which senders are likeliest to wait for. */
struct member *channel_slowest(struct channel *channel);

/* admission.c: room for senders */

void admission_want(struct member *sender, const struct want *want, uint32_t serial);
void admission_use(struct member *sender, uint64_t messages, uint64_t bytes);
void admission_recalled(struct member *sender);
void admission_recall(struct channel *channel);
void admission_leave(struct member *sender);
void admission_serve(struct channel *channel);

/* entry.c */

/** An entry with one reference and no part yet. */
struct entry *entry_new(struct channel *channel, const struct op_message *message, uint32_t parts);
void entry_set_part(struct entry *entry, uint32_t index, struct member *producer,
                    const struct op_message *message, struct annex *annex);

/** Tell the producers how it stands. */
void entry_report(struct entry *entry);

/** Drop a reference. The first outcome that is not OUTCOME_NONE stands. */
void entry_drop(struct entry *entry, enum outcome outcome);

/** Tell a producer that what it has just put was not taken. */
void entry_refuse(struct member *producer, const struct op_message *message, enum outcome outcome);

struct handout *handout_new(struct member *member, struct entry *entry, enum handout_kind kind);
struct handout *handout_find(struct member *member, uint64_t id);
void handout_deliver(struct handout *handout);
void handout_settle(struct handout *handout, enum outcome outcome);

/* queue.c: queues and mailboxes */

void queue_put(struct member *sender, const struct op_message *message, struct annex *annex);
void queue_settled(struct entry *entry, enum outcome outcome);
void queue_lose(struct entry *entry);
uint64_t queue_purge(struct channel *channel, enum outcome outcome);
void queue_finish(struct member *sender);

/** A sender that has not finished has closed, crashed or lost its link. */
void queue_sender_left(struct member *sender, bool is_crash);
void queue_serve(struct channel *channel);
void mailbox_pair(struct channel *channel, struct member *sender);
void mailbox_owner_left(struct channel *channel, const struct member *owner);

/* topic.c */

/** 0 if this may be published, -ETIMEDOUT if not yet, else why never. */
int topic_admits(struct channel *channel, const struct want *want, struct sentence *reason);
void topic_put(struct member *sender, const struct op_message *message, struct annex *annex);
void topic_subscribe(struct member *receiver);
void topic_unsubscribe(struct member *receiver);
void topic_settled(struct member *receiver, struct entry *version, enum outcome outcome);
void topic_lose(struct entry *version);
void topic_drop_unfinished(struct channel *channel);
uint64_t topic_purge(struct channel *channel);
void topic_serve(struct channel *channel);
void topic_answer_where(struct link *link, const struct op *op);
