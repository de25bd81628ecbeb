/* client/core/read_plan.c: turns read requests into copies, or into the reason why not.
 *
 * A region starts as one hole, and each shard that overlaps a hole fills its part and leaves
 * smaller holes. So replicated shards are read once, and a hole that remains is a gap to report.
 * Requests are taken name by name, with that name's shards sorted along the axis that divides them
 * best, so that a request meets only the shards near it. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/core/copy_host.h"
#include "client/core/read.h"
#include "common/skeleton.h"

#define PAGE_NUMBERS 480

struct number_page {
    struct number_page *next;
    size_t used;
    int64_t numbers[PAGE_NUMBERS];
};

/* From `low` up to, but not including, `high`. */
struct box {
    int64_t low[FERRY_DIMS_MAX], high[FERRY_DIMS_MAX];
};

struct shard {
    const ferry_tensor *tensor;
    int64_t begin; /* along the planner's axis */
    int64_t reach; /* the furthest that this shard or an earlier one goes along it */
};

struct named_request {
    size_t tensor; /* the first of that name */
    const ferry_read_request *request;
};

struct planner {
    struct read_plan *plan;
    ferry_message *message;
    /* The name in hand. */
    const ferry_tensor *first;
    int axis;
    struct shard *shards;
    struct box *holes;
    size_t shard_count, shard_capacity, hole_count, hole_capacity;
};

static const int64_t origin[FERRY_DIMS_MAX];

#define has_room(array, capacity, count)                                                           \
    ((count) <= (capacity) || array_grow(&(array), &(capacity), count, sizeof *(array)))

static const int64_t *whole_shape(const ferry_tensor *tensor)
{
    return tensor->global_shape ? tensor->global_shape : tensor->shape;
}

static const int64_t *corner(const ferry_tensor *tensor)
{
    return tensor->global_shape ? tensor->global_offset : origin;
}

static bool are_equal(const int64_t *one, const int64_t *other, int32_t ndim)
{
    return !ndim || memcmp(one, other, ndim * sizeof *one) == 0;
}

struct list_text {
    char text[112];
};

/* "[3, 224, 224]", cut short if need be. */
static struct list_text list_text(const int64_t *numbers, int32_t count)
{
    struct list_text list = {"["};
    size_t length = 1;
    int32_t i = 0;
    for (; i < count && length < sizeof list.text - 32; i++)
        length += sprintf(list.text + length, "%s%" PRId64, i ? ", " : "", numbers[i]);
    sprintf(list.text + length, "%s]", i < count ? ", ..." : "");
    return list;
}

static int64_t *take_numbers(struct read_plan *plan, size_t count)
{
    struct number_page *page = plan->numbers;
    if (!page || page->used + count > PAGE_NUMBERS) {
        if (!(page = malloc(sizeof *page)))
            return NULL;
        page->next = plan->numbers;
        page->used = 0;
        plan->numbers = page;
    }
    page->used += count;
    return page->numbers + page->used - count;
}

static struct copy whole_copy(const ferry_tensor *tensor, const ferry_tensor *into)
{
    return (struct copy){.from = {NULL, NULL, tensor->dtype, tensor->device, SIDE_IN_MESSAGE},
                         .to = {into->data, into->strides, into->dtype, into->device, 0},
                         .shape = into->shape,
                         .ndim = into->ndim};
}

/* Plan `copy`, whose source begins `offset` bytes into `tensor`. */
static int add_copy(struct planner *planner, const ferry_tensor *tensor, int64_t offset,
                    struct copy copy)
{
    struct read_plan *plan = planner->plan;
    if (!copy_can_convert(copy.from.dtype, copy.to.dtype))
        return fail(-EINVAL,
                    "tensor \"%.100s\" is %s and cannot be read as %s; only float32, float16 and "
                    "bfloat16 are converted",
                    tensor->name, ferry_dtype_name(copy.from.dtype),
                    ferry_dtype_name(copy.to.dtype));
    if (!copy_bytes(&copy))
        return 0;
    if (tensor->data) {
        if (!has_room(plan->copies, plan->copy_capacity, plan->copy_count + 1))
            return fail_out_of_memory();
        copy.from.data = (char *)tensor->data + offset;
        plan->copies[plan->copy_count++] = copy;
    } else {
        if (!has_room(plan->cuts, plan->cut_capacity, plan->cut_count + 1))
            return fail_out_of_memory();
        size_t index = tensor - planner->message->tensors;
        plan->cuts[plan->cut_count++] =
            (struct remote_cut){index, planner->message->addresses[index] + offset, copy};
    }
    return 0;
}

