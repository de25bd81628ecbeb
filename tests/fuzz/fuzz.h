/* tests/fuzz/fuzz.h: what libFuzzer calls, and what the targets share. Beyond not crashing, each
 * target requires that whatever its parser accepts keeps that parser's promises. */
#pragma once
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define require(condition)                                                                         \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : (fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition), abort()))

/** An aligned copy with nothing after it, so that the sanitizer sees any read past its end. */
static inline void *exact_copy(const void *data, size_t size)
{
    return memcpy(malloc(size), data, size);
}

#define is_terminated(array) (memchr(array, '\0', sizeof(array)) != NULL)
