/* The backward passes, which differ in the side that they keep resident and in their results (pass.h). With X
 * and Y the resident tensors and A and B the streamed ones, a consumer's step is
 *
 *     S = X A'   and   dP = Y B'
 *     P from S, while dP runs;             dV += P B
 *     dS = P (dP - delta), while dV runs;  dX += dS A
 *
 * Dropout zeroes the dropped elements of dP, and of P in dV's product. Its factor is applied to the results.
 *
 * Recomputing S and dP for each side costs two more products than a single pass would. In return dQ needs no
 * atomics, no fp32 copy in memory and no conversion, and the gradients are the same bits on every run. */
#include "kernels/gpu/hopper/keep.h"
#include "kernels/gpu/hopper/result.h"
#include "kernels/gpu/hopper/scores.h"
#include "kernels/gpu/hopper/visible.h"
#include "kernels/gpu/hopper/warpgroup.h"

#define COMPUTES_DV pass_has_values(PASS)
#define COMPUTES_DX pass_has_dx(PASS)

struct consumer {
    int index;
    struct ring resident, a, b, bias;
    struct cursor cursor;
    uint32_t stored;        /* work tiles */
    struct visible visible; /* these two are for the cursor's step */
    struct keep keep;
    struct bwd_stats rows[2]; /* where the resident rows are the queries */
    float dx[MAX_ACC], dv[MAX_ACC];
};

/* The statistics of the query that a register of the scores belongs to. */
KERNEL_INLINE struct bwd_stats consumer_stats(const struct consumer *consumer, int i)
{
    if (!KEEPS_KEYS)
        return consumer->rows[fragment_half(i)];

    const SHARED f32x2 *fields = (SHARED f32x2 *)&ring_bwd_stats(
        &consumer->a)[fragment_first_column(thread_index()) + fragment_offset(i)];
    return (struct bwd_stats){fields[0][0], fields[0][1], fields[1][0], fields[1][1]};
}

KERNEL_INLINE void consumer_load_rows(struct consumer *consumer, const struct pass_arguments *arguments,
                                      const SHARED struct work_tile *work)
{
    UNROLL
    for (int half = 0; half < 2; half++) {
        int32_t row = work->span.q_first +
                      MIN(work->row + fragment_row(thread_index_here(), half), work->span.queries - 1);
        f32x4 fields =
            *(GLOBAL f32x4 *)VIEW_AT(float, &arguments->bwd_stats, work->span.index, work->head, row, 0);

        consumer->rows[half] = (struct bwd_stats){fields[0], fields[1], fields[2], fields[3]};
    }
}

/* Whether every query of the warp's tile has an offset that can be used as it is. */
KERNEL_INLINE bool consumer_has_ordinary_offsets(const struct consumer *consumer)
{
    bool extreme = false;

    UNROLL
    for (int half = 0; !KEEPS_KEYS && half < 2; half++)
        extreme |= score_abs(consumer->rows[half].offset) > OFFSET_LIMIT;
    UNROLL
    for (int first = 0; KEEPS_KEYS && first < STEP; first += WAVE_LANES)
        extreme |= score_abs(ring_bwd_stats(&consumer->a)[MIN(first + (int)lane_index(), STEP - 1)].offset) >
                   OFFSET_LIMIT;
    return !wave_any(extreme);
}

KERNEL_INLINE bool consumer_is_biased(const struct consumer *consumer)
{
    return GENERAL && consumer->cursor.flags & SEGMENT_BIASED;
}

/* The next three turn dots into P, packed in `weights`, and leave in their place what dP - delta is to be
 * multiplied by. */
KERNEL_INLINE void consumer_plain_weights(const struct consumer *consumer, const struct job *job, float *dots,
                                          uint32_t *weights)
{
    float to_log2 = (consumer_is_biased(consumer) ? 1 : job->scale) * SCORE_LOG2E;

    if (consumer_is_biased(consumer))
        scores_add_bias(dots, &consumer->bias, job->scale);
    if (UNLIKELY(consumer->cursor.flags & SEGMENT_HIDES_ANY))
        visible_apply(&consumer->visible, dots);
    UNROLL
    for (int i = 0; i < STEP / 2; i++)
        dots[i] = fast_exp2(__builtin_fmaf(dots[i], to_log2, -consumer_stats(consumer, i).offset));
    fragment_pack(weights, dots, STEP);
}

