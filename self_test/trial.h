/* A trial is one of the self-test's cases as it runs: its name, its tensors and the device. One thread. */
#pragma once

#include "reference/noise.h"
#include "self_test/self_test.h"

#define TRIAL_MAX_TENSORS 32

struct trial {
    struct self_test_device *device;
    attnd_error *error;
    struct noise noise;
    char name[80];

    attnd_tensor tensors[TRIAL_MAX_TENSORS];
    unsigned tensor_count;
    size_t bytes;
    _Alignas(16) char memory[SELF_TEST_BYTES];
};

/* Starts a case, and forgets the last one's tensors. */
void trial_begin(struct trial *trial, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define DENSE(dtype, ...) \
    attnd_tensor_dense(dtype, ARRAY_SIZE(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

/* These give a dense tensor memory. An input is random, and an output holds what no op would write. */
attnd_tensor *trial_input(struct trial *trial, attnd_tensor tensor);
attnd_tensor *trial_output(struct trial *trial, attnd_tensor tensor);

/* An int32 input that counts down from `first`. */
attnd_tensor *trial_table(struct trial *trial, attnd_tensor tensor, int first);

/* Runs ops, for a caller that judges them itself. */
attnd_status trial_run(struct trial *trial, const attnd_op *ops, unsigned count);

/* Runs ops, and holds their outputs to the reference. */
attnd_status trial_check(struct trial *trial, const attnd_op *ops, unsigned count);

/* Has the device take the checksum of all the case's memory. */
attnd_status trial_checksum(struct trial *trial, uint64_t *sum);

/* Reports a wrong result. */
attnd_status trial_fail(const struct trial *trial, const char *fault);
