/* ferry_read(): tensors and regions, of local messages and lazily from other brokers. */
#include <stdlib.h>
#include <string.h>

#include "tests/system/harness.h"

#define DIMS 3
#define LAZY CHANNEL_OPTIONS(.flags = FERRY_LAZY)

struct box {
    int64_t offset[DIMS], shape[DIMS];
};

static int64_t volume(const struct box *box)
{
    return box->shape[0] * box->shape[1] * box->shape[2];
}

/* Each element of the global tensor "w" holds its own row-major position. */
static int32_t element(const struct box *whole, const struct box *box, int64_t index)
{
    int64_t position = 0, scale = 1;
    for (int i = DIMS - 1; i >= 0; index /= box->shape[i], scale *= whole->shape[i--])
        position += (box->offset[i] + index % box->shape[i]) * scale;
    return (int32_t)position;
}

static ferry_message *draft_of(ferry_client *client, const ferry_tensor *tensors, size_t count)
{
    ferry_layout layout = {.size = sizeof layout, .tensors = tensors, .count = count};
    ferry_message *draft;
    assert_ok(ferry_draft(client, &layout, SOON, &draft));
    return draft;
}

static ferry_message *draft_shards(ferry_client *client, const struct box *whole,
                                   const struct box *shards, size_t count)
{
    ferry_tensor *tensors = calloc(count, sizeof *tensors);
    for (size_t i = 0; i < count; i++)
        tensors[i] = (ferry_tensor){.name = "w",
                                    .shape = shards[i].shape,
                                    .global_shape = whole->shape,
                                    .global_offset = shards[i].offset,
                                    .dtype = FERRY_INT32,
                                    .ndim = DIMS};
    ferry_message *draft = draft_of(client, tensors, count);
    free(tensors);
    const ferry_tensor *drafted = ferry_tensors(draft, &count);
    for (size_t i = 0; i < count; i++)
        for (int64_t at = 0; at < volume(&shards[i]); at++)
            ((int32_t *)drafted[i].data)[at] = element(whole, &shards[i], at);
    return draft;
}

static ferry_read_request region_request(const struct box *region, void *into)
{
    return (ferry_read_request){
        {.name = "w", .data = into, .shape = region->shape, .dtype = FERRY_INT32, .ndim = DIMS},
        region->offset};
}

static void assert_region(const int32_t *values, const struct box *whole, const struct box *region)
{
    for (int64_t at = 0; at < volume(region); at++)
        if (values[at] != element(whole, region, at))
            fail_msg("element %ld is %d, not %d", at, values[at], element(whole, region, at));
}

static void read_region(ferry_message *message, const struct box *whole, const struct box *region)
{
    int32_t *values = calloc(volume(region) + 1, sizeof *values);
    ferry_read_request request = region_request(region, values);
    assert_ok(ferry_read(message, &request, 1, NULL, SOON));
    assert_region(values, whole, region);
    assert_int_equal(values[volume(region)], 0);
    free(values);
}

/* A queue from one client to a lazy receiver. */
struct route {
    struct places places;
    ferry_client *source, *sink;
    ferry_sender *sender;
    ferry_receiver *receiver;
};

static struct route route_between(struct places places)
{
    struct route route = {.places = places,
                          .source = client_of(places.source, "source"),
                          .sink = client_of(places.sink, "sink")};
    route.sender = sender_of(route.source, channel_at("queue/read", places.home), NULL);
    route.receiver = receiver_of(route.sink, channel_at("queue/read", places.home), LAZY);
    return route;
}

static struct route remote_route(void)
{
    struct broker *brokers = cluster_start(2, NULL);
    return route_between((struct places){&brokers[0], &brokers[0], &brokers[1]});
}

static ferry_message *pass(const struct route *route, ferry_message *draft)
{
    assert_ok(ferry_send(route->sender, draft, NULL, SOON));
    ferry_release(draft, NULL);
    return receive(route->receiver);
}

static void finish_with(ferry_message *message)
{
    assert_ok(ferry_settle(message, FERRY_ACKNOWLEDGE));
    ferry_release(message, NULL);
}

static void route_end(const struct route *route)
{
    ferry_disconnect(route->source);
    ferry_disconnect(route->sink);
    assert_all_memory_returns();
}

static int64_t random_below(unsigned *seed, int64_t bound)
{
    return rand_r(seed) % bound;
}

