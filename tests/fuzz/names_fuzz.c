/* tests/fuzz/names_fuzz.c: the names of channels, and the addresses in them. */
#include "broker/links/address.h"
#include "common/text.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = strndup((const char *)data, size);
    struct channel_name name;
    char why[480];
    if (channel_name_parse(text, &name, why, sizeof why) == 0) {
        require(is_terminated(name.local) && is_terminated(name.home));
        require(text_is_utf8(name.local, strlen(name.local)) && strchr(name.local, '/'));
    }
    struct host_port parsed;
    struct reason reason;
    if (host_port_parse(text, &parsed, &reason) == 0)
        require(is_terminated(parsed.host) && parsed.port >= -1 && parsed.port <= UINT16_MAX);
    free(text);
    return 0;
}
