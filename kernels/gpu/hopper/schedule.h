/* A schedule is the order of one pass's work tiles and an estimate of their time, with every sequence as long
 * as any may be and no tile of a mask empty. Host code, with no state. */
#pragma once

#include "kernels/gpu/hopper/operands.h"

struct schedule {
    enum hopper_pass pass;
    const struct hopper_variant *variant;
    const struct pass_shape *shape;
    struct span span;
    struct work_order order;
    uint32_t streamed_heads; /* past each resident head */
    uint32_t work_count;     /* with each split counted */
    uint32_t blocks;
    bool needs_counter;     /* the work tiles differ in length, so blocks claim them as they go */
    uint64_t partial_bytes; /* of all the splits */
    uint64_t cost_ns, least_ns;
};

struct schedule hopper_schedule_of(const struct gpu_target *target, const struct operands *operands,
                                   enum hopper_pass pass);

/* Where a slice ends that starts at `first`. Takes its time from the budget. It has whole rounds, a work tile
 * for each block, and at least one. */
uint32_t hopper_schedule_slice(const struct schedule *schedule, uint32_t first, uint64_t *budget_ns);
