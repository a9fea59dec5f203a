/* Adds up the splits of a pass's last work tiles, always in the same order. Each thread has a few columns of
 * one row. A forward split's values are already divided by its own sum, so they are weighted by its share. */
#include "kernels/gpu/hopper/lanes.h"
#include "kernels/gpu/hopper/pass.h"
#include "kernels/gpu/hopper/rules.h"

KERNEL_INLINE float splits_max(const GLOBAL float *max, uint32_t stride, uint32_t splits)
{
    float greatest = -INFINITE;

    for (uint32_t split = 0; split < splits; split++)
        greatest = __builtin_fmaxf(greatest, max[split * stride]);
    return greatest;
}

/* Writes a row's denominator, exp(max) * sum, in each form that a forward job asks for. */
KERNEL_INLINE void row_stats_store(const struct job *job, int32_t sequence, int32_t head, int32_t row,
                                   float max, float sum)
{
    if (view_is_present(&job->lse))
        *VIEW_AT(float, &job->lse, sequence, head, row, 0) = max + fast_log2(sum) * SCORE_LN2;
    if (view_is_present(&job->stats.max)) {
        *VIEW_AT(float, &job->stats.max, sequence, head, row, 0) = max;
        *VIEW_AT(float, &job->stats.sum, sequence, head, row, 0) = sum;
    }
}

KERNEL_INLINE void columns_store(const struct view *view, struct work_place place, int column, f32x4 values)
{
    if (view->type == TYPE_FP32)
        *(GLOBAL f32x4 *)VIEW_AT(float, view, place.sequence, place.head, place.row, column) = values;
    else
        *(GLOBAL u32x2 *)VIEW_AT(uint16_t, view, place.sequence, place.head, place.row, column) =
            (u32x2){pair_pack(view->type, values[0], values[1]), pair_pack(view->type, values[2], values[3])};
}

KERNEL void hopper_merge(const struct merge_arguments arguments)
{
    const struct job *job = &arguments.job;
    const struct partial_layout layout = arguments.layout;
    uint32_t thread = block_index() * SMALL_THREADS + thread_index(), splits = arguments.order.splits.value;
    uint32_t row_threads = (uint32_t)layout.stats / MERGE_COLUMNS, stride = arguments.rows * layout.end;
    uint32_t row = thread / row_threads % arguments.rows, tile = thread / row_threads / arguments.rows;
    int column = (int)(thread % row_threads * MERGE_COLUMNS);
    struct work_place place =
        work_place(&arguments.order, (int)arguments.rows, arguments.order.unsplit + tile * splits);

    place.row += (int32_t)row;
    if (place.row >= (int32_t)arguments.length ||
        column >= (column < layout.values ? job->dim : layout.values + job->dim_v))
        return;

    const GLOBAL float *partial =
        (const GLOBAL float *)arguments.partials + tile * splits * stride + row * layout.end;
    bool is_forward = job->kind == JOB_FORWARD;
    float max = is_forward ? splits_max(partial + layout.stats, stride, splits) : 0, sum = 0;
    f32x4 values = {0};

    for (uint32_t split = 0; split < splits; split++, partial += stride) {
        f32x2 stats = is_forward ? *(const GLOBAL f32x2 *)(partial + layout.stats) : (f32x2){0, 1};
        float weight = stats[1] * (stats[0] == max ? 1 : fast_exp2((stats[0] - max) * SCORE_LOG2E));

        values += *(const GLOBAL f32x4 *)(partial + column) * weight;
        sum += weight;
    }
    if (is_forward && column == 0)
        row_stats_store(job, place.sequence, place.head, place.row, max, sum);
    if (is_forward && sum != 0)
        values /= sum;
    if (column < layout.values)
        columns_store(&arguments.dx, place, column, values);
    else
        columns_store(&arguments.values, place, column - layout.values, values);
}
