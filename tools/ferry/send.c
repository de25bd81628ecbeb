/* send.c: ferry send. A file's bytes are read straight into a draft, so they are copied once. */
#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tools/ferry/model.h"
#include "tools/ferry/progress.h"
#include "tools/ferry/settings.h"

struct sending {
    const char *channel;
    ferry_client *client;
    ferry_sender *sender;
    ferry_send_options options;
    ferry_device device;
    int split_dim; /* or -1 */
    uint32_t readers;
    double timeout;
};

/* Marks each tensor as this part's slice of a larger one. Returns the memory of those shapes. */
static int64_t *mark_shards(const struct sending *sending, struct model *model)
{
    size_t dimensions = 1;
    for (size_t i = 0; i < model->count; i++)
        dimensions += 2 * (size_t)model->tensors[i].ndim;
    int64_t *shapes = must(calloc(dimensions, sizeof *shapes)), *next = shapes;
    int dim = sending->split_dim;
    for (size_t i = 0; i < model->count; i++) {
        ferry_tensor *tensor = &model->tensors[i];
        if (tensor->ndim <= dim || tensor->shape[dim] > INT64_MAX / FERRY_PARTS_MAX)
            continue;
        int64_t *shape = next, *offset = mempcpy(shape, tensor->shape, tensor->ndim * sizeof *next);
        shape[dim] *= sending->options.parts;
        offset[dim] = tensor->shape[dim] * sending->options.part;
        tensor->global_shape = shape;
        tensor->global_offset = offset;
        next = offset + tensor->ndim;
    }
    return shapes;
}

static int make_draft(const struct sending *sending, struct model *model, ferry_message **draft)
{
    for (size_t i = 0; i < model->count; i++)
        model->tensors[i].device = sending->device;
    int64_t *shapes = sending->split_dim >= 0 ? mark_shards(sending, model) : NULL;
    json_t *wrapped = json_pack("{s:O}", "metadata", model->metadata);
    char *metadata = wrapped ? must(json_dumps(wrapped, JSON_COMPACT)) : NULL;
    ferry_layout layout = {.size = sizeof layout,
                           .tensors = model->tensors,
                           .count = model->count,
                           .metadata = metadata,
                           .metadata_bytes = metadata ? strlen(metadata) : 0};
    progress_wait("pool memory to send on", sending->channel);
    int rc = ferry_draft(sending->client, &layout, ferry_deadline(sending->timeout), draft);
    free(metadata);
    json_decref(wrapped);
    free(shapes);
    return rc < 0 ? fail("%s", ferry_last_error()) : STATUS_DONE;
}

/* A GPU draft is filled from `*staging`, which must last until the draft has been accepted. */
static int fill_draft(const struct sending *sending, struct model *model, ferry_message *draft,
                      char **staging)
{
    size_t count;
    progress_begin("sending", model->bytes);
    if (sending->device == FERRY_HOST)
        return model_read(model, ferry_tensors(draft, &count));

    char *next = *staging = must(malloc(model->bytes + 16 * model->count + 1));
    for (size_t i = 0; i < model->count; i++) {
        ferry_tensor *tensor = &model->tensors[i];
        tensor->data = next;
        tensor->device = FERRY_HOST;
        tensor->global_shape = tensor->global_offset = NULL;
        next += (tensor->bytes + 15) / 16 * 16;
    }
    if (model_read(model, model->tensors))
        return STATUS_FAILED;
    if (ferry_fill(draft, model->tensors, model->count, NULL) < 0)
        return fail("%s", ferry_last_error());
    return STATUS_DONE;
}

/* Gives the draft away, whatever happens. */
static int deliver(const struct sending *sending, ferry_message *draft)
{
    ferry_ticket *ticket = NULL;
    int64_t deadline = ferry_deadline(sending->timeout);
    progress_wait(channel_is(sending->channel, "mailbox") ? "the owner of" : "room in",
                  sending->channel);
    if (ferry_post(sending->sender, draft, &sending->options, NULL, deadline,
                   sending->readers ? &ticket : NULL) < 0) {
        int status = fail("%s", ferry_last_error());
        ferry_release(draft, NULL);
        return status;
    }

    int status = STATUS_DONE;
    int rc = ferry_flush(sending->sender, ferry_deadline(fmax(sending->timeout, 1)));
    if (rc < 0) {
        status = fail("%s%s", ferry_last_error(),
                      rc == -ETIMEDOUT ? "; the message may still arrive" : "");
    } else if (ticket) {
        progress_wait("the readers of", sending->channel);
        if (ferry_await_readers(ticket, sending->readers, ferry_deadline(sending->timeout)) < 0)
            status = fail("the message was sent, but: %s", ferry_last_error());
    }
    ferry_ticket_release(ticket);
    return status;
}

