/* The forward pass. A consumer's step is
 *
 *     S = Q K' for this tile, and O += P V for the tile before
 *     P from S
 *
 * and the steps run on from one work tile into the next, so that while one consumer does its arithmetic
 * another always has both products for the matrix units. */
#include "kernels/gpu/hopper/keep.h"
#include "kernels/gpu/hopper/result.h"
#include "kernels/gpu/hopper/scores.h"
#include "kernels/gpu/hopper/softmax.h"
#include "kernels/gpu/hopper/visible.h"
#include "kernels/gpu/hopper/warpgroup.h"

#define EXCHANGE_BARRIER (1 + MAX_ROW_GROUPS) /* those below it are the turns' */

struct consumer {
    int index;
    struct ring queries, keys, values, bias;
    struct cursor cursor;
    uint32_t stored; /* work tiles */
    struct softmax softmax;
    struct visible visible;
    struct keep keep;
    float scores[MAX_STEP / 2];
    uint32_t weights[MAX_STEP / 4];
    float out[MAX_ACC];
};

KERNEL_INLINE void scores_apply_rules(float *scores, const struct job *job,
                                      const SHARED struct work_tile *work, int32_t key)
{
    struct span span = work->span;
    struct score_rules rules = score_rules_of(job, &span, work->head);

    // NOLINTNEXTLINE(bugprone-branch-clone): each copy is compiled for its own case
    if (rules.softcap != 0)
        scores_scale(scores, &rules);
    else
        scores_scale(scores, &rules);
    if (view_is_present(&job->alibi))
        scores_add_alibi(scores, &rules, work, key);
}

