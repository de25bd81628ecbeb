/* view.c: the tables answer an operator's questions in order: is anything slower than it should be,
 * how full are the pools, what is backing up, who holds the memory, and how do the links run. */
#include "tools/ferry/view.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "tools/ferry/report.h"
#include "tools/ferry/settings.h"
#include "tools/ferry/table.h"
#include "tools/ferry/text.h"

struct view {
    FILE *out;
    const json_t *report;
    int width;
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
    if (json_is_true(member(report, "broker.has_failed_reload")))
        say(view, "the last reload was refused, so older settings are in force");
    if (*text_of(report, "fabric.provider"))
        say(view, "fabric %s at %s", text_of(report, "fabric.provider"),
            text_of(report, "fabric.address"));
    json_array_foreach (member(report, "fallbacks"), i, item)
        say(view, "fallback %s: %s", text_of(item, "name"), text_of(item, "reason"));
}

/* ---- One table for each list of the report -------------------------------------------------- */

struct section {
    const char *list, *further_list; /* the second may be NULL */
    const char *alignment;
    const char *titles[TABLE_COLUMNS_MAX];
    void (*add_row)(struct table *table, const json_t *item);
    double (*weight)(const json_t *item); /* the heaviest come first; NULL shows all, by name */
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
    double reserved = number_of(pool, "reserved_bytes"), inbound = number_of(pool, "inbound_bytes");
    if (reserved > 0 || inbound > 0)
        table_add(table, "%s of %s", figure_bytes(inbound).text, figure_bytes(reserved).text);
    else
        table_add(table, "-");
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
    bool is_wanted = number_of(channel, "depth") > 0 ||
                     (channel_is(name, "mailbox") && number_of(channel, "senders") > 0);
    if (*holder)
        say(view, "%s waits for %s", name, holder);
    else if (is_wanted && member(channel, "receivers") && number_of(channel, "receivers") == 0 &&
             !channel_is(name, "topic"))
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
    {.list = "pools",
     .alignment = "llrrrrr",
     .titles = {"POOL", "DEVICE", "SIZE", "USED", "USE", "LARGEST FREE", "INBOUND"},
     .add_row = add_pool,
     .remark = remark_on_pool},
    {.list = "channels",
     .further_list = "remote_channels",
     .alignment = "lrrrrrr",
     .titles = {"CHANNEL", "DEPTH", "BYTES", "MSG/S", "RATE", "P50", "P99"},
     .add_row = add_channel,
     .weight = weigh_channel,
     .remark = remark_on_channel},
    {.list = "clients",
     .alignment = "lrrrrr",
     .titles = {"CLIENT", "PID", "ALLOCATED", "HELD", "SENT", "COPIED"},
     .add_row = add_client,
     .weight = weigh_client},
    {.list = "peers",
     .alignment = "lllrrrr",
     .titles = {"PEER", "STATE", "BY", "RATE IN", "RATE OUT", "IN", "OUT"},
     .add_row = add_peer,
     .weight = weigh_peer,
     .remark = remark_on_peer},
};

/* A section's items, heaviest first, and how many of them get a row. */
struct listing {
    const struct section *section;
    const json_t **items;
    size_t count, shown;
};

static struct listing list_section(const json_t *report, const struct section *section)
{
    json_t *list = must(json_array());
    json_array_extend(list, member(report, section->list));
    if (section->further_list)
        json_array_extend(list, member(report, section->further_list));
    struct listing listing = {section, report_sort(list, section->weight), json_array_size(list),
                              0};
    json_decref(list);
    return listing;
}

static void print_listing(const struct view *view, const struct listing *listing)
{
    const struct section *section = listing->section;
    if (listing->count == 0)
        return;
    struct table table = table_start(section->alignment, section->titles);
    for (size_t i = 0; i < listing->shown; i++) {
        table_add(&table, "%s", text_of(listing->items[i], "name"));
        section->add_row(&table, listing->items[i]);
    }
    fputc('\n', view->out);
    table_finish(&table, view->out, view->width);
    if (listing->shown < listing->count)
        say(view, "and %zu more", listing->count - listing->shown);
    for (size_t i = 0; section->remark && i < listing->shown; i++)
        section->remark(view, listing->items[i]);
}

static void print_all(const struct view *view, const struct listing *listings)
{
    print_summary(view);
    for (size_t i = 0; i < COUNT_OF(sections); i++)
        print_listing(view, &listings[i]);
}

static size_t count_lines(struct view view, const struct listing *listings)
{
    char *text;
    size_t length, lines = 0;
    view.out = must(open_memstream(&text, &length));
    print_all(&view, listings);
    fclose(view.out);
    for (size_t i = 0; i < length; i++)
        lines += text[i] == '\n';
    free(text);
    return lines;
}

/* The tables take a row each in turn, until none has a further one that fits. */
static void grow(const struct view *view, struct listing *listings, size_t height)
{
    for (bool has_grown = true; has_grown;) {
        has_grown = false;
        for (struct listing *each = listings; each < listings + COUNT_OF(sections); each++) {
            if (each->shown == each->count)
                continue;
            each->shown++;
            if (count_lines(*view, listings) <= height)
                has_grown = true;
            else
                each->shown--;
        }
    }
}

void view_print(FILE *out, const json_t *report, int width, size_t rows, size_t height)
{
    struct view view = {out, report, width};
    struct listing listings[COUNT_OF(sections)];
    for (size_t i = 0; i < COUNT_OF(sections); i++) {
        struct listing *each = &listings[i];
        *each = list_section(report, &sections[i]);
        each->shown = sections[i].weight && rows < each->count ? rows : each->count;
    }
    if (height)
        grow(&view, listings, height);
    print_all(&view, listings);
    for (size_t i = 0; i < COUNT_OF(sections); i++)
        free(listings[i].items);
}
