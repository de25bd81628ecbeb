/* common/wire.h: what a client and its broker say on their SOCK_SEQPACKET Unix socket.
 *
 * The socket carries only what is rare: attaching, opening channels and large allocations. Every
 * request gets one response with its id, in any order, and descriptors travel only in responses.
 * Whatever must never block (sending, settling, freeing, closing) goes through common/lane.h. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "tensorferry.h"

#define WIRE_VERSION 1
#define WIRE_TAIL_MAX (96 * 1024)
#define WIRE_FDS_MAX 3

/* A place in a namespace's pools. Pool 0 is its host pool; the others are on GPUs. */
typedef uint64_t pool_address;
#define POOLS_MAX 17
#define POOL_HOST 0
#define POOL_BYTES_MAX (UINT64_C(1) << 42)

static inline pool_address address_make(unsigned pool, uint64_t offset)
{
    return (uint64_t)pool << 56 | offset;
}

static inline unsigned address_pool(pool_address address)
{
    return (unsigned)(address >> 56);
}

static inline uint64_t address_offset(pool_address address)
{
    return address & ((UINT64_C(1) << 56) - 1);
}

static inline uint64_t align_up(uint64_t bytes, uint64_t power_of_two)
{
    return (bytes + power_of_two - 1) & ~(power_of_two - 1);
}

/* Whether `bytes` from `offset` lie within `size`, whatever the three values are. */
static inline int span_fits(uint64_t offset, uint64_t bytes, uint64_t size)
{
    return offset <= size && bytes <= size - offset;
}

enum channel_kind { KIND_MAILBOX = 1, KIND_QUEUE, KIND_TOPIC };
enum port_role { ROLE_SENDER = 1, ROLE_RECEIVER, ROLE_PURGE, ROLE_DELETE };

/* ferry_channel_options, with `device` turned into a pool's number. */
struct port_settings {
    uint64_t max_bytes;
    uint32_t max_messages, max_deliveries, senders;
    int32_t retain;
    uint32_t prefetch, flags, pool, role;
};

enum request_type {
    /* Tail: client name, NUL, namespace, NUL. Response: struct welcome as its tail, with the
     * descriptors of the cells, the host pool and the eventfd that wakes the broker. */
    REQUEST_HELLO = 1,
    /* Response: the descriptor of one committed segment of a GPU pool, and its generation. */
    REQUEST_SEGMENT,
    REQUEST_ALLOC,
    /* Tail: the channel's name. */
    REQUEST_OPEN,
    /* Response: the eventfd that wakes this port. */
    REQUEST_BELL,
    /* The port's next direct lane after `serial`, with the other end's eventfd; else -ENOENT. */
    REQUEST_ATTACH,
    /* Response tail: a struct part_place for each part of the delivered version `token`. */
    REQUEST_PARTS,
    /* Tail: struct fetch_range entries, read from one part of the lazy delivery `token`. */
    REQUEST_FETCH,
    /* Tail: a broker's name, or nothing. Response: a memfd that holds the JSON. */
    REQUEST_STATS,
    REQUEST_PING,
    /* No response of its own: the request with this id is answered at once, if it still waits. */
    REQUEST_CANCEL,
};

struct request {
    uint32_t type, id;
    int64_t timeout_ns; /* relative, because the two sides may have different time namespaces */
    union {
        struct {
            uint32_t version;
        } hello;
        struct {
            uint32_t pool, index;
        } segment;
        struct {
            uint64_t bytes;
            uint64_t extent_bytes; /* if not 0: a block this large, to cut up, would be welcome */
            uint32_t pool;
        } alloc;
        struct port_settings open;
        struct {
            uint32_t handle;
            uint32_t part;  /* FETCH */
            uint64_t token; /* PARTS, FETCH: slot_token() of the delivery; ATTACH: the serial */
            uint32_t block; /* FETCH: the client's block that holds every destination */
        } port;
    };
};

/* If `status` is negative, the tail is the sentence for ferry_last_error(). */
struct response {
    uint32_t id, type;
    int32_t status;
    uint32_t reserved;
    union {
        struct {
            uint32_t generation;
        } segment;
        struct {
            pool_address address;
            uint64_t bytes;
            uint32_t block, is_extent;
        } alloc;
        struct {
            uint64_t value; /* PURGE, DELETE: messages dropped; ATTACH: the lane's serial */
            uint32_t handle, cell;
        } port;
    };
};

struct pool_description {
    uint64_t bytes;
    uint64_t segment_bytes; /* committed, pinned and, on a GPU, exported as one */
    uint64_t page_bytes;
    uint8_t gpu_uuid[16];
};

struct welcome {
    uint32_t cell; /* of this client's struct client_page */
    uint32_t pool_count;
    struct pool_description pools[POOLS_MAX];
};

struct part_place {
    pool_address skeleton;
    uint32_t skeleton_bytes;
    uint32_t is_remote; /* the skeleton's addresses are another host's, good only for FETCH */
};

/* `count` runs of `bytes`, `stride` apart at the source, packed together at the destination. */
struct fetch_range {
    pool_address source, destination;
    uint64_t bytes, count, stride;
};
#define FETCH_RANGES_MAX 2048
#define FETCH_RUNS_MAX (1u << 18)

_Static_assert(sizeof(struct request) == 56, "wire layout");
_Static_assert(sizeof(struct response) == 40, "wire layout");
_Static_assert(FERRY_PARTS_MAX * sizeof(struct part_place) <= WIRE_TAIL_MAX, "one response");
_Static_assert(FETCH_RANGES_MAX * sizeof(struct fetch_range) <= WIRE_TAIL_MAX, "one request");

/** The socket that ferryd and its clients use when none is named: $FERRY_SOCKET, else
 * /tmp/tensorferry-UID/ferryd.sock. */
void wire_default_socket(char *path, size_t capacity);
