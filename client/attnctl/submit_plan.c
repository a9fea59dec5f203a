#include "client/attnctl/submit_plan.h"

#include <inttypes.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "client/attnctl/files/safetensors.h"
#include "proto/op/error.h"
#include "reference/passes.h"

/* More KV heads than keys suggests the wrong layout: above these counts it gets a warning, and is refused. */
#define WARN_KV_HEADS 16
#define REFUSE_KV_HEADS 128

static const attnd_tensor *add_input(struct submit_plan *plan, const struct input *input, uint32_t added_axes)
{
    int64_t shape[2 * ATTND_MAX_RANK] = {1, 1};

    if (!input->dtype)
        return NULL;
    memcpy(shape + added_axes, input->stored.shape, sizeof input->stored.shape);

    struct plan_tensor *added = &plan->tensors[plan->tensor_count++];
    added->tensor =
        attnd_tensor_dense(input->dtype, MIN(input->stored.rank + added_axes, ATTND_MAX_RANK), shape);
    added->source = input;
    return &added->tensor;
}

static const attnd_tensor *add_output(struct submit_plan *plan, const char *saved_name, attnd_tensor like,
                                      uint32_t added_axes)
{
    struct plan_tensor *added = &plan->tensors[plan->tensor_count++];

    *added = (struct plan_tensor){attnd_tensor_dense(like.dtype, like.rank, like.shape), NULL, saved_name,
                                  added_axes};
    return &added->tensor;
}

/* [S, H, D] or [H, S, D] is a batch of one, and [S, D] is one head of it. */
static attnd_status lift_rank(const struct input *input, attnd_op *op, uint32_t *added_axes,
                              attnd_error *error)
{
    uint32_t rank = input->stored.rank;

    if (rank < 2 || rank > 4)
        return error_set(error, ATTND_INVALID, "%s has %u axes; save it as [B, S, H, D], [S, H, D] or [S, D]",
                         input->stored.name, rank);
    if (rank == 2)
        op->layout = ATTND_BHSD;
    *added_axes = 4 - rank;
    return ATTND_OK;
}

static unsigned head_axis(attnd_layout layout)
{
    return layout == ATTND_BHSD ? 1 : 2;
}

static unsigned row_axis(attnd_layout layout)
{
    return 3 - head_axis(layout);
}

static bool heads_fit(const attnd_op *op, attnd_layout layout)
{
    int64_t kv_heads = op->k->shape[head_axis(layout)];

    return kv_heads > 0 && op->q->shape[head_axis(layout)] % kv_heads == 0;
}

static attnd_status check_layout(const attnd_op *op, bool chosen, attnd_error *error)
{
    attnd_layout other = op->layout == ATTND_BSHD ? ATTND_BHSD : ATTND_BSHD;
    const char *names[] = {[ATTND_BSHD] = "bshd", [ATTND_BHSD] = "bhsd"};
    int64_t heads = op->q->shape[head_axis(op->layout)], kv_heads = op->k->shape[head_axis(op->layout)];
    int64_t keys = op->k->shape[row_axis(op->layout)];

    if (!heads_fit(op, other))
        return ATTND_OK;
    if (!heads_fit(op, op->layout))
        return error_set(error, ATTND_INVALID,
                         "as %s, q's %" PRId64 " heads are no multiple of k's %" PRId64
                         "; the shapes suggest --layout=%s",
                         names[op->layout], heads, kv_heads, names[other]);
    if (chosen || kv_heads <= keys || kv_heads <= WARN_KV_HEADS)
        return ATTND_OK;
    error_set(error, ATTND_INVALID,
              "as %s, k has %" PRId64 " heads and only %" PRId64 " keys; the shapes suggest "
              "--layout=%s (pass --layout=%s if they are right)",
              names[op->layout], kv_heads, keys, names[other], names[op->layout]);
    if (kv_heads > REFUSE_KV_HEADS)
        return ATTND_INVALID;
    fprintf(stderr, "attnctl: warning: %s\n", error->message);
    return ATTND_OK;
}

static attnd_status find_longest(const struct input *input, int64_t *longest, attnd_error *error)
{
    const struct stored_tensor *stored = &input->stored;

    if (stored->rank != 1 || stored->shape[0] < 1)
        return error_set(error, ATTND_INVALID, "%s must be one axis of B + 1 offsets, from 0", stored->name);

    AUTO_FREE int64_t *offsets = calloc((size_t)stored->shape[0], sizeof *offsets);
    if (!offsets)
        return error_no_memory(error);
    stored_tensor_read(stored, ATTND_INT64, offsets);
    if (offsets[0] != 0)
        return error_set(error, ATTND_INVALID, "%s starts at %" PRId64 "; put a 0 before the running sums",
                         stored->name, offsets[0]);
    for (int64_t i = 1; i < stored->shape[0]; i++) {
        if (offsets[i] < offsets[i - 1])
            return error_set(error, ATTND_INVALID,
                             "%s: entry %" PRId64 " is below the one before; save running sums, not lengths",
                             stored->name, i);
        *longest = MAX(*longest, offsets[i] - offsets[i - 1]);
    }
    return ATTND_OK;
}

