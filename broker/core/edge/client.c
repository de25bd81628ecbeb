/* broker/core/edge/client.c: a client's arrival, its requests, its blocks and its end. */
#include "broker/core/edge/client.h"

#include "broker/core/edge/direct.h"
#include "broker/core/edge/fetch.h"
#include "broker/core/edge/port.h"
#include "broker/core/query.h"
#include "broker/core/report.h"
#include "common/skeleton.h"

#define PENDING_MAX 1024

/* ---- Tables ---- */

static uint32_t table_count(const struct table *table)
{
    return table->used - table->spare_count;
}

static uint32_t table_add(struct table *table, void *item)
{
    if (!table->spare_count && table->used == table->capacity) {
        table->capacity = table->capacity ? 2 * table->capacity : 8;
        table->items = must_resize(table->items, table->capacity * sizeof(void *));
        table->spare = must_resize(table->spare, table->capacity * sizeof *table->spare);
    }
    uint32_t number = table->spare_count ? table->spare[--table->spare_count] : table->used++;
    table->items[number] = item;
    return number;
}

static void *table_get(const struct table *table, uint32_t number)
{
    return number < table->used ? table->items[number] : NULL;
}

static void table_remove(struct table *table, uint32_t number)
{
    table->items[number] = NULL;
    table->spare[table->spare_count++] = number;
}

bool client_add_handle(struct client *client, struct handle *handle)
{
    if (table_count(&client->handles) == CLIENT_LANES_MAX)
        return false;
    handle->number = table_add(&client->handles, handle);
    return true;
}

void client_remove_handle(struct client *client, struct handle *handle)
{
    table_remove(&client->handles, handle->number);
}

/* ---- Blocks ---- */

static void free_if_forgotten(struct client *client)
{
    if (client->page || table_count(&client->blocks))
        return;
    list_remove(&client->node);
    free(client->blocks.items);
    free(client->blocks.spare);
    free(client->handles.items);
    free(client->handles.spare);
    free(client->returned);
    free(client);
}

void client_add_block(struct client *client, struct block *block)
{
    block->client = client;
    block->number = table_add(&client->blocks, block);
    client->allocated_bytes[block->pool->index] += block->range->bytes;
    client->extent_count += block->is_extent;
}

void client_remove_block(struct client *client, struct block *block)
{
    table_remove(&client->blocks, block->number);
    client->allocated_bytes[block->pool->index] -= block->range->bytes;
    if (block->is_granted)
        client->given_bytes[block->pool->index] -= block->range->bytes;
    client->extent_count -= block->is_extent;
    free_if_forgotten(client);
}

struct block *client_block(struct client *client, uint32_t number)
{
    return table_get(&client->blocks, number);
}

static void disown(struct block *block)
{
    if (block && block->is_owned) {
        block->is_owned = false;
        block->client->given_bytes[block->pool->index] += block->range->bytes;
        block_drop(block);
    }
}

bool client_visit_blocks(struct client *client, pool_address skeleton, uint32_t skeleton_bytes,
                         void (*visit)(struct block *block, void *context), void *context)
{
    struct skeleton_header header;
    const char *memory = space_memory(client->space, skeleton, skeleton_bytes);
    if (!memory || skeleton_bytes < sizeof header || skeleton_bytes > FERRY_SKELETON_MAX)
        return false;
    memcpy(&header, memory, sizeof header);
    if (!skeleton_header_is_sound(&header, skeleton_bytes) ||
        header.block_count > client->blocks.used)
        return false;

    uint64_t serial = ++client->space->core->last_id;
    bool holds_skeleton = false;
    for (uint32_t i = 0; i < header.block_count; i++) {
        uint32_t number;
        memcpy(&number, memory + header.blocks_offset + i * sizeof number, sizeof number);
        struct block *block = client_block(client, number);
        if (!block || !block->is_granted)
            return false;
        if (block->seen != serial)
            visit(block, context);
        block->seen = serial;
        holds_skeleton |= block_contains(block, skeleton, skeleton_bytes);
    }
    return holds_skeleton;
}

