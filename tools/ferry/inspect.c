/* inspect.c: ferry inspect. It receives skeletons alone, and consumes nothing. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "tools/ferry/report.h"
#include "tools/ferry/selection.h"
#include "tools/ferry/settings.h"
#include "tools/ferry/table.h"
#include "tools/ferry/text.h"

#define SHAPE_TEXT_MAX (FERRY_DIMS_MAX * 22 + 3)
#define METADATA_SHOWN_MAX 2000

static json_t *shape_json(const int64_t *shape, int32_t ndim)
{
    json_t *array = json_array();
    for (int32_t i = 0; i < ndim; i++)
        json_array_append_new(array, json_integer(shape[i]));
    return array;
}

static const char *shape_text(const int64_t *shape, int32_t ndim, char text[SHAPE_TEXT_MAX])
{
    int used = snprintf(text, SHAPE_TEXT_MAX, "[");
    for (int32_t i = 0; i < ndim; i++)
        used += snprintf(text + used, SHAPE_TEXT_MAX - used, "%s%" PRId64, i ? "," : "", shape[i]);
    snprintf(text + used, SHAPE_TEXT_MAX - used, "]");
    return text;
}

static struct figure device_text(ferry_device device)
{
    struct figure name = {"host"};
    if (device != FERRY_HOST)
        snprintf(name.text, sizeof name.text, "cuda:%d", device - FERRY_CUDA(0));
    return name;
}

/* Metadata is opaque: it may be JSON, other text, or neither. */
static json_t *metadata_json(const ferry_message *message, uint32_t part)
{
    size_t bytes = 0;
    const char *raw = ferry_metadata(message, part, &bytes);
    if (bytes == 0)
        return json_null();
    json_t *metadata = json_loadb(raw, bytes, JSON_ALLOW_NUL, NULL);
    if (!metadata)
        metadata = json_stringn(raw, bytes);
    return metadata ? metadata : json_sprintf("(%zu bytes that are not text)", bytes);
}

static void show_json(const struct call *call, const ferry_message *message,
                      const ferry_message_info *info)
{
    size_t count;
    const ferry_tensor *tensors = ferry_tensors(message, &count);
    json_t *listed = json_array(), *metadata = json_array();
    for (const ferry_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        if (!selection_matches(call, tensor->name))
            continue;
        int32_t ndim = tensor->ndim;
        bool is_shard = tensor->global_shape;
        json_array_append_new(
            listed,
            json_pack("{s:s, s:s, s:o, s:I, s:s, s:o*, s:o*}", "name", tensor->name, "dtype",
                      ferry_dtype_name(tensor->dtype), "shape", shape_json(tensor->shape, ndim),
                      "bytes", (json_int_t)tensor->bytes, "device",
                      device_text(tensor->device).text, "global_shape",
                      is_shard ? shape_json(tensor->global_shape, ndim) : NULL, "global_offset",
                      is_shard ? shape_json(tensor->global_offset, ndim) : NULL));
    }
    for (uint32_t part = 0; part < info->parts; part++)
        json_array_append_new(metadata, metadata_json(message, part));
    json_t *document = must(
        json_pack("{s:I, s:I, s:I, s:I, s:o, s:o}", "bytes", (json_int_t)info->bytes, "version",
                  (json_int_t)info->version, "parts", (json_int_t)info->parts, "deliveries",
                  (json_int_t)info->deliveries, "metadata", metadata, "tensors", listed));
    print_json(document, 0);
    json_decref(document);
}

static void show_metadata(const ferry_message *message)
{
    json_t *metadata = metadata_json(message, 0);
    if (!json_is_null(metadata)) {
        char *text = must(json_dumps(metadata, JSON_ENCODE_ANY)), *escaped = text_escape(text);
        fputs("metadata: ", stdout);
        text_print_within(stdout, escaped, METADATA_SHOWN_MAX);
        putchar('\n');
        free(escaped);
        free(text);
    }
    json_decref(metadata);
}

static void show_text(const struct call *call, const ferry_message *message,
                      const ferry_message_info *info, int64_t position)
{
    size_t count;
    const ferry_tensor *tensors = ferry_tensors(message, &count);
    if (position > 0)
        putchar('\n');
    if (channel_is(call->operands[0], "topic"))
        printf("version %" PRIu64, info->version);
    else
        printf("message %" PRId64, position + 1);
    printf(": %zu tensor%s, %s", count, count == 1 ? "" : "s",
           figure_bytes((double)info->bytes).text);
    if (info->parts > 1)
        printf(", in %" PRIu32 " parts", info->parts);
    putchar('\n');
    show_metadata(message);

    struct table table =
        table_start("lllrl", (const char *[]){"TENSOR", "DTYPE", "SHAPE", "BYTES", "DEVICE"});
    for (const ferry_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        if (!selection_matches(call, tensor->name))
            continue;
        char shape[SHAPE_TEXT_MAX], offset[SHAPE_TEXT_MAX], whole[SHAPE_TEXT_MAX];
        table_add(&table, "%s", tensor->name);
        table_add(&table, "%s", ferry_dtype_name(tensor->dtype));
        shape_text(tensor->shape, tensor->ndim, shape);
        if (tensor->global_shape)
            table_add(&table, "%s at %s of %s", shape,
                      shape_text(tensor->global_offset, tensor->ndim, offset),
                      shape_text(tensor->global_shape, tensor->ndim, whole));
        else
            table_add(&table, "%s", shape);
        table_add(&table, "%s", figure_bytes((double)tensor->bytes).text);
        table_add(&table, "%s", device_text(tensor->device).text);
    }
    table_finish(&table, stdout, terminal_columns(stdout));
}

static int run(const struct call *call)
{
    settings_check_channel(call);
    int64_t most = call_integer(call, "count", 1, INT64_MAX, INT64_MAX), shown = 0;
    double timeout = call_seconds(call, "timeout", ANSWER_SECONDS);
    ferry_client *client = attach(call);
    if (!client)
        return STATUS_FAILED;

    ferry_channel_options options = {.size = sizeof options, .flags = FERRY_INSPECT};
    ferry_receiver *receiver;
    ferry_message *message;
    int rc = ferry_receiver_open(client, call->operands[0], &options, ferry_deadline(timeout),
                                 &receiver);
    while (!rc && shown < most && !(rc = ferry_recv(receiver, ferry_deadline(timeout), &message))) {
        ferry_message_info info = {.size = sizeof info};
        ferry_describe(message, &info);
        if (call_has(call, "json"))
            show_json(call, message, &info);
        else
            show_text(call, message, &info, shown);
        ferry_release(message, NULL);
        shown++;
    }
    int status = rc < 0 && rc != -ENODATA ? fail("%s", ferry_last_error()) : STATUS_DONE;
    if (!status && !shown && !call_has(call, "json"))
        puts("no messages");
    ferry_disconnect(client);
    return status;
}

const struct command inspect_command = {
    .name = "inspect",
    .operands = "CHANNEL",
    .summary = "Show what a channel holds, without consuming it",
    .details =
        "Prints each message's metadata and its tensors' names, dtypes and shapes. No tensor "
        "bytes move. A queue's failed messages are in queue/NAME.dead.",
    .flags =
        (const struct flag[]){
            {"json", NULL, "print one JSON object a line, for each message", 0},
            {"count", "N", "stop after N messages", 'n'},
            {"select", "PATTERN", "only the tensors whose names match; may be repeated", 's'},
            TIMEOUT_FLAG,
            {0}},
    .operands_min = 1,
    .operands_max = 1,
    .run = run,
};
