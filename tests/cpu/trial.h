/* A trial is one op on plain memory, lowered for a CPU device that the test drives itself. That lets a test
 * choose the threads, the slices and the batches, which a daemon would not. Whatever goes wrong fails the
 * test. */
#pragma once

#include "daemon/device/device.h"
#include "proto/op/op.h"

struct trial {
    attnd_op op;
    attnd_tensor tensors[OP_MAX_TENSORS];
    unsigned tensor_count;
    bool tables_checked; /* claimed in the job, so that wrong tables give no NaN */
    struct work work;
};

struct trial_shape {
    int64_t batch, heads, kv_heads, queries, keys, dim;
};

/* A dense tensor that the trial owns. One of a float type holds normal values, any other zeros. */
attnd_tensor *trial_tensor(struct trial *trial, attnd_dtype dtype, uint32_t rank, const int64_t *shape);

/* Adds q, k, v, out and stats to `options`. */
struct trial *trial_new_forward(attnd_dtype dtype, struct trial_shape shape, attnd_op options);

/* With dbias and dsinks if there is a bias or there are sinks. It borrows the forward trial's tensors. */
struct trial *trial_new_backward(const struct trial *forward);

struct trial *trial_new(attnd_op op);
void trial_free(struct trial *trial);

void trial_prepare(struct trial *trial, struct device *device);

/* Runs one slice, and says whether the work is done. */
bool trial_launch(struct trial *trial, struct device *device, uint64_t budget_ns);

/* Prepares, launches with no limit and releases. */
void trial_run(struct trial *trial, struct device *device);

/* Compares the outputs with float64. */
void trial_judge(const struct trial *trial);

/* Returns a hash of the outputs' bits, and then fills them with NaN. */
uint64_t trial_take_outputs(struct trial *trial);
