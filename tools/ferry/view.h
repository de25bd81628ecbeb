/* view.h: a broker's report as ferry stats and ferry top show it. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#define VIEW_ROWS 20

/** Print it within `width` columns (0: any), with up to `rows` channels, clients and peers each:
 * those that hold or move the most. More are added for as long as all fits into `height` lines. */
void view_print(FILE *out, const json_t *report, int width, size_t rows, size_t height);
