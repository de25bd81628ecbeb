/* tests/system/misbehaviour_test.c: a client that scribbles, floods, stalls or never reads harms
 * only itself. The culprit speaks common/wire.h directly, as a program with a wild pointer or a
 * broken binding might, while two proper clients go on using the same broker and channels. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/lane.h"
#include "tests/system/route.h"

struct culprit {
    int socket, fds[WIRE_FDS_MAX];
    struct client_page *page;
};

enum { CELLS_FD, POOL_FD, KICK_FD };

static int dial(const struct broker *broker)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, broker->socket, sizeof address.sun_path);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    assert_int_equal(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
    return fd;
}

static bool tell(int fd, struct request request, const char *tail, size_t bytes)
{
    struct iovec pieces[] = {{&request, sizeof request}, {(void *)tail, bytes}};
    struct msghdr header = {.msg_iov = pieces, .msg_iovlen = 2};
    return sendmsg(fd, &header, MSG_NOSIGNAL | MSG_DONTWAIT) > 0;
}

static struct response hear(int fd, void *tail, size_t capacity, int *fds)
{
    struct response response;
    struct iovec pieces[] = {{&response, sizeof response}, {tail, capacity}};
    alignas(struct cmsghdr) char control[CMSG_SPACE(WIRE_FDS_MAX * sizeof(int))];
    struct msghdr header = {.msg_iov = pieces,
                            .msg_iovlen = 2,
                            .msg_control = control,
                            .msg_controllen = fds ? sizeof control : 0};
    assert_true(recvmsg(fd, &header, 0) >= (ssize_t)sizeof response);
    assert_int_equal(response.status, 0);
    if (fds)
        memcpy(fds, CMSG_DATA((struct cmsghdr *)control), WIRE_FDS_MAX * sizeof(int));
    return response;
}

static void *map_cell(const struct culprit *culprit, uint32_t cell)
{
    void *memory = mmap(NULL, CELL_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED,
                        culprit->fds[CELLS_FD], (off_t)(cell * CELL_BYTES));
    assert_ptr_not_equal(memory, MAP_FAILED);
    return memory;
}

static struct culprit culprit_attach(const struct broker *broker)
{
    static const char names[] = "culprit\0default";
    struct culprit culprit = {.socket = dial(broker)};
    struct request hello = {.type = REQUEST_HELLO, .id = 1, .hello.version = WIRE_VERSION};
    assert_true(tell(culprit.socket, hello, names, sizeof names));
    struct welcome welcome;
    hear(culprit.socket, &welcome, sizeof welcome, culprit.fds);
    culprit.page = map_cell(&culprit, welcome.cell);
    return culprit;
}

static void culprit_leave(struct culprit *culprit)
{
    munmap(culprit->page, CELL_BYTES);
    close(culprit->socket);
    for (size_t i = 0; i < WIRE_FDS_MAX; i++)
        close(culprit->fds[i]);
}

static void kick(const struct culprit *culprit)
{
    assert_int_equal(write(culprit->fds[KICK_FD], &(uint64_t){1}, 8), 8);
}

static void check_that_others_go_on(const struct route *route)
{
    route_send(route, LARGE, 1);
    route_send(route, SMALL, 2);
    assert_int_equal(consume_pattern(route->receiver), 1);
    assert_int_equal(consume_pattern(route->receiver), 2);
}

/* Mostly small numbers, which pass the first checks and reach the later ones. */
static void scribble(void *memory, size_t bytes, unsigned *random)
{
    for (unsigned left = 1 + rand_r(random) % 12; left; left--) {
        uint32_t value = (uint32_t)rand_r(random) * 2654435761u;
        ((volatile uint32_t *)memory)[rand_r(random) % (bytes / 4)] =
            rand_r(random) % 4 ? value % 9 : value;
    }
}

