/* A plan says how one job runs: its kernels, its tiling and its passes. It follows from the job, the
 * instruction set and the number of threads, and from nothing else, and it reads no tensor. */
#pragma once

#include "kernels/cpu/isa.h"

#define CPU_MAX_PASSES 6

struct cpu_planned_pass {
    enum cpu_pass_kind kind;
    int64_t units;    /* at least 1 */
    uint64_t core_ns; /* roughly, on one core */
};

struct cpu_plan {
    const struct cpu_kernels *kernels;
    struct cpu_tiling tiling; /* whoever runs the plan sets `scratch` */
    size_t scratch_bytes, state_bytes;
    unsigned pass_count;
    struct cpu_planned_pass passes[CPU_MAX_PASSES];
    uint64_t cost_ns; /* roughly, on all the threads that it can use */
};

/* Work shorter than this is over before another thread could wake and help. */
#define CPU_PARALLEL_NS 20000

/* The job must outlive the plan. */
attnd_status cpu_plan_make(struct cpu_plan *plan, const struct job *job, const struct cpu_isa *isa,
                           unsigned threads, attnd_error *error);
