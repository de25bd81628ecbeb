/* tests/gpu/copy_test.c: the right bytes arrive, between any two places and in any layout. No test
 * here holds a stream up, so that all of them can run under compute-sanitizer. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/gpu/table.h"
#include "tests/gpu/support.h"

static ferry_client *client;
static CUstream stream;

static void begin(const struct broker_options *options)
{
    client = client_of(broker_start(options), "copier");
    gpu_start();
    stream = stream_new();
}

static ferry_message *pass_on(ferry_message *draft)
{
    static ferry_receiver *receiver;
    static ferry_sender *sender;
    if (!receiver) {
        receiver = receiver_of(client, "mailbox/self", NULL);
        sender = sender_of(client, "mailbox/self", NULL);
    }
    assert_ok(ferry_send(sender, draft, stream, SOON));
    ferry_release(draft, stream);
    return receive(receiver);
}

static ferry_message *draft_of(const ferry_tensor *tensors, size_t count, ferry_device device)
{
    ferry_tensor *placed = calloc(count, sizeof *placed);
    for (size_t i = 0; i < count; i++) {
        placed[i] = tensors[i];
        placed[i].device = device;
        placed[i].strides = NULL;
        placed[i].data = NULL;
    }
    ferry_layout layout = {.size = sizeof layout, .tensors = placed, .count = count};
    ferry_message *draft;
    assert_ok(ferry_draft(client, &layout, SOON, &draft));
    free(placed);
    return draft;
}

static void *allocate(size_t bytes, ferry_device device)
{
    void *memory = NULL;
    assert_ok(ferry_alloc(client, bytes, device, SOON, &memory));
    return memory;
}

static void every_pair_of_places_works(void **state)
{
    (void)state;
    begin(&with_gpu_pool);
    const size_t sizes[] = {1, 70001, 1 * MiB + 3}, most = 2 * MiB;
    const struct place {
        ferry_device device;
        void *memory;
    } places[] = {
        {FERRY_HOST, malloc(most)},
        {FERRY_HOST, pinned_memory(most)},
        {FERRY_HOST, allocate(most, FERRY_HOST)},
        {GPU0, memory_on(GPU0, most)},
        {GPU0, allocate(most, GPU0)},
        {FERRY_CUDA(gpu_count > 1), memory_on(FERRY_CUDA(gpu_count > 1), most)},
    };
    uint64_t seed = 0;
    for (size_t size = 0; size < COUNT_OF(sizes); size++) {
        for (ferry_device pool = FERRY_HOST; pool <= GPU0; pool++) {
            for (const struct place *from = places; from < places + COUNT_OF(places); from++) {
                memory_fill(from->device, from->memory, sizes[size], ++seed);
                ferry_message *message = draft_on(client, pool, sizes[size]);
                assert_ok(fill_from(message, from->device, from->memory, stream));
                message = pass_on(message);
                assert_int_equal(payload_of(message)->device, pool);
                assert_true(payload_matches(message, seed));

                for (const struct place *to = places; to < places + COUNT_OF(places); to++) {
                    memory_fill(to->device, to->memory, sizes[size], 0);
                    assert_ok(read_into(message, to->device, to->memory, stream));
                    if (to->device != FERRY_HOST)
                        assert_cuda(cuda.cuStreamSynchronize(stream));
                    assert_true(memory_matches(to->device, to->memory, sizes[size], seed));
                }
                ferry_release(message, stream);
            }
        }
    }
}

/* ---- Random layouts ------------------------------------------------------------------------ */

#define TENSORS_MAX 2100
#define RANK_MAX 4
#define ARENA_BYTES (48 * MiB)

/* Tensors in one allocation, of which the test keeps an image. */
struct arena {
    ferry_device device;
    char *memory, *image;
    size_t used;
    ferry_tensor tensors[TENSORS_MAX];
    int64_t strides[TENSORS_MAX][RANK_MAX];
};

static int64_t shapes[TENSORS_MAX][RANK_MAX];
static char names[TENSORS_MAX][8];

static int64_t below(int64_t bound)
{
    return lrand48() % bound;
}

