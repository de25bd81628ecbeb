/* trainer.c: the sending process, and the table of paths. Each round changes every byte of the
 * model, so that nothing left over from the round before can pass the server's check. */
#include <inttypes.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/ferry-demo/demo.h"

#define ROUNDS 5
#define MIB (UINT64_C(1) << 20)
#define FALL_ASLEEP_MICROSECONDS 2000
#define HOST_COPIES 7 /* of the model: the trainer's three, two servers' and two pools' */
#define GPU FERRY_CUDA(0)

enum limit { LIMIT_WAKE, LIMIT_MEMCPY, LIMIT_TCP, LIMIT_PINNED };
static const char *const limit_names[] = {"waking a process", "memcpy", "a plain TCP socket",
                                          "one pinned copy"};

static const struct path {
    const char *name;
    enum limit limit;
    bool is_remote;
    bool copies;         /* the model starts in ordinary memory, not in the pool */
    ferry_device source; /* of that memory */
    ferry_device pool;
} paths[] = {
    {"shared memory, no copy", .limit = LIMIT_WAKE},
    {"shared memory, copied in", .limit = LIMIT_MEMCPY, .copies = true},
    {"libfabric, broker to broker", .limit = LIMIT_TCP, .is_remote = true},
    {"GPU pool, no copy", .limit = LIMIT_WAKE, .source = GPU, .pool = GPU},
    {"GPU memory to the host", .limit = LIMIT_PINNED, .copies = true, .source = GPU},
    {"GPU to GPU, broker to broker", .limit = LIMIT_TCP, .is_remote = true, .source = GPU,
     .pool = GPU},
};

struct server {
    pid_t pid;
    int control, tcp;
    ferry_sender *sender;
};

static struct {
    struct model model; /* as loaded; never changed */
    struct model on_host, on_gpu;
    char *target, *pinned; /* of the limits' copies */
    ferry_client *client;
    struct server near, far;
} trainer;

static int64_t deadline(void)
{
    return ferry_deadline(TOUR_PATIENCE_SECONDS);
}

static void connect_on_loopback(int ends[2])
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, length) || listen(listener, 1) ||
        getsockname(listener, (struct sockaddr *)&address, &length) ||
        connect(ends[0], (struct sockaddr *)&address, length) ||
        (ends[1] = accept(listener, NULL, NULL)) < 0)
        die("cannot connect on loopback: %m");
    close(listener);
}

static struct server start_server(const char *broker_socket)
{
    int control[2], tcp[2];
    connect_on_loopback(tcp);
    pid_t pid = socketpair(AF_UNIX, SOCK_STREAM, 0, control) < 0 ? -1 : fork();
    if (pid < 0)
        die("cannot start a server: %m");
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        close(control[0]);
        serve(broker_socket, &trainer.model, control[1], tcp[1]);
        _exit(0);
    }
    close(control[1]);
    close(tcp[1]);
    return (struct server){.pid = pid, .control = control[0], .tcp = tcp[0]};
}

static void stop_server(const struct server *server)
{
    int ending;
    shutdown(server->control, SHUT_WR);
    if (waitpid(server->pid, &ending, 0) < 0 || ending != 0)
        die("a server failed");
}

/* Returns the time at which the server, which is asleep by now, may be given its work. */
static double begin(const struct server *server, struct order order)
{
    char ready;
    write_all(server->control, &order, sizeof order);
    if (!read_all(server->control, &ready, 1))
        die("the server has gone");
    usleep(FALL_ASLEEP_MICROSECONDS);
    return now();
}

static double arrival(const struct server *server)
{
    double arrived;
    if (!read_all(server->control, &arrived, sizeof arrived))
        die("the server has gone");
    return arrived;
}

static double time_limit(enum limit limit, const struct server *server)
{
    uint64_t bytes = trainer.model.bytes;
    double began = now();
    switch (limit) {
    case LIMIT_MEMCPY:
        memcpy(trainer.target, trainer.on_host.memory, bytes);
        return now() - began;
    case LIMIT_PINNED:
        device_copy(trainer.pinned, trainer.on_gpu.memory, bytes);
        return now() - began;
    case LIMIT_TCP:
        began = begin(server, (struct order){.kind = ORDER_TCP});
        write_all(server->tcp, trainer.on_host.memory, bytes);
        break;
    case LIMIT_WAKE:
        began = begin(server, (struct order){.kind = ORDER_WAKE});
        write_all(server->control, "", 1);
        break;
    }
    return arrival(server) - began;
}

static const struct model *train(ferry_device device, uint8_t salt)
{
    const uint64_t *from = (const uint64_t *)trainer.model.memory;
    uint64_t *to = (uint64_t *)trainer.on_host.memory, words = trainer.model.span / sizeof *to;
    for (uint64_t i = 0; i < words; i++)
        to[i] = from[i] ^ salt * UINT64_C(0x0101010101010101);
    if (device == FERRY_HOST)
        return &trainer.on_host;
    device_copy(trainer.on_gpu.memory, trainer.on_host.memory, trainer.model.span);
    return &trainer.on_gpu;
}

