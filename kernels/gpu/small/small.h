/* The methods of the jobs that only move memory, and the launches that others need. Host code,
 * with no state. */
#pragma once

#include "kernels/gpu/plan.h"
#include "kernels/gpu/small/copy.h"

extern const struct gpu_method gpu_copy_method, gpu_append_method, gpu_merge_method, gpu_dropout_mask_method;

/* Appends k_new and v_new for each run that has them, in one launch. A forward method calls it at the start
 * of a run's first slice. */
void gpu_append_enqueue(const struct gpu_target *target, struct gpu_stream *stream,
                        const struct gpu_run *runs, unsigned count);

/* Writes what a method leaves undone: zeros in a dbias that no score reaches, and the NaNs of poison.h. Most
 * jobs need neither, and get no launch. */
void gpu_finish_enqueue(const struct gpu_target *target, struct gpu_stream *stream, const struct job *job);

/* Copies the items from `first` up to `end`, one side of which is across the bus. It takes few blocks, so
 * that other kernels can run beside it. */
void gpu_transfer_enqueue(struct gpu_stream *stream, const struct copy *copy, uint64_t first, uint64_t end);

/* As attnd_direct_checksum(). */
#define GPU_CHECKSUM_MOST_RANGES (UINT32_MAX / SMALL_THREADS)
void gpu_checksum_enqueue(struct gpu_stream *stream, uint64_t ranges, uint32_t count, uint64_t sums);
