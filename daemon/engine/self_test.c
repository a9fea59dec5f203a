#include "daemon/engine/self_test.h"

#include <math.h>

#include "base/cleanup.h"
#include "os/clock.h"
#include "os/thread.h"
#include "proto/op/error.h"
#include "reference/element.h"
#include "reference/verdict.h"

/* Causal self-attention in bf16, long enough to cross the edge of a matrix core's tile. */
enum {
    ROWS = 40,
    DIM = 64
};

struct self_test {
    uint16_t data[4][ROWS * DIM]; /* q, k, v, out */
    attnd_buffer buffer;
    attnd_tensor tensors[4];
    attnd_op op;
    struct work work;
    struct slice slice;
};

static attnd_status self_test_lower(struct self_test *test, attnd_error *error)
{
    static const double frequencies[] = {0.37, 0.39, 0.11, 0};
    attnd_tensor *tensors = test->tensors;
    struct op_shape shape;
    struct op op;

    test->buffer =
        (attnd_buffer){.bytes = sizeof test->data, .kind = BUFFER_HOST, .data = (char *)test->data};
    for (unsigned i = 0; i < 4; i++) {
        tensors[i] = attnd_tensor_dense(ATTND_BF16, 4, (int64_t[]){1, ROWS, 1, DIM});
        tensors[i].buffer = &test->buffer;
        tensors[i].offset = i * sizeof test->data[i];
        tensors[i].data = test->data[i];
        for (int index = 0; index < ROWS * DIM; index++)
            element_set(&tensors[i], index, sin(frequencies[i] * index));
    }
    test->op = (attnd_op){.size = sizeof test->op,
                          .causal = true,
                          .q = &tensors[0],
                          .k = &tensors[1],
                          .v = &tensors[2],
                          .out = &tensors[3]};
    TRY(op_import(&op, &test->op, error));
    TRY(op_validate(&op, &shape, error));
    lower_op(&op, &shape, &test->work.job, test->work.extents, NULL);
    work_init(&test->work, false);
    return ATTND_OK;
}

static attnd_status self_test_compute(struct self_test *test, struct device *device, uint64_t hang_ns,
                                      attnd_error *error)
{
    struct work *work = &test->work;

    TRY(device->ops->prepare(device, work, error));
    while (!work->done) {
        test->slice = (struct slice){.works = {work}, .count = 1, .budget_ns = device->info.slice_ns};
        device->ops->launch(device, &test->slice);
        for (uint64_t start = clock_ns(); !device->ops->reap(device, &test->slice);
             thread_sleep(100 * NS_PER_US))
            if (clock_ns() - start > hang_ns)
                return error_set(error, ATTND_DEVICE, "%s hangs in its first op", device->info.name);
    }
    if (work->error.status != ATTND_DEVICE)
        device->ops->release(device, work);
    if (work->error.status != ATTND_OK)
        return error_set(error, work->error.status, "%s", work->error.message);
    return ATTND_OK;
}

attnd_status self_test_run(struct device *device, uint64_t hang_ns, attnd_error *error)
{
    AUTO_FREE struct self_test *test = calloc(1, sizeof *test);
    struct verdict verdict;

    if (!test)
        return error_no_memory(error);
    TRY(self_test_lower(test, error));
    TRY(self_test_compute(test, device, hang_ns, error));
    TRY(verdict_reach(&test->op, NULL, NULL, &verdict, error));
    if (!verdict.passed)
        return error_set(error, ATTND_SYSTEM, "%s (%s) gets a test op wrong; check its driver",
                         device->info.name, device->info.arch);
    return ATTND_OK;
}
