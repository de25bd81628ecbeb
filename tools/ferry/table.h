/* table.h: rows of text in aligned columns, squeezed to the width of a terminal. */
#pragma once

#include <stddef.h>
#include <stdio.h>

#define TABLE_COLUMNS_MAX 12

struct table {
    const char *alignment; /* 'l' or 'r' for each column; only 'l' columns are squeezed */
    char **cells;
    size_t count, capacity;
};

/** Begin a table with one title for each letter of `alignment`. */
struct table table_start(const char *alignment, const char *const *titles);

/** Append a cell, row by row. Its text is escaped. */
void table_add(struct table *table, const char *format, ...) __attribute__((format(printf, 2, 3)));

/** Print the table within `width` columns, or at its full width if that is 0, and free it. */
void table_finish(struct table *table, FILE *out, int width);