static bool is_float(ferry_dtype dtype)
{
    return dtype == FERRY_FLOAT32 || dtype == FERRY_FLOAT16 || dtype == FERRY_BFLOAT16;
}

static ferry_dtype some_cast_of(ferry_dtype dtype)
{
    static const ferry_dtype floats[] = {FERRY_FLOAT32, FERRY_FLOAT16, FERRY_BFLOAT16};
    return is_float(dtype) && below(2) ? floats[below(3)] : dtype;
}

static struct arena *arena_on(ferry_device device)
{
    struct arena *arena = calloc(1, sizeof *arena);
    arena->device = device;
    arena->memory = memory_on(device, ARENA_BYTES);
    arena->image = malloc(ARENA_BYTES);
    return arena;
}

/* Give tensor `i` a place: permuted, with gaps, reversed or, if it is a source, broadcast. */
static void arena_place(struct arena *arena, size_t i, ferry_tensor tensor, bool is_source)
{
    int64_t item = ferry_dtype_bits(tensor.dtype) / 8, span = item, origin = 0;
    int order[RANK_MAX] = {0, 1, 2, 3};
    bool is_plain = below(3) == 0;
    for (int d = 0; d < tensor.ndim && !is_plain; d++) {
        int other = (int)below(d + 1), moved = order[d];
        order[d] = order[other];
        order[other] = moved;
    }
    for (int k = tensor.ndim - 1; k >= 0; k--) {
        int64_t *stride = &arena->strides[i][order[k]], size = tensor.shape[order[k]];
        int64_t twist = is_plain ? -1 : below(10);
        *stride = span + (twist == 0 ? item * below(3) : twist == 1 ? below(3) : 0);
        span = *stride * size;
        if (twist == 2) {
            origin += *stride * (size - 1);
            *stride = -*stride;
        } else if (twist == 3 && is_source) {
            *stride = 0;
        }
    }
    arena->used = (arena->used + 15) / 16 * 16 + (size_t)(below(2) ? 0 : below(16));
    tensor.data = arena->memory + arena->used + origin;
    tensor.device = arena->device;
    tensor.strides = is_plain && below(2) ? NULL : arena->strides[i];
    arena->tensors[i] = tensor;
    arena->used += (size_t)span;
    assert_true(arena->used < ARENA_BYTES - KiB);
}

/* Element `index` of tensor `i`, in the image. */
static char *arena_element(struct arena *arena, size_t i, int64_t index)
{
    const ferry_tensor *tensor = &arena->tensors[i];
    char *element = arena->image + ((char *)tensor->data - arena->memory);
    for (int d = tensor->ndim - 1; d >= 0; index /= tensor->shape[d--])
        element += index % tensor->shape[d] * arena->strides[i][d];
    return element;
}

static int64_t elements_of(const ferry_tensor *tensor)
{
    int64_t count = 1;
    for (int d = 0; d < tensor->ndim; d++)
        count *= tensor->shape[d];
    return count;
}

/* The numbers 1 + n / 128 are exact in all three formats. */
static void number_write(char *element, ferry_dtype dtype, uint32_t n)
{
    uint32_t bits = dtype == FERRY_FLOAT32   ? 0x3f800000 | n << 16
                    : dtype == FERRY_FLOAT16 ? 0x3c00 | n << 3
                                             : 0x3f80 | n;
    memcpy(element, &bits, ferry_dtype_bits(dtype) / 8);
}

static uint32_t number_read(const char *element, ferry_dtype dtype)
{
    uint32_t bits = 0;
    memcpy(&bits, element, ferry_dtype_bits(dtype) / 8);
    return bits >> (dtype == FERRY_FLOAT32 ? 16 : dtype == FERRY_FLOAT16 ? 3 : 0) & 127;
}

static void arena_expect(struct arena *to, struct arena *from, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        ferry_dtype source = from->tensors[i].dtype, target = to->tensors[i].dtype;
        for (int64_t k = elements_of(&from->tensors[i]) - 1; k >= 0; k--) {
            if (is_float(source))
                number_write(arena_element(to, i, k), target,
                             number_read(arena_element(from, i, k), source));
            else
                memcpy(arena_element(to, i, k), arena_element(from, i, k),
                       ferry_dtype_bits(source) / 8);
        }
    }
}

