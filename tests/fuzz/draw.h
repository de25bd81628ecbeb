/* tests/fuzz/draw.h: a fuzzer's input, read as a series of choices. */
#pragma once
#include <stdbool.h>

#include "tests/fuzz/fuzz.h"

struct input {
    const uint8_t *next;
    size_t bytes;
};

/** Returns what was left of the input before. */
struct input draw_from(const uint8_t *data, size_t size);
bool can_draw(void);

/** The next bytes of the input, as a number; zeroes once it has run out. */
uint64_t draw(size_t bytes);

/** Mostly a small number or a value at some edge, and sometimes any. */
uint64_t draw_value(void);

/** Overwrite an aligned word of 2, 4 or 8 bytes somewhere in this memory. */
void scribble(void *memory, size_t bytes);
