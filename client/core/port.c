/* client/core/port.c: opening and closing senders and receivers, and their lanes. */
#include "client/core/port.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#define CHANNEL_FLAGS (FERRY_LAZY | FERRY_ALL_VERSIONS | FERRY_INSPECT | FERRY_LAND)

/* ---- Endpoints ---- */

static void kick(ferry_client *client, uint32_t handle)
{
    marks_add(client->page->kicked, CLIENT_LANES_MAX, handle % CLIENT_LANES_MAX);
    client_kick(client);
}

void endpoint_wake(struct endpoint *endpoint)
{
    if (!lane_must_wake(peer_end(endpoint), &endpoint->rung))
        return;
    if (!endpoint->is_direct)
        kick(endpoint->port->client, endpoint->handle);
    else if (endpoint->peer_bell >= 0)
        eventfd_write(endpoint->peer_bell, 1);
}

void endpoint_judge(struct endpoint *endpoint, uint64_t token, uint32_t verdict)
{
    ring_judge(endpoint->reader.ring, token, verdict);
    endpoint_wake(endpoint);
    if (verdict & VERDICT_RELEASED && endpoint->lane->watched)
        kick(endpoint->port->client, endpoint->handle);
}

static void endpoint_init(struct endpoint *endpoint, struct port *port, struct lane *lane,
                          enum lane_side side, uint32_t handle)
{
    *endpoint = (struct endpoint){
        .port = port, .lane = lane, .side = side, .handle = handle, .peer_bell = -1};
    endpoint->writer.ring = side == SIDE_SENDER ? &lane->forward : &lane->back;
    endpoint->reader.ring = side == SIDE_SENDER ? &lane->back : &lane->forward;
}

/* After the last of these, the broker may wipe the lane and give it to somebody else. So the other
 * end is woken by the broker, and the kick does not depend on the lane. */
static void endpoint_announce(struct endpoint *endpoint, enum end_state state)
{
    atomic_store(&endpoint->lane->ends[endpoint->side].state, state);
    if (state == END_CLOSED && endpoint->is_direct)
        endpoint_wake(endpoint);
    kick(endpoint->port->client, endpoint->handle);
}

static void endpoint_detach(struct endpoint *endpoint)
{
    atomic_store(&endpoint->lane->ends[endpoint->side].seal, END_SEAL);
    endpoint_announce(endpoint, END_DETACHED);
    ring_writer_destroy(&endpoint->writer);
    close_fd(&endpoint->peer_bell);
    free(endpoint->peer_name);
    list_remove(&endpoint->node);
}

void endpoint_tidy(struct endpoint *endpoint)
{
    struct port *port = endpoint->port;
    if (endpoint->is_direct && endpoint->is_retired && !endpoint->references) {
        endpoint_detach(endpoint);
        free(endpoint);
    }
    if (!port->is_closed || port->pins || port->brokered.references ||
        !list_is_empty(&port->direct_endpoints))
        return;
    endpoint_detach(&port->brokered);
    port_close_descriptors(port);
    list_remove(&port->node);
    free(port->active);
    free(port);
}

void port_retire(struct port *port, size_t index)
{
    struct endpoint *endpoint = port->active[index];
    memmove(port->active + index, port->active + index + 1,
            (--port->active_count - index) * sizeof(struct endpoint *));
    endpoint->is_retired = true;
    loans_reap(endpoint);
    if (endpoint->references)
        endpoint_announce(endpoint, END_CLOSED);
    /* Its loans may stay out for long, but only replies and GPU sends need a descriptor. */
    if (endpoint->side == SIDE_SENDER && !endpoint->has_requested && !endpoint->unready)
        close_fd(&endpoint->peer_bell);
    endpoint_tidy(endpoint);
}

int port_attach(struct port *port, int64_t deadline)
{
    ferry_client *client = port->client;
    uint32_t roster = port->brokered.lane->roster;
    char name[NOTICE_BYTES] = "";
    struct call call = {
        .request = {.type = REQUEST_ATTACH,
                    .port = {.handle = port->brokered.handle, .token = port->roster}},
        .answer = name,
        .answer_capacity = sizeof name - 1};
    int code = rpc(client, &call, deadline);
    if (code == -ENOENT)
        port->roster = roster;
    if (code)
        return code == -ENOENT ? 0 : code;

    struct endpoint *endpoint = malloc(sizeof *endpoint);
    char *peer_name = strdup(name);
    client_lock(client);
    struct lane *lane = cells_at(&client->cells, call.response.port.cell);
    if (endpoint && peer_name && lane &&
        (port->active_count < port->active_capacity ||
         array_grow(&port->active, &port->active_capacity, port->active_count + 1,
                    sizeof(struct endpoint *)))) {
        endpoint_init(endpoint, port, lane, port->brokered.side, call.response.port.handle);
        endpoint->is_direct = true;
        endpoint->peer_bell = call.fds[0];
        endpoint->peer_name = peer_name;
        list_append(&port->direct_endpoints, &endpoint->node);
        port->active[port->active_count++] = endpoint;
        port->roster = (uint32_t)call.response.port.value;
        if (port->armed_in)
            lane_will_sleep(&lane->ends[endpoint->side], &endpoint->sleeps);
    } else {
        free(endpoint);
        free(peer_name);
        close_fd(&call.fds[0]);
        code = fail_out_of_memory();
    }
    client_unlock(client);
    return code;
}

