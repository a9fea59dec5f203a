#include "daemon/log.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "os/clock.h"

/* Clients can provoke warnings, so only so many are written in each interval. Errors always are. */
#define BURST_LINES 30
#define BURST_INTERVAL_NS (10 * NS_PER_S)

static bool stderr_is_journal(void)
{
    const char *stream = getenv("JOURNAL_STREAM");
    char expected[64];
    struct stat file;

    if (!stream || fstat(STDERR_FILENO, &file) < 0)
        return false;
    snprintf(expected, sizeof expected, "%llu:%llu", (unsigned long long)file.st_dev,
             (unsigned long long)file.st_ino);
    return strcmp(stream, expected) == 0;
}

static void log_write(enum log_priority priority, char *text)
{
    for (unsigned char *c = (unsigned char *)text; *c; c++)
        if (*c < ' ' || *c > '~')
            *c = '?';
    if (stderr_is_journal())
        fprintf(stderr, "<%d>%s\n", priority, text);
    else
        fprintf(stderr, "attnd: %s\n", text);
}

void log_line(enum log_priority priority, const char *format, ...)
{
    static uint64_t interval_start;
    static unsigned lines;
    uint64_t now = clock_ns();
    char text[1024];
    va_list arguments;

    if (now - interval_start > BURST_INTERVAL_NS) {
        if (lines > BURST_LINES) {
            snprintf(text, sizeof text, "%u lines were left out of the log", lines - BURST_LINES);
            log_write(LOG_WARNING, text);
        }
        interval_start = now;
        lines = 0;
    }
    if (priority == LOG_WARNING && ++lines > BURST_LINES)
        return;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    log_write(priority, text);
}
