/* stats.c: ferry stats and ferry list. */
#include <stdlib.h>

#include "tools/ferry/report.h"
#include "tools/ferry/settings.h"
#include "tools/ferry/table.h"
#include "tools/ferry/text.h"
#include "tools/ferry/view.h"

#define RATE_SECONDS_MAX 5

/* An idle broker takes no samples, so its rates reach back to whenever it was last asked. */
static bool has_stale_rates(const json_t *report)
{
    double seconds = number_of(report, "broker.rate_seconds");
    bool may_be_busy = json_array_size(member(report, "clients")) > 1 ||
                       json_array_size(member(report, "peers")) > 0;
    return may_be_busy && (seconds == 0 || seconds > RATE_SECONDS_MAX);
}

static json_t *fetch(const struct call *call, bool needs_rates)
{
    double timeout = call_seconds(call, "timeout", ANSWER_SECONDS);
    ferry_client *client = attach(call);
    if (!client)
        return NULL;
    json_t *report = report_fetch(client, call->operands[0], timeout);
    if (needs_rates && has_stale_rates(report)) {
        json_decref(report);
        sleep_seconds(1);
        report = report_fetch(client, call->operands[0], timeout);
    }
    if (!report)
        fail("%s", report_error());
    ferry_disconnect(client);
    return report;
}

static int run_stats(const struct call *call)
{
    json_t *report = fetch(call, !call_has(call, "json"));
    if (!report)
        return STATUS_FAILED;
    if (call_has(call, "json"))
        print_json(report, 2);
    else
        view_print(stdout, report, terminal_columns(stdout),
                   call_has(call, "all") ? SIZE_MAX : VIEW_ROWS, 0);
    json_decref(report);
    return STATUS_DONE;
}

static void print_channels(const json_t *channels)
{
    const json_t **sorted = report_sort(channels, NULL);
    struct table table = table_start(
        "lrrrrr", (const char *[]){"CHANNEL", "DEPTH", "BYTES", "SENDERS", "RECEIVERS", "VERSION"});
    for (size_t i = 0; i < json_array_size(channels); i++) {
        const char *name = text_of(sorted[i], "name");
        const json_t *version = member(sorted[i], "version");
        table_add(&table, "%s", name);
        table_add(&table, "%.0f", number_of(sorted[i], "depth"));
        table_add(&table, "%s", figure_bytes(number_of(sorted[i], "bytes")).text);
        table_add(&table, "%.0f", number_of(sorted[i], "senders"));
        table_add(&table, "%.0f", number_of(sorted[i], "receivers"));
        if (json_is_integer(version) && channel_is(name, "topic"))
            table_add(&table, "%" JSON_INTEGER_FORMAT, json_integer_value(version));
        else
            table_add(&table, "-");
    }
    table_finish(&table, stdout, terminal_columns(stdout));
    free(sorted);
}

static int run_list(const struct call *call)
{
    json_t *report = fetch(call, false);
    if (!report)
        return STATUS_FAILED;
    if (call_has(call, "json"))
        print_json(member(report, "channels"), 2);
    else
        print_channels(member(report, "channels"));
    json_decref(report);
    return STATUS_DONE;
}

const struct command stats_command = {
    .name = "stats",
    .operands = "[BROKER]",
    .summary = "Show who holds the memory, what backs up, and how links run",
    .details =
        "Shows the pools, and the 20 channels, clients and peers that hold or move the most. "
        "It may take a second to measure rates. Without BROKER, this host's broker answers.",
    .flags = (const struct flag[]){{"json", NULL, "print everything as JSON, at once", 0},
                                   {"all", NULL, "show every channel, client and peer", 'a'},
                                   TIMEOUT_FLAG,
                                   {0}},
    .operands_max = 1,
    .run = run_stats,
};

const struct command list_command = {
    .name = "list",
    .operands = "[BROKER]",
    .summary = "List a broker's channels",
    .details =
        "A channel exists while it is in use or holds a message. Without BROKER, this host's "
        "broker answers.",
    .flags = (const struct flag[]){{"json", NULL, "print them as JSON", 0}, TIMEOUT_FLAG, {0}},
    .operands_max = 1,
    .run = run_list,
};
