/* broker/move/paths.h: the endpoints of one link, and their renewal when they fail.
 *
 * A path is an endpoint on each side. Path 0 carries the stream, on the conductor's thread, and
 * path 1 + i is the link's rail i. Either side may close its end and offer a new one with a higher
 * generation; the other then does the same. Each generation of path 0 takes the next NIC. Offers
 * travel on the control connection. Everything here belongs to the conductor. */
#pragma once
#include "broker/move/route_setup.h"

/* Followed, for a rail, by a struct region_key for each of the sender's regions. */
struct path_offer {
    uint32_t path, generation;
    uint32_t follows_route; /* only the port counts: the host is that of the control connection */
    uint32_t reserved;
    uint8_t name[ENDPOINT_NAME_MAX];
};

struct paths_events {
    void (*offer)(void *context, const struct path_offer *offer, const struct region_key *keys,
                  unsigned key_count);
    /** Frames can travel, for the first time. */
    void (*ready)(void *context);
    /** A frame for the core. */
    int (*receive)(void *context, const void *frame, size_t bytes);
    /** The link cannot go on. It must not end before this returns. */
    void (*fail)(void *context, const char *reason);
};

/* What the two sides have agreed on. */
struct paths_options {
    struct fabric *fabric;
    struct stream *stream;
    struct route *route;
    struct traffic *traffic;
    const char *peer_name;
    union ip_address local, remote; /* of the control connection */
    uint64_t token;
    uint32_t packet_bytes;
    unsigned rail_count, nic_count, remote_region_count;
    uint8_t rails[RAILS_MAX]; /* which of the fabric's each of the link's rails is */
    bool has_dialled;
    const struct paths_events *events;
    void *context;
};

struct paths;

/** Open every path and offer it. NULL without memory. */
struct paths *paths_create(const struct paths_options *options);

/** Close every endpoint, after which nothing reads or writes memory for this link. */
void paths_destroy(struct paths *paths);

/** `keys` are the bytes that followed the offer. -EPROTO if it is malformed. */
int paths_take_offer(struct paths *paths, const struct path_offer *offer, const void *keys,
                     size_t key_bytes);

/** Once for each heartbeat interval in which the peer was heard: a path that still makes no
 * progress has failed by itself. */
void paths_check(struct paths *paths);

/** Before an end: stop reading, and pass on what frames can be at once. Not from a callback. */
void paths_drain(struct paths *paths);

unsigned paths_ready_rails(const struct paths *paths);
