/* broker/io/log.c: see log.h. One mutex guards the budgets and the list of fallbacks. */
#include "broker/io/log.h"

#include <jansson.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define TEXT_MAX 900 /* escaped, a line still fits into one atomic write to a pipe */
#define KINDS_MAX 256
#define FALLBACKS_MAX 32
#define LINE_COST_NS (INT64_C(1000000000) / LOG_PER_SECOND)

struct budget {
    const char *format;
    int64_t repaid_at; /* when the whole burst is available again */
    uint64_t dropped;
};

struct fallback {
    const char *name;
    char reason[TEXT_MAX];
};

static _Atomic enum log_level threshold = LOG_INFO;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct budget budgets[KINDS_MAX];
static struct fallback fallbacks[FALLBACKS_MAX];
static size_t fallback_count;

void log_set_level(enum log_level level)
{
    threshold = level;
}

static struct budget *budget_of(const char *format)
{
    size_t index = 0;
    while (index < KINDS_MAX - 1 && budgets[index].format && budgets[index].format != format)
        index++;
    budgets[index].format = format;
    return &budgets[index];
}

static bool budget_spend(struct budget *budget)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    int64_t now = time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
    if (budget->repaid_at < now)
        budget->repaid_at = now;
    if (budget->repaid_at - now > (LOG_BURST - 1) * LINE_COST_NS)
        return false;
    budget->repaid_at += LINE_COST_NS;
    return true;
}

/* The journal stamps lines itself, and takes their priority from a prefix. */
static size_t write_prefix(char *line, size_t capacity, enum log_level level)
{
    static const char *const names[] = {"error", "warning", "info", "debug"};
    static const int priorities[] = {3, 4, 6, 7};
    if (getenv("JOURNAL_STREAM") && getenv("NOTIFY_SOCKET"))
        return (size_t)snprintf(line, capacity, "<%d>", priorities[level]);
    struct timespec now;
    struct tm utc;
    clock_gettime(CLOCK_REALTIME, &now);
    size_t used = strftime(line, capacity, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    return used + (size_t)snprintf(line + used, capacity - used,
                                   ".%03ldZ ferryd %s: ", now.tv_nsec / 1000000, names[level]);
}

size_t log_escape(char *escaped, const char *text)
{
    const unsigned char *bytes = (const unsigned char *)text;
    size_t used = 0;
    for (size_t i = 0; bytes[i]; i++) {
        /* Terminals also obey U+0080 to U+009F, which UTF-8 spells as C2 80 to C2 9F. */
        bool starts_c1 = bytes[i] == 0xc2 && (bytes[i + 1] & 0xe0) == 0x80;
        bool ends_c1 = i && bytes[i - 1] == 0xc2 && (bytes[i] & 0xe0) == 0x80;
        if (bytes[i] < ' ' || bytes[i] == 0x7f || starts_c1 || ends_c1)
            used += (size_t)snprintf(escaped + used, 5, "\\x%02x", bytes[i]);
        else
            escaped[used++] = text[i];
    }
    escaped[used] = 0;
    return used;
}

/* A reader that has stalled must not stall the broker, so a full pipe costs the line. */
static bool emit(enum log_level level, const char *text, uint64_t dropped)
{
    char line[LOG_ESCAPED_BYTES(TEXT_MAX) + 128];
    size_t used = write_prefix(line, sizeof line, level);
    used += log_escape(line + used, text);
    if (dropped)
        used += (size_t)snprintf(line + used, sizeof line - used, " (%lu such lines were dropped)",
                                 dropped);
    line[used++] = '\n';
    struct pollfd output = {.fd = STDERR_FILENO, .events = POLLOUT};
    return poll(&output, 1, 0) == 1 && write(STDERR_FILENO, line, used) > 0;
}

void log_write(enum log_level level, const char *format, ...)
{
    if (level > threshold)
        return;
    char text[TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    pthread_mutex_lock(&lock);
    struct budget *budget = budget_of(format);
    bool may_pass = threshold == LOG_DEBUG || budget_spend(budget);
    budget->dropped = may_pass && emit(level, text, budget->dropped) ? 0 : budget->dropped + 1;
    pthread_mutex_unlock(&lock);
}

void log_fallback(const char *name, const char *format, ...)
{
    pthread_mutex_lock(&lock);
    size_t index = 0;
    while (index < fallback_count && strcmp(fallbacks[index].name, name) != 0)
        index++;
    if (index == fallback_count && index < FALLBACKS_MAX) {
        struct fallback *fallback = &fallbacks[fallback_count++];
        fallback->name = name;
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(fallback->reason, sizeof fallback->reason, format, arguments);
        va_end(arguments);
        if (threshold >= LOG_WARNING)
            emit(LOG_WARNING, fallback->reason, 0);
    }
    pthread_mutex_unlock(&lock);
}

json_t *log_fallbacks(void)
{
    json_t *list = json_array();
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < fallback_count; i++)
        json_array_append_new(
            list, json_pack("{ss,ss}", "name", fallbacks[i].name, "reason", fallbacks[i].reason));
    pthread_mutex_unlock(&lock);
    return list;
}
