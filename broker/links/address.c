/* broker/links/address.c: see address.h.
 *
 * DNS and shared file systems can block for minutes, so each lookup has a short-lived thread. It
 * shares nothing with the conductor but a socket, which is how a lookup can be abandoned. */
#include "broker/links/address.h"

#include <errno.h>
#include <ifaddrs.h>
#include <limits.h>
#include <netdb.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "broker/links/links.h"

#define HOST_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_:%"
#define LOOKUPS_MAX 256 /* one that hangs keeps its thread, however often it is abandoned */

static atomic_uint lookup_count;

struct lookup {
    int answer;
    char target[ADDRESS_TEXT_MAX], folder[PATH_MAX];
};

int host_port_parse(const char *text, struct host_port *parsed, struct reason *reason)
{
    bool has_brackets = text[0] == '[';
    const char *host = text + has_brackets, *colon = strchr(text, ':');
    size_t length = strspn(host, HOST_CHARACTERS);
    if (!has_brackets && colon && !strchr(colon + 1, ':') && colon < host + length)
        length = (size_t)(colon - host);
    const char *rest = host + length;
    bool is_valid = length < sizeof parsed->host && *text && (!has_brackets || *rest++ == ']');
    parsed->port = -1;
    if (is_valid && *rest == ':') {
        size_t digits = strspn(++rest, "0123456789");
        parsed->port = digits && digits <= 5 ? (int)strtol(rest, NULL, 10) : INT_MAX;
        rest += digits;
    }
    if (!is_valid || *rest || parsed->port > UINT16_MAX)
        return explain(reason, -EINVAL,
                       "'%s' is not an address; write HOST:PORT or [IPV6]:PORT, with a port up to "
                       "65535",
                       text);
    memcpy(parsed->host, host, length);
    parsed->host[length] = '\0';
    return 0;
}

void host_port_format(const char *host, int port, char text[ADDRESS_TEXT_MAX])
{
    snprintf(text, ADDRESS_TEXT_MAX, strchr(host, ':') ? "[%.247s]:%hu" : "%.247s:%hu", host,
             (unsigned short)port);
}

void ip_format(const union ip_address *address, int port, char text[ADDRESS_TEXT_MAX])
{
    char host[64] = "?";
    getnameinfo(&address->any, ip_size(address), host, sizeof host, NULL, 0, NI_NUMERICHOST);
    host_port_format(host, port, text);
}

static void unmap(union ip_address *address)
{
    if (!ip_is_v6(address) || !IN6_IS_ADDR_V4MAPPED(&address->v6.sin6_addr))
        return;
    union ip_address plain = {.v4 = {.sin_family = AF_INET, .sin_port = address->v6.sin6_port}};
    memcpy(&plain.v4.sin_addr, &address->v6.sin6_addr.s6_addr[12], 4);
    *address = plain;
}

int socket_ends(int fd, union ip_address *local, union ip_address *remote)
{
    socklen_t local_size = sizeof *local, remote_size = sizeof *remote;
    if (getsockname(fd, &local->any, &local_size) < 0 ||
        getpeername(fd, &remote->any, &remote_size) < 0)
        return -errno;
    unmap(local);
    unmap(remote);
    return 0;
}

static bool is_same_host(const union ip_address *one, const union ip_address *other)
{
    return one->any.sa_family == other->any.sa_family &&
           (ip_is_v6(one) ? IN6_ARE_ADDR_EQUAL(&one->v6.sin6_addr, &other->v6.sin6_addr)
                          : one->v4.sin_addr.s_addr == other->v4.sin_addr.s_addr);
}

void interface_of(const union ip_address *address, char name[IF_NAMESIZE])
{
    struct ifaddrs *list;
    snprintf(name, IF_NAMESIZE, "any");
    if (getifaddrs(&list) < 0)
        return;
    for (const struct ifaddrs *entry = list; entry; entry = entry->ifa_next)
        if (entry->ifa_addr && is_same_host(address, (const void *)entry->ifa_addr))
            snprintf(name, IF_NAMESIZE, "%s", entry->ifa_name);
    freeifaddrs(list);
}

