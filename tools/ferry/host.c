/* host.c: the checks of ferry doctor that need no broker. Limits are those of this process, which a
 * broker or a job that is started from the same shell inherits. */
#include <glob.h>
#include <limits.h>
#include <linux/io_uring.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tools/ferry/findings.h"
#include "tools/ferry/report.h"
#include "tools/ferry/text.h"

#define DESCRIPTORS_ENOUGH 4000 /* to spare: a thousand clients, with a few each */
#define LINE_BYTES 512
#define HUGE_BYTES ((size_t)2 << 20)

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

/* What follows `prefix` on the first line that has it; "" if there is none. */
static const char *line_after(const char *path, const char *prefix, char line[LINE_BYTES])
{
    const char *rest = "";
    FILE *file = fopen(path, "re");
    while (file && !*rest && fgets(line, LINE_BYTES, file)) {
        line[strcspn(line, "\n")] = '\0';
        if (strncmp(line, prefix, strlen(prefix)) == 0)
            rest = line + strlen(prefix) + strspn(line + strlen(prefix), " \t");
    }
    if (file)
        fclose(file);
    return rest;
}

static double number_after(const char *path, const char *prefix, double otherwise)
{
    char line[LINE_BYTES], *end;
    const char *text = line_after(path, prefix, line);
    double number = strtod(text, &end);
    return end == text ? otherwise : number;
}

static size_t count_paths(const char *pattern)
{
    glob_t paths;
    size_t count = glob(pattern, 0, NULL, &paths) == 0 ? paths.gl_pathc : 0;
    globfree(&paths);
    return count;
}

static void check_io_uring(json_t *findings, const json_t *report)
{
    struct io_uring_params parameters = {0};
    int ring = (int)syscall(SYS_io_uring_setup, 1, &parameters);
    if (ring < 0)
        found(findings, "io_uring", VERDICT_WARNING,
              "set the sysctl kernel.io_uring_disabled to 0, and allow io_uring in the "
              "container's seccomp profile",
              "not available here (%m); a broker runs on epoll instead");
    else if (report)
        found(findings, "io_uring", VERDICT_OK, NULL, "available; the broker runs on %s",
              text_of(report, "broker.loop"));
    else
        found(findings, "io_uring", VERDICT_OK, NULL, "available");
    if (ring >= 0)
        close(ring);
}

/* The lowest limit from this process's control group up to the root. */
static double cgroup_limit(void)
{
    char line[LINE_BYTES], group[LINE_BYTES], path[PATH_MAX];
    double limit = number_after("/sys/fs/cgroup/memory/memory.limit_in_bytes", "", INFINITY);
    snprintf(group, sizeof group, "%s/", line_after("/proc/self/cgroup", "0::", line));
    for (char *slash; (slash = strrchr(group, '/'));) {
        *slash = '\0';
        snprintf(path, sizeof path, "/sys/fs/cgroup%s/memory.max", group);
        limit = fmin(limit, number_after(path, "", INFINITY));
    }
    return limit;
}

static void check_memory(json_t *findings, const json_t *report)
{
    double total = 1024 * number_after("/proc/meminfo", "MemTotal:", 0);
    double limit = fmin(total, cgroup_limit());
    double available = fmin(limit, 1024 * number_after("/proc/meminfo", "MemAvailable:", 0));
    const json_t *pool = json_array_get(member(report, "pools"), 0);
    double to_come = number_of(pool, "size_bytes") - number_of(pool, "committed_bytes");
    if (to_come > available)
        found(findings, "memory", VERDICT_WARNING,
              "lower size in [pool.host], or set commit = at_start there to claim it early",
              "the host pool may grow by %s, and only %s is available", figure_bytes(to_come).text,
              figure_bytes(available).text);
    else
        found(findings, "memory", VERDICT_OK, NULL, "%s available of %s%s",
              figure_bytes(available).text, figure_bytes(limit).text,
              limit < total ? ", the control group's limit" : "");
}

