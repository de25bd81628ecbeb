/* client/core/wait.c: every wait on a lane. Spin briefly; then arm, check once more, and sleep. */
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "client/core/port.h"

#define SPIN_NS_LEAST 500
#define SLEEPS_BETWEEN_TRIALS 64 /* of the longest spin, once spinning has stopped paying */
#define FEW_ITEMS 8

static _Atomic uint64_t last_round;

static ferry_client *client_of(const ferry_wait_item *item)
{
    switch ((int)item->kind) {
    case FERRY_WAIT_RECLAIM:
        return ((ferry_message *)item->handle)->client;
    case FERRY_WAIT_REPLY:
    case FERRY_WAIT_READERS:
        return ((ferry_ticket *)item->handle)->endpoint->port->client;
    default:
        return ((struct port *)item->handle)->client;
    }
}

/* Locked. The port whose bell will ring for it; NULL for a draft whose loans have all ended. */
static struct port *port_of(const ferry_wait_item *item)
{
    switch ((int)item->kind) {
    case FERRY_WAIT_RECLAIM: {
        struct list *loans = &((ferry_message *)item->handle)->loans;
        return list_is_empty(loans) ? NULL
                                    : owner_of(loans->next, ferry_ticket, node)->endpoint->port;
    }
    case FERRY_WAIT_REPLY:
    case FERRY_WAIT_READERS:
        return ((ferry_ticket *)item->handle)->endpoint->port;
    default:
        return item->handle;
    }
}

static bool is_ready(const ferry_wait_item *item)
{
    switch ((int)item->kind) {
    case FERRY_WAIT_RECV:
        return recv_is_ready(item->handle);
    case WAIT_RECV_ANSWER:
        return recv_is_ready(item->handle) || recv_is_answered(item->handle);
    case FERRY_WAIT_SEND:
        return send_is_ready(item->handle);
    case WAIT_SEND_ANSWER:
        return send_is_ready(item->handle) || send_is_answered(item->handle);
    case FERRY_WAIT_FLUSH:
        return flush_is_ready(item->handle);
    case WAIT_FINISH:
        return finish_is_ready(item->handle);
    case FERRY_WAIT_RECLAIM:
        return reclaim_is_ready(item->handle);
    case FERRY_WAIT_REPLY:
        return reply_is_ready(item->handle);
    default:
        return readers_are_ready(item->handle, item->count);
    }
}

static int count_ready(ferry_wait_item *items, size_t count)
{
    int ready = 0;
    for (size_t i = 0; i < count; i++)
        ready += items[i].ready = is_ready(&items[i]);
    return ready;
}

/* ---- Spinning ---- */

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* If the answer must come through the broker, the broker may be waiting for this very core. */
static int spin_politely(ferry_wait_item *items, size_t count, int64_t budget, int64_t deadline)
{
    int ready = 0;
    int64_t now = clock_now(), until = deadline - now < budget ? deadline : now + budget;
    while (!ready && yield_until(&now, until))
        ready = count_ready(items, count);
    return ready;
}

static int spin_busily(ferry_wait_item *items, size_t count, int64_t budget, int64_t deadline)
{
    for (int64_t start = 0, now = 0; now - start < budget && now < deadline;) {
        for (int i = 0; i < (count > 1 ? 1 : 32); i++) {
            relax();
            int ready = count_ready(items, count);
            if (ready)
                return ready;
        }
        now = clock_now();
        start = start ? start : now;
    }
    return 0;
}

/* The first item's port remembers whether spinning has paid. */
static int spin(ferry_wait_item *items, size_t count, int64_t deadline)
{
    ferry_client *client = client_of(items);
    if (client->spin_ns)
        return client->spin_ns < 0 ? 0 : spin_busily(items, count, client->spin_ns, deadline);
    if (items->kind == FERRY_WAIT_RECLAIM)
        return spin_politely(items, count, SPIN_NS_MOST, deadline);

    struct port *port = port_of(items);
    int64_t usual = port->spin_ns ? port->spin_ns : SPIN_NS_MOST;
    int64_t budget = port->sleep_count % SLEEPS_BETWEEN_TRIALS ? usual : SPIN_NS_MOST;
    int ready = (port->active_count ? spin_busily : spin_politely)(items, count, budget, deadline);
    port->spin_ns = ready ? SPIN_NS_MOST : usual / 2 < SPIN_NS_LEAST ? SPIN_NS_LEAST : usual / 2;
    port->sleep_count += !ready;
    return ready;
}

/* ---- Sleeping ---- */

/* The ports that one wait has armed. It pins them, since a closed one goes with its last loan. */
struct round {
    uint64_t number;
    bool is_for_poll;
    struct port **ports;
    size_t count, capacity;
    struct port *few[FEW_ITEMS];
};

