/* tools/bench/harness.c: see harness.h. The first process owns the scratch folder. */
#include "tools/bench/harness.h"

#include <errno.h>
#include <ftw.h>
#include <jansson.h>
#include <libgen.h>
#include <limits.h>
#include <netinet/in.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHILDREN_MAX 1024
#define CLUSTER_MAX 128
#define START_SECONDS 120

static pid_t first_process;
static cpu_set_t allowed_cores;
static char scratch[] = "/tmp/ferry-bench-XXXXXX";
static pid_t children[CHILDREN_MAX];
static size_t child_count;

static void print_line(json_t *object)
{
    REQUIRE(object && json_dumpf(object, stdout, JSON_REAL_PRECISION(6)) == 0);
    json_decref(object);
    putchar('\n');
    fflush(stdout);
}

void bench_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    if (getpid() == first_process)
        exit(1);
    kill(first_process, SIGTERM);
    _exit(1);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status, (void)type, (void)walk;
    return remove(path);
}

/* The youngest go first, so that no client sees its broker vanish. */
static void stop_children(void)
{
    while (child_count)
        bench_stop(children[child_count - 1]);
}

static void clean_up(void)
{
    stop_children();
    if (getpid() == first_process)
        nftw(scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

int bench_main(int argc, char **argv, const struct bench_case *cases, size_t count)
{
    first_process = getpid();
    for (size_t i = 0; argc == 2 && i < count; i++) {
        if (strcmp(argv[1], cases[i].name) != 0)
            continue;
        REQUIRE(sched_getaffinity(0, sizeof allowed_cores, &allowed_cores) == 0);
        struct rlimit files;
        REQUIRE(getrlimit(RLIMIT_NOFILE, &files) == 0);
        files.rlim_cur = files.rlim_max;
        REQUIRE(setrlimit(RLIMIT_NOFILE, &files) == 0);
        REQUIRE(mkdtemp(scratch) && atexit(clean_up) == 0);
        cases[i].run();
        return 0;
    }
    fprintf(stderr, "usage: %s CASE, which is one of:\n", argv[0]);
    for (size_t i = 0; i < count; i++)
        fprintf(stderr, "  %s\n", cases[i].name);
    return 2;
}

double bench_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void bench_interleave(const struct bench_side *sides, size_t count, size_t rounds,
                      double (*samples)[BENCH_ROUNDS_MAX])
{
    REQUIRE(rounds <= BENCH_ROUNDS_MAX);
    for (size_t side = 0; side < count; side++)
        sides[side].measure(sides[side].context);
    for (size_t round = 0; round < rounds; round++) {
        for (size_t turn = 0; turn < count; turn++) {
            size_t side = round % 2 ? count - 1 - turn : turn;
            samples[side][round] = sides[side].measure(sides[side].context);
        }
    }
}

static json_t *sample_list(const double *samples, size_t count)
{
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        REQUIRE(json_array_append_new(list, json_real(samples[i])) == 0);
    return list;
}

void bench_report(const char *name, const char *unit, const double *ours, const double *baseline,
                  size_t rounds, const char *note)
{
    print_line(json_pack("{ss ss so so ss*}", "case", name, "unit", unit, "ours",
                         sample_list(ours, rounds), "baseline", sample_list(baseline, rounds),
                         "note", note));
}

void bench_compare(const char *name, const char *unit, size_t rounds, struct bench_side ours,
                   struct bench_side baseline, const char *note)
{
    double samples[2][BENCH_ROUNDS_MAX];
    bench_interleave((struct bench_side[]){ours, baseline}, 2, rounds, samples);
    bench_report(name, unit, samples[0], samples[1], rounds, note);
}

typedef uint64_t words __attribute__((vector_size(16), aligned(1), may_alias));

void bench_write(void *payload, size_t bytes, uint64_t word)
{
    for (words *at = payload, *end = at + bytes / sizeof *at; at < end; at += 4)
        at[0] = at[1] = at[2] = at[3] = (words){word, word};
}

uint64_t bench_read(const void *payload, size_t bytes)
{
    words sum = {0};
    for (const words *at = payload, *end = at + bytes / sizeof *at; at < end; at += 4)
        sum += at[0] + at[1] + at[2] + at[3];
    return (sum[0] + sum[1]) / (bytes / sizeof(uint64_t));
}

void bench_pin(int core)
{
    cpu_set_t chosen = allowed_cores;
    if (core != BENCH_ANY_CORE) {
        int rank = core % CPU_COUNT(&allowed_cores);
        for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
            if (CPU_ISSET(cpu, &allowed_cores) && rank-- != 0)
                CPU_CLR(cpu, &chosen);
    }
    REQUIRE(sched_setaffinity(0, sizeof chosen, &chosen) == 0);
}

static void *map_touched(size_t bytes, int sharing)
{
    void *memory =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    REQUIRE(memory != MAP_FAILED);
    return memory;
}

void *bench_shared(size_t bytes)
{
    return map_touched(bytes, MAP_SHARED);
}

void *bench_private(size_t bytes)
{
    return map_touched(bytes, MAP_PRIVATE);
}

pid_t bench_fork(void (*run)(void *context), void *context)
{
    REQUIRE(child_count < CHILDREN_MAX);
    pid_t parent = getpid(), child = fork();
    REQUIRE(child >= 0);
    if (child) {
        children[child_count++] = child;
        return child;
    }
    child_count = 0;
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != parent)
        _exit(1);
    bench_pin(BENCH_ANY_CORE);
    run(context);
    stop_children();
    _exit(0);
}

static void execute(void *context)
{
    char **argv = context;
    dup2(STDERR_FILENO, STDOUT_FILENO);
    execvp(argv[0], argv);
    bench_fail("cannot run %s: %m", argv[0]);
}

pid_t bench_spawn(const char *const *argv)
{
    return bench_fork(execute, (void *)argv);
}

static int reap(pid_t child)
{
    size_t i = 0;
    while (i < child_count && children[i] != child)
        i++;
    REQUIRE(i < child_count);
    memmove(children + i, children + i + 1, (--child_count - i) * sizeof *children);
    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    return status;
}

void bench_join(pid_t child)
{
    int status = reap(child);
    if (status != 0)
        bench_fail("process %d ended with wait status %#x", child, status);
}

void bench_stop(pid_t child)
{
    kill(child, SIGTERM);
    reap(child);
}

static char *__attribute__((format(printf, 1, 2))) text_of(const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    REQUIRE(length >= 0);
    return text;
}

const char *bench_path(const char *name)
{
    return text_of("%s/%s", scratch, name);
}

int bench_free_port(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    REQUIRE(probe >= 0 && bind(probe, (struct sockaddr *)&address, length) == 0);
    REQUIRE(getsockname(probe, (struct sockaddr *)&address, &length) == 0);
    close(probe);
    return ntohs(address.sin_port);
}

static void await_broker(struct bench_broker broker)
{
    ferry_options options = {.size = sizeof options, .socket = broker.socket};
    int64_t deadline = ferry_deadline(START_SECONDS);
    ferry_client *client;
    while (ferry_connect(&options, deadline, &client) < 0) {
        siginfo_t end = {0};
        waitid(P_PID, (id_t)broker.pid, &end, WEXITED | WNOHANG | WNOWAIT);
        if (end.si_pid || ferry_deadline(0) > deadline)
            bench_fail("ferryd did not start: %s", ferry_last_error());
        usleep(5000);
    }
    ferry_disconnect(client);
}

struct bench_broker bench_broker(const char *name, const char *ini)
{
    static unsigned serial;
    struct bench_broker broker = {.socket = text_of("%s/%u.sock", scratch, ++serial)};
    char *config = text_of("%s/%u.ini", scratch, serial);
    FILE *file = fopen(config, "we");
    REQUIRE(file);
    fprintf(file, "[broker]\nname = %s\nsocket = %s\n%s\n", name, broker.socket, ini);
    REQUIRE(fclose(file) == 0);

    char self[PATH_MAX];
    REQUIRE(realpath("/proc/self/exe", self));
    char *ferryd = text_of("%s/ferryd", dirname(self));
    broker.pid = bench_spawn((const char *[]){ferryd, "--config", config, NULL});
    free(ferryd);
    free(config);
    await_broker(broker);
    return broker;
}

static char *write_key(void)
{
    char key[32], *path = text_of("%s/key-XXXXXX", scratch);
    int fd = mkstemp(path);
    REQUIRE(fd >= 0 && getrandom(key, sizeof key, 0) == sizeof key);
    REQUIRE(write(fd, key, sizeof key) == sizeof key && close(fd) == 0);
    return path;
}

void bench_cluster(struct bench_broker *brokers, size_t count, const char *ini, const char *fabric)
{
    int ports[CLUSTER_MAX];
    REQUIRE(count <= CLUSTER_MAX);
    for (size_t chosen = 0; chosen < count;) {
        size_t same = 0;
        ports[chosen] = bench_free_port();
        while (ports[same] != ports[chosen])
            same++;
        chosen += same == chosen;
    }
    char *key = write_key();
    for (size_t i = 0; i < count; i++) {
        char *text, *name = text_of("b%zu", i);
        size_t length;
        FILE *file = open_memstream(&text, &length);
        REQUIRE(file);
        fprintf(file, "%s\n[fabric]\nlisten = 127.0.0.1:%d\nprovider = tcp\nkey_file = %s\n%s\n",
                ini, ports[i], key, fabric ? fabric : "");
        for (size_t peer = 0; peer < count; peer++)
            if (peer != i)
                fprintf(file, "[peer.b%zu]\naddress = 127.0.0.1:%d\n", peer, ports[peer]);
        REQUIRE(fclose(file) == 0);
        brokers[i] = bench_broker(name, text);
        free(name);
        free(text);
    }
    free(key);
}

ferry_client *bench_connect(struct bench_broker broker, const ferry_options *options)
{
    ferry_options chosen = options ? *options : (ferry_options){0};
    chosen.size = sizeof chosen;
    chosen.socket = broker.socket;
    ferry_client *client;
    MUST(ferry_connect(&chosen, ferry_deadline(START_SECONDS), &client));
    return client;
}

static ferry_channel_options sized(const ferry_channel_options *options)
{
    ferry_channel_options chosen = options ? *options : (ferry_channel_options){0};
    chosen.size = sizeof chosen;
    return chosen;
}

ferry_sender *bench_sender(ferry_client *client, const char *channel,
                           const ferry_channel_options *options)
{
    ferry_channel_options chosen = sized(options);
    ferry_sender *sender;
    MUST(ferry_sender_open(client, channel, &chosen, ferry_deadline(START_SECONDS), &sender));
    return sender;
}

ferry_receiver *bench_receiver(ferry_client *client, const char *channel,
                               const ferry_channel_options *options)
{
    ferry_channel_options chosen = sized(options);
    ferry_receiver *receiver;
    MUST(ferry_receiver_open(client, channel, &chosen, ferry_deadline(START_SECONDS), &receiver));
    return receiver;
}

ferry_message *bench_draft(ferry_client *client, size_t bytes)
{
    int64_t length = (int64_t)bytes;
    ferry_tensor tensor = {.name = "x", .shape = &length, .ndim = 1, .dtype = FERRY_UINT8};
    ferry_layout layout = {.size = sizeof layout, .tensors = &tensor, .count = 1};
    ferry_message *draft;
    MUST(ferry_draft(client, &layout, FERRY_FOREVER, &draft));
    return draft;
}
