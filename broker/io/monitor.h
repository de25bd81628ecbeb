/* broker/io/monitor.h: the parts of a report that the core does not know, and the HTTP pages.
 *
 * Nothing is sampled in the background, since idle means asleep: a rate is the change since an
 * earlier report. docs/stats.md describes every field and metric. */
#pragma once
#include "broker/io/tenant.h"

struct monitor {
    const struct premises *premises;
    struct tenant *tenants;
    int64_t started_at;
    struct json_t *labelled_peers; /* the names that metrics have used, as an object's keys */
    bool is_draining, has_failed_reload;
};

void monitor_start(struct monitor *monitor, const struct premises *premises,
                   struct tenant *tenants);
void monitor_stop(struct monitor *monitor);

void monitor_describe(struct monitor *monitor, struct tenant *tenant, struct json_t *report);

/** /metrics and /healthz, for http_create(). */
int monitor_serve(void *context, const char *path, FILE *body);
