/* client/core/error.h: the sentence behind ferry_last_error(). */
#pragma once

/** Set this thread's sentence, which gives the cause and the fix. The arguments may include
 * ferry_last_error() itself. */
void error_set(const char *format, ...) __attribute__((format(printf, 1, 2), cold));

/** error_set(), with the negative errno `code` as its value. */
#define fail(code, ...) (error_set(__VA_ARGS__), (code))

#define fail_out_of_memory() fail(-ENOMEM, "this process is out of memory")
#define fail_interrupted() fail(-EINTR, "a signal interrupted the wait")
