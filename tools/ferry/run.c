/* run.c: ferry run. This process stays between the launcher and the job, as the parent of both the
 * job and its broker. It takes signals synchronously, so none can fall between two steps. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/ferry/launch.h"
#include "tools/ferry/node.h"

#define DRAIN_SECONDS 10.0

enum { STATUS_CANNOT_RUN = 126, STATUS_NOT_FOUND = 127, STATUS_SIGNALLED = 128 };

static const int passed_on[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM};

static _Noreturn void become_job(char **words, const sigset_t *mask, pid_t parent)
{
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (getppid() != parent)
        _exit(STATUS_FAILED);
    sigprocmask(SIG_SETMASK, mask, NULL);
    execvp(words[0], words);
    int status = errno == ENOENT ? STATUS_NOT_FOUND : STATUS_CANNOT_RUN;
    fail("cannot run %s: %m; check the command after --", words[0]);
    _exit(status);
}

/* Returns the job's exit status, as a shell would give it. */
static int supervise(pid_t job, struct launch *broker, const sigset_t *signals)
{
    for (;;) {
        siginfo_t info;
        int number = sigwaitinfo(signals, &info), ending;
        /* A terminal sends Ctrl-C to the job as well, and a second one often means "skip the
         * checkpoint". */
        bool job_has_it = number > 0 && info.si_code == SI_KERNEL &&
                          (number == SIGINT || number == SIGQUIT) && getpgid(job) == getpgrp();
        if (number > 0 && number != SIGCHLD && !job_has_it)
            kill(job, number);
        if (broker->pid && waitpid(broker->pid, &ending, WNOHANG) > 0) {
            broker->pid = 0;
            fail("the job's broker has ended (%s); calls to it now fail",
                 WIFSIGNALED(ending) ? strsignal(WTERMSIG(ending)) : "it exited");
        }
        if (waitpid(job, &ending, WNOHANG) > 0)
            return WIFSIGNALED(ending) ? STATUS_SIGNALLED + WTERMSIG(ending) : WEXITSTATUS(ending);
    }
}

/* Peers may still have to pull what the job sent. Any signal ends the wait. */
static void drain(struct launch *broker, const sigset_t *signals)
{
    kill(broker->pid, SIGTERM);
    while (waitpid(broker->pid, NULL, WNOHANG) == 0) {
        int number = sigwaitinfo(signals, NULL);
        if (number > 0 && number != SIGCHLD)
            return;
    }
    broker->pid = 0;
}

static void configure(const struct call *call, struct launch *broker, const struct node *node,
                      const char *key_file)
{
    if (call_has(call, "config"))
        launch_add(broker, "--config", "%s", call_text(call, "config"));
    if (call_has(call, "host-pool"))
        launch_add(broker, "--set", "pool.host.size=%s", call_text(call, "host-pool"));
    const char *name = node ? node->name : call_text(call, "name");
    if (name)
        launch_add(broker, "--set", "broker.name=%s", name);
    if (node) {
        bool is_ipv6 = strchr(node->host, ':') && node->host[0] != '[';
        launch_add(broker, "--set", is_ipv6 ? "fabric.listen=[%s]:0" : "fabric.listen=%s:0",
                   node->host);
        launch_add(broker, "--set", "fabric.key_file=%s", key_file);
        launch_add(broker, "--set", "fabric.rendezvous=%s", node->folder);
        launch_add(broker, "--set", "broker.drain_timeout=%.3fs",
                   call_seconds(call, "drain-timeout", DRAIN_SECONDS));
    }
    int cursor = 0;
    for (const char *setting; (setting = call_next(call, "set", &cursor));)
        launch_add(broker, "--set", "%s", setting);
}

/* A job that does not exist yet cannot have had the terminal's Ctrl-C. Returns the signal, or 0. */
static int take_interruption(void)
{
    sigset_t stopping;
    sigemptyset(&stopping);
    sigaddset(&stopping, SIGINT);
    sigaddset(&stopping, SIGQUIT);
    int number = sigtimedwait(&stopping, NULL, &(struct timespec){0});
    struct sigaction action;
    return number > 0 && sigaction(number, NULL, &action) == 0 && action.sa_handler != SIG_IGN
               ? number
               : 0;
}