void clients_ask_to_trim(struct space *space)
{
    list_each (node, &space->clients) {
        struct client *client = owner_of(node, struct client, node);
        if (client->page && client->extent_count)
            atomic_fetch_add(&client->page->trim_serial, 1);
    }
}

struct sentence clients_name_holders(struct space *space, unsigned pool)
{
    struct client *allocator = NULL, *reader = NULL;
    uint64_t most_held = 0;
    list_each (node, &space->clients) {
        struct client *client = owner_of(node, struct client, node);
        uint64_t held = client->held_bytes + direct_held_bytes(client);
        if (client->allocated_bytes[pool] > (allocator ? allocator->allocated_bytes[pool] : 0))
            allocator = client;
        if (held > most_held) {
            most_held = held;
            reader = client;
        }
    }
    struct sentence holders = {""};
    if (allocator)
        holders = sentence("; %.60s (pid %d%s) allocated %s", allocator->name, allocator->pid,
                           allocator->connection ? "" : ", gone, for messages that wait",
                           size_text(allocator->allocated_bytes[pool]).text);
    if (reader)
        holders = sentence("%s; %.60s (pid %d) has not released messages of %s", holders.text,
                           reader->name, reader->pid, size_text(most_held).text);
    return holders;
}

/* ---- Responses ---- */

void client_respond(struct client *client, struct response response, const void *tail,
                    size_t tail_bytes, int fd)
{
    if (client->connection)
        client->space->core->io.respond(client->connection, &response, tail, tail_bytes, fd);
}

void client_refuse(struct client *client, const struct request *request, int code,
                   const char *reason)
{
    client_respond(client,
                   (struct response){.id = request->id, .type = request->type, .status = code},
                   reason, strlen(reason) + 1, -1);
}

void client_expel(struct client *client, const char *reason)
{
    if (client->connection && !client->is_expelled)
        client->space->core->io.expel(client->connection, reason);
    client->is_expelled = true;
}

static void pending_ring(struct alarm *alarm)
{
    struct pending *pending = owner_of(alarm, struct pending, alarm);
    pending->expire(pending);
}

void pending_begin(struct pending *pending, struct client *client, const struct request *request,
                   void (*expire)(struct pending *))
{
    struct core *core = client->space->core;
    int64_t now = core_now(core), timeout = request->timeout_ns < 0 ? 0 : request->timeout_ns;
    /* Short of the caller's whole grace, so that our reason reaches it before it gives up. */
    int64_t earliest = now + FERRY_GRACE_NS / 5 * 4;
    *pending =
        (struct pending){.client = client,
                         .id = request->id,
                         .type = request->type,
                         .deadline = timeout > FERRY_FOREVER - now ? FERRY_FOREVER : now + timeout,
                         .expire = expire};
    list_append(&client->pending, &pending->node);
    client->pending_count++;
    alarm_set(&core->agenda, &pending->alarm,
              pending->deadline > earliest ? pending->deadline : earliest, pending_ring);
}

void pending_refuse(struct pending *pending, int code, const char *reason)
{
    client_refuse(pending->client, &(struct request){.id = pending->id, .type = pending->type},
                  code, reason);
}

void pending_end(struct pending *pending)
{
    pending->client->pending_count--;
    pending->client = NULL;
    list_remove(&pending->node);
    list_remove(&pending->alarm.node);
}

/* ---- Allocation ---- */

struct allocation {
    struct pending pending;
    struct claim claim;
};

static void allocation_done(struct claim *claim, int code, const char *reason)
{
    struct allocation *allocation = owner_of(claim, struct allocation, claim);
    struct block *block = claim->parts[0].block;
    if (!code && block->number >= CLIENT_BLOCKS_MAX) {
        block_drop(block);
        code = -EMFILE;
        reason = "this client is at its limit of 262144 blocks: release some messages";
    }
    if (code) {
        pending_refuse(&allocation->pending, code, reason);
    } else {
        block->is_granted = block->is_owned = true;
        client_respond(claim->client,
                       (struct response){.id = allocation->pending.id,
                                         .type = REQUEST_ALLOC,
                                         .alloc = {block_address(block), block->range->bytes,
                                                   block->number, block->is_extent}},
                       NULL, 0, -1);
    }
    pending_end(&allocation->pending);
    free(allocation);
}

