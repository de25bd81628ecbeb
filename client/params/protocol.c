/* client/params/protocol.c: see protocol.h. */
#include "client/params/protocol.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/params/failure.h"

#define ERRNO_MAX 4095

int protocol_check_name(const char *name, const char *what)
{
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
    size_t length = name ? strlen(name) : 0;
    if (length < 1 || length > FERRY_PARAMS_NAME_MAX || strspn(name, allowed) != length)
        return fail(-EINVAL,
                    "'%.200s' cannot name a %s: use 1 to %d letters, digits, '.', '_' or '-'",
                    name ? name : "", what, FERRY_PARAMS_NAME_MAX);
    return 0;
}

void protocol_lifeline(char channel[CHANNEL_BYTES], const struct petition *join, const char *broker)
{
    snprintf(channel, CHANNEL_BYTES, "mailbox/params-trainer.%u.%u.%016" PRIx64 "%s", join->rank,
             join->server, join->token, broker);
}

int protocol_draft(ferry_client *client, const void *head, size_t head_bytes, const void *tail,
                   size_t tail_bytes, const ferry_tensor *tensors, size_t count,
                   ferry_message **draft)
{
    char *joined = tail_bytes ? malloc(head_bytes + tail_bytes) : NULL;
    if (tail_bytes && !joined)
        return fail_out_of_memory();
    if (joined)
        memcpy(mempcpy(joined, head, head_bytes), tail, tail_bytes);
    ferry_layout layout = {sizeof(layout), tensors, count, joined ? joined : head,
                           head_bytes + tail_bytes};
    int rc = ferry_draft(client, &layout, ferry_deadline(PATIENCE_SECONDS), draft);
    free(joined);
    return rc == -ETIMEDOUT ? -ENOMEM : rc;
}

const char *protocol_read(const ferry_message *message, void *head, size_t head_bytes,
                          size_t *tail_bytes)
{
    size_t bytes;
    const char *metadata = ferry_metadata(message, 0, &bytes);
    if (!metadata || bytes < head_bytes)
        return NULL;
    memcpy(head, metadata, head_bytes);
    *tail_bytes = bytes - head_bytes;
    return metadata + head_bytes;
}

int protocol_request(ferry_sender *sender, ferry_message *draft, void *stream, int64_t deadline,
                     ferry_ticket **ticket)
{
    ferry_send_options options = {.size = sizeof(options), .flags = FERRY_SEND_REQUEST};
    return ferry_post(sender, draft, &options, stream, deadline, ticket);
}

int protocol_read_answer(const ferry_message *reply, struct answer *answer)
{
    size_t length;
    const char *text = protocol_read(reply, answer, sizeof(*answer), &length);
    if (!text || answer->status > 0 || answer->status < -ERRNO_MAX)
        return fail(-EPROTO, "the owner of a parameter server's mailbox is some other program");
    if (answer->status < 0)
        return fail(answer->status, "%.*s", length < CAUSE_BYTES ? (int)length : CAUSE_BYTES, text);
    return 0;
}

void protocol_answer(ferry_client *client, ferry_message *request, struct answer answer,
                     void *stream)
{
    char cause[CAUSE_BYTES];
    snprintf(cause, sizeof(cause), "%s", answer.status < 0 ? ferry_last_error() : "");
    /* If this fails, the release tells the trainer that no reply will come. */
    ferry_message *reply;
    if (protocol_draft(client, &answer, sizeof(answer), cause, strlen(cause), NULL, 0, &reply) ==
        0) {
        ferry_reply(request, reply, NULL, ferry_deadline(PATIENCE_SECONDS));
        ferry_release(reply, NULL);
    }
    ferry_release(request, stream);
    if (answer.status < 0)
        ferry_set_error("%s", cause); /* for the next trainer's answer */
}
