/* The constants of the variant that is being compiled. The build gives PASS, TYPE, DIM_CLASS, and for the
 * preprocessor FALLBACK, FP32 and QUANTIZED. */
#pragma once

#include "kernels/gpu/attention/arguments.h"
#include "kernels/gpu/family.h"
#include FAMILY_HEADER(shapes.h)

#define SHAPES_NAMED(family) family##_shapes
#define SHAPES_OF(family) SHAPES_NAMED(family)
#define SHAPES SHAPES_OF(GPU_FAMILY)

#define SHAPE SHAPE_OF(SHAPES, PASS, DIM_CLASS)

enum {
    WAVES = SHAPE.waves,
    WAVE_ROWS = SHAPE.rows,
    BLOCK_ROWS = SHAPE_BLOCK_ROWS(SHAPE, PASS),
    STEP = SHAPE.step,
    DIM_WAVES = MAX(SHAPE.dim_waves, 1),
    COLUMN_WAVES = PASS == PASS_DECODE ? WAVES / DIM_WAVES : 1, /* that share out a step */
    WAVE_COLUMNS = STEP / COLUMN_WAVES,                         /* the streamed rows that one wave sees */
    SHARED_BYTES = SHAPE.shared_kib * 1024,
    GENERAL = class_limits[DIM_CLASS].general,
    TAKES_DROPOUT = CLASS_TAKES_DROPOUT(class_limits[DIM_CLASS]),
    DROPOUT_CLASS = class_limits[DIM_CLASS].dropout,
    TILE_FP16 = TYPE == TYPE_FP16,
    BACKWARD = PASS != PASS_FORWARD && PASS != PASS_DECODE,
    KEYS_RESIDENT = PASS == PASS_KEYS,
    PAIRED = SHAPE_IS_PAIRED(SHAPE, PASS),
    SHARE_WAVES = WAVES / DIM_WAVES / (PAIRED ? 2 : 1), /* in a row, with the same share of the dims */
    SAVES_LDS = SHAPE.saves_lds,

    DIM = class_limits[DIM_CLASS].dim,
    DIM_V = class_limits[DIM_CLASS].dim_v,
    CHUNKED = SHAPE.dim_chunk != 0,
    DIM_CHUNK = CHUNKED ? SHAPE.dim_chunk : BACKWARD ? DIM : DIM_V,
    LDS_DIM = FALLBACK ? DIM_CHUNK : ROUND_UP(DIM, 64),
};

#include "kernels/gpu/tile.h"

enum {
    THREADS = WAVES * WAVE_LANES,
    ROW_TILES = WAVE_ROWS / TILE,
    COLUMN_TILES = WAVE_COLUMNS / TILE,
    ACC_TILES = DIM_CHUNK / DIM_WAVES / TILE,
    LDS_DEPTHS = SHAPE.in_lds / TILE_DEPTH,
};

/* What is added to the exponent of a weight for frag_p_of(). The planes of fp32 are exact, and dbias has no
 * second product. */
#define EXCESS (TYPE == TYPE_FP32 || PASS == PASS_BIAS ? 0.0F : WEIGHT_EXCESS)
#define EXCESS_LOG2 ((EXCESS - EXCESS * EXCESS / 2) * 1.44269504F)

_Static_assert(THREADS <= GPU_THREADS, "meson.build must allow the shape's threads");

_Static_assert(
    !SAVES_LDS || (DIM_WAVES > 1 && (PAIRED || FP32)),
    "a stream that saves LDS counts on the barrier at which pairs add up their scores, or is staged");

_Static_assert(!GENERAL || WAVE_COLUMNS <= 32, "the bits that mask a row's step fit one word");

#define FOR_EACH_ROW(t, r)  \
    FOR_EACH (t, ROW_TILES) \
        FOR_EACH (r, LANE_ROWS)
#define FOR_EACH_TILE(t, c) \
    FOR_EACH (t, ROW_TILES) \
        FOR_EACH (c, COLUMN_TILES)
#define FOR_EACH_SCORE(t, c, e) \
    FOR_EACH_TILE (t, c)        \
        FOR_EACH (e, TILE_ELEMENTS)

/* A wave's rows against the rows of one step. */
struct scores {
    tile_t tile[ROW_TILES][COLUMN_TILES];
};

/* A wave's rows of the result. */
struct acc {
    tile_t tile[ROW_TILES][ACC_TILES];
};

KERNEL_INLINE void acc_scale(struct acc *acc, int row_tile, const float factors[LANE_ROWS])
{
    FOR_EACH (d, ACC_TILES)
        acc->tile[row_tile][d] *= tile_of_rows(factors);
}
