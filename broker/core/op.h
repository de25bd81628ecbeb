/* broker/core/op.h: what edges and homes say to each other, within a broker and between brokers.
 *
 * Every conversation is begun by a party (link.h), and each op names it. A frame is a run of ops,
 * each followed by its annex and padded to 8 bytes. Fields are little-endian. */
#pragma once
#include "common/lane.h"

/* Also the largest message that travels whole, rather than being pulled. */
#define ANNEX_MAX 49152

enum op_type {
    /* From a port to its channel's home. */
    OP_OPEN = 1, /* open; annex: namespace, channel and client, each with its NUL */
    OP_CLOSE,    /* status.flag: it crashed. Settles and replies may still follow. */
    OP_GONE,     /* the last op of a port */
    OP_WANT,     /* want: room for one message; replaces the last want, or withdraws it */
    OP_RETURN,   /* room: unused; `serial` is 1 if this answers a recall */
    OP_PUT,      /* message, in room that was granted or credited */
    OP_FINISH,
    OP_ASK,    /* ask: deliver until `limit` messages have been delivered in all */
    OP_SETTLE, /* outcome of the handout `id` */
    OP_REPLY,  /* message: answers the handout `id` */

    /* From any party, to the broker that can answer. */
    OP_WHERE,   /* where: from whom should this part of a version be pulled? */
    OP_PIN,     /* pin: keep this message until OP_UNPIN or the link's end; annex: namespace */
    OP_CONFIRM, /* status.count: a pinning party. Is its message still there? */
    OP_UNPIN,
    OP_QUERY, /* status.flag: wants the report; annex: namespace */

    /* To a party. */
    OP_FIRST_ANSWER,
    OP_OPENED = OP_FIRST_ANSWER, /* status; annex: why not */
    OP_GRANT,                    /* room: for the want `serial` */
    OP_CREDIT,                   /* room: for any small messages */
    OP_RECALL,
    OP_REFUSE,   /* status.count: the want. -ETIMEDOUT means not yet; annex: why */
    OP_ACCEPTED, /* status.count: further puts */
    OP_OUTCOME,  /* outcome of the cargo `id` */
    OP_DELIVER,  /* message: one part of the handout `id` */
    OP_EMPTY,    /* ask.serial: nothing can be delivered for now */
    OP_END,      /* the queue has ended, or the finish is accepted */
    OP_FAULT,    /* status.flag: final; annex: why */
    OP_PAIR,     /* pair: this local sender and that local owner should have a direct lane */
    OP_SOURCE,   /* pin.origin: the broker to pull from, or 0; annex: its address */
    OP_PINNED,   /* pinned; annex: the skeleton if it fits, or why not */
    OP_CONFIRMED,
    OP_ANSWER, /* status.flag: last; annex: a piece of the report, or why not */
    OP_TYPE_END
};

/* What a home knows of a message. The bytes stay with their origin until a receiver needs them. */
struct waybill {
    uint64_t origin; /* that broker's incarnation */
    uint64_t cargo;  /* its number there */
    uint64_t bytes;
    int64_t sent_at; /* on the origin's clock */
};

enum {
    MESSAGE_HAS_IMAGE = 0x100 /* beside SLOT_ flags: the annex is the message, not an address */
};

enum {
    OUTCOME_IS_FINAL = 1, /* the home has let go of it */
    OUTCOME_IS_KEPT = 2,  /* a topic retains it, so waiting will not free its memory */
    OUTCOME_WAS_REFUSED = 4,
    OUTCOME_WAS_ABANDONED = 8 /* a receiver died with it, and it waits for another */
};

struct op {
    uint32_t type, annex_bytes;
    uint64_t party;
    union {
        struct op_message {
            struct waybill waybill;
            uint64_t id;
            uint64_t number; /* as in a slot; for a request, its slot's token */
            uint64_t reserved_bytes;
            uint32_t deliveries;
            uint16_t flags, part, parts, padding[3];
        } message;
        struct {
            struct port_settings settings;
            uint64_t port; /* unlike its party's id, this outlasts a link */
        } open;
        struct {
            uint64_t count;
            int32_t code;
            uint32_t flag;
        } status;
        struct {
            struct want want;
            uint32_t serial;
        } want;
        struct {
            uint64_t bytes;
            uint32_t messages, serial;
        } room;
        struct {
            uint64_t limit;
            uint64_t serial; /* for OP_EMPTY to repeat; 0 if no answer is wanted */
        } ask;
        struct {
            uint64_t id;
            uint32_t outcome, readers, flags;
        } outcome;
        struct {
            uint64_t owner, max_bytes;
            uint32_t max_messages;
        } pair;
        struct {
            uint64_t handout;
            uint32_t part;
        } where;
        struct {
            uint64_t origin, cargo;
        } pin;
        struct {
            pool_address skeleton;
            uint32_t skeleton_bytes;
            int32_t code;
        } pinned;
    };
};

_Static_assert(sizeof(struct op) == 88, "wire layout");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "wire layout");

/* The bytes that follow an op, shared by all who pass them on. A NUL always follows them. */
struct annex {
    size_t references, bytes;
    char data[];
};

/** `data` may be NULL, for zeroes. */
struct annex *annex_new(const void *data, size_t bytes);

/** These accept NULL. */
struct annex *annex_share(struct annex *annex);
void annex_drop(struct annex *annex);

static inline const char *annex_text(const struct annex *annex)
{
    return annex ? annex->data : "";
}
