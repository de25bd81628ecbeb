/* settings.h: the flags with which both send and recv state a channel's settings. */
#pragma once

#include "tools/ferry/cli.h"

/* How long the home of a channel may take to come up, unless --timeout says otherwise. */
#define HOME_SECONDS 30.0

/* clang-format off */
#define SETTINGS_FLAGS \
    {"max-messages", "N", "bound the channel to N messages; for a topic, the versions that publishers may be ahead", 0}, \
    {"max-bytes", "SIZE", "bound the channel to SIZE, such as 2GiB", 0}, \
    {"max-deliveries", "N", "queue: after N failed deliveries, move a message to queue/NAME.dead", 0}, \
    {"senders", "N", "queue: it ends once N senders have finished", 0}, \
    {"retain", "N", "topic: keep N versions for late joiners", 0}
/* clang-format on */

ferry_channel_options settings_from(const struct call *call);

/** Whether `channel` is of `kind`, such as "topic". */
bool channel_is(const char *channel, const char *kind);

/** Refuse the call unless its first operand has the form of a channel's name. */
void settings_check_channel(const struct call *call);

/** Refuse the call if it has `flag` and its channel is not of `kind`. */
void settings_require_kind(const struct call *call, const char *flag, const char *kind);
