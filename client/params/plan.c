/* client/params/plan.c: declarations as they travel, and the plans that follow from them. */
#include "client/params/plan.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/params/failure.h"

#define SLICE_BYTES_DEFAULT (UINT64_C(4) << 20)
/* Below this, one more message costs more than one more server saves. */
#define SLICE_BYTES_WORTHWHILE (UINT64_C(64) << 10)
/* Slices grow past their limit before a group fills a sender's FERRY_IN_FLIGHT_MAX. */
#define SLICES_PER_SERVER_MAX 2048

/* A declaration is a head, and for each key a record, its shape and its padded name. */
struct head {
    uint32_t rule, staleness;
    uint64_t slice_limit, key_count;
};

struct record {
    uint32_t dtype, name_length;
    uint64_t ndim;
};

static size_t record_bytes(const struct record *record)
{
    return sizeof(*record) + (record->ndim + record->name_length / 8 + 1) * sizeof(int64_t);
}

static struct record record_of(const ferry_tensor *key)
{
    return (struct record){key->dtype, (uint32_t)strlen(key->name), (uint64_t)key->ndim};
}

int plan_declare(const ferry_tensor *keys, size_t count, const ferry_params_group_options *options,
                 void **declaration, size_t *bytes)
{
    if (!keys || count < 1 || count > FERRY_PARAMS_KEYS_MAX)
        return fail(-EINVAL, "a group has 1 to %d keys, not %zu", FERRY_PARAMS_KEYS_MAX,
                    keys ? count : 0);
    *bytes = sizeof(struct head);
    for (const ferry_tensor *key = keys; key < keys + count; key++) {
        if (!key->name || !*key->name || strlen(key->name) > FERRY_PARAMS_KEY_MAX)
            return fail(-EINVAL, "key %td needs a name of 1 to %d bytes", key - keys,
                        FERRY_PARAMS_KEY_MAX);
        if (key->ndim < 0 || key->ndim > FERRY_DIMS_MAX || (key->ndim && !key->shape))
            return fail(-EINVAL, "key '%s' needs a shape of 0 to %d dimensions", key->name,
                        FERRY_DIMS_MAX);
        struct record record = record_of(key);
        *bytes += record_bytes(&record);
    }
    char *at = *declaration = calloc(1, *bytes);
    if (!at)
        return fail_out_of_memory();
    uint64_t slice_limit = options->slice_bytes ? options->slice_bytes : SLICE_BYTES_DEFAULT;
    *(struct head *)at = (struct head){options->rule, options->staleness, slice_limit, count};
    at += sizeof(struct head);
    for (const ferry_tensor *key = keys; key < keys + count; key++) {
        struct record *record = (struct record *)at;
        int64_t *shape = (int64_t *)(record + 1);
        *record = record_of(key);
        for (int32_t i = 0; i < key->ndim; i++)
            shape[i] = key->shape[i];
        memcpy(shape + key->ndim, key->name, record->name_length);
        at += record_bytes(record);
    }
    return 0;
}

struct type_text plan_type_text(ferry_dtype dtype, const int64_t *shape, int32_t ndim)
{
    struct type_text type;
    const char *name = ferry_dtype_name(dtype);
    size_t room = sizeof(type.text);
    size_t used = (size_t)snprintf(type.text, room, "%s[", name ? name : "unknown");
    for (int32_t i = 0; shape && i < ndim && used < room; i++)
        used +=
            (size_t)snprintf(type.text + used, room - used, "%s%" PRId64, i ? ", " : "", shape[i]);
    if (used < room)
        snprintf(type.text + used, room - used, "]");
    return type;
}

static struct type_text type_of(const struct plan_key *key)
{
    return plan_type_text(key->dtype, key->shape, key->ndim);
}

bool plan_key_has_type(const struct plan_key *key, ferry_dtype dtype, const int64_t *shape,
                       int32_t ndim)
{
    return key->dtype == dtype && key->ndim == ndim &&
           (ndim == 0 || (shape && memcmp(key->shape, shape, (size_t)ndim * sizeof(*shape)) == 0));
}

static int malformed(void)
{
    return fail(-EPROTO, "a declaration of keys is malformed");
}

