/* broker/links/wire.c: see wire.h. */
#include "broker/links/wire.h"

#include "common/text.h"

static const size_t body_sizes[] = {[CONTROL_HELLO] = sizeof(struct hello),
                                    [CONTROL_OFFER] = sizeof(struct path_offer),
                                    [CONTROL_HEARTBEAT] = sizeof(struct receipt),
                                    [CONTROL_GOODBYE] = sizeof(struct goodbye)};

static bool is_text(const char *field, size_t capacity)
{
    size_t length = strnlen(field, capacity);
    return length && length < capacity && text_is_utf8(field, length);
}

static bool are_regions(const char *tail, size_t bytes)
{
    struct remote_region region;
    if (bytes % sizeof region || bytes / sizeof region > REGIONS_MAX)
        return false;
    for (size_t offset = 0; offset < bytes; offset += sizeof region) {
        memcpy(&region, tail + offset, sizeof region);
        if (region.pool >= POOLS_MAX || region.bytes > 2 * POOL_BYTES_MAX ||
            !is_text(region.space_name, sizeof region.space_name))
            return false;
    }
    return true;
}

static bool is_hello(const struct hello *hello)
{
    const struct peer_identity *identity = &hello->identity;
    return hello->rail_count && hello->nic_count && hello->packet_bytes >= STREAM_PACKET_MIN &&
           hello->packet_bytes % 8 == 0 && hello->heartbeat_ns >= HEARTBEAT_MIN &&
           is_text(hello->provider, sizeof hello->provider) && identity->incarnation &&
           is_text(identity->name, sizeof identity->name) &&
           is_text(identity->address, sizeof identity->address);
}

/* It is quoted in errors, so it becomes plain text on one line. */
static void clean_reason(struct goodbye *goodbye)
{
    goodbye->reason[sizeof goodbye->reason - 1] = '\0';
    for (char *next = goodbye->reason; *next; next++)
        if ((unsigned char)*next < ' ' || (unsigned char)*next > '~')
            *next = '?';
}

int control_parse(const void *data, size_t bytes, struct control_message *message,
                  struct reason *reason)
{
    struct control_header header;
    if (bytes < sizeof header)
        return 0;
    memcpy(&header, data, sizeof header);
    if (header.type < CONTROL_HELLO || header.type > CONTROL_GOODBYE || header.bytes < 8 ||
        header.bytes > CONTROL_BODY_MAX)
        return explain(reason, -EPROTO, "it sent a malformed control message");
    if (bytes - sizeof header < header.bytes)
        return 0;

    const char *body = (const char *)data + sizeof header;
    uint32_t version;
    memcpy(&version, body, sizeof version);
    if (header.type == CONTROL_HELLO && version != LINK_VERSION)
        return explain(reason, -EPROTO,
                       "it speaks version %u of the protocol, and this broker version %u; run the "
                       "same release on both",
                       version, LINK_VERSION);
    size_t body_bytes = body_sizes[header.type];
    if (header.bytes < body_bytes)
        return explain(reason, -EPROTO, "it sent a short control message");
    message->type = header.type;
    memcpy(&message->hello, body, body_bytes); /* the largest member */
    message->tail = body + body_bytes;
    message->tail_bytes = header.bytes - body_bytes;
    if (header.type == CONTROL_HELLO &&
        (!is_hello(&message->hello) || !are_regions(message->tail, message->tail_bytes)))
        return explain(reason, -EPROTO, "it sent a malformed hello");
    if (header.type == CONTROL_GOODBYE)
        clean_reason(&message->goodbye);
    return (int)(sizeof header + header.bytes);
}

void hello_pair_rails(const struct hello *ours, const struct hello *theirs,
                      uint8_t rails[RAILS_MAX])
{
    uint32_t matched = 0;
    if (theirs->nic_count < ours->nic_count && ours->rail_count == ours->nic_count &&
        theirs->rail_count == theirs->nic_count)
        for (uint8_t nic = 0; nic < ours->nic_count && matched < theirs->nic_count; nic++)
            if (ours->nic_names[nic] == theirs->nic_names[matched])
                rails[matched++] = nic;
    for (uint8_t rail = 0; matched != theirs->nic_count && rail < RAILS_MAX; rail++)
        rails[rail] = rail;
}

int control_write(struct fifo *output, enum control_type type, const void *body, size_t body_bytes,
                  const void *tail, size_t tail_bytes)
{
    struct control_header header = {type, (uint32_t)(body_bytes + tail_bytes)};
    char *place = fifo_extend(output, sizeof header + header.bytes);
    if (!place)
        return -ENOMEM;
    place = mempcpy(mempcpy(place, &header, sizeof header), body, body_bytes);
    if (tail_bytes)
        memcpy(place, tail, tail_bytes);
    return 0;
}
