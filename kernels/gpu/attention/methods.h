/* The methods of the portable attention kernels. Host code, with no state. */
#pragma once

#include "kernels/gpu/plan.h"

/* Forward jobs with few queries or little to do. They can share launches, so this comes before a card's own
 * kernels. */
extern const struct gpu_method gpu_short_forward_method;

/* Backward jobs whose sequences each fit one block. */
extern const struct gpu_method gpu_short_backward_method;

/* Any forward job, and any backward job. */
extern const struct gpu_method gpu_forward_method, gpu_backward_method;

/* The statistics that the portable backward passes start from, for another method that uses their dbias. */
uint64_t bwd_stats_bytes(const struct job *job);
void bwd_stats_enqueue(struct gpu_stream *stream, const struct job *job, uint64_t address);
