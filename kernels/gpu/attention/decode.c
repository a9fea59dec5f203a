/* The forward pass for few queries. A block tile is one tile of rows: the heads of a group, for one query or
 * a few. Its keys are split among blocks, and each step of a block among its waves, which may also
 * share out the dims.
 *
 * The waves' partial results meet in shared memory and the blocks' in the workspace, where the last block to
 * finish merges them. Both merges go in a fixed order, so which block that is changes no bit. If the job
 * has no counters, reduce.c merges the blocks' results instead. */
#include "kernels/gpu/attention/attend.h"
#include "kernels/gpu/attention/result.h"

enum {
    QUADS = DIM_CHUNK / 4 /* a thread merges four dims of a row at a time */
};

struct partial_row {
    f32x4 acc[QUADS];
    f32x2 softmax; /* the running maximum and the total */
};

_Static_assert(sizeof(struct partial_row) == PARTIAL_FLOATS(DIM_CHUNK) * sizeof(float),
               "the host sizes these");

struct memory {
    struct header header;
    uint32_t arrived;
    union {
        struct attend_memory attend;
        struct partial_row rows[COLUMN_WAVES][TILE];
    };
};

_Static_assert(sizeof(struct memory) <= SHARED_BYTES, "shapes.h must allow the kernel's shared memory");

struct partial {
    f32x4 acc;
    float running_max, total;
};

KERNEL_INLINE struct partial partials_merge(const struct partial *parts, int count)
{
    struct partial merged = {.running_max = LOWEST};

    FOR_EACH (i, count)
        merged.running_max = __builtin_fmaxf(merged.running_max, parts[i].running_max);
    FOR_EACH (i, count) {
        float factor = fast_exp2((parts[i].running_max - merged.running_max) * SCORE_LOG2E);

        merged.acc += parts[i].acc * factor;
        merged.total += parts[i].total * factor;
    }
    return merged;
}

KERNEL_INLINE void wave_publish(const struct block *block, SHARED struct memory *memory,
                                const struct softmax *softmax, const struct acc *acc)
{
    SHARED struct partial_row *rows = memory->rows[wave_column_share(block)];
    const uint32_t first_dim = wave_dim_share(block) * ACC_TILES * TILE;

    FOR_EACH (r, LANE_ROWS) {
        float total = softmax_total(softmax, 0, r);

        if (lane_column() == 0 && first_dim == 0)
            rows[lane_row(r)].softmax = (f32x2){softmax->running_max[0][r], total};
    }
    FOR_EACH (d, ACC_TILES) {
        FOR_EACH (e, TILE_ELEMENTS) {
            SHARED float *row = (SHARED float *)rows[lane_row(element_row(e))].acc;

            row[first_dim + d * TILE + lane_column() + element_column(e)] = acc->tile[0][d][e];
        }
    }
}

KERNEL_INLINE struct partial waves_merge(const SHARED struct memory *memory, uint32_t row, uint32_t quad)
{
    struct partial parts[COLUMN_WAVES];

    FOR_EACH (wave, COLUMN_WAVES) {
        const SHARED struct partial_row *part = &memory->rows[wave][row];

        parts[wave] = (struct partial){part->acc[quad], part->softmax.x, part->softmax.y};
    }
    return partials_merge(parts, COLUMN_WAVES);
}

/* How many rows of a block tile may be real, whatever the index tables say. */
KERNEL_INLINE uint32_t block_tile_rows(const struct block *block)
{
    return block->entry->grid.indexes * block->entry->grid.heads;
}

/* The splits of a row lie side by side. */
KERNEL_INLINE GLOBAL struct partial_row *splits_of(const struct block *block, uint32_t row)
{
    return (GLOBAL struct partial_row *)(uintptr_t)block->entry->workspace +
           (block->block_tile->number * block_tile_rows(block) + row) * block->entry->grid.splits;
}

