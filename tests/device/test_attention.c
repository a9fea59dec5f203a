/* Every variant of the portable attention kernels against float64, and the promises of their methods: that
 * batches and slices change no bit. */
#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "reference/element.h"
#include "reference/verdict.h"
#include "tests/device/rig.h"

#define WHOLE UINT64_MAX

struct sizes {
    int64_t batch, heads, kv_heads, queries, keys, dim, dim_v;
};

/* One of each dim class. Odd dims take the fallback, as does the backward pass above 512. */
static const struct {
    attnd_dtype dtype;
    int64_t dim, dim_v;
} classes[] = {
    {ATTND_FP16, 32, 24},   {ATTND_BF16, 40, 48},   {ATTND_FP16, 64, 64},   {ATTND_BF16, 80, 96},
    {ATTND_FP16, 128, 72},  {ATTND_BF16, 128, 128}, {ATTND_FP16, 160, 144}, {ATTND_BF16, 192, 128},
    {ATTND_FP16, 256, 256}, {ATTND_BF16, 264, 384}, {ATTND_FP16, 512, 400}, {ATTND_BF16, 576, 512},
    {ATTND_FP16, 59, 131},  {ATTND_FP32, 64, 56},   {ATTND_FP32, 72, 128},  {ATTND_FP32, 72, 67},
    {ATTND_FP32, 160, 256}, {ATTND_FP32, 512, 264},
};

#define DENSE(dtype, ...) rig_dense(SITE_CARD, dtype, SHAPE(__VA_ARGS__))

static attnd_op forward_op(attnd_dtype dtype, struct sizes n)
{
    return (attnd_op){
        .size = sizeof(attnd_op),
        .q = DENSE(dtype, n.batch, n.queries, n.heads, n.dim),
        .k = DENSE(dtype, n.batch, n.keys, n.kv_heads, n.dim),
        .v = DENSE(dtype, n.batch, n.keys, n.kv_heads, n.dim_v),
        .out = DENSE(dtype, n.batch, n.queries, n.heads, n.dim_v),
        .stats = DENSE(ATTND_FP32, n.batch, n.heads, n.queries, 2),
        .causal = true,
    };
}

static const attnd_tensor *like(const attnd_tensor *tensor)
{
    return rig_dense(SITE_CARD, tensor->dtype, tensor->rank, tensor->shape);
}

static attnd_op backward_of(attnd_op op)
{
    op.kind = ATTND_BACKWARD;
    op.dout = like(op.out);
    op.dq = like(op.q);
    op.dk = like(op.k);
    op.dv = like(op.v);
    op.dbias = op.bias ? like(op.bias) : NULL;
    op.dsinks = op.sinks ? like(op.sinks) : NULL;
    return op;
}

static void multiply(const attnd_tensor *tensor, double factor)
{
    for (int64_t i = 0; i < element_count(tensor); i++)
        element_set(tensor, i, element_get(tensor, i) * factor);
}

/* The bias broadcasts along the axes that are set in `broadcast`. */
static void add_every_option(attnd_op *op, struct sizes n, unsigned broadcast)
{
    op->bias = DENSE(broadcast % 3 ? op->q->dtype : ATTND_FP32, broadcast & 1 ? 1 : n.batch,
                     broadcast & 2 ? 1 : n.heads, broadcast & 4 ? 1 : n.queries, broadcast & 8 ? 1 : n.keys);
    op->mask = DENSE(ATTND_BOOL, n.batch, 1, n.queries, n.keys);
    for (int64_t i = 0; i < element_count(op->mask); i++)
        element_set(op->mask, i, rig_random(0, 4) != 0);
    op->alibi = DENSE(ATTND_FP32, n.heads);
    multiply(op->alibi, 0.01);
    op->sinks = DENSE(ATTND_FP32, n.heads);
    op->softcap = 3;
    op->dropout = 0.2;
    op->seed = 7;
    op->k_start = 3;
    op->q_start = 3 + n.keys - n.queries;
    op->has_q_start = true;
}