/* Fill a draft in `pool` from one arena, and read it into the other. Every byte of that is checked,
 * those between the tensors too. */
static void round_trip(struct arena *from, ferry_device pool, struct arena *to,
                       const ferry_tensor *tensors, size_t count)
{
    pattern_fill(from->image, from->used, (uint64_t)lrand48());
    for (size_t i = 0; i < count; i++)
        for (int64_t k = elements_of(&tensors[i]); is_float(tensors[i].dtype) && k--;)
            number_write(arena_element(from, i, k), from->tensors[i].dtype, (uint32_t)below(128));
    memory_write(from->device, from->memory, from->image, from->used);
    size_t checked = to->used + 64;
    pattern_fill(to->image, checked, (uint64_t)lrand48());
    memory_write(to->device, to->memory, to->image, checked);

    ferry_message *message = draft_of(tensors, count, pool);
    assert_ok(ferry_fill(message, from->tensors, count, stream));
    message = pass_on(message);
    static ferry_read_request requests[TENSORS_MAX];
    for (size_t i = 0; i < count; i++)
        requests[i].into = to->tensors[i];
    assert_ok(ferry_read(message, requests, count, stream, SOON));
    ferry_release(message, stream);
    assert_cuda(cuda.cuStreamSynchronize(stream));

    arena_expect(to, from, count);
    char *found = malloc(checked);
    memory_read(to->device, to->memory, found, checked);
    for (size_t i = 0; i < checked; i++)
        if (found[i] != to->image[i])
            fail_msg("byte %zu of %zu is wrong: %zu tensors, from device %d through %d to %d", i,
                     checked, count, from->device, pool, to->device);
    free(found);
    from->used = to->used = 0;
}

static ferry_tensor named(size_t i, ferry_dtype dtype, int ndim)
{
    snprintf(names[i], sizeof names[i], "t%u", (unsigned)(i % TENSORS_MAX));
    return (ferry_tensor){.name = names[i], .shape = shapes[i], .ndim = ndim, .dtype = dtype};
}

static void random_layouts_and_casts_arrive(void **state)
{
    (void)state;
    static const ferry_dtype dtypes[] = {FERRY_UINT8,   FERRY_INT16,   FERRY_INT32,
                                         FERRY_FLOAT64, FERRY_FLOAT16, FERRY_BFLOAT16,
                                         FERRY_FLOAT32, FERRY_FLOAT32, FERRY_COMPLEX128};
    static ferry_tensor tensors[TENSORS_MAX];
    begin(&with_gpu_pool);
    int devices = gpu_count > 1 ? 3 : 2;
    struct arena *sources[3], *targets[3];
    for (int device = 0; device < devices; device++) {
        sources[device] = arena_on(device);
        targets[device] = arena_on(device);
    }

    for (long seed = 0; seed < (is_long_form() ? 400 : 120); seed++) {
        srand48(seed);
        assert_ok(ferry_stream_configure(
            client, GPU0, stream,
            STREAM_OPTIONS(.host_to_device = below(3), .device_to_host = below(3),
                           .device_to_device = below(3), .scratch_bytes = below(2),
                           .argument_bytes = below(3) == 0)));
        struct arena *from = sources[below(4) ? 1 + below(devices - 1) : 0];
        struct arena *to = targets[below(4) ? 1 + below(devices - 1) : 0];
        bool is_many = below(12) == 0;
        size_t count = (size_t)(is_many ? 900 + below(1200) : 1 + below(8));
        for (size_t i = 0; i < count; i++) {
            tensors[i] = named(i, dtypes[below(COUNT_OF(dtypes))], (int)below(RANK_MAX + 1));
            static const int64_t extents[] = {1, 150000, 400, 50, 20};
            for (int d = 0; d < tensors[i].ndim; d++)
                shapes[i][d] = 1 + below(is_many ? 4 : extents[tensors[i].ndim]);
            ferry_tensor source = tensors[i], target = tensors[i];
            source.dtype = some_cast_of(source.dtype);
            target.dtype = some_cast_of(target.dtype);
            arena_place(from, i, source, true);
            arena_place(to, i, target, false);
        }
        round_trip(from, (ferry_device)below(2), to, tensors, count);
    }
}