KERNEL_INLINE float weight_of(float score, struct bwd_stats stats)
{
    return fast_exp2(__builtin_fmaf(score - stats.max, SCORE_LOG2E, -stats.log2_sum));
}

KERNEL_INLINE void consumer_uncapped_weights(const struct consumer *consumer, const struct score_rules *rules,
                                             bool plain, float *dots, uint32_t *weights)
{
    const struct cursor *cursor = &consumer->cursor;

    if (!plain || !consumer_is_biased(consumer))
        scores_scale(dots, rules);
    if (!plain)
        scores_add_alibi(dots, rules, &segment_at(cursor->number)->work, cursor->first);
    if (consumer_is_biased(consumer))
        scores_add_bias(dots, &consumer->bias, plain ? rules->scale : 1);
    if (cursor->flags & SEGMENT_HIDES_ANY)
        visible_apply(&consumer->visible, dots);
    UNROLL
    for (int i = 0; i < STEP / 2; i++)
        dots[i] = weight_of(dots[i], consumer_stats(consumer, i));
    fragment_pack(weights, dots, STEP);
}

/* The cap's slope needs each capped score until its weight is known, so this goes an element at a time. */
KERNEL_INLINE void consumer_capped_weights(const struct consumer *consumer, const struct score_rules *rules,
                                           float *dots, uint32_t *weights)
{
    const struct cursor *cursor = &consumer->cursor;
    float distance = fragment_first_distance(&segment_at(cursor->number)->work, cursor->first), p[2];
    u32x4 bias = {0};

    UNROLL
    for (int i = 0; i < STEP / 2; i++) {
        if (i % BIAS_REGISTERS == 0 && consumer_is_biased(consumer))
            bias = bias_read(&consumer->bias, thread_index_here(), i);

        float capped = score_scaled(rules, dots[i]);
        float score = score_biased(rules, capped, fragment_distance(distance, i),
                                   GENERAL ? bias_element(bias, i) : -0.0f);

        p[i % 2] = visible_select(&consumer->visible, i, weight_of(score, consumer_stats(consumer, i)), 0);
        dots[i] = p[i % 2] * score_softcap_slope(rules, capped);
        if (i % 2 == 1)
            weights[i / 2] = pair_pack(ELEMENT, p[0], p[1]);
    }
}

KERNEL_INLINE void consumer_weights(const struct consumer *consumer, const struct pass_arguments *arguments,
                                    bool ordinary, float *dots, uint32_t *weights)
{
    if (!UNLIKELY(!arguments->plain || !ordinary)) {
        consumer_plain_weights(consumer, &arguments->job, dots, weights);
        return;
    }

    const SHARED struct segment *segment = segment_at(consumer->cursor.number);
    struct span span = segment->work.span;
    struct score_rules rules =
        score_rules_of(&arguments->job, &span, query_head(&segment->work, segment->head));

    if (rules.softcap != 0)
        consumer_capped_weights(consumer, &rules, dots, weights);
    else
        consumer_uncapped_weights(consumer, &rules, arguments->plain, dots, weights);
}

/* Works out which scores of the cursor's step are visible, and which are kept. */
KERNEL_INLINE void consumer_prepare(struct consumer *consumer, const struct pass_arguments *arguments,
                                    bool is_first)
{
    const struct cursor *cursor = &consumer->cursor;
    const SHARED struct segment *segment = segment_at(cursor->number);

    if (!KEEPS_KEYS && UNLIKELY(is_first))
        consumer_load_rows(consumer, arguments, &segment->work);
    consumer->visible = (struct visible){{~0U, ~0U}};
    consumer->keep = (struct keep){0};
    if (UNLIKELY(cursor->flags & SEGMENT_HIDES_ANY))
        consumer->visible = visible_of(arguments, segment, cursor->flags, cursor->first);
    if (!has_dropout(&arguments->job) || cursor->flags & SEGMENT_HIDDEN)
        return;
    if (!KEEPS_KEYS && arguments->keep_bits)
        consumer->keep = keep_load(arguments, segment, cursor->first);
    else
        consumer->keep = keep_draw(arguments, segment, cursor->first);
}