/* Plan the part `box` of a region that begins at `start`, all of which lies in `tensor`. */
static int add_box(struct planner *planner, const ferry_tensor *tensor, const ferry_tensor *into,
                   const int64_t *start, const struct box *box)
{
    int32_t ndim = into->ndim;
    int64_t *shape = take_numbers(planner->plan, 3 * ndim);
    if (!shape)
        return fail_out_of_memory();
    int64_t *from_strides = shape + ndim, *to_strides = from_strides + ndim;
    struct copy copy = whole_copy(tensor, into);
    copy_strides(&copy.from, tensor->shape, ndim, from_strides);
    copy_strides(&copy.to, into->shape, ndim, to_strides);
    int64_t from_offset = 0, to_offset = 0;
    for (int32_t i = 0; i < ndim; i++) {
        shape[i] = box->high[i] - box->low[i];
        from_offset += (box->low[i] - corner(tensor)[i]) * from_strides[i];
        to_offset += (box->low[i] - start[i]) * to_strides[i];
    }
    copy.shape = shape;
    copy.from.strides = from_strides;
    copy.to.strides = to_strides;
    copy.to.data = (char *)into->data + to_offset;
    return add_copy(planner, tensor, from_offset, copy);
}

static bool overlaps(const struct box *box, const ferry_tensor *tensor)
{
    const int64_t *low = corner(tensor);
    for (int32_t i = 0; i < tensor->ndim; i++)
        if (box->high[i] <= low[i] || low[i] + tensor->shape[i] <= box->low[i])
            return false;
    return true;
}

/* Shrink `box` to what lies in `tensor`, and keep what is cut off as holes. */
static bool trim_to(struct planner *planner, struct box *box, const ferry_tensor *tensor)
{
    if (!has_room(planner->holes, planner->hole_capacity, planner->hole_count + 2 * tensor->ndim))
        return false;
    for (int32_t turn = 0; turn < tensor->ndim; turn++) {
        int32_t i = (planner->axis + turn) % tensor->ndim;
        int64_t low = corner(tensor)[i], high = low + tensor->shape[i];
        if (box->low[i] < low) {
            planner->holes[planner->hole_count] = *box;
            planner->holes[planner->hole_count++].high[i] = box->low[i] = low;
        }
        if (box->high[i] > high) {
            planner->holes[planner->hole_count] = *box;
            planner->holes[planner->hole_count++].low[i] = box->high[i] = high;
        }
    }
    return true;
}

static int fill_holes(struct planner *planner, const ferry_tensor *tensor, const ferry_tensor *into,
                      const int64_t *start)
{
    /* Backwards, so that the holes that move or appear have been seen or lie outside `tensor`. */
    for (size_t i = planner->hole_count; i-- > 0;) {
        if (!overlaps(&planner->holes[i], tensor))
            continue;
        struct box box = planner->holes[i];
        planner->holes[i] = planner->holes[--planner->hole_count];
        if (!trim_to(planner, &box, tensor))
            return fail_out_of_memory();
        int status = add_box(planner, tensor, into, start, &box);
        if (status < 0)
            return status;
    }
    return 0;
}

