/* A job is one validated request as kernels see it: addresses, strides, lengths and options. It is the one
 * struct that the host and every device share, so it holds only fixed-width fields. Kernels never write it.
 *
 * A job covers `count` sequences. They are a uniform batch, unless one of the index tables gives each its
 * own rows; span.h resolves both cases. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/feature.h"

#ifndef KERNEL_INLINE
#define KERNEL_INLINE static inline __attribute__((always_inline))
#endif

/* Qualifies a pointer to a tensor's memory. */
#if defined(__AMDGCN__) || defined(__NVPTX__)
#define GLOBAL __attribute__((address_space(1)))
#else
#define GLOBAL
#endif

enum job_kind {
    JOB_FORWARD, /* appends k_new and v_new first, if there are any */
    JOB_BACKWARD,
    JOB_MERGE,
    JOB_DROPOUT_MASK,
    JOB_APPEND,
    JOB_COPY, /* src to dst, both [count, heads, seq_q, dim] of any one type; seq_q and dim may pass 2^31 */
};

enum element_type {
    TYPE_NONE,
    TYPE_FP16,
    TYPE_BF16,
    TYPE_FP32,
    TYPE_BOOL,
    TYPE_INT32,
    TYPE_INT64,
    TYPE_INT8,
    TYPE_FP8_E4M3,
    TYPE_FP8_E4M3_FNUZ,
    TYPES,
};

/* Element (b, h, r, c) lies at address + size * (b * batch + h * head + r * row + c * column). The address is
 * aligned to the element and no further. Any stride may be negative; an axis of length 1, one that is
 * broadcast and one that the tensor lacks all have stride 0, but for a last axis of length 1, which has
 * stride 1 in q, k, v and their like. A tensor with no elements may have any address. */
struct view {
    uint64_t address;
    int64_t batch, head, row, column;
    uint32_t type; /* enum element_type; TYPE_NONE: the job has no such tensor */
    uint32_t unused;
};

/* A view's strides as an array: batch, head, row, column. */
#define VIEW_STRIDES(view) ((const int64_t[]){(view)->batch, (view)->head, (view)->row, (view)->column})

/* A row's softmax denominator is exp(max) * sum, where max is in natural-log units and need not be the exact
 * maximum. A row that sees nothing and has no sink has max = -inf and sum = 0. When a kernel reads these, an
 * absent sum is 1 and max is then the lse. Both are fp32 (batch, head, row). */
struct row_stats {
    struct view max, sum;
};

/* Lengths, heads and counts are at most this, so that the sum of two fits an int32_t. */
#define JOB_MAX_LENGTH ((1 << 30) - 1)

/* A window bound that hides nothing. Positions are within a quarter of this. */
#define JOB_UNLIMITED ((int64_t)1 << 62)

struct job {
    uint32_t kind;           /* enum job_kind */
    int32_t count;           /* sequences; at least 1 */
    int32_t heads, kv_heads; /* at least 1; query head h reads KV head h / (heads / kv_heads) */
    int64_t seq_q, seq_k;    /* of each sequence, or the most that any has; may be 0 */
    int64_t dim, dim_v;      /* 1 to 576 */

    int64_t q_start, k_start; /* positions of each sequence's first query and first key */
    int64_t left, right;      /* the window, causal included: 0 to JOB_UNLIMITED */
    uint32_t bottom_right;    /* in place of q_start: a sequence's keys minus its queries */
    uint32_t features;        /* enum feature */
    float scale;
    float softcap; /* 0: none */

    uint32_t dropout_threshold; /* a score is dropped if its 16-bit draw is below this; 0: no dropout */
    float dropout_scale;        /* 1 / (1 - p) */
    uint64_t seed, seed_offset;

    int32_t total_q, total_k; /* rows of the packed tensors, which bound the offsets */
    int32_t new_rows;         /* appended to each sequence; if q_offsets is present, its queries instead */
    int32_t page_size;        /* rows a page, when there is a page table: any number from 1 */
    int64_t page_count;       /* bounds the page table's entries */
    int32_t block_q, block_k; /* of block_mask: multiples of 64 */
    int32_t partial_count;
    uint32_t tables_checked; /* the host has checked the index tables and the entries of block_mask */

    /* k and v are of one type, which products are computed in. q, k_new and v_new are of that type, or in a
     * job with a cache all fp32 and rounded to it. With FEATURE_QUANTIZED they are of any one float type. out
     * is of q's type or fp32. */
    struct view q, k, v, out;
    struct view lse;        /* written by forward and merge, if present */
    struct row_stats stats; /* written likewise, both or neither; read by backward */

