/* client/core/port.h: senders and receivers, and their ends of lanes.
 *
 * A port has one lane to the broker and, on a mailbox, direct lanes to other clients. Nothing above
 * an endpoint cares who is at the other end. An endpoint lasts until what was sent or received
 * through it has come back, and a port until its endpoints have gone, which may be long after the
 * user has closed it. */
#pragma once
#include <unistd.h>

#include "client/core/message.h"
#include "common/text.h"

struct endpoint {
    struct port *port;
    struct lane *lane;
    enum lane_side side;
    uint32_t handle;
    bool is_direct, is_retired;
    int peer_bell; /* direct lanes */
    char *peer_name;
    struct list node, lender;

    struct ring_writer writer;
    struct ring_reader reader;
    size_t references; /* tickets, received messages, and sends that wait for a GPU */
    uint32_t rung, sleeps, unready;
    bool has_requested, lacks_room;
    uint64_t unreaped_bytes;
    uint64_t peer_taken, peer_taken_bytes; /* as last seen */
    uint64_t swept;                        /* the peer's state and our count at the last sweep */
};

struct port {
    ferry_client *client;
    struct list node;
    struct endpoint brokered;
    struct list direct_endpoints;
    enum channel_kind kind;
    bool is_closed;
    uint32_t pins;    /* waits in progress */
    bool is_flushing; /* ring our own bell when the GPU sends are ready */

    /* The rest belongs to the port's thread. */
    struct endpoint **active; /* direct lanes in use: a sender has one at most */
    size_t active_count, active_capacity, turn;
    uint32_t roster, fault_serial;

    int bell, poll_fd;
    bool bell_has_rung;
    uint64_t armed_in; /* the round of waiting, or 0 */
    int64_t spin_ns;
    uint32_t sleep_count;

    /* A sender. */
    struct want want; /* of the last send that found no room */
    uint32_t want_serial;
    bool has_waited, is_finished;
    uint64_t lost;

    /* A receiver. */
    bool is_on_demand, lands;
    ferry_device landing;
    uint64_t asked, ask_serial;
    ferry_message *unfinished; /* taken by a receive that then timed out */

    char channel[2 * FERRY_NAME_MAX + 2];
};

struct ferry_sender {
    struct port port;
};

struct ferry_receiver {
    struct port port;
};

/* Follows one message through its slot. It is the loan's record whether or not the user has it. */
struct ferry_ticket {
    struct endpoint *endpoint;
    ferry_message *loan; /* NULL once it has been released */
    struct list node;    /* among the draft's loans, or the spares */
    bool has_slot, is_held, is_request, was_abandoned;
    enum outcome outcome;
    uint32_t readers;
    enum { REPLY_NONE, REPLY_ARRIVED, REPLY_HANDED_OVER, REPLY_NEVER } reply;
    ferry_message *unfinished_reply;

    /* Not cleared between uses. */
    uint64_t token, reply_token;
    struct slot_body reply_slot;
};

static inline void close_fd(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

static inline struct lane_end *peer_end(const struct endpoint *endpoint)
{
    return &endpoint->lane->ends[!endpoint->side];
}

/* port.c */

/** Locked. Ring the other end if it sleeps. */
void endpoint_wake(struct endpoint *endpoint);

/** Locked. Record a verdict on something that it has read, and tell whoever must know. */
void endpoint_judge(struct endpoint *endpoint, uint64_t token, uint32_t verdict);

/** Locked. Stop using the direct lane `active[index]`. */
void port_retire(struct port *port, size_t index);

/** Locked. Free the endpoint, and then its port, if nothing is left of them. */
void endpoint_tidy(struct endpoint *endpoint);

/** Locked. Does nothing if it is closed. */
void port_close(struct port *port);

/** Locked. Give back a lane that was opened for a caller who has left. */
void port_discard(ferry_client *client, uint32_t handle, uint32_t cell);

static inline bool port_has_new_lanes(const struct port *port)
{
    return port->kind == KIND_MAILBOX && port->brokered.lane->roster != port->roster;
}

/** Attach the next direct lane that the broker has made for it. */
int port_attach(struct port *port, int64_t deadline);

static inline bool port_has_fault(const struct port *port)
{
    const struct lane *lane = port->brokered.lane;
    uint32_t serial = lane->fault.serial;
    return client_is_lost(port->client) || lane->is_failed ||
           (serial != port->fault_serial && serial % 2 == 0);
}

/** Report what port_has_fault() found. May return 0, if the broker was just changing it. */
int port_take_fault(struct port *port);

/** The error for a wait that has timed out: what the broker says, or else `otherwise`. */
int port_timed_out(struct port *port, const char *otherwise);

void port_close_descriptors(struct port *port);

/** At the client's end: give up every loan, and free every port. */
void ports_destroy(ferry_client *client);

/* loan.c. All locked. */

/** Make sure that loan_publish() can go ahead. -ENOSPC, with no sentence, while no slot is free. */
int loan_reserve(struct endpoint *endpoint);

/** Freeze a draft, publish it and wake the reader. If it is not `is_ready`, call loan_defer(). */
ferry_ticket *loan_publish(struct endpoint *endpoint, ferry_message *draft, struct slot_body body,
                           bool is_ready);

/** After loan_publish(), while the reader is busy: do now what would delay the next message. This
 * may end loans, and free their tickets unless those are held. */
void loan_prepare_next(struct endpoint *endpoint);

/** Not locked. Make a published message ready once `stream` and its copies have finished. */
int loan_defer(struct endpoint *endpoint, ferry_message *draft, uint64_t token, void *stream);

/** Take back what has been released, and collect replies. Call endpoint_tidy() next. */
void loans_reap(struct endpoint *endpoint);

/** Reap up to `most` endpoints, going on from where the last call stopped. */
void loans_reap_in_turn(ferry_client *client, size_t most);
void loans_abandon(struct endpoint *endpoint);
void ticket_let_go(ferry_ticket *ticket);

/* What wait.c asks. Each is called without the lock, and says whether the call would not wait. */

bool send_is_ready(struct port *port);
bool send_is_answered(struct port *port);
bool flush_is_ready(struct port *port);
bool finish_is_ready(struct port *port);
bool recv_is_ready(struct port *port);
bool recv_is_answered(struct port *port);
bool reclaim_is_ready(ferry_message *draft);
bool reply_is_ready(ferry_ticket *ticket);
bool readers_are_ready(ferry_ticket *ticket, uint32_t count);

/* Leave the channel's line. Each is called without the lock. */

void send_give_up(struct port *port);
void recv_give_up(struct port *port);

/* wait.c */

enum {
    WAIT_SEND_ANSWER = 100, /* as FERRY_WAIT_SEND, or the home has said "not yet" */
    WAIT_RECV_ANSWER,
    WAIT_FINISH,
};

/** Wait for one thing. -ETIMEDOUT comes with no sentence. */
int wait_for(void *handle, int kind, uint32_t count, int64_t deadline);

struct patience {
    int64_t deadline, grace; /* `grace` is 0 until the first wait */
    bool only_tries;         /* the deadline had passed by then */
};

/** wait_for() the port, but allow the home its grace for a first answer. */
int wait_with_grace(struct port *port, int kind, int answer_kind, struct patience *patience);
