/* Plans and launches forward.c and decode.c. A run's cursor[0] is its next block. Its workspace holds the
 * mask table, and then what the splits need. */
#include "kernels/gpu/attention/methods.h"
#include "kernels/gpu/attention/splits.h"
#include "kernels/gpu/mask/launch.h"
#include "kernels/gpu/small/small.h"

/* Decode reads the keys again for each 16 of a group's rows. Up to here, that beats a block of mostly empty
 * rows. */
#define DECODE_ROWS 32
#define DECODE_DIM 256

/* Jobs up to these sizes take less time than a launch, and share launches. */
#define SHORT_PRODUCTS 1e7
#define BATCH_MAX_NS 200000
#define BATCH_MAX_BLOCKS 65536
#define BATCH_TAG ((uint64_t)'F' << 56)

static struct launch_grid forward_launch_grid(const struct gpu_target *target, const struct job *job)
{
    const bool decode = job_group_rows(job) <= DECODE_ROWS && !job_is_many_short(job) &&
                        (MAX(job->dim, job->dim_v) <= DECODE_DIM || job->k.type == TYPE_FP32);
    struct launch_grid launch_grid = launch_grid_of(target, job, decode ? PASS_DECODE : PASS_FORWARD);

    splits_choose(target, job, &launch_grid);
    return launch_grid;
}

static bool forward_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    if (job->kind != JOB_FORWARD)
        return false;

    const struct launch_grid launch_grid = forward_launch_grid(target, job);
    const struct variant *variant = &launch_grid.variant;
    const struct mask_plan mask = mask_plan_of(target, job);
    if (launch_grid.blocks > LIMIT_GPU_TILES || !mask.fits)
        return false;
    plan->cost_ns = LAUNCH_NS + mask.cost_ns + whole_ns(launch_grid.cost_ns);
    plan->least_ns = MAX(mask.cost_ns, whole_ns(launch_grid.least_ns));
    plan->workspace_bytes = mask.bytes + splits_workspace_bytes(job, &launch_grid);
    if (plan->cost_ns <= BATCH_MAX_NS && launch_grid.blocks <= BATCH_MAX_BLOCKS)
        plan->batch_key = BATCH_TAG | variant->pass << 16 | variant->type << 8 | variant->dim_class;
    return true;
}

static bool short_forward_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    return job->kind == JOB_FORWARD &&
           (job_group_rows(job) <= DECODE_ROWS ||
            job_scores(job) * (double)(job->dim + job->dim_v) < SHORT_PRODUCTS) &&
           forward_plan(target, job, plan);
}

static uint64_t splits_workspace(const struct gpu_target *target, const struct gpu_run *run)
{
    return run->workspace + mask_plan_of(target, run->job).bytes;
}

/* `place` is the run's place in its batch. */
static void entry_fill(const struct gpu_target *target, struct gpu_stream *stream, const struct gpu_run *run,
                       const struct launch_grid *launch_grid, unsigned place, struct attention_entry *entry)
{
    *entry = (struct attention_entry){
        .job = *run->job, .grid = launch_grid->grid, .mask_table = mask_table_at(run->job, run->workspace)};
    if (run->cursor[0] == 0)
        mask_table_enqueue(target, stream, run->job, run->workspace);
    splits_prepare(stream, launch_grid, splits_workspace(target, run), place, entry);
}

static void batch_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *runs,
                          unsigned count)
{
    struct attention_entry entries[ATTENTION_BATCH];
    struct launch_grid launch_grids[ATTENTION_BATCH];
    struct attention_arguments arguments = {.count = count};
    uint32_t end = 0;

    for (unsigned i = 0; i < ATTENTION_BATCH; i++) {
        if (i < count) {
            launch_grids[i] = forward_launch_grid(target, runs[i].job);
            entry_fill(target, stream, &runs[i], &launch_grids[i], i, &entries[i]);
            end += (uint32_t)launch_grids[i].blocks;
        }
        arguments.ends[i] = end;
    }
    arguments.table = stream->upload(stream, entries, count * sizeof *entries);
    gpu_append_enqueue(target, stream, runs, count);
    variant_launch(&launch_grids[0].variant, stream, &arguments, end);
    for (unsigned i = 0; i < count; i++) {
        splits_finish(stream, runs[i].job, &launch_grids[i], splits_workspace(target, &runs[i]));
        runs[i].done = true;
    }
}

static void lone_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                         uint64_t budget_ns)
{
    const struct launch_grid launch_grid = forward_launch_grid(target, run->job);
    struct attention_arguments arguments = {.count = 1};

    if (run->cursor[0] == 0)
        gpu_append_enqueue(target, stream, run, 1);
    entry_fill(target, stream, run, &launch_grid, 0, &arguments.lone);
    run->done = launch_grid_advance(target, &launch_grid, stream, &arguments, &run->cursor[0], budget_ns);
    if (run->done)
        splits_finish(stream, run->job, &launch_grid, splits_workspace(target, run));
}

static void forward_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *runs,
                            unsigned count, uint64_t budget_ns)
{
    for (unsigned first = 0; first < count; first += ATTENTION_BATCH) {
        if (count - first > 1)
            batch_enqueue(target, stream, runs + first, MIN(count - first, ATTENTION_BATCH));
        else
            lone_enqueue(target, stream, runs + first, count == 1 ? budget_ns : UINT64_MAX);
    }
}

const struct gpu_method gpu_short_forward_method = {short_forward_plan, forward_enqueue, ATTENTION_FEATURES};
const struct gpu_method gpu_forward_method = {forward_plan, forward_enqueue, ATTENTION_FEATURES};
