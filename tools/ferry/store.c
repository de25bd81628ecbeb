/* store.c: tensors in this host's pool go to the file from where they lie. The rest (on a GPU, on
 * another host, or in shards) pass through one window, so memory does not grow with the model. */
#include "tools/ferry/store.h"

#include <errno.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "client/safetensors/safetensors.h"
#include "tools/ferry/progress.h"
#include "tools/ferry/selection.h"

#define WINDOW_BYTES (UINT64_C(32) << 20)
#define WINDOW_PIECES 1024
#define WINDOW_SECONDS_MIN 30.0 /* a short --timeout is about the wait for a message */
#define PIECE_ALIGNMENT 16

/* A run of a tensor's bytes in the file, which is a region of that tensor. */
struct piece {
    size_t tensor;
    uint64_t position;
    int64_t shape[FERRY_DIMS_MAX], offset[FERRY_DIMS_MAX];
};

struct store {
    ferry_message *message;
    safetensors_writer *writer;
    double timeout;
    bool is_lost;

    char *window;
    uint64_t capacity, used;
    size_t count;
    struct piece pieces[WINDOW_PIECES];
    ferry_read_request requests[WINDOW_PIECES];
};

static const int stopping_signals[] = {SIGINT, SIGTERM, SIGHUP};

static const safetensors_writer *_Atomic unfinished;

/* The broker delivers the message again, as after any death. */
static void abandon_and_die(int number)
{
    if (unfinished)
        safetensors_abandon(unfinished); /* NOLINT(bugprone-signal-handler): it only unlinks */
    signal(number, SIG_DFL);
    raise(number);
}

static void catch_stopping_signals(void)
{
    for (size_t i = 0; i < COUNT_OF(stopping_signals); i++) {
        struct sigaction before;
        if (sigaction(stopping_signals[i], NULL, &before) == 0 && before.sa_handler == SIG_DFL)
            signal(stopping_signals[i], abandon_and_die);
    }
}

/* `how` is SIG_BLOCK or SIG_UNBLOCK. */
static void mask_stopping_signals(int how)
{
    sigset_t stopping;
    sigemptyset(&stopping);
    for (size_t i = 0; i < COUNT_OF(stopping_signals); i++)
        sigaddset(&stopping, stopping_signals[i]);
    sigprocmask(how, &stopping, NULL);
}

static int write_run(struct store *store, size_t tensor, uint64_t position, const char *from,
                     uint64_t bytes)
{
    safetensors_error error;
    for (uint64_t done = 0; done < bytes; done += WINDOW_BYTES) {
        uint64_t step = bytes - done < WINDOW_BYTES ? bytes - done : WINDOW_BYTES;
        if (safetensors_write(store->writer, tensor, position + done, from + done, step, &error) <
            0)
            return fail("%s", error.text);
        progress_add(step);
    }
    return STATUS_DONE;
}

static int empty_window(struct store *store)
{
    int rc = store->count == 0 ? 0
                               : ferry_read(store->message, store->requests, store->count, NULL,
                                            ferry_deadline(store->timeout));
    store->is_lost = rc == -ENOLINK || rc == -EHOSTDOWN;
    int status = rc < 0 ? fail("%s", ferry_last_error()) : STATUS_DONE;
    for (size_t i = 0; i < store->count && !status; i++)
        status = write_run(store, store->pieces[i].tensor, store->pieces[i].position,
                           store->requests[i].into.data, store->requests[i].into.bytes);
    store->count = store->used = 0;
    return status;
}

static int add_piece(struct store *store, const ferry_tensor *tensor, const struct piece *piece,
                     uint64_t bytes)
{
    if ((store->count == WINDOW_PIECES || store->used + bytes > store->capacity) &&
        empty_window(store))
        return STATUS_FAILED;
    if (bytes > store->capacity) {
        free(store->window);
        store->capacity = bytes > WINDOW_BYTES ? bytes : WINDOW_BYTES;
        store->window = must(malloc(store->capacity));
    }
    struct piece *kept = &store->pieces[store->count];
    ferry_read_request *request = &store->requests[store->count++];
    *kept = *piece;
    *request = (ferry_read_request){.into = *tensor, .offset = kept->offset};
    request->into.data = store->window + store->used;
    request->into.shape = kept->shape;
    request->into.bytes = bytes;
    store->used += (bytes + PIECE_ALIGNMENT - 1) / PIECE_ALIGNMENT * PIECE_ALIGNMENT;
    return STATUS_DONE;
}

