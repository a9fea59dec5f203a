/* Finds the simplest form of a strided copy. Host code, with no state. */
#pragma once

#include "kernels/gpu/small/arguments.h"

/* Between two views of one type and one shape, which is not empty. The items go through `dst` in the order of
 * its strides, so where that is packed, item n lies n units into it. */
struct copy copy_between(const struct view *src, const struct view *dst, const int64_t shape[4]);

/* The same items, the other way. */
struct copy copy_reversed(const struct copy *copy);

uint64_t copy_items(const struct copy *copy);
