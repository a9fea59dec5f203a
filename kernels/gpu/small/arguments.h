/* What the small kernels are launched with. The host and the kernels share it. */
#pragma once

#include "base/macros.h"
#include "kernels/append.h"
#include "kernels/dropout.h"

#define SMALL_THREADS 256

/* A kernel's work is numbered items, of which a launch does those from `first` up to `end`. Its blocks stride
 * through them, so no count is too large for a grid. */
struct grid {
    uint64_t first, end;
    uint64_t step; /* how many items all the blocks take at once */
};

/* A strided copy in its simplest form, innermost axis first. An item is one unit. */
struct copy {
    uint64_t src, dst;
    uint64_t shape[4];
    int64_t src_step[4], dst_step[4]; /* in bytes */
    uint32_t rank;                    /* at least 1 */
    uint32_t unit;                    /* bytes: a power of two up to 16, to which both sides are aligned */
};

struct copy_place {
    uint64_t src, dst;
};

KERNEL_INLINE struct copy_place copy_locate(const struct copy *copy, uint64_t item)
{
    struct copy_place place = {copy->src, copy->dst};

    for (uint32_t axis = 0; axis < 4; axis++) {
        uint64_t index = item;

        item = axis + 1 < copy->rank ? item / copy->shape[axis] : 0;
        index -= item * copy->shape[axis];
        place.src += index * (uint64_t)copy->src_step[axis];
        place.dst += index * (uint64_t)copy->dst_step[axis];
    }
    return place;
}

struct copy_arguments {
    struct grid grid;
    struct copy copy;
};

struct job_arguments {
    struct grid grid;
    struct job job;
};

/* A block takes one range. */
struct checksum_arguments {
    uint64_t ranges; /* each an address and a size in bytes */
    uint64_t sums;
};

#define CHECKSUM_SHARED_BYTES (SMALL_THREADS * sizeof(uint64_t))

#define APPEND_MAX_JOBS 32

struct append_batch_arguments {
    uint64_t jobs[APPEND_MAX_JOBS]; /* each the address of a struct job */
    uint32_t blocks_each;
};

/* An item of a merge is one row, which this many threads share. */
#define MERGE_ROW_THREADS 16
#define MERGE_BLOCK_ROWS (SMALL_THREADS / MERGE_ROW_THREADS)

/* An item of a dropout mask is the keys of one row that share a Philox block. A row's keys need not start at
 * the start of one. */
KERNEL_INLINE uint64_t dropout_mask_groups(const struct job *job)
{
    return job->seq_k > 0 ? (uint64_t)job->seq_k / DROPOUT_GROUP + 2 : 0;
}
