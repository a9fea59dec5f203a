/* Windows resets a GPU that is busy for 2 s: timeout detection and recovery. That holds under WSL2 too. These
 * bounds keep every launch far from it. Any thread.
 *
 * A plan's estimate counts the chip's compute units, at about half of their family's peak at 2.5 GHz. So it
 * holds for the slowest chip too, a gfx1036 with two of them. One that a laptop holds at 800 MHz may take
 * three or four times as long. */
#pragma once

#include "kernels/gpu/plan.h"
#include "os/clock.h"

/* What direct mode puts in one launch. The daemon's slices are shorter on every system. */
#define TDR_BUDGET_NS (50 * NS_PER_MS)

/* In place of LIMIT_GPU_TILE_MS. */
#define TDR_TILE_MS 250

/* Refuses a plan that has a part longer than `limit_ms` which no budget can cut. */
attnd_status tdr_check_plan(const struct gpu_plan *plan, unsigned limit_ms, attnd_error *error);

/* The daemon's limit on such a part. */
unsigned tdr_tile_limit_ms(bool is_wddm);
