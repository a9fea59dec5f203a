/* What the host tells the attention kernels. */
#pragma once

#include "kernels/gpu/dense.h"
#include "kernels/gpu/mask/table.h"

/* How a job's blocks are numbered. A unit is one KV head of one sequence, and a block tile is the rows that a
 * block holds. From the fastest digit of a block's number to the slowest:
 *
 *     split, dim chunk, head block, unit within its section, row block, section
 *
 * Row blocks go from the one with the most to do to the one with the least. The units of a section advance
 * together, so that the longest blocks start early and the blocks of a slice end at about the same time. */
struct block_grid {
    uint32_t splits; /* blocks that share out one block tile's keys, or in PASS_BIAS one sum */
    uint32_t dim_chunks;
    uint32_t head_blocks;
    uint32_t section_units;
    uint32_t row_blocks;

    /* A block tile of queries holds each of `indexes` queries for `heads` heads of a unit's group, heads
     * fastest, so that the group reads its keys once. For a block tile of keys, `heads` is how many
     * query heads it goes through. */
    uint32_t indexes, heads;
    uint32_t heads_inverse; /* 2^16 / heads, rounded up */
};

/* Takes the fastest digit off a number. */
KERNEL_INLINE uint32_t digit_take(uint32_t *number, uint32_t radix)
{
    if (radix == 1)
        return 0;
    uint32_t rest = *number / radix, digit = *number - rest * radix;
    *number = rest;
    return digit;
}

struct attention_entry {
    struct job job;
    struct block_grid grid;
    struct mask_table mask_table;
    uint64_t workspace;      /* the partial results of splits, or the backward pass's statistics */
    uint64_t counters;       /* in a split PASS_DECODE, one for each block tile */
    uint64_t counter_base;   /* their starting value; see struct gpu_stream */
    uint64_t dbias_elements; /* in a split PASS_BIAS, from one split's dbias to the next */
} __attribute__((aligned(16)));

#define ATTENTION_BATCH 32

struct attention_arguments {
    uint32_t first_block;
    uint32_t count;                 /* of jobs */
    uint64_t table;                 /* the entries of several jobs */
    uint32_t ends[ATTENTION_BATCH]; /* of their blocks */
    struct attention_entry lone;
};

/* A split leaves this for each row of its block tile: `dim_chunk` accumulators, and then four floats that
 * begin with the row's running maximum and total. */
#define PARTIAL_FLOATS(dim_chunk) ((dim_chunk) + 4)

/* The last block loads this many splits at once, four dims of them in each thread. */
#define DECODE_MERGE_SPLITS 16

/* What the backward pass works out for each query before it starts. The query's probabilities are
 * exp2((score - max) * log2(e) + shift), which is 2^BWD_P_EXPONENT times too much. */
enum bwd_stat_field {
    BWD_STAT_MAX, /* +inf if the row sees nothing */
    BWD_STAT_SHIFT,
    BWD_STAT_DELTA, /* dout . out */
    BWD_STAT_FIELDS,
};

/* fp16 has few exponents below 1, and CDNA's matrix cores flush its denormals. */
#define BWD_P_EXPONENT(type) ((type) == TYPE_FP16 ? 14 : 0)

/* Rows in the workspace are numbered by sequence, head and row, as lse's are. Packed sequences are one set.
 */
KERNEL_INLINE int32_t job_row_sets(const struct job *job)
{
    return view_is_present(&job->q_offsets) ? 1 : job->count;
}

KERNEL_INLINE int32_t job_query_rows(const struct job *job)
{
    return view_is_present(&job->q_offsets) ? job->total_q : (int32_t)job->seq_q;
}

KERNEL_INLINE GLOBAL float *bwd_stat_at(const struct job *job, uint64_t bwd_stats, int32_t sequence,
                                        int32_t head, int32_t row)
{
    int64_t outer = (int64_t)(view_is_present(&job->q_offsets) ? 0 : sequence) * job->heads + head;

    return (GLOBAL float *)(uintptr_t)bwd_stats + (outer * job_query_rows(job) + row) * BWD_STAT_FIELDS;
}

struct bwd_stats_arguments {
    struct job job;
    uint64_t bwd_stats;
    uint32_t first_block;
};

#define BWD_STATS_WRITE_THREADS 64
#define BWD_STATS_SINK_THREADS 256
#define BWD_STATS_THREAD_CHUNKS 4

/* The threads that share a row, so that each has about BWD_STATS_THREAD_CHUNKS of it. */
KERNEL_INLINE uint32_t bwd_stats_row_threads(const struct job *job)
{
    return job->dim_v <= 32 ? 1 : job->dim_v <= 64 ? 2 : job->dim_v <= 128 ? 4 : 8;
}

/* Splits that have no counters write out and stats to the workspace, as if each were `heads` more heads. */
struct merge_splits_arguments {
    struct job job;
    struct view out;
    struct row_stats stats;
    uint32_t splits;
    uint32_t lanes_log2; /* of the lanes that share out a row's splits */
};

/* Those of PASS_BIAS write a dense fp32 dbias each, and the head blocks of PASS_KEYS a dk and a dv. */
struct sum_splits_arguments {
    struct view sum;
    struct dense_shape shape;
    uint64_t parts;
    uint32_t elements, splits;
};

#define REDUCE_THREADS 128
#define MERGE_DIMS 4        /* that a thread takes */
#define MERGE_LANE_SPLITS 4 /* that it loads at once */
#define MERGE_MOST_LANES 32

/* Whether every row of a view starts on a multiple of 16 bytes and has no gaps. */
KERNEL_INLINE bool view_is_aligned(const struct view *view)
{
    uint64_t strides = (uint64_t)(view->batch | view->head | view->row) * (uint64_t)type_size(view->type);

    return view->column == 1 && (view->address | strides) % 16 == 0;
}
