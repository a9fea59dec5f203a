/* A source is the rows of one tensor that stream past a block tile. Two tensors stream in every pass, and
 * each half of a block's waves, a side, fetches one of them:
 *
 *                          side 0    side 1
 *     queries resident     k         v
 *     keys resident        q         dout
 *
 * A source never leads outside its sequence: a row past the end is the last row again. That is finite
 * wherever it must be, and its weight is zero. */
#pragma once

#include "kernels/gpu/attention/block_tile.h"

enum {
    SIDE_THREADS = THREADS / 2,
    ROW_CHUNKS = LDS_DIM / CHUNK,
    ELEMENT_BYTES = QUANTIZED ? 1 : TYPE == TYPE_FP32 ? 4 : 2,
};

KERNEL_INLINE uint32_t own_side(const struct block *block)
{
    return block->wave / (WAVES / 2);
}

/* Whether a side's tensor is an operand of the first product, and of the second. */
KERNEL_INLINE bool side_in_mma_abt(uint32_t side)
{
    return BACKWARD || side == 0;
}

KERNEL_INLINE bool side_in_mma_ab(uint32_t side)
{
    return PASS == PASS_KEYS || (PASS != PASS_BIAS && side == !BACKWARD);
}

enum {
    ABT_SIDES = BACKWARD ? 2 : 1,
    AB_SIDES = PASS == PASS_KEYS ? 2 : PASS != PASS_BIAS,
};

KERNEL_INLINE int32_t side_dims(const struct job *job, uint32_t side)
{
    return (int32_t)(side == 0 ? job->dim : job->dim_v);
}

struct source {
    const struct view *view;
    int32_t head;
    int32_t even_end; /* the rows below this lie at origin + row * stride */
    uint64_t origin;
    int64_t stride;
    const GLOBAL float *bwd_stats; /* of row 0, when queries stream */
};

KERNEL_INLINE int32_t source_length(const struct block *block)
{
    return KEYS_RESIDENT ? block->block_tile->span.queries : block->block_tile->span.keys;
}

KERNEL_INLINE bool source_is_paged(const struct block *block)
{
    return !BACKWARD && view_is_present(&block->job->pages);
}

/* The source of this wave's side. */
KERNEL_INLINE struct source source_of(const struct block *block, int32_t head)
{
    const struct job *job = block->job;
    const struct span *span = &block->block_tile->span;
    const struct view *view =
        KEYS_RESIDENT ? (own_side(block) ? &job->dout : &job->q) : (own_side(block) ? &job->v : &job->k);
    int64_t first = view_index(view, span->index, head, KEYS_RESIDENT ? span->q_first : span->k_first, 0);

    return (struct source){
        .view = view,
        .head = head,
        .even_end = source_is_paged(block) ? 0 : uniform(source_length(block)),
        .origin = view->address + (uint64_t)first * ELEMENT_BYTES,
        .stride = view->row * ELEMENT_BYTES,
        .bwd_stats = KEYS_RESIDENT
                         ? bwd_stat_at(job, block->entry->workspace, span->index, head, span->q_first)
                         : NULL,
    };
}

/* Rows that lie evenly in memory. */
struct row_run {
    uint64_t address;
    int64_t stride;
    int32_t rows;
};

/* The run that starts at `row` and ends with its page or the sequence. */
KERNEL_INLINE struct row_run source_row_run(const struct block *block, const struct source *source,
                                            int32_t row)
{
    const struct span *span = &block->block_tile->span;
    const struct view *view = source->view;
    int32_t last = source_length(block) - 1, first = MIN(row, last), rows = last + 1 - first;
    struct key_place place = {span->index, (KEYS_RESIDENT ? span->q_first : span->k_first) + first};

    if (source_is_paged(block)) {
        place = span_key_place(block->job, span, first);
        rows = MIN(rows, block->job->page_size - place.row);
    }
    return (struct row_run){
        .address = view->address +
                   (uint64_t)view_index(view, place.batch, source->head, place.row, 0) * ELEMENT_BYTES,
        .stride = row < last ? source->stride : 0,
        .rows = row < last ? rows : INT32_MAX,
    };
}

/* The addresses of `count` rows, from `row` on. */
KERNEL_INLINE void source_locate(const struct block *block, const struct source *source, int32_t row,
                                 int count, uint64_t *addresses)
{
    struct row_run row_run = source_row_run(block, source, row);

    FOR_EACH (i, count) {
        if (i > 0 && row_run.rows == 0)
            row_run = source_row_run(block, source, row + i);
        addresses[i] = row_run.address;
        row_run.address += (uint64_t)row_run.stride;
        row_run.rows--;
    }
}

/* Those of an 8-bit cache, for each side's rows of one step; see scales.h. */
struct step_scales {
    float side[QUANTIZED ? 2 : 0][STEP] __attribute__((aligned(16)));
};

/* The statistics of one step's queries, as shared memory has them. */
struct step_bwd_stats {
    float field[KEYS_RESIDENT ? BWD_STAT_FIELDS : 0][STEP] __attribute__((aligned(16)));
};

_Static_assert(!KEYS_RESIDENT || BWD_STAT_FIELDS * STEP <= THREADS,
               "a thread fetches one number of a step's statistics");

KERNEL_INLINE bool thread_fetches_bwd_stat(void)
{
    return KEYS_RESIDENT && thread_index() < BWD_STAT_FIELDS * STEP;
}

KERNEL_INLINE const GLOBAL float *source_bwd_stat(const struct source *source, int32_t step_row)
{
    int32_t row = MIN(step_row + (int32_t)(thread_index() % STEP), source->even_end - 1);

    return source->bwd_stats + (int64_t)row * BWD_STAT_FIELDS + thread_index() / STEP;
}

KERNEL_INLINE SHARED float *step_bwd_stat(SHARED struct step_bwd_stats *bwd_stats)
{
    return (SHARED float *)bwd_stats->field + thread_index();
}

/* What this thread adds to the number that it fetched. */
KERNEL_INLINE float bwd_stat_excess(void)
{
    return thread_index() / STEP == BWD_STAT_SHIFT ? EXCESS_LOG2 : -0.0F;
}
