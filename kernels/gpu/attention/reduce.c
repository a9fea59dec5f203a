/* The kernels that follow a split pass, forward or backward. Each adds the splits in a fixed order, so its
 * result is the same on every run. */
#include "kernels/gpu/attention/arguments.h"
#include "kernels/gpu/target.h"
#include "kernels/span.h"

#define LOG2E 1.44269504088896340736F
#define LN2 0.69314718055994530942F
#define LOADS_IN_FLIGHT 16
#define FEW_SPLITS 4

/* MERGE_DIMS dims of one row of out. */
struct merge_place {
    int32_t sequence, head, row, dim;
    bool real;
};

/* Some splits merged: their softmax denominator, and their outputs weighted by their own denominators. */
struct merged {
    float max, sum;
    f32x4 acc;
};

KERNEL_INLINE float weight_below(float max, float part)
{
    return part == -INFINITE ? 0 : fast_exp2((part - max) * LOG2E);
}

KERNEL_INLINE struct merge_place merge_place_of(const struct job *job, uint32_t number)
{
    const int32_t dim = (int32_t)digit_take(&number, DIV_UP((uint32_t)job->dim_v, MERGE_DIMS)) * MERGE_DIMS;
    const int32_t query = (int32_t)digit_take(&number, (uint32_t)job->seq_q);
    const int32_t head = (int32_t)digit_take(&number, (uint32_t)job->heads);
    const int32_t sequence = MIN((int32_t)number, job->count - 1);
    const struct range rows = span_query_rows(job, sequence);

    return (struct merge_place){sequence, head, rows.begin + query, dim,
                                sequence == (int32_t)number && rows.begin + query < rows.end};
}

/* A lane's share of the splits. */
KERNEL_INLINE struct merged lane_merge(const struct merge_splits_arguments *arguments, struct merge_place at,
                                       uint32_t share)
{
    const GLOBAL float *maxima = VIEW_AT(const float, &arguments->stats.max, at.sequence, at.head, at.row, 0);
    const GLOBAL float *sums = VIEW_AT(const float, &arguments->stats.sum, at.sequence, at.head, at.row, 0);
    const GLOBAL float *outs = VIEW_AT(const float, &arguments->out, at.sequence, at.head, at.row, at.dim);
    const uint32_t stats_stride = (uint32_t)(arguments->job.heads * arguments->stats.max.head);
    const uint32_t out_stride = (uint32_t)(arguments->job.heads * arguments->out.head);
    struct merged merged = {.max = -INFINITE};

    NO_UNROLL for (uint32_t first = share * MERGE_LANE_SPLITS; first < arguments->splits;
                   first += MERGE_LANE_SPLITS << arguments->lanes_log2)
    {
        const float before = merged.max;
        struct merged parts[MERGE_LANE_SPLITS];

        UNROLL for (uint32_t i = 0; i < MERGE_LANE_SPLITS; i++)
        {
            const uint64_t split = MIN(first + i, arguments->splits - 1);

            parts[i] = (struct merged){maxima[split * stats_stride], sums[split * stats_stride],
                                       *(const GLOBAL f32x4 *)(outs + split * out_stride)};
            merged.max = __builtin_fmaxf(merged.max, parts[i].max);
        }
        merged.sum *= weight_below(merged.max, before);
        merged.acc *= weight_below(merged.max, before);
        UNROLL for (uint32_t i = 0; i < MERGE_LANE_SPLITS; i++)
        {
            const float weight = weight_below(merged.max, parts[i].max) * parts[i].sum *
                                 (first + i < arguments->splits ? 1.0F : 0.0F);

            merged.sum += weight;
            merged.acc += weight * parts[i].acc;
        }
    }
    return merged;
}

KERNEL_INLINE struct merged merged_with(struct merged a, struct merged b)
{
    const float max = __builtin_fmaxf(a.max, b.max);
    const float of_a = weight_below(max, a.max), of_b = weight_below(max, b.max);

    return (struct merged){max, a.sum * of_a + b.sum * of_b, a.acc * of_a + b.acc * of_b};
}

