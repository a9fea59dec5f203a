/* The CPU device on one instruction set, with more threads than the machine may have cores. */
#include <check.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/isa.h"
#include "os/clock.h"
#include "reference/element.h"
#include "reference/noise.h"
#include "tests/cpu/trial.h"

#define THREADS 5
#define DTYPES 3
#define EXIT_SKIPPED 77

static const struct device_options options = {.cpu_threads = THREADS};
static struct device *device;

static void set_up(void)
{
    ck_assert_int_eq(cpu_device_open(&options, &device, NULL), ATTND_OK);
}

static void tear_down(void)
{
    device->ops->close(device);
}

static attnd_dtype dtype_of(int iteration)
{
    return ATTND_FP16 + iteration % DTYPES;
}

static void fill(const attnd_tensor *tensor, double value)
{
    for (int64_t i = 0; i < element_count(tensor); i++)
        element_set(tensor, i, value);
}

/* Between them they take every path through the products, and every kind of edge. */
static const struct trial_shape shapes[] = {
    {1, 2, 1, 70, 290, 40}, /* two blocks of keys */
    {1, 1, 1, 33, 70, 575}, /* the small blocks of a large dim */
    {2, 3, 3, 50, 17, 3},   /* rows that see no key */
    {2, 4, 2, 60, 270, 24}, /* a backward unit for each KV head */
    {1, 1, 1, 9, 2100, 80}, /* split keys */
    {1, 6, 1, 1, 2100, 72}, /* decode, with split keys */
    {2, 2, 2, 1, 131, 128}, /* decode, with one row */
};

static void check_both_passes(struct trial *forward)
{
    struct trial *backward = trial_new_backward(forward);

    trial_run(forward, device);
    trial_judge(forward);
    trial_run(backward, device);
    trial_judge(backward);
    trial_free(backward);
    trial_free(forward);
}

/* Leaves NaN all through the scratch memory of every thread that takes part. */
static void poison_scratch(attnd_dtype dtype)
{
    struct trial *forward =
        trial_new_forward(dtype, (struct trial_shape){1, 4, 4, 96, 256, 128}, (attnd_op){0});
    struct trial *backward = trial_new_backward(forward);

    memset(forward->op.k->data, 0xFF, (size_t)element_count(forward->op.k) * dtype_size(dtype));
    trial_run(backward, device);
    trial_run(forward, device);
    ck_assert(isnan(element_get(forward->op.out, 0)));
    trial_free(backward);
    trial_free(forward);
}

START_TEST(plain_ops_match_float64_whatever_ran_before)
{
    poison_scratch(dtype_of(_i));
    check_both_passes(trial_new_forward(dtype_of(_i), shapes[_i / DTYPES], (attnd_op){.causal = true}));
}
END_TEST

static struct trial *new_trial_with_options(attnd_dtype dtype, struct trial_shape shape)
{
    attnd_op op = {.window_left = 200, .window_right = 9, .softcap = 3, .dropout = 0.2, .seed = 5};
    struct trial *trial = trial_new_forward(dtype, shape, op);

    trial->op.bias = trial_tensor(trial, dtype, 3, (int64_t[]){shape.heads, 1, shape.keys});
    trial->op.sinks = trial_tensor(trial, ATTND_FP32, 1, &shape.heads);
    return trial;
}

/* Keys of random codes, none of them a NaN, with a random scale for each. */
static void quantize_keys(struct trial *trial, attnd_dtype dtype, const attnd_tensor **keys,
                          const attnd_tensor **scales)
{
    const attnd_tensor *numbers = *keys;

    *keys = trial_tensor(trial, dtype, 4, numbers->shape);
    *scales = trial_tensor(trial, ATTND_FP32, 3, numbers->shape);
    for (int64_t i = 0; i < element_count(numbers); i++)
        element_set(*keys, i, 40 * element_get(numbers, i));
    for (int64_t i = 0; i < element_count(*scales); i++)
        element_set(*scales, i, element_get(*scales, i) / 40);
}

