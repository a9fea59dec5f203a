/* Values at the edges of the types' ranges. Where the input type's own arithmetic is so poor that the usual
 * bound would let anything through, the test also states the answer. */
#include <float.h>
#include <math.h>

#include "tests/op/suite.h"

/* A decode step, a short prefill and a long one, for each of which a device may have other kernels. */
static const int64_t query_counts[] = {1, 70, 1000};

/* The first variants are each type with the two short lengths. The long one is slow, and takes two. */
#define VARIANTS (2 * DTYPE_COUNT + 2)

static attnd_dtype dtype_of(int iteration)
{
    return suite_dtype(iteration % VARIANTS);
}

static int64_t queries_of(int iteration)
{
    return query_counts[iteration % VARIANTS / DTYPE_COUNT];
}

static double lowest(attnd_dtype dtype)
{
    return dtype == ATTND_FP16 ? -65504 : dtype == ATTND_BF16 ? -0x1.fep127 : -FLT_MAX;
}

/* Key j's values are all j. */
static void number_values(const struct scene *scene)
{
    for (int64_t key = 0; key < scene->keys; key++)
        view_fill_slice(scene->op.v, 1, key, 1, (double)key);
}

static void check_huge_equal_scores(int iteration, double k)
{
    struct scene scene = {SCENE(dtype_of(iteration), 1, 2, 1, queries_of(iteration), 129, 64), .op.scale = 1};

    scene_build(&rig, &scene);
    view_fill(scene.op.q, 200);
    view_fill(scene.op.k, k);
    number_values(&scene);
    scene_check(&rig, &scene);
    ck_assert(view_is_all(scene.op.out, 64, scene.dtype == ATTND_BF16 ? 0.5 : 0.07));
}

START_TEST(scores_far_above_fp16)
{
    check_huge_equal_scores(_i, 200);
}
END_TEST

START_TEST(scores_far_below_fp16)
{
    check_huge_equal_scores(_i, -200);
}
END_TEST

/* The maximum rises sharply in a late tile, and everything before must then have a weight of 0. */
START_TEST(one_huge_score_takes_the_row)
{
    struct scene scene = {SCENE(dtype_of(_i), 1, 1, 1, queries_of(_i), 200, 64), .stats = true,
                          .backward = true};

    scene_build(&rig, &scene);
    view_fill(scene.op.q, 128);
    view_fill_slice(scene.op.k, 1, 0, 64, -128);
    view_fill_slice(scene.op.k, 1, 150, 1, 128);
    number_values(&scene);
    rig_check(&rig, &scene.op);
    ck_assert(view_is_all(scene.op.out, 150, scene.dtype == ATTND_FP32 ? 1e-4 : 0));

    /* With only that key's value left, every gradient but its dv is exactly zero. */
    view_fill(scene.op.v, 0);
    scene_check(&rig, &scene);
}
END_TEST

/* A kernel that rescales only when the maximum has moved far must still follow one that rises slowly. */
START_TEST(maximum_rises_with_every_key)
{
    struct scene scene = {SCENE(dtype_of(_i), 1, 1, 1, queries_of(_i), 256, 64), .backward = true};

    scene_build(&rig, &scene);
    view_fill(scene.op.q, 0.5);
    for (int64_t key = 0; key < scene.keys; key++)
        view_fill_slice(scene.op.k, 1, key, 1, (double)key / 64);
    scene_check(&rig, &scene);
}
END_TEST

START_TEST(row_sum_beyond_fp16)
{
    struct scene scene = {SCENE(ATTND_FP16, 1, 1, 1, 2, 70000, 8), .stats = true};

    scene_build(&rig, &scene);
    view_fill(scene.op.q, 0);
    view_fill(scene.op.v, 60000);
    scene_check(&rig, &scene);
    ck_assert(view_is_all(scene.op.out, 60000, 0));
    ck_assert(view_is_all(scene.op.lse, log(70000), 1e-4));
}
END_TEST

/* Each probability is an fp16 denormal, which MI200's matrix cores flush, yet together they are 3% of the
 * row. */
START_TEST(many_small_probabilities_count)
{
    struct scene scene = {SCENE(ATTND_FP16, 1, 1, 1, query_counts[_i], 1025, 64), .op.scale = 1};
    double others = 1024 * exp(-10.5);

    scene_build(&rig, &scene);
    view_fill(scene.op.q, 1);
    view_fill(scene.op.k, 0);
    view_fill(scene.op.v, 1);
    view_fill_slice(scene.op.k, 1, 0, 1, 10.5 / 64);
    view_fill_slice(scene.op.v, 1, 0, 1, 0);
    rig_run(&rig, &scene.op);
    ck_assert(view_is_all(scene.op.out, others / (1 + others), 1e-4));
}
END_TEST