static struct box random_box(unsigned *seed, const struct box *whole)
{
    struct box box;
    for (int i = 0; i < DIMS; i++) {
        bool is_whole = random_below(seed, 3) == 0;
        box.offset[i] = is_whole ? 0 : random_below(seed, whole->shape[i]);
        int64_t room = whole->shape[i] - box.offset[i];
        box.shape[i] = is_whole ? room : 1 + random_below(seed, room);
    }
    return box;
}

static void any_region_is_gathered_from_any_shards(void **state)
{
    struct route route = route_between(places_start(state, NULL));
    for (unsigned trial = 1; trial <= 20; trial++) {
        unsigned seed = trial;
        struct box whole = {{0}, {0}}, shards[24];
        for (int i = 0; i < DIMS; i++)
            whole.shape[i] = 20 + random_below(&seed, 40);
        /* Cuts, some of which leave an empty shard; then replicas that overlap anything. */
        shards[0] = whole;
        for (size_t i = 1; i < 20; i++) {
            struct box *cut = &shards[random_below(&seed, (int64_t)i)];
            int64_t axis = random_below(&seed, DIMS),
                    at = random_below(&seed, cut->shape[axis] + 1);
            shards[i] = *cut;
            shards[i].offset[axis] += at;
            shards[i].shape[axis] -= at;
            cut->shape[axis] = at;
        }
        for (size_t i = 20; i < COUNT_OF(shards); i++)
            shards[i] = random_box(&seed, &whole);

        ferry_message *message =
            pass(&route, draft_shards(route.source, &whole, shards, COUNT_OF(shards)));
        read_region(message, &whole, &whole);
        for (int i = 0; i < 5; i++) {
            struct box region = random_box(&seed, &whole);
            read_region(message, &whole, &region);
        }
        finish_with(message);
    }
    route_end(&route);
}

static void tensors_are_read_whole_into_any_layout(void **state)
{
    enum { ROWS = 200, COLUMNS = 1300 };
    static float transposed[COLUMNS][ROWS];
    struct route route = route_between(places_start(state, NULL));
    const ferry_tensor tensors[] = {
        {.name = "matrix", .shape = (int64_t[]){ROWS, COLUMNS}, .ndim = 2, .dtype = FERRY_BFLOAT16},
        {.name = "scalar", .dtype = FERRY_INT64},
        {.name = "empty", .shape = (int64_t[]){0, 3}, .ndim = 2, .dtype = FERRY_BOOL},
        {.name = "packed", .shape = (int64_t[]){2, 3}, .ndim = 2, .dtype = FERRY_FLOAT4_E2M1FN}};
    ferry_message *draft = draft_of(route.source, tensors, COUNT_OF(tensors));
    uint16_t *halves = ferry_find(draft, "matrix")->data;
    for (int i = 0; i < ROWS * COLUMNS; i++)
        halves[i] = 0x3f80 + i % 127; /* 1 + (i % 127) / 128 */
    *(int64_t *)ferry_find(draft, "scalar")->data = -7;
    memcpy(ferry_find(draft, "packed")->data, (char[]){'a', 'b', 'c'}, 3);
    ferry_message *message = pass(&route, draft);

    for (int is_region = 0; is_region < 2; is_region++) {
        int64_t scalar = 0;
        char packed[4] = "";
        memset(transposed, 0, sizeof transposed);
        ferry_read_request requests[COUNT_OF(tensors)];
        static const int64_t origin[2], strides[] = {sizeof(float), sizeof transposed[0]};
        for (size_t i = 0; i < COUNT_OF(tensors); i++)
            requests[i] = (ferry_read_request){tensors[i], is_region ? origin : NULL};
        requests[0].into.data = transposed;
        requests[0].into.strides = strides;
        requests[0].into.dtype = FERRY_FLOAT32;
        requests[1].into.data = &scalar;
        requests[3].into.data = packed;
        assert_ok(ferry_read(message, requests, COUNT_OF(requests), NULL, SOON));
        for (int i = 0; i < ROWS * COLUMNS; i++)
            assert_true(transposed[i % COLUMNS][i / COLUMNS] == 1 + (float)(i % 127) / 128);
        assert_int_equal(scalar, -7);
        assert_string_equal(packed, "abc");
    }
    finish_with(message);
    route_end(&route);
}

/* A sound request goes first, and must not be carried out. */
static void assert_refused(ferry_message *message, ferry_read_request wrong, int code,
                           const char *reason)
{
    int32_t untouched = -1;
    struct box corner = {{0}, {1, 1, 1}};
    ferry_read_request requests[] = {region_request(&corner, &untouched), wrong};
    assert_fails(ferry_read(message, requests, 2, NULL, SOON), code);
    assert_error_mentions(reason);
    assert_int_equal(untouched, -1);
}

