/* tests/system/processes.c: a test's children, and what it can see of any process.
 *
 * Every process is started with a parent-death signal, so none survives even a crash of the test
 * program. Only the main thread may start or end one. */
#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "tests/system/scene.h"

#define CHILDREN_MAX 64

static struct child {
    pid_t pid;
    int reports;
} children[CHILDREN_MAX];

static int report_fd = -1;

pid_t fork_tethered(void)
{
    pid_t parent = getpid();
    fflush(NULL);
    pid_t pid = fork();
    assert_true(pid >= 0);
    if (pid == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != parent))
        _exit(1);
    return pid;
}

int reap(pid_t pid, double patience)
{
    int status = 0;
    for (double began = seconds_now(); waitpid(pid, &status, WNOHANG) == 0;) {
        double waited = seconds_now() - began;
        if (waited > patience)
            kill(pid, SIGKILL);
        sleep_seconds(waited < 0.2 ? 0.0005 : 0.01);
    }
    return status;
}

void process_pause(pid_t pid)
{
    int status;
    assert_true(pid > 0);
    assert_int_equal(kill(pid, SIGSTOP), 0);
    assert_int_equal(waitpid(pid, &status, WUNTRACED), pid);
    assert_true(WIFSTOPPED(status));
}

void process_resume(pid_t pid)
{
    assert_true(pid > 0);
    assert_int_equal(kill(pid, SIGCONT), 0);
}

unsigned process_descriptors(pid_t pid)
{
    DIR *folder = opendir(brief_text("/proc/%d/fd", pid));
    assert_non_null(folder);
    unsigned count = 0;
    for (const struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

uint64_t process_resident_bytes(pid_t pid)
{
    char *status = read_text(brief_text("/proc/%d/status", pid));
    const char *field = strstr(status, "RssAnon:");
    assert_non_null(field);
    uint64_t bytes = strtoull(field + strlen("RssAnon:"), NULL, 10) * KiB;
    free(status);
    return bytes;
}

double process_cpu_seconds(pid_t pid)
{
    clockid_t clock;
    struct timespec used;
    assert_int_equal(clock_getcpuclockid(pid, &clock), 0);
    assert_int_equal(clock_gettime(clock, &used), 0);
    return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

static struct child *child_record(pid_t pid)
{
    unsigned index = 0;
    while (children[index].pid != pid)
        assert_true(++index < CHILDREN_MAX);
    return &children[index];
}

pid_t child_start(void (*body)(void *argument), void *argument)
{
    struct child *child = child_record(0);
    int ends[2];
    assert_int_equal(pipe2(ends, O_CLOEXEC), 0);
    pid_t pid = fork_tethered();
    if (pid == 0) {
        /* Otherwise cmocka would catch a failure and run the remaining tests in the child. */
        static const int caught[] = {SIGFPE, SIGILL, SIGSEGV, SIGBUS, SIGSYS};
        for (size_t i = 0; i < COUNT_OF(caught); i++)
            signal(caught[i], SIG_DFL);
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        report_fd = ends[1];
        body(argument);
        fflush(NULL);
        _exit(0);
    }
    close(ends[1]);
    *child = (struct child){.pid = pid, .reports = ends[0]};
    return pid;
}

static int child_reap(pid_t pid)
{
    struct child *child = child_record(pid);
    close(child->reports);
    child->pid = 0;
    return reap(pid, 3 * PATIENCE_SECONDS);
}

void child_join(pid_t child)
{
    assert_int_equal(child_reap(child), 0);
}

void child_kill(pid_t child)
{
    assert_true(child > 0);
    kill(child, SIGKILL);
    int status = child_reap(child);
    assert_true(status == SIGKILL || status == 0);
}

void child_report(void)
{
    assert_int_equal(write(report_fd, "", 1), 1);
}

_Noreturn void child_report_and_hang(void)
{
    child_report();
    for (;;)
        pause();
}

void child_await(pid_t child)
{
    struct pollfd reports = {.fd = child_record(child)->reports, .events = POLLIN};
    char report;
    if (poll(&reports, 1, (int)(3000 * PATIENCE_SECONDS)) != 1 || read(reports.fd, &report, 1) != 1)
        fail_msg("child %d did not report", child);
}

void children_end(void)
{
    for (const struct child *child = children; child < children + CHILDREN_MAX; child++)
        if (child->pid) {
            kill(child->pid, SIGKILL);
            child_reap(child->pid);
        }
}
