#include "tests/cpu/trial.h"

#include <check.h>
#include <stdlib.h>

#include "base/macros.h"
#include "reference/element.h"
#include "reference/noise.h"
#include "reference/passes.h"
#include "reference/verdict.h"

static struct noise noise;

attnd_tensor *trial_tensor(struct trial *trial, attnd_dtype dtype, uint32_t rank, const int64_t *shape)
{
    attnd_tensor *tensor = &trial->tensors[trial->tensor_count++];

    *tensor = attnd_tensor_dense(dtype, rank, shape);
    tensor->data = calloc((size_t)MAX(element_count(tensor), 1), dtype_size(dtype));
    ck_assert_ptr_nonnull(tensor->data);
    if (dtype <= ATTND_FP32)
        noise_fill(&noise, dtype, tensor->data, (size_t)element_count(tensor));
    return tensor;
}

static const attnd_tensor *trial_tensor_like(struct trial *trial, const attnd_tensor *model)
{
    return model ? trial_tensor(trial, model->dtype, model->rank, model->shape) : NULL;
}

struct trial *trial_new(attnd_op op)
{
    struct trial *trial = calloc(1, sizeof(*trial));

    ck_assert_ptr_nonnull(trial);
    trial->op = op;
    trial->op.size = sizeof(op);
    return trial;
}

struct trial *trial_new_forward(attnd_dtype dtype, struct trial_shape shape, attnd_op options)
{
    struct trial *trial = trial_new(options);
    attnd_op *op = &trial->op;

    op->q = trial_tensor(trial, dtype, 4, (int64_t[]){shape.batch, shape.queries, shape.heads, shape.dim});
    op->k = trial_tensor(trial, dtype, 4, (int64_t[]){shape.batch, shape.keys, shape.kv_heads, shape.dim});
    op->v = trial_tensor_like(trial, op->k);
    op->out = trial_tensor_like(trial, op->q);
    op->stats = trial_tensor(trial, ATTND_FP32, 4, (int64_t[]){shape.batch, shape.heads, shape.queries, 2});
    return trial;
}

struct trial *trial_new_backward(const struct trial *forward)
{
    struct trial *trial = trial_new(pass_backward(&forward->op));
    attnd_op *op = &trial->op;

    op->dout = trial_tensor_like(trial, op->out);
    op->dq = trial_tensor_like(trial, op->q);
    op->dk = trial_tensor_like(trial, op->k);
    op->dv = trial_tensor_like(trial, op->v);
    op->dbias = trial_tensor_like(trial, op->bias);
    op->dsinks = trial_tensor_like(trial, op->sinks);
    return trial;
}

void trial_free(struct trial *trial)
{
    for (unsigned i = 0; i < trial->tensor_count; i++)
        free(trial->tensors[i].data);
    free(trial);
}

void trial_prepare(struct trial *trial, struct device *device)
{
    attnd_error error = ATTND_ERROR_INIT;
    struct op_shape shape;
    struct op op;

    if (op_import(&op, &trial->op, &error) != ATTND_OK || op_validate(&op, &shape, &error) != ATTND_OK)
        ck_abort_msg("%s", error.message);
    ck_assert(!shape.is_empty);
    lower_op(&op, &shape, &trial->work.job, trial->work.extents, NULL);
    trial->work.job.tables_checked = trial->tables_checked;
    work_init(&trial->work, op.args.profile);
    ck_assert_msg(device->ops->prepare(device, &trial->work, &error) == ATTND_OK, "%s", error.message);
}

bool trial_launch(struct trial *trial, struct device *device, uint64_t budget_ns)
{
    struct slice slice = {.works = {&trial->work}, .count = 1, .budget_ns = budget_ns};

    device->ops->launch(device, &slice);
    if (!device->ops->reap(device, &slice) || trial->work.error.status != ATTND_OK)
        ck_abort_msg("the slice failed: %s", trial->work.error.message);
    return trial->work.done;
}

void trial_run(struct trial *trial, struct device *device)
{
    trial_prepare(trial, device);
    ck_assert(trial_launch(trial, device, UINT64_MAX));
    device->ops->release(device, &trial->work);
}

void trial_judge(const struct trial *trial)
{
    attnd_error error = ATTND_ERROR_INIT;
    struct verdict verdict;

    ck_assert_msg(verdict_reach(&trial->op, NULL, NULL, &verdict, &error) == ATTND_OK, "%s", error.message);
    for (unsigned i = 0; i < verdict.count; i++)
        ck_assert_msg(verdict.findings[i].error <= verdict.findings[i].bound, "%s", verdict.findings[i].text);
    ck_assert(verdict.passed);
}

/* FNV-1a. */
static uint64_t take_output(const attnd_tensor *tensor, uint64_t hash)
{
    size_t bytes = tensor ? (size_t)element_count(tensor) * dtype_size(tensor->dtype) : 0;

    for (size_t i = 0; i < bytes; i++) {
        unsigned char *byte = (unsigned char *)tensor->data + i;

        hash = (hash ^ *byte) * 0x100000001B3ULL;
        *byte = 0xFF;
    }
    return hash;
}

uint64_t trial_take_outputs(struct trial *trial)
{
    const attnd_op *op = &trial->op;
    const attnd_tensor *gradients[] = {op->dq, op->dk, op->dv, op->dbias, op->dsinks};
    uint64_t hash = 0xCBF29CE484222325ULL;

    if (op->kind == ATTND_FORWARD)
        return take_output(op->out, take_output(op->stats, hash));
    for (size_t i = 0; i < ARRAY_SIZE(gradients); i++)
        hash = take_output(gradients[i], hash);
    return hash;
}
