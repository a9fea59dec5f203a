/* A block tile is one block's share of a job: the rows that it holds, and the range of those that stream past
 * them, which are the columns of its tiles. It lies in shared memory, so that all threads have one span. */
#pragma once

#include "kernels/dropout.h"
#include "kernels/gpu/attention/variant.h"
#include "kernels/span.h"

struct block_tile {
    struct span span;
    uint32_t number; /* in its job; the splits of a block tile have the same */
    uint32_t split;
    uint32_t head_block;
    int32_t first_dim; /* of the dim chunk */
    int32_t kv_head;
    struct range heads;   /* resident; with keys resident, those of the group that stream */
    struct range indexes; /* the queries or keys resident, in their sequence */
    struct range columns;
};

/* What the options need of each row that a wave holds. It is worked out once, and takes no registers. */
struct row_table {
    uint64_t mask[WAVE_ROWS], bias[WAVE_ROWS]; /* the addresses of column 0 */
    struct philox_key dropout[WAVE_ROWS] __attribute__((aligned(8)));
};

/* The start of every attention kernel's shared memory. */
struct header {
    struct attention_entry entry[SCALAR_LOADS ? 0 : 1];
    struct block_tile block_tile;
    struct row_table row_tables[!GENERAL ? 0 : PASS == PASS_DECODE ? 1 : PAIRED ? WAVES / 2 : WAVES];
    u32x4 in_lds[LDS_DEPTHS][ROW_TILES][FRAG_CHUNKS][WAVES * FRAG_LANES];
    float query_units[QUANTIZED ? WAVES : 0][WAVE_ROWS];
};

/* What every step of a kernel may consult. */
struct block {
    SHARED struct header *header;
    const struct attention_entry *entry;
    const struct job *job;
    const struct block_tile *block_tile;
    uint32_t number; /* in its job */
    uint32_t wave;
};

/* A resident row. Those past the end of a block tile repeat a real one, so that they compute nothing
 * abnormal. */
struct row {
    int32_t index, head;
    bool real;
};

KERNEL_INLINE const struct attention_entry *entry_fetch(SHARED struct header *header,
                                                        const CONSTANT struct attention_entry *entry)
{
    if (SCALAR_LOADS)
        return (const struct attention_entry *)entry;

    FOR_EACH (round, (int)DIV_UP(sizeof(*entry) / CHUNK_BYTES, THREADS)) {
        uint32_t i = round * THREADS + thread_index();

        if (i < sizeof(*entry) / CHUNK_BYTES)
            ((SHARED u32x4 *)header->entry)[i] = ((const CONSTANT u32x4 *)entry)[i];
    }
    shared_barrier();
    return (const struct attention_entry *)header->entry;
}

/* Finds this block's job. `in_place` is where the kernel's arguments lie. */
KERNEL_INLINE struct block block_open(SHARED struct header *header,
                                      const struct attention_arguments *arguments,
                                      const CONSTANT struct attention_arguments *in_place)
{
    const CONSTANT struct attention_entry *entry = &in_place->lone;
    uint32_t number = arguments->first_block + block_index(), first = 0;

    if (!BACKWARD && arguments->count > 1) {
        uint32_t index = 0;

        FOR_EACH (i, ATTENTION_BATCH - 1) {
            bool past = number >= arguments->ends[i];

            index += past;
            first = past ? arguments->ends[i] : first;
        }
        entry = (const CONSTANT struct attention_entry *)(uintptr_t)arguments->table + index;
    }

    struct block block = {.header = header,
                          .entry = entry_fetch(header, entry),
                          .number = number - first,
                          .wave = wave_index()};
    block.job = &block.entry->job;
    block.block_tile = (const struct block_tile *)&header->block_tile;
    return block;
}

KERNEL_INLINE bool job_has_mask_table(const struct job *job)
{
    return GENERAL && (job->features & FEATURES_MASK_TABLE);
}

/* Equal shares of whole steps. */
KERNEL_INLINE struct range range_share(struct range range, uint32_t share, uint32_t shares)
{
    uint32_t steps = DIV_UP((uint32_t)(range.end - range.begin), STEP);
    int32_t length = (int32_t)DIV_UP(steps, shares) * STEP, begin = range.begin + (int32_t)share * length;

    return (struct range){begin, MIN(begin + length, range.end)};
}

