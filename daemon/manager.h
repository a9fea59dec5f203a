/* Whoever runs the daemon: a service manager, or a person at a terminal. libsystemd is loaded only for the
 * first, so that one binary runs with systemd and without. Main thread. */
#pragma once

#include "proto/op/attnd_op.h"

struct manager {
    int socket;                                              /* that it has bound for us, or -1 */
    uint64_t watchdog_ns;                                    /* how long it lets us be silent; 0: for ever */
    int (*notify)(int unset_environment, const char *state); /* NULL if nobody listens */
};

#define MANAGER_SIGNALS 3

/* A signal that stops the daemon, or has it read its settings again. */
struct manager_signal {
    int number;
    const char *name;
    bool reloads;
};

extern const struct manager_signal manager_signals[MANAGER_SIGNALS];

/* Sets what a daemon needs of its process, before all else. */
void manager_prepare_process(void);

/* It changes the environment, so it comes before any other thread. */
attnd_status manager_init(struct manager *manager, attnd_error *error);

/* `state` has lines of sd_notify(3). */
static inline void manager_notify(const struct manager *manager, const char *state)
{
    if (manager->notify)
        manager->notify(false, state);
}
