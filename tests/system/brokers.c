/* tests/system/brokers.c: a test's ferryd processes, and what their stats say. */
#include <fcntl.h>
#include <netdb.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/system/scene.h"

static struct {
    struct broker brokers[BROKERS_MAX];
    int port_holders[BROKERS_MAX];
    unsigned broker_count;
} scene;

char *broker_log(const struct broker *broker)
{
    return read_text(broker->log);
}

/* Choose a free port and stay bound to it, without listening. The broker can still bind it with
 * SO_REUSEADDR, and the kernel hands it to nobody else while the broker is down. */
static int hold_port(struct broker *broker)
{
    const char *host = setting("FERRY_TEST_ADDRESS", "127.0.0.1");
    struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    assert_int_equal(getaddrinfo(host, "0", &hints, &found), 0);
    int holder = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), yes = 1;
    assert_int_equal(bind(holder, found->ai_addr, found->ai_addrlen), 0);
    assert_int_equal(setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes), 0);
    assert_int_equal(getsockname(holder, found->ai_addr, &found->ai_addrlen), 0);
    char port[8];
    assert_int_equal(
        getnameinfo(found->ai_addr, found->ai_addrlen, NULL, 0, port, sizeof port, NI_NUMERICSERV),
        0);
    snprintf(broker->address, sizeof broker->address,
             found->ai_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host, port);
    freeaddrinfo(found);
    return holder;
}

static struct broker *broker_plan(bool has_fabric)
{
    assert_true(scene.broker_count < BROKERS_MAX);
    unsigned index = scene.broker_count++;
    struct broker *broker = &scene.brokers[index];
    snprintf(broker->name, sizeof broker->name, "b%u", index);
    const char *stem = scratch_path(broker->name);
    snprintf(broker->socket, sizeof broker->socket, "%.90s.sock", stem);
    snprintf(broker->config, sizeof broker->config, "%.90s.ini", stem);
    snprintf(broker->log, sizeof broker->log, "%.90s.log", stem);
    scene.port_holders[index] = has_fabric ? hold_port(broker) : -1;
    return broker;
}

static const char *key_file(void)
{
    const char *path = scratch_path("cluster.key");
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd >= 0) {
        char key[32];
        assert_int_equal(getrandom(key, sizeof key, 0), sizeof key);
        assert_int_equal(write(fd, key, sizeof key), sizeof key);
        close(fd);
    }
    return path;
}

static void broker_configure(const struct broker *broker, const struct broker_options *options)
{
    FILE *file = fopen(broker->config, "we");
    assert_non_null(file);
    fprintf(file, "[broker]\nname = %s\nsocket = %s\n[pool.host]\nsize = %s\n", broker->name,
            broker->socket, options && options->pool_size ? options->pool_size : "64MiB");
    if (broker->address[0]) {
        fprintf(file, "[fabric]\nlisten = %s\nprovider = %s\nkey_file = %s\n%s\n", broker->address,
                setting("FERRY_TEST_PROVIDER", "tcp"), key_file(),
                setting("FERRY_TEST_FABRIC", ""));
        for (const struct broker *peer = scene.brokers; peer < scene.brokers + scene.broker_count;
             peer++)
            if (peer != broker && peer->address[0])
                fprintf(file, "[peer.%s]\naddress = %s\n", peer->name, peer->address);
    }
    fprintf(file, "%s\n", options && options->ini ? options->ini : "");
    assert_int_equal(fclose(file), 0);
}

/* libfabric 1 reads all of the kernel's symbols as it loads, for the sake of verbs. That is half of
 * what a test costs, so a broker on TCP is shown none, where it may have mounts of its own. */
static void hide_kernel_symbols(void)
{
    if (strcmp(setting("FERRY_TEST_PROVIDER", "tcp"), "tcp") == 0 && unshare(CLONE_NEWNS) == 0 &&
        mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0)
        mount("/dev/null", "/proc/kallsyms", NULL, MS_BIND, NULL);
}

