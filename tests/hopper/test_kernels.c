/* Hopper's kernels and their methods against float64, on the model of the chip. */
#include <check.h>
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "kernels/gpu/hopper/hopper.h"
#include "kernels/lower.h"
#include "reference/element.h"
#include "reference/noise.h"
#include "reference/verdict.h"
#include "tests/hopper/model/chip.h"

#define WHOLE UINT64_MAX
#define POISON 0xFF /* NaN in every type */
#define GUARD_BYTES 4096
#define ROW_PADDING 8

/* With so few multiprocessors, each block has several work tiles. */
static struct gpu_target target = {GPU_HOPPER, 2, 227 * KIB};

static const char *module_folder;
static struct noise noise;

/* Counts the launches of the modules whose names hold a text. */
static struct {
    const char *text;
    unsigned launches;
} watched;

static void watch(const char *text)
{
    watched.text = text;
    watched.launches = 0;
}

/* All of a test's tensors and workspaces lie here, with poison between them and between their rows. */
static struct {
    _Alignas(256) unsigned char bytes[16 * MIB];
    size_t used;
    attnd_tensor tensors[64];
    unsigned tensor_count;
} arena;

static void set_up(void)
{
    memset(arena.bytes, POISON, sizeof arena.bytes);
    arena.used = arena.tensor_count = 0;
    watch("");
    target.processors = 2;
}

static void *allocate(size_t bytes)
{
    size_t start = ROUND_UP(arena.used + GUARD_BYTES, 256);

    arena.used = start + bytes;
    ck_assert_uint_le(arena.used + GUARD_BYTES, sizeof arena.bytes);
    return arena.bytes + start;
}

/* With every tensor poisoned again, nothing but poison may be left. */
static void assert_guards_are_whole(void)
{
    for (const attnd_tensor *tensor = arena.tensors; tensor < arena.tensors + arena.tensor_count; tensor++)
        for (int64_t i = 0; i < element_count(tensor); i++)
            memset(element_address(tensor, i), POISON, dtype_size(tensor->dtype));
    for (size_t i = 0; i < arena.used + GUARD_BYTES; i++)
        if (arena.bytes[i] != POISON)
            ck_abort_msg("byte %zu belongs to no tensor, and was written", i);
}

static attnd_tensor *blank(attnd_dtype dtype, uint32_t rank, const int64_t *shape)
{
    attnd_tensor *tensor = &arena.tensors[arena.tensor_count++];

    *tensor = attnd_tensor_dense(dtype, rank, shape);
    for (uint32_t axis = 0; rank > 2 && axis < rank - 1; axis++)
        tensor->strides[axis] = tensor->strides[axis] / shape[rank - 1] * (shape[rank - 1] + ROW_PADDING);
    tensor->data = allocate(tensor->strides[0] * shape[0] * dtype_size(dtype));
    return tensor;
}

#define BLANK(dtype, ...) blank(dtype, ARRAY_SIZE(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

static attnd_tensor *like(const attnd_tensor *tensor)
{
    return blank(tensor->dtype, tensor->rank, tensor->shape);
}

static attnd_tensor *filled(attnd_tensor *tensor, double deviation)
{
    for (int64_t i = 0; i < element_count(tensor); i++)
        element_set(tensor, i, noise_normal(&noise) * deviation);
    return tensor;
}

static attnd_tensor *listed(attnd_tensor *tensor, const int32_t *values)
{
    memcpy(tensor->data, values, element_count(tensor) * sizeof *values);
    return tensor;
}

/* Sets rows of a tensor, counted over its leading axes up to the heads. */
static void set_rows(const attnd_tensor *tensor, int64_t first, int64_t end, double value)
{
    int64_t row = tensor->shape[tensor->rank - 2] * tensor->shape[tensor->rank - 1];

    for (int64_t i = first * row; i < end * row; i++)
        element_set(tensor, i, value);
}

static void model_launch(struct gpu_stream *stream, const struct gpu_launch *launch)
{
    char path[4096];

    (void)stream;
    watched.launches += strstr(launch->module, watched.text) != NULL;
    snprintf(path, sizeof path, "%s/%s.so", module_folder, launch->module);
    void *module = dlopen(path, RTLD_NOW);
    ck_assert_msg(module, "%s", dlerror());
    chip_launch(dlsym(module, launch->kernel), launch);
}

