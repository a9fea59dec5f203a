/* The constants of the variant that is being compiled. The build gives PASS, TYPE, GENERAL, and WIDTH, which
 * is 0 for the fallback variants. */
#pragma once

#include "kernels/gpu/attention/arguments.h"
#include "kernels/gpu/family.h"
#include FAMILY_HEADER(shapes.h)

#define SHAPES_NAMED(family) family##_shapes
#define SHAPES_OF(family) SHAPES_NAMED(family)
#define SHAPES SHAPES_OF(GPU_FAMILY)

#define FALLBACK (WIDTH == 0)
#define DIM_CLASS                            \
    (TYPE == TYPE_FP32 ? CLASS_FALLBACK_FP32 \
     : FALLBACK        ? CLASS_FALLBACK      \
                       : (GENERAL ? CLASS_64_GENERAL : CLASS_64) + WIDTH / 128)
#define SHAPE SHAPE_OF(SHAPES, PASS, DIM_CLASS)

enum {
    WAVES = SHAPE.waves,
    WAVE_ROWS = SHAPE.rows,
    BLOCK_ROWS = SHAPE_BLOCK_ROWS(SHAPE, PASS),
    STEP = SHAPE.step,
    WAVE_COLUMNS = PASS == PASS_DECODE ? STEP / WAVES : STEP, /* the streamed rows that one wave sees */
    DIM_CHUNK = SHAPE.dim_chunk,
    SHARED_BYTES = SHAPE.shared_kib * 1024,
    LDS_DIM = FALLBACK ? DIM_CHUNK : WIDTH,
    TILE_FP16 = TYPE == TYPE_FP16,
    BACKWARD = PASS != PASS_FORWARD && PASS != PASS_DECODE,
    KEYS_RESIDENT = PASS == PASS_KEYS,
};

#include "kernels/gpu/tile.h"

enum {
    THREADS = WAVES * WAVE_LANES,
    ROW_TILES = WAVE_ROWS / TILE,
    COLUMN_TILES = WAVE_COLUMNS / TILE,
    DIM_CHUNK_TILES = DIM_CHUNK / TILE,
    LDS_DEPTHS = SHAPE.in_lds / TILE_DEPTH,
};

/* What is added to the exponent of a weight for frag_p_of(). The planes of fp32 are exact, and dbias has no
 * second product. */
#define EXCESS (TYPE == TYPE_FP32 || PASS == PASS_BIAS ? 0.0F : WEIGHT_EXCESS)
#define EXCESS_LOG2 ((EXCESS - EXCESS * EXCESS / 2) * 1.44269504F)

_Static_assert(THREADS <= GPU_THREADS, "meson.build must allow the shape's threads");

/* A wave's rows against the rows of one step. */
struct scores {
    tile_t tile[ROW_TILES][COLUMN_TILES];
};

/* A wave's rows of the result. */
struct acc {
    tile_t tile[ROW_TILES][DIM_CHUNK_TILES];
};

KERNEL_INLINE void acc_scale(struct acc *acc, int row_tile, const float factors[LANE_ROWS])
{
    FOR_EACH (d, DIM_CHUNK_TILES)
        acc->tile[row_tile][d] *= tile_of_rows(factors);
}
