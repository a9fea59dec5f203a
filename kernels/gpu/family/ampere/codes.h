/* The operands of tile.h's products from an 8-bit cache's codes in shared memory, which become fp16 in the
 * registers of the wave that multiplies them. kernels/quantize.h has the formats.
 *
 * A row of the LDS tile holds a key's codes of K, and then those of V. A piece is 16 codes. */
#pragma once

#include "kernels/quantize.h"

#define PIECE CHUNK_BYTES
#define SIDE_PIECES (LDS_DIM / PIECE)
#define BOTH_HALVES(bits) ((bits) * 0x00010001U)

typedef _Float16 fp16x2 __attribute__((ext_vector_type(2)));

/* Two bytes of a word as fp16. An e4m3 code comes out code_unit() times too small. */
KERNEL_INLINE uint32_t codes_to_pair(uint32_t codes, uint32_t first, uint32_t second, uint32_t type)
{
    enum {
        FROM_SECOND_WORD = 0x4040,
        SIGN_OF_BYTE = 0x8080,
    };
    const uint32_t bytes = first | second << 8;

    /* An int8 plus 128 is the lower byte of an fp16 from 1,024 up. */
    if (type == TYPE_INT8) {
        const uint32_t pair = permute_bytes(codes ^ 0x80808080, 0x64, bytes | FROM_SECOND_WORD);

        return BIT_CAST(uint32_t, BIT_CAST(fp16x2, pair) - (_Float16)(1024 + 128));
    }

    const uint32_t pair = permute_bytes(codes, 0, bytes * 0x11 | SIGN_OF_BYTE) << 7 & BOTH_HALVES(0xBF80);
    if (type == TYPE_FP8_E4M3_FNUZ) {
        const uint32_t nans =
            pair & ~((pair & BOTH_HALVES(0x3F80)) + BOTH_HALVES(0x7FFF)) & BOTH_HALVES(0x8000);

        return pair | (nans - (nans >> 7));
    }

    /* Only NaN's code, which reads as 1.875, overflows. Infinity times zero is NaN. */
    const fp16x2 numbers = BIT_CAST(fp16x2, pair);
    return BIT_CAST(uint32_t, __builtin_elementwise_fma(numbers * (_Float16)36000, (fp16x2)0, numbers));
}

/* Two rows of these loads meet in a bank. Copies that kept them apart would part a sector's two pieces, which
 * measures slower. */
KERNEL_INLINE struct frag_b frag_b_of_codes(const SHARED char *lds_tile, uint32_t tile, uint32_t depth,
                                            uint32_t type)
{
    const SHARED char *first =
        lds_tile + b_tile_offset(lane_index() / 4, lane_index() / 2 % 2) + lane_index() % 2 * CHUNK;
    struct frag_b frag_b;

    FOR_EACH (half, 2) {
        const u32x2 codes = *(const SHARED u32x2 *)b_tile_move(first, tile * TILE + half * 8, 2 * depth);

        FOR_EACH (i, 4)
            frag_b.half[half][i] = codes_to_pair(codes[i / 2], i % 2 * 2, i % 2 * 2 + 1, type);
    }
    return frag_b;
}

/* The codes of two tiles of V's dims, from an even one on. */
KERNEL_INLINE u32x4 v_codes_load(const SHARED char *lds_tile, uint32_t tile, uint32_t dim_tile)
{
    return frag_v_load(lds_tile, tile, (SIDE_PIECES + dim_tile) / 2).words;
}

/* ldmatrix moves pairs of dims as one. So the product has the even dims in its first eight columns and the
 * odd ones in its last, until tile_in_dim_order(). */
KERNEL_INLINE struct frag_v frag_v_of_codes(u32x2 codes, uint32_t type)
{
    struct frag_v frag_v;

    FOR_EACH (i, 4)
        frag_v.words[i] = codes_to_pair(codes[i % 2], i / 2, i / 2 + 2, type);
    return frag_v;
}

KERNEL_INLINE tile_t tile_in_dim_order(tile_t tile)
{
    tile_t ordered;

    FOR_EACH (e, TILE_ELEMENTS) {
        const uint32_t column = lane_column() + element_column(e), lane = (lane_index() & ~3U) + column / 4;
        const int from = e % 2 * 4 + element_row(e) * 2;
        const float first = wave_read_float(tile[from], lane), second = wave_read_float(tile[from + 1], lane);

        ordered[e] = column & 2 ? second : first;
    }
    return ordered;
}
