/* Which of a thread's scores in one step are visible: not hidden by the window, the sequence's end or the
 * mask. A word holds the bits of 64 columns. Each byte has the thread's pairs from two groups of 8 columns,
 * since that takes the fewest shifts:
 *
 *     bit     7 6  5 4  3 2  1 0        in byte b
 *     group   b + 4     b
 *     half    1    0    1    0 */
#pragma once

#include "kernels/gpu/hopper/fragment.h"

struct visible {
    uint32_t words[MAX_STEP_WORDS];
};

KERNEL_INLINE uint64_t bits_below(int32_t bound)
{
    return bound >= 64 ? ~0ULL : (1ULL << MAX(bound, 0)) - 1;
}

/* These two take a row's bits for the step's columns, 64 to a word, and clear the hidden ones. */
KERNEL_INLINE void row_apply_window(uint64_t *bits, const SHARED struct work_tile *work, int32_t row,
                                    int32_t first)
{
    struct span span = work->span;
    struct range reach = pass_reach(PASS, &span, (struct range){row, row + 1});

    UNROLL
    for (int word = 0; word < STEP_WORDS; word++, first += 64)
        bits[word] &= bits_below(MAX(reach.end, 0) - first) & ~bits_below(reach.begin - first);
}

KERNEL_INLINE void row_apply_mask(uint64_t *bits, const struct pass_arguments *arguments,
                                  const SHARED struct segment *segment, int32_t row, int32_t first,
                                  bool of_blocks)
{
    const struct mask_table *table = &arguments->table;
    const SHARED struct work_tile *work = &segment->work;
    int32_t last = (KEEPS_KEYS ? work->span.keys : work->span.queries) - 1;
    uint32_t shift = STEP % MASK_TILE == 0 ? 0 : (uint32_t)first % MASK_TILE;
    uint64_t words[2] = {0};

    UNROLL
    for (int tile = 0; tile < STEP_MASK_TILES; tile++) {
        struct mask_place at = step_mask_place(work, segment->head, MIN(row, last), first, tile);

        words[tile] = of_blocks ? mask_block_word(table, &arguments->job, at, KEEPS_KEYS)
                                : *mask_map_word(&table->mask, at, KEEPS_KEYS);
    }
    bits[0] &= words[0] >> shift | words[1] << 1 << (MASK_TILE - 1 - shift);
    bits[1] &= words[1] >> shift;
}

/* `flags` are those of the thread's row group. */
KERNEL_INLINE struct visible visible_of(const struct pass_arguments *arguments,
                                        const SHARED struct segment *segment, uint32_t flags, int32_t first)
{
    const uint32_t pairs = 0x03030303;
    uint64_t all = flags & SEGMENT_HIDDEN ? 0 : ~0ULL, bits[2][MAX_STEP_WORDS] = {{all, all}, {all, all}};
    uint32_t thread = thread_index_here();
    int32_t row = segment->work.row + fragment_row(thread, 0);
    struct visible visible = {0};

    if (flags & SEGMENT_MASKED) {
        row_apply_mask(bits[0], arguments, segment, row, first, false);
        row_apply_mask(bits[1], arguments, segment, row + 8, first, false);
    }
    if (flags & SEGMENT_BLOCK_MASKED) {
        row_apply_mask(bits[0], arguments, segment, row, first, true);
        row_apply_mask(bits[1], arguments, segment, row + 8, first, true);
    }
    if (flags & SEGMENT_WINDOWED) {
        row_apply_window(bits[0], &segment->work, row, first);
        row_apply_window(bits[1], &segment->work, row + 8, first);
    }
    UNROLL
    for (int i = 0; i < 2 * STEP_WORDS; i++) {
        uint64_t own = bits[i % 2][i / 2] >> fragment_first_column(thread);

        visible.words[i / 2] |= (((uint32_t)own & pairs) | ((uint32_t)(own >> 32) & pairs) << 4) << i % 2 * 2;
    }
    return visible;
}

KERNEL_INLINE float visible_select(const struct visible *visible, int i, float value, float hidden)
{
    int group = i % WORD_REGISTERS / 4;

    return select_by_predicate(visible->words[i / WORD_REGISTERS], group % 4 * 8 + group / 4 * 4 + i % 4,
                               value, hidden);
}

KERNEL_INLINE void visible_apply(const struct visible *visible, float *scores)
{
    UNROLL
    for (int i = 0; i < STEP / 2; i++)
        scores[i] = visible_select(visible, i, scores[i], -INFINITE);
}
