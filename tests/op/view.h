/* Parts of tensors, and what tests do to their elements. */
#pragma once

#include "client/attnd.h"

attnd_tensor view_slice(const attnd_tensor *tensor, uint32_t axis, int64_t first, int64_t count);

void view_fill(const attnd_tensor *tensor, double value);
void view_fill_slice(const attnd_tensor *tensor, uint32_t axis, int64_t first, int64_t count, double value);

/* The tensors have as many elements. Values are rounded to the target's type. */
void view_copy(const attnd_tensor *target, const attnd_tensor *source);

/* Whether they have the same bits in every element. */
bool view_equals(const attnd_tensor *a, const attnd_tensor *b);

/* Whether every element is within `tolerance` of `value`, or is NaN if that is. */
bool view_is_all(const attnd_tensor *tensor, double value, double tolerance);

/* Of a tensor shaped like q or k, dense, paged or packed: the axis of its rows, and one row of every head. */
uint32_t view_row_axis(const attnd_op *op, const attnd_tensor *tensor);
attnd_tensor view_row(const attnd_op *op, const attnd_tensor *tensor, int64_t batch, int64_t row);

/* Scales for each row, with a last axis of length 1, which makes them shaped like k. */
attnd_tensor view_scales_as_rows(const attnd_tensor *scales);

/* The row of a cache, `k` or `v`, that holds a sequence's slot, through the op's block table if it has one.
 */
attnd_tensor view_cache_row(const attnd_op *op, const attnd_tensor *cache, int64_t sequence, int64_t slot);