static size_t first_shard_past(const struct planner *planner, int64_t position)
{
    size_t low = 0, high = planner->shard_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (planner->shards[middle].reach > position)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static int plan_region(struct planner *planner, const ferry_tensor *into, const int64_t *start)
{
    if (!has_room(planner->holes, planner->hole_capacity, 1))
        return fail_out_of_memory();
    planner->hole_count = 1;
    for (int32_t i = 0; i < into->ndim; i++) {
        planner->holes->low[i] = start[i];
        planner->holes->high[i] = start[i] + into->shape[i];
    }
    int64_t end = planner->holes->high[planner->axis];
    for (size_t i = first_shard_past(planner, start[planner->axis]);
         planner->hole_count && i < planner->shard_count && planner->shards[i].begin < end; i++) {
        int status = fill_holes(planner, planner->shards[i].tensor, into, start);
        if (status < 0)
            return status;
    }
    if (!planner->hole_count)
        return 0;
    return fail(-EINVAL,
                "no shard of tensor \"%.100s\" holds the elements from %s up to %s; read around "
                "the gap, or have a publisher send it",
                into->name, list_text(planner->holes->low, into->ndim).text,
                list_text(planner->holes->high, into->ndim).text);
}

/* Packed elements have no addresses, so the only regions are the shards themselves. */
static int plan_packed(struct planner *planner, const ferry_tensor *into, const int64_t *start)
{
    int64_t begin = start[planner->axis];
    for (size_t i = first_shard_past(planner, begin);
         i < planner->shard_count && planner->shards[i].begin <= begin; i++) {
        const ferry_tensor *tensor = planner->shards[i].tensor;
        if (are_equal(start, corner(tensor), into->ndim) &&
            are_equal(into->shape, tensor->shape, into->ndim))
            return add_copy(planner, tensor, 0, whole_copy(tensor, into));
    }
    return fail(-EINVAL,
                "tensor \"%.100s\" cannot be read by region as %s, which is packed; read it as it "
                "was sent, or send it as uint8",
                into->name, ferry_dtype_name(into->dtype));
}

static int check_region(const ferry_tensor *first, const ferry_read_request *request)
{
    const ferry_tensor *into = &request->into;
    const int64_t *whole = whole_shape(first), *start = request->offset;
    if (into->ndim != first->ndim || (!start && !are_equal(into->shape, whole, into->ndim)))
        return fail(-EINVAL,
                    "tensor \"%.100s\" has shape %s, not %s; give its shape, or an offset to read "
                    "a region with as many dimensions",
                    into->name, list_text(whole, first->ndim).text,
                    list_text(into->shape, into->ndim).text);
    for (int32_t i = 0; start && i < into->ndim; i++)
        if (start[i] < 0 || !span_fits(start[i], into->shape[i], whole[i]))
            return fail(-EINVAL,
                        "the region of shape %s at %s lies outside tensor \"%.100s\", whose shape "
                        "is %s",
                        list_text(into->shape, into->ndim).text, list_text(start, into->ndim).text,
                        into->name, list_text(whole, into->ndim).text);
    return 0;
}

static int plan_request(struct planner *planner, const ferry_read_request *request)
{
    const ferry_tensor *first = planner->first;
    ferry_tensor into = request->into;
    into.global_shape = into.global_offset = NULL;
    uint64_t bytes;
    const char *fault = tensor_measure(&into, &bytes);
    bool is_packed = ferry_dtype_bits(into.dtype) % 8;
    if (!fault && bytes && !into.data)
        fault = "its data is NULL";
    if (!fault && into.device < FERRY_HOST)
        fault = "its device is neither FERRY_HOST nor FERRY_CUDA(n)";
    if (!fault && is_packed && into.strides)
        fault = "a packed dtype takes no strides";
    if (fault)
        return fail(-EINVAL, "cannot read tensor \"%.100s\" into this memory: %s", into.name,
                    fault);

    /* A lone shard may be read whole, by its own shape. */
    if (!request->offset && planner->shard_count <= 1 && into.ndim == first->ndim &&
        are_equal(into.shape, first->shape, into.ndim))
        return add_copy(planner, first, 0, whole_copy(first, &into));
    int status = check_region(first, request);
    if (status < 0)
        return status;
    if (!bytes || !into.ndim)
        return add_copy(planner, first, 0, whole_copy(first, &into));
    const int64_t *start = request->offset ? request->offset : origin;
    return is_packed ? plan_packed(planner, &into, start) : plan_region(planner, &into, start);
}

/* Among replicas, one that is on this host comes first. */
static int compare_shards(const void *left, const void *right)
{
    const struct shard *one = left, *other = right;
    if (one->begin != other->begin)
        return one->begin < other->begin ? -1 : 1;
    for (int32_t i = 0; i < one->tensor->ndim; i++)
        if (corner(one->tensor)[i] != corner(other->tensor)[i])
            return corner(one->tensor)[i] < corner(other->tensor)[i] ? -1 : 1;
    if (!one->tensor->data != !other->tensor->data)
        return one->tensor->data ? -1 : 1;
    return (one->tensor > other->tensor) - (one->tensor < other->tensor);
}

static void sort_shards(struct planner *planner)
{
    const ferry_tensor *first = planner->first;
    struct shard *shards = planner->shards;
    planner->axis = 0;
    if (!first->ndim || !planner->shard_count)
        return;
    /* A line across an axis meets this many shards, on average. */
    double fewest = (double)planner->shard_count;
    for (int32_t axis = 0; axis < first->ndim; axis++) {
        double met = 0;
        for (size_t i = 0; i < planner->shard_count; i++)
            met += (double)shards[i].tensor->shape[axis] / (double)whole_shape(first)[axis];
        if (met < fewest) {
            fewest = met;
            planner->axis = axis;
        }
    }
    for (size_t i = 0; i < planner->shard_count; i++)
        shards[i].begin = corner(shards[i].tensor)[planner->axis];
    qsort(shards, planner->shard_count, sizeof *shards, compare_shards);
    int64_t reach = 0;
    for (size_t i = 0; i < planner->shard_count; i++) {
        int64_t end = shards[i].begin + shards[i].tensor->shape[planner->axis];
        shards[i].reach = reach = end > reach ? end : reach;
    }
}

/* Take up the name of tensor `index`. One that is not a shard stands for its name alone. */
static int gather_shards(struct planner *planner, int64_t index)
{
    const ferry_tensor *first = planner->first = &planner->message->tensors[index];
    planner->shard_count = 0;
    do {
        const ferry_tensor *tensor = &planner->message->tensors[index];
        if (tensor->ndim != first->ndim ||
            !are_equal(whole_shape(tensor), whole_shape(first), first->ndim))
            return fail(-EINVAL,
                        "the shards of tensor \"%.100s\" disagree about its global shape, %s or "
                        "%s; its publishers must give the same",
                        first->name, list_text(whole_shape(first), first->ndim).text,
                        list_text(whole_shape(tensor), tensor->ndim).text);
        if (!has_room(planner->shards, planner->shard_capacity, planner->shard_count + 1))
            return fail_out_of_memory();
        if (tensor->bytes)
            planner->shards[planner->shard_count++].tensor = tensor;
    } while (first->global_shape && (index = message_find_next(planner->message, index)) >= 0);
    sort_shards(planner);
    return 0;
}

static int compare_requests(const void *left, const void *right)
{
    const struct named_request *one = left, *other = right;
    if (one->tensor != other->tensor)
        return one->tensor < other->tensor ? -1 : 1;
    return (one->request > other->request) - (one->request < other->request);
}

static int compare_cuts(const void *left, const void *right)
{
    const struct remote_cut *one = left, *other = right;
    if (one->tensor != other->tensor)
        return one->tensor < other->tensor ? -1 : 1;
    return (one->source > other->source) - (one->source < other->source);
}

static int find_names(ferry_message *message, const ferry_read_request *requests, size_t count,
                      struct named_request *named)
{
    for (size_t i = 0; i < count; i++) {
        const char *name = requests[i].into.name;
        if (!name)
            return fail(-EINVAL, "read request %zu names no tensor; set into.name", i);
        int64_t index = message_find(message, name);
        if (index == -ENOENT)
            return fail(-ENOENT,
                        "the message has no tensor \"%.200s\"; ferry_tensors() lists its %zu", name,
                        message->tensor_count);
        if (index < 0)
            return (int)index;
        named[i] = (struct named_request){(size_t)index, &requests[i]};
    }
    qsort(named, count, sizeof *named, compare_requests);
    return 0;
}

int read_plan_make(struct read_plan *plan, ferry_message *message,
                   const ferry_read_request *requests, size_t count)
{
    if (!count)
        return 0;
    struct planner planner = {.plan = plan, .message = message};
    struct named_request *named = calloc(count, sizeof *named);
    int status = named ? find_names(message, requests, count, named) : fail_out_of_memory();
    for (size_t i = 0; status == 0 && i < count; i++) {
        if (i == 0 || named[i].tensor != named[i - 1].tensor)
            status = gather_shards(&planner, (int64_t)named[i].tensor);
        if (status == 0)
            status = plan_request(&planner, named[i].request);
    }
    if (status == 0 && plan->cut_count)
        qsort(plan->cuts, plan->cut_count, sizeof *plan->cuts, compare_cuts);
    free(named);
    free(planner.shards);
    free(planner.holes);
    return status;
}

void read_plan_destroy(struct read_plan *plan)
{
    while (plan->numbers) {
        struct number_page *page = plan->numbers;
        plan->numbers = page->next;
        free(page);
    }
    free(plan->copies);
    free(plan->cuts);
}
