/* tests/simulation/host.c: what ferryd does around a core. Everything reaches a broker as an event
 * in its own queue, which only its own fiber runs. */
#include <errno.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/simulation/world.h"

#define CELLS_MAPPED 1024
#define SEGMENT_BYTES (128 * 1024)

void host_post(struct host *host, int64_t at, void (*happen)(struct host *, struct event *),
               void *subject, const void *data, size_t bytes)
{
    struct event *event = world_allocate(sizeof *event + bytes + 1);
    *event = (struct event){.at = at, .happen = happen, .subject = subject, .bytes = bytes};
    if (bytes)
        memcpy(event->data, data, bytes);
    struct list *position = &host->events;
    while (position->previous != &host->events &&
           owner_of(position->previous, struct event, node)->at > at)
        position = position->previous;
    list_append(position, &event->node);
    if (at < host->process->wake_at)
        host->process->wake_at = at;
}

/* ---- Clients ------------------------------------------------------------------------------- */

static struct packet *send_packet(struct connection *connection, const struct response *response,
                                  const void *tail, size_t tail_bytes)
{
    struct packet *packet = world_allocate(sizeof *packet + sizeof *response + tail_bytes);
    packet->bytes = sizeof *response + tail_bytes;
    memcpy(packet->data, response, sizeof *response);
    if (tail_bytes)
        memcpy(packet->data + sizeof *response, tail, tail_bytes);
    list_append(&connection->responses, &packet->node);
    process_wake(connection->socket->poller);
    return packet;
}

static void respond(void *connection, const struct response *response, const void *tail,
                    size_t tail_bytes, int fd)
{
    send_packet(connection, response, tail, tail_bytes)->files[0] =
        fd < 0 ? NULL : descriptor_file(fd);
}

static void expel(void *connection, const char *reason)
{
    (void)connection;
    violation("it expelled a proper client: %s", reason);
}

static struct file *file_of(struct file file)
{
    return memcpy(world_allocate(sizeof file), &file, sizeof file);
}

static void greet(struct host *host, struct connection *connection, const struct request *request,
                  const char *name)
{
    struct welcome welcome;
    char reason[NOTICE_BYTES];
    connection->client =
        core_client_attach(host->space, connection, name, 1, &welcome, reason, sizeof reason);
    if (!connection->client)
        violation("it refused a client: %s", reason);
    struct response response = {.id = request->id, .type = REQUEST_HELLO};
    struct packet *packet = send_packet(connection, &response, &welcome, sizeof welcome);
    packet->files[0] = file_of((struct file){.memory = host->cells});
    packet->files[1] = file_of((struct file){.memory = host->pool});
    packet->files[2] = connection->kick = file_of((struct file){.connection = connection});
}

static void on_request(struct host *host, struct event *event)
{
    struct connection *connection = event->subject;
    const struct request *request = (const void *)event->data;
    const char *tail = event->data + sizeof *request;
    if (connection->client)
        core_client_request(connection->client, request, tail, event->bytes - sizeof *request);
    else
        greet(host, connection, request, tail);
}

static void on_kick(struct host *host, struct event *event)
{
    (void)host;
    struct connection *connection = event->subject;
    connection->kick->count = 0;
    if (connection->client)
        core_client_kicked(connection->client);
}

static void on_hang_up(struct host *host, struct event *event)
{
    (void)host;
    struct connection *connection = event->subject;
    list_remove(&connection->node);
    if (connection->client)
        core_client_gone(connection->client);
    connection->client = NULL;
}

struct connection *connection_open(const char *path, struct file *socket)
{
    struct host *host = world.hosts[path[strlen(path) - 1] - '0'];
    if (!host)
        return NULL;
    struct connection *connection = world_allocate(sizeof *connection);
    *connection = (struct connection){.host = host, .socket = socket};
    list_init(&connection->responses);
    list_append(&host->connections, &connection->node);
    return connection;
}

void connection_request(struct connection *connection, const void *packet, size_t bytes)
{
    host_post(connection->host, world.now, on_request, connection, packet, bytes);
}

/* The socket and the eventfd are separate, so a kick may be seen after a later request. */
void connection_kick(struct connection *connection)
{
    int64_t delay = chance(4) ? 0 : (int64_t)chance(200 * MICROSECOND);
    host_post(connection->host, world.now + delay, on_kick, connection, NULL, 0);
}

void connection_hang_up(struct connection *connection)
{
    int64_t delay = chance(2) ? 0 : (int64_t)chance(3 * MILLISECOND);
    host_post(connection->host, world.now + delay, on_hang_up, connection, NULL, 0);
}

/* ---- The rest of core_io ------------------------------------------------------------------- */

static int64_t now(void *context)
{
    (void)context;
    return world.now;
}

static void log_line(void *context, enum log_level level, const char *text)
{
    (void)context, (void)level;
    trace("logs: %s", text);
}

static int bell_open(void *context)
{
    (void)context;
    return descriptor_open(file_of((struct file){0}));
}

