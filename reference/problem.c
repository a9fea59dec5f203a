#include "reference/problem.h"

#include <math.h>
#include <stdlib.h>

#include "proto/op/error.h"
#include "reference/element.h"
#include "reference/philox.h"

struct operand problem_rows(const attnd_op *op, const attnd_tensor *tensor)
{
    return operand_of(tensor, op->layout == ATTND_BHSD && tensor && tensor->rank == 4 ? "bhrc" : "brhc");
}

struct operand problem_scales(const attnd_op *op, const attnd_tensor *tensor)
{
    return operand_of(tensor, op->layout == ATTND_BHSD && tensor && tensor->rank == 3 ? "bhr" : "brh");
}

struct operand problem_lse(const attnd_tensor *tensor)
{
    return operand_of(tensor, "bhr");
}

struct operand problem_stats(const attnd_tensor *tensor)
{
    return operand_of(tensor, "bhrc");
}

static attnd_status add_output(struct reference *reference, const char *name, struct operand *operand,
                               attnd_error *error)
{
    if (!operand->tensor)
        return ATTND_OK;

    int64_t count = element_count(operand->tensor);
    operand->values = calloc((size_t)count + 1, sizeof(double));
    if (!operand->values)
        return error_no_memory(error);
    reference->outputs[reference->count++] =
        (struct reference_output){name, operand->tensor, operand->values};
    for (int64_t i = 0; i < count; i++)
        operand->values[i] = REFERENCE_UNWRITTEN;
    return ATTND_OK;
}

static attnd_status add_outputs(struct problem *problem, struct reference *reference, attnd_error *error)
{
    if (problem->op->kind == ATTND_DROPOUT_MASK)
        return add_output(reference, "keep", &problem->keep, error);
    if (problem->op->kind != ATTND_BACKWARD) {
        TRY(add_output(reference, "out", &problem->out, error));
        TRY(add_output(reference, "lse", &problem->lse, error));
        return add_output(reference, "stats", &problem->stats, error);
    }
    TRY(add_output(reference, "dq", &problem->dq, error));
    TRY(add_output(reference, "dk", &problem->dk, error));
    TRY(add_output(reference, "dv", &problem->dv, error));
    TRY(add_output(reference, "dbias", &problem->dbias, error));
    return add_output(reference, "dsinks", &problem->dsinks, error);
}

attnd_status problem_init(struct problem *problem, const attnd_op *op,
                          const struct reference_options *options, struct reference *reference,
                          attnd_error *error)
{
    *problem = (struct problem){
        .op = op,
        .options = options,
        .q = problem_rows(op, op->q),
        .k = problem_rows(op, op->k),
        .v = problem_rows(op, op->v),
        .k_scale = problem_scales(op, op->k_scale),
        .v_scale = problem_scales(op, op->v_scale ? op->v_scale : op->k_scale),
        .k_new = problem_rows(op, op->k_new),
        .v_new = problem_rows(op, op->v_new),
        .bias = operand_of(op->bias, "bhrc"),
        .mask = operand_of(op->mask, "bhrc"),
        .block_mask = operand_of(op->block_mask, "bhrc"),
        .partial_blocks = operand_of(op->partial_blocks, "brc"),
        .alibi = operand_of(op->alibi, "bh"),
        .sinks = operand_of(op->sinks, "h"),
        .dout = problem_rows(op, op->dout),
        .block_table = operand_of(op->block_table, "bc"),
        .out = problem_rows(op, op->out),
        .lse = problem_lse(op->lse),
        .stats = problem_stats(op->stats),
        .keep = operand_of(op->keep, "bhrc"),
        .dq = problem_rows(op, op->dq),
        .dk = problem_rows(op, op->dk),
        .dv = problem_rows(op, op->dv),
        .dbias = operand_of(op->dbias, "bhrc"),
        .dsinks = operand_of(op->dsinks, "h"),
    };

    struct place size = op->kind == ATTND_DROPOUT_MASK ? problem->keep.size : problem->out.size;
    problem->batch = op->cu_seqlens_q ? op->cu_seqlens_q->shape[0] - 1 : size.batch;
    problem->heads = size.head;
    problem->scale = op->has_scale || op->scale != 0 ? op->scale : 1 / sqrt((double)problem->q.size.column);
    return add_outputs(problem, reference, error);
}

static int64_t entry(const attnd_tensor *tensor, int64_t index, int64_t otherwise)
{
    return tensor ? (int64_t)element_get(tensor, index) : otherwise;
}

struct sequence problem_sequence(const struct problem *problem, int64_t index)
{
    const attnd_op *op = problem->op;
    int64_t queries = op->keep ? problem->keep.size.row : problem->q.size.row;
    int64_t room =
        op->keep ? problem->keep.size.column : problem->k.size.row * problem->block_table.size.column;
    struct sequence sequence = {.index = index, .k_start = op->k_start};

    sequence.q_first = entry(op->cu_seqlens_q, index, 0);
    sequence.queries = entry(op->cu_seqlens_q, index + 1, queries) - sequence.q_first;

    int64_t appended = !op->k_new ? 0 : op->cu_seqlens_q ? sequence.queries : problem->k_new.size.row;
    sequence.k_first = entry(op->cu_seqlens_k, index, entry(op->k_first, index, 0));
    sequence.cached =
        entry(op->cu_seqlens_k, index + 1, entry(op->k_lengths, index, room)) - sequence.k_first;
    sequence.keys = sequence.cached + appended;

    bool placed = op->has_q_start || op->q_start || op->has_k_start || op->k_start;
    sequence.q_start = placed || op->align == ATTND_TOP_LEFT ? op->q_start : sequence.keys - sequence.queries;
    return sequence;
}

uint64_t problem_dropout_key(const struct problem *problem, int64_t sequence, int64_t head)
{
    const attnd_op *op = problem->op;
    uint64_t seed = op->seed, offset = op->seed_offset;

    if (op->rng_state) {
        seed += *(const uint64_t *)element_address(op->rng_state, 0);
        offset += *(const uint64_t *)element_address(op->rng_state, 1);
    }
    return philox_head_key(seed, offset, (uint32_t)sequence, (uint32_t)head);
}

double problem_round(const struct problem *problem, double value)
{
    double stretch = 1 + problem->options->stretch;

    return problem->options->digits ? element_round(value * stretch, problem->options->digits) / stretch
                                    : value;
}

void problem_set_stats(const struct problem *problem, struct place row, double max, double sum)
{
    operand_add(&problem->lse, row, max + log(sum));
    operand_add(&problem->stats, row, max);
    row.column = 1;
    operand_add(&problem->stats, row, sum);
}
