/* The pass that makes the summaries. It reads a mask or a bias once, however many heads and sequences share
 * it. A unit is a row of cells. */
#pragma once

#include "kernels/cpu/simd/cells.h"

#define SUMMARY_STEP_KEYS 16384

typedef uint8_t bool_vec __attribute__((vector_size(sizeof(vec))));

struct summary_row {
    uint8_t *cells;
    struct line first;
    int64_t row_bytes;
    int rows;
    struct range keys; /* from the start of a cell */
};

/* The cells of a cache line of adjacent elements in each row. */
KERNEL_INLINE void summarise_bools(uint8_t *cells, const char *at, int64_t row_bytes, int rows)
{
    enum {
        VECTORS = CACHE_LINE / sizeof(bool_vec)
    };
    bool_vec shows[VECTORS] = {0}, hides[VECTORS] = {0};
    uint64_t words[2][CACHE_LINE / CPU_CELL][2];

    for (int row = 0; row < rows; row++, at += row_bytes) {
        UNROLLED
        for (int i = 0; i < VECTORS; i++) {
            bool_vec bools = (bool_vec)vec_load(at + i * sizeof(bool_vec));

            shows[i] |= bools;
            hides[i] |= (bool_vec)(bools == 0);
        }
    }
    memcpy(words[0], shows, sizeof(shows));
    memcpy(words[1], hides, sizeof(hides));
    for (int i = 0; i < CACHE_LINE / CPU_CELL; i++)
        cells[i] = (words[0][i][0] | words[0][i][1] ? CELL_SHOWS : 0) |
                   (words[1][i][0] | words[1][i][1] ? CELL_HIDES : 0);
}

/* Whether a cache line of adjacent elements in each row holds nothing but `word`. */
KERNEL_INLINE bool lines_are_all(const char *at, int64_t row_bytes, int rows, int32_t word)
{
    ivec differs = {0};

    for (int row = 0; row < rows; row++, at += row_bytes) {
        UNROLLED
        for (size_t i = 0; i < CACHE_LINE; i += sizeof(vec))
            differs |= (ivec)vec_load(at + i) ^ word;
    }
    return vec_reduce_or(differs) == 0;
}

/* Most of a bias that is a mask is all 0 or all -inf, which its bits show with no conversion. False if it is
 * not. */
KERNEL_INLINE bool summarise_uniform(uint8_t *cells, const char *at, int64_t row_bytes, int rows,
                                     uint32_t type)
{
    uint32_t word, hiding = type == TYPE_FP32 ? 0xFF800000 : type == TYPE_BF16 ? 0xFF80FF80 : 0xFC00FC00;

    memcpy(&word, at, sizeof(word));
    if ((word != 0 && word != hiding) || !lines_are_all(at, row_bytes, rows, (int32_t)word))
        return false;
    memset(cells, word ? CELL_HIDES : CELL_SHOWS, (size_t)(CACHE_LINE / CPU_CELL / type_size(type)));
    return true;
}

/* One cell of any type, at any stride. A bias that is not a mask mostly shows it in the first row. */
KERNEL_INLINE uint8_t summarise_cell(struct line line, int64_t row_bytes, int rows, int length)
{
    ivec shows = {0}, hides = {0}, biased = {0};

    for (int row = 0; row < rows; row++, line.at += row_bytes) {
        UNROLLED
        for (int i = 0; i < CPU_CELL; i += LANES) {
            vec x = line_load(line, i, length);
            ivec inside = vec_lanes() < length - i, hidden = x == (line.type == TYPE_BOOL ? 0 : -INFINITY);

            shows |= ~hidden & inside;
            hides |= hidden & inside;
            if (line.type != TYPE_BOOL)
                biased |= ~hidden & (x != 0);
        }
        if (row == 0 && vec_reduce_or(biased))
            break;
    }
    return (uint8_t)vec_reduce_or((shows & CELL_SHOWS) | (hides & CELL_HIDES) | (biased & CELL_BIASED));
}

/* Of adjacent elements. Returns the first key that it has left. */
KERNEL_INLINE int32_t summarise_whole_cells(const struct summary_row *row, struct range keys, uint32_t type)
{
    int step = CACHE_LINE / type_size(type);

    for (; keys.begin + step <= keys.end; keys.begin += step) {
        struct line line = line_after((struct line){row->first.at, 1, type}, keys.begin);
        uint8_t *cells = row->cells + keys.begin / CPU_CELL;

        if (type == TYPE_BOOL)
            summarise_bools(cells, line.at, row->row_bytes, row->rows);
        else if (!summarise_uniform(cells, line.at, row->row_bytes, row->rows, type))
            for (int i = 0; i < step; i += CPU_CELL)
                cells[i / CPU_CELL] =
                    summarise_cell(line_after(line, i), row->row_bytes, row->rows, CPU_CELL);
    }
    return keys.begin;
}

static void summary_step(void *state, int64_t step)
{
    const struct summary_row *row = state;
    struct range keys = range_block(row->keys, SUMMARY_STEP_KEYS, step);
    uint32_t type = row->first.type;

    if (row->first.stride == 1)
        keys.begin = type == TYPE_BOOL   ? summarise_whole_cells(row, keys, TYPE_BOOL)
                     : type == TYPE_FP32 ? summarise_whole_cells(row, keys, TYPE_FP32)
                     : type == TYPE_FP16 ? summarise_whole_cells(row, keys, TYPE_FP16)
                                         : summarise_whole_cells(row, keys, TYPE_BF16);
    for (int32_t key = keys.begin; key < keys.end; key += CPU_CELL)
        row->cells[key / CPU_CELL] = summarise_cell(line_after(row->first, key), row->row_bytes, row->rows,
                                                    MIN(keys.end - key, CPU_CELL));
}

/* What lies outside the window is not read, unless sequences that differ in length share it. */
static struct range summary_keys(const struct job *job, const struct cpu_summary *summary, int32_t batch,
                                 struct range queries)
{
    const struct view *source = summary->source;
    bool shared = summary->batches < job->count && job->features & (FEATURE_PACKED | FEATURE_CACHE);

    if (source == &job->partial_blocks || !source->column || shared)
        return (struct range){0, summary->keys};

    struct span span = span_of(job, batch);
    struct range keys = span_keys_seen(&span, source->row ? queries : (struct range){0, span.queries});
    return (struct range){keys.begin & -CPU_CELL, MIN(ROUND_UP(keys.end, CPU_CELL), summary->keys)};
}

static int64_t summary_begin(const struct cpu_tiling *tiling, void *state, int64_t unit)
{
    const struct cpu_summary *summary = tiling->summaries;
    struct summary_row *row = state;

    for (; unit >= cpu_summary_rows(summary); summary++)
        unit -= cpu_summary_rows(summary);
    row->cells = (uint8_t *)tiling->scratch + summary->offset + unit * summary->columns;
    memset(row->cells, CELL_HIDES, (size_t)summary->columns);

    struct range queries =
        range_block((struct range){0, summary->queries}, CPU_CELL, index_take(&unit, summary->rows));
    int64_t head = index_take(&unit, summary->heads);
    row->first = line_of(summary->source, unit, head, queries.begin);
    row->row_bytes = summary->source->row * type_size(summary->source->type);
    row->rows = range_length(queries);
    row->keys = summary_keys(tiling->job, summary, (int32_t)unit, queries);
    return DIV_UP(range_length(row->keys), SUMMARY_STEP_KEYS);
}
