/* The forward pass. A warpgroup's step is
 *
 *     S = Q K' for this tile, and O += P V for the tile before
 *     P from S
 *
 * and the steps run on from one work tile into the next, so that while one warpgroup does its arithmetic
 * another always has both products for the matrix units. */
#include "kernels/gpu/hopper/softmax.h"
#include "kernels/gpu/hopper/warpgroup.h"

struct consumer {
    int index;
    struct ring queries, keys, values;
    struct softmax softmax;
    float scores[MAX_STEP / 2];
    uint32_t weights[MAX_STEP / 4];
    float out[DIM / 2];
};

struct cursor {
    uint32_t number; /* of the work tile, among the block's */
    struct range unmasked;
    int32_t key, end;
};

KERNEL_INLINE void scores_scale(float *scores, const struct score_rules *rules)
{
    UNROLL
    for (int i = 0; i < STEP / 2; i++)
        scores[i] = score_scaled(rules, scores[i]);
}

KERNEL_INLINE void scores_apply_rules(float *scores, const struct job *job,
                                      const SHARED struct work_tile *work, int32_t key)
{
    struct span span = work->span;
    struct score_rules rules = score_rules_of(job, &span, work->head);
    float distance = fragment_first_distance(work, key);

    // NOLINTNEXTLINE(bugprone-branch-clone): each copy is compiled for its own case
    if (rules.softcap != 0)
        scores_scale(scores, &rules);
    else
        scores_scale(scores, &rules);
    if (!view_is_present(&job->alibi))
        return;
    UNROLL
    for (int i = 0; i < STEP / 2; i++)
        scores[i] = score_biased(&rules, scores[i], fragment_distance(distance, i), -0.0f);
}

KERNEL_INLINE void stats_store(const struct job *job, const SHARED struct work_tile *work, int half,
                               struct softmax_total total)
{
    int32_t sequence = work->span.index, row = work->row + fragment_row(half);

    if (row >= work->span.queries)
        return;
    row += work->span.q_first;
    if (view_is_present(&job->lse))
        *VIEW_AT(float, &job->lse, sequence, work->head, row, 0) =
            total.max + fast_log2(total.sum) * SCORE_LN2;
    if (view_is_present(&job->stats.max)) {
        *VIEW_AT(float, &job->stats.max, sequence, work->head, row, 0) = total.max;
        *VIEW_AT(float, &job->stats.sum, sequence, work->head, row, 0) = total.sum;
    }
}

KERNEL_INLINE void consumer_store(const struct consumer *consumer, const struct job *job,
                                  const SHARED struct work_tile *work)
{
    struct span span = work->span;
    float sink = score_rules_of(job, &span, work->head).sink;
    struct softmax_total upper = softmax_total(&consumer->softmax, 0, sink),
                         lower = softmax_total(&consumer->softmax, 1, sink);
    int half = (int)(thread_index() % QUAD_LANES);

    fragment_store(&job->out, job->dim_v, work, consumer->out, (float[]){upper.factor, lower.factor});
    if (half < 2)
        stats_store(job, work, half,
                    (struct softmax_total){half ? lower.max : upper.max, half ? lower.sum : upper.sum, 0});
}

/* Starts on the cursor's work tile, if the block has it. */
KERNEL_INLINE bool consumer_open(struct consumer *consumer, struct cursor *cursor)
{
    const SHARED struct work_tile *work = work_wait(cursor->number);

    cursor->key = (int32_t)wave_uniform(work->first);
    cursor->end = cursor->key + (int32_t)wave_uniform(work->tiles) * STEP;
    if (cursor->key == cursor->end)
        return false;
    cursor->unmasked = unmasked_range(consumer->index, work);
    ring_wait(&consumer->queries);
    return true;
}

KERNEL_INLINE void consumer_start_scores(struct consumer *consumer)
{
    ring_wait(&consumer->keys);
    turn_wait(consumer->index);
    mma_abt_start(consumer->scores, resident_tile(consumer->index, &consumer->queries, 0),
                  ring_tile(&consumer->keys));
}

