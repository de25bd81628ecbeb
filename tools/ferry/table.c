/* table.c: a table owns its cells, which are escaped as they come in. */
#include "tools/ferry/table.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "tools/ferry/cli.h"
#include "tools/ferry/text.h"

#define GAP 2
#define SQUEEZED_WIDTH_MIN 6

struct table table_start(const char *alignment, const char *const *titles)
{
    struct table table = {.alignment = alignment};
    for (size_t i = 0; alignment[i]; i++)
        table_add(&table, "%s", titles[i]);
    return table;
}

void table_add(struct table *table, const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&text, format, arguments) < 0)
        text = NULL;
    va_end(arguments);
    if (table->count == table->capacity) {
        table->capacity = 2 * table->capacity + 64;
        table->cells = must(reallocarray(table->cells, table->capacity, sizeof *table->cells));
    }
    table->cells[table->count++] = text_escape(must(text));
    free(text);
}

static void squeeze(const char *alignment, int *widths, int width)
{
    int total = -GAP;
    for (size_t i = 0; alignment[i]; i++)
        total += widths[i] + GAP;
    for (; total > width; total--) {
        int *widest = NULL;
        for (size_t i = 0; alignment[i]; i++)
            if (alignment[i] == 'l' && (!widest || widths[i] > *widest))
                widest = &widths[i];
        if (!widest || *widest <= SQUEEZED_WIDTH_MIN)
            return;
        --*widest;
    }
}

void table_finish(struct table *table, FILE *out, int width)
{
    size_t columns = strlen(table->alignment);
    int widths[TABLE_COLUMNS_MAX] = {0};
    for (size_t i = 0; i < table->count; i++) {
        int needed = text_width(table->cells[i]);
        if (needed > widths[i % columns])
            widths[i % columns] = needed;
    }
    if (width)
        squeeze(table->alignment, widths, width);

    int owed = 0; /* spaces are printed only once something follows them */
    for (size_t i = 0; i < table->count; i++) {
        size_t column = i % columns;
        char *cell = table->cells[i];
        int room = widths[column];
        if (table->alignment[column] == 'r') {
            owed += room - text_width(cell);
            room = text_width(cell);
        }
        if (*cell) {
            fprintf(out, "%*s", owed, "");
            owed = -text_print_within(out, cell, room);
        }
        owed += room + GAP;
        if (column == columns - 1) {
            fputc('\n', out);
            owed = 0;
        }
        free(cell);
    }
    free(table->cells);
}
