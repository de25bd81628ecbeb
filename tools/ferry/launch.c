/* launch.c: the socket lies directly in /tmp, under a random name. ferryd removes it when it stops,
 * so there is no folder to leave behind even if this process is killed. */
#include "tools/ferry/launch.h"

#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/ferry/cli.h"

void launch_add(struct launch *launch, const char *flag, const char *format, ...)
{
    char *value;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&value, format, arguments) < 0)
        value = NULL;
    va_end(arguments);
    launch->words = must(reallocarray(launch->words, launch->count + 2, sizeof *launch->words));
    launch->words[launch->count++] = must(strdup(flag));
    launch->words[launch->count++] = must(value);
}

static void forget_settings(void)
{
    char **kept = environ;
    for (char **variable = environ; *variable; variable++)
        if (strncmp(*variable, "FERRYD_", strlen("FERRYD_")) != 0)
            *kept++ = *variable;
    *kept = NULL;
}

static _Noreturn void become_broker(const struct launch *launch, int ready)
{
    char self[PATH_MAX] = "", path[PATH_MAX + 8];
    if (readlink("/proc/self/exe", self, sizeof self - 1) < 0)
        _exit(fail("cannot find ferryd, because /proc is not mounted"));
    snprintf(path, sizeof path, "%s/ferryd", dirname(self));
    char **argv = must(calloc(launch->count + 2, sizeof *argv));
    argv[0] = path;
    memcpy(argv + 1, launch->words, launch->count * sizeof *argv);

    /* Ctrl-C is for the job, which may need its broker while it cleans up. */
    setpgid(0, 0);
    signal(SIGTTOU, SIG_IGN); /* it may still log to the terminal */
    /* A scheduler may send its warning of the time limit to each process of the job. */
    signal(SIGUSR1, SIG_IGN);
    signal(SIGUSR2, SIG_IGN);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    dup2(null, STDIN_FILENO);
    dup2(null, STDOUT_FILENO);
    if (launch->is_trial) {
        dup2(null, STDERR_FILENO);
        forget_settings();
    }
    fcntl(ready, F_SETFD, 0);
    setenv("FERRYD_BROKER_LOG_LEVEL", "warning", false);
    execv(path, argv);
    _exit(fail("cannot run %s: %m; install ferryd beside ferry", path));
}

bool launch_start(struct launch *launch)
{
    uint64_t nonce;
    int ready[2];
    if (getrandom(&nonce, sizeof nonce, 0) < 0 || pipe2(ready, O_CLOEXEC) < 0)
        return !fail("cannot start a broker: %m");
    /* Above the standard three, which the child replaces, even if some of ours are closed. */
    int told = fcntl(ready[1], F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(ready[1]);
    snprintf(launch->socket, sizeof launch->socket, "/tmp/ferry-%016" PRIx64 ".sock", nonce);
    launch_add(launch, "--set", "broker.socket=%s", launch->socket);
    launch_add(launch, "--ready-fd", "%d", told);
    launch_add(launch, "--exit-with", "%d", (int)getpid());

    fflush(NULL);
    pid_t pid = fork();
    if (pid == 0)
        become_broker(launch, told);
    if (pid < 0)
        fail("cannot start a broker: %m");
    launch->pid = pid > 0 ? pid : 0;
    close(told);
    char letter = 0;
    while (letter != '\n' && read(ready[0], &letter, 1) == 1)
        continue;
    close(ready[0]);
    return letter == '\n';
}

void launch_stop(struct launch *launch)
{
    if (launch->pid) {
        kill(launch->pid, SIGTERM);
        kill(launch->pid, SIGINT); /* a second signal cuts the drain short */
        kill(launch->pid, SIGCONT);
        waitpid(launch->pid, NULL, 0);
    }
    if (*launch->socket) {
        char lock[sizeof launch->socket + 8];
        snprintf(lock, sizeof lock, "%s.lock", launch->socket);
        unlink(launch->socket);
        unlink(lock);
    }
    for (int i = 0; i < launch->count; i++)
        free(launch->words[i]);
    free(launch->words);
    *launch = (struct launch){0};
}
