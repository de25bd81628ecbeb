/* broker/core/edge/direct.h: lanes from a local sender straight to a mailbox's local owner.
 *
 * The broker makes the lane and steps aside. It reads the slots again only when a writer gives up
 * memory, by freeing a block or by dying, and then holds the blocks of each unreleased message. */
#pragma once
#include "broker/core/edge/port.h"

struct direct_end {
    struct direct *direct;
    struct port *port; /* NULL once it has left */
    struct list in_port, in_client;
    struct handle handle;
    struct bell *bell;
    uint32_t serial, rung;
    uint64_t protected_up_to; /* its messages up to this one have holds, or were released */
};

struct direct {
    struct space *space;
    struct lane *lane;
    uint32_t cell;
    struct direct_end ends[2];
    struct list holds;
    char channel[];
};

/** Make the lane, or if there is one, change its bounds. `owner` may be NULL. */
void direct_pair(struct port *sender, struct port *owner, uint32_t max_messages,
                 uint64_t max_bytes);

/** A client's REQUEST_ATTACH. */
void direct_attach(struct port *port, const struct request *request);

/** Bring all of a port's ends at least to `state`. */
void direct_end_all(struct port *port, enum end_state state);

/** The client is about to lose blocks: hold those that its messages still borrow. */
void direct_protect_loans(struct client *client);

/** How many messages wait for a mailbox's owner in direct lanes. `owner` may be NULL. */
uint64_t direct_depth(struct port *owner);

/** The bytes of messages that wait for this client in direct lanes, or that it has not released. */
uint64_t direct_held_bytes(struct client *client);
