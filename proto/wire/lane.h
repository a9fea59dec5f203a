/* A lane is the shared memory through which a client triggers a prepared op and learns its result, with no
 * system call while both sides are busy. Its layout is part of the protocol. The client can write any of it
 * at any time, so the daemon reads only the client's half, and takes no address from it.
 *
 * Neither side may miss the other's going to sleep. Each therefore stores its own word and then loads the
 * other's flag, while the sleeper stores its flag and then loads the word, all sequentially consistent. */
#pragma once

#include <stdatomic.h>

#include "proto/op/attnd_op.h"

struct lane {
    /* The client's half. */
    _Atomic uint32_t requested;     /* changed to ask for a run */
    _Atomic uint32_t client_sleeps; /* on `completed`, as a futex */
    char unused[120];

    /* The daemon's half. */
    _Atomic uint32_t completed; /* set to `requested` once the fields below are that run's */
    _Atomic uint32_t watched;   /* while it is 0, a request is noticed only after a `wake` */
    uint32_t status;
    uint32_t batch;
    uint64_t queued_ns;
    uint64_t device_ns;
    char message[504]; /* if status is not 0 */
};

_Static_assert(offsetof(struct lane, completed) == 128 && sizeof(struct lane) == 664,
               "fixed by the protocol");

/* Sleeps while `completed` is `stale`, for at most that long. */
void lane_sleep(struct lane *lane, uint32_t stale, uint64_t timeout_ns);

/* Publishes a run's results, and wakes the client if it sleeps. */
void lane_complete(struct lane *lane, uint32_t run);
