/* client/core/rpc.c: requests to the broker, from any number of threads on one socket. Whichever
 * caller finds nobody reading reads for all, until its own response comes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/core/port.h"

/* The broker answers by the deadline, with the reason. This is the time for that to arrive. */
#define ANSWER_SLACK_NS (FERRY_GRACE_NS / 5)

static int cut_off(ferry_client *client)
{
    client->is_cut_off = true;
    return client_fail(client);
}

static int no_answer(const ferry_client *client)
{
    return fail(-ETIMEDOUT, "the broker at %s has not answered: is it stopped or overloaded?",
                client->socket_path);
}

static int transmit(ferry_client *client, struct call *call, int64_t deadline)
{
    struct iovec parts[] = {{&call->request, sizeof call->request},
                            {(void *)call->tail, call->tail_bytes}};
    struct msghdr header = {.msg_iov = parts, .msg_iovlen = 2};
    while (sendmsg(client->socket, &header, MSG_NOSIGNAL) < 0) {
        /* A broker that has turned us away may have said why, so read on. */
        if (errno == EPIPE || errno == ECONNRESET)
            return 0;
        if (errno != EAGAIN && errno != EINTR)
            return fail(-errno, "cannot write to the broker's socket: %s", strerror(errno));
        if (poll_until(&(struct pollfd){client->socket, POLLOUT, 0}, 1, deadline) == 0)
            return no_answer(client);
    }
    return 0;
}

int rpc_begin(ferry_client *client, struct call *call, int64_t deadline)
{
    for (int i = 0; i < WIRE_FDS_MAX; i++)
        call->fds[i] = -1;
    if (client->page && client_is_lost(client))
        return client_fail(client);
    int64_t now = clock_now();
    call->request.timeout_ns = deadline > now ? deadline - now : 0;
    call->grace_end = now + FERRY_GRACE_NS;
    call->is_answered = false;
    call->waiting = (struct list){0};
    client_lock(client);
    call->request.id = ++client->last_call;
    list_append(&client->calls, &call->waiting);
    client_unlock(client);

    int code = transmit(client, call, deadline_with_grace(deadline));
    if (code) {
        client_lock(client);
        list_remove(&call->waiting);
        client_unlock(client);
    }
    return code;
}

/* Locked. Its caller has given up. */
static void undo(ferry_client *client, const struct response *response)
{
    if (response->status < 0 || !client->page)
        return;
    if (response->type == REQUEST_ALLOC)
        heap_return_block(client, response->alloc.block);
    else if (response->type == REQUEST_OPEN && response->port.cell)
        port_discard(client, response->port.handle, response->port.cell);
}

static struct call *call_awaiting(ferry_client *client, const struct response *response)
{
    list_each (node, &client->calls) {
        struct call *call = owner_of(node, struct call, waiting);
        if (call->request.id == response->id || call->request.type == REQUEST_HELLO)
            return call;
    }
    return NULL;
}

static void hand_over(struct call *call, const char *tail, size_t tail_bytes)
{
    if (call->response.status < 0) {
        snprintf(call->reason, sizeof call->reason, "%.*s", (int)tail_bytes, tail);
    } else {
        call->answer_bytes =
            tail_bytes < call->answer_capacity ? tail_bytes : call->answer_capacity;
        if (call->answer_bytes)
            memcpy(call->answer, tail, call->answer_bytes);
    }
    call->is_answered = true;
    list_remove(&call->waiting);
}

/* Locked, so that a fork never sees descriptors that nobody owns yet. False at a hang-up. */
static bool receive(ferry_client *client)
{
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(WIRE_FDS_MAX * sizeof(int))];
    } control;
    struct iovec part = {client->inbox, sizeof(struct response) + WIRE_TAIL_MAX};
    struct msghdr header = {.msg_iov = &part,
                            .msg_iovlen = 1,
                            .msg_control = &control,
                            .msg_controllen = sizeof control};
    ssize_t bytes = recvmsg(client->socket, &header, MSG_CMSG_CLOEXEC);
    /* A reset is reported once, ahead of anything that was said before it. */
    if (bytes < 0)
        return errno == EAGAIN || errno == EINTR || errno == ECONNRESET;
    if (bytes < (ssize_t)sizeof(struct response))
        return false;

    int fds[WIRE_FDS_MAX + 1] = {-1, -1, -1, -1};
    struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
    if (rights && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS)
        memcpy(fds, CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
    struct response response;
    memcpy(&response, client->inbox, sizeof response);
    struct call *call = call_awaiting(client, &response);
    bool is_whole = !(header.msg_flags & MSG_CTRUNC);

    if (call && is_whole) {
        call->response = response;
        for (int i = 0; response.status >= 0 && i < WIRE_FDS_MAX; i++) {
            call->fds[i] = fds[i];
            fds[i] = -1;
        }
        hand_over(call, client->inbox + sizeof response, (size_t)bytes - sizeof response);
    } else if (call) {
        const char reason[] =
            "this process is out of file descriptors: raise its limit (ulimit -n)";
        call->response.status = -EMFILE;
        hand_over(call, reason, sizeof reason);
    } else {
        undo(client, &response);
    }
    for (int i = 0; i <= WIRE_FDS_MAX; i++)
        close_fd(&fds[i]);
    return true;
}

