/* A forward job with too few blocks to fill the card splits its keys among more. This chooses how many, and
 * lays out their partial results. Host code, with no state. */
#pragma once

#include "kernels/gpu/attention/launch.h"

/* Splits a launch grid of PASS_FORWARD or PASS_DECODE, if that pays. */
void splits_choose(const struct gpu_target *target, const struct job *job, struct launch_grid *launch_grid);

uint64_t splits_workspace_bytes(const struct job *job, const struct launch_grid *launch_grid);

/* Points an entry's results at the workspace. `place` is the entry's in its batch. */
void splits_prepare(struct gpu_stream *stream, const struct launch_grid *launch_grid, uint64_t workspace,
                    unsigned place, struct attention_entry *entry);

/* Follows the launch grid's last block. */
void splits_finish(struct gpu_stream *stream, const struct job *job, const struct launch_grid *launch_grid,
                   uint64_t workspace);