START_TEST(caches_of_8_bits_match_float64)
{
    struct trial *trial = trial_new_forward(dtype_of(_i), shapes[_i / DTYPES], (attnd_op){.causal = true});
    attnd_dtype dtype = ATTND_INT8 + (_i + _i / DTYPES) % 3;

    quantize_keys(trial, dtype, &trial->op.k, &trial->op.k_scale);
    quantize_keys(trial, dtype, &trial->op.v, &trial->op.v_scale);
    trial_run(trial, device);
    trial_judge(trial);
    trial_free(trial);
}
END_TEST

START_TEST(options_match_float64)
{
    check_both_passes(new_trial_with_options(dtype_of(_i), shapes[_i / DTYPES]));
}
END_TEST

enum hider {
    BY_MASK,
    BY_BIAS,
    BY_BLOCK_MASK,
    HIDERS,
};

/* Stripes of hidden keys, of every width up to a few cells, that shift from row to row. No row sees the keys
 * from 64 to 127. */
static bool stripes_show(int64_t query, int64_t key)
{
    int64_t place = key + query / 3;

    return key / 64 != 1 && place % 112 >= place / 112 * 37 % 90;
}

static const attnd_tensor *new_stripes(struct trial *trial, attnd_dtype dtype, uint32_t rank,
                                       const int64_t *shape)
{
    const attnd_tensor *tensor = trial_tensor(trial, dtype, rank, shape);
    int64_t keys = shape[rank - 1];

    for (int64_t i = 0; i < element_count(tensor); i++) {
        bool shows = stripes_show(i / keys, i % keys);

        element_set(tensor, i, dtype == ATTND_BOOL ? shows : shows ? 0 : -INFINITY);
    }
    return tensor;
}

static struct trial *new_masked_trial(attnd_dtype dtype, struct trial_shape shape, enum hider hider)
{
    struct trial *trial = trial_new_forward(dtype, shape, (attnd_op){0});
    attnd_op *op = &trial->op;
    int64_t columns = DIV_UP(shape.keys, 64);

    if (hider == BY_MASK) {
        op->mask = new_stripes(trial, ATTND_BOOL, 2, (int64_t[]){shape.queries, shape.keys});
    } else if (hider == BY_BIAS) {
        op->bias = new_stripes(trial, dtype, 2, (int64_t[]){shape.queries, shape.keys});
    } else {
        op->block_q = op->block_k = 64;
        op->partial_blocks = new_stripes(trial, ATTND_BOOL, 3, (int64_t[]){2, 64, 64});
        op->block_mask = trial_tensor(trial, ATTND_INT32, 2, (int64_t[]){DIV_UP(shape.queries, 64), columns});
        for (int64_t i = 0; i < element_count(op->block_mask); i++)
            element_set(op->block_mask, i, i % columns == 1 ? 0 : (double)((i + 3) % 4));
    }
    return trial;
}

START_TEST(masks_match_float64)
{
    poison_scratch(dtype_of(_i));
    check_both_passes(new_masked_trial(dtype_of(_i), shapes[_i / DTYPES], (_i + _i / DTYPES) % HIDERS));
}
END_TEST

/* A product that took in the hidden values would give NaN, even with weights of 0. */
START_TEST(hidden_tiles_are_not_computed)
{
    struct trial_shape shape = {1, 1, 1, _i < HIDERS ? 100 : 1, 300, 16};
    struct trial *forward = new_masked_trial(ATTND_BF16, shape, _i % HIDERS);

    for (int64_t i = 64 * shape.dim; i < 128 * shape.dim; i++) {
        element_set(forward->op.k, i, NAN);
        element_set(forward->op.v, i, NAN);
    }

    struct trial *backward = trial_new_backward(forward);
    trial_run(forward, device);
    trial_run(backward, device);
    for (int64_t i = 0; i < element_count(forward->op.out); i++)
        ck_assert(isfinite(element_get(forward->op.out, i)) && isfinite(element_get(backward->op.dq, i)));
    trial_free(backward);
    trial_free(forward);
}
END_TEST