KERNEL_INLINE struct merged merged_of_lane(struct merged own, uint32_t lane)
{
    struct merged other = {wave_read_float(own.max, lane), wave_read_float(own.sum, lane), 0};

    UNROLL for (int i = 0; i < MERGE_DIMS; i++) other.acc[i] = wave_read_float(own.acc[i], lane);
    return other;
}

KERNEL_INLINE void merged_store(const struct job *job, struct merge_place at, struct merged whole)
{
    const int64_t first = view_index(&job->out, at.sequence, at.head, at.row, at.dim);
    const f32x4 out = whole.acc * (whole.sum != 0 ? fast_reciprocal(whole.sum) : 0);

    UNROLL for (int32_t i = 0; i < MERGE_DIMS; i++) if (at.dim + i < job->dim_v)
        view_store(&job->out, first + i * job->out.column, out[i]);
    if (at.dim == 0 && view_is_present(&job->lse))
        *VIEW_AT(float, &job->lse, at.sequence, at.head, at.row, 0) = whole.max + fast_log2(whole.sum) * LN2;
    if (at.dim == 0 && view_is_present(&job->stats.max)) {
        *VIEW_AT(float, &job->stats.max, at.sequence, at.head, at.row, 0) = whole.max;
        *VIEW_AT(float, &job->stats.sum, at.sequence, at.head, at.row, 0) = whole.sum;
    }
}

/* A job with many splits has few rows, so the latency of one thread decides how long its merge takes.
 * Neighbouring lanes therefore share out the splits of the same elements. */
KERNEL void merge_splits(struct merge_splits_arguments arguments)
{
    const struct job *job = &arguments.job;
    const uint32_t number = block_index() * REDUCE_THREADS + thread_index();
    const uint32_t lanes = 1U << arguments.lanes_log2, share = number & (lanes - 1);
    const struct merge_place at = merge_place_of(job, number >> arguments.lanes_log2);
    struct merged whole = at.real ? lane_merge(&arguments, at, share) : (struct merged){.max = -INFINITE};

    NO_UNROLL for (uint32_t distance = 1; distance < lanes; distance *= 2) whole =
        merged_with(whole, merged_of_lane(whole, lane_index() ^ distance));
    if (!at.real || share != 0)
        return;
    if (view_is_present(&job->sinks))
        whole = merged_with(
            whole, (struct merged){*VIEW_AT(const float, &job->sinks, at.sequence, at.head, 0, 0), 1, 0});
    merged_store(job, at, whole);
}

/* Adds up to `count` splits from `first` on, whose loads are in flight together. */
KERNEL_INLINE float splits_add(const struct sum_splits_arguments *arguments, const GLOBAL float *parts,
                               uint32_t first, uint32_t count, float sum)
{
    float loaded[LOADS_IN_FLIGHT];

    UNROLL for (uint32_t i = 0; i < count; i++) loaded[i] =
        parts[(uint64_t)MIN(first + i, arguments->splits - 1) * arguments->elements];
    UNROLL for (uint32_t i = 0; i < count; i++) sum += first + i < arguments->splits ? loaded[i] : 0;
    return sum;
}

KERNEL void sum_splits(struct sum_splits_arguments arguments)
{
    const uint32_t number = block_index() * REDUCE_THREADS + thread_index();
    const GLOBAL float *parts = (const GLOBAL float *)(uintptr_t)arguments.parts + number;
    float sum = 0;

    if (number >= arguments.elements)
        return;
    if (arguments.splits <= FEW_SPLITS) {
        sum = splits_add(&arguments, parts, 0, FEW_SPLITS, 0);
    } else {
        NO_UNROLL for (uint32_t first = 0; first < arguments.splits; first += LOADS_IN_FLIGHT) sum =
            splits_add(&arguments, parts, first, LOADS_IN_FLIGHT, sum);
    }
    view_store(&arguments.sum, dense_index_in(&arguments.sum, arguments.shape, number), sum);
}