static void model_zero(struct gpu_stream *stream, uint64_t address, uint64_t bytes)
{
    (void)stream;
    memset((void *)(uintptr_t)address, 0, bytes);
}

static void model_encode(struct gpu_stream *stream, const struct gpu_tensor_map *map,
                         unsigned char encoded[128])
{
    (void)stream;
    chip_encode_map(map, encoded);
}

static void run(const attnd_op *given, uint64_t budget_ns)
{
    const struct gpu_method *method = &hopper_method;
    struct gpu_stream stream = {
        .launch = model_launch, .zero = model_zero, .encode_tensor_map = model_encode};
    attnd_error error = ATTND_ERROR_INIT;
    struct op op;
    struct op_shape shape;
    struct job job;
    struct extent extents[JOB_VIEWS];
    struct gpu_plan plan;

    ck_assert_msg(op_import(&op, given, &error) == ATTND_OK && op_validate(&op, &shape, &error) == ATTND_OK,
                  "%s", error.message);
    lower_op(&op, &shape, &job, extents, NULL);
    ck_assert_msg(method->plan(&target, &job, &plan), "the job is declined");

    void *workspace = allocate(plan.workspace_bytes);
    struct gpu_run progress = {.job = &job, .plan = &plan, .workspace = (uintptr_t)workspace};
    while (!progress.done)
        method->enqueue(&target, &stream, &progress, 1, budget_ns);
    memset(workspace, POISON, plan.workspace_bytes);
}

static void judge(const attnd_op *op)
{
    attnd_error error = ATTND_ERROR_INIT;
    struct verdict verdict;

    run(op, WHOLE);
    ck_assert_msg(verdict_reach(op, NULL, NULL, &verdict, &error) == ATTND_OK, "%s", error.message);
    for (unsigned i = 0; i < verdict.count; i++)
        ck_assert_msg(verdict.findings[i].error <= verdict.findings[i].bound, "%s", verdict.findings[i].text);
}

struct sizes {
    int64_t batch, heads, kv_heads, queries, keys, dim, dim_v;
};

static attnd_op forward_op(attnd_dtype dtype, struct sizes n)
{
    return (attnd_op){
        .size = sizeof(attnd_op),
        .q = filled(BLANK(dtype, n.batch, n.queries, n.heads, n.dim), 1),
        .k = filled(BLANK(dtype, n.batch, n.keys, n.kv_heads, n.dim), 1),
        .v = filled(BLANK(dtype, n.batch, n.keys, n.kv_heads, n.dim_v), 1),
        .out = BLANK(dtype, n.batch, n.queries, n.heads, n.dim_v),
        .lse = BLANK(ATTND_FP32, n.batch, n.heads, n.queries),
        .stats = BLANK(ATTND_FP32, n.batch, n.heads, n.queries, 2),
    };
}

static attnd_op backward_of(attnd_op op, const attnd_tensor *dout)
{
    op.kind = ATTND_BACKWARD;
    op.lse = op.stats ? NULL : op.lse;
    op.dout = dout;
    op.dq = like(op.q);
    op.dk = like(op.k);
    op.dv = like(op.v);
    op.dsinks = op.sinks ? like(op.sinks) : NULL;
    return op;
}

static void judge_both_passes(attnd_op op)
{
    judge(&op);
    op = backward_of(op, filled(like(op.out), 1));
    judge(&op);
}

/* A wide kernel's last chunks may lie wholly outside a tensor. */
static const struct {
    attnd_dtype dtype;
    int64_t dim, dim_v;
} dim_classes[] = {
    {ATTND_BF16, 64, 64},   {ATTND_FP16, 128, 128}, {ATTND_BF16, 256, 256}, {ATTND_FP16, 192, 128},
    {ATTND_BF16, 160, 160}, {ATTND_FP16, 40, 8},    {ATTND_BF16, 24, 80},
};

