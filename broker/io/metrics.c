/* broker/io/metrics.c: see metrics.h.
 *
 * Reports are first folded into rows, each an object with its labels and its numbers. A table then
 * says which number of which rows makes each metric. */
#include "broker/io/metrics.h"

#include <fnmatch.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "broker/core/core.h"
#include "common/lane.h"

#define OTHER_PEERS "(other)"
#define LATENCY_FIRST_BUCKET 7 /* to 256 ns; then every second one, to 69 s */
#define LATENCY_LAST_BUCKET 35

enum scope { BROKER, FALLBACK, SPACE, POOL, PATTERN, FABRIC, PEER, SCOPES };

/* A name that ends in _total is a counter. A row that lacks the field has no such series. */
static const struct metric {
    enum scope scope;
    const char *field, *name, *help;
} metrics[] = {
    {BROKER, "info", "info", "Always 1; the labels describe the broker."},
    {BROKER, "uptime_seconds", "uptime_seconds", "Time since the broker started."},
    {BROKER, "is_draining", "draining", "1 after the broker was told to stop."},
    {BROKER, "has_failed_reload", "reload_failed", "1 if the last reload was refused."},
    {BROKER, "resident_bytes", "resident_bytes", "The broker's own memory, without pools."},
    {BROKER, "open_files", "open_files", "File descriptors in use."},
    {BROKER, "max_files", "max_files", "The limit on file descriptors."},
    {FALLBACK, "active", "fallback", "1 for each slower path that is in use."},
    {SPACE, "clients", "clients", "Attached clients."},
    {SPACE, "messages_total", "messages_total", "Messages sent by this host's clients."},
    {SPACE, "bytes_total", "message_bytes_total", "Bytes in messages sent by this host's clients."},
    {SPACE, "copied_bytes", "copied_bytes_total", "Bytes that clients copied in or out."},
    {SPACE, "lost_total", "lost_messages_total", "Messages lost with their source or owner."},
    {SPACE, "set_aside_total", "set_aside_messages_total", "Messages delivered too often."},
    {POOL, "size_bytes", "pool_size_bytes", "The size of the pool."},
    {POOL, "used_bytes", "pool_used_bytes", "Bytes that are allocated."},
    {POOL, "committed_bytes", "pool_committed_bytes", "Bytes that have memory behind them."},
    {POOL, "inbound_bytes", "pool_inbound_bytes", "Allocated bytes from other hosts."},
    {POOL, "reserved_bytes", "pool_reserved_bytes", "Bytes that clients cannot allocate."},
    {POOL, "largest_free_bytes", "pool_largest_free_bytes", "The largest free block."},
    {POOL, "waiting_bytes", "pool_waiting_bytes", "Bytes that allocations are waiting for."},
    {PATTERN, "count", "channels", "Channels that match the pattern."},
    {PATTERN, "depth", "channel_depth", "Messages in the matching channels."},
    {PATTERN, "bytes", "channel_bytes", "Bytes in the matching channels."},
    {PATTERN, "senders", "channel_senders", "Senders of the matching channels."},
    {PATTERN, "receivers", "channel_receivers", "Receivers of the matching channels."},
    {PATTERN, "full", "channels_full", "Matching channels that make senders wait."},
    {PATTERN, "messages_total", "channel_messages_total", "Messages sent to one named channel."},
    {PATTERN, "bytes_total", "channel_message_bytes_total", "Bytes sent to one named channel."},
    {FABRIC, "info", "fabric_info", "Always 1; the label names the provider."},
    {FABRIC, "refused", "fabric_refused_total", "Connections that were refused."},
    {PEER, "up", "peer_up", "1 while there is a link to the peer."},
    {PEER, "down", "peer_down", "1 if the last link or dial failed."},
    {PEER, "bytes_in", "peer_received_bytes_total", "Bytes from the peer."},
    {PEER, "bytes_out", "peer_sent_bytes_total", "Bytes to the peer."},
    {PEER, "staged_bytes", "peer_staged_bytes_total", "GPU bytes staged in host memory."},
    {PEER, "rail_failures", "peer_rail_failures_total", "Rails that failed."},
};

static const char *text_of(const json_t *object, const char *field)
{
    const char *text = json_string_value(json_object_get(object, field));
    return text ? text : "";
}

