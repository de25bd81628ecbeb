/* broker/settings.h: the configuration from all of its sources, checked against this machine and
 * put into the forms that the broker's parts take. */
#pragma once
#include "broker/io/access.h"
#include "broker/links/links.h"

struct sources {
    const char *file; /* or NULL */
    const char **flags;
    size_t flag_count;
};

struct settings {
    struct config config;
    struct links_config fabric;                  /* its strings are those of `config` */
    struct access access[CONFIG_NAMESPACES_MAX]; /* in the order of their sections */
};

/** Fill a zeroed `settings`, writing each mistake to `problems`. Returns whether there was none.
 * Either way, clear it afterwards. */
bool settings_load(struct settings *settings, const struct sources *sources, FILE *problems);

/** Check also what only a start needs, and a running broker already holds. */
bool settings_check_for_start(struct settings *settings);
void settings_clear(struct settings *settings);
