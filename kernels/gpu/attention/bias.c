/* The gradient of the bias. A block owns a block tile's rows by one step's columns of it. Along each axis
 * that the bias broadcasts, the block goes through all the scores in order, so the sum is the same on every
 * run. */
#include "kernels/gpu/attention/pair.h"

struct memory {
    struct header header;
    union {
        struct pair_memory pair;
        float totals[BLOCK_ROWS][STEP + 1];
    };
};

_Static_assert(sizeof(struct memory) <= SHARED_BYTES, "shape.h must allow the kernel's shared memory");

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

    dbias_tile.keys = range_uniform(axis_take(&number, job->dbias.column, job->seq_k, STEP));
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
    struct range visible = block_tile_visible(&block_tile);
    block_tile.columns = (struct range){MAX(keys.begin, visible.begin & -STEP), MIN(keys.end, visible.end)};
    return block_tile;
}

KERNEL_INLINE void totals_add(const struct block *block, SHARED struct pair_memory *memory,
                              struct scores *totals)
{
    struct range keys = range_uniform(block->block_tile->columns);
    struct pair pair;

    if (keys.end <= keys.begin)
        return;
    pair_open(&pair, block, memory, block->block_tile->kv_head, keys);
    pair_load_resident(&pair, block, memory);
    stream_await_first();
    for (int32_t first = keys.begin; first < keys.end; first += STEP) {
        struct scores scores;

        pair_step(&pair, block, first, &scores);
        FOR_EACH_SCORE (t, c, e)
            totals->tile[t][c][e] += resident_row(block, t, element_row(e)).real ? scores.tile[t][c][e] : 0;
        stream_advance(&pair.stream);
    }
}

KERNEL_INLINE void totals_store(const struct job *job, const struct dbias_tile *dbias_tile,
                                const SHARED struct memory *memory)
{
    const struct view *dbias = &job->dbias;
    int32_t rows = dbias->row == 0 ? BLOCK_ROWS : 1, columns = dbias->column == 0 ? STEP : 1;

    for (int32_t i = (int32_t)thread_index(); i < BLOCK_ROWS * STEP; i += THREADS) {
        int32_t row = i / STEP, query = dbias_tile->queries.begin + row;
        int32_t column = i % STEP, key = dbias_tile->keys.begin + column;
        float sum = 0;

        if (row + rows > BLOCK_ROWS || column + columns > STEP || query >= dbias_tile->queries.end ||
            key >= dbias_tile->keys.end)
            continue;
        NO_UNROLL for (int32_t r = row; r < row + rows; r++)
            NO_UNROLL for (int32_t c = column; c < column + columns; c++) sum += memory->totals[r][c];
        view_store(dbias, view_index(dbias, dbias_tile->sequences.begin, dbias_tile->heads.begin, query, key),
                   sum / (1 << BWD_P_EXPONENT(TYPE)));
    }
}

KERNEL void attention(struct attention_arguments arguments)
{
    SHARED struct memory *memory = (SHARED struct memory *)gpu_shared;
    struct block block = block_open(&memory->header, &arguments, KERNEL_ARGUMENTS(attention));
    struct dbias_tile own = dbias_tile_of(block.job, block.number);
    struct scores totals = {0};

    for (int32_t sequence = own.sequences.begin; sequence < own.sequences.end; sequence++) {
        for (int32_t head = own.heads.begin; head < own.heads.end; head++) {
            for (int32_t query = own.queries.begin; query < own.queries.end; query += BLOCK_ROWS) {
                if (thread_index() == 0)
                    memory->header.block_tile = block_tile_at(block.job, sequence, head, query, own.keys);
                shared_barrier();
                totals_add(&block, &memory->pair, &totals);
                shared_barrier();
            }
        }
    }
    if (!wave_has_p(&block)) {
        FOR_EACH_SCORE (t, c, e)
            memory->totals[wave_first_row(&block) + t * TILE + lane_row(element_row(e))]
                          [score_column(0, c, e)] = totals.tile[t][c][e];
    }
    shared_barrier();
    totals_store(block.job, &own, memory);
}
