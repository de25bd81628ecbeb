/* tests/fabric/links_test.c: two brokers' links in one process, over a real provider, with this
 * file in the place of their cores. It can therefore stop one side at a chosen instant.
 *
 *   FERRY_TEST_PROVIDER     default tcp
 *   FERRY_TEST_LIBRARY      the libfabric to load
 *   FERRY_TEST_DOOMED_RAIL  rail 0's interface, which the last test takes down for good */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <jansson.h>
#include <net/if.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "broker/io/log.h"
#include "broker/io/loop.h"
#include "broker/links/links.h"

#define MIB (UINT64_C(1) << 20)
#define POOL_BYTES (32 * MIB)
#define PATIENCE (60 * NS_PER_SECOND)

#define run_until(condition)                                                                       \
    for (int64_t limit = loop_now(reader.loop) + PATIENCE; !(condition); turn())                   \
    assert_true(loop_now(reader.loop) < limit)

struct link {
    void *transport; /* NULL unless it is up */
    char reason[512];
    uint64_t frames;
};

struct core {
    struct loop *loop;
    struct links *links;
    struct peer_identity self;
    uint64_t *pool;
    struct link link;
    bool is_stopped;
};

struct errand {
    struct pull pull;
    unsigned ends, order;
    char reason[512];
};

static struct core reader, source;
static unsigned ended_pulls;
static char key_file[] = "/tmp/ferry-key-XXXXXX";

/* ---- The core's side of the contract ------------------------------------------------------- */

struct link *core_link_accept(struct core *core, void *transport, const struct peer_identity *peer)
{
    assert_string_equal(peer->name, "reader");
    core->link = (struct link){.transport = transport};
    return &core->link;
}

void core_link_up(struct link *link, void *transport, const struct peer_identity *peer)
{
    assert_int_equal(peer->incarnation, source.self.incarnation);
    *link = (struct link){.transport = transport};
}

void core_link_down(struct link *link, const char *reason)
{
    link->transport = NULL;
    snprintf(link->reason, sizeof link->reason, "%s", reason);
}

/* Every size comes up, the largest included, and most are small. */
static size_t frame_size(uint64_t number)
{
    uint64_t mixed = (number + 1) * UINT64_C(0x9e3779b97f4a7c15) >> 32;
    return number % 97 == 0 ? LINK_FRAME_MAX : 1 + mixed % (number % 8 ? 200 : LINK_FRAME_MAX);
}

static const void *frame_bytes(uint64_t number)
{
    return (char *)source.pool + number % MIB;
}

int core_link_receive(struct link *link, const void *frame, size_t bytes)
{
    assert_int_equal((uintptr_t)frame % 8, 0);
    assert_int_equal(bytes, frame_size(link->frames));
    assert_int_equal(memcmp(frame, frame_bytes(link->frames++), bytes), 0);
    return 0;
}

void core_pull_done(struct pull *pull, const char *reason)
{
    struct errand *errand = (struct errand *)pull;
    assert_int_equal(errand->ends++, 0);
    errand->order = ended_pulls++;
    snprintf(errand->reason, sizeof errand->reason, "%s", reason ? reason : "");
}

/* ---- Two sides ----------------------------------------------------------------------------- */

static void turn(void)
{
    loop_turn(reader.loop, 0);
    if (!source.is_stopped)
        loop_turn(source.loop, 0);
}

