/* tensorferry.h: move tensors between processes and hosts through a local ferryd.
 *
 * There is one way to send: make a draft in the broker's pool, fill it, send it. A receiver on the
 * same host reads those very bytes; on another host, its broker pulls them once.
 *
 * Errors. Calls return 0 or a negative errno, and ferry_last_error() then gives the cause and the
 * fix. A failed call transfers no ownership, and a failed send sent nothing.
 *
 *   -ETIMEDOUT   the deadline passed          -ECONNRESET  the local broker is gone: connect anew
 *   -EPIPE       the other end is gone        -EHOSTDOWN   a peer broker cannot be reached
 *   -ENODATA     the queue has ended          -ENOLINK     a message was lost with its source
 *   -EMSGSIZE    it can never fit             -ENOMSG      no reply, or no more readers, will come
 *   -EBUSY       the mailbox has an owner     -ESTALE      the topic has a newer version
 *   -EIDRM       the channel was deleted      -ECHILD      the handle is from before a fork
 *   -EINVAL      a wrong argument             -ENODEV      no such GPU, or no pool on it
 *
 * Deadlines are nanoseconds on CLOCK_MONOTONIC. A call that needs one answer from a broker allows
 * it FERRY_GRACE_NS even when its deadline is nearer, so FERRY_NOW means "try once".
 *
 * Streams are cudaStream_t. Work is ordered on the stream and the call returns without waiting for
 * it. NULL means the default stream where GPU memory is involved, and no CUDA call elsewhere.
 *
 * Threads. A client may be shared. A sender or receiver, with its tickets and the loans made
 * through it, belongs to one thread at a time. Any thread may settle or release a message.
 *
 * Structs that begin with `size` may grow: zero them and set it to their sizeof. Zero selects each
 * default, and so does a NULL pointer to options. */
#ifndef TENSORFERRY_H
#define TENSORFERRY_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FERRY_VERSION "0.1.0"

#define FERRY_NOW INT64_C(0)
#define FERRY_FOREVER INT64_MAX
#define FERRY_GRACE_NS INT64_C(250000000)

#define FERRY_ALIGNMENT 256        /* of every tensor that a draft allocates */
#define FERRY_DIMS_MAX 32          /* dimensions of a tensor */
#define FERRY_TENSORS_MAX 1000000  /* tensors in a draft */
#define FERRY_TENSOR_NAME_MAX 4095 /* bytes */
#define FERRY_NAME_MAX 255         /* bytes in the name of a channel, client, broker, namespace */
#define FERRY_SKELETON_MAX (1u << 28) /* bytes of names, shapes and metadata in a draft */
#define FERRY_PARTS_MAX 4096          /* parts of a topic's version */
#define FERRY_IN_FLIGHT_MAX 16000     /* unreleased messages of one sender, or of one receiver */

typedef struct ferry_client ferry_client;
typedef struct ferry_sender ferry_sender;
typedef struct ferry_receiver ferry_receiver;
typedef struct ferry_message ferry_message;
typedef struct ferry_ticket ferry_ticket;

/** The library's version, which may be newer than FERRY_VERSION. */
const char *ferry_version(void);

/** Why this thread's last failed call failed. Valid until its next failure. */
const char *ferry_last_error(void);

/** For libraries built on this one: set this thread's ferry_last_error() as printf() would, to at
 * most 1,023 bytes. The arguments may include ferry_last_error() itself. */
void ferry_set_error(const char *format, ...);

/** The deadline `seconds` from now; FERRY_FOREVER if `seconds` is negative or infinite. */
int64_t ferry_deadline(double seconds);

/* ---- Tensors ------------------------------------------------------------------------------- */

typedef enum ferry_dtype {
    FERRY_BOOL = 1,
    FERRY_UINT8,
    FERRY_INT8,
    FERRY_UINT16,
    FERRY_INT16,
    FERRY_UINT32,
    FERRY_INT32,
    FERRY_UINT64,
    FERRY_INT64,
    FERRY_FLOAT16,
    FERRY_BFLOAT16,
    FERRY_FLOAT32,
    FERRY_FLOAT64,
    FERRY_COMPLEX32,
    FERRY_COMPLEX64,
    FERRY_COMPLEX128,
    FERRY_FLOAT8_E4M3FN,
    FERRY_FLOAT8_E4M3FNUZ,
    FERRY_FLOAT8_E5M2,
    FERRY_FLOAT8_E5M2FNUZ,
    FERRY_FLOAT8_E8M0FNU,
    /* Packed: the shape counts elements, which must fill whole bytes. No strides, no regions. */
    FERRY_FLOAT6_E2M3FN,
    FERRY_FLOAT6_E3M2FN,
    FERRY_FLOAT4_E2M1FN
} ferry_dtype;

