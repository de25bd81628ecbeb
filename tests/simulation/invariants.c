/* tests/simulation/invariants.c: what must hold after every step, watched from outside.
 *
 * The linker routes a few calls through here (--wrap), so that the simulation knows which memory
 * each draft, view and pull is using, and sees each range as a broker frees it. The workload itself
 * checks contents, order and deadlines. */
#include <errno.h>
#include <string.h>

#include "broker/core/home/channel.h"
#include "broker/core/pool.h"
#include "tests/simulation/world.h"

#define GUARDS_MAX 1024
#define POISON 0xdd

static struct guard {
    const struct process *process;
    const void *holder;
    const char *begin, *end;
    bool is_for_writing;
    char first, last; /* of a view */
} guards[GUARDS_MAX];

static size_t guard_count;

/* ---- Memory is reused only when nobody can be harmed --------------------------------------- */

static void check_unguarded(const char *begin, uint64_t bytes, const char *use)
{
    for (const struct guard *guard = guards; guard < guards + guard_count; guard++)
        if (guard->begin < begin + bytes && begin < guard->end)
            violation("it %s memory that %s is %s", use, guard->process->name,
                      guard->is_for_writing ? "writing" : "reading");
}

void guard_add(const void *holder, const void *memory, uint64_t bytes, bool is_for_writing)
{
    const char *begin = memory;
    if (!begin || !bytes)
        return;
    if (is_for_writing)
        check_unguarded(begin, bytes, "was given");
    if (guard_count == GUARDS_MAX)
        violation("the simulation has too many guards");
    guards[guard_count++] = (struct guard){world.current,  holder,   begin,           begin + bytes,
                                           is_for_writing, begin[0], begin[bytes - 1]};
}

void guards_drop(const void *holder)
{
    for (size_t i = guard_count; i--;)
        if (guards[i].holder == holder)
            guards[i] = guards[--guard_count];
}

void guards_drop_all(const struct process *process)
{
    for (size_t i = guard_count; i--;)
        if (guards[i].process == process)
            guards[i] = guards[--guard_count];
}