KERNEL_INLINE void consumer_step(struct consumer *consumer, const struct pass_arguments *arguments,
                                 bool is_first, bool is_last)
{
    float dots[MAX_STEP / 2], dp[MAX_STEP / 2];
    uint32_t weights[MAX_STEP / 4], ds[MAX_STEP / 4];

    ring_wait(&consumer->a);
    turn_wait(consumer->index);
    mma_abt_start(dots, consumer->index, &consumer->resident, &consumer->a);
    ring_wait(&consumer->b);
    if (COMPUTES_DX)
        mma_abt_start(dp, consumer->index, &consumer->resident, &consumer->b);
    turn_pass(consumer->index);
    if (consumer_is_biased(consumer))
        ring_wait(&consumer->bias);
    bool ordinary = consumer_has_ordinary_offsets(consumer);

    wgmma_wait(COMPUTES_DX);
    wgmma_pin(dots, STEP);
    consumer_weights(consumer, arguments, ordinary, dots, weights);
    if (consumer_is_biased(consumer))
        ring_release(&consumer->bias);
    if (COMPUTES_DV && has_dropout(&arguments->job))
        keep_apply_packed(&consumer->keep, weights);
    if (COMPUTES_DV)
        mma_ab_start(consumer->dv, DIM_V, weights, ring_tile(&consumer->b), !is_first);
    else
        wgmma_pin(dots, STEP);

    if (COMPUTES_DX) {
        wgmma_wait(COMPUTES_DV);
        wgmma_pin(dp, STEP);
    }
    if (is_last)
        ring_release(&consumer->resident);
    if (!COMPUTES_DV)
        ring_release(&consumer->b);
    if (COMPUTES_DX) {
        if (has_dropout(&arguments->job))
            keep_apply(&consumer->keep, dp);
        UNROLL
        for (int i = 0; i < STEP / 2; i++)
            dp[i] = dots[i] * (dp[i] - consumer_stats(consumer, i).delta);
        fragment_pack(ds, dp, STEP);
        mma_ab_start(consumer->dx, DIM, ds, ring_tile(&consumer->a), !is_first);
    } else {
        ring_release(&consumer->a);
    }

    /* The fewest registers are in use beside the last product. */
    consumer->cursor.first += STEP;
    if (cursor_continue(&consumer->cursor, consumer->index))
        consumer_prepare(consumer, arguments, is_last);

    wgmma_wait(0);
    if (COMPUTES_DX)
        ring_release(&consumer->a);
    if (COMPUTES_DV)
        ring_release(&consumer->b);
}

KERNEL_INLINE void consumer_store(struct consumer *consumer, const struct job *job)
{
    const SHARED struct destination *to = destination_at(consumer->stored++);
    float kept = GENERAL ? dropout_factor(job) : 1, scale = job->scale * kept;

    if (COMPUTES_DV) {
        wgmma_pin(consumer->dv, DIM_V);
        result_store(to, &to->values, 0, (int32_t)job->dim_v, consumer->dv, DIM_V, (float[]){kept, kept});
    }
    if (COMPUTES_DX) {
        wgmma_pin(consumer->dx, DIM);
        result_store(to, &to->dx, 0, (int32_t)job->dim, consumer->dx, DIM, (float[]){scale, scale});
    }
}

KERNEL_INLINE void consumer_run_work_tile(struct consumer *consumer, const struct pass_arguments *arguments)
{
    ring_wait(&consumer->resident);
    wgmma_discard(consumer->dx, COMPUTES_DX ? DIM : 0);
    wgmma_discard(consumer->dv, COMPUTES_DV ? DIM_V : 0);

    NO_UNROLL
    for (bool is_first = true, is_last = false; !is_last; is_first = false) {
        is_last = cursor_is_at_last_step(&consumer->cursor);
        consumer_step(consumer, arguments, is_first, is_last);
    }
    consumer_store(consumer, &arguments->job);
}

KERNEL_INLINE void consumer_run(const struct pass_arguments *arguments, int index)
{
    struct consumer consumer = {
        .index = index,
        .resident.name = RING_RESIDENT,
        .a.name = RING_STREAM,
        .b.name = RING_STREAM + 1,
        .bias.name = RING_BIAS,
    };

    if (!cursor_open(&consumer.cursor, index))
        return;
    consumer_prepare(&consumer, arguments, true);
    do
        consumer_run_work_tile(&consumer, arguments);
    while (consumer.cursor.first != consumer.cursor.end);
}
