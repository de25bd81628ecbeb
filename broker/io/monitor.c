/* broker/io/monitor.c: see monitor.h. */
#include "broker/io/monitor.h"

#include <dirent.h>
#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>
#include <utlist.h>

#include "broker/io/log.h"
#include "broker/io/loop.h"
#include "broker/io/metrics.h"
#include "broker/links/links.h"

#define SAMPLE_AGE_NS INT64_C(1000000000)

static const struct rate {
    const char *list, *counter, *name;
} rates[] = {
    {"channels", "messages_total", "messages_per_second"},
    {"channels", "bytes_total", "bytes_per_second"},
    {"peers", "bytes_in", "bytes_in_per_second"},
    {"peers", "bytes_out", "bytes_out_per_second"},
};

void monitor_start(struct monitor *monitor, const struct premises *premises, struct tenant *tenants)
{
    *monitor = (struct monitor){.premises = premises,
                                .tenants = tenants,
                                .started_at = loop_now(premises->loop),
                                .labelled_peers = json_object()};
    struct tenant *tenant;
    LL_FOREACH (tenants, tenant)
        tenant->older.at = tenant->newer.at = monitor->started_at;
}

void monitor_stop(struct monitor *monitor)
{
    struct tenant *tenant;
    LL_FOREACH (monitor->tenants, tenant) {
        json_decref(tenant->older.counts);
        json_decref(tenant->newer.counts);
    }
    json_decref(monitor->labelled_peers);
}

static void set_integer(json_t *object, const char *name, uint64_t value)
{
    json_object_set_new(object, name, json_integer((json_int_t)value));
}

/* Of two samples the older is the base, so the window stays above a second however often we are
 * asked. Returns its length in seconds. */
static double add_rates(struct tenant *tenant, json_t *report, int64_t now)
{
    json_t *sample = NULL;
    if (now - tenant->newer.at >= SAMPLE_AGE_NS) {
        json_decref(tenant->older.counts);
        tenant->older = tenant->newer;
        sample = json_object();
        tenant->newer = (struct sample){sample, now};
    }
    double seconds = (double)(now - tenant->older.at + 1) / 1e9;
    for (const struct rate *rate = rates; rate < rates + sizeof rates / sizeof *rates; rate++) {
        json_t *before = json_object_get(tenant->older.counts, rate->name), *item;
        json_object_set_new(sample, rate->name, json_object());
        json_t *counts = json_object_get(sample, rate->name);
        size_t index;
        json_array_foreach (json_object_get(report, rate->list), index, item) {
            const char *name = json_string_value(json_object_get(item, "name"));
            json_t *count = json_object_get(item, rate->counter);
            double is = json_number_value(count);
            double was = json_number_value(json_object_get(before, name));
            /* A lower count is that of a new channel with the old name. */
            json_object_set_new(item, rate->name, json_real((is < was ? is : is - was) / seconds));
            json_object_set(counts, name, count);
        }
    }
    return seconds;
}

/* Anonymous memory and program text, without the pools and lanes that clients share. */
static uint64_t count_resident_bytes(void)
{
    FILE *status = fopen("/proc/self/status", "re");
    uint64_t kibibytes = 0;
    char line[128];
    while (status && fgets(line, sizeof line, status))
        if (strncmp(line, "RssAnon:", 8) == 0 || strncmp(line, "RssFile:", 8) == 0)
            kibibytes += strtoull(line + 8, NULL, 10);
    if (status)
        fclose(status);
    return kibibytes << 10;
}

static uint64_t count_open_files(uint64_t limit)
{
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        return errno == EMFILE ? limit : 0;
    uint64_t count = 0;
    for (const struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count - 1;
}

static json_t *describe_broker(const struct monitor *monitor, const struct tenant *tenant,
                               double rate_seconds)
{
    const struct premises *premises = monitor->premises;
    struct section *section = config_find(premises->config, SECTION_BROKER, "");
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    json_t *broker =
        json_pack("{ss,si,ss,ss,ss,sf,sf,sb,sb}", "name", config_text(section, KEY_BROKER_NAME),
                  "pid", getpid(), "version", FERRY_VERSION, "loop", loop_name(premises->loop),
                  "namespace", tenant->name, "uptime_seconds",
                  (double)(loop_now(premises->loop) - monitor->started_at) / 1e9, "rate_seconds",
                  rate_seconds, "is_draining", monitor->is_draining, "has_failed_reload",
                  monitor->has_failed_reload);
    set_integer(broker, "resident_bytes", count_resident_bytes());
    set_integer(broker, "open_files", count_open_files(files.rlim_cur));
    set_integer(broker, "max_files", files.rlim_cur);
    return broker;
}

static void describe_pools(const struct tenant *tenant, json_t *pools)
{
    for (unsigned i = 0; i < tenant->pool_count; i++) {
        json_t *pool = json_array_get(pools, i);
        struct section *section = tenant->sections[i];
        json_object_set_new(
            pool, "device",
            json_string(i == POOL_HOST ? "host" : config_text(section, KEY_POOL_DEVICE)));
        set_integer(pool, "huge_bytes", i == POOL_HOST ? host_pool_huge_bytes(tenant->host) : 0);
    }
}

void monitor_describe(struct monitor *monitor, struct tenant *tenant, json_t *report)
{
    const struct premises *premises = monitor->premises;
    json_object_set_new(report, "fabric", json_null());
    json_object_set_new(report, "peers", json_array());
    if (premises->links)
        links_describe(premises->links, report);
    json_object_set_new(report, "fallbacks", log_fallbacks());
    describe_pools(tenant, json_object_get(report, "pools"));
    /* A summary lists no channels, and so is no sample for their rates. */
    double rate_seconds = json_object_get(report, "channels")
                              ? add_rates(tenant, report, loop_now(premises->loop))
                              : 0;
    json_object_set_new(report, "broker", describe_broker(monitor, tenant, rate_seconds));
}

int monitor_serve(void *context, const char *path, FILE *body)
{
    struct monitor *monitor = context;
    if (strcmp(path, "/healthz") == 0) {
        fputs(monitor->is_draining ? "draining\n" : "ok\n", body);
        return monitor->is_draining ? 503 : 200;
    }
    if (strcmp(path, "/metrics") != 0) {
        fputs("ferryd serves /metrics and /healthz\n", body);
        return 404;
    }
    struct section *section = config_find(monitor->premises->config, SECTION_METRICS, "");
    json_t *reports = json_array();
    struct tenant *tenant;
    LL_FOREACH (monitor->tenants, tenant)
        json_array_append_new(
            reports, metrics_collect(tenant->space, config_text(section, KEY_METRICS_CHANNELS)));
    metrics_write(body, reports, monitor->labelled_peers);
    json_decref(reports);
    return 200;
}
