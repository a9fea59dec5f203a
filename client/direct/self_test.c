#include "client/direct/self_test.h"

#include <stdio.h>

#include "os/clock.h"
#include "os/thread.h"
#include "proto/op/error.h"
#include "proto/op/op.h"
#include "self_test/self_test.h"

#define WORKSPACE_BYTES MIB
#define HANG_NS (60 * NS_PER_S)
#define IDLE_WAIT_NS (100 * NS_PER_MS)

struct runner {
    struct self_test_device base;
    attnd_direct *direct;
    struct card *card;
    void *stream;
    uint64_t memory; /* the tensors, and then the workspace */
};

static int poll_stream(const struct driver *driver, void *stream, uint64_t patience_ns)
{
    const uint64_t start = clock_ns();
    int code;

    while ((code = driver->stream_query(stream)) == DRIVER_NOT_READY && clock_ns() - start < patience_ns)
        thread_sleep(100 * NS_PER_US);
    return code;
}

/* HIP before 6.1 answers no query while any stream is capturing. Its copy to pageable memory waits. */
static attnd_status finish(const struct runner *runner, attnd_error *error)
{
    const struct driver *driver = &runner->card->driver;
    const int code = poll_stream(driver, runner->stream, HANG_NS);

    if (code == DRIVER_NOT_READY)
        return error_set(error, ATTND_DEVICE, "a kernel hangs");
    if (code == DRIVER_CAPTURE_UNSUPPORTED && driver->runtime == &hip_runtime)
        return ATTND_OK;
    return driver_check(driver, code, "finish a kernel", error);
}

static attnd_status launch(const struct runner *runner, const struct self_test_batch *batch,
                           const attnd_op *given, attnd_error *error)
{
    const struct driver *driver = &runner->card->driver;
    const uint64_t workspace = runner->memory + SELF_TEST_BYTES;
    struct op op;

    TRY(op_import(&op, given, error));
    op_for_each_tensor (copy, &op)
        copy->tensor.data = (char *)(uintptr_t)runner->memory + ((char *)copy->tensor.data - batch->memory);
    /* What the last op left there could pass for this one's. */
    TRY(driver_check(driver, driver->fill(workspace, 0xFF, WORKSPACE_BYTES, runner->stream),
                     "fill GPU memory", error));
    return attnd_direct_launch(runner->direct, &op.args, runner->stream, (void *)(uintptr_t)workspace,
                               WORKSPACE_BYTES, error);
}

static attnd_status run(struct self_test_device *base, const struct self_test_batch *batch,
                        attnd_error *error)
{
    const struct runner *runner = CONTAINER_OF(base, struct runner, base);
    const struct driver *driver = &runner->card->driver;

    TRY(driver_check(driver, driver->copy_in(runner->memory, batch->memory, batch->bytes, runner->stream),
                     "copy to the GPU", error));
    for (unsigned i = 0; i < batch->count; i++)
        TRY(launch(runner, batch, &batch->ops[i], error));
    TRY(finish(runner, error));
    TRY(driver_check(driver, driver->copy_out(batch->memory, runner->memory, batch->bytes, runner->stream),
                     "copy from the GPU", error));
    return finish(runner, error);
}

/* The range, and then its sum, lie in the workspace. */
static attnd_status checksum(struct self_test_device *base, const char *memory, size_t bytes, uint64_t *sum,
                             attnd_error *error)
{
    const struct runner *runner = CONTAINER_OF(base, struct runner, base);
    const struct driver *driver = &runner->card->driver;
    const attnd_range range = {(const void *)(uintptr_t)runner->memory, bytes};
    const uint64_t range_at = runner->memory + SELF_TEST_BYTES, sum_at = range_at + sizeof range;

    TRY(driver_check(driver, driver->copy_in(runner->memory, memory, bytes, runner->stream),
                     "copy to the GPU", error));
    TRY(driver_check(driver, driver->copy_in(range_at, &range, sizeof range, runner->stream),
                     "copy to the GPU", error));
    TRY(attnd_direct_checksum(runner->direct, (const attnd_range *)(uintptr_t)range_at, 1,
                              (uint64_t *)(uintptr_t)sum_at, runner->stream, error));
    TRY(finish(runner, error));
    TRY(driver_check(driver, driver->copy_out(sum, sum_at, sizeof *sum, runner->stream), "copy from the GPU",
                     error));
    return finish(runner, error);
}

/* HIP gives a new stream a hardware queue for good, and a second queue keeps an idle RDNA3 card at full load.
 * So its default stream is used if no work and no capture is in the way. */
static bool default_stream_is_free(const struct driver *driver)
{
    int capture;

    if (!driver->hip.is_capturing)
        return false;
    if (driver->hip.is_capturing(NULL, &capture) == DRIVER_OK)
        return poll_stream(driver, NULL, IDLE_WAIT_NS) == DRIVER_OK;
    if (driver->clear_error)
        driver->clear_error();
    return false;
}

static attnd_status run_all(attnd_direct *direct, struct card *card, uint64_t *memory, attnd_error *error)
{
    const struct driver *driver = &card->driver;
    char name[32];
    struct runner runner = {
        .base = {name, card->chip.arch, driver->release, driver->runtime == &hip_runtime, run, checksum},
        .direct = direct,
        .card = card,
    };

    snprintf(name, sizeof name, "%s:%d", driver->runtime->name, card->context.ordinal);
    TRY(driver_check(driver, driver->allocate(&runner.memory, SELF_TEST_BYTES + WORKSPACE_BYTES),
                     "allocate memory for the self-test", error));
    *memory = runner.memory;
    if (!default_stream_is_free(driver))
        TRY(driver_check(driver, driver->stream_create(&runner.stream, DRIVER_STREAM_NON_BLOCKING, 0),
                         "create a stream", error));

    const attnd_status status = self_test_run(&runner.base, error);
    if (runner.stream && status != ATTND_DEVICE)
        driver->stream_destroy(runner.stream);
    return status;
}

attnd_status self_test_on_card(attnd_direct *direct, struct card *card, uint64_t *memory, attnd_error *error)
{
    struct context previous;
    int mode = DRIVER_CAPTURE_RELAXED;

    TRY(card_enter(card, &previous, error));
    card_exchange_capture_mode(card, &mode);

    const attnd_status status = run_all(direct, card, memory, error);
    card_exchange_capture_mode(card, &mode);
    card_leave(card, &previous);
    return status;
}
