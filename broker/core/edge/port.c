/* broker/core/edge/port.c: a port's opening, its link, the polling of its lane, and its end. */
#include "broker/core/edge/port.h"

#include "broker/core/edge/direct.h"
#include "broker/core/report.h"

#define IDLE_POLLS_BEFORE_COOLING 512
#define REOPEN_INTERVAL (250 * MILLISECONDS)

static const struct party_events events;

static struct core *core_of(const struct port *port)
{
    return port->space->core;
}

static struct lane_end *client_end(struct port *port)
{
    return &port->lane->ends[port_side(port)];
}

static struct lane_end *broker_end(struct port *port)
{
    return &port->lane->ends[!port_side(port)];
}

/* ---- Telling the client ---- */

static int bell_make(struct port *port)
{
    struct core *core = core_of(port);
    if (port->bell)
        return 0;
    int fd = core->io.bell_open(core->io.context);
    if (fd < 0)
        return fd;
    port->bell = must_allocate(sizeof *port->bell);
    *port->bell = (struct bell){fd, 1};
    return 0;
}

static const char no_descriptors[] =
    "the broker is out of file descriptors: raise its limit (ulimit -n, LimitNOFILE)";

void bell_drop(struct core *core, struct bell *bell)
{
    if (!bell || --bell->references)
        return;
    core->io.bell_close(core->io.context, bell->fd);
    free(bell);
}

void port_lend_bell(struct port *port, const struct request *request)
{
    int code = bell_make(port);
    if (code)
        client_refuse(port->client, request, code, no_descriptors);
    else
        client_respond(port->client, (struct response){.id = request->id, .type = REQUEST_BELL},
                       NULL, 0, port->bell->fd);
}

void port_wake(struct port *port)
{
    if (port->lane)
        list_append(&core_of(port)->waking_ports, &port->waking);
}

void ports_wake(struct core *core)
{
    for (struct list *node; (node = list_pop(&core->waking_ports));) {
        struct port *port = owner_of(node, struct port, waking);
        if (port->bell && lane_must_wake(client_end(port), &port->rung))
            core->io.bell_ring(core->io.context, port->bell->fd);
    }
}

void port_holdup(struct port *port, int code, const char *text)
{
    if (port->lane)
        notice_write(&port->lane->holdup, code, text);
}

/* ---- Ending ---- */

static void send_close(struct port *port)
{
    port->has_sent_close = true;
    party_send(&port->party, (struct op){.type = OP_CLOSE, .status.flag = port->is_crash}, NULL);
}

static void port_close(struct port *port, bool is_crash)
{
    if (port->is_closed)
        return;
    port->is_closed = true;
    port->is_crash = is_crash;
    if (!port_is_sender(port)) {
        send_close(port); /* first, or what it gives back would be handed to it again */
        inbound_close(port);
    }
    port_touch(port);
}

void port_fault(struct port *port, int code, bool is_final, const char *text)
{
    if (!port->lane || port->is_failed)
        return;
    notice_write(&port->lane->fault, code, text);
    port_wake(port);
    if (is_final) {
        port->is_failed = true;
        atomic_store(&port->lane->is_failed, 1);
        port_close(port, false);
    }
}

static void port_detach(struct port *port, bool is_crash)
{
    port_close(port, is_crash);
    if (port->lane) {
        direct_end_all(port, is_crash ? END_DEAD : END_DETACHED);
        outbound_detach(port);
        inbound_detach(port);
        client_remove_handle(port->client, &port->handle);
        report_retire_port(port);
        cell_give(port->space, port->cell);
    }
    bell_drop(core_of(port), port->bell);
    list_remove(&port->hot);
    list_remove(&port->waking);
    list_remove(&port->node);
    port->bell = NULL;
    port->lane = NULL;
    port->client = NULL;
    port_touch(port);
}

static void port_tend(struct task *task)
{
    struct port *port = owner_of(task, struct port, tend);
    if (port->lane)
        inbound_advance(port);
    /* What still waits for a GPU has room at the home, which closing would take back. */
    if (port->is_closed && !port->has_sent_close && list_is_empty(&port->unready))
        send_close(port);
    if (port->client)
        return;
    if (list_is_empty(&port->at_home)) {
        party_send(&port->party, (struct op){.type = OP_GONE}, NULL);
        party_leave(&port->party);
        inbound_unlinked(port); /* the rest of a version's parts will not come */
    }
    list_remove(&port->join.node);
    list_remove(&port->rejoin.node);
    if (port->cargo_count)
        return;
    list_remove(&port->tend.node);
    free(port->obstacle);
    free(port);
}

void port_touch(struct port *port)
{
    task_schedule(&core_of(port)->agenda.soon, &port->tend, port_tend);
}

/* ---- Polling ---- */