static void round_begin(struct round *round, bool is_for_poll)
{
    round->number = ++last_round;
    round->is_for_poll = is_for_poll;
    round->ports = round->few;
    round->count = 0;
    round->capacity = FEW_ITEMS;
}

static bool round_has_room(struct round *round)
{
    if (round->count < round->capacity)
        return true;
    bool is_few = round->ports == round->few;
    struct port **ports =
        realloc(is_few ? NULL : round->ports, 2 * round->capacity * sizeof(struct port *));
    if (!ports)
        return false;
    if (is_few)
        memcpy(ports, round->few, sizeof round->few);
    round->ports = ports;
    round->capacity *= 2;
    return true;
}

/* Locked. */
static void set_asleep(struct port *port, bool is_asleep)
{
    struct endpoint *endpoint = &port->brokered;
    for (struct list *node = port->direct_endpoints.next;; node = node->next) {
        struct lane_end *end = &endpoint->lane->ends[endpoint->side];
        if (is_asleep)
            lane_will_sleep(end, &endpoint->sleeps);
        else
            atomic_store_explicit(&end->asleep, 0, memory_order_relaxed);
        if (node == &port->direct_endpoints)
            return;
        endpoint = owner_of(node, struct endpoint, node);
    }
}

static void round_end(struct round *round)
{
    for (size_t i = 0; i < round->count; i++) {
        struct port *port = round->ports[i];
        ferry_client *client = port->client;
        client_lock(client);
        if (!round->is_for_poll) {
            set_asleep(port, false);
            port->armed_in = 0;
        }
        port->pins--;
        endpoint_tidy(&port->brokered);
        client_unlock(client);
    }
    if (round->ports != round->few)
        free(round->ports);
}

static int get_bell(struct port *port, int64_t deadline)
{
    struct call call = {.request = {.type = REQUEST_BELL, .port.handle = port->brokered.handle}};
    atomic_store(&port->brokered.lane->ends[port->brokered.side].is_deaf, 0);
    int code = rpc(port->client, &call, deadline);
    client_lock(port->client);
    port->bell = call.fds[0];
    client_unlock(port->client);
    return code;
}

/* A descriptor for poll must also turn readable when the broker dies. */
static int make_poll_fd(struct port *port)
{
    client_lock(port->client);
    int fd = epoll_create1(EPOLL_CLOEXEC), code = 0;
    if (fd < 0 ||
        epoll_ctl(fd, EPOLL_CTL_ADD, port->bell, &(struct epoll_event){.events = EPOLLIN}) < 0 ||
        epoll_ctl(fd, EPOLL_CTL_ADD, port->client->socket,
                  &(struct epoll_event){.events = EPOLLRDHUP}) < 0) {
        code = -errno;
        ferry_set_error("cannot make a descriptor to poll: %s", strerror(errno));
        close_fd(&fd);
    }
    port->poll_fd = fd;
    client_unlock(port->client);
    return code;
}

/* Returns 1 if the item must be checked again before a sleep, 0 if not, or an error. */
static int arm(struct round *round, ferry_wait_item *item, int64_t deadline)
{
    ferry_client *client = client_of(item);
    if (!round_has_room(round))
        return fail_out_of_memory();
    client_lock(client);
    struct port *port = port_of(item);
    bool is_armed = port && port->armed_in == round->number;
    if (is_armed) {
        item->fd = port->poll_fd;
    } else if (port) {
        port->pins++;
        round->ports[round->count++] = port;
    }
    client_unlock(client);
    if (is_armed || !port)
        return !port;

    int code = port->bell < 0 ? get_bell(port, deadline) : 0;
    if (!code && round->is_for_poll && port->poll_fd < 0)
        code = make_poll_fd(port);
    if (code)
        return code == -ECONNRESET ? 1 : code;
    /* Now rather than on waking, when a message is waiting. */
    if (round->is_for_poll || port->bell_has_rung)
        eventfd_read(port->bell, &(eventfd_t){0});
    port->bell_has_rung = false;
    client_lock(client);
    port->armed_in = round->number;
    set_asleep(port, true);
    client_unlock(client);
    return 1;
}

/* Returns how many are ready, with all the others armed; or an error. */
static int arm_all(struct round *round, ferry_wait_item *items, size_t count, int64_t deadline)
{
    for (int ready = 0;;) {
        bool must_check = false;
        for (size_t i = 0; i < count; i++) {
            int code = items[i].ready ? 0 : arm(round, &items[i], deadline);
            if (code < 0)
                return code;
            must_check |= code;
        }
        if (!must_check)
            return ready;
        ready = count_ready(items, count);
        if (ready && !round->is_for_poll)
            return ready;
    }
}

