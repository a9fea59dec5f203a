/* Writes a block tile's rows of out, dq, dk or dv, which are of the kernel's type or fp32, or over an 8-bit
 * cache of any float type. */
#pragma once

#include "kernels/gpu/attention/block_tile.h"

/* 1, 2, 4 or 8 words, in as few stores as they fit. */
KERNEL_INLINE void words_store(uint64_t address, const uint32_t *words, int count)
{
    if (count == 1)
        *(GLOBAL uint32_t *)(uintptr_t)address = words[0];
    if (count == 2)
        *(GLOBAL u32x2 *)(uintptr_t)address = (u32x2){words[0], words[1]};
    FOR_EACH (i, count / 4)
        ((GLOBAL u32x4 *)(uintptr_t)address)[i] =
            (u32x4){words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
}

/* How far along the heads a split's results lie. See struct merge_splits_arguments. */
KERNEL_INLINE int32_t split_heads(const struct block *block)
{
    return (int32_t)block->block_tile->split * block->job->heads;
}

/* A resident row, as the results have it. */
KERNEL_INLINE struct row result_row(const struct block *block, int row_tile, int r)
{
    struct row row = resident_row(block, row_tile, r);

    if (PASS == PASS_FORWARD)
        row.head += split_heads(block);
    /* Each head block has a dk and a dv of its own; see head_splits.h. */
    if (KEYS_RESIDENT)
        row.head += (int32_t)block->block_tile->head_block * block->job->count * block->job->kv_heads;
    return row;
}

/* One row of a result. */
struct out_row {
    uint64_t address;
    int64_t stride;
    int32_t dims;         /* 0 if the row is not real */
    uint32_t narrow_type; /* if the result is not fp32 */
};

KERNEL_INLINE struct out_row out_row_of(const struct block *block, const struct view *view, struct row row,
                                        int32_t dims)
{
    return (struct out_row){row_address(block, view, row), view->column, row.real ? dims : 0,
                            QUANTIZED ? view->type : TYPE};
}

KERNEL_INLINE bool result_is_fp32(const struct view *view)
{
    return TYPE == TYPE_FP32 || ((!BACKWARD || KEYS_RESIDENT) && view->type == TYPE_FP32);
}

KERNEL_INLINE uint32_t out_row_pack(const struct out_row *out_row, float low, float high)
{
    return QUANTIZED && out_row->narrow_type == TYPE_BF16 ? pack_bf16(low, high) : pack_operands(low, high);
}

/* Stores `count` values, 2, 4 or 8, from `dim` on, which is a multiple of that. */
KERNEL_INLINE void out_row_store(const struct out_row *out_row, bool fp32, int32_t dim, const float *values,
                                 int count)
{
    uint32_t words[CHUNK];

    if (FALLBACK) {
        struct view row = {.address = out_row->address, .type = fp32 ? TYPE_FP32 : out_row->narrow_type};
        f32x8 rest = 0;

        FOR_EACH (i, count)
            rest[i] = values[i];
        NO_UNROLL for (int32_t i = dim; i < MIN(dim + count, out_row->dims); i++)
        {
            view_store(&row, i * out_row->stride, rest[0]);
            rest = __builtin_shufflevector(rest, rest, 1, 2, 3, 4, 5, 6, 7, 7);
        }
        return;
    }
    FOR_EACH (i, fp32 ? count : count / 2)
        words[i] =
            fp32 ? BIT_CAST(uint32_t, values[i]) : out_row_pack(out_row, values[2 * i], values[2 * i + 1]);
    if (dim < out_row->dims)
        words_store(out_row->address + (uint32_t)dim * (fp32 ? 4 : 2), words, fp32 ? count : count / 2);
}

KERNEL_INLINE void acc_store_as(const struct block *block, const struct acc *acc, const struct view *view,
                                int32_t dims, bool fp32)
{
    int32_t first = wave_first_dim(block) + (int32_t)lane_column();

    FOR_EACH (t, ROW_TILES) {
        struct out_row out_rows[LANE_ROWS];

        FOR_EACH (r, LANE_ROWS)
            out_rows[r] = out_row_of(block, view, result_row(block, t, r), dims);
        FOR_EACH (d, ACC_TILES) {
            if (!FALLBACK && !QUANTIZED && !fp32) {
                FOR_EACH (r, LANE_ROWS) {
                    struct packed_run run = tile_pack_row(acc->tile[t][d], r);
                    int32_t dim = wave_first_dim(block) + d * TILE + (int32_t)run.column;

                    if (dim < out_rows[r].dims)
                        words_store(out_rows[r].address + (uint32_t)dim * 2, run.words,
                                    ARRAY_SIZE(run.words));
                }
                continue;
            }
            FOR_EACH (run, TILE_ELEMENTS / TILE_RUN) {
                int e = run * TILE_RUN;
                float values[TILE_RUN];

                FOR_EACH (i, TILE_RUN)
                    values[i] = acc->tile[t][d][e + i];
                out_row_store(&out_rows[element_row(e)], fp32, first + d * TILE + element_column(e), values,
                              TILE_RUN);
            }
        }
    }
}

KERNEL_INLINE void acc_store(const struct block *block, const struct acc *acc, const struct view *view,
                             int32_t dims)
{
    if (result_is_fp32(view))
        acc_store_as(block, acc, view, dims, true);
    else
        acc_store_as(block, acc, view, dims, false);
}
