/* client/core/message.c: a message's life, and what can be asked of it. */
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "client/core/port.h"
#include "client/gpu/gpu.h"
#include "common/skeleton.h"

#define SPARE_BYTES_MOST (8 << 20)

bool array_grow(void *array, size_t *capacity, size_t count, size_t item_bytes)
{
    void *items;
    size_t wanted = count > 2 * *capacity ? count : 2 * *capacity;
    memcpy(&items, array, sizeof items);
    if (!(items = reallocarray(items, wanted, item_bytes)))
        return false;
    memcpy(array, &items, sizeof items);
    *capacity = wanted;
    return true;
}

/* ---- Life ---- */

static size_t footprint(const ferry_message *message)
{
    return sizeof *message + message->skeletons_capacity +
           message->tensors_capacity * (sizeof(ferry_tensor) + sizeof(pool_address)) +
           message->copies_capacity * sizeof(struct copy);
}

static void message_free(ferry_message *message)
{
    free(message->skeletons);
    free(message->tensors);
    free(message->addresses);
    free(message->parts);
    free(message->pieces);
    free(message->copies);
    free(message);
}

/* Apart, since the two kinds use different arrays. */
static struct list *spares(ferry_client *client, bool is_draft)
{
    return is_draft ? &client->spare_drafts : &client->spare_received;
}

void message_free_spares(ferry_client *client)
{
    for (int is_draft = 0; is_draft < 2; is_draft++)
        list_each (node, spares(client, is_draft))
            message_free(owner_of(node, ferry_message, spare));
}

ferry_message *message_new(ferry_client *client, bool is_draft)
{
    const size_t kept_bytes = offsetof(ferry_message, tensor_count);
    struct list *spare = list_pop(spares(client, is_draft));
    ferry_message *message =
        spare ? owner_of(spare, ferry_message, spare) : calloc(1, sizeof *message);
    if (!message)
        return NULL;
    client->spare_bytes -= message->spare_bytes;
    memset((char *)message + kept_bytes, 0, sizeof *message - kept_bytes);
    message->client = client;
    message->is_draft = is_draft;
    message->holds = 1;
    list_init(&message->loans);
    client->references++;
    return message;
}

ferry_message *message_received(struct endpoint *endpoint, const struct slot_body *slot,
                                uint64_t token)
{
    ferry_message *message = message_new(endpoint->port->client, false);
    if (!message)
        return NULL;
    message->endpoint = endpoint;
    message->token = token;
    message->port_handle = endpoint->port->brokered.handle;
    message->slot = *slot;
    if (endpoint->side == SIDE_RECEIVER)
        message->flags = (slot->flags & SLOT_REQUEST ? FERRY_IS_REQUEST : 0) |
                         (slot->flags & SLOT_GIFT ? FERRY_IS_WRITABLE : 0);
    endpoint->references++;
    return message;
}

void message_loan_ended(ferry_message *message)
{
    ferry_client *client = message->client;
    if (message->holds || !list_is_empty(&message->loans))
        return;
    while (message->piece_count)
        piece_drop(client, message->pieces[--message->piece_count]);
    message->spare_bytes = footprint(message);
    if (client->spare_bytes + message->spare_bytes > SPARE_BYTES_MOST) {
        message_free(message);
        return;
    }
    client->spare_bytes += message->spare_bytes;
    list_append(spares(client, message->is_draft)->next, &message->spare);
}

void message_settle(ferry_message *message, enum outcome outcome)
{
    if (message->outcome)
        return;
    message->outcome = outcome;
    endpoint_judge(message->endpoint, message->token, outcome);
}

static void give_back(ferry_message *message)
{
    struct endpoint *endpoint = message->endpoint;
    bool is_work = endpoint->port->kind == KIND_QUEUE && endpoint->side == SIDE_RECEIVER;
    enum outcome unsaid = is_work ? OUTCOME_REQUEUED : OUTCOME_ACKNOWLEDGED;
    if (message->private_mapping)
        munmap(message->private_mapping, message->private_bytes);
    endpoint_judge(endpoint, message->token,
                   (message->outcome ? message->outcome : unsaid) | VERDICT_RELEASED);
    endpoint->references--;
    endpoint_tidy(endpoint);
}

void message_let_go(ferry_message *message)
{
    ferry_client *client = message->client;
    if (--message->holds)
        return;
    if (message->endpoint)
        give_back(message);
    /* The broker protects whole blocks, so they come free even if this client never runs again. */
    for (size_t i = message->piece_count; i--;) {
        if (!message->pieces[i]->extent) {
            piece_drop(client, message->pieces[i]);
            message->pieces[i] = message->pieces[--message->piece_count];
        }
    }
    if (message->work)
        gpu_work_free(message->work);
    free(message->names);
    client->references--;
    message_loan_ended(message);
}

static void finish_release(void *context, int status)
{
    (void)status; /* after a failure nothing runs in this process's context any more */
    ferry_client *client = ((ferry_message *)context)->client;
    client_lock(client);
    message_let_go(context);
    client_unlock(client);
}

void ferry_release(ferry_message *message, void *stream)
{
    if (!message || message->client->is_forked)
        return;
    if (!message_needs_gpu(message, stream))
        finish_release(message, 0);
    else if (gpu_after(message->client, message->work, message->gpus, stream, NULL, finish_release,
                       message))
        gpu_outlast(message->client, message->work, message->gpus, stream, finish_release, message);
}

