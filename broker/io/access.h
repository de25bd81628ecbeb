/* broker/io/access.h: who may attach to a namespace, by the credentials of the socket. */
#pragma once
#include "broker/config/config.h"

struct id_list {
    uint32_t *ids;
    size_t count;
    bool has_everybody;
};

/* The broker's own user is always allowed, since it could read the broker's memory anyway. */
struct access {
    struct id_list users, groups;
};

/** Look up the users and groups of a [namespace.NAME]. Unknown ones are problems of `config`. */
void access_read(struct access *access, struct config *config, struct section *section);
void access_clear(struct access *access);

/** Whether anybody but the broker's own user is allowed. */
bool access_is_shared(const struct access *access);

/** Whether the process that connected `socket` is allowed. */
bool access_admits(const struct access *access, int socket);
