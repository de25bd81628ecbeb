/* tests/fabric/link_parts_test.c: the parts of a link that need no network. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <sched.h>
#include <unistd.h>

#include "broker/links/transport.h"

static void addresses_are_read_as_people_write_them(void **state)
{
    (void)state;
    static const struct {
        const char *text, *host;
        int port;
    } good[] = {{"node-3.cluster:7461", "node-3.cluster", 7461},
                {"10.0.0.1", "10.0.0.1", -1},
                {":0", "", 0},
                {"[::1]:65535", "::1", 65535},
                {"[fe80::1%eth0]", "fe80::1%eth0", -1},
                {"fd00::2", "fd00::2", -1}};
    static const char *const bad[] = {"",     "host:",    "host:65536", "host:7x",    "host:-1",
                                      "[::1", "[::1]700", "a b:1",      "tcp://a:70", "h:1234567"};
    struct host_port parsed;
    struct reason reason;
    for (size_t i = 0; i < sizeof good / sizeof *good; i++) {
        assert_int_equal(host_port_parse(good[i].text, &parsed, &reason), 0);
        assert_string_equal(parsed.host, good[i].host);
        assert_int_equal(parsed.port, good[i].port);
    }
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++)
        if (host_port_parse(bad[i], &parsed, &reason) != -EINVAL)
            fail_msg("'%s' was accepted", bad[i]);
}

static int read_key(const char *text, struct cluster_key *key)
{
    char path[] = "/tmp/ferry-key-XXXXXX";
    struct reason reason;
    int fd = mkstemp(path);
    assert_true(dprintf(fd, "%s", text) >= 0);
    close(fd);
    int rc = cluster_key_read(path, key, &reason);
    unlink(path);
    return rc;
}

static void a_keys_line_ending_does_not_count(void **state)
{
    (void)state;
    struct cluster_key plain, saved;
    struct reason reason;
    assert_int_equal(read_key("0123456789abcdef0123456789abcdef", &plain), 0);
    assert_int_equal(read_key("0123456789abcdef0123456789abcdef\r\n", &saved), 0);
    assert_memory_equal(&plain, &saved, sizeof plain);
    assert_int_equal(read_key("0123456789abcdef0123456789abcdeF\n", &saved), 0);
    assert_memory_not_equal(&plain, &saved, sizeof plain);
    assert_int_equal(read_key("0123456789abcdef0123456789abcde", &saved), -EINVAL);
    assert_int_equal(cluster_key_read("/dev/zero", &saved, &reason), -EFBIG);
}

static void a_hello_is_checked_field_by_field(void **state)
{
    (void)state;
    const struct hello fair = {.version = LINK_VERSION,
                               .rail_count = 1,
                               .nic_count = 1,
                               .packet_bytes = 4096,
                               .heartbeat_ns = HEARTBEAT_MIN,
                               .provider = "tcp",
                               .identity = {1, "name", "host:1"}};
    for (int fault = 0; fault < 8; fault++) {
        struct hello hello = fair;
        struct remote_region region = {.pool = fault == 1 ? POOLS_MAX : 0, .space_name = "default"};
        hello.version += fault == 2;
        hello.nic_count -= fault == 3;
        hello.packet_bytes += fault == 4;
        hello.heartbeat_ns -= fault == 5;
        memset(hello.identity.name, 'x', fault == 6 ? sizeof hello.identity.name : 0);
        memset(hello.identity.address, 0xff, fault == 7 ? 1 : 0);
        struct fifo wire = {0};
        struct control_message message;
        struct reason reason;
        control_write(&wire, CONTROL_HELLO, &hello, sizeof hello, &region, sizeof region);
        size_t bytes = fifo_bytes(&wire);
        assert_int_equal(control_parse(fifo_front(&wire), bytes - 1, &message, &reason), 0);
        assert_int_equal(control_parse(fifo_front(&wire), bytes, &message, &reason),
                         fault ? -EPROTO : (int)bytes);
        fifo_clear(&wire);
    }
}

static int check_frame(void *context, enum frame_kind kind, const void *frame, size_t bytes)
{
    size_t *expected = context;
    assert_int_equal(kind, FRAME_DETOUR);
    assert_int_equal(bytes, (*expected)++);
    assert_memory_equal(frame, "abcdefghijklmnopqrstuvwxyz", bytes);
    return 0;
}

static void frames_may_be_cut_anywhere(void **state)
{
    (void)state;
    static struct frame_reader reader;
    struct fifo wire = {0};
    for (size_t bytes = 0; bytes < 26; bytes++)
        frames_write(&wire, FRAME_DETOUR, "abcdefghijklmnopqrstuvwxyz", bytes);
    for (size_t step = 8, total = fifo_bytes(&wire); step <= total; step += 8) {
        size_t seen = 0;
        for (size_t offset = 0; offset < total; offset += step)
            assert_int_equal(frames_read(&reader, fifo_front(&wire) + offset,
                                         total - offset < step ? total - offset : step, check_frame,
                                         &seen),
                             0);
        assert_int_equal(seen, 26);
    }
    fifo_clear(&wire);
    struct frame_header too_long = {FRAME_CORE, LINK_FRAME_MAX + 1};
    assert_int_equal(frames_read(&reader, &too_long, sizeof too_long, check_frame, NULL), -EPROTO);
}

static void only_the_latest_unused_peers_are_remembered(void **state)
{
    (void)state;
    struct peers peers;
    struct reason reason;
    peers_init(&peers);
    assert_int_equal(peers_configure(&peers, &(struct peer_config){"kept", "a:1"}, 1, &reason), 0);
    for (int i = 0; i < 2 * PEERS_REMEMBERED_MAX; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        struct peer *peer = peers_hold(&peers, name);
        peer->was_linked = true;
        peers_release(&peers, peer);
    }
    assert_int_equal(HASH_COUNT(peers.by_name), 1 + PEERS_REMEMBERED_MAX);
    assert_null(peers_find(&peers, "0"));
    assert_int_equal(peers_configure(&peers, &(struct peer_config){"new", "a:x"}, 1, &reason),
                     -EINVAL);
    assert_non_null(peers_find(&peers, "kept"));
    assert_int_equal(peers_configure(&peers, NULL, 0, &reason), 0);
    assert_null(peers_find(&peers, "kept"));
    peers_clear(&peers);
}

/* An invented machine. Socket 0 has NIC a beside a GPU on one switch, and NIC b on another port.
 * Socket 1 has NIC c and a GPU. (The file cannot say so: hwloc's own parser takes no comments.) */