static bool port_poll(struct port *port)
{
    if (port->client->is_expelled)
        return false;
    /* Read first, so that all that the client did before it closed is seen below. */
    uint32_t state = atomic_load(&client_end(port)->state);
    bool has_news = outbound_poll(port);
    has_news |= inbound_poll(port);
    if (state != END_OPEN && !port->is_closed) {
        has_news = true;
        direct_end_all(port, END_CLOSED);
        port_close(port, false);
    }
    /* Its messages may wait for long, and any number of closed ports with them. */
    if (state == END_CLOSED && port->bell && port->bell->references == 1 &&
        atomic_load(&client_end(port)->is_deaf)) {
        bell_drop(core_of(port), port->bell);
        port->bell = NULL;
    }
    if (state >= END_DETACHED) {
        has_news = true;
        port_detach(port, false);
    }
    return has_news;
}

static void port_heat(struct handle *handle)
{
    struct port *port = handle->port;
    if (!port->was_opened)
        return;
    atomic_store_explicit(&broker_end(port)->asleep, 0, memory_order_relaxed);
    port->idle_polls = 0;
    list_append(&core_of(port)->hot_ports, &port->hot);
}

static bool port_cool(struct port *port)
{
    lane_will_sleep(broker_end(port), &port->sleeps);
    list_remove(&port->hot);
    /* News may have come just before the client could see the flag. It stays set, since this poll
     * reads all such news, and the client kicks for any other. */
    return port_poll(port);
}

bool ports_poll(struct core *core)
{
    bool has_news = false;
    list_each (node, &core->hot_ports) {
        struct port *port = owner_of(node, struct port, hot);
        if (port_poll(port)) {
            has_news = true;
            port->idle_polls = 0;
        } else if (++port->idle_polls > IDLE_POLLS_BEFORE_COOLING) {
            has_news |= port_cool(port);
        }
    }
    return has_news;
}

bool ports_cool(struct core *core)
{
    bool has_news = false;
    list_each (node, &core->hot_ports)
        has_news |= port_cool(owner_of(node, struct port, hot));
    return has_news;
}

void port_abandon(struct port *port)
{
    if (port->lane)
        port_poll(port);
    if (port->client)
        port_detach(port, !port->is_closed);
}

/* ---- The link ---- */

struct port *port_find(struct core *core, uint64_t party_id)
{
    struct party *party = party_find(core, party_id);
    struct port *port =
        party && party->events == &events ? owner_of(party, struct port, party) : NULL;
    return port && !port->is_closed ? port : NULL;
}

static void port_join(struct task *task)
{
    struct port *port = owner_of(task, struct port, join);
    if (!port->is_closed)
        party_join(&port->party, link_named(core_of(port), port->home), &events);
}

static void port_rejoin(struct alarm *alarm)
{
    port_join(&owner_of(alarm, struct port, rejoin)->join);
}

static void opening_failed(struct port *port, int code, const char *reason)
{
    pending_refuse(&port->opening, code, reason);
    pending_end(&port->opening);
    port_detach(port, false);
}

static void link_is_up(struct party *party)
{
    struct port *port = owner_of(party, struct port, party);
    if (port->is_closed) {
        party_leave(party);
        return;
    }
    char names[4 * FERRY_NAME_MAX];
    int bytes = snprintf(names, sizeof names, "%s%c%s%c%s (pid %d)%c", port->space->name, 0,
                         port->channel, 0, port->client->name, port->client->pid, 0);
    party_send(party, (struct op){.type = OP_OPEN, .open = {port->settings, port->id}},
               annex_new(names, (size_t)bytes));
}

static void link_is_down(struct party *party, int code, const char *reason)
{
    struct port *port = owner_of(party, struct port, party);
    struct sentence text = sentence("broker %s, the home of %s, cannot be reached: %s", port->home,
                                    port->channel, reason);
    if (port->opening.client && code != -EHOSTDOWN) {
        opening_failed(port, code, text.text);
        return;
    }
    if (port->is_linked) {
        port->is_linked = false;
        uint64_t lost = outbound_unlinked(port);
        inbound_unlinked(port);
        if (lost && port_is_sender(port))
            text = sentence("%.400s; up to %ju messages are lost", text.text, lost);
        else if (port->arriving_count && !port_is_sender(port))
            text = sentence("%.400s; up to %ju messages on their way here may be lost", text.text,
                            port->arriving_count);
        port_fault(port, -EHOSTDOWN, false, text.text);
    }
    port->obstacle = must_resize(port->obstacle, sizeof text);
    *port->obstacle = text;
    if (port->lane && port->was_opened) {
        port_holdup(port, -EHOSTDOWN, text.text);
        atomic_store(&port->lane->is_unlinked, 1);
    }
    port_touch(port);
    port_join(&port->join);
}

