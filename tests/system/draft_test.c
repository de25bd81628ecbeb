/* tests/system/draft_test.c: what a message can hold, and when its memory may be used again. */
#include "tests/system/route.h"

#define SHAPE(...)                                                                                 \
    .ndim = COUNT_OF(((int64_t[]){__VA_ARGS__})), .shape = (int64_t[])                             \
    {                                                                                              \
        __VA_ARGS__                                                                                \
    }

static int draft_of(ferry_client *client, const ferry_tensor *tensors, size_t count,
                    ferry_message **draft)
{
    ferry_layout layout = {.size = sizeof layout, .tensors = tensors, .count = count};
    return ferry_draft(client, &layout, SOON, draft);
}

/* Fill these tensors with patterns, send them, and check all that the receiver can see of them. */
static void round_trip(struct route *route, const ferry_tensor *layout, size_t count)
{
    ferry_message *draft;
    size_t found;
    assert_ok(draft_of(route->producer, layout, count, &draft));
    const ferry_tensor *tensors = ferry_tensors(draft, &found);
    for (size_t i = 0; i < count; i++)
        pattern_fill(tensors[i].data, tensors[i].bytes, i);
    assert_ok(ferry_send(route->sender, draft, NULL, SOON));
    ferry_release(draft, NULL);

    ferry_message *message;
    assert_ok(ferry_recv(route->receiver, ferry_deadline(10 * PATIENCE_SECONDS), &message));
    tensors = ferry_tensors(message, &found);
    assert_int_equal(found, count);
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = ferry_dtype_bits(layout[i].dtype);
        assert_string_equal(tensors[i].name, layout[i].name);
        assert_int_equal(tensors[i].dtype, layout[i].dtype);
        assert_int_equal(tensors[i].ndim, layout[i].ndim);
        for (int d = 0; d < layout[i].ndim; d++) {
            assert_int_equal(tensors[i].shape[d], layout[i].shape[d]);
            bits *= (uint64_t)layout[i].shape[d];
        }
        assert_int_equal(tensors[i].bytes, bits / 8);
        assert_int_equal((uintptr_t)tensors[i].data % FERRY_ALIGNMENT, 0);
        assert_true(pattern_matches(tensors[i].data, tensors[i].bytes, i));
        assert_ptr_equal(ferry_find(message, layout[i].name), &tensors[i]);
    }
    assert_null(ferry_find(message, "absent"));
    ferry_release(message, NULL);
}

static void empty_and_scalar_tensors_and_empty_messages_arrive(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", NULL);
    const ferry_tensor tensors[] = {
        {.name = "empty", .dtype = FERRY_FLOAT32, SHAPE(3, 0, 5)},
        {.name = "scalar", .dtype = FERRY_FLOAT64},
        {.name = "", .dtype = FERRY_INT8, SHAPE(1, 1, 1, 1, 1, 1, 1, 1, 2)},
        {.name = "poids \"\xc3\xa9\"\n", .dtype = FERRY_INT64, SHAPE(0)},
    };
    round_trip(&route, tensors, COUNT_OF(tensors));
    round_trip(&route, tensors, 1);
    round_trip(&route, NULL, 0);
    route_close(&route);
}

static void assert_same_numbers(const int64_t *found, const int64_t *wanted, int32_t count)
{
    assert_int_equal(!found, !wanted);
    if (wanted)
        assert_memory_equal(found, wanted, count * sizeof *wanted);
}

