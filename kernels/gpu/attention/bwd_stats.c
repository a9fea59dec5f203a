/* The statistics that the backward passes start from, and the gradient of the sinks, which follows from them.
 */
#include "kernels/gpu/attention/arguments.h"
#include "kernels/gpu/vec8.h"
#include "kernels/span.h"

#define ROW_THREADS (BWD_STATS_THREADS / BWD_STATS_BLOCK_ROWS)

KERNEL_INLINE f32x8 vec8_load(const struct view *view, int64_t row, int32_t dim, int32_t dims)
{
    uint64_t address = view->address + (uint64_t)row * (uint64_t)type_size(view->type);

    if (!view_is_aligned(view) || dim + 8 > dims)
        return vec8_gather(address, view->type, view->column, dim, dims);
    if (view->type == TYPE_FP32)
        return vec8_load_fp32(address + (uint32_t)dim * 4);
    return vec8_unpack(*(const GLOBAL u32x4 *)(uintptr_t)(address + (uint32_t)dim * 2), view->type);
}

KERNEL_INLINE float row_delta(const struct job *job, int32_t sequence, int32_t head, int32_t row)
{
    int64_t out = view_index(&job->out, sequence, head, row, 0),
            dout = view_index(&job->dout, sequence, head, row, 0);
    int32_t dims = (int32_t)job->dim_v;
    float delta = 0;

    for (int32_t dim = (int32_t)(thread_index() % ROW_THREADS) * 8; dim < dims; dim += ROW_THREADS * 8) {
        f32x8 products = vec8_load(&job->out, out, dim, dims) * vec8_load(&job->dout, dout, dim, dims);
        f32x4 halves = products.lo + products.hi;

        delta += (halves.x + halves.y) + (halves.z + halves.w);
    }
    for (uint32_t bit = 1; bit < ROW_THREADS; bit *= 2)
        delta += wave_read_float(delta, lane_index() ^ bit);
    return delta;
}

/* Covers every row of the tensors, in a sequence or not, so that no offset leads to unwritten statistics. */
KERNEL void bwd_stats_write(struct bwd_stats_arguments arguments)
{
    const struct job *job = &arguments.job;
    uint32_t number = arguments.first_block + block_index();
    uint32_t row_blocks = DIV_UP((uint32_t)job_query_rows(job), BWD_STATS_BLOCK_ROWS),
             outer = number / row_blocks;
    int32_t sequence = (int32_t)(outer / (uint32_t)job->heads),
            head = (int32_t)(outer % (uint32_t)job->heads);
    int32_t wanted = (int32_t)(number % row_blocks * BWD_STATS_BLOCK_ROWS + thread_index() / ROW_THREADS);
    int32_t row = MIN(wanted, job_query_rows(job) - 1);

    float max = *VIEW_AT(const float, &job->stats.max, sequence, head, row, 0);
    float sum =
        view_is_present(&job->stats.sum) ? *VIEW_AT(const float, &job->stats.sum, sequence, head, row, 0) : 1;
    float delta = row_delta(job, sequence, head, row);
    if (row != wanted || thread_index() % ROW_THREADS != 0)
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
    SHARED float *totals = (SHARED float *)gpu_shared;
    float total = 0;

    while (per_sequence < BWD_STATS_THREADS && per_sequence < job->seq_q)
        per_sequence *= 2;
    for (int32_t sequence = (int32_t)thread_index() / per_sequence; sequence < job->count;
         sequence += BWD_STATS_THREADS / per_sequence) {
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
    for (uint32_t half = BWD_STATS_THREADS / 2; half > 0; half /= 2) {
        if (thread_index() >= half && thread_index() < 2 * half)
            totals[thread_index()] = total;
        shared_barrier();
        if (thread_index() < half)
            total += totals[thread_index() + half];
    }
    if (thread_index() == 0)
        *VIEW_AT(float, &job->dsinks, 0, head, 0, 0) = total;
}