static void the_nearest_nics_are_found(void **state)
{
    (void)state;
    static const struct provider provider = {.nics = {{.name = "a"}, {.name = "b"}, {.name = "c"}},
                                             .nic_count = 3};
    setenv("HWLOC_XMLFILE", TWO_SOCKETS, 1);
    setenv("HWLOC_THISSYSTEM", "1", 1);
    struct topology *topology = topology_load(&provider);
    assert_non_null(topology);
    struct links_pool gpu = {.index = 1, .pci_bus_id = "0000:11:00.0"};
    assert_int_equal(topology_near_nics(topology, &gpu), 1);
    gpu.pci_bus_id = "0000:80:00.0";
    assert_int_equal(topology_near_nics(topology, &gpu), 4);
    gpu.pci_bus_id = NULL;
    assert_int_equal(topology_near_nics(topology, &gpu), 7);

    /* Where the kernel tells of pages, on a host whose only node is 0. */
    struct links_pool host = {.memory = &gpu, .bytes = sizeof gpu};
    if (access("/sys/devices/system/node/node0", F_OK) == 0 &&
        access("/sys/devices/system/node/node1", F_OK) != 0)
        assert_int_equal(topology_near_nics(topology, &host) & 3, 3);

    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    if (CPU_ISSET(0, &cores) && CPU_ISSET(1, &cores)) {
        topology_bind(topology, 2, pthread_self());
        sched_getaffinity(0, sizeof cores, &cores);
        assert_true(CPU_COUNT(&cores) == 1 && CPU_ISSET(1, &cores));
    }
    topology_free(topology);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(addresses_are_read_as_people_write_them),
        cmocka_unit_test(a_keys_line_ending_does_not_count),
        cmocka_unit_test(a_hello_is_checked_field_by_field),
        cmocka_unit_test(frames_may_be_cut_anywhere),
        cmocka_unit_test(only_the_latest_unused_peers_are_remembered),
        cmocka_unit_test(the_nearest_nics_are_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
