/* 8-bit caches. The rig holds every append to the reference's codes and scales, bit for bit, and the scales
 * of rows that are not in use are NaN. */
#include <math.h>
#include <string.h>

#include "tests/op/suite.h"

#define FORMATS 3

static attnd_dtype format_of(int iteration)
{
    return ATTND_INT8 + iteration % FORMATS;
}

static attnd_op append_of(const attnd_op *op)
{
    return (attnd_op){.size = sizeof *op,
                      .kind = ATTND_APPEND,
                      .k = op->k,
                      .v = op->v,
                      .k_scale = op->k_scale,
                      .v_scale = op->v_scale,
                      .k_new = op->k_new,
                      .v_new = op->v_new,
                      .k_lengths = op->k_lengths};
}

static void multiply(const attnd_tensor *tensor, double factor)
{
    for (int64_t i = element_count(tensor); i-- > 0;)
        element_set(tensor, i, element_get(tensor, i) * factor);
}

/* Decode and prefill, in each class of dims that a GPU has. */
START_TEST(each_class_of_dims)
{
    static const int64_t dims[][2] = {{64, 64}, {128, 128}, {256, 200}, {576, 512}, {43, 530}};
    struct scene scene = {SCENE(suite_dtype(_i / 2), 2, 4, 2, _i % 2 ? 20 : 1, 150, dims[_i / 2][0]),
                          .dim_v = dims[_i / 2][1],
                          .cache = CACHE_PAGED,
                          .cache_dtype = format_of(_i),
                          .page_size = _i % 4 < 2 ? 64 : 7,
                          .appends = true,
                          .key_counts = {150, 33},
                          .op.causal = true};

    rig.placement = ON_DEVICE;
    scene_play(&rig, &scene);
}
END_TEST

/* NVIDIA's kernels look up runs of 16 keys, for many steps at once. */
START_TEST(decode_over_each_size_of_page)
{
    static const int64_t page_sizes[] = {16, 24, 64};
    struct scene scene = {SCENE(ATTND_BF16, 2, 2, 1, 1, 2200, 128), .cache = CACHE_PAGED,
                          .cache_dtype = format_of(_i), .page_size = page_sizes[_i],
                          .key_counts = {2200, 90}};

    rig.placement = ON_DEVICE;
    scene_play(&rig, &scene);
}
END_TEST

/* A GPU has other kernels for dropout. */
START_TEST(every_option)
{
    struct scene scene = {
        SCENE(suite_dtype(_i / 2), 2, 4, 2, _i % 2 ? 40 : 2, 300, 64),
        .dim_v = 32,
        .op = {.causal = true, .window_left = 200, .softcap = 4, .dropout = _i % 3 ? 0 : 0.2},
        .bias = {suite_dtype(_i / 2), ONE_BATCH, false},
        .mask = {ATTND_BOOL, ONE_HEAD, false},
        .alibi_rank = 1,
        .sinks = true,
        .cache = CACHE_PAGED,
        .cache_dtype = format_of(_i),
        .scales = (enum scales)(_i / 2),
        .page_size = 48,
        .appends = true,
        .left_padded = true,
        .key_counts = {300, 41},
    };

    scene_play(&rig, &scene);
}
END_TEST

/* Each sequence has one key, so out is its value. NaN's codes are left to another test. */
START_TEST(every_code_is_read_exactly)
{
    struct scene scene = {SCENE(ATTND_FP16, 1, 1, 1, _i / FORMATS ? 40 : 1, 1, 256), .cache = CACHE_DENSE,
                          .cache_dtype = format_of(_i), .scales = SCALES_ONE, .key_counts = {1}};
    const attnd_op *op = &scene.op;

    scene_build(&rig, &scene);
    view_fill(op->v_scale, 1);
    for (int code = 0; code < 256; code++) {
        *(uint8_t *)element_address(op->v, code) = (uint8_t)code;
        if (isnan(element_get(op->v, code)))
            element_set(op->v, code, 0);
    }
    rig_check(&rig, op);
    for (int code = 0; code < 256; code++)
        ck_assert_double_eq(element_get(op->out, code), element_get(op->v, code));
}
END_TEST

