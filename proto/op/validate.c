#include "proto/op/validate.h"

#include <inttypes.h>
#include <math.h>

#include "base/macros.h"
#include "proto/op/error.h"
#include "proto/op/expect.h"
#include "proto/op/limit.h"
#include "proto/op/tensor.h"

#define BLOCK_STEP 64
#define BLOCK_DEFAULT 128

/* The state of one validation. */
struct validation {
    const attnd_op *op;
    struct op_shape *shape;
    attnd_error *error;
    /* In an append, q is k_new. With the daemon's sequences, k and v describe those. */
    struct operand q, k, v;
};

static attnd_status check_tensors(const struct op *op, attnd_error *error)
{
    op_for_each_tensor (given, op) {
        const attnd_tensor *tensor = &given->tensor;
        struct reach reach;

        TRY(tensor_reach(given->name, tensor, &reach, error));
        if (op_writes(op, given) && tensor_may_overlap(tensor))
            return error_set(error, ATTND_INVALID, "%s: is written, but its strides make elements overlap",
                             given->name);
    }
    return ATTND_OK;
}

static attnd_status check_numbers(const attnd_op *op, attnd_error *error)
{
    if (!isfinite(op->scale))
        return error_set(error, ATTND_INVALID, "scale: is %g but must be finite", op->scale);
    if (op->softcap != 0 && !(isnormal(op->softcap) && op->softcap > 0))
        return error_set(error, ATTND_INVALID,
                         "softcap: is %g but must be positive and finite, or 0 for none", op->softcap);
    if (!(op->dropout >= 0 && op->dropout < 1))
        return error_set(error, ATTND_INVALID, "dropout: is %g but must be at least 0 and below 1",
                         op->dropout);
    if (op->align != ATTND_BOTTOM_RIGHT && (op->q_start || op->k_start || op->has_q_start || op->has_k_start))
        return error_set(error, ATTND_INVALID,
                         "align: q_start and k_start replace it, so give one or the other");
    TRY(expect_range("q_start", op->q_start, -LIMIT_POSITION, LIMIT_POSITION, error));
    TRY(expect_range("k_start", op->k_start, -LIMIT_POSITION, LIMIT_POSITION, error));
    TRY(expect_range("max_seqlen_q", op->max_seqlen_q, 0, LIMIT_LENGTH, error));
    return expect_range("max_seqlen_k", op->max_seqlen_k, 0, LIMIT_LENGTH, error);
}

/* Fields that make sense only with, or only without, another. */
static attnd_status check_combinations(const attnd_op *op, attnd_error *error)
{
    bool cached = op->kind == ATTND_FORWARD || op->kind == ATTND_APPEND;
    bool quantized = op->k && dtype_is_quantized(op->k->dtype);
    const struct {
        bool broken;
        const char *message;
    } rules[] = {
        {cached && !op->sequences && !op->k, "k: is missing; give k and v, or sequences"},
        {op->k && !op->v, "v: is missing"},
        {op->sequences && (op->k || op->v), "sequences: they replace k and v, so give one or the other"},
        {op->sequences && (op->k_lengths || op->k_first || op->block_table || op->cu_seqlens_k),
         "sequences: they know their own lengths and pages, so give no table for the keys"},
        {quantized && !cached, "k: has 8 bits, and there is no backward pass over an 8-bit cache"},
        {quantized && !op->k_scale, "k_scale: is missing, and an 8-bit k needs it"},
        {op->k_scale && !quantized, "k_scale: applies only to an 8-bit k of your own"},
        {op->v_scale && !quantized, "v_scale: applies only to an 8-bit v of your own"},
        {op->layer && !op->sequences, "layer: applies only to sequences"},
        {op->k_new && !op->v_new, "v_new: is missing, and k_new needs it"},
        {op->v_new && !op->k_new, "k_new: is missing, and v_new needs it"},
        {op->k_new && !op->sequences && !op->k_lengths, "k_lengths: is missing; it says where k_new goes"},
        {op->block_table && !op->k_lengths, "k_lengths: is missing, and block_table needs it"},
        {op->cu_seqlens_k && (op->k_lengths || op->k_first),
         "cu_seqlens_k: packed keys cannot also have k_lengths or k_first"},
        {op->cu_seqlens_k && !op->cu_seqlens_q, "cu_seqlens_q: is missing, and cu_seqlens_k needs it"},
        {op->cu_seqlens_q && !op->cu_seqlens_k && op->kind == ATTND_BACKWARD,
         "cu_seqlens_k: is missing; backward takes packed queries only with packed keys"},
        {op->max_seqlen_q && !op->cu_seqlens_q, "max_seqlen_q: applies only with cu_seqlens_q"},
        {op->max_seqlen_k && !op->cu_seqlens_k && !op->k_lengths && !op->sequences,
         "max_seqlen_k: applies only with cu_seqlens_k, k_lengths or sequences"},
        {op->kind == ATTND_BACKWARD && !op->lse && !op->stats,
         "lse: is missing; backward needs the forward pass's lse or stats"},
        {op->block_q && !op->block_mask, "block_q: applies only with block_mask"},
        {op->block_k && !op->block_mask, "block_k: applies only with block_mask"},
        {op->partial_blocks && (!op->block_mask || op->block_mask->dtype != ATTND_INT32),
         "partial_blocks: needs an int32 block_mask, whose entries from 2 on refer to them"},
        {op->dbias && !op->bias, "dbias: there is no bias"},
        {op->dsinks && !op->sinks, "dsinks: there are no sinks"},
        {op->a_out && !op->a_lse && !op->a_stats, "a_lse: is missing; give it or a_stats"},
        {op->b_out && !op->b_lse && !op->b_stats, "b_lse: is missing; give it or b_stats"},
    };

    for (size_t i = 0; i < ARRAY_SIZE(rules); i++)
        if (rules[i].broken)
            return error_set(error, ATTND_INVALID, "%s", rules[i].message);
    return ATTND_OK;
}

