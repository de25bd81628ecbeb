/* launch.h: a private ferryd, which ends with this process however that ends. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct launch {
    char **words; /* ferryd's arguments */
    int count;
    bool is_trial; /* it logs nothing, and takes no settings from the environment */
    pid_t pid;     /* 0 unless it runs */
    char socket[64];
};

void launch_add(struct launch *launch, const char *flag, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/** Start the ferryd that lies beside this program, and wait until it is ready. It logs why not. */
bool launch_start(struct launch *launch);

/** Stop it, if it runs, with no drain, and remove its socket. */
void launch_stop(struct launch *launch);