/* The first classes have a variant each. Fewer of them have a general variant. */
#define WIDTHS 5
#define GENERAL_WIDTHS 3

static attnd_op dim_class_op(int dim_class, int64_t heads, int64_t queries, int64_t keys)
{
    return forward_op(
        dim_classes[dim_class].dtype,
        (struct sizes){1, heads, 1, queries, keys, dim_classes[dim_class].dim, dim_classes[dim_class].dim_v});
}

START_TEST(each_module_is_right)
{
    judge_both_passes(forward_op(dim_classes[_i].dtype, (struct sizes){2, 2, 1, 129, 257, dim_classes[_i].dim,
                                                                       dim_classes[_i].dim_v}));
}
END_TEST

START_TEST(tiles_fit_short_sequences)
{
    static const struct {
        int64_t queries, keys;
        const char *module;
    } cases[] = {
        {100, 128, "forward_bf16_64_short"}, {100, 77, "64_few_keys"}, {250, 77, "dq_bf16_64_short"}};
    attnd_op op = dim_class_op(0, 4, cases[_i / 2].queries, cases[_i / 2].keys);

    op.causal = _i % 2;
    watch(cases[_i / 2].module);
    judge_both_passes(op);
    ck_assert_uint_eq(watched.launches, 1);
}
END_TEST

START_TEST(windows_hide_keys_in_any_alignment)
{
    static const struct {
        int64_t queries, keys, left, right;
        attnd_align align;
    } windows[] = {
        {383, 400, -1, 0, ATTND_BOTTOM_RIGHT}, {450, 33, -1, 0, ATTND_BOTTOM_RIGHT},
        {130, 500, 170, 9, ATTND_TOP_LEFT},    {300, 300, 0, 0, ATTND_BOTTOM_RIGHT},
        {450, 200, 17, -1, ATTND_TOP_LEFT},    {65, 1, INT32_MAX, INT32_MAX, ATTND_TOP_LEFT},
        {200, 290, 70, 0, ATTND_BOTTOM_RIGHT},
    };
    attnd_op op = dim_class_op(_i, 2, windows[_i].queries, windows[_i].keys);

    op.window_left = windows[_i].left;
    op.window_right = windows[_i].right;
    op.has_window_left = op.has_window_right = true;
    op.align = windows[_i].align;
    op.stats = NULL;
    judge_both_passes(op);
}
END_TEST

START_TEST(the_score_rules_apply)
{
    static const float scales[] = {0.5f, -0.1f, 0, 0.05f, 1e-30f, 0.1f, 0.2f};
    attnd_op op = dim_class_op(_i, 2, 140, 200);

    op.causal = op.has_scale = true;
    op.scale = scales[_i];
    op.softcap = _i % 3 ? 0 : 5;
    op.alibi = _i % 2 ? filled(BLANK(ATTND_FP32, 2), 0.2) : NULL;
    op.sinks = _i < 3 ? filled(BLANK(ATTND_FP32, 2), 3) : NULL;
    judge_both_passes(op);
}
END_TEST

START_TEST(an_unseen_key_may_be_nan)
{
    attnd_op op = dim_class_op(_i, 1, 150, 300);

    op.causal = true;
    op.align = ATTND_TOP_LEFT;
    op.out = blank(ATTND_FP32, op.out->rank, op.out->shape);
    set_rows(op.k, 150, 300, NAN);
    judge(&op);
}
END_TEST

/* Each run of keys scores far above or below the one before, and equal scores make the result well defined.
 */
START_TEST(scores_may_lie_far_outside_the_range_of_the_type)
{
    static const double levels[][4] = {
        {-60, -59, -60, -58}, {0, 0.02, 0.03, 0.5}, {-30000, 0, 30000, 1}, {-60000, -60000, -50000, -50000}};
    attnd_op op = forward_op(ATTND_FP16, (struct sizes){1, 1, 1, 40, 512, 64, 64});

    set_rows(op.q, 0, 40, _i < 2 ? 60 : 30000);
    for (int64_t run = 0; run < 4; run++)
        set_rows(op.k, run * 128, run * 128 + 128, levels[_i][run]);
    judge(&op);

    /* The true dq is zero, which no rounded dS times such keys comes near. dv shows that P is right. */
    op = backward_of(op, filled(like(op.out), 1));
    run(&op, WHOLE);
    struct verdict verdict;
    ck_assert_int_eq(verdict_reach(&op, NULL, NULL, &verdict, &(attnd_error)ATTND_ERROR_INIT), ATTND_OK);
    ck_assert_str_eq(verdict.findings[2].name, "dv");
    ck_assert_msg(verdict.findings[2].error <= verdict.findings[2].bound, "%s", verdict.findings[2].text);
}
END_TEST