static void run(const attnd_op *ops, unsigned count, uint64_t budget_ns)
{
    const struct arena *card = &rig.arenas[SITE_CARD];
    static struct work works[SLICE_MAX_WORKS];

    for (unsigned i = 0; i < count; i++)
        rig_lower(ops[i], &works[i]);
    ASSERT_OK(rig_write(card->memory, card->data, card->used));
    ASSERT_OK(rig_run(works, count, budget_ns));
    const unsigned slices = rig.slices;
    ASSERT_OK(rig_read(card->memory, card->data, card->used));
    rig.slices = slices;
}

static void run_and_judge(const attnd_op *op)
{
    struct verdict verdict;

    run(op, 1, WHOLE);
    ASSERT_OK(verdict_reach(op, NULL, NULL, &verdict, &rig.error));
    for (const struct finding *finding = verdict.findings; finding < verdict.findings + verdict.count;
         finding++)
        ck_assert_msg(finding->error <= finding->bound, "%s", finding->text);
}

static void judge_both_passes(attnd_op op)
{
    run_and_judge(&op);
    op = backward_of(op);
    run_and_judge(&op);
}

static void assert_same_bits(const attnd_tensor *a, const attnd_tensor *b)
{
    ck_assert(memcmp(a->data, b->data, (size_t)element_count(a) * dtype_size(a->dtype)) == 0);
}

START_TEST(each_plain_variant_is_right)
{
    judge_both_passes(
        forward_op(classes[_i].dtype, (struct sizes){1, 3, 1, 97, 141, classes[_i].dim, classes[_i].dim_v}));
}
END_TEST

START_TEST(each_general_variant_is_right)
{
    const struct sizes n = {2, 2, 1, 45, 70, classes[_i].dim, classes[_i].dim_v};
    attnd_op op = forward_op(classes[_i].dtype, n);

    add_every_option(&op, n, 0);
    judge_both_passes(op);
}
END_TEST

START_TEST(each_decode_variant_is_right)
{
    const struct sizes n = {1, 6, 2, 2, 333, classes[_i].dim, classes[_i].dim_v};
    attnd_op op = forward_op(classes[_i].dtype, n);

    run_and_judge(&op);
    add_every_option(&op, n, 1);
    run_and_judge(&op);
}
END_TEST

/* AMD's blocks then hold one head of a group each, and their lanes draw in place. */
START_TEST(dropout_over_aligned_keys_is_right)
{
    const int64_t dim = 32 << _i;
    const struct sizes n = {1, 2, 1, 130, 45, dim, dim};
    attnd_op op = forward_op(ATTND_FP16, n);

    add_every_option(&op, n, 1);
    op.k_start = 1000;
    op.q_start = 990;
    judge_both_passes(op);
}
END_TEST

/* On NVIDIA, these take the dropout classes. Positions need both words, and the last splits its keys. */
START_TEST(dropout_with_no_other_option_is_right)
{
    static const struct {
        attnd_dtype dtype;
        struct sizes n;
        int64_t q_start, k_start;
    } cases[] = {
        {ATTND_FP16, {2, 2, 1, 70, 141, 64, 40}, 71, 0},
        {ATTND_BF16, {1, 2, 2, 97, 141, 40, 64}, -21, -72},
        {ATTND_FP16, {1, 2, 1, 70, 141, 128, 72}, (1LL << 35) - 3, (1LL << 35) - 72},
        {ATTND_BF16, {1, 1, 1, 33, 800, 96, 128}, 800, 8},
    };
    attnd_op op = forward_op(cases[_i].dtype, cases[_i].n);

    op.dropout = 0.2 * (_i + 1);
    op.seed = 7;
    op.q_start = cases[_i].q_start;
    op.k_start = cases[_i].k_start;
    judge_both_passes(op);
}
END_TEST

