/* The pass that gives dbias, which follows the other passes of any backward method. Host code, with no state.
 */
#pragma once

#include "kernels/gpu/mask/table.h"
#include "kernels/gpu/plan.h"

/* Adds the pass's times and workspace to a plan. Returns false if it has too many blocks. */
bool dbias_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan);

struct dbias_run {
    const struct job *job;
    struct mask_table mask_table;
    uint64_t bwd_stats; /* as bwd_stats_enqueue() wrote them */
    uint64_t workspace; /* of the bytes that dbias_plan() added */
};

/* Launches about `budget_ns` more, from *cursor on, which starts at 0. Returns whether that was all. */
bool dbias_enqueue(const struct gpu_target *target, struct gpu_stream *stream, const struct dbias_run *run,
                   uint64_t *cursor, uint64_t budget_ns);