/* An int32 vector with an entry for each sequence, and `extra` more. */
static attnd_status check_vector(struct validation *v, const char *name, const attnd_tensor *tensor,
                                 int extra)
{
    if (!tensor)
        return ATTND_OK;
    TRY(expect_dtype(name, tensor, ATTND_INT32, v->error));
    TRY(expect_rank(name, tensor, 1, extra ? "[B + 1]" : "[B]", v->error));
    TRY(expect_within_limit(name, "length", tensor->shape[0], LIMIT_TABLE_ENTRIES, v->error));
    return expect_length(name, "length", tensor->shape[0], v->shape->batch + extra, false, v->error);
}

static attnd_status check_queries(struct validation *v, const char *name, const attnd_tensor *tensor)
{
    const attnd_tensor *offsets = v->op->cu_seqlens_q;
    struct op_shape *shape = v->shape;

    TRY(expect_rows(name, tensor, v->op->layout, offsets, &v->q, v->error));
    shape->batch = offsets && offsets->rank ? MAX(offsets->shape[0] - 1, 0) : v->q.axes.shape[AXIS_BATCH];
    shape->heads = v->q.axes.shape[AXIS_HEAD];
    shape->seq_q = shape->total_q = v->q.axes.shape[AXIS_ROW];
    shape->dim = v->q.axes.shape[AXIS_COLUMN];
    if (v->op->max_seqlen_q)
        shape->seq_q = MIN(shape->seq_q, v->op->max_seqlen_q);
    return check_vector(v, "cu_seqlens_q", offsets, 1);
}

static bool sequence_shapes_agree(const struct sequence_shape *a, const struct sequence_shape *b)
{
    return a->dtype == b->dtype && a->kv_heads == b->kv_heads && a->head_dim == b->head_dim &&
           a->head_dim_v == b->head_dim_v;
}

static attnd_status check_sequences(struct validation *v)
{
    const attnd_op *op = v->op;
    const struct sequence_shape *first = &op->sequences[0]->shape;

    TRY(expect_length("sequences", "count", op->sequence_count, v->shape->batch, false, v->error));
    for (uint32_t i = 0; i < op->sequence_count; i++) {
        const struct sequence_shape *shape = &op->sequences[i]->shape;

        if (!sequence_shapes_agree(shape, first))
            return error_set(v->error, ATTND_INVALID,
                             "sequences: number %u differs from the first in dtype, heads or head dim", i);
        TRY(expect_range("layer", op->layer, 0, shape->layers - 1, v->error));
        for (uint32_t j = 0; op->k_new && j < i; j++)
            if (op->sequences[j] == op->sequences[i])
                return error_set(v->error, ATTND_INVALID,
                                 "sequences: numbers %u and %u are the same, so both cannot append", j, i);
    }
    v->k = (struct operand){"the sequence",
                            first->dtype,
                            {.shape = {v->shape->batch, first->kv_heads, LIMIT_LENGTH, first->head_dim}}};
    v->v = v->k;
    v->v.axes.shape[AXIS_COLUMN] = first->head_dim_v;
    v->shape->seq_k = LIMIT_LENGTH;
    return ATTND_OK;
}

