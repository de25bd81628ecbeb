/* doctor.c: ferry doctor, and its checks of the broker and the fabric. Clients do not load
 * libfabric, so only a broker can say which provider works. */
#include <ctype.h>
#include <glob.h>
#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "tools/ferry/findings.h"
#include "tools/ferry/launch.h"
#include "tools/ferry/report.h"
#include "tools/ferry/text.h"

#define PATIENCE_SECONDS 3.0
#define PINGS_AT_ONCE 64
#define POOL_FULL_SHARE 0.9
#define DETAIL_COLUMN 22

static const char *const verdict_names[] = {"ok", "warning", "failed"};

void found(json_t *findings, const char *check, enum verdict verdict, const char *fix,
           const char *format, ...)
{
    char detail[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail, sizeof detail, format, arguments);
    va_end(arguments);
    char *escaped = text_escape(detail);
    json_array_append_new(
        findings,
        must(json_pack("{s:s, s:s, s:s, s:s?}", "check", check, "status", verdict_names[verdict],
                       "detail", escaped, "fix", verdict == VERDICT_OK ? NULL : fix)));
    free(escaped);
}

/* The report of the broker on `socket`, or NULL with the reason in `*why`. */
static json_t *ask(const char *socket, double timeout, ferry_client **client, const char **why)
{
    ferry_options options = {.size = sizeof options,
                             .socket = socket,
                             .name = "ferry doctor",
                             .namespace_name = socket ? "default" : NULL};
    *client = NULL;
    if (ferry_connect(&options, ferry_deadline(timeout), client) < 0) {
        *why = ferry_last_error();
        return NULL;
    }
    json_t *report = report_fetch(*client, NULL, timeout);
    *why = report_error();
    return report;
}

/* The library's sentence has the cause, and after a colon or a semicolon the fix that suits it. */
static void explain_silence(json_t *findings, const char *why)
{
    const char *joint = strstr(why, "; ") ? strstr(why, "; ") : strstr(why, ": ");
    if (joint && !islower((unsigned char)joint[2]))
        joint = NULL; /* what follows is the system's name for the error */
    char *fix = text_escape(joint ? joint + 2 : "check FERRY_SOCKET, and read the broker's log");
    found(findings, "socket", VERDICT_FAILED, fix, "%.*s",
          (int)(joint ? (size_t)(joint - why) : strlen(why)), why);
    free(fix);
}

static void check_pool(json_t *findings, const json_t *pool)
{
    double used = number_of(pool, "used_bytes"), size = number_of(pool, "size_bytes");
    double reserved = number_of(pool, "reserved_bytes"), inbound = number_of(pool, "inbound_bytes");
    double waiting = number_of(pool, "waiting_bytes");
    /* What is left of the inbound share is of no use to clients. */
    bool is_full = used + fmax(reserved - inbound, 0) > POOL_FULL_SHARE * size || waiting > 0;
    found(findings, "pool", is_full ? VERDICT_WARNING : VERDICT_OK,
          "`ferry stats` shows who holds it; or raise the pool's size", "%s: %s used of %s%s",
          text_of(pool, "name"), figure_bytes(used).text, figure_bytes(size).text,
          waiting > 0 ? ", and allocations wait for room" : "");
}

static void check_broker(json_t *findings, const json_t *report)
{
    const char *version = text_of(report, "broker.version");
    found(findings, "socket", strcmp(version, ferry_version()) ? VERDICT_WARNING : VERDICT_OK,
          "run a broker and clients of the same version", "broker %s answers, version %s",
          text_of(report, "broker.name"), version);
    if (json_is_true(member(report, "broker.has_failed_reload")))
        found(findings, "settings", VERDICT_WARNING,
              "mend what `ferryd --config FILE --check` names, and send SIGHUP again",
              "the last reload was refused, and a restart with that file would fail");
    size_t i;
    json_t *item;
    json_array_foreach (member(report, "pools"), i, item)
        check_pool(findings, item);
    json_array_foreach (member(report, "fallbacks"), i, item)
        found(findings, "fallback", VERDICT_WARNING,
              "remove that cause and restart the broker, or accept the slower path", "%s: %s",
              text_of(item, "name"), text_of(item, "reason"));
}

static void check_provider(json_t *findings, const json_t *fabric, const char *verb)
{
    glob_t devices;
    bool has_rdma = glob("/sys/class/infiniband/*", 0, NULL, &devices) == 0;
    globfree(&devices);
    const char *provider = text_of(fabric, "provider");
    bool uses_rdma = strstr(provider, "verbs") || strstr(provider, "efa");
    char nics[256];
    nics_of(fabric, nics, sizeof nics);
    found(findings, "provider", has_rdma && !uses_rdma ? VERDICT_WARNING : VERDICT_OK,
          "this host has RDMA devices: install their rdma-core providers, give the broker "
          "/dev/infiniband, and set provider = verbs or efa in [fabric] to see what is missing",
          "%s %s%s%s with libfabric %s (%s)", verb, provider, *nics ? " on " : "", nics,
          text_of(fabric, "libfabric"), text_of(fabric, "reason"));
}