static int measure_key(struct plan *plan, struct plan_key *key)
{
    if (key->dtype != FERRY_FLOAT32 && key->dtype != FERRY_BFLOAT16 && key->dtype != FERRY_FLOAT16)
        return fail(-EINVAL, "key '%s' is %s: servers take float32, bfloat16 and float16",
                    key->name, type_of(key).text);
    bool is_too_large = false;
    key->elements = 1;
    for (int32_t i = 0; i < key->ndim; i++) {
        if (key->shape[i] < 0)
            return fail(-EINVAL, "key '%s' is %s: no dimension can be negative", key->name,
                        type_of(key).text);
        is_too_large |= __builtin_mul_overflow(key->elements, key->shape[i], &key->elements);
    }
    if (!is_too_large && key->elements <= FERRY_PARAMS_GROUP_BYTES_MAX) {
        plan->bytes += plan_padded(key->elements * plan_element_bytes(key));
        if (plan->bytes <= FERRY_PARAMS_GROUP_BYTES_MAX)
            return 0;
    }
    return fail(-EMSGSIZE, "with key '%s', which is %s, the group is above its limit of 4 TiB",
                key->name, type_of(key).text);
}

static int read_keys(struct plan *plan)
{
    const char *at = (const char *)plan->declaration + sizeof(struct head);
    size_t left = plan->declaration_bytes - sizeof(struct head);
    for (struct plan_key *key = plan->keys; key < plan->keys + plan->key_count; key++) {
        const struct record *record = (const struct record *)at;
        if (left < sizeof(*record) || record->ndim > FERRY_DIMS_MAX ||
            record->name_length > FERRY_PARAMS_KEY_MAX || left < record_bytes(record))
            return malformed();
        key->dtype = record->dtype;
        key->ndim = (int32_t)record->ndim;
        key->shape = (const int64_t *)(record + 1);
        key->name = (const char *)(key->shape + key->ndim);
        if (key->name[record->name_length] != '\0')
            return malformed();
        int rc = measure_key(plan, key);
        if (rc < 0)
            return rc;
        left -= record_bytes(record);
        at += record_bytes(record);
    }
    return left ? malformed() : 0;
}

static uint64_t divide_up(uint64_t dividend, uint64_t divisor)
{
    return (dividend + divisor - 1) / divisor;
}

/* The size that gives every server the same number of slices. */
static uint64_t choose_slice_bytes(const struct plan *plan, uint32_t servers)
{
    uint64_t limit = plan->slice_limit / FERRY_ALIGNMENT * FERRY_ALIGNMENT;
    uint64_t each = plan->bytes ? divide_up(plan->bytes, limit * servers) : 1;
    if (each > SLICES_PER_SERVER_MAX)
        each = SLICES_PER_SERVER_MAX;
    uint64_t bytes = plan_padded(divide_up(plan->bytes, each * servers));
    uint64_t least = limit < SLICE_BYTES_WORTHWHILE ? limit / 2 : SLICE_BYTES_WORTHWHILE / 2;
    return bytes > least ? bytes : plan_padded(least);
}

/* Groups start at different servers, which spreads those of one slice. A checkpoint must fit
 * whatever else its job declares, so parameters start at the FNV-1a hash of their first name. That
 * is part of the checkpoints' format. */
static uint32_t first_server(const struct plan *plan, uint32_t group, uint32_t servers)
{
    if (!plan_has_optimizer(plan))
        return group % servers;
    uint32_t hash = 2166136261U;
    for (const char *at = plan->keys[0].name; *at; at++)
        hash = (hash ^ (unsigned char)*at) * 16777619U;
    return hash % servers;
}

static int cut(struct plan *plan, uint32_t group, uint32_t servers)
{
    uint64_t slice_bytes = choose_slice_bytes(plan, servers);
    size_t slices = divide_up(plan->bytes, slice_bytes);
    plan->slices = calloc(slices + 1, sizeof(*plan->slices));
    plan->pieces = calloc(slices + plan->key_count, sizeof(*plan->pieces));
    if (!plan->slices || !plan->pieces)
        return fail_out_of_memory();

    uint32_t first = first_server(plan, group, servers);
    struct plan_slice *slice = NULL;
    for (uint32_t index = 0; index < plan->key_count; index++) {
        struct plan_key *key = &plan->keys[index];
        key->first_piece = plan->piece_count;
        for (uint64_t begin = 0, elements; begin < key->elements; begin += elements) {
            if (!slice || slice->bytes == slice_bytes) {
                slice = &plan->slices[plan->slice_count];
                slice->first_piece = plan->piece_count;
                slice->server = (first + plan->slice_count++) % servers;
            }
            elements = (slice_bytes - slice->bytes) / plan_element_bytes(key);
            if (elements > key->elements - begin)
                elements = key->elements - begin;
            struct plan_piece *piece = &plan->pieces[plan->piece_count];
            *piece = (struct plan_piece){.key = index,
                                         .slice = plan->slice_count - 1,
                                         .begin = (int64_t)begin,
                                         .elements = (int64_t)elements,
                                         .offset = slice->bytes};
            snprintf(piece->name, sizeof(piece->name), "%x", plan->piece_count++);
            slice->bytes += plan_padded(elements * plan_element_bytes(key));
            slice->piece_count++;
            key->piece_count++;
        }
    }
    return 0;
}

