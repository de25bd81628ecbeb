/* client/params/protocol.h: what trainers and servers say to each other.
 *
 * A trainer sends requests to mailbox/params.SERVER. The metadata of each is a struct petition and
 * a tail; that of each reply is a struct answer and, if it failed, the sentence that says why.
 *
 * Death is noticed, never polled for. The server leaves a trainer's JOIN unanswered until the job
 * fails, and welcomes it with a request that the trainer never answers, sent to its lifeline: a
 * mailbox that the trainer owns on the server's broker. Each side's ticket fails with the other.
 *
 * Neither side reclaims what it lends, since the order of rounds says when a buffer is free. A
 * reply means that the gradient has been read. A result is overwritten only by a round to which all
 * its readers have pushed again, and they do that only once they have finished with it. */
#pragma once
#include "client/params/runtime.h"

#define PROTOCOL_VERSION 1
/* For what a live broker with room in its pools does at once. */
#define PATIENCE_SECONDS 10.0
#define CHANNEL_BYTES (2 * FERRY_NAME_MAX + 32)

enum verb {
    VERB_JOIN = 1, /* tail: who the trainer is, in words; `count`: servers on this one's broker */
    VERB_LEAVE,    /* tail: why, if `status` says that it failed */
    VERB_ASK,      /* who holds up piece `first`, or the collective call if `count` is 0? */

    /* Answered once every trainer has sent the same. */
    VERB_MEET,
    VERB_DECLARE, /* tail: the declaration */
    VERB_FORGET,
    VERB_FIND, /* tail, here and below: a checkpoint's name. Finds the newest up to `generation` */
    VERB_SAVE,
    VERB_PRUNE, /* remove all other generations */
    VERB_CHECK, /* would RESTORE fit? */
    VERB_RESTORE,

    /* About `count` pieces from `first`, all in one slice, with a tensor for each. */
    VERB_INIT, /* rank 0's first values */
    VERB_PUSH,
    VERB_PULL,
    VERB_REDUCE,
};

struct petition {
    uint32_t version, verb;
    uint64_t token; /* random, and the trainer's own for the job */
    uint32_t rank, trainers, server, servers;
    uint32_t group, first, count;
    int32_t status;
    uint64_t generation;
    ferry_params_tuning tuning;
};

struct answer {
    int32_t status;
    uint32_t is_on_gpu;     /* the welcome */
    uint64_t generation;    /* FIND: 0 if there is none ... */
    uint64_t other_servers; /* ... and then the number of servers that did save one, if any */
};

_Static_assert(sizeof(struct petition) == 120 && sizeof(struct answer) == 24, "wire layout");

/** -EINVAL unless `name` suits both a channel and a file. `what` is "server" or "checkpoint". */
int protocol_check_name(const char *name, const char *what);

/** `broker` is "" or "@BROKER". */
void protocol_lifeline(char channel[CHANNEL_BYTES], const struct petition *join,
                       const char *broker);

/** A draft whose metadata is `head` and then `tail`. */
int protocol_draft(ferry_client *client, const void *head, size_t head_bytes, const void *tail,
                   size_t tail_bytes, const ferry_tensor *tensors, size_t count,
                   ferry_message **draft);

/** Copy out a message's head and return its tail, which is still shared; NULL if it has no head. */
const char *protocol_read(const ferry_message *message, void *head, size_t head_bytes,
                          size_t *tail_bytes);

/** Send a draft as a request. */
int protocol_request(ferry_sender *sender, ferry_message *draft, void *stream, int64_t deadline,
                     ferry_ticket **ticket);

/** Read an answer, and return its status as a call of the library would. */
int protocol_read_answer(const ferry_message *reply, struct answer *answer);

/** Reply with an answer, to which a failed status adds ferry_last_error(). Releases the request. */
void protocol_answer(ferry_client *client, ferry_message *request, struct answer answer,
                     void *stream);
