/* broker/core/edge/cargo.c: cargoes, and the pins by which peers read them. */
#include "broker/core/edge/cargo.h"

#include "broker/core/edge/plan.h"
#include "broker/core/edge/port.h"
#include "broker/core/edge/replica.h"

struct cargo *cargo_new(struct cargo_key key)
{
    struct cargo *cargo = stock_take(&key.space->core->stock, sizeof *cargo);
    cargo->key = key;
    cargo->references = 1;
    cargo->blocks = cargo->few_blocks;
    list_init(&cargo->watchers);
    HASH_ADD(hh, key.space->core->cargoes, key, sizeof key, cargo);
    return cargo;
}

struct cargo *cargo_find(struct cargo_key key)
{
    struct cargo *cargo;
    HASH_FIND(hh, key.space->core->cargoes, &key, sizeof key, cargo);
    return cargo;
}

void cargo_unlist(struct cargo *cargo)
{
    if (!cargo->is_unlisted)
        HASH_DEL(cargo->key.space->core->cargoes, cargo);
    cargo->is_unlisted = true;
}

struct cargo *cargo_original(struct space *space, uint64_t id)
{
    return cargo_find(
        (struct cargo_key){space, space->core->self.incarnation, id, LANDING_ORIGINAL});
}

struct cargo *cargo_any_replica(struct space *space, uint64_t origin, uint64_t id)
{
    struct cargo *best = NULL;
    for (uint64_t i = 0; i <= space->pool_count; i++) {
        struct cargo *cargo = cargo_find(
            (struct cargo_key){space, origin, id, i < space->pool_count ? i : LANDING_AS_SENT});
        if (cargo && (!best || cargo->state > best->state))
            best = cargo;
    }
    return best;
}

void cargo_add_block(struct cargo *cargo, struct block *block)
{
    uint32_t count = cargo->block_count;
    if (count >= CLAIM_PARTS && (count & (count - 1)) == 0) {
        bool is_few = cargo->blocks == cargo->few_blocks;
        cargo->blocks =
            must_resize(is_few ? NULL : cargo->blocks, (size_t)2 * count * sizeof(struct block *));
        if (is_few)
            memcpy(cargo->blocks, cargo->few_blocks, sizeof cargo->few_blocks);
    }
    cargo->blocks[cargo->block_count++] = block;
}

void cargo_drop_blocks(struct cargo *cargo)
{
    cargo_set_kept(cargo, false);
    while (cargo->block_count)
        block_drop(cargo->blocks[--cargo->block_count]);
}

void cargo_set_kept(struct cargo *cargo, bool is_kept)
{
    for (uint32_t i = 0; is_kept != cargo->is_kept && i < cargo->block_count; i++)
        block_set_kept(cargo->blocks[i], is_kept);
    cargo->is_kept = is_kept;
}

const char *cargo_largest_keeper(struct space *space)
{
    struct cargo *largest = NULL;
    for (struct cargo *cargo = space->core->cargoes; cargo; cargo = cargo->hh.next)
        if (cargo->is_kept && cargo->key.space == space &&
            (!largest || cargo->body.bytes > largest->body.bytes))
            largest = cargo;
    return largest ? largest->port->channel : "a topic";
}

static int by_offset(const void *left, const void *right)
{
    uint64_t a = (*(struct range *const *)left)->offset,
             b = (*(struct range *const *)right)->offset;
    return (a > b) - (a < b);
}

uint64_t cargo_widest_unkept(const struct pool *pool)
{
    struct range **kept = must_resize(NULL, 0);
    size_t count = 0;
    for (struct cargo *cargo = pool->space->core->cargoes; cargo; cargo = cargo->hh.next) {
        if (!cargo->is_kept)
            continue;
        kept = must_resize(kept, (count + cargo->block_count) * sizeof(struct range *));
        for (uint32_t i = 0; i < cargo->block_count; i++)
            if (cargo->blocks[i]->pool == pool)
                kept[count++] = cargo->blocks[i]->range;
    }
    qsort(kept, count, sizeof(struct range *), by_offset);
    uint64_t widest = 0, start = 0;
    for (size_t i = 0; i <= count; i++) {
        uint64_t stretch = excess(i < count ? kept[i]->offset : pool_bytes(pool), start);
        widest = stretch > widest ? stretch : widest;
        if (i < count)
            start = kept[i]->offset + kept[i]->bytes;
    }
    free(kept);
    return widest;
}

void cargo_announce(struct cargo *cargo)
{
    cargo->references++;
    list_each (node, &cargo->watchers) {
        struct cargo_watcher *watcher = owner_of(node, struct cargo_watcher, node);
        watcher->changed(watcher);
    }
    cargo_drop(cargo);
}

void cargo_drop(struct cargo *cargo)
{
    if (--cargo->references)
        return;
    cargo_unlist(cargo);
    if (cargo->replica)
        replica_free(cargo->replica);
    cargo_drop_blocks(cargo);
    if (cargo->port)
        outbound_release(cargo);
    if (cargo->blocks != cargo->few_blocks)
        free(cargo->blocks);
    stock_give(&cargo->key.space->core->stock, cargo, sizeof *cargo);
}

