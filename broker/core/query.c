/* broker/core/query.c: asks a broker for its report, or only for an answer. */
#include "broker/core/query.h"

#include <jansson.h>

#include "broker/core/edge/client.h"

#define REPORT_BYTES_MAX (UINT64_C(1) << 30)

struct query {
    struct pending pending;
    struct party party;
    struct task start;
    char target[FERRY_NAME_MAX + 1];
    struct sentence obstacle;
    char *report;
    size_t bytes, capacity;
};

static void query_end(struct query *query, int code, const char *reason)
{
    struct pending *pending = &query->pending;
    struct response response = {.id = pending->id, .type = pending->type};
    if (code < 0)
        pending_refuse(pending, code, reason);
    else if (pending->type == REQUEST_PING)
        client_respond(pending->client, response, NULL, 0, -1);
    else
        pending->client->space->core->io.respond_document(pending->client->connection, &response,
                                                          query->report, query->bytes);
    pending_end(pending);
    list_remove(&query->start.node);
    party_leave(&query->party);
    free(query->report);
    free(query);
}

static void query_up(struct party *party)
{
    struct query *query = owner_of(party, struct query, party);
    const char *space = query->pending.client->space->name;
    query->bytes = 0;
    party_send(party,
               (struct op){.type = OP_QUERY, .status.flag = query->pending.type == REQUEST_STATS},
               annex_new(space, strlen(space)));
}

static void query_join(struct task *task);

static void query_down(struct party *party, int code, const char *reason)
{
    struct query *query = owner_of(party, struct query, party);
    query->obstacle = sentence("broker %s cannot be reached: %s", query->target, reason);
    if (code == -EHOSTDOWN)
        query_join(&query->start);
    else
        query_end(query, code, query->obstacle.text);
}

static void query_receive(struct party *party, const struct op *op, struct annex *annex)
{
    struct query *query = owner_of(party, struct query, party);
    if (op->type != OP_ANSWER)
        return;
    if (op->status.code < 0) {
        query_end(query, -ENOENT, annex_text(annex));
        return;
    }
    if (annex && query->bytes + annex->bytes > REPORT_BYTES_MAX) {
        query_end(query, -EMSGSIZE, "the report is past the limit of 1 GiB");
        return;
    }
    if (annex) {
        if (query->bytes + annex->bytes > query->capacity) {
            query->capacity = 2 * (query->bytes + annex->bytes);
            query->report = must_resize(query->report, query->capacity);
        }
        memcpy(query->report + query->bytes, annex->data, annex->bytes);
        query->bytes += annex->bytes;
    }
    if (op->status.flag)
        query_end(query, 0, NULL);
}

static void query_join(struct task *task)
{
    static const struct party_events events = {query_up, query_down, query_receive};
    struct query *query = owner_of(task, struct query, start);
    party_join(&query->party, link_named(query->pending.client->space->core, query->target),
               &events);
}

static void query_expire(struct pending *pending)
{
    struct query *query = owner_of(pending, struct query, pending);
    query_end(query, -EHOSTDOWN, query->obstacle.text);
}

void query_start(struct client *client, const struct request *request, const char *target)
{
    struct query *query = must_allocate(sizeof *query);
    snprintf(query->target, sizeof query->target, "%s", target);
    query->obstacle = sentence("broker %s has not answered: check that it runs and can be reached",
                               *target ? target : client->space->core->self.name);
    pending_begin(&query->pending, client, request, query_expire);
    task_schedule(&client->space->core->agenda.settled, &query->start, query_join);
}

void query_answer(struct link *link, const struct op *op, const struct annex *annex)
{
    struct op answer = {.type = OP_ANSWER, .party = op->party, .status.flag = 1};
    struct space *space = space_find(link->core, annex_text(annex));
    if (!op->status.flag) {
        link_send(link, &answer, NULL);
        return;
    }
    if (!space) {
        answer.status.code = -ENOENT;
        link_say(link, &answer,
                 sentence("broker %s has no namespace %s", link->core->self.name, annex_text(annex))
                     .text);
        return;
    }
    json_t *report = core_report(space, NULL, NULL);
    char *text = json_dumps(report, JSON_COMPACT);
    json_decref(report);
    size_t bytes = text ? strlen(text) : 0, at = 0;
    do {
        size_t piece = least(bytes - at, ANNEX_MAX);
        answer.status.flag = at + piece == bytes;
        link_send(link, &answer, piece ? annex_new(text + at, piece) : NULL);
        at += piece;
    } while (at < bytes);
    free(text);
}
