/* The steps that a block takes along its columns, known a few ahead so that their loads can start early.
 *
 * With a mask table, they leave out the table's empty tiles. A wave looks up 32 tiles at a time, one in each
 * lane, and every wave of the block finds the same. The splits of a block tile then take its tiles in turn,
 * which gives each about as much to do whatever the mask's structure. */
#pragma once

#include "kernels/gpu/attention/block_tile.h"

enum {
    STEP_LEAD = MAX(SHAPE.lead, 2),
    STEP_FLAGS = TILE - 1,
    LOOKUP_TILES = 32,
};

_Static_assert(!GENERAL || MASK_TILE % STEP == 0, "a step lies within one tile of the mask table");
_Static_assert(MASK_VISIBLE * 2 - 1 <= STEP_FLAGS, "a step's flags fit the low bits of its first column");

/* A step or a tile is its first column, plus its enum mask_flag if there is a mask table. */
struct steps {
    int32_t ahead[STEP_LEAD + 1]; /* the present step and those after it */
    int32_t end;
    int32_t head;      /* of the queries, when they stream */
    int32_t lane_tile; /* that this lane looked up; it loses MASK_VISIBLE once it is taken */
};

/* ORs the flags of the tiles that the block tile's rows have at a column. */
KERNEL_INLINE uint32_t column_flags(const struct block *block, int32_t head, int32_t column)
{
    const struct mask_table *table = &block->entry->mask_table;
    const bool by_head = !KEYS_RESIDENT && (table->mask.head || table->bias.head || table->block_mask.head);
    const struct range indexes = range_uniform(block->block_tile->indexes),
                       heads = range_uniform(block->block_tile->heads);
    const int32_t end_head = MIN(heads.begin + (by_head ? (int32_t)block->entry->grid.heads : 1), heads.end);
    uint32_t flags = 0;

    NO_UNROLL for (struct row row = {.head = heads.begin}; row.head < end_head; row.head++)
        NO_UNROLL for (row.index = indexes.begin & -MASK_TILE; row.index < indexes.end;
                       row.index += MASK_TILE) flags |=
        mask_table_flags(table, block->job, score_place(block, head, row, column));
    return flags;
}

/* Columns from one of the block's tiles to the next. */
KERNEL_INLINE int32_t tile_pitch(const struct block *block)
{
    return MASK_TILE * (BACKWARD ? 1 : (int32_t)block->entry->grid.splits);
}

/* The next visible tile, or a step past the end. */
KERNEL_INLINE int32_t steps_take_tile(struct steps *steps, const struct block *block)
{
    uint32_t visible;

    while ((visible = (uint32_t)wave_ballot(steps->lane_tile & MASK_VISIBLE)) == 0) {
        int32_t column = (steps->lane_tile & ~STEP_FLAGS) + LOOKUP_TILES * tile_pitch(block);

        if (!wave_any(column < steps->end))
            return ROUND_UP(steps->end, MASK_TILE);
        uint32_t flags = column_flags(block, steps->head, MIN(column, steps->end - 1));
        steps->lane_tile = column + (column < steps->end ? (int32_t)flags : 0);
    }

    const uint32_t lane = (uint32_t)__builtin_ctz(visible);
    const int32_t tile = uniform((int32_t)wave_read((uint32_t)steps->lane_tile, lane));
    steps->lane_tile &= lane_index() == lane ? ~MASK_VISIBLE : -1;
    return tile;
}

/* Moves the farthest step past any empty tiles, and to column `least` at the earliest. Each turn of a loop
 * starts with this: at its end, the compiler would delay the second product until after these branches, and
 * spill its operands. */
KERNEL_INLINE void steps_look_ahead(struct steps *steps, const struct block *block, int32_t least)
{
    if (GENERAL && (steps->ahead[STEP_LEAD] & ((MASK_TILE - TILE) | MASK_VISIBLE)) == MASK_VISIBLE) {
        int32_t tile = steps_take_tile(steps, block);

        steps->ahead[STEP_LEAD] = MAX(tile & ~STEP_FLAGS, least) | (tile & STEP_FLAGS);
    }
}

KERNEL_INLINE void steps_advance(struct steps *steps)
{
    FOR_EACH (i, GENERAL ? STEP_LEAD : 0)
        steps->ahead[i] = steps->ahead[i + 1];
    steps->ahead[GENERAL ? STEP_LEAD : 0] += STEP;
}

KERNEL_INLINE struct steps steps_of(const struct block *block, int32_t head, struct range columns)
{
    struct steps steps = {.ahead = {columns.begin}, .end = columns.end, .head = head};

    if (!GENERAL)
        return steps;
    if (!uniform(job_has_mask_table(block->job))) {
        FOR_EACH (i, STEP_LEAD + 1)
            steps.ahead[i] = columns.begin + i * STEP;
        return steps;
    }

    /* As if the step before had ended a tile, and the tiles before had been taken. */
    steps.ahead[STEP_LEAD] = MASK_VISIBLE;
    steps.lane_tile = (columns.begin & -MASK_TILE) + MASK_TILE * (int32_t)block->block_tile->split +
                      ((int32_t)(lane_index() % LOOKUP_TILES) - LOOKUP_TILES) * tile_pitch(block);
    NO_UNROLL for (int i = 0; i < STEP_LEAD; i++)
    {
        steps_look_ahead(&steps, block, columns.begin);
        steps_advance(&steps);
    }
    return steps;
}

/* The first column of the step that is `count` ahead. */
KERNEL_INLINE int32_t steps_column(const struct steps *steps, uint32_t count)
{
    int32_t step = steps->ahead[0];

    if (!GENERAL)
        return step + (int32_t)count * STEP;
    FOR_EACH (i, STEP_LEAD)
        step = count == (uint32_t)i + 1 ? steps->ahead[i + 1] : step;
    return step & ~STEP_FLAGS;
}

KERNEL_INLINE bool steps_has(const struct steps *steps, int count, enum mask_flag flag)
{
    return GENERAL && (steps->ahead[count] & (int32_t)flag);
}

KERNEL_INLINE bool steps_remain(const struct steps *steps)
{
    return steps_column(steps, 0) < steps->end;
}

/* Differs from one step to the next, since tiles are left out whole. */
KERNEL_INLINE uint32_t steps_parity(const struct steps *steps)
{
    _Static_assert(!GENERAL || (!BACKWARD && DIM_WAVES == 1) || STEP < MASK_TILE,
                   "a tile is an even number of steps");
    return (uint32_t)steps_column(steps, 0) / STEP % 2;
}
