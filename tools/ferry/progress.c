/* progress.c: a process has one terminal, so this state is static. Main thread only. */
#include "tools/ferry/progress.h"

#include <inttypes.h>
#include <stdlib.h>

#include "tools/ferry/cli.h"
#include "tools/ferry/text.h"

#define REDRAW_SECONDS 0.1
#define FIGURES_WIDTH 48 /* everything on the line but the bar */
#define BAR_WIDTH_MAX 40

static struct {
    const char *verb;
    uint64_t total, done;
    double began, drawn;
    bool is_shown;
} line;

void progress_erase(void)
{
    if (line.is_shown)
        fputs("\r\033[K", stderr);
    line.is_shown = false;
}

void progress_wait(const char *what, const char *channel)
{
    int columns = terminal_columns(stderr);
    if (columns < FIGURES_WIDTH)
        return;
    progress_erase();
    char *name = text_escape(channel);
    text_print_within(stderr, name, columns - 1 - fprintf(stderr, "waiting for %s ", what));
    free(name);
    line.is_shown = true;
}

static void draw(double now)
{
    int width = terminal_columns(stderr) - FIGURES_WIDTH;
    line.drawn = now;
    if (width < 0)
        return;
    if (width > BAR_WIDTH_MAX)
        width = BAR_WIDTH_MAX;
    double share = line.total ? (double)line.done / (double)line.total : 1;
    char bar[BAR_WIDTH_MAX + 1] = "";
    for (int i = 0; i < width; i++)
        bar[i] = i < (int)(share * width) ? '#' : '-';
    fprintf(stderr, "\r%s [%s] %3.0f%% of %s  %s\033[K", line.verb, bar, 100 * share,
            figure_bytes((double)line.total).text,
            line.done ? figure_rate((double)line.done / (now - line.began)).text : "");
    line.is_shown = true;
}

void progress_begin(const char *verb, uint64_t total_bytes)
{
    line.verb = verb;
    line.total = total_bytes;
    line.done = 0;
    line.began = seconds_now();
    draw(line.began);
}

void progress_add(uint64_t bytes)
{
    line.done += bytes;
    double now = seconds_now();
    if (now - line.drawn >= REDRAW_SECONDS || (bytes && line.done == line.total))
        draw(now);
}

void progress_end(const char *verb, uint64_t tensors)
{
    progress_erase();
    if (terminal_columns(stderr))
        fprintf(stderr, "%s %" PRIu64 " tensor%s, %s, in %s\n", verb, tensors,
                tensors == 1 ? "" : "s", figure_bytes((double)line.total).text,
                figure_time(seconds_now() - line.began).text);
}
