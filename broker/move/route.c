/* broker/move/route.c: see route.h and route_setup.h.
 *
 * A rail is never given more than a window of slices, so a new pull waits for that much at most.
 * Pulls of like size are served in order, which keeps a stream of them pipelined, and the sizes
 * take turns, so a small one never waits for a large one to end. */
#include <sys/param.h>

#include "broker/io/loop.h"
#include "broker/move/route_setup.h"

#define SLICE_BYTES (UINT64_C(1) << 20)
#define SLICE_RANGES_MAX 256
#define SLICE_WEIGHT_MIN (SLICE_BYTES / 32) /* so that a window holds a bounded number */
#define SLICE_ATTEMPTS_MAX 16
#define RAIL_WINDOW (4 * SLICE_BYTES)
#define FAR_NIC_HANDICAP (2 * SLICE_BYTES) /* a far NIC helps only when the near ones are busy */
#define SIZE_CLASSES 32
#define POLL_REQUEST_INTERVAL (NS_PER_SECOND / 1000)

struct transfer {
    struct list node;   /* in its class while it has bytes to cut, or among the refused */
    struct list member; /* of the route's transfers */
    struct pull *pull;
    void (*done)(struct pull *pull, const char *reason);
    const char *refusal;
    struct pool_map map;
    struct cursor uncut;
    uint64_t unfinished;
};

struct cut {
    struct slice slice;
    struct transfer *transfer;
    uint32_t near_nics;
    unsigned attempts;
};

struct route {
    struct route_options link;
    const struct detour *detour;
    void *detour_state;
    struct timer *timer; /* for what may not happen inside the caller's call */
    struct timer *poll_timer;
    bool is_requesting_polls;

    struct list transfers, refused;
    struct list classes[SIZE_CLASSES];
    unsigned next_class;
    struct list waiting; /* slices that are cut, or came back from a rail that failed */

    struct rail *rails[RAILS_MAX]; /* those that are ready */
    uint64_t loads[RAILS_MAX];

    struct remote_region regions[];
};

static uint64_t weight_of(const struct slice *slice)
{
    return MAX(slice->whole.bytes, SLICE_WEIGHT_MIN);
}

static void finish(struct transfer *transfer, const char *reason)
{
    struct transfer ended = *transfer;
    list_remove(&transfer->node);
    list_remove(&transfer->member);
    free(transfer);
    ended.done(ended.pull, reason);
}

static struct transfer *next_transfer(struct route *route)
{
    for (unsigned i = 0; i < SIZE_CLASSES; i++) {
        struct list *class = &route->classes[route->next_class++ % SIZE_CLASSES];
        if (!list_is_empty(class))
            return owner_of(class->next, struct transfer, node);
    }
    return NULL;
}

static bool cut_slice(struct route *route)
{
    struct transfer *transfer = next_transfer(route);
    if (!transfer)
        return false;
    struct cut *cut = malloc(sizeof *cut);
    if (!cut) {
        route->link.fail(route->link.context, "out of memory");
        return false;
    }
    *cut = (struct cut){.slice = {.map = &transfer->map, .whole = transfer->uncut},
                        .transfer = transfer};
    uint64_t bytes = 0;
    for (int i = 0; i < SLICE_RANGES_MAX && bytes < SLICE_BYTES && transfer->uncut.bytes; i++) {
        struct pull_range piece = cursor_take(&transfer->uncut, SLICE_BYTES - bytes);
        bytes += piece.bytes;
        cut->near_nics |=
            route->link.fabric->regions[transfer->map.local[address_pool(piece.local)]].near_nics;
    }
    cut->slice.whole.bytes = bytes;
    if (!transfer->uncut.bytes)
        list_remove(&transfer->node);
    list_append(&route->waiting, &cut->slice.node);
    return true;
}

/* The least loaded rail with room in its window, or -1. */
static int choose_rail(const struct route *route, uint32_t near_nics)
{
    int best = -1;
    uint64_t best_cost = UINT64_MAX;
    for (unsigned i = 0; i < route->link.fabric->rail_count; i++) {
        bool is_near = near_nics >> fabric_nic_of_rail(route->link.fabric, i) & 1;
        uint64_t cost = route->loads[i] + (is_near ? 0 : FAR_NIC_HANDICAP);
        if (route->rails[i] && route->loads[i] < RAIL_WINDOW && cost < best_cost) {
            best = (int)i;
            best_cost = cost;
        }
    }
    return best;
}

