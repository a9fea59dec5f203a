/* A run's cursor[0] is 0 until its operands are prepared, and then one more than its present pass. The
 * portable kernels' dbias counts as the pass after the last. cursor[1] is the place within a pass. */
#include "kernels/gpu/hopper/hopper.h"

#include "kernels/gpu/attention/dbias_method.h"
#include "kernels/gpu/attention/methods.h"
#include "kernels/gpu/hopper/launch.h"
#include "kernels/gpu/hopper/schedule.h"
#include "kernels/gpu/mask/launch.h"

#define HOPPER_FEATURES \
    (FEATURES_PLAIN | FEATURE_SOFTCAP | FEATURE_ALIBI | FEATURES_MASK_TABLE | FEATURE_DROPOUT | FEATURE_DBIAS)

/* The job's first pass that is not before `pass`, or HOPPER_PASSES. */
static enum hopper_pass next_pass(const struct operands *operands, unsigned pass)
{
    while (pass < HOPPER_PASSES && (operands->variant->passes[pass].rows == 0 ||
                                    pass_is_forward(pass) != (operands->job.kind == JOB_FORWARD)))
        pass++;
    return pass;
}

/* It uses the part of the workspace that the passes have finished with. */
static bool add_dbias(const struct gpu_target *target, const struct operands *operands, struct gpu_plan *plan)
{
    uint64_t for_passes = plan->workspace_bytes;

    plan->workspace_bytes = operands->end + bwd_stats_bytes(&operands->job);
    bool fits = dbias_plan(target, &operands->job, plan);
    plan->workspace_bytes = MAX(plan->workspace_bytes, for_passes);
    return fits;
}

static bool advance_dbias(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                          const struct operands *operands, uint64_t budget_ns)
{
    const struct job *job = &operands->job;
    struct dbias_run dbias = {job, mask_table_at(job, operands->table), operands->end,
                              operands->end + bwd_stats_bytes(job)};

    if (run->cursor[1] == 0)
        bwd_stats_enqueue(stream, job, dbias.bwd_stats);
    return dbias_enqueue(target, stream, &dbias, &run->cursor[1], budget_ns);
}

static bool hopper_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    struct operands operands;

    if (target->family != GPU_HOPPER || (job->kind != JOB_FORWARD && job->kind != JOB_BACKWARD) ||
        !hopper_operands_of(target, job, 0, &operands))
        return false;
    *plan = (struct gpu_plan){
        .cost_ns = operands.cost_ns,
        .least_ns = operands.cost_ns,
        .workspace_bytes = operands.end > HOPPER_COUNTER_BYTES ? operands.end : 0,
    };
    for (unsigned pass = 0; (pass = next_pass(&operands, pass)) < HOPPER_PASSES; pass++) {
        struct schedule schedule = hopper_schedule_of(target, &operands, pass);

        plan->cost_ns += schedule.cost_ns;
        plan->least_ns = MAX(plan->least_ns, schedule.least_ns);
        if (schedule.needs_counter || schedule.partial_bytes > 0)
            plan->workspace_bytes = MAX(plan->workspace_bytes, operands.end + schedule.partial_bytes);
    }
    return !(job->features & FEATURE_DBIAS) || add_dbias(target, &operands, plan);
}

static void hopper_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                           unsigned count, uint64_t budget_ns)
{
    uint64_t least_ns = budget_ns / 4; /* too little to start another pass in */
    struct operands operands;

    (void)count;
    hopper_operands_of(target, run->job, run->workspace, &operands);
    if (run->cursor[0] == 0) {
        hopper_operands_enqueue(target, stream, run, &operands);
        budget_ns -= MIN(operands.cost_ns, budget_ns);
        run->cursor[0] = 1 + next_pass(&operands, 0);
    }
    while (run->cursor[0] <= HOPPER_PASSES) {
        if (!hopper_pass_enqueue(target, stream, run, &operands, run->cursor[0] - 1, &budget_ns))
            return;
        run->cursor[0] = 1 + next_pass(&operands, (unsigned)run->cursor[0]);
        run->done = run->cursor[0] > HOPPER_PASSES && !(run->job->features & FEATURE_DBIAS);
        if (run->done || budget_ns <= least_ns)
            return;
    }
    run->done = advance_dbias(target, stream, run, &operands, budget_ns);
}

const struct gpu_method hopper_method = {hopper_plan, hopper_enqueue, HOPPER_FEATURES};
