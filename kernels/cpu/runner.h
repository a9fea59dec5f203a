/* The runner takes plans through their passes on a team of threads. One thread owns it, and is one of the
 * team while it runs.
 *
 * Threads claim units from a shared counter. At a deadline each stops after its current step and leaves its
 * unit with the run, so a pause wastes no work, keeps no thread waiting and changes no bit. */
#pragma once

#include <stdatomic.h>

#include "kernels/cpu/plan.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/team.h"

/* A plan and how far it has got. */
struct cpu_run {
    struct cpu_plan plan;
    unsigned pass;
    _Atomic int64_t next_unit;
    struct list paused; /* units that are not finished */
};

struct cpu_runner {
    unsigned threads;
    struct team *team;
    struct scratch_pool scratch;
    struct cpu_unit **units; /* one for each thread during a pass, else NULL */
};

/* `threads` may be 0: one for each core that this process may use. */
attnd_status cpu_runner_init(struct cpu_runner *runner, unsigned threads, attnd_error *error);
void cpu_runner_deinit(struct cpu_runner *runner);

/* Runs until all are done. A lone run stops soon after the deadline, having made some progress. */
attnd_status cpu_runner_run(struct cpu_runner *runner, struct cpu_run *const *runs, unsigned count,
                            uint64_t deadline, attnd_error *error);

/* After its plan is made. */
void cpu_run_init(struct cpu_run *run);
void cpu_run_deinit(struct cpu_run *run, struct cpu_runner *runner);

/* The most scratch memory that a run holds while it is paused. */
size_t cpu_run_scratch_bytes(const struct cpu_run *run, const struct cpu_runner *runner);

static inline bool cpu_run_is_done(const struct cpu_run *run)
{
    return run->pass == run->plan.pass_count;
}
