/* What the vector code offers the rest of the CPU device. simd/ is built once for each instruction set, and
 * each build exports one struct cpu_kernels.
 *
 * A job runs as a few passes, one after another. A pass is a number of units, which write disjoint memory and
 * so may run in any order on any threads. A unit is a number of short steps, and between two steps all of its
 * state is in one piece of memory, so it can be paused, and resumed by another thread. */
#pragma once

#include <stddef.h>

#include "base/macros.h"
#include "kernels/job.h"

enum cpu_pass_kind {
    PASS_SUMMARY,        /* unit: a row of cells of one summary */
    PASS_APPEND,         /* a block of the new rows */
    PASS_FORWARD,        /* a block of the rows that read one KV head, against one split of the keys */
    PASS_JOIN_SPLITS,    /* such a block of rows */
    PASS_QUERY_GRADIENT, /* such a block of rows */
    PASS_KEY_GRADIENT,   /* a block of one KV head's keys */
    PASS_HEAD_GRADIENT,  /* a KV head of one sequence: in place of the two above */
    PASS_BIAS_GRADIENT,  /* a block of dbias */
    PASS_SINK_GRADIENT,  /* a head */
    PASS_POISON,         /* a part, as in poison.h */
    PASS_MERGE,          /* a block of one head's queries */
    PASS_DROPOUT_MASK,   /* likewise */
    PASS_COPY,           /* a run of elements */
    PASS_KINDS,
};

/* Blocks are sized so that a unit's state stays in the level 2 cache. A row is one query of one head. */
#define CPU_MAX_DIM 576
#define CPU_BLOCK_ALIGN 32 /* blocks are multiples of this, and dims are rounded up to it */
#define CPU_BLOCK_ROWS 512
#define CPU_BLOCK_ROW_ELEMENTS (CPU_BLOCK_ROWS * 128)
#define CPU_BLOCK_KEYS 256
#define CPU_BLOCK_KEY_ELEMENTS (CPU_BLOCK_KEYS * 128)
#define CPU_TILE_ROWS 96        /* the most rows whose scores are held at once */
#define CPU_MASKED_TILE_ROWS 64 /* in its place under a mask, so that tiles do not straddle its blocks */
#define CPU_APPEND_ROWS 16
#define CPU_COPY_ELEMENTS (32 << 10)
#define CPU_STATE_BYTES (2848 << 10)

/* A split's result for one row: these two, then dim_v values that are not yet divided by the sum. */
enum {
    PARTIAL_MAX,
    PARTIAL_SUM,
    PARTIAL_VALUES,
};

/* A summary says what a mask or a bias holds in each square cell of this many queries and keys. */
#define CPU_CELL 16

enum cpu_summary_kind {
    SUMMARY_MASK,
    SUMMARY_BIAS,
    SUMMARY_PARTIAL_BLOCKS,
    SUMMARIES,
};

/* A byte for each cell, row-major. An axis along which the source is broadcast has one cell. */
struct cpu_summary {
    const struct view *source;
    int64_t batches, heads, rows, columns; /* all 0 if the job has no such source, or it is too large */
    int32_t queries, keys;                 /* of the source */
    size_t offset;                         /* in the scratch memory */
};

static inline int64_t cpu_summary_rows(const struct cpu_summary *summary)
{
    return summary->batches * summary->heads * summary->rows;
}

/* The type whose precision a job's products have. */
static inline uint32_t cpu_working_type(const struct job *job)
{
    return !type_is_quantized(job->k.type) ? job->k.type : job->q.type == TYPE_BF16 ? TYPE_BF16 : TYPE_FP16;
}

/* How a job is cut into units. It follows from the job and the device alone. */
struct cpu_tiling {
    const struct job *job;
    int32_t group; /* query heads to a KV head */
    int32_t block_rows, block_keys;
    int64_t row_blocks, key_blocks;
    int32_t splits, poison_parts;
    int32_t tile_rows; /* of the backward pass */
    bool decode;       /* so few rows that K and V are used where they lie, not packed */

    bool masked;       /* the job has a mask, a bias or a block_mask */
    bool mask_by_head; /* one of them varies with the head */
    int32_t mask_rows; /* their cells are the same for this many queries, from a multiple of it */
    struct cpu_summary summaries[SUMMARIES];

    /* If splits > 1, [units of PASS_JOIN_SPLITS][splits][block_rows] results. Then the summaries. */
    char *scratch;
};

/* `state` is at least CPU_STATE_BYTES, aligned to a cache line. It holds what earlier units left, other
 * clients' among them, and none of that may reach an output. */
struct cpu_pass {
    /* Returns the number of steps. A pass whose units are short does all in here, and needs neither step nor
     * end. */
    int64_t (*begin)(const struct cpu_tiling *tiling, void *state, int64_t unit);
    void (*step)(void *state, int64_t step);
    void (*end)(void *state);
};

struct cpu_kernels {
    /* A thread calls these around its use of the passes. */
    unsigned (*enter)(void);
    void (*leave)(unsigned entered);
    struct cpu_pass passes[PASS_KINDS];
};

extern const struct cpu_kernels cpu_kernels_portable, cpu_kernels_avx2, cpu_kernels_avx512,
    cpu_kernels_avx512bf16, cpu_kernels_amx;

enum {
    BIAS_COLUMN,
    BIAS_ROW,
    BIAS_HEAD,
    BIAS_BATCH,
    BIAS_AXES,
};

/* An axis of the scores, in tiles. Units divide the axes that dbias has, and steps those that it sums over.
 */
struct bias_axis {
    int64_t blocks;
    bool summed;
};

static inline struct bias_axis bias_axis_of(const struct cpu_tiling *tiling, int axis)
{
    const struct job *job = tiling->job;

    return (struct bias_axis[]){
        [BIAS_COLUMN] = {tiling->key_blocks, job->dbias.column == 0},
        [BIAS_ROW] = {DIV_UP(job->seq_q, CPU_TILE_ROWS), job->dbias.row == 0},
        [BIAS_HEAD] = {job->heads, job->dbias.head == 0},
        [BIAS_BATCH] = {job->count, job->dbias.batch == 0},
    }[axis];
}
