#include "proto/op/expect.h"

#include <inttypes.h>

#include "proto/op/error.h"
#include "proto/op/limit.h"
#include "proto/op/tensor.h"

static const char *const axis_names[AXIS_COUNT] = {"batch", "head count", "length", "head dim"};

attnd_status expect_dtype(const char *name, const attnd_tensor *tensor, attnd_dtype dtype, attnd_error *error)
{
    if (tensor->dtype != dtype)
        return error_set(error, ATTND_INVALID, "%s: dtype is %s but must be %s", name,
                         dtype_name(tensor->dtype), dtype_name(dtype));
    return ATTND_OK;
}

attnd_status expect_cache_dtype(const char *name, attnd_dtype dtype, attnd_error *error)
{
    if (!dtype_is_float(dtype) && !dtype_is_quantized(dtype))
        return error_set(error, ATTND_INVALID,
                         "%s: dtype is %s but must be fp16, bf16 or fp32, or int8, fp8_e4m3 or fp8_e4m3_fnuz",
                         name, dtype_name(dtype));
    return ATTND_OK;
}

attnd_status expect_dtype_of(const char *name, attnd_dtype dtype, const struct operand *model, bool or_fp32,
                             attnd_error *error)
{
    if (dtype == model->dtype || (or_fp32 && dtype == ATTND_FP32))
        return ATTND_OK;
    return error_set(error, ATTND_INVALID, "%s: dtype is %s but %s's is %s%s", name, dtype_name(dtype),
                     model->name, dtype_name(model->dtype), or_fp32 ? "; use that or fp32" : "");
}

attnd_status expect_rank(const char *name, const attnd_tensor *tensor, unsigned rank, const char *form,
                         attnd_error *error)
{
    if (tensor->rank != rank)
        return error_set(error, ATTND_INVALID, "%s: has %u axes but must have %u, %s", name, tensor->rank,
                         rank, form);
    return ATTND_OK;
}

static attnd_status expect_shape_of_rows(const char *name, const attnd_tensor *tensor, attnd_layout layout,
                                         bool packed, struct operand *rows, attnd_error *error)
{
    if (packed)
        TRY(expect_rank(name, tensor, 3, "[total, H, D], as it is packed", error));
    else
        TRY(expect_rank(name, tensor, 4, layout == ATTND_BHSD ? "[B, H, S, D]" : "[B, S, H, D]", error));

    *rows = (struct operand){name, tensor->dtype, axes_of_rows(tensor, layout)};
    for (int axis = 0; axis < AXIS_COUNT; axis++) {
        int64_t length = rows->axes.shape[axis];

        if (length == 0 && (axis == AXIS_HEAD || axis == AXIS_COLUMN))
            return error_set(error, ATTND_INVALID, "%s: %s is 0", name, axis_names[axis]);
        TRY(expect_within_limit(name, axis_names[axis], length,
                                axis == AXIS_COLUMN ? LIMIT_HEAD_DIM : LIMIT_LENGTH, error));
    }
    return ATTND_OK;
}

attnd_status expect_rows(const char *name, const attnd_tensor *tensor, attnd_layout layout, bool packed,
                         struct operand *rows, attnd_error *error)
{
    TRY(expect_shape_of_rows(name, tensor, layout, packed, rows, error));
    if (!dtype_is_float(tensor->dtype))
        return error_set(error, ATTND_INVALID, "%s: dtype is %s but must be fp16, bf16 or fp32", name,
                         dtype_name(tensor->dtype));
    return ATTND_OK;
}

attnd_status expect_keys(const char *name, const attnd_tensor *tensor, attnd_layout layout, bool packed,
                         struct operand *rows, attnd_error *error)
{
    TRY(expect_shape_of_rows(name, tensor, layout, packed, rows, error));
    return expect_cache_dtype(name, tensor->dtype, error);
}

attnd_status expect_axes_of(const struct operand *operand, const struct operand *model, enum axis first,
                            enum axis last, attnd_error *error)
{
    for (unsigned axis = first; axis <= last; axis++)
        if (operand->axes.shape[axis] != model->axes.shape[axis])
            return error_set(error, ATTND_INVALID, "%s: %s is %" PRId64 " but %s's is %" PRId64,
                             operand->name, axis_names[axis], operand->axes.shape[axis], model->name,
                             model->axes.shape[axis]);
    return ATTND_OK;
}

attnd_status expect_length(const char *name, const char *axis, int64_t length, int64_t wanted, bool or_one,
                           attnd_error *error)
{
    if (length == wanted || (or_one && length == 1))
        return ATTND_OK;
    return error_set(error, ATTND_INVALID, "%s: %s is %" PRId64 " but must be %" PRId64 "%s", name, axis,
                     length, wanted, or_one ? ", or 1 to broadcast" : "");
}

attnd_status expect_range(const char *name, int64_t value, int64_t low, int64_t high, attnd_error *error)
{
    if (value < low || value > high)
        return error_set(error, ATTND_INVALID, "%s: is %" PRId64 " but must be from %" PRId64 " to %" PRId64,
                         name, value, low, high);
    return ATTND_OK;
}

attnd_status expect_within_limit(const char *name, const char *what, int64_t value, int64_t limit,
                                 attnd_error *error)
{
    if (value > limit)
        return error_set(error, ATTND_UNSUPPORTED, "%s: %s is %" PRId64 ", and the limit is %" PRId64, name,
                         what, value, limit);
    return ATTND_OK;
}
