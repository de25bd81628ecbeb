/* client/gpu/forks.c: keeps a forked child from prolonging its parent's kernels.
 *
 * The driver stops a process's GPU work when the last of its descriptors is closed. A child that
 * held them, as a data loader's workers do, would let a killed parent go on writing to pool memory
 * after the broker has seen it exit. Once the parent has started CUDA, the child cannot use it. */
#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/gpu/gpu.h"

/* The next descriptor whose path begins with `prefix`, or -1. */
static int next_descriptor(DIR *folder, const char *prefix)
{
    char target[32];
    size_t length = strlen(prefix);
    for (struct dirent *entry; (entry = readdir(folder));)
        if (readlinkat(dirfd(folder), entry->d_name, target, length) == (ssize_t)length &&
            memcmp(target, prefix, length) == 0)
            return (int)strtol(entry->d_name, NULL, 10);
    return -1;
}

void gpu_forsake_parent(void)
{
    DIR *folder = access("/dev/nvidiactl", F_OK) == 0 ? opendir("/proc/self/fd") : NULL;
    if (!folder)
        return;
    bool has_started_cuda = next_descriptor(folder, "/dev/nvidia-uvm") >= 0;
    int nothing = has_started_cuda ? open("/dev/null", O_RDWR | O_CLOEXEC) : -1;
    if (nothing >= 0) {
        /* The numbers stay taken, since the driver's library still counts them as its own. */
        rewinddir(folder);
        for (int fd; (fd = next_descriptor(folder, "/dev/nvidia")) >= 0;)
            dup3(nothing, fd, O_CLOEXEC);
        close(nothing);
    }
    closedir(folder);
}
