/* tests/system/clients.c: clients whose calls must succeed, and messages that hold a pattern. */
#include <string.h>

#include "tests/system/harness.h"

ferry_client *client_of(const struct broker *broker, const char *name)
{
    ferry_options options = {.size = sizeof options, .socket = broker->socket, .name = name};
    ferry_client *client;
    assert_ok(ferry_connect(&options, SOON, &client));
    return client;
}

ferry_sender *sender_of(ferry_client *client, const char *channel,
                        const ferry_channel_options *options)
{
    ferry_sender *sender;
    assert_ok(ferry_sender_open(client, channel, options, SOON, &sender));
    return sender;
}

ferry_receiver *receiver_of(ferry_client *client, const char *channel,
                            const ferry_channel_options *options)
{
    ferry_receiver *receiver;
    assert_ok(ferry_receiver_open(client, channel, options, SOON, &receiver));
    return receiver;
}

static uint64_t pattern_word(uint64_t seed, size_t offset)
{
    uint64_t word =
        (seed + 1) * UINT64_C(0x9e3779b97f4a7c15) + offset * UINT64_C(0x2545f4914f6cdd1d);
    return word ^ word >> 29;
}

void pattern_fill(void *memory, size_t bytes, uint64_t seed)
{
    size_t whole = bytes & ~(size_t)7;
    for (size_t at = 0; at < whole; at += 8)
        memcpy((char *)memory + at, &(uint64_t){pattern_word(seed, at)}, 8);
    if (whole < bytes)
        memcpy((char *)memory + whole, &(uint64_t){pattern_word(seed, whole)}, bytes - whole);
}

bool pattern_matches(const void *memory, size_t bytes, uint64_t seed)
{
    size_t whole = bytes & ~(size_t)7;
    for (size_t at = 0; at < whole; at += 8) {
        uint64_t word;
        memcpy(&word, (const char *)memory + at, 8);
        if (word != pattern_word(seed, at))
            return false;
    }
    return whole == bytes || memcmp((const char *)memory + whole,
                                    &(uint64_t){pattern_word(seed, whole)}, bytes - whole) == 0;
}

ferry_message *pattern_draft(ferry_client *client, size_t bytes, uint64_t seed)
{
    int64_t shape = (int64_t)bytes;
    ferry_tensor tensor = {.name = "data", .dtype = FERRY_UINT8, .ndim = 1, .shape = &shape};
    ferry_layout layout = {sizeof layout, &tensor, 1, &seed, sizeof seed};
    ferry_message *draft;
    assert_ok(ferry_draft(client, &layout, SOON, &draft));
    size_t count;
    pattern_fill(ferry_tensors(draft, &count)->data, bytes, seed);
    return draft;
}

uint64_t pattern_seed(const ferry_message *message)
{
    uint64_t seed;
    size_t metadata_bytes, count;
    const void *metadata = ferry_metadata(message, 0, &metadata_bytes);
    assert_int_equal(metadata_bytes, sizeof seed);
    memcpy(&seed, metadata, sizeof seed);
    const ferry_tensor *tensor = ferry_tensors(message, &count);
    assert_int_equal(count, 1);
    assert_true(pattern_matches(tensor->data, tensor->bytes, seed));
    return seed;
}

void send_pattern(ferry_client *client, ferry_sender *sender, size_t bytes, uint64_t seed)
{
    ferry_message *draft = pattern_draft(client, bytes, seed);
    assert_ok(ferry_send(sender, draft, NULL, SOON));
    ferry_release(draft, NULL);
}

ferry_message *receive(ferry_receiver *receiver)
{
    ferry_message *message;
    assert_ok(ferry_recv(receiver, SOON, &message));
    return message;
}

uint64_t consume_pattern(ferry_receiver *receiver)
{
    ferry_message *message = receive(receiver);
    uint64_t seed = pattern_seed(message);
    assert_ok(ferry_settle(message, FERRY_ACKNOWLEDGE));
    ferry_release(message, NULL);
    return seed;
}

ferry_message_info info_of(const ferry_message *message)
{
    ferry_message_info info = {.size = sizeof info};
    ferry_describe(message, &info);
    return info;
}