static void opened(struct port *port, const struct op *op, const char *reason)
{
    struct core *core = core_of(port);
    int code = op->status.code < 0 && op->status.code > -4096 ? op->status.code : -EPROTO;
    if (op->status.code && port->opening.client) {
        opening_failed(port, code, reason);
    } else if (op->status.code) {
        /* The home may not have noticed yet that our old link, and with it our old self, is gone.
         */
        port_holdup(port, -EHOSTDOWN, reason);
        party_leave(&port->party);
        alarm_set(&core->agenda, &port->rejoin, core_now(core) + REOPEN_INTERVAL, port_rejoin);
    } else if (port->opening.client) {
        client_respond(
            port->client,
            (struct response){.id = port->opening.id,
                              .type = REQUEST_OPEN,
                              .port = {op->status.count, port->handle.number, port->cell}},
            NULL, 0, -1);
        pending_end(&port->opening);
        if (!port->lane)
            port_detach(port, false);
    }
    if (op->status.code || !port->lane)
        return;
    port->was_opened = port->is_linked = true;
    atomic_store(&port->lane->is_unlinked, 0);
    port_holdup(port, 0, "");
    outbound_linked(port);
    port_heat(&port->handle);
    port_touch(port);
}

static void receive(struct party *party, const struct op *op, struct annex *annex)
{
    struct port *port = owner_of(party, struct port, party);
    if (!port->is_linked) {
        if (op->type == OP_OPENED)
            opened(port, op, annex_text(annex));
        return;
    }
    switch (op->type) {
    case OP_DELIVER:
        inbound_deliver(port, &op->message, annex);
        break;
    case OP_EMPTY:
        inbound_answer_ask(port, op->ask.serial);
        break;
    case OP_END:
        port->has_ended = true;
        port_touch(port);
        break;
    case OP_FAULT:
        port_fault(port, op->status.code < 0 ? op->status.code : -EPROTO, op->status.flag,
                   annex_text(annex));
        break;
    case OP_PAIR:
        if (link_is_local(party->link) && !port->is_closed)
            direct_pair(port, port_find(core_of(port), op->pair.owner), op->pair.max_messages,
                        op->pair.max_bytes);
        break;
    default:
        outbound_receive(port, op, annex);
    }
}

static const struct party_events events = {link_is_up, link_is_down, receive};

/* ---- Opening ---- */

static void opening_expired(struct pending *pending)
{
    struct port *port = owner_of(pending, struct port, opening);
    struct sentence silence = sentence("broker %s, the home of %s, has not answered: check that it "
                                       "runs and can be reached",
                                       port->home, port->channel);
    opening_failed(port, -EHOSTDOWN, (port->obstacle ? port->obstacle : &silence)->text);
}

static int port_add_lane(struct port *port, const char **reason)
{
    *reason = NO_LANE_LEFT;
    port->handle = (struct handle){.port = port, .kicked = port_heat};
    if (!client_add_handle(port->client, &port->handle))
        return -EMFILE;
    port->lane = cell_take(port->space, &port->cell);
    if (!port->lane) {
        client_remove_handle(port->client, &port->handle);
        return -EMFILE;
    }
    port->reader.ring = port_is_sender(port) ? &port->lane->forward : &port->lane->back;
    port->writer.ring = port_is_sender(port) ? &port->lane->back : &port->lane->forward;
    /* The other end of a direct lane must be able to ring it. Other ports ask when they sleep. */
    *reason = no_descriptors;
    return port->kind == KIND_MAILBOX ? bell_make(port) : 0;
}

void port_open(struct client *client, const struct request *request, const char *channel)
{
    struct channel_name name;
    struct sentence wrong = {"the options are out of range"};
    const struct port_settings *settings = &request->open;
    if (channel_name_parse(channel, &name, wrong.text, sizeof wrong.text) < 0 ||
        settings->role < ROLE_SENDER || settings->role > ROLE_DELETE ||
        settings->pool >= client->space->pool_count) {
        client_refuse(client, request, -EINVAL, wrong.text);
        return;
    }
    size_t channel_bytes = strlen(name.local) + 1, home_bytes = strlen(name.home) + 1;
    struct port *port = must_allocate(sizeof *port + channel_bytes + home_bytes);
    port->space = client->space;
    port->client = client;
    port->settings = *settings;
    port->kind = name.kind;
    port->channel = memcpy(port + 1, name.local, channel_bytes);
    port->home = memcpy(port->channel + channel_bytes, name.home, home_bytes);
    port->id = ++core_of(port)->last_id;
    list_init(&port->unready);
    list_init(&port->at_home);
    list_init(&port->arriving);
    list_init(&port->published);
    list_init(&port->direct_ends);
    list_append(&client->ports, &port->node);
    pending_begin(&port->opening, client, request, opening_expired);

    const char *reason = NULL;
    int code = settings->role <= ROLE_RECEIVER ? port_add_lane(port, &reason) : 0;
    if (code)
        opening_failed(port, code, reason);
    else /* after every close that came before, so that a mailbox can change hands at once */
        task_schedule(&core_of(port)->agenda.settled, &port->join, port_join);
}