KERNEL_INLINE void consumer_finish_scores(struct consumer *consumer, const struct cursor *cursor, int pending)
{
    turn_pass(consumer->index);
    wgmma_wait(pending);
    wgmma_pin(consumer->scores, STEP);
    ring_release(&consumer->keys);
    if (cursor->key + STEP == cursor->end)
        ring_release(&consumer->queries);
}

KERNEL_INLINE void consumer_start_out(struct consumer *consumer, bool is_first)
{
    ring_wait(&consumer->values);
    mma_ab_start(consumer->out, consumer->weights, ring_tile(&consumer->values), !is_first);
}

KERNEL_INLINE void consumer_finish_out(struct consumer *consumer)
{
    wgmma_wait(0);
    wgmma_pin(consumer->out, DIM);
    ring_release(&consumer->values);
}

KERNEL_INLINE void consumer_weights(struct consumer *consumer, const struct pass_arguments *arguments,
                                    const struct cursor *cursor, bool is_first)
{
    if (UNLIKELY(!arguments->plain))
        scores_apply_rules(consumer->scores, &arguments->job, work_at(cursor->number), cursor->key);
    if (UNLIKELY(!tile_is_within(cursor->unmasked, cursor->key)))
        fragment_mask(consumer->scores, work_at(cursor->number), cursor->key, -INFINITE);
    softmax_step(&consumer->softmax, is_first, consumer->scores, consumer->weights, consumer->out);
    wgmma_pin(consumer->out, DIM);
}

/* Both products of a step. `is_first` is of the tile before. */
KERNEL_INLINE void consumer_multiply(struct consumer *consumer, const struct cursor *cursor, bool is_first)
{
    consumer_start_scores(consumer);
    consumer_start_out(consumer, is_first);
    consumer_finish_scores(consumer, cursor, 1);
    consumer_finish_out(consumer);
}

/* Takes the tiles ahead that need no rules and no mask. They have a loop of their own because jumping over
 * the code for those costs a tenth of the speed. */
KERNEL_INLINE void consumer_run_unmasked(struct consumer *consumer, struct cursor *cursor, bool *is_first)
{
    int32_t last = MIN(cursor->unmasked.end, cursor->end) - STEP;

    NO_UNROLL
    for (; cursor->key <= last; cursor->key += STEP, *is_first = false) {
        consumer_multiply(consumer, cursor, *is_first);
        softmax_step(&consumer->softmax, false, consumer->scores, consumer->weights, consumer->out);
        wgmma_pin(consumer->out, DIM);
    }
}

KERNEL_INLINE void consumer_run(const struct pass_arguments *arguments, int index)
{
    struct consumer consumer = {
        .index = index,
        .queries.name = RING_RESIDENT,
        .keys.name = RING_STREAM,
        .values.name = RING_STREAM + 1,
        .softmax = softmax_empty(arguments),
    };
    struct cursor cursor = {0};
    bool is_first = true; /* the tile is its work tile's first */

    if (!consumer_open(&consumer, &cursor))
        return;
    consumer_start_scores(&consumer);
    consumer_finish_scores(&consumer, &cursor, 0);
    for (;;) {
        consumer_weights(&consumer, arguments, &cursor, is_first);
        cursor.key += STEP;
        if (arguments->plain && cursor.key >= cursor.unmasked.begin)
            consumer_run_unmasked(&consumer, &cursor, &is_first);

        bool is_last = cursor.key == cursor.end;
        cursor.number += is_last;
        if (UNLIKELY(is_last) && !consumer_open(&consumer, &cursor))
            break;
        consumer_multiply(&consumer, &cursor, is_first);
        if (UNLIKELY(is_last)) {
            consumer_store(&consumer, &arguments->job, work_at(cursor.number - 1));
            consumer.softmax = softmax_empty(arguments);
        }
        is_first = is_last;
    }
    consumer_start_out(&consumer, is_first);
    consumer_finish_out(&consumer);
    consumer_store(&consumer, &arguments->job, work_at(cursor.number - 1));
}
