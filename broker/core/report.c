/* broker/core/report.c: one namespace's pools, clients and channels as JSON. */
#include "broker/core/report.h"

#include <jansson.h>

#include "broker/core/edge/direct.h"
#include "broker/core/home/channel.h"

/* What only the lanes know of a channel: its direct traffic, and its receivers' latencies. */
struct lane_totals {
    struct channel *channel;
    UT_hash_handle hh;
    uint64_t depth, bytes, messages_total, bytes_total;
    uint64_t latency[LATENCY_BUCKETS];
};

/* Counters that clients write may hold anything. */
static json_t *count(uint64_t value)
{
    return json_integer((json_int_t)least(value, INT64_MAX));
}

/* A sentence may have been cut in the middle of a character. */
static json_t *text(const char *value)
{
    size_t bytes = strlen(value);
    while (!text_is_utf8(value, bytes))
        bytes--;
    return json_stringn(value, bytes);
}

static json_t *report_pool(struct pool *pool)
{
    uint64_t waiting = 0;
    list_each (node, &pool->space->claims) {
        struct claim *claim = owner_of(node, struct claim, waiting);
        for (int i = 0; i < CLAIM_PARTS; i++)
            waiting += claim->parts[i].pool == pool->index ? claim->parts[i].bytes : 0;
    }
    return json_pack("{so so so so so so so so so so}", "name", text(pool->name), "size_bytes",
                     count(pool_bytes(pool)), "used_bytes", count(pool->ranges.used_bytes),
                     "committed_bytes", count(pool->committed_bytes), "largest_free_bytes",
                     count(ranges_largest_free(&pool->ranges)), "inbound_bytes",
                     count(pool->ranges.used_bytes - pool->client_bytes), "reserved_bytes",
                     count(pool->config.inbound_bytes), "retained_bytes", count(pool->kept_bytes),
                     "waiting_bytes", count(waiting), "page_bytes",
                     count(pool->config.description.page_bytes));
}

static json_t *report_client(struct client *client, struct traffic *traffic)
{
    uint64_t allocated = 0, sent = client->sent_messages, sent_bytes = client->sent_bytes;
    uint64_t received = client->received_messages, received_bytes = client->received_bytes;
    for (unsigned i = 0; i < client->space->pool_count; i++)
        allocated += client->allocated_bytes[i];
    list_each (node, &client->direct_ends) {
        struct direct_end *end = owner_of(node, struct direct_end, in_client);
        struct ring *ring = &end->direct->lane->forward;
        if (port_is_sender(end->port)) {
            sent += ring->sent;
            sent_bytes += ring->sent_bytes;
        } else {
            received += ring->taken;
            received_bytes += ring->taken_bytes;
        }
    }
    traffic->messages += sent;
    traffic->bytes += sent_bytes;
    traffic->copied_bytes += client->page->copied_bytes;
    return json_pack("{so si so so so so so so so}", "name", text(client->name), "pid", client->pid,
                     "allocated_bytes", count(allocated), "held_bytes",
                     count(client->held_bytes + direct_held_bytes(client)), "sent_messages",
                     count(sent), "sent_bytes", count(sent_bytes), "received_messages",
                     count(received), "received_bytes", count(received_bytes), "copied_bytes",
                     count(client->page->copied_bytes));
}

/* The channel that this port receives from, if its home is here. */
static struct channel *local_source(struct port *port)
{
    bool is_local = port->settings.role == ROLE_RECEIVER &&
                    (!*port->home || (port->is_linked && link_is_local(port->party.link)));
    return is_local ? channel_find(port->space, port->channel) : NULL;
}

/* How old a message was when somebody inspected it says nothing of its receivers. */
static bool is_timed(const struct port *port)
{
    return !(port->settings.flags & FERRY_INSPECT);
}

void report_retire_client(struct client *client)
{
    struct traffic *retired = &client->space->retired;
    retired->messages += client->sent_messages;
    retired->bytes += client->sent_bytes;
    retired->copied_bytes += client->page->copied_bytes;
}

