/* A prepared op is validated once, and runs whenever its client asks through a lane in shared memory. The
 * main thread makes and frees it, and sees none of its runs; in between it is the worker's.
 *
 * The worker watches a lane by spinning, and only for a short while after its last run, so that an idle
 * daemon uses no CPU. A client whose lane is not watched sends a `wake`. */
#pragma once

#include "daemon/engine/buffer.h"
#include "daemon/engine/op_task.h"
#include "daemon/engine/worker.h"
#include "proto/wire/lane.h"

struct prepared {
    struct object object;
    struct op_task *task;
    struct buffer *lane_buffer;
    struct lane *lane;
    struct work initial; /* each run starts from a copy */

    /* The worker's. */
    struct list link; /* in its lanes, while watched */
    uint32_t run;     /* the last that it took */
    bool is_running, is_closing;
    uint64_t idle_since;
};

/* On success it owns `task`, which must be filled. The lane lies at the start of `lane_buffer`. */
attnd_status prepared_new(struct op_task *task, struct buffer *lane_buffer, struct prepared **prepared,
                          attnd_error *error);

/* The rest run on the worker. */

void prepared_watch(struct prepared *prepared);

/* Starts the runs that were asked for, and returns whether there were any. */
bool prepared_poll_lanes(struct worker *worker);

void prepared_complete(struct prepared *prepared);
