/* A problem is an op as the reference reads it: operands, sizes, and where each sequence lies. */
#pragma once

#include "reference/operand.h"
#include "reference/reference.h"

struct problem {
    const attnd_op *op;
    const struct reference_options *options;
    int64_t batch, heads;
    double scale;

    struct operand q, k, v, k_scale, v_scale, k_new, v_new, bias, mask, block_mask, partial_blocks, alibi,
        sinks, dout, block_table;
    struct operand out, lse, stats, keep, dq, dk, dv, dbias, dsinks;
};

struct sequence {
    int64_t index;
    int64_t q_first, queries;
    int64_t k_first, keys;
    int64_t cached; /* the keys after these come from k_new and v_new */
    int64_t q_start, k_start;
};

/* Also gives `reference` room for each output. */
attnd_status problem_init(struct problem *problem, const attnd_op *op,
                          const struct reference_options *options, struct reference *reference,
                          attnd_error *error);

/* A tensor that is shaped like q, or like k_scale, lse or stats. */
struct operand problem_rows(const attnd_op *op, const attnd_tensor *tensor);
struct operand problem_scales(const attnd_op *op, const attnd_tensor *tensor);
struct operand problem_lse(const attnd_tensor *tensor);
struct operand problem_stats(const attnd_tensor *tensor);

struct sequence problem_sequence(const struct problem *problem, int64_t index);

/* The Philox key of a head. */
uint64_t problem_dropout_key(const struct problem *problem, int64_t sequence, int64_t head);

/* Rounds as the options ask. */
double problem_round(const struct problem *problem, double value);

/* Records a row's lse and stats. */
void problem_set_stats(const struct problem *problem, struct place row, double max, double sum);
