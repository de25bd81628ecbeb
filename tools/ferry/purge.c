/* purge.c: ferry purge and ferry delete. */
#include <inttypes.h>
#include <stdio.h>

#include "tools/ferry/settings.h"

static int run(const struct call *call)
{
    settings_check_channel(call);
    ferry_client *client = attach(call);
    if (!client)
        return STATUS_FAILED;
    uint64_t dropped;
    int64_t deadline = ferry_deadline(call_seconds(call, "timeout", ANSWER_SECONDS));
    int rc = call->command == &purge_command
                 ? ferry_purge(client, call->operands[0], deadline, &dropped)
                 : ferry_delete(client, call->operands[0], deadline, &dropped);
    int status = rc < 0 ? fail("%s", ferry_last_error()) : STATUS_DONE;
    if (!status)
        printf("dropped %" PRIu64 " message%s\n", dropped, dropped == 1 ? "" : "s");
    ferry_disconnect(client);
    return status;
}

static const struct flag flags[] = {TIMEOUT_FLAG, {0}};

const struct command purge_command = {
    .name = "purge",
    .operands = "CHANNEL",
    .summary = "Drop the messages that wait in a channel",
    .details = "The channel keeps its settings, senders and receivers.",
    .flags = flags,
    .operands_min = 1,
    .operands_max = 1,
    .run = run,
};

const struct command delete_command = {
    .name = "delete",
    .operands = "CHANNEL",
    .summary = "Purge a channel, and disconnect its users",
    .details = "Its settings are forgotten, and its senders and receivers get an error. What they "
               "have already received stays readable.",
    .flags = flags,
    .operands_min = 1,
    .operands_max = 1,
    .run = run,
};
