/* text.c: every name that ferry shows passes through text_escape(), so none can drive a terminal.
 */
#include "tools/ferry/text.h"

#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <wchar.h>
#include <wctype.h>

#include "tools/ferry/cli.h"

static struct figure three_digits(double value, const char *unit)
{
    struct figure figure;
    int decimals = value < 9.995 ? 2 : value < 99.95;
    snprintf(figure.text, sizeof figure.text, "%.*f%s", decimals, value, unit);
    return figure;
}

static struct figure scaled(double value, double step, const char *const units[5])
{
    int power = 0;
    for (; value >= 999.5 && power < 4; power++)
        value /= step;
    if (power > 0 || value != (double)(int)value)
        return three_digits(value, units[power]);
    struct figure figure;
    snprintf(figure.text, sizeof figure.text, "%d%s", (int)value, units[0]);
    return figure;
}

struct figure figure_bytes(double bytes)
{
    return scaled(bytes, 1024, (const char *[]){" B", " KiB", " MiB", " GiB", " TiB"});
}

struct figure figure_rate(double bytes_a_second)
{
    return scaled(bytes_a_second, 1000,
                  (const char *[]){" B/s", " kB/s", " MB/s", " GB/s", " TB/s"});
}

struct figure figure_count(double count)
{
    if (count >= 1e5 || count != (double)(int)count)
        return scaled(count, 1000, (const char *[]){"", "k", "M", "G", "T"});
    struct figure figure;
    snprintf(figure.text, sizeof figure.text, "%d", (int)count);
    return figure;
}

struct figure figure_time(double seconds)
{
    static const struct {
        double seconds;
        const char *name;
    } units[] = {{86400, " days"}, {3600, " h"},  {60, " min"},
                 {1, " s"},        {1e-3, " ms"}, {1e-6, " us"}};
    for (size_t i = 0; i < COUNT_OF(units); i++)
        if (seconds >= units[i].seconds * 0.9995)
            return three_digits(seconds / units[i].seconds, units[i].name);
    return three_digits(seconds * 1e9, " ns");
}

/* The bytes of the next character, and its columns: -1 if it is not safe to show. */
static size_t next_character(const char *text, int *columns)
{
    wchar_t character;
    mbstate_t state = {0};
    size_t bytes = mbrtowc(&character, text, strnlen(text, MB_CUR_MAX), &state);
    *columns = -1;
    if (bytes == 0 || bytes > MB_CUR_MAX)
        return 1;
    bool reorders_text = (character >= 0x202a && character <= 0x202e) ||
                         (character >= 0x2066 && character <= 0x2069);
    if (iswprint((wint_t)character) && !reorders_text)
        *columns = wcwidth(character);
    return bytes;
}

char *text_escape(const char *text)
{
    char *escaped = must(malloc(4 * strlen(text) + 1)), *end = escaped;
    while (*text) {
        int columns;
        for (size_t bytes = next_character(text, &columns); bytes > 0; bytes--, text++)
            if (columns < 0)
                end += snprintf(end, 5, "\\x%02x", (unsigned char)*text);
            else
                *end++ = *text;
    }
    *end = '\0';
    return escaped;
}

/* Moves past as many characters as fit in `width`, and returns their columns. */
static int advance(const char **text, int width)
{
    int taken = 0;
    while (**text) {
        int columns;
        size_t bytes = next_character(*text, &columns);
        if (taken + columns > width)
            break;
        taken += columns;
        *text += bytes;
    }
    return taken;
}

int text_width(const char *escaped)
{
    return advance(&escaped, INT32_MAX - 2);
}

int text_print_within(FILE *out, const char *escaped, int width)
{
    int whole = text_width(escaped);
    if (whole <= width) {
        fputs(escaped, out);
        return whole;
    }
    /* Names tend to differ at their ends: layers.31.bias, rollouts-7. */
    const char *head_end = escaped, *tail = escaped;
    int head = advance(&head_end, (width - 1) / 2), room = width - head - 2;
    int skipped = advance(&tail, whole - room);
    if (whole - skipped > room)
        skipped += advance(&tail, 2);
    fprintf(out, "%.*s..%s", (int)(head_end - escaped), escaped, tail);
    return head + 2 + whole - skipped;
}

void text_print_wrapped(FILE *out, const char *escaped, int at, int indent, int width)
{
    for (bool starts_line = true; *escaped;) {
        int word = (int)strcspn(escaped, " \n");
        if (!starts_line && at + 1 + word > width)
            at = fprintf(out, "\n%*s", indent, "") - 1;
        else if (!starts_line)
            at += fprintf(out, " ");
        at += fprintf(out, "%.*s", word, escaped);
        escaped += word;
        starts_line = *escaped == '\n';
        if (starts_line)
            at = fprintf(out, "\n\n%*s", indent, "") - 2;
        escaped += *escaped != '\0';
    }
    fputc('\n', out);
}

int terminal_columns(FILE *stream)
{
    struct winsize size;
    if (ioctl(fileno(stream), TIOCGWINSZ, &size) < 0)
        return 0;
    return size.ws_col ? size.ws_col : 80;
}
