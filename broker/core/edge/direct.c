/* broker/core/edge/direct.c: sets direct lanes up, and cleans up after either end. */
#include "broker/core/edge/direct.h"

#include "broker/core/home/channel.h"

struct hold {
    struct list node;
    struct ring *ring;
    uint64_t token;
    struct block *block;
};

static enum lane_side side_of(const struct direct_end *end)
{
    return end == &end->direct->ends[SIDE_SENDER] ? SIDE_SENDER : SIDE_RECEIVER;
}

static struct ring *ring_written_by(struct direct *direct, enum lane_side side)
{
    return side == SIDE_SENDER ? &direct->lane->forward : &direct->lane->back;
}

/* The token of the unreleased message in a slot, or 0. The verdict is read first: a writer that
 * reuses the slot clears the stamp before it. */
static uint64_t loan_in(struct direct *direct, struct ring *ring, uint32_t index)
{
    uint32_t verdict = atomic_load(&ring->slots[index].verdict);
    uint64_t sequence = atomic_load(&ring->slots[index].stamp) >> STAMP_SHIFT;
    uint64_t token = slot_token(sequence, index);
    bool is_over = verdict & VERDICT_RELEASED || lane_has_dropped(direct->lane, ring, token);
    return sequence && !is_over ? token : 0;
}

static uint32_t slots_used(struct ring *ring)
{
    return (uint32_t)least(atomic_load(&ring->slots_used), RING_SLOTS);
}

/* ---- Holds ---- */

static void review_holds(struct direct *direct, bool is_ending)
{
    list_each (node, &direct->holds) {
        struct hold *hold = owner_of(node, struct hold, node);
        if (is_ending || loan_in(direct, hold->ring, token_slot(hold->token)) != hold->token) {
            list_remove(node);
            block_drop(hold->block);
            free(hold);
        }
    }
    if (list_is_empty(&direct->holds))
        atomic_store(&direct->lane->watched, 0);
}

struct loan {
    struct direct *direct;
    struct ring *ring;
    uint64_t token;
};

static void hold_block(struct block *block, void *context)
{
    struct loan *loan = context;
    struct hold *hold = must_allocate(sizeof *hold);
    *hold = (struct hold){.ring = loan->ring, .token = loan->token, .block = block};
    block->references++;
    list_append(&loan->direct->holds, &hold->node);
}

static void protect(struct direct_end *end, bool is_leaving)
{
    struct direct *direct = end->direct;
    struct ring *ring = ring_written_by(direct, side_of(end));
    /* Only requests are replied to, and reading an unused ring would give it memory. */
    if (side_of(end) == SIDE_RECEIVER && !atomic_load(&direct->lane->has_requests))
        return;
    /* A writer that died may have stamped a slot and not yet counted it. */
    uint64_t last = is_leaving ? UINT64_MAX : atomic_load(&ring->sent);
    if (last == end->protected_up_to)
        return;
    for (uint32_t index = 0, used = slots_used(ring); index < used; index++) {
        struct loan loan = {direct, ring, loan_in(direct, ring, index)};
        uint64_t sequence = token_sequence(loan.token);
        if (sequence <= end->protected_up_to || sequence > last)
            continue;
        /* If it has been released meanwhile this is rubbish, and the review drops its holds. */
        struct slot_body body = ring->slots[index].body;
        client_visit_blocks(end->port->client, body.skeleton, body.skeleton_bytes, hold_block,
                            &loan);
    }
    end->protected_up_to = last;
    if (!list_is_empty(&direct->holds))
        atomic_store(&direct->lane->watched, 1);
    review_holds(direct, false);
}

void direct_protect_loans(struct client *client)
{
    list_each (node, &client->direct_ends)
        protect(owner_of(node, struct direct_end, in_client), false);
}

uint64_t direct_depth(struct port *owner)
{
    uint64_t depth = 0;
    if (!owner)
        return 0;
    list_each (node, &owner->direct_ends) {
        struct ring *ring = &owner_of(node, struct direct_end, in_port)->direct->lane->forward;
        depth += least(excess(ring->sent, ring->taken), RING_SLOTS);
    }
    return depth;
}

uint64_t direct_held_bytes(struct client *client)
{
    uint64_t bytes = 0;
    list_each (node, &client->direct_ends) {
        struct direct_end *end = owner_of(node, struct direct_end, in_client);
        struct ring *ring = &end->direct->lane->forward;
        for (uint32_t index = 0, used = slots_used(ring);
             side_of(end) == SIDE_RECEIVER && index < used; index++)
            if (loan_in(end->direct, ring, index))
                bytes += least(ring->slots[index].body.bytes, POOL_BYTES_MAX);
    }
    return bytes;
}

/* ---- Ends ---- */

