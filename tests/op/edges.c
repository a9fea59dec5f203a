/* Shapes and windows at their extremes. */
#include <math.h>
#include <string.h>

#include "tests/op/suite.h"

static const int64_t tile_sizes[] = {16, 32, 64, 128, 192, 256};
static const int64_t head_dims[] = {1, 2, 7, 31, 33, 63, 65, 96, 127, 129, 255, 256, 257, 511, 512, 575, 576};

START_TEST(rows_that_see_no_key)
{
    struct scene scene = {SCENE(suite_dtype(_i), 1, 2, 1, 70, 90, 64), .mask = {ATTND_BOOL, ONE_HEAD, false},
                          .sinks = _i >= DTYPE_COUNT, .backward = true};

    scene_build(&rig, &scene);
    view_fill_slice(scene.op.mask, 2, 3, 64, false);
    if (scene.sinks)
        view_fill(scene.op.sinks, 1.5);
    scene_check(&rig, &scene);

    attnd_tensor out = view_slice(scene.op.out, 1, 3, 64), dq = view_slice(scene.backward_op.dq, 1, 3, 64);
    attnd_tensor lse = view_slice(scene.op.lse, 2, 3, 64);
    ck_assert(view_is_all(&out, 0, 0) && view_is_all(&dq, 0, 0));
    ck_assert(view_is_all(&lse, scene.sinks ? 1.5 : -INFINITY, 1e-5));
}
END_TEST

START_TEST(keys_that_no_row_sees)
{
    struct scene scene = {SCENE(suite_dtype(_i), 1, 2, 1, 20, 300, 64), .op.causal = true,
                          .op.align = ATTND_TOP_LEFT, .backward = true};

    scene_play(&rig, &scene);

    attnd_tensor dk = view_slice(scene.backward_op.dk, 1, 20, 280),
                 dv = view_slice(scene.backward_op.dv, 1, 20, 280);
    ck_assert(view_is_all(&dk, 0, 0) && view_is_all(&dv, 0, 0));
}
END_TEST

START_TEST(no_keys)
{
    struct scene scene = {SCENE(suite_dtype(_i), 2, 2, 1, 40, 0, 64), .backward = true};

    scene_play(&rig, &scene);
    ck_assert(view_is_all(scene.op.out, 0, 0) && view_is_all(scene.op.lse, -INFINITY, 0));
}
END_TEST

START_TEST(no_queries)
{
    struct scene scene = {SCENE(suite_dtype(_i), 2, 2, 1, 0, 40, 64), .sinks = true, .backward = true};

    scene_play(&rig, &scene);
    ck_assert(view_is_all(scene.backward_op.dk, 0, 0) && view_is_all(scene.backward_op.dsinks, 0, 0));
}
END_TEST

START_TEST(one_key)
{
    struct scene scene = {SCENE(suite_dtype(_i), 1, 1, 1, _i < DTYPE_COUNT ? 1 : 70, 1, 64),
                          .backward = true};

    scene_play(&rig, &scene);

    attnd_tensor last = view_slice(scene.op.out, 1, scene.queries - 1, 1);
    ck_assert(scene.dtype == ATTND_FP32 || view_equals(&last, scene.op.v));
}
END_TEST

START_TEST(more_queries_than_keys)
{
    struct scene scene = {SCENE(suite_dtype(_i), 1, 2, 1, 200, 33, 64), .op.causal = true, .backward = true,
                          .op.align = _i < DTYPE_COUNT ? ATTND_BOTTOM_RIGHT : ATTND_TOP_LEFT};

    scene_play(&rig, &scene);

    attnd_tensor early = view_slice(scene.op.lse, 2, 0, 200 - 33);
    ck_assert(view_is_all(&early, -INFINITY, 0) == (scene.op.align == ATTND_BOTTOM_RIGHT));
}
END_TEST

START_TEST(window_bound_of_int32_max)
{
    static const int64_t bounds[][2] = {
        {INT32_MAX, INT32_MAX}, {INT32_MAX, 3}, {3, INT32_MAX}, {INT64_MAX, INT64_MAX}};
    struct scene scene = {SCENE(ATTND_BF16, 1, 1, 1, _i % 2 ? 140 : 40, 90, 64),
                          .op.window_left = bounds[_i / 2][0], .op.window_right = bounds[_i / 2][1],
                          .backward = true};

    scene_play(&rig, &scene);
}
END_TEST

