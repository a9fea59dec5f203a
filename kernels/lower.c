#include "kernels/lower.h"

#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "proto/op/axes.h"
#include "proto/op/limit.h"
#include "proto/op/tensor.h"

#define SAME(a, b) _Static_assert((int64_t)(a) == (int64_t)(b), #a " must equal " #b)
SAME(ATTND_FP16, TYPE_FP16);
SAME(ATTND_BF16, TYPE_BF16);
SAME(ATTND_FP32, TYPE_FP32);
SAME(ATTND_BOOL, TYPE_BOOL);
SAME(ATTND_INT32, TYPE_INT32);
SAME(ATTND_INT64, TYPE_INT64);
SAME(ATTND_INT8, TYPE_INT8);
SAME(ATTND_FP8_E4M3, TYPE_FP8_E4M3);
SAME(ATTND_FP8_E4M3_FNUZ, TYPE_FP8_E4M3_FNUZ);
SAME(ATTND_FORWARD, JOB_FORWARD);
SAME(ATTND_BACKWARD, JOB_BACKWARD);
SAME(ATTND_MERGE, JOB_MERGE);
SAME(ATTND_DROPOUT_MASK, JOB_DROPOUT_MASK);
SAME(ATTND_APPEND, JOB_APPEND);
SAME(ATTND_COPY, JOB_COPY);
SAME(LIMIT_LENGTH, JOB_MAX_LENGTH);
SAME(LIMIT_POSITION, JOB_UNLIMITED / 4);

struct lowering {
    const attnd_op *op;
    struct job *job;
    struct extent *extents;
    attnd_buffer **buffers;
    bool packed;
    uint8_t output; /* the access to an output: packed sequences may leave some of it alone */
};

static void lower_view(struct lowering *l, struct view *view, const attnd_tensor *tensor, struct axes axes,
                       uint8_t access)
{
    unsigned number = job_view_number(l->job, view);
    struct extent *extent = &l->extents[number];
    attnd_buffer *buffer = tensor->buffer;

    *view = (struct view){
        .address = buffer ? (uintptr_t)buffer->data + tensor->offset : (uintptr_t)tensor->data,
        .batch = axes.strides[AXIS_BATCH],
        .head = axes.strides[AXIS_HEAD],
        .row = axes.strides[AXIS_ROW],
        .column = axes.strides[AXIS_COLUMN],
        .type = tensor->dtype,
    };
    *extent = (struct extent){.on_host = buffer && buffer->kind == BUFFER_HOST, .access = access};
    for (int axis = 0; axis < AXIS_COUNT; axis++)
        extent->shape[axis] = axes.strides[axis] ? axes.shape[axis] : MIN(axes.shape[axis], 1);
    if (l->buffers)
        l->buffers[number] = buffer;
}

static void lower_rows(struct lowering *l, struct view *view, const attnd_tensor *tensor, uint8_t access)
{
    if (!tensor)
        return;

    struct axes axes = axes_of_rows(tensor, l->op->layout);
    if (axes.shape[AXIS_COLUMN] == 1)
        axes.strides[AXIS_COLUMN] = 1;
    lower_view(l, view, tensor, axes, access);
}

static void lower_broadcast(struct lowering *l, struct view *view, const attnd_tensor *tensor, enum axis last,
                            uint8_t access)
{
    if (tensor)
        lower_view(l, view, tensor, axes_ending_at(tensor, last), access);
}

static void lower_scales(struct lowering *l, struct view *view, const attnd_tensor *scales, uint8_t access)
{
    if (scales)
        lower_view(l, view, scales, axes_of_scales(scales, l->op->layout),
                   op_has_row_scales(l->op) ? access : ACCESS_READ);
}

static void lower_lse(struct lowering *l, struct view *view, const attnd_tensor *lse, uint8_t access)
{
    if (lse)
        lower_view(l, view, lse, axes_of_stats(lse, l->packed), access);
}

static void lower_stats(struct lowering *l, struct row_stats *views, const attnd_tensor *stats,
                        uint8_t access)
{
    if (!stats)
        return;

    struct axes axes = axes_of_stats(stats, l->packed);
    int64_t to_sum = axes.strides[AXIS_COLUMN] * (int64_t)sizeof(float);

    axes.shape[AXIS_COLUMN] = 1;
    axes.strides[AXIS_COLUMN] = 0;
    lower_view(l, &views->max, stats, axes, access);
    lower_view(l, &views->sum, stats, axes, access);
    views->sum.address += (uint64_t)to_sum;
}