/* Serving a read gives a polled peer no completion, so only this keeps it from dozing off. */
static void request_polling(void *context)
{
    struct route *route = context;
    route->is_requesting_polls = route_has_pulls(route);
    if (!route->is_requesting_polls)
        return;
    route_write(route, FRAME_POLL, NULL, 0);
    loop_timer_set(route->poll_timer, loop_now(route->link.fabric->loop) + POLL_REQUEST_INTERVAL);
}

static void dispatch(struct route *route)
{
    while (choose_rail(route, 0) >= 0 && (!list_is_empty(&route->waiting) || cut_slice(route))) {
        struct cut *cut = owner_of(list_pop(&route->waiting), struct cut, slice.node);
        int index = choose_rail(route, cut->near_nics);
        route->loads[index] += weight_of(&cut->slice);
        rail_submit(route->rails[index], &cut->slice);
        if (route->link.is_peer_polled && !route->is_requesting_polls)
            request_polling(route);
    }
}

static void run_deferred(void *context)
{
    struct route *route = context;
    while (!list_is_empty(&route->refused)) {
        struct transfer *transfer = owner_of(route->refused.next, struct transfer, node);
        finish(transfer, transfer->refusal);
    }
    dispatch(route);
}

static struct pool_map map_pools(const struct route *route, const char *space_name)
{
    const struct fabric *fabric = route->link.fabric;
    struct pool_map map;
    memset(&map, -1, sizeof map);
    for (unsigned i = 0; i < fabric->region_count; i++)
        if (strcmp(fabric->regions[i].space_name, space_name) == 0)
            map.local[fabric->regions[i].pool] = (int16_t)i;
    for (unsigned i = 0; i < route->link.region_count; i++)
        if (strcmp(route->regions[i].space_name, space_name) == 0)
            map.remote[route->regions[i].pool] = (int16_t)i;
    return map;
}

static bool is_reachable(const struct pool_map *map, const struct pull_range *range)
{
    unsigned local = address_pool(range->local), remote = address_pool(range->remote);
    return local < POOLS_MAX && remote < POOLS_MAX && map->local[local] >= 0 &&
           map->remote[remote] >= 0;
}

/* Add up the transfer's bytes, or say why it cannot be read. */
static const char *check(const struct route *route, struct transfer *transfer)
{
    const struct pool_map *map = &transfer->map;
    if (map->remote[POOL_HOST] < 0)
        return "the peer has no namespace of that name";
    for (size_t i = 0; i < transfer->pull->count; i++) {
        const struct pull_range *range = &transfer->pull->ranges[i];
        if (!is_reachable(map, range))
            return "the fabric does not reach that GPU pool, and this broker cannot stage it";
        if (!span_fits(address_offset(range->remote), range->bytes,
                       route->regions[map->remote[address_pool(range->remote)]].bytes) ||
            !span_fits(address_offset(range->local), range->bytes,
                       route->link.fabric->regions[map->local[address_pool(range->local)]].bytes))
            return "the peer named memory outside the pool";
        transfer->unfinished += range->bytes;
    }
    return NULL;
}

void route_read(struct route *route, struct pull *pull,
                void (*done)(struct pull *pull, const char *reason))
{
    struct transfer *transfer = malloc(sizeof *transfer);
    if (!transfer)
        abort(); /* there would be no way to answer */
    *transfer =
        (struct transfer){.pull = pull, .done = done, .map = map_pools(route, pull->space_name)};
    list_append(&route->transfers, &transfer->member);
    transfer->refusal = check(route, transfer);
    if (transfer->refusal || !transfer->unfinished) {
        list_append(&route->refused, &transfer->node);
        loop_timer_set(route->timer, 0);
        return;
    }
    transfer->uncut = (struct cursor){.range = pull->ranges, .bytes = transfer->unfinished};
    /* One class for each power of four. */
    list_append(&route->classes[__builtin_clzll(transfer->unfinished) / 2], &transfer->node);
    dispatch(route);
}

