/* One run of `attnctl doctor`: it prints each finding as it is made, and counts the problems. */
#pragma once

#include "client/attnctl/text.h"
#include "client/attnd.h"

struct check {
    const char *root;        /* goes before /dev and /sys; "" for this machine's own */
    const char *hip_library; /* NULL: search as the daemon does */
    attnd_options connection;
    unsigned usable_gpus;
    unsigned problems;
};

enum severity {
    FINE,
    WARNING, /* may be intended, or costs only speed */
    PROBLEM,
};

void check_report(struct check *check, enum severity severity, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* What to do about the last finding. */
void check_advise(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* What is checked. */
void check_variables(struct check *check);
void check_daemon(struct check *check);

/* The rest is each system's own. */

void check_gpus(struct check *check);
void check_limits(struct check *check);

/* False, with the problem reported, if this user may not use the socket that is there. */
bool check_socket_access(struct check *check, const char *path);

/* Where to read the daemon's log. */
extern const char check_log_place[];
