/* The mask of dropout.h, applied to a wave's weights. The lanes share out a step's Philox blocks, so that
 * each is drawn once. In general they then exchange a bit for each key. On AMD, a lane usually draws in
 * place: for the weights that it holds. */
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

enum {
    DRAW_TILES = DIV_UP(DROPOUT_GROUP, TILE_RUN), /* in which a lane has a block's worth of weights */
    DRAWS_IN_PLACE = SHAPES.dropout_by_head && !KEYS_RESIDENT && !FALLBACK && COLUMN_TILES % DRAW_TILES == 0,
};

_Static_assert(!DRAWS_IN_PLACE || (LANE_ROWS == 1 && DRAW_TILES <= 2 && TILE_RUN == TILE_ELEMENTS &&
                                   TILE_RUN <= DROPOUT_GROUP),
               "a lane has a whole group of a tile's keys, or half of one");

/* The block tile must be of one head, its steps must start on whole groups, and positions must fit a word. */
KERNEL_INLINE bool dropout_is_in_place(const struct block *block)
{
    const struct span *span = &block->block_tile->span;

    return DRAWS_IN_PLACE && uniform(block->entry->grid.heads == 1 && span->k_start % DROPOUT_GROUP == 0 &&
                                     (uint64_t)(span->q_start | span->k_start) <= JOB_MAX_LENGTH);
}

/* philox(), unrolled so that the draws of a step share the first rounds' products. */
KERNEL_INLINE struct philox_block draws_of(struct philox_key key, uint32_t group, uint32_t query_position)
{
    struct philox_block draws = {{group, 0, query_position, 0}};

    FOR_EACH (round, PHILOX_ROUNDS)
        draws = philox_round(draws, &key);
    return draws;
}

/* Two lanes have half of a group in each of two tiles, and have each drawn for one tile. They swap halves. */
KERNEL_INLINE struct philox_block draws_exchange(struct philox_block draws, bool second)
{
    FOR_EACH (i, 2) {
        const uint32_t low = draws.word[i], high = draws.word[2 + i];
        const uint32_t other = wave_read(second ? low : high, lane_index() ^ ROW_LANES_APART);

        draws.word[i] = second ? other : low;
        draws.word[2 + i] = second ? high : other;
    }
    return draws;
}

/* Each lane draws for its own weights, and compares without gathering bits. */
KERNEL_INLINE void dropout_apply_in_place(const struct block *block, int32_t first, bool negate,
                                          struct scores *weights)
{
    const struct block_tile *block_tile = block->block_tile;
    const struct philox_key row_key = wave_row_table(block)->dropout[0];
    const struct philox_key key = {wave_uniform(row_key.low), wave_uniform(row_key.high)};
    const uint32_t own_tile = lane_column() / TILE_RUN % DRAW_TILES;
    const uint32_t group = (uint32_t)(block->job->k_start + first) / DROPOUT_GROUP +
                           (own_tile * TILE + lane_column()) / DROPOUT_GROUP;
    const uint32_t query = (uint32_t)(block_tile->span.q_start + block_tile->indexes.begin) +
                           wave_first_row(block) + lane_row(0);
    const uint16_t threshold = (uint16_t)block->job->dropout_threshold;

    FOR_EACH (t, ROW_TILES) {
        FOR_EACH (i, COLUMN_TILES / DRAW_TILES) {
            tile_t *tiles = &weights->tile[t][i * DRAW_TILES];
            struct philox_block draws =
                draws_of(key, group + i * DRAW_TILES * TILE / DROPOUT_GROUP, query + t * TILE);

            if (DRAW_TILES == 2)
                draws = draws_exchange(draws, own_tile);
            FOR_EACH (n, DROPOUT_GROUP) {
                const float weight = tiles[n / TILE_RUN][n % TILE_RUN];
                const bool keeps = (uint16_t)(draws.word[n / 2] >> n % 2 * 16) >= threshold;

                tiles[n / TILE_RUN][n % TILE_RUN] = keeps ? weight : negate ? -weight : 0;
            }
        }
    }
}

KERNEL_INLINE void dropout_apply_bits(const struct block *block, int32_t first, bool negate,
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