/** "float32", "bfloat16" and so on; NULL for an unknown dtype. */
const char *ferry_dtype_name(ferry_dtype dtype);

/** Bits in one element; 0 for an unknown dtype. */
unsigned ferry_dtype_bits(ferry_dtype dtype);

/** Where memory lies. GPUs go by this process's own numbering; brokers match them by UUID. */
typedef int32_t ferry_device;
#define FERRY_HOST 0
#define FERRY_CUDA(ordinal) ((ordinal) + 1)

enum {
    /** In a layout: allocate nothing, and point at `data`, which is contiguous and lies in memory
     * from this client's ferry_alloc(). */
    FERRY_TENSOR_LEND = 1
};

typedef struct ferry_tensor {
    const char *name;
    void *data;
    const int64_t *shape;
    const int64_t *strides;       /* in bytes, of any sign; NULL for row-major, as in messages */
    const int64_t *global_shape;  /* if this is a shard: the shape of the whole tensor ... */
    const int64_t *global_offset; /* ... and where this one begins in it */
    uint64_t bytes;               /* set by the library in messages, ignored elsewhere */
    ferry_dtype dtype;
    int32_t ndim;
    ferry_device device;
    uint32_t flags;
    uint32_t same_as; /* in a layout: 1 + the index of an earlier tensor whose bytes this shares */
    uint32_t reserved;
} ferry_tensor;

/* ---- Clients ------------------------------------------------------------------------------- */

enum {
    /** A signal handler ends a wait with -EINTR, unless it runs while the wait is still spinning.
     */
    FERRY_INTERRUPTIBLE = 1
};

#define FERRY_SPIN_NEVER INT64_C(-1)

typedef struct ferry_options {
    size_t size;
    const char *socket;         /* default: $FERRY_SOCKET, else where ferryd listens by default */
    const char *name;           /* in stats and errors; default: the program's name */
    const char *namespace_name; /* default: $FERRY_NAMESPACE, else "default" */
    int64_t spin_ns;            /* how long a wait spins first; default: briefly, while it pays */
    uint32_t flags;
    uint32_t copy_threads; /* threads that share one large host copy; default 1 */
} ferry_options;

/** Attach to the broker on this host. Fails at once if none is listening. */
int ferry_connect(const ferry_options *options, int64_t deadline, ferry_client **client);

/** Close the client with its senders and receivers. Messages, tickets and allocations stay valid
 * until they are released; the connection ends with the last of them. NULL is ignored. */
void ferry_disconnect(ferry_client *client);

/** The size of the pool on `device`, or -ENODEV if the broker has none there. */
int ferry_pool_size(ferry_client *client, ferry_device device, uint64_t *bytes);

/** Long-lived pool memory, which drafts can lend with FERRY_TENSOR_LEND. */
int ferry_alloc(ferry_client *client, size_t bytes, ferry_device device, int64_t deadline,
                void **memory);

/** Give back an allocation, once `stream` and every message that lends it are done with it. */
int ferry_free(ferry_client *client, void *memory, void *stream);

/** Whether all of these bytes lie in one live allocation of this client. */
int ferry_is_lendable(ferry_client *client, const void *memory, size_t bytes);

/* ---- Channels ------------------------------------------------------------------------------ */

enum {
    /** Receive skeletons alone. Tensors that are on another host have NULL `data`: fetch what you
     * need with ferry_read() before you settle the message. */
    FERRY_LAZY = 1,
    /** Topics: receive every version, and make publishers wait. The default skips to the latest. */
    FERRY_ALL_VERSIONS = 2,
    /** Look at what the channel holds now, lazily and without consuming it; then -ENODATA. */
    FERRY_INSPECT = 4,
    /** Received tensors land on `device`. Otherwise local ones stay where they are, and those from
     * another host's GPU land in a GPU pool if this host has one. */
    FERRY_LAND = 8
};

