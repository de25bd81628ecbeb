/* broker/daemon.h: one run of the broker: it starts the parts, joins them to the core, obeys
 * signals, and takes everything down again in order. */
#pragma once
#include "broker/settings.h"

struct launch {
    struct sources sources; /* read again on SIGHUP */
    int ready_fd;           /* or -1 */
    pid_t exit_with;        /* or 0 */
};

/** Serve until a signal ends it, and return the exit status. */
int daemon_run(const struct launch *launch, struct settings *settings);