START_TEST(packed_sequences_see_only_their_own_rows)
{
    static const int32_t queries[] = {3, 3, 5, 205, 205, 270, 271},
                         keys[] = {0, 140, 145, 300, 300, 300, 301};
    const attnd_dtype dtype = dim_classes[_i].dtype;
    attnd_op op = {
        .size = sizeof op,
        .q = filled(BLANK(dtype, 280, 2, dim_classes[_i].dim), 1),
        .k = filled(BLANK(dtype, 310, 1, dim_classes[_i].dim), 1),
        .v = filled(BLANK(dtype, 310, 1, dim_classes[_i].dim_v), 1),
        .out = BLANK(dtype, 280, 2, dim_classes[_i].dim_v),
        .lse = BLANK(ATTND_FP32, 2, 280),
        .cu_seqlens_q = listed(BLANK(ATTND_INT32, ARRAY_SIZE(queries)), queries),
        .cu_seqlens_k = listed(BLANK(ATTND_INT32, ARRAY_SIZE(keys)), keys),
        .max_seqlen_q = 200,
        .max_seqlen_k = 155,
        .causal = _i % 2,
    };

    set_rows(op.q, 271, 280, NAN);
    set_rows(op.k, 301, 310, NAN);
    set_rows(op.v, 301, 310, NAN);
    judge_both_passes(op);
}
END_TEST

START_TEST(a_cache_is_gathered)
{
    attnd_op op = forward_op(ATTND_BF16, (struct sizes){2, 8, 2, 130, 150, 64, 32});

    op.causal = true;
    op.k_lengths = listed(BLANK(ATTND_INT32, 2), (int32_t[]){150, 61});
    op.k_first = listed(BLANK(ATTND_INT32, 2), (int32_t[]){7, 0});
    op.max_seqlen_k = 150;
    if (_i) {
        op.k = filled(BLANK(ATTND_BF16, 6, 50, 2, 64), 1);
        op.v = filled(BLANK(ATTND_BF16, 6, 50, 2, 32), 1);
        op.block_table = listed(BLANK(ATTND_INT32, 2, 3), (int32_t[]){2, 0, 1, 3, 4, 5});
    }
    set_rows(op.v, 150 + 61, 300, NAN);
    judge(&op);
}
END_TEST

static void assert_same_bits(const attnd_tensor *a, const attnd_tensor *b)
{
    ck_assert(memcmp(a->data, b->data, a->strides[0] * a->shape[0] * dtype_size(a->dtype)) == 0);
}

START_TEST(slices_change_no_bit)
{
    attnd_op whole = dim_class_op(_i, 2, 270, 270);

    whole.causal = true;
    attnd_op sliced = whole;
    sliced.out = like(whole.out);
    run(&whole, WHOLE);
    run(&sliced, 0);
    assert_same_bits(whole.out, sliced.out);

    whole = backward_of(whole, filled(like(whole.out), 1));
    sliced = backward_of(sliced, whole.dout);
    run(&whole, WHOLE);
    run(&sliced, 0);
    assert_same_bits(whole.dq, sliced.dq);
    assert_same_bits(whole.dk, sliced.dk);
    assert_same_bits(whole.dv, sliced.dv);
}
END_TEST

/* Work tiles of one tile let the producer run furthest ahead. */
START_TEST(a_block_takes_many_short_work_tiles)
{
    judge_both_passes(forward_op(dim_classes[_i].dtype,
                                 (struct sizes){5, 4, 4, 65, 5, dim_classes[_i].dim, dim_classes[_i].dim_v}));
}
END_TEST