int plan_build(struct plan *plan, const void *declaration, size_t bytes, uint32_t group,
               uint32_t servers)
{
    *plan = (struct plan){.declaration_bytes = bytes};
    if (bytes < sizeof(struct head))
        return malformed();
    const struct head *head = plan->declaration = malloc(bytes);
    if (!head)
        return fail_out_of_memory();
    memcpy(plan->declaration, declaration, bytes);
    if (head->key_count < 1 || head->key_count > FERRY_PARAMS_KEYS_MAX)
        return malformed();
    if (head->rule > FERRY_PARAMS_ADAMW)
        return fail(-EINVAL, "%u is no ferry_params_rule", head->rule);
    if (head->slice_limit < FERRY_ALIGNMENT || head->slice_limit > FERRY_PARAMS_GROUP_BYTES_MAX)
        return fail(-EINVAL, "slice_bytes is %" PRIu64 ": choose from %d bytes to 4 TiB",
                    head->slice_limit, FERRY_ALIGNMENT);
    plan->rule = head->rule;
    plan->staleness = head->staleness;
    plan->slice_limit = head->slice_limit;
    plan->key_count = (uint32_t)head->key_count;
    plan->keys = calloc(plan->key_count, sizeof(*plan->keys));
    if (!plan->keys)
        return fail_out_of_memory();
    int rc = read_keys(plan);
    return rc < 0 ? rc : cut(plan, group, servers);
}

void plan_destroy(struct plan *plan)
{
    free(plan->declaration);
    free(plan->keys);
    free(plan->pieces);
    free(plan->slices);
}

int plan_compare(const struct plan *first, const struct plan *other, uint32_t rank)
{
    uint32_t shared = first->key_count < other->key_count ? first->key_count : other->key_count;
    for (uint32_t i = 0; i < shared; i++) {
        const struct plan_key *a = &first->keys[i], *b = &other->keys[i];
        if (strcmp(a->name, b->name) != 0)
            return fail(-EINVAL,
                        "trainer 0 declares key '%.300s' where trainer %u declares '%.300s': "
                        "declare the same keys in the same order",
                        a->name, rank, b->name);
        if (!plan_key_has_type(a, b->dtype, b->shape, b->ndim))
            return fail(-EINVAL,
                        "key '%.300s' is %s on trainer 0 and %s on trainer %u: give all trainers "
                        "the same model",
                        a->name, type_of(a).text, type_of(b).text, rank);
    }
    if (first->key_count != other->key_count) {
        bool first_has_it = first->key_count > shared;
        return fail(-EINVAL,
                    "trainer %u declares key '%.300s' and trainer %u does not: give all trainers "
                    "the same model",
                    first_has_it ? 0 : rank, (first_has_it ? first : other)->keys[shared].name,
                    first_has_it ? rank : 0);
    }
    const char *option = first->rule != other->rule                 ? "rule"
                         : first->staleness != other->staleness     ? "staleness"
                         : first->slice_limit != other->slice_limit ? "slice_bytes"
                                                                    : NULL;
    if (option)
        return fail(-EINVAL, "trainers 0 and %u declare key '%.300s' with another %s: use the same",
                    rank, first->keys[0].name, option);
    return 0;
}

ferry_tensor plan_tensor(const struct plan *plan, uint32_t index, void *data, ferry_device device)
{
    const struct plan_piece *piece = &plan->pieces[index];
    return (ferry_tensor){.name = piece->name,
                          .data = data,
                          .shape = &piece->elements,
                          .ndim = 1,
                          .dtype = plan->keys[piece->key].dtype,
                          .device = device};
}

const ferry_tensor *plan_tensors_of(const struct plan *plan, uint32_t first, uint32_t count,
                                    const ferry_message *message)
{
    size_t given;
    const ferry_tensor *tensors = ferry_tensors(message, &given);
    for (uint32_t i = 0; given == count && i < count; i++) {
        const struct plan_piece *piece = &plan->pieces[first + i];
        if (!tensors[i].data || tensors[i].dtype != plan->keys[piece->key].dtype ||
            tensors[i].ndim != 1 || tensors[i].shape[0] != piece->elements)
            return NULL;
    }
    return given == count ? tensors : NULL;
}
