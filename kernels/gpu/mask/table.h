/* A mask table says what a job's mask, bias and block mask do to each tile of 64 x 64 scores, so that an
 * attention kernel can skip the empty tiles and run the full ones as plain. kernels.c writes it to the
 * workspace before the job's other launches, and those only read it.
 *
 * Each tensor has a map of its own, with the tensor's broadcast axes left out. A boolean tensor is also
 * packed into words of 64 bits, in which a set bit shows a score:
 *
 *     by query    a word for each query of a tile; bit n is the tile's key n
 *     by key      a word for each key of a tile; bit n is the tile's query n. Only in a backward job
 *
 * Queries and keys are counted within their sequence. Bits past the end of one may be anything. */
#pragma once

#include "kernels/span.h"

#define MASK_TILE 64
#define FEATURES_MASK_TABLE (FEATURE_MASK | FEATURE_BIAS | FEATURE_BLOCK_MASK)

enum mask_flag {
    MASK_HAS_BITS = 1 << 0,  /* the mask hides a score of the tile */
    MASK_HAS_BIAS = 1 << 1,  /* the bias is not all zero there */
    MASK_HAS_BLOCK = 1 << 2, /* the block mask does not show it whole */
    MASK_VISIBLE = 1 << 3,   /* without this, every score of the tile is -inf */
};

struct mask_map {
    uint64_t flags; /* a byte of enum mask_flag for each tile; 0 if the job has no such tensor */
    uint64_t by_query, by_key;
    uint32_t batch, head, row, column; /* strides, in tiles */
    uint32_t query_words;              /* for a tile: a power of two, below 64 if the tensor has few rows */
    uint32_t unused;
};

struct mask_table {
    struct mask_map mask, bias, partial_blocks;
    /* An int32 copy of the job's block mask, with valid entries only. Its caller could change the original,
     * and threads that disagreed on which tiles to visit would wait for each other for ever. */
    struct view block_mask;
};

/* A score, or the tile that it is in. */
struct mask_place {
    int32_t sequence, head, query, key;
};

KERNEL_INLINE uint32_t mask_map_tile(const struct mask_map *map, struct mask_place at)
{
    return (uint32_t)at.sequence * map->batch + (uint32_t)at.head * map->head +
           (uint32_t)at.query / MASK_TILE * map->row + (uint32_t)at.key / MASK_TILE * map->column;
}

KERNEL_INLINE uint32_t mask_map_flags(const struct mask_map *map, struct mask_place at)
{
    return map->flags ? ((const GLOBAL uint8_t *)(uintptr_t)map->flags)[mask_map_tile(map, at)]
                      : MASK_VISIBLE;
}

/* The word of the place's key if `by_key`, else of its query. */
KERNEL_INLINE const GLOBAL uint64_t *mask_map_word(const struct mask_map *map, struct mask_place at,
                                                   bool by_key)
{
    uint32_t words = by_key ? MASK_TILE : map->query_words;

    return (const GLOBAL uint64_t *)(uintptr_t)(by_key ? map->by_key : map->by_query) +
           (uint64_t)mask_map_tile(map, at) * words + ((uint32_t)(by_key ? at.key : at.query) & (words - 1));
}

/* In words, from one of mask_map_word() to that of the same key or query in the next tile. */
KERNEL_INLINE uint64_t mask_map_word_stride(const struct mask_map *map, bool by_key)
{
    return by_key ? (uint64_t)map->row * MASK_TILE : (uint64_t)map->column * map->query_words;
}

KERNEL_INLINE int32_t mask_block_entry(const struct mask_table *table, const struct job *job,
                                       struct mask_place at)
{
    return *VIEW_AT(const int32_t, &table->block_mask, at.sequence, at.head,
                    (uint32_t)at.query / (uint32_t)job->block_q, (uint32_t)at.key / (uint32_t)job->block_k);
}

/* As the word of mask_map_word(), for the block mask. */
KERNEL_INLINE uint64_t mask_block_word(const struct mask_table *table, const struct job *job,
                                       struct mask_place at, bool by_key)
{
    int32_t entry = mask_block_entry(table, job, at);

    if (entry < BLOCK_PARTIAL)
        return entry == BLOCK_SHOWN ? UINT64_MAX : 0;
    struct mask_place within = {entry - BLOCK_PARTIAL, 0,
                                (int32_t)((uint32_t)at.query % (uint32_t)job->block_q),
                                (int32_t)((uint32_t)at.key % (uint32_t)job->block_k)};
    return *mask_map_word(&table->partial_blocks, within, by_key);
}

/* Of all three tensors together. The flags of several tiles may be ORed: a tile that is not visible has a
 * flag for each tensor that hides it, and words like any other. */
KERNEL_INLINE uint32_t mask_table_flags(const struct mask_table *table, const struct job *job,
                                        struct mask_place at)
{
    uint32_t mask = mask_map_flags(&table->mask, at), bias = mask_map_flags(&table->bias, at);
    int32_t entry = view_is_present(&job->block_mask) ? mask_block_entry(table, job, at) : BLOCK_SHOWN;

    return ((mask | bias) & ~(uint32_t)MASK_VISIBLE) | (entry != BLOCK_SHOWN ? MASK_HAS_BLOCK : 0) |
           (entry != BLOCK_HIDDEN ? mask & bias & MASK_VISIBLE : 0);
}
