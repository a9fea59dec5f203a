#include "daemon/engine/self_test.h"

#include "os/clock.h"
#include "os/thread.h"
#include "proto/op/error.h"
#include "self_test/self_test.h"

struct runner {
    struct self_test_device base;
    struct device *device;
    uint64_t hang_ns;
    struct work works[SELF_TEST_MAX_OPS];
    struct slice slice;
};

static attnd_status prepare(struct device *device, const struct self_test_batch *batch, const attnd_op *given,
                            struct work *work, attnd_error *error)
{
    attnd_buffer buffer = {.bytes = batch->bytes, .kind = BUFFER_HOST, .data = batch->memory};
    struct op_shape shape;
    struct op op;

    TRY(op_import(&op, given, error));
    op_for_each_tensor (copy, &op) {
        copy->tensor.buffer = &buffer;
        copy->tensor.offset = (uint64_t)((char *)copy->tensor.data - batch->memory);
    }
    TRY(op_validate(&op, &shape, error));
    lower_op(&op, &shape, &work->job, work->extents, NULL);
    work_init(work, false);
    return device->ops->prepare(device, work, error);
}

/* Runs the next slice: of `first`, and of the works after it that can share its launch. */
static attnd_status advance(struct runner *runner, struct work *first, const struct work *end,
                            attnd_error *error)
{
    struct device *device = runner->device;
    struct slice *slice = &runner->slice;

    *slice = (struct slice){.works = {first}, .count = 1, .budget_ns = device->info.slice_ns};
    for (struct work *work = first + 1; work < end; work++)
        if (work->batch_key && work->batch_key == first->batch_key)
            slice->works[slice->count++] = work;
    device->ops->launch(device, slice);
    for (uint64_t start = clock_ns(); !device->ops->reap(device, slice); thread_sleep(100 * NS_PER_US))
        if (clock_ns() - start > runner->hang_ns)
            return error_set(error, ATTND_DEVICE, "a kernel hangs");
    return ATTND_OK;
}

static attnd_status finish(struct runner *runner, const struct work *end, attnd_error *error)
{
    for (struct work *work = runner->works; work < end; work++) {
        while (!work->done)
            TRY(advance(runner, work, end, error));
        if (work->error.status != ATTND_OK)
            return error_set(error, work->error.status, "%s", work->error.message);
    }
    return ATTND_OK;
}

static attnd_status run(struct self_test_device *base, const struct self_test_batch *batch,
                        attnd_error *error)
{
    struct runner *runner = CONTAINER_OF(base, struct runner, base);
    struct device *device = runner->device;
    attnd_status status = ATTND_OK;
    unsigned prepared = 0;

    while (prepared < batch->count && status == ATTND_OK) {
        status = prepare(device, batch, &batch->ops[prepared], &runner->works[prepared], error);
        prepared += status == ATTND_OK;
    }
    if (status == ATTND_OK)
        status = finish(runner, runner->works + prepared, error);
    while (prepared > 0 && status != ATTND_DEVICE)
        device->ops->release(device, &runner->works[--prepared]);
    return status;
}

attnd_status self_test_on_device(struct device *device, bool is_amd, uint64_t hang_ns, attnd_error *error)
{
    const struct device_info *info = &device->info;
    struct runner runner = {.base = {info->name, info->arch, info->runtime, is_amd, run, NULL},
                            .device = device,
                            .hang_ns = hang_ns};

    return self_test_run(&runner.base, error);
}
