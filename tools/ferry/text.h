/* text.h: numbers and other people's text, made fit for a terminal. */
#pragma once

#include <stdint.h>
#include <stdio.h>

/* Returned by value, so that a call can stand among printf's arguments. */
struct figure {
    char text[32];
};

struct figure figure_bytes(double bytes);         /* 1.50 GiB */
struct figure figure_rate(double bytes_a_second); /* 3.10 GB/s */
struct figure figure_count(double count);         /* 9999, 12.3k */
struct figure figure_time(double seconds);        /* 250 us, 3.5 h */

/** A copy in which control characters and broken UTF-8 are spelled \xNN. The caller frees it. */
char *text_escape(const char *text);

/** The columns that escaped text takes. */
int text_width(const char *escaped);

/** Print escaped text in at most `width` columns, giving up its middle. Returns how many it took.
 */
int text_print_within(FILE *out, const char *escaped, int width);

/** Print words from column `at` on, breaking lines before `width` and indenting the new ones. */
void text_print_wrapped(FILE *out, const char *escaped, int at, int indent, int width);

/** The terminal's width, or 0 if `stream` is not a terminal. */
int terminal_columns(FILE *stream);