static int guard_message(int status, ferry_message *const *message, bool is_for_writing)
{
    size_t count = 0;
    const ferry_tensor *tensors = status == 0 ? ferry_tensors(*message, &count) : NULL;
    for (size_t i = 0; i < count; i++)
        guard_add(*message, tensors[i].data, tensors[i].bytes, is_for_writing);
    return status;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
__typeof__(ferry_draft) __real_ferry_draft;
__typeof__(ferry_recv) __real_ferry_recv;
__typeof__(ferry_await_reply) __real_ferry_await_reply;
__typeof__(ferry_post) __real_ferry_post;
__typeof__(ferry_release) __real_ferry_release;
__typeof__(ranges_give) __real_ranges_give;

int __wrap_ferry_draft(ferry_client *client, const ferry_layout *layout, int64_t deadline,
                       ferry_message **draft)
{
    return guard_message(__real_ferry_draft(client, layout, deadline, draft), draft, true);
}

int __wrap_ferry_recv(ferry_receiver *receiver, int64_t deadline, ferry_message **message)
{
    return guard_message(__real_ferry_recv(receiver, deadline, message), message, false);
}

int __wrap_ferry_await_reply(ferry_ticket *ticket, int64_t deadline, ferry_message **reply)
{
    return guard_message(__real_ferry_await_reply(ticket, deadline, reply), reply, false);
}

int __wrap_ferry_post(ferry_sender *sender, ferry_message *draft, const ferry_send_options *options,
                      void *stream, int64_t deadline, ferry_ticket **ticket)
{
    if (options->flags & FERRY_SEND_GIFT)
        guards_drop(draft);
    return __real_ferry_post(sender, draft, options, stream, deadline, ticket);
}

void __wrap_ferry_release(ferry_message *message, void *stream)
{
    if (!stream)
        guards_drop(message);
    __real_ferry_release(message, stream);
}

/* The poison shows up in any pull that still reads the range and is believed. */
void __wrap_ranges_give(struct ranges *ranges, struct range *range)
{
    const struct host *host = world.current->host;
    if (host) {
        check_unguarded(host->pool + range->offset, range->bytes, "frees");
        memset(host->pool + range->offset, POISON, range->bytes);
    }
    __real_ranges_give(ranges, range);
}
// NOLINTEND(bugprone-reserved-identifier)

/* ---- No wake-up is lost -------------------------------------------------------------------- */

void host_call_begins(void)
{
    world.current->timed_out_step = 0;
}

void host_call_ended(const char *call, int status)
{
    trace("%.60s: %s", call, status < 0 ? ferry_last_error() : "ok");
    if (status >= 0 && world.current->timed_out_step == world.steps)
        violation("nobody woke %s, although it had no more need to wait", call);
}

/* ---- The books balance --------------------------------------------------------------------- */

struct tally {
    uint64_t count, bytes;
};

static struct tally tally_entries(struct tally tally, const struct list *entries)
{
    list_each (node, entries) {
        tally.count++;
        tally.bytes += owner_of(node, struct entry, node)->bytes;
    }
    return tally;
}

static void check_channel(const struct channel *channel)
{
    struct tally out = tally_entries((struct tally){0}, &channel->out);
    struct tally all = tally_entries(tally_entries(out, &channel->again), &channel->ready);
    uint64_t reserved = 0;
    list_each (node, &channel->senders)
        reserved += owner_of(node, struct member, in_channel)->reserved_messages;
    if (all.count != channel->depth || all.bytes != channel->bytes ||
        out.count != channel->unacknowledged || reserved != channel->reserved_messages)
        violation("the counts of %s do not match its contents", channel->name);
    if (channel->kind != KIND_TOPIC && all.count > out.count && !list_is_empty(&channel->asking))
        violation("%s keeps a message from a receiver that asks for one", channel->name);
}

static void check_pool(const struct pool *pool)
{
    if (pool->extent_bytes > pool_bytes(pool) / 4 || pool->extent_bytes > pool->client_bytes ||
        pool->client_bytes > pool->ranges.used_bytes ||
        pool->kept_bytes > pool->ranges.used_bytes || pool->ranges.used_bytes > pool_bytes(pool))
        violation("the shares of its pool do not add up");
}

void check_after_step(struct process *process)
{
    for (const struct guard *guard = guards; guard < guards + guard_count; guard++)
        if (!guard->is_for_writing &&
            (*guard->begin != guard->first || guard->end[-1] != guard->last))
            violation("it overwrote a tensor that %s is reading", guard->process->name);
    const struct host *host = process->host;
    if (!host || host->is_busy)
        return;
    check_pool(&host->space->pools[POOL_HOST]);
    for (const struct channel *channel = host->space->channels; channel; channel = channel->hh.next)
        check_channel(channel);
}

void check_at_rest(void)
{
    for (unsigned i = 0; i < world.ledger->broker_count; i++) {
        const struct host *host = world.hosts[i];
        for (const struct channel *channel = host ? host->space->channels : NULL; channel;
             channel = channel->hh.next) {
            if (channel->recall_count)
                violation("%s waits for credits that nobody will return", channel->name);
            if (channel->kind == KIND_QUEUE && channel->wanting_count && !channel->depth &&
                !channel->reserved_messages)
                violation("%s is empty, but makes a sender wait", channel->name);
        }
    }
}

uint64_t queue_losses(const struct host *host)
{
    uint64_t losses = 0;
    for (const struct channel *channel = host->space->channels; channel; channel = channel->hh.next)
        if (strncmp(channel->name, "queue/jobs", strlen("queue/jobs")) == 0)
            losses += channel->lost_total;
    return losses;
}

void check_host_is_empty(const struct host *host)
{
    const struct space *space = host->space;
    const char *name = host->identity.name;
    /* A finish is remembered until a receiver has seen the end. */
    for (const struct channel *channel = space->channels; channel; channel = channel->hh.next)
        if (channel->references || !channel->finished_count)
            violation("%s still has %s, of depth %ju", name, channel->name, channel->depth);
    if (space->pools[POOL_HOST].ranges.used_bytes)
        violation("%s still has %ju bytes in use", name, space->pools[POOL_HOST].ranges.used_bytes);
    if (space->spare_cell_count + 1 != space->cells_used)
        violation("%s still has cells in use", name);
    if (host->process->wake_at != FERRY_FOREVER)
        violation("%s is idle, but not asleep", name);
}