static attnd_status check_block_table(struct validation *v)
{
    const attnd_tensor *table = v->op->block_table;
    struct op_shape *shape = v->shape;

    TRY(expect_dtype("block_table", table, ATTND_INT32, v->error));
    TRY(expect_rank("block_table", table, 2, "[B, n]", v->error));
    TRY(expect_length("block_table", "batch", table->shape[0], shape->batch, false, v->error));
    TRY(expect_within_limit("block_table", "width", table->shape[1], LIMIT_TABLE_ENTRIES, v->error));
    TRY(expect_within_limit("block_table", "size", table->shape[0] * table->shape[1], LIMIT_TABLE_ENTRIES,
                            v->error));
    if (tensor_is_empty(v->op->k))
        return error_set(v->error, ATTND_INVALID, "k: has no pages, or no rows in a page");
    shape->page_count = v->k.axes.shape[AXIS_BATCH];
    shape->page_size = v->k.axes.shape[AXIS_ROW];
    shape->seq_k = MIN(table->shape[1] * shape->page_size, LIMIT_LENGTH);
    return ATTND_OK;
}

static attnd_status check_scale(struct validation *v, const char *name, const attnd_tensor *tensor)
{
    const attnd_op *op = v->op;

    TRY(expect_dtype(name, tensor, ATTND_FP32, v->error));
    if (tensor->rank > 1)
        TRY(expect_rank(name, tensor, op->k->rank - 1, "those of k but its last; or be [], [1] or [Hk]",
                        v->error));
    if ((tensor->rank > 1) != op_has_row_scales(op))
        return error_set(v->error, ATTND_INVALID,
                         "%s: it and k_scale must both be fixed, or both have a scale for each row", name);

    struct operand scales = {name, ATTND_FP32, axes_of_scales(tensor, op->layout)};
    if (op_has_row_scales(op))
        return expect_axes_of(&scales, &v->k, AXIS_BATCH, AXIS_ROW, v->error);
    return expect_length(name, "head count", scales.axes.shape[AXIS_HEAD], v->k.axes.shape[AXIS_HEAD], true,
                         v->error);
}

static attnd_status check_scales(struct validation *v)
{
    if (!v->op->k_scale)
        return ATTND_OK;
    TRY(check_scale(v, "k_scale", v->op->k_scale));
    if (v->op->v_scale)
        return check_scale(v, "v_scale", v->op->v_scale);
    if (v->v.axes.shape[AXIS_COLUMN] >= v->k.axes.shape[AXIS_COLUMN])
        return error_set(
            v->error, ATTND_INVALID,
            "v_scale: is missing; only a narrower v that is the first columns of k shares k_scale");
    return ATTND_OK;
}

static attnd_status check_own_keys(struct validation *v)
{
    const attnd_op *op = v->op;

    TRY(expect_keys("k", op->k, op->layout, op->cu_seqlens_k, &v->k, v->error));
    TRY(expect_keys("v", op->v, op->layout, op->cu_seqlens_k, &v->v, v->error));
    TRY(expect_dtype_of("v", v->v.dtype, &v->k, false, v->error));
    TRY(expect_axes_of(&v->v, &v->k, AXIS_BATCH, AXIS_ROW, v->error));
    TRY(check_scales(v));
    TRY(check_vector(v, "cu_seqlens_k", op->cu_seqlens_k, 1));
    TRY(check_vector(v, "k_lengths", op->k_lengths, 0));
    TRY(check_vector(v, "k_first", op->k_first, 0));
    v->shape->seq_k = v->shape->total_k = v->k.axes.shape[AXIS_ROW];
    if (op->block_table)
        return check_block_table(v);
    if (op->cu_seqlens_k)
        return ATTND_OK;
    if (op->cu_seqlens_q)
        return expect_length("k", "batch", v->k.axes.shape[AXIS_BATCH], v->shape->batch, false, v->error);
    return expect_axes_of(&v->k, &v->q, AXIS_BATCH, AXIS_BATCH, v->error);
}

