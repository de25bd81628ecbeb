/* tests/fuzz/offers_fuzz.c: a peer's offers of paths. The endpoints are pretended, so nothing is
 * dialled. Each must be aimed at most once, and closed in the end. */
#include "broker/io/log.h"
#include "broker/move/paths.h"
#include "tests/fuzz/draw.h"

#define RAILS 2
#define REGIONS 2

static int open_endpoints;

int fabric_open_endpoint(struct fabric *fabric, struct endpoint *endpoint,
                         struct endpoint_options options, const union ip_address *local,
                         struct reason *reason)
{
    require(options.nic->info);
    endpoint->domain = &endpoint->own_domain;
    endpoint->domain->nic = options.nic;
    endpoint->peer = FI_ADDR_NOTAVAIL;
    open_endpoints++;
    return draw(1) == 0xff ? explain(reason, -EADDRINUSE, "no port") : 0;
}

int endpoint_aim(struct endpoint *endpoint, const void *name, struct reason *reason)
{
    free(exact_copy(name, ENDPOINT_NAME_MAX));
    require(endpoint->peer == FI_ADDR_NOTAVAIL);
    endpoint->peer = 0;
    return draw(1) == 0xff ? explain(reason, -EINVAL, "no address") : 0;
}

void endpoint_close(struct endpoint *endpoint)
{
    require(open_endpoints-- > 0);
}

void route_drop_rail(struct route *route, unsigned index, struct rail *rail)
{
    require(index < RAILS);
    rail_destroy(rail, NULL);
}

/* What else paths.c calls has no part in an offer. */
// clang-format off
int endpoint_name(struct endpoint *e, void *name, size_t *bytes, struct reason *r) { return 0; }
bool endpoint_posted(struct endpoint *e, ssize_t result, const char *call) { abort(); }
void endpoint_stop(struct endpoint *e) {}
int domain_expose(struct domain *d, const struct region *region, struct reason *r) { abort(); }
struct region_key domain_key(const struct domain *d, unsigned i, const struct region *r) { abort(); }
int worker_add(struct worker *w, struct endpoint *e) { return 0; }
void worker_remove(struct endpoint *e) {}
void worker_hold(struct worker *w) {}
void worker_release(struct worker *w) {}
void worker_wake(struct endpoint *e) {}
bool worker_step(void *conductor) { abort(); }
int stream_attach(struct stream *s, struct endpoint *e, struct reason *r) { return 0; }
void stream_detach(struct stream *s) {}
int stream_deliver(struct stream *s, frame_handler *handle, void *context) { abort(); }
bool stream_is_stalled(struct stream *s) { abort(); }
int route_receive_detour(struct route *r, const void *frame, size_t bytes) { abort(); }
void route_serve_rail(struct route *r, unsigned index, struct rail *rail) { abort(); }
bool route_rail_is_busy(const struct route *r, unsigned index) { abort(); }
bool route_has_pulls(const struct route *r) { return true; }
// clang-format on

static void check_offer(void *context, const struct path_offer *offer,
                        const struct region_key *keys, unsigned key_count)
{
    require(offer->path <= RAILS);
}

static void check_failure(void *context, const char *reason)
{
    require(*reason);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct paths_events events = {.offer = check_offer, .fail = check_failure};
    static struct fi_tx_attr tx;
    static struct fi_ep_attr ep;
    static struct fi_info info = {.tx_attr = &tx, .ep_attr = &ep};
    static struct fabric fabric = {
        .provider = {.nics = {{.info = &info}, {.info = &info}}, .nic_count = RAILS}};
    log_set_level(LOG_ERROR);
    draw_from(data, size);
    struct paths *paths = paths_create(&(struct paths_options){.fabric = &fabric,
                                                               .traffic = &(struct traffic){0},
                                                               .peer_name = "peer",
                                                               .rail_count = RAILS,
                                                               .nic_count = RAILS,
                                                               .remote_region_count = REGIONS,
                                                               .rails = {0, 1},
                                                               .events = &events});
    while (can_draw()) {
        struct path_offer offer = {.path = draw(1) % (RAILS + 1)};
        offer.generation = (uint32_t)draw_value();
        scribble(&offer, sizeof offer);
        size_t key_bytes = draw(1) % 64;
        void *keys = calloc(1, key_bytes);
        if (paths_take_offer(paths, &offer, keys, key_bytes) == 0)
            require(offer.path <= RAILS &&
                    key_bytes == (offer.path ? REGIONS * sizeof(struct region_key) : 0));
        free(keys);
        if (draw(1) % 4 == 1)
            paths_check(paths);
    }
    paths_destroy(paths);
    require(open_endpoints == 0);
    return 0;
}