static void a_wrong_request_is_named_and_nothing_is_written(void **state)
{
    struct route route = route_between(places_start(state, NULL));
    struct box whole = {{0}, {6, 4, 1}}, top = {{0}, {2, 4, 1}};
    struct box shards[] = {top, top, {{4, 0, 0}, {2, 4, 1}}};
    ferry_message *message = pass(&route, draft_shards(route.source, &whole, shards, 3));
    int32_t values[24];
    ferry_read_request sound = region_request(&top, values), wrong;

    assert_refused(message, region_request(&whole, values), EINVAL, "[2, 0, 0] up to [4, 4, 1]");
    assert_refused(message, region_request(&(struct box){{5}, {2, 4, 1}}, values), EINVAL,
                   "outside");
    assert_refused(message, region_request(&(struct box){{-1}, {1, 1, 1}}, values), EINVAL,
                   "outside");
    assert_refused(message, region_request(&(struct box){{INT64_MAX}, {1, 1, 1}}, values), EINVAL,
                   "outside");
    assert_refused(message, region_request(&(struct box){{0}, {-1, 1, 1}}, values), EINVAL,
                   "negative");
    assert_refused(message, region_request(&top, NULL), EINVAL, "NULL");
    wrong = sound, wrong.into.name = "bias";
    assert_refused(message, wrong, ENOENT, "\"bias\"");
    wrong = sound, wrong.into.name = NULL;
    assert_refused(message, wrong, EINVAL, "names no tensor");
    wrong = sound, wrong.offset = NULL;
    assert_refused(message, wrong, EINVAL, "[6, 4, 1], not [2, 4, 1]");
    wrong = sound, wrong.into.ndim = 2;
    assert_refused(message, wrong, EINVAL, "[6, 4, 1], not [2, 4]");
    wrong = sound, wrong.into.dtype = FERRY_FLOAT32;
    assert_refused(message, wrong, EINVAL, "int32 and cannot be read as float32");
    wrong = sound, wrong.into.dtype = FERRY_FLOAT4_E2M1FN, wrong.offset = (int64_t[]){1, 0, 0};
    assert_refused(message, wrong, EINVAL, "packed");
    finish_with(message);

    ferry_tensor clashing[2] = {sound.into, sound.into};
    clashing[0].global_offset = clashing[1].global_offset = top.offset;
    clashing[0].global_shape = whole.shape;
    clashing[1].global_shape = top.shape;
    message = pass(&route, draft_of(route.source, clashing, 2));
    assert_refused(message, sound, EINVAL, "disagree");
    finish_with(message);
    route_end(&route);
}

/* Were each request to meet every shard, this would take minutes. */
static void many_requests_find_their_shards_among_many(void **state)
{
    enum { ROWS = 100000 };
    static struct box rows[ROWS];
    static ferry_read_request requests[ROWS];
    static int32_t values[ROWS][2];
    struct route route = route_between(places_start(state, NULL));
    struct box whole = {{0}, {1, ROWS, 2}};
    for (int64_t i = 0; i < ROWS; i++) {
        int64_t row = i * 7919 % ROWS;
        rows[i] = (struct box){{0, row, 0}, {1, 1, 2}};
        requests[i] = region_request(&rows[i], values[row]);
    }
    ferry_message *message = pass(&route, draft_shards(route.source, &whole, rows, ROWS));
    assert_ok(ferry_read(message, requests, ROWS, NULL, SOON));
    assert_region(values[0], &whole, &whole);
    finish_with(message);
    route_end(&route);
}

static void a_region_of_more_runs_than_one_fetch_takes_arrives(void **state)
{
    (void)state;
    struct route route = remote_route();
    struct box whole = {{0}, {3000, 4, 3}}, scattered = {{1, 1, 1}, {2999, 2, 1}};
    ferry_message *message = pass(&route, draft_shards(route.source, &whole, &whole, 1));
    assert_true(info_of(message).flags & FERRY_IS_PARTIAL);
    read_region(message, &whole, &scattered);
    finish_with(message);
    route_end(&route);
}

static int64_t bytes_in(const struct broker *broker)
{
    json_t *stats = broker_stats(broker), *peer;
    int64_t bytes = 0;
    size_t i;
    json_array_foreach (json_object_get(stats, "peers"), i, peer)
        bytes += json_integer_value(json_object_get(peer, "bytes_in"));
    json_decref(stats);
    return bytes;
}