/* Every code, the midpoints between neighbours and the floats beside those, and what has no code. */
START_TEST(an_append_rounds_to_even_and_saturates)
{
    static const double others[] = {INFINITY, -INFINITY, NAN, 1e30, -1e30, 1e-30, -1e-30, -0.0};
    struct scene scene = {SCENE(ATTND_FP32, 1, 1, 1, 5, 5, 256),
                          .cache = CACHE_DENSE,
                          .cache_dtype = format_of(_i),
                          .scales = SCALES_ONE,
                          .appends = true,
                          .key_counts = {5}};
    const attnd_op *op = &scene.op;

    scene_build(&rig, &scene);
    view_fill(op->k_scale, 1);
    for (int code = 0; code < 256; code++) {
        float own = (float)element_load(scene.cache_dtype, &(uint8_t){(uint8_t)code});
        float middle = (own + (float)element_load(scene.cache_dtype, &(uint8_t){(uint8_t)(code + 1)})) / 2;
        double rows[] = {own, middle, nextafterf(middle, -INFINITY), nextafterf(middle, INFINITY),
                         others[code % ARRAY_SIZE(others)]};

        for (size_t row = 0; row < ARRAY_SIZE(rows); row++)
            element_set(op->k_new, (int64_t)row * 256 + code, rows[row]);
    }

    attnd_op append = append_of(op);
    rig_run(&rig, &append);
    ck_assert_double_eq(element_get(op->k, 4L * 256), ((double[]){127, 448, 240}[_i]));
}
END_TEST

START_TEST(rows_of_zeros_and_rows_that_are_not_finite)
{
    struct scene scene = {SCENE(ATTND_BF16, 1, 1, 1, 4, 4, 64),
                          .cache = CACHE_DENSE,
                          .cache_dtype = format_of(_i),
                          .appends = true,
                          .key_counts = {4},
                          .op.causal = true};
    const attnd_op *op = &scene.op;

    scene_build(&rig, &scene);
    view_fill_slice(op->v_new, 1, 0, 1, 0);
    view_fill_slice(op->k_new, 1, 1, 1, 1e-35);
    element_set(op->k_new, 2L * 64 + 63, INFINITY);
    element_set(op->k_new, 3L * 64 + 9, NAN);
    rig_run(&rig, op);

    attnd_tensor first = view_slice(op->out, 1, 0, 1), last = view_slice(op->out, 1, 2, 2);
    attnd_tensor not_finite = view_slice(op->k_scale, 1, 2, 2);
    ck_assert(element_get(op->v_scale, 0) == 0 && element_get(op->k_scale, 1) == 0);
    ck_assert(view_is_all(&not_finite, NAN, 0));
    ck_assert(view_is_all(&first, 0, 0) && isfinite(element_get(op->out, 64)) && view_is_all(&last, NAN, 0));
}
END_TEST

/* In K it reaches the queries that see the key, and in V its own column. */
START_TEST(a_nan_code_is_read_as_nan)
{
    struct scene scene = {SCENE(ATTND_FP16, 2, 1, 1, _i / 2 ? 40 : 2, 50, 64), .cache = CACHE_DENSE,
                          .cache_dtype = format_of(1 + _i % 2), .key_counts = {50, 50}, .op.causal = true};
    const attnd_op *op = &scene.op;

    scene_build(&rig, &scene);
    element_set(op->k, 49L * 64 + 6, NAN);
    element_set(op->v, 50L * 64 + 3, NAN);
    rig_run(&rig, op);
    for (int64_t i = 0; i < element_count(op->out); i++) {
        int64_t row = i / 64;

        ck_assert_int_eq(!!isnan(element_get(op->out, i)),
                         row < scene.queries ? row == scene.queries - 1 : i % 64 == 3);
    }
}
END_TEST

/* A GPU computes in fp16, whose range must not show. */
START_TEST(numbers_far_from_one)
{
    const double factor = _i % 2 ? 0x1p50 : 0x1p-50;
    struct scene scene = {
        SCENE(_i / 2 % 2 ? ATTND_FP32 : ATTND_BF16, 1, 2, 1, _i / 4 ? 30 : 1, 200, _i % 3 ? 64 : 20),
        .cache = CACHE_DENSE, .cache_dtype = format_of(_i), .key_counts = {200}};
    const attnd_op *op = &scene.op;

    scene_build(&rig, &scene);
    multiply(op->q, factor);
    multiply(op->k_scale, 1 / factor);
    multiply(op->v_scale, factor);
    rig_run(&rig, op);

    /* The verdict's bound has a fixed part, which a small result would pass whatever it is. */
    multiply(op->v_scale, 1 / factor);
    multiply(op->out, 1 / factor);
    rig_judge(&rig, op);
}
END_TEST