/* ---- What the broker has to say ---- */

int port_take_fault(struct port *port)
{
    char text[NOTICE_BYTES];
    int code = client_check(port->client);
    if (code)
        return code;
    uint32_t serial = notice_read(&port->brokered.lane->fault, &code, text);
    if (!serial) {
        /* Only a stray write leaves a whole notice with no error in it. */
        uint32_t now = port->brokered.lane->fault.serial;
        if (now % 2 || port->brokered.lane->fault.code < 0)
            return 0;
        port->fault_serial = now;
        return fail(-EPROTO, "the lane of %s has been overwritten: open it again", port->channel);
    }
    port->fault_serial = serial;
    return fail(code, "%s", text);
}

int port_timed_out(struct port *port, const char *otherwise)
{
    struct lane *lane = port->brokered.lane;
    char text[NOTICE_BYTES];
    int code;
    if (notice_read(&lane->holdup, &code, text) && (code == -ETIMEDOUT || lane->is_unlinked))
        return fail(-ETIMEDOUT, "%s", text);
    return fail(-ETIMEDOUT, "%s: %s", port->channel, otherwise);
}

/* ---- Closing ---- */

void port_close_descriptors(struct port *port)
{
    close_fd(&port->bell);
    close_fd(&port->poll_fd);
    list_each (node, &port->direct_endpoints)
        close_fd(&owner_of(node, struct endpoint, node)->peer_bell);
}

void port_close(struct port *port)
{
    if (port->is_closed)
        return;
    if (port->unfinished) {
        message_settle(port->unfinished, OUTCOME_REQUEUED);
        message_let_go(port->unfinished);
    }
    bool keeps_bell = port->poll_fd >= 0;
    atomic_store(&port->brokered.lane->ends[port->brokered.side].is_deaf, !keeps_bell);
    /* First, so that the broker has freed the mailbox by the time that a sender sees it closed. */
    endpoint_announce(&port->brokered, END_CLOSED);
    while (port->active_count)
        port_retire(port, 0);
    loans_reap(&port->brokered);
    if (!keeps_bell)
        close_fd(&port->bell);
    port->is_closed = true;
    endpoint_tidy(&port->brokered);
}

static void close_for_user(struct port *port)
{
    ferry_client *client = port->client;
    if (client->is_forked)
        return;
    client_lock(client);
    port_close(port);
    client_unlock(client);
}

void ferry_sender_close(ferry_sender *sender)
{
    if (sender)
        close_for_user(&sender->port);
}

void ferry_receiver_close(ferry_receiver *receiver)
{
    if (receiver)
        close_for_user(&receiver->port);
}

void port_discard(ferry_client *client, uint32_t handle, uint32_t cell)
{
    struct lane *lane = cells_at(&client->cells, cell);
    if (!lane)
        return;
    atomic_store(&lane->ends[SIDE_SENDER].state, END_DETACHED);
    atomic_store(&lane->ends[SIDE_RECEIVER].state, END_DETACHED);
    kick(client, handle);
}

void ports_destroy(ferry_client *client)
{
    for (struct list *node; (node = list_pop(&client->lenders));) {
        struct endpoint *endpoint = owner_of(node, struct endpoint, lender);
        loans_abandon(endpoint);
        endpoint_tidy(endpoint);
    }
    list_each (node, &client->spare_tickets)
        free(owner_of(node, ferry_ticket, node));
}

/* ---- Opening ---- */

static int request_open(ferry_client *client, const char *channel, struct port_settings settings,
                        int64_t deadline, struct call *call)
{
    *call = (struct call){.request = {.type = REQUEST_OPEN, .open = settings},
                          .tail = channel,
                          .tail_bytes = strlen(channel)};
    return rpc(client, call, deadline);
}

static int check_name(const char *channel, struct channel_name *name)
{
    char reason[NOTICE_BYTES];
    if (channel_name_parse(channel ? channel : "", name, reason, sizeof reason) < 0)
        return fail(-EINVAL, "%s", reason);
    return 0;
}