/* Shows runs of keys with long gaps between them, differently for each stretch of 64 queries. */
static const attnd_tensor *sparse_mask(struct sizes n)
{
    const attnd_tensor *mask = DENSE(ATTND_BOOL, n.batch, 1, n.queries, n.keys);
    int64_t shown[2][2] = {0};

    for (int64_t row = 0; row < n.batch * n.queries; row++) {
        for (int i = 0; i < 2 && row % n.queries % 64 == 0; i++) {
            shown[i][0] = rig_random(0, n.keys);
            shown[i][1] = shown[i][0] + rig_random(0, 200);
        }
        for (int64_t key = 0; key < n.keys; key++)
            element_set(mask, row * n.keys + key,
                        (key >= shown[0][0] && key < shown[0][1]) ||
                            (key >= shown[1][0] && key < shown[1][1]));
    }
    return mask;
}

/* A wave looks up 2,048 columns at a time. At the last one's dim, the backward pass fetches later. */
START_TEST(empty_tiles_are_skipped_over_long_rows)
{
    const struct sizes sizes[] = {{2, 2, 1, 1, 9000, 32, 32},
                                  {1, 1, 1, 70, 6500, 32, 32},
                                  {1, 1, 1, 4200, 70, 32, 32},
                                  {1, 1, 1, 150, 400, 392, 8}};
    attnd_op op = forward_op(ATTND_BF16, sizes[_i]);

    op.causal = false;
    op.mask = sparse_mask(sizes[_i]);
    judge_both_passes(op);
}
END_TEST

/* A NaN in V reaches the result of any tile that is computed, even with a weight of zero. */
START_TEST(an_empty_tile_is_not_read)
{
    const struct sizes n = {1, 1, 1, _i % 2 ? 70 : 1, 256, 64, 64};
    attnd_op op = forward_op(ATTND_FP16, n);
    const attnd_tensor *hides = DENSE(_i < 2 ? ATTND_BOOL : ATTND_FP16, 1, 1, n.queries, n.keys);

    op.causal = false;
    *(_i < 2 ? &op.mask : &op.bias) = hides;
    for (int64_t i = 0; i < element_count(hides); i++)
        element_set(hides, i, i % n.keys / 64 != 1 ? 1 : _i < 2 ? 0 : -INFINITY);
    for (int64_t i = 64 * n.dim_v; i < 128 * n.dim_v; i++)
        element_set(op.v, i, NAN);
    run(&op, 1, WHOLE);
    for (int64_t i = 0; i < element_count(op.out); i++)
        ck_assert(isfinite(element_get(op.out, i)));
}
END_TEST

/* The group's five heads go to three blocks, whose dk and dv are then added up. */
START_TEST(a_group_that_is_shared_out_is_right)
{
    const struct sizes n = {1 + _i % 2, 5 + _i % 2 * 5,    1 + _i % 2,       260,
                            70,         _i == 2 ? 13 : 32, _i == 2 ? 21 : 24};
    attnd_op op = forward_op(_i == 1 ? ATTND_BF16 : ATTND_FP16, n);

    op.causal = false;
    if (_i > 0)
        add_every_option(&op, n, 1);
    judge_both_passes(op);
}
END_TEST

/* The first two take the tiny class, and the others the forward pass where few of them would be a decode. */
START_TEST(many_short_sequences_are_right)
{
    const struct sizes sizes[] = {{64, 2, 2, 17, 35, 8, 16},
                                  {128, 3, 1, 2, 9, 40, 64},
                                  {32, 4, 4, 1, 20, 72, 8},
                                  {128, 1, 1, 2, 5, 3, 3}};
    attnd_op op = forward_op(_i % 2 ? ATTND_BF16 : ATTND_FP16, sizes[_i]);

    if (_i % 2)
        add_every_option(&op, sizes[_i], 1);
    run_and_judge(&op);
}
END_TEST

