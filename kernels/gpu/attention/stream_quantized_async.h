/* stream.h for an 8-bit cache, with asynchronous copies into a ring of LDS tiles. The codes stay as they are
 * until a wave loads them for a product, so they take half of the shared memory's space and bandwidth.
 *
 * Each wave fetches its share of a step's keys. In decode those are the keys that it multiplies, so it waits
 * for no other wave. */
#pragma once

#include "kernels/gpu/attention/fetch_codes.h"
#include "kernels/gpu/attention/resident.h"

enum {
    RING = STEP_LEAD,
    STREAM_PARITIES = 1,
    WAVES_APART = PASS == PASS_DECODE && DIM_WAVES == 1,
};

struct stream_memory {
    char lds_tile[RING][B_TILE_BYTES(STEP)] __attribute__((aligned(128)));
    struct step_scales scales[RING];
    struct key_row first_rows[WAVES][2][WAVE_LANES][RUNS]; /* of the runs of a wave's shares, in each side */
};

struct stream {
    SHARED struct stream_memory *memory;
    struct steps steps;
    struct side_layout layouts[2];
    int32_t looked_up; /* the first column of the steps that first_rows are for */
    uint32_t even;     /* a bit for each of those steps */
    uint32_t slot;
    uint32_t type;
};

/* A load of the page table arrives only after the copies before it. So a wave looks up many steps at once,
 * one in each lane. */
KERNEL_INLINE void stream_look_up(struct stream *stream, const struct block *block, int32_t column)
{
    const int32_t first_column = column + (int32_t)lane_index() * STEP;
    bool even = first_column < stream->steps.end;

    wave_barrier();
    FOR_EACH (run, RUNS) {
        const int32_t key = first_column + (int32_t)block->wave * SHARE_KEYS + run * RUN_KEYS;
        const struct key_place place = clamped_key_place(block, key);

        FOR_EACH (side, 2)
            stream->memory->first_rows[block->wave][side][lane_index()][run] = key_row_at(block, side, place);
        even &= run_is_even(block, key, place);
    }
    stream->even = (uint32_t)wave_ballot(even);
    stream->looked_up = column;
    wave_barrier();
}

/* Fetches the step that is `count` ahead. */
KERNEL_INLINE void stream_fetch(struct stream *stream, const struct block *block, uint32_t count,
                                uint32_t slot)
{
    SHARED struct stream_memory *memory = stream->memory;
    const int32_t column = steps_column(&stream->steps, count);
    uint32_t number = (uint32_t)(column - stream->looked_up) / STEP;

    if (UNLIKELY(number >= WAVE_LANES || !(stream->even >> number & 1))) {
        if (column >= stream->steps.end)
            return;
        if (number >= WAVE_LANES) {
            stream_look_up(stream, block, column);
            number = 0;
        }
        if (!(stream->even >> number & 1)) {
            share_fetch_uneven(block, column, memory->lds_tile[slot], &memory->scales[slot]);
            return;
        }
    }

    const struct share_rows rows[] = {share_rows_of(memory->first_rows[block->wave][0][number]),
                                      share_rows_of(memory->first_rows[block->wave][1][number])};
    FOR_EACH (side, 2)
        share_fetch(block, side, &stream->layouts[side], &rows[side], memory->lds_tile[slot],
                    &memory->scales[slot]);
}

KERNEL_INLINE void stream_open(struct stream *stream, const struct block *block,
                               SHARED struct stream_memory *memory, int32_t head, const struct steps *steps)
{
    (void)head;
    *stream = (struct stream){
        .memory = memory,
        .steps = *steps,
        .layouts = {side_layout_of(block, 0), side_layout_of(block, 1)},
        .looked_up = steps_column(steps, 0) - WAVE_LANES * STEP,
        .type = wave_uniform(block->job->k.type),
    };
    NO_UNROLL for (uint32_t slot = 0; slot < RING - 1; slot++)
    {
        stream_fetch(stream, block, slot, slot);
        copies_end_group();
    }
}

KERNEL_INLINE void stream_await_first(void)
{
}

KERNEL_INLINE const SHARED char *wave_lds_tile(const struct stream *stream, const struct block *block)
{
    return stream->memory->lds_tile[stream->slot] + B_TILE_BYTES(wave_first_column(block));
}