static double number_of(const json_t *object, const char *field)
{
    const json_t *value = json_object_get(object, field);
    return json_is_true(value) ? 1 : json_number_value(value);
}

static void add(json_t *row, const char *field, double amount)
{
    json_t *sum = json_object_get(row, field);
    if (json_is_real(sum))
        json_real_set(sum, json_real_value(sum) + amount);
    else
        json_object_set_new(row, field, json_real(amount));
}

/* A new row with the fields of `source`, which may be NULL. It takes `labels`. */
static json_t *add_row(json_t *rows, json_t *source, json_t *labels)
{
    json_t *row = json_is_object(source) ? json_copy(source) : json_object();
    json_object_set_new(row, "labels", labels);
    json_array_append_new(rows, row);
    return row;
}

/* `sums` has an object for each pattern. */
static void sum_channel(void *sums, const struct channel_figures *channel)
{
    const char *pattern;
    json_t *sum;
    json_object_foreach (sums, pattern, sum) {
        if (fnmatch(pattern, channel->name, 0) != 0)
            continue;
        add(sum, "count", 1);
        add(sum, "full", channel->is_full);
        add(sum, "depth", (double)channel->depth);
        add(sum, "bytes", (double)channel->bytes);
        add(sum, "senders", (double)channel->senders);
        add(sum, "receivers", (double)channel->receivers);
        /* A sum of counters would fall whenever one of its channels vanished. */
        if (!strpbrk(pattern, "*?[")) {
            add(sum, "messages_total", (double)channel->messages_total);
            add(sum, "bytes_total", (double)channel->bytes_total);
        }
    }
}

json_t *metrics_collect(struct space *space, const char *patterns)
{
    json_t *sums = json_object();
    for (size_t length; patterns += strspn(patterns, ", \t"), (length = strcspn(patterns, ", \t"));
         patterns += length)
        json_object_setn_new(sums, patterns, length,
                             json_pack("{sf,sf,sf,sf,sf,sf}", "count", 0., "full", 0., "depth", 0.,
                                       "bytes", 0., "senders", 0., "receivers", 0.));
    json_t *report = core_report(space, sum_channel, sums);
    json_object_set_new(report, "patterns", sums);
    return report;
}

static void fold_namespace(json_t **rows, json_t *report)
{
    const char *space = text_of(json_object_get(report, "broker"), "namespace"), *pattern;
    json_t *row = add_row(rows[SPACE], json_object_get(report, "totals"),
                          json_pack("{ss}", "namespace", space));
    add(row, "clients", (double)json_array_size(json_object_get(report, "clients")));
    size_t index;
    json_t *item;
    json_array_foreach (json_object_get(report, "pools"), index, item)
        add_row(rows[POOL], item,
                json_pack("{ss,ss}", "namespace", space, "pool", text_of(item, "name")));
    json_object_foreach (json_object_get(report, "patterns"), pattern, item)
        add_row(rows[PATTERN], item, json_pack("{ss,ss}", "namespace", space, "channel", pattern));
}

static void fold_peers(json_t *rows, const json_t *peers, json_t *labelled)
{
    static const char *const counters[] = {"bytes_in", "bytes_out", "staged_bytes",
                                           "rail_failures"};
    json_t *by_label = json_object(), *peer;
    size_t index;
    json_array_foreach (peers, index, peer) {
        const char *name = text_of(peer, "name");
        if (json_object_size(labelled) < METRICS_PEERS_MAX)
            json_object_set_new(labelled, name, json_true());
        if (!json_object_get(labelled, name))
            name = OTHER_PEERS;
        if (!json_object_get(by_label, name))
            json_object_set(by_label, name, add_row(rows, NULL, json_pack("{ss}", "peer", name)));
        json_t *row = json_object_get(by_label, name);
        add(row, "up", strcmp(text_of(peer, "state"), "up") == 0);
        add(row, "down", strcmp(text_of(peer, "state"), "down") == 0);
        for (size_t i = 0; i < sizeof counters / sizeof *counters; i++)
            add(row, counters[i], number_of(peer, counters[i]));
    }
    json_decref(by_label);
}