/* Large values must not crowd out small ones if their keys are hidden, or are outweighed by a later one. */
START_TEST(values_of_very_different_sizes)
{
    struct scene scene = {SCENE(ATTND_BF16, 1, 1, 1, _i / 2 ? 40 : 1, 400, 64), .cache = CACHE_DENSE,
                          .cache_dtype = format_of(_i), .key_counts = {400},
                          .bias = {ATTND_FP32, ONE_QUERY, false}};
    const attnd_op *op = &scene.op;

    scene_build(&rig, &scene);
    for (int64_t key = 0; key < 300; key += 1 + _i % 2) {
        element_set(op->bias, key, _i % 2 ? -INFINITY : -60);
        element_set(op->v_scale, key, 1e12);
    }
    rig_check(&rig, op);
}
END_TEST

START_TEST(latent_attention_has_one_scale_for_k_and_v)
{
    struct scene scene = {SCENE(ATTND_BF16, 2, 16, 1, 1, 70, 576),
                          .dim_v = 512,
                          .page_size = 16,
                          .cache = CACHE_PAGED,
                          .cache_dtype = format_of(_i),
                          .appends = true,
                          .key_counts = {70, 33}};
    attnd_error error = ATTND_ERROR_INIT;

    rig.placement = _i ? ON_DEVICE : ON_HOST;
    scene_build(&rig, &scene);

    attnd_tensor v = view_slice(scene.op.k, 3, 0, 512), v_new = view_slice(scene.op.k_new, 3, 0, 512);
    scene.op.v = &v;
    scene.op.v_new = &v_new;
    ck_assert_int_eq(attnd_run(rig.client, &scene.op, NULL, &error), ATTND_INVALID);
    ck_assert_pstr_eq(error.message, "v_scale: v is a view of k and shares k_scale, so leave it out");

    scene.op.v_scale = NULL;
    element_set(scene.op.k_new, 575, 9);
    scene_check(&rig, &scene);
}
END_TEST

/* A fork's first append copies the last page, and its scales with it. */
START_TEST(a_sequence_gives_what_own_pages_give)
{
    struct scene scene = {SCENE(suite_dtype(_i), 1, 4, 2, 70, 70, 40),
                          .dim_v = 20,
                          .cache = CACHE_DENSE,
                          .cache_dtype = format_of(_i),
                          .appends = true,
                          .key_counts = {70},
                          .op.causal = true};
    attnd_sequence_shape shape = {sizeof shape, scene.cache_dtype, 1, 2, 40, 20};
    const attnd_op *own = &scene.op;
    attnd_sequence *sequences[2];

    scene_build(&rig, &scene);
    RIG_OK(&rig, attnd_sequence_new(rig.client, NULL, &shape, &sequences[0], &error));
    for (int part = 0; part < 2; part++) {
        int64_t first = part ? 69 : 0, count = part ? 1 : 69;
        attnd_tensor q = view_slice(own->q, 1, first, count), out = view_slice(own->out, 1, first, count);
        attnd_tensor k = view_slice(own->k_new, 1, first, count), v = view_slice(own->v_new, 1, first, count);
        attnd_op op = {.size = sizeof op,
                       .q = &q,
                       .k_new = &k,
                       .v_new = &v,
                       .out = &out,
                       .causal = true,
                       .sequences = &sequences[part],
                       .sequence_count = 1};

        if (part)
            RIG_OK(&rig, attnd_sequence_fork(sequences[0], &sequences[1], &error));
        RIG_OK(&rig, attnd_run(rig.client, &op, NULL, &error));
    }
    scene.op.lse = NULL;
    rig_judge(&rig, own);
    attnd_sequence_free(sequences[0]);
    attnd_sequence_free(sequences[1]);
}
END_TEST

/* The host never sees tables that are on a card. Whatever they hold, the op stays inside its tensors. */
START_TEST(wild_tables_on_the_device_do_no_harm)
{
    struct scene scene = {SCENE(ATTND_FP16, 2, 2, 1, _i % 2 ? 40 : 1, 100, _i / 2 ? 20 : 64),
                          .cache = CACHE_PAGED,
                          .cache_dtype = ATTND_INT8,
                          .page_size = 16,
                          .key_counts = {100, 100},
                          .appends = true};
    const attnd_op *op = &scene.op;

    rig.placement = ON_DEVICE;
    scene_build(&rig, &scene);
    element_set(op->k_lengths, 0, INT32_MAX);
    for (int64_t i = element_count(op->block_table); i-- > 0;)
        element_set(op->block_table, i, i % 2 ? INT32_MAX : -7);
    rig_run(&rig, op);
    ck_assert(view_is_all(op->out, NAN, 0));
}
END_TEST

