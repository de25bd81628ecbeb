/* bench.c: ferry bench. Ours and the limit take turns, since a machine's speed drifts, and each
 * figure is the median of those turns. */
#include <errno.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/ferry/limit.h"
#include "tools/ferry/partner.h"
#include "tools/ferry/report.h"
#include "tools/ferry/table.h"
#include "tools/ferry/text.h"

#define TURNS 5
#define LARGE_BYTES (UINT64_C(64) << 20)
#define POOL_SHARE 8 /* by default, a large message takes no more than this share of a pool */

struct bench {
    const char *broker; /* NULL for this host */
    char *host;         /* of that broker */
    ferry_client *client;
    ferry_sender *sender;
    double timeout, turn_seconds;
    uint64_t large_bytes;
    char *source, *target;
    ferry_message *large[PARTNER_IN_FLIGHT];
};

/* Each gives the seconds of one operation or, after saying why, a negative number. */
typedef double measurement(struct bench *bench);

static int request(struct bench *bench, const char *metadata, ferry_message **reply)
{
    static const ferry_send_options options = {.size = sizeof options,
                                               .flags = FERRY_SEND_GIFT | FERRY_SEND_REQUEST};
    ferry_message *draft = NULL;
    ferry_ticket *ticket = NULL;
    int64_t deadline = ferry_deadline(bench->timeout);
    int rc = partner_draft(bench->client, PARTNER_SMALL_BYTES, metadata, deadline, &draft);
    if (rc == 0)
        rc = ferry_post(bench->sender, draft, &options, NULL, deadline, &ticket);
    if (rc == 0)
        rc = ferry_await_reply(ticket, deadline, reply);
    else
        ferry_release(draft, NULL);
    ferry_ticket_release(ticket);
    return rc;
}

static double our_round_trip(struct bench *bench)
{
    uint64_t trips = 0;
    double began = seconds_now(), took;
    do {
        ferry_message *reply;
        if (request(bench, NULL, &reply) < 0)
            return -fail("%s", ferry_last_error());
        ferry_release(reply, NULL);
        trips++;
    } while ((took = seconds_now() - began) < bench->turn_seconds);
    return took / (double)trips;
}

/* On one host a message costs its copy into the pool. Over a link it costs the link, so there the
 * drafts are sent as they are. */
static double our_stream(struct bench *bench)
{
    size_t count, lent = bench->broker ? PARTNER_IN_FLIGHT : 1;
    ferry_tensor source = *ferry_tensors(bench->large[0], &count);
    source.data = bench->source;
    uint64_t sent = 0, returned = 0;
    double began = seconds_now();
    int rc = 0;
    do {
        int64_t deadline = ferry_deadline(bench->timeout);
        ferry_message *draft = bench->large[sent++ % lent];
        if (!bench->broker)
            rc = ferry_fill(draft, &source, 1, NULL);
        if (rc == 0)
            rc = ferry_send(bench->sender, draft, NULL, deadline);
        if (rc == 0 && sent - returned == lent)
            rc = ferry_reclaim(bench->large[returned++ % lent], deadline);
    } while (rc == 0 && seconds_now() - began < bench->turn_seconds);
    while (rc == 0 && returned < sent)
        rc = ferry_reclaim(bench->large[returned++ % lent], ferry_deadline(bench->timeout));
    return rc < 0 ? -fail("%s", ferry_last_error()) : (seconds_now() - began) / (double)sent;
}

static double plain_tcp(struct bench *bench, uint64_t bytes, bool echoes)
{
    char wish[64];
    snprintf(wish, sizeof wish, "{\"bytes\": %zu, \"echoes\": %s}", (size_t)bytes,
             echoes ? "true" : "false");
    ferry_message *reply;
    if (request(bench, wish, &reply) < 0)
        return -fail("the peer opened no plain TCP socket (%s); pass --no-limit",
                     ferry_last_error());
    size_t length = 0;
    const char *metadata = ferry_metadata(reply, 0, &length);
    json_t *offer = json_loadb(metadata, length, 0, NULL);
    int port = (int)json_integer_value(member(offer, "port"));
    json_decref(offer);
    ferry_release(reply, NULL);
    return limit_tcp(bench->host, port, bench->source, bytes, echoes, bench->turn_seconds);
}

static double bare_round_trip(struct bench *bench)
{
    return bench->broker ? plain_tcp(bench, PARTNER_SMALL_BYTES, true)
                         : limit_cache_line(bench->turn_seconds);
}

