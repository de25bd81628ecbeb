/* common/wire.c: where a broker and its clients meet by default. */
#include "common/wire.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void wire_default_socket(char *path, size_t capacity)
{
    const char *named = getenv("FERRY_SOCKET");
    if (named && *named)
        snprintf(path, capacity, "%s", named);
    else
        snprintf(path, capacity, "/tmp/tensorferry-%u/ferryd.sock", geteuid());
}
