#include "self_test/trial.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "proto/op/error.h"
#include "proto/op/tensor.h"
#include "reference/element.h"
#include "reference/verdict.h"

#define TENSOR_ALIGNMENT 256

/* In every float type this makes a finite number above 80. */
#define UNWRITTEN_BYTE 0x55

void trial_begin(struct trial *trial, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(trial->name, sizeof trial->name, format, arguments);
    va_end(arguments);
    trial->tensor_count = 0;
    trial->bytes = 0;
}

attnd_tensor *trial_output(struct trial *trial, attnd_tensor tensor)
{
    const size_t bytes = (size_t)element_count(&tensor) * dtype_size(tensor.dtype);

    assert(trial->tensor_count < TRIAL_MAX_TENSORS && bytes <= SELF_TEST_BYTES - trial->bytes);
    tensor.data = memset(trial->memory + trial->bytes, UNWRITTEN_BYTE, bytes);
    trial->bytes += ROUND_UP(bytes, TENSOR_ALIGNMENT);
    trial->tensors[trial->tensor_count] = tensor;
    return &trial->tensors[trial->tensor_count++];
}

/* Numbers have a variance of about 1, codes take all their range, and one bool in eight is false. */
attnd_tensor *trial_input(struct trial *trial, attnd_tensor tensor)
{
    attnd_tensor *input = trial_output(trial, tensor);
    const size_t size = dtype_size(input->dtype);
    const double width = dtype_is_quantized(input->dtype) ? 2 * element_largest_code(input->dtype) : 3.5;

    for (size_t i = (size_t)element_count(input); i-- > 0;) {
        const double draw = noise_uniform(&trial->noise);

        element_store(input->dtype, (char *)input->data + i * size,
                      input->dtype == ATTND_BOOL ? draw > 0.125 : width * (draw - 0.5));
    }
    return input;
}

attnd_tensor *trial_table(struct trial *trial, attnd_tensor tensor, int first)
{
    attnd_tensor *table = trial_output(trial, tensor);

    for (int64_t i = element_count(table); i-- > 0;)
        element_set(table, i, (double)(first - i));
    return table;
}

static attnd_status explain(const struct trial *trial, attnd_status status, const char *reason,
                            const char *remedy)
{
    const struct self_test_device *device = trial->device;

    return error_set(trial->error, status, "%s (%s%s%s) fails its self-test in %s: %s%s", device->name,
                     device->arch, *device->runtime ? ", " : "", device->runtime, trial->name, reason,
                     remedy);
}

attnd_status trial_fail(const struct trial *trial, const char *fault)
{
    return explain(trial, ATTND_SYSTEM, fault,
                   "; check its driver, and please send in what python -m attnd report writes");
}

attnd_status trial_run(struct trial *trial, const attnd_op *ops, unsigned count)
{
    const struct self_test_batch batch = {ops, count, trial->memory, trial->bytes};
    attnd_error reason = ATTND_ERROR_INIT;
    const attnd_status status = trial->device->run(trial->device, &batch, &reason);

    return status == ATTND_OK ? ATTND_OK : explain(trial, status, reason.message, "");
}

attnd_status trial_checksum(struct trial *trial, uint64_t *sum)
{
    attnd_error reason = ATTND_ERROR_INIT;
    const attnd_status status =
        trial->device->checksum(trial->device, trial->memory, trial->bytes, sum, &reason);

    return status == ATTND_OK ? ATTND_OK : explain(trial, status, reason.message, "");
}

attnd_status trial_check(struct trial *trial, const attnd_op *ops, unsigned count)
{
    TRY(trial_run(trial, ops, count));
    for (const attnd_op *op = ops; op < ops + count; op++) {
        struct verdict verdict;

        TRY(verdict_reach(op, NULL, NULL, &verdict, trial->error));
        for (unsigned i = 0; i < verdict.count; i++)
            if (verdict.findings[i].error > verdict.findings[i].bound)
                return trial_fail(trial, verdict.findings[i].text);
    }
    return ATTND_OK;
}