/* What is the same in every namespace's report. */
static void fold_broker(json_t **rows, json_t *report, json_t *labelled_peers)
{
    json_t *broker = json_object_get(report, "broker"), *fabric = json_object_get(report, "fabric");
    add_row(rows[BROKER], broker, json_object());
    json_t *labels = json_pack("{ss,ss,ss}", "broker", text_of(broker, "name"), "version",
                               text_of(broker, "version"), "loop", text_of(broker, "loop"));
    add(add_row(rows[BROKER], NULL, labels), "info", 1);
    size_t index;
    json_t *fallback;
    json_array_foreach (json_object_get(report, "fallbacks"), index, fallback)
        add(add_row(rows[FALLBACK], NULL, json_pack("{ss}", "name", text_of(fallback, "name"))),
            "active", 1);
    if (!json_is_object(fabric))
        return;
    add_row(rows[FABRIC], fabric, json_object());
    labels = json_pack("{ss}", "provider", text_of(fabric, "provider"));
    add(add_row(rows[FABRIC], NULL, labels), "info", 1);
    fold_peers(rows[PEER], json_object_get(report, "peers"), labelled_peers);
}

static void write_sample(FILE *output, const char *name, const json_t *row, double value)
{
    fprintf(output, "ferry_%s", name);
    char opening = '{';
    const char *label;
    json_t *text;
    json_object_foreach (json_object_get(row, "labels"), label, text) {
        fprintf(output, "%c%s=\"", opening, label);
        for (const char *at = json_string_value(text); *at; at++) {
            if (strchr("\\\"\n", *at))
                fputc('\\', output);
            fputc(*at == '\n' ? 'n' : *at, output);
        }
        fputc('"', output);
        opening = ',';
    }
    fprintf(output, "%s %.16g\n", opening == ',' ? "}" : "", value);
}

static void write_metric(FILE *output, const struct metric *metric, const json_t *rows)
{
    bool has_heading = false;
    size_t index;
    json_t *row;
    json_array_foreach (rows, index, row) {
        if (!json_object_get(row, metric->field))
            continue;
        if (!has_heading)
            fprintf(output, "# HELP ferry_%s %s\n# TYPE ferry_%s %s\n", metric->name, metric->help,
                    metric->name, strstr(metric->name, "_total") ? "counter" : "gauge");
        has_heading = true;
        write_sample(output, metric->name, row, number_of(row, metric->field));
    }
}

/* Bucket i of a report counts times from 2^i to 2^(i+1) nanoseconds. */
static void write_latency(FILE *output, json_t *row)
{
    json_t *labels = json_object_get(row, "labels");
    double count = 0, sum = 0;
    for (unsigned i = 0; i < LATENCY_BUCKETS; i++) {
        double here = json_number_value(json_array_get(json_object_get(row, "latency_buckets"), i));
        double top = (double)(UINT64_C(2) << i) / 1e9;
        count += here;
        sum += here * top * 0.75;
        if (i >= LATENCY_FIRST_BUCKET && i <= LATENCY_LAST_BUCKET && i % 2) {
            json_object_set_new(labels, "le", json_sprintf("%.12g", top));
            write_sample(output, "latency_seconds_bucket", row, count);
        }
    }
    json_object_set_new(labels, "le", json_string("+Inf"));
    write_sample(output, "latency_seconds_bucket", row, count);
    json_object_del(labels, "le");
    write_sample(output, "latency_seconds_sum", row, sum);
    write_sample(output, "latency_seconds_count", row, count);
}

void metrics_write(FILE *output, json_t *reports, json_t *labelled_peers)
{
    json_t *rows[SCOPES], *item;
    for (enum scope scope = 0; scope < SCOPES; scope++)
        rows[scope] = json_array();
    fold_broker(rows, json_array_get(reports, 0), labelled_peers);
    size_t index;
    json_array_foreach (reports, index, item)
        fold_namespace(rows, item);

    for (size_t i = 0; i < sizeof metrics / sizeof *metrics; i++)
        write_metric(output, &metrics[i], rows[metrics[i].scope]);
    fputs("# HELP ferry_latency_seconds Time from sending to receiving, of a sample of messages.\n"
          "# TYPE ferry_latency_seconds histogram\n",
          output);
    json_array_foreach (rows[SPACE], index, item)
        write_latency(output, item);

    for (enum scope scope = 0; scope < SCOPES; scope++)
        json_decref(rows[scope]);
}
