/* view.h: a broker's report as ferry stats and ferry top show it. */
#pragma once

#include <jansson.h>
#include <stdio.h>

/** Print it within `width` columns (0: any), with at most `rows` channels, clients and peers each:
 * those that hold or move the most. */
void view_print(FILE *out, const json_t *report, int width, size_t rows);
