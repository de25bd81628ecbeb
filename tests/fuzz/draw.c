/* tests/fuzz/draw.c: see draw.h. */
#include "tests/fuzz/draw.h"

static struct input undrawn;

struct input draw_from(const uint8_t *data, size_t size)
{
    struct input rest = undrawn;
    undrawn = (struct input){data, size};
    return rest;
}

bool can_draw(void)
{
    return undrawn.bytes > 0;
}

uint64_t draw(size_t bytes)
{
    uint64_t value = 0;
    for (size_t i = 0; i < bytes && can_draw(); i++, undrawn.bytes--)
        value |= (uint64_t)*undrawn.next++ << 8 * i;
    return value;
}

uint64_t draw_value(void)
{
    uint64_t choice = draw(1);
    if (choice < 64)
        return choice;
    if (choice < 192)
        return (UINT64_C(1) << choice % 64) - (choice >= 128);
    return choice < 224 ? -(choice % 32) : draw(choice % 8 + 1);
}

void scribble(void *memory, size_t bytes)
{
    uint64_t place = draw(2), value = draw_value();
    size_t width = (size_t)2 << place % 3;
    if (bytes >= width)
        memcpy((char *)memory + place / 3 % (bytes / width) * width, &value, width);
}
