/* The constants of a pass's module, which the build gives as PASS, VARIANT and ELEMENT. */
#pragma once

#include "kernels/gpu/hopper/pass.h"

#define DIM (hopper_variants[VARIANT].dim)
#define DIM_V (hopper_variants[VARIANT].dim_v)
#define GENERAL (hopper_variants[VARIANT].general)
#define SHAPE (hopper_variants[VARIANT].passes[PASS])
#define LAYOUT pass_layout(&hopper_variants[VARIANT], PASS)
#define PARTIAL_LAYOUT partial_layout(&hopper_variants[VARIANT], PASS)
#define STEP (SHAPE.step)
#define ROW_GROUPS (SHAPE.rows / WARPGROUP_ROWS)
#define DIM_SPLITS (SHAPE.consumers / ROW_GROUPS) /* consumers that share a row group */
#define IS_FORWARD pass_is_forward(PASS)
#define KEEPS_KEYS pass_keeps_keys(PASS)

/* Arrays of registers have the largest size that any module needs. The compiler drops the rest. */
#define MAX_ROW_GROUPS 4
#define MAX_ACC 128

KERNEL_INLINE bool has_mask_table(const struct job *job)
{
    return job->features & FEATURES_MASK_TABLE;
}

KERNEL_INLINE bool has_bias(const struct job *job)
{
    return GENERAL && job->features & FEATURE_BIAS;
}

KERNEL_INLINE bool has_dropout(const struct job *job)
{
    return GENERAL && job->features & FEATURE_DROPOUT;
}
