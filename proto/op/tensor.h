/* One tensor by itself: its dtype, the bytes that it reaches, and whether they are its to reach. Any thread.
 */
#pragma once

#include "proto/op/attnd_op.h"

/* By attnd_dtype; NULL-terminated after the unused entry 0. */
extern const char *const dtype_names[];

/* NULL and 0 for no dtype. */
const char *dtype_name(attnd_dtype dtype);
size_t dtype_size(attnd_dtype dtype);

static inline bool dtype_is_float(attnd_dtype dtype)
{
    return dtype == ATTND_FP16 || dtype == ATTND_BF16 || dtype == ATTND_FP32;
}

static inline bool dtype_is_quantized(attnd_dtype dtype)
{
    return dtype == ATTND_INT8 || dtype == ATTND_FP8_E4M3 || dtype == ATTND_FP8_E4M3_FNUZ;
}

/* The bytes of a tensor lie in [begin, end), counted from element (0, ..., 0). Both are 0 if it is empty. */
struct reach {
    int64_t begin, end;
};

/* Checks the dtype, the rank and the shape, and that no offset overflows. */
attnd_status tensor_reach(const char *name, const attnd_tensor *tensor, struct reach *reach,
                          attnd_error *error);

/* Checks that a tensor is aligned, and inside its buffer if it has one. */
attnd_status tensor_check_place(const char *name, const attnd_tensor *tensor, struct reach reach,
                                attnd_error *error);

/* Whether two of its elements might share an address, which an output's must not. */
bool tensor_may_overlap(const attnd_tensor *tensor);

bool tensor_is_empty(const attnd_tensor *tensor);