static void tables_work_at_below_and_above_each_size(void **state)
{
    (void)state;
    static const size_t sizes[] = {TABLE_SMALL_BYTES, TABLE_MEDIUM_BYTES, TABLE_LARGE_BYTES,
                                   TABLE_BYTES_MAX};
    static ferry_tensor tensors[TENSORS_MAX];
    begin(&with_gpu_pool);
    struct arena *from = arena_on(GPU0), *to = arena_on(GPU0);
    for (size_t size = 0; size < COUNT_OF(sizes); size++) {
        size_t most = (sizes[size] - sizeof(struct table_header)) / sizeof(struct table_job);
        for (size_t count = most - 1; count <= most + 1; count++) {
            for (ferry_device pool = FERRY_HOST; pool <= GPU0; pool++) {
                for (size_t i = 0; i < count; i++) {
                    tensors[i] = named(i, FERRY_UINT8, 1);
                    shapes[i][0] = 1 + below(i % 64 ? 1500 : 40000);
                    struct arena *both[] = {from, to};
                    for (int k = 0; k < 2; k++) {
                        both[k]->tensors[i] = tensors[i];
                        both[k]->tensors[i].device = GPU0;
                        both[k]->tensors[i].data = both[k]->memory + both[k]->used;
                        both[k]->strides[i][0] = 1;
                        both[k]->used += (size_t)(shapes[i][0] + below(3));
                    }
                }
                round_trip(from, pool, to, tensors, count);
            }
        }
    }
}

static void strided_tensors_span_several_slices(void **state)
{
    (void)state;
    begin(&with_gpu_pool);
    ferry_device other = FERRY_CUDA(gpu_count > 1);
    struct arena *from = arena_on(other), *to = arena_on(other);
    for (ferry_device pool = FERRY_HOST; pool <= GPU0; pool++) {
        ferry_tensor tensor = named(0, pool ? FERRY_FLOAT32 : FERRY_COMPLEX128, 2);
        shapes[0][0] = pool ? 2101 : 1051;
        shapes[0][1] = pool ? 2003 : 1009;
        do {
            from->used = to->used = 0;
            arena_place(from, 0, tensor, false);
            arena_place(to, 0, tensor, false);
        } while (llabs(from->strides[0][0]) > 100 || llabs(to->strides[0][0]) > 100);
        round_trip(from, pool, to, &tensor, 1);
    }
}

static void casts_round_as_they_do_on_the_host(void **state)
{
    (void)state;
    static const ferry_dtype floats[] = {FERRY_FLOAT32, FERRY_FLOAT16, FERRY_BFLOAT16};
    static const uint32_t infinities[] = {0x7f800000, 0x7c00, 0x7f80};
    begin(&with_gpu_pool);
    int64_t count = 1 << 18;
    char *host = malloc(4 * count), *device = memory_on(GPU0, 4 * count);
    for (size_t pair = 0; pair < 9; pair++) {
        size_t from = pair / 3, to = pair % 3, from_bytes = from ? 2 : 4, to_bytes = to ? 2 : 4;
        /* Every short pattern; and long ones with every high half, on and around the ties. */
        for (uint32_t i = 0; i < count; i++) {
            static const uint32_t lows[] = {0x8000, 0x1000, 0x7fff, 0x3001};
            uint32_t bits = from ? i : i << 16 | lows[i >> 16];
            memcpy(host + i * from_bytes, &bits, from_bytes);
        }
        memory_write(GPU0, device, host, count * from_bytes);
        ferry_tensor made[2] = {{.name = "cpu", .shape = &count, .ndim = 1, .dtype = floats[to]}};
        made[1] = made[0];
        made[1].name = "gpu";
        ferry_tensor sources[2] = {made[0], made[1]};
        sources[0].dtype = sources[1].dtype = floats[from];
        sources[0].data = host;
        sources[1].data = device;
        sources[1].device = GPU0;
        ferry_message *draft = draft_of(made, 2, FERRY_HOST);
        assert_ok(ferry_fill(draft, sources, 2, stream));
        assert_ok(ferry_synchronize(draft, SOON));

        uint32_t magnitude = to ? 0x7fff : 0x7fffffff;
        for (int64_t i = 0; i < count; i++) {
            uint32_t cpu = 0, gpu = 0;
            memcpy(&cpu, (char *)payload_of(draft)[0].data + i * to_bytes, to_bytes);
            memcpy(&gpu, (char *)payload_of(draft)[1].data + i * to_bytes, to_bytes);
            if ((cpu & magnitude) <= infinities[to] || (gpu & magnitude) <= infinities[to])
                assert_int_equal(gpu, cpu);
        }
        ferry_release(draft, stream);
    }
}

