/* The statistics that the backward passes start from, and the gradient of the sinks, which follows from them.
 */
#include "kernels/gpu/attention/arguments.h"
#include "kernels/gpu/block_sum.h"
#include "kernels/gpu/vec8.h"
#include "kernels/span.h"

KERNEL_INLINE f32x8 vec8_of_view(const struct view *view, int64_t row, int32_t dim, int32_t dims)
{
    uint64_t address = view->address + (uint64_t)row * (uint64_t)type_size(view->type);

    if (!view_is_aligned(view) || dim + 8 > dims)
        return vec8_gather(address, view->type, view->column, dim, dims);
    return vec8_load_aligned(address, view->type, dim);
}

KERNEL_INLINE float vec8_sum(f32x8 vec8)
{
    f32x4 halves = vec8.lo + vec8.hi;

    return (halves.x + halves.y) + (halves.z + halves.w);
}

/* A thread's share of the delta of aligned rows, whose `type` is a constant. */
KERNEL_INLINE float aligned_delta(const struct job *job, int64_t out, int64_t dout, uint32_t type,
                                  uint32_t row_threads)
{
    const GLOBAL u32x4 *outs = (const GLOBAL u32x4 *)(uintptr_t)(job->out.address + (uint64_t)out * 2);
    const GLOBAL u32x4 *douts = (const GLOBAL u32x4 *)(uintptr_t)(job->dout.address + (uint64_t)dout * 2);
    const uint32_t chunks = (uint32_t)job->dim_v / 8;
    float delta = 0;

    NO_UNROLL for (uint32_t first = thread_index() & (row_threads - 1); first < chunks;
                   first += BWD_STATS_THREAD_CHUNKS * row_threads)
    {
        UNROLL for (uint32_t i = 0; i < BWD_STATS_THREAD_CHUNKS; i++)
        {
            uint32_t wanted = first + i * row_threads, chunk = MIN(wanted, chunks - 1);

            delta += vec8_sum(vec8_unpack(outs[chunk], type) * vec8_unpack(douts[chunk], type)) *
                     (wanted == chunk ? 1.0F : 0.0F);
        }
    }
    return delta;
}

KERNEL_INLINE float row_delta(const struct job *job, int32_t sequence, int32_t head, int32_t row,
                              uint32_t row_threads)
{
    const int64_t out = view_index(&job->out, sequence, head, row, 0),
                  dout = view_index(&job->dout, sequence, head, row, 0);
    const int32_t dims = (int32_t)job->dim_v;
    const bool aligned = view_is_aligned(&job->out) && view_is_aligned(&job->dout) && dims % 8 == 0;
    float delta = 0;

    if (aligned && job->out.type == TYPE_BF16) {
        delta = aligned_delta(job, out, dout, TYPE_BF16, row_threads);
    } else if (aligned && job->out.type == TYPE_FP16) {
        delta = aligned_delta(job, out, dout, TYPE_FP16, row_threads);
    } else {
        for (int32_t dim = (int32_t)(thread_index() & (row_threads - 1)) * 8; dim < dims;
             dim += (int32_t)row_threads * 8)
            delta +=
                vec8_sum(vec8_of_view(&job->out, out, dim, dims) * vec8_of_view(&job->dout, dout, dim, dims));
    }
    for (uint32_t bit = 1; bit < row_threads; bit *= 2)
        delta += wave_read_float(delta, lane_index() ^ bit);
    return delta;
}

/* Covers every row of the tensors, in a sequence or not, so that no offset leads to unwritten statistics. */
KERNEL void bwd_stats_write(struct bwd_stats_arguments arguments)
{
    const struct job *job = &arguments.job;
    const uint32_t row_threads = bwd_stats_row_threads(job),
                   block_rows = BWD_STATS_WRITE_THREADS / row_threads;
    uint32_t number = arguments.first_block + block_index();
    uint32_t row_blocks = DIV_UP((uint32_t)job_query_rows(job), block_rows),
             outer = number / (uint32_t)job->heads;
    int32_t sequence = (int32_t)(outer / row_blocks), head = (int32_t)(number % (uint32_t)job->heads);
    int32_t wanted = (int32_t)(outer % row_blocks * block_rows + thread_index() / row_threads);
    int32_t row = MIN(wanted, job_query_rows(job) - 1);

    float max = *VIEW_AT(const float, &job->stats.max, sequence, head, row, 0);
    float sum =
        view_is_present(&job->stats.sum) ? *VIEW_AT(const float, &job->stats.sum, sequence, head, row, 0) : 1;
    float delta = row_delta(job, sequence, head, row, row_threads);
    if (row != wanted || (thread_index() & (row_threads - 1)) != 0)
        return;

    GLOBAL float *stat = bwd_stat_at(job, arguments.bwd_stats, sequence, head, row);
    bool sees_nothing = max == -INFINITE || sum == 0;
    stat[BWD_STAT_MAX] = sees_nothing ? INFINITE : max;
    stat[BWD_STAT_SHIFT] = sees_nothing ? 0 : BWD_P_EXPONENT(job->k.type) - fast_log2(sum);
    stat[BWD_STAT_DELTA] = delta;
}

/* A block for each head. A sink is a key whose dP is zero. */
KERNEL void bwd_stats_sum_sinks(struct bwd_stats_arguments arguments)
{
    const struct job *job = &arguments.job;
    int32_t head = (int32_t)(arguments.first_block + block_index()), per_sequence = 1;
    float total = 0;

    while (per_sequence < BWD_STATS_SINK_THREADS && per_sequence < job->seq_q)
        per_sequence *= 2;
    for (int32_t sequence = (int32_t)thread_index() / per_sequence; sequence < job->count;
         sequence += BWD_STATS_SINK_THREADS / per_sequence) {
        struct span span = span_of(job, sequence);
        float sink = *VIEW_AT(const float, &job->sinks, sequence, head, 0, 0);

        for (int32_t query = (int32_t)thread_index() % per_sequence; query < span.queries;
             query += per_sequence) {
            const GLOBAL float *stat =
                bwd_stat_at(job, arguments.bwd_stats, sequence, head, span.q_first + query);
            float shift = stat[BWD_STAT_SHIFT] - BWD_P_EXPONENT(job->k.type);

            total -= fast_exp2((sink - stat[BWD_STAT_MAX]) * 1.44269504088896340736F + shift) *
                     stat[BWD_STAT_DELTA];
        }
    }
    BLOCK_SUM(total, BWD_STATS_SINK_THREADS);
    if (thread_index() == 0)
        *VIEW_AT(float, &job->dsinks, 0, head, 0, 0) = total;
}
