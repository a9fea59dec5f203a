/* The loop of the forward pass, which prefill and decode share. */
#pragma once

#include "kernels/gpu/attention/softmax.h"
#include "kernels/gpu/attention/stream.h"

/* Adds the block tile's keys to the softmax and the accumulators of this wave's queries. */
KERNEL_INLINE void attend_keys(const struct block *block, SHARED struct stream_memory *memory,
                               struct softmax *softmax, struct acc *acc)
{
    struct range keys = range_uniform(block->block_tile->columns);
    struct stream stream;
    struct resident q;

    if (keys.end <= keys.begin)
        return;
    stream_open(&stream, block, memory, block->block_tile->kv_head, keys);
    stream_load_queries(&stream, block, &q);
    struct scoring scoring = scoring_of(block, block->block_tile->heads.begin);
    stream_await_first();

    for (int32_t step = keys.begin; step < keys.end; step += STEP) {
        int32_t first = step + (int32_t)wave_first_column(block);
        struct scores scores;

        stream_mma_abt(&stream, block, &q, 0, &scores);
        stream_barrier(&stream, block);
        if (GENERAL)
            scores_scale(block, &scoring, &scores);
        scores_bias_and_hide(block, &scoring, first, &scores);
        softmax_step(softmax, &scores, acc);
        if (scoring_has(&scoring, OPTION_DROPOUT))
            weights_drop(block, &scoring, first, 0, &scores);
        stream_mma_ab(&stream, block, &scores, 1, acc);
        stream_advance(&stream);
    }
}
