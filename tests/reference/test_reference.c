/* The reference judges every device, so here it is judged itself: by values worked out on paper, by finite
 * differences, and by whether it notices a wrong result. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "reference/element.h"
#include "reference/noise.h"
#include "reference/passes.h"
#include "reference/verdict.h"
#include "tests/support/harness.h"

#define MAX_TENSORS 48
#define MAX_ELEMENTS 2048

static struct {
    attnd_tensor tensors[MAX_TENSORS];
    float data[MAX_TENSORS][MAX_ELEMENTS];
    unsigned count;
    struct noise noise;
} pool;

#define TENSOR(dtype, ...) tensor_new(dtype, ARRAY_SIZE(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

static const attnd_tensor *tensor_new(attnd_dtype dtype, uint32_t rank, const int64_t *shape)
{
    attnd_tensor *tensor = &pool.tensors[pool.count];

    *tensor = attnd_tensor_dense(dtype, rank, shape);
    tensor->data = pool.data[pool.count++];
    noise_fill(&pool.noise, dtype, tensor->data, (size_t)element_count(tensor));
    return tensor;
}

static void evaluate(const attnd_op *op, struct reference *reference)
{
    ck_assert_int_eq(reference_evaluate(op, &(struct reference_options){0}, reference, NULL), ATTND_OK);
}

START_TEST(every_16_bit_value_survives_a_round_trip)
{
    for (attnd_dtype dtype = ATTND_FP16; dtype <= ATTND_BF16; dtype++) {
        for (uint32_t bits = 0; bits <= UINT16_MAX; bits++) {
            double value = element_load(dtype, &(uint16_t){(uint16_t)bits});
            uint16_t stored;

            element_store(dtype, &stored, value);
            if (!isnan(value) && stored != bits)
                ck_abort_msg("%04x became %04x", bits, stored);
        }
    }
}
END_TEST

START_TEST(stores_round_to_nearest_even)
{
    static const struct {
        attnd_dtype dtype;
        double value;
        uint16_t bits;
    } cases[] = {
        {ATTND_FP16, 1 + 0x1p-11, 0x3C00}, {ATTND_FP16, 1 + 0x3p-11, 0x3C02}, {ATTND_FP16, 65519, 0x7BFF},
        {ATTND_FP16, -65520, 0xFC00},      {ATTND_FP16, 0x1p-25, 0x0000},     {ATTND_FP16, 0x3p-25, 0x0002},
        {ATTND_BF16, 1 + 0x1p-8, 0x3F80},  {ATTND_BF16, -1 - 0x3p-8, 0xBF82},
    };

    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        uint16_t stored;

        element_store(cases[i].dtype, &stored, cases[i].value);
        ck_assert_uint_eq(stored, cases[i].bits);
    }
}
END_TEST

START_TEST(an_index_past_32_bits_finds_its_element)
{
    uint16_t data[7];
    attnd_tensor tensor = attnd_tensor_dense(ATTND_FP16, 3, (int64_t[]){2, 1LL << 32, 3});

    tensor.data = data;
    tensor.strides[0] = 4;
    tensor.strides[1] = 0;
    ck_assert_ptr_eq(element_address(&tensor, UINT32_MAX), data);
    ck_assert_ptr_eq(element_address(&tensor, 1LL << 32), data + 1);
    ck_assert_ptr_eq(element_address(&tensor, (3LL << 32) - 1), data + 2);
    ck_assert_ptr_eq(element_address(&tensor, (3LL << 32) + 2), data + 6);
}
END_TEST

START_TEST(long_fill_is_normal)
{
    size_t count = 1 << 20;
    AUTO_FREE float *values = calloc(count, sizeof *values);
    double sum = 0, squares = 0, neighbours = 0;

    noise_fill(&pool.noise, ATTND_FP32, values, count);
    for (size_t i = 1; i < count; i++) {
        sum += values[i];
        squares += values[i] * values[i];
        neighbours += values[i] * values[i - 1];
    }
    ck_assert_double_eq_tol(sum / (double)count, 0, 0.02);
    ck_assert_double_eq_tol(squares / (double)count, 1, 0.02);
    ck_assert_double_eq_tol(neighbours / (double)count, 0, 0.02);
}
END_TEST

/* The scores are 2 * 1 - 1 and 2 * 1.5, and the sink is 0. */
START_TEST(forward_on_paper)
{
    CLEANUP(reference_clear) struct reference result = {0};
    attnd_op op = {
        .q = TENSOR(ATTND_FP32, 1, 1, 1, 1),
        .k = TENSOR(ATTND_FP32, 1, 2, 1, 1),
        .v = TENSOR(ATTND_FP32, 1, 2, 1, 1),
        .out = TENSOR(ATTND_FP32, 1, 1, 1, 1),
        .lse = TENSOR(ATTND_FP32, 1, 1, 1),
        .alibi = TENSOR(ATTND_FP32, 1),
        .sinks = TENSOR(ATTND_FP32, 1),
        .scale = 2,
    };
    double sum = exp(1) + exp(3) + 1;

    element_set(op.q, 0, 1);
    memcpy(op.k->data, (float[]){1, 1.5F}, 2 * sizeof(float));
    memcpy(op.v->data, (float[]){10, 20}, 2 * sizeof(float));
    element_set(op.alibi, 0, 1);
    element_set(op.sinks, 0, 0);
    evaluate(&op, &result);
    ck_assert_double_eq_tol(result.outputs[0].values[0], (10 * exp(1) + 20 * exp(3)) / sum, 1e-12);
    ck_assert_double_eq_tol(result.outputs[1].values[0], log(sum), 1e-12);
}
END_TEST

