/* What the mask, the bias and the block_mask together leave of some rows and keys, cell by cell. The first
 * two are read through their summaries, which summary.h makes. */
#pragma once

#include "kernels/cpu/simd/block.h"

/* A summary's byte. A flag may be set needlessly, which costs only time. */
enum {
    CELL_SHOWS = 1 << 0,  /* at least one score */
    CELL_HIDES = 1 << 1,  /* at least one; it need not be set beside CELL_BIASED */
    CELL_BIASED = 1 << 2, /* it has a bias other than 0 and -inf */
};

/* The cells along a block of keys. */
#define BLOCK_CELLS (CPU_BLOCK_KEYS / CPU_CELL)
typedef uint8_t cell_vec __attribute__((vector_size(BLOCK_CELLS)));

/* For each flag, a bit for each cell. */
struct cells {
    uint32_t shows, hides, biased;
};

KERNEL_INLINE cell_vec cell_vec_splat(uint8_t flags)
{
    return (cell_vec){0} + flags;
}

/* Under two masks at once. */
KERNEL_INLINE cell_vec cell_vec_intersect(cell_vec a, cell_vec b)
{
    return (cell_vec)((a & b & CELL_SHOWS) != 0) & (a | b);
}

/* The cells from the one that holds this score on. */
KERNEL_INLINE cell_vec summary_load(const struct cpu_tiling *tiling, enum cpu_summary_kind kind,
                                    int64_t batch, int32_t head, int32_t query, int32_t key)
{
    const struct cpu_summary *summary = &tiling->summaries[kind];
    cell_vec cells;

    if (summary->rows == 0)
        return cell_vec_splat(CELL_SHOWS | CELL_HIDES | (kind == SUMMARY_BIAS ? CELL_BIASED : 0));

    int64_t plane = MIN(batch, summary->batches - 1) * summary->heads + MIN(head, summary->heads - 1);
    int64_t row = plane * summary->rows + MIN(query / CPU_CELL, summary->rows - 1);
    const char *at = tiling->scratch + summary->offset + row * summary->columns;
    if (summary->columns == 1)
        return cell_vec_splat((uint8_t)*at);
    memcpy(&cells, at + key / CPU_CELL, sizeof(cells));
    return cells;
}

static cell_vec block_mask_load(const struct cpu_tiling *tiling, const struct span *span, struct row row,
                                struct range keys)
{
    const struct job *job = tiling->job;
    uint8_t flags[2 * BLOCK_CELLS] = {0};
    int32_t block_row = row.query / job->block_q, column = keys.begin / job->block_k;
    cell_vec cells;

    for (int32_t key = keys.begin; key < keys.end; key = ++column * job->block_k) {
        int32_t entry = span_block(job, span, row.head, block_row, column);

        cells = entry < BLOCK_PARTIAL
                    ? cell_vec_splat(entry == BLOCK_SHOWN ? CELL_SHOWS : CELL_HIDES)
                    : summary_load(tiling, SUMMARY_PARTIAL_BLOCKS, entry - BLOCK_PARTIAL, 0,
                                   row.query - block_row * job->block_q, key - column * job->block_k);
        memcpy(flags + (key - keys.begin) / CPU_CELL, &cells, sizeof(cells));
    }
    memcpy(&cells, flags, sizeof(cells));
    return cells;
}

KERNEL_INLINE cell_vec cells_of_row(const struct cpu_tiling *tiling, const struct span *span, struct row row,
                                    struct range keys)
{
    const struct job *job = tiling->job;
    cell_vec cells = view_is_present(&job->block_mask) ? block_mask_load(tiling, span, row, keys)
                                                       : cell_vec_splat(CELL_SHOWS);

    if (view_is_present(&job->mask))
        cells = cell_vec_intersect(
            cells, summary_load(tiling, SUMMARY_MASK, span->index, row.head, row.query, keys.begin));
    if (view_is_present(&job->bias))
        cells = cell_vec_intersect(
            cells, summary_load(tiling, SUMMARY_BIAS, span->index, row.head, row.query, keys.begin));
    return cells | (~cells & CELL_SHOWS) * CELL_HIDES;
}

/* `keys` are at most a block, from the start of a cell. Neither they nor the rows are empty. */
static struct cells cells_of(const struct cpu_tiling *tiling, const struct span *span,
                             const struct row_block *block, struct range rows, struct range keys)
{
    int32_t first = block->rows[rows.begin].query, last = block->rows[rows.end - 1].query;
    int32_t heads_end = tiling->mask_by_head ? block->heads.end : block->heads.begin + 1;
    cell_vec flags = {0};
    struct cells cells = {0};

    for (int32_t query = first - first % tiling->mask_rows; query <= last; query += tiling->mask_rows)
        for (int32_t head = block->heads.begin; head < heads_end; head++)
            flags |= cells_of_row(tiling, span, (struct row){query, head}, keys);
    for (int i = 0; i < DIV_UP(range_length(keys), CPU_CELL); i++) {
        cells.shows |= (uint32_t)((flags[i] & CELL_SHOWS) != 0) << i;
        cells.hides |= (uint32_t)((flags[i] & CELL_HIDES) != 0) << i;
        cells.biased |= (uint32_t)((flags[i] & CELL_BIASED) != 0) << i;
    }
    return cells;
}

/* From the first of these cells to the last, as far as `keys` go. There is at least one. */
KERNEL_INLINE struct range cells_keys(uint32_t cells, struct range keys)
{
    return (struct range){keys.begin + __builtin_ctz(cells) * CPU_CELL,
                          MIN(keys.begin + (32 - __builtin_clz(cells)) * CPU_CELL, keys.end)};
}
