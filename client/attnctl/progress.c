#include "client/attnctl/progress.h"

#include <stdbool.h>
#include <stdio.h>

#include "client/attnctl/terminal.h"
#include "os/clock.h"

#define FIRST_DELAY (300 * NS_PER_MS)
#define INTERVAL (100 * NS_PER_MS)

static struct {
    uint64_t started, due;
    bool shown;
} line;

void progress_show(const char *activity, double fraction)
{
    uint64_t now = clock_ns();

    if (!line.started) {
        line.started = now;
        line.due = terminal_is_behind(stderr) ? now + FIRST_DELAY : CLOCK_NEVER;
    }
    if (now < line.due)
        return;
    line.due = now + INTERVAL;
    line.shown = true;
    if (fraction < 0)
        fprintf(stderr, "\r%s: %.1f s\033[K", activity, (double)(now - line.started) / NS_PER_S);
    else
        fprintf(stderr, "\r%s: %.0f%%\033[K", activity, fraction < 1 ? 100 * fraction : 100);
}

void progress_clear(void)
{
    if (line.shown)
        fputs("\r\033[K", stderr);
    line.shown = false;
    line.started = 0;
}