static attnd_tensor *drawn_mask(attnd_tensor *mask, bool (*sees)(int64_t head, int64_t query, int64_t key))
{
    int64_t queries = mask->shape[2], keys = mask->shape[3];

    for (int64_t i = 0; i < element_count(mask); i++)
        element_set(mask, i, sees(i / keys / queries, i / keys % queries, i % keys));
    return mask;
}

static bool sees_unpadded(int64_t head, int64_t query, int64_t key)
{
    (void)query;
    return key >= 70 * head && key < 250;
}

static bool sees_own_document(int64_t head, int64_t query, int64_t key)
{
    (void)head;
    return key <= query && query / 150 == key / 150 && query != 200;
}

/* Tiles are empty, full or random, and differ from head to head. Some rows of tiles are empty. */
static bool sees_by_tile(int64_t head, int64_t query, int64_t key)
{
    int64_t kind = (query / 64 * 5 + key / 64 * 3 + head) % 7;

    return query / 128 != head && (kind < 2 || (kind < 4 && noise_bits(&noise) % 2));
}

START_TEST(a_mask_hides_scores)
{
    const int64_t queries = _i < WIDTHS ? 270 : 250;
    attnd_op op = dim_class_op(_i % WIDTHS, 2, queries, 330);

    if (_i < WIDTHS)
        op.mask = drawn_mask(BLANK(ATTND_BOOL, 1, 2, queries, 330), sees_by_tile);
    else if (_i % 2)
        op.mask = drawn_mask(BLANK(ATTND_BOOL, 1, 2, 1, 330), sees_unpadded);
    else
        op.mask = drawn_mask(BLANK(ATTND_BOOL, 1, 1, queries, 330), sees_own_document);
    op.window_left = _i % 3 ? 0 : 150;
    judge_both_passes(op);
}
END_TEST

START_TEST(a_block_mask_hides_scores)
{
    attnd_op op = dim_class_op(_i, 2, 250, 300);

    op.block_q = 128;
    op.block_k = 64;
    op.block_mask = listed(BLANK(ATTND_INT32, 2, 5), (int32_t[]){1, 0, 2, 1, 3, 0, 0, 3, 1, 0});
    op.partial_blocks = BLANK(ATTND_BOOL, 2, 128, 64);
    for (int64_t i = 0; i < element_count(op.partial_blocks); i++)
        element_set(op.partial_blocks, i, noise_bits(&noise) % 2);
    op.mask = _i % 2 ? drawn_mask(BLANK(ATTND_BOOL, 1, 2, 1, 300), sees_unpadded) : NULL;
    judge_both_passes(op);
}
END_TEST

static bool sees_ends(int64_t head, int64_t query, int64_t key)
{
    (void)head;
    (void)query;
    return key < 100 || key >= 2200;
}

/* The V of an empty tile is not finite here, so the result shows that the tile was not computed. */
START_TEST(empty_tiles_are_skipped)
{
    attnd_op op = dim_class_op(0, 1, 40, 2300), skipping;
    attnd_tensor *bias = BLANK(ATTND_BF16, 1, 1, 1, 2300);

    op.mask = drawn_mask(BLANK(ATTND_BOOL, 1, 1, 1, 2300), sees_ends);
    for (int64_t key = 0; key < 2300; key++)
        element_set(bias, key, sees_ends(0, 0, key) ? 0 : -INFINITY);
    if (_i) {
        op.bias = bias;
        op.mask = NULL;
    }
    judge(&op);
    skipping = op;
    skipping.out = like(op.out);
    set_rows(op.v, 128, 2176, NAN);
    run(&skipping, WHOLE);
    assert_same_bits(op.out, skipping.out);
}
END_TEST

/* Some of its tiles are zero, and some hide all their scores. */
static attnd_tensor *tiled_bias(attnd_tensor *bias)
{
    int64_t queries = bias->shape[2], keys = bias->shape[3];

    for (int64_t i = 0; i < element_count(bias); i++) {
        int64_t kind = (i / keys % queries / 128 + i % keys / 128) % 4;

        element_set(bias, i, kind == 1 ? 0 : kind == 3 ? -INFINITY : noise_normal(&noise));
    }
    return bias;
}

