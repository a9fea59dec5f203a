/* With grouped heads, the keys pass may have too few blocks to fill the card. Several head blocks then share
 * out each group. Each writes a dk and a dv of its own to the workspace, and reduce.c adds those up. Host
 * code, with no state. A grid that is not split needs no workspace, and is not prepared or finished. */
#pragma once

#include "kernels/gpu/attention/launch.h"

void head_splits_choose(const struct gpu_target *target, const struct job *job,
                        struct launch_grid *launch_grid);

uint64_t head_splits_workspace_bytes(const struct job *job, const struct launch_grid *launch_grid);

/* Points the job's dk and dv at the workspace. */
void head_splits_prepare(const struct launch_grid *launch_grid, uint64_t workspace, struct job *job);

/* `prepared` is the copy of the job that the pass has run on. */
void head_splits_finish(struct gpu_stream *stream, const struct launch_grid *launch_grid,
                        const struct job *job, const struct job *prepared);