/* One late key is far above a maximum that the earlier ones set. */
START_TEST(a_maximum_may_leap)
{
    struct trial *trial =
        trial_new_forward(dtype_of(_i), (struct trial_shape){1, 1, 1, 40, 600, 16}, (attnd_op){0});
    int64_t key = (int64_t[]){100, 256, 599}[_i / DTYPES];

    fill(trial->op.q, 1);
    for (int64_t i = 0; i < 16; i++)
        element_set(trial->op.k, key * 16 + i, 40);
    trial_run(trial, device);
    trial_judge(trial);
    trial_free(trial);
}
END_TEST

/* Values of one sign make the rounding errors of a sum add up. One chain of additions is off by some 50 steps
 * of fp32 here. */
START_TEST(a_long_fp32_sum_keeps_its_digits)
{
    static const struct trial_shape long_shapes[] = {{1, 5, 5, 40, 5000, 72}, {1, 8, 1, 1, 5000, 72}};
    struct trial *trial = trial_new_forward(ATTND_FP32, long_shapes[_i], (attnd_op){0});
    double step = nextafterf(100, INFINITY) - 100;

    fill(trial->op.v, 100);
    trial_run(trial, device);
    for (int64_t i = 0; i < element_count(trial->op.out); i++)
        if (!(fabs(element_get(trial->op.out, i) - 100) <= 10 * step))
            ck_abort_msg("the mean of 100s is %.9g", element_get(trial->op.out, i));
    trial_free(trial);
}
END_TEST

START_TEST(a_broadcast_dbias_of_no_queries_is_zero)
{
    struct trial *forward = new_trial_with_options(ATTND_FP32, (struct trial_shape){1, 2, 2, 0, 300, 8});
    struct trial *backward = trial_new_backward(forward);

    trial_run(backward, device);
    for (int64_t i = 0; i < element_count(backward->op.dbias); i++)
        ck_assert_double_eq(element_get(backward->op.dbias, i), 0);
    trial_free(backward);
    trial_free(forward);
}
END_TEST

/* Every finite 16-bit value, and the floats at and on either side of the midpoint to the next. */
START_TEST(an_append_rounds_to_nearest_even)
{
    attnd_dtype dtype = dtype_of(_i);
    const int64_t shape[] = {1, 1024, 1, 256};
    struct trial *trial = trial_new((attnd_op){.kind = ATTND_APPEND});
    attnd_op *op = &trial->op;

    op->k = trial_tensor(trial, dtype, 4, shape);
    op->v = trial_tensor(trial, dtype, 4, shape);
    op->k_new = op->v_new = trial_tensor(trial, ATTND_FP32, 4, shape);
    op->k_lengths = trial_tensor(trial, ATTND_INT32, 1, shape);

    float *floats = op->k_new->data;
    for (size_t bits = 0; bits <= UINT16_MAX; bits++) {
        double value = element_load(dtype, &(uint16_t){bits}),
               next = element_load(dtype, &(uint16_t){bits + 1});
        float middle = (float)((value + next) / 2);

        memcpy(floats + 4 * bits,
               (float[]){(float)value, middle, nextafterf(middle, 0), nextafterf(middle, 2 * middle)},
               4 * sizeof(float));
    }
    trial_run(trial, device);

    for (int64_t i = 0; i < element_count(op->k); i++) {
        uint16_t expected, got = ((uint16_t *)op->k->data)[i];

        element_store(dtype, &expected, floats[i]);
        if (isnan(floats[i]) ? !isnan(element_get(op->k, i))
                             : got != expected && fpclassify(floats[i]) != FP_SUBNORMAL)
            ck_abort_msg("%a became %#x, not %#x", floats[i], got, expected);
    }
    trial_free(trial);
}
END_TEST

