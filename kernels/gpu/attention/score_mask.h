/* The boolean mask and the block mask, applied to a wave's scores from the mask table's bits. */
#pragma once

#include "kernels/gpu/attention/block_tile.h"

struct mask_loader {
    uint32_t bits[ROW_TILES][LANE_ROWS]; /* of the 32 columns that the loaded step is among */
};

KERNEL_INLINE void mask_load(struct mask_loader *loader, const struct block *block, int32_t first)
{
    const uint64_t word =
        (uint32_t)first / MASK_TILE * mask_map_word_stride(&block->entry->mask_table.mask, KEYS_RESIDENT);
    const uint64_t index = scalar_pinned(2 * word + (uint32_t)first / 32 % 2);

    FOR_EACH_ROW (t, r)
        loader->bits[t][r] =
            ((const GLOBAL uint32_t *)(uintptr_t)wave_row_table(block)->mask[t * TILE + lane_row(r)])[index];
}

/* Whether an element's bit is set, in a word whose bit 0 is the wave's first column. */
KERNEL_INLINE bool row_bit(uint32_t bits, int column_tile, int e)
{
    return bits >> lane_column() & 1U << (column_tile * TILE + element_column(e));
}

KERNEL_INLINE void mask_apply(const struct mask_loader *loader, const struct block *block, int32_t head,
                              int32_t first, bool has_bits, bool has_block, struct scores *scores)
{
    uint32_t bits[ROW_TILES][LANE_ROWS];

    FOR_EACH_ROW (t, r)
        bits[t][r] = has_bits ? loader->bits[t][r] >> (uint32_t)first % 32 : UINT32_MAX;
    if (UNLIKELY(has_block)) {
        const struct row row = block_tile_row(block, wave_first_row(block) + lane_index() % WAVE_ROWS);
        const uint64_t word = mask_block_word(&block->entry->mask_table, block->job,
                                              score_place(block, head, row, first), KEYS_RESIDENT);

        FOR_EACH_ROW (t, r)
            bits[t][r] &= wave_read((uint32_t)(word >> (uint32_t)first % MASK_TILE), t * TILE + lane_row(r));
    }
    FOR_EACH_SCORE (t, c, e)
        scores->tile[t][c][e] = select_by_bit(bits[t][element_row(e)] >> lane_column(),
                                              c * TILE + element_column(e), scores->tile[t][c][e], -INFINITE);
}