/* Returns 0 when it is worth looking again. */
static int sleep_on(struct round *round, int64_t deadline)
{
    struct pollfd few[2 * FEW_ITEMS];
    struct pollfd *fds = round->count <= FEW_ITEMS ? few : malloc(2 * round->count * sizeof *fds);
    if (!fds)
        return fail_out_of_memory();
    /* The bells, and after them the socket of each run of ports that share a client. */
    size_t count = round->count;
    for (size_t i = 0; i < round->count; i++) {
        fds[i] = (struct pollfd){round->ports[i]->bell, POLLIN, 0};
        if (i == 0 || round->ports[i]->client != round->ports[i - 1]->client)
            fds[count++] = (struct pollfd){round->ports[i]->client->socket, POLLRDHUP, 0};
    }
    int code = poll_until(fds, count, deadline);
    for (size_t i = 0, socket = round->count; code > 0 && i < round->count; i++) {
        round->ports[i]->bell_has_rung = fds[i].revents;
        if ((i == 0 || round->ports[i]->client != round->ports[i - 1]->client) &&
            fds[socket++].revents)
            round->ports[i]->client->is_cut_off = true;
    }
    if (fds != few)
        free(fds);
    if (code == -EINTR)
        return round->ports[0]->client->flags & FERRY_INTERRUPTIBLE ? fail_interrupted() : 0;
    return code < 0 ? fail(code, "cannot wait: %s", strerror(-code)) : 0;
}

static int wait_for_any(ferry_wait_item *items, size_t count, int64_t deadline)
{
    int ready = count_ready(items, count);
    if (!ready && deadline > FERRY_NOW)
        ready = spin(items, count, deadline);
    while (!ready) {
        if (deadline <= FERRY_NOW || (deadline != FERRY_FOREVER && clock_now() >= deadline))
            return -ETIMEDOUT;
        struct round round;
        round_begin(&round, false);
        ready = arm_all(&round, items, count, deadline);
        if (!ready)
            ready = sleep_on(&round, deadline);
        round_end(&round);
        if (!ready)
            ready = count_ready(items, count);
    }
    return ready;
}

int wait_for(void *handle, int kind, uint32_t count, int64_t deadline)
{
    ferry_wait_item item = {.handle = handle, .kind = (ferry_wait_kind)kind, .count = count};
    int ready = wait_for_any(&item, 1, deadline);
    return ready < 0 ? ready : 0;
}

int wait_with_grace(struct port *port, int kind, int answer_kind, struct patience *patience)
{
    int64_t deadline = patience->deadline;
    if (!patience->grace && deadline != FERRY_FOREVER) {
        int64_t now = clock_now();
        patience->grace = now + FERRY_GRACE_NS;
        patience->only_tries = deadline <= now;
    }
    int code = wait_for(port, kind, 0, patience->only_tries ? FERRY_NOW : deadline);
    if (code != -ETIMEDOUT || patience->grace <= deadline ||
        (code = wait_for(port, answer_kind, 0, patience->grace)))
        return code;
    return wait_for(port, kind, 0, FERRY_NOW);
}

static int check_items(const ferry_wait_item *items, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const ferry_wait_item *item = &items[i];
        if (!item->handle || item->kind < FERRY_WAIT_RECV || item->kind > FERRY_WAIT_FLUSH ||
            (item->kind == FERRY_WAIT_RECLAIM && !((ferry_message *)item->handle)->is_draft))
            return fail(-EINVAL, "item %zu needs a ferry_wait_kind and a handle of that kind", i);
    }
    return count && count <= INT32_MAX ? 0 : fail(-EINVAL, "there is nothing to wait for");
}

int ferry_wait(ferry_wait_item *items, size_t count, int64_t deadline)
{
    int code = check_items(items, count);
    if (!code)
        code = wait_for_any(items, count, deadline);
    return code == -ETIMEDOUT ? fail(code, "none of the %zu items is ready", count) : code;
}

int ferry_arm(ferry_wait_item *items, size_t count)
{
    int code = check_items(items, count);
    if (code)
        return code;
    for (size_t i = 0; i < count; i++)
        items[i].fd = -1;
    if (count_ready(items, count) == (int)count)
        return (int)count;
    struct round round;
    round_begin(&round, true);
    code = arm_all(&round, items, count, FERRY_NOW);
    round_end(&round);
    return code;
}

void ferry_disarm(const ferry_wait_item *items, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct port *port = items[i].handle;
        if (port && items[i].kind == FERRY_WAIT_RECV && !client_is_lost(port->client))
            recv_give_up(port);
        if (port && items[i].kind == FERRY_WAIT_SEND && !client_is_lost(port->client))
            send_give_up(port);
    }
}
