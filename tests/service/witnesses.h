/* Witnesses are client processes that verify their results all the while that others are killed. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/types.h>

#define WITNESSES 2

/* In memory that they share with the test. */
struct witnesses {
    pid_t pids[WITNESSES];
    atomic_uint verified[WITNESSES], interruptions;
    atomic_uint found_blocks, refusals; /* of those that compute prefixes */
    atomic_bool may_leave;
};

extern struct witnesses *witnesses;

/* Each runs `witness`, which returns once it may leave. This returns when each has verified a result. */
void witnesses_start(void (*witness)(unsigned index, bool expects_restarts), bool expects_restarts);

/* Until each has verified another result. */
void witnesses_await_progress(void);

/* Does that, and ends them. Returns how many results they verified in all. */
unsigned witnesses_finish(void);
