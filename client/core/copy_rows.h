/* client/core/copy_rows.h: the innermost loops of host copies. No pointer needs to be aligned. */
#pragma once
#include "tensorferry.h"

/** memcpy() that bypasses the cache. Call copy_stream_fence() before publishing the bytes. */
void copy_stream(void *to, const void *from, size_t bytes);
void copy_stream_fence(void);

/** `count` items of `item_bytes` each, a step apart on either side. */
void copy_items(char *to, int64_t to_step, const char *from, int64_t from_step, size_t count,
                size_t item_bytes);

/** The same between two of float32, float16 and bfloat16, rounding to nearest, ties to even. */
void copy_converted(char *to, int64_t to_step, ferry_dtype to_dtype, const char *from,
                    int64_t from_step, ferry_dtype from_dtype, size_t count);
