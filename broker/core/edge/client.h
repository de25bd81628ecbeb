/* broker/core/edge/client.h: an attached client, as its broker sees it. */
#pragma once
#include "broker/core/pool.h"

/* Gives small numbers to things, for a client to name them by. */
struct table {
    void **items;
    uint32_t *spare;
    uint32_t used, capacity, spare_count;
};

/* One end of a lane, which the client kicks by its number. */
struct handle {
    uint32_t number;
    struct port *port; /* NULL for an end of a direct lane */
    void (*kicked)(struct handle *handle);
};

struct client {
    struct space *space;
    void *connection; /* NULL once it is gone; the record stays while its blocks do */
    struct list node, kicked;
    char name[FERRY_NAME_MAX + 1];
    int pid;
    bool is_expelled;
    struct client_page *page;
    uint32_t cell;

    struct table blocks, handles;
    uint32_t *returned; /* blocks given back, which are freed once its lanes have been read */
    uint32_t returned_count, returned_capacity;
    struct list ports, pending;
    struct list direct_ends;
    uint32_t pending_count, extent_count;

    uint64_t allocated_bytes[POOLS_MAX];
    uint64_t given_bytes[POOLS_MAX]; /* of those, given back but still in messages */
    uint64_t held_bytes;             /* delivered through the broker, and not yet released */
    uint64_t sent_messages, sent_bytes, received_messages, received_bytes;
};

/* A request that is not answered at once. */
struct pending {
    struct client *client;
    uint32_t id, type;
    int64_t deadline; /* the caller's own, with no grace */
    struct list node;
    struct alarm alarm;
    /** Time is up, or the client has cancelled or gone. It must call pending_end(). */
    void (*expire)(struct pending *pending);
};

void pending_begin(struct pending *pending, struct client *client, const struct request *request,
                   void (*expire)(struct pending *));
void pending_refuse(struct pending *pending, int code, const char *reason);
void pending_end(struct pending *pending);

void client_respond(struct client *client, struct response response, const void *tail,
                    size_t tail_bytes, int fd);
void client_refuse(struct client *client, const struct request *request, int code,
                   const char *reason);

/** It has written nonsense. Nothing more is read from it, and its connection will end. */
void client_expel(struct client *client, const char *reason);

/** False if the client has too many lanes. */
bool client_add_handle(struct client *client, struct handle *handle);
void client_remove_handle(struct client *client, struct handle *handle);

void client_add_block(struct client *client, struct block *block);
void client_remove_block(struct client *client, struct block *block);
struct block *client_block(struct client *client, uint32_t number);

/** Call `visit` for each block of this client that a skeleton lists, once. False if the skeleton is
 * not sound; some may have been visited even so. */
bool client_visit_blocks(struct client *client, pool_address skeleton, uint32_t skeleton_bytes,
                         void (*visit)(struct block *block, void *context), void *context);

/** Look at the clients that have kicked, and at all hot lanes. Returns whether any had news. */
bool clients_poll(struct core *core);

void clients_ask_to_trim(struct space *space);

/** ", most of it by ...", or nothing. */
struct sentence clients_name_holders(struct space *space, unsigned pool);