static attnd_status check_keys(struct validation *v)
{
    const attnd_op *op = v->op;
    struct op_shape *shape = v->shape;

    TRY(op->sequences ? check_sequences(v) : check_own_keys(v));
    shape->quantized = dtype_is_quantized(v->k.dtype);
    if (op->sequences || op->k_lengths || shape->quantized) {
        if (!shape->quantized)
            TRY(expect_dtype_of(v->q.name, v->q.dtype, &v->k, true, v->error));
        TRY(expect_axes_of(&v->q, &v->k, AXIS_COLUMN, AXIS_COLUMN, v->error));
    } else {
        TRY(expect_dtype_of("k", v->k.dtype, &v->q, false, v->error));
        TRY(expect_axes_of(&v->k, &v->q, AXIS_COLUMN, AXIS_COLUMN, v->error));
    }
    shape->kv_heads = v->k.axes.shape[AXIS_HEAD];
    shape->dim_v = v->v.axes.shape[AXIS_COLUMN];
    /* An append has no output in which to report a wrong bound, and no work that a bound would save. */
    if (op->max_seqlen_k && (op->kind != ATTND_APPEND || op->sequences))
        shape->seq_k = MIN(shape->seq_k, op->max_seqlen_k);
    if (shape->heads % shape->kv_heads)
        return error_set(v->error, ATTND_INVALID,
                         "%s: has %" PRId64 " heads, which is no multiple of %s's %" PRId64
                         "; is the layout right?",
                         v->q.name, shape->heads, v->k.name, shape->kv_heads);
    return ATTND_OK;
}

static attnd_status check_new_rows(struct validation *v)
{
    const attnd_op *op = v->op;
    bool packed = op->cu_seqlens_q;
    struct operand k_new, v_new;

    if (!op->k_new)
        return ATTND_OK;
    TRY(expect_rows("k_new", op->k_new, op->layout, packed, &k_new, v->error));
    TRY(expect_dtype_of("k_new", k_new.dtype, &v->q, false, v->error));
    TRY(expect_axes_of(&k_new, &v->q, packed ? AXIS_ROW : AXIS_BATCH, packed ? AXIS_ROW : AXIS_BATCH,
                       v->error));
    TRY(expect_axes_of(&k_new, &v->k, AXIS_HEAD, AXIS_HEAD, v->error));
    TRY(expect_axes_of(&k_new, &v->k, AXIS_COLUMN, AXIS_COLUMN, v->error));

    TRY(expect_rows("v_new", op->v_new, op->layout, packed, &v_new, v->error));
    TRY(expect_dtype_of("v_new", v_new.dtype, &k_new, false, v->error));
    TRY(expect_axes_of(&v_new, &k_new, AXIS_BATCH, AXIS_ROW, v->error));
    v->shape->new_rows = k_new.axes.shape[AXIS_ROW];
    return expect_axes_of(&v_new, &v->v, AXIS_COLUMN, AXIS_COLUMN, v->error);
}

/* After everything that bounds the keys. */
static attnd_status check_capacity(struct validation *v)
{
    const struct op_shape *shape = v->shape;

    if (v->op->k_lengths && !v->op->cu_seqlens_q && shape->batch > 0 && shape->new_rows > shape->seq_k)
        return error_set(v->error, ATTND_INVALID,
                         "k_new: has %" PRId64
                         " rows, but the cache, max_seqlen_k, bias or mask allows %" PRId64,
                         shape->new_rows, shape->seq_k);
    return ATTND_OK;
}

enum dtype_rule {
    SAME_DTYPE,
    SAME_OR_FP32,
    ANY_FLOAT,
};

/* A tensor with `model`'s rows and `width`'s head dim. */
static attnd_status check_like(struct validation *v, const char *name, const attnd_tensor *tensor,
                               bool packed, const struct operand *model, const struct operand *width,
                               enum dtype_rule rule)
{
    struct operand rows;

    TRY(expect_rows(name, tensor, v->op->layout, packed, &rows, v->error));
    if (rule != ANY_FLOAT)
        TRY(expect_dtype_of(name, rows.dtype, model, rule == SAME_OR_FP32, v->error));
    TRY(expect_axes_of(&rows, model, AXIS_BATCH, AXIS_ROW, v->error));
    return expect_axes_of(&rows, width, AXIS_COLUMN, AXIS_COLUMN, v->error);
}

