/* broker/io/http.h: just enough HTTP/1.1 for a scraper and a health check: one GET or HEAD for each
 * connection. It never blocks, and slow or silent callers cannot shut out new ones. */
#pragma once
#include <netdb.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#define HTTP_REQUEST_MAX 16384
#define HTTP_PATH_MAX 255
#define HTTP_CONNECTIONS_MAX 64 /* then the oldest is closed */
#define HTTP_TIMEOUT_NS INT64_C(10000000000)
#define HTTP_INCOMPLETE 0

struct http;
struct loop;

struct http_request {
    bool is_head;
    char path[HTTP_PATH_MAX + 1]; /* without its query */
};

/** Returns 200 for a whole request, HTTP_INCOMPLETE if more must come, or the status to refuse it
 * with. */
int http_parse(const char *bytes, size_t count, struct http_request *request);

/** Look up HOST:PORT, [IPV6]:PORT, :PORT (every address) or PORT (loopback). The caller frees the
 * result with freeaddrinfo(). NULL with the reason. */
struct addrinfo *http_resolve(const char *address, char *reason, size_t capacity);

/** `serve` writes the plain text for `path` to `body`, and returns the status. NULL with the
 * reason. */
struct http *http_create(struct loop *loop, const char *address,
                         int (*serve)(void *context, const char *path, FILE *body), void *context,
                         char *reason, size_t capacity);
void http_destroy(struct http *http);

/** The HOST:PORT that was bound. */
const char *http_address(const struct http *http);