static void expect_refusal(attnd_op op, const char *message)
{
    attnd_error error = ATTND_ERROR_INIT;

    ck_assert_int_eq(attnd_run(rig.client, &op, NULL, &error), ATTND_INVALID);
    ck_assert_msg(strstr(error.message, message) == error.message, "%s: %s", message, error.message);
}

/* The scene's op with one field changed. */
#define WITH(field, value)           \
    ({                               \
        attnd_op changed = scene.op; \
        changed.field = (value);     \
        changed;                     \
    })

START_TEST(wrong_scales_are_refused)
{
    struct scene scene = {SCENE(ATTND_FP16, 1, 2, 2, 1, 9, 64), .cache = CACHE_DENSE,
                          .cache_dtype = ATTND_INT8, .appends = true, .key_counts = {9}};
    struct scene plain = {SCENE(ATTND_FP16, 1, 2, 2, 1, 9, 64), .backward = true};

    scene_build(&rig, &scene);
    scene_build(&rig, &plain);

    attnd_tensor fewer = view_slice(scene.op.k_scale, 1, 0, 8), repeated = *scene.op.k_scale;
    repeated.strides[1] = 0;
    expect_refusal(WITH(k_scale, NULL), "k_scale: is missing");
    expect_refusal(WITH(v_scale, NULL), "v_scale: is missing");
    expect_refusal(WITH(v_scale, scene.op.k_scale), "v_scale: is written, but lies where k_scale does");
    expect_refusal(WITH(k_scale, &fewer), "k_scale: length is 8 but k's is 9");
    expect_refusal(WITH(k_scale, &repeated), "k_scale: is written, but its strides");
    expect_refusal(WITH(k_scale, scene.op.q), "k_scale: dtype is fp16");
    expect_refusal(WITH(k_scale, rig_tensor(&rig, USE_INPUT, ATTND_FP32, SHAPE(9, 2))),
                   "k_scale: has 2 axes");
    expect_refusal(WITH(k_scale, rig_tensor(&rig, USE_INPUT, ATTND_FP32, SHAPE(3))),
                   "k_scale: head count is 3");
    expect_refusal(WITH(v_scale, rig_tensor(&rig, USE_INPUT, ATTND_FP32, SHAPE(2))),
                   "v_scale: it and k_scale");
    expect_refusal(WITH(k, plain.op.k), "k_scale: applies only to an 8-bit k");
    expect_refusal(WITH(v, plain.op.v), "v: dtype is fp16 but k's is int8");
    expect_refusal(WITH(k_new, scene.op.k), "k_new: dtype is int8");
    plain.backward_op.k = scene.op.k;
    expect_refusal(plain.backward_op, "k: has 8 bits, and there is no backward pass");
}
END_TEST

void suite_add_quantized(Suite *suite)
{
    TCase *group = suite_add_group(suite, "quantized");

    tcase_add_loop_test(group, each_class_of_dims, 0, 10);
    tcase_add_loop_test(group, decode_over_each_size_of_page, 0, 3);
    tcase_add_loop_test(group, every_option, 0, 2 * DTYPE_COUNT);
    tcase_add_loop_test(group, every_code_is_read_exactly, 0, 2 * FORMATS);
    tcase_add_loop_test(group, an_append_rounds_to_even_and_saturates, 0, FORMATS);
    tcase_add_loop_test(group, rows_of_zeros_and_rows_that_are_not_finite, 0, FORMATS);
    tcase_add_loop_test(group, a_nan_code_is_read_as_nan, 0, 4);
    tcase_add_loop_test(group, numbers_far_from_one, 0, 8);
    tcase_add_loop_test(group, values_of_very_different_sizes, 0, 4);
    tcase_add_loop_test(group, latent_attention_has_one_scale_for_k_and_v, 0, 2);
    tcase_add_loop_test(group, a_sequence_gives_what_own_pages_give, 0, FORMATS);
    tcase_add_loop_test(group, wild_tables_on_the_device_do_no_harm, 0, 4);
    tcase_add_test(group, wrong_scales_are_refused);
}
