/* What AMD's tile layers share.
 *
 * All compute the transpose of each product, with the resident rows as the instruction's columns. A lane
 * then has one row of a tile, and the scores come out where the second product takes its weights.
 *
 * None can transpose as it reads shared memory, so the V tile is transposed as it is written. Its
 * unit is one dim of a patch's four rows, 8 bytes. Two dims make a 16-byte write, and the four writes of a
 * patch go to four planes:
 *
 *     plane 0    dims 0 1 | 8 9   | 16 17 | ...     neighbouring lanes write neighbouring cells;
 *     plane 1    dims 2 3 | 10 11 | 18 19 | ...     the planes are 32 bytes out of step, so that the 16 dims
 *     plane 2    dims 4 5 | 12 13 | 20 21 | ...     of a tile fall in all 32 banks
 *     plane 3    dims 6 7 | 14 15 | 22 23 | ...
 */
#pragma once

#define LANE_ROWS 1
#define ROW_LANES (WAVE_LANES / TILE)
#define ROW_LANES_APART TILE
#define TILE_ELEMENTS (TILE * TILE / WAVE_LANES)
#define TILE_RUN TILE_ELEMENTS

#define PLANE_PITCH (LDS_DIM * 2 + 32)
#define V_TILE_BYTES(rows) ((rows) * PLANE_PITCH)

/* Bytes by which a tile's last eight rows are out of step with its first. */
#ifndef V_CHUNK_SKEW
#define V_CHUNK_SKEW 0
#endif

typedef float tile_t __attribute__((ext_vector_type(TILE_ELEMENTS)));

KERNEL_INLINE int element_row(int e)
{
    (void)e;
    return 0;
}

KERNEL_INLINE int element_column(int e)
{
    return e;
}

KERNEL_INLINE uint32_t lane_row(int r)
{
    (void)r;
    return lane_index() % TILE;
}

KERNEL_INLINE uint32_t lane_column(void)
{
    return lane_index() / TILE * TILE_RUN;
}

KERNEL_INLINE int frag_a_row(int i)
{
    (void)i;
    return 0;
}

KERNEL_INLINE void frag_a_arrange(const u32x4 *chunks)
{
    (void)chunks;
}

KERNEL_INLINE uint32_t low_halves(uint32_t first, uint32_t second)
{
    return __builtin_amdgcn_perm(second, first, 0x05040100);
}

KERNEL_INLINE uint32_t high_halves(uint32_t first, uint32_t second)
{
    return __builtin_amdgcn_perm(second, first, 0x07060302);
}

KERNEL_INLINE uint32_t interleave_bytes(uint32_t first, uint32_t second, int half)
{
    return __builtin_amdgcn_perm(second, first, half ? 0x07030602 : 0x05010400);
}

/* `row` is the first of a patch. */
KERNEL_INLINE uint32_t v_tile_offset(uint32_t row, uint32_t dim)
{
    return (row + dim % CHUNK / 2) * PLANE_PITCH + dim / CHUNK * CHUNK_BYTES + dim % 2 * 8 +
           row / CHUNK % 2 * V_CHUNK_SKEW;
}

/* One dim of eight rows. Volatile, or the compiler pairs reads that belong to different operands and then has
 * to move them. */
KERNEL_INLINE u32x4 v_tile_load_chunk(const SHARED char *first)
{
    const u32x2 low = *(const volatile SHARED u32x2 *)first;
    const u32x2 high = *(const volatile SHARED u32x2 *)(first + V_TILE_BYTES(PATCH_ROWS));

    return __builtin_shufflevector(low, high, 0, 1, 2, 3);
}

KERNEL_INLINE void v_tile_store(SHARED char *lds_tile, uint32_t row, uint32_t chunk,
                                const struct patch *patch)
{
    FOR_EACH (plane, 4) {
        uint32_t a = patch->chunk[0][plane], b = patch->chunk[1][plane];
        uint32_t c = patch->chunk[2][plane], d = patch->chunk[3][plane];

        *(SHARED u32x4 *)(lds_tile + v_tile_offset(row, chunk * CHUNK) + plane * PLANE_PITCH) =
            (u32x4){low_halves(a, b), low_halves(c, d), high_halves(a, b), high_halves(c, d)};
    }
}

struct packed_run {
    uint32_t column, words[TILE_ELEMENTS / 2];
};

KERNEL_INLINE struct packed_run tile_pack_row(tile_t tile, int r)
{
    struct packed_run run = {.column = lane_column()};

    (void)r;
    FOR_EACH (i, TILE_ELEMENTS / 2)
        run.words[i] = pack_operands(tile[2 * i], tile[2 * i + 1]);
    return run;
}

/* Cutting a pair of weights short takes one instruction, and rounding them three. So weights are made too
 * large by what a cut takes off on average, which is between 0.36 and 0.72 of their last place. The error
 * then has no bias and is about that of rounding, and a weight that needs no rounding comes out exact. */
#define WEIGHT_EXCESS (TILE_FP16 ? 0.72F * 0x1p-11F : 0.72F * 0x1p-8F)

KERNEL_INLINE uint32_t pack_weights(float low, float high)
{
    if (TILE_FP16)
        return BIT_CAST(uint32_t, __builtin_amdgcn_cvt_pkrtz(low, high));
    return high_halves(BIT_CAST(uint32_t, low), BIT_CAST(uint32_t, high));
}