struct annex *cargo_pack(struct cargo *cargo)
{
    if (!cargo || cargo->body.bytes > ANNEX_MAX || cargo->body.skeleton_bytes > ANNEX_MAX)
        return NULL;
    struct space *space = cargo->key.space;
    uint32_t skeleton_bytes = cargo->body.skeleton_bytes;
    struct annex *skeleton =
        annex_new(space_memory(space, cargo->body.skeleton, skeleton_bytes), skeleton_bytes);
    struct annex *image = NULL;
    struct plan plan;
    if (plan_make(&plan, skeleton->data, skeleton_bytes, POOL_HOST, POOL_HOST) &&
        !plan.has_gpu_source && plan.host_bytes <= ANNEX_MAX) {
        image = annex_new(NULL, plan.host_bytes);
        memcpy(image->data, skeleton->data, skeleton_bytes);
    }
    for (size_t i = 0; image && i < plan.run_count; i++) {
        const char *source = space_memory(space, plan.runs[i].remote, plan.runs[i].bytes);
        if (source) {
            memcpy(image->data + plan.runs[i].local, source, plan.runs[i].bytes);
        } else {
            annex_drop(image);
            image = NULL;
        }
    }
    free(plan.runs);
    annex_drop(skeleton);
    return image;
}

/* ---- Pins ---- */

struct pin {
    struct pin_key {
        struct link *link;
        uint64_t party;
    } key;
    UT_hash_handle hh;
    struct list node;
    struct cargo *cargo;
    struct cargo_watcher watcher; /* while a relay's own copy is on its way */
};

static struct pin *pin_find(struct link *link, uint64_t party)
{
    struct pin_key key = {link, party};
    struct pin *pin;
    HASH_FIND(hh, link->core->pins, &key, sizeof key, pin);
    return pin;
}

static void pin_free(struct pin *pin)
{
    HASH_DEL(pin->key.link->core->pins, pin);
    list_remove(&pin->node);
    list_remove(&pin->watcher.node);
    cargo_drop(pin->cargo);
    free(pin);
}

static void refuse_pin(struct link *link, uint64_t party)
{
    link_say(link, &(struct op){.type = OP_PINNED, .party = party, .pinned.code = -ENOENT},
             "it no longer has the message");
}

/* A relay serves only what it has confirmed, and makes nobody wait for its own lack of room. */
static void pin_answer(struct cargo_watcher *watcher)
{
    struct pin *pin = owner_of(watcher, struct pin, watcher);
    struct cargo *cargo = pin->cargo;
    if (cargo->state == CARGO_READY) {
        uint32_t bytes = cargo->body.skeleton_bytes;
        const char *skeleton = space_memory(cargo->key.space, cargo->body.skeleton, bytes);
        list_remove(&watcher->node);
        link_send(pin->key.link,
                  &(struct op){.type = OP_PINNED,
                               .party = pin->key.party,
                               .pinned = {cargo->body.skeleton, bytes, 0}},
                  bytes <= ANNEX_MAX ? annex_new(skeleton, bytes) : NULL);
    } else if (cargo->state == CARGO_FAILED || cargo->state == CARGO_NEW ||
               replica_lacks_room(cargo->replica)) {
        refuse_pin(pin->key.link, pin->key.party);
        pin_free(pin);
    }
}

static void pin_new(struct link *link, const struct op *op, const char *space_name)
{
    struct core *core = link->core;
    struct space *space = space_find(core, space_name);
    struct cargo *cargo = NULL;
    if (space && op->pin.origin == core->self.incarnation)
        cargo = cargo_original(space, op->pin.cargo);
    else if (space)
        cargo = cargo_any_replica(space, op->pin.origin, op->pin.cargo);
    if (!cargo) {
        refuse_pin(link, op->party);
        return;
    }
    struct pin *pin = must_allocate(sizeof *pin);
    pin->key = (struct pin_key){link, op->party};
    pin->cargo = cargo;
    pin->watcher.changed = pin_answer;
    cargo->references++;
    list_append(&cargo->watchers, &pin->watcher.node);
    list_append(&link->pins, &pin->node);
    HASH_ADD(hh, core->pins, key, sizeof pin->key, pin);
    pin_answer(&pin->watcher);
}

bool pins_receive(struct link *link, const struct op *op, const struct annex *annex)
{
    struct pin *pin = pin_find(link, op->type == OP_CONFIRM ? op->status.count : op->party);
    if (op->type == OP_CONFIRM) {
        bool is_held = pin && pin->cargo->state == CARGO_READY;
        link_send(link,
                  &(struct op){.type = OP_CONFIRMED,
                               .party = op->party,
                               .status.code = is_held ? 0 : -ENOENT},
                  NULL);
    } else if (op->type == OP_PIN) {
        if (pin)
            return false;
        pin_new(link, op, annex_text(annex));
    } else if (pin) {
        pin_free(pin);
    }
    return true;
}

void pins_link_down(struct link *link)
{
    list_each (node, &link->pins)
        pin_free(owner_of(node, struct pin, node));
}
