/* broker/io/metrics.h: reports in Prometheus's text format.
 *
 * No client can add a series. Channels are labelled by the configured patterns that they match,
 * never by their names, and peers past the first METRICS_PEERS_MAX share one label. */
#pragma once
#include <stdio.h>

#define METRICS_PEERS_MAX 256

struct json_t;

/** `reports` is an array, with one for each namespace. `patterns` are globs, with commas between.
 * `labelled_peers` is an object that the caller keeps from one call to the next. */
void metrics_write(FILE *output, struct json_t *reports, const char *patterns,
                   struct json_t *labelled_peers);