static void start(struct core *core, const char *name, struct links_config config)
{
    char reason[512];
    const char *provider = getenv("FERRY_TEST_PROVIDER");
    config.listen = "127.0.0.1:0";
    config.key_file = key_file;
    config.provider = provider ? provider : "tcp";
    config.library = getenv("FERRY_TEST_LIBRARY");
    *core = (struct core){.self.incarnation = (uintptr_t)core};
    snprintf(core->self.name, sizeof core->self.name, "%s", name);
    core->pool = mmap(NULL, POOL_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(core->pool, MAP_FAILED);
    assert_int_equal(loop_create(LOOP_AUTO, &core->loop), 0);
    struct links_pool pool = {.space_name = "default", .memory = core->pool, .bytes = POOL_BYTES};
    if (!(core->links = links_create(core->loop, &config, &core->self, reason, sizeof reason)) ||
        links_add_pool(core->links, &pool, reason, sizeof reason) < 0 ||
        links_start(core->links, core, NULL, reason, sizeof reason) < 0)
        fail_msg("%s", reason);
}

static json_int_t peer_figure(struct core *core, const char *field)
{
    json_t *report = json_object();
    links_describe(core->links, report);
    json_t *figure = json_object_get(json_array_get(json_object_get(report, "peers"), 0), field);
    assert_true(json_is_integer(figure));
    json_int_t value = json_integer_value(figure);
    json_decref(report);
    return value;
}

static void link_up(struct links_config config)
{
    char reason[512];
    config.rails = 2;
    if (!config.peer_timeout)
        config.peer_timeout = PATIENCE / 3;
    start(&reader, "reader", config);
    start(&source, "source", config);
    for (uint64_t i = 0; i < POOL_BYTES / 8; i++)
        source.pool[i] = (i + 1) * UINT64_C(0xbf58476d1ce4e5b9);
    assert_int_equal(
        links_dial(reader.links, &reader.link, source.self.address, reason, sizeof reason), 0);
    run_until((reader.link.transport && source.link.transport) || reader.link.reason[0]);
    assert_string_equal(reader.link.reason, "");
    run_until(peer_figure(&reader, "rails_up") == 2 && peer_figure(&source, "rails_up") == 2);
}

static void stop(struct core *core)
{
    if (!core->loop)
        return;
    links_destroy(core->links);
    loop_destroy(core->loop);
    munmap(core->pool, POOL_BYTES);
    core->loop = NULL;
}

static int stop_both(void **state)
{
    (void)state;
    stop(&reader);
    stop(&source);
    return 0;
}

static void pull(struct errand *errand, const struct pull_range *ranges, size_t count)
{
    *errand = (struct errand){.pull = {.space_name = "default", .ranges = ranges, .count = count}};
    links_pull(reader.link.transport, &errand->pull);
    assert_int_equal(errand->ends, 0);
}

static void assert_arrived(const struct errand *errand)
{
    assert_string_equal(errand->reason, "");
    for (size_t i = 0; i < errand->pull.count; i++) {
        const struct pull_range *range = &errand->pull.ranges[i];
        assert_int_equal(memcmp((char *)reader.pool + range->local,
                                (char *)source.pool + range->remote, range->bytes),
                         0);
    }
}

static void transmit(struct core *core, uint64_t first, uint64_t end)
{
    for (uint64_t number = first; number < end; number++)
        links_transmit(core->link.transport, frame_bytes(number), frame_size(number));
}

static const struct pull_range whole_pool = {.bytes = POOL_BYTES};

/* ---- Tests --------------------------------------------------------------------------------- */

static void frames_arrive_whole_and_in_order_both_ways(void **state)
{
    link_up((struct links_config){.threads = *state});
    transmit(&reader, 0, 1000);
    transmit(&source, 0, 1000);
    run_until(reader.link.frames == 1000 && source.link.frames == 1000);
    for (uint64_t number = 1000; number < 1100; number++) {
        transmit(&reader, number, number + 1);
        run_until(source.link.frames == number + 1);
    }
}

static void pulls_of_any_shape_land_exactly(void **state)
{
    enum { RUNS = 5000 };
    static struct pull_range scattered[RUNS];
    link_up((struct links_config){.threads = *state});
    uint64_t bytes = 0;
    for (uint64_t i = 0; i < RUNS; bytes += scattered[i++].bytes)
        scattered[i] = (struct pull_range){(i * 7919 * 513) % (30 * MIB), 1 + i * 512, i % 400};
    struct pull_range bulk = {3, 8 * MIB + 1, 20 * MIB + 5}, empty = {POOL_BYTES, 0, 0};
    struct errand errands[3];
    pull(&errands[0], scattered, RUNS);
    pull(&errands[1], &bulk, 1);
    pull(&errands[2], &empty, 1);
    run_until(errands[0].ends && errands[1].ends && errands[2].ends);
    for (size_t i = 0; i < 3; i++)
        assert_arrived(&errands[i]);
    const char *landed = (char *)reader.pool;
    for (uint64_t i = 0; i < RUNS; i++)
        assert_int_equal(landed[i * 512] | landed[1 + i * 512 + scattered[i].bytes], 0);
    assert_int_equal(peer_figure(&reader, "bytes_in"), bytes + bulk.bytes);
    transmit(&reader, 0, 1); /* so that the count need not wait for a heartbeat */
    run_until(peer_figure(&source, "bytes_out") == (json_int_t)(bytes + bulk.bytes));
}

static void a_small_pull_overtakes_bulk(void **state)
{
    link_up((struct links_config){.threads = *state});
    struct pull_range small = {64, 64, 100000};
    struct errand bulk[2], late;
    pull(&bulk[0], &whole_pool, 1);
    pull(&bulk[1], &whole_pool, 1);
    pull(&late, &small, 1);
    run_until(late.ends && bulk[0].ends && bulk[1].ends);
    assert_true(late.order < bulk[0].order && late.order < bulk[1].order);
    assert_arrived(&bulk[0]);
}

static void a_claim_outside_the_pool_fails_alone(void **state)
{
    link_up((struct links_config){.threads = *state});
    const struct pull_range claims[] = {{POOL_BYTES - 1, 0, 2},
                                        {0, 0, UINT64_MAX},
                                        {address_make(1, 0), 0, 8},
                                        {address_make(255, 0), 0, 8}};
    struct pull_range fair = {0, 0, MIB};
    struct errand errand;
    for (size_t i = 0; i < sizeof claims / sizeof *claims; i++) {
        pull(&errand, &claims[i], 1);
        run_until(errand.ends);
        assert_string_not_equal(errand.reason, "");
    }
    pull(&errand, &fair, 1);
    run_until(errand.ends);
    assert_arrived(&errand);
}

static void nothing_lands_after_a_pull_has_failed(void **state)
{
    enum { PULLS = 400 };
    static struct errand errands[PULLS];
    link_up((struct links_config){.threads = *state});
    for (size_t i = 0; i < PULLS; i++)
        pull(&errands[i], &whole_pool, 1);
    run_until(peer_figure(&reader, "bytes_in") > 0);
    /* The reader stands still for a moment, so that payload and frames pile up on their way. */
    transmit(&source, 0, 100);
    for (int i = 0; i < 100; i++)
        loop_turn(source.loop, 0);
    links_destroy(reader.links);
    reader.links = NULL;
    for (size_t i = 0; i < PULLS; i++)
        assert_int_equal(errands[i].ends, 1);
    assert_string_not_equal(errands[PULLS - 1].reason, "");

    memset(reader.pool, 0, POOL_BYTES);
    run_until(!source.link.transport);
    assert_non_null(strstr(source.link.reason, "shutting down"));
    usleep(100000);
    for (uint64_t i = 0; i < POOL_BYTES / 8; i++)
        if (reader.pool[i])
            fail_msg("byte %zu changed", (size_t)i * 8);
}

static void the_last_frames_arrive_before_a_goodbye(void **state)
{
    link_up((struct links_config){.threads = *state});
    reader.link.frames = 1; /* the next three are small */
    transmit(&source, 1, 4);
    links_destroy(source.links);
    source.links = NULL;
    run_until(!reader.link.transport);
    assert_int_equal(reader.link.frames, 4);
}

static void a_stopped_peer_is_noticed_and_learns_why(void **state)
{
    link_up((struct links_config){.threads = *state, .peer_timeout = 2 * NS_PER_SECOND});
    source.is_stopped = true;
    run_until(!reader.link.transport);
    assert_non_null(strstr(reader.link.reason, "nothing was heard from it for 2 s"));
    source.is_stopped = false;
    run_until(!source.link.transport);
}

static void take_down(const char *interface)
{
    struct ifreq request = {0};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", interface);
    assert_int_equal(ioctl(fd, SIOCSIFFLAGS, &request), 0);
    close(fd);
}

/* The interface stays down, because a Soft-RoCE device that failed to send never connects again. */
static void frames_and_reads_survive_their_rail_going_down(void **state)
{
    const char *interface = getenv("FERRY_TEST_DOOMED_RAIL");
    if (!interface)
        skip();
    link_up((struct links_config){.threads = *state, .peer_timeout = 5 * NS_PER_SECOND});
    struct errand errand;
    pull(&errand, &whole_pool, 1);
    run_until(peer_figure(&reader, "bytes_in") > 0);
    transmit(&reader, 0, 200);
    transmit(&source, 0, 200);
    turn();
    take_down(interface);
    assert_true(!errand.ends && source.link.frames < 200);
    run_until(errand.ends &&
              ((source.link.frames == 200 && reader.link.frames == 200) || reader.link.reason[0]));
    assert_string_equal(reader.link.reason, "");
    assert_arrived(&errand);
    run_until(peer_figure(&reader, "rail_failures") == 1);
    assert_int_equal(peer_figure(&reader, "rails_up"), 1);
}

/* The state is the value of fabric.threads. */
#define IN_ONE_WAY(test, threads)                                                                  \
    ((struct CMUnitTest){#test "/threads=" threads, test, NULL, stop_both, threads})
#define BOTH_WAYS(test) IN_ONE_WAY(test, "no"), IN_ONE_WAY(test, "yes")

int main(void)
{
    const struct CMUnitTest tests[] = {
        BOTH_WAYS(frames_arrive_whole_and_in_order_both_ways),
        BOTH_WAYS(pulls_of_any_shape_land_exactly),
        BOTH_WAYS(a_small_pull_overtakes_bulk),
        IN_ONE_WAY(a_claim_outside_the_pool_fails_alone, "no"),
        BOTH_WAYS(nothing_lands_after_a_pull_has_failed),
        IN_ONE_WAY(the_last_frames_arrive_before_a_goodbye, "no"),
        IN_ONE_WAY(a_stopped_peer_is_noticed_and_learns_why, "no"),
        IN_ONE_WAY(frames_and_reads_survive_their_rail_going_down, "yes"),
    };
    int fd = mkstemp(key_file);
    if (fd < 0 || dprintf(fd, "%040d", getpid()) < 0 || close(fd) < 0)
        return 1;
    signal(SIGPIPE, SIG_IGN);
    log_set_level(getenv("FERRY_TEST_LOGS") ? LOG_DEBUG : LOG_WARNING);
    if (getenv("FERRY_TEST_FILTER"))
        cmocka_set_test_filter(getenv("FERRY_TEST_FILTER"));
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    unlink(key_file);
    return failures;
}
