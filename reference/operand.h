/* An operand is one of an op's tensors seen by (batch, head, row, column), whatever its rank and layout.
 * An axis that the tensor lacks or has only one of is broadcast. It borrows the tensor. */
#pragma once

#include "proto/op/attnd_op.h"

struct place {
    int64_t batch, head, row, column;
};

struct operand {
    const attnd_tensor *tensor; /* NULL: the op has none */
    struct place size;
    struct place stride; /* in memory */
    struct place step;   /* in `values` */
    double *values;      /* of an output: what it should hold, row-major by the tensor's shape */
};

/* `axes` spells the tensor's axes with b, h, r and c. If it has fewer, they are the last. */
struct operand operand_of(const attnd_tensor *tensor, const char *axes);

double operand_load(const struct operand *operand, struct place place);

/* Reads the row that starts at `place`. */
void operand_load_row(const struct operand *operand, struct place place, double *row);

/* Adds to what an output should hold. Does nothing if there is none. */
void operand_add(const struct operand *operand, struct place place, double value);