#define FERRY_RETAIN_NONE (-1)

/** Either side may state a channel's settings; a later statement replaces an earlier one. */
typedef struct ferry_channel_options {
    size_t size;
    /* Settings of the channel. */
    uint64_t max_bytes;      /* default: as much as the pool holds */
    uint32_t max_messages;   /* default 1024; topics: versions that publishers may be ahead, 2 */
    uint32_t max_deliveries; /* queues: then a message moves to queue/NAME.dead; default 5 */
    uint32_t senders;        /* queues: how many must ferry_finish(); default: all, at least one */
    int32_t retain;          /* topics: versions kept for late joiners; default 1 */
    /* Settings of this receiver. */
    uint32_t prefetch; /* unsettled messages sent ahead; default: each comes when it is asked for */
    uint32_t flags;
    ferry_device device;
    uint32_t reserved;
} ferry_channel_options;

/** Open `channel`, which is mailbox/NAME, queue/NAME or topic/NAME, with @BROKER appended if its
 * home is another broker. Waits for that broker, but not for the channel's other side.
 *
 * When the link to the home breaks, one call fails with -EHOSTDOWN (or -ENOLINK, if a message was
 * on its way), and later ones wait for the broker to return. In the same way a mailbox's sender
 * gets one -EPIPE when the owner goes. */
int ferry_sender_open(ferry_client *client, const char *channel,
                      const ferry_channel_options *options, int64_t deadline,
                      ferry_sender **sender);
int ferry_receiver_open(ferry_client *client, const char *channel,
                        const ferry_channel_options *options, int64_t deadline,
                        ferry_receiver **receiver);

/** What was sent is still delivered, and what was received stays valid. NULL is ignored. */
void ferry_sender_close(ferry_sender *sender);
void ferry_receiver_close(ferry_receiver *receiver);

/** Drop the messages that wait in `channel`. `dropped` may be NULL. -ENOENT if there is none;
 * -EBUSY for a mailbox whose owner has yet to take messages from senders on its own host. */
int ferry_purge(ferry_client *client, const char *channel, int64_t deadline, uint64_t *dropped);

/** Purge `channel`, forget its settings, and fail its senders and receivers with -EIDRM. */
int ferry_delete(ferry_client *client, const char *channel, int64_t deadline, uint64_t *dropped);

/* ---- Sending ------------------------------------------------------------------------------- */

typedef struct ferry_layout {
    size_t size;
    const ferry_tensor *tensors; /* `device` names the pool; `data` counts only when it is lent */
    size_t count;
    const void *metadata; /* opaque bytes that travel in the skeleton */
    size_t metadata_bytes;
} ferry_layout;

/** Allocate a message, waiting for room. Write to ferry_tensors(), or call ferry_fill(). */
int ferry_draft(ferry_client *client, const ferry_layout *layout, int64_t deadline,
                ferry_message **draft);

/** Copy sources[i], from any memory, into the draft's tensor i, skipping those with NULL `data`.
 * Shapes must match. So must dtypes, except that float32, float16 and bfloat16 are converted. */
int ferry_fill(ferry_message *draft, const ferry_tensor *sources, size_t count, void *stream);

/** Send a draft, waiting for room in the channel and for a mailbox's owner. This freezes it. Then
 * release it, or reclaim it to use it again. A frozen draft may be sent on other senders too. */
int ferry_send(ferry_sender *sender, ferry_message *draft, void *stream, int64_t deadline);

enum {
    FERRY_SEND_GIFT = 1,    /* success releases the draft; a mailbox's owner may write to it */
    FERRY_SEND_REQUEST = 2, /* a reply is expected; needs a ticket */
    FERRY_SEND_NUMBERED = 4 /* `version` is given; otherwise the topic takes its next number */
};

typedef struct ferry_send_options {
    size_t size;
    uint64_t version; /* topics: must exceed the newest complete version */
    uint32_t part;    /* topics: this is part `part` of `parts`, from 0; needs a version */
    uint32_t parts;
    uint32_t flags;
    uint32_t reserved;
} ferry_send_options;

/** ferry_send() with options, and with a ticket that follows the message if `ticket` is not NULL.
 * A ticket keeps no tensor memory alive. */