KERNEL_INLINE struct partial splits_merge(const struct block *block, uint32_t row, uint32_t quad)
{
    const GLOBAL struct partial_row *splits = splits_of(block, row);
    uint32_t count = block->entry->grid.splits;
    struct partial parts[1 + DECODE_MERGE_SPLITS] = {{.running_max = LOWEST}};

    NO_UNROLL for (uint32_t first = 0; first < count; first += DECODE_MERGE_SPLITS)
    {
        FOR_EACH (i, DECODE_MERGE_SPLITS) {
            const GLOBAL struct partial_row *part = &splits[MIN(first + i, count - 1)];
            f32x2 softmax = part->softmax;

            parts[1 + i] =
                (struct partial){part->acc[quad], first + i < count ? softmax.x : -INFINITE, softmax.y};
        }
        parts[0] = partials_merge(parts, 1 + DECODE_MERGE_SPLITS);
    }
    return parts[0];
}

KERNEL_INLINE GLOBAL uint64_t *counter_of(const struct block *block)
{
    return (GLOBAL uint64_t *)(uintptr_t)block->entry->counters + block->block_tile->number;
}

/* Whether every other split of the block tile has left its result. Every block comes here whatever the index
 * tables say, or the counter would not return to zero.
 *
 * `seen` is what thread 0 read from the counter earlier. A value outside [base, base + splits) means that the
 * counter is not initialized yet, and the first block to arrive sets it to the base. */
KERNEL_INLINE bool split_is_last(const struct block *block, SHARED struct memory *memory, uint64_t seen)
{
    const uint32_t splits = block->entry->grid.splits;
    const uint64_t base = block->entry->counter_base;

    if (thread_index() == 0 && seen - base >= splits)
        grid_replace(counter_of(block), seen, base);
    grid_release();
    block_barrier();
    if (thread_index() == 0) {
        grid_fence();
        uint32_t arrived = (uint32_t)(grid_count(counter_of(block)) - base) + 1;
        if (arrived == splits) {
            *counter_of(block) = 0;
            grid_fence();
        }
        memory->arrived = arrived;
    }
    block_barrier();
    return memory->arrived == splits;
}

KERNEL_INLINE void quad_finish(const struct block *block, uint32_t number, uint32_t quad,
                               struct partial whole)
{
    const struct view *out = &block->job->out;
    struct row row = block_tile_row(block, number);
    int32_t dim = block->block_tile->first_dim + (int32_t)quad * 4;

    if (!row.real)
        return;
    if (!block->entry->counters)
        row.head += split_heads(block);
    f32x4 acc = whole.acc * softmax_finish(block, row, whole.running_max, whole.total, dim == 0);
    struct out_row out_row = out_row_of(block, out, row, (int32_t)block->job->dim_v);
    float values[4] = {acc.x, acc.y, acc.z, acc.w};
    if (result_is_fp32(out))
        out_row_store(&out_row, true, dim, values, 4);
    else
        out_row_store(&out_row, false, dim, values, 4);
}

KERNEL void attention(struct attention_arguments arguments)
{
    SHARED struct memory *memory = (SHARED struct memory *)gpu_shared;
    struct block block = block_open(&memory->header, &arguments, KERNEL_ARGUMENTS(attention));
    struct softmax softmax = softmax_start(block.job);
    struct acc acc = {0};

    block_tile_open(&block);
    attend_keys(&block, &memory->attend, &softmax, &acc);

    const bool split = uniform(block.entry->counters != 0);
    const uint64_t seen = split && thread_index() == 0 ? grid_read(counter_of(&block)) : 0;
    shared_barrier();
    wave_publish(&block, memory, &softmax, &acc);
    shared_barrier();

    uint32_t quads = block_tile_rows(&block) * QUADS;
    if (split) {
        for (uint32_t i = thread_index(); i < quads; i += THREADS) {
            GLOBAL struct partial_row *own = splits_of(&block, i / QUADS) + block.block_tile->split;
            struct partial part = waves_merge(memory, i / QUADS, i % QUADS);

            own->acc[i % QUADS] = part.acc;
            if (i % QUADS == 0)
                own->softmax = (f32x2){part.running_max, part.total};
        }
        if (!split_is_last(&block, memory, seen))
            return;
    }
    for (uint32_t i = thread_index(); i < quads; i += THREADS)
        quad_finish(&block, i / QUADS, i % QUADS,
                    split ? splits_merge(&block, i / QUADS, i % QUADS)
                          : waves_merge(memory, i / QUADS, i % QUADS));
}
