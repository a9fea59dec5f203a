#include "daemon/engine/self_test.h"

#include <math.h>
#include <string.h>

#include "base/cleanup.h"
#include "os/clock.h"
#include "os/thread.h"
#include "proto/op/error.h"

/* Causal self-attention in bf16, long enough to cross the edge of a matrix core's tile. */
enum {
    ROWS = 40,
    DIM = 64
};
#define TOLERANCE 0.02

struct self_test {
    uint16_t q[ROWS][DIM], k[ROWS][DIM], v[ROWS][DIM], out[ROWS][DIM];
    struct work work;
    struct slice slice;
};

static double from_bf16(uint16_t half)
{
    uint32_t bits = (uint32_t)half << 16;
    float value;

    memcpy(&value, &bits, sizeof value);
    return value;
}

static void fill(uint16_t rows[ROWS][DIM], float frequency)
{
    for (int i = 0; i < ROWS * DIM; i++) {
        float value = sinf(frequency * (float)i);
        uint32_t bits;

        memcpy(&bits, &value, sizeof bits);
        rows[i / DIM][i % DIM] = (uint16_t)(bits >> 16);
    }
}

static attnd_status self_test_lower(struct self_test *test, attnd_error *error)
{
    attnd_buffer buffer = {.bytes = sizeof *test, .kind = BUFFER_HOST, .data = (char *)test};
    attnd_tensor tensors[4];
    attnd_op given = {.size = sizeof given, .causal = true};
    struct op_shape shape;
    struct op op;

    for (unsigned i = 0; i < 4; i++) {
        tensors[i] = attnd_tensor_dense(ATTND_BF16, 4, (int64_t[]){1, ROWS, 1, DIM});
        tensors[i].buffer = &buffer;
        tensors[i].offset = i * sizeof test->q;
    }
    given.q = &tensors[0];
    given.k = &tensors[1];
    given.v = &tensors[2];
    given.out = &tensors[3];
    TRY(op_import(&op, &given, error));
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

static bool self_test_row_is_right(const struct self_test *test, int row)
{
    double sum = 0, out[DIM] = {0};

    for (int key = 0; key <= row; key++) {
        double score = 0;

        for (int i = 0; i < DIM; i++)
            score += from_bf16(test->q[row][i]) * from_bf16(test->k[key][i]);

        double weight = exp(score / sqrt(DIM));
        sum += weight;
        for (int i = 0; i < DIM; i++)
            out[i] += weight * from_bf16(test->v[key][i]);
    }
    for (int i = 0; i < DIM; i++)
        if (!(fabs(from_bf16(test->out[row][i]) - out[i] / sum) <= TOLERANCE))
            return false;
    return true;
}

attnd_status self_test_run(struct device *device, uint64_t hang_ns, attnd_error *error)
{
    AUTO_FREE struct self_test *test = calloc(1, sizeof *test);

    if (!test)
        return error_no_memory(error);
    fill(test->q, 0.37F);
    fill(test->k, 0.39F);
    fill(test->v, 0.11F);
    TRY(self_test_lower(test, error));
    TRY(self_test_compute(test, device, hang_ns, error));
    for (int row = 0; row < ROWS; row++)
        if (!self_test_row_is_right(test, row))
            return error_set(error, ATTND_UNSUPPORTED,
                             "%s (%s) gets a test op wrong; check its driver, or start with --device cpu",
                             device->info.name, device->info.arch);
    return ATTND_OK;
}
