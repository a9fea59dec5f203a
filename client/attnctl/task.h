/* A task is what one `attnctl submit` asks of the daemon: a few ops and their tensors. It is planned from
 * the inputs' shapes alone, and borrows the inputs until it has been loaded. */
#pragma once

#include "client/attnctl/files/output.h"
#include "client/attnctl/flags.h"
#include "client/attnctl/inputs.h"

#define TASK_MAX_TENSORS 22
#define TASK_MAX_OPS 3

struct task_options {
    struct op_flags flags;
    bool save_stats, save_dropout_mask, fp32_out;
};

struct task_tensor {
    attnd_tensor tensor;
    const struct input *source; /* NULL: an output */
    const char *saved_name;     /* NULL: it stays out of the output file */
    uint32_t added_axes;        /* leading axes of length 1 that the op needs and the files lack */
};

struct task {
    struct task_tensor tensors[TASK_MAX_TENSORS];
    unsigned tensor_count;
    attnd_op ops[TASK_MAX_OPS];
    unsigned op_count;
};

/* These fill a zeroed task. The daemon is left to judge whatever planning does not depend on. */
attnd_status task_plan(struct task *task, const struct task_options *options, const struct inputs *inputs,
                       attnd_error *error);
attnd_status task_plan_merge(struct task *task, const struct task_options *options,
                             const struct inputs parts[2], attnd_error *error);

/* Gives every tensor shared memory, which lasts as long as the client, and copies the inputs in. */
attnd_status task_load(struct task *task, attnd_client *client, attnd_error *error);

attnd_status task_save(const struct task *task, const struct output *output, attnd_error *error);
