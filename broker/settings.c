/* broker/settings.c: see settings.h. */
#include "broker/settings.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "broker/config/keys.h"
#include "broker/io/http.h"
#include "broker/io/tenant.h"

static struct links_config read_fabric(const struct config *config, struct section *fabric)
{
    struct peer_config *peers = config_must(calloc(HASH_COUNT(config->sections), sizeof *peers));
    size_t count = 0;
    config_each (config, SECTION_PEER, peer)
        peers[count++] = (struct peer_config){peer->name, config_text(peer, KEY_PEER_ADDRESS)};
    return (struct links_config){
        .listen = config_text(fabric, KEY_FABRIC_LISTEN),
        .advertise = config_text(fabric, KEY_FABRIC_ADVERTISE),
        .key_file = config_text(fabric, KEY_FABRIC_KEY_FILE),
        .provider = config_text(fabric, KEY_FABRIC_PROVIDER),
        .nics = config_text(fabric, KEY_FABRIC_NICS),
        .data_ports = config_text(fabric, KEY_FABRIC_DATA_PORTS),
        .rendezvous = config_text(fabric, KEY_FABRIC_RENDEZVOUS),
        .library = config_text(fabric, KEY_FABRIC_LIBRARY),
        .threads = config_text(fabric, KEY_FABRIC_THREADS),
        .peer_timeout = config_number(fabric, KEY_FABRIC_PEER_TIMEOUT),
        .rails = (uint32_t)config_number(fabric, KEY_FABRIC_RAILS),
        .peers = peers,
        .peer_count = count,
    };
}

/* The fabric judges its settings as a whole, so each is put to it alone to learn the line. */
static void check_fabric(struct config *config, struct section *fabric,
                         const struct links_config *all)
{
    const struct {
        enum key key;
        struct links_config alone;
    } trials[] = {
        {KEY_FABRIC_KEY_FILE, {0}},
        {KEY_FABRIC_LISTEN, {.listen = all->listen}},
        {KEY_FABRIC_ADVERTISE, {.advertise = all->advertise}},
        {KEY_FABRIC_NICS, {.nics = all->nics}},
        {KEY_FABRIC_DATA_PORTS, {.data_ports = all->data_ports}},
        {KEY_FABRIC_RENDEZVOUS, {.rendezvous = all->rendezvous}},
        {KEY_FABRIC_PEER_TIMEOUT, {.peer_timeout = all->peer_timeout}},
    };
    char reason[NOTICE_BYTES], cause[NOTICE_BYTES];
    if (links_config_check(all, reason, sizeof reason) == 0)
        return;
    unsigned known = config->problem_count;
    for (size_t i = 0; i < sizeof trials / sizeof *trials; i++) {
        struct links_config trial = trials[i].alone;
        trial.key_file = all->key_file;
        if (links_config_check(&trial, cause, sizeof cause) == 0)
            continue;
        config_problem(config, config_get(fabric, trials[i].key)->origin, "%s", cause);
        if (trials[i].key == KEY_FABRIC_KEY_FILE)
            return;
    }
    struct links_config trial = {.key_file = all->key_file, .peers = all->peers, .peer_count = 1};
    config_each (config, SECTION_PEER, peer) {
        if (links_config_check(&trial, cause, sizeof cause) < 0)
            config_problem(config, config_get(peer, KEY_PEER_ADDRESS)->origin, "%s", cause);
        trial.peers++;
    }
    if (config->problem_count == known)
        config_problem(config, fabric->origin, "%s", reason);
}

bool settings_load(struct settings *settings, const struct sources *sources, FILE *problems)
{
    struct config *config = &settings->config;
    config->problems = problems;
    if (sources->file)
        config_read_file(config, sources->file);
    config_read_environment(config, environ);
    for (size_t i = 0; i < sources->flag_count; i++)
        config_read_flag(config, sources->flags[i]);
    config_finish(config, host_memory_limit());
    if (config->problem_count)
        return false;

    struct access *access = settings->access;
    config_each (config, SECTION_NAMESPACE, section)
        access_read(access++, config, section);
    config_each (config, SECTION_FABRIC, fabric) {
        settings->fabric = read_fabric(config, fabric);
        check_fabric(config, fabric, &settings->fabric);
    }
    return !config->problem_count;
}

bool settings_check_for_start(struct settings *settings)
{
    struct config *config = &settings->config;
    char reason[NOTICE_BYTES];
    config_each (config, SECTION_POOL, pool) {
        struct host_pool_options options = tenant_host_options(config, pool);
        int rc = host_pool_check(&options, reason, sizeof reason);
        enum key key = rc == -ENODEV ? KEY_POOL_NUMA_NODE : KEY_POOL_HUGE_PAGES;
        if (rc < 0)
            config_problem(config, config_get(pool, key)->origin, "%s", reason);
    }
    config_each (config, SECTION_METRICS, metrics) {
        const struct setting *listen = config_get(metrics, KEY_METRICS_LISTEN);
        struct addrinfo *address = http_resolve(listen->text, reason, sizeof reason);
        if (address)
            freeaddrinfo(address);
        else
            config_problem(config, listen->origin, "metrics.listen: %s", reason);
    }
    return !config->problem_count;
}

void settings_clear(struct settings *settings)
{
    for (size_t i = 0; i < CONFIG_NAMESPACES_MAX; i++)
        access_clear(&settings->access[i]);
    free((void *)settings->fabric.peers);
    config_clear(&settings->config);
}
