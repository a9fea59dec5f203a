#include "tests/op/scene.h"

#include <check.h>
#include <math.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "proto/op/tensor.h"
#include "reference/passes.h"
#include "tests/op/view.h"

#define MAX_LEFT_PADDING 19

/* The most that any of k_lengths may be, which a bias and a mask must cover too. */
static int64_t key_extent(const struct scene *scene)
{
    return scene->keys + (scene->left_padded ? MAX_LEFT_PADDING : 0);
}

static int64_t packed_rows(const struct scene *scene, const int32_t *counts)
{
    int64_t total = scene->spare_rows;

    for (int64_t i = 0; i < scene->batch; i++)
        total += counts[i];
    return total;
}

static attnd_tensor *new_dense(struct rig *rig, const struct scene *scene, enum use use, attnd_dtype dtype,
                               const int64_t bshd[4])
{
    if (scene->op.layout == ATTND_BHSD)
        return rig_tensor(rig, use, dtype, SHAPE(bshd[0], bshd[2], bshd[1], bshd[3]));
    return rig_tensor(rig, use, dtype, 4, bshd);
}

static attnd_tensor *new_like_queries(struct rig *rig, const struct scene *scene, enum use use,
                                      attnd_dtype dtype, int64_t heads, int64_t dim)
{
    if (scene->packed)
        return rig_tensor(rig, use, dtype, SHAPE(packed_rows(scene, scene->query_counts), heads, dim));
    return new_dense(rig, scene, use, dtype, (int64_t[]){scene->batch, scene->queries, heads, dim});
}

static attnd_tensor *new_like_keys(struct rig *rig, const struct scene *scene, enum use use, int64_t dim)
{
    if (scene->packed)
        return rig_tensor(rig, use, scene->dtype,
                          SHAPE(packed_rows(scene, scene->key_counts), scene->kv_heads, dim));
    return new_dense(rig, scene, use, scene->dtype,
                     (int64_t[]){scene->batch, scene->keys, scene->kv_heads, dim});
}

/* Random, but for a packed tensor's spare rows. */
static const attnd_tensor *randomise_rows(struct rig *rig, const struct scene *scene,
                                          const attnd_tensor *tensor)
{
    attnd_tensor used = view_slice(tensor, 0, 0, tensor->shape[0] - (scene->packed ? scene->spare_rows : 0));

    rig_randomise(rig, &used);
    return tensor;
}

static const attnd_tensor *new_query_input(struct rig *rig, const struct scene *scene, int64_t heads,
                                           int64_t dim)
{
    return randomise_rows(rig, scene, new_like_queries(rig, scene, USE_INPUT, scene->dtype, heads, dim));
}

attnd_tensor *scene_new_out(struct rig *rig, const struct scene *scene, attnd_dtype dtype)
{
    return new_like_queries(rig, scene, USE_DISTINCT, dtype, scene->heads, scene->dim_v);
}

attnd_tensor *scene_new_stats(struct rig *rig, const struct scene *scene, bool pairs)
{
    if (scene->packed)
        return rig_tensor(rig, USE_DISTINCT, ATTND_FP32, 2 + pairs,
                          (int64_t[]){scene->heads, packed_rows(scene, scene->query_counts), 2});
    return rig_tensor(rig, USE_DISTINCT, ATTND_FP32, 3 + pairs,
                      (int64_t[]){scene->batch, scene->heads, scene->queries, 2});
}

static const attnd_tensor *new_offsets(struct rig *rig, const struct scene *scene, const int32_t *counts)
{
    attnd_tensor *offsets = rig_tensor(rig, USE_DISTINCT, ATTND_INT32, SHAPE(scene->batch + 1));

    element_set(offsets, 0, 0);
    for (int64_t i = 0; i < scene->batch; i++)
        element_set(offsets, i + 1, element_get(offsets, i) + counts[i]);
    return offsets;
}

static const attnd_tensor *new_grid(struct rig *rig, const struct scene *scene, struct scene_grid grid,
                                    int64_t block_q, int64_t block_k)
{
    int64_t shape[] = {scene->batch, scene->heads, DIV_UP(scene->queries, block_q),
                       DIV_UP(key_extent(scene), block_k)};
    uint32_t first = 0;

    if (!grid.dtype)
        return NULL;
    for (uint32_t axis = 0; axis < 4; axis++)
        shape[axis] = grid.ones >> axis & 1 ? 1 : shape[axis];
    while (grid.short_rank && first < 3 && shape[first] == 1)
        first++;
    return rig_randomise(rig, rig_tensor(rig, USE_INPUT, grid.dtype, 4 - first, shape + first));
}

