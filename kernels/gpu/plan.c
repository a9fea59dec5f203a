#include "kernels/gpu/plan.h"

#include "kernels/gpu/attention/methods.h"
#include "kernels/gpu/hopper/hopper.h"
#include "kernels/gpu/small/small.h"
#include "proto/op/error.h"
#include "proto/op/limit.h"

/* The most specialised come first. */
static const struct gpu_method *const methods[] = {
    &gpu_short_forward_method,
    &gpu_short_backward_method,
    &hopper_method,
    &gpu_forward_method,
    &gpu_backward_method,
    &gpu_append_method,
    &gpu_copy_method,
    &gpu_merge_method,
    &gpu_dropout_mask_method,
    NULL,
};

/* Among the methods that list these features. */
static bool choose_method(const struct gpu_target *target, const struct job *job, uint32_t features,
                          struct gpu_plan *plan)
{
    for (const struct gpu_method *const *method = methods; *method; method++) {
        *plan = (struct gpu_plan){0};
        if ((features & ~(*method)->features) == 0 && (*method)->plan(target, job, plan)) {
            plan->method = *method;
            return true;
        }
    }
    return false;
}

attnd_status gpu_plan_job(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan,
                          attnd_error *error)
{
    if (choose_method(target, job, job->features, plan))
        return ATTND_OK;

    /* Names the feature whose removal, with those below it, lets a method take the job. */
    for (uint32_t rest = job->features; rest; rest &= rest - 1)
        if (choose_method(target, job, rest & (rest - 1), plan))
            return error_set(error, ATTND_UNSUPPORTED, "%s: the GPU's kernels do not implement it",
                             feature_name(rest));
    return error_set(error, ATTND_UNSUPPORTED,
                     "the op has more than %d tiles, the limit on a GPU; send it in smaller batches",
                     LIMIT_GPU_TILES);
}

void gpu_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *runs,
                 unsigned count, uint64_t budget_ns)
{
    runs->plan->method->enqueue(target, stream, runs, count, budget_ns);
    for (const struct gpu_run *run = runs; run < runs + count; run++)
        if (run->done)
            gpu_finish_enqueue(target, stream, run->job);
}