void report_retire_port(struct port *port)
{
    if (!is_timed(port))
        return;
    struct channel *channel = local_source(port);
    for (int i = 0; i < LATENCY_BUCKETS; i++) {
        uint32_t samples = port->lane->latency[i];
        port->space->retired.latency[i] += samples;
        if (channel)
            channel->retired_latency[i] += samples;
    }
}

static void add_lane_totals(struct lane_totals **all, struct traffic *traffic, struct port *port)
{
    if (!port->lane || !is_timed(port))
        return;
    for (int i = 0; i < LATENCY_BUCKETS; i++)
        traffic->latency[i] += port->lane->latency[i];
    struct channel *channel = local_source(port);
    if (!channel)
        return;
    struct lane_totals *totals;
    HASH_FIND_PTR(*all, &channel, totals);
    if (!totals) {
        totals = must_allocate(sizeof *totals);
        totals->channel = channel;
        HASH_ADD_PTR(*all, channel, totals);
    }
    for (int i = 0; i < LATENCY_BUCKETS; i++)
        totals->latency[i] += port->lane->latency[i];
    list_each (node, &port->direct_ends) {
        struct ring *ring = &owner_of(node, struct direct_end, in_port)->direct->lane->forward;
        totals->messages_total += ring->sent;
        totals->bytes_total += ring->sent_bytes;
        totals->depth += port->is_closed ? 0 : excess(ring->sent, ring->taken);
        totals->bytes += port->is_closed ? 0 : excess(ring->sent_bytes, ring->taken_bytes);
    }
}

/* Bucket i counts times from 2^i nanoseconds up to twice that. */
static json_t *percentile(const uint64_t *buckets, uint64_t samples, double share)
{
    double rank = share * (double)samples;
    int i = 0;
    while (i < LATENCY_BUCKETS - 1 && rank > (double)buckets[i])
        rank -= (double)buckets[i++];
    return count((uint64_t)((double)(UINT64_C(1) << i) * (1 + rank / (double)(buckets[i] + 1))));
}

static json_t *report_latency(const uint64_t *buckets)
{
    uint64_t samples = 0;
    for (int i = 0; i < LATENCY_BUCKETS; i++)
        samples += buckets[i];
    if (!samples)
        return json_null();
    return json_pack("{so so so}", "samples", count(samples), "p50_ns",
                     percentile(buckets, samples, 0.5), "p99_ns",
                     percentile(buckets, samples, 0.99));
}

static json_t *report_channel(struct channel *channel, const struct channel_figures *figures,
                              const struct lane_totals *lanes)
{
    uint64_t depth = figures->depth;
    uint64_t latency[LATENCY_BUCKETS];
    for (int i = 0; i < LATENCY_BUCKETS; i++)
        latency[i] = channel->retired_latency[i] + lanes->latency[i];
    bool is_topic = channel->kind == KIND_TOPIC;
    struct member *slowest =
        (is_topic ? channel->awaited_count : depth) ? channel_slowest(channel) : NULL;
    json_t *report = json_pack(
        "{so so so so so so so so so so so so so so so so}", "name", text(channel->name), "depth",
        count(depth), "bytes", count(figures->bytes), "unacknowledged",
        count(channel->unacknowledged), "max_messages", count(channel->max_messages), "max_bytes",
        channel->max_bytes == UINT64_MAX ? json_null() : count(channel->max_bytes), "senders",
        count(channel->sender_count), "receivers", count(channel->receiver_count),
        "waiting_senders", count(channel->wanting_count), "held_by",
        slowest ? text(slowest->label) : json_null(), "messages_total",
        count(figures->messages_total), "bytes_total", count(figures->bytes_total),
        "redelivered_total", count(channel->redelivered_total), "set_aside_total",
        count(channel->set_aside_total), "lost_total", count(channel->lost_total), "latency",
        report_latency(latency));
    if (is_topic) {
        json_object_set_new(report, "version",
                            channel->has_version ? count(channel->version) : json_null());
        json_object_set_new(report, "unfinished_versions", count(channel->unfinished_count));
    } else if (channel->kind == KIND_QUEUE) {
        json_object_set_new(report, "finished_senders", count(channel->finished_count));
    }
    return report;
}

static void add_to(json_t *object, const char *field, uint64_t amount)
{
    json_t *sum = json_object_get(object, field);
    json_integer_set(sum, json_integer_value(sum) + (json_int_t)amount);
}