/* The columns that any of the block tile's rows sees. With a mask table they start on a whole step, so that
 * no step lies across two of its tiles. */
KERNEL_INLINE struct range block_tile_visible(const struct job *job, const struct block_tile *block_tile)
{
    struct range seen = KEYS_RESIDENT ? span_queries_seeing(&block_tile->span, block_tile->indexes)
                                      : span_keys_seen(&block_tile->span, block_tile->indexes);

    if (block_tile->indexes.end <= block_tile->indexes.begin || seen.end <= seen.begin)
        return (struct range){0, 0};
    return (struct range){seen.begin & (job_has_mask_table(job) ? -STEP : -TILE), seen.end};
}

KERNEL_INLINE struct block_tile block_tile_of(const struct job *job, const struct block_grid *grid,
                                              uint32_t number)
{
    struct block_tile block_tile;

    block_tile.split = BACKWARD ? 0 : digit_take(&number, grid->splits);
    block_tile.number = number;
    block_tile.first_dim = !CHUNKED ? 0 : (int32_t)digit_take(&number, grid->dim_chunks) * DIM_CHUNK;
    block_tile.head_block = digit_take(&number, grid->head_blocks);
    uint32_t unit = digit_take(&number, grid->section_units);
    uint32_t row_block = digit_take(&number, grid->row_blocks);
    unit += number * grid->section_units;
    block_tile.kv_head = (int32_t)digit_take(&unit, (uint32_t)job->kv_heads);
    block_tile.span = span_of(job, (int32_t)unit);

    int32_t group = (int32_t)((uint32_t)job->heads / (uint32_t)job->kv_heads);
    block_tile.heads =
        (struct range){block_tile.kv_head * group + (int32_t)(block_tile.head_block * grid->heads),
                       (block_tile.kv_head + 1) * group};
    if (KEYS_RESIDENT)
        block_tile.heads.end = MIN(block_tile.heads.end, block_tile.heads.begin + (int32_t)grid->heads);
    block_tile.indexes.begin =
        (int32_t)((KEYS_RESIDENT ? row_block : grid->row_blocks - 1 - row_block) * grid->indexes);
    block_tile.indexes.end = MIN(block_tile.indexes.begin + (int32_t)grid->indexes,
                                 KEYS_RESIDENT ? block_tile.span.keys : block_tile.span.queries);
    block_tile.columns = block_tile_visible(job, &block_tile);
    if (!BACKWARD && grid->splits > 1 && !job_has_mask_table(job))
        block_tile.columns = range_share(block_tile.columns, block_tile.split, grid->splits);
    return block_tile;
}

KERNEL_INLINE void block_tile_open(const struct block *block)
{
    if (thread_index() == 0)
        block->header->block_tile = block_tile_of(block->job, &block->entry->grid, block->number);
    shared_barrier();
}

KERNEL_INLINE int32_t uniform(int32_t value)
{
    return (int32_t)wave_uniform((uint32_t)value);
}

KERNEL_INLINE struct range range_uniform(struct range range)
{
    return (struct range){uniform(range.begin), uniform(range.end)};
}

KERNEL_INLINE bool block_tile_is_empty(const struct block_tile *block_tile)
{
    return uniform(block_tile->indexes.end <= block_tile->indexes.begin);
}

/* The first of the block tile's rows that this wave holds. */
KERNEL_INLINE uint32_t wave_first_row(const struct block *block)
{
    return block->wave % (BLOCK_ROWS / WAVE_ROWS) * WAVE_ROWS;
}

/* Which share of the dims this wave takes. */
KERNEL_INLINE uint32_t wave_dim_share(const struct block *block)
{
    return block->wave / SHARE_WAVES % DIM_WAVES;
}

/* The first dim of this wave's accumulators. */
KERNEL_INLINE int32_t wave_first_dim(const struct block *block)
{
    return (CHUNKED ? block->block_tile->first_dim : 0) + (int32_t)wave_dim_share(block) * ACC_TILES * TILE;
}

