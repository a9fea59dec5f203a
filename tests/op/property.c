/* Random ops against float64. A case is a function of its seed, which a failure prints.
 *
 *     ATTND_TEST_SEED=N    runs case N and no other test
 *     ATTND_TEST_CASES=N   runs N cases, from that seed or from 0, and the other groups too */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/op/pattern.h"
#include "tests/op/suite.h"

#define DEFAULT_CASES 200

/* A device may choose other kernels for an op that fills it. Seeds from here up draw such ops, and there is
 * one for every so many of the small. */
#define FIRST_BIG_SEED 1000000
#define SMALL_PER_BIG 20

/* Seeds from here up draw masks with structure, over lengths of several tiles. */
#define FIRST_MASKED_SEED 2000000
#define SMALL_PER_MASKED 3

/* Seeds from here up draw 8-bit caches: small ops, and every fourth with such a mask. */
#define FIRST_QUANTIZED_SEED 3000000
#define SMALL_PER_QUANTIZED 4

/* Multiply-adds in a forward pass. */
#define SMALL_WORK 8000000
#define BIG_WORK_LOW 12000000
#define BIG_WORK_HIGH 30000000

#define PICK(...) \
    ((const int64_t[]){__VA_ARGS__}[rig_draw(&rig, 0, ARRAY_SIZE(((int64_t[]){__VA_ARGS__})) - 1)])

static bool chance(double probability)
{
    return rig_chance(&rig, probability);
}

static int64_t draw(int64_t low, int64_t high)
{
    return rig_draw(&rig, low, high);
}

static int64_t draw_length(int64_t most)
{
    if (chance(0.02))
        return 0;
    if (chance(0.25))
        return draw(1, 4);
    return chance(0.4) ? PICK(16, 32, 64, 128, 192, 256) + draw(-1, 1) : draw(5, most);
}

static int64_t draw_dim(void)
{
    if (chance(0.6))
        return PICK(32, 64, 64, 128, 128, 256);
    return chance(0.6) ? PICK(1, 8, 16, 40, 72, 80, 96, 160, 192, 320, 512) : draw(1, PICK(64, 256, 512));
}

static void draw_heads(struct scene *scene)
{
    scene->batch = draw(1, 3);
    scene->kv_heads = draw(1, 2);
    scene->heads = scene->kv_heads * PICK(1, 1, 1, 2, 3, 4, 8);
}

/* As if each length were `padding` more: a tile costs as much when it is almost empty. */
static int64_t work_of(const struct scene *scene, int64_t padding)
{
    return scene->batch * scene->heads * (scene->queries + padding) * (scene->keys + padding) *
           (scene->dim + scene->dim_v + 2 * padding);
}

static void draw_small_sizes(struct scene *scene)
{
    scene->dtype = (attnd_dtype)PICK(ATTND_FP16, ATTND_FP16, ATTND_BF16, ATTND_BF16, ATTND_FP32);
    scene->dim = draw_dim();
    scene->dim_v = chance(0.2) ? draw_dim() : scene->dim;
    do {
        draw_heads(scene);
        scene->queries = draw_length(200);
        scene->keys = draw_length(scene->queries <= 4 ? 700 : 300);
    } while (work_of(scene, 16) > (scene->queries <= 4 ? 2 : 1) * SMALL_WORK);
}

static void draw_big_sizes(struct scene *scene)
{
    scene->dtype = (attnd_dtype)PICK(ATTND_FP16, ATTND_BF16);
    scene->dim = PICK(40, 64, 64, 96, 128, 128, 192, 256);
    scene->dim_v = chance(0.15) ? PICK(32, 64, 128) : scene->dim;
    do {
        draw_heads(scene);
        scene->queries = draw_length(700);
        scene->keys = draw_length(700);
    } while (scene->queries <= 4 || work_of(scene, 0) < BIG_WORK_LOW || work_of(scene, 0) > BIG_WORK_HIGH);
}

/* A third are steps of decoding. Small dims keep the others quick. */
static void draw_masked_sizes(struct scene *scene)
{
    bool decodes = chance(0.3);

    scene->dtype = (attnd_dtype)PICK(ATTND_FP16, ATTND_FP16, ATTND_BF16, ATTND_BF16, ATTND_FP32);
    do {
        scene->dim = scene->dim_v = PICK(16, 40, 64, 64, 64, 128, 128, 256);
        draw_heads(scene);
        scene->queries = decodes ? draw(1, 4) : chance(0.3) ? PICK(128, 256, 320) : draw(65, 400);
        scene->keys = decodes ? draw(200, 1500) : chance(0.5) ? scene->queries : draw(130, 600);
    } while (work_of(scene, 16) > BIG_WORK_HIGH);
}

