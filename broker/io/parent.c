/* broker/io/parent.c: see parent.h. */
#include "broker/io/parent.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "broker/io/log.h"

void parent_notify(const char *state)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *path = getenv("NOTIFY_SOCKET");
    size_t length = path ? strlen(path) : 0;
    if (!length || length >= sizeof address.sun_path)
        return;
    memcpy(address.sun_path, path, length);
    if (*path == '@')
        address.sun_path[0] = 0;
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || sendto(fd, state, strlen(state), MSG_DONTWAIT, (struct sockaddr *)&address,
                         (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length)) < 0)
        log_warning("cannot notify systemd at %s (%s)", path, strerror(errno));
    if (fd >= 0)
        close(fd);
}

void parent_report_ready(int fd, const char *name, const char *socket_path, const char *fabric,
                         const char *metrics)
{
    json_t *facts = json_pack("{si,ss,ss,ss?,ss?}", "pid", getpid(), "name", name, "socket",
                              socket_path, "fabric", fabric, "metrics", metrics);
    char *line = json_dumps(facts, JSON_COMPACT);
    if (!line || dprintf(fd, "%s\n", line) < 0)
        log_warning("cannot write to --ready-fd %d (%s)", fd, strerror(errno));
    free(line);
    json_decref(facts);
    /* A standard descriptor stays taken, or stray output would go to whatever gets its number. */
    int nothing = fd <= STDERR_FILENO ? open("/dev/null", O_RDWR | O_CLOEXEC) : -1;
    if (nothing >= 0)
        dup2(nothing, fd);
    close(nothing >= 0 ? nothing : fd);
}
