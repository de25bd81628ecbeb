/* broker/core/pool.c: blocks, the segments under them, and claims for room. */
#include "broker/core/pool.h"

#include "broker/core/edge/client.h"
#include "broker/core/edge/port.h"

/* Blocks up to this size gather at the top of a pool, where long-lived ones split no large hole. */
#define SMALL_BLOCK_BYTES (UINT64_C(2) << 20)
#define SWEEP_INTERVAL (1000 * MILLISECONDS)

void pool_init(struct pool *pool, struct space *space, unsigned index,
               const struct pool_config *config)
{
    const struct pool_description *description = &config->description;
    *pool = (struct pool){.space = space, .index = index, .config = *config};
    snprintf(pool->name, sizeof pool->name, "%s", config->name);
    pool->config.name = pool->name;
    if (!ranges_init(&pool->ranges, description->bytes / FERRY_ALIGNMENT * FERRY_ALIGNMENT))
        abort();
    pool->segment_count = (uint32_t)((description->bytes - 1) / description->segment_bytes + 1);
    pool->segments = must_allocate(pool->segment_count * sizeof *pool->segments);
    for (uint32_t i = 0; config->is_committed && i < pool->segment_count; i++)
        core_segment_committed(space, index, i, NULL);
}

void pool_destroy(struct pool *pool)
{
    ranges_destroy(&pool->ranges);
    free(pool->segments);
}

/* ---- Segments ---- */

struct segment_span {
    uint32_t first, end;
};

static struct segment_span segments_under(const struct pool *pool, uint64_t offset, uint64_t bytes)
{
    uint64_t size = pool->config.description.segment_bytes;
    return (struct segment_span){(uint32_t)(offset / size),
                                 (uint32_t)((offset + bytes + size - 1) / size)};
}

static struct segment_span segments_of(const struct block *block)
{
    return segments_under(block->pool, block->range->offset, block->range->bytes);
}

static bool is_committed(const struct pool *pool, struct segment_span span)
{
    for (uint32_t i = span.first; i < span.end; i++)
        if (pool->segments[i].state != SEGMENT_COMMITTED)
            return false;
    return true;
}

static void segment_set_committed(struct pool *pool, uint32_t index, bool has_memory)
{
    uint64_t size = pool->config.description.segment_bytes;
    uint64_t bytes = least(size, pool_bytes(pool) - index * size);
    pool->segments[index].state = has_memory ? SEGMENT_COMMITTED : SEGMENT_ABSENT;
    pool->committed_bytes += has_memory ? bytes : -bytes;
    if (pool->index != POOL_HOST && index < GPU_SEGMENTS_MAX)
        atomic_fetch_add(&pool->space->page->generation[pool->index][index], 1);
}

/* Gives back segments that stayed empty from one sweep to the next. */
static void sweep(struct alarm *alarm)
{
    struct pool *pool = owner_of(alarm, struct pool, sweep);
    struct core *core = pool->space->core;
    for (uint32_t i = 0; i < pool->segment_count; i++) {
        struct segment *segment = &pool->segments[i];
        if (segment->blocks || segment->state != SEGMENT_COMMITTED)
            continue;
        if (segment->was_used) {
            segment->was_used = false;
            alarm_set(&core->agenda, alarm, core_now(core) + SWEEP_INTERVAL, sweep);
        } else {
            segment_set_committed(pool, i, false);
            core->io.decommit(pool->space->context, pool->index, i);
        }
    }
}

static void plan_sweep(struct pool *pool)
{
    struct core *core = pool->space->core;
    if (pool->config.is_elastic && !list_is_listed(&pool->sweep.node))
        alarm_set(&core->agenda, &pool->sweep, core_now(core) + SWEEP_INTERVAL, sweep);
}

char *space_memory(struct space *space, pool_address address, uint64_t bytes)
{
    struct pool *pool = &space->pools[POOL_HOST];
    if (!span_fits(address, bytes, pool_bytes(pool)) ||
        !is_committed(pool, segments_under(pool, address, bytes)))
        return NULL;
    return pool->config.memory + address;
}

/* ---- Blocks ---- */

static void retry_claims(struct task *task);

static void room_changed(struct space *space)
{
    if (!list_is_empty(&space->claims))
        task_schedule(&space->core->agenda.soon, &space->retry_claims, retry_claims);
}

