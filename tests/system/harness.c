/* tests/system/harness.c: the processes and files of one test, and the helpers of harness.h.
 *
 * Every process is started with a parent-death signal, so none survives even a crash of the test
 * program. Only the main thread may start or end one. */
#include "tests/system/harness.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <netdb.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHILDREN_MAX 64

struct child {
    pid_t pid;
    int reports;
};

static struct {
    char folder[40];
    struct broker brokers[BROKERS_MAX];
    int port_holders[BROKERS_MAX];
    unsigned broker_count;
    struct child children[CHILDREN_MAX];
    bool has_passed;
} scene;

static int report_fd = -1;

static const char *setting(const char *name, const char *otherwise)
{
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

__attribute__((format(printf, 1, 2))) static const char *brief_text(const char *format, ...)
{
    static _Thread_local char texts[17][PATH_MAX];
    static _Thread_local unsigned next;
    char *text = texts[next++ % COUNT_OF(texts)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, PATH_MAX, format, arguments);
    va_end(arguments);
    return text;
}

/* ---- Tests --------------------------------------------------------------------------------- */

__attribute__((constructor)) static void apply_filter(void)
{
    cmocka_set_test_filter(setting("FERRY_TEST_FILTER", NULL));
    cmocka_set_skip_filter(setting("FERRY_TEST_SKIP", NULL));
    setvbuf(stdout, NULL, _IOLBF, 0);
}

bool is_long_form(void)
{
    return strcmp(setting("FERRY_FULL", "0"), "1") == 0;
}

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

void sleep_seconds(double seconds)
{
    struct timespec left = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
    while (nanosleep(&left, &left) < 0 && errno == EINTR)
        continue;
}

void check_status(int status, int expected, const char *call, const char *file, int line)
{
    if (status == expected)
        return;
    print_error("%s\n  gave %s, not %s%s%s\n", call,
                status < 0 ? strerrorname_np(-status) : "success",
                expected ? strerrorname_np(-expected) : "0", status < 0 ? ": " : "",
                status < 0 ? ferry_last_error() : "");
    _fail(file, line);
}

void check_contains(const char *text, const char *part, const char *file, int line)
{
    if (strstr(text, part))
        return;
    print_error("\"%s\" is missing from: %s\n", part, text);
    _fail(file, line);
}

void keep_waiting(double began, const char *condition, const char *file, int line)
{
    double waited = seconds_now() - began;
    if (waited > PATIENCE_SECONDS) {
        print_error("still not true: %s\n", condition);
        _fail(file, line);
    }
    sleep_seconds(0.0005 + waited / 20);
}

const char *scratch_path(const char *name)
{
    if (!scene.folder[0]) {
        /* Not $TMPDIR, which may be too long for a socket's path. */
        strcpy(scene.folder, "/tmp/ferry-test-XXXXXX");
        assert_non_null(mkdtemp(scene.folder));
    }
    return brief_text("%s/%s", scene.folder, name);
}

const char *build_path(const char *name)
{
    const char *build = setting("FERRY_BUILD", NULL);
    if (build)
        return brief_text("%s/%s", build, name);
    char program[PATH_MAX];
    assert_non_null(realpath("/proc/self/exe", program));
    *strrchr(program, '/') = '\0';
    return brief_text("%s/../%s", program, name);
}

/* ---- Processes ----------------------------------------------------------------------------- */

static pid_t fork_tethered(void)
{
    pid_t parent = getpid();
    fflush(NULL);
    pid_t pid = fork();
    assert_true(pid >= 0);
    if (pid == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != parent))
        _exit(1);
    return pid;
}

/* The wait status of a process that should be ending. One that lingers is killed. */
static int reap(pid_t pid, double patience)
{
    int status = 0;
    for (double began = seconds_now(); waitpid(pid, &status, WNOHANG) == 0;) {
        double waited = seconds_now() - began;
        if (waited > patience)
            kill(pid, SIGKILL);
        sleep_seconds(waited < 0.2 ? 0.0005 : 0.01);
    }
    return status;
}

void process_pause(pid_t pid)
{
    int status;
    assert_true(pid > 0);
    assert_int_equal(kill(pid, SIGSTOP), 0);
    assert_int_equal(waitpid(pid, &status, WUNTRACED), pid);
    assert_true(WIFSTOPPED(status));
}

void process_resume(pid_t pid)
{
    assert_true(pid > 0);
    assert_int_equal(kill(pid, SIGCONT), 0);
}

