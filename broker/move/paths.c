/* broker/move/paths.c: see paths.h. */
#include "broker/move/paths.h"

#include "broker/io/log.h"

#define STREAM_PATH 0
#define STALLED_CHECKS_MAX 4 /* in a row, of the five in a peer_timeout */
#define DRAIN_STEPS 64
#define RAILLESS_CHECKS_MAX (STALLED_CHECKS_MAX + 2)

struct path {
    struct paths *paths;
    unsigned index;
    uint32_t generation;
    bool is_open, is_aimed, is_ready;
    bool is_lost; /* and the log has said so */
    unsigned stalled_checks;
    uint64_t progress;
    struct rail *rail;
    struct endpoint endpoint;
};

struct paths {
    struct paths_options link;
    bool was_ready;
    unsigned stream_attempts; /* that failed, since the stream last worked */
    unsigned railless_checks;
    struct reason rail_failure;
    struct path all[];
};

static unsigned rail_of(const struct path *path)
{
    return path->paths->link.rails[path->index - 1];
}

static struct worker *worker_of(const struct path *path)
{
    const struct fabric *fabric = path->paths->link.fabric;
    return path->index == STREAM_PATH ? fabric->conductor : fabric->workers[rail_of(path)];
}

static const struct nic *nic_of(const struct path *path)
{
    const struct paths_options *link = &path->paths->link;
    unsigned nic = path->index == STREAM_PATH
                       ? link->rails[(path->generation - 1) % link->nic_count]
                       : fabric_nic_of_rail(link->fabric, rail_of(path));
    return &link->fabric->provider.nics[nic];
}

static void close_path(struct path *path)
{
    const struct paths_options *link = &path->paths->link;
    if (!path->is_open)
        return;
    worker_hold(worker_of(path));
    worker_remove(&path->endpoint);
    endpoint_stop(&path->endpoint);
    if (path->index == STREAM_PATH)
        stream_detach(link->stream);
    endpoint_close(&path->endpoint);
    worker_release(worker_of(path));
    if (path->rail)
        route_drop_rail(link->route, rail_of(path), path->rail);
    path->rail = NULL;
    path->is_open = path->is_aimed = path->is_ready = false;
}

/* A rail is tried again for as long as the link lasts. The stream tries each NIC once. */
static void lose_path(struct path *path, const char *cause)
{
    struct paths *paths = path->paths;
    const struct paths_options *link = &paths->link;
    struct reason reason;
    explain(&reason, 0, "on NIC %s: %s", nic_of(path)->name, cause);
    log_debug("path %u to %s closes %s", path->index, link->peer_name, reason.text);
    bool was_ready = path->is_ready;
    close_path(path);
    if (path->index != STREAM_PATH) {
        paths->rail_failure = reason;
    } else if (!was_ready && ++paths->stream_attempts >= link->nic_count) {
        explain(&reason, 0, "it answers on its control port, but the fabric does not connect (%s)",
                reason.text);
        link->events->fail(link->context, reason.text);
    }
}

static void on_report(void *owner);

static int equip_rail(struct path *path, struct reason *reason)
{
    const struct paths_options *link = &path->paths->link;
    struct domain *domain = path->endpoint.domain;
    while (domain->region_count < link->fabric->region_count) {
        int rc = domain_expose(domain, &link->fabric->regions[domain->region_count], reason);
        if (rc < 0)
            return rc;
    }
    path->rail = rail_create(&path->endpoint, link->fabric->regions, link->remote_region_count);
    return path->rail ? 0 : explain(reason, -ENOMEM, "out of memory");
}