static void resolve(const char *text, int flags, struct resolved *resolved)
{
    *resolved = (struct resolved){0};
    struct host_port parsed;
    if (host_port_parse(text, &parsed, &resolved->failure) < 0)
        return;
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = flags}, *list;
    int rc = getaddrinfo(*parsed.host ? parsed.host : "0.0.0.0", NULL, &hints, &list);
    if (rc) {
        explain(&resolved->failure, 0, "cannot resolve %s: %s", parsed.host, gai_strerror(rc));
        return;
    }
    for (struct addrinfo *each = list; each && resolved->count < RESOLVED_MAX;
         each = each->ai_next) {
        union ip_address address = {0};
        memcpy(&address, each->ai_addr, each->ai_addrlen);
        resolved->addresses[resolved->count++] =
            ip_with_port(address, parsed.port < 0 ? LINKS_DEFAULT_PORT : (uint16_t)parsed.port);
    }
    freeaddrinfo(list);
}

void resolve_now(const char *text, struct resolved *resolved)
{
    resolve(text, 0, resolved);
}

static int read_rendezvous(const char *folder, const char *name, char address[ADDRESS_TEXT_MAX])
{
    char path[PATH_MAX + ADDRESS_TEXT_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return -errno;
    int rc = fscanf(file, " %255s", address) == 1 ? 0 : -ENODATA;
    fclose(file);
    return rc;
}

static void answer(int fd, const struct resolved *resolved)
{
    send(fd, resolved, sizeof *resolved, MSG_NOSIGNAL);
    close(fd);
}

static void *look_up(void *context)
{
    struct lookup *lookup = context;
    struct resolved resolved = {0};
    char listed[ADDRESS_TEXT_MAX];
    int rc = *lookup->folder ? read_rendezvous(lookup->folder, lookup->target, listed) : 0;
    if (rc < 0)
        explain(&resolved.failure, 0, "it has not left its address in %s (%s)", lookup->folder,
                strerror(-rc));
    else
        resolve(*lookup->folder ? listed : lookup->target, 0, &resolved);
    int fd = lookup->answer;
    free(lookup);
    answer(fd, &resolved);
    lookup_count--;
    return NULL;
}

static int start_thread(int fd, const char *target, const char *folder)
{
    struct lookup *lookup = malloc(sizeof *lookup);
    if (!lookup)
        return -ENOMEM;
    lookup->answer = fd;
    snprintf(lookup->target, sizeof lookup->target, "%s", target);
    snprintf(lookup->folder, sizeof lookup->folder, "%s", folder ? folder : "");
    pthread_t thread;
    lookup_count++;
    int error = pthread_create(&thread, NULL, look_up, lookup);
    if (error)
        free(lookup);
    else
        pthread_detach(thread);
    lookup_count -= error != 0;
    return -error;
}

int resolve_start(const char *target, const char *folder)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return -errno;
    struct resolved at_once = {0};
    if (!folder)
        resolve(target, AI_NUMERICHOST, &at_once);
    if (at_once.count || lookup_count >= LOOKUPS_MAX) {
        explain(&at_once.failure, 0,
                "%d earlier lookups have not ended; check DNS and "
                "fabric.rendezvous",
                LOOKUPS_MAX);
        answer(ends[1], &at_once);
        return ends[0];
    }
    int rc = start_thread(ends[1], target, folder);
    if (rc == 0)
        return ends[0];
    close(ends[0]);
    close(ends[1]);
    return rc;
}

bool rendezvous_allows(const char *name)
{
    return name[0] && name[0] != '.' && !strpbrk(name, "/:");
}

int rendezvous_publish(const char *folder, const char *name, const char *address,
                       struct reason *reason)
{
    if (!rendezvous_allows(name))
        return explain(reason, -EINVAL,
                       "with fabric.rendezvous, broker.name names a file: it cannot hold / or :, "
                       "or begin with a dot");
    char path[PATH_MAX], draft[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    snprintf(draft, sizeof draft, "%s/.XXXXXX", folder);
    mkdir(folder, 0777);
    int fd = mkstemp(draft);
    bool is_written = fd >= 0 && fchmod(fd, 0644) == 0 && dprintf(fd, "%s\n", address) > 0;
    if (fd >= 0 && close(fd) == 0 && is_written && rename(draft, path) == 0)
        return 0;
    int rc = explain(reason, -errno, "cannot write %s: %m; correct fabric.rendezvous", path);
    if (fd >= 0)
        unlink(draft);
    return rc;
}

void rendezvous_withdraw(const char *folder, const char *name, const char *address)
{
    char path[PATH_MAX], listed[ADDRESS_TEXT_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    if (read_rendezvous(folder, name, listed) == 0 && strcmp(listed, address) == 0)
        unlink(path);
}
