/* What an append stores in an 8-bit cache. Any thread. */
#pragma once

#include "proto/op/attnd_op.h"

/* The scale that a row gets, where each has its own. */
double quantize_scale(attnd_dtype dtype, const double *row, int64_t count);

/* Replaces a row's numbers with the values of their codes. `is_own` says that the scale is not a fixed one.
 */
void quantize_row(attnd_dtype dtype, double *row, int64_t count, double scale, bool is_own);