static attnd_status check_presence(const struct input *in, attnd_error *error)
{
    for (enum role role = ROLE_Q; role <= ROLE_V; role++)
        if (!in[role].dtype)
            return error_set(error, ATTND_INVALID,
                             "no input is called %s; name the tensors q, k and v (or query, "
                             "key and value), or pass %s=FILE.npy",
                             role_name(role), role_name(role));
    for (enum role role = ROLE_K; role <= ROLE_DOUT; role++)
        if (in[role].dtype && in[role].stored.rank != in[ROLE_Q].stored.rank)
            return error_set(error, ATTND_INVALID, "%s has %u axes but q has %u; save them alike",
                             role_name(role), in[role].stored.rank, in[ROLE_Q].stored.rank);
    if (!in[ROLE_CU_SEQLENS_Q].dtype != !in[ROLE_CU_SEQLENS_K].dtype)
        return error_set(error, ATTND_INVALID,
                         "packed sequences need both cu_seqlens_q and cu_seqlens_k, or one "
                         "tensor called cu_seqlens");
    if (in[ROLE_CU_SEQLENS_Q].dtype && in[ROLE_Q].stored.rank != 3)
        return error_set(error, ATTND_INVALID, "q has %u axes; with cu_seqlens_q, save it as [total, H, D]",
                         in[ROLE_Q].stored.rank);
    return ATTND_OK;
}

/* `rows` is shaped like q. */
static void add_row_stats(struct submit_plan *plan, attnd_op *op, const attnd_tensor *rows, bool save_stats,
                          bool need_stats, uint32_t added_axes)
{
    const int64_t *shape = rows->shape;
    attnd_tensor like = {.dtype = ATTND_FP32, .rank = 2, .shape = {shape[1], shape[0], 2}};

    if (rows->rank == 4)
        like =
            (attnd_tensor){.dtype = ATTND_FP32,
                           .rank = 3,
                           .shape = {shape[0], shape[head_axis(op->layout)], shape[row_axis(op->layout)], 2}};
    op->lse = add_output(plan, "lse", like, added_axes);
    like.rank++;
    if (save_stats || need_stats)
        op->stats = add_output(plan, save_stats ? "stats" : NULL, like, added_axes);
}

static void add_dropout_mask(struct submit_plan *plan, const attnd_op *op, uint32_t added_axes)
{
    const int64_t *q = op->q->shape, *k = op->k->shape;
    unsigned row = row_axis(op->layout);
    attnd_tensor like = {
        .dtype = ATTND_BOOL, .rank = 4, .shape = {q[0], q[head_axis(op->layout)], q[row], k[row]}};

    if (op->cu_seqlens_q)
        memcpy(like.shape,
               (int64_t[]){op->cu_seqlens_q->shape[0] - 1, q[1], op->max_seqlen_q, op->max_seqlen_k},
               4 * sizeof *like.shape);
    plan->ops[plan->op_count++] = pass_dropout_mask(op, add_output(plan, "keep", like, added_axes));
}

static void add_backward(struct submit_plan *plan, const attnd_op *forward, const struct input *dout,
                         uint32_t added_axes)
{
    attnd_op op = pass_backward(forward);

    op.dout = add_input(plan, dout, added_axes);
    op.dq = add_output(plan, "dq", *op.q, added_axes);
    op.dk = add_output(plan, "dk", *op.k, added_axes);
    op.dv = add_output(plan, "dv", *op.v, added_axes);
    op.dbias = op.bias ? add_output(plan, "dbias", *op.bias, 0) : NULL;
    op.dsinks = op.sinks ? add_output(plan, "dsinks", *op.sinks, 0) : NULL;
    plan->ops[plan->op_count++] = op;
}

