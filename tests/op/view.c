#include "tests/op/view.h"

#include <math.h>
#include <string.h>

#include "reference/element.h"

attnd_tensor view_slice(const attnd_tensor *tensor, uint32_t axis, int64_t first, int64_t count)
{
    attnd_tensor slice = *tensor;
    int64_t shift = count ? first * tensor->strides[axis] * (int64_t)dtype_size(tensor->dtype) : 0;

    slice.shape[axis] = count;
    slice.offset += (uint64_t)shift;
    slice.data = (char *)slice.data + shift;
    return slice;
}

void view_fill(const attnd_tensor *tensor, double value)
{
    for (int64_t i = element_count(tensor); i-- > 0;)
        element_set(tensor, i, value);
}

void view_fill_slice(const attnd_tensor *tensor, uint32_t axis, int64_t first, int64_t count, double value)
{
    attnd_tensor slice = view_slice(tensor, axis, first, count);

    view_fill(&slice, value);
}

void view_copy(const attnd_tensor *target, const attnd_tensor *source)
{
    for (int64_t i = element_count(target); i-- > 0;)
        element_set(target, i, element_get(source, i));
}

bool view_equals(const attnd_tensor *a, const attnd_tensor *b)
{
    for (int64_t i = element_count(a); i-- > 0;)
        if (memcmp(element_address(a, i), element_address(b, i), dtype_size(a->dtype)) != 0)
            return false;
    return true;
}

bool view_is_all(const attnd_tensor *tensor, double value, double tolerance)
{
    for (int64_t i = element_count(tensor); i-- > 0;) {
        double element = element_get(tensor, i);

        if (isnan(value) ? !isnan(element) : !(element == value || fabs(element - value) <= tolerance))
            return false;
    }
    return true;
}

uint32_t view_row_axis(const attnd_op *op, const attnd_tensor *tensor)
{
    return tensor->rank == 3 ? 0 : op->layout == ATTND_BHSD ? 2 : 1;
}

attnd_tensor view_row(const attnd_op *op, const attnd_tensor *tensor, int64_t batch, int64_t row)
{
    attnd_tensor rows = view_slice(tensor, view_row_axis(op, tensor), row, 1);

    return tensor->rank == 3 ? rows : view_slice(&rows, 0, batch, 1);
}

attnd_tensor view_scales_as_rows(const attnd_tensor *scales)
{
    attnd_tensor rows = *scales;

    rows.shape[rows.rank++] = 1;
    return rows;
}

attnd_tensor view_cache_row(const attnd_op *op, const attnd_tensor *cache, int64_t sequence, int64_t slot)
{
    if (!op->block_table)
        return view_row(op, cache, sequence, slot);

    int64_t page_size = cache->shape[view_row_axis(op, cache)];
    double page = element_get(op->block_table, sequence * op->block_table->shape[1] + slot / page_size);
    return view_row(op, cache, (int64_t)page, slot % page_size);
}
