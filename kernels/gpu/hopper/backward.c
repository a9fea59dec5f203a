/* The backward passes, which differ in the side that they resident and the sums that they keep (pass.h). With
 * X and Y the resident tensors and A and B the streamed ones, a warpgroup's step is
 *
 *     S = X A'   and   dP = Y B'
 *     P from S, while dP runs;           dV += P B
 *     dS = P (dP - delta), while dV runs;  dX += dS A
 *
 * Recomputing S and dP for each side costs two more products than a single pass would. In return dQ needs no
 * atomics, no fp32 copy in memory and no conversion, and the gradients are the same bits on every run. */
#include "kernels/gpu/hopper/fragment.h"
#include "kernels/gpu/hopper/rules.h"
#include "kernels/gpu/hopper/warpgroup.h"

#define COMPUTES_DV (PASS == HOPPER_DKDV || PASS == HOPPER_DV)
#define COMPUTES_DX (PASS != HOPPER_DV)

struct consumer {
    int index;
    struct ring resident, a, b;
    struct bwd_stats rows[2]; /* where the resident rows are the queries */
    bool rows_are_ordinary;
    float dx[DIM / 2], dv[DIM / 2];
};

struct cursor {
    const SHARED struct work_tile *work;
    struct range unmasked;
    int32_t first, head; /* of the streamed tile */
};

/* The statistics of the query that a register of the scores belongs to. */
KERNEL_INLINE struct bwd_stats consumer_bwd_stats(const struct consumer *consumer, int i)
{
    if (!pass_keeps_keys(PASS))
        return consumer->rows[fragment_half(i)];

    const SHARED f32x2 *fields =
        (SHARED f32x2 *)&ring_bwd_stats(&consumer->a)[fragment_first_column() + fragment_offset(i)];
    return (struct bwd_stats){fields[0][0], fields[0][1], fields[1][0], fields[1][1]};
}

KERNEL_INLINE void consumer_load_rows(struct consumer *consumer, const struct pass_arguments *arguments,
                                      const SHARED struct work_tile *work)
{
    bool extreme = false;

    UNROLL
    for (int half = 0; half < 2; half++) {
        int32_t row = work->span.q_first + MIN(work->row + fragment_row(half), work->span.queries - 1);
        f32x4 fields =
            *(GLOBAL f32x4 *)VIEW_AT(float, &arguments->bwd_stats, work->span.index, work->head, row, 0);

        consumer->rows[half] = (struct bwd_stats){fields[0], fields[1], fields[2], fields[3]};
        extreme |= score_abs(consumer->rows[half].offset) > OFFSET_LIMIT;
    }
    consumer->rows_are_ordinary = !wave_any(extreme);
}

/* Whether every query of the tile has an offset that can be used as it is. */
KERNEL_INLINE bool consumer_has_ordinary_offsets(const struct consumer *consumer)
{
    bool extreme = false;

    if (!pass_keeps_keys(PASS))
        return consumer->rows_are_ordinary;
    UNROLL
    for (int first = 0; first < STEP; first += WAVE_LANES)
        extreme |= score_abs(ring_bwd_stats(&consumer->a)[MIN(first + (int)lane_index(), STEP - 1)].offset) >
                   OFFSET_LIMIT;
    return !wave_any(extreme);
}

/* Both of these turn dots into P, packed in `weights`, and leave in their place what dP - delta is to be
 * multiplied by. */
KERNEL_INLINE void consumer_plain_weights(const struct consumer *consumer, const struct job *job,
                                          const struct cursor *cursor, float *dots, uint32_t *weights)
{
    float to_log2 = job->scale * SCORE_LOG2E;

    if (UNLIKELY(!tile_is_within(cursor->unmasked, cursor->first)))
        fragment_mask(dots, cursor->work, cursor->first, -INFINITE);
    UNROLL
    for (int i = 0; i < STEP / 2; i++)
        dots[i] = fast_exp2(__builtin_fmaf(dots[i], to_log2, -consumer_bwd_stats(consumer, i).offset));
    if (COMPUTES_DV)
        fragment_pack(weights, dots, STEP);
}

KERNEL_INLINE void consumer_weights_by_rules(const struct consumer *consumer, const struct score_rules *rules,
                                             const struct cursor *cursor, float *dots, uint32_t *weights)
{
    float distance = fragment_first_distance(cursor->work, cursor->first);
    uint64_t seen[2] = {fragment_seen(cursor->work, cursor->first, 0),
                        fragment_seen(cursor->work, cursor->first, 1)};

    UNROLL
    for (int pair = 0; pair < STEP / 4; pair++) {
        float p[2];

        UNROLL
        for (int i = 2 * pair; i < 2 * pair + 2; i++) {
            struct bwd_stats stats = consumer_bwd_stats(consumer, i);
            float scaled = score_scaled(rules, dots[i]);
            float score = score_biased(rules, scaled, fragment_distance(distance, i), -0.0f);
            float weight = fast_exp2(__builtin_fmaf(score - stats.max, SCORE_LOG2E, -stats.log2_sum));

            p[i % 2] = fragment_select(seen[fragment_half(i)], i, weight, 0);
            dots[i] = rules->softcap != 0 ? p[i % 2] * score_softcap_slope(rules, scaled) : p[i % 2];
        }
        weights[pair] = pair_pack(ELEMENT, p[0], p[1]);
    }
}