START_TEST(window_of_one_key)
{
    struct scene scene = {SCENE(ATTND_FP16, 1, 1, 1, 130, 130, 64), .op.has_window_left = true,
                          .op.has_window_right = true, .backward = true};

    scene_play(&rig, &scene);
    ck_assert(view_equals(scene.op.out, scene.op.v));
}
END_TEST

/* The keys lie wholly behind the queries, wholly ahead, or just at the end of a window that passes 2^31. */
START_TEST(positions_beyond_int32)
{
    static const int64_t cases[][2] = {{1LL << 40, -1}, {-(1LL << 40), -1}, {1LL << 33, 1LL << 33}};
    struct scene scene = {SCENE(ATTND_FP16, 1, 1, 1, 70, 70, 64),
                          .op.causal = true,
                          .op.has_q_start = true,
                          .op.q_start = cases[_i][0],
                          .op.window_left = cases[_i][1],
                          .backward = true};

    scene_play(&rig, &scene);
}
END_TEST

START_TEST(lengths_around_tile_sizes)
{
    int64_t tile = tile_sizes[_i / 6], step = _i % 3 - 1;
    struct scene scene = {
        SCENE(_i % 2 ? ATTND_BF16 : ATTND_FP16, 1, 1, 1, tile + step, tile - step, _i % 4 < 2 ? 64 : 128),
        .op.causal = _i % 6 >= 3, .backward = true};

    rig.placement = _i % 2 ? ON_DEVICE : ON_HOST;
    scene_play(&rig, &scene);
}
END_TEST

START_TEST(odd_head_dims)
{
    struct scene scene = {SCENE(suite_dtype(_i), 1, 2, 1, 35, 37, head_dims[_i % ARRAY_SIZE(head_dims)]),
                          .backward = true};

    if (_i >= (int)ARRAY_SIZE(head_dims))
        scene.dim_v = head_dims[(_i + 7) % ARRAY_SIZE(head_dims)];
    rig.placement = ON_DEVICE;
    scene_play(&rig, &scene);
}
END_TEST

START_TEST(empty_packed_sequences)
{
    struct scene scene = {SCENE(suite_dtype(_i), 6, 2, 1, 70, 65, 64),
                          .packed = true,
                          .op.causal = true,
                          .query_counts = {0, 70, 0, 3, 1, 0},
                          .key_counts = {4, 65, 0, 0, 1, 0},
                          .backward = true};

    rig.placement = _i < DTYPE_COUNT ? ON_HOST : ON_DEVICE;
    scene_play(&rig, &scene);
}
END_TEST

START_TEST(rows_past_the_last_sequence_are_left_alone)
{
    struct scene scene = {SCENE(ATTND_FP16, 2, 2, 1, 40, 50, 64),
                          .packed = true,
                          .query_counts = {40, 5},
                          .key_counts = {50, 9},
                          .spare_rows = 4,
                          .backward = true};

    rig.placement = _i ? ON_DEVICE : ON_HOST;
    scene_play(&rig, &scene);

    attnd_tensor spare[] = {view_slice(scene.op.out, 0, 45, 4), view_slice(scene.op.lse, 1, 45, 4),
                            view_slice(scene.backward_op.dq, 0, 45, 4),
                            view_slice(scene.backward_op.dk, 0, 59, 4)};
    for (size_t i = 0; i < ARRAY_SIZE(spare); i++)
        ck_assert(view_is_all(&spare[i], NAN, 0));
}
END_TEST

/* q, k and v are slices of one tensor, and their gradients of another. */
START_TEST(packed_qkv_needs_no_copy)
{
    struct scene scene = {SCENE(ATTND_BF16, 2, 2, 2, 70, 70, 64), .op.causal = true, .backward = true};
    attnd_op *backward = &scene.backward_op;
    attnd_tensor slices[6];

    rig.placement = _i ? ON_DEVICE : ON_HOST;
    scene_build(&rig, &scene);

    const attnd_tensor *qkv =
        rig_randomise(&rig, rig_tensor(&rig, USE_INPUT, scene.dtype, SHAPE(2, 70, 6, 64)));
    const attnd_tensor *dqkv = rig_tensor(&rig, USE_DISTINCT, scene.dtype, SHAPE(2, 70, 6, 64));
    for (int64_t i = 0; i < 6; i++)
        slices[i] = view_slice(i < 3 ? qkv : dqkv, 2, i % 3 * 2, 2);
    scene.op.q = backward->q = &slices[0];
    scene.op.k = backward->k = &slices[1];
    scene.op.v = backward->v = &slices[2];
    backward->dq = &slices[3];
    backward->dk = &slices[4];
    backward->dv = &slices[5];
    scene_check(&rig, &scene);
}
END_TEST

