/* Where a work tile's results go. The resident side's loader works this out while it has nothing to do, since
 * the consumers all reach the end of a work tile together and the matrix units wait for them meanwhile. */
#pragma once

#include "kernels/gpu/hopper/ring.h"

KERNEL_INLINE struct rows view_rows(const struct view *view, const SHARED struct work_tile *work)
{
    int32_t row = (KEEPS_KEYS ? work->span.k_first : work->span.q_first) + work->row;
    int64_t size = view->type == TYPE_FP32 ? 4 : 2;

    if (!view_is_present(view))
        return (struct rows){0};
    return (struct rows){view->address + size * view_index(view, work->span.index, work->head, row, 0),
                         size * view->row};
}

/* `offset` is a field of struct partial_layout. */
KERNEL_INLINE struct rows partial_rows(const struct pass_arguments *arguments,
                                       const SHARED struct work_tile *work, int offset)
{
    uint32_t first = (uint32_t)work->partial * SHAPE.rows * PARTIAL_LAYOUT.end + offset;

    return (struct rows){arguments->partials + first * sizeof(float), PARTIAL_LAYOUT.end * sizeof(float)};
}

/* Of a work tile's splits, the first takes the sink. */
KERNEL_INLINE float sink_of(const struct pass_arguments *arguments, const SHARED struct work_tile *work)
{
    const struct view *sinks = &arguments->job.sinks;

    if (!view_is_present(sinks) ||
        (work->partial > 0 && remainder_by((uint32_t)work->partial, arguments->order.splits)))
        return -INFINITE;
    return *VIEW_AT(const float, sinks, work->span.index, work->head, 0, 0);
}

KERNEL_INLINE void destination_fill(SHARED struct destination *to, const struct pass_arguments *arguments,
                                    const SHARED struct work_tile *work)
{
    const struct job *job = &arguments->job;
    bool is_split = work->partial >= 0;

    to->rows = (KEEPS_KEYS ? work->span.keys : work->span.queries) - work->row;
    to->is_fp32 = is_split || job->out.type == TYPE_FP32;
    if (pass_has_dx(PASS))
        to->dx = is_split ? partial_rows(arguments, work, PARTIAL_LAYOUT.dx)
                          : view_rows(KEEPS_KEYS ? &job->dk : &job->dq, work);
    if (pass_has_values(PASS))
        to->values = is_split ? partial_rows(arguments, work, PARTIAL_LAYOUT.values)
                              : view_rows(KEEPS_KEYS ? &job->dv : &job->out, work);
    if (!IS_FORWARD)
        return;
    to->lse = is_split ? (struct rows){0} : view_rows(&job->lse, work);
    to->max =
        is_split ? partial_rows(arguments, work, PARTIAL_LAYOUT.stats) : view_rows(&job->stats.max, work);
    to->sum =
        is_split ? partial_rows(arguments, work, PARTIAL_LAYOUT.stats + 1) : view_rows(&job->stats.sum, work);
    to->sink = sink_of(arguments, work);
}
