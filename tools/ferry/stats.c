/* stats.c: ferry stats. */
#include "tools/ferry/report.h"

static int run(const struct call *call)
{
    ferry_client *client = attach(call);
    if (!client)
        return STATUS_FAILED;
    json_t *report =
        report_fetch(client, call->operands[0], call_seconds(call, "timeout", ANSWER_SECONDS));
    int status = report ? STATUS_DONE : fail("%s", report_error());
    if (report)
        print_json(report, 2);
    json_decref(report);
    ferry_disconnect(client);
    return status;
}

const struct command stats_command = {
    .name = "stats",
    .operands = "[BROKER]",
    .summary = "Show a broker's pools, channels, clients and peers",
    .details = "Without BROKER, this host's broker answers.",
    .flags =
        (const struct flag[]){{"json", NULL, "print everything as JSON", 0}, TIMEOUT_FLAG, {0}},
    .operands_max = 1,
    .run = run,
};