static void carry_large(size_t bytes, uint64_t scratch_bytes)
{
    assert_ok(ferry_stream_configure(client, GPU0, stream,
                                     STREAM_OPTIONS(.scratch_bytes = scratch_bytes)));
    void *source = pattern_on(GPU0, bytes, 1), *target = memory_on(GPU0, bytes);
    for (ferry_device pool = FERRY_HOST; pool <= GPU0; pool++) {
        ferry_message *message = draft_on(client, pool, bytes);
        assert_ok(fill_from(message, GPU0, source, stream));
        message = pass_on(message);
        memory_fill(GPU0, target, bytes, 2);
        assert_ok(read_into(message, GPU0, target, stream));
        assert_cuda(cuda.cuStreamSynchronize(stream));
        assert_true(memory_matches(GPU0, target, bytes, 1));
        /* The application's own copies must not trip over what the library has pinned. */
        if (pool == FERRY_HOST)
            memory_write(GPU0, target, payload_of(message)->data, bytes);
        ferry_release(message, stream);
    }
}

static void a_message_crosses_segments_in_little_scratch(void **state)
{
    (void)state;
    begin(&with_gpu_pool);
    carry_large(70 * MiB + 1, 32 * MiB);
}

static void a_tensor_above_4_gib_arrives(void **state)
{
    (void)state;
    if (!is_long_form() || gpu_is_simulated)
        skip();
    begin(&(struct broker_options){"5GiB", "[pool.gpu0]\ndevice = cuda:0\nsize = 5GiB\n"});
    carry_large(4 * GiB + 4097, 0);
}

static void a_region_is_read_onto_the_gpu(void **state)
{
    (void)state;
    begin(&with_gpu_pool);
    enum { ROWS = 300, COLUMNS = 500, TOP = 7, LEFT = 33, HEIGHT = 201, WIDTH = 111 };
    static int32_t whole[ROWS][COLUMNS], part[HEIGHT][WIDTH];
    void *target = memory_on(GPU0, sizeof part);
    for (ferry_device pool = FERRY_HOST; pool <= GPU0; pool++) {
        pattern_fill(whole, sizeof whole, (uint64_t)pool + 1);
        ferry_tensor tensor = {.name = "w", .data = whole, .ndim = 2, .dtype = FERRY_INT32};
        tensor.shape = (int64_t[]){ROWS, COLUMNS};
        ferry_message *message = draft_of(&tensor, 1, pool);
        assert_ok(ferry_fill(message, &tensor, 1, stream));
        message = pass_on(message);

        ferry_read_request request = {.into = tensor, .offset = (int64_t[]){TOP, LEFT}};
        request.into.shape = (int64_t[]){HEIGHT, WIDTH};
        request.into.data = target;
        request.into.device = GPU0;
        assert_ok(ferry_read(message, &request, 1, stream, SOON));
        assert_ok(ferry_synchronize(message, SOON));
        memory_read(GPU0, target, part, sizeof part);
        for (int row = 0; row < HEIGHT; row++)
            assert_memory_equal(part[row], &whole[TOP + row][LEFT], sizeof part[row]);
        ferry_release(message, stream);
    }
}

