/* The loop of the forward pass, which prefill and decode share. */
#pragma once

#include "kernels/gpu/attention/scales.h"
#include "kernels/gpu/attention/score_parts.h"
#include "kernels/gpu/attention/softmax.h"
#include "kernels/gpu/attention/step_draws.h"
#include "kernels/gpu/attention/stream.h"

struct attend_memory {
    struct stream_memory stream;
    struct score_parts parts[STREAM_PARITIES];
    struct draws_memory draws;
};

/* The step's barrier, across which waves that share out the dims add up their scores. */
KERNEL_INLINE void scores_complete(const struct block *block, SHARED struct attend_memory *memory,
                                   struct stream *stream, struct scores *scores)
{
    SHARED struct score_parts *parts = &memory->parts[stream_parity(stream)];

    score_parts_store(parts, block, scores);
    stream_barrier(stream, block);
    score_parts_add(parts, block, scores);
}

enum {
    STOPS_EARLY = SHAPES.stops_early && PASS == PASS_FORWARD && !FALLBACK
};

/* Steps that only other waves see. This one still fetches its rows of them. The scores are not used, so the
 * compiler leaves out their product. */
KERNEL_INLINE void stream_drain(struct stream *stream, const struct block *block, const struct resident *q)
{
    for (; steps_remain(&stream->steps); stream_advance(stream)) {
        struct scores unused;

        steps_look_ahead(&stream->steps, block, 0);
        stream_mma_abt(stream, block, q, 0, &unused);
        stream_barrier(stream, block);
    }
}

/* Where codes are converted for each product, a step is short of time, and one jump over all the options is
 * quicker than one over each. */
KERNEL_INLINE void scores_apply_options(const struct block *block, struct scoring *scoring,
                                        const struct steps *steps, struct scores *scores)
{
    const int32_t first = wave_step_column(block, steps, 0);
    const bool has_options = (scoring->features & (FEATURE_SOFTCAP | FEATURE_ALIBI | FEATURES_MASK_TABLE)) |
                             (first < scoring->unmasked.begin) |
                             (first + WAVE_COLUMNS > scoring->unmasked.end);

    if (QUANTIZED && STREAM_IS_ASYNC && !has_options) {
        FOR_EACH_TILE (t, c)
            scores->tile[t][c] *= scoring->scale;
    } else {
        scores_cap(block, scoring, scores);
        scores_finish(block, scoring, steps, scores);
    }
}

/* Adds the block tile's keys to the softmax and the accumulators of this wave's queries. */
KERNEL_INLINE void attend_keys(const struct block *block, SHARED struct attend_memory *memory,
                               struct softmax *softmax, struct acc *acc)
{
    struct steps steps = steps_of(block, 0, range_uniform(block->block_tile->columns));
    struct scoring scoring;
    struct stream stream;
    struct resident q;

    if (!steps_remain(&steps))
        return;
    stream_open(&stream, block, &memory->stream, block->block_tile->kv_head, &steps);
    if (!STREAM_FETCHES_QUERIES)
        stream_load_queries(&stream, block, &q);
    scoring_open(&scoring, block, &steps, true);
    const struct draws draws = draws_of_head(block, &memory->draws, block->block_tile->heads.begin);
    stream_await_first();
    if (STREAM_FETCHES_QUERIES)
        stream_load_queries(&stream, block, &q);

    const int32_t end = STOPS_EARLY ? MIN(wave_columns_end(block), steps.end) : steps.end;
    for (; steps_column(&stream.steps, 0) < end; stream_advance(&stream)) {
        struct scores scores;

        steps_look_ahead(&stream.steps, block, 0);
        scoring_await(&scoring);
        stream_mma_abt(&stream, block, &q, 0, &scores);
        if (QUANTIZED)
            scores_dequantize(block, stream_scales(&stream), &scores);
        draws_store(&draws, block, &stream);
        scores_complete(block, memory, &stream, &scores);
        scores_apply_options(block, &scoring, &stream.steps, &scores);
        softmax_step(softmax, &scores, acc);
        weights_drop(block, &scoring, wave_step_column(block, &stream.steps, 0), false, &scores);
        draws_apply(&draws, block, &stream, &scores);
        if (QUANTIZED)
            weights_dequantize(block, stream_scales(&stream), softmax, &scores, acc);
        stream_mma_ab(&stream, block, &scores, 1, acc);
    }
    if (STOPS_EARLY)
        stream_drain(&stream, block, &q);
    stream_complete(block, acc);
    if (QUANTIZED)
        acc_dequantize(softmax, acc);
}