static void bell_ring(void *context, int bell)
{
    (void)context;
    file_ring(descriptor_file(bell));
}

static void bell_close(void *context, int bell)
{
    (void)context;
    close(bell);
}

static void *cell_map(void *context, uint32_t cell)
{
    if (cell >= CELLS_MAPPED)
        violation("it uses more cells than its clients can explain");
    return ((struct host *)context)->cells + cell * CELL_BYTES;
}

static void cell_wipe(void *context, uint32_t cell)
{
    madvise(cell_map(context, cell), CELL_BYTES, MADV_DONTNEED);
}

static void on_commit(struct host *host, struct event *event)
{
    bool fails = world.ledger->may_lack_memory && !world.ledger->is_over && chance(3) == 0;
    core_segment_committed(host->space, POOL_HOST, *(const uint32_t *)(void *)event->data,
                           fails ? "no memory" : NULL);
}

static void commit(void *context, unsigned pool, uint32_t segment)
{
    (void)pool;
    host_post(context, world.now + (int64_t)chance(MILLISECOND), on_commit, NULL, &segment,
              sizeof segment);
}

/* ---- Lives --------------------------------------------------------------------------------- */

static struct event *first_event(struct host *host)
{
    return list_is_empty(&host->events) ? NULL : owner_of(host->events.next, struct event, node);
}

static void host_create_core(struct host *host)
{
    const struct core_io io = {.context = host,
                               .now = now,
                               .log = log_line,
                               .respond = respond,
                               .expel = expel,
                               .bell_open = bell_open,
                               .bell_ring = bell_ring,
                               .bell_close = bell_close,
                               .cell_map = cell_map,
                               .cell_wipe = cell_wipe,
                               .commit = commit,
                               .dial = network_dial,
                               .transmit = network_transmit,
                               .pull = network_pull};
    const struct pool_config pool = {.name = "host",
                                     .description = {host->pool_bytes, SEGMENT_BYTES, 4096, {0}},
                                     .memory = host->pool,
                                     .inbound_bytes = host->pool_bytes / 8,
                                     .is_committed = chance(2)};
    host->core = core_create(&io, &host->identity);
    host->space = core_add_space(host->core, "default", &pool, 1, host);
}

static void host_main(void *argument)
{
    struct host *host = argument;
    host_create_core(host);
    for (;;) {
        host->is_busy = true;
        struct event *event;
        while ((event = first_event(host)) && event->at <= world.now) {
            list_remove(&event->node);
            event->happen(host, event);
            world_free(event);
            if (chance(8) == 0)
                break;
        }
        bool worked = core_step(host->core);
        if (chance(3000) == 0)
            json_decref(core_report(host->space, NULL, NULL));
        host->is_busy = false;
        if (worked || chance(3) == 0) {
            process_sleep_until(0);
            continue;
        }
        if (host->is_stopping && !first_event(host))
            break;
        int64_t due = core_prepare_to_sleep(host->core);
        if ((event = first_event(host)) && event->at < due)
            due = event->at;
        process_sleep_until(host->is_stopping && !event ? 0 : due);
    }
    host->is_busy = true;
    core_destroy(host->core);
}

/* Aligned as the library likes its pools. */
static char *sparse_memory(uint64_t bytes)
{
    char *memory = mmap(NULL, bytes + CELL_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        violation("the simulation is out of address space");
    return memory + (align_up((uintptr_t)memory, CELL_BYTES) - (uintptr_t)memory);
}

void host_start(unsigned index, uint64_t pool_bytes)
{
    struct host *host = world.hosts[index] = world_allocate(sizeof *host);
    *host = (struct host){.index = index,
                          .identity.incarnation = 1 + chance(UINT64_MAX),
                          .pool = sparse_memory(pool_bytes),
                          .cells = sparse_memory(CELLS_MAPPED * CELL_BYTES),
                          .pool_bytes = pool_bytes,
                          .is_busy = true};
    snprintf(host->identity.name, sizeof host->identity.name, "%s", world.ledger->names[index]);
    snprintf(host->identity.address, sizeof host->identity.address, "host:%u", index);
    list_init(&host->events);
    list_init(&host->connections);
    list_init(&host->cables);
    host->process = process_start(host->identity.name, host_main, host);
    host->process->host = host;
}

void host_kill(unsigned index)
{
    struct host *host = world.hosts[index];
    world.hosts[index] = NULL;
    ledger_note_death(world.ledger, index);
    process_kill(host->process);
    ((struct namespace_page *)(void *)host->cells)->pulse |= PULSE_STOPPED;
    list_each (node, &host->connections) {
        struct connection *connection = owner_of(node, struct connection, node);
        connection->is_cut_off = true;
        process_wake(connection->socket->poller);
    }
    network_break(host, NULL);
}

void host_stop(unsigned index)
{
    struct host *host = world.hosts[index];
    world.hosts[index] = NULL;
    network_break(host, NULL);
    host->is_stopping = true;
    process_wake(host->process);
    process_join(host->process);
}
