/* settings.c: turn flags into channel options, and catch those that would have no effect. */
#include "tools/ferry/settings.h"

#include <string.h>

bool channel_is(const char *channel, const char *kind)
{
    size_t length = strlen(kind);
    return strncmp(channel, kind, length) == 0 && channel[length] == '/';
}

void settings_check_channel(const struct call *call)
{
    const char *name = call->operands[0];
    bool has_kind =
        channel_is(name, "mailbox") || channel_is(name, "queue") || channel_is(name, "topic");
    if (!has_kind || strcspn(strchr(name, '/') + 1, "@") == 0)
        call_refuse(call,
                    "'%s' is not a channel: write mailbox/NAME, queue/NAME or topic/NAME, with "
                    "@BROKER after it if its home is another broker",
                    name);
}

void settings_require_kind(const struct call *call, const char *flag, const char *kind)
{
    if (call_has(call, flag) && !channel_is(call->operands[0], kind))
        call_refuse(call, "--%s is for a %s, which %s is not", flag, kind, call->operands[0]);
}

ferry_channel_options settings_from(const struct call *call)
{
    settings_check_channel(call);
    settings_require_kind(call, "max-deliveries", "queue");
    settings_require_kind(call, "senders", "queue");
    settings_require_kind(call, "retain", "topic");
    int32_t retain = (int32_t)call_integer(call, "retain", 0, INT32_MAX, 0);
    return (ferry_channel_options){
        .size = sizeof(ferry_channel_options),
        .max_bytes = call_bytes(call, "max-bytes", 0),
        .max_messages = (uint32_t)call_integer(call, "max-messages", 1, INT32_MAX, 0),
        .max_deliveries = (uint32_t)call_integer(call, "max-deliveries", 1, INT32_MAX, 0),
        .senders = (uint32_t)call_integer(call, "senders", 1, INT32_MAX, 0),
        .retain = retain == 0 && call_has(call, "retain") ? FERRY_RETAIN_NONE : retain,
    };
}
