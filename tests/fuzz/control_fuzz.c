/* tests/fuzz/control_fuzz.c: a link's control connection. Each input is tried as it is, and again
 * as changes to a proper hello, which chance would hardly find. */
#include "broker/links/wire.h"
#include "tests/fuzz/fuzz.h"

static void read_messages(const uint8_t *data, size_t size)
{
    struct control_message message;
    struct reason reason;
    for (int length; (length = control_parse(data, size, &message, &reason)) > 0;) {
        require((size_t)length <= size && message.tail_bytes <= (size_t)length);
        if (message.tail_bytes)
            free(exact_copy(message.tail, message.tail_bytes));
        const struct hello *hello = &message.hello;
        if (message.type == CONTROL_HELLO)
            require(is_terminated(hello->provider) && is_terminated(hello->identity.name) &&
                    is_terminated(hello->identity.address) && hello->identity.incarnation &&
                    hello->heartbeat_ns >= HEARTBEAT_MIN);
        if (message.type == CONTROL_GOODBYE)
            require(is_terminated(message.goodbye.reason));
        data += length;
        size -= (size_t)length;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    read_messages(data, size);
    struct {
        struct control_header header;
        struct hello hello;
        struct remote_region region;
    } proper = {{CONTROL_HELLO, sizeof proper - sizeof proper.header},
                {.version = LINK_VERSION,
                 .rail_count = 1,
                 .nic_count = 1,
                 .packet_bytes = STREAM_PACKET_MIN,
                 .heartbeat_ns = HEARTBEAT_MIN,
                 .provider = "tcp",
                 .identity = {1, "name", "host:1"}},
                {.space_name = "default"}};
    for (size_t i = 0; i + 2 < size; i += 3)
        ((uint8_t *)&proper)[(data[i] | data[i + 1] << 8) % sizeof proper] = data[i + 2];
    read_messages((const uint8_t *)&proper, sizeof proper);
    return 0;
}