/* The library keeps a released draft's layout, and must use it only for the very same one. */
static void a_draft_inherits_nothing_from_the_one_before(void **state)
{
    (void)state;
    ferry_client *client = client_of(broker_start(NULL), "drafter");
    void *lent;
    assert_ok(ferry_alloc(client, 64, FERRY_HOST, SOON, &lent));
    const int64_t whole[] = {9, 9}, larger[] = {9, 10}, here[] = {0, 0}, there[] = {0, 1};
    const ferry_tensor first = {.name = "first", .dtype = FERRY_INT32, SHAPE(100)};
    const ferry_tensor seconds[] = {
        {.name = "x", .dtype = FERRY_INT8, SHAPE(2, 3)},
        {.name = "xx", .dtype = FERRY_INT8, SHAPE(2, 3)},
        {.name = "x", .dtype = FERRY_INT16, SHAPE(2, 3)},
        {.name = "x", .dtype = FERRY_INT8, SHAPE(2, 4)},
        {.name = "x", .dtype = FERRY_INT8, SHAPE(2)},
        {.name = "x", .dtype = FERRY_INT8, SHAPE(2, 3), .same_as = 1},
        {.name = "x", .dtype = FERRY_INT8, SHAPE(2, 3), .data = lent, .flags = FERRY_TENSOR_LEND},
        {"x", (char *)lent + 8, SHAPE(2, 3), .dtype = FERRY_INT8, .flags = FERRY_TENSOR_LEND},
        {"x", .dtype = FERRY_INT8, SHAPE(2, 3), .global_shape = whole, .global_offset = here},
        {"x", .dtype = FERRY_INT8, SHAPE(2, 3), .global_shape = whole, .global_offset = there},
        {"x", .dtype = FERRY_INT8, SHAPE(2, 3), .global_shape = larger, .global_offset = here},
    };
    size_t count = COUNT_OF(seconds);
    for (size_t turn = 0; turn < 2 * count * count; turn++) { /* each after each */
        const ferry_tensor *wanted = &seconds[turn % 2 ? turn / 2 % count : turn / 2 / count];
        ferry_message *draft;
        assert_ok(draft_of(client, (ferry_tensor[]){first, *wanted}, 2, &draft));
        const ferry_tensor *tensors = ferry_tensors(draft, NULL), *found = &tensors[1];
        assert_string_equal(found->name, wanted->name);
        assert_int_equal(found->dtype, wanted->dtype);
        assert_int_equal(found->ndim, wanted->ndim);
        assert_same_numbers(found->shape, wanted->shape, wanted->ndim);
        assert_same_numbers(found->global_shape, wanted->global_shape, wanted->ndim);
        assert_same_numbers(found->global_offset, wanted->global_offset, wanted->ndim);
        char *own = (char *)tensors[0].data + (wanted->same_as ? 0 : 2 * FERRY_ALIGNMENT);
        assert_ptr_equal(found->data, wanted->data ? wanted->data : own);
        ferry_release(draft, NULL);

        ferry_tensor wrong = *wanted;
        wrong.global_shape = wanted->global_shape ? NULL : whole;
        if (turn % 2)
            assert_fails(draft_of(client, (ferry_tensor[]){first, wrong}, 2, &draft), EINVAL);
    }
    assert_ok(ferry_free(client, lent, NULL));
    ferry_disconnect(client);
}

static void reserved_options_must_be_zero(void **state)
{
    (void)state;
    ferry_client *client = client_of(broker_start(NULL), "sender");
    ferry_sender *sender;
    assert_fails(
        ferry_sender_open(client, "queue/jobs", CHANNEL_OPTIONS(.reserved = 1), SOON, &sender),
        EINVAL);
    sender = sender_of(client, "queue/jobs", NULL);
    ferry_message *draft = pattern_draft(client, 8, 0);
    assert_fails(ferry_post(sender, draft, SEND_OPTIONS(.reserved = 1), NULL, SOON, NULL), EINVAL);
    ferry_release(draft, NULL);
    ferry_disconnect(client);
}

static void every_dtype_is_kept_and_every_tensor_aligned(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", NULL);
    for (int64_t rows = 1; rows < 5000; rows *= 1001) {
        ferry_tensor tensors[FERRY_FLOAT4_E2M1FN + 2] = {
            {.name = "three bytes", .dtype = FERRY_UINT8, SHAPE(3)},
            {.name = "after them", .dtype = FERRY_FLOAT64, SHAPE(2)}};
        const int64_t shape[] = {rows, 12};
        for (ferry_dtype dtype = FERRY_BOOL; dtype <= FERRY_FLOAT4_E2M1FN; dtype++)
            tensors[dtype + 1] = (ferry_tensor){
                .name = ferry_dtype_name(dtype), .dtype = dtype, .ndim = 2, .shape = shape};
        round_trip(&route, tensors, COUNT_OF(tensors));
    }
    route_close(&route);
}

static void a_message_can_have_100000_tensors(void **state)
{
    enum { COUNT = 100000 };
    struct route route = route_plan(state, "mailbox/inbox", &(struct broker_options){"128MiB", 0});
    route.receiver = receiver_of(route.consumer, route.channel, NULL);
    route.sender = sender_of(route.producer, route.channel, NULL);
    static char names[COUNT][40];
    static ferry_tensor tensors[COUNT];
    const int64_t shape[] = {3, 5};
    for (size_t i = 0; i < COUNT; i++) {
        snprintf(names[i], sizeof names[i], "model.layers.%zu.mlp.weight", i);
        tensors[i] =
            (ferry_tensor){.name = names[i], .dtype = FERRY_FLOAT32, .ndim = 2, .shape = shape};
    }
    round_trip(&route, tensors, COUNT);
    route_close(&route);
}

