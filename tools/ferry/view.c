/* view.c: the tables answer an operator's questions in order: is anything slower than it should be,
 * how full are the pools, what is backing up, who holds the memory, and how do the links run. */
#include "tools/ferry/view.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "tools/ferry/report.h"
#include "tools/ferry/table.h"
#include "tools/ferry/text.h"

struct view {
    FILE *out;
    const json_t *report;
    int width;
    size_t rows;
};

__attribute__((format(printf, 2, 3))) static void say(const struct view *view, const char *format,
                                                      ...)
{
    char line[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    char *escaped = text_escape(line);
    text_print_wrapped(view->out, escaped, 0, 2, view->width ? view->width : INT16_MAX);
    free(escaped);
}

static void add_bytes(struct table *table, const json_t *item, const char *path)
{
    table_add(table, "%s", figure_bytes(number_of(item, path)).text);
}

static void add_rate(struct table *table, const json_t *item, const char *path)
{
    double rate = number_of(item, path);
    table_add(table, "%s", rate >= 1 ? figure_rate(rate).text : "-");
}

static void add_latency(struct table *table, const json_t *item, const char *path)
{
    double nanoseconds = number_of(item, path);
    table_add(table, "%s", nanoseconds > 0 ? figure_time(nanoseconds * 1e-9).text : "-");
}

static void print_summary(const struct view *view)
{
    const json_t *report = view->report;
    say(view, "%s: up %s, version %s, on %s, namespace %s%s", text_of(report, "broker.name"),
        figure_time(number_of(report, "broker.uptime_seconds")).text,
        text_of(report, "broker.version"), text_of(report, "broker.loop"),
        text_of(report, "broker.namespace"),
        json_is_true(member(report, "broker.is_draining")) ? ", draining" : "");
    size_t i;
    json_t *item;
    double staged = 0;
    json_array_foreach (member(report, "peers"), i, item)
        staged += number_of(item, "staged_bytes");
    say(view, "messages %s (%s), copied %s, staged %s, lost %s, set aside %s",
        figure_count(number_of(report, "totals.messages_total")).text,
        figure_bytes(number_of(report, "totals.bytes_total")).text,
        figure_bytes(number_of(report, "totals.copied_bytes")).text, figure_bytes(staged).text,
        figure_count(number_of(report, "totals.lost_total")).text,
        figure_count(number_of(report, "totals.set_aside_total")).text);
    if (*text_of(report, "fabric.provider"))
        say(view, "fabric %s at %s", text_of(report, "fabric.provider"),
            text_of(report, "fabric.address"));
    json_array_foreach (member(report, "fallbacks"), i, item)
        say(view, "fallback %s: %s", text_of(item, "name"), text_of(item, "reason"));
}

/* ---- One table for each list of the report -------------------------------------------------- */

struct section {
    const char *list, *alignment;
    const char *titles[TABLE_COLUMNS_MAX];
    void (*add_row)(struct table *table, const json_t *item);
    double (*weight)(const json_t *item); /* the heaviest come first; NULL keeps all, in order */
    void (*remark)(const struct view *view, const json_t *item);
};

static void add_pool(struct table *table, const json_t *pool)
{
    double size = number_of(pool, "size_bytes");
    table_add(table, "%s", text_of(pool, "device"));
    add_bytes(table, pool, "size_bytes");
    add_bytes(table, pool, "used_bytes");
    table_add(table, "%.0f%%", size > 0 ? 100 * number_of(pool, "used_bytes") / size : 0);
    add_bytes(table, pool, "largest_free_bytes");
}

static void remark_on_pool(const struct view *view, const json_t *pool)
{
    if (number_of(pool, "waiting_bytes") > 0)
        say(view, "%s is full: allocations of %s wait for room", text_of(pool, "name"),
            figure_bytes(number_of(pool, "waiting_bytes")).text);
}

static void add_channel(struct table *table, const json_t *channel)
{
    double messages = number_of(channel, "messages_per_second");
    table_add(table, "%s", figure_count(number_of(channel, "depth")).text);
    add_bytes(table, channel, "bytes");
    table_add(table, "%s", messages > 0 ? figure_count(messages).text : "-");
    add_rate(table, channel, "bytes_per_second");
    add_latency(table, channel, "latency.p50_ns");
    add_latency(table, channel, "latency.p99_ns");
}

static double weigh_channel(const json_t *channel)
{
    return number_of(channel, "bytes") + number_of(channel, "depth") +
           number_of(channel, "bytes_per_second") + number_of(channel, "messages_per_second");
}

static void remark_on_channel(const struct view *view, const json_t *channel)
{
    const char *name = text_of(channel, "name"), *holder = text_of(channel, "held_by");
    if (*holder)
        say(view, "%s waits for %s", name, holder);
    else if (number_of(channel, "depth") > 0 && number_of(channel, "receivers") == 0 &&
             strncmp(name, "topic/", strlen("topic/")) != 0)
        say(view, "%s has no receiver", name);
}

static void add_client(struct table *table, const json_t *client)
{
    table_add(table, "%.0f", number_of(client, "pid"));
    add_bytes(table, client, "allocated_bytes");
    add_bytes(table, client, "held_bytes");
    add_bytes(table, client, "sent_bytes");
    add_bytes(table, client, "copied_bytes");
}

static double weigh_client(const json_t *client)
{
    return number_of(client, "allocated_bytes") + number_of(client, "held_bytes");
}

static void add_peer(struct table *table, const json_t *peer)
{
    char nics[256];
    table_add(table, "%s", text_of(peer, "state"));
    nics_of(peer, nics, sizeof nics);
    table_add(table, "%s%s%s", text_of(peer, "provider"), *nics ? " " : "", nics);
    add_rate(table, peer, "bytes_in_per_second");
    add_rate(table, peer, "bytes_out_per_second");
    add_bytes(table, peer, "bytes_in");
    add_bytes(table, peer, "bytes_out");
}

static bool is_down(const json_t *peer)
{
    return strcmp(text_of(peer, "state"), "down") == 0;
}

static double weigh_peer(const json_t *peer)
{
    return is_down(peer)
               ? 1e30
               : number_of(peer, "bytes_in_per_second") + number_of(peer, "bytes_out_per_second");
}

static void remark_on_peer(const struct view *view, const json_t *peer)
{
    if (is_down(peer) && *text_of(peer, "last_error"))
        say(view, "%s is down: %s", text_of(peer, "name"), text_of(peer, "last_error"));
}

static const struct section sections[] = {
    {"pools",
     "llrrrr",
     {"POOL", "DEVICE", "SIZE", "USED", "USE", "LARGEST FREE"},
     add_pool,
     NULL,
     remark_on_pool},
    {"channels",
     "lrrrrrr",
     {"CHANNEL", "DEPTH", "BYTES", "MSG/S", "RATE", "P50", "P99"},
     add_channel,
     weigh_channel,
     remark_on_channel},
    {"clients",
     "lrrrrr",
     {"CLIENT", "PID", "ALLOCATED", "HELD", "SENT", "COPIED"},
     add_client,
     weigh_client,
     NULL},
    {"peers",
     "lllrrrr",
     {"PEER", "STATE", "BY", "RATE IN", "RATE OUT", "IN", "OUT"},
     add_peer,
     weigh_peer,
     remark_on_peer},
};

static void print_section(const struct view *view, const struct section *section)
{
    const json_t *list = member(view->report, section->list);
    size_t count = json_array_size(list);
    if (count == 0)
        return;
    size_t shown = section->weight && view->rows < count ? view->rows : count;
    const json_t **items = report_sort(list, section->weight);
    struct table table = table_start(section->alignment, section->titles);
    for (size_t i = 0; i < shown; i++) {
        const json_t *item = section->weight ? items[i] : json_array_get(list, i);
        table_add(&table, "%s", text_of(item, "name"));
        section->add_row(&table, item);
    }
    fputc('\n', view->out);
    table_finish(&table, view->out, view->width);
    if (shown < count)
        say(view, "and %zu more", count - shown);
    for (size_t i = 0; section->remark && i < shown; i++)
        section->remark(view, items[i]);
    free(items);
}

void view_print(FILE *out, const json_t *report, int width, size_t rows)
{
    struct view view = {out, report, width, rows};
    print_summary(&view);
    for (size_t i = 0; i < COUNT_OF(sections); i++)
        print_section(&view, &sections[i]);
}