static int send_model(const struct sending *sending, const char *path)
{
    struct model model;
    ferry_message *draft = NULL;
    char *staging = NULL;
    int status = model_open(path, &model);
    if (!status)
        status = make_draft(sending, &model, &draft);
    if (!status)
        status = fill_draft(sending, &model, draft, &staging);
    if (!status)
        status = deliver(sending, draft);
    else
        ferry_release(draft, NULL);
    if (!status)
        progress_end("sent", model.count);
    free(staging);
    model_close(&model);
    return status;
}

static struct sending read_flags(const struct call *call)
{
    struct sending sending = {
        .channel = call->operands[0],
        .options = {.size = sizeof sending.options,
                    .version = (uint64_t)call_integer(call, "version", 0, INT64_MAX, 0),
                    .flags =
                        FERRY_SEND_GIFT | (call_has(call, "version") ? FERRY_SEND_NUMBERED : 0)},
        .device = call_device(call, "device"),
        .split_dim = (int)call_integer(call, "dim", 0, FERRY_DIMS_MAX - 1, -1),
        .readers = (uint32_t)call_integer(call, "readers", 1, INT32_MAX, 0),
        .timeout = call_seconds(call, "timeout", INFINITY),
    };
    bool is_part = call_fraction(call, "part", &sending.options.part, &sending.options.parts);
    settings_require_kind(call, "version", "topic");
    settings_require_kind(call, "finish", "queue");
    if (sending.readers > 1)
        settings_require_kind(call, "readers", "topic");
    if (call->operand_count == 1 && !call_has(call, "finish"))
        call_refuse(call, "send needs a FILE.safetensors or a model's folder after the channel");
    if (call->operand_count > 2 && call_has(call, "version"))
        call_refuse(call, "--version numbers one file or folder, not %d", call->operand_count - 1);
    if (call->operand_count > 2 && channel_is(sending.channel, "topic") &&
        model_is_shard(call->operands[call->operand_count - 1]))
        call_refuse(call, "each shard would be a version of its own, and replace the one before: "
                          "pass the model's folder instead of its files");
    if (is_part && !call_has(call, "version"))
        call_refuse(call, "--part needs the --version that the parts belong to");
    if (!is_part && sending.split_dim >= 0)
        call_refuse(call, "--dim needs --part");
    return sending;
}

static int run(const struct call *call)
{
    ferry_channel_options settings = settings_from(call);
    struct sending sending = read_flags(call);

    /* One damaged file among many stops the command before any is sent. */
    int status = STATUS_DONE;
    for (int i = 1; call->operand_count > 2 && i < call->operand_count && !status; i++) {
        struct model model;
        status = model_open(call->operands[i], &model);
        model_close(&model);
    }
    if (status || !(sending.client = attach(call)))
        return STATUS_FAILED;

    progress_wait("the home of", sending.channel);
    if (ferry_sender_open(sending.client, sending.channel, &settings,
                          ferry_deadline(call_seconds(call, "timeout", HOME_SECONDS)),
                          &sending.sender) < 0)
        status = fail("%s", ferry_last_error());
    for (int i = 1; i < call->operand_count && !status; i++) {
        status = send_model(&sending, call->operands[i]);
        if (status && i > 1)
            fail("the files before %s were sent", call->operands[i]);
    }
    if (!status && call_has(call, "finish") &&
        ferry_finish(sending.sender, ferry_deadline(sending.timeout)) < 0)
        status = fail("%s", ferry_last_error());
    progress_erase();
    ferry_disconnect(sending.client);
    return status;
}

const struct command send_command = {
    .name = "send",
    .operands = "CHANNEL FILE.safetensors...",
    .summary = "Send safetensors files or model folders",
    .details =
        "Each file becomes one message, with its names, dtypes, shapes and metadata. So does "
        "a Hugging Face folder, with all of its shards. The command returns once the "
        "channel's home has accepted the message, which then waits in this host's pool.",
    .flags =
        (const struct flag[]){
            {"timeout", "SECONDS",
             "give up when one wait takes this long; by default, wait for room and for a mailbox's "
             "owner for ever",
             't'},
            {"readers", "N", "also wait until N receivers have finished with the message", 0},
            {"version", "N", "topic: number the version; by default it takes the next number", 0},
            {"part", "I/N", "topic: this is part I of N of the version, counted from 0", 0},
            {"dim", "D", "with --part: each tensor is slice I of N equal slices along dimension D",
             0},
            {"finish", NULL, "queue: this sender has no more to send; needs no file", 0},
            {"device", "DEVICE", "put the tensors in the pool of cuda:N instead of the host's", 0},
            SETTINGS_FLAGS,
            {0}},
    .operands_min = 1,
    .operands_max = INT_MAX,
    .run = run,
};
