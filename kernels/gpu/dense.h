/* Dense tensors that the host lays out in a job's workspace. */
#pragma once

#include "base/macros.h"
#include "kernels/job.h"

/* The lengths of a view's axes as it is stored: 1 along those that it broadcasts. */
struct dense_shape {
    uint32_t batch, heads, rows, columns;
};

KERNEL_INLINE uint32_t stored_length(int64_t stride, int64_t length)
{
    return (uint32_t)(stride == 0 ? MIN(length, 1) : length);
}

KERNEL_INLINE struct dense_shape dense_shape_of(const struct view *view, int64_t batch, int64_t heads,
                                                int64_t rows, int64_t columns)
{
    return (struct dense_shape){stored_length(view->batch, batch), stored_length(view->head, heads),
                                stored_length(view->row, rows), stored_length(view->column, columns)};
}

/* A double, since the product may not fit an integer. */
KERNEL_INLINE double dense_elements(struct dense_shape shape)
{
    return (double)shape.batch * shape.heads * shape.rows * shape.columns;
}

/* Row-major. It broadcasts along each axis of length 1. */
KERNEL_INLINE struct view dense_view(uint64_t address, uint32_t type, struct dense_shape shape)
{
    const int64_t head = (int64_t)shape.rows * shape.columns;

    return (struct view){
        .address = address,
        .batch = shape.batch > 1 ? head * shape.heads : 0,
        .head = shape.heads > 1 ? head : 0,
        .row = shape.rows > 1 ? shape.columns : 0,
        .column = shape.columns > 1,
        .type = type,
    };
}

/* The index in `view` of the dense tensor's element `number`. */
KERNEL_INLINE int64_t dense_index_in(const struct view *view, struct dense_shape shape, uint32_t number)
{
    const uint32_t row = number / shape.columns, head = row / shape.rows;

    return view_index(view, head / shape.heads, head % shape.heads, row % shape.rows, number % shape.columns);
}
