/* ping.c: ferry ping. */
#include <math.h>
#include <stdlib.h>

#include "tools/ferry/report.h"
#include "tools/ferry/text.h"

static int ping(ferry_client *client, const char *broker, int64_t count, double interval,
                double timeout)
{
    /* The first round trip dials the peer, so it is not one of the samples. */
    double began = seconds_now();
    if (ferry_ping(client, broker, ferry_deadline(timeout)) < 0)
        return fail("%s", ferry_last_error());
    double reached = seconds_now() - began;
    json_t *report = report_fetch(client, NULL, timeout);
    char *route = report_route(report, broker);
    printf("%s: reached in %s\n", route, figure_time(reached).text);
    free(route);
    json_decref(report);

    double least = INFINITY, most = 0, sum = 0;
    for (int64_t i = 0; i < count; i++) {
        fflush(stdout);
        sleep_seconds(interval);
        began = seconds_now();
        if (ferry_ping(client, broker, ferry_deadline(timeout)) < 0)
            return fail("%s", ferry_last_error());
        double took = seconds_now() - began;
        printf("round trip %s\n", figure_time(took).text);
        least = fmin(least, took);
        most = fmax(most, took);
        sum += took;
    }
    printf("least %s, mean %s, most %s\n", figure_time(least).text,
           figure_time(sum / (double)count).text, figure_time(most).text);
    return STATUS_DONE;
}

static int run(const struct call *call)
{
    int64_t count = call_integer(call, "count", 1, INT64_MAX, 4);
    double interval = call_seconds(call, "interval", 0.1);
    ferry_client *client = attach(call);
    if (!client)
        return STATUS_FAILED;
    int status = ping(client, call->operands[0], count, interval,
                      call_seconds(call, "timeout", ANSWER_SECONDS));
    ferry_disconnect(client);
    return status;
}

const struct command ping_command = {
    .name = "ping",
    .operands = "[BROKER]",
    .summary = "Time round trips to a broker",
    .details =
        "They take the path that messages take, so an answer proves the address, the key and "
        "the provider. Without BROKER, this host's broker answers.",
    .flags = (const struct flag[]){{"count", "N", "round trips; default 4", 'n'},
                                   {"interval", "SECONDS", "between them; default 0.1", 'i'},
                                   TIMEOUT_FLAG,
                                   {0}},
    .operands_max = 1,
    .run = run,
};
