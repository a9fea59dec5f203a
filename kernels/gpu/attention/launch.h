/* What the methods of the attention kernels share: choosing a variant, numbering its blocks, guessing its
 * time and launching it. Host code, with no state. */
#pragma once

#include "kernels/gpu/attention/arguments.h"
#include "kernels/gpu/attention/shape.h"
#include "kernels/gpu/plan.h"
#include "proto/op/limit.h"

/* What the general and fallback variants implement. The others implement FEATURES_PLAIN. */
#define ATTENTION_FEATURES                                                                              \
    (FEATURES_PLAIN | FEATURE_SOFTCAP | FEATURE_ALIBI | FEATURE_BIAS | FEATURE_MASK | FEATURE_DROPOUT | \
     FEATURE_DBIAS | FEATURE_BLOCK_MASK | FEATURES_QUANTIZED)

#define LAUNCH_NS 4000
#define MEMORY_LATENCY_NS 500
#define PROCESSOR_WAVES 8 /* that a processor runs at once, in most variants */

struct variant {
    enum pass pass;
    enum element_type type;
    enum dim_class dim_class;
    struct shape shape;
    uint32_t threads;
};

/* One pass over one job. */
struct launch_grid {
    struct variant variant;
    struct block_grid grid;
    double blocks; /* exact up to LIMIT_GPU_TILES and well past it */
    double cost_ns;
    double least_ns; /* of the shortest slice */
};

static inline uint64_t whole_ns(double ns)
{
    return ns < 1e18 ? (uint64_t)ns : (uint64_t)1e18;
}

/* The queries of one sequence that read one KV head. */
static inline int64_t job_group_rows(const struct job *job)
{
    return job->heads / job->kv_heads * job->seq_q;
}

/* Whether the job is a large batch of short sequences. Most of its time then goes to starting blocks, so
 * small ones suit it. */
bool job_is_many_short(const struct job *job);

const struct shapes *shapes_of(const struct gpu_target *target);

/* The fastest variant that can do the pass, with one split. */
struct launch_grid launch_grid_of(const struct gpu_target *target, const struct job *job, enum pass pass);

void launch_grid_split(struct launch_grid *launch_grid, uint32_t splits);

/* What least_ns is if this many rows stream past the busiest block. */
double launch_grid_least_ns(const struct gpu_target *target, const struct job *job,
                            const struct launch_grid *launch_grid, double columns);

/* About how many of its blocks the card runs at once. */
uint32_t launch_grid_at_once(const struct gpu_target *target, const struct launch_grid *launch_grid);

/* Launches a kernel of reduce.c. */
void reduce_launch(struct gpu_stream *stream, const char *kernel, uint64_t threads, const void *arguments,
                   size_t bytes);

/* Adds up the `splits` dense fp32 tensors that follow each other at `parts`. */
void sum_splits_launch(struct gpu_stream *stream, const struct view *sum, struct dense_shape shape,
                       uint64_t parts, uint32_t splits);

/* About how many scores a job's window shows. */
double job_scores(const struct job *job);

/* The most keys that one query sees. */
int64_t job_visible_keys(const struct job *job);

/* Launches blocks from *first, which is one of the launch's arguments, up to `end`, in as many launches as
 * they need. */
void launch_blocks(struct gpu_stream *stream, struct gpu_launch *launch, uint32_t *first, uint32_t end);

/* Launches blocks from arguments->first_block up to `end`. */
void variant_launch(const struct variant *variant, struct gpu_stream *stream,
                    struct attention_arguments *arguments, uint32_t end);

/* Launches about `budget_ns` of a lone job's blocks, from *cursor on, and returns whether they were the last.
 */
bool launch_grid_advance(const struct gpu_target *target, const struct launch_grid *launch_grid,
                         struct gpu_stream *stream, struct attention_arguments *arguments, uint64_t *cursor,
                         uint64_t budget_ns);
