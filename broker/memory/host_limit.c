/* broker/memory/host_limit.c: how much memory this process may use before it is killed. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "broker/memory/host.h"

uint64_t host_read_number(const char *path, uint64_t otherwise)
{
    char text[32] = "", *end;
    FILE *file = fopen(path, "re");
    if (!file)
        return otherwise;
    bool has_line = fgets(text, sizeof text, file);
    fclose(file);
    uint64_t number = strtoull(text, &end, 10);
    return has_line && end != text ? number : otherwise;
}

/* Every ancestor's limit holds too. In a container only the top of the path may exist. */
static uint64_t lower_to_group(uint64_t limit, const char *mount, char *group, const char *file)
{
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        char path[2 * PATH_MAX];
        *end = 0;
        snprintf(path, sizeof path, "%s%s/%s", mount, group, file);
        uint64_t bytes = host_read_number(path, limit);
        limit = bytes < limit ? bytes : limit;
    }
    return limit;
}

uint64_t host_memory_limit(void)
{
    uint64_t limit = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups)
        return limit;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, groups)) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        char *group = strsep(&rest, "\n");
        if (group && !*controllers)
            limit = lower_to_group(limit, "/sys/fs/cgroup", group, "memory.max");
        else if (group && strstr(controllers, "memory"))
            limit = lower_to_group(limit, "/sys/fs/cgroup/memory", group, "memory.limit_in_bytes");
    }
    fclose(groups);
    return limit;
}