/* Rows of 299 elements are not aligned, so they are copied. */
START_TEST(a_bias_is_added)
{
    static const int64_t shapes[][4] = {{1, 2, 170, 296}, {2, 1, 1, 296}, {2, 1, 170, 299}};
    const int64_t *shape = shapes[(_i + _i / GENERAL_WIDTHS) % ARRAY_SIZE(shapes)];
    const attnd_dtype dtype = _i == 3 ? ATTND_FP16 : ATTND_BF16;
    const int64_t dim = dim_classes[_i % GENERAL_WIDTHS].dim;
    attnd_op op = forward_op(dtype, (struct sizes){2, 2, 1, 170, shape[3], dim, dim});

    op.bias = tiled_bias(blank(dtype, 4, shape));
    op.causal = _i % 2;
    op.softcap = _i == 4 ? 5 : 0;
    op.alibi = _i == 5 ? filled(BLANK(ATTND_FP32, 2), 0.2) : NULL;
    judge_both_passes(op);
}
END_TEST

/* Such a bias swallows the dots, as left padding does, and the row's weights are all equal. */
START_TEST(a_bias_may_be_the_lowest_number)
{
    attnd_op op = dim_class_op(0, 1, 70, 200);

    op.bias = filled(BLANK(ATTND_BF16, 1, 1, 70, 200), 1);
    for (int64_t i = 0; i < 70 * 200; i++)
        if (i / 200 < 3 || i % 200 < 70)
            element_set(op.bias, i, -0x1.fep127);
    judge_both_passes(op);
}
END_TEST

/* Two sequences of the op's lengths, given by their offsets. */
static attnd_op packed(attnd_op op)
{
    const int32_t queries = (int32_t)op.q->shape[1], keys = (int32_t)op.k->shape[1];
    const attnd_tensor **tensors[] = {&op.q, &op.k, &op.v, &op.out};

    for (size_t i = 0; i < ARRAY_SIZE(tensors); i++) {
        const int64_t *shape = (*tensors[i])->shape;

        *tensors[i] = filled(BLANK((*tensors[i])->dtype, 2 * shape[1], shape[2], shape[3]), 1);
    }
    op.lse = BLANK(ATTND_FP32, op.q->shape[1], 2 * (int64_t)queries);
    op.stats = NULL;
    op.cu_seqlens_q = listed(BLANK(ATTND_INT32, 3), (int32_t[]){0, queries, 2 * queries});
    op.cu_seqlens_k = listed(BLANK(ATTND_INT32, 3), (int32_t[]){0, keys, 2 * keys});
    return op;
}

/* The dq pass draws its own bits at dim 256 and for packed sequences, and else reads the dkdv pass's. */
START_TEST(dropout_keeps_the_documented_scores)
{
    static const float rates[] = {0.1f, 0.75f, 0.5f, 0.3f, 0.2f};
    const int64_t dim = dim_classes[_i % GENERAL_WIDTHS].dim;
    const attnd_dtype dtype = _i == 3 ? ATTND_FP16 : ATTND_BF16;
    attnd_op op = forward_op(dtype, (struct sizes){2, 2, 1, 150, 200, dim, dim});

    op.dropout = rates[_i];
    op.seed = 7;
    op.causal = _i == 0;
    op.sinks = _i == 1 ? filled(BLANK(ATTND_FP32, 2), 3) : NULL;
    if (_i == 4)
        op = packed(op);
    if (_i == 3) {
        op.q_start = -((int64_t)1 << 40);
        op.k_start = ((int64_t)1 << 35) - 72;
        op.mask = drawn_mask(BLANK(ATTND_BOOL, 2, 1, 1, 200), sees_unpadded);
        op.bias = tiled_bias(BLANK(dtype, 1, 2, 150, 200));
    }
    judge_both_passes(op);
}
END_TEST

