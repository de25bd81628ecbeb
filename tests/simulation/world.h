/* tests/simulation/world.h: a cluster in one thread, in which everything follows from one seed.
 *
 * The brokers are the real core and the clients are the real library, each run as a fiber. Both are
 * compiled with a hook in every basic block, so the scheduler can switch, stop or kill a process
 * between any two. Only the kernel, the network, the GPU and the clock are made up. The code in
 * this folder has no hooks, so each of its functions is atomic until it sleeps or calls the
 * product.
 *
 * Each seed runs in a fork of its own, so nothing here is ever freed for tidiness' sake. */
#pragma once
#include <ucontext.h>

#include "broker/core/core.h"
#include "common/list.h"
#include "tests/chaos/workload.h"

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)

struct fiber {
    ucontext_t start;
    bool has_run;
    void *resumption[5];
    const void *stack;
    size_t stack_bytes;
    void *frames; /* AddressSanitizer's */
};

struct process {
    struct list node;
    char name[32];
    struct host *host;    /* if it is a broker */
    struct host *dialled; /* if it is a client */
    int64_t wake_at;      /* 0 while it can run */
    bool is_polling, is_paused, has_ended;
    struct process *watcher; /* to be woken when this one ends or, if `is_wanted`, is caught */
    bool is_wanted;
    unsigned locks_held;     /* of those that all fibers share: no switch until they are free */
    int64_t allocations;     /* from malloc, and not yet freed */
    uint64_t timed_out_step; /* the last step that began because nothing else could happen */
    struct list completions; /* that its stream has yet to reach */
    bool is_completing, gpu_may_fail;

    void (*body)(void *argument);
    void *argument;
    struct fiber fiber;
};

/* One run of one broker. */
struct host {
    unsigned index;
    struct process *process;
    struct peer_identity identity;
    struct core *core;
    struct space *space;
    char *pool, *cells;
    uint64_t pool_bytes;
    struct list events; /* by time */
    struct list connections, cables;
    bool is_busy, is_stopping;
};

struct event {
    struct list node;
    int64_t at;
    void (*happen)(struct host *host, struct event *event);
    void *subject;
    size_t bytes;
    alignas(8) char data[];
};

struct world {
    uint64_t random, steps;
    int64_t now;
    bool is_verbose;
    struct list processes;
    struct process *current;
    struct host *hosts[LEDGER_BROKERS]; /* NULL while that broker is dead */
    struct ledger *ledger;

    /* The weather, which differs from seed to seed. */
    uint64_t slice_max; /* basic blocks between switches */
    int64_t latency_max;
    int64_t partitioned_until[LEDGER_BROKERS][LEDGER_BROKERS];
};

extern struct world world;

#define chance(bound) random_below(&world.random, (uint64_t)(bound))
#define trace(...) (world.is_verbose ? trace_line(__VA_ARGS__) : (void)0)
void trace_line(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* scheduler.c */

struct process *process_start(const char *name, void (*body)(void *argument), void *argument);
void process_kill(struct process *process);
void process_sleep_until(int64_t time);

static inline void process_wake(struct process *process)
{
    if (process)
        process->wake_at = 0;
}

/** Pause a process in the middle of its work if it does some soon, and otherwise as it sleeps. */
void process_catch(struct process *process);
void process_join(struct process *process);

/** Run the world until this process ends. */
void world_run(struct process *director);

/* kernel.c */

/* What a descriptor refers to: an eventfd, a memfd, or a client's end of its socket. */
struct file {
    struct process *poller;
    uint64_t count;                /* eventfd */
    char *memory;                  /* memfd */
    struct connection *connection; /* socket; also the eventfd that wakes its broker */
    bool is_socket;
};

struct packet {
    struct list node;
    struct file *files[WIRE_FDS_MAX];
    size_t bytes;
    char data[];
};

struct connection {
    struct list node;
    struct host *host;
    struct client *client;
    struct file *socket, *kick;
    struct list responses;
    bool is_cut_off;
};

/** Zeroed memory that is not charged to the current process. */
void *world_allocate(size_t bytes);
void world_free(void *memory);

int descriptor_open(struct file *file);
struct file *descriptor_file(int fd);

/** Close what a process has left open, and return how many that was. */
unsigned descriptors_close_all(const struct process *process);
void file_ring(struct file *file);

/* gpu.c. Each runs the completions of the current process that are due. */

void gpu_catch_up(void);
/** Returns early after a completion. */
void gpu_sleep_until(int64_t time);
void gpu_drain(void);

/* host.c */

void host_start(unsigned index, uint64_t pool_bytes);
void host_kill(unsigned index);
void host_stop(unsigned index);
void host_post(struct host *host, int64_t at, void (*happen)(struct host *, struct event *),
               void *subject, const void *data, size_t bytes);

/** NULL if no broker listens there. */
struct connection *connection_open(const char *path, struct file *socket);
void connection_request(struct connection *connection, const void *packet, size_t bytes);
void connection_kick(struct connection *connection);
void connection_hang_up(struct connection *connection);

/* network.c */

int network_dial(void *context, struct link *link, const char *target, char *reason,
                 size_t capacity);
void network_transmit(void *transport, const void *frame, size_t bytes);
void network_pull(void *transport, struct pull *pull);

/** Break a host's links to one other, or to all if that is NULL. Each end learns of it later. */
void network_break(struct host *host, const struct host *other);

/* invariants.c */

/** Memory that must be neither freed nor handed to a writer, until `holder` lets go of it. */
void guard_add(const void *holder, const void *memory, uint64_t bytes, bool is_for_writing);
void guards_drop(const void *holder);
void guards_drop_all(const struct process *process);

void check_after_step(struct process *process);
/** Every process sleeps, and no news is on its way. */
void check_at_rest(void);
void check_host_is_empty(const struct host *host);

/** The losses that a broker's queues of jobs have reported. */
uint64_t queue_losses(const struct host *host);
