/* The append to an 8-bit cache. An item is one new row, which a block takes whole: half of it the heads of K
 * and half those of V, a few lanes to a head. */
#include "kernels/quantize.h"

#include "kernels/gpu/small/arguments.h"
#include "kernels/gpu/vec8.h"

#define CHUNK 8
#define HEAD_LANES 16
#define SIDE_THREADS (SMALL_THREADS / 2)

/* One head of a new row. */
struct new_line {
    const struct view *view;
    uint64_t address;
    int32_t dims; /* 0 if the lane has nothing to do */
};

KERNEL_INLINE struct new_line new_line_of(const struct job *job, bool values, struct key_place place,
                                          int32_t head, bool real)
{
    const struct view *view = values ? &job->v_new : &job->k_new;
    const int64_t offset =
        real ? view_index(view, place.batch, head, place.row, 0) * type_size(view->type) : 0;

    return (struct new_line){view, view->address + (uint64_t)offset,
                             !real ? 0 : (int32_t)(values ? job->dim_v : job->dim)};
}

KERNEL_INLINE f32x8 new_line_load(struct new_line line, int32_t dim)
{
    return vec8_load(line.address, line.view->type, line.view->column, dim, line.dims);
}

KERNEL_INLINE int32_t lane_first_dim(void)
{
    return (int32_t)(thread_index() % HEAD_LANES) * CHUNK;
}

/* It needs every lane of the wave. */
KERNEL_INLINE float new_line_scale(struct new_line line, uint32_t type)
{
    uint32_t largest = 0;

    for (int32_t dim = lane_first_dim(); dim < line.dims; dim += HEAD_LANES * CHUNK) {
        const f32x8 numbers = new_line_load(line, dim);

        UNROLL for (int i = 0; i < CHUNK; i++)
        {
            largest = MAX(largest, magnitude_of(numbers[i]));
        }
    }
    for (uint32_t bit = 1; bit < HEAD_LANES; bit *= 2) {
        const uint32_t other = wave_read(largest, lane_index() ^ bit);

        largest = MAX(largest, other);
    }
    return row_scale_of(largest, type);
}

KERNEL_INLINE void new_line_store(const struct job *job, struct new_line line, float scale,
                                  GLOBAL uint8_t *row, int64_t stride)
{
    for (int32_t dim = lane_first_dim(); dim < line.dims; dim += HEAD_LANES * CHUNK) {
        const f32x8 numbers = new_line_load(line, dim) / scale;
        GLOBAL uint8_t *to = row + dim * stride;
        uint64_t codes = 0;

        UNROLL for (int i = 0; i < CHUNK; i++)
        {
            codes |= (uint64_t)code_of(numbers[i], job->k.type) << 8 * i;
        }
        if (!row_has_codes(job, scale))
            codes = 0;
        if (stride == 1 && dim + CHUNK <= line.dims && (uintptr_t)to % CHUNK == 0) {
            *(GLOBAL uint64_t *)to = codes;
            continue;
        }
        NO_UNROLL for (int32_t i = 0; i < MIN(line.dims - dim, CHUNK); i++)
        {
            to[i * stride] = (uint8_t)(codes >> 8 * i);
        }
    }
}

/* Each thread checks what it reads of the index tables for itself. One that finds no place stays with its
 * wave, and touches no tensor. */
KERNEL_INLINE void quantize_item(const struct job *job, uint64_t item)
{
    struct key_place source = {0}, place = {0};
    const bool has_place = append_locate(job, (int64_t)item, &source, &place);
    const bool values = thread_index() >= SIDE_THREADS;
    const bool scales_of_v = values && view_is_present(&job->v_scale);
    const struct view *cache = values ? &job->v : &job->k;
    const struct view *scales = scales_of_v ? &job->v_scale : &job->k_scale;

    for (int32_t first = 0; first < job->kv_heads; first += SIDE_THREADS / HEAD_LANES) {
        const int32_t head = first + (int32_t)(thread_index() % SIDE_THREADS / HEAD_LANES);
        const bool real = has_place && head < job->kv_heads, has_own = job->features & FEATURE_ROW_SCALES;
        float scale =
            has_own ? new_line_scale(new_line_of(job, scales_of_v, source, head, real), cache->type) : 0;

        if (real) {
            GLOBAL float *stored = VIEW_AT(float, scales, place.batch, head, place.row, 0);

            if (!has_own)
                scale = *stored;
            else if (lane_first_dim() == 0 && values == scales_of_v)
                *stored = scale;
            new_line_store(job, new_line_of(job, values, source, head, true), scale,
                           VIEW_AT(uint8_t, cache, place.batch, head, place.row, 0), cache->column);
        }
    }
}

KERNEL void quantize_append(struct job_arguments arguments)
{
    const CONSTANT struct job_arguments *in_place = KERNEL_ARGUMENTS(quantize_append);
    const struct job *job = (const void *)&in_place->job;
    const struct grid *grid = &arguments.grid;

    for (uint64_t item = grid->first + block_index(); item < grid->end; item += grid->step)
        quantize_item(job, item);
}

KERNEL void quantize_append_batch(struct append_batch_arguments arguments)
{
    const CONSTANT struct append_batch_arguments *in_place = KERNEL_ARGUMENTS(quantize_append_batch);
    const uint64_t address = in_place->jobs[block_index() / arguments.blocks_each];
    const struct job *job = (const struct job *)(const GLOBAL char *)(uintptr_t)address;
    const uint64_t end = (uint64_t)append_rows(job);

    for (uint64_t item = block_index() % arguments.blocks_each; item < end; item += arguments.blocks_each)
        quantize_item(job, item);
}
