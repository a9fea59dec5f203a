/* Which of a thread's scores in one step dropout keeps. A word holds the bits of 64 columns: that of register
 * i is at 16 * (i % 2) + i / 2, so that a packed pair finds its two in the same place of either half.
 *
 * A Philox block serves 8 keys of one query, which several lanes hold. So each lane draws four different
 * blocks and reduces them to bits, and the warp then transposes the bits. The dkdv pass can
 * leave its bits in the workspace, which spares the dq pass from drawing them again. */
#pragma once

#include "kernels/gpu/hopper/fragment.h"

struct keep {
    uint32_t words[MAX_STEP_WORDS];
};

#define LANE_BLOCKS 4

/* Exchanges one bit of the lane's index, `flip`, with one bit of the position in the word, `shift`. `low` has
 * the positions where that bit is clear. */
KERNEL_INLINE uint32_t bits_transpose(uint32_t bits, uint32_t thread, int flip, int shift, uint32_t low)
{
    bool upper = thread & flip;
    uint32_t own = upper ? ~low : low;
    uint32_t other = __builtin_rotateleft32(wave_exchange_bits(bits, flip), upper ? 32 - shift : shift);

    return (bits & own) | (other & ~own);
}

/* Which blocks a lane draws is chosen so that the transposition is short. */
KERNEL_INLINE struct philox_block block_draw(struct philox_key key, uint32_t thread, int64_t query,
                                             int64_t group, int block)
{
    uint32_t quad = thread % WAVE_LANES / QUAD_LANES, lane = thread % QUAD_LANES;

    if (KEEPS_KEYS)
        return philox(key, group + block % 2, query + (quad / 2 * 16 + block / 2 * 8 + lane * 2 + quad % 2));
    return philox(key, group + (lane * 2 + block / 2), query + (quad + block % 2 * 8));
}

/* `query` and `group` are the positions of the warp's first query and its first group of keys. The draw in
 * half h of word w of block b gives bit 16 h + 4 w + b. */
KERNEL_INLINE uint32_t blocks_draw(struct philox_key key, uint32_t thread, uint32_t threshold, int64_t query,
                                   int64_t group)
{
    /* A draw that is clamped to these two is the lower one plus its bit. The sum starts without the lower. */
    uint32_t high = threshold * 0x10001, low = high - 0x10001, bits = -(low * 0xFFFF);

    UNROLL
    for (int block = 0; block < LANE_BLOCKS; block++) {
        struct philox_block draws = block_draw(key, thread, query, group, block);

        UNROLL
        for (int word = 0; word < 4; word++)
            bits += pairs_clamp(draws.word[word], low, high) << (word * LANE_BLOCKS + block);
    }
    return bits;
}

/* Turns the bits that a warp's lanes have drawn into those that they need. */
KERNEL_INLINE uint32_t blocks_transpose(uint32_t bits, uint32_t thread)
{
    bits = bits_transpose(bits, thread, KEEPS_KEYS ? 8 : 1, 4, 0x0F0F0F0F);
    bits = bits_transpose(bits, thread, KEEPS_KEYS ? 16 : 2, 8, 0x00FF00FF);
    return KEEPS_KEYS ? bits_transpose(bits, thread, 4, 16, 0x0000FFFF) : bits;
}

/* The tile of keep_bits that has this resident and this streamed row. */
KERNEL_INLINE GLOBAL uint32_t *keep_tile(const struct pass_arguments *arguments,
                                         const SHARED struct segment *segment, int32_t row, int32_t first)
{
    const struct job *job = &arguments->job;
    const SHARED struct work_tile *work = &segment->work;
    uint32_t head = (uint32_t)(work->span.index * job->heads + query_head(work, segment->head));
    uint32_t query = (uint32_t)(KEEPS_KEYS ? first : row) / WARPGROUP_ROWS;
    uint32_t key = (uint32_t)(KEEPS_KEYS ? row : first) / WARPGROUP_ROWS;
    uint32_t tile = (head * keep_tiles(job->seq_q) + query) * keep_tiles(job->seq_k) + key;

    return (GLOBAL uint32_t *)(arguments->keep_bits + (uint64_t)tile * KEEP_TILE_BYTES);
}

/* The first key's position must be a multiple of DROPOUT_GROUP. */
KERNEL_INLINE struct keep keep_draw(const struct pass_arguments *arguments,
                                    const SHARED struct segment *segment, int32_t first)
{
    const struct job *job = &arguments->job;
    const SHARED struct work_tile *work = &segment->work;
    struct philox_key key = {wave_uniform(segment->dropout.low), wave_uniform(segment->dropout.high)};
    uint32_t thread = thread_index_here();
    int32_t row = work->row + warp_first_row(thread);
    struct keep keep = {0};

    UNROLL
    for (int word = 0; word < STEP_WORDS; word++)
        keep.words[word] = blocks_draw(
            key, thread, job->dropout_threshold, work->span.q_start + (KEEPS_KEYS ? first + 64 * word : row),
            (job->k_start + (KEEPS_KEYS ? row : first + 64 * word)) >> DROPOUT_GROUP_BITS);
    UNROLL
    for (int word = 0; word < STEP_WORDS; word++) {
        if (KEEPS_KEYS && arguments->keep_bits && first + 64 * word < job->seq_q)
            keep_tile(arguments, segment, row, first + 64 * word)[thread % WARPGROUP_THREADS] =
                keep.words[word];
        keep.words[word] = blocks_transpose(keep.words[word], thread);
    }
    return keep;
}

/* For the dq pass. In each of the dkdv pass's four warps, one lane drew both of this thread's queries, and
 * the thread's keys are in one word of its blocks. A tile that was hidden from that pass has no bits, but is
 * hidden here too. */
KERNEL_INLINE struct keep keep_load(const struct pass_arguments *arguments,
                                    const SHARED struct segment *segment, int32_t first)
{
    uint32_t thread = thread_index_here(), quad = thread % WAVE_LANES / QUAD_LANES;
    uint32_t drawer = (thread % WARPGROUP_THREADS / WAVE_LANES * 2 + quad % 2) * QUAD_LANES + quad / 2;
    int32_t row = segment->work.row + warp_first_row(thread), last = (int32_t)arguments->job.seq_k - 1;
    struct keep keep = {0};

    UNROLL
    for (int word = 0; word < STEP_WORDS; word++) {
        const GLOBAL uint32_t *tile = keep_tile(arguments, segment, row, MIN(first + 64 * word, last));
        uint32_t bits = 0;

        UNROLL
        for (int warp = 0; warp < 4; warp++)
            bits |= (tile[warp * WAVE_LANES + drawer] >> thread % QUAD_LANES * LANE_BLOCKS & 0x000F000F)
                    << warp * LANE_BLOCKS;
        /* That pass numbers a lane's blocks by key first, and this one by query. */
        keep.words[word] = (bits & 0x99999999) | (bits & 0x22222222) << 1 | (bits & 0x44444444) >> 1;
    }
    return keep;
}

KERNEL_INLINE void keep_apply(const struct keep *keep, float *values)
{
    UNROLL
    for (int i = 0; i < STEP / 2; i++)
        values[i] = select_by_predicate(keep->words[i / WORD_REGISTERS], i % 2 * 16 + i % WORD_REGISTERS / 2,
                                        values[i], 0);
}

KERNEL_INLINE void keep_apply_packed(const struct keep *keep, uint32_t *pairs)
{
    UNROLL
    for (int i = 0; i < STEP / 4; i++)
        pairs[i] &= pairs_from_sign(keep->words[i / 16] << (7 - i % 8), i % 16 / 8);
}