int ferry_post(ferry_sender *sender, ferry_message *draft, const ferry_send_options *options,
               void *stream, int64_t deadline, ferry_ticket **ticket);

/** Wait until every receiver is done with a sent draft, and make it writable again. A topic is not
 * done with a version for as long as it retains it. */
int ferry_reclaim(ferry_message *draft, int64_t deadline);

/** Wait until the channel's home has accepted everything that was sent. */
int ferry_flush(ferry_sender *sender, int64_t deadline);

/** Flush, and tell the queue that this sender has no more to send. Closing does not say so. */
int ferry_finish(ferry_sender *sender, int64_t deadline);

/** Wait for the reply to a request. -EPIPE if the other side died, -ENOMSG if it will not reply. */
int ferry_await_reply(ferry_ticket *ticket, int64_t deadline, ferry_message **reply);

/** Wait until `count` receivers have finished with the message: 1 for its acknowledgement on a
 * queue or mailbox, any number for a version. Fails as soon as that can no longer happen. */
int ferry_await_readers(ferry_ticket *ticket, uint32_t count, int64_t deadline);

/** Stop following a message; a reply that comes later is dropped. NULL is ignored. */
void ferry_ticket_release(ferry_ticket *ticket);

/* ---- Receiving ----------------------------------------------------------------------------- */

/** Wait for the next message. Its tensors are read-only views, valid until it is released. */
int ferry_recv(ferry_receiver *receiver, int64_t deadline, ferry_message **message);

/** The tensors of a draft or a received message. A version lists its parts' tensors in order. */
const ferry_tensor *ferry_tensors(const ferry_message *message, size_t *count);

/** The first tensor of that name, or NULL. */
const ferry_tensor *ferry_find(ferry_message *message, const char *name);

/** The metadata of one part, which is 0 unless the message is a version in several parts. */
const void *ferry_metadata(const ferry_message *message, uint32_t part, size_t *bytes);

enum {
    FERRY_IS_REQUEST = 1,  /* the sender awaits a reply */
    FERRY_IS_WRITABLE = 2, /* nobody else sees these tensors */
    FERRY_IS_PARTIAL = 4   /* some tensors are on another host, and have NULL `data` */
};

typedef struct ferry_message_info {
    size_t size;
    uint64_t bytes;      /* of its tensors */
    uint64_t version;    /* topics */
    uint32_t parts;      /* at least 1 */
    uint32_t deliveries; /* 1 the first time; 0 for a draft */
    uint32_t flags;
    uint32_t reserved;
} ferry_message_info;

/** Describe a draft or a received message. Set `info->size` first. */
void ferry_describe(const ferry_message *message, ferry_message_info *info);

typedef struct ferry_read_request {
    /** `into.name` selects the tensor; the other fields describe the caller's memory. */
    ferry_tensor into;
    /** NULL reads the whole tensor. Otherwise the region of `into.shape` that begins here, in the
     * global shape if the tensor is sharded, gathered from every part that overlaps it. */
    const int64_t *offset;
} ferry_read_request;

/** Copy tensors or regions into the caller's memory, converting as ferry_fill() does. All requests
 * are checked before anything is written. Of a lazy message only these bytes cross the network,
 * through a bounded window of the pool. */
int ferry_read(ferry_message *message, const ferry_read_request *requests, size_t count,
               void *stream, int64_t deadline);

/** Repoint a received message's tensors at `device`, copying those that lie elsewhere. */
int ferry_land(ferry_message *message, ferry_device device, void *stream, int64_t deadline);

enum {
    FERRY_WRITABLE_HOST = 1, /* copy on write, page by page */
    FERRY_WRITABLE_GPU = 2   /* a copy in the GPU's pool */
};

/** Repoint a received message's tensors at memory that the caller may write to and nobody else
 * sees. Earlier pointers stay readable. Costs nothing if the message is FERRY_IS_WRITABLE. */
int ferry_make_writable(ferry_message *message, uint32_t which, void *stream, int64_t deadline);

/** Answer a request with a draft, and acknowledge it. The draft is frozen as by ferry_send(). This
 * uses the request's receiver, so it belongs to that receiver's thread. A reply needs no room in a
 * channel, so this release of the library never waits for `deadline`. */
