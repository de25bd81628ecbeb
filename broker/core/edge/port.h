/* broker/core/edge/port.h: a client's sender or receiver, between its lane and its channel's home.
 *
 * Both kinds have both directions: a sender's replies are inbound, and a receiver's are outbound.
 * A port outlives its client for as long as the home holds anything that it sent, and outlives a
 * link by opening again on the next one. */
#pragma once
#include "broker/core/edge/cargo.h"
#include "broker/core/edge/client.h"

/* An eventfd, shared with the direct lanes that may have to ring it. */
struct bell {
    int fd;
    uint32_t references;
};

struct port {
    struct space *space;
    struct client *client; /* NULL once it has detached; so is `lane` */
    struct list node;
    struct port_settings settings;
    enum channel_kind kind;
    char *channel, *home; /* the two sides of the @ */
    uint64_t id;

    struct pending opening;
    struct party party;
    struct alarm rejoin;
    struct task join, tend;
    struct sentence *obstacle; /* why the home could last not be reached */
    bool was_opened, is_linked, has_ended;
    bool is_closed, is_crash, has_sent_close, is_failed;

    struct lane *lane;
    uint32_t cell;
    struct handle handle;
    struct bell *bell;
    struct list hot, waking;
    uint32_t idle_polls, sleeps, rung;

    /* outbound.c */
    struct ring_reader reader;
    struct list unready, at_home; /* cargoes */
    uint64_t cargo_count, unaccepted, lost;
    uint32_t credits; /* given to the client, and not yet seen again */
    uint32_t want_serial, grant_serial;
    struct want want;
    uint64_t grant_bytes;
    struct alarm grant_lapse;
    bool has_sent_finish;

    /* inbound.c */
    struct ring_writer writer;
    struct delivery *assembling, *cached;
    struct list arriving, published, caching;
    uint64_t arriving_count, unsettled;
    uint64_t received, limit, sent_ask_serial; /* on this link */
    uint64_t asked, ask_serial, taken;         /* as last read from the lane */
    bool is_held_up, has_had_request;

    /* direct.c */
    struct list direct_ends;
    uint32_t roster;
};

static inline bool port_is_sender(const struct port *port)
{
    return port->settings.role == ROLE_SENDER;
}

static inline enum lane_side port_side(const struct port *port)
{
    return port_is_sender(port) ? SIDE_SENDER : SIDE_RECEIVER;
}

/* port.c */

void port_open(struct client *client, const struct request *request, const char *channel);
void port_lend_bell(struct port *port, const struct request *request);

/** Its client is gone. */
void port_abandon(struct port *port);

/** The port that a local party id stands for, if it is still open. */
struct port *port_find(struct core *core, uint64_t party);

/** Have its deliveries advanced, and its end considered. */
void port_touch(struct port *port);

/** Its lane has changed: wake its client at the end of this step. */
void port_wake(struct port *port);

/** Fail the client's next call, or if `is_final` all of them. */
void port_fault(struct port *port, int code, bool is_final, const char *text);

/** Say what a timeout would be due to. */
void port_holdup(struct port *port, int code, const char *text);

void bell_drop(struct core *core, struct bell *bell);

bool ports_poll(struct core *core);
void ports_wake(struct core *core);

/** Stop polling, and have clients kick instead. Returns whether a lane had news meanwhile. */
bool ports_cool(struct core *core);

/* outbound.c: from the client to the home. The polls return whether there was news. */

bool outbound_poll(struct port *port);
bool outbound_take(struct port *port);
void outbound_receive(struct port *port, const struct op *op, const struct annex *annex);
void outbound_linked(struct port *port);

/** Returns how many messages may have been lost. */
uint64_t outbound_unlinked(struct port *port);
void outbound_detach(struct port *port);

/** An original's last reference has gone. */
void outbound_release(struct cargo *cargo);

/* inbound.c: from the home to the client */

bool inbound_poll(struct port *port);
void inbound_deliver(struct port *port, const struct op_message *message, struct annex *annex);
void inbound_advance(struct port *port);
void inbound_answer_ask(struct port *port, uint64_t serial);
void inbound_unlinked(struct port *port);

/** Give back what the client has not taken. */
void inbound_close(struct port *port);
void inbound_detach(struct port *port);

/** The delivery `token` is being replied to, which settles it. Returns its handout, or 0. */
uint64_t inbound_claim_request(struct port *port, uint64_t token);
void inbound_list_parts(struct port *port, const struct request *request);
struct cargo *inbound_cargo(struct port *port, uint64_t token, uint32_t part);

/** Memory is short: let go of versions that are kept only for relaying. */
void ports_drop_caches(struct space *space);
