/* broker/io/clients.h: connections on the Unix socket, from their hello to their death.
 *
 * Nothing here waits for a client: responses that its socket does not take are kept, within a
 * bound, and its further requests stay unread until they have gone out. */
#pragma once
#include "broker/core/core.h"

#define CLIENTS_UNGREETED_MAX 1024 /* connections of one user that have not said hello */
#define CLIENT_HELLO_TIMEOUT_NS INT64_C(60000000000)

struct clients;
struct loop;
struct tenant;

/** Accept clients on `fd`, which it owns from now on, into the namespaces listed from `tenants`. */
struct clients *clients_create(struct loop *loop, int fd, struct tenant *tenants);

/** Hang up on everybody, and tell the core that they are gone. NULL is ignored. */
void clients_destroy(struct clients *clients);

/* The actions of struct core_io. */
void clients_respond(void *context, const struct response *response, const void *tail,
                     size_t tail_bytes, int fd);
void clients_respond_document(void *context, const struct response *response, const char *document,
                              size_t bytes);
void clients_expel(void *context, const char *reason);
int clients_bell_open(void *context);
void clients_bell_ring(void *context, int bell);
void clients_bell_close(void *context, int bell);
