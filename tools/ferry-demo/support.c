/* support.c: the demo's clock, memory and sockets, none of which may fail. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

#include "tools/ferry-demo/demo.h"

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("demo: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(1);
}

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

char *warm_memory(uint64_t bytes)
{
    char *memory = aligned_alloc(FERRY_ALIGNMENT, (bytes / FERRY_ALIGNMENT + 1) * FERRY_ALIGNMENT);
    if (!memory)
        die("out of memory; try a smaller model");
    return memset(memory, 1, bytes);
}

bool read_all(int fd, void *bytes, uint64_t count)
{
    for (uint64_t done = 0; done < count;) {
        ssize_t got = recv(fd, (char *)bytes + done, count - done, 0);
        if (got == 0 && done == 0)
            return false;
        if (got <= 0)
            die("the other process has gone");
        done += (uint64_t)got;
    }
    return true;
}

void write_all(int fd, const void *bytes, uint64_t count)
{
    for (uint64_t done = 0; done < count;) {
        ssize_t put = send(fd, (const char *)bytes + done, count - done, MSG_NOSIGNAL);
        if (put < 0)
            die("the other process has gone");
        done += (uint64_t)put;
    }
}