static void tensors_above_2_and_4_gib_arrive_bit_for_bit(void **state)
{
    if (!is_long_form())
        skip();
    struct route route = route_plan(state, "mailbox/inbox", &(struct broker_options){"5GiB", 0});
    route.receiver = receiver_of(route.consumer, route.channel, NULL);
    route.sender = sender_of(route.producer, route.channel, NULL);
    for (int64_t bytes = 2 * GiB + 5; bytes < (int64_t)(5 * GiB); bytes += 2 * GiB)
        round_trip(&route, &(ferry_tensor){.name = "huge", .dtype = FERRY_UINT8, SHAPE(bytes)}, 1);
    route_close(&route);
}

static void what_can_never_fit_is_refused_at_once(void **state)
{
    struct route route = route_plan(state, "mailbox/inbox", NULL);
    ferry_tensor tensor = {.name = "huge", .dtype = FERRY_UINT8, SHAPE(100 * MiB)};
    ferry_layout layout = {.size = sizeof layout, .tensors = &tensor, .count = 1};
    ferry_message *draft;
    assert_fails(ferry_draft(route.producer, &layout, FERRY_FOREVER, &draft), EMSGSIZE);
    assert_error_mentions("100");
    assert_error_mentions("pool.host");
    assert_error_mentions("size");
    void *memory;
    assert_fails(ferry_alloc(route.producer, SIZE_MAX, FERRY_HOST, FERRY_FOREVER, &memory),
                 EMSGSIZE);
    route_close(&route);
}

static void a_full_pool_names_who_holds_it_and_recovers(void **state)
{
    struct route route = route_plan(state, "mailbox/inbox", NULL);
    void *held, *wanted;
    assert_ok(ferry_alloc(route.consumer, 40 * MiB, FERRY_HOST, SOON, &held));
    assert_broker_refuses(ferry_alloc(route.producer, 40 * MiB, FERRY_HOST, BRIEFLY, &wanted),
                          ETIMEDOUT);
    assert_error_mentions("consumer");
    assert_ok(ferry_free(route.consumer, held, NULL));
    assert_ok(ferry_alloc(route.producer, 40 * MiB, FERRY_HOST, SOON, &wanted));
    assert_ok(ferry_free(route.producer, wanted, NULL));
    route_close(&route);
}

static void wrong_layouts_are_refused(void **state)
{
    struct route route = route_plan(state, "mailbox/inbox", NULL);
    char ordinary[16];
    const ferry_tensor wrong[] = {
        {.name = "dtype", .dtype = 0},
        {.name = "dtype", .dtype = 200},
        {.name = "negative", .dtype = FERRY_INT8, SHAPE(4, -1)},
        {.name = "shapeless", .dtype = FERRY_INT8, .ndim = 2},
        {.name = "rank", .dtype = FERRY_INT8, .ndim = -1},
        {.name = "half a byte", .dtype = FERRY_FLOAT4_E2M1FN, SHAPE(3)},
        {.name = "itself", .dtype = FERRY_INT8, SHAPE(3), .same_as = 1},
        {.name = "heap",
         .dtype = FERRY_INT8,
         SHAPE(3),
         .data = ordinary,
         .flags = FERRY_TENSOR_LEND},
        {.name = "outside",
         .dtype = FERRY_INT8,
         SHAPE(3),
         .global_shape = (int64_t[]){4},
         .global_offset = (int64_t[]){2}},
    };
    ferry_message *draft;
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        assert_fails(draft_of(route.producer, &wrong[i], 1, &draft), EINVAL);
        assert_error_mentions(wrong[i].name);
    }
    ferry_tensor overflowing = {.name = "x", .dtype = FERRY_INT64, SHAPE(INT64_C(1) << 61, 8)};
    assert_true(draft_of(route.producer, &overflowing, 1, &draft) < 0);
    ferry_tensor on_gpu = {.name = "x", .dtype = FERRY_INT8, .device = FERRY_CUDA(0)};
    assert_fails(draft_of(route.producer, &on_gpu, 1, &draft), ENODEV);
    route_close(&route);
}