/* `pairs` is for stats, which has two numbers a row where lse has one. */
static attnd_status check_stats(struct validation *v, const char *name, const attnd_tensor *tensor,
                                bool packed, bool pairs)
{
    static const char *const forms[2][2] = {{"[B, H, Sq]", "[B, H, Sq, 2]"}, {"[H, total]", "[H, total, 2]"}};

    if (!tensor)
        return ATTND_OK;
    TRY(expect_dtype(name, tensor, ATTND_FP32, v->error));
    TRY(expect_rank(name, tensor, 3U - packed + pairs, forms[packed][pairs], v->error));

    struct operand stats = {name, ATTND_FP32, axes_of_stats(tensor, packed)};
    TRY(expect_axes_of(&stats, &v->q, AXIS_BATCH, AXIS_ROW, v->error));
    return expect_length(name, "the last axis", stats.axes.shape[AXIS_COLUMN], 1 + pairs, false, v->error);
}

static attnd_status check_results(struct validation *v, bool packed, enum dtype_rule rule)
{
    TRY(check_like(v, "out", v->op->out, packed, &v->q, &v->v, rule));
    TRY(check_stats(v, "lse", v->op->lse, packed, false));
    return check_stats(v, "stats", v->op->stats, packed, true);
}

/* An element covers `block` queries or keys. Where lengths vary, a bias or a mask need only cover the
 * longest, and so becomes a bound on them. */
static attnd_status check_score_axis(struct validation *v, const char *name, const char *axis, int64_t length,
                                     int64_t block, bool varies, int64_t *seq)
{
    if (!varies)
        return expect_length(name, axis, length, DIV_UP(*seq, block), true, v->error);
    if (length != 1 && length < *seq)
        *seq = MIN(*seq, length * block);
    return ATTND_OK;
}

static attnd_status check_per_score(struct validation *v, const char *name, const attnd_tensor *tensor,
                                    int64_t block_q, int64_t block_k)
{
    const attnd_op *op = v->op;
    struct op_shape *shape = v->shape;

    if (tensor->rank > 4)
        return expect_rank(name, tensor, 4, "or fewer, to broadcast to [B, H, Sq, Sk]", v->error);

    struct axes axes = axes_ending_at(tensor, AXIS_COLUMN);
    TRY(expect_length(name, "batch", axes.shape[AXIS_BATCH], shape->batch, true, v->error));
    TRY(expect_length(name, "head count", axes.shape[AXIS_HEAD], shape->heads, true, v->error));
    TRY(check_score_axis(v, name, "the query axis", axes.shape[AXIS_ROW], block_q, op->cu_seqlens_q,
                         &shape->seq_q));
    return check_score_axis(v, name, "the key axis", axes.shape[AXIS_COLUMN], block_k,
                            op->cu_seqlens_k || op->k_lengths || op->sequences, &shape->seq_k);
}

static attnd_status check_block_length(const char *name, uint32_t given, int64_t *length, attnd_error *error)
{
    if (given % BLOCK_STEP != 0)
        return error_set(error, ATTND_INVALID, "%s: is %u but must be a multiple of %d", name, given,
                         BLOCK_STEP);
    *length = given ? given : BLOCK_DEFAULT;
    return expect_within_limit(name, "the length", *length, LIMIT_BLOCK_LENGTH, error);
}

static attnd_status check_partial_blocks(struct validation *v)
{
    const char *name = "partial_blocks";
    const attnd_tensor *blocks = v->op->partial_blocks;

    TRY(expect_dtype(name, blocks, ATTND_BOOL, v->error));
    TRY(expect_rank(name, blocks, 3, "[N, block_q, block_k]", v->error));
    TRY(expect_within_limit(name, "the count", blocks->shape[0], LIMIT_LENGTH, v->error));
    TRY(expect_length(name, "the query axis", blocks->shape[1], v->shape->block_q, false, v->error));
    return expect_length(name, "the key axis", blocks->shape[2], v->shape->block_k, false, v->error);
}

static attnd_status check_block_mask(struct validation *v)
{
    const attnd_op *op = v->op;
    struct op_shape *shape = v->shape;

    if (!op->block_mask)
        return ATTND_OK;
    if (op->block_mask->dtype != ATTND_BOOL && op->block_mask->dtype != ATTND_INT32)
        return error_set(v->error, ATTND_INVALID, "block_mask: dtype is %s but must be bool or int32",
                         dtype_name(op->block_mask->dtype));
    TRY(check_block_length("block_q", op->block_q, &shape->block_q, v->error));
    TRY(check_block_length("block_k", op->block_k, &shape->block_k, v->error));
    TRY(check_per_score(v, "block_mask", op->block_mask, shape->block_q, shape->block_k));
    return op->partial_blocks ? check_partial_blocks(v) : ATTND_OK;
}

