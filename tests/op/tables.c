/* Wrong offsets, lengths and entries. In host memory they are refused. In device memory they give NaN in the
 * rows concerned, and change no other. Each test first runs its op with the right tables. */
#include <math.h>
#include <string.h>

#include "reference/passes.h"
#include "tests/op/suite.h"

/* Some rows of an output, along one axis. */
struct rows {
    const attnd_tensor *tensor;
    uint32_t axis;
    int64_t first, end;
};

static void expect_refusal(const attnd_op *op, const char *field)
{
    attnd_error error = ATTND_ERROR_INIT;

    ck_assert_int_eq(attnd_run(rig.client, op, NULL, &error), ATTND_INVALID);
    ck_assert_msg(strncmp(error.message, field, strlen(field)) == 0, "%s", error.message);
}

/* Runs the op, which must make these rows NaN and leave the others of their tensors as they are. */
static void expect_nan_rows(const attnd_op *op, const struct rows *outputs, size_t count)
{
    const attnd_tensor *expected[4];

    for (size_t i = 0; i < count; i++) {
        const attnd_tensor *output = outputs[i].tensor;

        expected[i] = rig_tensor(&rig, USE_DISTINCT, output->dtype, output->rank, output->shape);
        view_copy(expected[i], output);
        view_fill_slice(expected[i], outputs[i].axis, outputs[i].first, outputs[i].end - outputs[i].first,
                        NAN);
    }
    rig_run(&rig, op);
    for (size_t i = 0; i < count; i++) {
        for (int64_t at = element_count(expected[i]); at-- > 0;) {
            double wanted = element_get(expected[i], at), got = element_get(outputs[i].tensor, at);

            /* Another bound may choose other kernels, which round differently. */
            if (isnan(wanted) ? !isnan(got) : !(got == wanted || fabs(got - wanted) <= 1e-2))
                ck_abort_msg("%s: element %lld of output %zu is %g and should be %g", rig.label,
                             (long long)at, i, got, wanted);
        }
    }
}

/* The sequences are queries 0, 20, 90 to 100 and keys 0, 30, 110 to 150. */
static const struct {
    int64_t max_q, max_k;
    bool of_keys;
    int entry, value;
    int64_t queries[2], keys[2]; /* that become NaN */
} packed_faults[] = {
    {.max_q = 69, .queries = {20, 90}, .keys = {30, 110}},
    {.max_q = 20, .queries = {20, 90}, .keys = {30, 110}},
    {.max_k = 40, .queries = {20, 90}, .keys = {30, 110}},
    {.entry = 3, .value = 101, .queries = {90, 100}, .keys = {110, 150}},
    {.entry = 0, .value = -1, .queries = {0, 20}, .keys = {0, 30}},
    {.of_keys = true, .entry = 3, .value = INT32_MAX, .queries = {90, 100}, .keys = {110, 150}},
    {.of_keys = true, .entry = 0, .value = INT32_MIN, .queries = {0, 20}, .keys = {0, 30}},
    {.entry = 2, .value = 10, .queries = {0, 100}, .keys = {30, 150}},
};

START_TEST(wrong_offsets)
{
    __auto_type fault = &packed_faults[_i / 2];
    struct scene scene = {SCENE(ATTND_FP16, 3, 2, 1, 70, 80, 64),
                          .packed = true,
                          .query_counts = {20, 70, 10},
                          .key_counts = {30, 80, 40},
                          .sinks = true,
                          .stats = true,
                          .backward = true};
    attnd_op *op = &scene.op, *backward = &scene.backward_op;
    const int64_t *queries = fault->queries, *keys = fault->keys;

    rig.placement = _i % 2 ? ON_DEVICE : ON_HOST;
    scene_play(&rig, &scene);
    op->max_seqlen_q = backward->max_seqlen_q = fault->max_q ? fault->max_q : op->max_seqlen_q;
    op->max_seqlen_k = backward->max_seqlen_k = fault->max_k ? fault->max_k : op->max_seqlen_k;
    if (fault->value)
        element_set(fault->of_keys ? op->cu_seqlens_k : op->cu_seqlens_q, fault->entry, fault->value);
    if (rig.placement == ON_HOST) {
        expect_refusal(op, "cu_seqlens_");
        expect_refusal(backward, "cu_seqlens_");
        return;
    }

    /* Backward goes first, so that it gets no NaN from the forward pass. */
    expect_nan_rows(backward,
                    (struct rows[]){{backward->dq, 0, queries[0], queries[1]},
                                    {backward->dk, 0, keys[0], keys[1]},
                                    {backward->dv, 0, keys[0], keys[1]},
                                    {backward->dsinks, 0, 0, 2}},
                    4);
    expect_nan_rows(op,
                    (struct rows[]){{op->out, 0, queries[0], queries[1]},
                                    {op->lse, 1, queries[0], queries[1]},
                                    {op->stats, 1, queries[0], queries[1]}},
                    3);
}
END_TEST