/* Which share of a step this wave takes, in decode. */
KERNEL_INLINE uint32_t wave_column_share(const struct block *block)
{
    return DIM_WAVES > 1 ? block->wave % COLUMN_WAVES : block->wave;
}

/* The first of a step's columns that this wave takes. */
KERNEL_INLINE uint32_t wave_first_column(const struct block *block)
{
    return PASS == PASS_DECODE ? wave_column_share(block) * WAVE_COLUMNS : 0;
}

/* The column of an element, given the first of the wave's step. */
KERNEL_INLINE int32_t score_column(int32_t first, int column_tile, int e)
{
    return first + (int32_t)lane_column() + column_tile * TILE + element_column(e);
}

/* Row `number` of the block tile. The head of a key is its KV head. */
KERNEL_INLINE struct row block_tile_row(const struct block *block, uint32_t number)
{
    const struct block_tile *block_tile = block->block_tile;
    const struct block_grid *grid = &block->entry->grid;
    uint32_t offset = KEYS_RESIDENT ? number : number * grid->heads_inverse >> 16;
    int32_t index = block_tile->indexes.begin + (int32_t)offset;
    int32_t head = block_tile->heads.begin + (int32_t)(number - offset * grid->heads);

    return (struct row){
        .index = MIN(index, block_tile->indexes.end - 1),
        .head = KEYS_RESIDENT ? block_tile->kv_head : MIN(head, block_tile->heads.end - 1),
        .real = index < block_tile->indexes.end && (KEYS_RESIDENT || head < block_tile->heads.end),
    };
}

/* Row `r` of those that this lane has in one of its wave's tiles. */
KERNEL_INLINE struct row resident_row(const struct block *block, int row_tile, int r)
{
    return block_tile_row(block, wave_first_row(block) + row_tile * TILE + lane_row(r));
}

KERNEL_INLINE SHARED struct row_table *wave_row_table(const struct block *block)
{
    return &block->header->row_tables[PASS == PASS_DECODE ? 0 : block->wave];
}

/* Where a resident row meets a column. `head` is that of the queries, if they stream. */
KERNEL_INLINE struct mask_place score_place(const struct block *block, int32_t head, struct row row,
                                            int32_t column)
{
    const int32_t sequence = block->block_tile->span.index;

    return KEYS_RESIDENT ? (struct mask_place){sequence, head, column, row.index}
                         : (struct mask_place){sequence, row.head, row.index, column};
}

/* In elements, of a view whose rows are the kind that the block tile holds. Paged keys are never resident. */
KERNEL_INLINE int64_t row_place(const struct block *block, const struct view *view, struct row row)
{
    const struct span *span = &block->block_tile->span;

    return view_index(view, span->index, row.head,
                      (KEYS_RESIDENT ? span->k_first : span->q_first) + row.index, 0);
}

KERNEL_INLINE uint64_t row_address(const struct block *block, const struct view *view, struct row row)
{
    return view->address + (uint64_t)row_place(block, view, row) * (view->type == TYPE_FP32 ? 4 : 2);
}

/* The columns that a row's window shows it. */
KERNEL_INLINE struct range row_visible(const struct block_tile *block_tile, struct row row)
{
    struct range own = {row.index, row.index + 1};

    return KEYS_RESIDENT ? span_queries_seeing(&block_tile->span, own)
                         : span_keys_seen(&block_tile->span, own);
}

/* The columns that all of this wave's rows see. */
KERNEL_INLINE struct range wave_unmasked_columns(const struct block *block)
{
    struct row first = block_tile_row(block, wave_first_row(block)),
               last = block_tile_row(block, wave_first_row(block) + WAVE_ROWS - 1);

    return range_uniform((struct range){row_visible(block->block_tile, last).begin,
                                        row_visible(block->block_tile, first).end});
}

/* The end of the columns that any of this wave's rows sees. */
KERNEL_INLINE int32_t wave_columns_end(const struct block *block)
{
    struct row last = block_tile_row(block, wave_first_row(block) + WAVE_ROWS - 1);

    return uniform(row_visible(block->block_tile, last).end);
}
