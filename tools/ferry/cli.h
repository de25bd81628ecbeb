/* cli.h: what the commands of ferry share. A command is described once, by a table from which the
 * parser, --help, the man page and shell completion are all made. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "tensorferry.h"

enum { STATUS_DONE, STATUS_FAILED, STATUS_WRONG_CALL };

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* How long a broker may take to answer, unless --timeout says otherwise. */
#define ANSWER_SECONDS 10.0
/* clang-format off */
#define TIMEOUT_FLAG {"timeout", "SECONDS", "how long a broker may take to answer; default 10", 't'}
/* clang-format on */

struct flag {
    const char *name;  /* without its dashes */
    const char *value; /* what follows it, as --help shows that; NULL for a switch */
    const char *help;
    char letter; /* of its short form, or 0 */
};

struct call;

struct command {
    const char *name;
    const char *operands; /* as --help shows them */
    const char *summary;
    const char *details;      /* paragraphs, with a newline between two */
    const struct flag *flags; /* ends with a NULL name */
    int operands_min, operands_max;
    bool wraps_command; /* everything from the first operand on is left as it is */
    int (*run)(const struct call *call);
};

struct given_flag {
    const struct flag *flag;
    const char *value;
};

struct call {
    const struct command *command;
    char **operands; /* ends with NULL */
    int operand_count;
    struct given_flag *given;
    int given_count;
};

extern const struct command *const commands[]; /* ends with NULL */
extern const struct command send_command, recv_command, list_command, inspect_command,
    purge_command, delete_command, stats_command, top_command, ping_command, bench_command,
    doctor_command, run_command, params_command;

/* ---- call.c: a wrong call ends the program with STATUS_WRONG_CALL --------------------------- */

/** Parse the words after the command's name, and run it. */
int call_run(const struct command *command, int argc, char **argv);

_Noreturn void call_refuse(const struct call *call, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

bool call_has(const struct call *call, const char *flag);

/** The flag's last value, or NULL. */
const char *call_text(const struct call *call, const char *flag);

/** Each value of a repeated flag in turn, then NULL. `*cursor` starts at 0. */
const char *call_next(const struct call *call, const char *flag, int *cursor);

int64_t call_integer(const struct call *call, const char *flag, int64_t least, int64_t most,
                     int64_t otherwise);
double call_seconds(const struct call *call, const char *flag, double otherwise);
uint64_t call_bytes(const struct call *call, const char *flag, uint64_t otherwise);

/** "host" (the default) or "cpu", or "cuda:N". */
ferry_device call_device(const struct call *call, const char *flag);

/** Reads INDEX/COUNT, and returns whether the flag was given. */
bool call_fraction(const struct call *call, const char *flag, uint32_t *index, uint32_t *count);

/* ---- help.c ------------------------------------------------------------------------------- */

void help_overview(void);
void help_command(const struct command *command);
void help_manual(void);

/* ---- complete.c --------------------------------------------------------------------------- */

/** Print the words that may stand in place of the last of `words`. */
void complete(int count, char **words);

/* ---- main.c ------------------------------------------------------------------------------- */

const struct command *command_named(const char *name);

/** Print a sentence on standard error, with control characters escaped. Returns STATUS_FAILED. */
int fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/** Attach to the broker under the command's name. NULL once it has said why it cannot. */
ferry_client *attach(const struct call *call);

/** Pass on a fresh allocation. The program ends if that failed. */
void *must(void *allocation) __attribute__((returns_nonnull));

double seconds_now(void);
void sleep_seconds(double seconds);
