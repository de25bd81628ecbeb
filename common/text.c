/* common/text.c: names and sizes as they appear in sentences. */
#include "common/text.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

struct size_text size_text(uint64_t bytes)
{
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    struct size_text result;
    double amount = (double)bytes;
    size_t unit = 0;
    while (amount >= 1024) {
        amount /= 1024;
        unit++;
    }
    snprintf(result.text, sizeof result.text, "%.4g %s", amount, units[unit]);
    return result;
}

bool text_is_utf8(const char *text, size_t bytes)
{
    static const uint32_t least[] = {1, 0x80, 0x800, 0x10000};
    const unsigned char *at = (const unsigned char *)text, *end = at + bytes;
    while (at < end) {
        unsigned lead = *at++;
        unsigned more = (lead >= 0xc0) + (lead >= 0xe0) + (lead >= 0xf0);
        if ((lead >= 0x80 && !more) || lead >= 0xf8 || (size_t)(end - at) < more)
            return false;
        uint32_t point = more ? lead & (0x3fU >> more) : lead;
        for (unsigned i = 0; i < more; i++) {
            if ((*at & 0xc0) != 0x80)
                return false;
            point = point << 6 | (*at++ & 0x3f);
        }
        if (point < least[more] || point > 0x10ffff || (point >= 0xd800 && point < 0xe000))
            return false;
    }
    return true;
}

static const char *channel_name_fault(const char *text, struct channel_name *name)
{
    static const char *const prefixes[] = {
        [KIND_MAILBOX] = "mailbox/", [KIND_QUEUE] = "queue/", [KIND_TOPIC] = "topic/"};
    size_t bytes = strlen(text), local_bytes = strcspn(text, "@");
    const char *home = text[local_bytes] ? text + local_bytes + 1 : "";

    name->kind = 0;
    for (enum channel_kind kind = KIND_MAILBOX; kind <= KIND_TOPIC; kind++)
        if (strncmp(text, prefixes[kind], strlen(prefixes[kind])) == 0)
            name->kind = kind;
    if (!name->kind)
        return "it must begin with mailbox/, queue/ or topic/, as in queue/rollouts";
    if (local_bytes == strlen(prefixes[name->kind]))
        return "put a name after the slash, as in queue/rollouts";
    if (local_bytes > FERRY_NAME_MAX || strlen(home) > FERRY_NAME_MAX)
        return "shorten it; the limit is 255 bytes on each side of the @";
    if ((text[local_bytes] && !*home) || strchr(home, '@'))
        return "after a single @, give a peer's name or its host:port";
    if (!text_is_utf8(text, bytes))
        return "write it in UTF-8";

    memcpy(name->local, text, local_bytes);
    name->local[local_bytes] = '\0';
    memcpy(name->home, home, strlen(home) + 1);
    return NULL;
}

int channel_name_parse(const char *text, struct channel_name *name, char *reason, size_t capacity)
{
    const char *fault = channel_name_fault(text, name);
    if (!fault)
        return 0;
    snprintf(reason, capacity, "\"%.200s\" is not a channel's name: %s", text, fault);
    return -EINVAL;
}