static void a_fill_leaves_the_bytes_between_lent_tensors_alone(void **state)
{
    (void)state;
    begin(&with_gpu_pool);
    int64_t size = 1 * MiB - 100;
    char *block = allocate(2 * MiB, FERRY_HOST);
    memset(block, 7, 2 * MiB);
    ferry_tensor lent[2], sources[2];
    for (int i = 0; i < 2; i++) {
        lent[i] = (ferry_tensor){.name = i ? "b" : "a", .shape = &size, .ndim = 1};
        lent[i].dtype = FERRY_UINT8;
        sources[i] = lent[i];
        sources[i].data = pattern_on(GPU0, (size_t)size, 1);
        sources[i].device = GPU0;
        lent[i].data = block + i * MiB;
        lent[i].flags = FERRY_TENSOR_LEND;
    }
    ferry_layout layout = {.size = sizeof layout, .tensors = lent, .count = 2};
    ferry_message *draft;
    assert_ok(ferry_draft(client, &layout, SOON, &draft));
    assert_ok(ferry_fill(draft, sources, 2, stream));
    assert_ok(ferry_synchronize(draft, SOON));
    assert_true(pattern_matches(block, (size_t)size, 1));
    assert_true(pattern_matches(block + MiB, (size_t)size, 1));
    for (size_t i = (size_t)size; i < MiB; i++)
        assert_int_equal(block[i], 7);
}

static void a_wrong_device_is_refused_and_harms_nothing(void **state)
{
    (void)state;
    begin(&with_gpu_pool);
    ferry_message *draft = draft_on(client, FERRY_HOST, 4096);
    void *device = pattern_on(GPU0, 4096, 1), *memory;

    assert_fails(fill_from(draft, FERRY_CUDA(gpu_count), device, stream), ENODEV);
    assert_error_mentions("CUDA_VISIBLE_DEVICES");
    assert_fails(ferry_alloc(client, 1, FERRY_CUDA(gpu_count), SOON, &memory), ENODEV);
    assert_error_mentions("CUDA_VISIBLE_DEVICES");
    assert_fails(fill_from(draft, GPU0, malloc(4096), stream), EINVAL);
    assert_error_mentions("not device memory");
    assert_fails(fill_from(draft, GPU0, pinned_memory(4096), stream), EINVAL);
    if (gpu_count > 1) {
        assert_fails(fill_from(draft, FERRY_CUDA(1), device, stream), EINVAL);
        assert_error_mentions("it is on cuda:0");
        assert_fails(ferry_alloc(client, 1, FERRY_CUDA(1), SOON, &memory), ENODEV);
        assert_error_mentions("none of the broker's GPU pools");
    }
    assert_fails(ferry_stream_configure(client, GPU0, stream, STREAM_OPTIONS(.device_to_host = 9)),
                 EINVAL);

    assert_ok(fill_from(draft, GPU0, device, stream));
    assert_true(payload_matches(pass_on(draft), 1));
}

static void a_callers_tensor_in_the_host_pool_may_cross_its_segments(void **state)
{
    (void)state;
    begin(&with_gpu_pool);
    size_t bytes = 65 * MiB;
    void *pooled = allocate(bytes, FERRY_HOST);
    pattern_fill(pooled, bytes, 1);
    ferry_message *message = draft_on(client, GPU0, bytes);
    assert_ok(fill_from(message, FERRY_HOST, pooled, stream));
    memset(pooled, 0, bytes);
    assert_ok(read_into(pass_on(message), FERRY_HOST, pooled, stream));
    assert_true(pattern_matches(pooled, bytes, 1));
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(every_pair_of_places_works),
        SYSTEM_TEST(random_layouts_and_casts_arrive),
        SYSTEM_TEST(tables_work_at_below_and_above_each_size),
        SYSTEM_TEST(strided_tensors_span_several_slices),
        SYSTEM_TEST(casts_round_as_they_do_on_the_host),
        SYSTEM_TEST(a_message_crosses_segments_in_little_scratch),
        SYSTEM_TEST(a_tensor_above_4_gib_arrives),
        SYSTEM_TEST(a_region_is_read_onto_the_gpu),
        SYSTEM_TEST(a_fill_leaves_the_bytes_between_lent_tensors_alone),
        SYSTEM_TEST(a_wrong_device_is_refused_and_harms_nothing),
        SYSTEM_TEST(a_callers_tensor_in_the_host_pool_may_cross_its_segments),
    };
    return gpu_run_tests(argc, argv, tests, COUNT_OF(tests));
}
