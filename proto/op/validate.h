/* The one place that decides whether an op is well formed. It reads no tensor's contents. Any thread. */
#pragma once

#include "proto/op/handle.h"
#include "proto/op/op.h"

/* What a valid op's tensors agree on. */
struct op_shape {
    bool is_empty; /* there is nothing to compute, and the rest may not be set */
    int64_t batch, heads, kv_heads, dim, dim_v;
    int64_t seq_q, seq_k;     /* of each sequence, or the most that any may have */
    int64_t total_q, total_k; /* rows of packed tensors */
    int64_t new_rows;
    int64_t page_size, page_count; /* of a caller's pages */
    int64_t block_q, block_k;      /* of a block_mask */
    bool quantized;                /* the keys and values have 8 bits */
};

/* Checks the options, dtypes and shapes. */
attnd_status op_validate(const struct op *op, struct op_shape *shape, attnd_error *error);

/* Checks that each tensor of a valid op has memory, is aligned and lies inside its buffer. */
attnd_status op_validate_memory(const struct op *op, attnd_error *error);

/* Also fills in the default of head_dim_v. */
attnd_status sequence_shape_validate(struct sequence_shape *shape, attnd_error *error);