unsigned process_descriptors(pid_t pid)
{
    DIR *folder = opendir(brief_text("/proc/%d/fd", pid));
    assert_non_null(folder);
    unsigned count = 0;
    for (const struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

static char *read_text(const char *path)
{
    FILE *file = fopen(path, "re");
    char *text = NULL;
    size_t capacity = 0;
    bool has_text = file && getdelim(&text, &capacity, '\0', file) > 0;
    if (file)
        fclose(file);
    if (has_text)
        return text;
    free(text);
    return strdup("");
}

uint64_t process_resident_bytes(pid_t pid)
{
    char *status = read_text(brief_text("/proc/%d/status", pid));
    const char *field = strstr(status, "RssAnon:");
    assert_non_null(field);
    uint64_t bytes = strtoull(field + strlen("RssAnon:"), NULL, 10) * KiB;
    free(status);
    return bytes;
}

double process_cpu_seconds(pid_t pid)
{
    clockid_t clock;
    struct timespec used;
    assert_int_equal(clock_getcpuclockid(pid, &clock), 0);
    assert_int_equal(clock_gettime(clock, &used), 0);
    return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

static struct child *child_record(pid_t pid)
{
    unsigned index = 0;
    while (scene.children[index].pid != pid)
        assert_true(++index < CHILDREN_MAX);
    return &scene.children[index];
}

pid_t child_start(void (*body)(void *argument), void *argument)
{
    struct child *child = child_record(0);
    int ends[2];
    assert_int_equal(pipe2(ends, O_CLOEXEC), 0);
    pid_t pid = fork_tethered();
    if (pid == 0) {
        /* Otherwise cmocka would catch a failure and run the remaining tests in the child. */
        static const int caught[] = {SIGFPE, SIGILL, SIGSEGV, SIGBUS, SIGSYS};
        for (size_t i = 0; i < COUNT_OF(caught); i++)
            signal(caught[i], SIG_DFL);
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        report_fd = ends[1];
        body(argument);
        fflush(NULL);
        _exit(0);
    }
    close(ends[1]);
    *child = (struct child){.pid = pid, .reports = ends[0]};
    return pid;
}

static int child_reap(pid_t pid)
{
    struct child *child = child_record(pid);
    close(child->reports);
    child->pid = 0;
    return reap(pid, 3 * PATIENCE_SECONDS);
}

void child_join(pid_t child)
{
    assert_int_equal(child_reap(child), 0);
}

void child_kill(pid_t child)
{
    assert_true(child > 0);
    kill(child, SIGKILL);
    int status = child_reap(child);
    assert_true(status == SIGKILL || status == 0);
}

void child_report(void)
{
    assert_int_equal(write(report_fd, "", 1), 1);
}

_Noreturn void child_report_and_hang(void)
{
    child_report();
    for (;;)
        pause();
}

void child_await(pid_t child)
{
    struct pollfd reports = {.fd = child_record(child)->reports, .events = POLLIN};
    char report;
    if (poll(&reports, 1, (int)(3000 * PATIENCE_SECONDS)) != 1 || read(reports.fd, &report, 1) != 1)
        fail_msg("child %d did not report", child);
}

/* ---- Brokers ------------------------------------------------------------------------------- */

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
    kill(pid, signal_number);
    kill(pid, SIGCONT);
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

void harness_run(void **state)
{
    ((const struct harness_case *)*state)->test(state);
    scene.has_passed = true;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

int harness_teardown(void **state)
{
    (void)state;
    for (unsigned i = 0; i < CHILDREN_MAX; i++)
        if (scene.children[i].pid) {
            kill(scene.children[i].pid, SIGKILL);
            child_reap(scene.children[i].pid);
        }
    int result = 0;
    for (unsigned i = 0; i < scene.broker_count; i++) {
        struct broker *broker = &scene.brokers[i];
        int status = broker->pid ? broker_end(broker, scene.has_passed ? SIGTERM : SIGKILL) : 0;
        if (status && (scene.has_passed || status != SIGKILL)) {
            print_error("%s ended with wait status %#x\n", broker->name, (unsigned)status);
            result = -1;
        }
    }
    for (unsigned i = 0; i < scene.broker_count; i++) {
        if (scene.port_holders[i] >= 0)
            close(scene.port_holders[i]);
        if (result || !scene.has_passed || setting("FERRY_TEST_LOGS", NULL)) {
            char *log = broker_log(&scene.brokers[i]);
            size_t length = strlen(log), shown = 16 * KiB;
            fprintf(stderr, "---- log of %s\n%s", scene.brokers[i].name,
                    log + (length > shown ? length - shown : 0));
            free(log);
        }
    }
    if (scene.folder[0])
        nftw(scene.folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    memset(&scene, 0, sizeof scene);
    return result;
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

/* ---- Clients and tensors ------------------------------------------------------------------- */

ferry_client *client_of(const struct broker *broker, const char *name)
{
    ferry_options options = {.size = sizeof options, .socket = broker->socket, .name = name};
    ferry_client *client;
    assert_ok(ferry_connect(&options, SOON, &client));
    return client;
}

ferry_sender *sender_of(ferry_client *client, const char *channel,
                        const ferry_channel_options *options)
{
    ferry_sender *sender;
    assert_ok(ferry_sender_open(client, channel, options, SOON, &sender));
    return sender;
}

ferry_receiver *receiver_of(ferry_client *client, const char *channel,
                            const ferry_channel_options *options)
{
    ferry_receiver *receiver;
    assert_ok(ferry_receiver_open(client, channel, options, SOON, &receiver));
    return receiver;
}

static uint64_t pattern_word(uint64_t seed, size_t offset)
{
    uint64_t word =
        (seed + 1) * UINT64_C(0x9e3779b97f4a7c15) + offset * UINT64_C(0x2545f4914f6cdd1d);
    return word ^ word >> 29;
}

void pattern_fill(void *memory, size_t bytes, uint64_t seed)
{
    size_t whole = bytes & ~(size_t)7;
    for (size_t at = 0; at < whole; at += 8)
        memcpy((char *)memory + at, &(uint64_t){pattern_word(seed, at)}, 8);
    if (whole < bytes)
        memcpy((char *)memory + whole, &(uint64_t){pattern_word(seed, whole)}, bytes - whole);
}

bool pattern_matches(const void *memory, size_t bytes, uint64_t seed)
{
    size_t whole = bytes & ~(size_t)7;
    for (size_t at = 0; at < whole; at += 8) {
        uint64_t word;
        memcpy(&word, (const char *)memory + at, 8);
        if (word != pattern_word(seed, at))
            return false;
    }
    return whole == bytes || memcmp((const char *)memory + whole,
                                    &(uint64_t){pattern_word(seed, whole)}, bytes - whole) == 0;
}

ferry_message *pattern_draft(ferry_client *client, size_t bytes, uint64_t seed)
{
    int64_t shape = (int64_t)bytes;
    ferry_tensor tensor = {.name = "data", .dtype = FERRY_UINT8, .ndim = 1, .shape = &shape};
    ferry_layout layout = {sizeof layout, &tensor, 1, &seed, sizeof seed};
    ferry_message *draft;
    assert_ok(ferry_draft(client, &layout, SOON, &draft));
    size_t count;
    pattern_fill(ferry_tensors(draft, &count)->data, bytes, seed);
    return draft;
}

uint64_t pattern_seed(const ferry_message *message)
{
    uint64_t seed;
    size_t metadata_bytes, count;
    const void *metadata = ferry_metadata(message, 0, &metadata_bytes);
    assert_int_equal(metadata_bytes, sizeof seed);
    memcpy(&seed, metadata, sizeof seed);
    const ferry_tensor *tensor = ferry_tensors(message, &count);
    assert_int_equal(count, 1);
    assert_true(pattern_matches(tensor->data, tensor->bytes, seed));
    return seed;
}

void send_pattern(ferry_client *client, ferry_sender *sender, size_t bytes, uint64_t seed)
{
    ferry_message *draft = pattern_draft(client, bytes, seed);
    assert_ok(ferry_send(sender, draft, NULL, SOON));
    ferry_release(draft, NULL);
}

ferry_message *receive(ferry_receiver *receiver)
{
    ferry_message *message;
    assert_ok(ferry_recv(receiver, SOON, &message));
    return message;
}

uint64_t consume_pattern(ferry_receiver *receiver)
{
    ferry_message *message = receive(receiver);
    uint64_t seed = pattern_seed(message);
    assert_ok(ferry_settle(message, FERRY_ACKNOWLEDGE));
    ferry_release(message, NULL);
    return seed;
}

ferry_message_info info_of(const ferry_message *message)
{
    ferry_message_info info = {.size = sizeof info};
    ferry_describe(message, &info);
    return info;
}
