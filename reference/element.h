/* Single elements of tensors in this process's memory, read and written as doubles. Any thread. */
#pragma once

#include "proto/op/tensor.h"

/* The bits of a float type's significand, the implicit one included. */
int element_digits(attnd_dtype dtype);

/* The largest finite value of an 8-bit type, which a store of anything larger gives too. */
double element_largest_code(attnd_dtype dtype);

/* The address need not be aligned. A store rounds to the nearest value, and ties to even. */
double element_load(attnd_dtype dtype, const void *address);
void element_store(attnd_dtype dtype, void *address, double value);

/* Rounds to so many bits of significand, with a double's range of exponents. */
double element_round(double value, int digits);

int64_t element_count(const attnd_tensor *tensor);

/* `index` counts a tensor's elements in row-major order, whatever its strides. */
void *element_address(const attnd_tensor *tensor, int64_t index);

static inline double element_get(const attnd_tensor *tensor, int64_t index)
{
    return element_load(tensor->dtype, element_address(tensor, index));
}

static inline void element_set(const attnd_tensor *tensor, int64_t index, double value)
{
    element_store(tensor->dtype, element_address(tensor, index), value);
}
