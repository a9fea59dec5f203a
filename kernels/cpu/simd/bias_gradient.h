/* dbias. A unit owns a block of it, and its steps go through every tile that adds to that block: one, or all
 * of them along each axis where the bias is broadcast. */
#pragma once

#include "kernels/cpu/simd/gradient.h"

struct bias_gradient {
    const struct cpu_tiling *tiling;
    struct bias_axis axes[BIAS_AXES];
    int64_t block[BIAS_AXES];
    struct gradient gradient;
    CACHE_ALIGNED float sums[CPU_TILE_ROWS][CPU_BLOCK_KEYS];
};

_Static_assert(sizeof(struct bias_gradient) <= CPU_STATE_BYTES, "a unit's state holds the bias's gradient");

static int64_t bias_gradient_begin(const struct cpu_tiling *tiling, void *state, int64_t unit)
{
    struct bias_gradient *bias = state;
    int64_t steps = 1;

    gradient_start(&bias->gradient, tiling->job);
    bias->tiling = tiling;
    for (int i = 0; i < BIAS_AXES; i++) {
        bias->axes[i] = bias_axis_of(tiling, i);
        bias->block[i] = bias->axes[i].summed ? 0 : index_take(&unit, bias->axes[i].blocks);
        steps *= bias->axes[i].summed ? bias->axes[i].blocks : 1;
    }
    memset(bias->sums, 0, CLAMP(tiling->job->seq_q, 1, CPU_TILE_ROWS) * sizeof(bias->sums[0]));
    return steps;
}

static void bias_gradient_add(struct bias_gradient *bias, const struct tile *tile)
{
    struct lines dscores = gradient_tile_lines(&bias->gradient, tile, bias->gradient.dscores);

    for (int row = 0; row < dscores.count; row++) {
        float *sums = bias->sums[bias->axes[BIAS_ROW].summed ? 0 : row] + tile->column;

        for (int i = 0; i < dscores.length; i += LANES)
            vec_store(sums + i, vec_load(sums + i) + lines_load(dscores, row, i));
    }
}

static void bias_gradient_step(void *state, int64_t step)
{
    struct bias_gradient *bias = state;
    struct gradient *gradient = &bias->gradient;
    int64_t at[BIAS_AXES];

    for (int i = 0; i < BIAS_AXES; i++)
        at[i] = bias->axes[i].summed ? index_take(&step, bias->axes[i].blocks) : bias->block[i];
    int32_t head = (int32_t)at[BIAS_HEAD];

    gradient->span = span_of(gradient->job, (int32_t)at[BIAS_BATCH]);
    row_block_select(&gradient->rows, (struct range){0, gradient->span.queries},
                     (struct range){head, head + 1}, CPU_TILE_ROWS, at[BIAS_ROW]);
    struct range rows = {0, gradient->rows.count};
    struct range keys =
        range_block((struct range){0, gradient->span.keys}, bias->tiling->block_keys, at[BIAS_COLUMN]);
    struct tiles tiles = gradient_tiles(gradient, bias->tiling, rows, keys);
    if (!tiles_remain(&tiles))
        return;

    gradient_load_rows(gradient);
    gradient_load_keys(gradient, head / bias->tiling->group, keys);
    while (tiles_remain(&tiles)) {
        struct tile tile = gradient_take_tile(gradient, &tiles, GRADIENT_OF_SCORES);

        bias_gradient_add(bias, &tile);
    }
}

static void bias_gradient_end(void *state)
{
    struct bias_gradient *bias = state;
    const struct job *job = bias->gradient.job;
    struct range all_queries = {0, bias->axes[BIAS_ROW].summed ? 1 : (int32_t)job->seq_q};
    struct range queries = range_block(all_queries, CPU_TILE_ROWS, bias->block[BIAS_ROW]);
    struct range keys = range_block((struct range){0, (int32_t)job->seq_k}, bias->tiling->block_keys,
                                    bias->block[BIAS_COLUMN]);

    for (int row = 0; row < range_length(queries); row++) {
        struct line line =
            line_of(&job->dbias, bias->block[BIAS_BATCH], bias->block[BIAS_HEAD], queries.begin + row);
        float *sums = bias->sums[row];
        bool summed = bias->axes[BIAS_COLUMN].summed;

        for (int i = 1; summed && i < range_length(keys); i++)
            sums[0] += sums[i];
        line_write(line_after(line, keys.begin), sums, summed ? 1 : range_length(keys), 1);
    }
}
