/* broker/links/address.h: from HOST:PORT, or a name in the rendezvous folder, to IP addresses. */
#pragma once
#include <net/if.h>

#include "broker/move/ip.h"
#include "broker/move/reason.h"
#include "tensorferry.h"

#define ADDRESS_TEXT_MAX (FERRY_NAME_MAX + 1)
#define RESOLVED_MAX 8

struct host_port {
    char host[ADDRESS_TEXT_MAX - 8]; /* with no brackets; empty for ":PORT" */
    int port;                        /* -1 if none is given */
};

/** HOST, HOST:PORT, IPV6, [IPV6] or [IPV6]:PORT. */
int host_port_parse(const char *text, struct host_port *parsed, struct reason *reason);
void host_port_format(const char *host, int port, char text[ADDRESS_TEXT_MAX]);

/** With `port` in place of the address's own. */
void ip_format(const union ip_address *address, int port, char text[ADDRESS_TEXT_MAX]);

/** The two ends of a connected socket. IPv4 addresses that IPv6 has mapped come back as IPv4. */
int socket_ends(int fd, union ip_address *local, union ip_address *remote);

/** The name of the interface that has this address, or "any" if none has. */
void interface_of(const union ip_address *address, char name[IF_NAMESIZE]);

struct resolved {
    unsigned count; /* 0 on failure */
    union ip_address addresses[RESOLVED_MAX];
    struct reason failure;
};

/** Blocks. A missing port is LINKS_DEFAULT_PORT. */
void resolve_now(const char *text, struct resolved *resolved);

/** Resolve `target`, which with a `folder` is the name of a file there that holds the address.
 * Returns a socket on which one struct resolved will arrive. It may be closed at any time. */
int resolve_start(const char *target, const char *folder);

/** Whether a broker of this name can have a file in a rendezvous folder. */
bool rendezvous_allows(const char *name);
int rendezvous_publish(const char *folder, const char *name, const char *address,
                       struct reason *reason);

/** Remove the file, unless a later broker of that name has replaced it. */
void rendezvous_withdraw(const char *folder, const char *name, const char *address);
