/* broker/core/edge/fetch.c: one pull under a lazy replica's pin, and its confirmation. A fetch
 * outlives its caller's patience if it must, because its block stays out of use until it ends. */
#include "broker/core/edge/fetch.h"

#include "broker/core/edge/replica.h"

struct fetch {
    struct pending pending;
    struct party party;
    struct transfer transfer;
    struct cargo *cargo;
    struct block *block;
    bool is_pulling;
    size_t count;
    struct pull_range ranges[];
};

static void answer(struct fetch *fetch, int code, const char *reason)
{
    struct pending *pending = &fetch->pending;
    if (pending->client) {
        if (code)
            pending_refuse(pending, code, reason);
        else
            client_respond(pending->client,
                           (struct response){.id = pending->id, .type = REQUEST_FETCH}, NULL, 0,
                           -1);
        pending_end(pending);
    }
    if (fetch->is_pulling)
        return;
    party_leave(&fetch->party);
    block_drop(fetch->block);
    cargo_drop(fetch->cargo);
    free(fetch);
}

static void fail(struct fetch *fetch, const char *reason)
{
    answer(fetch, -ENOLINK, replica_explain_loss(fetch->cargo->replica, reason).text);
}

static void expire(struct pending *pending)
{
    answer(owner_of(pending, struct fetch, pending), -ETIMEDOUT,
           "the tensors were still crossing the network at the deadline: allow more time");
}

static void pulled(struct transfer *transfer, const char *reason)
{
    struct fetch *fetch = owner_of(transfer, struct fetch, transfer);
    fetch->is_pulling = false;
    if (reason || !fetch->party.link || !fetch->pending.client)
        fail(fetch, reason ? reason : "its link ended");
    else
        party_send(&fetch->party,
                   (struct op){.type = OP_CONFIRM, .status.count = fetch->cargo->replica->party.id},
                   NULL);
}

static void link_is_up(struct party *party)
{
    struct fetch *fetch = owner_of(party, struct fetch, party);
    fetch->is_pulling = true;
    transfer_start(&fetch->transfer, party->link, fetch->cargo->key.space, fetch->ranges,
                   fetch->count, pulled);
}

static void link_is_down(struct party *party, int code, const char *reason)
{
    (void)code;
    fail(owner_of(party, struct fetch, party), reason);
}

static void receive(struct party *party, const struct op *op, struct annex *annex)
{
    (void)annex;
    struct fetch *fetch = owner_of(party, struct fetch, party);
    if (op->type != OP_CONFIRMED || fetch->is_pulling)
        return;
    if (op->status.code)
        fail(fetch, "it let go of the message too early");
    else
        answer(fetch, 0, NULL);
}

/* The number of runs, or 0 if any range is not sound. */
static size_t count_runs(const char *tail, size_t range_count, const struct block *block)
{
    size_t runs = 0;
    for (size_t i = 0; i < range_count; i++) {
        struct fetch_range range;
        memcpy(&range, tail + i * sizeof range, sizeof range);
        if (!range.bytes || range.bytes > POOL_BYTES_MAX || range.stride > POOL_BYTES_MAX ||
            !range.count || range.count > FETCH_RUNS_MAX - runs ||
            address_pool(range.source) >= POOLS_MAX ||
            !span_fits(address_offset(range.source), (range.count - 1) * range.stride + range.bytes,
                       POOL_BYTES_MAX) ||
            !block_contains(block, range.destination, range.bytes * range.count))
            return 0;
        runs += range.count;
    }
    return runs;
}

void fetch_start(struct port *port, const struct request *request, const void *tail,
                 size_t tail_bytes)
{
    static const struct party_events events = {link_is_up, link_is_down, receive};
    struct client *client = port->client;
    struct cargo *cargo = inbound_cargo(port, request->port.token, request->port.part);
    struct block *block = client_block(client, request->port.block);
    size_t range_count = tail_bytes / sizeof(struct fetch_range);
    size_t runs = block && block->is_owned ? count_runs(tail, range_count, block) : 0;
    if (!cargo || cargo->key.landing != LANDING_NOWHERE || !runs) {
        client_refuse(client, request, -EINVAL,
                      "no such lazy message, or a range is out of bounds");
        return;
    }
    if (!cargo->replica->party.link) {
        client_refuse(client, request, -ENOLINK,
                      "the link to the broker that holds the tensors has ended: receive it again");
        return;
    }

    struct fetch *fetch = must_allocate(sizeof *fetch + runs * sizeof *fetch->ranges);
    for (size_t i = 0; i < range_count; i++) {
        struct fetch_range range;
        memcpy(&range, (const char *)tail + i * sizeof range, sizeof range);
        for (uint64_t run = 0; run < range.count; run++)
            fetch->ranges[fetch->count++] =
                (struct pull_range){range.source + run * range.stride,
                                    range.destination + run * range.bytes, range.bytes};
    }
    fetch->cargo = cargo;
    fetch->block = block;
    cargo->references++;
    block->references++;
    pending_begin(&fetch->pending, client, request, expire);
    party_join(&fetch->party, cargo->replica->party.link, &events);
}