START_TEST(a_sequence_longer_than_its_bias)
{
    struct scene scene = {SCENE(ATTND_BF16, 2, 2, 1, 40, 40, 64),
                          .packed = true,
                          .query_counts = {30, 40},
                          .key_counts = {30, 40},
                          .bias = {ATTND_FP32, ONE_HEAD, false},
                          .backward = true};
    attnd_op *backward = &scene.backward_op;

    rig.placement = ON_DEVICE;
    scene_play(&rig, &scene);

    attnd_tensor bias = view_slice(backward->bias, 3, 0, 35), dbias = view_slice(backward->dbias, 3, 0, 35);
    backward->bias = &bias;
    backward->dbias = &dbias;
    expect_nan_rows(backward, (struct rows[]){{backward->dq, 0, 30, 70}, {&dbias, 0, 1, 2}}, 2);
}
END_TEST

enum cache_fault {
    LENGTH_NEGATIVE,
    LENGTH_HUGE,
    CACHE_FULL,
    PADDING_NEGATIVE,
    PADDING_TOO_LONG,
    PAGE_OF_OLD_ROWS,
    PAGE_OF_NEW_ROWS,
    CACHE_FAULTS,
};

/* In sequence 1. Returns the field that is to blame. */
static const char *break_cache(const attnd_op *op, enum cache_fault fault)
{
    int64_t length = (int64_t)element_get(op->k_lengths, 1), width = op->block_table->shape[1];

    if (fault <= CACHE_FULL) {
        element_set(op->k_lengths, 1, (double[]){-1, INT32_MAX, (double)(width * 16 - 1)}[fault]);
        return "k_lengths";
    }
    if (fault <= PADDING_TOO_LONG) {
        element_set(op->k_first, 1, fault == PADDING_NEGATIVE ? -1 : (double)length + 1);
        return "k_first";
    }
    if (fault == PAGE_OF_OLD_ROWS)
        element_set(op->block_table, width + 2, (double)op->k->shape[0]);
    else
        element_set(op->block_table, width + length / 16, -1);
    return "block_table";
}

/* The rig checks that no row of the cache changes but those that have a place. */
START_TEST(wrong_cache_tables)
{
    struct scene scene = {SCENE(ATTND_BF16, 3, 4, 2, _i % 3 == 2 ? 40 : 2, 150, 64),
                          .cache = CACHE_PAGED,
                          .page_size = 16,
                          .key_counts = {150, 120, 41},
                          .appends = true,
                          .left_padded = true,
                          .op.causal = true};
    attnd_op *op = &scene.op;

    rig.placement = _i % 3 ? ON_DEVICE : ON_HOST;
    scene_play(&rig, &scene);
    op->max_seqlen_k = 0;

    const char *field = break_cache(op, (enum cache_fault)(_i / 3));
    if (rig.placement == ON_HOST)
        expect_refusal(op, field);
    else
        expect_nan_rows(op, (struct rows[]){{op->out, 0, 1, 2}, {op->lse, 0, 1, 2}}, 2);
}
END_TEST

START_TEST(a_full_dense_cache)
{
    struct scene scene = {SCENE(ATTND_FP16, 2, 2, 1, 1, 64, 64), .cache = CACHE_DENSE, .key_counts = {64, 9},
                          .appends = true};
    attnd_op *op = &scene.op;

    rig.placement = ON_DEVICE;
    scene_play(&rig, &scene);
    element_set(op->k_lengths, 0, 64);

    attnd_tensor row = view_slice(op->k_new, 0, 0, 1);
    rig_randomise(&rig, &row);
    expect_nan_rows(op, (struct rows[]){{op->out, 0, 0, 1}, {op->lse, 0, 0, 1}}, 2);
}
END_TEST

/* The length is clamped, and nothing overwrites the result. The host still refuses what it can read. */
START_TEST(trusted_tables_are_not_checked_on_the_device)
{
    struct scene scene = {SCENE(ATTND_FP16, 2, 2, 1, 1, 64, 64), .cache = CACHE_DENSE, .key_counts = {64, 9},
                          .op.trust_tables = true};

    rig.placement = _i ? ON_DEVICE : ON_HOST;
    scene_play(&rig, &scene);
    element_set(scene.op.k_lengths, 0, 65);
    scene.op.max_seqlen_k = 0;
    if (rig.placement == ON_HOST) {
        expect_refusal(&scene.op, "k_lengths");
        return;
    }
    rig_run(&rig, &scene.op);
    ck_assert(isfinite(element_get(scene.op.out, 0)));
}
END_TEST

