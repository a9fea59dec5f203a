/* The scheduler is the producer's first warp. It claims the block's work tiles, and cuts each into segments
 * that leave out the steps in which nothing is visible. Its lanes examine 32 steps at a time. */
#pragma once

#include "kernels/gpu/hopper/ring.h"

/* A segment is posted only when the next one has been found, or there is none: its flags say which. */
struct scheduler {
    uint32_t number; /* of the next segment */
    bool holds_one;  /* the segment before that is filled in but not posted */
};

KERNEL_INLINE uint32_t every_row_group_hidden(void)
{
    uint32_t flags = 0;

    UNROLL
    for (int group = 0; group < ROW_GROUPS; group++)
        flags |= SEGMENT_HIDDEN << group * ROW_GROUP_FLAG_BITS;
    return flags;
}

/* What the window and the sequence's end do to the step that starts at `first`, for these resident rows. */
KERNEL_INLINE uint32_t window_flags(const struct span *span, struct range rows, int32_t first)
{
    struct range any = pass_reach(PASS, span, rows);
    struct range all = pass_reach(PASS, span, (struct range){rows.end - 1, rows.begin + 1});
    bool hidden = (rows.end <= rows.begin) | (MAX(first, any.begin) >= MIN(first + STEP, any.end));
    bool whole = (first >= all.begin) & (first + STEP <= all.end);

    return hidden ? SEGMENT_HIDDEN : whole ? 0 : SEGMENT_WINDOWED;
}

/* What the mask table does to the step that starts at `first`, for the row group that starts at `row`. */
KERNEL_INLINE uint32_t table_flags(const struct pass_arguments *arguments, int32_t head, int32_t row,
                                   int32_t first)
{
    uint32_t table = 0;

    NO_UNROLL
    for (int tile = 0; tile < STEP_MASK_TILES; tile++)
        table |= mask_table_flags(&arguments->table, &arguments->job,
                                  step_mask_place(&control()->claimed, head, row, first, tile));
    if (!(table & MASK_VISIBLE))
        return SEGMENT_HIDDEN;
    return (table & MASK_HAS_BITS ? SEGMENT_MASKED : 0) |
           (table & MASK_HAS_BLOCK ? SEGMENT_BLOCK_MASKED : 0) | (table & MASK_HAS_BIAS ? SEGMENT_BIASED : 0);
}

KERNEL_INLINE uint32_t step_flags(const struct pass_arguments *arguments, int32_t head, int32_t first)
{
    const SHARED struct work_tile *work = &control()->claimed;
    struct span span = work->span;
    uint32_t flags = 0;

    UNROLL
    for (int group = 0; group < ROW_GROUPS; group++) {
        int32_t row = work->row + group * WARPGROUP_ROWS;
        struct range rows = {row, MIN(row + WARPGROUP_ROWS, pass_resident_length(PASS, &span))};

        flags |= window_flags(&span, rows, first) << group * ROW_GROUP_FLAG_BITS;
    }
    /* Unrolled, this would not fit the producer's few registers. */
    NO_UNROLL
    for (int group = 0; has_mask_table(&arguments->job) && group < ROW_GROUPS; group++) {
        int shift = group * ROW_GROUP_FLAG_BITS;

        if (flags >> shift & SEGMENT_HIDDEN)
            continue;

        uint32_t own = table_flags(arguments, head, work->row + group * WARPGROUP_ROWS, first);
        if (own == SEGMENT_HIDDEN)
            flags &= ~(SEGMENT_WINDOWED << shift);
        flags |= (own & SEGMENT_HIDES_ANY) << shift | (own & SEGMENT_BIASED);
    }
    return flags;
}

KERNEL_INLINE void scheduler_post(struct scheduler *scheduler, bool is_last)
{
    wave_sync();
    if (lane_index() == 0) {
        if (is_last)
            segment_at(scheduler->number - 1)->flags |= SEGMENT_LAST;
        segment_post(scheduler->number - 1);
    }
    scheduler->holds_one = false;
}

/* Adds a segment, which the arguments of lane `lane` describe. */
KERNEL_INLINE void scheduler_add(struct scheduler *scheduler, const struct job *job, uint32_t lane,
                                 uint32_t flags, int32_t head, int32_t first, int32_t steps)
{
    if (scheduler->holds_one)
        scheduler_post(scheduler, false);
    else
        flags |= SEGMENT_FIRST;

    SHARED struct segment *segment = segment_reserve(scheduler->number++);
    if (lane_index() == lane) {
        const SHARED struct work_tile *work = &control()->claimed;

        segment->work = *work;
        segment->head = head;
        segment->first = first;
        segment->steps = steps;
        segment->flags = flags;
        if (has_dropout(job))
            segment->dropout = dropout_key(job, work->span.index, query_head(work, head));
    }
    scheduler->holds_one = true;
}

