/* A plan is what one `attnctl submit` asks of the daemon: a few ops and their tensors. It is made from
 * the inputs' shapes alone, and borrows the inputs until it has been loaded. */
#pragma once

#include "client/attnctl/files/output.h"
#include "client/attnctl/flags.h"
#include "client/attnctl/inputs.h"

#define PLAN_MAX_TENSORS 22
#define PLAN_MAX_OPS 3

struct plan_options {
    struct op_flags flags;
    bool save_stats, save_dropout_mask, fp32_out;
};

struct plan_tensor {
    attnd_tensor tensor;
    const struct input *source; /* NULL: an output */
    const char *saved_name;     /* NULL: it stays out of the output file */
    uint32_t added_axes;        /* leading axes of length 1 that the op needs and the files lack */
};

struct submit_plan {
    struct plan_tensor tensors[PLAN_MAX_TENSORS];
    unsigned tensor_count;
    attnd_op ops[PLAN_MAX_OPS];
    unsigned op_count;
};

/* These fill a zeroed plan. They check only what planning depends on, and the daemon checks the rest. */
attnd_status plan_attention(struct submit_plan *plan, const struct plan_options *options,
                            const struct inputs *inputs, attnd_error *error);
attnd_status plan_merge(struct submit_plan *plan, const struct plan_options *options,
                        const struct inputs parts[2], attnd_error *error);

/* Gives every tensor shared memory, which lasts as long as the client, and copies the inputs in. */
attnd_status plan_load(struct submit_plan *plan, attnd_client *client, attnd_error *error);

attnd_status plan_save(const struct submit_plan *plan, const struct output *output, attnd_error *error);
