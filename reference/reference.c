#include "reference/reference.h"

#include <math.h>
#include <stdlib.h>

#include "proto/op/error.h"
#include "reference/attention.h"
#include "reference/element.h"
#include "reference/philox.h"

/* One of the two results that a merge combines. */
struct part {
    struct operand out, lse, stats;
};

static double part_max(const struct part *part, struct place row)
{
    return operand_load(part->stats.tensor ? &part->stats : &part->lse, row);
}

static double part_weight(const struct part *part, struct place row, double max)
{
    double own_max = part_max(part, row);

    if (own_max == -INFINITY)
        return 0;
    row.column = 1;
    return exp(own_max - max) * (part->stats.tensor ? operand_load(&part->stats, row) : 1);
}

static void merge_row(const struct problem *problem, const struct part *a, const struct part *b,
                      struct place row)
{
    double max = fmax(part_max(a, row), part_max(b, row));
    double a_weight = part_weight(a, row, max), b_weight = part_weight(b, row, max),
           sum = a_weight + b_weight;

    problem_set_stats(problem, row, max, sum);
    for (; row.column < problem->out.size.column; row.column++) {
        double total = a_weight * operand_load(&a->out, row) + b_weight * operand_load(&b->out, row);

        operand_add(&problem->out, row, sum == 0 ? 0 : total / sum);
    }
}

static void merge_evaluate(const struct problem *problem)
{
    const attnd_op *op = problem->op;
    struct part a = {problem_rows(op, op->a_out), problem_lse(op->a_lse), problem_stats(op->a_stats)};
    struct part b = {problem_rows(op, op->b_out), problem_lse(op->b_lse), problem_stats(op->b_stats)};
    struct place size = problem->out.size, row = {0};

    for (row.batch = 0; row.batch < size.batch; row.batch++)
        for (row.head = 0; row.head < size.head; row.head++)
            for (row.row = 0; row.row < size.row; row.row++)
                merge_row(problem, &a, &b, row);
}

static void mask_head(const struct problem *problem, const struct sequence *sequence, int64_t head)
{
    uint64_t head_key = problem_dropout_key(problem, sequence->index, head);
    struct place place = {.batch = sequence->index, .head = head};

    for (place.row = 0; place.row < sequence->queries; place.row++) {
        for (place.column = 0; place.column < sequence->keys; place.column++) {
            uint16_t draw =
                philox_draw(head_key, sequence->q_start + place.row, sequence->k_start + place.column);

            operand_add(&problem->keep, place, philox_keeps(draw, problem->op->dropout));
        }
    }
}

static void mask_evaluate(const struct problem *problem)
{
    for (int64_t index = 0; index < problem->batch; index++) {
        struct sequence sequence = problem_sequence(problem, index);

        for (int64_t head = 0; head < problem->heads; head++)
            mask_head(problem, &sequence, head);
    }
}

static void round_output(const struct problem *problem, const struct reference_output *output)
{
    for (int64_t i = element_count(output->tensor); i-- > 0;)
        output->values[i] = problem_round(problem, output->values[i]);
}

attnd_status reference_evaluate(const attnd_op *op, const struct reference_options *options,
                                struct reference *reference, attnd_error *error)
{
    struct problem problem;

    if (op->kind > ATTND_DROPOUT_MASK || op->sequences)
        return error_set(error, ATTND_UNSUPPORTED, "the reference has no copies, appends or sequences");
    TRY(problem_init(&problem, op, options, reference, error));
    if (op->kind == ATTND_MERGE)
        merge_evaluate(&problem);
    else if (op->kind == ATTND_DROPOUT_MASK)
        mask_evaluate(&problem);
    else
        TRY(attention_evaluate(&problem, error));
    for (unsigned i = 0; i < reference->count && options->digits; i++)
        round_output(&problem, &reference->outputs[i]);
    return ATTND_OK;
}

void reference_clear(struct reference *reference)
{
    while (reference->count > 0)
        free(reference->outputs[--reference->count].values);
}
