/* broker/io/log.h: levelled, rate-limited lines on standard error. Any thread may log.
 *
 * A message is always one line: control characters in it are escaped, so it may quote names that
 * came from clients and peers. Each format string has a budget of its own, so a flood of one
 * message hides no other, and the next line that passes says how many were dropped. */
#pragma once
#include "broker/core/core.h"

#define LOG_BURST 20     /* lines of one kind that pass at once */
#define LOG_PER_SECOND 2 /* and from then on */

void log_set_level(enum log_level level);

/** `format` must be a literal: its address names the kind of message. */
void log_write(enum log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define log_error(...) log_write(LOG_ERROR, __VA_ARGS__)
#define log_warning(...) log_write(LOG_WARNING, __VA_ARGS__)
#define log_info(...) log_write(LOG_INFO, __VA_ARGS__)
#define log_debug(...) log_write(LOG_DEBUG, __VA_ARGS__)

/** Warn that something runs in a slower way than it could, and list it under `fallbacks` in the
 * stats from now on. `name` is a literal such as "epoll"; only its first use counts. */
void log_fallback(const char *name, const char *format, ...) __attribute__((format(printf, 2, 3)));

/** The fallbacks so far, as an array of {name, reason} that the caller owns. */
struct json_t *log_fallbacks(void);

/** Copy `text` with its control characters escaped, and return the length of the copy. */
size_t log_escape(char *escaped, const char *text);
#define LOG_ESCAPED_BYTES(length) (4 * (length) + 1)
