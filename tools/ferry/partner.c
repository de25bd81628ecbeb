/* partner.c: the far end of ferry bench. A measurement that breaks off is not its problem. */
#include "tools/ferry/partner.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tools/ferry/limit.h"
#include "tools/ferry/report.h"

int partner_draft(ferry_client *client, uint64_t bytes, const char *metadata, int64_t deadline,
                  ferry_message **draft)
{
    ferry_tensor tensor = {
        .name = "payload", .shape = &(int64_t){(int64_t)bytes}, .ndim = 1, .dtype = FERRY_UINT8};
    ferry_layout layout = {.size = sizeof layout,
                           .tensors = &tensor,
                           .count = 1,
                           .metadata = metadata,
                           .metadata_bytes = metadata ? strlen(metadata) : 0};
    return ferry_draft(client, &layout, deadline, draft);
}

char *host_of(const char *address)
{
    bool has_brackets = address[0] == '[';
    return must(
        strndup(address + has_brackets, strcspn(address + has_brackets, has_brackets ? "]" : ":")));
}

static bool reply(ferry_client *client, ferry_message *request, const char *metadata)
{
    ferry_message *answer = NULL;
    int64_t deadline = ferry_deadline(ANSWER_SECONDS);
    bool is_sent = partner_draft(client, PARTNER_SMALL_BYTES, metadata, deadline, &answer) == 0 &&
                   ferry_reply(request, answer, NULL, deadline) == 0;
    ferry_release(answer, NULL);
    return is_sent;
}

/* The socket listens only where the broker itself does, and for one connection. */
static void offer_tcp(ferry_client *client, ferry_message *request, const json_t *wish)
{
    json_t *report = report_fetch(client, NULL, ANSWER_SECONDS);
    char *host = host_of(text_of(report, "fabric.listen"));
    double bytes = number_of(wish, "bytes");
    int port = 0;
    int listener =
        *host && bytes >= 1 && bytes <= PARTNER_BYTES_MAX ? limit_listen(host, &port) : -1;
    char answer[32];
    snprintf(answer, sizeof answer, "{\"port\": %d}", port);
    if (listener >= 0 && reply(client, request, answer))
        limit_serve(listener, (size_t)bytes, json_is_true(member(wish, "echoes")));
    else if (listener >= 0)
        close(listener);
    free(host);
    json_decref(report);
}

static void answer(ferry_client *client, ferry_message *message)
{
    ferry_message_info info = {.size = sizeof info};
    ferry_describe(message, &info);
    size_t bytes = 0;
    const char *metadata = ferry_metadata(message, 0, &bytes);
    if (bytes > 0) {
        json_t *wish = json_loadb(metadata, bytes, 0, NULL);
        offer_tcp(client, message, wish);
        json_decref(wish);
    } else if (info.flags & FERRY_IS_REQUEST) {
        reply(client, message, NULL);
    }
}

int partner_serve(const struct call *call, const char *mailbox)
{
    ferry_client *client = attach(call);
    if (!client)
        return STATUS_FAILED;
    ferry_channel_options options = {.size = sizeof options, .prefetch = PARTNER_IN_FLIGHT};
    ferry_receiver *receiver;
    int rc =
        ferry_receiver_open(client, mailbox, &options, ferry_deadline(ANSWER_SECONDS), &receiver);
    if (rc == 0 && call_has(call, "serve")) {
        puts("ready: run `ferry bench BROKER` on another host, with this broker's name");
        fflush(stdout);
    }
    while (rc == 0) {
        ferry_message *message = NULL;
        rc = ferry_recv(receiver, FERRY_FOREVER, &message);
        if (rc == 0)
            answer(client, message);
        ferry_release(message, NULL);
        if (rc == -ENOLINK || rc == -EMSGSIZE || rc == -EHOSTDOWN) {
            fail("%s", ferry_last_error());
            rc = 0;
        }
    }
    fail("%s", ferry_last_error());
    ferry_disconnect(client);
    return STATUS_FAILED;
}
