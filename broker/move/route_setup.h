/* broker/move/route_setup.h: a route as its link sees it: its life, and its rails coming and going.
 */
#pragma once
#include "broker/move/fabric.h"
#include "broker/move/rail.h"
#include "broker/move/route.h"
#include "broker/move/stream.h"

/* A pool that the peer has registered, as it says in its hello. */
struct remote_region {
    uint64_t bytes;
    uint32_t pool, reserved;
    char space_name[FERRY_NAME_MAX + 1];
};

struct route_options {
    struct fabric *fabric;
    struct stream *stream;
    struct traffic *traffic;
    const struct remote_region *regions;
    unsigned region_count;
    bool is_peer_polled;
    /** The link cannot go on. It must not end before this returns. */
    void (*fail)(void *context, const char *reason);
    void *context;
};

/** NULL without memory. */
struct route *route_create(const struct route_options *options);

/** Fail every pull, close the detour and free the route. No rail may be left. */
void route_destroy(struct route *route, const char *reason);

/** The link is up. `detour` may be NULL. */
int route_start(struct route *route, const struct detour *detour);

/** Carry one of the core's pulls, by the rails or by the detour. */
void route_pull(struct route *route, struct pull *pull);

/** Add a frame to the link's stream. */
void route_write(struct route *route, enum frame_kind kind, const void *frame, size_t bytes);
int route_receive_detour(struct route *route, const void *frame, size_t bytes);

/** This rail is ready, and may have finished some slices. */
void route_serve_rail(struct route *route, unsigned index, struct rail *rail);

/** After endpoint_stop(): destroy the rail, and give its slices to the others. */
void route_drop_rail(struct route *route, unsigned index, struct rail *rail);

bool route_rail_is_busy(const struct route *route, unsigned index);
bool route_has_pulls(const struct route *route);
