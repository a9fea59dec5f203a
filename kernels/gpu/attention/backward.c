/* The two passes that give dq, dk and dv. Each owns its rows of the results, so it needs no atomics and gives
 * the same bits on every run. The second product follows from pair.h's:
 *
 *                      side 0            side 1
 *     PASS_QUERIES                       dq += dS K
 *     PASS_KEYS        dv += P^T dO      dk += dS^T Q
 */
#include "kernels/gpu/attention/pair.h"
#include "kernels/gpu/attention/result.h"

struct memory {
    struct header header;
    struct pair_memory pair;
};

_Static_assert(sizeof(struct memory) <= SHARED_BYTES, "shapes.h must allow the kernel's shared memory");

/* A gradient may be of any size, and fp16 spans few. So each row of dS is multiplied by a power of two, which
 * starts high and falls whenever a number would overflow. */
#define DS_SCALE_START 0x1p60F
#define DS_SCALE_LIMIT 0x1p15F
#define DS_SCALE_TARGET 0x1p11F

struct ds_scales {
    float row[ROW_TILES][LANE_ROWS];
};

KERNEL_INLINE float lane_magnitude(const struct scores *scores, int row_tile, int r)
{
    float magnitude = 0;

    FOR_EACH (c, COLUMN_TILES)
        FOR_EACH (e, TILE_ELEMENTS)
            if (element_row(e) == r)
                magnitude = __builtin_fmaxf(magnitude, __builtin_fabsf(scores->tile[row_tile][c][e]));
    return magnitude;
}

KERNEL_INLINE void ds_scales_lower(struct ds_scales *ds_scales, const struct scores *scores, struct acc *acc)
{
    FOR_EACH (t, ROW_TILES) {
        float factors[LANE_ROWS];

        FOR_EACH (r, LANE_ROWS) {
            float headroom = DS_SCALE_TARGET * fast_reciprocal(row_max(lane_magnitude(scores, t, r)));
            float scale = __builtin_fminf(ds_scales->row[t][r],
                                          BIT_CAST(float, BIT_CAST(uint32_t, headroom) & 0x7F800000));

            factors[r] = scale * fast_reciprocal(ds_scales->row[t][r]);
            ds_scales->row[t][r] = scale;
        }
        acc_scale(acc, t, factors);
    }
}

KERNEL_INLINE void ds_scales_apply(struct ds_scales *ds_scales, struct scores *scores, struct acc *acc)
{
    bool overflows = false;

    FOR_EACH_ROW (t, r)
        overflows |= lane_magnitude(scores, t, r) * ds_scales->row[t][r] > DS_SCALE_LIMIT;
    if (UNLIKELY(wave_any(overflows)))
        ds_scales_lower(ds_scales, scores, acc);
    FOR_EACH_TILE (t, c)
        scores->tile[t][c] *= tile_of_rows(ds_scales->row[t]);
}

KERNEL_INLINE bool wave_has_result(const struct block *block)
{
    return KEYS_RESIDENT || wave_has_ds(block);
}

KERNEL_INLINE void gradients_add(struct pair *pair, const struct block *block, struct ds_scales *ds_scales,
                                 struct acc *acc)
{
    stream_await_first();
    for (; steps_remain(&pair->stream.steps); stream_advance(&pair->stream)) {
        struct scores scores;

        pair_step(pair, block, &scores);
        if (TILE_FP16 && wave_has_ds(block))
            ds_scales_apply(ds_scales, &scores, acc);
        if (wave_has_result(block))
            stream_mma_ab(&pair->stream, block, &scores, KEYS_RESIDENT ? 1 - own_side(block) : 0, acc);
    }
}

KERNEL_INLINE void gradients_store(const struct block *block, const struct ds_scales *ds_scales,
                                   struct acc *acc)
{
    const struct job *job = block->job;
    float factor = wave_has_ds(block) ? job->scale : job->dropout_threshold != 0 ? job->dropout_scale : 1;

    FOR_EACH (t, ROW_TILES) {
        float factors[LANE_ROWS];

        FOR_EACH (r, LANE_ROWS)
            factors[r] = factor / (1 << BWD_P_EXPONENT(TYPE)) *
                         (TILE_FP16 && wave_has_ds(block) ? fast_reciprocal(ds_scales->row[t][r]) : 1);
        acc_scale(acc, t, factors);
    }
    acc_store(block, acc,
              !KEYS_RESIDENT      ? &job->dq
              : wave_has_p(block) ? &job->dv
                                  : &job->dk,
              side_dims(job, !wave_has_ds(block)));
}

KERNEL void attention(struct attention_arguments arguments)
{
    SHARED struct memory *memory = (SHARED struct memory *)gpu_shared;
    struct block block = block_open(&memory->header, &arguments, KERNEL_ARGUMENTS(attention));
    struct acc acc = {0};
    struct ds_scales ds_scales;
    struct pair pair;

    block_tile_open(&block);
    if (block_tile_is_empty(block.block_tile))
        return;
    FOR_EACH_ROW (t, r)
        ds_scales.row[t][r] = DS_SCALE_START;

    struct range columns = range_uniform(block.block_tile->columns);
    if (KEYS_RESIDENT) {
        pair_load_resident(&pair, &block, &memory->pair);
        for (int32_t head = uniform(block.block_tile->heads.begin);
             head < uniform(block.block_tile->heads.end); head++) {
            pair_open(&pair, &block, &memory->pair, head, columns);
            gradients_add(&pair, &block, &ds_scales, &acc);
        }
    } else {
        pair_open(&pair, &block, &memory->pair, block.block_tile->kv_head, columns);
        pair_load_resident(&pair, &block, &memory->pair);
        gradients_add(&pair, &block, &ds_scales, &acc);
    }
    if (wave_has_result(&block))
        gradients_store(&block, &ds_scales, &acc);
}