/* Two consumers each have the dots over half of the dim. Both end with the same sums, to the bit. */
KERNEL_INLINE void scores_add_halves(float *scores)
{
    const int threads = 2 * WARPGROUP_THREADS;
    SHARED f32x4 *exchange = (SHARED f32x4 *)(gpu_shared + LAYOUT.exchange);
    uint32_t own = thread_index() - WARPGROUP_THREADS;

    named_barrier_wait(EXCHANGE_BARRIER, threads);
    UNROLL
    for (int i = 0; i < STEP / 2; i += 4)
        exchange[i / 4 * threads + own] = (f32x4){scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
    named_barrier_wait(EXCHANGE_BARRIER, threads);
    UNROLL
    for (int i = 0; i < STEP / 2; i++)
        scores[i] += exchange[i / 4 * threads + (own ^ WARPGROUP_THREADS)][i % 4];
}

KERNEL_INLINE int consumer_first_column(const struct consumer *consumer)
{
    return consumer->index % DIM_SPLITS * OUT_COLUMNS;
}

KERNEL_INLINE void stats_store(const SHARED struct destination *to, int row, float max, float sum)
{
    if (to->lse.address)
        *(GLOBAL float *)rows_at(&to->lse, row) = max + fast_log2(sum) * SCORE_LN2;
    if (to->max.address) {
        *(GLOBAL float *)rows_at(&to->max, row) = max;
        *(GLOBAL float *)rows_at(&to->sum, row) = sum;
    }
}

KERNEL_INLINE void consumer_store(struct consumer *consumer, const struct job *job)
{
    const SHARED struct destination *to = destination_at(consumer->stored++);
    struct softmax_total upper = softmax_total(&consumer->softmax, 0, to->sink),
                         lower = softmax_total(&consumer->softmax, 1, to->sink);
    float kept = GENERAL ? dropout_factor(job) : 1;
    uint32_t thread = thread_index_here();
    int half = (int)(thread % QUAD_LANES), row = fragment_row(thread, half);

    result_store(to, &to->values, consumer_first_column(consumer), (int32_t)job->dim_v, consumer->out,
                 OUT_COLUMNS, (float[]){upper.factor * kept, lower.factor * kept});
    if (half < 2 && row < to->rows && consumer_first_column(consumer) == 0)
        stats_store(to, row, half ? lower.max : upper.max, half ? lower.sum : upper.sum);
}

KERNEL_INLINE void consumer_start_scores(struct consumer *consumer)
{
    ring_wait(&consumer->keys);
    turn_wait(consumer->index);
    mma_abt_start(consumer->scores, consumer->index, &consumer->queries, &consumer->keys);
}

/* While the products run, works out which scores are visible and which are kept. */
KERNEL_INLINE void consumer_finish_scores(struct consumer *consumer, const struct pass_arguments *arguments,
                                          bool may_hide, int pending)
{
    const struct cursor *cursor = &consumer->cursor;
    const SHARED struct segment *segment = segment_at(cursor->number);

    turn_pass(consumer->index);
    consumer->visible = (struct visible){0};
    consumer->keep = (struct keep){0};
    if (may_hide && cursor->flags & SEGMENT_HIDES_SOME)
        consumer->visible = visible_of(arguments, segment, cursor->flags, cursor->first);
    if (has_dropout(&arguments->job) && !(may_hide && cursor->flags & SEGMENT_HIDDEN))
        consumer->keep = keep_draw(arguments, segment, cursor->first);
    wgmma_wait(pending);
    wgmma_pin(consumer->scores, STEP);
    ring_release(&consumer->keys);
    if (cursor_is_at_last_step(cursor))
        ring_release(&consumer->queries);
    if (DIM_SPLITS > 1)
        scores_add_halves(consumer->scores);
}

KERNEL_INLINE void consumer_start_out(struct consumer *consumer, bool is_first)
{
    uint32_t tile = ring_tile(&consumer->values) + consumer_first_column(consumer) * STEP * 2;

    ring_wait(&consumer->values);
    mma_ab_start(consumer->out, OUT_COLUMNS, consumer->weights, tile, !is_first);
}

KERNEL_INLINE void consumer_finish_out(struct consumer *consumer)
{
    wgmma_wait(0);
    wgmma_pin(consumer->out, OUT_COLUMNS);
    ring_release(&consumer->values);
}

/* Both products of a step. `is_first` is of the tile before. */
KERNEL_INLINE void consumer_multiply(struct consumer *consumer, const struct pass_arguments *arguments,
                                     bool may_hide, bool is_first)
{
    consumer_start_scores(consumer);
    consumer_start_out(consumer, is_first);
    consumer_finish_scores(consumer, arguments, may_hide, 1);
    consumer_finish_out(consumer);
}

/* In a job with a bias the softmax takes natural logs, so a tile whose bias is zero is scaled too. */
KERNEL_INLINE void consumer_add_bias(struct consumer *consumer, const struct job *job, float factor)
{
    if (GENERAL && consumer->cursor.flags & SEGMENT_BIASED) {
        ring_wait(&consumer->bias);
        scores_add_bias(consumer->scores, &consumer->bias, factor);
        ring_release(&consumer->bias);
    } else if (has_bias(job)) {
        scores_scale(consumer->scores, &(struct score_rules){.scale = factor});
    }
}

KERNEL_INLINE void consumer_softmax(struct consumer *consumer, const struct job *job, bool is_first)
{
    softmax_step(&consumer->softmax, is_first, consumer->scores, consumer->weights, consumer->out);
    if (has_dropout(job))
        keep_apply_packed(&consumer->keep, consumer->weights);
}

/* Turns the dots of any step into weights. */
KERNEL_INLINE void consumer_weights(struct consumer *consumer, const struct pass_arguments *arguments,
                                    bool is_first)
{
    const struct cursor *cursor = &consumer->cursor;

    if (UNLIKELY(!arguments->plain))
        scores_apply_rules(consumer->scores, &arguments->job, &segment_at(cursor->number)->work,
                           cursor->first);
    consumer_add_bias(consumer, &arguments->job, arguments->plain ? arguments->job.scale : 1);
    if (UNLIKELY(cursor->flags & SEGMENT_HIDDEN)) {
        UNROLL
        for (int i = 0; i < STEP / 4; i++)
            consumer->weights[i] = 0;
    } else {
        if (cursor->flags & SEGMENT_HIDES_ANY)
            visible_apply(&consumer->visible, consumer->scores);
        consumer_softmax(consumer, &arguments->job, is_first);
    }
    wgmma_pin(consumer->out, OUT_COLUMNS);
}

/* Takes the rest of a segment that needs no rules and hides nothing. It has a loop of its own because jumping
 * over the code for those costs a tenth of the speed. */
KERNEL_INLINE void consumer_run_unmasked(struct consumer *consumer, const struct pass_arguments *arguments,
                                         bool *is_first)
{
    struct cursor *cursor = &consumer->cursor;

    NO_UNROLL
    for (; cursor->first != cursor->end; cursor->first += STEP, *is_first = false) {
        consumer_multiply(consumer, arguments, false, *is_first);
        consumer_add_bias(consumer, &arguments->job, arguments->job.scale);
        consumer_softmax(consumer, &arguments->job, false);
        wgmma_pin(consumer->out, OUT_COLUMNS);
    }
}

KERNEL_INLINE void consumer_run(const struct pass_arguments *arguments, int index)
{
    struct consumer consumer = {
        .index = index,
        .queries.name = RING_RESIDENT,
        .keys.name = RING_STREAM,
        .values.name = RING_STREAM + 1,
        .bias.name = RING_BIAS,
        .softmax = softmax_empty(arguments),
    };
    struct cursor *cursor = &consumer.cursor;
    bool is_first = true; /* the step is its work tile's first */

    if (!cursor_open(cursor, index))
        return;
    ring_wait(&consumer.queries);
    consumer_start_scores(&consumer);
    consumer_finish_scores(&consumer, arguments, true, 0);
    for (;;) {
        consumer_weights(&consumer, arguments, is_first);
        cursor->first += STEP;
        if (arguments->plain && !(cursor->flags & SEGMENT_HIDES_ANY))
            consumer_run_unmasked(&consumer, arguments, &is_first);

        bool is_last = cursor->first == cursor->end && cursor->flags & SEGMENT_LAST;
        if (!cursor_continue(cursor, index))
            break;
        if (cursor->flags & SEGMENT_FIRST)
            ring_wait(&consumer.queries);
        consumer_multiply(&consumer, arguments, true, is_first);
        if (UNLIKELY(is_last)) {
            consumer_store(&consumer, &arguments->job);
            consumer.softmax = softmax_empty(arguments);
        }
        is_first = is_last;
    }
    consumer_start_out(&consumer, is_first);
    consumer_finish_out(&consumer);
    consumer_store(&consumer, &arguments->job);
}