static void row_shards_feed_column_shards_and_nothing_else_crosses(void **state)
{
    (void)state;
    enum { PUBLISHERS = 4, SUBSCRIBERS = 2, ROWS = 2048, COLUMNS = 2048 };
    struct broker *brokers = cluster_start(PUBLISHERS + SUBSCRIBERS, NULL);
    struct box whole = {{0}, {1, ROWS, COLUMNS}};
    ferry_client *clients[PUBLISHERS + SUBSCRIBERS];
    for (int i = 0; i < PUBLISHERS + SUBSCRIBERS; i++)
        clients[i] = client_of(&brokers[i], "rank");
    for (int64_t i = 0; i < PUBLISHERS; i++) {
        struct box rows = {{0, i * ROWS / PUBLISHERS, 0}, {1, ROWS / PUBLISHERS, COLUMNS}};
        ferry_sender *sender = sender_of(clients[i], "topic/weights@b0", NULL);
        assert_ok(ferry_post(sender, draft_shards(clients[i], &whole, &rows, 1),
                             SEND_OPTIONS(.version = 7, .part = i, .parts = PUBLISHERS,
                                          .flags = FERRY_SEND_NUMBERED | FERRY_SEND_GIFT),
                             NULL, SOON, NULL));
    }
    for (int64_t i = 0; i < SUBSCRIBERS; i++) {
        struct box columns = {{0, 0, i * COLUMNS / SUBSCRIBERS}, {1, ROWS, COLUMNS / SUBSCRIBERS}};
        ferry_message *version =
            receive(receiver_of(clients[PUBLISHERS + i], "topic/weights@b0", LAZY));
        assert_int_equal(info_of(version).parts, PUBLISHERS);
        assert_in_range(bytes_in(&brokers[PUBLISHERS + i]), 0, 64 * KiB);
        read_region(version, &whole, &columns);
        uint64_t wanted = volume(&columns) * sizeof(int32_t);
        assert_in_range(bytes_in(&brokers[PUBLISHERS + i]), wanted, wanted + 64 * KiB);
        finish_with(version);
    }
    assert_ok(ferry_delete(clients[0], "topic/weights", SOON, NULL));
    for (int i = 0; i < PUBLISHERS + SUBSCRIBERS; i++)
        ferry_disconnect(clients[i]);
    assert_all_memory_returns();
}

static void a_model_passes_through_a_pool_an_eighth_of_its_size(void **state)
{
    (void)state;
    enum { TENSORS = 4 };
    int64_t bytes = (is_long_form() ? 4 * GiB : 128 * MiB) / TENSORS;
    struct broker *brokers = cluster_start(
        2, &(struct broker_options){.pool_size = is_long_form() ? "512MiB" : "16MiB"});
    broker_stop(&brokers[0]);
    setenv("FERRYD_POOL_HOST_SIZE", is_long_form() ? "6GiB" : "256MiB", 1);
    broker_restart(&brokers[0]);
    unsetenv("FERRYD_POOL_HOST_SIZE");
    struct route route = route_between((struct places){&brokers[0], &brokers[0], &brokers[1]});
    assert_int_equal(stat_of(&brokers[1], "pools", "host", "size_bytes"), bytes * TENSORS / 8);

    static const char *const names[TENSORS] = {"a", "b", "c", "d"};
    ferry_tensor tensors[TENSORS];
    for (int i = 0; i < TENSORS; i++)
        tensors[i] =
            (ferry_tensor){.name = names[i], .shape = &bytes, .ndim = 1, .dtype = FERRY_UINT8};
    ferry_message *draft = draft_of(route.source, tensors, TENSORS);
    for (int i = 0; i < TENSORS; i++)
        pattern_fill(ferry_find(draft, names[i])->data, bytes, i);
    ferry_message *model = pass(&route, draft);

    void *memory = malloc(bytes);
    for (int i = 0; i < TENSORS; i++) {
        ferry_read_request request = {.into = tensors[i]};
        request.into.data = memory;
        assert_ok(ferry_read(model, &request, 1, NULL, ferry_deadline(120)));
        assert_true(pattern_matches(memory, bytes, i));
    }
    free(memory);
    finish_with(model);
    route_end(&route);
}