/* A small broker of our own chooses a provider, on loopback and with a key that nobody else has. */
static void try_fabric(json_t *findings, double timeout)
{
    char key[32], key_file[] = "/tmp/ferry-doctor-XXXXXX";
    int fd = mkstemp(key_file);
    bool has_key = fd >= 0 && getrandom(key, sizeof key, 0) == sizeof key &&
                   write(fd, key, sizeof key) == sizeof key;
    struct launch trial = {.is_trial = true};
    launch_add(&trial, "--set", "pool.host.size=16MiB");
    launch_add(&trial, "--set", "fabric.listen=127.0.0.1:0");
    launch_add(&trial, "--set", "fabric.key_file=%s", key_file);
    bool is_up = has_key && launch_start(&trial);
    if (fd >= 0) {
        close(fd);
        unlink(key_file);
    }

    ferry_client *client = NULL;
    const char *why;
    json_t *report = is_up ? ask(trial.socket, timeout, &client, &why) : NULL;
    if (report)
        check_provider(findings, member(report, "fabric"), "a broker with [fabric] would use");
    else
        found(findings, "provider", VERDICT_WARNING,
              "install libfabric (libfabric1 on Debian); `ferry run --key-file KEY -- true` shows "
              "the broker's own reason",
              "a trial broker could not open a fabric; one host works without");
    json_decref(report);
    ferry_disconnect(client);
    launch_stop(&trial);
}

struct probe {
    ferry_client *client;
    const json_t *peer;
    double timeout, took;
    char *failure;
    pthread_t thread;
    bool has_thread;
};

static void *ping_peer(void *context)
{
    struct probe *probe = context;
    double began = 0;
    for (int trip = 0; trip < 2 && !probe->failure; trip++) { /* the first one dials */
        began = seconds_now();
        if (ferry_ping(probe->client, text_of(probe->peer, "name"),
                       ferry_deadline(probe->timeout)) < 0)
            probe->failure = must(strdup(ferry_last_error()));
    }
    probe->took = seconds_now() - began;
    return NULL;
}

static void judge_peer(json_t *findings, const struct probe *probe)
{
    /* The broker remembers each name that a client has asked for, mistyped ones too. */
    bool is_hearsay = json_is_false(member(probe->peer, "is_configured")) &&
                      number_of(probe->peer, "bytes_in") == 0;
    if (!probe->failure)
        found(findings, "peer", VERDICT_OK, NULL, "%s answers in %s", text_of(probe->peer, "name"),
              figure_time(probe->took).text);
    else if (is_hearsay)
        found(findings, "peer", VERDICT_WARNING,
              "a client asked for it, and it has never answered: correct the name after the @, or "
              "run `ferry doctor` on that host",
              "%s", probe->failure);
    else
        found(findings, "peer", VERDICT_FAILED,
              "check that its ferryd runs, with the same key and provider, and that its address "
              "and data_ports are open",
              "%s", probe->failure);
}

/* Many at once, so that sixty silent peers cost one timeout and not sixty. */
static void check_peers(json_t *findings, ferry_client *client, const json_t *peers, double timeout)
{
    for (size_t first = 0; first < json_array_size(peers); first += PINGS_AT_ONCE) {
        struct probe probes[PINGS_AT_ONCE], *end = probes;
        for (size_t i = first; i < json_array_size(peers) && i < first + PINGS_AT_ONCE;
             i++, end++) {
            *end = (struct probe){
                .client = client, .peer = json_array_get(peers, i), .timeout = timeout};
            end->has_thread = pthread_create(&end->thread, NULL, ping_peer, end) == 0;
        }
        for (struct probe *probe = probes; probe < end; probe++) {
            if (probe->has_thread)
                pthread_join(probe->thread, NULL);
            else
                ping_peer(probe);
            judge_peer(findings, probe);
            free(probe->failure);
        }
    }
}

static void show(const json_t *findings)
{
    int width = terminal_columns(stdout) ? terminal_columns(stdout) - 1 : INT16_MAX;
    size_t i;
    json_t *finding;
    json_array_foreach (findings, i, finding) {
        printf("%-9s%-13s", text_of(finding, "status"), text_of(finding, "check"));
        text_print_wrapped(stdout, text_of(finding, "detail"), DETAIL_COLUMN, DETAIL_COLUMN, width);
        if (*text_of(finding, "fix"))
            text_print_wrapped(stdout, text_of(finding, "fix"),
                               printf("%*sfix: ", DETAIL_COLUMN, ""), DETAIL_COLUMN, width);
    }
}

static int run(const struct call *call)
{
    double timeout = call_seconds(call, "timeout", PATIENCE_SECONDS);
    json_t *findings = must(json_array());
    ferry_client *client;
    const char *why;
    json_t *report = ask(NULL, timeout, &client, &why);
    if (report)
        check_broker(findings, report);
    else
        explain_silence(findings, why);
    check_host(findings, report);
    if (json_is_object(member(report, "fabric")))
        check_provider(findings, member(report, "fabric"), "the broker uses");
    else
        try_fabric(findings, fmax(timeout, PATIENCE_SECONDS));
    check_peers(findings, client, member(report, "peers"), timeout);

    if (call_has(call, "json"))
        print_json(findings, 2);
    else
        show(findings);
    int status = STATUS_DONE;
    size_t i;
    json_t *finding;
    json_array_foreach (findings, i, finding)
        if (strcmp(text_of(finding, "status"), verdict_names[VERDICT_FAILED]) == 0)
            status = STATUS_FAILED;
    json_decref(findings);
    json_decref(report);
    ferry_disconnect(client);
    return status;
}

const struct command doctor_command = {
    .name = "doctor",
    .operands = "",
    .summary = "Check this host, its broker and its peers, and say what to fix",
    .details = "Checks the socket, io_uring, the limits on memory, locked memory and descriptors, "
               "huge pages, GPUs, the provider and each peer. If no broker with a fabric runs, a "
               "small one is tried on loopback. The exit status is 1 if a check has failed; a "
               "warning means that something is slower than it could be, or may run out.",
    .flags = (const struct flag[]){{"json", NULL, "print the findings as JSON", 0},
                                   {"timeout", "SECONDS",
                                    "how long a broker may take to answer; default 3", 't'},
                                   {0}},
    .run = run,
};
