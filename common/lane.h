/* common/lane.h: the shared memory through which messages are handed over.
 *
 * A namespace has one sparse memfd of equal cells. Cell 0 is its struct namespace_page; every other
 * cell is one client's page or one lane. A lane joins a sending end to a receiving end, either of
 * which may be the broker, and has a ring each way: messages forward, replies back.
 *
 * A ring's slots form a chain, not a circle: each names the slot in which the next message will
 * appear. So a reader polls one cache line, and a message that is held for hours blocks nothing.
 * A slot stays taken until its reader releases it, which makes the slots the record of what is on
 * loan: the broker reads them to clean up after either end.
 *
 * Every field has one writer, named beside it, and no reader trusts it. Nothing here is a lock. */
#pragma once
#include <stdalign.h>

#include "common/marks.h"
#include "common/wire.h"

#define CELL_BYTES (UINT64_C(2) << 20)
#define CELLS_MAX (1u << 19)
#define RING_SLOTS (FERRY_IN_FLIGHT_MAX + 1)
#define RING_MARKS 16384
#define CLIENT_LANES_MAX (1u << 18)
#define CLIENT_BLOCKS_MAX (1u << 18)
#define GPU_SEGMENTS_MAX 8192
#define CREDIT_BYTES 65536 /* the largest message that a credit pays for */
#define LATENCY_BUCKETS 40
#define NOTICE_BYTES 480

/* A slot's stamp is its sequence number, from 1, above these bits. */
enum {
    STAMP_READY = 1, /* until it is set, a GPU is still writing the tensors */
    STAMP_VOID = 2,  /* that GPU work failed: skip the message */
    STAMP_SHIFT = 2,
};

enum {
    SLOT_REQUEST = 1,
    SLOT_GIFT = 2,     /* the reader is the only one, and may write */
    SLOT_NUMBERED = 4, /* `number` is a version */
    SLOT_CREDIT = 8,   /* paid for by a credit rather than by the grant */
    SLOT_PARTS = 16,   /* the skeletons are listed by REQUEST_PARTS */
    SLOT_FAILED = 32,  /* stands in for a reply that was lost on its way */
};

/* A verdict is an outcome, and in the end VERDICT_RELEASED as well. */
enum outcome {
    OUTCOME_NONE,
    OUTCOME_ACKNOWLEDGED,
    OUTCOME_REQUEUED,
    OUTCOME_REPLIED,   /* a slot of the other ring has the reply, or will have it */
    OUTCOME_DEAD_END,  /* the mailbox's owner is gone */
    OUTCOME_SET_ASIDE, /* delivered too often */
    OUTCOME_DROPPED,   /* purged, or a version that was superseded or never completed */
    OUTCOME_LOST,      /* with a link */
    OUTCOME_UNSEEN,    /* between brokers: given back before any receiver took it */
    OUTCOME_MASK = 0xff,
    VERDICT_RELEASED = 0x100,
    VERDICT_ABANDONED = 0x200, /* no outcome yet, but a receiver has died with it */
};

struct slot_body {
    pool_address skeleton;
    uint64_t bytes;
    uint64_t number; /* a version; in a reply, the request's slot_token() */
    int64_t sent_at; /* of a sample of messages, else 0 */
    uint32_t skeleton_bytes;
    uint16_t next, flags, part, parts;
    uint32_t deliveries;
};

struct slot {
    alignas(64) _Atomic uint64_t stamp; /* writer, last */
    struct slot_body body;              /* writer */
    _Atomic uint32_t verdict;           /* reader; cleared by the writer before it publishes */
    _Atomic uint32_t readers;           /* the broker as reader: subscribers that have finished */
};

struct ring {
    alignas(64) _Atomic uint64_t sent; /* writer */
    _Atomic uint64_t sent_bytes;
    _Atomic uint32_t slots_used;        /* writer: only slots below this have been published */
    alignas(64) _Atomic uint64_t taken; /* reader */
    _Atomic uint64_t taken_bytes;
    alignas(64) MARKS(judged, RING_MARKS); /* reader: slots whose verdict has changed */
    struct slot slots[RING_SLOTS];
};

enum lane_side { SIDE_SENDER, SIDE_RECEIVER };

enum end_state {
    END_OPEN,
    END_CLOSED,   /* takes and sends no more, but may still settle, reply and hold messages */
    END_DETACHED, /* holds nothing, and will not touch the lane again */
    END_DEAD,     /* the same, declared by the broker */
};

