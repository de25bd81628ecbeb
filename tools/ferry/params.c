/* params.c: ferry params serve, which runs a parameter server for one job after another. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "tensorferry_params.h"
#include "tools/ferry/cli.h"

#define SIGNAL_CHECK_SECONDS 0.5

static volatile sig_atomic_t is_stopping;

static void stop(int signal_number)
{
    (void)signal_number;
    is_stopping = 1;
}

/* Returns how the job ended, or 0 if a signal came first. */
static int await_job(ferry_params_server *server)
{
    int rc;
    do
        rc = ferry_params_server_wait(server, ferry_deadline(SIGNAL_CHECK_SECONDS));
    while (rc == -ETIMEDOUT && !is_stopping);
    return rc == -ETIMEDOUT ? 0 : rc;
}

static int run(const struct call *call)
{
    if (strcmp(call->operands[0], "serve") != 0)
        call_refuse(call, "there is no 'params %s': the command is `ferry params serve NAME`",
                    call->operands[0]);
    const char *name = call->operands[1];
    ferry_params_server_options options = {
        .size = sizeof options,
        .checkpoints = call_text(call, "checkpoints"),
        .threads = (uint32_t)call_integer(call, "threads", 1, FERRY_PARAMS_THREADS_MAX, 0),
        .device = call_device(call, "device"),
    };
    ferry_client *client = attach(call);
    if (!client)
        return STATUS_FAILED;
    signal(SIGINT, stop);
    signal(SIGTERM, stop);
    signal(SIGXFSZ, SIG_IGN); /* so that `ulimit -f` fails a checkpoint like any full disk */

    int status = STATUS_DONE;
    do {
        ferry_params_server *server;
        int rc =
            ferry_params_serve(client, name, &options, ferry_deadline(ANSWER_SECONDS), &server);
        if (rc < 0) {
            fail("%s", ferry_last_error());
            status = rc == -EINVAL ? STATUS_WRONG_CALL : STATUS_FAILED;
            break;
        }
        printf("parameter server %s is waiting for a job\n", name);
        fflush(stdout);
        if (await_job(server) < 0) {
            fail("the job failed: %s", ferry_last_error());
            status = call_has(call, "once") ? STATUS_FAILED : STATUS_DONE;
        }
        ferry_params_server_close(server);
    } while (!is_stopping && !call_has(call, "once"));
    ferry_disconnect(client);
    return status;
}

const struct command params_command = {
    .name = "params",
    .operands = "serve NAME",
    .summary = "Run a parameter server",
    .details =
        "Trainers on this host list it as NAME, and others as NAME@BROKER. They tell it their "
        "number, their keys and the optimizer.\n"
        "It serves one job after another, until SIGINT or SIGTERM. A job that fails is "
        "reported, and the next may then join.",
    .flags =
        (const struct flag[]){
            {"device", "DEVICE", "sum and keep parameters on host, the default, or on cuda:N", 0},
            {"threads", "N", "host threads for that; by default one for each core, at most 8", 0},
            {"checkpoints", "FOLDER", "where it saves and restores; by default the current folder",
             0},
            {"once", NULL, "serve one job, and exit with 1 if that failed", 0},
            {0}},
    .operands_min = 2,
    .operands_max = 2,
    .run = run,
};
