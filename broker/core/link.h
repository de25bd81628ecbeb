/* broker/core/link.h: carries ops to a broker, which may be this one.
 *
 * Sending never runs a handler: an op is queued, and arrives in order in a later part of the step,
 * or with the peer's next frame. All that was agreed over a link ends with it. */
#pragma once
#include "broker/core/op.h"
#include "broker/core/state.h"

enum link_state { LINK_WAITING, LINK_DIALLING, LINK_UP };

struct link {
    struct core *core;
    struct list node, talking;
    enum link_state state;
    void *transport;
    struct peer_identity peer;
    bool is_used_by_peer;

    char target[FERRY_NAME_MAX + 1]; /* what we dial; empty if the peer dialled */
    struct alarm redial;
    int64_t backoff;

    struct list parties;       /* ours */
    struct list members, pins; /* the peer's */

    char *queue; /* a frame in the making; for the loopback, a run of struct parcel */
    size_t queued_bytes, queue_capacity;
    struct task deliver;
    bool is_urgent;     /* the frame holds more than receipts */
    int64_t answer_due; /* for the message that came last, or 0 once something has followed it */
    uint64_t quick_answers;
};

struct party;

struct party_events {
    void (*up)(struct party *party);
    /** The party has left the link. `code` is -EHOSTDOWN, or another if dialling can never work. */
    void (*down)(struct party *party, int code, const char *reason);
    void (*receive)(struct party *party, const struct op *op, struct annex *annex);
};

/* Something here that has business with a broker: a port, a replica, a fetch or a query. */
struct party {
    uint64_t id;
    const struct party_events *events;
    struct link *link;
    struct list node;
    UT_hash_handle hh;
};

void links_init(struct core *core);
void link_discard_all(struct core *core);

/** The link for a peer's name or address, or the loopback for "" and our own name. It may be down;
 * it is dialled for as long as it has parties. */
struct link *link_named(struct core *core, const char *target);

/** A link that is up to this run of a broker, or NULL. */
struct link *link_to_incarnation(struct core *core, uint64_t incarnation);

static inline bool link_is_local(const struct link *link)
{
    return link == link->core->loopback;
}

/** Join under a new id, so that nothing said earlier can reach it. `up` may be called at once. */
void party_join(struct party *party, struct link *link, const struct party_events *events);

/** Does nothing if it has left. */
void party_leave(struct party *party);
struct party *party_find(struct core *core, uint64_t id);

/** Queue an op, and take over the reference to `annex`, which may be NULL. */
void link_send(struct link *link, const struct op *op, struct annex *annex);

/** link_send() with a sentence as the annex. */
void link_say(struct link *link, const struct op *op, const char *text);

/** link_send() in the party's name. The op is dropped unless its link is up. */
void party_send(struct party *party, struct op op, struct annex *annex);

/** Transmit what has been queued, but for receipts that an answer is about to take along. */
void links_flush(struct core *core);

/** When links_flush() has to run at the latest. */
int64_t links_next_flush(struct core *core);