static void a_read_into_pool_memory_is_not_copied(void **state)
{
    (void)state;
    struct route route = remote_route();
    struct box whole = {{0}, {1, 1024, 1024}}, right = {{0, 0, 512}, {1, 1024, 512}};
    ferry_message *message = pass(&route, draft_shards(route.source, &whole, &whole, 1));
    void *memory;
    assert_ok(ferry_alloc(route.sink, 4 * MiB, FERRY_HOST, SOON, &memory));
    ferry_read_request request = region_request(&right, (char *)memory + KiB);

    assert_ok(ferry_read(message, &request, 1, NULL, FERRY_FOREVER));
    assert_region(request.into.data, &whole, &right);
    assert_int_equal(stat_of(route.places.sink, "clients", "sink", "copied_bytes"), 0);

    /* A pull that may be given up has to go through the window. */
    assert_ok(ferry_read(message, &request, 1, NULL, SOON));
    assert_int_equal(stat_of(route.places.sink, "clients", "sink", "copied_bytes"), 2 * MiB);
    assert_ok(ferry_free(route.sink, memory, NULL));
    finish_with(message);
    route_end(&route);
}

static void a_read_that_timed_out_writes_nothing_later(void **state)
{
    (void)state;
    struct route route = remote_route();
    struct box whole = {{0}, {3, 1024, 1024}};
    ferry_message *message = pass(&route, draft_shards(route.source, &whole, &whole, 1));
    void *memory;
    assert_ok(ferry_alloc(route.sink, 12 * MiB, FERRY_HOST, SOON, &memory));
    ferry_read_request request = region_request(&whole, memory);

    process_pause(route.places.source->pid);
    assert_fails(ferry_read(message, &request, 1, NULL, BRIEFLY), ETIMEDOUT);
    pattern_fill(memory, 12 * MiB, 1);
    process_resume(route.places.source->pid);
    read_region(message, &whole, &whole);
    assert_true(pattern_matches(memory, 12 * MiB, 1));
    assert_ok(ferry_free(route.sink, memory, NULL));
    finish_with(message);
    route_end(&route);
}

static void a_read_from_a_dead_broker_fails(void **state)
{
    (void)state;
    static int32_t values[1024 * 1024];
    struct route route = remote_route();
    struct box whole = {{0}, {1, 1024, 1024}};
    ferry_message *message = pass(&route, draft_shards(route.source, &whole, &whole, 1));
    broker_kill(route.places.source);
    ferry_read_request request = region_request(&whole, values);
    int status = ferry_read(message, &request, 1, NULL, SOON);
    assert_true(status == -ENOLINK || status == -EHOSTDOWN);
    ferry_release(message, NULL);
    route_end(&route);
}

static void copy_threads_fill_and_read_every_byte(void **state)
{
    (void)state;
    ferry_options options = {
        .size = sizeof options, .socket = broker_start(NULL)->socket, .copy_threads = 4};
    ferry_client *client;
    assert_ok(ferry_connect(&options, SOON, &client));
    int64_t bytes = 20 * MiB + 3;
    ferry_read_request request = {
        .into = {.name = "x", .data = malloc(bytes), .shape = &bytes, .ndim = 1}};
    request.into.dtype = FERRY_UINT8;
    pattern_fill(request.into.data, bytes, 1);
    ferry_message *draft = draft_of(client, &request.into, 1);
    assert_ok(ferry_fill(draft, &request.into, 1, NULL));
    memset(request.into.data, 0, bytes);
    assert_ok(ferry_read(draft, &request, 1, NULL, SOON));
    assert_true(pattern_matches(request.into.data, bytes, 1));
    free(request.into.data);
    ferry_release(draft, NULL);
    ferry_disconnect(client);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        PLACED_TESTS(any_region_is_gathered_from_any_shards),
        PLACED_TESTS(tensors_are_read_whole_into_any_layout),
        SYSTEM_TEST(a_wrong_request_is_named_and_nothing_is_written),
        SYSTEM_TEST(many_requests_find_their_shards_among_many),
        SYSTEM_TEST(a_region_of_more_runs_than_one_fetch_takes_arrives),
        SYSTEM_TEST(row_shards_feed_column_shards_and_nothing_else_crosses),
        SYSTEM_TEST(a_model_passes_through_a_pool_an_eighth_of_its_size),
        SYSTEM_TEST(a_read_into_pool_memory_is_not_copied),
        SYSTEM_TEST(a_read_that_timed_out_writes_nothing_later),
        SYSTEM_TEST(a_read_from_a_dead_broker_fails),
        SYSTEM_TEST(copy_threads_fill_and_read_every_byte),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
