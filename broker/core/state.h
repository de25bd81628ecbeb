/* broker/core/state.h: what the core's parts share.
 *
 * The core has two halves, which talk only in ops (op.h), whether they are in one broker or two:
 *
 *   edge/  stands by the clients: their lanes, their memory, and the bytes of their messages
 *   home/  keeps the channels: who gets which message, and who has to wait
 *
 * A home never sees a tensor and never knows whether a member is local. */
#pragma once
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "broker/core/agenda.h"
#include "broker/core/core.h"
#include "broker/core/stock.h"
#include "broker/core/table.h"
#include "common/text.h"

#define SPACE_CLIENTS_MAX 16384
#define SPACE_CHANNELS_MAX 1000000
#define MILLISECONDS INT64_C(1000000)

struct pool;

/* What a namespace's clients have done. */
struct traffic {
    uint64_t messages, bytes, copied_bytes;
    uint64_t latency[LATENCY_BUCKETS];
};

struct space {
    struct core *core;
    void *context;
    char name[FERRY_NAME_MAX + 1];
    struct list node;
    struct space_quotas quotas;
    struct namespace_page *page;

    struct pool *pools;
    unsigned pool_count;
    struct list claims; /* that wait for room or for a commit, oldest first */
    struct task retry_claims;
    struct list caching_ports; /* that keep a version only so as to relay it */

    uint32_t *spare_cells;
    uint32_t spare_cell_count, cells_used, cells_capacity;

    struct list clients; /* with those that are gone but whose messages still hold memory */
    uint32_t client_count;
    struct channel *channels;
    uint64_t lost_total, set_aside_total;
    struct traffic retired; /* of clients and ports that are gone */
};

struct core {
    struct core_io io;
    struct peer_identity self;
    struct agenda agenda;
    struct stock stock;
    uint64_t last_id;
    struct list spaces;

    struct link *loopback;
    struct list links;
    struct list talking_links; /* with a frame to transmit */
    struct party *parties;

    struct list kicked_clients;
    struct list hot_ports;    /* whose lanes are polled, so that their clients need not kick */
    struct list waking_ports; /* whose lanes have changed in this step */
    struct cargo *cargoes;
    struct pin *pins;

    struct member *members;
    struct handout *handouts;
    uint64_t entry_count;
};

/** The broker's own records are small and bounded, so running out of memory for them is fatal. */
void *must_resize(void *memory, size_t bytes) __attribute__((returns_nonnull));

static inline void *must_allocate(size_t bytes)
{
    return memset(must_resize(NULL, bytes), 0, bytes);
}

static inline uint64_t least(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

/** a - b, or 0 if b is larger. */
static inline uint64_t excess(uint64_t a, uint64_t b)
{
    return a > b ? a - b : 0;
}

static inline int64_t core_now(struct core *core)
{
    return core->io.now(core->io.context);
}

/* A sentence for a notice or the log. A longer one is cut. */
struct sentence {
    char text[NOTICE_BYTES];
};

/** The result lives until the end of the statement: use sentence(...).text, or assign it. */
struct sentence sentence(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define core_log(core, level, ...)                                                                 \
    (core)->io.log((core)->io.context, level, sentence(__VA_ARGS__).text)

struct space *space_find(struct core *core, const char *name);

#define NO_LANE_LEFT                                                                               \
    "the broker has no lane left (a client may have 262144, and a namespace 524287 lanes and "     \
    "clients together): close some senders or receivers"

/** A zeroed cell and its number, or NULL. */
void *cell_take(struct space *space, uint32_t *cell);
void cell_give(struct space *space, uint32_t cell);