START_TEST(more_new_rows_than_any_cache_holds)
{
    struct scene scene = {SCENE(ATTND_FP16, 1, 1, 1, 8, 8, 64), .cache = CACHE_DENSE, .key_counts = {8},
                          .appends = true};

    rig.placement = ON_DEVICE;
    scene_build(&rig, &scene);
    scene.op.max_seqlen_k = 7;
    expect_refusal(&scene.op, "k_new: has 8 rows");
}
END_TEST

START_TEST(pages_that_nothing_reaches_may_be_anything)
{
    struct scene scene = {SCENE(ATTND_FP16, 1, 2, 1, 1, 700, 64), .cache = CACHE_PAGED, .page_size = 16,
                          .key_counts = {600}, .op.window_left = 50};

    rig.placement = ON_DEVICE;
    scene_play(&rig, &scene);
    element_set(scene.op.block_table, 0, -1);
    element_set(scene.op.block_table, 40, -1);
    expect_nan_rows(&scene.op, &(struct rows){scene.op.out, 0, 0, 0}, 1);
}
END_TEST

START_TEST(an_append_needs_no_true_bounds)
{
    struct scene scene = {SCENE(ATTND_FP16, 2, 1, 1, 20, 50, 40),
                          .cache = CACHE_DENSE,
                          .appends = true,
                          .packed = true,
                          .query_counts = {20, 3},
                          .key_counts = {50, 33}};

    rig.placement = ON_DEVICE;
    scene_build(&rig, &scene);

    attnd_op op = scene_append_op(&scene);
    op.max_seqlen_q = 2;
    op.max_seqlen_k = 4;
    rig_run(&rig, &op);
}
END_TEST

START_TEST(wrong_block_mask_entries)
{
    struct scene scene = {SCENE(ATTND_FP16, 1, 2, 1, 150, 200, 64), .op = {.block_q = 64, .block_k = 64},
                          .block_mask = {ATTND_INT32, ONE_BATCH | ONE_HEAD, true}, .partial_count = 2,
                          .backward = true};
    attnd_op *op = &scene.op, *backward = &scene.backward_op;

    rig.placement = _i % 2 ? ON_DEVICE : ON_HOST;
    scene_build(&rig, &scene);
    element_set(op->block_mask, 4 + 2, 0);
    scene_check(&rig, &scene);
    element_set(op->block_mask, 4 + 2, _i < 2 ? 4 : -1);
    if (rig.placement == ON_HOST) {
        expect_refusal(op, "block_mask: entry [0, 0, 1, 2]");
        return;
    }
    expect_nan_rows(
        backward,
        (struct rows[]){{backward->dq, 1, 64, 128}, {backward->dk, 1, 128, 192}, {backward->dv, 1, 128, 192}},
        3);
    expect_nan_rows(op, (struct rows[]){{op->out, 1, 64, 128}, {op->lse, 2, 64, 128}}, 2);
}
END_TEST

START_TEST(a_dropout_mask_smaller_than_its_sequence)
{
    struct scene scene = {SCENE(ATTND_FP16, 1, 1, 1, 20, 50, 8), .packed = true, .query_counts = {20},
                          .key_counts = {50}, .op.dropout = 0.5};

    rig.placement = ON_DEVICE;
    scene_build(&rig, &scene);

    attnd_op whole =
        pass_dropout_mask(&scene.op, rig_tensor(&rig, USE_DISTINCT, ATTND_BOOL, SHAPE(1, 1, 20, 50)));
    attnd_op part =
        pass_dropout_mask(&scene.op, rig_tensor(&rig, USE_DISTINCT, ATTND_BOOL, SHAPE(1, 1, 9, 30)));
    rig_check(&rig, &whole);
    rig_run(&rig, &part);

    attnd_tensor rows = view_slice(whole.keep, 2, 0, 9), corner = view_slice(&rows, 3, 0, 30);
    ck_assert(view_equals(part.keep, &corner));
}
END_TEST

void suite_add_tables(Suite *suite)
{
    TCase *group = suite_add_group(suite, "tables");

    tcase_add_loop_test(group, wrong_offsets, 0, 2 * ARRAY_SIZE(packed_faults));
    tcase_add_test(group, a_sequence_longer_than_its_bias);
    tcase_add_loop_test(group, wrong_cache_tables, 0, 3 * CACHE_FAULTS);
    tcase_add_test(group, a_full_dense_cache);
    tcase_add_loop_test(group, trusted_tables_are_not_checked_on_the_device, 0, 2);
    tcase_add_test(group, more_new_rows_than_any_cache_holds);
    tcase_add_test(group, pages_that_nothing_reaches_may_be_anything);
    tcase_add_test(group, an_append_needs_no_true_bounds);
    tcase_add_loop_test(group, wrong_block_mask_entries, 0, 4);
    tcase_add_test(group, a_dropout_mask_smaller_than_its_sequence);
}
