/* limit.h: what the machine can do with no broker in the way, for ferry bench to compare with.
 * Each measurement runs for about `seconds`, and gives the seconds of one operation or, after
 * saying why, a negative number. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/** A round trip of one cache line between two spinning threads. */
double limit_cache_line(double seconds);

double limit_memcpy(char *to, const char *from, size_t bytes, double seconds);

/** Listen on a free port of `host`. Returns the socket, or -1 with errno. */
int limit_listen(const char *host, int *port);

/** Take one connection, and read messages of `bytes` from it until it ends. Closes `listener`. */
void limit_serve(int listener, size_t bytes, bool echoes);

/** A message of `bytes` over plain TCP to limit_serve(), and back if it `echoes`. */
double limit_tcp(const char *host, int port, char *buffer, size_t bytes, bool echoes,
                 double seconds);

/** The line rate of the RDMA devices in a list with commas, in bytes a second; 0 if unknown. */
double limit_line_rate(const char *nics);