/* Between its slices another work uses the same threads and scratch memory. */
static void check_slices(struct trial *trial)
{
    struct trial *other = trial_new_forward(ATTND_FP32, shapes[0], (attnd_op){0});
    unsigned slices = 1;

    trial_run(trial, device);
    uint64_t whole = trial_take_outputs(trial);

    trial_prepare(trial, device);
    for (; !trial_launch(trial, device, 0); slices++) {
        trial_run(other, device);
        device->ops->trim(device);
    }
    device->ops->release(device, &trial->work);
    ck_assert_uint_gt(slices, 2);
    ck_assert_uint_eq(trial_take_outputs(trial), whole);
    trial_free(other);
}

START_TEST(slices_change_no_bit)
{
    static const struct trial_shape long_shapes[] = {
        {1, 8, 2, 600, 600, 64}, {1, 5, 5, 500, 900, 64}, {1, 8, 1, 1, 20000, 128}};
    struct trial *forward = new_trial_with_options(ATTND_BF16, long_shapes[_i]);
    struct trial *backward = trial_new_backward(forward);

    forward->op.window_left = backward->op.window_left = -1;
    check_slices(forward);
    trial_run(forward, device);
    check_slices(backward);
    trial_free(backward);
    trial_free(forward);
}
END_TEST

START_TEST(a_work_can_be_given_up_between_slices)
{
    struct trial *trial =
        trial_new_forward(ATTND_FP32, (struct trial_shape){1, 4, 4, 1024, 1024, 64}, (attnd_op){0});

    trial_prepare(trial, device);
    ck_assert(!trial_launch(trial, device, 0));
    device->ops->release(device, &trial->work);
    trial_free(trial);
    check_both_passes(trial_new_forward(ATTND_FP32, shapes[0], (attnd_op){0}));
}
END_TEST

START_TEST(a_batch_changes_no_bit)
{
    struct trial *trials[ARRAY_SIZE(shapes)];
    uint64_t alone[ARRAY_SIZE(shapes)];
    struct slice slice = {.count = ARRAY_SIZE(shapes)};

    for (unsigned i = 0; i < slice.count; i++) {
        trials[i] = trial_new_forward(dtype_of((int)i), shapes[i], (attnd_op){.causal = true});
        trial_run(trials[i], device);
        alone[i] = trial_take_outputs(trials[i]);
        trial_prepare(trials[i], device);
        slice.works[i] = &trials[i]->work;
        ck_assert(slice.works[i]->batch_key != 0 && slice.works[i]->batch_key == slice.works[0]->batch_key);
    }
    device->ops->launch(device, &slice);
    ck_assert(device->ops->reap(device, &slice));
    for (unsigned i = 0; i < slice.count; i++) {
        ck_assert(trials[i]->work.done);
        device->ops->release(device, &trials[i]->work);
        ck_assert_uint_eq(trial_take_outputs(trials[i]), alone[i]);
        trial_free(trials[i]);
    }
}
END_TEST

/* As a client might: between any two steps, and to any value. */
START_TEST(changing_tables_lead_nowhere_else)
{
    struct trial *trial =
        trial_new_forward(ATTND_BF16, (struct trial_shape){2, 8, 1, _i ? 40 : 1, 50, 128}, (attnd_op){0});
    const attnd_tensor *tables[] = {
        trial->op.block_table = trial_tensor(trial, ATTND_INT32, 2, (int64_t[]){2, 400}),
        trial->op.k_lengths = trial_tensor(trial, ATTND_INT32, 1, (int64_t[]){2}),
        trial->op.k_first = trial_tensor(trial, ATTND_INT32, 1, (int64_t[]){2}),
    };
    struct noise noise = {0};

    /* Any NaN then comes from memory that the op should not have read. */
    trial->tables_checked = true;
    fill(trial->op.v, 3);
    poison_scratch(ATTND_BF16);
    for (int run = 0; run < 20; run++) {
        trial_prepare(trial, device);
        do {
            for (size_t n = 0; n < ARRAY_SIZE(tables); n++)
                for (int64_t i = 0; i < element_count(tables[n]); i++)
                    element_set(tables[n], i, (int32_t)noise_bits(&noise) >> noise_bits(&noise) % 32);
        } while (!trial_launch(trial, device, 0));
        device->ops->release(device, &trial->work);

        for (int64_t i = 0; i < element_count(trial->op.out); i++)
            if (element_get(trial->op.out, i) != 0 && !(fabs(element_get(trial->op.out, i) - 3) < 0.05))
                ck_abort_msg("out holds %g, which is no mean of v", element_get(trial->op.out, i));
    }
    trial_free(trial);
}
END_TEST

