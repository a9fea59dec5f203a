/* The mask of dropout.h in the dropout classes, whose blocks hold one head and whose tiles start on whole
 * groups of keys. The 16-bit draws of a tile are then 32 Philox blocks:
 *
 *                  keys 0 to 7    keys 8 to 15
 *     query q      block q        block 16 + q
 *
 * Each lane stores one of them to shared memory before the step's barrier, and after it loads the draws of
 * its own scores. In between they take no registers. The waves of a pair draw half of the tiles each. */
#pragma once

#include "kernels/dropout.h"
#include "kernels/gpu/attention/stream.h"

enum {
    TILE_GROUPS = TILE / DROPOUT_GROUP,
    DRAWING_WAVES = PAIRED ? 2 : 1, /* for the same rows */
};

_Static_assert(!DROPOUT_CLASS ||
                   (WAVE_LANES == TILE * TILE_GROUPS && COLUMN_TILES % DRAWING_WAVES == 0 && DIM_WAVES == 1),
               "a lane draws one block of a tile, and the waves have equal shares");

/* One wave of a pair may be a step ahead of the other. */
struct draws_memory {
    u32x4 tile[!DROPOUT_CLASS ? 0
               : PAIRED       ? STREAM_PARITIES
                              : 1][BLOCK_ROWS / TILE][COLUMN_TILES][WAVE_LANES];
};

struct draws {
    SHARED struct draws_memory *memory;
    struct philox_key key;
    uint32_t threshold;   /* in the upper half */
    int64_t query, group; /* the counter of this lane's block, in the wave's first row tile at column 0 */
};

/* `head` is that of the queries. */
KERNEL_INLINE struct draws draws_of_head(const struct block *block, SHARED struct draws_memory *memory,
                                         int32_t head)
{
    if (!DROPOUT_CLASS)
        return (struct draws){0};

    const struct span *span = &block->block_tile->span;
    const struct philox_key key = dropout_key(block->job, span->index, head);
    const int32_t row = block->block_tile->indexes.begin + (int32_t)wave_first_row(block);
    return (struct draws){
        .memory = memory,
        .key = {wave_uniform(key.low), wave_uniform(key.high)},
        .threshold = wave_uniform(block->job->dropout_threshold << 16),
        .query = span->q_start + (KEYS_RESIDENT ? 0 : row) + lane_index() % TILE,
        .group = ((span->k_start + (KEYS_RESIDENT ? row : 0)) >> DROPOUT_GROUP_BITS) + lane_index() / TILE,
    };
}

KERNEL_INLINE SHARED u32x4 *draws_tile(const struct draws *draws, const struct block *block,
                                       const struct stream *stream, int row_tile, uint32_t column_tile)
{
    return draws->memory
        ->tile[PAIRED ? stream_parity(stream) : 0][wave_first_row(block) / TILE + row_tile][column_tile];
}

KERNEL_INLINE void draws_store(const struct draws *draws, const struct block *block,
                               const struct stream *stream)
{
    const uint32_t first_tile = (uint32_t)steps_column(&stream->steps, 0) / TILE;

    FOR_EACH (t, DROPOUT_CLASS ? ROW_TILES : 0) {
        FOR_EACH (i, COLUMN_TILES / DRAWING_WAVES) {
            const uint32_t c = i * DRAWING_WAVES + (PAIRED ? own_side(block) : 0);
            const uint32_t queries = (KEYS_RESIDENT ? first_tile + c : (uint32_t)t) * TILE;
            const uint32_t groups = (KEYS_RESIDENT ? (uint32_t)t : first_tile + c) * TILE_GROUPS;

            draws_tile(draws, block, stream, t, c)[lane_index()] = BIT_CAST(
                u32x4, philox(draws->key, (uint64_t)draws->group + groups, (uint64_t)draws->query + queries));
        }
    }
}

/* Zeroes the scores that are dropped. */
KERNEL_INLINE void draws_apply(const struct draws *draws, const struct block *block,
                               const struct stream *stream, struct scores *scores)
{
#ifdef TILE_LOADS_PAIRS
    if (!DROPOUT_CLASS)
        return;
    FOR_EACH_TILE (t, c) {
        const u32x4 pairs = tile_pairs_load(draws_tile(draws, block, stream, t, (uint32_t)c), KEYS_RESIDENT);

        FOR_EACH (e, TILE_ELEMENTS) {
            const bool keeps = pairs[e / 2] << (e % 2 ? 0 : 16) >= draws->threshold;

            scores->tile[t][c][e] = keeps ? scores->tile[t][c][e] : 0;
        }
    }
#else
    _Static_assert(!DROPOUT_CLASS, "a dropout class needs tile_pairs_load()");
    (void)draws, (void)block, (void)stream, (void)scores;
#endif
}
