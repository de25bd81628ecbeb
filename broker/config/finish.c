/* broker/config/finish.c: the defaults that depend on other settings, and the rules among them. */
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#include "broker/config/keys.h"
#include "broker/move/staging.h"
#include "common/text.h"

#define MIB (UINT64_C(1) << 20)
#define POOL_BYTES_MIN MIB
#define BROKER_BYTES (32 * MIB) /* what ferryd needs beside its pools */
#define DEFAULT_SHARE 4         /* host pools without a size share this fraction of memory */
#define INBOUND_SHARE 8

static const struct origin no_origin;

/* Where to point at for a mistake that involves this key. */
static struct origin place_of(struct section *section, enum key key)
{
    struct origin origin = config_get(section, key)->origin;
    return origin.source ? origin : section->origin;
}

static void add_fallbacks(struct section *section)
{
    const struct section_rule *rule = &section_rules[section->kind];
    for (enum key key = rule->first; key < rule->end; key++)
        if (key_rules[key].fallback)
            config_default(section, key, "%s", key_rules[key].fallback);
}

static bool is_on_host(struct section *pool)
{
    return config_number(pool, KEY_POOL_DEVICE) == DEVICE_HOST;
}

bool config_pool_is_in(struct section *pool, const char *space_name)
{
    return strcasecmp(config_text(pool, KEY_POOL_NAMESPACE), space_name) == 0;
}

static bool takes_ordinary_memory(struct section *pool)
{
    return is_on_host(pool) && config_number(pool, KEY_POOL_HUGE_PAGES) < HUGE_PAGES_2MIB;
}

static void finish_broker(struct config *config)
{
    struct section *broker = config_open(config, "broker", no_origin);
    add_fallbacks(broker);
    char text[512] = "";
    gethostname(text, FERRY_NAME_MAX);
    config_default(broker, KEY_BROKER_NAME, "%s", value_is_name(text) ? text : "ferryd");
    wire_default_socket(text, sizeof text);
    config_default(broker, KEY_BROKER_SOCKET, "%s", text);
    size_t most = sizeof((struct sockaddr_un *)0)->sun_path - 1;
    if (strlen(config_text(broker, KEY_BROKER_SOCKET)) > most)
        config_problem(config, place_of(broker, KEY_BROKER_SOCKET),
                       "a socket's path can have at most %zu bytes; set a shorter broker.socket",
                       most);
}

/* The default namespace and its host pool exist unless [pool.host] is given to another. */
static void add_default_pool(struct config *config)
{
    bool has_pool = false, has_host_pool = false;
    config_each (config, SECTION_POOL, pool) {
        has_pool |= config_pool_is_in(pool, DEFAULT_NAMESPACE);
        has_host_pool |= config_pool_is_in(pool, DEFAULT_NAMESPACE) && is_on_host(pool);
    }
    if (!has_host_pool && !config_find(config, SECTION_POOL, "host")) {
        add_fallbacks(config_open(config, "pool.host", no_origin));
        has_pool = true;
    }
    if (has_pool)
        config_open(config, "namespace." DEFAULT_NAMESPACE, no_origin);
}

static void check_namespace(struct config *config, struct section *space)
{
    struct section *pools[POOLS_MAX];
    size_t count = 0;
    bool has_host_pool = false;
    config_each (config, SECTION_POOL, pool) {
        if (!config_pool_is_in(pool, space->name))
            continue;
        if (count == POOLS_MAX) {
            config_problem(config, pool->origin, "a namespace can have at most %d GPU pools",
                           POOLS_MAX - 1);
            return;
        }
        for (size_t i = 0; i < count; i++)
            if (config_is_same(KEY_POOL_DEVICE, config_get(pools[i], KEY_POOL_DEVICE),
                               config_get(pool, KEY_POOL_DEVICE)))
                config_problem(config, pool->origin,
                               "[%s] and [%s] are both on %s in namespace %s; give one of them "
                               "another device, such as cuda:1, or another namespace",
                               pools[i]->title, pool->title, config_text(pool, KEY_POOL_DEVICE),
                               space->name);
        pools[count++] = pool;
        has_host_pool |= is_on_host(pool);
    }
    if (!has_host_pool)
        config_problem(config, space->origin,
                       "namespace %s has no host pool; add a [pool.NAME] with namespace = %s",
                       space->name, space->name);
}

static void check_membership(struct config *config)
{
    size_t count = 0;
    config_each (config, SECTION_NAMESPACE, space) {
        if (++count > CONFIG_NAMESPACES_MAX) {
            config_problem(config, space->origin, "more than %d namespaces", CONFIG_NAMESPACES_MAX);
            return;
        }
        check_namespace(config, space);
    }
    config_each (config, SECTION_POOL, pool) {
        struct guess guess = {.word = config_text(pool, KEY_POOL_NAMESPACE)};
        if (config_find(config, SECTION_NAMESPACE, guess.word) ||
            config->problem_count > CONFIG_PROBLEMS_SHOWN)
            continue;
        config_each (config, SECTION_NAMESPACE, space)
            guess_offer(&guess, space->name);
        config_problem(config, place_of(pool, KEY_POOL_NAMESPACE),
                       "there is no section [namespace.%s]%s", guess.word, guess_sentence(&guess));
    }
}