static void scribble_on_lane(const struct culprit *culprit, const char *channel, uint32_t role,
                             unsigned *random)
{
    struct request open = {
        .type = REQUEST_OPEN, .id = 2, .timeout_ns = 20000000000, .open.role = role};
    assert_true(tell(culprit->socket, open, channel, strlen(channel)));
    struct lane *lane = map_cell(culprit, hear(culprit->socket, NULL, 0, NULL).port.cell);
    for (unsigned i = 0; i < 20; i++) {
        struct ring *ring = rand_r(random) % 2 ? &lane->forward : &lane->back;
        scribble(lane, offsetof(struct lane, fault.text), random);
        scribble(ring, offsetof(struct ring, judged) + 64, random);
        scribble(ring->slots, 3 * sizeof(struct slot), random);
        if (rand_r(random) % 8 == 0)
            ring->slots[0].stamp = 1 << STAMP_SHIFT | STAMP_READY;
        if (rand_r(random) % 8 == 0)
            scribble(culprit->page->freed, 1024, random);
        for (uint32_t handle = 0; handle < 4; handle++)
            marks_add(culprit->page->kicked, CLIENT_LANES_MAX, handle);
        kick(culprit);
        sleep_seconds(0.0001);
    }
    munmap(lane, CELL_BYTES);
}

static void a_client_that_scribbles_on_its_lanes_harms_only_itself(void **state)
{
    static const char *const channels[] = {"queue/side", "topic/side", "mailbox/side",
                                           "queue/jobs"};
    struct route route = route_open(state, "queue/jobs", NULL);
    ferry_sender *publisher = sender_of(route.producer, channel_at("topic/side", route.home), NULL);
    send_pattern(route.producer, publisher, LARGE, 7);
    ferry_message *bystander = pattern_draft(route.producer, LARGE, 8);
    for (unsigned round = 0, random = 1; round < (is_long_form() ? 350 : 70); round++) {
        /* Not as a consumer of the jobs: those it could rightly take and acknowledge. */
        struct culprit culprit = culprit_attach(route.source);
        scribble_on_lane(&culprit, channel_at(channels[round % 7 % 4], route.home),
                         round % 7 < 4 ? ROLE_SENDER : ROLE_RECEIVER, &random);
        culprit_leave(&culprit);
        wait_until(stat_of(route.source, "clients", "culprit", "pid") < 0);
        check_that_others_go_on(&route);
    }
    assert_int_equal(pattern_seed(bystander), 8);
    ferry_release(bystander, NULL);
    assert_ok(ferry_delete(route.producer, channel_at("topic/side", route.home), SOON, NULL));
    route_close(&route);
}

static void flood(void *argument)
{
    struct culprit culprit = culprit_attach(argument);
    child_report();
    for (uint32_t id = 2;; id++) {
        struct response response;
        tell(culprit.socket, (struct request){.type = REQUEST_PING, .id = id}, NULL, 0);
        recv(culprit.socket, &response, sizeof response, MSG_DONTWAIT);
        kick(&culprit);
    }
}

static void a_flood_does_not_starve_the_others(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    pid_t flooder = child_start(flood, route.home);
    child_await(flooder);
    for (unsigned i = 0; i < 50; i++)
        check_that_others_go_on(&route);
    child_kill(flooder);
    route_close(&route);
}

static void check_unanswered_requests(void **state, struct request request)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    check_that_others_go_on(&route);
    uint64_t resident = process_resident_bytes(route.home->pid);
    unsigned descriptors = process_descriptors(route.home->pid);
    struct culprit culprit = culprit_attach(route.home);
    for (unsigned round = 0; round < 400; round++) {
        for (unsigned i = 0; i < 500 && tell(culprit.socket, request, NULL, 0); i++)
            request.id++;
        assert_ok(ferry_ping(route.producer, NULL, SOON));
    }
    check_that_others_go_on(&route);
    assert_in_range(process_descriptors(route.home->pid), 0, descriptors + 100);
#ifndef __SANITIZE_ADDRESS__ /* which holds on to freed memory */
    assert_in_range(process_resident_bytes(route.home->pid), 0, resident + 8 * MiB);
#endif
    assert_true(resident > 0);
    culprit_leave(&culprit);
    route_close(&route);
    wait_until(process_descriptors(route.home->pid) <= descriptors);
}

static void a_client_that_never_reads_costs_the_broker_little(void **state)
{
    check_unanswered_requests(state, (struct request){.type = REQUEST_STATS, .id = 2});
}

