/* client/core/receive.c: takes the next message from whichever lane has one. */
#include "client/core/port.h"
#include "client/gpu/gpu.h"

static struct endpoint *lane_at(struct port *port, size_t index)
{
    return index < port->active_count ? port->active[index] : &port->brokered;
}

/* A sender that has only closed may still have a GPU send to make ready. */
static bool is_drained(const struct endpoint *endpoint)
{
    uint32_t state = peer_end(endpoint)->state;
    return state == END_CLOSED ? !ring_is_announced(&endpoint->reader)
                               : state != END_OPEN && !ring_has_next(&endpoint->reader);
}

static void retire(struct port *port, size_t index)
{
    client_lock(port->client);
    port_retire(port, index);
    client_unlock(port->client);
}

/* Lanes take turns, so that no sender can starve another. Leaves `turn` at the one it returns. */
static struct endpoint *next_with_message(struct port *port)
{
    for (size_t tried = 0; tried <= port->active_count; port->turn++, tried++) {
        if (port->turn > port->active_count)
            port->turn = 0;
        struct endpoint *endpoint = lane_at(port, port->turn);
        if (ring_has_next(&endpoint->reader))
            return endpoint;
        if (endpoint->is_direct && is_drained(endpoint)) {
            retire(port, port->turn);
            port->turn = tried = SIZE_MAX; /* the lanes have moved: start again */
        }
    }
    port->turn = 0; /* so that senders who come one after another are heard in that order */
    return NULL;
}

static void set_ask(struct port *port, uint64_t count)
{
    if (!port->is_on_demand || port->asked == port->brokered.reader.taken + count)
        return;
    port->asked = port->brokered.reader.taken + count;
    client_lock(port->client);
    atomic_store(&port->brokered.lane->asked, port->asked);
    if (count)
        atomic_store(&port->brokered.lane->ask_serial, ++port->ask_serial);
    endpoint_wake(&port->brokered);
    client_unlock(port->client);
}

static int attach_new_lanes(struct port *port, int64_t deadline)
{
    int code = 0;
    while (!code && port_has_new_lanes(port))
        code = port_attach(port, deadline);
    return code;
}

bool recv_is_ready(struct port *port)
{
    if (port_has_fault(port) || port->unfinished || port->brokered.lane->is_ended ||
        attach_new_lanes(port, FERRY_NOW) || next_with_message(port))
        return true;
    set_ask(port, 1);
    return false;
}

void recv_give_up(struct port *port)
{
    set_ask(port, 0);
}

bool recv_is_answered(struct port *port)
{
    struct lane *lane = port->brokered.lane;
    return !port->is_on_demand || lane->is_unlinked || lane->refused == port->ask_serial;
}

static void note_latency(struct port *port, int64_t sent_at)
{
    int64_t now = clock_now();
    if (sent_at <= 0 || sent_at >= now)
        return;
    int bucket = 63 - __builtin_clzll((uint64_t)(now - sent_at));
    atomic_fetch_add_explicit(
        &port->brokered.lane->latency[bucket < LATENCY_BUCKETS ? bucket : LATENCY_BUCKETS - 1], 1,
        memory_order_relaxed);
}

/* Leaves the message in `unfinished`, unless it turns out to be void. */
static int take(struct port *port, struct endpoint *endpoint)
{
    struct slot_body body;
    uint64_t token;
    client_lock(port->client);
    int code = ring_take(&endpoint->reader, &body, &token);
    if (code == -EPROTO) {
        code = fail(code, "a lane of %s has been overwritten, and its messages are lost",
                    port->channel);
        if (endpoint->is_direct)
            port_retire(port, port->turn);
    } else if (code) {
        endpoint_judge(endpoint, token, OUTCOME_LOST | VERDICT_RELEASED);
        code = 0;
    } else {
        if (endpoint->is_direct)
            body.flags &= SLOT_REQUEST | SLOT_GIFT;
        if (!(port->unfinished = message_received(endpoint, &body, token))) {
            endpoint_judge(endpoint, token, OUTCOME_REQUEUED | VERDICT_RELEASED);
            code = fail_out_of_memory();
        }
        /* In a mailbox, taking a message is what makes room for the next. */
        atomic_thread_fence(memory_order_seq_cst);
        if (endpoint->is_direct ? endpoint->lane->want_serial : port->kind == KIND_MAILBOX)
            endpoint_wake(endpoint);
        if (body.sent_at)
            note_latency(port, body.sent_at);
    }
    client_unlock(port->client);
    port->turn++;
    return code;
}

/* The source is complete and the target new, so the copy need wait for none of the caller's work.
 */
static int land(struct port *port, ferry_message *message, int64_t deadline)
{
    ferry_device gpu = port->landing;
    if (gpu == FERRY_HOST && message->gpus)
        gpu = FERRY_CUDA(__builtin_ctzll(message->gpus));
    void *stream = NULL;
    int code = gpu == FERRY_HOST ? 0 : gpu_own_stream(port->client, gpu, &stream);
    if (!code)
        code = ferry_land(message, port->landing, stream, deadline);
    return code || !message->work ? code : ferry_synchronize(message, deadline);
}

static int finish(struct port *port, int64_t deadline, ferry_message **result)
{
    ferry_message *message = port->unfinished;
    int code = message_load(message, deadline);
    if (!code && port->lands)
        code = land(port, message, deadline);
    if (code == -ETIMEDOUT || code == -EINTR)
        return code;
    port->unfinished = NULL;
    if (!code) {
        *result = message;
        return 0;
    }
    client_lock(port->client);
    message_settle(message, OUTCOME_REQUEUED);
    client_unlock(port->client);
    ferry_release(message, NULL);
    return code;
}

int ferry_recv(ferry_receiver *receiver, int64_t deadline, ferry_message **message)
{
    struct port *port = &receiver->port;
    for (struct patience patience = {.deadline = deadline};;) {
        /* Read first: the broker announces the end after everything else. */
        bool is_ended = port->brokered.lane->is_ended;
        int code = port_has_fault(port) ? port_take_fault(port) : 0;
        if (code)
            return code;
        if (port->unfinished)
            return finish(port, deadline, message);
        /* The wait has tried too, and a stopped broker must not get a second grace. */
        if (patience.grace && port_has_new_lanes(port) && clock_now() >= patience.grace &&
            clock_now() >= deadline)
            return port_timed_out(port,
                                  "the broker has not answered: is it stopped or overloaded?");
        if ((code = attach_new_lanes(port, deadline)))
            return code;

        struct endpoint *endpoint = next_with_message(port);
        if (endpoint && !(code = take(port, endpoint)) && port->unfinished)
            return finish(port, deadline, message);
        if (!endpoint && is_ended)
            return fail(-ENODATA, "%s has ended", port->channel);
        if (!endpoint)
            code = wait_with_grace(port, FERRY_WAIT_RECV, WAIT_RECV_ANSWER, &patience);
        if (!code)
            continue;
        if (code == -ETIMEDOUT)
            code = port_timed_out(port, "no message has come");
        /* One who only tries will be back. Any other leaves the next message to those who wait.
         * A topic has no line to keep a place in, and the version set aside would grow stale. */
        if (!patience.only_tries || (port->kind == KIND_TOPIC && !port->armed_in))
            recv_give_up(port);
        return code;
    }
}
