/* client/core/read.c: ferry_read(). */
#include "client/core/read.h"

int ferry_read(ferry_message *message, const ferry_read_request *requests, size_t count,
               void *stream, int64_t deadline)
{
    if (!message || (count && !requests))
        return fail(-EINVAL, "ferry_read() needs a message and its requests");
    /* What a client holds stays readable when its broker is gone, so only a fork is refused. */
    ferry_client *client = message->client;
    if (client->is_forked)
        return client_fail(client);

    struct read_plan plan = {0};
    int status = read_plan_make(&plan, message, requests, count);
    if (status == 0)
        status = copy_all(client, plan.copies, plan.copy_count, stream, &message->work);
    if (status == 0 && plan.cut_count)
        status = read_fetch(message, plan.cuts, plan.cut_count, stream, deadline);
    read_plan_destroy(&plan);
    return status;
}
