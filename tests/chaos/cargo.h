/* tests/chaos/cargo.h: messages that prove themselves. Every byte of every tensor follows from the
 * label in the message's metadata, so any receiver can check any message, at any time. */
#pragma once
#include "tests/chaos/workload.h"

struct label {
    uint64_t stream; /* a sender's own number, or 0 */
    uint64_t number; /* a job, a place in the stream, or a version */
    uint64_t seed;
};

/* A worker with its current connection. */
struct session {
    struct worker *worker;
    struct ledger *ledger;
    ferry_client *client;
    bool is_lost;
    int farewell;           /* an errno after which the port is of no more use */
    bool has_dropped;       /* a message that came to this port and could not be read */
    ferry_message *held[3]; /* views that are kept for a while, and checked again */
    /* The call in progress. */
    int64_t deadline, latest_return;
    uint32_t pauses;
};

#define pick(session, bound) random_below(&(session)->worker->random, bound)

/** False if the worker's broker does not answer. */
bool session_open(struct session *session, struct worker *worker, double patience);

static inline bool has_habit(const struct session *session, enum habit habit)
{
    return session->ledger->habits & habit;
}

/** The stream for one send or release. */
static inline void *some_stream(struct session *session)
{
    return session->ledger->stream && pick(session, 2) ? session->ledger->stream : NULL;
}

/** Make a call that takes `session->deadline`. Checks that it returns in time, and that it fails
 * only in ways that deaths and full channels explain. */
#define timed(session, call) call_ended(session, #call, (call_begins(session), (call)))
void call_begins(struct session *session);
int call_ended(struct session *session, const char *call, int status);

/** A draft of a few tensors of random sizes, some of them lent. NULL if the pool had no room. */
ferry_message *cargo_draft(struct session *session, uint64_t stream, uint64_t number);

/** Give a reclaimed draft new contents, which its old label does not match. */
void cargo_overwrite(struct session *session, ferry_message *draft);

struct label cargo_label(const ferry_message *message, uint32_t part);

/** Check every byte. False if a lazy message could not be read. */
bool cargo_check(struct session *session, ferry_message *message);

/** The next message, checked; or NULL. */
ferry_message *cargo_take(struct session *session, ferry_receiver *receiver);

/** Whether nothing has happened that may cost this session's port a message. */
bool cargo_is_gapless(const struct session *session);

/** Mark the job of a checked message as done, and acknowledge it. */
int cargo_do_job(struct session *session, ferry_message *message);

/** Release a checked message, now or after holding it for a while. */
void cargo_finish(struct session *session, ferry_message *message);
void cargo_release_held(struct session *session);