static int run_job(const struct call *call, struct launch *broker, const sigset_t *signals,
                   const sigset_t *job_mask)
{
    if (!launch_start(broker))
        return fail("the broker did not start, so %s was not run", call->operands[0]);
    int interruption = take_interruption();
    if (interruption)
        return STATUS_SIGNALLED + interruption;
    setenv("FERRY_SOCKET", broker->socket, true);
    if (!call_has(call, "config") && !call_has(call, "set"))
        unsetenv("FERRY_NAMESPACE"); /* it was meant for another broker */

    pid_t self = getpid(), job = fork();
    if (job < 0)
        return fail("cannot start %s: %m", call->operands[0]);
    if (job == 0)
        become_job(call->operands, job_mask, self);
    int status = supervise(job, broker, signals);
    if (status == STATUS_DONE && broker->pid)
        drain(broker, signals);
    return status;
}

static void check_flags(const struct call *call, const char *key_file)
{
    static const char *const for_clusters[] = {"rendezvous", "address", "drain-timeout"};
    for (size_t i = 0; i < COUNT_OF(for_clusters); i++)
        if (!key_file && call_has(call, for_clusters[i]))
            call_refuse(call, "--%s is for a job on several nodes, which needs --key-file",
                        for_clusters[i]);
    const char *name = call_text(call, "name");
    if (name && (!*name || *name == '.' || strchr(name, '/')))
        call_refuse(call, "--name takes letters, digits, dots and dashes, not '%s'", name);
    call_bytes(call, "host-pool", 0);
    call_seconds(call, "drain-timeout", 0);
}

static int run(const struct call *call)
{
    const char *key_file = call_text(call, "key-file");
    if (!key_file && getenv("FERRY_KEY_FILE") && *getenv("FERRY_KEY_FILE"))
        key_file = getenv("FERRY_KEY_FILE");
    check_flags(call, key_file);

    sigset_t signals, job_mask;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    for (size_t i = 0; i < COUNT_OF(passed_on); i++)
        sigaddset(&signals, passed_on[i]);
    signal(SIGCHLD, SIG_DFL); /* if it were ignored, no status could be collected */
    sigprocmask(SIG_BLOCK, &signals, &job_mask);

    struct node node;
    if (key_file && node_join(call, key_file, &node))
        return STATUS_FAILED;
    if (key_file)
        setenv("FERRY_BROKER", node.name, true);
    struct launch broker = {0};
    configure(call, &broker, key_file ? &node : NULL, key_file);
    int status = run_job(call, &broker, &signals, &job_mask);
    launch_stop(&broker);
    if (key_file)
        node_leave(&node);
    return status;
}

const struct command run_command = {
    .name = "run",
    .operands = "-- COMMAND...",
    .summary = "Run a job with a private broker",
    .details = "Starts a broker, waits until it is ready, and runs COMMAND with FERRY_SOCKET set. "
               "Signals go on to the job, its exit status comes back, and the broker is removed.\n"
               "For several nodes, start it once on each (under srun, or around torchrun) with the "
               "same --key-file on a shared file system. The brokers are then named node-0, node-1 "
               "and so on, by the launcher's node rank or else in order of arrival, and reach each "
               "other by those names. FERRY_BROKER tells the job its own.",
    .flags =
        (const struct flag[]){
            {"host-pool", "SIZE", "of the host pool, such as 8GiB", 0},
            {"set", "SECTION.KEY=VALUE", "any setting of ferryd; may be repeated", 0},
            {"config", "FILE", "a configuration file for ferryd", 0},
            {"key-file", "FILE", "link up with the job's other nodes; default: $FERRY_KEY_FILE", 0},
            {"name", "NAME", "of this broker", 0},
            {"address", "HOST",
             "where it listens; default: this host's address on the way to the job's master", 0},
            {"rendezvous", "FOLDER",
             "where the brokers find each other; default: one for this job, beside the key", 0},
            {"drain-timeout", "SECONDS",
             "how long after a successful job its messages wait for other nodes; default 10", 0},
            {0}},
    .operands_min = 1,
    .operands_max = INT_MAX,
    .wraps_command = true,
    .run = run,
};