    /* Index tables: int32 (batch). These may change under a kernel, so read them only through span.h. */
    struct view q_offsets, k_offsets; /* count + 1 entries; the packed tensors have batch stride 0 */
    struct view k_lengths, k_first;   /* never in a backward job, nor are pages */
    struct view pages; /* int32 or int64 (batch, column); k's and v's batch stride is then a page's */

    /* Indexed by a sequence's own queries (row) and keys (column), packed or not. */
    struct view bias, mask;
    struct view block_mask;     /* bool or int32, by block: 0 hides, 1 shows, n shows partial_blocks[n - 2] */
    struct view partial_blocks; /* bool (batch, row, column): [partial_count, block_q, block_k] */
    struct view alibi, sinks;   /* fp32 (batch, head) */
    struct view rng_state;      /* int64 (column): added to seed and seed_offset */
    struct view k_new, v_new;   /* rows as q's; heads as k's */

    union {
        struct {
            /* With FEATURE_QUANTIZED: fp32 (batch, head, row), indexed as k. Without a v_scale, v is the
             * first columns of k. */
            struct view k_scale, v_scale;
        };
        struct {
            /* Of q's type. Rows of a packed tensor that belong to no sequence are left alone. */
            struct view dout, dq, dk, dv;
            /* Optional; of any float type. dbias is summed over each axis whose stride is 0, and is 0 in
             * every element of [count, heads, seq_q, seq_k] that no score reaches. */
            struct view dbias;
            struct view dsinks; /* optional; fp32 (head), summed over sequences and rows */
        };
        struct {
            /* [count, heads, seq_q, dim_v], each of any float type. out, lse and stats may be a part's. */
            struct view out;
            struct row_stats stats;
        } parts[2];
        struct view
            keep; /* bool, indexed as mask; only the elements of a sequence's own scores are written */
        struct {
            struct view src, dst;
        };
    };
};

/* From q on, a job is nothing but views, which lets the host go through them by number. */
#define JOB_VIEWS ((sizeof(struct job) - __builtin_offsetof(struct job, q)) / sizeof(struct view))

KERNEL_INLINE struct view *job_view(struct job *job, unsigned number)
{
    return (struct view *)(void *)((char *)job + __builtin_offsetof(struct job, q)) + number;
}

KERNEL_INLINE unsigned job_view_number(const struct job *job, const struct view *view)
{
    return (unsigned)((const char *)view - (const char *)&job->q) / sizeof(struct view);
}

KERNEL_INLINE int type_size(uint32_t type)
{
    /* Four bits for each type, in one word: an array would put a GPU's copy in memory. */
    const uint64_t sizes = 2ULL << 4 * TYPE_FP16 | 2ULL << 4 * TYPE_BF16 | 4ULL << 4 * TYPE_FP32 |
                           1ULL << 4 * TYPE_BOOL | 4ULL << 4 * TYPE_INT32 | 8ULL << 4 * TYPE_INT64 |
                           1ULL << 4 * TYPE_INT8 | 1ULL << 4 * TYPE_FP8_E4M3 | 1ULL << 4 * TYPE_FP8_E4M3_FNUZ;

    _Static_assert(TYPES == TYPE_FP8_E4M3_FNUZ + 1, "every type needs its size here");
    return (int)(sizes >> 4 * type & 0xF);
}

KERNEL_INLINE bool type_is_quantized(uint32_t type)
{
    return type == TYPE_INT8 || type == TYPE_FP8_E4M3 || type == TYPE_FP8_E4M3_FNUZ;
}

KERNEL_INLINE bool view_is_present(const struct view *view)
{
    return view->type != TYPE_NONE;
}

/* Whether the job has no feature but these. */
KERNEL_INLINE bool job_has_only(const struct job *job, uint32_t features)
{
    return (job->features & ~features) == 0;
}

/* The scales of an 8-bit v. */
KERNEL_INLINE const struct view *job_v_scale(const struct job *job)
{
    return view_is_present(&job->v_scale) ? &job->v_scale : &job->k_scale;
}

/* In elements from the view's address. */
KERNEL_INLINE int64_t view_index(const struct view *view, int64_t batch, int64_t head, int64_t row,
                                 int64_t column)
{
    return batch * view->batch + head * view->head + row * view->row + column * view->column;
}

/* A pointer to one element of a view that holds `type`. */
#define VIEW_AT(type, view, batch, head, row, column) \
    ((GLOBAL type *)(uintptr_t)(view)->address + view_index(view, batch, head, row, column))