START_TEST(a_short_chunk_over_many_keys_is_right)
{
    const struct sizes n = {1, 2, 1, 33, 1700, _i == 2 ? 21 : 64, _i == 2 ? 13 : 64};
    attnd_op op = forward_op(ATTND_BF16, n);

    op.lse = DENSE(ATTND_FP32, n.batch, n.heads, n.queries);
    if (_i > 0)
        add_every_option(&op, n, 1);
    run_and_judge(&op);
}
END_TEST

/* With no bias, one for each sequence, and one for all. The last sequence's mask hides everything. */
START_TEST(short_sequences_get_every_gradient)
{
    const int64_t length = _i % 2 ? 49 : 64, dim = _i % 4 < 2 ? 32 : 56;
    const struct sizes n = {_i == 5 ? 25 : 3, 2, 2, length, length, dim, dim - 8};
    attnd_op op = forward_op(_i < 3 ? ATTND_FP16 : ATTND_BF16, n);

    op.causal = _i == 0 || _i == 4;
    if (_i % 3 > 0) {
        op.bias = DENSE(op.q->dtype, _i % 3 == 1 ? n.batch : 1, n.heads, length, length);
        op.mask = DENSE(ATTND_BOOL, n.batch, 1, 1, length);
        for (int64_t i = 0; i < element_count(op.mask); i++)
            element_set(op.mask, i, i / length < n.batch - 1 && rig_random(0, 4) != 0);
    }
    judge_both_passes(op);
}
END_TEST

START_TEST(dbias_is_summed_over_any_axes)
{
    const struct sizes n = {2, 2, 2, 70, _i % 5 ? 40 : 150, 8, 8};
    attnd_op op = forward_op(ATTND_FP16, n);

    add_every_option(&op, n, (unsigned)_i);
    op.causal = false;
    judge_both_passes(op);
}
END_TEST

START_TEST(scores_of_any_size_give_finite_results)
{
    attnd_op op = forward_op(ATTND_BF16, (struct sizes){1, 1, 1, 40, 150, 64, 64});

    multiply(op.q, ldexp(1, 4 + 12 * _i));
    run_and_judge(&op);
}
END_TEST

/* The verdict's floor would hide a small gradient that had been flushed to zero, so each is compared with the
 * gradient for a dout of ordinary size. */
START_TEST(fp16_gradients_keep_their_precision_at_any_size)
{
    const double factor = _i ? 0x1p11 : 0x1p-9;
    attnd_op op = forward_op(ATTND_FP16, (struct sizes){1, 1, 1, 40, 600, 64, 64});

    op.causal = false;
    run(&op, 1, WHOLE);
    const attnd_op ordinary = backward_of(op), scaled = backward_of(op);
    for (int64_t i = 0; i < element_count(scaled.dout); i++) {
        element_set(ordinary.dout, i, (double)rig_random(-16, 16) / 8);
        element_set(scaled.dout, i, element_get(ordinary.dout, i) * factor);
    }
    run_and_judge(&ordinary);
    run(&scaled, 1, WHOLE);
    for (int64_t i = 0; i < element_count(scaled.dq); i++)
        ck_assert_double_eq_tol(element_get(scaled.dq, i) / factor, element_get(ordinary.dq, i), 1e-4);
}
END_TEST

START_TEST(a_batch_changes_no_bit)
{
    attnd_op batched[5], alone[5];

    for (int i = 0; i < 5; i++) {
        const struct sizes n = {1 + i % 2, 2 + 2 * i, 2, _i ? 33 + i : 1, _i ? 50 : 100 + 150 * i, 64, 64};

        batched[i] = alone[i] = forward_op(ATTND_BF16, n);
        batched[i].out = like(alone[i].out);
        run_and_judge(&alone[i]);
    }
    run(batched, 5, WHOLE);
    for (int i = 0; i < 5; i++)
        assert_same_bits(batched[i].out, alone[i].out);
}
END_TEST

