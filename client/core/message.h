/* client/core/message.h: a draft or a received message.
 *
 * Both work from a private copy of their skeletons, into which the tensors' names and shapes point.
 * Released messages are kept with their arrays, so a steady stream allocates nothing. */
#pragma once
#include "client/core/client.h"
#include "client/core/copy.h"

struct message_part {
    size_t first, count; /* of the message's tensors */
    const void *metadata;
    size_t metadata_bytes;
    bool is_remote; /* its tensors have no `data`, and their addresses are for REQUEST_FETCH */
};

/* What a draft's layout comes to. */
struct measures {
    bool is_complete;
    uint32_t pools; /* a bit for each in which it has an area */
    size_t tensor_count, lent_count;
    uint64_t bytes, metadata_offset, metadata_bytes;
    uint64_t skeleton_room; /* at the front of the host's area */
    uint64_t area_bytes[POOLS_MAX];
};

/* In `addresses`: the tensor has been moved to memory that is this message's alone. */
#define ADDRESS_PRIVATE UINT64_MAX

/* An array that keeps its storage from one message to the next. */
#define KEPT_ARRAY(type, name)                                                                     \
    type *name;                                                                                    \
    size_t name##_capacity

struct ferry_message {
    ferry_client *client;
    KEPT_ARRAY(char, skeletons);
    KEPT_ARRAY(ferry_tensor, tensors);
    KEPT_ARRAY(pool_address, addresses); /* of each tensor, as its skeleton gives it */
    KEPT_ARRAY(struct message_part, parts);
    KEPT_ARRAY(struct piece *, pieces); /* a draft's memory, or a received message's landings */
    KEPT_ARRAY(struct copy, copies);

    size_t piece_count;
    uint32_t holds; /* the user's, and one for each send that waits for a GPU */
    struct list spare;
    size_t spare_bytes; /* its footprint, while it is one */

    /* A draft. */
    bool is_draft;
    uint32_t skeleton_bytes;
    pool_address skeleton;
    struct measures measures;
    struct list loans; /* tickets whose receivers have not released it */

    /* A received message. */
    struct endpoint *endpoint;
    uint64_t token;
    uint32_t port_handle; /* with `token`, what the broker knows it by */
    struct slot_body slot;
    size_t private_bytes;

    /* Only what follows is cleared between uses. Past a cache line, that becomes a slow `rep stos`.
     */
    size_t tensor_count, part_count;
    uint64_t bytes;
    struct gpu_work *work;
    struct name_index *_Atomic names;
    void *private_mapping; /* of `private_bytes` */
    uint64_t gpus;         /* that it has tensors on, as gpu_bit()s */
    uint32_t flags;        /* FERRY_IS_, if it was received */
    enum outcome outcome;
    bool is_frozen, lends; /* if it is a draft */
};

#define message_reserve(message, array, count)                                                     \
    ((count) <= (message)->array##_capacity ||                                                     \
     array_grow(&(message)->array, &(message)->array##_capacity, count,                            \
                sizeof(__typeof__(*(message)->array))))

/** Make the array that `*array` points to hold `count` items. False if memory ran out. */
bool array_grow(void *array, size_t *capacity, size_t count, size_t item_bytes);

/** Locked. An empty message with one hold, or NULL. */
ferry_message *message_new(ferry_client *client, bool is_draft);

/** Locked. The message for a slot that `endpoint` has taken, yet to be loaded; or NULL. */
ferry_message *message_received(struct endpoint *endpoint, const struct slot_body *slot,
                                uint64_t token);

/** Locked. Drop a hold. After the last, only loans keep a draft's memory. */
void message_let_go(ferry_message *message);

/** Locked. A loan has left the message's list. */
void message_loan_ended(ferry_message *message);

/** Read a received message's skeletons. After -ETIMEDOUT or -EINTR it may be tried again. */
int message_load(ferry_message *message, int64_t deadline);

/** Locked. Record a received message's outcome, unless it has one. */
void message_settle(ferry_message *message, enum outcome outcome);

/** Whether sending or releasing it on `stream` has to wait for a GPU. */
static inline bool message_needs_gpu(const ferry_message *message, const void *stream)
{
    return stream || message->work || message->gpus;
}

void message_free_spares(ferry_client *client);

/** The index of the first tensor called `name`, or -ENOENT with no sentence, or -ENOMEM. */
int64_t message_find(ferry_message *message, const char *name);

/** After message_find(): the next tensor with the same name as this one, or -ENOENT. */
int64_t message_find_next(const ferry_message *message, size_t index);
