/* tests/system/limits_test.c: the limits of docs/limits.md that the C API can reach. Up to each one
 * things work; past it the refusal comes without a wait, and names the limit. */
#include <sys/resource.h>
#include <unistd.h>

#include "tests/system/route.h"

#define assert_refused(call, code, limit)                                                          \
    do {                                                                                           \
        assert_broker_refuses(call, code);                                                         \
        assert_error_mentions(limit);                                                              \
    } while (0)

/* With no deadline, so that a refusal that is not prompt hangs the test. */
static int try_draft(ferry_client *client, ferry_layout layout)
{
    ferry_message *draft;
    layout.size = sizeof layout;
    int status = ferry_draft(client, &layout, FERRY_FOREVER, &draft);
    if (status == 0)
        ferry_release(draft, NULL);
    return status;
}

static const char *name_of_length(const char *prefix, size_t bytes)
{
    static char name[2 * FERRY_TENSOR_NAME_MAX];
    memset(name, 'n', bytes);
    memcpy(name, prefix, strlen(prefix));
    name[bytes] = '\0';
    return name;
}

static void the_shape_of_a_message_is_limited(void **state)
{
    struct route route = route_plan(state, "queue/jobs", NULL);
    int64_t ones[FERRY_DIMS_MAX + 1];
    for (size_t i = 0; i < COUNT_OF(ones); i++)
        ones[i] = 1;
    ferry_tensor tensor = {.name = name_of_length("", FERRY_TENSOR_NAME_MAX),
                           .dtype = FERRY_INT8,
                           .ndim = FERRY_DIMS_MAX,
                           .shape = ones};
    ferry_layout one = {.tensors = &tensor, .count = 1};
    assert_ok(try_draft(route.producer, one));
    tensor.name = name_of_length("", FERRY_TENSOR_NAME_MAX + 1);
    assert_refused(try_draft(route.producer, one), EINVAL, "4095");
    tensor.name = "deep";
    tensor.ndim++;
    assert_refused(try_draft(route.producer, one), EINVAL, "32");

    ferry_tensor *tensors = calloc(FERRY_TENSORS_MAX + 1, sizeof *tensors);
    ferry_layout many = {.tensors = tensors, .count = FERRY_TENSORS_MAX + 1};
    assert_refused(try_draft(route.producer, many), EMSGSIZE, "1000000");
    if (is_long_form()) {
        const int64_t none = 0;
        for (many.count = 0; many.count < FERRY_TENSORS_MAX; many.count++)
            tensors[many.count] =
                (ferry_tensor){.name = "x", .dtype = FERRY_INT8, .ndim = 1, .shape = &none};
        assert_ok(try_draft(route.producer, many));
    }
    ferry_layout wordy = {.metadata = tensors, .metadata_bytes = FERRY_SKELETON_MAX};
    assert_refused(try_draft(route.producer, wordy), EMSGSIZE, "256 MiB");
    free(tensors);
    route_close(&route);
}

static void names_are_limited(void **state)
{
    struct route route = route_plan(state, "queue/jobs", NULL);
    ferry_sender *sender =
        sender_of(route.producer, name_of_length("queue/", FERRY_NAME_MAX), NULL);
    assert_refused(ferry_sender_open(route.producer, name_of_length("queue/", FERRY_NAME_MAX + 1),
                                     NULL, FERRY_FOREVER, &sender),
                   EINVAL, "255");
    assert_refused(ferry_sender_open(route.producer,
                                     name_of_length("queue/a@", 8 + FERRY_NAME_MAX + 1), NULL,
                                     FERRY_FOREVER, &sender),
                   EINVAL, "255");
    ferry_disconnect(client_of(route.home, name_of_length("", FERRY_NAME_MAX)));
    ferry_options options = {.size = sizeof options,
                             .socket = route.home->socket,
                             .name = name_of_length("", FERRY_NAME_MAX + 1)};
    ferry_client *client;
    assert_refused(ferry_connect(&options, FERRY_FOREVER, &client), EINVAL, "255");
    options = (ferry_options){.size = sizeof options, .socket = name_of_length("/tmp/", 108)};
    assert_refused(ferry_connect(&options, FERRY_FOREVER, &client), ENAMETOOLONG, "107");
    options = (ferry_options){.size = sizeof options, .copy_threads = 257};
    assert_refused(ferry_connect(&options, FERRY_FOREVER, &client), EINVAL, "256");
    route_close(&route);
}

static int post_part(const struct route *route, ferry_message *draft, uint64_t version,
                     uint32_t part, uint32_t parts, int64_t deadline)
{
    return ferry_post(route->sender, draft,
                      SEND_OPTIONS(.flags = FERRY_SEND_NUMBERED, .version = version, .part = part,
                                   .parts = parts),
                      NULL, deadline, NULL);
}

