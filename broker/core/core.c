/* broker/core/core.c: the core's life, its namespaces and its duty cycle. */
#include <stdarg.h>

#include "broker/core/edge/client.h"
#include "broker/core/edge/port.h"
#include "broker/core/home/channel.h"

void *must_resize(void *memory, size_t bytes)
{
    memory = realloc(memory, bytes ? bytes : 1);
    if (!memory) {
        fputs("ferryd: out of memory\n", stderr);
        abort();
    }
    return memory;
}

struct sentence sentence(const char *format, ...)
{
    struct sentence result;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.text, sizeof result.text, format, arguments);
    va_end(arguments);
    return result;
}

struct core *core_create(const struct core_io *io, const struct peer_identity *self)
{
    struct core *core = must_allocate(sizeof *core);
    core->io = *io;
    core->self = *self;
    agenda_init(&core->agenda);
    list_init(&core->spaces);
    list_init(&core->kicked_clients);
    list_init(&core->hot_ports);
    list_init(&core->waking_ports);
    links_init(core);
    return core;
}

static void run_agenda(struct core *core)
{
    while (agenda_run(&core->agenda))
        continue;
}

void core_destroy(struct core *core)
{
    run_agenda(core);
    list_each (node, &core->spaces)
        channels_delete(owner_of(node, struct space, node));
    run_agenda(core);
    link_discard_all(core);
    list_each (node, &core->spaces) {
        struct space *space = owner_of(node, struct space, node);
        for (unsigned i = 0; i < space->pool_count; i++)
            pool_destroy(&space->pools[i]);
        free(space->pools);
        free(space->spare_cells);
        free(space);
    }
    stock_destroy(&core->stock);
    free(core);
}

struct space *core_add_space(struct core *core, const char *name, const struct pool_config *pools,
                             unsigned pool_count, void *space_context)
{
    struct namespace_page *page = core->io.cell_map(space_context, 0);
    if (!page)
        return NULL;
    struct space *space = must_allocate(sizeof *space);
    *space = (struct space){.core = core,
                            .context = space_context,
                            .page = page,
                            .pools = must_allocate(pool_count * sizeof *space->pools),
                            .pool_count = pool_count,
                            .cells_used = 1};
    snprintf(space->name, sizeof space->name, "%s", name);
    list_init(&space->claims);
    list_init(&space->caching_ports);
    list_init(&space->clients);
    list_append(&core->spaces, &space->node);
    core_set_quotas(space, &(struct space_quotas){0});
    for (unsigned i = 0; i < pool_count; i++)
        pool_init(&space->pools[i], space, i, &pools[i]);
    return space;
}

void core_set_quotas(struct space *space, const struct space_quotas *quotas)
{
    space->quotas = *quotas;
    if (!quotas->clients)
        space->quotas.clients = SPACE_CLIENTS_MAX;
    if (!quotas->channels)
        space->quotas.channels = SPACE_CHANNELS_MAX;
}

struct space *space_find(struct core *core, const char *name)
{
    list_each (node, &core->spaces) {
        struct space *space = owner_of(node, struct space, node);
        if (strcmp(space->name, name) == 0)
            return space;
    }
    return NULL;
}

void *cell_take(struct space *space, uint32_t *cell)
{
    if (!space->spare_cell_count) {
        if (space->cells_used == CELLS_MAX)
            return NULL;
        if (space->cells_used >= space->cells_capacity) {
            space->cells_capacity = 2 * space->cells_used;
            space->spare_cells =
                must_resize(space->spare_cells, space->cells_capacity * sizeof *space->spare_cells);
        }
        space->spare_cells[space->spare_cell_count++] = space->cells_used++;
    }
    *cell = space->spare_cells[space->spare_cell_count - 1];
    void *memory = space->core->io.cell_map(space->context, *cell);
    if (memory)
        space->spare_cell_count--;
    return memory;
}

void cell_give(struct space *space, uint32_t cell)
{
    space->core->io.cell_wipe(space->context, cell);
    space->spare_cells[space->spare_cell_count++] = cell;
}

bool core_step(struct core *core)
{
    bool worked = clients_poll(core);
    worked |= agenda_ring(&core->agenda, core_now(core));
    if (agenda_run(&core->agenda)) {
        worked = true;
        run_agenda(core);
    }
    /* Last, so that one frame and one wake-up serve the whole step. */
    links_flush(core);
    ports_wake(core);
    return worked;
}

int64_t core_prepare_to_sleep(struct core *core)
{
    bool has_work = ports_cool(core) || !list_is_empty(&core->kicked_clients) ||
                    !list_is_empty(&core->agenda.soon) || !list_is_empty(&core->agenda.settled) ||
                    !list_is_empty(&core->waking_ports);
    if (list_is_empty(&core->agenda.alarms))
        core->agenda.next_alarm = FERRY_FOREVER;
    return has_work ? 0 : (int64_t)least(core->agenda.next_alarm, links_next_flush(core));
}

uint64_t core_backlog(const struct core *core)
{
    /* A local message is both an entry and a cargo. */
    uint64_t cargoes = HASH_COUNT(core->cargoes);
    return cargoes > core->entry_count ? cargoes : core->entry_count;
}
