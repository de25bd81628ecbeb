/* selection.c: a version may hold a name many times, as shards or as each rank's replica. A file
 * holds it once, where the message first has it. */
#include "tools/ferry/selection.h"

#include <fnmatch.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

bool selection_matches(const struct call *call, const char *name)
{
    int cursor = 0;
    for (const char *pattern; (pattern = call_next(call, "select", &cursor));)
        if (strcmp(pattern, name) == 0 || fnmatch(pattern, name, 0) == 0)
            return true;
    return !call_has(call, "select");
}

/* A pattern that matches nothing is a mistake, and would otherwise consume the message. */
static int check_patterns(const struct call *call, const struct selection *selection,
                          const char *example)
{
    int cursor = 0;
    for (const char *pattern; (pattern = call_next(call, "select", &cursor));) {
        size_t i = 0;
        while (i < selection->count && strcmp(pattern, selection->tensors[i].name) != 0 &&
               fnmatch(pattern, selection->tensors[i].name, 0) != 0)
            i++;
        if (i == selection->count)
            return fail("no tensor matches '%s'; a pattern covers the whole of a name such as "
                        "'%s', and `ferry inspect` lists them",
                        pattern, example);
    }
    return STATUS_DONE;
}

static const int64_t *whole_shape(const ferry_tensor *tensor)
{
    return tensor->global_shape ? tensor->global_shape : tensor->shape;
}

static bool same_shape(const int64_t *a, const int64_t *b, int32_t ndim)
{
    return ndim == 0 || memcmp(a, b, (size_t)ndim * sizeof *a) == 0;
}

/* A region of `source`, whose shape and offset go to `dimensions`. */
static ferry_tensor region_of(const struct call *call, const ferry_tensor *source, bool is_alone,
                              int64_t *dimensions)
{
    int64_t *shape = dimensions, *offset = dimensions + source->ndim;
    for (int32_t d = 0; d < source->ndim; d++) {
        /* A shard that travels without the others is kept as it is. */
        shape[d] = is_alone ? source->shape[d] : whole_shape(source)[d];
        offset[d] = is_alone && source->global_offset ? source->global_offset[d] : 0;
    }
    uint32_t part, parts;
    int64_t dim = call_integer(call, "dim", 0, FERRY_DIMS_MAX - 1, 0);
    if (call_fraction(call, "part", &part, &parts) && dim < source->ndim) {
        int64_t each = shape[dim] / parts + (shape[dim] % parts != 0);
        int64_t before = each * part < shape[dim] ? each * part : shape[dim];
        offset[dim] += before;
        shape[dim] = shape[dim] - before < each ? shape[dim] - before : each;
    }

    uint64_t bits = ferry_dtype_bits(source->dtype);
    for (int32_t d = 0; d < source->ndim; d++)
        bits *= (uint64_t)shape[d];
    bool is_in_place = source->device == FERRY_HOST && !call_has(call, "part") &&
                       same_shape(shape, source->shape, source->ndim);
    return (ferry_tensor){.name = source->name,
                          .data = is_in_place ? source->data : NULL,
                          .shape = shape,
                          .bytes = bits / 8,
                          .dtype = source->dtype,
                          .ndim = source->ndim};
}

static int check_repeat(const ferry_tensor *first, const ferry_tensor *again, uint32_t parts)
{
    if (parts == 1 && !again->global_shape)
        return fail("the message has two tensors named '%s'; a file needs a name for each",
                    again->name);
    if (first->dtype != again->dtype || first->ndim != again->ndim ||
        !same_shape(whole_shape(first), whole_shape(again), again->ndim))
        return fail("the parts of this version disagree on the dtype or whole shape of '%s'; its "
                    "publishers must agree",
                    again->name);
    return STATUS_DONE;
}

/* Counts in repeats[i] how often the name that first stands at i occurs; 0 for the others. */
static int count_names(const struct call *call, const ferry_message *message, uint32_t *repeats)
{
    size_t count;
    const ferry_tensor *tensors = ferry_tensors(message, &count);
    ferry_message_info info = {.size = sizeof info};
    ferry_describe(message, &info);
    json_t *first_of = must(json_object());
    int status = STATUS_DONE;
    for (size_t i = 0; i < count && !status; i++) {
        if (!selection_matches(call, tensors[i].name))
            continue;
        json_t *known = json_object_get(first_of, tensors[i].name);
        size_t first = known ? (size_t)json_integer_value(known) : i;
        repeats[first]++;
        if (known)
            status = check_repeat(&tensors[first], &tensors[i], info.parts);
        else
            json_object_set_new_nocheck(first_of, tensors[i].name,
                                        must(json_integer((json_int_t)i)));
    }
    json_decref(first_of);
    return status;
}

int selection_make(const struct call *call, const ferry_message *message,
                   struct selection *selection)
{
    size_t count, dimensions = 1;
    const ferry_tensor *tensors = ferry_tensors(message, &count);
    for (size_t i = 0; i < count; i++)
        dimensions += 2 * (size_t)tensors[i].ndim;
    *selection = (struct selection){
        .tensors = must(calloc(count + 1, sizeof *selection->tensors)),
        .offsets = must(calloc(count + 1, sizeof *selection->offsets)),
        .dimensions = must(calloc(dimensions, sizeof *selection->dimensions)),
    };
    uint32_t *repeats = must(calloc(count + 1, sizeof *repeats));
    int status = count_names(call, message, repeats);

    int64_t *next = selection->dimensions;
    for (size_t i = 0; i < count && !status; i++) {
        if (!repeats[i])
            continue;
        ferry_tensor region = region_of(call, &tensors[i], repeats[i] == 1, next);
        selection->offsets[selection->count] = next + region.ndim;
        selection->tensors[selection->count++] = region;
        selection->bytes += region.bytes;
        next += 2 * (size_t)region.ndim;
    }
    free(repeats);
    return status ? status : check_patterns(call, selection, count ? tensors[0].name : "");
}

void selection_free(struct selection *selection)
{
    free(selection->tensors);
    free(selection->offsets);
    free(selection->dimensions);
}
