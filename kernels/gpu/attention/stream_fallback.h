/* stream.h for any dims, strides and type. Nothing stays in registers: the first product goes through the
 * dims a chunk at a time, and reads the resident rows again at each step. */
#pragma once

#include "kernels/gpu/attention/codes.h"
#include "kernels/gpu/attention/planes.h"
#include "kernels/gpu/attention/query_units.h"

enum {
    STREAM_PARITIES = 1,
};

struct stream_memory {
    char b_tile[ABT_SIDES][PLANES][B_TILE_BYTES(STEP)] __attribute__((aligned(128)));
    char v_tile[MAX(AB_SIDES, 1)][PLANES][V_TILE_BYTES(STEP)];
    struct step_bwd_stats bwd_stats;
    struct step_scales scales;
};

/* What it takes to read a tensor's rows. */
struct reader {
    int64_t stride;
    uint32_t type;
    int32_t dims;
    bool aligned;
};

struct resident {
    struct reader reader;
    uint64_t address[ROW_TILES][LANE_ROWS];
};

struct stream {
    SHARED struct stream_memory *memory;
    struct source source;
    struct reader reader;
    struct steps steps;
};

KERNEL_INLINE struct reader reader_of(const struct view *view, uint32_t type, int32_t dims)
{
    return (struct reader){view->column, type, uniform(dims), uniform(view_is_aligned(view))};
}

KERNEL_INLINE struct planes reader_chunk(const struct reader *reader, uint64_t row, int32_t dim)
{
    bool whole = reader->aligned && dim + CHUNK <= reader->dims;

    if (TYPE != TYPE_FP32 && reader->type == TYPE && whole)
        return (struct planes){{*(const GLOBAL u32x4 *)(uintptr_t)(row + (uint32_t)dim * 2)}};

    return planes_of(TYPE == TYPE_FP32 && whole
                         ? vec8_load_fp32(row + (uint32_t)dim * 4)
                         : vec8_gather(row, reader->type, reader->stride, dim, reader->dims));
}

KERNEL_INLINE struct planes reader_codes(const struct reader *reader, uint64_t row, int32_t dim)
{
    const GLOBAL uint8_t *bytes = (const GLOBAL uint8_t *)(uintptr_t)row;
    uint64_t codes = 0;

    if (reader->aligned && dim + CHUNK <= reader->dims) {
        codes = *(const GLOBAL uint64_t *)(bytes + dim);
    } else {
        NO_UNROLL for (int32_t i = MIN(dim + CHUNK, reader->dims) - 1; i >= dim; i--)
        {
            codes = codes << 8 | bytes[i * reader->stride];
        }
    }
    return (struct planes){{codes_to_chunk(BIT_CAST(u32x2, codes), reader->type)}};
}

KERNEL_INLINE void resident_load(struct resident *resident, const struct block *block,
                                 const struct view *view, int32_t dims)
{
    resident->reader = reader_of(view, !BACKWARD && view->type == TYPE_FP32 ? TYPE_FP32 : TYPE, dims);
    FOR_EACH_ROW (t, r)
        resident->address[t][r] = row_address(block, view, resident_row(block, t, r));
}

KERNEL_INLINE void stream_open(struct stream *stream, const struct block *block,
                               SHARED struct stream_memory *memory, int32_t head, const struct steps *steps)
{
    *stream = (struct stream){memory, source_of(block, head), .steps = *steps};
    stream->reader = reader_of(stream->source.view, QUANTIZED ? wave_uniform(block->job->k.type) : TYPE,
                               side_dims(block->job, own_side(block)));
}

KERNEL_INLINE void stream_await_first(void)
{
}

/* Writes the dim chunk of this side's rows that starts at `first_dim` to its B tiles or its V tiles. */
KERNEL_INLINE void stream_stage(const struct stream *stream, const struct block *block, int32_t first_dim,
                                bool v_tiles)
{
    SHARED struct stream_memory *memory = stream->memory;

    NO_UNROLL for (uint32_t i = thread_index() % SIDE_THREADS; i < STEP / PATCH_ROWS * ROW_CHUNKS;
                   i += SIDE_THREADS)
    {
        uint32_t row = i / ROW_CHUNKS * PATCH_ROWS, chunk = i % ROW_CHUNKS;
        uint64_t addresses[PATCH_ROWS];
        struct patch patch[PLANES];

        source_locate(block, &stream->source, steps_column(&stream->steps, 0) + (int32_t)row, PATCH_ROWS,
                      addresses);
        FOR_EACH (r, PATCH_ROWS) {
            const int32_t dim = first_dim + (int32_t)chunk * CHUNK;
            struct planes planes = QUANTIZED ? reader_codes(&stream->reader, addresses[r], dim)
                                             : reader_chunk(&stream->reader, addresses[r], dim);

            FOR_EACH (plane, PLANES)
                patch[plane].chunk[r] = planes.chunk[plane];
        }
        FOR_EACH (plane, PLANES) {
            if (v_tiles)
                v_tile_store(memory->v_tile[AB_SIDES == 2 ? own_side(block) : 0][plane], row, chunk,
                             &patch[plane]);
            else
                b_tile_store(memory->b_tile[own_side(block) % ABT_SIDES][plane], row, chunk, &patch[plane]);
        }
    }
}