static void the_parts_and_unfinished_versions_of_a_topic_are_limited(void **state)
{
    struct route route = route_open(state, "topic/weights", NULL);
    ferry_message *draft = pattern_draft(route.producer, 8, 1);
    assert_refused(post_part(&route, draft, 1, 0, FERRY_PARTS_MAX + 1, FERRY_FOREVER), EINVAL,
                   "4096");
    for (uint32_t part = 0; part < FERRY_PARTS_MAX; part++)
        assert_ok(post_part(&route, draft, 1, part, FERRY_PARTS_MAX, SOON));
    ferry_message *version = receive(route.receiver);
    assert_int_equal(info_of(version).parts, FERRY_PARTS_MAX);
    ferry_release(version, NULL);

    for (uint64_t number = 2; number < 2 + 64; number++)
        assert_ok(post_part(&route, draft, number, 0, 2, SOON));
    assert_refused(post_part(&route, draft, 100, 0, 2, FERRY_NOW), ETIMEDOUT, "64 unfinished");
    ferry_release(draft, NULL);
    route_delete(&route);
}

static void max_bytes_holds_back_a_rank_that_runs_ahead(void **state)
{
    struct route route =
        route_open(state, "topic/weights", CHANNEL_OPTIONS(.max_bytes = 2 * LARGE));
    ferry_message *draft = pattern_draft(route.producer, LARGE, 1);
    assert_ok(post_part(&route, draft, 1, 0, 2, SOON));
    assert_ok(post_part(&route, draft, 2, 0, 2, SOON));
    assert_refused(post_part(&route, draft, 3, 0, 2, FERRY_NOW), ETIMEDOUT, "max_bytes");
    assert_ok(post_part(&route, draft, 1, 1, 2, SOON));
    assert_ok(post_part(&route, draft, 3, 0, 2, SOON));
    ferry_release(draft, NULL);
    route_delete(&route);
}

static void check_messages_in_flight(void **state, const char *name)
{
    struct route route = route_open(
        state, name, CHANNEL_OPTIONS(.max_messages = 100000, .prefetch = FERRY_IN_FLIGHT_MAX));
    for (uint64_t seed = 0; seed < FERRY_IN_FLIGHT_MAX; seed++)
        route_send(&route, 8, seed);
    ferry_message *extra = pattern_draft(route.producer, 8, FERRY_IN_FLIGHT_MAX);
    assert_refused(ferry_send(route.sender, extra, NULL, FERRY_NOW), ETIMEDOUT, "16000");
    assert_int_equal(consume_pattern(route.receiver), 0);
    assert_ok(ferry_send(route.sender, extra, NULL, SOON));
    ferry_release(extra, NULL);
    for (uint64_t seed = 1; seed <= FERRY_IN_FLIGHT_MAX; seed++)
        assert_int_equal(consume_pattern(route.receiver), seed);
    route_close(&route);
}

static void a_senders_messages_in_a_mailbox_are_limited(void **state)
{
    check_messages_in_flight(state, "mailbox/inbox");
}

static void a_senders_messages_in_a_queue_are_limited(void **state)
{
    check_messages_in_flight(state, "queue/jobs");
}

static void a_receivers_unreleased_messages_are_limited(void **state)
{
    struct route route =
        route_open(state, "queue/jobs",
                   CHANNEL_OPTIONS(.max_messages = 100000, .prefetch = FERRY_IN_FLIGHT_MAX));
    static ferry_message *held[FERRY_IN_FLIGHT_MAX];
    for (uint64_t seed = 0; seed < FERRY_IN_FLIGHT_MAX; seed++)
        route_send(&route, 8, seed);
    for (size_t i = 0; i < FERRY_IN_FLIGHT_MAX; i++) {
        held[i] = receive(route.receiver);
        assert_ok(ferry_settle(held[i], FERRY_ACKNOWLEDGE));
    }
    send_pattern(route.producer, sender_of(route.producer, route.channel, NULL), 8, 1);
    ferry_message *extra;
    assert_refused(ferry_recv(route.receiver, BRIEFLY, &extra), ETIMEDOUT, "16000");
    for (size_t i = 0; i < FERRY_IN_FLIGHT_MAX; i++)
        ferry_release(held[i], NULL);
    assert_int_equal(consume_pattern(route.receiver), 1);
    route_close(&route);
}

static void a_receivers_unreleased_replies_are_limited(void **state)
{
    struct route route = route_open(state, "mailbox/server", NULL);
    static ferry_message *replies[FERRY_IN_FLIGHT_MAX + 1];
    ferry_message *answer = pattern_draft(route.consumer, 8, 7);
    for (size_t i = 0; i <= FERRY_IN_FLIGHT_MAX; i++) {
        ferry_ticket *ticket = route_post(&route, 8, i, SEND_OPTIONS(.flags = FERRY_SEND_REQUEST));
        ferry_message *request = receive(route.receiver);
        if (i == FERRY_IN_FLIGHT_MAX) {
            assert_refused(ferry_reply(request, answer, NULL, FERRY_FOREVER), ENOSPC, "16000");
            ferry_release(replies[0], NULL);
        }
        assert_ok(ferry_reply(request, answer, NULL, SOON));
        ferry_release(request, NULL);
        assert_ok(ferry_await_reply(ticket, SOON, &replies[i]));
        ferry_ticket_release(ticket);
    }
    for (size_t i = 1; i <= FERRY_IN_FLIGHT_MAX; i++) {
        assert_int_equal(pattern_seed(replies[i]), 7);
        ferry_release(replies[i], NULL);
    }
    ferry_release(answer, NULL);
    route_close(&route);
}