struct lane_end {
    /* Nonzero while this end sleeps, and different each time, so that one ring of its bell is
     * enough. Only the sleeper clears it. Both sides store, fence fully and check again. */
    alignas(64) _Atomic uint32_t asleep;
    _Atomic uint32_t state;
    /* END_SEAL with END_DETACHED, so that no stray write by the other end of a direct lane makes
     * the broker give away a lane that this end still uses. */
    _Atomic uint32_t seal;
    _Atomic uint32_t is_deaf; /* it has closed its bell, and will ask again if it has to sleep */
};

#define END_SEAL 0x5ea1ed0fu

/* A sentence from the broker, under a sequence lock: `serial` is odd while it is being written. */
struct notice {
    _Atomic uint32_t serial;
    int32_t code;
    char text[NOTICE_BYTES];
};

/* A sender's request for room in a channel, under the same kind of lock. */
struct want {
    uint64_t bytes, version;
    uint16_t part, parts, flags, is_active;
};

struct lane {
    struct lane_end ends[2];

    /* Written by the broker. */
    alignas(64) _Atomic uint32_t roster; /* direct lanes made for this port so far */
    _Atomic uint32_t watched;            /* direct lanes: tell the broker of every release */
    _Atomic uint32_t is_failed;          /* `fault` is final */
    _Atomic uint32_t is_unlinked;        /* the home cannot be reached; `holdup` says why */
    _Atomic uint32_t is_ended;           /* the queue has ended, or the finish was accepted */
    _Atomic uint32_t max_messages;       /* direct lanes: the bounds on what is not yet taken */
    _Atomic uint64_t max_bytes;
    _Atomic uint64_t accepted; /* by the home, of the messages sent */
    _Atomic uint64_t lost;     /* of those, how many never reached it */
    _Atomic uint64_t refused;  /* the serial of a want, or of an ask, that the home has put off */

    /* Room in the channel: given by the broker, and used or taken back by compare-and-swap. */
    alignas(64) _Atomic uint32_t credits;
    _Atomic uint32_t grant; /* the serial of the want that it answers; 1 more once it has lapsed */

    /* Written by the client. On a direct lane, `want_serial` is 1 while the sender lacks room. */
    alignas(64) _Atomic uint32_t want_serial;
    _Atomic uint32_t is_finishing;
    _Atomic uint32_t has_requests; /* direct lanes: the back ring may be in use */
    struct want want;
    _Atomic uint64_t asked;      /* messages that it wishes to have taken */
    _Atomic uint64_t ask_serial; /* raised after `asked` is, so that no old answer passes for new */
    alignas(64) _Atomic uint32_t latency[LATENCY_BUCKETS]; /* by log2 of nanoseconds in transit */

    struct notice fault;  /* fails one call */
    struct notice holdup; /* explains a timeout */

    struct ring forward, back;
};

struct client_page {
    _Atomic uint32_t uses_gpu;     /* client: a GPU may touch its memory until the process exits */
    _Atomic uint32_t said_goodbye; /* client: it has let go of everything */
    _Atomic uint32_t trim_serial;  /* broker: memory is short, so give back idle extents */
    _Atomic uint64_t copied_bytes; /* client: copied into or out of messages */
    alignas(64) MARKS(kicked, CLIENT_LANES_MAX); /* client: lanes that the broker should look at */
    alignas(64) MARKS(freed, CLIENT_BLOCKS_MAX); /* client: blocks that it gives back */
};

#define PULSE_STOPPED 0x40000000u

struct namespace_page {
    /* A robust futex that nobody ever locks. The kernel sets PULSE_STOPPED when the broker dies, so
     * that a client which never sleeps still notices, at the cost of one load. */
    alignas(64) _Atomic uint32_t pulse;
    /* Odd while a GPU segment has memory, and one higher each time that changes. */
    alignas(64) _Atomic uint32_t generation[POOLS_MAX][GPU_SEGMENTS_MAX];
};

_Static_assert(sizeof(struct slot) == 64, "a slot is one cache line");
_Static_assert(RING_SLOTS <= RING_MARKS && RING_SLOTS <= UINT16_MAX, "slot numbers fit");
_Static_assert(sizeof(struct lane) <= CELL_BYTES, "a lane is one cell");
_Static_assert(sizeof(struct client_page) <= CELL_BYTES, "a client's page is one cell");
_Static_assert(sizeof(struct namespace_page) <= CELL_BYTES, "a namespace's page is one cell");

