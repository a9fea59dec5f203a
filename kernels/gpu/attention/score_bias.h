/* The bias of a wave's scores. A 16-bit bias with aligned rows is loaded in the runs that a lane has side by
 * side. Any other, a step that passes the last column, and the transposed tiles of PASS_KEYS are loaded an
 * element at a time. */
#pragma once

#include "kernels/gpu/attention/source.h"

enum {
    RUN_WORDS = TILE_RUN / 2
};

struct bias_loader {
    int32_t runs_end; /* the columns below this can be loaded in runs; -1 if the bias is fp32 */
    bool fp16;        /* and not bf16, if it has 16 bits and the variant is QUANTIZED */
    uint32_t words[ROW_TILES][COLUMN_TILES][TILE_ELEMENTS]; /* an element in each, or from runs two */
};

KERNEL_INLINE int32_t bias_runs_end(const struct block *block)
{
    const struct view *bias = &block->job->bias;
    const uint64_t offsets = bias->address | (uint64_t)(bias->batch | bias->head | bias->row) * 2;

    return uniform(bias->type == TYPE_FP32                              ? -1
                   : bias->column == 1 && offsets % (TILE_RUN * 2) == 0 ? source_length(block)
                                                                        : 0);
}

KERNEL_INLINE bool bias_is_fp32(const struct bias_loader *loader)
{
    return TYPE == TYPE_FP32 || loader->runs_end < 0;
}

KERNEL_INLINE const GLOBAL char *bias_row(const struct block *block, int row_tile, int r)
{
    return (const GLOBAL char *)(uintptr_t)wave_row_table(block)->bias[row_tile * TILE + lane_row(r)];
}

KERNEL_INLINE bool bias_is_in_runs(const struct bias_loader *loader, int32_t first)
{
    return !KEYS_RESIDENT && TYPE != TYPE_FP32 && first + WAVE_COLUMNS <= loader->runs_end;
}

KERNEL_INLINE void bias_load_runs(struct bias_loader *loader, const struct block *block, int32_t first)
{
    typedef uint32_t run_t __attribute__((ext_vector_type(RUN_WORDS)));

    FOR_EACH_TILE (t, c) {
        FOR_EACH (run, TILE_ELEMENTS / TILE_RUN) {
            const int e = run * TILE_RUN;
            const GLOBAL uint16_t *start = (const GLOBAL uint16_t *)bias_row(block, t, element_row(e)) +
                                           ((uint32_t)first + lane_column());
            const run_t words = *(const GLOBAL run_t *)(start + c * TILE + element_column(e));

            FOR_EACH (i, RUN_WORDS)
                loader->words[t][c][run * RUN_WORDS + i] = words[i];
        }
    }
}

/* An address stops moving at the last column. The window hides those past it. */
KERNEL_INLINE void bias_load_elements(struct bias_loader *loader, const struct block *block, int32_t first,
                                      bool fp32)
{
    const int64_t stride = (KEYS_RESIDENT ? block->job->bias.row : block->job->bias.column) * (fp32 ? 4 : 2);
    const int32_t start = MIN(score_column(first, 0, 0), source_length(block) - 1),
                  left = source_length(block) - start;

    FOR_EACH_ROW (t, r) {
        const GLOBAL char *at = bias_row(block, t, r) + start * stride;
        int column = 0;

        FOR_EACH (c, COLUMN_TILES) {
            FOR_EACH (e, TILE_ELEMENTS) {
                const int next = c * TILE + element_column(e);

                if (element_row(e) != r)
                    continue;
                at += next < left ? (next - column) * stride : 0;
                column = next;
                loader->words[t][c][e] = fp32 ? *(const GLOBAL uint32_t *)at : *(const GLOBAL uint16_t *)at;
                schedule_barrier();
            }
        }
    }
}

KERNEL_INLINE void bias_load(struct bias_loader *loader, const struct block *block, int32_t first)
{
    if (bias_is_in_runs(loader, first))
        bias_load_runs(loader, block, first);
    else if (bias_is_fp32(loader))
        bias_load_elements(loader, block, first, true);
    else
        bias_load_elements(loader, block, first, false);
}

KERNEL_INLINE float bias_to_float(const struct bias_loader *loader, uint32_t word, int half)
{
    if (QUANTIZED ? loader->fp16 : TILE_FP16)
        return fp16_to_float((uint16_t)(word >> 16 * half));
    return BIT_CAST(float, half ? word & 0xFFFF0000 : word << 16);
}

/* Multiplies the scores by `factor` and adds the loaded bias. */
KERNEL_INLINE void bias_apply(const struct bias_loader *loader, int32_t first, float factor,
                              struct scores *scores)
{
    if (bias_is_in_runs(loader, first)) {
        FOR_EACH_SCORE (t, c, e)
            scores->tile[t][c][e] =
                scores->tile[t][c][e] * factor + bias_to_float(loader, loader->words[t][c][e / 2], e % 2);
    } else if (bias_is_fp32(loader)) {
        FOR_EACH_SCORE (t, c, e)
            scores->tile[t][c][e] = scores->tile[t][c][e] * factor + BIT_CAST(float, loader->words[t][c][e]);
    } else {
        FOR_EACH_SCORE (t, c, e)
            scores->tile[t][c][e] =
                scores->tile[t][c][e] * factor + bias_to_float(loader, loader->words[t][c][e], 0);
    }
}