/* Adds the segments among the first 32 steps of these streamed rows. */
KERNEL_INLINE void scheduler_add_steps(struct scheduler *scheduler, const struct pass_arguments *arguments,
                                       int32_t head, struct range rows)
{
    uint32_t lane = lane_index(), hidden = every_row_group_hidden();
    int32_t first = rows.begin + (int32_t)lane * STEP;
    uint32_t flags = first < rows.end ? step_flags(arguments, head, first) : hidden;
    bool differs = flags != wave_read(flags, lane == 0 ? 0 : lane - 1) || lane == 0;
    uint32_t later = (uint32_t)wave_ballot(differs) >> lane >> 1;
    int32_t steps = later ? __builtin_ctz(later) + 1 : WAVE_LANES - (int32_t)lane;

    NO_UNROLL
    for (uint32_t starts = (uint32_t)wave_ballot(differs && flags != hidden); starts; starts &= starts - 1)
        scheduler_add(scheduler, &arguments->job, __builtin_ctz(starts), flags, head, first, steps);
}

/* The streamed rows that the claimed work tile, or its split, goes through. */
KERNEL_INLINE struct range claimed_reach(const struct pass_arguments *arguments)
{
    const SHARED struct work_tile *work = &control()->claimed;
    struct span span = work->span;
    struct range resident = {work->row, MIN(work->row + SHAPE.rows, pass_resident_length(PASS, &span))};
    struct range reach = pass_reach(PASS, &span, resident);

    if (reach.end <= reach.begin)
        return reach;
    /* Mask bits, the bias and dropout's draws all need steps that start at round numbers. */
    if (GENERAL || has_mask_table(&arguments->job))
        reach.begin &= -MASK_TILE;
    if (work->partial < 0)
        return reach;

    struct divisor splits = arguments->order.splits;
    uint32_t steps = DIV_UP((uint32_t)(reach.end - reach.begin), STEP);
    int32_t share = (int32_t)quotient_by(steps + splits.value - 1, splits) * STEP;
    int32_t begin = reach.begin + (int32_t)remainder_by((uint32_t)work->partial, splits) * share;
    return (struct range){begin, MIN(begin + share, reach.end)};
}

/* A work tile streams every query head of its KV head's group, or the one KV head of its query head. */
KERNEL_INLINE struct range streamed_heads(struct divisor group, int32_t head)
{
    int32_t first = (int32_t)(KEEPS_KEYS ? (uint32_t)head * group.value : quotient_by((uint32_t)head, group));

    return (struct range){first, first + (KEEPS_KEYS ? (int32_t)group.value : 1)};
}

KERNEL_INLINE void scheduler_add_claimed(struct scheduler *scheduler, const struct pass_arguments *arguments)
{
    struct range heads = streamed_heads(arguments->group, control()->claimed.head);

    NO_UNROLL
    for (int32_t head = heads.begin; head < heads.end; head++) {
        NO_UNROLL
        for (struct range rows = claimed_reach(arguments); rows.begin < rows.end;
             rows.begin += WAVE_LANES * STEP)
            scheduler_add_steps(scheduler, arguments, head, rows);
    }
    /* A work tile that sees nothing still takes one step, so that its zeros are written as any result is. */
    if (!scheduler->holds_one)
        scheduler_add(scheduler, &arguments->job, 0, every_row_group_hidden(), heads.end - 1, 0, 1);
    scheduler_post(scheduler, true);
}

/* Returns false if the work tile's rows lie past the end of its sequence. */
KERNEL_INLINE bool scheduler_open(const struct pass_arguments *arguments, uint32_t index)
{
    bool has_rows = false;

    if (lane_index() == 0) {
        struct work_place place = work_place(&arguments->order, SHAPE.rows, arguments->first_work + index);
        struct span span = arguments->span;

        span.index = place.sequence;
        if (arguments->has_index_tables)
            span = span_of(&arguments->job, place.sequence);
        control()->claimed = (struct work_tile){span, place.head, place.row, place.partial};
        has_rows = place.row < pass_resident_length(PASS, &span);
    }
    wave_sync();
    return wave_any(has_rows);
}

KERNEL_INLINE uint32_t scheduler_claim_after(const struct pass_arguments *arguments, uint32_t index)
{
    if (arguments->counter && lane_index() == 0)
        index = counter_advance(arguments->counter, arguments->work_count - 1);
    return block_count() + wave_uniform(index);
}

KERNEL_INLINE void scheduler_run(const struct pass_arguments *arguments)
{
    struct scheduler scheduler = {0};
    uint32_t parity = 0;

    for (uint32_t index = block_index(); index < arguments->work_count;
         index = scheduler_claim_after(arguments, index)) {
        if (!scheduler_open(arguments, index))
            continue;
        scheduler_add_claimed(&scheduler, arguments);
        /* The later that blocks claim their work, the more evenly they end. */
        if (arguments->counter)
            barrier_wait(BARRIER(nearly_loaded), parity);
        parity ^= 1;
    }
    if (lane_index() == 0) {
        segment_reserve(scheduler.number)->steps = 0;
        segment_post(scheduler.number);
    }
}
