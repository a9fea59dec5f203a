#include "kernels/gpu/attention/dbias_method.h"

#include "kernels/gpu/attention/launch.h"

/* A broadcast bias has few tiles, so their sums are split until each processor has this many blocks. */
#define SPLIT_ROUNDS 4

/* The block tiles of scores that one tile of dbias sums. */
static double terms_of(const struct job *job, const struct shape *shape)
{
    const struct view *dbias = &job->dbias;
    const int64_t row_blocks = DIV_UP(job->seq_q, SHAPE_BLOCK_ROWS(*shape, PASS_BIAS));

    return (double)(dbias->batch ? 1 : job->count) * (dbias->head ? 1 : job->heads) *
           (double)(dbias->row ? 1 : row_blocks);
}

static struct launch_grid dbias_launch_grid(const struct gpu_target *target, const struct job *job)
{
    struct launch_grid launch_grid = launch_grid_of(target, job, PASS_BIAS);
    const struct shape *shape = &launch_grid.variant.shape;
    const double terms = terms_of(job, shape), wanted = SPLIT_ROUNDS * target->processors;
    const int64_t columns = job->dbias.column ? MIN(job->seq_k, DBIAS_COLUMNS) : job->seq_k;

    launch_grid.blocks = dense_elements(dense_shape_of(
        &job->dbias, job->count, job->heads, DIV_UP(job->seq_q, SHAPE_BLOCK_ROWS(*shape, PASS_BIAS)),
        DIV_UP(job->seq_k, DBIAS_COLUMNS)));
    launch_grid.least_ns =
        launch_grid_least_ns(target, job, &launch_grid, terms * (double)(columns + shape->step));
    if (launch_grid.blocks > 0)
        launch_grid_split(&launch_grid, (uint32_t)CLAMP(wanted / launch_grid.blocks, 1, terms));
    return launch_grid;
}

static struct dense_shape dbias_shape(const struct job *job)
{
    return dense_shape_of(&job->dbias, job->count, job->heads, job->seq_q, job->seq_k);
}

bool dbias_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    const struct launch_grid launch_grid = dbias_launch_grid(target, job);

    plan->cost_ns += LAUNCH_NS + whole_ns(launch_grid.cost_ns);
    plan->least_ns = MAX(plan->least_ns, whole_ns(launch_grid.least_ns));
    if (launch_grid.grid.splits > 1)
        plan->workspace_bytes +=
            (uint64_t)dense_elements(dbias_shape(job)) * launch_grid.grid.splits * sizeof(float);
    return launch_grid.blocks <= LIMIT_GPU_TILES &&
           terms_of(job, &launch_grid.variant.shape) <= LIMIT_GPU_TILES;
}

bool dbias_enqueue(const struct gpu_target *target, struct gpu_stream *stream, const struct dbias_run *run,
                   uint64_t *cursor, uint64_t budget_ns)
{
    const struct launch_grid launch_grid = dbias_launch_grid(target, run->job);
    struct attention_arguments arguments = {
        .count = 1, .lone = {.job = *run->job, .mask_table = run->mask_table, .workspace = run->bwd_stats}};

    if (launch_grid.grid.splits == 1)
        return launch_grid_advance(target, &launch_grid, stream, &arguments, cursor, budget_ns);

    const struct dense_shape shape = dbias_shape(run->job);
    arguments.lone.job.dbias = dense_view(run->workspace, TYPE_FP32, shape);
    arguments.lone.dbias_elements = (uint64_t)dense_elements(shape);
    if (!launch_grid_advance(target, &launch_grid, stream, &arguments, cursor, budget_ns))
        return false;
    sum_splits_launch(stream, &run->job->dbias, shape, run->workspace, launch_grid.grid.splits);
    return true;
}