static void add_block_mask(struct rig *rig, struct scene *scene)
{
    attnd_op *op = &scene->op;
    int64_t block_q = op->block_q ? op->block_q : 128, block_k = op->block_k ? op->block_k : 128;

    op->block_mask = new_grid(rig, scene, scene->block_mask, block_q, block_k);
    for (int64_t i = element_count(op->block_mask); op->block_mask->dtype == ATTND_INT32 && i-- > 0;)
        element_set(op->block_mask, i, (double)rig_draw(rig, 0, 1 + scene->partial_count));
    if (scene->partial_count > 0)
        op->partial_blocks = rig_randomise(
            rig, rig_tensor(rig, USE_INPUT, ATTND_BOOL, SHAPE(scene->partial_count, block_q, block_k)));
}

static void add_options(struct rig *rig, struct scene *scene)
{
    attnd_op *op = &scene->op;

    op->bias = new_grid(rig, scene, scene->bias, 1, 1);
    op->mask = new_grid(rig, scene, scene->mask, 1, 1);
    if (scene->block_mask.dtype)
        add_block_mask(rig, scene);
    if (scene->sinks)
        op->sinks = rig_randomise(rig, rig_tensor(rig, USE_INPUT, ATTND_FP32, SHAPE(scene->heads)));
    if (scene->alibi_rank) {
        int64_t shape[] = {scene->batch, scene->heads};

        op->alibi = rig_tensor(rig, USE_INPUT, ATTND_FP32, scene->alibi_rank, shape + 2 - scene->alibi_rank);
        for (int64_t i = element_count(op->alibi); i-- > 0;)
            element_set(op->alibi, i, 0.3 * noise_uniform(&rig->noise));
    }
    if (scene->rng_state) {
        op->rng_state = rig_tensor(rig, USE_DISTINCT, ATTND_INT64, SHAPE(2));
        for (int64_t i = 0; i < 2; i++)
            *(uint64_t *)element_address(op->rng_state, i) = noise_bits(&rig->noise);
    }
}

/* The pages in a random order. One more is in no sequence. */
static const attnd_tensor *new_block_table(struct rig *rig, int64_t batch, int64_t entries)
{
    attnd_tensor *table = rig_tensor(rig, USE_DISTINCT, ATTND_INT32, SHAPE(batch, entries));

    for (int64_t i = 0; i < batch * entries; i++) {
        int64_t other = rig_draw(rig, 0, i);

        element_set(table, i, element_get(table, other));
        element_set(table, other, (double)i + 1);
    }
    return table;
}

/* Scales that make the rig's random codes about as large as normal values. */
static void randomise_scales(struct rig *rig, const attnd_tensor *scales, attnd_dtype dtype)
{
    for (int64_t i = element_count(scales); i-- > 0;)
        element_set(scales, i, exp2(3 * noise_uniform(&rig->noise)) / element_largest_code(dtype));
}

static const attnd_tensor *new_scales(struct rig *rig, const struct scene *scene, const attnd_tensor *cache)
{
    if (scene->scales == SCALES_PER_ROW)
        return rig_tensor(rig, USE_DISTINCT, ATTND_FP32, 3, cache->shape);

    attnd_tensor *scales =
        scene->scales == SCALES_PER_HEAD || rig_chance(rig, 0.5)
            ? rig_tensor(rig, USE_INPUT, ATTND_FP32, SHAPE(scene->scales == SCALES_ONE ? 1 : scene->kv_heads))
            : rig_tensor(rig, USE_INPUT, ATTND_FP32, 0, NULL);
    randomise_scales(rig, scales, cache->dtype);
    return scales;
}

static void fill_cache_row(struct rig *rig, const attnd_op *op, const attnd_tensor *cache,
                           const attnd_tensor *scales, int64_t sequence, int64_t slot)
{
    attnd_tensor row = view_cache_row(op, cache, sequence, slot);

    rig_randomise(rig, &row);
    if (scales && scales->rank > 1) {
        attnd_tensor rows = view_scales_as_rows(scales), own = view_cache_row(op, &rows, sequence, slot);

        randomise_scales(rig, &own, cache->dtype);
    }
}