static struct block *block_new(struct pool *pool, struct range *range, struct client *client,
                               bool is_extent)
{
    struct block *block = must_allocate(sizeof *block);
    *block = (struct block){.pool = pool, .range = range, .references = 1, .is_extent = is_extent};
    if (client) {
        pool->client_bytes += range->bytes;
        pool->extent_bytes += is_extent ? range->bytes : 0;
        client_add_block(client, block);
    }
    struct segment_span span = segments_of(block);
    for (uint32_t i = span.first; i < span.end; i++) {
        struct segment *segment = &pool->segments[i];
        segment->blocks++;
        segment->was_used = true;
        if (segment->state == SEGMENT_ABSENT) {
            segment->state = SEGMENT_COMMITTING;
            pool->space->core->io.commit(pool->space->context, pool->index, i);
        }
    }
    return block;
}

void block_drop(struct block *block)
{
    if (!block || --block->references)
        return;
    struct pool *pool = block->pool;
    struct segment_span span = segments_of(block);
    for (uint32_t i = span.first; i < span.end; i++)
        if (--pool->segments[i].blocks == 0)
            plan_sweep(pool);
    if (block->client) {
        pool->client_bytes -= block->range->bytes;
        pool->extent_bytes -= block->is_extent ? block->range->bytes : 0;
        client_remove_block(block->client, block);
    }
    ranges_give(&pool->ranges, block->range);
    free(block);
    room_changed(pool->space);
}

bool block_contains(const struct block *block, pool_address address, uint64_t bytes)
{
    return address >= block_address(block) &&
           span_fits(address - block_address(block), bytes, block->range->bytes);
}

void block_set_kept(struct block *block, bool is_kept)
{
    if (is_kept && block->keeps++ == 0) {
        block->pool->kept_bytes += block->range->bytes;
        room_changed(block->pool->space);
    } else if (!is_kept && --block->keeps == 0) {
        block->pool->kept_bytes -= block->range->bytes;
    }
}

/* ---- Claims ---- */

static bool is_within_quota(const struct claim *claim, const struct pool *pool, uint64_t bytes)
{
    uint64_t quota = claim->space->quotas.client_bytes;
    return !quota || claim->client->allocated_bytes[pool->index] + bytes <= quota;
}

/* Clients leave the inbound share alone, except that one message may always fill the pool. Retained
 * versions do not count against it, since they go only when that message has come. */
static bool spares_inbound_share(const struct pool *pool, uint64_t bytes)
{
    return pool->client_bytes + bytes + pool->config.inbound_bytes <= pool_bytes(pool) ||
           pool->client_bytes - pool->extent_bytes <= pool->kept_bytes + pool_bytes(pool) / 16;
}

static uint64_t backlog_of(const struct claim *claim, const struct pool *pool)
{
    return excess(claim->client->given_bytes[pool->index], pool->kept_bytes);
}

/* A client that is ahead of its receivers leaves them room for what they make of its messages, or
 * the first stage of a pipeline would starve the second, and so wait for ever. Its first two
 * messages always fit, and so does a small one, which may be what the receivers wait for. */
static bool spares_headroom(const struct claim *claim, const struct pool *pool, uint64_t bytes)
{
    uint64_t backlog = backlog_of(claim, pool);
    uint64_t headroom = bytes > backlog / 8 ? bytes : backlog / 8;
    return bytes <= CREDIT_BYTES || backlog <= bytes + bytes / 2 ||
           pool->client_bytes + bytes + headroom + pool->config.inbound_bytes <= pool_bytes(pool);
}

static struct range *take(struct claim *claim, struct pool *pool, uint64_t bytes, bool is_extent)
{
    bytes = align_up(bytes, FERRY_ALIGNMENT);
    if (claim->client &&
        !(is_within_quota(claim, pool, bytes) && spares_inbound_share(pool, bytes) &&
          spares_headroom(claim, pool, bytes)))
        return NULL;
    return ranges_take(&pool->ranges, bytes,
                       is_extent || bytes <= SMALL_BLOCK_BYTES ? FIT_HIGHEST : FIT_BEST);
}