static attnd_status check_per_head(struct validation *v, const char *name, const attnd_tensor *tensor,
                                   bool may_vary_by_batch)
{
    if (!tensor)
        return ATTND_OK;
    TRY(expect_dtype(name, tensor, ATTND_FP32, v->error));
    if (!may_vary_by_batch || tensor->rank != 2)
        TRY(expect_rank(name, tensor, 1, may_vary_by_batch ? "[H], or 2, [B, H]" : "[H]", v->error));

    struct axes axes = axes_ending_at(tensor, AXIS_HEAD);
    TRY(expect_length(name, "batch", axes.shape[AXIS_BATCH], v->shape->batch, true, v->error));
    return expect_length(name, "head count", axes.shape[AXIS_HEAD], v->shape->heads, false, v->error);
}

static attnd_status check_rng_state(struct validation *v)
{
    const attnd_tensor *state = v->op->rng_state;

    if (!state)
        return ATTND_OK;
    TRY(expect_dtype("rng_state", state, ATTND_INT64, v->error));
    TRY(expect_rank("rng_state", state, 1, "[2]", v->error));
    return expect_length("rng_state", "length", state->shape[0], 2, false, v->error);
}

static attnd_status check_forward(struct validation *v)
{
    const attnd_op *op = v->op;

    TRY(check_queries(v, "q", op->q));
    TRY(check_keys(v));
    TRY(check_new_rows(v));
    TRY(check_results(v, op->cu_seqlens_q, SAME_OR_FP32));
    if (op->bias) {
        TRY(expect_dtype_of("bias", op->bias->dtype, &v->q, true, v->error));
        TRY(check_per_score(v, "bias", op->bias, 1, 1));
    }
    if (op->mask) {
        TRY(expect_dtype("mask", op->mask, ATTND_BOOL, v->error));
        TRY(check_per_score(v, "mask", op->mask, 1, 1));
    }
    TRY(check_block_mask(v));
    TRY(check_capacity(v));
    TRY(check_per_head(v, "alibi", op->alibi, true));
    TRY(check_per_head(v, "sinks", op->sinks, false));
    return check_rng_state(v);
}

static attnd_status check_same_shape(const char *name, const attnd_tensor *tensor, const char *model_name,
                                     const attnd_tensor *model, attnd_error *error)
{
    if (tensor->rank != model->rank)
        return error_set(error, ATTND_INVALID, "%s: has %u axes but %s has %u", name, tensor->rank,
                         model_name, model->rank);
    for (unsigned axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] != model->shape[axis])
            return error_set(error, ATTND_INVALID, "%s: axis %u has length %" PRId64 " but %s's has %" PRId64,
                             name, axis, tensor->shape[axis], model_name, model->shape[axis]);
    return ATTND_OK;
}

static attnd_status check_covers_scores(struct validation *v, const char *name, const attnd_tensor *tensor,
                                        int64_t block_q, int64_t block_k)
{
    if (!tensor)
        return ATTND_OK;

    struct axes axes = axes_ending_at(tensor, AXIS_COLUMN);
    int64_t rows = DIV_UP(v->shape->seq_q, block_q), columns = DIV_UP(v->shape->seq_k, block_k);
    TRY(expect_length(name, "the query axis", MIN(axes.shape[AXIS_ROW], rows), rows, true, v->error));
    return expect_length(name, "the key axis", MIN(axes.shape[AXIS_COLUMN], columns), columns, true,
                         v->error);
}