/* Every row that a sequence does not use stays NaN. */
static void fill_cache(struct rig *rig, const struct scene *scene, int64_t sequence)
{
    const attnd_op *op = &scene->op;
    int64_t appended = !scene->appends ? 0 : scene->packed ? scene->query_counts[sequence] : scene->queries;
    int64_t first = op->k_first ? rig_draw(rig, 0, MAX_LEFT_PADDING) : 0;
    int64_t end = first + scene->key_counts[sequence] - appended;

    ck_assert_int_ge(end, first);
    element_set(op->k_lengths, sequence, (double)end);
    if (op->k_first)
        element_set(op->k_first, sequence, (double)first);
    for (int64_t slot = first; slot < end; slot++) {
        fill_cache_row(rig, op, op->k, op->k_scale, sequence, slot);
        fill_cache_row(rig, op, op->v, op->v_scale, sequence, slot);
    }
}

static void add_cache(struct rig *rig, struct scene *scene)
{
    attnd_op *op = &scene->op;
    attnd_dtype dtype = scene->cache_dtype ? scene->cache_dtype : scene->dtype;
    int64_t room = key_extent(scene) + scene->spare_rows;
    int64_t shape[] = {scene->batch, room, scene->kv_heads, scene->dim};

    if (scene->cache == CACHE_PAGED) {
        op->block_table = new_block_table(rig, scene->batch, DIV_UP(MAX(room, 1), scene->page_size));
        shape[0] = element_count(op->block_table) + 1;
        shape[1] = scene->page_size;
    }
    op->k = new_dense(rig, scene, USE_DISTINCT, dtype, shape);
    shape[3] = scene->dim_v;
    op->v = new_dense(rig, scene, USE_DISTINCT, dtype, shape);
    if (dtype_is_quantized(dtype)) {
        op->k_scale = new_scales(rig, scene, op->k);
        op->v_scale = new_scales(rig, scene, op->v);
    }
    op->k_lengths = rig_tensor(rig, USE_DISTINCT, ATTND_INT32, SHAPE(scene->batch));
    if (scene->left_padded)
        op->k_first = rig_tensor(rig, USE_DISTINCT, ATTND_INT32, SHAPE(scene->batch));
    if (scene->appends) {
        op->k_new = new_query_input(rig, scene, scene->kv_heads, scene->dim);
        op->v_new = new_query_input(rig, scene, scene->kv_heads, scene->dim_v);
    }
    for (int64_t sequence = 0; sequence < scene->batch; sequence++)
        fill_cache(rig, scene, sequence);
    op->max_seqlen_k = key_extent(scene);
}

static void add_keys(struct rig *rig, struct scene *scene)
{
    attnd_op *op = &scene->op;

    op->k = randomise_rows(rig, scene, new_like_keys(rig, scene, USE_INPUT, scene->dim));
    op->v = randomise_rows(rig, scene, new_like_keys(rig, scene, USE_INPUT, scene->dim_v));
    if (scene->packed) {
        op->cu_seqlens_k = new_offsets(rig, scene, scene->key_counts);
        op->max_seqlen_k = scene->keys;
    }
}

static void add_backward(struct rig *rig, struct scene *scene)
{
    attnd_op *op = &scene->backward_op;

    *op = pass_backward(&scene->op);
    op->dout = new_query_input(rig, scene, scene->heads, scene->dim_v);
    op->dq = new_like_queries(rig, scene, USE_DISTINCT, scene->dtype, scene->heads, scene->dim);
    op->dk = new_like_keys(rig, scene, USE_DISTINCT, scene->dim);
    op->dv = new_like_keys(rig, scene, USE_DISTINCT, scene->dim_v);
    if (op->bias)
        op->dbias = rig_tensor(rig, USE_DISTINCT, scene->fp32_dbias ? ATTND_FP32 : op->bias->dtype,
                               op->bias->rank, op->bias->shape);
    if (op->sinks)
        op->dsinks = rig_tensor(rig, USE_DISTINCT, ATTND_FP32, SHAPE(scene->heads));
}