/* Cuts the region along its outermost dimension whose rows fit in the window. */
static int fetch_tensor(struct store *store, const struct selection *selection, size_t index)
{
    const ferry_tensor *tensor = &selection->tensors[index];
    const int64_t *origin = selection->offsets[index];
    struct piece piece = {.tensor = index};
    memcpy(piece.shape, tensor->shape, (size_t)tensor->ndim * sizeof *origin);
    memcpy(piece.offset, origin, (size_t)tensor->ndim * sizeof *origin);
    bool is_packed = ferry_dtype_bits(tensor->dtype) % 8 != 0;
    if (tensor->bytes <= WINDOW_BYTES || is_packed)
        return add_piece(store, tensor, &piece, tensor->bytes);

    int cut = 0;
    uint64_t row_bytes = tensor->bytes / (uint64_t)tensor->shape[0];
    while (row_bytes > WINDOW_BYTES) {
        piece.shape[cut++] = 1;
        row_bytes /= (uint64_t)tensor->shape[cut];
    }
    int64_t rows = (int64_t)(WINDOW_BYTES / row_bytes);
    while (piece.position < tensor->bytes) {
        int64_t row = (int64_t)(piece.position / row_bytes);
        for (int d = cut; d >= 0; d--) {
            piece.offset[d] = origin[d] + row % tensor->shape[d];
            row /= tensor->shape[d];
        }
        int64_t left = origin[cut] + tensor->shape[cut] - piece.offset[cut];
        piece.shape[cut] = left < rows ? left : rows;
        uint64_t bytes = (uint64_t)piece.shape[cut] * row_bytes;
        if (add_piece(store, tensor, &piece, bytes))
            return STATUS_FAILED;
        piece.position += bytes;
    }
    return STATUS_DONE;
}

static json_t *hexadecimal(const unsigned char *bytes, size_t count)
{
    char *text = must(malloc(2 * count + 1));
    for (size_t i = 0; i < count; i++)
        snprintf(text + 2 * i, 3, "%02x", bytes[i]);
    json_t *string = json_stringn(text, 2 * count);
    free(text);
    return string;
}

/* A file's metadata is an object of strings, and travels as {"metadata": {...}}. Whatever else a
 * sender put in its place is kept whole, under a key of our own. */
static void add_metadata(json_t *file_metadata, const char *raw, size_t bytes)
{
    json_t *sent = json_loadb(raw, bytes, JSON_ALLOW_NUL, NULL), *value;
    json_t *strings = json_object_get(sent, "metadata");
    bool is_only_strings = json_object_size(sent) == 1 && json_is_object(strings);
    const char *key;
    json_object_foreach (strings, key, value) {
        if (!json_is_string(value))
            is_only_strings = false;
        else if (!json_object_get(file_metadata, key))
            json_object_set(file_metadata, key, value);
    }
    json_decref(sent);
    if (is_only_strings)
        return;
    json_t *text = json_stringn(raw, bytes);
    json_object_update_missing_new(file_metadata,
                                   text ? json_pack("{s:o}", "tensorferry.metadata", text)
                                        : json_pack("{s:o}", "tensorferry.metadata.hex",
                                                    hexadecimal((const void *)raw, bytes)));
}

static int describe_file(struct store *store, const struct selection *selection)
{
    ferry_message_info info = {.size = sizeof info};
    ferry_describe(store->message, &info);
    json_t *metadata = NULL;
    for (uint32_t part = 0; part < info.parts; part++) {
        size_t bytes = 0;
        const char *raw = ferry_metadata(store->message, part, &bytes);
        if (bytes > 0)
            add_metadata(metadata = metadata ? metadata : must(json_object()), raw, bytes);
    }
    safetensors_error error;
    int rc =
        safetensors_describe(store->writer, selection->tensors, selection->count, metadata, &error);
    json_decref(metadata);
    return rc < 0 ? fail("%s", error.text) : STATUS_DONE;
}

static int write_file(struct store *store, const struct selection *selection, const char *path)
{
    safetensors_error error;
    if (safetensors_create(path, &store->writer, &error) < 0)
        return fail("%s", error.text);
    /* Fetching may wait for ever, for room in the pool. */
    unfinished = store->writer;
    mask_stopping_signals(SIG_UNBLOCK);
    int status = describe_file(store, selection);
    if (!status)
        progress_begin("receiving", selection->bytes);
    for (size_t i = 0; i < selection->count && !status; i++) {
        const ferry_tensor *tensor = &selection->tensors[i];
        status = tensor->data || tensor->bytes == 0
                     ? write_run(store, i, 0, tensor->data, tensor->bytes)
                     : fetch_tensor(store, selection, i);
    }
    if (!status)
        status = empty_window(store);
    mask_stopping_signals(SIG_BLOCK);
    unfinished = NULL;
    if (!status && safetensors_commit(store->writer, &error) < 0)
        status = fail("%s", error.text);
    safetensors_release(store->writer);
    return status;
}

int store_message(const struct call *call, ferry_message *message, const char *path, bool *is_lost)
{
    struct store *store = must(calloc(1, sizeof *store));
    store->message = message;
    store->timeout = fmax(call_seconds(call, "timeout", INFINITY), WINDOW_SECONDS_MIN);

    /* A signal never falls between the file's getting its name and the acknowledgement. */
    catch_stopping_signals();
    mask_stopping_signals(SIG_BLOCK);

    struct selection selection;
    int status = selection_make(call, message, &selection);
    if (!status)
        status = write_file(store, &selection, path);
    if (ferry_settle(message, status ? FERRY_REQUEUE : FERRY_ACKNOWLEDGE) < 0 && !status)
        status = fail("%s is written, but: %s", path, ferry_last_error());
    if (!status)
        progress_end("received", selection.count);
    mask_stopping_signals(SIG_UNBLOCK);

    *is_lost = store->is_lost;
    selection_free(&selection);
    free(store->window);
    free(store);
    return status;
}
