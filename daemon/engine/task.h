/* A task is anything that the main thread asks of another. The main thread fills it and posts it; from then
 * until `finish` is called, back on the main thread, that thread may only cancel it. */
#pragma once

#include <stdatomic.h>

#include "base/list.h"
#include "proto/op/attnd_op.h"

struct sequence_use {
    struct sequence *sequence;
    bool is_chained; /* the client did not know yet how its last append to the sequence went */
    struct task *task;
    struct list link; /* in the sequence's uses, while the task is on its queue */
};

struct task {
    struct list link;
    struct queue *queue; /* where it waits its turn; NULL: it runs as soon as it arrives */

    /* NULL in an op_task. ATTND_PENDING means, on a queue, that it has taken one step and is to be run again,
     * if it is not given up first. Otherwise it means that it will call worker_finish() later. */
    attnd_status (*run)(struct task *task);
    void (*finish)(struct task *task);
    void *context;       /* for `finish` */
    bool waits_for_disk; /* its next step is of no use until the disk tier has moved on */

    /* If an append to one of these sequences fails ahead of it, so does the task. */
    struct sequence_use *uses;
    unsigned use_count;
    bool appends;

    atomic_bool cancelled;
    uint64_t deadline_ns; /* 0: none */
    attnd_error error;    /* the outcome. A task that is posted with a failure only passes it on. */
};

static inline bool task_has_failed(const struct task *task)
{
    return task->error.status != ATTND_OK;
}
