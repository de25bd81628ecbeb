/* broker/links/config.c: see config.h. */
#include "broker/links/config.h"

#include <strings.h>

#include "broker/io/loop.h"
#include "broker/links/transport.h"

#define PEER_TIMEOUT_DEFAULT (5 * NS_PER_SECOND)
#define PEER_TIMEOUT_MIN (HEARTBEATS_PER_TIMEOUT * HEARTBEAT_MIN)
#define PEER_TIMEOUT_MAX (86400 * NS_PER_SECOND)

static const char *or_default(const char *value, const char *fallback)
{
    return value && *value ? value : fallback;
}

/* The index of `value` among `words`, which end with NULL, or -1. */
static int find_word(const char *value, const char *const *words)
{
    for (int i = 0; words[i]; i++)
        if (strcasecmp(value, words[i]) == 0)
            return i;
    return -1;
}

static int read_provider(const char *value, struct fabric_options *options, struct reason *reason)
{
    static const char *const providers[] = {"auto", "tcp", "verbs", "efa", NULL};
    int index = find_word(value, providers);
    if (index < 0)
        return explain(reason, -EINVAL, "fabric.provider is '%s'; write auto, tcp, verbs or efa",
                       value);
    options->provider = providers[index];
    return 0;
}

static int read_threads(const char *value, struct fabric_options *options, struct reason *reason)
{
    static const char *const words[] = {"no", "yes", "false", "true", "off", "on", "auto", NULL};
    int index = find_word(value, words);
    if (index < 0)
        return explain(reason, -EINVAL, "fabric.threads is '%s'; write auto, yes or no", value);
    options->threads = strcmp(words[index], "auto") == 0 ? -1 : index % 2;
    return 0;
}

static int read_ports(const char *value, struct fabric_options *options, struct reason *reason)
{
    char *end;
    long first = strtol(value, &end, 10);
    end += strspn(end, " ");
    long last = *end == '-' ? strtol(end + 1, &end, 10) : 0;
    if (*end || first < 1 || last <= first || last > UINT16_MAX)
        return explain(reason, -EINVAL,
                       "fabric.data_ports is '%s'; write a range such as 7500-7999, with one port "
                       "for each link and one more for each of its rails",
                       value);
    options->first_port = (uint16_t)first;
    options->last_port = (uint16_t)last;
    return 0;
}

static int read_addresses(const struct links_config *config, struct link_settings *settings,
                          struct reason *reason)
{
    struct host_port listen;
    if (host_port_parse(settings->listen, &listen, reason) < 0)
        return explain(reason, -EINVAL, "fabric.listen: %s", reason->text);
    if (listen.port < 0 && !listen.host[strspn(listen.host, "0123456789")])
        return explain(reason, -EINVAL, "fabric.listen is only a port; write 0.0.0.0:%s",
                       listen.host);
    settings->advertise.port = -1;
    if (or_default(config->advertise, NULL) &&
        host_port_parse(config->advertise, &settings->advertise, reason) < 0)
        return explain(reason, -EINVAL, "fabric.advertise: %s", reason->text);
    return peers_check(config->peers, config->peer_count, reason);
}

int link_settings_read(const struct links_config *config, struct link_settings *settings,
                       struct reason *reason)
{
    *settings = (struct link_settings){
        .fabric = {.library = or_default(config->library, "libfabric.so.1"),
                   .nics = or_default(config->nics, NULL),
                   .rails = config->rails},
        .listen = or_default(config->listen, "0.0.0.0"),
        .peer_timeout = config->peer_timeout ? config->peer_timeout : PEER_TIMEOUT_DEFAULT};
    struct fabric_options *fabric = &settings->fabric;
    int rc;
    if ((rc = read_provider(or_default(config->provider, "auto"), fabric, reason)) < 0 ||
        (rc = read_threads(or_default(config->threads, "auto"), fabric, reason)) < 0 ||
        (rc = read_addresses(config, settings, reason)) < 0)
        return rc;
    if (or_default(config->data_ports, NULL) &&
        (rc = read_ports(config->data_ports, fabric, reason)) < 0)
        return rc;
    if (config->rails > RAILS_MAX)
        return explain(reason, -EINVAL, "fabric.rails is at most %d", RAILS_MAX);
    if (settings->peer_timeout < PEER_TIMEOUT_MIN || settings->peer_timeout > PEER_TIMEOUT_MAX)
        return explain(reason, -EINVAL, "fabric.peer_timeout must lie between 50ms and a day");
    if (!or_default(config->key_file, NULL))
        return explain(reason, -EINVAL,
                       "[fabric] needs a key_file; make one with `head -c 32 /dev/urandom`, and "
                       "copy it to every broker");
    return cluster_key_read(config->key_file, &settings->key, reason);
}

int links_config_check(const struct links_config *config, char *reason, size_t capacity)
{
    struct link_settings settings;
    struct reason cause;
    return tell(link_settings_read(config, &settings, &cause), &cause, reason, capacity);
}
