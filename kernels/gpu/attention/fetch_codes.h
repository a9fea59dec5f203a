/* Asynchronous copies of a wave's share of a step's keys, from an 8-bit cache to shared memory. */
#pragma once

#include "kernels/gpu/attention/source.h"
#include FAMILY_HEADER(codes.h)

enum {
    SHARE_KEYS = STEP / WAVES,
    SHARE_PIECES = SHARE_KEYS * SIDE_PIECES, /* of one side */
    ROUNDS = DIV_UP(SHARE_PIECES, WAVE_LANES),
    ROUNDS_ALIKE = WAVE_LANES % SIDE_PIECES == 0 && SHARE_PIECES % WAVE_LANES == 0,
    /* A run is consecutive keys that take one lookup in the block table. 16 fit in one of vLLM's pages. */
    RUN_KEYS = MIN(SHARE_KEYS, 16),
    RUNS = SHARE_KEYS / RUN_KEYS,
};

_Static_assert(SHARE_KEYS <= WAVE_LANES, "a lane looks up one key of a share");
_Static_assert(RUNS == 1 || (ROUNDS_ALIKE && ROUNDS % RUNS == 0), "a round of copies stays within a run");

/* The addresses of a key's row in K or in V, and of its scale. */
struct key_row {
    uint64_t codes __attribute__((aligned(16))), scale;
};

KERNEL_INLINE const struct view *side_codes(const struct job *job, uint32_t side)
{
    return side ? &job->v : &job->k;
}

KERNEL_INLINE const struct view *side_scales(const struct job *job, uint32_t side)
{
    return side ? job_v_scale(job) : &job->k_scale;
}

/* As in a source, a key past the end is the last key again. */
KERNEL_INLINE struct key_place clamped_key_place(const struct block *block, int32_t key)
{
    return span_key_place(block->job, &block->block_tile->span, MIN(key, source_length(block) - 1));
}

KERNEL_INLINE struct key_row key_row_at(const struct block *block, uint32_t side, struct key_place place)
{
    const int32_t head = block->block_tile->kv_head;

    return (struct key_row){
        (uintptr_t)VIEW_AT(char, side_codes(block->job, side), place.batch, head, place.row, 0),
        (uintptr_t)VIEW_AT(float, side_scales(block->job, side), place.batch, head, place.row, 0),
    };
}

KERNEL_INLINE bool side_has_whole_pieces(const struct job *job, uint32_t side)
{
    const struct view *view = side_codes(job, side);

    return (view->address | (uint64_t)(view->batch | view->head | view->row | side_dims(job, side))) %
               PIECE ==
           0;
}

/* Whether share_fetch() can copy the run that starts with this key: its rows lie evenly, in aligned pieces.
 */
KERNEL_INLINE bool run_is_even(const struct block *block, int32_t key, struct key_place place)
{
    const struct job *job = block->job;

    return key + RUN_KEYS <= source_length(block) &&
           (!source_is_paged(block) || place.row + RUN_KEYS <= job->page_size) &&
           side_has_whole_pieces(job, 0) && side_has_whole_pieces(job, 1);
}

/* A lane's piece in one round of copies. If the pieces do not go round, the last is copied again. */
struct piece {
    uint32_t key, number;
};

KERNEL_INLINE struct piece lane_piece(int round)
{
    const uint32_t index = MIN(round * WAVE_LANES + lane_index(), SHARE_PIECES - 1);

    return (struct piece){index / SIDE_PIECES, index % SIDE_PIECES};
}

KERNEL_INLINE SHARED char *piece_target(const struct block *block, SHARED char *lds_tile, uint32_t side,
                                        struct piece piece)
{
    return lds_tile + b_tile_offset(block->wave * SHARE_KEYS + piece.key, side * SIDE_PIECES + piece.number);
}

/* Where in a row `size` codes from `dim` on lie: past its end, its last codes again. */
KERNEL_INLINE uint32_t codes_offset(const struct block *block, uint32_t side, uint32_t dim, uint32_t size)
{
    return MIN(dim, (uint32_t)side_dims(block->job, side) - size);
}

