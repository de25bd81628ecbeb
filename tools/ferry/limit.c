/* limit.c: bare memory and bare TCP. Every socket call has a time limit, so neither end of a
 * measurement can hold the other for long. */
#include "tools/ferry/limit.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#include "tools/ferry/cli.h"

#define SPINS_BEFORE_YIELD 20000 /* only when the two threads share a core */
#define TRIPS_BETWEEN_CLOCKS 64
#define TURN_OVER UINT64_MAX

static uint64_t await_change(_Atomic uint64_t *turn, uint64_t known)
{
    uint64_t now;
    for (unsigned spins = 1; (now = atomic_load_explicit(turn, memory_order_acquire)) == known;
         spins++)
        if (spins % SPINS_BEFORE_YIELD == 0)
            sched_yield();
    return now;
}

static void *return_turns(void *turn)
{
    for (uint64_t known = 0; await_change(turn, known) != TURN_OVER;)
        atomic_store_explicit((_Atomic uint64_t *)turn, known += 2, memory_order_release);
    return NULL;
}

/* Left to itself, the scheduler may keep both on one core, and time its own switches. */
static void keep_apart(pthread_t partner, const cpu_set_t *allowed)
{
    int own_core = sched_getcpu();
    if (own_core < 0 || CPU_COUNT(allowed) < 2)
        return;
    cpu_set_t own, others = *allowed;
    CPU_ZERO(&own);
    CPU_SET(own_core, &own);
    CPU_CLR(own_core, &others);
    pthread_setaffinity_np(partner, sizeof others, &others);
    sched_setaffinity(0, sizeof own, &own);
}

double limit_cache_line(double seconds)
{
    _Alignas(128) _Atomic uint64_t turn[16] = {0};
    pthread_t partner;
    if ((errno = pthread_create(&partner, NULL, return_turns, turn)))
        return -fail("cannot start a thread: %m");
    cpu_set_t allowed = {0};
    sched_getaffinity(0, sizeof allowed, &allowed);
    keep_apart(partner, &allowed);
    uint64_t trips = 0;
    double began = seconds_now(), took;
    do {
        for (int i = 0; i < TRIPS_BETWEEN_CLOCKS; i++, trips++) {
            atomic_store_explicit(turn, 2 * trips + 1, memory_order_release);
            await_change(turn, 2 * trips + 1);
        }
    } while ((took = seconds_now() - began) < seconds);
    atomic_store(turn, TURN_OVER);
    pthread_join(partner, NULL);
    sched_setaffinity(0, sizeof allowed, &allowed);
    return took / (double)trips;
}

double limit_memcpy(char *to, const char *from, size_t bytes, double seconds)
{
    uint64_t copies = 0;
    double began = seconds_now(), took;
    do {
        memcpy(to, from, bytes);
        copies++;
    } while ((took = seconds_now() - began) < seconds);
    return took / (double)copies;
}

static void prepare(int fd)
{
    struct timeval patience = {.tv_sec = (time_t)ANSWER_SECONDS};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

/* A socket that listens on `host` if `port` is 0, and otherwise is connected to it. */
static int open_socket(const char *host, int port)
{
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM};
    if (getaddrinfo(host, service, &hints, &found) != 0) {
        errno = EHOSTUNREACH;
        return -1;
    }
    int fd = -1, cause = 0;
    for (const struct addrinfo *each = found; each && fd < 0; each = each->ai_next) {
        fd = socket(each->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
        prepare(fd);
        if (port ? connect(fd, each->ai_addr, each->ai_addrlen)
                 : bind(fd, each->ai_addr, each->ai_addrlen) || listen(fd, 1)) {
            cause = errno;
            close(fd);
            fd = -1;
        }
    }
    freeaddrinfo(found);
    errno = cause;
    return fd;
}

int limit_listen(const char *host, int *port)
{
    struct sockaddr_in6 bound = {0}; /* IPv4 has its port in the same place */
    socklen_t length = sizeof bound;
    int fd = open_socket(host, 0);
    if (fd >= 0 && getsockname(fd, (struct sockaddr *)&bound, &length) == 0)
        *port = ntohs(bound.sin6_port);
    return fd;
}

static bool transfer(int fd, char *buffer, size_t bytes, bool sends)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t moved = sends ? send(fd, buffer + done, bytes - done, MSG_NOSIGNAL)
                              : recv(fd, buffer + done, bytes - done, 0);
        if (moved <= 0)
            return false;
        done += (size_t)moved;
    }
    return true;
}

void limit_serve(int listener, size_t bytes, bool echoes)
{
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    close(listener);
    if (fd < 0)
        return;
    prepare(fd);
    /* The greeting starts the other side's clock, once the buffer has its pages. */
    char *buffer = memset(must(malloc(bytes)), 1, bytes);
    for (bool lives = transfer(fd, buffer, 1, true); lives;)
        lives =
            transfer(fd, buffer, bytes, false) && (!echoes || transfer(fd, buffer, bytes, true));
    close(fd);
    free(buffer);
}

double limit_tcp(const char *host, int port, char *buffer, size_t bytes, bool echoes,
                 double seconds)
{
    int fd = open_socket(host, port);
    bool lives = fd >= 0 && transfer(fd, buffer, 1, false);
    uint64_t messages = 0;
    double began = seconds_now();
    for (; lives && (!messages || seconds_now() - began < seconds); messages++)
        lives =
            transfer(fd, buffer, bytes, true) && (!echoes || transfer(fd, buffer, bytes, false));
    /* The other side closes when it has read everything. */
    lives = lives && shutdown(fd, SHUT_WR) == 0 && recv(fd, buffer, 1, 0) == 0;
    double each = lives ? (seconds_now() - began) / (double)messages
                        : -fail("plain TCP to port %d of %s failed: %m; if a firewall is in the "
                                "way, pass --no-limit",
                                port, host);
    if (fd >= 0)
        close(fd);
    return each;
}

double limit_line_rate(const char *nics)
{
    double gigabits = 0;
    while (*nics) {
        char path[512], line[64];
        int length = (int)strcspn(nics, ",");
        snprintf(path, sizeof path, "/sys/class/infiniband/%.*s/ports/1/rate", length, nics);
        FILE *file = fopen(path, "re");
        if (file && fgets(line, sizeof line, file))
            gigabits += strtod(line, NULL);
        if (file)
            fclose(file);
        nics += length + (nics[length] == ',');
    }
    return gigabits * 1e9 / 8;
}
