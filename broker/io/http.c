/* broker/io/http.c: see http.h. */
#include "broker/io/http.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

#include "broker/io/listener.h"

#define BIND_ATTEMPTS 50 /* io_uring keeps a killed broker's port for a moment */
#define BIND_PAUSE_US 10000

struct exchange {
    struct http *http;
    struct exchange *prev, *next;
    int fd;
    struct watch *watch;
    struct timer *timer;
    char *response; /* NULL while the request is being read */
    size_t received, response_bytes, sent;
    char request[HTTP_REQUEST_MAX];
};

struct http {
    struct loop *loop;
    struct listener *listener;
    int (*serve)(void *context, const char *path, FILE *body);
    void *context;
    struct exchange *exchanges; /* oldest first */
    unsigned exchange_count;
    char address[NI_MAXHOST + NI_MAXSERV + 3];
};

int http_parse(const char *bytes, size_t count, struct http_request *request)
{
    if (!memmem(bytes, count, "\n\r\n", 3) && !memmem(bytes, count, "\n\n", 2))
        return count >= HTTP_REQUEST_MAX ? 431 : HTTP_INCOMPLETE;
    const char *end = memchr(bytes, '\n', count);
    const char *target = memchr(bytes, ' ', (size_t)(end - bytes));
    const char *version = target ? memchr(target + 1, ' ', (size_t)(end - target - 1)) : NULL;
    if (!version || target[1] != '/' || strncmp(version, " HTTP/1.", 8) != 0 ||
        memchr(bytes, 0, (size_t)(end - bytes)))
        return 400;
    request->is_head = strncmp(bytes, "HEAD ", 5) == 0;
    if (!request->is_head && strncmp(bytes, "GET ", 4) != 0)
        return 405;
    size_t length = 0;
    while (target[1 + length] != ' ' && target[1 + length] != '?')
        length++;
    if (length > HTTP_PATH_MAX)
        return 414;
    memcpy(request->path, target + 1, length);
    request->path[length] = 0;
    return 200;
}

static const char *status_text(int status)
{
    switch (status) {
    case 200:
        return "OK";
    case 404:
        return "Not Found";
    case 405:
        return "Method Not Allowed";
    case 414:
        return "URI Too Long";
    case 431:
        return "Request Header Fields Too Large";
    case 503:
        return "Service Unavailable";
    default:
        return "Bad Request";
    }
}

static void end_exchange(void *context)
{
    struct exchange *exchange = context;
    DL_DELETE(exchange->http->exchanges, exchange);
    exchange->http->exchange_count--;
    loop_unwatch(exchange->watch);
    loop_timer_free(exchange->timer);
    close(exchange->fd);
    free(exchange->response);
    free(exchange);
}

static bool compose(struct exchange *exchange, int status, const struct http_request *request)
{
    char *text, *response;
    size_t bytes;
    FILE *body = open_memstream(&text, &bytes);
    if (!body)
        return false;
    if (status == 200)
        status = exchange->http->serve(exchange->http->context, request->path, body);
    else
        fprintf(body, "%s\n", status_text(status));
    int length = -1;
    if (fclose(body) == 0)
        length = asprintf(&response,
                          "HTTP/1.1 %d %s\r\n"
                          "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                          "Content-Length: %zu\r\n"
                          "X-Content-Type-Options: nosniff\r\n"
                          "Allow: GET, HEAD\r\n"
                          "Connection: close\r\n\r\n%s",
                          status, status_text(status), bytes, request->is_head ? "" : text);
    free(text);
    if (length < 0)
        return false;
    exchange->response = response;
    exchange->response_bytes = (size_t)length;
    return true;
}

/* Each of these returns whether the exchange goes on. */
static bool write_response(struct exchange *exchange)
{
    ssize_t bytes = send(exchange->fd, exchange->response + exchange->sent,
                         exchange->response_bytes - exchange->sent, MSG_NOSIGNAL);
    if (bytes < 0)
        return errno == EAGAIN;
    exchange->sent += (size_t)bytes;
    return exchange->sent < exchange->response_bytes;
}

static bool read_request(struct exchange *exchange)
{
    ssize_t bytes = recv(exchange->fd, exchange->request + exchange->received,
                         HTTP_REQUEST_MAX - exchange->received, 0);
    if (bytes <= 0)
        return bytes < 0 && errno == EAGAIN;
    exchange->received += (size_t)bytes;
    struct http_request request = {0};
    int status = http_parse(exchange->request, exchange->received, &request);
    if (status == HTTP_INCOMPLETE)
        return true;
    loop_rewatch(exchange->watch, POLLOUT | POLLRDHUP);
    return compose(exchange, status, &request) && write_response(exchange);
}

