/* broker/io/metrics.h: reports in Prometheus's text format.
 *
 * No client can add a series. Channels are labelled by the configured patterns that they match,
 * never by their names, and peers past the first METRICS_PEERS_MAX share one label. */
#pragma once
#include <stdio.h>

#define METRICS_PEERS_MAX 256

struct json_t;
struct space;

/** A namespace's report, with its channels summed by `patterns`: globs, with commas between. */
struct json_t *metrics_collect(struct space *space, const char *patterns);

/** `reports` is an array of those, with one for each namespace. `labelled_peers` is an object that
 * the caller keeps from one call to the next. */
void metrics_write(FILE *output, struct json_t *reports, struct json_t *labelled_peers);
