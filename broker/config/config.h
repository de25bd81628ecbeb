/* broker/config/config.h: ferryd's settings, from an INI file, the environment and flags.
 *
 * Read the sources in that order, since a later one overrides an earlier one, and then call
 * config_finish(). No step stops at a mistake: each is written to `problems` as one line that
 * begins with its place, so that one run of `ferryd --check` shows them all. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>
#include <uthash.h>

#define CONFIG_BYTES_MAX (4 << 20)
#define CONFIG_VALUE_MAX 65536
#define CONFIG_SECTIONS_MAX 16384
#define CONFIG_NAMESPACES_MAX 256
#define CONFIG_PROBLEMS_SHOWN 50
#define DEFAULT_NAMESPACE "default"

enum section_kind {
    SECTION_BROKER,
    SECTION_NAMESPACE,
    SECTION_POOL,
    SECTION_FABRIC,
    SECTION_PEER,
    SECTION_METRICS,
    SECTION_KINDS
};

/* In the order of their sections. */
enum key {
    KEY_BROKER_NAME,
    KEY_BROKER_SOCKET,
    KEY_BROKER_LOOP,
    KEY_BROKER_SPIN,
    KEY_BROKER_LOG_LEVEL,
    KEY_BROKER_DRAIN_TIMEOUT,
    KEY_NAMESPACE_USERS,
    KEY_NAMESPACE_GROUPS,
    KEY_NAMESPACE_MAX_CLIENTS,
    KEY_NAMESPACE_MAX_CHANNELS,
    KEY_NAMESPACE_MAX_CLIENT_BYTES,
    KEY_POOL_NAMESPACE,
    KEY_POOL_DEVICE,
    KEY_POOL_SIZE,
    KEY_POOL_INBOUND,
    KEY_POOL_COMMIT,
    KEY_POOL_HUGE_PAGES,
    KEY_POOL_NUMA_NODE,
    KEY_POOL_GPUDIRECT,
    KEY_FABRIC_LISTEN,
    KEY_FABRIC_ADVERTISE,
    KEY_FABRIC_KEY_FILE,
    KEY_FABRIC_PROVIDER,
    KEY_FABRIC_NICS,
    KEY_FABRIC_RAILS,
    KEY_FABRIC_THREADS,
    KEY_FABRIC_DATA_PORTS,
    KEY_FABRIC_PEER_TIMEOUT,
    KEY_FABRIC_RENDEZVOUS,
    KEY_FABRIC_LIBRARY,
    KEY_PEER_ADDRESS,
    KEY_METRICS_LISTEN,
    KEY_METRICS_CHANNELS,
    KEY_COUNT
};

enum { COMMIT_ON_DEMAND, COMMIT_AT_START };
enum huge_pages { HUGE_PAGES_AUTO, HUGE_PAGES_NO, HUGE_PAGES_2MIB, HUGE_PAGES_1GIB };
enum { GPUDIRECT_AUTO, GPUDIRECT_NO };
enum { DEVICE_HOST = -1, DEVICE_BY_UUID = -2 };

struct origin {
    const char *source; /* a file, a variable or a flag; NULL for a default */
    unsigned line;
};

struct setting {
    char *text;     /* NULL if it has no value */
    int64_t number; /* bytes, nanoseconds, a count, the index of a choice or a CUDA ordinal */
    struct origin origin;
};

struct section {
    enum section_kind kind;
    char *title;      /* as in the brackets: "pool.host" */
    const char *name; /* "host"; empty for a kind that has no names */
    char *folded;     /* the title in lower case, by which it is found */
    struct origin origin;
    UT_hash_handle hh;
    struct setting settings[]; /* of its kind's keys */
};

struct config {
    struct section *sections; /* in the order of their first mention */
    FILE *problems;
    unsigned problem_count; /* warnings do not count */
};

/* The names of sources are kept by reference. */
void config_read_file(struct config *config, const char *path);
void config_read_text(struct config *config, const char *source, const char *text, size_t bytes);
void config_read_environment(struct config *config, char *const *variables);
void config_read_flag(struct config *config, const char *assignment);

/** Add the default sections and values, and check the settings against each other. Sizes are
 * checked against `memory_limit`. It touches nothing outside `config`. */
void config_finish(struct config *config, uint64_t memory_limit);
void config_clear(struct config *config);

/** Print every setting that has a value, as INI text. */
void config_print(const struct config *config, FILE *output);

/** Write a warning for each difference that only a restart can apply, and count them. */
unsigned config_warn_of_fixed_changes(const struct config *running, struct config *wanted);

/** The section [KIND] or [KIND.name], or NULL. */
struct section *config_find(const struct config *config, enum section_kind kind, const char *name);

/** The first section of `kind` from `section` on. */
struct section *config_seek(struct section *section, enum section_kind kind);
/* NOLINTBEGIN(bugprone-macro-parentheses): `each` is a name that is being declared. */
#define config_each(config, kind, each)                                                            \
    for (struct section *each = config_seek((config)->sections, kind); each;                       \
         (each) = config_seek((each)->hh.next, kind))
/* NOLINTEND(bugprone-macro-parentheses) */

struct setting *config_get(struct section *section, enum key key);

static inline const char *config_text(struct section *section, enum key key)
{
    return config_get(section, key)->text;
}

static inline int64_t config_number(struct section *section, enum key key)
{
    return config_get(section, key)->number;
}

/** After config_finish(): whether `pool` is in that namespace, and what the namespace's host pool
 * needs at its tail to stage GPU memory. */
bool config_pool_is_in(struct section *pool, const char *space_name);
uint64_t config_staging_bytes(const struct config *config, const char *space_name);

void config_problem(struct config *config, struct origin origin, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void config_warning(struct config *config, struct origin origin, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