/* Most answers come sooner than a sleeper would be woken for them. */
static int await_response(const ferry_client *client, int64_t deadline)
{
    struct pollfd input = {client->socket, POLLIN, 0};
    int ready = 0;
    int64_t now = clock_now(), until = client->spin_ns < 0 ? now : now + SPIN_NS_MOST;
    while (!ready && yield_until(&now, until))
        ready = poll_until(&input, 1, FERRY_NOW);
    return ready ? ready : poll_until(&input, 1, deadline);
}

/* Locked. Returns 0 to go on waiting. */
static int read_for_all(ferry_client *client, int64_t deadline)
{
    client->is_reading = true;
    pthread_mutex_unlock(&client->lock);
    int ready = await_response(client, deadline);
    client_lock(client);
    client->is_reading = false;
    pthread_cond_broadcast(&client->progress);
    if (ready == -EINTR && client->flags & FERRY_INTERRUPTIBLE)
        return fail_interrupted();
    return ready > 0 && !receive(client) ? cut_off(client) : 0;
}

int rpc_end(ferry_client *client, struct call *call, int64_t deadline)
{
    int64_t limit =
        deadline > FERRY_FOREVER - ANSWER_SLACK_NS ? FERRY_FOREVER : deadline + ANSWER_SLACK_NS;
    /* From the request, so that several in flight share one grace. */
    if (limit < call->grace_end)
        limit = call->grace_end;
    int code = 0;
    client_lock(client);
    /* One more look after the limit: it may be this thread that was held up, not the broker. */
    for (bool is_late = false; !call->is_answered && !code;) {
        bool was_late = is_late;
        if (client->is_reading)
            client_await_progress(client, limit);
        else
            code = read_for_all(client, limit);
        is_late = clock_now() >= limit;
        if (!code && was_late && !call->is_answered)
            code = no_answer(client);
    }
    list_remove(&call->waiting);
    client_unlock(client);

    if (call->is_answered)
        return call->response.status < 0 ? fail(call->response.status, "%s", call->reason) : 0;
    struct request cancel = {.type = REQUEST_CANCEL, .id = call->request.id};
    if (client->page)
        send(client->socket, &cancel, sizeof cancel, MSG_NOSIGNAL);
    return code;
}

int rpc(ferry_client *client, struct call *call, int64_t deadline)
{
    int code = rpc_begin(client, call, deadline);
    return code ? code : rpc_end(client, call, deadline);
}

/* ---- Requests that need nothing else ---- */

static int query(ferry_client *client, uint32_t type, const char *broker, int64_t deadline,
                 struct call *call)
{
    *call = (struct call){.request.type = type,
                          .tail = broker,
                          .tail_bytes = broker ? strnlen(broker, FERRY_NAME_MAX + 1) : 0};
    return rpc(client, call, deadline);
}

int ferry_ping(ferry_client *client, const char *broker, int64_t deadline)
{
    struct call call;
    return query(client, REQUEST_PING, broker, deadline, &call);
}

int ferry_stats(ferry_client *client, const char *broker, int64_t deadline, char **json)
{
    struct call call;
    int code = query(client, REQUEST_STATS, broker, deadline, &call);
    if (code)
        return code;
    struct stat file;
    char *text = fstat(call.fds[0], &file) == 0 ? calloc(1, (size_t)file.st_size + 1) : NULL;
    if (text && pread(call.fds[0], text, (size_t)file.st_size, 0) == file.st_size) {
        *json = text;
    } else {
        code = fail(-ENOMEM, "cannot read the broker's report: %s", strerror(errno));
        free(text);
    }
    close_fd(&call.fds[0]);
    return code;
}
