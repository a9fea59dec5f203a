/* Host code that puts one pass of a job on a stream, whole or a slice at a time. It keeps no state. */
#pragma once

#include "kernels/gpu/hopper/pass.h"
#include "kernels/gpu/plan.h"

/* The workspace starts with the counter from which blocks claim work tiles, for a stream that has none. The
 * statistics, or the gathered keys and values, follow.
 */
#define HOPPER_COUNTER_BYTES 256

/* The dim of the kernels that serve a job. */
int hopper_dim(const struct job *job);

/* The rows of a tensor of queries or of keys: one sequence's, or all if they are packed. */
int64_t hopper_query_rows(const struct job *job);
int64_t hopper_key_rows(const struct job *job);

/* How many such sets of queries there are. */
int32_t hopper_query_sets(const struct job *job);

struct view hopper_bwd_stats(const struct job *job, uint64_t workspace);

/* Adds a pass to a plan. If that then has a workspace, its counter must be zero before the pass's first
 * launch. */
void hopper_pass_plan(const struct gpu_target *target, const struct job *job, enum hopper_pass pass,
                      struct gpu_plan *plan);

/* Launches the work tiles of `job`, which stands in for the run's, from run->cursor[1] on, for about as long
 * as the budget, and takes their time from it. Returns whether that ended the pass; the cursor is then zero
 * again. */
bool hopper_pass_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                         const struct job *job, enum hopper_pass pass, uint64_t *budget_ns);
