/* client/gpu/forks.c: keeps a forked child from prolonging its parent's kernels.
 *
 * The driver stops a process's GPU work when the last of its descriptors is closed. A child that
 * held them, as a data loader's workers do, would let a killed parent go on writing to pool memory
 * after the broker has seen it exit. CUDA is of no use to the child, so it loses nothing. */
#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/gpu/state.h"

static bool leads_to_the_driver(DIR *folder, const char *name)
{
    static const char prefix[] = "/dev/nvidia";
    char target[sizeof prefix - 1];
    return readlinkat(dirfd(folder), name, target, sizeof target) == sizeof target &&
           memcmp(target, prefix, sizeof target) == 0;
}

/* Their numbers stay taken, since the driver's library still counts them as its own. */
static void drop_driver_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        return;
    int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (struct dirent *entry; nothing >= 0 && (entry = readdir(folder));)
        if (leads_to_the_driver(folder, entry->d_name))
            dup3(nothing, (int)strtol(entry->d_name, NULL, 10), O_CLOEXEC);
    if (nothing >= 0)
        close(nothing);
    closedir(folder);
}

static void register_handler(void)
{
    pthread_atfork(NULL, NULL, drop_driver_descriptors);
}

void forks_guard(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_handler);
}