static uint64_t process_cpu_ns(void)
{
    struct timespec used;

    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (uint64_t)used.tv_sec * NS_PER_S + (uint64_t)used.tv_nsec;
}

START_TEST(idle_threads_sleep)
{
    struct timespec pause = clock_timespec(100 * NS_PER_MS);

    poison_scratch(ATTND_FP32);
    uint64_t before = process_cpu_ns();
    nanosleep(&pause, NULL);
    ck_assert_uint_lt(process_cpu_ns() - before, 30 * NS_PER_MS);
}
END_TEST

START_TEST(an_unknown_instruction_set_is_refused)
{
    attnd_error error = ATTND_ERROR_INIT;
    const struct cpu_isa *isa;

    setenv(CPU_ISA_VARIABLE, "mmx", 1);
    ck_assert_int_eq(cpu_isa_choose(&isa, &error), ATTND_INVALID);
    ck_assert_ptr_nonnull(strstr(error.message, CPU_ISA_VARIABLE ": 'mmx'"));
}
END_TEST

static TCase *add_case(Suite *suite, const char *name)
{
    TCase *tests = tcase_create(name);

    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_set_timeout(tests, 120);
    suite_add_tcase(suite, tests);
    return tests;
}

static Suite *make_suite(const char *name)
{
    Suite *suite = suite_create(name);
    TCase *tests = add_case(suite, "device"), *long_tests = add_case(suite, "long");

    tcase_add_loop_test(tests, plain_ops_match_float64_whatever_ran_before, 0, DTYPES * ARRAY_SIZE(shapes));
    tcase_add_loop_test(tests, caches_of_8_bits_match_float64, 0, DTYPES * ARRAY_SIZE(shapes));
    tcase_add_loop_test(tests, options_match_float64, 0, DTYPES * ARRAY_SIZE(shapes));
    tcase_add_loop_test(tests, masks_match_float64, 0, DTYPES * ARRAY_SIZE(shapes));
    tcase_add_loop_test(tests, hidden_tiles_are_not_computed, 0, 2 * HIDERS);
    tcase_add_loop_test(tests, a_maximum_may_leap, 0, DTYPES * 3);
    tcase_add_loop_test(tests, a_long_fp32_sum_keeps_its_digits, 0, 2);
    tcase_add_test(tests, a_broadcast_dbias_of_no_queries_is_zero);
    tcase_add_loop_test(tests, an_append_rounds_to_nearest_even, 0, 2);
    tcase_add_test(tests, a_work_can_be_given_up_between_slices);
    tcase_add_test(tests, a_batch_changes_no_bit);
    tcase_add_test(tests, idle_threads_sleep);
    tcase_add_test(tests, an_unknown_instruction_set_is_refused);
    tcase_add_loop_test(long_tests, slices_change_no_bit, 0, 3);
    tcase_add_loop_test(long_tests, changing_tables_lead_nowhere_else, 0, 2);
    return suite;
}

int main(int argc, char **argv)
{
    const struct cpu_isa *isa;

    if (argc != 2 || setenv(CPU_ISA_VARIABLE, argv[1], 1) != 0 || cpu_isa_choose(&isa, NULL) != ATTND_OK) {
        fprintf(stderr, "usage: %s INSTRUCTION_SET\n", argv[0]);
        return EXIT_FAILURE;
    }
    if (strcmp(isa->name, argv[1]) != 0) {
        printf("skipped: this processor has no %s\n", argv[1]);
        return EXIT_SKIPPED;
    }

    SRunner *runner = srunner_create(make_suite(isa->name));
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