static int open_endpoint(struct path *path, struct path_offer *offer, struct reason *reason)
{
    const struct paths_options *link = &path->paths->link;
    struct fabric *fabric = link->fabric;
    struct endpoint *endpoint = &path->endpoint;
    bool is_rail = path->index != STREAM_PATH;
    struct endpoint_options options = {.nic = nic_of(path),
                                       .token = link->token,
                                       .packet_bytes = link->packet_bytes,
                                       .speaks_first = link->has_dialled};
    if (is_rail && fabric->provider.pins_memory)
        options.shared_domain = &fabric->domains[rail_of(path)];
    size_t name_bytes = sizeof offer->name;
    int rc = fabric_open_endpoint(fabric, endpoint, options, &link->local, reason);
    if (rc < 0 || (rc = endpoint_name(endpoint, offer->name, &name_bytes, reason)) < 0)
        return rc;
    rc = is_rail ? equip_rail(path, reason) : stream_attach(link->stream, endpoint, reason);
    if (rc < 0)
        return rc;
    endpoint->report = on_report;
    endpoint->owner = path;
    rc = worker_add(worker_of(path), endpoint);
    return rc < 0 ? explain(reason, rc, "epoll_ctl: %s", strerror(-rc)) : 0;
}

static void renew_path(struct path *path, uint32_t generation)
{
    const struct paths_options *link = &path->paths->link;
    const struct fabric *fabric = link->fabric;
    close_path(path);
    path->generation = generation;
    path->stalled_checks = 0;
    path->is_open = true;

    struct path_offer offer = {.path = path->index,
                               .generation = generation,
                               .follows_route = fabric->provider.follows_route};
    struct region_key keys[REGIONS_MAX];
    unsigned key_count = path->index == STREAM_PATH ? 0 : fabric->region_count;
    struct reason reason;
    worker_hold(worker_of(path));
    int rc = open_endpoint(path, &offer, &reason);
    for (unsigned i = 0; rc == 0 && i < key_count; i++)
        keys[i] = domain_key(path->endpoint.domain, i, &fabric->regions[i]);
    worker_release(worker_of(path));
    if (rc < 0)
        lose_path(path, reason.text);
    else
        link->events->offer(link->context, &offer, keys, key_count);
}

static void recover_path(struct path *path, const char *cause)
{
    bool was_ready = path->is_ready;
    lose_path(path, cause);
    /* Any other waits for the next check, so that a lasting fault cannot make this spin. */
    if (path->index == STREAM_PATH && was_ready)
        renew_path(path, path->generation + 1);
}

static int on_frame(void *context, enum frame_kind kind, const void *frame, size_t bytes)
{
    struct paths *paths = context;
    const struct paths_options *link = &paths->link;
    if (kind == FRAME_CORE)
        return link->events->receive(link->context, frame, bytes);
    if (kind == FRAME_DETOUR)
        return route_receive_detour(link->route, frame, bytes);
    for (unsigned i = 1; i <= link->rail_count; i++)
        if (paths->all[i].is_ready)
            worker_wake(&paths->all[i].endpoint);
    return 0;
}

static void serve_stream(struct paths *paths)
{
    const struct paths_options *link = &paths->link;
    paths->stream_attempts = 0;
    if (!paths->was_ready) {
        paths->was_ready = true;
        link->events->ready(link->context);
    }
    if (stream_deliver(link->stream, on_frame, paths) < 0)
        link->events->fail(link->context, "it sent a malformed message");
}

static void on_report(void *owner)
{
    struct path *path = owner;
    const struct paths_options *link = &path->paths->link;
    if (path->endpoint.state == ENDPOINT_FAILED) {
        recover_path(path, path->endpoint.failure.text);
        return;
    }
    if (path->is_lost)
        log_info("rail %u to %s works again", rail_of(path), link->peer_name);
    if (!path->is_ready && path->index == STREAM_PATH && path->generation > 1)
        log_warning("small messages to %s now go through NIC %s, because their path failed",
                    link->peer_name, nic_of(path)->name);
    if (!path->is_ready)
        path->stalled_checks = 0;
    path->is_lost = false;
    path->is_ready = true;
    if (path->index == STREAM_PATH)
        serve_stream(path->paths);
    else
        route_serve_rail(link->route, rail_of(path), path->rail);
}

