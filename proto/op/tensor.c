#include "proto/op/tensor.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/strided.h"
#include "proto/op/error.h"
#include "proto/op/handle.h"

/* Far more than any machine maps, and far enough from 2^63 that sums of such offsets cannot overflow. */
#define REACH_CEILING ((int64_t)1 << 56)

const char *const dtype_names[] = {"",      "fp16", "bf16",     "fp32",          "bool", "int32",
                                   "int64", "int8", "fp8_e4m3", "fp8_e4m3_fnuz", NULL};

size_t dtype_size(attnd_dtype dtype)
{
    switch (dtype) {
    case ATTND_BOOL:
    case ATTND_INT8:
    case ATTND_FP8_E4M3:
    case ATTND_FP8_E4M3_FNUZ:
        return 1;
    case ATTND_FP16:
    case ATTND_BF16:
        return 2;
    case ATTND_FP32:
    case ATTND_INT32:
        return 4;
    case ATTND_INT64:
        return 8;
    }
    return 0;
}

const char *dtype_name(attnd_dtype dtype)
{
    return dtype_size(dtype) ? dtype_names[dtype] : NULL;
}

bool tensor_is_empty(const attnd_tensor *tensor)
{
    for (unsigned axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] == 0)
            return true;
    return false;
}

attnd_status tensor_reach(const char *name, const attnd_tensor *tensor, struct reach *reach,
                          attnd_error *error)
{
    int64_t size = (int64_t)dtype_size(tensor->dtype);

    if (size == 0)
        return error_set(error, ATTND_INVALID, "%s: dtype %d is none of attnd_dtype", name, tensor->dtype);
    if (tensor->rank > ATTND_MAX_RANK)
        return error_set(error, ATTND_INVALID, "%s: has %u axes, and the limit is %d", name, tensor->rank,
                         ATTND_MAX_RANK);

    *reach = (struct reach){0, size};
    for (unsigned axis = 0; axis < tensor->rank; axis++) {
        int64_t length = tensor->shape[axis], step;

        if (length < 0)
            return error_set(error, ATTND_INVALID, "%s: axis %u has length %" PRId64, name, axis, length);
        if (length <= 1)
            continue;
        if (__builtin_mul_overflow(tensor->strides[axis], length - 1, &step) || step > REACH_CEILING / size ||
            step < -REACH_CEILING / size)
            return error_set(error, ATTND_INVALID,
                             "%s: axis %u, of length %" PRId64 " and stride %" PRId64 ", overflows", name,
                             axis, length, tensor->strides[axis]);
        *(step < 0 ? &reach->begin : &reach->end) += step * size;
    }
    if (tensor_is_empty(tensor))
        *reach = (struct reach){0, 0};
    return ATTND_OK;
}

attnd_status tensor_check_place(const char *name, const attnd_tensor *tensor, struct reach reach,
                                attnd_error *error)
{
    const attnd_buffer *buffer = tensor->buffer;
    uint64_t start = buffer ? tensor->offset : (uintptr_t)tensor->data;

    if (reach.end == 0)
        return ATTND_OK;
    if (!buffer && !tensor->data)
        return error_set(error, ATTND_INVALID, "%s: has no memory; give it a buffer", name);
    if (!buffer && tensor->offset)
        return error_set(error, ATTND_INVALID, "%s: has an offset but no buffer; add the offset to data",
                         name);
    if (start % dtype_size(tensor->dtype))
        return error_set(error, ATTND_INVALID, "%s: is not aligned to its %zu-byte elements", name,
                         dtype_size(tensor->dtype));
    if (!buffer)
        return ATTND_OK;
    if (start > buffer->bytes)
        return error_set(error, ATTND_INVALID,
                         "%s: offset is %" PRIu64 " but its buffer has %" PRIu64 " bytes", name, start,
                         buffer->bytes);
    if ((uint64_t)-reach.begin > start || (uint64_t)reach.end > buffer->bytes - start)
        return error_set(error, ATTND_INVALID,
                         "%s: runs outside its buffer: it spans bytes %" PRId64 " to %" PRId64 " of %" PRIu64,
                         name, (int64_t)start + reach.begin, (int64_t)start + reach.end, buffer->bytes);
    return ATTND_OK;
}

/* The exact question is NP-hard. This accepts every layout in which each axis steps over all the smaller. */
bool tensor_may_overlap(const attnd_tensor *tensor)
{
    unsigned order[ATTND_MAX_RANK];
    int64_t covered = 1;

    if (tensor_is_empty(tensor))
        return false;

    const unsigned count = strided_order(tensor->shape, tensor->strides, tensor->rank, order);
    for (unsigned i = 0; i < count; i++) {
        int64_t stride = llabs(tensor->strides[order[i]]);

        if (stride < covered)
            return true;
        covered += stride * (tensor->shape[order[i]] - 1);
    }
    return false;
}