static double bare_stream(struct bench *bench)
{
    return bench->broker ? plain_tcp(bench, bench->large_bytes, false)
                         : limit_memcpy(bench->target, bench->source, bench->large_bytes,
                                        bench->turn_seconds);
}

static int compare_times(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

struct result {
    double ours, limit; /* seconds; the limit is 0 if it was not measured */
};

static int measure(struct bench *bench, measurement *ours, measurement *limit,
                   struct result *result)
{
    double times[2][TURNS] = {{0}};
    if (ours(bench) < 0) /* the first turn pays for page faults and connections */
        return STATUS_FAILED;
    for (int turn = 0; turn < TURNS; turn++)
        if ((times[0][turn] = ours(bench)) < 0 || (limit && (times[1][turn] = limit(bench)) < 0))
            return STATUS_FAILED;
    qsort(times[0], TURNS, sizeof(double), compare_times);
    qsort(times[1], TURNS, sizeof(double), compare_times);
    *result = (struct result){times[0][TURNS / 2], times[1][TURNS / 2]};
    return STATUS_DONE;
}

static void show_json(const struct bench *bench, struct result trip, struct result stream)
{
    double bytes = (double)bench->large_bytes;
    json_t *document = must(
        json_pack("{s:s?, s:{s:i, s:f, s:o?}, s:{s:I, s:f, s:o?}}", "broker", bench->broker,
                  "round_trip", "bytes", PARTNER_SMALL_BYTES, "seconds", trip.ours, "limit_seconds",
                  trip.limit ? json_real(trip.limit) : NULL, "stream", "bytes", (json_int_t)bytes,
                  "bytes_per_second", bytes / stream.ours, "limit_bytes_per_second",
                  stream.limit ? json_real(bytes / stream.limit) : NULL));
    print_json(document, 2);
    json_decref(document);
}

static void show_text(const struct bench *bench, const json_t *report, struct result trip,
                      struct result stream)
{
    char *route = report_route(report, bench->broker), nics[256];
    printf("%s%s\n\n", route, bench->broker ? "" : ", by shared memory");
    free(route);
    double bytes = (double)bench->large_bytes;
    struct table table = table_start("lrrl", (const char *[]){"WORK", "TENSORFERRY", "LIMIT", ""});
    table_add(&table, "round trip of 4 KiB");
    table_add(&table, "%s", figure_time(trip.ours).text);
    table_add(&table, "%s", trip.limit ? figure_time(trip.limit).text : "-");
    table_add(&table, "%s", !trip.limit ? "" : bench->broker ? "plain TCP" : "one cache line");
    table_add(&table, "%s of %s", bench->broker ? "stream" : "copy and send",
              figure_bytes(bytes).text);
    table_add(&table, "%s", figure_rate(bytes / stream.ours).text);
    table_add(&table, "%s", stream.limit ? figure_rate(bytes / stream.limit).text : "-");
    table_add(&table, "%s", !stream.limit ? "" : bench->broker ? "plain TCP" : "memcpy");
    double line_rate = limit_line_rate(nics_of(member(report, "fabric"), nics, sizeof nics));
    if (bench->broker && line_rate > 0) {
        table_add(&table, "%s", "");
        table_add(&table, "%s", "");
        table_add(&table, "%s", figure_rate(line_rate).text);
        table_add(&table, "line rate of %s", nics);
    }
    table_finish(&table, stdout, terminal_columns(stdout));
}

static double host_pool_bytes(struct bench *bench, const char *broker)
{
    json_t *report = report_fetch(bench->client, broker, bench->timeout);
    double bytes = number_of(json_array_get(member(report, "pools"), 0), "size_bytes");
    json_decref(report);
    return bytes;
}

static int prepare(struct bench *bench, const char *mailbox)
{
    ferry_message *reply;
    if (ferry_sender_open(bench->client, mailbox, NULL, ferry_deadline(bench->timeout),
                          &bench->sender) < 0)
        return fail("%s", ferry_last_error());
    int rc = request(bench, NULL, &reply);
    if (rc == -ETIMEDOUT && bench->broker)
        return fail("nobody answers on %s; run `ferry bench --serve` on that host", bench->broker);
    if (rc < 0)
        return fail("%s", ferry_last_error());
    ferry_release(reply, NULL);

    if (!bench->large_bytes) {
        double pool = fmin(host_pool_bytes(bench, NULL), host_pool_bytes(bench, bench->broker));
        bench->large_bytes = (uint64_t)fmax(fmin(LARGE_BYTES, pool / POOL_SHARE), 1);
    }
    size_t bytes = bench->large_bytes, room = bytes + PARTNER_SMALL_BYTES, count;
    bench->source = memset(must(malloc(room)), 1, room);
    bench->target = bench->broker ? NULL : memset(must(malloc(room)), 2, room);
    for (int i = 0; i < (bench->broker ? PARTNER_IN_FLIGHT : 1); i++) {
        if (partner_draft(bench->client, bytes, NULL, ferry_deadline(bench->timeout),
                          &bench->large[i]))
            return fail("%s", ferry_last_error());
        memset(ferry_tensors(bench->large[i], &count)->data, 1, bytes);
    }
    return STATUS_DONE;
}

static int compare(const struct call *call, struct bench *bench, const char *mailbox)
{
    if (prepare(bench, mailbox))
        return STATUS_FAILED;
    json_t *report = report_fetch(bench->client, NULL, bench->timeout);
    if (bench->broker) {
        const json_t *peer = report_peer(report, bench->broker);
        bench->host = host_of(peer ? text_of(peer, "address") : bench->broker);
    }
    bool has_limit = !call_has(call, "no-limit");
    struct result trip, stream;
    int status = measure(bench, our_round_trip, has_limit ? bare_round_trip : NULL, &trip) ||
                 measure(bench, our_stream, has_limit ? bare_stream : NULL, &stream);
    if (!status && call_has(call, "json"))
        show_json(bench, trip, stream);
    else if (!status)
        show_text(bench, report, trip, stream);
    json_decref(report);
    return status;
}

static int run(const struct call *call)
{
    struct bench bench = {
        .broker = call->operands[0],
        .timeout = call_seconds(call, "timeout", ANSWER_SECONDS),
        .turn_seconds = call_seconds(call, "seconds", 3) / (2 * (2 * TURNS + 1)),
        .large_bytes = call_bytes(call, "size", 0),
    };
    if (bench.large_bytes > PARTNER_BYTES_MAX)
        call_refuse(call, "--size is at most %s", figure_bytes(PARTNER_BYTES_MAX).text);
    if (call_has(call, "serve") && bench.broker)
        call_refuse(call, "--serve answers on this host's broker, so it takes no BROKER");
    if (call_has(call, "serve"))
        return partner_serve(call, PARTNER_MAILBOX);
    if (!(bench.client = attach(call)))
        return STATUS_FAILED;

    char mailbox[2 * FERRY_NAME_MAX];
    pid_t partner = 0;
    if (bench.broker) {
        snprintf(mailbox, sizeof mailbox, "%s@%s", PARTNER_MAILBOX, bench.broker);
    } else {
        snprintf(mailbox, sizeof mailbox, "%s-%.0f", PARTNER_MAILBOX, seconds_now() * 1e9);
        if ((partner = fork()) == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            _exit(partner_serve(call, mailbox));
        }
    }
    int status = partner < 0 ? fail("cannot start a process: %m") : compare(call, &bench, mailbox);
    if (partner > 0 && kill(partner, SIGKILL) == 0)
        waitpid(partner, NULL, 0);
    for (int i = 0; i < PARTNER_IN_FLIGHT; i++)
        ferry_release(bench.large[i], NULL);
    ferry_disconnect(bench.client);
    free(bench.source);
    free(bench.target);
    free(bench.host);
    return status;
}

const struct command bench_command = {
    .name = "bench",
    .operands = "[BROKER]",
    .summary = "Measure this host or a link, beside its limit",
    .details = "Times small round trips and a stream of large messages between two processes. On "
               "this host, the limits are one cache line's round trip and memcpy.\n"
               "For a link, run `ferry bench --serve` on BROKER's host first. The limit is then a "
               "plain TCP connection between the two commands, to a free port, and the line rate "
               "of any RDMA devices.",
    .flags =
        (const struct flag[]){
            {"serve", NULL, "answer other hosts' measurements until a signal comes", 0},
            {"size", "SIZE", "of a large message; default 64MiB, or an eighth of a smaller pool",
             0},
            {"seconds", "SECONDS", "to measure for in all; default 3", 0},
            {"no-limit", NULL, "measure tensorferry alone", 0},
            {"json", NULL, "print the figures as JSON", 0},
            TIMEOUT_FLAG,
            {0}},
    .operands_max = 1,
    .run = run,
};