static void requests_that_wait_for_ever_cost_the_broker_little(void **state)
{
    check_unanswered_requests(state, (struct request){.type = REQUEST_ALLOC,
                                                      .id = 2,
                                                      .timeout_ns = INT64_MAX,
                                                      .alloc.bytes = 40 * MiB});
}

static void a_bell_that_is_made_to_block_does_not_stop_the_broker(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    struct culprit culprit = culprit_attach(route.home);
    struct request request = {.type = REQUEST_OPEN, .id = 2, .open.role = ROLE_RECEIVER};
    assert_true(tell(culprit.socket, request, "topic/news", strlen("topic/news")));
    struct response opened = hear(culprit.socket, NULL, 0, NULL);
    request = (struct request){.type = REQUEST_BELL, .id = 3, .port.handle = opened.port.handle};
    assert_true(tell(culprit.socket, request, NULL, 0));
    int bell[WIRE_FDS_MAX];
    hear(culprit.socket, NULL, 0, bell);

    /* Status flags are shared with the broker's copies, and a full eventfd blocks its writers. */
    assert_int_equal(fcntl(bell[0], F_SETFL, 0), 0);
    assert_int_equal(fcntl(culprit.fds[KICK_FD], F_SETFL, 0), 0);
    assert_int_equal(write(bell[0], &(uint64_t){UINT64_MAX - 1}, 8), 8);
    struct lane *lane = map_cell(&culprit, opened.port.cell);
    lane->ends[SIDE_RECEIVER].asleep = 1;
    lane->asked = 1;
    marks_add(culprit.page->kicked, CLIENT_LANES_MAX, opened.port.handle);
    kick(&culprit);
    send_pattern(route.producer, sender_of(route.producer, "topic/news", NULL), SMALL, 1);
    wait_until(lane->forward.sent == 1);
    check_that_others_go_on(&route);

    munmap(lane, CELL_BYTES);
    close(bell[0]);
    culprit_leave(&culprit);
    assert_ok(ferry_delete(route.producer, "topic/news", SOON, NULL));
    route_close(&route);
}

static void shared_memory_cannot_be_shrunk_under_the_others(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    struct culprit culprit = culprit_attach(route.home);
    assert_int_equal(ftruncate(culprit.fds[CELLS_FD], 0), -1);
    assert_int_equal(ftruncate(culprit.fds[POOL_FD], 0), -1);
    assert_int_equal(fcntl(culprit.fds[POOL_FD], F_ADD_SEALS, F_SEAL_FUTURE_WRITE), -1);
    check_that_others_go_on(&route);
    culprit_leave(&culprit);
    route_close(&route);
}

static void connections_that_stall_or_babble_before_their_hello_harm_nobody(void **state)
{
    struct route route = route_open(state, "queue/jobs", NULL);
    unsigned descriptors = process_descriptors(route.home->pid);
    int strangers[120];
    for (size_t i = 0; i < COUNT_OF(strangers); i++) {
        strangers[i] = dial(route.home);
        struct request request = {.type = (uint32_t)i % 13, .hello.version = i % 3};
        if (i % 2)
            send(strangers[i], &request, i % sizeof request, MSG_NOSIGNAL);
        else if (i % 4)
            tell(strangers[i], request, "no terminator", i % 13);
    }
    ferry_disconnect(client_of(route.home, "newcomer"));
    check_that_others_go_on(&route);
    for (size_t i = 0; i < COUNT_OF(strangers); i++)
        close(strangers[i]);
    wait_until(process_descriptors(route.home->pid) <= descriptors + 2);
    route_close(&route);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_PLACED(a_client_that_scribbles_on_its_lanes_harms_only_itself, PLACED_TOGETHER),
        TEST_PLACED(a_client_that_scribbles_on_its_lanes_harms_only_itself, PLACED_REMOTE_SENDER),
        SYSTEM_TEST(a_flood_does_not_starve_the_others),
        SYSTEM_TEST(a_client_that_never_reads_costs_the_broker_little),
        SYSTEM_TEST(requests_that_wait_for_ever_cost_the_broker_little),
        SYSTEM_TEST(a_bell_that_is_made_to_block_does_not_stop_the_broker),
        SYSTEM_TEST(shared_memory_cannot_be_shrunk_under_the_others),
        SYSTEM_TEST(connections_that_stall_or_babble_before_their_hello_harm_nobody),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
