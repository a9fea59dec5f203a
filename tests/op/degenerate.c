/* Ops with no scores. Every output starts as NaN, so an element that is left unwritten fails. */
#include "tests/op/suite.h"

static const int64_t lengths[][2] = {{0, 70}, {70, 0}, {0, 0}, {0, 1}, {1, 0}};
static const unsigned broadcasts[] = {ONE_QUERY | ONE_KEY, ONE_QUERY | ONE_BATCH, ONE_KEY | ONE_HEAD, 0};

static struct scene scene_with_bias(int iteration, int64_t queries, int64_t keys)
{
    return (struct scene){SCENE(suite_dtype(iteration), 2, 4, 2, queries, keys, iteration % 7 ? 64 : 200),
                          .bias = {ATTND_FP32, broadcasts[iteration % ARRAY_SIZE(broadcasts)], false},
                          .sinks = iteration % 3 == 0, .stats = true, .backward = true};
}

START_TEST(no_queries_or_no_keys)
{
    const int64_t *length = lengths[_i % ARRAY_SIZE(lengths)];
    struct scene scene = scene_with_bias(_i, length[0], length[1]);

    rig.placement = _i / 4 % 2 ? ON_HOST : ON_DEVICE;
    rig.scrambled = _i % 3 == 1;
    scene_play(&rig, &scene);
}
END_TEST

/* The tensors have rows and the bounds are not 0, but no sequence has both a query and a key. */
START_TEST(only_empty_sequences)
{
    static const int32_t counts[][4] = {{0, 0, 0, 0}, {0, 0, 40, 3}, {5, 30, 0, 0}, {30, 0, 0, 40}};
    const int32_t *count = counts[_i / 4 % ARRAY_SIZE(counts)];
    struct scene scene = scene_with_bias(_i, 30, 40);

    scene.packed = true;
    scene.spare_rows = 3;
    for (int i = 0; i < 2; i++) {
        scene.query_counts[i] = count[i];
        scene.key_counts[i] = count[2 + i];
    }
    rig.placement = _i < 16 ? ON_HOST : ON_DEVICE;
    scene_play(&rig, &scene);
}
END_TEST

START_TEST(a_window_that_hides_every_key)
{
    struct scene scene = scene_with_bias(_i, _i < 4 ? 70 : 1, 90);

    scene.op = (attnd_op){.causal = true, .has_q_start = true, .k_start = 1000};
    rig.placement = ON_DEVICE;
    scene_play(&rig, &scene);
}
END_TEST

START_TEST(a_mask_that_hides_every_key)
{
    struct scene scene = scene_with_bias(_i, _i < 4 ? 70 : 1, 300);

    scene.mask = (struct scene_grid){ATTND_BOOL, broadcasts[(_i + 1) % ARRAY_SIZE(broadcasts)], false};
    rig.placement = ON_DEVICE;
    scene_build(&rig, &scene);
    view_fill(scene.op.mask, false);
    scene_check(&rig, &scene);
}
END_TEST

START_TEST(an_empty_cache)
{
    struct scene scene = {SCENE(suite_dtype(_i), 2, 4, 2, _i < 4 ? 70 : 1, _i % 4 < 2 ? 600 : 0, 64),
                          .cache = _i % 2 ? CACHE_PAGED : CACHE_DENSE, .page_size = 16, .stats = true};

    rig.placement = _i % 3 ? ON_DEVICE : ON_HOST;
    scene_play(&rig, &scene);
}
END_TEST

void suite_add_degenerate(Suite *suite)
{
    TCase *group = suite_add_group(suite, "degenerate");

    tcase_add_loop_test(group, no_queries_or_no_keys, 0, ARRAY_SIZE(lengths) * ARRAY_SIZE(broadcasts));
    tcase_add_loop_test(group, only_empty_sequences, 0, 32);
    tcase_add_loop_test(group, a_window_that_hides_every_key, 0, 8);
    tcase_add_loop_test(group, a_mask_that_hides_every_key, 0, 8);
    tcase_add_loop_test(group, an_empty_cache, 0, 8);
}