static void on_ready(void *context, short events)
{
    struct exchange *exchange = context;
    bool goes_on = exchange->response ? (events & POLLOUT) && write_response(exchange)
                                      : read_request(exchange);
    if (!goes_on)
        end_exchange(exchange);
}

static void on_accepted(void *context, int fd)
{
    struct http *http = context;
    if (http->exchange_count == HTTP_CONNECTIONS_MAX)
        end_exchange(http->exchanges);
    struct exchange *exchange = calloc(1, sizeof *exchange);
    if (!exchange) {
        close(fd);
        return;
    }
    exchange->http = http;
    exchange->fd = fd;
    exchange->watch = loop_watch(http->loop, fd, POLLIN, on_ready, exchange);
    exchange->timer = loop_timer(http->loop, end_exchange, exchange);
    DL_APPEND(http->exchanges, exchange);
    http->exchange_count++;
    if (exchange->watch && exchange->timer)
        loop_timer_set(exchange->timer, loop_now(http->loop) + HTTP_TIMEOUT_NS);
    else
        end_exchange(exchange);
}

struct addrinfo *http_resolve(const char *address, char *reason, size_t capacity)
{
    const char *colon = strrchr(address, ':'), *port = colon ? colon + 1 : address;
    char host[NI_MAXHOST] = "127.0.0.1", *end;
    if (colon) {
        int brackets = *address == '[' && colon[-1] == ']';
        snprintf(host, sizeof host, "%.*s", (int)(colon - address) - 2 * brackets,
                 address + brackets);
    }
    if (strtoul(port, &end, 10) > UINT16_MAX || end == port || *end || strchr(address, '/')) {
        snprintf(reason, capacity, "\"%.80s\" is not HOST:PORT, such as 127.0.0.1:9461", address);
        return NULL;
    }
    struct addrinfo hints = {.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM}, *found;
    int rc = getaddrinfo(*host ? host : NULL, port, &hints, &found);
    if (rc == 0)
        return found;
    snprintf(reason, capacity, "cannot look up %.80s (%s); give one of this host's addresses", host,
             gai_strerror(rc));
    return NULL;
}

static int listen_on(const struct addrinfo *address)
{
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -errno;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    int rc = -EADDRINUSE;
    for (int attempt = 0; rc == -EADDRINUSE && attempt < BIND_ATTEMPTS; attempt++) {
        usleep(attempt ? BIND_PAUSE_US : 0);
        rc = bind(fd, address->ai_addr, address->ai_addrlen) < 0 ? -errno : 0;
    }
    if (rc == 0 && listen(fd, SOMAXCONN) < 0)
        rc = -errno;
    if (rc < 0)
        close(fd);
    return rc < 0 ? rc : fd;
}

static void note_address(struct http *http, int fd)
{
    struct sockaddr_storage bound = {0};
    socklen_t bytes = sizeof bound;
    char host[NI_MAXHOST] = "", port[NI_MAXSERV] = "";
    getsockname(fd, (struct sockaddr *)&bound, &bytes);
    getnameinfo((struct sockaddr *)&bound, bytes, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(http->address, sizeof http->address, bound.ss_family == AF_INET6 ? "[%s]:%s" : "%s:%s",
             host, port);
}

struct http *http_create(struct loop *loop, const char *address,
                         int (*serve)(void *context, const char *path, FILE *body), void *context,
                         char *reason, size_t capacity)
{
    struct addrinfo *found = http_resolve(address, reason, capacity);
    if (!found)
        return NULL;
    int fd = listen_on(found);
    freeaddrinfo(found);
    if (fd < 0) {
        snprintf(reason, capacity, "cannot listen on %.80s (%s); set another metrics.listen",
                 address, strerror(-fd));
        return NULL;
    }
    snprintf(reason, capacity, "out of memory");
    struct http *http = malloc(sizeof *http);
    if (!http) {
        close(fd);
        return NULL;
    }
    *http = (struct http){.loop = loop, .serve = serve, .context = context};
    note_address(http, fd);
    http->listener = listener_create(loop, fd, on_accepted, http);
    if (!http->listener) {
        free(http);
        return NULL;
    }
    return http;
}

void http_destroy(struct http *http)
{
    if (!http)
        return;
    struct exchange *exchange, *next;
    DL_FOREACH_SAFE (http->exchanges, exchange, next)
        end_exchange(exchange);
    listener_destroy(http->listener);
    free(http);
}

const char *http_address(const struct http *http)
{
    return http->address;
}