static void broker_spawn(struct broker *broker)
{
    assert_int_equal(broker->pid, 0);
    const char *program = build_path("bin/ferryd");
    broker->pid = fork_tethered();
    if (broker->pid)
        return;
    int log = open(broker->log, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    dup2(log, STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    if (broker->address[0])
        hide_kernel_symbols();
    /* Otherwise each exit reads all debug information, to excuse what libfabric leaks. */
    setenv("ASAN_OPTIONS", "symbolize=0", false);
    execl(program, "ferryd", "--config", broker->config, (char *)NULL);
    perror(program);
    _exit(127);
}

static bool broker_answers(struct broker *broker)
{
    if (waitpid(broker->pid, NULL, WNOHANG) == broker->pid) {
        broker->pid = 0;
        fail_msg("%s did not start", broker->name);
    }
    ferry_options options = {.size = sizeof options, .socket = broker->socket, .name = "observer"};
    ferry_client *client;
    if (ferry_connect(&options, SOON, &client) < 0)
        return false;
    ferry_disconnect(client);
    return true;
}

void broker_restart(struct broker *broker)
{
    broker_spawn(broker);
    wait_until(broker_answers(broker));
}

struct broker *broker_start(const struct broker_options *options)
{
    struct broker *broker = broker_plan(false);
    broker_configure(broker, options);
    broker_restart(broker);
    return broker;
}

struct broker *cluster_start(unsigned count, const struct broker_options *options)
{
    struct broker *brokers = &scene.brokers[scene.broker_count];
    for (unsigned i = 0; i < count; i++)
        broker_plan(true);
    for (unsigned i = 0; i < count; i++) {
        broker_configure(&brokers[i], options);
        broker_spawn(&brokers[i]);
    }
    for (unsigned i = 0; i < count; i++)
        wait_until(broker_answers(&brokers[i]));
    return brokers;
}

struct places places_start(void **state, const struct broker_options *options)
{
    enum placement placement = ((const struct harness_case *)*state)->placement;
    struct broker *home = placement == PLACED_TOGETHER
                              ? broker_start(options)
                              : cluster_start(placement == PLACED_APART ? 3 : 2, options);
    switch (placement) {
    case PLACED_REMOTE_SENDER:
        return (struct places){home + 1, home, home};
    case PLACED_REMOTE_RECEIVER:
        return (struct places){home, home, home + 1};
    case PLACED_APART:
        return (struct places){home + 1, home, home + 2};
    default:
        return (struct places){home, home, home};
    }
}

static int broker_end(struct broker *broker, int signal_number)
{
    pid_t pid = broker->pid;
    assert_true(pid > 0);
    broker->pid = 0;
    /* In this order: a late SIGCONT would cancel the stop by which LeakSanitizer takes hold. */
    if (signal_number != SIGKILL)
        kill(pid, SIGCONT);
    kill(pid, signal_number);
    return reap(pid, PATIENCE_SECONDS);
}

void broker_stop(struct broker *broker)
{
    assert_int_equal(broker_end(broker, SIGTERM), 0);
}

void broker_kill(struct broker *broker)
{
    assert_int_equal(broker_end(broker, SIGKILL), SIGKILL);
}

const char *channel_at(const char *channel, const struct broker *home)
{
    return home->address[0] ? brief_text("%s@%s", channel, home->name) : channel;
}

bool brokers_end(bool has_passed)
{
    bool is_clean = true;
    for (unsigned i = 0; i < scene.broker_count; i++) {
        struct broker *broker = &scene.brokers[i];
        int status = broker->pid ? broker_end(broker, has_passed ? SIGTERM : SIGKILL) : 0;
        if (status && (has_passed || status != SIGKILL)) {
            print_error("%s ended with wait status %#x\n", broker->name, (unsigned)status);
            is_clean = false;
        }
    }
    for (unsigned i = 0; i < scene.broker_count; i++) {
        if (scene.port_holders[i] >= 0)
            close(scene.port_holders[i]);
        if (!is_clean || !has_passed || setting("FERRY_TEST_LOGS", NULL)) {
            char *log = broker_log(&scene.brokers[i]);
            size_t length = strlen(log), shown = 16 * KiB;
            fprintf(stderr, "---- log of %s\n%s", scene.brokers[i].name,
                    log + (length > shown ? length - shown : 0));
            free(log);
        }
    }
    memset(&scene, 0, sizeof scene);
    return is_clean;
}

/* ---- Stats --------------------------------------------------------------------------------- */

json_t *broker_stats(const struct broker *broker)
{
    ferry_client *client = client_of(broker, "observer");
    char *text;
    assert_ok(ferry_stats(client, NULL, SOON, &text));
    ferry_disconnect(client);
    json_t *stats = json_loads(text, 0, NULL);
    free(text);
    assert_non_null(stats);
    return stats;
}

json_t *stats_entry(json_t *stats, const char *list, const char *name)
{
    size_t index;
    json_t *entry;
    assert_true(json_is_array(json_object_get(stats, list)));
    json_array_foreach (json_object_get(stats, list), index, entry)
        if (strcmp(json_string_value(json_object_get(entry, "name")), name) == 0)
            return entry;
    return NULL;
}

int64_t stat_of(const struct broker *broker, const char *list, const char *name, const char *field)
{
    json_t *stats = broker_stats(broker);
    const json_t *entry = stats_entry(stats, list, name);
    if (entry && !json_is_integer(json_object_get(entry, field)))
        fail_msg("%s has no number called %s", json_dumps(entry, 0), field);
    int64_t value = entry ? json_integer_value(json_object_get(entry, field)) : -1;
    json_decref(stats);
    return value;
}

uint64_t used_bytes(const struct broker *broker)
{
    json_t *stats = broker_stats(broker), *pool;
    size_t index;
    uint64_t total = 0;
    assert_true(json_array_size(json_object_get(stats, "pools")) > 0);
    json_array_foreach (json_object_get(stats, "pools"), index, pool) {
        assert_true(json_is_integer(json_object_get(pool, "used_bytes")));
        total += (uint64_t)json_integer_value(json_object_get(pool, "used_bytes"));
    }
    json_decref(stats);
    return total;
}

void check_memory_returns(const char *file, int line)
{
    double began = seconds_now();
    for (struct broker *broker = scene.brokers; broker < scene.brokers + scene.broker_count;
         broker++)
        while (broker->pid && used_bytes(broker)) {
            if (seconds_now() - began > PATIENCE_SECONDS) {
                json_dumpf(broker_stats(broker), stderr, JSON_INDENT(1));
                print_error("\n%s still has memory in use\n", broker->name);
                _fail(file, line);
            }
            sleep_seconds(0.002 + (seconds_now() - began) / 20);
        }
}
