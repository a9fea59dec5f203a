/* A caller's own KV cache, dense or paged. In every one of these, the slots that are not in use hold NaN. */
#include <string.h>

#include "tests/op/suite.h"

START_TEST(decode_step_with_an_empty_sequence)
{
    struct scene scene = {SCENE(suite_dtype(_i), 4, 8, 2, 1, 700, 128),
                          .cache = _i % 2 ? CACHE_PAGED : CACHE_DENSE, .page_size = 16,
                          .key_counts = {700, 0, 1, 65}, .op.causal = true};

    rig.placement = ON_DEVICE;
    scene_play(&rig, &scene);

    attnd_tensor empty = view_slice(scene.op.out, 0, 1, 1);
    ck_assert(view_is_all(&empty, 0, 0));
}
END_TEST

START_TEST(appends_that_cross_pages)
{
    static const int64_t page_sizes[] = {1, 7, 16, 256};
    struct scene scene = {SCENE(ATTND_BF16, 3, 4, 2, _i % 2 ? 70 : 1, 300, 64),
                          .cache = CACHE_PAGED,
                          .appends = true,
                          .page_size = page_sizes[_i / 2],
                          .key_counts = {300, 70, 257},
                          .op.causal = true};

    rig.placement = ON_EITHER;
    scene_play(&rig, &scene);
}
END_TEST

START_TEST(fp32_op_over_a_16_bit_cache)
{
    struct scene scene = {
        SCENE(ATTND_FP32, 2, 4, 2, _i < 2 ? 2 : 50, 130, 64), .cache = CACHE_PAGED, .page_size = 16,
        .cache_dtype = _i % 2 ? ATTND_BF16 : ATTND_FP16,      .appends = true,      .key_counts = {130, 51}};

    scene_play(&rig, &scene);
}
END_TEST

START_TEST(every_option_over_a_cache)
{
    struct scene scene = {
        SCENE(suite_dtype(_i), 2, 4, 2, _i < DTYPE_COUNT ? 2 : 40, 600, 64),
        .dim_v = 32,
        .op = {.causal = true, .window_left = 400, .softcap = 4, .dropout = 0.2},
        .bias = {ATTND_FP32, ONE_BATCH, false},
        .mask = {ATTND_BOOL, ONE_HEAD, false},
        .alibi_rank = 1,
        .sinks = true,
        .cache = CACHE_PAGED,
        .page_size = 48,
        .appends = true,
        .left_padded = true,
        .key_counts = {600, 41},
    };

    scene_play(&rig, &scene);
}
END_TEST

START_TEST(append_to_a_cache_whose_v_is_a_view_of_k)
{
    struct scene scene = {
        SCENE(ATTND_BF16, 2, 16, 1, 1, 100, 576),    .dim_v = 512,    .page_size = 16,
        .cache = _i % 2 ? CACHE_PAGED : CACHE_DENSE, .appends = true, .key_counts = {100, 33}};

    rig.placement = _i < 2 ? ON_DEVICE : ON_HOST;
    scene_build(&rig, &scene);

    attnd_tensor v = view_slice(scene.op.k, 3, 0, 512), v_new = view_slice(scene.op.k_new, 3, 0, 512);
    scene.op.v = &v;
    scene.op.v_new = &v_new;
    scene_check(&rig, &scene);
}
END_TEST

START_TEST(append_without_attending)
{
    struct scene scene = {SCENE(ATTND_FP16, 3, 1, 1, 20, 50, 40),
                          .cache = CACHE_PAGED,
                          .page_size = 16,
                          .appends = true,
                          .packed = _i % 2,
                          .query_counts = {20, 0, 3},
                          .key_counts = {50, 20, 33}};

    rig.placement = _i < 2 ? ON_HOST : ON_DEVICE;
    scene_build(&rig, &scene);

    const attnd_op op = scene_append_op(&scene);
    rig_run(&rig, &op);
}
END_TEST

START_TEST(page_out_of_range_is_refused)
{
    struct scene scene = {SCENE(ATTND_FP16, 1, 1, 1, 1, 40, 64), .cache = CACHE_PAGED, .page_size = 16,
                          .key_counts = {40}};
    attnd_error error = ATTND_ERROR_INIT;

    scene_build(&rig, &scene);
    element_set(scene.op.block_table, 2, _i ? -1 : (double)scene.op.k->shape[0]);
    ck_assert_int_eq(attnd_run(rig.client, &scene.op, NULL, &error), ATTND_INVALID);
    ck_assert_msg(strstr(error.message, "block_table"), "%s", error.message);
}
END_TEST

/* The host never sees tables that are on a card. Whatever they hold, the op stays inside its tensors. */
START_TEST(wild_tables_on_the_device_do_no_harm)
{
    struct scene scene = {SCENE(ATTND_FP16, 2, 2, 1, _i ? 70 : 1, 100, 64), .cache = CACHE_PAGED,
                          .page_size = 16, .key_counts = {100, 100}, .left_padded = true};
    attnd_op *op = &scene.op;

    rig.placement = ON_DEVICE;
    scene_build(&rig, &scene);
    element_set(op->k_lengths, 0, INT32_MAX);
    element_set(op->k_first, 1, INT32_MIN);
    for (int64_t i = element_count(op->block_table); i-- > 0;)
        element_set(op->block_table, i, i % 2 ? INT32_MAX : -7);
    rig_run(&rig, op);
}
END_TEST

void suite_add_cache(Suite *suite)
{
    TCase *group = suite_add_group(suite, "cache");

    tcase_add_loop_test(group, decode_step_with_an_empty_sequence, 0, 2 * DTYPE_COUNT);
    tcase_add_loop_test(group, appends_that_cross_pages, 0, 8);
    tcase_add_loop_test(group, fp32_op_over_a_16_bit_cache, 0, 4);
    tcase_add_loop_test(group, every_option_over_a_cache, 0, 2 * DTYPE_COUNT);
    tcase_add_loop_test(group, append_to_a_cache_whose_v_is_a_view_of_k, 0, 4);
    tcase_add_loop_test(group, append_without_attending, 0, 4);
    tcase_add_loop_test(group, page_out_of_range_is_refused, 0, 2);
    tcase_add_loop_test(group, wild_tables_on_the_device_do_no_harm, 0, 2);
}