void scene_build(struct rig *rig, struct scene *scene)
{
    attnd_op *op = &scene->op;

    op->size = sizeof *op;
    scene->dim_v = scene->dim_v ? scene->dim_v : scene->dim;
    op->q = new_query_input(rig, scene, scene->heads, scene->dim);
    if (scene->packed) {
        op->cu_seqlens_q = new_offsets(rig, scene, scene->query_counts);
        op->max_seqlen_q = scene->queries;
    }
    if (scene->cache)
        add_cache(rig, scene);
    else
        add_keys(rig, scene);
    add_options(rig, scene);
    op->out = scene_new_out(rig, scene, scene->fp32_out ? ATTND_FP32 : scene->dtype);
    op->lse = scene->no_lse ? NULL : scene_new_stats(rig, scene, false);
    op->stats = scene->stats ? scene_new_stats(rig, scene, true) : NULL;
    if (scene->backward)
        add_backward(rig, scene);
}

attnd_op scene_append_op(const struct scene *scene)
{
    const attnd_op *op = &scene->op;

    return (attnd_op){
        .size = sizeof(attnd_op),
        .kind = ATTND_APPEND,
        .k = op->k,
        .v = op->v,
        .k_new = op->k_new,
        .v_new = op->v_new,
        .k_lengths = op->k_lengths,
        .block_table = op->block_table,
        .cu_seqlens_q = op->cu_seqlens_q,
        .max_seqlen_q = op->max_seqlen_q,
        .max_seqlen_k = op->max_seqlen_k,
    };
}

void scene_check(struct rig *rig, const struct scene *scene)
{
    rig_check(rig, &scene->op);
    if (scene->backward)
        rig_check(rig, &scene->backward_op);
}

void scene_play(struct rig *rig, struct scene *scene)
{
    scene_describe(rig, scene);
    scene_build(rig, scene);
    scene_check(rig, scene);
}

static const attnd_tensor *slice_keys(const attnd_tensor *grid, int64_t first, int64_t count,
                                      attnd_tensor *slice)
{
    if (!grid || grid->shape[grid->rank - 1] == 1)
        return grid;
    *slice = view_slice(grid, grid->rank - 1, first, count);
    return slice;
}

/* Returns the op that ran, of which only the outputs are still there. */
static attnd_op run_part(struct rig *rig, const struct scene *scene, int64_t first, int64_t count,
                         bool has_sink)
{
    attnd_op op = scene->op;
    attnd_tensor k = view_slice(op.k, view_row_axis(&op, op.k), first, count), bias, mask;
    attnd_tensor v = view_slice(op.v, view_row_axis(&op, op.v), first, count);

    if (!op.has_q_start && op.align == ATTND_BOTTOM_RIGHT)
        op.q_start = scene->keys - scene->queries;
    op.align = ATTND_BOTTOM_RIGHT;
    op.has_q_start = op.has_k_start = true;
    op.k_start += first;
    op.k = &k;
    op.v = &v;
    op.bias = slice_keys(op.bias, first, count, &bias);
    op.mask = slice_keys(op.mask, first, count, &mask);
    op.sinks = has_sink ? op.sinks : NULL;
    op.out = scene_new_out(rig, scene, ATTND_FP32);
    op.lse = scene->stats ? NULL : scene_new_stats(rig, scene, false);
    op.stats = scene->stats ? scene_new_stats(rig, scene, true) : NULL;
    rig_run(rig, &op);
    return (attnd_op){.out = op.out, .lse = op.lse, .stats = op.stats};
}

void scene_check_split(struct rig *rig, const struct scene *scene, int64_t split)
{
    const attnd_op *whole = &scene->op;
    attnd_op a = run_part(rig, scene, 0, split, true),
             b = run_part(rig, scene, split, scene->keys - split, false);
    attnd_op merge = {
        .size = sizeof merge,
        .kind = ATTND_MERGE,
        .layout = whole->layout,
        .a_out = a.out,
        .a_lse = a.lse,
        .a_stats = a.stats,
        .b_out = b.out,
        .b_lse = b.lse,
        .b_stats = b.stats,
        .out = whole->out,
        .lse = whole->lse,
        .stats = whole->stats,
    };

    rig_check(rig, &merge);
    rig_judge(rig, whole);
    if (scene->backward)
        rig_check(rig, &scene->backward_op);
}