/* stats is more precise than lse, so it is used if both are given. */
static void lower_given_stats(struct lowering *l, struct row_stats *views, const attnd_tensor *lse,
                              const attnd_tensor *stats)
{
    lower_stats(l, views, stats, ACCESS_READ);
    lower_lse(l, &views->max, stats ? NULL : lse, ACCESS_READ);
}

static void lower_results(struct lowering *l, struct job *job)
{
    lower_rows(l, &job->out, l->op->out, l->output);
    lower_lse(l, &job->lse, l->op->lse, l->output);
    lower_stats(l, &job->stats, l->op->stats, l->output);
}

static void lower_inputs(struct lowering *l, struct job *job)
{
    const attnd_op *op = l->op;
    uint8_t cache = op->k_new ? ACCESS_READ | ACCESS_WRITE : ACCESS_READ;

    lower_rows(l, &job->q, op->q, ACCESS_READ);
    lower_rows(l, &job->k, op->k, cache);
    lower_rows(l, &job->v, op->v, cache);
    lower_scales(l, &job->k_scale, op->k_scale, cache);
    lower_scales(l, &job->v_scale, op->v_scale, cache);
    lower_rows(l, &job->k_new, op->k_new, ACCESS_READ);
    lower_rows(l, &job->v_new, op->v_new, ACCESS_READ);
    lower_broadcast(l, &job->q_offsets, op->cu_seqlens_q, AXIS_BATCH, ACCESS_READ);
    lower_broadcast(l, &job->k_offsets, op->cu_seqlens_k, AXIS_BATCH, ACCESS_READ);
    lower_broadcast(l, &job->k_lengths, op->k_lengths, AXIS_BATCH, ACCESS_READ);
    lower_broadcast(l, &job->k_first, op->k_first, AXIS_BATCH, ACCESS_READ);
    lower_broadcast(l, &job->bias, op->bias, AXIS_COLUMN, ACCESS_READ);
    lower_broadcast(l, &job->mask, op->mask, AXIS_COLUMN, ACCESS_READ);
    lower_broadcast(l, &job->block_mask, op->block_mask, AXIS_COLUMN, ACCESS_READ);
    lower_broadcast(l, &job->alibi, op->alibi, AXIS_HEAD, ACCESS_READ);
    lower_broadcast(l, &job->sinks, op->sinks, AXIS_HEAD, ACCESS_READ);
    lower_broadcast(l, &job->rng_state, op->rng_state, AXIS_COLUMN, ACCESS_READ);
    if (op->block_table)
        lower_view(l, &job->pages, op->block_table, axes_of_table(op->block_table), ACCESS_READ);
    if (job->partial_count > 0)
        lower_view(l, &job->partial_blocks, op->partial_blocks, axes_of_blocks(op->partial_blocks),
                   ACCESS_READ);
}

static void lower_gradients(struct lowering *l, struct job *job)
{
    const attnd_op *op = l->op;

    lower_rows(l, &job->out, op->out, ACCESS_READ);
    lower_given_stats(l, &job->stats, op->lse, op->stats);
    lower_rows(l, &job->dout, op->dout, ACCESS_READ);
    lower_rows(l, &job->dq, op->dq, l->output);
    lower_rows(l, &job->dk, op->dk, l->output);
    lower_rows(l, &job->dv, op->dv, l->output);
    if (op->dbias && !tensor_is_empty(op->dbias))
        lower_broadcast(l, &job->dbias, op->dbias, AXIS_COLUMN, ACCESS_WRITE);
    lower_broadcast(l, &job->dsinks, op->dsinks, AXIS_HEAD, ACCESS_WRITE);
}

static void lower_merge(struct lowering *l, struct job *job)
{
    const attnd_op *op = l->op;

    l->packed = op->out->rank == 3;
    lower_rows(l, &job->parts[0].out, op->a_out, ACCESS_READ);
    lower_rows(l, &job->parts[1].out, op->b_out, ACCESS_READ);
    lower_given_stats(l, &job->parts[0].stats, op->a_lse, op->a_stats);
    lower_given_stats(l, &job->parts[1].stats, op->b_lse, op->b_stats);
    lower_results(l, job);
}

static void lower_copy(struct lowering *l, struct job *job)
{
    struct axes from, to;

    axes_of_copy(l->op->src, l->op->dst, &from, &to);
    lower_view(l, &job->src, l->op->src, from, ACCESS_READ);
    lower_view(l, &job->dst, l->op->dst, to, ACCESS_WRITE);
}

static int64_t window_bound(int64_t bound, bool flagged)
{
    return bound < 0 || (bound == 0 && !flagged) ? JOB_UNLIMITED : MIN(bound, JOB_UNLIMITED);
}