int ferry_reply(ferry_message *request, ferry_message *reply, void *stream, int64_t deadline);

typedef enum ferry_outcome {
    FERRY_ACKNOWLEDGE = 1,
    FERRY_REQUEUE /* a queue delivers it again; a mailbox tells the sender's ticket */
} ferry_outcome;

/** Say what became of a received message, once. Its tensors stay valid until it is released. */
int ferry_settle(ferry_message *message, ferry_outcome outcome);

/** Let go of a draft or a received message, once `stream` is done with it. If it was not settled, a
 * queue's message is requeued and any other is acknowledged. NULL is ignored. */
void ferry_release(ferry_message *message, void *stream);

/* ---- GPU ----------------------------------------------------------------------------------- */

/* After a fill, the stream may overwrite the sources at once; after a read, it may use the results.
 * Host memory that is not the message's own is read or written before the call returns. The
 * message's own host tensors may still be on their way after the stream has moved on: sending and
 * releasing wait for them in the background, and ferry_synchronize() in the foreground. */

/** Wait until the GPU has finished every fill, read and landing of this message so far. */
int ferry_synchronize(ferry_message *message, int64_t deadline);

typedef enum ferry_stream_use {
    FERRY_STREAM_AUTO,  /* its own stream for large copies to or from the host, else merged */
    FERRY_STREAM_OWN,   /* a stream of the group's, which overlaps with the caller's */
    FERRY_STREAM_MERGED /* the caller's stream, which saves two events */
} ferry_stream_use;

typedef struct ferry_stream_options {
    size_t size;
    uint64_t scratch_bytes; /* device memory by which copies may run ahead; default 256 MiB */
    ferry_stream_use host_to_device, device_to_host, device_to_device;
    uint32_t argument_bytes; /* a larger table of tensors is uploaded; default and most: 32,000 */
} ferry_stream_options;

/** Each stream that is passed to the library heads a group, with a stream for each kind of copy.
 * This sets the options of that group on `device`, and prepares the GPU, which the first copy would
 * otherwise do. NULL options restore the defaults: do that before destroying the stream. */
int ferry_stream_configure(ferry_client *client, ferry_device device, void *stream,
                           const ferry_stream_options *options);

/* ---- Waiting for several things ------------------------------------------------------------ */

typedef enum ferry_wait_kind {
    FERRY_WAIT_RECV = 1, /* a receiver: ferry_recv() has a message or an error */
    FERRY_WAIT_SEND,     /* a sender: the send that last timed out on it is worth trying again */
    FERRY_WAIT_RECLAIM,  /* a sent draft: ferry_reclaim() will not wait */
    FERRY_WAIT_REPLY,    /* a ticket: ferry_await_reply() will not wait */
    FERRY_WAIT_READERS,  /* a ticket: ferry_await_readers(count) will not wait */
    FERRY_WAIT_FLUSH     /* a sender: ferry_flush() will not wait */
} ferry_wait_kind;

typedef struct ferry_wait_item {
    void *handle;
    ferry_wait_kind kind;
    uint32_t count;
    int32_t ready; /* set by the call */
    int32_t fd;    /* set by ferry_arm() */
} ferry_wait_item;

/** Wait until at least one item is ready, and return how many are. */
int ferry_wait(ferry_wait_item *items, size_t count, int64_t deadline);

/** For poll, epoll and asyncio. Returns how many items are ready. Each of the others has an `fd`
 * that turns readable when it is worth arming again. Items of one sender or receiver share its
 * descriptor, so arm them together. Neither read nor close it. */
int ferry_arm(ferry_wait_item *items, size_t count);

/** Give up on these items. Waiting for them, or trying with FERRY_NOW, keeps a receiver or sender
 * in its channel's line, where it would be dealt a message or room that another could use. */
void ferry_disarm(const ferry_wait_item *items, size_t count);

/* ---- Watching ------------------------------------------------------------------------------ */

/** A JSON description of this client's namespace on `broker`, or on its own broker if that is NULL.
 * The caller frees it with free(). */
int ferry_stats(ferry_client *client, const char *broker, int64_t deadline, char **json);

/** One round trip to `broker`, over the path that messages take. */
int ferry_ping(ferry_client *client, const char *broker, int64_t deadline);

#ifdef __cplusplus
}
#endif
#endif
