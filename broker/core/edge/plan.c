/* broker/core/edge/plan.c: joins a message's tensors into runs. */
#include "broker/core/edge/plan.h"

#include "common/skeleton.h"

struct stretch {
    pool_address address;
    uint64_t bytes;
    struct skeleton_record *record;
};

static int by_address(const void *left, const void *right)
{
    pool_address a = ((const struct stretch *)left)->address;
    pool_address b = ((const struct stretch *)right)->address;
    return (a > b) - (a < b);
}

static void add_stretch(struct plan *plan, const struct stretch *stretch, unsigned pool)
{
    uint64_t *area_bytes = pool == POOL_HOST ? &plan->host_bytes : &plan->gpu_bytes;
    struct pull_range *run = plan->run_count ? &plan->runs[plan->run_count - 1] : NULL;
    if (!run || stretch->address > align_up(run->remote + run->bytes, FERRY_ALIGNMENT)) {
        run = &plan->runs[plan->run_count++];
        *run = (struct pull_range){.remote = stretch->address & ~(uint64_t)(FERRY_ALIGNMENT - 1),
                                   .local = address_make(pool, *area_bytes)};
    }
    uint64_t offset = stretch->address - run->remote;
    if (offset + stretch->bytes > run->bytes)
        run->bytes = offset + stretch->bytes;
    *area_bytes = align_up(address_offset(run->local) + run->bytes, FERRY_ALIGNMENT);
    stretch->record->address = run->local + offset;
}

bool plan_make(struct plan *plan, void *skeleton, size_t bytes, unsigned for_host, unsigned for_gpu)
{
    *plan = (struct plan){.host_bytes = align_up(bytes, FERRY_ALIGNMENT)};
    struct skeleton_cursor cursor;
    if (!skeleton_open(&cursor, skeleton, bytes))
        return false;

    struct stretch *stretches = must_resize(NULL, cursor.remaining * sizeof *stretches);
    size_t count = 0;
    bool is_sorted = true, has_empty_on_gpu = false;
    while (cursor.remaining) {
        ferry_tensor tensor;
        struct skeleton_record *record = skeleton_next(&cursor, &tensor);
        if (!record || address_pool(record->address) >= POOLS_MAX ||
            !span_fits(address_offset(record->address), tensor.bytes, POOL_BYTES_MAX)) {
            free(stretches);
            return false;
        }
        bool is_on_gpu = address_pool(record->address) != POOL_HOST;
        plan->has_gpu_source |= is_on_gpu;
        if (tensor.bytes) {
            is_sorted &= !count || stretches[count - 1].address <= record->address;
            stretches[count++] = (struct stretch){record->address, tensor.bytes, record};
        } else {
            record->address = address_make(is_on_gpu ? for_gpu : for_host, 0);
            has_empty_on_gpu |= address_pool(record->address) != POOL_HOST;
        }
    }
    if (!is_sorted)
        qsort(stretches, count, sizeof *stretches, by_address);

    plan->runs = must_resize(NULL, count * sizeof *plan->runs);
    for (size_t i = 0; i < count; i++)
        add_stretch(plan, &stretches[i],
                    address_pool(stretches[i].address) == POOL_HOST ? for_host : for_gpu);
    if (has_empty_on_gpu && !plan->gpu_bytes)
        plan->gpu_bytes = FERRY_ALIGNMENT;
    free(stretches);
    return true;
}

bool plan_place(struct plan *plan, void *skeleton, size_t bytes, pool_address host_area,
                pool_address gpu_area)
{
    struct skeleton_cursor cursor;
    if (!skeleton_open(&cursor, skeleton, bytes))
        return false;
    while (cursor.remaining) {
        ferry_tensor tensor;
        struct skeleton_record *record = skeleton_next(&cursor, &tensor);
        if (!record)
            return false;
        bool is_host = address_pool(record->address) == POOL_HOST;
        uint64_t offset = address_offset(record->address);
        uint64_t area_bytes = is_host ? plan->host_bytes : plan->gpu_bytes;
        if (!area_bytes || !span_fits(offset, tensor.bytes, area_bytes))
            return false;
        record->address = (is_host ? host_area : gpu_area) + offset;
    }
    for (size_t i = 0; i < plan->run_count; i++) {
        pool_address *local = &plan->runs[i].local;
        *local =
            (address_pool(*local) == POOL_HOST ? host_area : gpu_area) + address_offset(*local);
    }
    return true;
}