static void draw_positions(struct scene *scene)
{
    attnd_op *op = &scene->op;

    if (chance(0.2)) {
        op->has_q_start = op->has_k_start = true;
        op->k_start = PICK(0, 5, -1003, (1LL << 32) - 20, -(1LL << 45));
        op->q_start = op->k_start + draw(-scene->queries, scene->keys);
    } else if (chance(0.3)) {
        op->align = ATTND_TOP_LEFT;
    }
    op->causal = chance(0.4);
    op->has_window_left = chance(0.25);
    op->has_window_right = !op->causal && chance(0.2);
    if (op->has_window_left)
        op->window_left = chance(0.8) ? draw(0, scene->keys) : PICK(0, -1, INT32_MAX, INT64_MAX);
    if (op->has_window_right)
        op->window_right = chance(0.8) ? draw(0, scene->keys) : PICK(0, -1, INT32_MAX, INT64_MAX);
}

static struct scene_grid draw_grid(attnd_dtype dtype)
{
    struct scene_grid grid = {.dtype = dtype};

    grid.ones = (unsigned)draw(0, ONE_BATCH | ONE_HEAD);
    grid.ones |= chance(0.25) ? ONE_QUERY : 0;
    grid.ones |= chance(0.1) ? ONE_KEY : 0;
    grid.short_rank = chance(0.3);
    return grid;
}

/* Plain ops have kernels of their own, so nearly half the cases stay plain. */
static void draw_scores(struct scene *scene, bool big)
{
    attnd_op *op = &scene->op;
    double each = chance(0.4) ? 0 : chance(0.7) ? 0.3 : 0.8;

    op->has_scale = chance(0.25);
    if (op->has_scale)
        op->scale = (float)PICK(0, -4, 1, 6, 12) / 4 / sqrtf((float)scene->dim);
    op->softcap = chance(each) ? (float)PICK(1, 5, 50) : 0;
    scene->alibi_rank = chance(each) ? (uint32_t)draw(1, 2) : 0;
    scene->sinks = chance(0.25);
    if (big && chance(0.7))
        return;
    if (chance(each))
        scene->bias = draw_grid(chance(0.5) ? scene->dtype : ATTND_FP32);
    if (chance(each))
        scene->mask = draw_grid(ATTND_BOOL);
    if (chance(each)) {
        op->dropout = (double)draw(1, 60) / 100;
        op->seed = noise_bits(&rig.noise);
        op->seed_offset = chance(0.5) ? noise_bits(&rig.noise) : 0;
        scene->rng_state = chance(0.3);
    }
}

static void draw_block_mask(struct scene *scene)
{
    scene->block_mask = draw_grid(chance(0.7) ? ATTND_INT32 : ATTND_BOOL);
    scene->partial_count = scene->block_mask.dtype == ATTND_INT32 ? PICK(0, 1, 3) : 0;
    scene->op.block_q = (uint32_t)PICK(0, 64, 64, 128, 192);
    scene->op.block_k = (uint32_t)PICK(0, 64, 64, 128, 192);
}

/* One of the three kinds, and now and then others with it. */
static void draw_masks(struct scene *scene)
{
    int64_t kind = draw(0, 2);

    if (kind == 0 || chance(0.15))
        scene->mask = draw_grid(ATTND_BOOL);
    if (kind == 1 || chance(0.15))
        scene->bias = draw_grid(chance(0.5) ? scene->dtype : ATTND_FP32);
    if (kind == 2 || chance(0.15))
        draw_block_mask(scene);
}

static void draw_cache(struct scene *scene)
{
    scene->cache = chance(0.6) ? CACHE_PAGED : CACHE_DENSE;
    scene->page_size = PICK(1, 7, 16, 16, 64, 256);
    scene->appends = scene->queries <= scene->keys && chance(0.6);
    scene->left_padded = chance(0.25);
    if (scene->dtype == ATTND_FP32 && chance(0.5))
        scene->cache_dtype = (attnd_dtype)PICK(ATTND_FP16, ATTND_BF16);
}

/* One sequence is as long as any may be. */
static void draw_sequences(struct scene *scene)
{
    int64_t longest = draw(0, scene->batch - 1);

    scene->spare_rows = (int32_t)PICK(0, 0, 3);
    for (int64_t i = 0; i < scene->batch; i++) {
        int64_t queries = i == longest || !scene->packed ? scene->queries
                          : chance(0.2)                  ? 0
                                                         : draw(0, scene->queries);
        int64_t least = scene->appends ? queries : 0;

        scene->query_counts[i] = (int32_t)queries;
        scene->key_counts[i] = (int32_t)(i == longest  ? scene->keys
                                         : chance(0.2) ? least
                                                       : draw(least, scene->keys));
    }
}