static bool take_extent(struct claim *claim)
{
    struct claim_part *part = &claim->parts[0];
    struct pool *pool = &claim->space->pools[part->pool];
    uint64_t bytes = claim->extent_bytes, quota = claim->space->quotas.client_bytes;
    if (bytes < part->bytes || bytes > excess(pool_bytes(pool) / 4, pool->extent_bytes) ||
        (quota && bytes > quota / 8))
        return false;
    struct range *range = take(claim, pool, bytes, true);
    if (range)
        part->block = block_new(pool, range, claim->client, true);
    return range;
}

static bool take_room(struct claim *claim)
{
    struct pool *pools = claim->space->pools;
    struct range *ranges[CLAIM_PARTS] = {0};
    for (int i = 0; i < CLAIM_PARTS; i++) {
        struct claim_part *part = &claim->parts[i];
        if (part->bytes && !(ranges[i] = take(claim, &pools[part->pool], part->bytes, false))) {
            while (i--)
                if (ranges[i])
                    ranges_give(&pools[claim->parts[i].pool].ranges, ranges[i]);
            return false;
        }
    }
    for (int i = 0; i < CLAIM_PARTS; i++)
        if (ranges[i])
            claim->parts[i].block =
                block_new(&pools[claim->parts[i].pool], ranges[i], claim->client, false);
    return true;
}

/* Nothing but extents and retained versions is left to wait for, and the versions split the pool.
 */
static bool is_split_for_good(const struct pool *pool, uint64_t bytes)
{
    return pool->kept_bytes && pool->ranges.used_bytes - pool->extent_bytes <= pool->kept_bytes &&
           bytes > ranges_largest_free(&pool->ranges) && bytes > cargo_widest_unkept(pool);
}

static bool can_never_fit(const struct claim *claim, struct sentence *reason)
{
    const char *broker = claim->space->core->self.name;
    uint64_t quota = claim->client ? claim->space->quotas.client_bytes : 0;
    for (int i = 0; i < CLAIM_PARTS; i++) {
        const struct pool *pool = &claim->space->pools[claim->parts[i].pool];
        uint64_t bytes = claim->parts[i].bytes;
        if (bytes > pool_bytes(pool))
            *reason =
                sentence("the message needs %s (%ju bytes), but pool %s of broker %s has only "
                         "%s: raise size in [pool.%s]",
                         size_text(bytes).text, bytes, pool->name, broker,
                         size_text(pool_bytes(pool)).text, pool->name);
        else if (bytes > pool_bytes(pool) - pool->kept_bytes || is_split_for_good(pool, bytes))
            *reason = sentence("the message needs %s, which cannot fit beside the %s that %.100s "
                               "retains in pool %s (%s) of broker %s: raise size in [pool.%s], or "
                               "retain fewer versions",
                               size_text(bytes).text, size_text(pool->kept_bytes).text,
                               cargo_largest_keeper(claim->space), pool->name,
                               size_text(pool_bytes(pool)).text, broker, pool->name);
        else if (quota && bytes > quota)
            *reason = sentence("the message needs %s, but a client may have only %s: raise "
                               "max_client_bytes in [namespace.%s]",
                               size_text(bytes).text, size_text(quota).text, claim->space->name);
        else
            continue;
        return true;
    }
    return false;
}

static void claim_fail(struct claim *claim, int code, const char *reason)
{
    claim_cancel(claim);
    claim->done(claim, code, reason);
}

static void claim_try(struct claim *claim)
{
    struct space *space = claim->space;
    struct sentence reason;
    if (!claim->has_room) {
        if (can_never_fit(claim, &reason)) {
            claim_fail(claim, -EMSGSIZE, reason.text);
            return;
        }
        claim->has_room = take_extent(claim) || take_room(claim);
    }
    list_append(&space->claims, &claim->waiting);
    if (!claim->has_room) {
        ports_drop_caches(space);
        if (claim->is_blocked)
            return;
        claim->is_blocked = true;
        clients_ask_to_trim(space);
        if (claim->blocked)
            claim->blocked(claim);
        return;
    }
    for (int i = 0; i < CLAIM_PARTS; i++) {
        struct block *block = claim->parts[i].block;
        if (block && !is_committed(block->pool, segments_of(block)))
            return;
    }
    list_remove(&claim->waiting);
    claim->done(claim, 0, NULL);
}

static void run_claim(struct task *task)
{
    claim_try(owner_of(task, struct claim, task));
}

