/* top.c: ferry top. It takes signals synchronously, so the terminal is always put back, and it
 * outlives the broker that it watches. */
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <termios.h>
#include <unistd.h>

#include "tools/ferry/report.h"
#include "tools/ferry/text.h"
#include "tools/ferry/view.h"

#define PATIENCE_SECONDS 2.0
#define INTERVAL_SECONDS_MIN 0.05
#define REST_PER_REPORT 4 /* a broker with very many channels must not do little but report */

struct top {
    const char *broker;
    ferry_client *client;
    double timeout;
    json_t *report;
    double took;   /* to get it */
    char *failure; /* why there is no report */

    bool has_screen, has_keys;
    struct termios keys_before;
    int signals;
};

static void enter_screen(struct top *top)
{
    top->has_keys = tcgetattr(STDIN_FILENO, &top->keys_before) == 0;
    if (top->has_keys) {
        struct termios keys = top->keys_before;
        keys.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
        keys.c_cc[VMIN] = 1;
        tcsetattr(STDIN_FILENO, TCSANOW, &keys);
    }
    fputs("\033[?1049h\033[?25l\033[?7l", stdout); /* the other screen; no cursor; no wrapping */
}

static void leave_screen(const struct top *top)
{
    fputs("\033[?7h\033[?25h\033[?1049l", stdout);
    fflush(stdout);
    if (top->has_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &top->keys_before);
}

static void refresh(struct top *top)
{
    json_decref(top->report);
    free(top->failure);
    top->report = NULL;
    top->failure = NULL;
    double began = seconds_now();
    ferry_options options = {.size = sizeof options, .name = "ferry top"};
    if (!top->client && ferry_connect(&options, ferry_deadline(top->timeout), &top->client) < 0) {
        top->client = NULL;
        top->failure = text_escape(ferry_last_error());
    } else if (!(top->report = report_fetch(top->client, top->broker, top->timeout))) {
        top->failure = text_escape(report_error());
        ferry_disconnect(top->client);
        top->client = NULL;
    }
    top->took = top->report ? seconds_now() - began : 0;
}

/* A `height` of 0 is that of a log, which has no end. */
static void print_frame(const struct top *top, FILE *out, size_t height)
{
    int width = terminal_columns(stdout);
    if (top->report)
        view_print(out, top->report, width, height ? 1 : VIEW_ROWS, height);
    else
        text_print_wrapped(out, top->failure, 0, 0, width ? width : INT16_MAX);
}

static void draw(const struct top *top)
{
    struct winsize size = {0};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    int height = size.ws_row ? size.ws_row : 24;
    char *frame;
    size_t bytes;
    FILE *out = must(open_memstream(&frame, &bytes));
    print_frame(top, out, (size_t)height);
    fclose(out);
    const char *line = frame;
    for (int row = 1; row <= height; row++) {
        int length = (int)strcspn(line, "\n");
        printf("\033[%dH\033[K%.*s", row, length, line);
        line += length + (line[length] == '\n');
    }
    free(frame);
}

/* Returns false when it is time to quit. */
static bool pause_until(struct top *top, double until)
{
    for (double left; fflush(stdout) == 0 && (left = until - seconds_now()) > 0;) {
        struct pollfd events[] = {{top->signals, POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}};
        char key;
        struct signalfd_siginfo signal_info;
        poll(events, top->has_keys ? 2 : 1, (int)ceil(1000 * fmin(left, 3600)));
        if (events[1].revents && (read(STDIN_FILENO, &key, 1) != 1 || key == 'q' || key == 'Q'))
            return false;
        if (!events[0].revents || read(top->signals, &signal_info, sizeof signal_info) < 0)
            continue;
        if (signal_info.ssi_signo == SIGTSTP) {
            leave_screen(top);
            raise(SIGSTOP);
            enter_screen(top);
        } else if (signal_info.ssi_signo != SIGWINCH) {
            return false;
        }
        draw(top);
    }
    return !ferror(stdout);
}

static int watch_signals(bool has_screen)
{
    sigset_t signals;
    sigemptyset(&signals);
    const int taken[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};
    for (size_t i = 0; i < COUNT_OF(taken); i++)
        sigaddset(&signals, taken[i]);
    if (has_screen) {
        sigaddset(&signals, SIGWINCH);
        sigaddset(&signals, SIGTSTP);
    }
    sigprocmask(SIG_BLOCK, &signals, NULL);
    return signalfd(-1, &signals, SFD_CLOEXEC);
}

static int run(const struct call *call)
{
    double interval = fmax(call_seconds(call, "interval", 1), INTERVAL_SECONDS_MIN);
    int64_t frames = call_integer(call, "count", 1, INT64_MAX, INT64_MAX);
    const char *terminal = getenv("TERM");
    struct top top = {
        .broker = call->operands[0],
        .timeout = call_seconds(call, "timeout", PATIENCE_SECONDS),
        .has_screen = terminal_columns(stdout) && !call_has(call, "count") &&
                      !(terminal && strcmp(terminal, "dumb") == 0),
    };
    refresh(&top);
    int status = top.report ? STATUS_DONE : fail("%s", top.failure);
    if (!status && (top.signals = watch_signals(top.has_screen)) < 0)
        status = fail("cannot watch for signals: %m");
    if (!status && top.has_screen)
        enter_screen(&top);
    while (!status) {
        if (top.has_screen)
            draw(&top);
        else
            print_frame(&top, stdout, 0);
        double rest = fmax(interval, REST_PER_REPORT * top.took);
        if (--frames == 0 || !pause_until(&top, seconds_now() + rest))
            break;
        if (!top.has_screen)
            putchar('\n');
        refresh(&top);
    }
    if (!status && top.has_screen)
        leave_screen(&top);
    json_decref(top.report);
    free(top.failure);
    ferry_disconnect(top.client);
    return status;
}

const struct command top_command = {
    .name = "top",
    .operands = "[BROKER]",
    .summary = "Watch a broker's stats live",
    .details = "Shows what `ferry stats` does, as much as fits the terminal. Press q to quit. With "
               "--count, or into a pipe, it prints one frame after another.",
    .flags = (const struct flag[]){{"interval", "SECONDS", "between frames; default 1", 'i'},
                                   {"count", "N", "stop after N frames", 'n'},
                                   {"timeout", "SECONDS",
                                    "how long a broker may take to answer; default 2", 't'},
                                   {0}},
    .operands_max = 1,
    .run = run,
};