static void end_leave(struct direct_end *end)
{
    struct direct *direct = end->direct;
    struct client *client = end->port->client;
    struct ring *forward = &direct->lane->forward;
    protect(end, true);
    if (side_of(end) == SIDE_SENDER) {
        client->sent_messages += forward->sent;
        client->sent_bytes += forward->sent_bytes;
    } else {
        client->received_messages += forward->taken;
        client->received_bytes += forward->taken_bytes;
        struct channel *channel = channel_find(direct->space, direct->channel);
        if (channel) {
            channel->messages_total += forward->sent;
            channel->bytes_total += forward->sent_bytes;
            channel_count_lost(channel, least(excess(forward->sent, forward->taken), RING_SLOTS));
        }
    }
    client_remove_handle(client, &end->handle);
    list_remove(&end->in_port);
    list_remove(&end->in_client);
    bell_drop(direct->space->core, end->bell);
    end->bell = NULL;
    end->port = NULL;
}

static void end_reach(struct direct_end *end, enum end_state state)
{
    struct direct *direct = end->direct;
    struct core *core = direct->space->core;
    struct direct_end *other = &direct->ends[!side_of(end)];
    _Atomic uint32_t *shared = &direct->lane->ends[side_of(end)].state;
    for (uint32_t was = atomic_load(shared);
         was < state && !atomic_compare_exchange_strong(shared, &was, state);)
        continue;
    /* Always, since an end may have died between changing the lane and ringing. */
    if (other->bell && lane_must_wake(&direct->lane->ends[side_of(other)], &other->rung))
        core->io.bell_ring(core->io.context, other->bell->fd);
    if (state >= END_DETACHED)
        end_leave(end);

    bool is_deserted = !end->port && !other->port;
    review_holds(direct, is_deserted);
    if (is_deserted) {
        cell_give(direct->space, direct->cell);
        free(direct);
    }
}

static void end_kicked(struct handle *handle)
{
    struct direct_end *end = owner_of(handle, struct direct_end, handle);
    struct lane_end *shared = &end->direct->lane->ends[side_of(end)];
    if (atomic_load(&shared->state) >= END_DETACHED && atomic_load(&shared->seal) == END_SEAL)
        end_reach(end, END_DETACHED);
    else
        review_holds(end->direct, false);
}

void direct_end_all(struct port *port, enum end_state state)
{
    list_each (node, &port->direct_ends)
        end_reach(owner_of(node, struct direct_end, in_port), state);
}

/* ---- Setting up ---- */

static struct direct *direct_new(struct port *ports[2])
{
    size_t name_bytes = strlen(ports[0]->channel) + 1;
    struct direct *direct = must_allocate(sizeof *direct + name_bytes);
    memcpy(direct->channel, ports[0]->channel, name_bytes);
    direct->space = ports[0]->space;
    list_init(&direct->holds);
    int handles = 0;
    while (handles < 2 && client_add_handle(ports[handles]->client, &direct->ends[handles].handle))
        handles++;
    if (handles == 2 && (direct->lane = cell_take(direct->space, &direct->cell)))
        return direct;
    while (handles--)
        client_remove_handle(ports[handles]->client, &direct->ends[handles].handle);
    free(direct);
    return NULL;
}

void direct_pair(struct port *sender, struct port *owner, uint32_t max_messages, uint64_t max_bytes)
{
    if (!owner)
        return;
    struct port *ports[2] = {[SIDE_SENDER] = sender, [SIDE_RECEIVER] = owner};
    struct direct *direct =
        list_is_empty(&sender->direct_ends)
            ? NULL
            : owner_of(sender->direct_ends.previous, struct direct_end, in_port)->direct;
    bool is_new = !direct || direct->ends[SIDE_RECEIVER].port != owner;
    if (is_new && !(direct = direct_new(ports))) {
        port_fault(sender, -EMFILE, true, NO_LANE_LEFT);
        return;
    }
    atomic_store(&direct->lane->max_messages, max_messages);
    atomic_store(&direct->lane->max_bytes, max_bytes);
    for (enum lane_side side = SIDE_SENDER; is_new && side <= SIDE_RECEIVER; side++) {
        struct direct_end *end = &direct->ends[side];
        struct port *port = ports[side];
        end->direct = direct;
        end->port = port;
        end->handle.kicked = end_kicked;
        end->bell = port->bell;
        end->bell->references++;
        end->serial = ++port->roster;
        list_append(&port->direct_ends, &end->in_port);
        list_append(&port->client->direct_ends, &end->in_client);
        atomic_store(&port->lane->roster, port->roster);
    }
    port_wake(sender);
    port_wake(owner);
}

void direct_attach(struct port *port, const struct request *request)
{
    struct direct_end *next = NULL;
    for (struct list *node = port->direct_ends.previous;
         node != &port->direct_ends &&
         owner_of(node, struct direct_end, in_port)->serial > request->port.token;
         node = node->previous)
        next = owner_of(node, struct direct_end, in_port);
    if (!next) {
        client_refuse(port->client, request, -ENOENT, "no further lane");
        return;
    }
    struct direct_end *other = &next->direct->ends[!side_of(next)];
    struct sentence label =
        other->port ? sentence("%s (pid %d)", other->port->client->name, other->port->client->pid)
                    : sentence("a client");
    client_respond(
        port->client,
        (struct response){.id = request->id,
                          .type = REQUEST_ATTACH,
                          .port = {next->serial, next->handle.number, next->direct->cell}},
        label.text, strlen(label.text) + 1, other->bell ? other->bell->fd : -1);
}
