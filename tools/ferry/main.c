/* main.c: the ferry program, an ordinary client of the broker. This file picks the command. */
#include <locale.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "tools/ferry/cli.h"
#include "tools/ferry/progress.h"
#include "tools/ferry/text.h"

const struct command *const commands[] = {
    &send_command,   &recv_command,
    &list_command,   &inspect_command,
    &purge_command,  &delete_command,
    &stats_command,  &top_command,
    &ping_command,   &bench_command,
    &doctor_command, &run_command,
    &params_command, NULL,
};

const struct command *command_named(const char *name)
{
    for (const struct command *const *command = commands; *command; command++)
        if (strcmp((*command)->name, name) == 0)
            return *command;
    return NULL;
}

int fail(const char *format, ...)
{
    char sentence[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sentence, sizeof sentence, format, arguments);
    va_end(arguments);

    progress_erase();
    char *shown = text_escape(sentence);
    fprintf(stderr, "ferry: %s\n", shown);
    free(shown);
    return STATUS_FAILED;
}

ferry_client *attach(const struct call *call)
{
    char name[64];
    snprintf(name, sizeof name, "ferry %s", call->command->name);
    ferry_options options = {.size = sizeof options, .name = name};
    double seconds = call_seconds(call, "timeout", ANSWER_SECONDS);
    ferry_client *client;
    if (ferry_connect(&options, ferry_deadline(seconds), &client) == 0)
        return client;
    fail("%s", ferry_last_error());
    return NULL;
}

void *must(void *allocation)
{
    if (!allocation) {
        fputs("ferry: out of memory\n", stderr);
        exit(STATUS_FAILED);
    }
    return allocation;
}

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void sleep_seconds(double seconds)
{
    int64_t until = ferry_deadline(seconds);
    struct timespec moment = {until / 1000000000, until % 1000000000};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &moment, NULL);
}

static int dispatch(int argc, char **argv)
{
    if (argc == 0) {
        fail("name a command, such as send, recv or stats; `ferry --help` lists them");
        return STATUS_WRONG_CALL;
    }
    const char *word = argv[0];
    bool wants_help = !strcmp(word, "--help") || !strcmp(word, "-h") || !strcmp(word, "help");
    if (wants_help && argc > 1)
        word = argv[1];
    const struct command *command = command_named(word);

    if (command && !wants_help)
        return call_run(command, argc, argv);
    if (command) {
        help_command(command);
    } else if (wants_help && argc == 1) {
        help_overview();
    } else if (strcmp(word, "--version") == 0) {
        printf("ferry %s\n", ferry_version());
    } else if (strcmp(word, "--manual") == 0) {
        help_manual();
    } else if (strcmp(word, "--complete") == 0) {
        complete(argc - 1, argv + 1);
    } else {
        fail("there is no command '%s'; `ferry --help` lists them", word);
        return STATUS_WRONG_CALL;
    }
    return STATUS_DONE;
}

int main(int argc, char **argv)
{
    /* Names are UTF-8 whatever the locale is, and a container often has none. */
    setlocale(LC_CTYPE, "C.UTF-8");
    int status = dispatch(argc - 1, argv + 1);
    if (fflush(stdout) == EOF || ferror(stdout))
        return fail("cannot write to standard output: %m");
    return status;
}
