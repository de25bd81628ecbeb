/* client/params/failure.h: failing as the public API does, of which this folder is a plain user. */
#pragma once
#include <errno.h>
#include <stdio.h>

#include "tensorferry.h"

/** Set ferry_last_error(), with the negative errno `code` as the value. The printf() is never
 * called: it has the compiler check the format. */
#define fail(code, ...) (0 ? (void)printf(__VA_ARGS__) : ferry_set_error(__VA_ARGS__), (code))

#define fail_out_of_memory() fail(-ENOMEM, "this process is out of memory")
