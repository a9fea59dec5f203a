/* What a job's passes read, and the launches that prepare it in the workspace. Host code, with no state. */
#pragma once

#include "kernels/gpu/hopper/pass.h"
#include "kernels/gpu/plan.h"

/* The workspace starts with the counter from which blocks claim work tiles, for a stream that has none. */
#define HOPPER_COUNTER_BYTES 256
#define HOPPER_LAUNCH_NS 4000
#define HOPPER_BYTES_PER_NS 2000

struct operands {
    struct job job; /* the caller's, but for the tensors that are copied and the heads that become rows */
    const struct hopper_variant *variant; /* the first that can serve the job */
    bool gathers, copies_bias;
    uint64_t table, keep_bits;
    struct view bwd_stats;
    uint64_t end; /* of all these in the workspace; what follows is each pass's own */
    uint64_t cost_ns;
};

/* Returns false if the kernels cannot serve the job, or not as well as the portable ones. */
bool hopper_operands_of(const struct gpu_target *target, const struct job *job, uint64_t workspace,
                        struct operands *operands);

void hopper_operands_enqueue(const struct gpu_target *target, struct gpu_stream *stream,
                             const struct gpu_run *run, const struct operands *operands);

/* The rows of a tensor of queries or of keys: one sequence's, or all if they are packed. */
int64_t hopper_query_rows(const struct job *job);
int64_t hopper_key_rows(const struct job *job);

bool hopper_has_index_tables(const struct job *job);

/* A sequence that is as long as any may be, since the host cannot read the index tables. */
struct span hopper_longest_span(const struct job *job);

/* Whether every query sees every key. */
bool hopper_is_dense(const struct job *job);

void hopper_launch_small(struct gpu_stream *stream, const char *module, const char *kernel, uint64_t blocks,
                         const void *arguments, size_t bytes);
