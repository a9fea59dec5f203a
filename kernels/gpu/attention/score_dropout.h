/* The mask of dropout.h, applied to a wave's weights. The lanes share out a step's Philox blocks, so that
 * each is drawn once, and then exchange the bits. */
#pragma once

#include "kernels/dropout.h"
#include "kernels/gpu/attention/score_mask.h"

/* Bit n is set if the query keeps key `first_key` + n, for `count` keys. The same call is made by `sharers`
 * lanes, which are `apart` lanes apart. */
KERNEL_INLINE uint32_t dropout_draw(const struct block *block, struct philox_key key, int32_t query,
                                    int32_t first_key, int count, int sharers, int apart)
{
    const struct span *span = &block->block_tile->span;
    const int64_t query_position = span->q_start + query, key_position = span->k_start + first_key;
    const uint32_t threshold = block->job->dropout_threshold,
                   skipped = wave_uniform((uint32_t)key_position % DROPOUT_GROUP);
    const int groups = count / DROPOUT_GROUP;
    uint32_t kept = 0;

    FOR_EACH (i, DIV_UP(groups, sharers)) {
        uint32_t group = (lane_index() / apart % sharers + i * sharers) % groups;

        kept |=
            dropout_keep_group(key, threshold, query_position, (key_position >> DROPOUT_GROUP_BITS) + group)
            << group * DROPOUT_GROUP;
    }
    for (int bit = apart; bit < apart * MIN(sharers, groups); bit *= 2)
        kept |= wave_read(kept, lane_index() ^ bit);
    if (UNLIKELY(skipped))
        kept =
            kept >> skipped |
            dropout_keep_group(key, threshold, query_position, (key_position >> DROPOUT_GROUP_BITS) + groups)
                << (count - skipped);
    return kept;
}

/* Replaces each dropped weight with its negative, or else with zero. */
KERNEL_INLINE void dropout_apply(const struct block *block, int32_t first, bool negate,
                                 struct scores *weights)
{
    const SHARED struct philox_key *keys = wave_row_table(block)->dropout;
    uint32_t kept[ROW_TILES][LANE_ROWS];

    if (KEYS_RESIDENT) {
        const int32_t first_key = block->block_tile->indexes.begin + (int32_t)wave_first_row(block);
        const uint32_t own =
            dropout_draw(block, keys[0], first + (int32_t)(lane_index() % WAVE_COLUMNS), first_key, WAVE_ROWS,
                         MAX(WAVE_LANES / WAVE_COLUMNS, 1), WAVE_COLUMNS);

        FOR_EACH_SCORE (t, c, e) {
            bool keeps =
                wave_read(own, (uint32_t)score_column(0, c, e)) & 1U << (t * TILE + lane_row(element_row(e)));

            weights->tile[t][c][e] = keeps ? weights->tile[t][c][e] : negate ? -weights->tile[t][c][e] : 0;
        }
        return;
    }
    FOR_EACH_ROW (t, r)
        kept[t][r] = dropout_draw(block, keys[t * TILE + lane_row(r)], resident_row(block, t, r).index, first,
                                  WAVE_COLUMNS, ROW_LANES, ROW_LANES_APART);
    FOR_EACH_SCORE (t, c, e)
        weights->tile[t][c][e] = row_bit(kept[t][element_row(e)], c, e) ? weights->tile[t][c][e]
                                 : negate                               ? -weights->tile[t][c][e]
                                                                        : 0;
}
