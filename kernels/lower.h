/* Lowering turns a validated op into a job. The daemon and direct mode share it. Any thread. */
#pragma once

#include "kernels/job.h"
#include "proto/op/validate.h"

enum access {
    ACCESS_READ = 1 << 0, /* also set for an output that is written only in part */
    ACCESS_WRITE = 1 << 1,
};

/* What lies behind one view. */
struct extent {
    bool on_host; /* the view's address is in this process, and a card must pin or stage it */
    uint8_t access;
    int64_t shape[4]; /* batch, head, row, column; 1 along an axis whose stride is 0, unless it is empty */
};

/* Fills the job and, by job_view_number(), its extents. A tensor lies at its offset into its buffer's data,
 * or else at its own `data`, which is taken to be on the device. `shape` must not be empty. With the daemon's
 * sequences, k, v, their scales and their tables are left for the daemon to fill.
 *
 * If `buffers` is not NULL, it receives the buffer behind each view, or NULL. */
void lower_op(const struct op *op, const struct op_shape *shape, struct job *job,
              struct extent extents[JOB_VIEWS], attnd_buffer *buffers[JOB_VIEWS]);
