/* report.c: fetch a broker's stats and pick members out of them. Main thread only. */
#include "tools/ferry/report.h"

#include <stdlib.h>
#include <string.h>

#include "tools/ferry/text.h"

static const char *last_error;

json_t *report_fetch(ferry_client *client, const char *broker, double seconds)
{
    char *text;
    if (ferry_stats(client, broker, ferry_deadline(seconds), &text) < 0) {
        last_error = ferry_last_error();
        return NULL;
    }
    json_t *report = json_loads(text, 0, NULL);
    free(text);
    last_error = "the broker's stats are not JSON; run the ferry that came with that ferryd";
    return report;
}

const char *report_error(void)
{
    return last_error;
}

json_t *member(const json_t *object, const char *path)
{
    const char *dot = strchr(path, '.');
    return dot ? member(json_object_getn(object, path, (size_t)(dot - path)), dot + 1)
               : json_object_get(object, path);
}

double number_of(const json_t *object, const char *path)
{
    return json_number_value(member(object, path));
}

const char *text_of(const json_t *object, const char *path)
{
    const char *text = json_string_value(member(object, path));
    return text ? text : "";
}

const char *nics_of(const json_t *object, char *buffer, size_t capacity)
{
    size_t i, used = 0;
    json_t *item;
    buffer[0] = '\0';
    json_array_foreach (member(object, "nics"), i, item)
        if (json_is_string(item) && strcmp(json_string_value(item), "any") != 0 && used < capacity)
            used += (size_t)snprintf(buffer + used, capacity - used, "%s%s", used ? "," : "",
                                     json_string_value(item));
    return buffer;
}

struct ranked {
    const json_t *item;
    const char *name;
    double weight;
};

static int compare_ranks(const void *left, const void *right)
{
    const struct ranked *a = left, *b = right;
    if (a->weight != b->weight)
        return a->weight > b->weight ? -1 : 1;
    return strverscmp(a->name, b->name);
}

const json_t **report_sort(const json_t *list, double (*weight)(const json_t *item))
{
    size_t i, count = json_array_size(list);
    struct ranked *ranks = must(calloc(count + 1, sizeof *ranks));
    const json_t **items = must(calloc(count + 1, sizeof *items));
    json_t *item;
    json_array_foreach (list, i, item)
        ranks[i] = (struct ranked){item, text_of(item, "name"), weight ? weight(item) : 0};
    qsort(ranks, count, sizeof *ranks, compare_ranks);
    for (i = 0; i < count; i++)
        items[i] = ranks[i].item;
    free(ranks);
    return items;
}

json_t *report_peer(const json_t *report, const char *broker)
{
    size_t i;
    json_t *peer;
    json_array_foreach (member(report, "peers"), i, peer)
        if (!strcmp(text_of(peer, "name"), broker) || !strcmp(text_of(peer, "address"), broker))
            return peer;
    return NULL;
}

char *report_route(const json_t *report, const char *broker)
{
    char route[1024], nics[256];
    const json_t *peer = broker ? report_peer(report, broker) : NULL;
    nics_of(peer, nics, sizeof nics);
    if (peer)
        snprintf(route, sizeof route, "%s at %s, by %s%s%s", text_of(peer, "name"),
                 text_of(peer, "address"), text_of(peer, "provider"), *nics ? " on " : "", nics);
    else
        snprintf(route, sizeof route, "%s", broker ? broker : text_of(report, "broker.name"));
    return text_escape(route);
}

void print_json(const json_t *document, size_t indent)
{
    json_dumpf(document, stdout,
               JSON_INDENT(indent) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15) | JSON_ENCODE_ANY);
    putchar('\n');
}