/* Draws have 16 bits. Rounding never turns a dropout into none, or into all. */
static uint32_t dropout_threshold(double probability)
{
    if (probability == 0)
        return 0;

    long threshold = lround(probability * 65536);
    return (uint32_t)CLAMP(threshold, 1, 65535);
}

static uint32_t lower_features(const attnd_op *op, const struct job *job)
{
    return (job->left != JOB_UNLIMITED || job->right != JOB_UNLIMITED ? FEATURE_WINDOW : 0) |
           (op->softcap != 0 ? FEATURE_SOFTCAP : 0) | (op->alibi ? FEATURE_ALIBI : 0) |
           (op->bias ? FEATURE_BIAS : 0) | (op->mask ? FEATURE_MASK : 0) |
           (op->block_mask ? FEATURE_BLOCK_MASK : 0) | (op->dropout != 0 ? FEATURE_DROPOUT : 0) |
           (op->sinks ? FEATURE_SINKS : 0) | (op->cu_seqlens_q || op->cu_seqlens_k ? FEATURE_PACKED : 0) |
           (op->dbias && !tensor_is_empty(op->dbias) ? FEATURE_DBIAS : 0) |
           (op->sequence_count || op->k_new || op->k_lengths || op->k_first || op->block_table ? FEATURE_CACHE
                                                                                               : 0);
}

static struct job lower_numbers(const attnd_op *op, const struct op_shape *shape)
{
    bool has_starts = op->q_start || op->k_start || op->has_q_start || op->has_k_start;

    return (struct job){
        .kind = op->kind,
        .count = (int32_t)shape->batch,
        .heads = (int32_t)shape->heads,
        .kv_heads = (int32_t)shape->kv_heads,
        .seq_q = shape->seq_q,
        .seq_k = shape->seq_k,
        .dim = shape->dim,
        .dim_v = shape->dim_v,
        .q_start = op->q_start,
        .k_start = op->k_start,
        .left = window_bound(op->window_left, op->has_window_left),
        .right = op->causal ? 0 : window_bound(op->window_right, op->has_window_right),
        .bottom_right = op->align == ATTND_BOTTOM_RIGHT && !has_starts,
        .scale = op->scale != 0 || op->has_scale ? op->scale : (float)(1 / sqrt((double)shape->dim)),
        .softcap = op->softcap,
        .dropout_threshold = dropout_threshold(op->dropout),
        .dropout_scale = (float)(1 / (1 - op->dropout)),
        .seed = op->seed,
        .seed_offset = op->seed_offset,
        .total_q = (int32_t)shape->total_q,
        .total_k = (int32_t)shape->total_k,
        .new_rows = (int32_t)shape->new_rows,
        .page_size = (int32_t)shape->page_size,
        .page_count = shape->page_count,
        .block_q = (int32_t)shape->block_q,
        .block_k = (int32_t)shape->block_k,
        .tables_checked = op->trust_tables,
        .partial_count = op->partial_blocks ? (int32_t)op->partial_blocks->shape[0] : 0,
    };
}

void lower_op(const struct op *op, const struct op_shape *shape, struct job *job,
              struct extent extents[JOB_VIEWS], attnd_buffer *buffers[JOB_VIEWS])
{
    struct lowering lowering = {
        .op = &op->args,
        .job = job,
        .extents = extents,
        .buffers = buffers,
        .packed = op->args.cu_seqlens_q,
        .output = op->args.cu_seqlens_q ? ACCESS_READ | ACCESS_WRITE : ACCESS_WRITE,
    };

    *job = lower_numbers(&op->args, shape);
    job->features = lower_features(&op->args, job);
    if (shape->quantized)
        job->features |=
            op->args.sequence_count || op_has_row_scales(&op->args) ? FEATURES_QUANTIZED : FEATURE_QUANTIZED;
    memset(extents, 0, JOB_VIEWS * sizeof *extents);
    if (buffers)
        memset((void *)buffers, 0, JOB_VIEWS * sizeof(attnd_buffer *));

    lower_inputs(&lowering, job);
    switch (op->args.kind) {
    case ATTND_FORWARD:
        lower_results(&lowering, job);
        break;
    case ATTND_BACKWARD:
        lower_gradients(&lowering, job);
        break;
    case ATTND_MERGE:
        lower_merge(&lowering, job);
        break;
    case ATTND_DROPOUT_MASK:
        lower_broadcast(&lowering, &job->keep, op->args.keep, AXIS_COLUMN, lowering.output);
        break;
    case ATTND_APPEND:
        break;
    case ATTND_COPY:
        lower_copy(&lowering, job);
        break;
    }
}