KERNEL_INLINE void stream_stage_scales(const struct stream *stream, const struct block *block)
{
    const struct span *span = &block->block_tile->span;
    const uint32_t row = thread_index() % SIDE_THREADS;
    const int32_t key = MIN(steps_column(&stream->steps, 0) + (int32_t)row, span->keys - 1);
    const GLOBAL float *scale = side_scale(block, own_side(block), span_key_place(block->job, span, key));

    _Static_assert(!QUANTIZED || STEP <= SIDE_THREADS, "a thread loads one scale");
    if (row < STEP)
        stream->memory->scales.side[own_side(block)][row] = *scale;
}

/* Adds the products over the TILE_DEPTH dims that are `depth` into the staged dim chunk. */
KERNEL_INLINE void stream_mma_abt_depth(const struct stream *stream, const struct block *block,
                                        const struct resident *resident, uint32_t side, int32_t first_dim,
                                        uint32_t depth, struct scores *scores)
{
    struct a_planes a;

    FOR_EACH (t, ROW_TILES) {
        FOR_EACH (i, FRAG_CHUNKS) {
            int32_t dim = first_dim + (int32_t)(depth * TILE_DEPTH + frag_a_chunk(i) * CHUNK);
            uint64_t row = resident->address[t][frag_a_row(i)];
            struct planes planes = QUANTIZED
                                       ? (struct planes){{query_chunk(block, t, frag_a_row(i), row, dim)}}
                                       : reader_chunk(&resident->reader, row, dim);

            FOR_EACH (plane, PLANES)
                a.frag[t][plane].chunk[i] = planes.chunk[plane];
        }
        FOR_EACH (plane, PLANES)
            frag_a_arrange(a.frag[t][plane].chunk);
    }
    planes_mma_abt(block, &a, stream->memory->b_tile[side][0], depth, scores);
}

KERNEL_INLINE void stream_mma_abt(struct stream *stream, const struct block *block,
                                  const struct resident *resident, uint32_t side, struct scores *scores)
{
    int32_t dims = uniform((int32_t)(BACKWARD ? MAX(block->job->dim, block->job->dim_v) : block->job->dim));

    *scores = (struct scores){0};
    NO_UNROLL for (int32_t first_dim = 0; first_dim < dims; first_dim += LDS_DIM)
    {
        shared_barrier();
        if (side_in_mma_abt(own_side(block)))
            stream_stage(stream, block, first_dim, false);
        if (QUANTIZED && first_dim == 0)
            stream_stage_scales(stream, block);
        if (first_dim == 0 && thread_fetches_bwd_stat())
            *step_bwd_stat(&stream->memory->bwd_stats) =
                *source_bwd_stat(&stream->source, steps_column(&stream->steps, 0)) + bwd_stat_excess();
        shared_barrier();

        int32_t depths = DIV_UP(MIN(resident->reader.dims - first_dim, LDS_DIM), TILE_DEPTH);
        NO_UNROLL for (int32_t depth = 0; depth < depths; depth++)
            stream_mma_abt_depth(stream, block, resident, side, first_dim, (uint32_t)depth, scores);
    }
}

KERNEL_INLINE void stream_barrier(struct stream *stream, const struct block *block)
{
    if (side_in_mma_ab(own_side(block)))
        stream_stage(stream, block, block->block_tile->first_dim, true);
    shared_barrier();
}

KERNEL_INLINE void stream_mma_ab(const struct stream *stream, const struct block *block,
                                 const struct scores *weights, uint32_t side, struct acc *acc)
{
    planes_mma_ab(block, weights, stream->memory->v_tile[AB_SIDES == 2 ? side : 0][0], side, acc);
}

KERNEL_INLINE void stream_advance(struct stream *stream)
{
    steps_advance(&stream->steps);
}

KERNEL_INLINE const SHARED struct step_bwd_stats *stream_bwd_stats(const struct stream *stream)
{
    return &stream->memory->bwd_stats;
}

KERNEL_INLINE uint32_t stream_parity(const struct stream *stream)
{
    (void)stream;
    return 0;
}