/* Oldest first, but one that does not fit holds up no other: the smaller one may be the very reply
 * that lets the memory go. Each runs as a task, because its `done` may cancel any other. */
static void retry_claims(struct task *task)
{
    struct space *space = owner_of(task, struct space, retry_claims);
    list_each (node, &space->claims)
        task_schedule(&space->core->agenda.soon, &owner_of(node, struct claim, waiting)->task,
                      run_claim);
}

void claim_submit(struct space *space, struct claim *claim, struct list *when)
{
    claim->space = space;
    claim->has_room = claim->is_blocked = false;
    for (int i = 0; i < CLAIM_PARTS; i++)
        claim->parts[i].block = NULL;
    task_schedule(when, &claim->task, run_claim);
}

void claim_cancel(struct claim *claim)
{
    list_remove(&claim->task.node);
    if (!list_is_listed(&claim->waiting))
        return;
    list_remove(&claim->waiting);
    for (int i = 0; i < CLAIM_PARTS; i++) {
        block_drop(claim->parts[i].block);
        claim->parts[i].block = NULL;
    }
}

static struct claim *claim_needing(struct pool *pool, uint32_t segment)
{
    list_each (node, &pool->space->claims) {
        struct claim *claim = owner_of(node, struct claim, waiting);
        for (int i = 0; i < CLAIM_PARTS; i++) {
            struct block *block = claim->parts[i].block;
            if (block && block->pool == pool && segments_of(block).first <= segment &&
                segment < segments_of(block).end)
                return claim;
        }
    }
    return NULL;
}

void core_segment_committed(struct space *space, unsigned index, uint32_t segment,
                            const char *reason)
{
    struct pool *pool = &space->pools[index];
    if (pool->segments[segment].state == SEGMENT_COMMITTED)
        return;
    if (!reason) {
        segment_set_committed(pool, segment, true);
        plan_sweep(pool);
        room_changed(space);
        return;
    }
    pool->segments[segment].state = SEGMENT_ABSENT;
    struct sentence why =
        sentence("pool %s of broker %s cannot grow past %s: %s", pool->name, space->core->self.name,
                 size_text(pool->committed_bytes).text, reason);
    for (struct claim *claim; (claim = claim_needing(pool, segment));)
        claim_fail(claim, -ENOMEM, why.text);
}

struct sentence claim_explain(const struct claim *claim)
{
    const struct claim_part *part = &claim->parts[0];
    struct pool *pool = &claim->space->pools[part->pool];
    if (claim->parts[1].bytes && ranges_largest_free(&pool->ranges) >= part->bytes) {
        part = &claim->parts[1];
        pool = &claim->space->pools[part->pool];
    }
    if (!claim->is_blocked || claim->has_room)
        return sentence("pool %s is still putting memory behind %s: allow more time", pool->name,
                        size_text(part->bytes).text);
    if (claim->client && !is_within_quota(claim, pool, part->bytes))
        return sentence("this client already has %s of pool %s: release messages, or raise "
                        "max_client_bytes in [namespace.%s]",
                        size_text(claim->client->allocated_bytes[pool->index]).text, pool->name,
                        claim->space->name);
    uint64_t gap = ranges_largest_free(&pool->ranges);
    struct sentence detail = {""};
    if (pool->kept_bytes)
        detail = sentence(" (%s retained by %.60s)", size_text(pool->kept_bytes).text,
                          cargo_largest_keeper(claim->space));
    if (gap >= part->bytes && claim->client && !spares_headroom(claim, pool, part->bytes))
        detail = sentence("%s and the rest is left to receivers, who are %s behind", detail.text,
                          size_text(backlog_of(claim, pool)).text);
    else if (gap >= part->bytes)
        detail = sentence("%s and a share is kept for messages from other hosts", detail.text);
    else if (pool_bytes(pool) - pool->ranges.used_bytes >= part->bytes)
        detail = sentence("%s and the largest gap is %s", detail.text, size_text(gap).text);
    return sentence("pool %s of broker %s has no room for %s: %s of %s are in use%s%s. Receive and "
                    "release messages, or raise size in [pool.%s]",
                    pool->name, claim->space->core->self.name, size_text(part->bytes).text,
                    size_text(pool->ranges.used_bytes).text, size_text(pool_bytes(pool)).text,
                    detail.text, clients_name_holders(claim->space, pool->index).text, pool->name);
}
