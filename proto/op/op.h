/* An op as the library and the daemon hold it: the public struct at today's size, with its own copies of the
 * tensor descriptions. It points into itself, so it is copied only by op_import(). One thread at a time. */
#pragma once

#include "proto/op/field.h"
#include "proto/op/limit.h"

#define OP_MAX_TENSORS 37

struct op_tensor {
    const struct field *field;
    const char *name; /* the field's */
    attnd_tensor tensor;
};

/* For each of an op's sequences: whether the op follows an append to it whose result the client had not seen.
 */
struct chain {
    uint32_t count; /* 0: for none of them */
    bool follows[LIMIT_SEQUENCES];
};

struct op {
    attnd_op args;
    struct chain chained;
    unsigned tensor_count;
    struct op_tensor tensors[OP_MAX_TENSORS]; /* those that are given */
};

// NOLINTBEGIN(bugprone-macro-parentheses): `given` declares a variable
#define op_for_each_tensor(given, op)                                                                     \
    for (__typeof__(&(op)->tensors[0]) given = (op)->tensors; given < (op)->tensors + (op)->tensor_count; \
         given++)
// NOLINTEND(bugprone-macro-parentheses)

/* Every field of an op; offsets are into struct op. */
extern const struct fields op_fields;

/* An op of that kind with nothing given. */
void op_init(struct op *op, attnd_kind kind);

/* Copies a caller's op, of any release. The array of sequences is not copied. */
attnd_status op_import(struct op *op, const attnd_op *given, attnd_error *error);

/* Checks that the op gives every field that its kind needs, and none that it does not take. */
attnd_status op_check_fields(const struct op *op, attnd_error *error);

/* Gives a tensor field a tensor, which the caller fills. */
attnd_tensor *op_add_tensor(struct op *op, const struct field *field);

/* Whether an 8-bit k and v have a scale for each row, and not fixed ones. */
static inline bool op_has_row_scales(const attnd_op *op)
{
    return op->k_scale && op->k_scale->rank > 1;
}

/* Whether the tensor is part of a cache that the op appends to, and so is written only in part. */
bool op_appends_to(const struct op *op, const struct op_tensor *given);

bool op_writes(const struct op *op, const struct op_tensor *given);
