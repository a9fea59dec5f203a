/* The service manager, if one started the daemon. libsystemd is loaded only then, so that one binary runs
 * with systemd and without. Main thread. */
#pragma once

#include "proto/op/attnd_op.h"

struct manager {
    int socket;           /* that it has bound for us, or -1 */
    uint64_t watchdog_ns; /* how long it lets us be silent; 0: for ever */
    int (*notify)(int unset_environment, const char *state);
};

/* It changes the environment, so it comes before any other thread. */
attnd_status manager_init(struct manager *manager, attnd_error *error);

/* `format` gives lines of sd_notify(3). */
void manager_notify(const struct manager *manager, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
