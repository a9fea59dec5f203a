/* The checks that validation is made of. Each error names the field at fault. Any thread. */
#pragma once

#include "proto/op/axes.h"

/* A tensor that has been checked so far, under its field's name. */
struct operand {
    const char *name;
    attnd_dtype dtype;
    struct axes axes;
};

attnd_status expect_dtype(const char *name, const attnd_tensor *tensor, attnd_dtype dtype,
                          attnd_error *error);

/* A dtype that keys and values may be stored in: a float type, or one of 8 bits. */
attnd_status expect_cache_dtype(const char *name, attnd_dtype dtype, attnd_error *error);

/* The model's dtype, or fp32 as well if `or_fp32`. */
attnd_status expect_dtype_of(const char *name, attnd_dtype dtype, const struct operand *model, bool or_fp32,
                             attnd_error *error);

/* `form` spells the axes out, as in "[B, H, Sq]". */
attnd_status expect_rank(const char *name, const attnd_tensor *tensor, unsigned rank, const char *form,
                         attnd_error *error);

/* A float tensor shaped as q is, within the limits. */
attnd_status expect_rows(const char *name, const attnd_tensor *tensor, attnd_layout layout, bool packed,
                         struct operand *rows, attnd_error *error);

/* The same for k and v, which may also have 8 bits. */
attnd_status expect_keys(const char *name, const attnd_tensor *tensor, attnd_layout layout, bool packed,
                         struct operand *rows, attnd_error *error);

/* That `operand` is as long as `model` on the axes from `first` to `last`. */
attnd_status expect_axes_of(const struct operand *operand, const struct operand *model, enum axis first,
                            enum axis last, attnd_error *error);

/* That an axis has the op's length, or 1 as well if `or_one`. */
attnd_status expect_length(const char *name, const char *axis, int64_t length, int64_t wanted, bool or_one,
                           attnd_error *error);

attnd_status expect_range(const char *name, int64_t value, int64_t low, int64_t high, attnd_error *error);

/* Like expect_range() for an amount that is legal in itself, so that too much is ATTND_UNSUPPORTED. */
attnd_status expect_within_limit(const char *name, const char *what, int64_t value, int64_t limit,
                                 attnd_error *error);
