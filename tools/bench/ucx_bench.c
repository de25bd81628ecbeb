/* Round trips of payloads that are written and read, beside UCX's tagged sends on one host. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include "tools/bench/rally.h"

struct card {
    atomic_bool is_written;
    char address[4096];
};

struct ucx_rally {
    struct rally rally;
    struct card *cards; /* one for each end, in shared memory */
    ucp_worker_h worker;
    ucp_ep_h endpoint;
    void *outgoing, *incoming;
};

/* UCX's own allocator gives memory that its shared-memory transports can reach most cheaply. */
static void *ucx_allocate(ucp_context_h context, size_t bytes)
{
    ucp_mem_map_params_t wanted = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .length = bytes,
                                   .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t given = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memory;
    REQUIRE(ucp_mem_map(context, &wanted, &memory) == UCS_OK);
    REQUIRE(ucp_mem_query(memory, &given) == UCS_OK);
    return given.address;
}

/* UCX packages it as a module, without which a large message would be copied twice. */
static void require_cma(ucp_ep_h endpoint)
{
    char *text;
    size_t bytes;
    FILE *stream = open_memstream(&text, &bytes);
    REQUIRE(stream);
    ucp_ep_print_info(endpoint, stream);
    fclose(stream);
    if (!strstr(text, "cma"))
        bench_fail("UCX is not using cma, so it is not at its best:\n%s", text);
    free(text);
}

static void ucx_open(struct rally *rally)
{
    struct ucx_rally *peer = (struct ucx_rally *)rally;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t threads = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_context_h context;
    ucp_address_t *address;
    size_t address_bytes;
    REQUIRE(ucp_init(&features, NULL, &context) == UCS_OK);
    REQUIRE(ucp_worker_create(context, &threads, &peer->worker) == UCS_OK);
    REQUIRE(ucp_worker_get_address(peer->worker, &address, &address_bytes) == UCS_OK);

    struct card *own = &peer->cards[rally->end], *other = &peer->cards[!rally->end];
    REQUIRE(address_bytes <= sizeof own->address);
    memcpy(own->address, address, address_bytes);
    own->is_written = true;
    while (!other->is_written)
        usleep(1000);
    ucp_ep_params_t remote = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (ucp_address_t *)other->address};
    REQUIRE(ucp_ep_create(peer->worker, &remote, &peer->endpoint) == UCS_OK);
    require_cma(peer->endpoint);
    peer->outgoing = ucx_allocate(context, rally->bytes);
    peer->incoming = ucx_allocate(context, rally->bytes);
}

static void ucx_complete(struct ucx_rally *peer, ucs_status_ptr_t request)
{
    REQUIRE(!UCS_PTR_IS_ERR(request));
    if (!request)
        return;
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        ucp_worker_progress(peer->worker);
    REQUIRE(status == UCS_OK);
    ucp_request_free(request);
}

static const ucp_request_param_t plain = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                          .memory_type = UCS_MEMORY_TYPE_HOST};

static void ucx_send(struct rally *rally)
{
    struct ucx_rally *peer = (struct ucx_rally *)rally;
    rally_write(rally, peer->outgoing);
    ucx_complete(peer, ucp_tag_send_nbx(peer->endpoint, peer->outgoing, rally->bytes, 1, &plain));
}

static void ucx_receive(struct rally *rally)
{
    struct ucx_rally *peer = (struct ucx_rally *)rally;
    ucx_complete(peer, ucp_tag_recv_nbx(peer->worker, peer->incoming, rally->bytes, 1, -1, &plain));
    rally_read(rally, peer->incoming);
}

struct contest {
    const char *name;
    size_t bytes;
    unsigned trips, rounds;
    struct bench_broker broker;
};

static void compare(void *context)
{
    struct contest *contest = context;
    struct rally work = {.bytes = contest->bytes, .trips = contest->trips, .is_touched = true};
    struct ferry_rally ours = {.rally = work, .broker = contest->broker, .spin_ns = ALWAYS_SPIN};
    struct ucx_rally peer = {.rally = work, .cards = bench_shared(2 * sizeof(struct card))};
    peer.rally.open = ucx_open;
    peer.rally.send = ucx_send;
    peer.rally.receive = ucx_receive;
    struct bench_side mailbox = ferry_rally_start(&ours), ucx = rally_start(&peer.rally);
    bench_compare(contest->name, "us", contest->rounds, mailbox, ucx, NULL);
}

/* UCX does not survive a fork, so each size has processes of its own. */
static void vs_ucx(void)
{
    setenv("UCX_TLS", "posix,cma,self", 1);
    setenv("UCX_NET_DEVICES", "lo", 1);
    setenv("UCX_WARN_INVALID_CONFIG", "n", 1);
    struct bench_broker broker = bench_broker("local", "[pool.host]\nsize = 512MiB");
    struct contest contests[] = {{"vs-ucx-4KiB", 4 * KIB, 5000, 101, broker},
                                 {"vs-ucx-1MiB", MIB, 100, 41, broker},
                                 {"vs-ucx-64MiB", 64 * MIB, 2, 15, broker}};
    for (size_t i = 0; i < sizeof contests / sizeof *contests; i++)
        bench_join(bench_fork(compare, &contests[i]));
}

BENCH_MAIN({"vs-ucx", vs_ucx})