static attnd_status check_dbias(struct validation *v)
{
    const attnd_op *op = v->op;
    struct operand bias = {.name = "bias", .dtype = op->bias->dtype};

    TRY(expect_dtype_of("dbias", op->dbias->dtype, &bias, true, v->error));
    TRY(check_same_shape("dbias", op->dbias, "bias", op->bias, v->error));

    /* Kernels fill dbias as far as the longest sequence may go, so that must be all of it. */
    struct axes axes = axes_ending_at(op->dbias, AXIS_COLUMN);
    TRY(expect_within_limit("dbias", "an axis", MAX(axes.shape[AXIS_ROW], axes.shape[AXIS_COLUMN]),
                            LIMIT_LENGTH, v->error));
    if (axes.shape[AXIS_ROW] > 1)
        v->shape->seq_q = axes.shape[AXIS_ROW];
    if (axes.shape[AXIS_COLUMN] > 1)
        v->shape->seq_k = axes.shape[AXIS_COLUMN];
    TRY(check_covers_scores(v, "mask", op->mask, 1, 1));
    return check_covers_scores(v, "block_mask", op->block_mask, v->shape->block_q, v->shape->block_k);
}

static attnd_status check_backward(struct validation *v)
{
    const attnd_op *op = v->op;
    bool packed = op->cu_seqlens_q;

    TRY(check_forward(v));
    TRY(check_like(v, "dout", op->dout, packed, &v->q, &v->v, SAME_DTYPE));
    TRY(check_like(v, "dq", op->dq, packed, &v->q, &v->q, SAME_DTYPE));
    TRY(check_like(v, "dk", op->dk, packed, &v->k, &v->k, SAME_DTYPE));
    TRY(check_like(v, "dv", op->dv, packed, &v->v, &v->v, SAME_DTYPE));
    TRY(check_per_head(v, "dsinks", op->dsinks, false));
    if (v->shape->batch == 0 && (op->dsinks || (op->dbias && !tensor_is_empty(op->dbias))))
        return error_set(v->error, ATTND_INVALID, "%s: the batch is empty, so there is nothing to sum",
                         op->dsinks ? "dsinks" : "dbias");
    return op->dbias ? check_dbias(v) : ATTND_OK;
}

static attnd_status check_merge(struct validation *v)
{
    const attnd_op *op = v->op;
    bool packed = op->a_out->rank == 3;

    TRY(expect_rows("a_out", op->a_out, op->layout, packed, &v->q, v->error));
    v->v = v->q;
    v->shape->batch = v->q.axes.shape[AXIS_BATCH];
    v->shape->heads = v->shape->kv_heads = v->q.axes.shape[AXIS_HEAD];
    v->shape->seq_q = v->q.axes.shape[AXIS_ROW];
    v->shape->dim = v->shape->dim_v = v->q.axes.shape[AXIS_COLUMN];
    TRY(check_like(v, "b_out", op->b_out, packed, &v->q, &v->q, ANY_FLOAT));
    TRY(check_stats(v, "a_lse", op->a_lse, packed, false));
    TRY(check_stats(v, "a_stats", op->a_stats, packed, true));
    TRY(check_stats(v, "b_lse", op->b_lse, packed, false));
    TRY(check_stats(v, "b_stats", op->b_stats, packed, true));
    return check_results(v, packed, ANY_FLOAT);
}

static attnd_status check_dropout_mask(struct validation *v)
{
    const attnd_tensor *keep = v->op->keep;

    TRY(expect_dtype("keep", keep, ATTND_BOOL, v->error));
    TRY(expect_rank("keep", keep, 4, "[B, H, Sq, Sk]", v->error));
    for (int axis = 0; axis < AXIS_COUNT; axis++)
        TRY(expect_within_limit("keep", "an axis", keep->shape[axis], LIMIT_LENGTH, v->error));
    *v->shape = (struct op_shape){
        .is_empty = tensor_is_empty(keep),
        .batch = keep->shape[AXIS_BATCH],
        .heads = keep->shape[AXIS_HEAD],
        .kv_heads = keep->shape[AXIS_HEAD],
        .dim = 1,
        .dim_v = 1,
        .seq_q = keep->shape[AXIS_ROW],
        .seq_k = keep->shape[AXIS_COLUMN],
        .total_q = LIMIT_LENGTH,
        .total_k = LIMIT_LENGTH,
    };
    TRY(check_vector(v, "cu_seqlens_q", v->op->cu_seqlens_q, 1));
    TRY(check_vector(v, "cu_seqlens_k", v->op->cu_seqlens_k, 1));
    return check_rng_state(v);
}

static attnd_status check_append(struct validation *v)
{
    TRY(check_queries(v, "k_new", v->op->k_new));
    TRY(check_keys(v));
    TRY(check_new_rows(v));
    return check_capacity(v);
}

