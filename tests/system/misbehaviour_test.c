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

static struct response culprit_open(const struct culprit *culprit, const char *channel,
                                    uint32_t role)
{
    struct request open = {
        .type = REQUEST_OPEN, .id = 2, .timeout_ns = 20000000000, .open.role = role};
    assert_true(tell(culprit->socket, open, channel, strlen(channel)));
    return hear(culprit->socket, NULL, 0, NULL);
}

static void scribble_once(const struct culprit *culprit, struct lane *lane, unsigned *random)
{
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

static void scribble_on_lane(const struct culprit *culprit, const char *channel, uint32_t role,
                             unsigned *random)
{
    struct lane *lane = map_cell(culprit, culprit_open(culprit, channel, role).port.cell);
    for (unsigned i = 0; i < 20; i++)
        scribble_once(culprit, lane, random);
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

/* The lane that it shares with the client at the other end of a local mailbox. */
static struct lane *culprit_pair(const struct culprit *culprit, uint32_t role)
{
    struct response opened = culprit_open(culprit, "mailbox/inbox", role);
    struct lane *own = map_cell(culprit, opened.port.cell);
    wait_until(own->roster);
    munmap(own, CELL_BYTES);
    struct request attach = {.type = REQUEST_ATTACH, .id = 3, .port.handle = opened.port.handle};
    assert_true(tell(culprit->socket, attach, NULL, 0));
    return map_cell(culprit, hear(culprit->socket, NULL, 0, NULL).port.cell);
}

static void culprit_go(struct culprit *culprit, struct lane *lane, const struct broker *broker)
{
    munmap(lane, CELL_BYTES);
    culprit_leave(culprit);
    wait_until(stat_of(broker, "clients", "culprit", "pid") < 0);
}

static void a_sender_that_scribbles_keeps_no_other_from_the_mailboxs_owner(void **state)
{
    struct route route = route_open(state, "mailbox/inbox", NULL);
    for (unsigned round = 0, random = 1; round < (is_long_form() ? 250 : 50); round++) {
        struct culprit culprit = culprit_attach(route.home);
        struct lane *lane = culprit_pair(&culprit, ROLE_SENDER);
        for (uint64_t seed = 0; seed < 10; seed++) {
            scribble_once(&culprit, lane, &random);
            route_send(&route, SMALL, seed);
            ferry_message *message;
            int status;
            while ((status = ferry_recv(route.receiver, SOON, &message)) == -EPROTO)
                continue;
            assert_ok(status);
            assert_int_equal(pattern_seed(message), seed);
            ferry_release(message, NULL);
        }
        culprit_go(&culprit, lane, route.home);
    }
    route_close(&route);
}

static void an_owner_that_scribbles_keeps_no_loan_beyond_its_life(void **state)
{
    struct route route = route_plan(state, "mailbox/inbox", NULL);
    for (unsigned round = 0, random = 1; round < (is_long_form() ? 250 : 50); round++) {
        ferry_sender *sender = sender_of(route.producer, route.channel, NULL);
        struct culprit culprit = culprit_attach(route.home);
        struct lane *lane = culprit_pair(&culprit, ROLE_RECEIVER);
        ferry_message *loan = pattern_draft(route.producer, LARGE, round), *reply;
        ferry_ticket *ticket;
        assert_ok(ferry_post(sender, loan, SEND_OPTIONS(.flags = FERRY_SEND_REQUEST), NULL, SOON,
                             &ticket));
        for (unsigned i = 0; i < 10; i++) {
            scribble_once(&culprit, lane, &random);
            assert_true(ferry_await_reply(ticket, FERRY_NOW, &reply) < 0);
        }
        culprit_go(&culprit, lane, route.home);
        assert_ok(ferry_reclaim(loan, SOON));
        assert_int_equal(pattern_seed(loan), round);
        ferry_ticket_release(ticket);
        ferry_release(loan, NULL);
        ferry_sender_close(sender);
    }
    route_close(&route);
}

static void a_stray_write_cannot_give_away_the_other_ends_lane(void **state)
{
    struct route route = route_plan(state, "mailbox/inbox", NULL);
    route.receiver = receiver_of(route.consumer, route.channel, NULL);
    struct culprit culprit = culprit_attach(route.home);
    struct lane *lane = culprit_pair(&culprit, ROLE_SENDER);
    /* A void message makes the owner kick the broker about this lane. */
    lane->ends[SIDE_RECEIVER].state = END_DETACHED;
    lane->watched = 1;
    lane->forward.slots[0].body.next = 1;
    lane->forward.slots[0].stamp = 1 << STAMP_SHIFT | STAMP_READY | STAMP_VOID;
    wait_until((assert_nothing_comes(route.receiver), lane->forward.taken));
    assert_ok(ferry_ping(route.consumer, NULL, SOON));

    culprit_leave(&culprit);
    wait_until(stat_of(route.home, "clients", "culprit", "pid") < 0);
    assert_int_equal(lane->forward.taken, 1); /* it has not been wiped for another use */
    munmap(lane, CELL_BYTES);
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
        SYSTEM_TEST(a_sender_that_scribbles_keeps_no_other_from_the_mailboxs_owner),
        SYSTEM_TEST(an_owner_that_scribbles_keeps_no_loan_beyond_its_life),
        SYSTEM_TEST(a_stray_write_cannot_give_away_the_other_ends_lane),
        SYSTEM_TEST(a_flood_does_not_starve_the_others),
        SYSTEM_TEST(a_client_that_never_reads_costs_the_broker_little),
        SYSTEM_TEST(requests_that_wait_for_ever_cost_the_broker_little),
        SYSTEM_TEST(a_bell_that_is_made_to_block_does_not_stop_the_broker),
        SYSTEM_TEST(shared_memory_cannot_be_shrunk_under_the_others),
        SYSTEM_TEST(connections_that_stall_or_babble_before_their_hello_harm_nobody),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
