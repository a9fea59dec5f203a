/* The daemon's log: lines on stderr, with priorities when that is the journal. A line never holds tensor
 * data. Only the main thread logs. */
#pragma once

/* As syslog numbers them. */
enum log_priority {
    LOG_ERR = 3,
    LOG_WARNING = 4,
    LOG_INFO = 6,
};

/* Control characters are replaced, and a flood is cut short. */
void log_line(enum log_priority priority, const char *format, ...) __attribute__((format(printf, 2, 3)));
