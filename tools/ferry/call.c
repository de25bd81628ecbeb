/* call.c: parse a command line by its command's table, and read the values of its flags. */
#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tools/ferry/cli.h"

#define FLAGS_MAX 62
#define FIRST_FLAG 256 /* getopt's number for flags[0], above every letter */

void call_refuse(const struct call *call, const char *format, ...)
{
    char cause[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    fail("%s; see `ferry %s --help`", cause, call->command->name);
    exit(STATUS_WRONG_CALL);
}

static const struct flag *flag_for(const struct command *command, int code)
{
    for (int i = 0; command->flags[i].name; i++)
        if (code == FIRST_FLAG + i || (code && code == command->flags[i].letter))
            return &command->flags[i];
    return NULL;
}

/* Returns false if the caller asks for help. */
static bool parse_flags(struct call *call, int argc, char **argv)
{
    const struct command *command = call->command;
    struct option options[FLAGS_MAX + 2] = {{"help", no_argument, NULL, 'h'}};
    char letters[2 * FLAGS_MAX + 4] = "";
    /* A leading '-' hands operands over in place, whatever POSIXLY_CORRECT says. */
    char *end = stpcpy(letters, command->wraps_command ? "+:h" : "-:h");
    for (int i = 0; i < FLAGS_MAX && command->flags[i].name; i++) {
        const struct flag *flag = &command->flags[i];
        options[i + 1] = (struct option){flag->name, flag->value ? required_argument : no_argument,
                                         NULL, FIRST_FLAG + i};
        if (flag->letter)
            *end++ = flag->letter;
        if (flag->letter && flag->value)
            *end++ = ':';
    }

    for (int code; (code = getopt_long(argc, argv, letters, options, NULL)) != -1;) {
        const struct flag *flag = flag_for(command, code == ':' || code == '?' ? optopt : code);
        if (code == 'h')
            return false;
        if (code == 1)
            call->operands[call->operand_count++] = optarg;
        else if (!flag && optopt)
            call_refuse(call, "there is no option -%c", optopt);
        else if (!flag)
            call_refuse(call, "there is no option %s", argv[optind - 1]);
        else if (code == ':')
            call_refuse(call, "--%s needs a value (%s)", flag->name, flag->value);
        else if (code == '?')
            call_refuse(call, "--%s takes no value", flag->name);
        else
            call->given[call->given_count++] = (struct given_flag){flag, optarg ? optarg : ""};
    }
    while (optind < argc)
        call->operands[call->operand_count++] = argv[optind++];
    return true;
}

int call_run(const struct command *command, int argc, char **argv)
{
    size_t letters = 0; /* one word may hold many short flags */
    for (int i = 0; i < argc; i++)
        letters += strlen(argv[i]);
    struct call call = {.command = command,
                        .operands = must(calloc((size_t)argc + 1, sizeof *call.operands)),
                        .given = must(calloc(letters + 1, sizeof *call.given))};
    int status = STATUS_DONE;
    if (!parse_flags(&call, argc, argv))
        help_command(command);
    else if (call.operand_count < command->operands_min)
        call_refuse(&call, "%s needs %s", command->name, command->operands);
    else if (call.operand_count > command->operands_max)
        call_refuse(&call, "'%s' is one argument too many", call.operands[command->operands_max]);
    else
        status = command->run(&call);
    free(call.operands);
    free(call.given);
    return status;
}

const char *call_next(const struct call *call, const char *flag, int *cursor)
{
    while (*cursor < call->given_count) {
        const struct given_flag *given = &call->given[(*cursor)++];
        if (strcmp(given->flag->name, flag) == 0)
            return given->value;
    }
    return NULL;
}

const char *call_text(const struct call *call, const char *flag)
{
    const char *last = NULL;
    int cursor = 0;
    for (const char *value; (value = call_next(call, flag, &cursor));)
        last = value;
    return last;
}

bool call_has(const struct call *call, const char *flag)
{
    return call_text(call, flag) != NULL;
}

/* Reads a whole number that `stop` follows, and returns what comes after that; else NULL. */
static const char *scan_integer(const char *text, char stop, int64_t least, int64_t most,
                                int64_t *value)
{
    char *end;
    errno = 0;
    *value = strtoll(text, &end, 10);
    bool is_valid = !errno && end != text && *end == stop && *value >= least && *value <= most;
    return is_valid ? end + 1 : NULL;
}

int64_t call_integer(const struct call *call, const char *flag, int64_t least, int64_t most,
                     int64_t otherwise)
{
    const char *text = call_text(call, flag);
    int64_t value = otherwise;
    if (text && !scan_integer(text, '\0', least, most, &value))
        call_refuse(call, "--%s takes a whole number from %" PRId64 " to %" PRId64 ", not '%s'",
                    flag, least, most, text);
    return value;
}

double call_seconds(const struct call *call, const char *flag, double otherwise)
{
    const char *text = call_text(call, flag);
    if (!text)
        return otherwise;
    char *unit;
    double seconds = strtod(text, &unit);
    if (unit == text || isnan(seconds) || seconds < 0 || (*unit && strcmp(unit, "s") != 0))
        call_refuse(call, "--%s takes seconds, such as 30 or 0.5, not '%s'", flag, text);
    return seconds;
}

uint64_t call_bytes(const struct call *call, const char *flag, uint64_t otherwise)
{
    static const char prefixes[] = "KMGT";
    const char *text = call_text(call, flag);
    if (!text)
        return otherwise;
    char *unit;
    double bytes = strtod(text, &unit);
    unit += strspn(unit, " ");
    const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;
    if (prefix) {
        /* As in ferryd's configuration: G and GiB are binary, GB is decimal. */
        bool is_decimal = toupper((unsigned char)unit[1]) == 'B';
        bytes *= pow(is_decimal ? 1000 : 1024, (double)(prefix - prefixes + 1));
        unit += tolower((unsigned char)unit[1]) == 'i' ? 2 : 1;
    }
    if (!(bytes >= 1 && bytes < 0x1p62) || (*unit && strcasecmp(unit, "B") != 0))
        call_refuse(call, "--%s takes a size, such as 512MiB or 1.5G, not '%s'", flag, text);
    return (uint64_t)bytes;
}

ferry_device call_device(const struct call *call, const char *flag)
{
    const char *text = call_text(call, flag);
    int64_t ordinal;
    if (!text || strcmp(text, "host") == 0 || strcmp(text, "cpu") == 0)
        return FERRY_HOST;
    if (strncmp(text, "cuda:", 5) != 0 || !scan_integer(text + 5, '\0', 0, INT16_MAX, &ordinal))
        call_refuse(call, "--%s takes host or cuda:N, not '%s'", flag, text);
    return FERRY_CUDA((ferry_device)ordinal);
}

bool call_fraction(const struct call *call, const char *flag, uint32_t *index, uint32_t *count)
{
    const char *text = call_text(call, flag);
    if (!text)
        return false;
    int64_t first, second;
    const char *rest = scan_integer(text, '/', 0, FERRY_PARTS_MAX - 1, &first);
    if (!rest || !scan_integer(rest, '\0', first + 1, FERRY_PARTS_MAX, &second))
        call_refuse(call,
                    "--%s takes INDEX/COUNT, from 0/4 to 3/4 for four parts (%d at most), not '%s'",
                    flag, FERRY_PARTS_MAX, text);
    *index = (uint32_t)first;
    *count = (uint32_t)second;
    return true;
}