void route_pull(struct route *route, struct pull *pull)
{
    struct pool_map map = map_pools(route, pull->space_name);
    bool is_direct = true;
    for (size_t i = 0; i < pull->count && is_direct; i++)
        is_direct = is_reachable(&map, &pull->ranges[i]);
    /* What the detour cannot take, route_read() refuses with the reason. */
    if (is_direct || !route->detour_state || map.remote[POOL_HOST] < 0 ||
        route->detour->pull(route->detour_state, pull) < 0)
        route_read(route, pull, core_pull_done);
}

void route_serve_rail(struct route *route, unsigned index, struct rail *rail)
{
    route->rails[index] = rail;
    for (struct slice *slice; (slice = rail_collect(rail));) {
        struct cut *cut = owner_of(slice, struct cut, slice);
        struct transfer *transfer = cut->transfer;
        route->loads[index] -= weight_of(slice);
        transfer->unfinished -= slice->whole.bytes;
        stream_count_pulled(route->link.stream, slice->whole.bytes);
        free(cut);
        if (!transfer->unfinished)
            finish(transfer, NULL);
    }
    dispatch(route);
}

void route_drop_rail(struct route *route, unsigned index, struct rail *rail)
{
    struct list returned;
    list_init(&returned);
    rail_destroy(rail, &returned);
    route->rails[index] = NULL;
    route->loads[index] = 0;
    for (struct list *node; (node = list_pop(&returned));) {
        list_append(&route->waiting, node);
        if (++owner_of(node, struct cut, slice.node)->attempts == SLICE_ATTEMPTS_MAX)
            route->link.fail(route->link.context, "a read failed again and again, on every rail");
    }
    loop_timer_set(route->timer, 0);
}

bool route_rail_is_busy(const struct route *route, unsigned index)
{
    return route->loads[index] > 0;
}

bool route_has_pulls(const struct route *route)
{
    return !list_is_empty(&route->transfers);
}

void route_write(struct route *route, enum frame_kind kind, const void *frame, size_t bytes)
{
    int rc = stream_write(route->link.stream, kind, frame, bytes);
    if (rc < 0)
        route->link.fail(route->link.context,
                         rc == -ENOBUFS ? "it has fallen behind by 1 GiB of small messages"
                                        : "out of memory");
}

void route_tell(struct route *route, const void *frame, size_t bytes)
{
    route_write(route, FRAME_DETOUR, frame, bytes);
}

int route_receive_detour(struct route *route, const void *frame, size_t bytes)
{
    return route->detour_state ? route->detour->receive(route->detour_state, frame, bytes)
                               : -EPROTO;
}

void route_count_staged(struct route *route, uint64_t bytes)
{
    route->link.traffic->staged_bytes += bytes;
}

struct route *route_create(const struct route_options *options)
{
    size_t table_bytes = options->region_count * sizeof *options->regions;
    struct route *route = calloc(1, sizeof *route + table_bytes);
    if (!route)
        return NULL;
    route->link = *options;
    route->link.regions = memcpy(route->regions, options->regions, table_bytes);
    list_init(&route->transfers);
    list_init(&route->refused);
    list_init(&route->waiting);
    for (size_t i = 0; i < SIZE_CLASSES; i++)
        list_init(&route->classes[i]);
    route->timer = loop_timer(options->fabric->loop, run_deferred, route);
    route->poll_timer = loop_timer(options->fabric->loop, request_polling, route);
    if (route->timer && route->poll_timer)
        return route;
    route_destroy(route, NULL);
    return NULL;
}

int route_start(struct route *route, const struct detour *detour)
{
    route->detour = detour;
    return detour && !(route->detour_state = detour->open(detour->context, route)) ? -ENOMEM : 0;
}

void route_destroy(struct route *route, const char *reason)
{
    if (!route)
        return;
    for (struct list *node; (node = list_pop(&route->waiting));)
        free(owner_of(node, struct cut, slice.node));
    while (route_has_pulls(route))
        finish(owner_of(route->transfers.next, struct transfer, member), reason);
    if (route->detour_state)
        route->detour->close(route->detour_state, reason);
    loop_timer_free(route->timer);
    loop_timer_free(route->poll_timer);
    free(route);
}