static void fill_gathers_strided_memory_and_tied_tensors_travel_once(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", NULL);
    int32_t matrix[2][3] = {{1, 2, 3}, {4, 5, 6}};
    const ferry_tensor tensors[] = {
        {.name = "turned",
         .dtype = FERRY_INT32,
         SHAPE(3, 2),
         .data = matrix,
         .strides = (int64_t[]){4, 12}},
        {.name = "tied", .dtype = FERRY_INT32, SHAPE(3, 2), .same_as = 1},
    };
    ferry_message *draft;
    assert_ok(draft_of(route.producer, tensors, 2, &draft));
    assert_ok(ferry_fill(draft, tensors, 2, NULL));
    assert_ok(ferry_send(route.sender, draft, NULL, SOON));
    assert_fails(ferry_fill(draft, tensors, 2, NULL), EINVAL);
    ferry_release(draft, NULL);

    ferry_message *message = receive(route.receiver);
    assert_memory_equal(ferry_find(message, "turned")->data, ((int32_t[]){1, 4, 2, 5, 3, 6}), 24);
    assert_ptr_equal(ferry_find(message, "turned")->data, ferry_find(message, "tied")->data);
    ferry_release(message, NULL);
    route_close(&route);
}

static void a_loan_comes_back_and_is_used_again(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", NULL);
    ferry_message *loan = pattern_draft(route.producer, LARGE, 0);
    for (uint64_t step = 0; step < 20; step++) {
        pattern_fill(ferry_find(loan, "data")->data, LARGE, step);
        assert_ok(ferry_send(route.sender, loan, NULL, SOON));
        ferry_message *message = receive(route.receiver);
        if (route.source == route.sink) {
            assert_false(info_of(message).flags & FERRY_IS_WRITABLE);
            assert_fails(ferry_reclaim(loan, FERRY_NOW), ETIMEDOUT);
        }
        assert_true(pattern_matches(ferry_find(message, "data")->data, LARGE, step));
        ferry_release(message, NULL);
        assert_ok(ferry_reclaim(loan, SOON));
    }
    ferry_release(loan, NULL);
    route_close(&route);
}

static void a_loan_comes_back_from_a_killed_borrower(void **state)
{
    struct route route = route_plan(state, "mailbox/inbox", NULL);
    pid_t borrower = start_victim(&route);
    route.sender = sender_of(route.producer, route.channel, NULL);
    ferry_message *loan = pattern_draft(route.producer, LARGE, 1);
    assert_ok(ferry_send(route.sender, loan, NULL, SOON));
    child_await(borrower);
    child_kill(borrower);
    assert_ok(ferry_reclaim(loan, SOON));
    ferry_release(loan, NULL);
    route_close(&route);
}

static void a_loan_on_several_channels_waits_for_all_of_them(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", NULL);
    ferry_receiver *worker = receiver_of(route.consumer, channel_at("queue/q", route.home), NULL);
    ferry_sender *queue = sender_of(route.producer, channel_at("queue/q", route.home), NULL);
    ferry_message *loan = pattern_draft(route.producer, LARGE, 1);
    assert_ok(ferry_send(route.sender, loan, NULL, SOON));
    assert_ok(ferry_send(queue, loan, NULL, SOON));
    assert_int_equal(consume_pattern(route.receiver), 1);
    assert_fails(ferry_reclaim(loan, BRIEFLY), ETIMEDOUT);
    assert_int_equal(consume_pattern(worker), 1);
    assert_ok(ferry_reclaim(loan, SOON));
    ferry_release(loan, NULL);
    route_close(&route);
}