static attnd_op op_with_every_option(attnd_dtype dtype, int64_t dim)
{
    return (attnd_op){
        .q = TENSOR(dtype, 2, 5, 4, dim),
        .k = TENSOR(dtype, 2, 7, 2, dim),
        .v = TENSOR(dtype, 2, 7, 2, dim),
        .out = TENSOR(dtype, 2, 5, 4, dim),
        .lse = TENSOR(ATTND_FP32, 2, 4, 5),
        .bias = TENSOR(dtype, 4, 1, 7),
        .sinks = TENSOR(ATTND_FP32, 4),
        .causal = true,
        .window_left = 4,
        .softcap = 2,
        .dropout = 0.25,
    };
}

static attnd_op backward_of(const attnd_op *forward)
{
    attnd_op op = pass_backward(forward);
    const attnd_tensor *inputs[] = {op.out, op.q, op.k, op.v, op.bias, op.sinks};
    const attnd_tensor **gradients[] = {&op.dout, &op.dq, &op.dk, &op.dv, &op.dbias, &op.dsinks};

    for (size_t i = 0; i < ARRAY_SIZE(inputs); i++)
        *gradients[i] = tensor_new(inputs[i]->dtype, inputs[i]->rank, inputs[i]->shape);
    return op;
}

/* dout . out, with one element of an input changed. */
static double loss_at(const attnd_op *forward, const attnd_tensor *dout, const attnd_tensor *input,
                      int64_t index, double value)
{
    CLEANUP(reference_clear) struct reference result = {0};
    double loss = 0, original = element_get(input, index);

    element_set(input, index, value);
    evaluate(forward, &result);
    element_set(input, index, original);
    for (int64_t i = element_count(dout); i-- > 0;)
        loss += element_get(dout, i) * result.outputs[0].values[i];
    return loss;
}

START_TEST(gradients_match_finite_differences)
{
    CLEANUP(reference_clear) struct reference gradients = {0};
    attnd_op forward = op_with_every_option(ATTND_FP32, 3), backward = backward_of(&forward);
    const attnd_tensor *inputs[] = {forward.q, forward.k, forward.v, forward.bias, forward.sinks};

    evaluate(&backward, &gradients);
    for (size_t which = 0; which < ARRAY_SIZE(inputs); which++) {
        for (int64_t i = element_count(inputs[which]); i-- > 0;) {
            double low = (float)(element_get(inputs[which], i) - 1e-4), high = (float)(low + 2e-4);
            double rise = loss_at(&forward, backward.dout, inputs[which], i, high) -
                          loss_at(&forward, backward.dout, inputs[which], i, low);

            ck_assert_double_eq_tol(gradients.outputs[which].values[i], rise / (high - low), 1e-6);
        }
    }
}
END_TEST

static bool passes(const attnd_op *op)
{
    struct verdict verdict;

    ck_assert_int_eq(verdict_reach(op, NULL, NULL, &verdict, NULL), ATTND_OK);
    return verdict.passed;
}

static void check_that_faults_show(const attnd_op *op, double fault)
{
    CLEANUP(reference_clear) struct reference right = {0};

    evaluate(op, &right);
    for (const struct reference_output *output = right.outputs; output < right.outputs + right.count;
         output++)
        for (int64_t i = element_count(output->tensor); i-- > 0;)
            element_set(output->tensor, i, output->values[i]);
    ck_assert(passes(op));
    for (const struct reference_output *output = right.outputs; output < right.outputs + right.count;
         output++) {
        const double wrong[] = {output->values[1] + fault, NAN, -INFINITY};

        for (size_t i = 0; i < ARRAY_SIZE(wrong); i++) {
            element_set(output->tensor, 1, wrong[i]);
            ck_assert_msg(!passes(op), "%s passed with %g for %g", output->name, wrong[i], output->values[1]);
        }
        element_set(output->tensor, 1, output->values[1]);
    }
}

START_TEST(verdict_finds_one_wrong_element)
{
    static const double faults[] = {[ATTND_FP16] = 0.03, [ATTND_BF16] = 0.25, [ATTND_FP32] = 5e-4};

    for (attnd_dtype dtype = ATTND_FP16; dtype <= ATTND_FP32; dtype++) {
        attnd_op forward = op_with_every_option(dtype, 32), backward = backward_of(&forward);

        check_that_faults_show(&forward, faults[dtype]);
        check_that_faults_show(&backward, faults[dtype]);
    }
}
END_TEST

int main(void)
{
    return harness_run(
        "reference",
        (const TTest *const[]){every_16_bit_value_survives_a_round_trip, stores_round_to_nearest_even,
                               an_index_past_32_bits_finds_its_element, long_fill_is_normal, forward_on_paper,
                               gradients_match_finite_differences, verdict_finds_one_wrong_element, NULL});
}
