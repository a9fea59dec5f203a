/* The gradient of the bias. A block owns a block tile's rows by DBIAS_COLUMNS columns of it. Along the axes
 * that the bias broadcasts, the block goes through its split of the scores in order, so the sum is the same
 * on every run. */
#include "kernels/gpu/attention/pair.h"

enum {
    OWNED_STEPS = DBIAS_COLUMNS / STEP
};

struct memory {
    struct header header;
    union {
        struct pair_memory pair;
        float totals[BLOCK_ROWS][DBIAS_COLUMNS + 1];
    };
};

_Static_assert(sizeof(struct memory) <= SHARED_BYTES, "shapes.h must allow the kernel's shared memory");

/* The scores whose gradients a block sums. */
struct dbias_tile {
    struct range sequences, heads, queries, keys;
};

/* All of an axis that is summed over, or else the piece that the next digit of a block's number names. */
KERNEL_INLINE struct range axis_take(uint32_t *number, int64_t stride, int64_t length, int32_t piece)
{
    if (stride == 0)
        return (struct range){0, (int32_t)length};
    int32_t begin = (int32_t)digit_take(number, DIV_UP((uint32_t)length, (uint32_t)piece)) * piece;
    return (struct range){begin, MIN(begin + piece, (int32_t)length)};
}

KERNEL_INLINE struct dbias_tile dbias_tile_of(const struct job *job, uint32_t number)
{
    struct dbias_tile dbias_tile;

    dbias_tile.keys = range_uniform(axis_take(&number, job->dbias.column, job->seq_k, DBIAS_COLUMNS));
    dbias_tile.queries = range_uniform(axis_take(&number, job->dbias.row, job->seq_q, BLOCK_ROWS));
    dbias_tile.heads = range_uniform(axis_take(&number, job->dbias.head, job->heads, 1));
    dbias_tile.sequences = range_uniform(axis_take(&number, job->dbias.batch, job->count, 1));
    return dbias_tile;
}

KERNEL_INLINE struct block_tile block_tile_at(const struct job *job, int32_t sequence, int32_t head,
                                              int32_t query, struct range keys)
{
    struct block_tile block_tile = {
        .span = span_of(job, sequence),
        .kv_head = head / (job->heads / job->kv_heads),
        .heads = {head, head + 1},
    };

    block_tile.indexes = (struct range){query, MIN(query + BLOCK_ROWS, block_tile.span.queries)};
    struct range visible = block_tile_visible(job, &block_tile);
    block_tile.columns = (struct range){MAX(keys.begin, visible.begin), MIN(keys.end, visible.end)};
    return block_tile;
}

KERNEL_INLINE void totals_add(const struct block *block, SHARED struct pair_memory *memory,
                              struct scores totals[OWNED_STEPS])
{
    struct range keys = range_uniform(block->block_tile->columns);
    bool real[ROW_TILES][LANE_ROWS];
    struct pair pair;

    if (keys.end <= keys.begin)
        return;
    pair_load_resident(&pair, block, memory);
    pair_open(&pair, block, memory, block->block_tile->kv_head, keys);
    FOR_EACH_ROW (t, r)
        real[t][r] = resident_row(block, t, r).real;
    stream_await_first();
    for (; steps_remain(&pair.stream.steps); stream_advance(&pair.stream)) {
        struct scores scores;

        pair_step(&pair, block, &scores);
        FOR_EACH (step, OWNED_STEPS) {
            if (!wave_has_ds(block) ||
                (uint32_t)steps_column(&pair.stream.steps, 0) / STEP % OWNED_STEPS != (uint32_t)step)
                continue;
            FOR_EACH_SCORE (t, c, e)
                totals[step].tile[t][c][e] += real[t][element_row(e)] ? scores.tile[t][c][e] : 0;
        }
    }
}

/* `first` is the element at which the split's dbias begins. */
KERNEL_INLINE void totals_store(const struct job *job, const struct dbias_tile *dbias_tile, uint64_t first,
                                const SHARED struct memory *memory)
{
    const struct view *dbias = &job->dbias;
    int32_t rows = dbias->row == 0 ? BLOCK_ROWS : 1, columns = dbias->column == 0 ? DBIAS_COLUMNS : 1;

    for (int32_t i = (int32_t)thread_index(); i < BLOCK_ROWS * DBIAS_COLUMNS; i += THREADS) {
        int32_t row = i / DBIAS_COLUMNS, query = dbias_tile->queries.begin + row;
        int32_t column = i % DBIAS_COLUMNS, key = dbias_tile->keys.begin + column;
        float sum = 0;

        if (row + rows > BLOCK_ROWS || column + columns > DBIAS_COLUMNS || query >= dbias_tile->queries.end ||
            key >= dbias_tile->keys.end)
            continue;
        NO_UNROLL for (int32_t r = row; r < row + rows; r++)
            NO_UNROLL for (int32_t c = column; c < column + columns; c++) sum += memory->totals[r][c];
        view_store(dbias,
                   (int64_t)first +
                       view_index(dbias, dbias_tile->sequences.begin, dbias_tile->heads.begin, query, key),
                   sum / (1 << BWD_P_EXPONENT(TYPE)));
    }
}

KERNEL void attention(struct attention_arguments arguments)
{
    SHARED struct memory *memory = (SHARED struct memory *)gpu_shared;
    struct block block = block_open(&memory->header, &arguments, KERNEL_ARGUMENTS(attention));
    uint32_t number = block.number;
    const uint32_t splits = wave_uniform(block.entry->grid.splits), split = digit_take(&number, splits);
    const struct dbias_tile own = dbias_tile_of(block.job, number);
    const uint32_t row_blocks = DIV_UP((uint32_t)(own.queries.end - own.queries.begin), BLOCK_ROWS);
    const uint32_t heads = (uint32_t)(own.heads.end - own.heads.begin);
    const uint32_t terms = row_blocks * heads * (uint32_t)(own.sequences.end - own.sequences.begin);
    struct scores totals[OWNED_STEPS] = {0};

    for (uint32_t term = split; term < terms; term += splits) {
        if (thread_index() == 0) {
            uint32_t rest = term;
            int32_t query = own.queries.begin + (int32_t)digit_take(&rest, row_blocks) * BLOCK_ROWS;
            int32_t head = own.heads.begin + (int32_t)digit_take(&rest, heads);

            memory->header.block_tile =
                block_tile_at(block.job, own.sequences.begin + (int32_t)rest, head, query, own.keys);
        }
        shared_barrier();
        totals_add(&block, &memory->pair, totals);
        shared_barrier();
    }
    if (wave_has_ds(&block)) {
        FOR_EACH (step, OWNED_STEPS)
            FOR_EACH_SCORE (t, c, e)
                memory->totals[wave_first_row(&block) + t * TILE + lane_row(element_row(e))]
                              [score_column(step * STEP, c, e)] = totals[step].tile[t][c][e];
    }
    shared_barrier();
    totals_store(block.job, &own, split * block.entry->dbias_elements, memory);
}