static void allocation_expire(struct pending *pending)
{
    struct claim *claim = &owner_of(pending, struct allocation, pending)->claim;
    struct sentence reason = claim_explain(claim);
    claim_cancel(claim);
    allocation_done(claim, -ETIMEDOUT, reason.text);
}

/* The grace is for our own work. Waiting for others ends at the caller's deadline. */
static void allocation_blocked(struct claim *claim)
{
    struct pending *pending = &owner_of(claim, struct allocation, claim)->pending;
    alarm_set(&claim->space->core->agenda, &pending->alarm, pending->deadline, pending_ring);
}

static void allocation_start(struct client *client, const struct request *request)
{
    struct space *space = client->space;
    if (request->alloc.pool >= space->pool_count || !request->alloc.bytes) {
        client_refuse(client, request, -EINVAL, "no such pool, or no bytes");
        return;
    }
    struct allocation *allocation = must_allocate(sizeof *allocation);
    allocation->claim =
        (struct claim){.parts[0] = {request->alloc.pool, request->alloc.bytes, NULL},
                       .client = client,
                       .extent_bytes = request->alloc.extent_bytes,
                       .done = allocation_done,
                       .blocked = allocation_blocked};
    pending_begin(&allocation->pending, client, request, allocation_expire);
    claim_submit(space, &allocation->claim, &space->core->agenda.settled);
}

/* ---- Requests ---- */

static void cancel(struct client *client, uint32_t id)
{
    list_each (node, &client->pending) {
        struct pending *pending = owner_of(node, struct pending, node);
        if (pending->id == id) {
            pending->expire(pending);
            return;
        }
    }
}

static void port_request(struct client *client, const struct request *request, const void *tail,
                         size_t tail_bytes)
{
    struct handle *handle = table_get(&client->handles, request->port.handle);
    struct port *port = handle ? handle->port : NULL;
    if (!port || !port->was_opened)
        client_refuse(client, request, -EBADF, "no such sender or receiver");
    else if (request->type == REQUEST_BELL)
        port_lend_bell(port, request);
    else if (request->type == REQUEST_ATTACH)
        direct_attach(port, request);
    else if (request->type == REQUEST_PARTS)
        inbound_list_parts(port, request);
    else
        fetch_start(port, request, tail, tail_bytes);
}

static void named_request(struct client *client, const struct request *request, const void *tail,
                          size_t tail_bytes)
{
    char name[2 * FERRY_NAME_MAX + 2] = "";
    size_t most = request->type == REQUEST_OPEN ? sizeof name - 1 : FERRY_NAME_MAX;
    size_t bytes = tail_bytes ? strnlen(tail, tail_bytes) : 0;
    if (bytes > most || !text_is_utf8(tail, bytes)) {
        client_refuse(client, request, -EINVAL, "a name must be UTF-8, of at most 255 bytes");
        return;
    }
    if (bytes)
        memcpy(name, tail, bytes);
    if (request->type == REQUEST_OPEN)
        port_open(client, request, name);
    else
        query_start(client, request, name);
}

/* The others are answered at once, and a receive that would end the waiting may need them. */
static bool may_wait(uint32_t type)
{
    return type != REQUEST_BELL && type != REQUEST_ATTACH && type != REQUEST_PARTS;
}

void core_client_request(struct client *client, const struct request *request, const void *tail,
                         size_t tail_bytes)
{
    /* What it did in shared memory before this request must be seen before the request is. */
    core_client_kicked(client);
    if (request->type == REQUEST_CANCEL) {
        cancel(client, request->id);
        return;
    }
    if (client->pending_count >= PENDING_MAX && may_wait(request->type)) {
        client_refuse(client, request, -EAGAIN,
                      "this client is at its limit of 1024 calls that wait for the broker at once");
        return;
    }
    switch (request->type) {
    case REQUEST_ALLOC:
        allocation_start(client, request);
        break;
    case REQUEST_OPEN:
    case REQUEST_STATS:
    case REQUEST_PING:
        named_request(client, request, tail, tail_bytes);
        break;
    case REQUEST_BELL:
    case REQUEST_ATTACH:
    case REQUEST_PARTS:
    case REQUEST_FETCH:
        port_request(client, request, tail, tail_bytes);
        break;
    default:
        client_expel(client, "it sent a request of an unknown type");
    }
}