KERNEL_INLINE void scale_fetch(const struct block *block, SHARED struct step_scales *scales, uint32_t side,
                               uint64_t from)
{
    copy_float_async(&scales->side[side][block->wave * SHARE_KEYS + lane_index() % SHARE_KEYS],
                     (const GLOBAL float *)from);
}

/* How a side's rows lie, for share_fetch(). */
struct side_layout {
    int64_t stride;
    uint64_t lane_codes, lane_scale; /* from a run's first row to this lane's first piece, and to its scale */
};

KERNEL_INLINE uint64_t piece_offset(const struct block *block, uint32_t side, int64_t stride,
                                    struct piece piece)
{
    return (uint64_t)(piece.key * stride) + codes_offset(block, side, piece.number * PIECE, PIECE);
}

KERNEL_INLINE struct side_layout side_layout_of(const struct block *block, uint32_t side)
{
    const int64_t stride = side_codes(block->job, side)->row;

    return (struct side_layout){stride, piece_offset(block, side, stride, lane_piece(0)),
                                lane_index() % RUN_KEYS * (uint64_t)side_scales(block->job, side)->row *
                                    sizeof(float)};
}

/* In K or in V: the address of each run's first row, and of the first scale of this lane's run. */
struct share_rows {
    uint64_t codes[RUNS], scale;
};

KERNEL_INLINE struct share_rows share_rows_of(const SHARED struct key_row *firsts)
{
    struct share_rows rows = {.scale = firsts[lane_index() % SHARE_KEYS / RUN_KEYS].scale};

    FOR_EACH (run, RUNS)
        rows.codes[run] = firsts[run].codes;
    return rows;
}

KERNEL_INLINE void share_fetch(const struct block *block, uint32_t side, const struct side_layout *layout,
                               const struct share_rows *rows, SHARED char *lds_tile,
                               SHARED struct step_scales *scales)
{
    enum {
        ROUND_KEYS = WAVE_LANES / SIDE_PIECES,
        RUN_ROUNDS = ROUNDS / RUNS,
    };
    SHARED char *to = piece_target(block, lds_tile, side, lane_piece(0));

    scale_fetch(block, scales, side, rows->scale + layout->lane_scale);
    FOR_EACH (run, RUNS) {
        const GLOBAL char *from = (const GLOBAL char *)rows->codes[run] + layout->lane_codes;

        FOR_EACH (i, RUN_ROUNDS) {
            if (ROUNDS_ALIKE)
                copy_chunk_async(b_tile_move(to, run * RUN_KEYS + i * ROUND_KEYS, 0), from);
            else
                copy_chunk_async(piece_target(block, lds_tile, side, lane_piece(i)),
                                 (const GLOBAL char *)rows->codes[run] +
                                     piece_offset(block, side, layout->stride, lane_piece(i)));
            from += ROUND_KEYS * layout->stride;
        }
    }
}

/* For any share. Each lane looks up one key, and the copies are of half a piece. */
KERNEL_INLINE void share_fetch_uneven(const struct block *block, int32_t column, SHARED char *lds_tile,
                                      SHARED struct step_scales *scales)
{
    const int32_t key = column + (int32_t)(block->wave * SHARE_KEYS + lane_index() % SHARE_KEYS);
    const struct key_place place = clamped_key_place(block, key);

    NO_UNROLL for (uint32_t side = 0; side < 2; side++)
    {
        const struct key_row own = key_row_at(block, side, place);

        scale_fetch(block, scales, side, own.scale);
        NO_UNROLL for (int round = 0; round < ROUNDS; round++)
        {
            const struct piece piece = lane_piece(round);
            const GLOBAL char *row = (const GLOBAL char *)wave_read_address(own.codes, piece.key);

            FOR_EACH (half, 2)
                copy_half_chunk_async(
                    piece_target(block, lds_tile, side, piece) + half * CHUNK,
                    row + codes_offset(block, side, piece.number * PIECE + half * CHUNK, CHUNK));
        }
    }
}
