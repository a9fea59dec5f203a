/* The op evaluated plainly in float64, one query at a time, to check devices against. It shares no code with
 * them. Any thread.
 *
 * The op must be one that the daemon accepts, with no `sequences`, and each tensor readable at its `data`.
 * A backward op is recomputed from q, k and v: its out, lse and stats are not read. Appended keys are read
 * from k_new and v_new, so a cache may be seen before the op or after it. */
#pragma once

#include "proto/op/attnd_op.h"

#define REFERENCE_MAX_OUTPUTS 5

/* No result is this large, and a NaN must stay apart from it: that is a fault in the inputs. */
#define REFERENCE_UNWRITTEN 0x1p1000

struct reference_options {
    /* Rounds every step to so many bits, as a program written in the input type would; 0: to none. */
    int digits;
    /* Rounds to a grid that is stretched by this fraction, which draws another sample of the same error. */
    double stretch;
    void (*progress)(void *context, double fraction); /* may be NULL */
    void *context;
};

struct reference_output {
    const char *name;
    const attnd_tensor *tensor;
    double *values; /* row-major by the tensor's shape; REFERENCE_UNWRITTEN where the op writes nothing */
};

struct reference {
    struct reference_output outputs[REFERENCE_MAX_OUTPUTS];
    unsigned count;
};

/* Evaluates a forward, backward, merge or dropout-mask op. Clear the zeroed `reference` even on failure. */
attnd_status reference_evaluate(const attnd_op *op, const struct reference_options *options,
                                struct reference *reference, attnd_error *error);
void reference_clear(struct reference *reference);