KERNEL_INLINE void codes_mma_abt(const struct block *block, const struct resident *resident,
                                 const SHARED char *lds_tile, uint32_t type, struct scores *scores)
{
    *scores = (struct scores){0};
    FOR_EACH (depth, DEPTHS) {
        const struct a_planes a = resident_depth(block, resident, depth);

        FOR_EACH (c, COLUMN_TILES) {
            const struct frag_b frag_b = frag_b_of_codes(lds_tile, c, wave_depth(block, depth), type);

            FOR_EACH (t, ROW_TILES)
                scores->tile[t][c] = mma_abt(scores->tile[t][c], &a.frag[t][0], &frag_b);
        }
    }
    FOR_EACH_TILE (t, c)
        scores->tile[t][c] *= code_unit(type);
}

KERNEL_INLINE void codes_mma_ab(const struct block *block, const struct scores *weights,
                                const SHARED char *lds_tile, uint32_t type, struct acc *acc)
{
    FOR_EACH (c, COLUMN_TILES) {
        struct frag_p frag_p[ROW_TILES];

        FOR_EACH (t, ROW_TILES)
            frag_p[t] = frag_p_of(weights->tile[t][c]);
        FOR_EACH (pair, ACC_TILES / 2) {
            const u32x4 codes = v_codes_load(lds_tile, c, wave_dim_share(block) * ACC_TILES + 2 * pair);

            FOR_EACH (i, 2) {
                const struct frag_v frag_v = frag_v_of_codes(i ? codes.hi : codes.lo, type);

                FOR_EACH (t, ROW_TILES)
                    acc->tile[t][2 * pair + i] = mma_ab(acc->tile[t][2 * pair + i], &frag_p[t], &frag_v);
            }
        }
    }
}

/* Once past the barrier, every wave has finished with the step before, whose LDS tile is then refilled. */
KERNEL_INLINE void stream_mma_abt(struct stream *stream, const struct block *block,
                                  const struct resident *resident, uint32_t side, struct scores *scores)
{
    (void)side;
    COPIES_AWAIT(RING - 2);
    if (WAVES_APART)
        wave_barrier();
    else
        shared_barrier();
    stream_fetch(stream, block, RING - 1, (stream->slot ?: RING) - 1);
    copies_end_group();

    const SHARED char *lds_tile = wave_lds_tile(stream, block);
    if (stream->type == TYPE_INT8)
        codes_mma_abt(block, resident, lds_tile, TYPE_INT8, scores);
    else if (stream->type == TYPE_FP8_E4M3)
        codes_mma_abt(block, resident, lds_tile, TYPE_FP8_E4M3, scores);
    else
        codes_mma_abt(block, resident, lds_tile, TYPE_FP8_E4M3_FNUZ, scores);
}

KERNEL_INLINE void stream_barrier(struct stream *stream, const struct block *block)
{
    (void)stream, (void)block;
    if (DIM_WAVES > 1)
        shared_barrier();
}

KERNEL_INLINE void stream_mma_ab(const struct stream *stream, const struct block *block,
                                 const struct scores *weights, uint32_t side, struct acc *acc)
{
    const SHARED char *lds_tile = wave_lds_tile(stream, block);

    (void)side;
    if (stream->type == TYPE_INT8)
        codes_mma_ab(block, weights, lds_tile, TYPE_INT8, acc);
    else if (stream->type == TYPE_FP8_E4M3)
        codes_mma_ab(block, weights, lds_tile, TYPE_FP8_E4M3, acc);
    else
        codes_mma_ab(block, weights, lds_tile, TYPE_FP8_E4M3_FNUZ, acc);
}

KERNEL_INLINE void stream_advance(struct stream *stream)
{
    steps_advance(&stream->steps);
    stream->slot = stream->slot + 1 < RING ? stream->slot + 1 : 0;
}

KERNEL_INLINE void stream_complete(const struct block *block, struct acc *acc)
{
    FOR_EACH (t, ROW_TILES)
        FOR_EACH (d, ACC_TILES)
            acc->tile[t][d] = tile_in_dim_order(acc->tile[t][d]) * code_unit(block->job->k.type);
}

KERNEL_INLINE const SHARED struct step_scales *stream_scales(const struct stream *stream)
{
    return &stream->memory->scales[stream->slot];
}

KERNEL_INLINE uint32_t stream_parity(const struct stream *stream)
{
    (void)stream;
    return 0;
}
