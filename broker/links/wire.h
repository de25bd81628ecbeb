/* broker/links/wire.h: what two brokers say on their control connection.
 *
 * Each message is a header and a body of a multiple of 8 bytes, little-endian. Both sides begin
 * with a hello, whose header and first field never change, so any two versions can tell each other
 * apart. This does no I/O, and trusts nothing that it reads. */
#pragma once
#include "broker/move/paths.h"

#define LINK_VERSION 1 /* of all that crosses a link, the core's frames included */
#define CONTROL_BODY_MAX (1u << 20)
#define HEARTBEAT_MIN INT64_C(10000000)

enum control_type { CONTROL_HELLO = 1, CONTROL_OFFER, CONTROL_HEARTBEAT, CONTROL_GOODBYE };

struct control_header {
    uint32_t type, bytes;
};

enum {
    HELLO_POLLED = 1,         /* its endpoints have no wait descriptor */
    HELLO_GUESSED_ADDRESS = 2 /* it listens on every address, and advertises only its host's name */
};

/* Followed by a struct remote_region for each registered pool. */
struct hello {
    uint32_t version, flags;
    uint32_t rail_count, nic_count;
    uint32_t packet_bytes, reserved;
    int64_t heartbeat_ns;
    char provider[16];
    uint32_t nic_names[RAILS_MAX]; /* hashed */
    struct peer_identity identity;
};

struct goodbye {
    char reason[512];
};

_Static_assert(sizeof(struct hello) == 696 && sizeof(struct remote_region) == 272, "wire layout");
_Static_assert(sizeof(struct path_offer) == 144 && sizeof(struct receipt) == 16, "wire layout");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "structs are sent as they are");

struct control_message {
    enum control_type type;
    union {
        struct hello hello;
        struct path_offer offer;
        struct receipt heartbeat;
        struct goodbye goodbye;
    };
    const void *tail; /* in the input, and not aligned: a hello's regions or an offer's keys */
    size_t tail_bytes;
};

/** Check the first message in these bytes. Returns its length, 0 if more must come, or -EPROTO. */
int control_parse(const void *data, size_t bytes, struct control_message *message,
                  struct reason *reason);

/** Which of our rails meets each of the link's. They pair up in order, unless the peer merely
 * lacks some of our NICs, as when one was down at its start; then we leave those out. */
void hello_pair_rails(const struct hello *ours, const struct hello *theirs,
                      uint8_t rails[RAILS_MAX]);

int control_write(struct fifo *output, enum control_type type, const void *body, size_t body_bytes,
                  const void *tail, size_t tail_bytes);
