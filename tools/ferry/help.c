/* help.c: --help and the man page, both made from the commands' tables. */

#include "tools/ferry/cli.h"
#include "tools/ferry/text.h"

#define WIDTH 79
#define HELP_COLUMN 26

static const char channels[] =
    "A CHANNEL is mailbox/NAME (one owner), queue/NAME (competing receivers) or topic/NAME (every "
    "receiver gets each version), with @BROKER appended if its home is another broker. A BROKER is "
    "a peer's name or HOST:PORT.";

static const char environment[] =
    "FERRY_SOCKET names the socket of this host's broker, and FERRY_NAMESPACE the namespace.";

static const char statuses[] =
    "The exit status is 0 when done, 1 on failure and 2 for a wrong call.";

void help_overview(void)
{
    puts("Usage: ferry COMMAND [OPTION...] [ARGUMENT...]\n\n"
         "Move tensors through a tensorferry broker, and look into it.\n");
    for (const struct command *const *command = commands; *command; command++)
        printf("  %-9s %s\n", (*command)->name, (*command)->summary);
    const char *const paragraphs[] = {channels, environment, statuses,
                                      "`ferry COMMAND --help` lists a command's options, and "
                                      "`ferry --version` gives the version."};
    for (size_t i = 0; i < COUNT_OF(paragraphs); i++) {
        putchar('\n');
        text_print_wrapped(stdout, paragraphs[i], 0, 0, WIDTH);
    }
}

void help_command(const struct command *command)
{
    printf("Usage: ferry %s [OPTION...]%s%s\n\n%s.\n\n", command->name,
           *command->operands ? " " : "", command->operands, command->summary);
    text_print_wrapped(stdout, command->details, 0, 0, WIDTH);
    putchar('\n');
    for (const struct flag *flag = command->flags; flag->name; flag++) {
        int at = flag->letter ? printf("  -%c, --%s", flag->letter, flag->name)
                              : printf("  --%s", flag->name);
        if (flag->value)
            at += printf(" %s", flag->value);
        if (at > HELP_COLUMN - 2)
            at = printf("\n") - 1;
        printf("%*s", HELP_COLUMN - at, "");
        text_print_wrapped(stdout, flag->help, HELP_COLUMN, HELP_COLUMN, WIDTH);
    }
}

/* Text as roff wants it: `code` turns bold, and a newline begins a paragraph. */
static void roff(const char *text)
{
    bool is_code = false;
    for (fputs("\\&", stdout); *text; text++) {
        if (*text == '`')
            fputs((is_code = !is_code) ? "\\fB" : "\\fR", stdout);
        else if (*text == '\n')
            fputs("\n.PP\n\\&", stdout);
        else if (*text == '-' || *text == '\\')
            fputs(*text == '-' ? "\\-" : "\\e", stdout);
        else
            putchar(*text);
    }
}

static void manual_command(const struct command *command)
{
    printf(".SS ferry %s \\fR[\\fIOPTION\\fR...] ", command->name);
    roff(command->operands);
    printf("\n%s.\n.PP\n", command->summary);
    roff(command->details);
    for (const struct flag *flag = command->flags; flag->name; flag++) {
        fputs("\n.TP\n\\fB", stdout);
        if (flag->letter)
            printf("\\-%c\\fR, \\fB", flag->letter);
        fputs("\\-\\-", stdout);
        roff(flag->name);
        printf("\\fR \\fI%s\\fR\n", flag->value ? flag->value : "");
        roff(flag->help);
    }
    putchar('\n');
}

void help_manual(void)
{
    printf(".TH FERRY 1 \"\" \"tensorferry %s\"\n.nh\n.ad l\n.SH NAME\n"
           "ferry \\- move tensors through a tensorferry broker, and look into it\n"
           ".SH SYNOPSIS\n.B ferry\n\\fICOMMAND\\fR [\\fIOPTION\\fR...] [\\fIARGUMENT\\fR...]\n"
           ".SH DESCRIPTION\n%s\n.SH COMMANDS\n",
           FERRY_VERSION, channels);
    for (const struct command *const *command = commands; *command; command++)
        manual_command(*command);
    printf(".SH ENVIRONMENT\n%s\n.SH EXIT STATUS\n%s\n"
           ".SH SEE ALSO\n.BR ferryd (8),\n.BR tensorferry (3)\n",
           environment, statuses);
}