static double time_path(const struct path *path, const struct server *server, ferry_message *draft,
                        uint8_t salt)
{
    const struct model *weights = train(path->source, salt);
    if (!path->copies) {
        MUST(ferry_fill(draft, weights->tensors, weights->count, NULL));
        MUST(ferry_synchronize(draft, deadline()));
    }
    double began = begin(server, (struct order){ORDER_RECEIVE, path->pool, salt});
    if (path->copies)
        MUST(ferry_fill(draft, weights->tensors, weights->count, NULL));
    MUST(ferry_send(server->sender, draft, NULL, deadline()));
    double took = arrival(server) - began;
    MUST(ferry_reclaim(draft, deadline()));
    return took;
}

static int compare_times(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double times[ROUNDS])
{
    qsort(times, ROUNDS, sizeof *times, compare_times);
    return times[ROUNDS / 2];
}

static void walk(const struct path *path)
{
    const struct server *server = path->is_remote ? &trainer.far : &trainer.near;
    struct model placed = model_moved(&trainer.model, trainer.model.memory, path->pool);
    ferry_layout layout = {.size = sizeof layout, .tensors = placed.tensors, .count = placed.count};
    ferry_message *draft;
    MUST(ferry_draft(trainer.client, &layout, deadline(), &draft));
    free(placed.tensors);

    /* Round ROUNDS warms up, and round 0 carries the model's true bytes. */
    double ours[ROUNDS + 1], limits[ROUNDS + 1];
    for (int round = ROUNDS; round >= 0; round--) {
        ours[round] = time_path(path, server, draft, (uint8_t)round);
        limits[round] = time_limit(path->limit, server);
    }
    ferry_release(draft, NULL);

    char rate[32] = "";
    if (path->limit != LIMIT_WAKE)
        snprintf(rate, sizeof rate, "%.1f GB/s", (double)trainer.model.bytes / median(ours) / 1e9);
    printf("%-28s %8.3f ms %9s %8.3f ms  %s\n", path->name, 1e3 * median(ours), rate,
           1e3 * median(limits), limit_names[path->limit]);
    fflush(stdout);
}

/* Prints the size for each pool, and whether the brokers should have a GPU pool. */
static void plan(const char *file)
{
    struct model model = model_load(file, false);
    uint64_t memory = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    if (HOST_COPIES * model.span > memory)
        die("with its limits and checks, the demo holds the model %d times, which is more than "
            "this "
            "host's %" PRIu64 " MiB; pass a smaller one",
            HOST_COPIES, memory / MIB);
    printf("%" PRIu64 "MiB %s\n", (2 * model.span / (64 * MIB) + 2) * 64,
           device_absence() ? "host" : "gpu");
}

static void tour(const char *far_socket, const char *far_name, const char *file)
{
    const struct model *model = &trainer.model;
    trainer.model = model_load(file, true);
    /* Before this process touches CUDA, which does not survive a fork. */
    trainer.near = start_server(NULL);
    trainer.far = start_server(far_socket);

    char far_mailbox[2 * FERRY_NAME_MAX];
    snprintf(far_mailbox, sizeof far_mailbox, "%s@%s", TOUR_MAILBOX, far_name);
    ferry_options options = {.size = sizeof options, .name = "trainer"};
    MUST(ferry_connect(&options, deadline(), &trainer.client));
    MUST(ferry_sender_open(trainer.client, TOUR_MAILBOX, NULL, deadline(), &trainer.near.sender));
    MUST(ferry_sender_open(trainer.client, far_mailbox, NULL, deadline(), &trainer.far.sender));
    trainer.on_host = model_moved(model, warm_memory(model->span), FERRY_HOST);
    trainer.target = warm_memory(model->span);
    const char *absence = device_absence();
    if (!absence) {
        trainer.on_gpu = model_moved(model, device_memory(model->span), GPU);
        trainer.pinned = device_pinned_memory(model->span);
    }

    printf("%s: %zu tensors, %.1f MB\nfrom a trainer process to a server process, median of %d "
           "rounds\n\n%-28s %11s %9s %11s\n",
           file ? basename(file) : "ResNet-50's shapes", model->count, (double)model->bytes / 1e6,
           ROUNDS, "PATH", "TIME", "RATE", "LIMIT");
    for (size_t i = 0; i < sizeof paths / sizeof *paths; i++)
        if (paths[i].source == FERRY_HOST || !absence)
            walk(&paths[i]);
    ferry_disconnect(trainer.client);
    stop_server(&trainer.near);
    stop_server(&trainer.far);
    printf("\nThe server checked every byte of every round.\n");
    if (absence)
        printf("The GPU paths were left out: %s.\n", absence);
}

int main(int argc, char **argv)
{
    if (argc >= 2 && strcmp(argv[1], "--plan") == 0)
        plan(argv[2]);
    else if (argc >= 3)
        tour(argv[1], argv[2], argv[3]);
    else
        die("run tools/demo, which starts the brokers for this program");
    return 0;
}