/* A message stays in its sender's pool, also after that sender has gone, wherever its home is. */
static json_t *report_remote_channels(struct space *space)
{
    json_t *list = json_array(), *by_name = json_object();
    for (struct cargo *cargo = space->core->cargoes; cargo; cargo = cargo->hh.next) {
        struct port *port = cargo->port;
        if (cargo->key.space != space || !port || !port->party.link ||
            link_is_local(port->party.link))
            continue;
        char name[2 * FERRY_NAME_MAX + 2];
        snprintf(name, sizeof name, "%s@%s", port->channel, port->home);
        json_t *entry = json_object_get(by_name, name);
        if (!entry) {
            entry = json_pack("{so si si}", "name", text(name), "depth", 0, "bytes", 0);
            json_object_set(by_name, name, entry);
            json_array_append_new(list, entry);
        }
        add_to(entry, "depth", 1);
        add_to(entry, "bytes", cargo->body.bytes);
    }
    json_decref(by_name);
    return list;
}

static json_t *report_totals(const struct space *space, const struct traffic *traffic)
{
    json_t *buckets = json_array();
    for (int i = 0; i < LATENCY_BUCKETS; i++)
        json_array_append_new(buckets, count(traffic->latency[i]));
    return json_pack("{so so so so so so so}", "messages_total", count(traffic->messages),
                     "bytes_total", count(traffic->bytes), "copied_bytes",
                     count(traffic->copied_bytes), "lost_total", count(space->lost_total),
                     "set_aside_total", count(space->set_aside_total), "latency",
                     report_latency(traffic->latency), "latency_buckets", buckets);
}

static struct channel_figures figures_of(const struct channel *channel,
                                         const struct lane_totals *lanes)
{
    uint64_t depth = channel->depth + lanes->depth;
    /* The broker does not see a sender wait on a direct lane. */
    bool is_full_mailbox = channel->kind == KIND_MAILBOX && depth >= channel->max_messages;
    return (struct channel_figures){.name = channel->name,
                                    .depth = depth,
                                    .bytes = channel->bytes + lanes->bytes,
                                    .senders = channel->sender_count,
                                    .receivers = channel->receiver_count,
                                    .messages_total =
                                        channel->messages_total + lanes->messages_total,
                                    .bytes_total = channel->bytes_total + lanes->bytes_total,
                                    .is_full = channel->wanting_count || is_full_mailbox};
}

json_t *core_report(struct space *space, channel_visitor *visit, void *context)
{
    static const struct lane_totals none;
    struct core *core = space->core;
    json_t *pools = json_array(), *clients = json_array(), *channels = visit ? NULL : json_array();
    struct lane_totals *all = NULL, *totals;
    struct traffic traffic = space->retired;

    for (unsigned i = 0; i < space->pool_count; i++)
        json_array_append_new(pools, report_pool(&space->pools[i]));
    list_each (node, &space->clients) {
        struct client *client = owner_of(node, struct client, node);
        if (!client->connection)
            continue;
        json_array_append_new(clients, report_client(client, &traffic));
        list_each (port, &client->ports)
            add_lane_totals(&all, &traffic, owner_of(port, struct port, node));
    }
    for (struct channel *channel = space->channels; channel; channel = channel->hh.next) {
        HASH_FIND_PTR(all, &channel, totals);
        const struct lane_totals *lanes = totals ? totals : &none;
        struct channel_figures figures = figures_of(channel, lanes);
        if (visit)
            visit(context, &figures);
        else
            json_array_append_new(channels, report_channel(channel, &figures, lanes));
    }
    totals = all;
    HASH_CLEAR(hh, all);
    for (struct lane_totals *next; totals; totals = next) {
        next = totals->hh.next;
        free(totals);
    }

    json_t *report =
        json_pack("{s{so so} so so so so* so* s[]}", "broker", "name", text(core->self.name),
                  "namespace", text(space->name), "totals", report_totals(space, &traffic), "pools",
                  pools, "clients", clients, "channels", channels, "remote_channels",
                  visit ? NULL : report_remote_channels(space), "peers");
    if (core->io.describe)
        core->io.describe(core->io.context, space->context, report);
    return report;
}