int paths_take_offer(struct paths *paths, const struct path_offer *offer, const void *keys,
                     size_t key_bytes)
{
    const struct paths_options *link = &paths->link;
    size_t key_count = offer->path == STREAM_PATH ? 0 : link->remote_region_count;
    if (offer->path > link->rail_count || key_bytes != key_count * sizeof(struct region_key))
        return -EPROTO;
    struct path *path = &paths->all[offer->path];
    if (offer->generation > path->generation)
        renew_path(path, offer->generation);
    if (offer->generation < path->generation || !path->is_open || path->is_aimed)
        return 0;

    union {
        union ip_address address;
        uint8_t bytes[ENDPOINT_NAME_MAX];
    } name;
    memcpy(name.bytes, offer->name, sizeof name.bytes);
    if (offer->follows_route)
        name.address = ip_with_port(link->remote, ip_port(&name.address));
    struct reason reason;
    worker_hold(worker_of(path));
    if (path->rail)
        rail_set_keys(path->rail, keys);
    int rc = endpoint_aim(&path->endpoint, &name, &reason);
    worker_release(worker_of(path));
    path->is_aimed = true;
    if (rc < 0)
        lose_path(path, reason.text);
    else
        worker_wake(&path->endpoint);
    return 0;
}

static bool is_stalled(struct path *path)
{
    const struct paths_options *link = &path->paths->link;
    if (!path->is_ready)
        return true;
    if (path->index == STREAM_PATH)
        return stream_is_stalled(link->stream);
    uint64_t before = path->progress;
    path->progress = rail_progress(path->rail);
    return route_rail_is_busy(link->route, rail_of(path)) && path->progress == before;
}

static void check_path(struct path *path)
{
    struct paths *paths = path->paths;
    path->stalled_checks = path->is_open && is_stalled(path) ? path->stalled_checks + 1 : 0;
    if (path->stalled_checks == STALLED_CHECKS_MAX)
        recover_path(path,
                     "no answer; see that fabric.data_ports are open, the NICs connected, and the "
                     "MTU the same all the way");
    if (path->is_open)
        return;
    /* Only now is it clear that the rail failed alone, and not with the whole peer. */
    if (path->index != STREAM_PATH && !path->is_lost) {
        log_warning("rail %u to %s failed %s", rail_of(path), paths->link.peer_name,
                    paths->rail_failure.text);
        paths->link.traffic->rail_failures++;
        path->is_lost = true;
    }
    renew_path(path, path->generation + 1);
}

void paths_check(struct paths *paths)
{
    const struct paths_options *link = &paths->link;
    for (unsigned i = 0; i <= link->rail_count; i++)
        check_path(&paths->all[i]);
    bool is_railless = route_has_pulls(link->route) && !paths_ready_rails(paths);
    paths->railless_checks = is_railless ? paths->railless_checks + 1 : 0;
    if (paths->railless_checks == RAILLESS_CHECKS_MAX) {
        struct reason reason;
        explain(&reason, 0, "no rail works (%s)", paths->rail_failure.text);
        link->events->fail(link->context, reason.text);
    }
}

void paths_drain(struct paths *paths)
{
    struct path *path = &paths->all[STREAM_PATH];
    /* No pull can be confirmed any more, so reading on would only put the end off. */
    for (unsigned i = 1; i <= paths->link.rail_count; i++)
        close_path(&paths->all[i]);
    for (int step = 0; step < DRAIN_STEPS && path->is_ready; step++) {
        worker_wake(&path->endpoint);
        if (!worker_step(worker_of(path)))
            return;
    }
}

unsigned paths_ready_rails(const struct paths *paths)
{
    unsigned count = 0;
    for (unsigned i = 1; i <= paths->link.rail_count; i++)
        count += paths->all[i].is_ready;
    return count;
}

struct paths *paths_create(const struct paths_options *options)
{
    struct paths *paths = calloc(1, sizeof *paths + (1 + options->rail_count) * sizeof *paths->all);
    if (!paths)
        return NULL;
    paths->link = *options;
    for (unsigned i = 0; i <= options->rail_count; i++) {
        paths->all[i].paths = paths;
        paths->all[i].index = i;
        renew_path(&paths->all[i], 1);
    }
    return paths;
}

void paths_destroy(struct paths *paths)
{
    for (unsigned i = 0; paths && i <= paths->link.rail_count; i++)
        close_path(&paths->all[i]);
    free(paths);
}
