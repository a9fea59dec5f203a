/* One run of `attnctl doctor`: it prints each finding as it is made, and counts the problems. */
#pragma once

#include <glob.h>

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

/* Lists the paths under the root that match, in numeric order. The caller frees `found`, even if it is empty.
 */
void check_glob(const struct check *check, const char *pattern, glob_t *found);

/* Whether this process may read and write a file that exists. If not, it is a problem, with its remedy. */
bool check_access(struct check *check, const char *path);

/* What is checked. */
void check_amd(struct check *check);
void check_nvidia(struct check *check);
void check_environment(struct check *check);
void check_daemon(struct check *check);
