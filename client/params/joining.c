/* client/params/joining.c: how a trainer reaches its servers, before its courier starts. Servers
 * and their brokers may start later than the trainer, or still be ending an earlier job. */
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "client/params/failure.h"
#include "client/params/trainer.h"

#define ATTEMPT_SECONDS 0.5
#define PAUSE_NS (20 * MILLISECONDS)

static int read_link(struct link *link, const char *text, size_t length)
{
    while (length && *text == ' ')
        text++, length--;
    while (length && text[length - 1] == ' ')
        length--;
    if (length > FERRY_NAME_MAX)
        return fail(-EINVAL, "server '%.60s...' is longer than %d bytes", text, FERRY_NAME_MAX);
    memcpy(link->title, text, length);
    char name[FERRY_NAME_MAX + 1] = "";
    memcpy(name, text, strcspn(link->title, "@"));
    return protocol_check_name(name, "server");
}

static int read_links(ferry_params_trainer *trainer, const char *servers)
{
    size_t count = 1;
    for (const char *at = servers; *at; at++)
        count += *at == ',';
    if (count > FERRY_PARAMS_SERVERS_MAX)
        return fail(-EINVAL, "a job has at most %d servers, not %zu", FERRY_PARAMS_SERVERS_MAX,
                    count);
    trainer->links = calloc(count, sizeof(*trainer->links));
    if (!trainer->links)
        return fail_out_of_memory();
    trainer->identity.servers = (uint32_t)count;
    int rc = 0;
    for (size_t i = 0, length; rc == 0 && i < count; i++, servers += length + 1) {
        length = strcspn(servers, ",");
        rc = read_link(&trainer->links[i], servers, length);
    }
    return rc;
}

static int apply(ferry_params_trainer *trainer, struct link *link, int64_t deadline)
{
    struct petition join = trainer->identity;
    join.verb = VERB_JOIN;
    join.server = (uint32_t)(link - trainer->links);
    const char *broker = strchrnul(link->title, '@');
    for (uint32_t i = 0; i < join.servers; i++)
        join.count += strcmp(strchrnul(trainer->links[i].title, '@'), broker) == 0;
    char channel[2 * CHANNEL_BYTES];
    int rc = 0;
    if (!link->sender) {
        snprintf(channel, sizeof(channel), "mailbox/params.%s", link->title);
        rc = ferry_sender_open(trainer->client, channel, NULL, deadline, &link->sender);
    }
    if (rc == 0 && !link->lifeline) {
        protocol_lifeline(channel, &join, broker);
        ferry_channel_options options = {.size = sizeof(options), .prefetch = 1};
        rc = ferry_receiver_open(trainer->client, channel, &options, deadline, &link->lifeline);
    }
    char host[HOST_NAME_MAX + 1] = "", who[sizeof(host) + 32];
    gethostname(host, sizeof(host));
    int length = snprintf(who, sizeof(who), "pid %d on %s", (int)trainer->pid, host);
    ferry_message *draft = NULL;
    if (rc == 0)
        rc = protocol_draft(trainer->client, &join, sizeof(join), who, (size_t)length, NULL, 0,
                            &draft);
    if (rc == 0)
        rc = protocol_request(link->sender, draft, NULL, deadline, &link->join);
    ferry_release(draft, NULL);
    return rc;
}

static int await_welcome(struct link *link, int64_t deadline)
{
    ferry_wait_item items[] = {{.handle = link->lifeline, .kind = FERRY_WAIT_RECV},
                               {.handle = link->join, .kind = FERRY_WAIT_REPLY}};
    int rc = ferry_wait(items, 2, deadline);
    if (rc < 0)
        return rc;
    struct answer answer;
    if (items[0].ready) {
        rc = ferry_recv(link->lifeline, deadline, &link->welcome);
        if (rc == 0 && (rc = protocol_read_answer(link->welcome, &answer)) == 0)
            link->is_on_gpu = answer.is_on_gpu;
        return rc;
    }
    ferry_message *refusal = NULL;
    rc = ferry_await_reply(link->join, deadline, &refusal);
    if (rc == 0 && (rc = protocol_read_answer(refusal, &answer)) == 0)
        rc = fail(-EPROTO, "parameter server '%s' sent no welcome", link->title);
    ferry_release(refusal, NULL);
    ferry_ticket_release(link->join);
    link->join = NULL;
    return rc;
}

static bool may_pass(int rc)
{
    return rc == -ETIMEDOUT || rc == -EINTR || rc == -EAGAIN || rc == -EPIPE || rc == -ENOMSG ||
           rc == -EHOSTDOWN || rc == -ENOLINK;
}

static int reach(ferry_params_trainer *trainer, struct link *link, int64_t deadline)
{
    for (;;) {
        int64_t attempt = ferry_deadline(ATTEMPT_SECONDS);
        attempt = attempt < deadline ? attempt : deadline;
        int rc = link->join ? 0 : apply(trainer, link, attempt);
        if (rc == 0)
            rc = await_welcome(link, attempt);
        if (!may_pass(rc))
            return rc;
        if (ferry_deadline(0) >= deadline)
            return fail(-ETIMEDOUT,
                        "parameter server '%s' did not take this trainer in time: is `ferry params "
                        "serve %.*s` running on that broker's host? (%s)",
                        link->title, (int)strcspn(link->title, "@"), link->title,
                        ferry_last_error());
        if (trainer->is_interrupted && trainer->is_interrupted(trainer->context))
            return fail(-EINTR, "the wait for parameter server '%s' was interrupted", link->title);
        if (rc != -ETIMEDOUT)
            nanosleep(&(struct timespec){0, PAUSE_NS}, NULL);
    }
}

int trainer_reach_servers(ferry_params_trainer *trainer, const char *servers, int64_t deadline)
{
    int rc = read_links(trainer, servers);
    for (uint32_t i = 0; rc == 0 && i < trainer->identity.servers; i++)
        rc = reach(trainer, &trainer->links[i], deadline);
    return rc;
}
