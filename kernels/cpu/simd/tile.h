/* The tiles that must be computed: those parts of a block of rows and a block of keys that neither the window
 * nor a mask hides. */
#pragma once

#include "kernels/cpu/simd/cells.h"

/* A tile's keys start and end at multiples of this from their block's first. */
#define KEY_STEP VECTOR_VALUES

struct tile {
    struct range rows; /* within their block */
    struct range keys; /* within the sequence */
    int column;        /* the first key's place in its block */
    int width;         /* the number of keys, rounded up to KEY_STEP */
    uint32_t hides;    /* a bit for each cell, from the first key on, where a mask hides some score */
    bool biased;       /* by other values than 0 and -inf */
};

/* The tiles that some rows have yet to take from a block of keys. */
struct tiles {
    struct range rows, keys;
    int column;
    struct cells cells;
};

KERNEL_INLINE struct tiles tiles_of(const struct cpu_tiling *tiling, const struct span *span,
                                    const struct row_block *block, struct range rows, struct range keys)
{
    struct range seen = row_block_keys_seen(block, span, rows);
    int begin = MAX(seen.begin, keys.begin), end = MIN(seen.end, keys.end);
    int step = tiling->masked && KEY_STEP < CPU_CELL ? CPU_CELL : KEY_STEP;

    if (end <= begin)
        return (struct tiles){0};

    int column = (begin - keys.begin) & -step;
    struct tiles tiles = {rows, {keys.begin + column, end}, column, {.shows = (1U << BLOCK_CELLS) - 1}};
    if (tiling->masked)
        tiles.cells = cells_of(tiling, span, block, rows, tiles.keys);
    return tiles;
}

KERNEL_INLINE bool tiles_remain(const struct tiles *tiles)
{
    return tiles->cells.shows != 0;
}

/* A tile ends before two hidden cells in a row. The next can then start at a multiple of KEY_STEP. */
KERNEL_INLINE struct tile tiles_take(struct tiles *tiles)
{
    uint32_t shows = tiles->cells.shows, first = shows & -shows;
    uint32_t gaps = ~(shows | shows >> 1) & -first, run = shows & ((gaps & -gaps) - 1);
    struct range keys = cells_keys(run, tiles->keys);
    int skipped = (keys.begin - tiles->keys.begin) / KEY_STEP * KEY_STEP;

    _Static_assert(KEY_STEP <= 2 * CPU_CELL, "tiles must not overlap");
    keys.begin = tiles->keys.begin + skipped;
    tiles->cells.shows &= ~run;
    return (struct tile){
        .rows = tiles->rows,
        .keys = keys,
        .column = tiles->column + skipped,
        .width = ROUND_UP(range_length(keys), KEY_STEP),
        .hides =
            tiles->cells.hides >> skipped / CPU_CELL & ((1U << DIV_UP(range_length(keys), CPU_CELL)) - 1),
        .biased = tiles->cells.biased & run,
    };
}

/* What a whole block of rows sees. */
struct visible {
    struct range keys;  /* from the first to the last; under a mask they start at the start of a cell */
    bool hides, biased; /* whether any cell in the window does, or is */
};

static struct visible visible_to(const struct cpu_tiling *tiling, const struct span *span,
                                 const struct row_block *block)
{
    struct range rows = {0, block->count}, window = row_block_keys_seen(block, span, rows);
    struct visible visible = {0};

    if (!tiling->masked || range_length(window) == 0)
        return (struct visible){.keys = window};
    window.begin &= -CPU_CELL;
    for (int i = 0; i < DIV_UP(range_length(window), CPU_BLOCK_KEYS); i++) {
        struct range keys = range_block(window, CPU_BLOCK_KEYS, i);
        struct cells cells = cells_of(tiling, span, block, rows, keys);

        visible.hides |= cells.hides != 0;
        visible.biased |= cells.biased != 0;
        if (cells.shows) {
            keys = cells_keys(cells.shows, keys);
            visible.keys = (struct range){visible.keys.end > 0 ? visible.keys.begin : keys.begin, keys.end};
        }
    }
    return visible;
}

/* Takes off `keys` the next block of which these rows see anything. It is empty once there is none. */
static struct range visible_take_keys(const struct cpu_tiling *tiling, const struct span *span,
                                      const struct row_block *block, struct range *keys)
{
    for (;;) {
        struct range next = range_block(*keys, tiling->block_keys, 0);

        keys->begin = next.end;
        if (!tiling->masked || range_length(next) == 0)
            return next;

        uint32_t shows = cells_of(tiling, span, block, (struct range){0, block->count}, next).shows;
        if (shows)
            return cells_keys(shows, next);
    }
}