static bool seed_is_masked(int seed)
{
    return seed >= FIRST_QUANTIZED_SEED ? seed % 4 == 0 : seed >= FIRST_MASKED_SEED;
}

static bool seed_is_big(int seed)
{
    return seed >= FIRST_QUANTIZED_SEED ? seed_is_masked(seed) : seed >= FIRST_BIG_SEED;
}

static struct scene draw_scene(int seed)
{
    struct scene scene = {0};
    bool big = seed_is_big(seed), masked = seed_is_masked(seed), quantized = seed >= FIRST_QUANTIZED_SEED;

    (masked ? draw_masked_sizes : big ? draw_big_sizes : draw_small_sizes)(&scene);
    if (!masked || chance(0.4)) {
        draw_positions(&scene);
        draw_scores(&scene, big);
    }
    if (masked)
        draw_masks(&scene);
    scene.op.layout = chance(0.3) ? ATTND_BHSD : ATTND_BSHD;
    scene.packed = chance(0.25);
    if (quantized || chance(0.25))
        draw_cache(&scene);
    if (quantized) {
        scene.cache_dtype = (attnd_dtype)draw(ATTND_INT8, ATTND_FP8_E4M3_FNUZ);
        scene.scales = (enum scales)PICK(SCALES_PER_ROW, SCALES_PER_ROW, SCALES_PER_HEAD, SCALES_ONE);
    }
    draw_sequences(&scene);
    scene.backward = !scene.cache && chance(0.6);
    scene.op.deterministic = scene.backward && chance(0.3);
    scene.fp32_dbias = chance(0.3);
    scene.fp32_out = chance(0.15);
    scene.stats = chance(0.4);
    scene.no_lse = (scene.stats || !scene.backward) && chance(0.3);
    return scene;
}

/* As PyTorch's float masks do. */
static void hide_by_bias(const attnd_tensor *bias)
{
    for (int64_t i = element_count(bias); i-- > 0;)
        if (chance(0.3))
            element_set(bias, i, -INFINITY);
}

static void fill_patterns(const attnd_op *op)
{
    const attnd_tensor *tensors[] = {op->mask, op->bias, op->partial_blocks};

    for (size_t i = 0; i < ARRAY_SIZE(tensors); i++)
        if (tensors[i])
            pattern_fill(&rig, tensors[i]);
}

START_TEST(random_op_matches_float64)
{
    rig.noise.state = (uint64_t)_i;
    rig.noise.state = noise_bits(&rig.noise);
    snprintf(rig.label, sizeof rig.label, "ATTND_TEST_SEED=%d on %s", _i, rig.device.arch);
    rig.placement = (enum placement)draw(ON_HOST, ON_EITHER);
    rig.scrambled = chance(seed_is_big(_i) ? 0.2 : 0.5);

    struct scene scene = draw_scene(_i);
    scene_describe(&rig, &scene);
    scene_build(&rig, &scene);
    if (seed_is_masked(_i))
        fill_patterns(&scene.op);
    else if (scene.op.bias && chance(0.2))
        hide_by_bias(scene.op.bias);
    if (!scene.packed && !scene.cache && !scene.op.block_mask && chance(0.15))
        scene_check_split(&rig, &scene, draw(0, scene.keys));
    else
        scene_check(&rig, &scene);
}
END_TEST

static int setting(const char *name, int otherwise)
{
    const char *text = getenv(name);

    return text ? (int)strtol(text, NULL, 10) : otherwise;
}

void suite_add_property(Suite *suite)
{
    int first = setting("ATTND_TEST_SEED", 0);
    int count = setting("ATTND_TEST_CASES", getenv("ATTND_TEST_SEED") ? 1 : DEFAULT_CASES);

    tcase_add_loop_test(suite_add_group(suite, "property"), random_op_matches_float64, first, first + count);
    if (!getenv("ATTND_TEST_SEED"))
        tcase_add_loop_test(suite_add_group(suite, "big"), random_op_matches_float64, FIRST_BIG_SEED,
                            FIRST_BIG_SEED + count / SMALL_PER_BIG);
    if (!getenv("ATTND_TEST_SEED") || count > 1) {
        tcase_add_loop_test(suite_add_group(suite, "masked"), random_op_matches_float64,
                            FIRST_MASKED_SEED + first, FIRST_MASKED_SEED + first + count / SMALL_PER_MASKED);
        tcase_add_loop_test(suite_add_group(suite, "8-bit"), random_op_matches_float64,
                            FIRST_QUANTIZED_SEED + first,
                            FIRST_QUANTIZED_SEED + first + count / SMALL_PER_QUANTIZED);
    }
}