static attnd_status check_copy(struct validation *v)
{
    const attnd_op *op = v->op;
    struct operand src = {.name = "src", .dtype = op->src->dtype};
    struct axes from, to;

    TRY(expect_dtype_of("dst", op->dst->dtype, &src, false, v->error));
    TRY(check_same_shape("dst", op->dst, "src", op->src, v->error));
    if (tensor_is_empty(op->src))
        return ATTND_OK;
    if (!axes_of_copy(op->src, op->dst, &from, &to) || MAX(to.shape[0], to.shape[1]) > LIMIT_LENGTH)
        return error_set(v->error, ATTND_UNSUPPORTED,
                         "dst: its strides and src's do not fold into four axes; copy it in parts");
    v->shape->batch = to.shape[AXIS_BATCH];
    v->shape->heads = v->shape->kv_heads = to.shape[AXIS_HEAD];
    v->shape->seq_q = to.shape[AXIS_ROW];
    v->shape->dim = v->shape->dim_v = to.shape[AXIS_COLUMN];
    return ATTND_OK;
}

attnd_status op_validate(const struct op *op, struct op_shape *shape, attnd_error *error)
{
    static attnd_status (*const check_kind[])(struct validation *) = {
        [ATTND_FORWARD] = check_forward, [ATTND_BACKWARD] = check_backward,
        [ATTND_MERGE] = check_merge,     [ATTND_DROPOUT_MASK] = check_dropout_mask,
        [ATTND_APPEND] = check_append,   [ATTND_COPY] = check_copy,
    };
    struct validation validation = {.op = &op->args, .shape = shape, .error = error};

    *shape = (struct op_shape){0};
    TRY(check_tensors(op, error));
    TRY(check_numbers(&op->args, error));
    TRY(check_combinations(&op->args, error));
    TRY(check_kind[op->args.kind](&validation));
    shape->is_empty |= shape->batch == 0;
    return ATTND_OK;
}

static bool start_together(const attnd_tensor *a, const attnd_tensor *b)
{
    return a->buffer == b->buffer && (a->buffer ? a->offset == b->offset : a->data == b->data) &&
           !tensor_is_empty(a) && !tensor_is_empty(b);
}

/* Tensors may interleave, so only the commonest overlap is looked for: one that was given twice. */
static attnd_status check_apart(const struct op *op, const struct op_tensor *output, attnd_error *error)
{
    op_for_each_tensor (other, op)
        if (other != output && start_together(&output->tensor, &other->tensor))
            return error_set(error, ATTND_INVALID, "%s: is written, but lies where %s does", output->name,
                             other->name);
    return ATTND_OK;
}

/* Each of two scales would be written for the same codes, or one scale for two sets of codes. */
static attnd_status check_row_scales_apart(const attnd_op *op, attnd_error *error)
{
    if (!op->k_new || !op_has_row_scales(op) || !op->v_scale)
        return ATTND_OK;
    if (start_together(op->k, op->v))
        return error_set(error, ATTND_INVALID,
                         "v_scale: v is a view of k and shares k_scale, so leave it out");
    if (start_together(op->k_scale, op->v_scale))
        return error_set(error, ATTND_INVALID, "v_scale: is written, but lies where k_scale does");
    return ATTND_OK;
}

attnd_status op_validate_memory(const struct op *op, attnd_error *error)
{
    op_for_each_tensor (given, op) {
        const attnd_tensor *tensor = &given->tensor;
        struct reach reach;

        TRY(tensor_reach(given->name, tensor, &reach, error));
        TRY(tensor_check_place(given->name, tensor, reach, error));
    }
    op_for_each_tensor (given, op)
        if (op->args.kind != ATTND_MERGE && given->field->written_by & 1U << op->args.kind)
            TRY(check_apart(op, given, error));
    return check_row_scales_apart(&op->args, error);
}

attnd_status sequence_shape_validate(struct sequence_shape *shape, attnd_error *error)
{
    if (shape->head_dim_v == 0)
        shape->head_dim_v = shape->head_dim;
    TRY(expect_cache_dtype("dtype", shape->dtype, error));
    TRY(expect_range("layers", shape->layers, 1, LIMIT_LAYERS, error));
    TRY(expect_range("kv_heads", shape->kv_heads, 1, LIMIT_KV_HEADS, error));
    TRY(expect_range("head_dim", shape->head_dim, 1, LIMIT_HEAD_DIM, error));
    return expect_range("head_dim_v", shape->head_dim_v, 1, LIMIT_HEAD_DIM, error);
}