static void lent_memory_outlives_its_free_and_its_owner(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", NULL);
    char *block;
    assert_ok(ferry_alloc(route.producer, 4 * MiB, FERRY_HOST, SOON, (void **)&block));
    assert_true(ferry_is_lendable(route.producer, block + 1, 4 * MiB - 1));
    assert_false(ferry_is_lendable(route.producer, block + MiB, 4 * MiB));
    pattern_fill(block + 2 * MiB, MiB, 1);
    pattern_fill(block + 3, 100, 2);
    const ferry_tensor tensors[] = {
        {.name = "far",
         .dtype = FERRY_UINT8,
         SHAPE(MiB),
         .data = block + 2 * MiB,
         .flags = FERRY_TENSOR_LEND},
        {.name = "own", .dtype = FERRY_UINT8, SHAPE(10)},
        {.name = "odd",
         .dtype = FERRY_UINT8,
         SHAPE(100),
         .data = block + 3,
         .flags = FERRY_TENSOR_LEND},
    };
    ferry_message *draft;
    assert_ok(draft_of(route.producer, tensors, COUNT_OF(tensors), &draft));
    assert_ptr_equal(ferry_find(draft, "far")->data, block + 2 * MiB);
    assert_ok(ferry_send(route.sender, draft, NULL, SOON));
    ferry_release(draft, NULL);
    assert_ok(ferry_free(route.producer, block, NULL));
    assert_fails(ferry_free(route.producer, block, NULL), EINVAL);
    ferry_disconnect(route.producer);
    overwrite_free_memory(route.source);

    ferry_message *message = receive(route.receiver);
    assert_true(pattern_matches(ferry_find(message, "far")->data, MiB, 1));
    assert_true(pattern_matches(ferry_find(message, "odd")->data, 100, 2));
    ferry_release(message, NULL);
    ferry_disconnect(route.consumer);
    assert_all_memory_returns();
}

static void a_local_receiver_sees_the_very_bytes_of_the_draft(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    ferry_message *draft = pattern_draft(route.producer, LARGE, 1);
    assert_ok(ferry_send(route.sender, draft, NULL, SOON));
    ferry_message *message = receive(route.receiver);
    pattern_fill(ferry_find(draft, "data")->data, LARGE, 2);
    assert_true(pattern_matches(ferry_find(message, "data")->data, LARGE, 2));
    assert_ok(ferry_settle(message, FERRY_ACKNOWLEDGE));
    ferry_release(message, NULL);
    ferry_release(draft, NULL);
    route_close(&route);
}

static void a_gift_to_a_mailbox_is_writable(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", NULL);
    ferry_message *gift = pattern_draft(route.producer, LARGE, 1);
    assert_ok(
        ferry_post(route.sender, gift, SEND_OPTIONS(.flags = FERRY_SEND_GIFT), NULL, SOON, NULL));
    ferry_message *message = receive(route.receiver);
    assert_int_equal(pattern_seed(message), 1);
    assert_true(info_of(message).flags & FERRY_IS_WRITABLE);
    memset(ferry_find(message, "data")->data, 0, LARGE);
    ferry_release(message, NULL);
    route_close(&route);
}

static void a_write_in_place_is_not_seen_by_a_redelivery(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    route_send(&route, LARGE, 1);
    ferry_message *message = receive(route.receiver);
    const void *before = ferry_find(message, "data")->data;
    assert_ok(ferry_make_writable(message, FERRY_WRITABLE_HOST, NULL, SOON));
    assert_int_equal(pattern_seed(message), 1);
    memset(ferry_find(message, "data")->data, 0, LARGE);
    assert_true(before == ferry_find(message, "data")->data || pattern_matches(before, LARGE, 1));
    ferry_release(message, NULL);
    assert_int_equal(consume_pattern(route.receiver), 1);
    route_close(&route);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        PLACED_TESTS(empty_and_scalar_tensors_and_empty_messages_arrive),
        SYSTEM_TEST(a_draft_inherits_nothing_from_the_one_before),
        SYSTEM_TEST(reserved_options_must_be_zero),
        PLACED_TESTS(every_dtype_is_kept_and_every_tensor_aligned),
        PLACED_TESTS(a_message_can_have_100000_tensors),
        SYSTEM_TEST(tensors_above_2_and_4_gib_arrive_bit_for_bit),
        TEST_PLACED(tensors_above_2_and_4_gib_arrive_bit_for_bit, PLACED_REMOTE_SENDER),
        SYSTEM_TEST(what_can_never_fit_is_refused_at_once),
        SYSTEM_TEST(a_full_pool_names_who_holds_it_and_recovers),
        SYSTEM_TEST(wrong_layouts_are_refused),
        PLACED_TESTS(fill_gathers_strided_memory_and_tied_tensors_travel_once),
        PLACED_TESTS(a_loan_comes_back_and_is_used_again),
        PLACED_TESTS(a_loan_comes_back_from_a_killed_borrower),
        PLACED_TESTS(a_loan_on_several_channels_waits_for_all_of_them),
        PLACED_TESTS(lent_memory_outlives_its_free_and_its_owner),
        SYSTEM_TEST(a_local_receiver_sees_the_very_bytes_of_the_draft),
        PLACED_TESTS(a_gift_to_a_mailbox_is_writable),
        PLACED_TESTS(a_write_in_place_is_not_seen_by_a_redelivery),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