START_TEST(slices_change_no_bit)
{
    const attnd_op whole = forward_op(ATTND_FP32, (struct sizes){150, 2, 2, 60, 120, 7, 7});
    attnd_op sliced = whole;

    sliced.out = like(whole.out);
    run(&whole, 1, WHOLE);
    run(&sliced, 1, 1);
    ck_assert_uint_gt(rig.slices, 1);
    assert_same_bits(sliced.out, whole.out);
}
END_TEST

START_TEST(backward_slices_change_no_bit)
{
    const attnd_op op = forward_op(ATTND_FP16, (struct sizes){2, 6, 2, 270, 200, 8, 8});

    run(&op, 1, WHOLE);
    const attnd_op whole = backward_of(op);
    attnd_op sliced = backward_of(op);
    sliced.dout = whole.dout;
    run_and_judge(&whole);
    run(&sliced, 1, 1);
    ck_assert_uint_gt(rig.slices, 1);
    assert_same_bits(sliced.dq, whole.dq);
    assert_same_bits(sliced.dk, whole.dk);
    assert_same_bits(sliced.dv, whole.dv);
}
END_TEST

/* Broadcast keys take no memory, so nothing else bounds them. */
START_TEST(a_block_that_would_seem_to_hang_is_refused)
{
    attnd_op op = forward_op(ATTND_FP16, (struct sizes){64, 1, 1, 64, 1, 8, 8});
    attnd_tensor endless = *op.k;
    struct work work;

    endless.shape[1] = JOB_MAX_LENGTH;
    endless.strides[1] = 0;
    op.k = op.v = &endless;
    rig_lower(op, &work);
    ASSERT_FAILS(rig.gpu->ops->prepare(rig.gpu, &work, &rig.error), ATTND_UNSUPPORTED, "merge");
}
END_TEST

int main(int argc, char **argv)
{
    rig_options.portable = true;
    if (!rig_choose(argc > 1 ? argv[1] : NULL))
        return RIG_SKIP;

    Suite *suite = suite_create("attention");
    TCase *tests = tcase_create("attention");
    tcase_add_unchecked_fixture(tests, rig_setup, rig_close);
    tcase_add_checked_fixture(tests, rig_clear, NULL);
    tcase_add_loop_test(tests, each_plain_variant_is_right, 0, ARRAY_SIZE(classes));
    tcase_add_loop_test(tests, each_general_variant_is_right, 0, ARRAY_SIZE(classes));
    tcase_add_loop_test(tests, each_decode_variant_is_right, 0, ARRAY_SIZE(classes));
    tcase_add_loop_test(tests, dropout_over_aligned_keys_is_right, 0, 5);
    tcase_add_loop_test(tests, dropout_with_no_other_option_is_right, 0, 4);
    tcase_add_loop_test(tests, empty_tiles_are_skipped_over_long_rows, 0, 4);
    tcase_add_loop_test(tests, an_empty_tile_is_not_read, 0, 4);
    tcase_add_loop_test(tests, a_group_that_is_shared_out_is_right, 0, 3);
    tcase_add_loop_test(tests, many_short_sequences_are_right, 0, 4);
    tcase_add_loop_test(tests, a_short_chunk_over_many_keys_is_right, 0, 3);
    tcase_add_loop_test(tests, short_sequences_get_every_gradient, 0, 6);
    tcase_add_loop_test(tests, dbias_is_summed_over_any_axes, 0, 16);
    tcase_add_loop_test(tests, scores_of_any_size_give_finite_results, 0, 4);
    tcase_add_loop_test(tests, fp16_gradients_keep_their_precision_at_any_size, 0, 2);
    tcase_add_loop_test(tests, a_batch_changes_no_bit, 0, 2);
    tcase_add_test(tests, slices_change_no_bit);
    tcase_add_test(tests, backward_slices_change_no_bit);
    tcase_add_test(tests, a_block_that_would_seem_to_hang_is_refused);
    suite_add_tcase(suite, tests);
    return rig_main(suite, true);
}
