/* client/core/error.h: the sentence behind ferry_last_error(). */
#pragma once

#include "tensorferry.h"

/* NOLINTNEXTLINE(readability-redundant-declaration): it adds what portable C cannot say */
void ferry_set_error(const char *format, ...) __attribute__((format(printf, 1, 2), cold));

/** ferry_set_error(), with the negative errno `code` as its value. */
#define fail(code, ...) (ferry_set_error(__VA_ARGS__), (code))

#define fail_out_of_memory() fail(-ENOMEM, "this process is out of memory")
#define fail_interrupted() fail(-EINTR, "a signal interrupted the wait")