/* Latent attention: many heads share one K, and V is its first columns. */
START_TEST(v_may_be_a_view_of_k)
{
    struct scene scene = {SCENE(suite_dtype(_i), 1, _i % 2 ? 16 : 2, 1, _i % 2 ? 1 : 40, 90, 576),
                          .dim_v = 512, .op.causal = true, .backward = true};

    rig.placement = _i < DTYPE_COUNT ? ON_DEVICE : ON_HOST;
    scene_build(&rig, &scene);

    attnd_tensor v = view_slice(scene.op.k, 3, 0, 512);
    scene.op.v = scene.backward_op.v = &v;
    scene_check(&rig, &scene);
}
END_TEST

START_TEST(keys_broadcast_over_the_batch)
{
    struct scene scene = {SCENE(ATTND_FP16, 3, 2, 1, 40, 70, 64), .backward = true};

    scene_build(&rig, &scene);

    attnd_tensor k = *scene.op.k, v = *scene.op.v;
    k.strides[0] = v.strides[0] = 0;
    scene.op.k = scene.backward_op.k = &k;
    scene.op.v = scene.backward_op.v = &v;
    scene_check(&rig, &scene);
}
END_TEST

START_TEST(dbias_sums_over_each_broadcast_axis)
{
    struct scene scene = {SCENE(suite_dtype(_i), 2, 2, 1, 35, 70, 32),
                          .bias = {ATTND_FP32, (unsigned)_i, false}, .op.causal = true, .sinks = true,
                          .backward = true};

    scene_play(&rig, &scene);
}
END_TEST

START_TEST(every_option_at_once)
{
    struct scene scene = {
        SCENE(suite_dtype(_i), 2, 4, 2, 70, 99, 72),
        .dim_v = 40,
        .op = {.window_left = 50, .window_right = 9, .scale = 0.2F, .softcap = 4, .dropout = 0.2, .seed = 3},
        .bias = {suite_dtype(_i), ONE_BATCH, false},
        .mask = {ATTND_BOOL, ONE_HEAD, false},
        .alibi_rank = 2,
        .sinks = true,
        .packed = true,
        .query_counts = {70, 33},
        .key_counts = {64, 99},
        .stats = true,
        .backward = true,
    };

    rig.scrambled = true;
    scene_play(&rig, &scene);
}
END_TEST

/* Everything that a kernel might add up in any order is here: key tiles, grouped heads and broadcast axes. */
START_TEST(deterministic_backward_repeats_its_bits)
{
    struct scene scene = {SCENE(suite_dtype(_i), 2, 2, 1, 130, 400, 64), .op.deterministic = true,
                          .backward = true};

    if (_i >= DTYPE_COUNT) {
        scene.bias = (struct scene_grid){ATTND_FP32, ONE_BATCH | ONE_HEAD | ONE_QUERY, false};
        scene.sinks = true;
    }
    scene_build(&rig, &scene);
    rig_run(&rig, &scene.op);
    rig_check(&rig, &scene.backward_op);

    attnd_op again = scene.backward_op;
    const attnd_tensor **outputs[] = {&again.dq, &again.dk, &again.dv, &again.dbias, &again.dsinks};
    const attnd_tensor *first[ARRAY_SIZE(outputs)];
    size_t count = scene.sinks ? 5 : 3;
    for (size_t i = 0; i < count; i++) {
        first[i] = *outputs[i];
        *outputs[i] = rig_tensor(&rig, USE_DISTINCT, first[i]->dtype, first[i]->rank, first[i]->shape);
    }
    for (int run = 0; run < 3; run++) {
        rig_run(&rig, &again);
        for (size_t i = 0; i < count; i++)
            ck_assert_msg(view_equals(first[i], *outputs[i]), "gradient %zu differs in run %d", i, run);
    }
}
END_TEST