int ferry_settle(ferry_message *message, ferry_outcome outcome)
{
    if (!message->endpoint || (outcome != FERRY_ACKNOWLEDGE && outcome != FERRY_REQUEUE))
        return fail(-EINVAL,
                    "a received message is settled, as FERRY_ACKNOWLEDGE or FERRY_REQUEUE");
    int code = client_check(message->client);
    if (code)
        return code;
    client_lock(message->client);
    if (message->outcome)
        code = fail(-EINVAL, "the message has already been settled");
    else
        message_settle(message, outcome == FERRY_REQUEUE ? OUTCOME_REQUEUED : OUTCOME_ACKNOWLEDGED);
    client_unlock(message->client);
    return code;
}

/* ---- Loading ---- */

static int malformed(void)
{
    return fail(-EPROTO, "a message's skeleton is malformed: its sender is at fault");
}

static int load_part(ferry_message *message, const struct part_place *place, char *skeleton,
                     struct message_part *part, int64_t deadline)
{
    struct skeleton_cursor cursor;
    if (!skeleton_open(&cursor, skeleton, place->skeleton_bytes))
        return malformed();
    *part = (struct message_part){.first = message->tensor_count,
                                  .count = cursor.remaining,
                                  .metadata = skeleton + cursor.header.metadata_offset,
                                  .metadata_bytes = cursor.header.metadata_bytes,
                                  .is_remote = place->is_remote};
    if (!message_reserve(message, tensors, part->first + part->count) ||
        !message_reserve(message, addresses, part->first + part->count))
        return fail_out_of_memory();

    while (cursor.remaining) {
        ferry_tensor *tensor = &message->tensors[message->tensor_count];
        const struct skeleton_record *record = skeleton_next(&cursor, tensor);
        if (!record)
            return malformed();
        message->addresses[message->tensor_count++] = record->address;
        message->bytes += tensor->bytes;
        if (place->is_remote)
            continue;
        int code = client_map(message->client, record->address, tensor->bytes,
                              message->flags & FERRY_IS_WRITABLE, deadline, &tensor->data,
                              &tensor->device);
        if (code)
            return code;
        message->gpus |= gpu_bit(tensor->device);
    }
    message->flags |= place->is_remote ? FERRY_IS_PARTIAL : 0;
    return 0;
}

static int load_parts(ferry_message *message, const struct part_place *places, size_t count,
                      int64_t deadline)
{
    ferry_client *client = message->client;
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        if (places[i].skeleton_bytes < sizeof(struct skeleton_header) ||
            places[i].skeleton_bytes > FERRY_SKELETON_MAX ||
            !span_fits(places[i].skeleton, places[i].skeleton_bytes,
                       client->pools[POOL_HOST].bytes))
            return malformed();
        bytes += align_up(places[i].skeleton_bytes, 8);
    }
    if (!message_reserve(message, skeletons, bytes) || !message_reserve(message, parts, count))
        return fail_out_of_memory();

    message->tensor_count = message->bytes = 0;
    char *skeleton = message->skeletons;
    for (size_t i = 0; i < count; i++) {
        memcpy(skeleton, client->host_readable + places[i].skeleton, places[i].skeleton_bytes);
        int code = load_part(message, &places[i], skeleton, &message->parts[i], deadline);
        if (code)
            return code;
        skeleton += align_up(places[i].skeleton_bytes, 8);
    }
    message->part_count = count;
    return 0;
}

static int load_listed_parts(ferry_message *message, int64_t deadline)
{
    const struct slot_body *slot = &message->slot;
    size_t bytes = slot->parts * sizeof(struct part_place);
    struct call call = {
        .request = {.type = REQUEST_PARTS,
                    .port = {.handle = message->port_handle, .token = message->token}},
        .answer = bytes ? malloc(bytes) : NULL,
        .answer_capacity = bytes};
    int code = call.answer ? rpc(message->client, &call, deadline) : fail_out_of_memory();
    if (!code)
        code = call.answer_bytes == bytes ? load_parts(message, call.answer, slot->parts, deadline)
                                          : malformed();
    free(call.answer);
    return code;
}

int message_load(ferry_message *message, int64_t deadline)
{
    const struct slot_body *slot = &message->slot;
    if (message->part_count)
        return 0;
    if (slot->flags & SLOT_PARTS && !message->endpoint->is_direct)
        return load_listed_parts(message, deadline);
    return load_parts(message, &(struct part_place){slot->skeleton, slot->skeleton_bytes, false}, 1,
                      deadline);
}

/* ---- Questions ---- */

const ferry_tensor *ferry_tensors(const ferry_message *message, size_t *count)
{
    if (count)
        *count = message->tensor_count;
    return message->tensors;
}

const void *ferry_metadata(const ferry_message *message, uint32_t part, size_t *bytes)
{
    bool exists = part < message->part_count;
    if (bytes)
        *bytes = exists ? message->parts[part].metadata_bytes : 0;
    return exists ? message->parts[part].metadata : NULL;
}

void ferry_describe(const ferry_message *message, ferry_message_info *info)
{
    ferry_message_info known = {
        .size = info->size,
        .bytes = message->bytes,
        .version = message->endpoint && message->endpoint->port->kind == KIND_TOPIC
                       ? message->slot.number
                       : 0,
        .parts = (uint32_t)message->part_count,
        .deliveries = message->slot.deliveries,
        .flags = message->is_draft && !message->is_frozen ? FERRY_IS_WRITABLE : message->flags};
    memcpy(info, &known, info->size < sizeof known ? info->size : sizeof known);
}