START_TEST(lowest_bias_over_whole_tiles)
{
    attnd_dtype dtype = dtype_of(_i);
    struct scene scene = {SCENE(dtype, 1, 2, 1, queries_of(_i), 300, 64), .bias = {dtype, ONE_HEAD, false},
                          .backward = true};

    scene_build(&rig, &scene);
    view_fill_slice(scene.op.bias, 3, 0, 260, lowest(dtype));
    scene_check(&rig, &scene);
}
END_TEST

/* Left padding. In float64 too, a bias of -3e38 absorbs the scores and leaves every key equal. */
START_TEST(lowest_bias_over_whole_rows)
{
    attnd_dtype bias = _i < VARIANTS ? dtype_of(_i) : ATTND_FP32;
    struct scene scene = {SCENE(dtype_of(_i), 1, 2, 2, queries_of(_i), 129, 64),
                          .bias = {bias, ONE_HEAD, false}, .stats = true, .backward = true};

    scene_build(&rig, &scene);
    view_fill_slice(scene.op.bias, 2, 0, 1, lowest(bias));
    scene_check(&rig, &scene);
    scene_check_split(&rig, &scene, 30);
    view_fill(scene.op.q, 0);
    number_values(&scene);
    rig_check(&rig, &scene.op);

    attnd_tensor padded = view_slice(scene.op.out, 1, 0, 1);
    ck_assert(view_is_all(&padded, 64, 1e-3));
}
END_TEST

START_TEST(hidden_keys_may_be_nan)
{
    struct scene scene = {SCENE(dtype_of(_i), 1, 2, 1, queries_of(_i), queries_of(_i) + 150, 64),
                          .op.causal = true, .op.window_left = 40,
                          .mask = {_i < VARIANTS ? 0 : ATTND_BOOL, 0, false}};

    scene_build(&rig, &scene);
    view_fill_slice(scene.op.k, 1, 0, scene.keys - scene.queries - scene.op.window_left, NAN);
    if (scene.op.mask) {
        view_fill_slice(scene.op.mask, 3, 140, 2, false);
        view_fill_slice(scene.op.k, 1, 140, 1, NAN);
        view_fill_slice(scene.op.k, 1, 141, 1, INFINITY);
    }
    scene_check(&rig, &scene);
}
END_TEST

START_TEST(softcap_bounds_huge_scores)
{
    struct scene scene = {SCENE(dtype_of(_i), 1, 1, 1, queries_of(_i), 80, 64), .op.softcap = 30,
                          .backward = true};

    scene_build(&rig, &scene);
    view_fill(scene.op.q, 200);
    view_fill(scene.op.k, 200);
    view_fill_slice(scene.op.k, 1, 0, 40, -200);
    scene_check(&rig, &scene);
    ck_assert(view_is_all(scene.op.lse, 30 + log(40), 1e-3));
}
END_TEST

START_TEST(sinks_far_from_the_scores)
{
    struct scene scene = {SCENE(dtype_of(_i), 1, 3, 1, queries_of(_i), 80, 64), .sinks = true,
                          .backward = true};

    scene_build(&rig, &scene);
    element_set(scene.op.sinks, 0, 1e4);
    element_set(scene.op.sinks, 1, -1e4);
    element_set(scene.op.sinks, 2, -INFINITY);
    scene_check(&rig, &scene);
}
END_TEST

/* Loss scaling makes dout large, and its absence small. Both are exact scalings of the same gradients. */
START_TEST(gradients_follow_the_scale_of_dout)
{
    struct scene scene = {SCENE(ATTND_FP16, 1, 2, 1, 70, 200, 64), .backward = true};
    const attnd_op *op = &scene.backward_op;
    int exponent = _i ? 10 : -6;

    scene_build(&rig, &scene);
    for (int64_t i = element_count(op->dout); i-- > 0;)
        element_set(op->dout, i, ldexp(element_get(op->dout, i), exponent));
    scene_check(&rig, &scene);
}
END_TEST

void suite_add_numbers(Suite *suite)
{
    TCase *group = suite_add_group(suite, "numbers");

    tcase_add_loop_test(group, scores_far_above_fp16, 0, VARIANTS);
    tcase_add_loop_test(group, scores_far_below_fp16, 0, VARIANTS);
    tcase_add_loop_test(group, one_huge_score_takes_the_row, 0, VARIANTS);
    tcase_add_loop_test(group, maximum_rises_with_every_key, 0, VARIANTS);
    tcase_add_test(group, row_sum_beyond_fp16);
    tcase_add_loop_test(group, many_small_probabilities_count, 0, ARRAY_SIZE(query_counts));
    tcase_add_loop_test(group, lowest_bias_over_whole_tiles, 0, VARIANTS);
    tcase_add_loop_test(group, lowest_bias_over_whole_rows, 0, 2 * VARIANTS);
    tcase_add_loop_test(group, hidden_keys_may_be_nan, 0, 2 * VARIANTS);
    tcase_add_loop_test(group, softcap_bounds_huge_scores, 0, VARIANTS);
    tcase_add_loop_test(group, sinks_far_from_the_scores, 0, VARIANTS);
    tcase_add_loop_test(group, gradients_follow_the_scale_of_dout, 0, 2);
}