static int check_options(ferry_client *client, const ferry_channel_options *options,
                         enum channel_kind kind, struct port_settings *settings)
{
    if (options->flags & ~(uint32_t)CHANNEL_FLAGS)
        return fail(-EINVAL, "the channel's flags 0x%x are not all known", options->flags);
    if (options->reserved)
        return fail(-EINVAL,
                    "`reserved` is not 0: zero the channel's options before filling them in");
    if (options->flags & FERRY_ALL_VERSIONS && kind != KIND_TOPIC)
        return fail(-EINVAL, "only a topic has versions: use topic/NAME, or leave that option out");
    if (options->flags & FERRY_LAND && options->flags & (FERRY_LAZY | FERRY_INSPECT))
        return fail(-EINVAL, "a lazy receiver lands nothing: read into tensors on that device");
    if (options->prefetch > FERRY_IN_FLIGHT_MAX)
        return fail(-EINVAL, "a prefetch of %u is past the limit of %d", options->prefetch,
                    FERRY_IN_FLIGHT_MAX);
    int pool = options->flags & FERRY_LAND ? client_pool_on(client, options->device) : POOL_HOST;
    *settings = (struct port_settings){.max_bytes = options->max_bytes,
                                       .max_messages = options->max_messages,
                                       .max_deliveries = options->max_deliveries,
                                       .senders = options->senders,
                                       .retain = options->retain,
                                       .prefetch = options->prefetch,
                                       .flags = options->flags,
                                       .pool = (uint32_t)pool};
    return pool < 0 ? pool : 0;
}

static int port_open(ferry_client *client, const char *channel, const ferry_channel_options *given,
                     enum port_role role, int64_t deadline, struct port **result)
{
    ferry_channel_options options;
    struct channel_name name;
    struct port_settings settings;
    struct call call;
    int code = client_check(client);
    if (code || (code = options_copy_in(&options, sizeof options, given)) ||
        (code = check_name(channel, &name)) ||
        (code = check_options(client, &options, name.kind, &settings)))
        return code;
    settings.role = role;
    if ((code = request_open(client, channel, settings, deadline, &call)))
        return code;

    struct port *port = calloc(1, sizeof *port);
    client_lock(client);
    struct lane *lane = cells_at(&client->cells, call.response.port.cell);
    if (port && lane) {
        port->client = client;
        port->kind = name.kind;
        port->bell = port->poll_fd = -1;
        port->is_on_demand =
            options.flags & FERRY_INSPECT || (name.kind != KIND_MAILBOX && !options.prefetch);
        port->lands = options.flags & FERRY_LAND;
        port->landing = options.device;
        snprintf(port->channel, sizeof port->channel, "%s", channel);
        endpoint_init(&port->brokered, port, lane,
                      role == ROLE_SENDER ? SIDE_SENDER : SIDE_RECEIVER, call.response.port.handle);
        list_init(&port->direct_endpoints);
        list_append(&client->ports, &port->node);
        loans_reap_in_turn(client, 4); /* so that closed ports go, even if nothing is allocated */
        *result = port;
    } else {
        port_discard(client, call.response.port.handle, call.response.port.cell);
        free(port);
        code = fail_out_of_memory();
    }
    client_unlock(client);
    return code;
}

int ferry_sender_open(ferry_client *client, const char *channel,
                      const ferry_channel_options *options, int64_t deadline, ferry_sender **sender)
{
    struct port *port = NULL;
    int code = port_open(client, channel, options, ROLE_SENDER, deadline, &port);
    if (!code)
        *sender = owner_of(port, ferry_sender, port);
    return code;
}

int ferry_receiver_open(ferry_client *client, const char *channel,
                        const ferry_channel_options *options, int64_t deadline,
                        ferry_receiver **receiver)
{
    struct port *port = NULL;
    int code = port_open(client, channel, options, ROLE_RECEIVER, deadline, &port);
    if (!code)
        *receiver = owner_of(port, ferry_receiver, port);
    return code;
}

static int drop_messages(ferry_client *client, const char *channel, enum port_role role,
                         int64_t deadline, uint64_t *dropped)
{
    struct channel_name name;
    struct call call;
    int code = check_name(channel, &name);
    if (!code)
        code = request_open(client, channel, (struct port_settings){.role = role}, deadline, &call);
    if (!code && dropped)
        *dropped = call.response.port.value;
    return code;
}

int ferry_purge(ferry_client *client, const char *channel, int64_t deadline, uint64_t *dropped)
{
    return drop_messages(client, channel, ROLE_PURGE, deadline, dropped);
}

int ferry_delete(ferry_client *client, const char *channel, int64_t deadline, uint64_t *dropped)
{
    return drop_messages(client, channel, ROLE_DELETE, deadline, dropped);
}