static void check_memlock(json_t *findings)
{
    struct rlimit limit;
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if (limit.rlim_max == RLIM_INFINITY)
        found(findings, "memlock", VERDICT_OK, NULL, "unlimited");
    else if (count_paths("/sys/class/infiniband/*") == 0)
        found(findings, "memlock", VERDICT_OK, NULL, "%s, which shared memory and TCP do not need",
              figure_bytes((double)limit.rlim_max).text);
    else
        found(findings, "memlock", VERDICT_WARNING,
              "run the broker with ulimit -l unlimited, LimitMEMLOCK=infinity under systemd, or "
              "--ulimit memlock=-1 in a container",
              "%s, and RDMA has to lock the whole pool", figure_bytes((double)limit.rlim_max).text);
}

static void check_descriptors(json_t *findings, const json_t *report)
{
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    double most = report ? number_of(report, "broker.max_files") : (double)limit.rlim_max;
    bool is_enough = most - number_of(report, "broker.open_files") >= DESCRIPTORS_ENOUGH;
    found(findings, "descriptors", is_enough ? VERDICT_OK : VERDICT_WARNING,
          "raise the hard limit with ulimit -n 65536, LimitNOFILE under systemd, or --ulimit "
          "nofile in a container",
          "%s may open %.0f%s", report ? "the broker" : "a process", most,
          is_enough ? "" : ", and each client and link takes a few");
}

/* As the broker gets them: by collapsing shared memory, whatever shmem_enabled says. */
static bool can_get_huge_page(void)
{
    int fd = memfd_create("ferry-doctor", MFD_CLOEXEC);
    char *room = mmap(NULL, 2 * HUGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *page = room + -(uintptr_t)room % HUGE_BYTES;
    bool is_huge =
        room != MAP_FAILED && ftruncate(fd, HUGE_BYTES) == 0 &&
        mmap(page, HUGE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == page &&
        pwrite(fd, "", 1, 0) == 1 && madvise(page, HUGE_BYTES, MADV_COLLAPSE) == 0;
    if (room != MAP_FAILED)
        munmap(room, 2 * HUGE_BYTES);
    if (fd >= 0)
        close(fd);
    return is_huge;
}

static void check_huge_pages(json_t *findings, const json_t *report)
{
    static const char fix[] = "in the host pool, set huge_pages = auto on Linux 6.1 or later, or "
                              "reserve vm.nr_hugepages and set huge_pages = 2MiB";
    const json_t *pool = json_array_get(member(report, "pools"), 0);
    double huge = number_of(pool, "huge_bytes"), committed = number_of(pool, "committed_bytes");
    if (committed >= HUGE_BYTES)
        found(findings, "huge pages", 2 * huge >= committed ? VERDICT_OK : VERDICT_WARNING, fix,
              "%s of the %s that the host pool has taken", figure_bytes(huge).text,
              figure_bytes(committed).text);
    else if (can_get_huge_page())
        found(findings, "huge pages", VERDICT_OK, NULL, "transparent ones serve shared memory");
    else
        found(findings, "huge pages", VERDICT_WARNING, fix,
              "no transparent ones for shared memory, so a pool is slower to map and to touch");
}

static void check_gpus(json_t *findings, const json_t *report)
{
    size_t gpus = count_paths("/dev/nvidia[0-9]*"),
           pools = json_array_size(member(report, "pools"));
    if (gpus == 0 && access("/proc/driver/nvidia/version", F_OK) < 0)
        found(findings, "gpus", VERDICT_OK, NULL, "no NVIDIA driver; host tensors need none");
    else if (gpus == 0 || access("/dev/nvidiactl", R_OK | W_OK) < 0)
        found(findings, "gpus", VERDICT_WARNING,
              "give this user or container the /dev/nvidia* devices",
              "the NVIDIA driver is loaded, but no GPU can be opened");
    else if (report && pools < 2)
        found(findings, "gpus", VERDICT_WARNING,
              "add [pool.gpu0] with device = cuda:0 and a size, if GPU tensors should stay there",
              "%zu, but the broker has no pool on any, so tensors pass through the host", gpus);
    else if (report)
        found(findings, "gpus", VERDICT_OK, NULL, "%zu, with pools on %zu", gpus, pools - 1);
    else
        found(findings, "gpus", VERDICT_OK, NULL, "%zu", gpus);
}

void check_host(json_t *findings, const json_t *report)
{
    check_io_uring(findings, report);
    check_memory(findings, report);
    check_memlock(findings);
    check_descriptors(findings, report);
    check_huge_pages(findings, report);
    check_gpus(findings, report);
}
