/* Sizes a job's mask table and launches the kernel that writes it. Host code, with no state. For a job with
 * none of FEATURES_MASK_TABLE, the table is empty and nothing is launched. */
#pragma once

#include "kernels/gpu/mask/table.h"
#include "kernels/gpu/plan.h"

struct mask_plan {
    bool fits;      /* false if a map would have too many tiles */
    uint64_t bytes; /* a multiple of 256 */
    uint64_t cost_ns;
};

struct mask_plan mask_plan_of(const struct gpu_target *target, const struct job *job);

/* The table as it lies at `address`, which is aligned to 16. */
struct mask_table mask_table_at(const struct job *job, uint64_t address);

void mask_table_enqueue(const struct gpu_target *target, struct gpu_stream *stream, const struct job *job,
                        uint64_t address);
