/* The kernels that follow a split forward pass and a split pass for dbias. Each goes through the splits in
 * order, so its result is the same on every run. */
#include "kernels/gpu/attention/arguments.h"
#include "kernels/gpu/target.h"
#include "kernels/span.h"

#define LOG2E 1.44269504088896340736F
#define LN2 0.69314718055994530942F
#define LOADS_IN_FLIGHT 16

KERNEL_INLINE float weight_below(float max, float part)
{
    return part == -INFINITE ? 0 : fast_exp2((part - max) * LOG2E);
}

KERNEL void merge_splits(struct merge_splits_arguments arguments)
{
    const struct job *job = &arguments.job;
    const uint32_t row_threads = DIV_UP((uint32_t)job->dim_v, MERGE_DIMS),
                   number = block_index() * REDUCE_THREADS + thread_index();
    const uint32_t line = number / row_threads / (uint32_t)job->seq_q;
    const int32_t dim = (int32_t)(number % row_threads) * MERGE_DIMS,
                  query = (int32_t)(number / row_threads % (uint32_t)job->seq_q);
    const int32_t sequence = (int32_t)(line / (uint32_t)job->heads),
                  head = (int32_t)(line % (uint32_t)job->heads);

    if (sequence >= job->count)
        return;
    const struct span span = span_of(job, sequence);
    if (query >= span.queries)
        return;

    const int32_t row = span.q_first + query;
    const float sink =
        view_is_present(&job->sinks) ? *VIEW_AT(const float, &job->sinks, sequence, head, 0, 0) : -INFINITE;
    const GLOBAL float *maxima = VIEW_AT(const float, &arguments.stats.max, sequence, head, row, 0);
    const GLOBAL float *sums = VIEW_AT(const float, &arguments.stats.sum, sequence, head, row, 0);
    const GLOBAL float *outs = VIEW_AT(const float, &arguments.out, sequence, head, row, dim);
    const uint32_t stats_stride = (uint32_t)(job->heads * arguments.stats.max.head);
    const uint64_t out_stride = (uint64_t)(job->heads * arguments.out.head);
    float max = sink, sum = weight_below(sink, sink);
    f32x4 acc = 0;

    NO_UNROLL for (uint32_t first = 0; first < arguments.splits; first += LOADS_IN_FLIGHT)
    {
        float part_max[LOADS_IN_FLIGHT], part_sum[LOADS_IN_FLIGHT], before = max;
        f32x4 part_out[LOADS_IN_FLIGHT];

        UNROLL for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++)
        {
            uint32_t split = MIN(first + i, arguments.splits - 1);

            part_max[i] = maxima[(uint64_t)split * stats_stride];
            part_sum[i] = sums[(uint64_t)split * stats_stride];
            part_out[i] = *(const GLOBAL f32x4 *)(outs + split * out_stride);
            max = __builtin_fmaxf(max, part_max[i]);
        }
        sum *= weight_below(max, before);
        acc *= weight_below(max, before);
        UNROLL for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++)
        {
            float weight =
                weight_below(max, part_max[i]) * part_sum[i] * (first + i < arguments.splits ? 1.0F : 0.0F);

            sum += weight;
            acc += weight * part_out[i];
        }
    }
    acc *= sum != 0 ? fast_reciprocal(sum) : 0;

    UNROLL for (int32_t i = 0; i < MERGE_DIMS; i++) if (dim + i < job->dim_v)
        view_store(&job->out, view_index(&job->out, sequence, head, row, dim + i), acc[i]);
    if (dim == 0 && view_is_present(&job->lse))
        *VIEW_AT(float, &job->lse, sequence, head, row, 0) = max + fast_log2(sum) * LN2;
    if (dim == 0 && view_is_present(&job->stats.max)) {
        *VIEW_AT(float, &job->stats.max, sequence, head, row, 0) = max;
        *VIEW_AT(float, &job->stats.sum, sequence, head, row, 0) = sum;
    }
}

KERNEL void sum_splits(struct sum_splits_arguments arguments)
{
    const uint32_t number = block_index() * REDUCE_THREADS + thread_index();
    const GLOBAL float *parts = (const GLOBAL float *)(uintptr_t)arguments.parts + number;
    float sum = 0;

    if (number >= arguments.elements)
        return;
    NO_UNROLL for (uint32_t first = 0; first < arguments.splits; first += LOADS_IN_FLIGHT)
    {
        float loaded[LOADS_IN_FLIGHT];

        UNROLL for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++) loaded[i] =
            parts[(uint64_t)MIN(first + i, arguments.splits - 1) * arguments.elements];
        UNROLL for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++) sum +=
            first + i < arguments.splits ? loaded[i] : 0;
    }
    view_store(&arguments.dbias, dense_index_in(&arguments.dbias, arguments.shape, number), sum);
}