KERNEL_INLINE void consumer_weights(const struct consumer *consumer, const struct job *job,
                                    const struct cursor *cursor, bool plain, float *dots, uint32_t *weights)
{
    if (!UNLIKELY(!plain)) {
        consumer_plain_weights(consumer, job, cursor, dots, weights);
        return;
    }

    struct span span = cursor->work->span;
    struct score_rules rules =
        score_rules_of(job, &span, pass_keeps_keys(PASS) ? cursor->head : cursor->work->head);

    // NOLINTNEXTLINE(bugprone-branch-clone): each copy is compiled for its own case
    if (rules.softcap != 0)
        consumer_weights_by_rules(consumer, &rules, cursor, dots, weights);
    else
        consumer_weights_by_rules(consumer, &rules, cursor, dots, weights);
}

KERNEL_INLINE void consumer_step(struct consumer *consumer, const struct pass_arguments *arguments,
                                 const struct cursor *cursor, bool is_first, bool is_last)
{
    float dots[MAX_STEP / 2], dp[MAX_STEP / 2];
    uint32_t weights[MAX_STEP / 4], ds[MAX_STEP / 4];

    ring_wait(&consumer->a);
    turn_wait(consumer->index);
    mma_abt_start(dots, resident_tile(consumer->index, &consumer->resident, 0), ring_tile(&consumer->a));
    ring_wait(&consumer->b);
    if (COMPUTES_DX)
        mma_abt_start(dp, resident_tile(consumer->index, &consumer->resident, 1), ring_tile(&consumer->b));
    turn_pass(consumer->index);
    bool plain = arguments->plain & consumer_has_ordinary_offsets(consumer);

    wgmma_wait(COMPUTES_DX);
    wgmma_pin(dots, STEP);
    consumer_weights(consumer, &arguments->job, cursor, plain, dots, weights);
    if (COMPUTES_DV)
        mma_ab_start(consumer->dv, weights, ring_tile(&consumer->b), !is_first);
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
        UNROLL
        for (int i = 0; i < STEP / 2; i++)
            dp[i] = dots[i] * (dp[i] - consumer_bwd_stats(consumer, i).delta);
        fragment_pack(ds, dp, STEP);
        mma_ab_start(consumer->dx, ds, ring_tile(&consumer->a), !is_first);
    } else {
        ring_release(&consumer->a);
    }

    wgmma_wait(0);
    if (COMPUTES_DX)
        ring_release(&consumer->a);
    if (COMPUTES_DV)
        ring_release(&consumer->b);
}

KERNEL_INLINE void consumer_store(struct consumer *consumer, const struct job *job,
                                  const SHARED struct work_tile *work)
{
    if (COMPUTES_DV) {
        wgmma_pin(consumer->dv, DIM);
        fragment_store(&job->dv, job->dim_v, work, consumer->dv, (float[]){1, 1});
    }
    if (COMPUTES_DX) {
        wgmma_pin(consumer->dx, DIM);
        fragment_store(pass_keeps_keys(PASS) ? &job->dk : &job->dq, job->dim, work, consumer->dx,
                       (float[]){job->scale, job->scale});
    }
}

KERNEL_INLINE void consumer_run_work_tile(struct consumer *consumer, const struct pass_arguments *arguments,
                                          const SHARED struct work_tile *work, int32_t tiles)
{
    struct range heads = work_streamed_heads(&arguments->job, (int32_t)wave_uniform(work->head));
    struct cursor cursor = {work, unmasked_range(consumer->index, work), (int32_t)wave_uniform(work->first),
                            heads.begin};
    int32_t end = cursor.first + tiles * STEP;

    if (!pass_keeps_keys(PASS))
        consumer_load_rows(consumer, arguments, work);
    ring_wait(&consumer->resident);
    wgmma_discard(consumer->dx, COMPUTES_DX ? DIM : 0);
    wgmma_discard(consumer->dv, COMPUTES_DV ? DIM : 0);

    NO_UNROLL
    for (bool is_first = true, is_last = false; !is_last; is_first = false) {
        bool ends_tile = !pass_keeps_keys(PASS) || cursor.head + 1 == heads.end;

        is_last = ends_tile && cursor.first + STEP == end;
        consumer_step(consumer, arguments, &cursor, is_first, is_last);
        cursor.head = ends_tile ? heads.begin : cursor.head + 1;
        cursor.first += ends_tile ? STEP : 0;
    }
    consumer_store(consumer, &arguments->job, work);
}

KERNEL_INLINE void consumer_run(const struct pass_arguments *arguments, int index)
{
    struct consumer consumer = {
        .index = index, .resident.name = RING_RESIDENT, .a.name = RING_STREAM, .b.name = RING_STREAM + 1};

    for (uint32_t number = 0;; number++) {
        const SHARED struct work_tile *work = work_wait(number);
        int32_t tiles = (int32_t)wave_uniform(work->tiles);

        if (tiles == 0)
            return;
        consumer_run_work_tile(&consumer, arguments, work, tiles);
    }
}