START_TEST(consumers_share_a_wide_dim)
{
    static const int64_t dims[][2] = {{384, 384}, {512, 512}, {264, 392}, {576, 512}};
    attnd_op op = forward_op(ATTND_BF16, (struct sizes){1, 2, 1, 100, 150, dims[_i][0], dims[_i][1]});

    op.causal = _i % 2;
    op.mask = _i == 0 || _i == 3 ? drawn_mask(BLANK(ATTND_BOOL, 1, 2, 1, 150), sees_unpadded) : NULL;
    op.softcap = _i == 2 ? 5 : 0;
    judge(&op);
}
END_TEST

START_TEST(the_heads_of_a_lone_query_become_rows)
{
    attnd_op op = forward_op(ATTND_BF16, (struct sizes){2, 80, 2 - _i, 1, 300, _i ? 512 : 64, 64});

    op.causal = true;
    op.mask = drawn_mask(BLANK(ATTND_BOOL, 2, 1, 1, 300), sees_unpadded);
    op.bias = _i ? NULL : filled(BLANK(ATTND_BF16, 1, 80, 1, 300), 1);
    judge(&op);
}
END_TEST

/* With few queries the forward and dq passes split the keys, and with few keys the others split the queries.
 */
START_TEST(a_few_long_work_tiles_are_split)
{
    const bool few_keys = _i >= WIDTHS;
    attnd_op op = dim_class_op(_i % WIDTHS, 1, few_keys ? 900 : 40, few_keys ? 40 : 900);

    target.processors = 3;
    watch("merge");
    op.sinks = filled(BLANK(ATTND_FP32, 1), 3);
    op.mask = _i == 1 ? drawn_mask(BLANK(ATTND_BOOL, 1, 1, 1, 900), sees_ends) : NULL;
    judge(&op);
    ck_assert_uint_eq(watched.launches, !few_keys);
    op = backward_of(op, filled(like(op.out), 1));
    judge(&op);
    ck_assert_uint_gt(watched.launches, !few_keys);
}
END_TEST

int main(int argc, char **argv)
{
    Suite *suite = suite_create("hopper");
    TCase *tests = tcase_create("kernels");

    if (argc != 2)
        return EXIT_FAILURE;
    module_folder = argv[1];
    tcase_set_timeout(tests, 120);
    tcase_add_checked_fixture(tests, set_up, assert_guards_are_whole);
    tcase_add_loop_test(tests, each_module_is_right, 0, ARRAY_SIZE(dim_classes));
    tcase_add_loop_test(tests, tiles_fit_short_sequences, 0, 6);
    tcase_add_loop_test(tests, windows_hide_keys_in_any_alignment, 0, ARRAY_SIZE(dim_classes));
    tcase_add_loop_test(tests, the_score_rules_apply, 0, ARRAY_SIZE(dim_classes));
    tcase_add_loop_test(tests, an_unseen_key_may_be_nan, 0, WIDTHS);
    tcase_add_loop_test(tests, scores_may_lie_far_outside_the_range_of_the_type, 0, 4);
    tcase_add_loop_test(tests, packed_sequences_see_only_their_own_rows, 0, WIDTHS);
    tcase_add_loop_test(tests, a_cache_is_gathered, 0, 2);
    tcase_add_loop_test(tests, slices_change_no_bit, 0, WIDTHS);
    tcase_add_loop_test(tests, a_block_takes_many_short_work_tiles, 0, WIDTHS);
    tcase_add_loop_test(tests, a_mask_hides_scores, 0, WIDTHS + 4);
    tcase_add_loop_test(tests, a_block_mask_hides_scores, 0, 3);
    tcase_add_loop_test(tests, empty_tiles_are_skipped, 0, 2);
    tcase_add_loop_test(tests, a_bias_is_added, 0, 2 * GENERAL_WIDTHS);
    tcase_add_test(tests, a_bias_may_be_the_lowest_number);
    tcase_add_loop_test(tests, dropout_keeps_the_documented_scores, 0, 5);
    tcase_add_loop_test(tests, consumers_share_a_wide_dim, 0, 4);
    tcase_add_loop_test(tests, the_heads_of_a_lone_query_become_rows, 0, 2);
    tcase_add_loop_test(tests, a_few_long_work_tiles_are_split, 0, 2 * WIDTHS);
    suite_add_tcase(suite, tests);

    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_NORMAL);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
