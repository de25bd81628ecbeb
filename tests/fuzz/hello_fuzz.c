/* tests/fuzz/hello_fuzz.c: a client's first packet, through a socket pair, with a pretended core.
 * Only a proper hello to a namespace that exists may attach, and every refusal says why. */
#include <sys/socket.h>
#include <unistd.h>

#include "broker/io/clients.h"
#include "broker/io/listener.h"
#include "broker/io/log.h"
#include "broker/io/tenant.h"
#include "common/text.h"
#include "tests/fuzz/draw.h"

static void (*accept_client)(void *context, int fd);
static bool is_allowed, is_attached;

struct listener *listener_create(struct loop *loop, int fd, void (*accepted)(void *context, int fd),
                                 void *context)
{
    accept_client = accepted;
    return context;
}

struct client *core_client_attach(struct space *space, void *connection, const char *name, int pid,
                                  struct welcome *welcome, char *reason, size_t capacity)
{
    require(is_allowed && strlen(name) <= FERRY_NAME_MAX && text_is_utf8(name, strlen(name)));
    is_attached = true;
    return connection;
}

const struct host_mapping *host_pool_mapping(const struct host_pool *pool)
{
    static const struct host_mapping mapping = {.fd = STDERR_FILENO};
    return &mapping;
}

// clang-format off
bool access_admits(const struct access *access, int socket) { return is_allowed; }
void core_client_gone(struct client *client) { is_attached = false; }
void listener_destroy(struct listener *listener) {}
bool core_client_awaits_exit(const struct client *client) { abort(); }
void core_client_kicked(struct client *client) { abort(); }
void core_client_request(struct client *c, const struct request *r, const void *tail, size_t bytes) { abort(); }
int tenant_segment(struct tenant *t, uint32_t pool, uint32_t segment, uint32_t *generation) { abort(); }
int host_memfd_create(const char *name, uint64_t bytes, unsigned flags) { abort(); }
// clang-format on

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct loop *loop;
    static struct tenant tenant = {.name = "a", .cells.fd = STDERR_FILENO};
    log_set_level(LOG_ERROR);
    require(loop || loop_create(LOOP_EPOLL, &loop) == 0);
    struct clients *clients = clients_create(loop, -1, &tenant);
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends) == 0);
    accept_client(clients, ends[0]);

    struct {
        struct request request;
        char tail[1024];
    } hello = {.request = {.type = REQUEST_HELLO, .hello.version = WIRE_VERSION}};
    draw_from(data, size);
    uint64_t choices = draw(1);
    is_allowed = !(choices & 1);
    if (choices & 2)
        scribble(&hello.request, sizeof hello.request);
    size_t bytes = choices & 4 ? 2 * draw(1) : 0;
    memset(hello.tail, 'x', bytes);
    while (can_draw() && bytes < sizeof hello.tail)
        hello.tail[bytes++] = (char)draw(1);
    bytes += choices & 8 ? 0 : sizeof hello.request;
    require(send(ends[1], &hello, bytes, 0) == (ssize_t)bytes);
    loop_turn(loop, 0);

    struct {
        struct response response;
        char reason[NOTICE_BYTES];
    } answer = {0};
    ssize_t got = recv(ends[1], &answer, sizeof answer, 0);
    require(bytes < sizeof hello.request ? got == 0 : got > (ssize_t)sizeof answer.response);
    require(is_attached == (got && answer.response.status == 0));
    require(!is_attached ||
            (hello.request.type == REQUEST_HELLO && hello.request.hello.version == WIRE_VERSION &&
             strcasecmp(strchr(hello.tail, '\0') + 1, tenant.name) == 0));
    clients_destroy(clients);
    close(ends[1]);
    return 0;
}