START_TEST(check_computes_nothing_and_names_the_fault)
{
    attnd_tensor rows = attnd_tensor_dense(ATTND_FP16, SHAPE(64, 1 << 20, 32, 128)), out = rows, k = rows;
    attnd_op op = {.size = sizeof op, .q = &rows, .k = &k, .v = &rows, .out = &out};
    attnd_error refusal = ATTND_ERROR_INIT;

    RIG_OK(&rig, attnd_check(rig.client, &op, &error));
    k = attnd_tensor_dense(ATTND_FP16, SHAPE(64, 1 << 20, 32, 64));
    ck_assert_int_eq(attnd_check(rig.client, &op, &refusal), ATTND_INVALID);
    ck_assert_msg(strncmp(refusal.message, "k:", 2) == 0, "%s", refusal.message);
}
END_TEST

static void expect_refusal(const attnd_op *op, const char *words)
{
    attnd_error error = ATTND_ERROR_INIT;

    ck_assert_int_ne(attnd_check(rig.client, op, &error), ATTND_OK);
    ck_assert_msg(strstr(error.message, words), "%s", error.message);
}

START_TEST(malformed_block_masks_are_refused)
{
    attnd_tensor rows = attnd_tensor_dense(ATTND_FP16, SHAPE(2, 300, 4, 64)), out = rows;
    attnd_tensor table = attnd_tensor_dense(ATTND_INT32, SHAPE(3, 3));
    attnd_tensor partial = attnd_tensor_dense(ATTND_BOOL, SHAPE(5, 128, 64));
    attnd_op op = {.size = sizeof op, .q = &rows, .k = &rows, .v = &rows, .out = &out, .block_k = 64};

    expect_refusal(&op, "block_k: applies only with block_mask");
    op.block_mask = &table;
    expect_refusal(&op, "block_mask: the key axis is 3 but must be 5");
    op.block_k = 100;
    expect_refusal(&op, "block_k: is 100 but must be a multiple of 64");
    op.block_k = 0;
    op.partial_blocks = &partial;
    expect_refusal(&op, "partial_blocks: the key axis is 64 but must be 128");
    table.dtype = ATTND_BOOL;
    expect_refusal(&op, "partial_blocks: needs an int32 block_mask");
    op.partial_blocks = NULL;
    table.dtype = ATTND_INT64;
    expect_refusal(&op, "block_mask: dtype is int64 but must be bool or int32");
}
END_TEST

void suite_add_edges(Suite *suite)
{
    TCase *group = suite_add_group(suite, "edges");

    tcase_add_loop_test(group, rows_that_see_no_key, 0, 2 * DTYPE_COUNT);
    tcase_add_loop_test(group, keys_that_no_row_sees, 0, DTYPE_COUNT);
    tcase_add_loop_test(group, no_keys, 0, DTYPE_COUNT);
    tcase_add_loop_test(group, no_queries, 0, DTYPE_COUNT);
    tcase_add_loop_test(group, one_key, 0, 2 * DTYPE_COUNT);
    tcase_add_loop_test(group, more_queries_than_keys, 0, 2 * DTYPE_COUNT);
    tcase_add_loop_test(group, window_bound_of_int32_max, 0, 8);
    tcase_add_test(group, window_of_one_key);
    tcase_add_loop_test(group, positions_beyond_int32, 0, 3);
    tcase_add_loop_test(group, lengths_around_tile_sizes, 0, 6 * ARRAY_SIZE(tile_sizes));
    tcase_add_loop_test(group, odd_head_dims, 0, 2 * ARRAY_SIZE(head_dims));
    tcase_add_loop_test(group, empty_packed_sequences, 0, 2 * DTYPE_COUNT);
    tcase_add_loop_test(group, rows_past_the_last_sequence_are_left_alone, 0, 2);
    tcase_add_loop_test(group, packed_qkv_needs_no_copy, 0, 2);
    tcase_add_loop_test(group, v_may_be_a_view_of_k, 0, 2 * DTYPE_COUNT);
    tcase_add_test(group, keys_broadcast_over_the_batch);
    tcase_add_loop_test(group, dbias_sums_over_each_broadcast_axis, 0, 16);
    tcase_add_loop_test(group, every_option_at_once, 0, DTYPE_COUNT);
    tcase_add_loop_test(group, deterministic_backward_repeats_its_bits, 0, 2 * DTYPE_COUNT);
    tcase_add_test(group, check_computes_nothing_and_names_the_fault);
    tcase_add_test(group, malformed_block_masks_are_refused);
}
