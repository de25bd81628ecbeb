/* tests/simulation/network.c: links that break, and pulls that finish late.
 *
 * It is as unkind as core.h allows. The two ends of a broken link learn of it at different times.
 * A pull reads whatever its source holds at that moment, a slice at a time. Long after its link has
 * ended it may go on, reading garbage, and report success, as a NIC would. */
#include <stdio.h>
#include <string.h>

#include "broker/core/op.h"
#include "tests/simulation/world.h"

#define SLICE_BYTES 32768

/* One end of a link. */
struct cable {
    struct list node;
    struct host *host;
    struct cable *far;
    struct link *link; /* NULL once this end knows that it is broken */
    int64_t up_at, last_arrival;
    bool is_broken;
};

struct transfer {
    struct cable *cable;
    struct pull *pull;
    size_t range;
    uint64_t offset;
};

/* Mostly quick, and now and then very late. */
static int64_t latency(void)
{
    return 1 + (int64_t)chance(world.latency_max * (chance(30) ? 1 : 30));
}

static void on_accept(struct host *host, struct event *event)
{
    struct cable *cable = event->subject;
    cable->link = core_link_accept(host->core, cable, &cable->far->host->identity);
}

static void on_up(struct host *host, struct event *event)
{
    (void)host;
    struct cable *cable = event->subject;
    core_link_up(cable->link, cable, &cable->far->host->identity);
}

static void on_refusal(struct host *host, struct event *event)
{
    (void)host;
    core_link_down(event->subject, "connection refused");
}

static struct cable *cable_new(struct host *host, void (*connected)(struct host *, struct event *))
{
    struct cable *cable = world_allocate(sizeof *cable);
    cable->host = host;
    cable->up_at = cable->last_arrival = world.now + latency();
    list_append(&host->cables, &cable->node);
    host_post(host, cable->up_at, connected, cable, NULL, 0);
    return cable;
}

int network_dial(void *context, struct link *link, const char *target, char *reason,
                 size_t capacity)
{
    (void)reason, (void)capacity;
    struct host *host = context;
    unsigned index = (unsigned)(target[strlen(target) - 1] - '0');
    if (index >= world.ledger->broker_count)
        violation("it dials \"%s\"", target);
    if (!world.hosts[index] || world.now < world.partitioned_until[host->index][index]) {
        world.ledger->has_refused_a_dial = true;
        host_post(host, world.now + latency(), on_refusal, link, NULL, 0);
        return 0;
    }
    trace("dials %s", target);
    struct cable *near = cable_new(host, on_up), *far = cable_new(world.hosts[index], on_accept);
    near->link = link;
    near->far = far;
    far->far = near;
    return 0;
}

static void on_down(struct host *host, struct event *event)
{
    struct cable *cable = event->subject;
    struct link *link = cable->link;
    cable->link = NULL;
    trace("loses its link to %s", cable->far->host->identity.name);
    ledger_note_break(world.ledger, host->index, cable->far->host->index);
    core_link_down(link, "the link broke");
}

static void cable_break(struct cable *cable)
{
    cable->is_broken = true;
    list_remove(&cable->node);
    int64_t from = cable->up_at > world.now ? cable->up_at : world.now;
    host_post(cable->host, from + (int64_t)chance(chance(2) ? 200 * MICROSECOND : 20 * MILLISECOND),
              on_down, cable, NULL, 0);
}

void network_break(struct host *host, const struct host *other)
{
    list_each (node, &host->cables) {
        struct cable *cable = owner_of(node, struct cable, node);
        if (other && cable->far->host != other)
            continue;
        ledger_note_break(world.ledger, host->index, cable->far->host->index);
        cable_break(cable);
        cable_break(cable->far);
    }
}

static void on_frame(struct host *host, struct event *event)
{
    (void)host;
    struct cable *cable = event->subject;
    if (cable->link && core_link_receive(cable->link, event->data, event->bytes) < 0)
        violation("it refused a frame from %s", cable->far->host->identity.name);
}

void network_transmit(void *transport, const void *frame, size_t bytes)
{
    struct cable *cable = transport, *far = cable->far;
    if (!cable->link || bytes > LINK_FRAME_MAX)
        violation("it transmits %zu bytes on a link that is %s", bytes,
                  cable->link ? "up" : "down");
    if (cable->is_broken)
        return;
    /* A frame that had been fuller would have ended at another op. */
    for (size_t begin = 0, end = 0; end < bytes;) {
        struct op op;
        memcpy(&op, (const char *)frame + end, sizeof op);
        end += sizeof op + align_up(op.annex_bytes, 8);
        if (end < bytes && chance(4))
            continue;
        int64_t arrival = world.now + latency();
        if (arrival > far->last_arrival)
            far->last_arrival = arrival;
        host_post(far->host, far->last_arrival, on_frame, far, (const char *)frame + begin,
                  end - begin);
        begin = end;
    }
}

static void on_slice(struct host *host, struct event *event)
{
    struct transfer *transfer = event->subject;
    struct pull *pull = transfer->pull;
    const struct host *source = transfer->cable->far->host;
    bool has_failed = source->process->has_ended || (transfer->cable->is_broken && chance(6) == 0);
    if (has_failed || transfer->range == pull->count) {
        guards_drop(transfer);
        world_free(transfer);
        core_pull_done(pull, has_failed ? "the link broke" : NULL);
        return;
    }
    const struct pull_range *range = &pull->ranges[transfer->range];
    uint64_t left = range->bytes - transfer->offset,
             bytes = left < SLICE_BYTES ? left : SLICE_BYTES;
    char *destination = host->pool + range->local + transfer->offset;
    /* The source may reuse its memory once the link has broken, but seldom does so in time. */
    if (transfer->cable->is_broken)
        memset(destination, 0xbb, bytes);
    else
        memcpy(destination, source->pool + range->remote + transfer->offset, bytes);
    transfer->offset = bytes == left ? 0 : transfer->offset + bytes;
    transfer->range += bytes == left;
    host_post(host, world.now + latency(), on_slice, transfer, NULL, 0);
}

void network_pull(void *transport, struct pull *pull)
{
    struct cable *cable = transport;
    struct transfer *transfer = world_allocate(sizeof *transfer);
    *transfer = (struct transfer){.cable = cable, .pull = pull};
    if (!cable->link)
        violation("it pulls over a link that is down");
    for (const struct pull_range *range = pull->ranges; range < pull->ranges + pull->count;
         range++) {
        if (!span_fits(range->local, range->bytes, cable->host->pool_bytes) ||
            !span_fits(range->remote, range->bytes, cable->far->host->pool_bytes))
            violation("it pulls outside a pool");
        guard_add(transfer, cable->host->pool + range->local, range->bytes, true);
    }
    int64_t stall = chance(60) ? 0 : (int64_t)chance(400 * MILLISECOND);
    host_post(cable->host, world.now + stall + latency(), on_slice, transfer, NULL, 0);
}