uint64_t config_staging_bytes(const struct config *config, const char *space_name)
{
    config_each (config, SECTION_POOL, pool)
        if (config_pool_is_in(pool, space_name) && !is_on_host(pool))
            return config_find(config, SECTION_FABRIC, "") ? STAGING_BYTES : 0;
    return 0;
}

static void size_pools(struct config *config, uint64_t memory_limit)
{
    uint64_t kept = BROKER_BYTES, unsized = 0;
    config_each (config, SECTION_NAMESPACE, space)
        kept += config_staging_bytes(config, space->name);
    uint64_t room = memory_limit > kept ? memory_limit - kept : 0;
    config_each (config, SECTION_POOL, pool) {
        if (!takes_ordinary_memory(pool))
            continue;
        uint64_t bytes = (uint64_t)config_number(pool, KEY_POOL_SIZE);
        unsized += !config_text(pool, KEY_POOL_SIZE);
        if (bytes > room)
            config_problem(config, place_of(pool, KEY_POOL_SIZE),
                           "%s.size is %s, but the memory limit of %s leaves room for %s; lower "
                           "it, or give the machine or the container more memory",
                           pool->title, size_text(bytes).text, size_text(memory_limit).text,
                           size_text(room).text);
        else
            room -= bytes;
    }
    uint64_t share = room / DEFAULT_SHARE / (unsized ? unsized : 1);
    share -= share % (share > 256 * MIB ? 64 * MIB : MIB);
    share = share < POOL_BYTES_MIN ? POOL_BYTES_MIN : share;
    config_each (config, SECTION_POOL, pool)
        if (takes_ordinary_memory(pool))
            config_default(pool, KEY_POOL_SIZE, "%lu",
                           share < POOL_BYTES_MAX ? share : POOL_BYTES_MAX);
}

static void finish_pool(struct config *config, struct section *pool)
{
    uint64_t bytes = (uint64_t)config_number(pool, KEY_POOL_SIZE);
    bool has_fabric = config_find(config, SECTION_FABRIC, "");
    config_default(pool, KEY_POOL_INBOUND, "%lu", has_fabric ? bytes / INBOUND_SHARE : 0);
    if (!config_text(pool, KEY_POOL_SIZE))
        config_problem(config, pool->origin, "[%s] needs a size, such as size = 4GiB", pool->title);
    else if (bytes < POOL_BYTES_MIN)
        config_problem(config, place_of(pool, KEY_POOL_SIZE),
                       "%s.size is %lu bytes, but a pool needs at least 1MiB; is the unit missing?",
                       pool->title, bytes);
    else if ((uint64_t)config_number(pool, KEY_POOL_INBOUND) >= bytes)
        config_problem(config, place_of(pool, KEY_POOL_INBOUND),
                       "%s.inbound is a part of the pool, and must be less than its size of %s",
                       pool->title, size_text(bytes).text);
    if (!is_on_host(pool) && (config_text(pool, KEY_POOL_NUMA_NODE) ||
                              config_number(pool, KEY_POOL_HUGE_PAGES) != HUGE_PAGES_AUTO))
        config_problem(config, pool->origin,
                       "[%s] is on a GPU; move huge_pages and numa_node to a host pool",
                       pool->title);
}

static void require(struct config *config, enum section_kind kind, enum key key, const char *what)
{
    config_each (config, kind, section)
        if (!config_text(section, key))
            config_problem(config, section->origin, "[%s] needs %s = %s", section->title,
                           key_rules[key].name, what);
}

void config_finish(struct config *config, uint64_t memory_limit)
{
    /* After a mistake, these rules would report its consequences as if they were more. */
    if (config->problem_count)
        return;
    for (struct section *section = config->sections; section; section = section->hh.next)
        add_fallbacks(section);
    finish_broker(config);
    add_default_pool(config);
    check_membership(config);
    if (config->problem_count)
        return;
    size_pools(config, memory_limit);
    config_each (config, SECTION_POOL, pool)
        finish_pool(config, pool);

    require(config, SECTION_FABRIC, KEY_FABRIC_KEY_FILE,
            "FILE, the same on every broker; make one with: head -c 32 /dev/urandom > FILE");
    require(config, SECTION_PEER, KEY_PEER_ADDRESS, "HOST:PORT");
    struct section *peer = config_seek(config->sections, SECTION_PEER);
    if (peer && !config_find(config, SECTION_FABRIC, ""))
        config_problem(config, peer->origin, "[%s] needs a [fabric] section with a key_file",
                       peer->title);
}