/* ---- Kicks ---- */

void core_client_kicked(struct client *client)
{
    list_append(&client->space->core->kicked_clients, &client->kicked);
}

static void read_page(struct client *client)
{
    uint32_t number;
    for (struct marks_drain freed = marks_drain(client->page->freed, CLIENT_BLOCKS_MAX);
         marks_next(&freed, &number);) {
        struct block *block = client_block(client, number);
        if (!block || !block->is_owned)
            continue;
        if (client->returned_count == client->returned_capacity) {
            client->returned_capacity = 2 * client->returned_capacity + 8;
            client->returned =
                must_resize(client->returned, client->returned_capacity * sizeof number);
        }
        client->returned[client->returned_count++] = number;
    }
    for (struct marks_drain kicked = marks_drain(client->page->kicked, CLIENT_LANES_MAX);
         marks_next(&kicked, &number);) {
        struct handle *handle = table_get(&client->handles, number);
        if (handle)
            handle->kicked(handle);
    }
}

bool clients_poll(struct core *core)
{
    /* A client publishes a message and then gives back its block. So note the blocks first, then
     * read the lanes, which takes references, and only then let the blocks go. */
    bool has_news = !list_is_empty(&core->kicked_clients);
    list_each (node, &core->kicked_clients)
        if (!owner_of(node, struct client, kicked)->is_expelled)
            read_page(owner_of(node, struct client, kicked));
    has_news |= ports_poll(core);
    for (struct list *node; (node = list_pop(&core->kicked_clients));) {
        struct client *client = owner_of(node, struct client, kicked);
        if (client->returned_count)
            direct_protect_loans(client);
        while (client->returned_count)
            disown(client_block(client, client->returned[--client->returned_count]));
    }
    return has_news;
}

/* ---- Coming and going ---- */

struct client *core_client_attach(struct space *space, void *connection, const char *name, int pid,
                                  struct welcome *welcome, char *reason, size_t capacity)
{
    if (space->client_count >= space->quotas.clients) {
        snprintf(reason, capacity,
                 "the broker is at its limit of %u clients: raise max_clients in [namespace.%s]",
                 space->quotas.clients, space->name);
        return NULL;
    }
    *welcome = (struct welcome){.pool_count = space->pool_count};
    struct client_page *page = cell_take(space, &welcome->cell);
    if (!page) {
        snprintf(reason, capacity, NO_LANE_LEFT);
        return NULL;
    }
    for (unsigned i = 0; i < space->pool_count; i++)
        welcome->pools[i] = space->pools[i].config.description;

    struct client *client = must_allocate(sizeof *client);
    *client = (struct client){
        .space = space, .connection = connection, .pid = pid, .page = page, .cell = welcome->cell};
    size_t bytes = strnlen(name, FERRY_NAME_MAX);
    while (!text_is_utf8(name, bytes))
        bytes--;
    memcpy(client->name, name, bytes);
    list_init(&client->ports);
    list_init(&client->pending);
    list_init(&client->direct_ends);
    list_append(&space->clients, &client->node);
    space->client_count++;
    return client;
}

bool core_client_awaits_exit(const struct client *client)
{
    return client->page->uses_gpu && !client->page->said_goodbye;
}

void core_client_gone(struct client *client)
{
    client->connection = NULL;
    client->space->client_count--;
    list_remove(&client->kicked);
    while (!list_is_empty(&client->pending)) {
        struct pending *pending = owner_of(client->pending.next, struct pending, node);
        pending->expire(pending);
    }
    list_each (node, &client->ports)
        port_abandon(owner_of(node, struct port, node));
    for (uint32_t number = 0; number < client->blocks.used; number++)
        disown(client_block(client, number));
    report_retire_client(client);
    cell_give(client->space, client->cell);
    client->page = NULL;
    free_if_forgotten(client);
}
