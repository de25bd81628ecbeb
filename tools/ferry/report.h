/* report.h: a broker's stats as JSON. A member that is missing reads as 0 or "", so that this
 * program can show a peer that is older or newer than itself. */
#pragma once

#include <jansson.h>

#include "tools/ferry/cli.h"

/** The report of `broker`, or of the client's own if that is NULL. NULL on failure, with the cause
 * in report_error(). */
json_t *report_fetch(ferry_client *client, const char *broker, double seconds);
const char *report_error(void);

/** Members, by a path such as "fabric.provider". */
json_t *member(const json_t *object, const char *path);
double number_of(const json_t *object, const char *path);
const char *text_of(const json_t *object, const char *path);

/** The NICs of a fabric or a peer, with commas between them; "" if TCP's routing picks them. */
const char *nics_of(const json_t *object, char *buffer, size_t capacity);

/** The items of `list`, heaviest first and then by name. `weight` may be NULL. Free the array. */
const json_t **report_sort(const json_t *list, double (*weight)(const json_t *item));

/** The entry of peers[] with this name or address, or NULL. */
json_t *report_peer(const json_t *report, const char *broker);

/** "NAME at ADDRESS, by PROVIDER on NICS", or the own broker's name. It is escaped; free it. */
char *report_route(const json_t *report, const char *broker);

/** Print JSON in ASCII, which no name can turn into a terminal's command. */
void print_json(const json_t *document, size_t indent);