static void quotas_refuse_by_name(void **state)
{
    const char *ini =
        "[namespace.default]\nmax_clients = 3\nmax_channels = 2\nmax_client_bytes = 8MiB";
    struct route route = route_plan(state, "queue/jobs", &(struct broker_options){.ini = ini});
    ferry_client *third = client_of(route.home, "third"), *fourth;
    ferry_options options = {.size = sizeof options, .socket = route.home->socket};
    assert_refused(ferry_connect(&options, FERRY_FOREVER, &fourth), EUSERS, "max_clients");

    ferry_sender *sender = sender_of(third, "queue/a", NULL);
    sender_of(third, "queue/b", NULL);
    assert_refused(ferry_sender_open(third, "queue/c", NULL, FERRY_FOREVER, &sender), EDQUOT,
                   "max_channels");

    void *held, *more;
    assert_refused(ferry_alloc(third, 9 * MiB, FERRY_HOST, FERRY_FOREVER, &held), EMSGSIZE,
                   "max_client_bytes");
    assert_ok(ferry_alloc(third, 6 * MiB, FERRY_HOST, SOON, &held));
    assert_refused(ferry_alloc(third, 6 * MiB, FERRY_HOST, FERRY_NOW, &more), ETIMEDOUT,
                   "max_client_bytes");
    assert_ok(ferry_free(third, held, NULL));
    ferry_disconnect(third);
    route_close(&route);
}

static void a_broker_serves_100000_channels(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    unsigned count = is_long_form() ? 100000 : 5000;
    unsigned descriptors = process_descriptors(route.home->pid);
    /* So that each sender sleeps, for which it needs a descriptor. */
    ferry_options options = {
        .size = sizeof options, .socket = route.home->socket, .spin_ns = FERRY_SPIN_NEVER};
    ferry_disconnect(route.producer);
    assert_ok(ferry_connect(&options, SOON, &route.producer));
    char name[32];
    for (unsigned i = 0; i < count; i++) {
        snprintf(name, sizeof name, "queue/%u", i);
        ferry_sender *sender = sender_of(route.producer, name, NULL);
        send_pattern(route.producer, sender, 8, i);
        ferry_sender_close(sender);
    }
    wait_until(process_descriptors(route.home->pid) <= descriptors);
    json_t *stats = broker_stats(route.home);
    assert_int_equal(json_array_size(json_object_get(stats, "channels")), count + 1);
    json_decref(stats);
    for (unsigned i = 0; i < count; i++) {
        snprintf(name, sizeof name, "queue/%u", i);
        ferry_receiver *receiver = receiver_of(route.consumer, name, NULL);
        assert_int_equal(consume_pattern(receiver), i);
        ferry_receiver_close(receiver);
    }
    route_close(&route);
}

static void a_broker_serves_1000_clients(void **state)
{
    enum { CLIENTS = 1000, DESCRIPTORS_EACH = 8 };
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    if (files.rlim_max < CLIENTS * DESCRIPTORS_EACH || setrlimit(RLIMIT_NOFILE, &files) < 0)
        skip();
    struct route route = route_open(state, "queue/jobs", NULL);
    static ferry_client *clients[CLIENTS];
    for (uint64_t i = 0; i < CLIENTS; i++) {
        clients[i] = client_of(route.home, "one of many");
        send_pattern(clients[i], sender_of(clients[i], route.channel, NULL), SMALL, i);
    }
    for (uint64_t i = 0; i < CLIENTS; i++)
        assert_int_equal(consume_pattern(route.receiver), i);
    for (uint64_t i = 0; i < CLIENTS; i++)
        ferry_disconnect(clients[i]);
    route_close(&route);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(the_shape_of_a_message_is_limited),
        SYSTEM_TEST(names_are_limited),
        SYSTEM_TEST(the_parts_and_unfinished_versions_of_a_topic_are_limited),
        SYSTEM_TEST(max_bytes_holds_back_a_rank_that_runs_ahead),
        SYSTEM_TEST(a_senders_messages_in_a_mailbox_are_limited),
        SYSTEM_TEST(a_senders_messages_in_a_queue_are_limited),
        SYSTEM_TEST(a_receivers_unreleased_messages_are_limited),
        SYSTEM_TEST(a_receivers_unreleased_replies_are_limited),
        SYSTEM_TEST(quotas_refuse_by_name),
        SYSTEM_TEST(a_broker_serves_100000_channels),
        SYSTEM_TEST(a_broker_serves_1000_clients),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