/** Names one message of a ring for ever, and finds its slot at once. */
static inline uint64_t slot_token(uint64_t sequence, uint32_t index)
{
    return sequence << 16 | index;
}

static inline uint32_t token_slot(uint64_t token)
{
    return token & 0xffff;
}

static inline uint64_t token_sequence(uint64_t token)
{
    return token >> 16;
}

/* The writer's private side of a ring. It hangs a record of its own on each slot in flight. */
struct ring_writer {
    struct ring *ring;
    uint64_t sent, sent_bytes;
    void **records;
    uint16_t *spare;
    uint32_t next, used, capacity, spare_count, in_flight;
};

/** Make sure that ring_publish() has a slot. -ENOSPC while all are in flight, or -ENOMEM. */
int ring_reserve(struct ring_writer *writer);

/** Say that a message is some tens of nanoseconds away. Taking the slot's line from a polling
 * reader lasts that long, and only a store begins it. */
static inline void ring_approach(struct ring_writer *writer)
{
    atomic_store_explicit(&writer->ring->slots[writer->next].stamp, 0, memory_order_relaxed);
}

/** Publish `body` with the STAMP_ bits `stamp`, and return its token. Wake the reader next. */
uint64_t ring_publish(struct ring_writer *writer, struct slot_body body, unsigned stamp,
                      void *record);

static inline void *ring_record(const struct ring_writer *writer, uint32_t index)
{
    return index < writer->used ? writer->records[index] : NULL;
}

/** Take back a slot that its reader has released. */
void ring_recycle(struct ring_writer *writer, uint32_t index);
void ring_writer_destroy(struct ring_writer *writer);

/* The reader's private side. */
struct ring_reader {
    struct ring *ring;
    uint64_t taken, taken_bytes;
    uint32_t next;
};

/** Whether the next message is there, ready or not. */
static inline bool ring_is_announced(const struct ring_reader *reader)
{
    return atomic_load(&reader->ring->slots[reader->next].stamp) >> STAMP_SHIFT ==
           reader->taken + 1;
}

/** Whether the next message is there, and no GPU is still writing it. */
static inline bool ring_has_next(const struct ring_reader *reader)
{
    uint64_t stamp = atomic_load(&reader->ring->slots[reader->next].stamp);
    return stamp >> STAMP_SHIFT == reader->taken + 1 && (stamp & STAMP_READY);
}

/** Copy out the message that was seen to be next. Returns 0, -ECANCELED if it is void, which leaves
 * it to be released like any other, or -EPROTO if the chain is broken, which takes nothing. */
int ring_take(struct ring_reader *reader, struct slot_body *body, uint64_t *token);

/** On a direct lane: whether the reader of `ring` has left for good without releasing a message. A
 * receiver that has closed still holds what it took; a sender that has closed still takes replies.
 */
static inline bool lane_has_dropped(struct lane *lane, struct ring *ring, uint64_t token)
{
    bool is_forward = ring == &lane->forward;
    uint32_t state = atomic_load(&lane->ends[is_forward ? SIDE_RECEIVER : SIDE_SENDER].state);
    return state >= END_DETACHED ||
           (state == END_CLOSED && is_forward && token_sequence(token) > atomic_load(&ring->taken));
}

/** Record a verdict. Wake the writer next. */
static inline void ring_judge(struct ring *ring, uint64_t token, uint32_t verdict)
{
    atomic_store_explicit(&ring->slots[token_slot(token)].verdict, verdict, memory_order_release);
    marks_add(ring->judged, RING_MARKS, token_slot(token));
}

/** After a change that `end` may be waiting for: whether its bell must be rung. `rung` is the
 * caller's private memory of the last sleep that it ended. */
static inline bool lane_must_wake(struct lane_end *end, uint32_t *rung)
{
    atomic_thread_fence(memory_order_seq_cst);
    uint32_t sleep = atomic_load_explicit(&end->asleep, memory_order_relaxed);
    if (!sleep || sleep == *rung)
        return false;
    *rung = sleep;
    return true;
}

/** Announce a sleep, numbered by the caller's private `sleeps`. Check once more before it. */
static inline void lane_will_sleep(struct lane_end *end, uint32_t *sleeps)
{
    if (++*sleeps == 0)
        *sleeps = 1;
    atomic_store(&end->asleep, *sleeps);
}

void notice_write(struct notice *notice, int code, const char *text);

/** Copy a notice into `text`, of NOTICE_BYTES. Returns its serial; 0 if there is none to read. */
uint32_t notice_read(struct notice *notice, int *code, char *text);
