/* What comes before the backward passes: each query's statistics, and from those the sinks' gradient. */
#include "kernels/gpu/hopper/lanes.h"
#include "kernels/gpu/hopper/pass.h"
#include "kernels/gpu/hopper/rules.h"

KERNEL_INLINE float words_dot(enum element_type type, u32x4 a, u32x4 b, float sum)
{
    UNROLL
    for (int i = 0; i < VECTOR_ELEMENTS; i++)
        sum = __builtin_fmaf(pair_element(type, a[i / 2], i % 2), pair_element(type, b[i / 2], i % 2), sum);
    return sum;
}

/* out . dout for the lane's row, of the 32 from `first`. Each group of lanes goes through its own rows
 * together, so that it loads whole cache lines. Rows past `last` repeat that one. */
KERNEL_INLINE float lane_delta(const struct job *job, enum element_type type, int32_t sequence, int32_t head,
                               int32_t first, int32_t last)
{
    const GLOBAL uint16_t *out = VIEW_AT(const uint16_t, &job->out, sequence, head, 0, 0);
    const GLOBAL uint16_t *dout = VIEW_AT(const uint16_t, &job->dout, sequence, head, 0, 0);
    int32_t within = (int32_t)(lane_index() % BWD_STATS_LANES),
            group = first + (int32_t)lane_index() - within;
    float sums[BWD_STATS_LANES] = {0}, delta = 0;

    NO_UNROLL
    for (int column = within * VECTOR_ELEMENTS; column < (int)job->dim_v;
         column += BWD_STATS_LANES * VECTOR_ELEMENTS) {
        u32x4 a[BWD_STATS_LANES], b[BWD_STATS_LANES];

        UNROLL
        for (int i = 0; i < BWD_STATS_LANES; i++) {
            a[i] = *(const GLOBAL u32x4 *)(out + MIN(group + i, last) * job->out.row + column);
            b[i] = *(const GLOBAL u32x4 *)(dout + MIN(group + i, last) * job->dout.row + column);
        }
        UNROLL
        for (int i = 0; i < BWD_STATS_LANES; i++)
            sums[i] = words_dot(type, a[i], b[i], sums[i]);
    }
    UNROLL
    for (int i = 0; i < BWD_STATS_LANES; i++) {
        float sum = wave_sum(sums[i], BWD_STATS_LANES);

        delta = i == within ? sum : delta;
    }
    return delta;
}

/* Writes every row's statistics, whether a sequence claims the row or not: the offsets that say so may change
 * before the passes read them, and must not lead those to the workspace's old data. */
KERNEL void hopper_bwd_stats(const struct bwd_stats_arguments arguments)
{
    const struct job *job = &arguments.job;
    uint32_t heads = (uint32_t)job->heads, groups = DIV_UP(arguments.rows, BWD_STATS_WARP_ROWS);
    uint32_t warp = block_index() * SMALL_WARPS + wave_index(), group = warp / heads;
    int32_t first = (int32_t)(group % groups * BWD_STATS_WARP_ROWS), wanted = first + (int32_t)lane_index();
    int32_t head = (int32_t)(warp % heads), last = (int32_t)arguments.rows - 1, row = MIN(wanted, last);
    int32_t sequence = (int32_t)(group / groups);

    if (sequence >= (int32_t)arguments.sequences)
        return;

    float max = *VIEW_AT(const float, &job->stats.max, sequence, head, row, 0);
    float sum =
        view_is_present(&job->stats.sum) ? *VIEW_AT(const float, &job->stats.sum, sequence, head, row, 0) : 1;
    float delta = job->out.type == TYPE_BF16 ? lane_delta(job, TYPE_BF16, sequence, head, first, last)
                                             : lane_delta(job, TYPE_FP16, sequence, head, first, last);
    float log2_sum = fast_log2(sum);
    f32x4 stats = {__builtin_fmaf(max, SCORE_LOG2E, log2_sum), delta / dropout_factor(job), max, log2_sum};

    if (warp == 0 && wanted == 0)
        *(GLOBAL uint32_t *)arguments.counter = 0;
    if (wanted <= last)
        *(GLOBAL f32x4 *)VIEW_AT(float, &arguments.bwd_stats, sequence, head, row, 0) =
            max == -INFINITE ? (f32x4){0} : stats;
}

/* A block for each head. The sink takes its weight from the keys, so its gradient is -weight * delta. */
KERNEL void hopper_sinks(const struct bwd_stats_arguments arguments)
{
    const struct job *job = &arguments.job;
    SHARED float *warps = (SHARED float *)gpu_shared;
    int32_t head = (int32_t)block_index();
    float sum = 0;

    for (int32_t sequence = 0; sequence < job->count; sequence++) {
        struct span span = span_of(job, sequence);
        float sink = score_rules_of(job, &span, head).sink;

        for (int32_t row = span.q_first + (int32_t)thread_index(); row < span.q_first + span.queries;
             row += SMALL_THREADS) {
            struct bwd_stats stats =
                *(GLOBAL struct bwd_stats *)VIEW_AT(float, &arguments.bwd_stats, sequence, head, row, 0);

            sum -= fast_exp2((sink - stats.max) * SCORE_LOG2E - stats.log2_sum) * stats.delta;
        }
    }
    warps[thread_index() / WAVE_LANES] = wave_sum(sum, WAVE_LANES);
    block_barrier();
    sum = wave_sum(warps[thread_index() % SMALL_WARPS], SMALL_WARPS);
    if (thread_index() == 0)
        *VIEW_AT(float, &job->dsinks, 0, head, 0, 0) = sum * dropout_factor(job);
}
