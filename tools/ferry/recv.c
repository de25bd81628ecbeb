/* recv.c: ferry recv. It takes a message only when it could write a file, and acknowledges one only
 * when that file is safely in place. */
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/safetensors/safetensors.h"
#include "tools/ferry/progress.h"
#include "tools/ferry/settings.h"
#include "tools/ferry/store.h"

struct receiving {
    const struct call *call;
    const char *channel, *output;
    ferry_channel_options options;
    ferry_client *client;
    ferry_receiver *receiver;
    double timeout;
    bool follows;
    uint64_t number; /* the next {n} */
};

static char *expand(const char *output, uint64_t number, uint64_t version)
{
    char *path;
    size_t length;
    FILE *out = must(open_memstream(&path, &length));
    while (*output) {
        if (strncmp(output, "{n}", strlen("{n}")) == 0) {
            fprintf(out, "%06" PRIu64, number);
            output += strlen("{n}");
        } else if (strncmp(output, "{version}", strlen("{version}")) == 0) {
            fprintf(out, "%" PRIu64, version);
            output += strlen("{version}");
        } else {
            fputc(*output++, out);
        }
    }
    fclose(out);
    return must(path);
}

/* {n} passes over files that exist, so a second run adds to what the first one received. */
static char *next_path(struct receiving *receiving, uint64_t version)
{
    for (;; receiving->number++) {
        char *path = expand(receiving->output, receiving->number, version);
        if (!strstr(receiving->output, "{n}") || access(path, F_OK) < 0)
            return path;
        free(path);
    }
}

static int check_output(struct receiving *receiving)
{
    safetensors_writer *writer = NULL;
    safetensors_error error;
    char *path = next_path(receiving, 0);
    int rc = safetensors_create(path, &writer, &error);
    safetensors_release(writer);
    free(path);
    return rc < 0 ? fail("%s", error.text) : STATUS_DONE;
}

static int open_receiver(struct receiving *receiving)
{
    ferry_receiver_close(receiving->receiver);
    receiving->receiver = NULL;
    return ferry_receiver_open(
        receiving->client, receiving->channel, &receiving->options,
        ferry_deadline(call_seconds(receiving->call, "timeout", HOME_SECONDS)),
        &receiving->receiver);
}

static int take(struct receiving *receiving, ferry_message **message)
{
    progress_wait("a message on", receiving->channel);
    int rc = ferry_recv(receiving->receiver, ferry_deadline(receiving->timeout), message);
    if (rc != -EMSGSIZE || (receiving->options.flags & FERRY_LAZY))
        return rc;
    /* The version is larger than this host's pool, so walk it through a window instead. */
    receiving->options.flags |= FERRY_LAZY;
    rc = open_receiver(receiving);
    return rc < 0 ? rc
                  : ferry_recv(receiving->receiver, ferry_deadline(receiving->timeout), message);
}

static int keep(struct receiving *receiving, ferry_message *message, bool *is_lost)
{
    ferry_message_info info = {.size = sizeof info};
    ferry_describe(message, &info);
    char *path = next_path(receiving, info.version);
    int status = store_message(receiving->call, message, path, is_lost);
    ferry_release(message, NULL);
    if (!status && (receiving->follows || strcmp(path, receiving->output) != 0)) {
        puts(path);
        fflush(stdout);
    }
    free(path);
    return status;
}

static int receive(struct receiving *receiving, int64_t wanted)
{
    int outcome = STATUS_DONE;
    while (wanted > 0) {
        ferry_message *message;
        int rc = take(receiving, &message);
        if (rc == -ENODATA && receiving->follows)
            break;
        bool is_lost = rc == -ENOLINK || rc == -EHOSTDOWN;
        int status = rc < 0 ? fail("%s", ferry_last_error()) : keep(receiving, message, &is_lost);
        /* A follower outlives the peers that come and go. */
        if (status && !(receiving->follows && is_lost && receiving->receiver))
            return status;
        if (rc == -ENOLINK && !channel_is(receiving->channel, "topic"))
            outcome = STATUS_FAILED;
        wanted -= !status;
        if (wanted > 0 && check_output(receiving))
            return STATUS_FAILED;
    }
    return outcome;
}