attnd_status plan_attention(struct submit_plan *plan, const struct plan_options *options,
                            const struct inputs *inputs, attnd_error *error)
{
    const struct input *in = inputs->by_role;
    attnd_op *op = &plan->ops[plan->op_count++];
    uint32_t added_axes = 0;

    *op = options->flags.op;
    TRY(check_presence(in, error));
    if (in[ROLE_CU_SEQLENS_Q].dtype) {
        if (options->flags.layout_file && op->layout == ATTND_BHSD)
            return error_set(error, ATTND_INVALID,
                             "%s was saved with heads first, but packed sequences are [total, H, D]",
                             options->flags.layout_file);
        TRY(find_longest(&in[ROLE_CU_SEQLENS_Q], &op->max_seqlen_q, error));
        TRY(find_longest(&in[ROLE_CU_SEQLENS_K], &op->max_seqlen_k, error));
    } else {
        TRY(lift_rank(&in[ROLE_Q], op, &added_axes, error));
    }
    op->q = add_input(plan, &in[ROLE_Q], added_axes);
    op->k = add_input(plan, &in[ROLE_K], added_axes);
    op->v = add_input(plan, &in[ROLE_V], added_axes);
    op->bias = add_input(plan, &in[ROLE_BIAS], 0);
    op->mask = add_input(plan, &in[ROLE_MASK], 0);
    op->block_mask = add_input(plan, &in[ROLE_BLOCK_MASK], 0);
    op->partial_blocks = add_input(plan, &in[ROLE_PARTIAL_BLOCKS], 0);
    op->alibi = add_input(plan, &in[ROLE_ALIBI], 0);
    op->sinks = add_input(plan, &in[ROLE_SINKS], 0);
    op->cu_seqlens_q = add_input(plan, &in[ROLE_CU_SEQLENS_Q], 0);
    op->cu_seqlens_k = add_input(plan, &in[ROLE_CU_SEQLENS_K], 0);
    if (!op->cu_seqlens_q)
        TRY(check_layout(op, options->flags.has_layout, error));

    attnd_tensor out = *op->q;
    out.shape[out.rank - 1] = op->v->shape[out.rank - 1];
    out.dtype = options->fp32_out ? ATTND_FP32 : out.dtype;
    op->out = add_output(plan, "out", out, added_axes);
    add_row_stats(plan, op, op->q, options->save_stats, in[ROLE_DOUT].dtype != 0, added_axes);
    if (options->save_dropout_mask)
        add_dropout_mask(plan, op, added_axes);
    if (in[ROLE_DOUT].dtype)
        add_backward(plan, op, &in[ROLE_DOUT], added_axes);
    return ATTND_OK;
}

attnd_status plan_merge(struct submit_plan *plan, const struct plan_options *options,
                        const struct inputs parts[2], attnd_error *error)
{
    const struct input *a = parts[0].by_role, *b = parts[1].by_role;
    attnd_op *op = &plan->ops[plan->op_count++];
    uint32_t added_axes = 0;

    *op = options->flags.op;
    op->kind = ATTND_MERGE;
    for (unsigned i = 0; i < 2; i++)
        if (!parts[i].by_role[ROLE_OUT].dtype ||
            !(parts[i].by_role[ROLE_LSE].dtype || parts[i].by_role[ROLE_STATS].dtype))
            return error_set(error, ATTND_INVALID,
                             "the %s file to merge lacks out, or both lse and stats; pass what "
                             "attnctl submit -o wrote",
                             i ? "second" : "first");
    TRY(lift_rank(&a[ROLE_OUT], op, &added_axes, error));
    op->a_out = add_input(plan, &a[ROLE_OUT], added_axes);
    op->a_stats = add_input(plan, &a[ROLE_STATS], added_axes);
    op->a_lse = op->a_stats ? NULL : add_input(plan, &a[ROLE_LSE], added_axes);
    op->b_out = add_input(plan, &b[ROLE_OUT], added_axes);
    op->b_stats = add_input(plan, &b[ROLE_STATS], added_axes);
    op->b_lse = op->b_stats ? NULL : add_input(plan, &b[ROLE_LSE], added_axes);

    attnd_tensor out = *op->a_out;
    out.dtype = options->fp32_out ? ATTND_FP32 : out.dtype;
    op->out = add_output(plan, "out", out, added_axes);
    add_row_stats(plan, op, op->out, options->save_stats, false, added_axes);
    return ATTND_OK;
}

attnd_status plan_load(struct submit_plan *plan, attnd_client *client, attnd_error *error)
{
    for (struct plan_tensor *each = plan->tensors; each < plan->tensors + plan->tensor_count; each++) {
        TRY(attnd_tensor_alloc(client, &each->tensor, error));
        if (each->source)
            stored_tensor_read(&each->source->stored, each->tensor.dtype, each->tensor.data);
    }
    return ATTND_OK;
}

static attnd_status write_outputs(FILE *stream, const void *context, attnd_error *error)
{
    const struct submit_plan *plan = context;
    attnd_tensor tensors[PLAN_MAX_TENSORS];
    struct named_tensor named[PLAN_MAX_TENSORS];
    size_t count = 0;

    for (const struct plan_tensor *each = plan->tensors; each < plan->tensors + plan->tensor_count; each++) {
        const attnd_tensor *tensor = &each->tensor;

        if (!each->saved_name)
            continue;
        tensors[count] = attnd_tensor_dense(tensor->dtype, tensor->rank - each->added_axes,
                                            tensor->shape + each->added_axes);
        tensors[count].data = tensor->data;
        named[count] = (struct named_tensor){each->saved_name, &tensors[count]};
        count++;
    }
    return safetensors_write(stream, named, count, plan->ops->cu_seqlens_q ? ATTND_BSHD : plan->ops->layout,
                             error);
}

attnd_status plan_save(const struct submit_plan *plan, const struct output *output, attnd_error *error)
{
    return output_write(output, write_outputs, plan, error);
}