static struct receiving read_flags(const struct call *call)
{
    struct receiving receiving = {
        .call = call,
        .channel = call->operands[0],
        .options = settings_from(call),
        .output = call_text(call, "output"),
        .timeout = call_seconds(call, "timeout", INFINITY),
        .follows = call_has(call, "follow") || call_integer(call, "count", 1, INT64_MAX, 1) > 1,
    };
    bool is_topic = channel_is(receiving.channel, "topic");
    uint32_t part, parts;
    bool is_sliced = call_fraction(call, "part", &part, &parts);
    settings_require_kind(call, "all-versions", "topic");
    if (!receiving.output)
        call_refuse(call, "recv needs --output FILE.safetensors");
    if (strcmp(receiving.output, "-") == 0)
        call_refuse(call, "recv writes a file, never standard output: give --output a file's name");
    if (call_integer(call, "dim", 0, FERRY_DIMS_MAX - 1, -1) >= 0 && !is_sliced)
        call_refuse(call, "--dim needs --part");
    if (!is_topic && strstr(receiving.output, "{version}"))
        call_refuse(call, "only a topic has a {version}: put {n} in the name instead");
    if (!is_topic && receiving.follows && !strstr(receiving.output, "{n}"))
        call_refuse(call, "each message would replace the one before: put {n} in the name");

    /* A whole version is better pulled into the pool, where this host's subscribers share it and
     * other hosts can fetch it. Nothing else gains from lying there. */
    if (!is_topic || is_sliced || call_has(call, "select") || call_has(call, "lazy"))
        receiving.options.flags |= FERRY_LAZY;
    if (call_has(call, "all-versions"))
        receiving.options.flags |= FERRY_ALL_VERSIONS;
    return receiving;
}

static int run(const struct call *call)
{
    struct receiving receiving = read_flags(call);
    int64_t wanted = call_integer(call, "count", 1, INT64_MAX, receiving.follows ? INT64_MAX : 1);
    signal(SIGXFSZ, SIG_IGN); /* so that `ulimit -f` gives an error like any full disk */
    if (check_output(&receiving) || !(receiving.client = attach(call)))
        return STATUS_FAILED;
    progress_wait("the home of", receiving.channel);
    int status = open_receiver(&receiving) < 0 ? fail("%s", ferry_last_error())
                                               : receive(&receiving, wanted);
    progress_erase();
    ferry_disconnect(receiving.client);
    return status;
}

const struct command recv_command = {
    .name = "recv",
    .operands = "CHANNEL --output FILE.safetensors",
    .summary = "Receive a message into a safetensors file",
    .details = "The file appears whole or not at all, and the message is acknowledged only after "
               "that. Sharded tensors are joined. A message from another host may be larger than "
               "this host's pool.\n"
               "In the file's name, {version} stands for a topic's version and {n} for the first "
               "number that is not taken. Such names are printed as their files appear.",
    .flags =
        (const struct flag[]){
            {"output", "FILE", "the file to write or replace", 'o'},
            {"timeout", "SECONDS",
             "fail if no message comes for this long; by default, wait for ever", 't'},
            {"follow", NULL, "keep receiving, until a queue ends or a signal comes", 'f'},
            {"count", "N", "follow, and stop after N messages", 'n'},
            {"all-versions", NULL,
             "topic: take every version and make publishers wait, instead of skipping to the "
             "latest",
             0},
            {"select", "PATTERN",
             "only the tensors whose names match, as in 'h.0.*'; only their bytes cross the "
             "network; may be repeated",
             's'},
            {"part", "I/N",
             "only slice I of N of each tensor, counted from 0 and cut as torch.chunk() cuts", 0},
            {"dim", "D", "with --part: cut along dimension D, not 0; tensors without it come whole",
             0},
            {"lazy", NULL, "topic: never hold the whole version in this host's pool", 0},
            SETTINGS_FLAGS,
            {0}},
    .operands_min = 1,
    .operands_max = 1,
    .run = run,
};
