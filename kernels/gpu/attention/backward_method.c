/* Plans and launches bwd_stats.c and backward.c. A run's cursor[1] is its stage, and cursor[0] the next block
 * of that. Its workspace holds the mask table, the statistics, and what the head splits and then dbias need.
 */
#include "kernels/gpu/attention/dbias_method.h"
#include "kernels/gpu/attention/head_splits.h"
#include "kernels/gpu/attention/methods.h"
#include "kernels/gpu/mask/launch.h"

enum stage {
    STAGE_START,
    STAGE_KEYS,
    STAGE_QUERIES,
    STAGE_DBIAS,
};

static struct launch_grid stage_launch_grid(const struct gpu_target *target, const struct job *job,
                                            enum stage stage)
{
    struct launch_grid launch_grid =
        launch_grid_of(target, job, stage == STAGE_KEYS ? PASS_KEYS : PASS_QUERIES);

    if (stage == STAGE_KEYS)
        head_splits_choose(target, job, &launch_grid);
    return launch_grid;
}

static double bwd_stats_blocks(const struct job *job)
{
    const int32_t row_blocks =
        DIV_UP(job_query_rows(job), (int32_t)(BWD_STATS_WRITE_THREADS / bwd_stats_row_threads(job)));

    return (double)job_row_sets(job) * job->heads * row_blocks;
}

/* One block goes through all of a head's statistics, and waits for memory at each turn. */
static double sinks_cost(const struct job *job)
{
    const double rows = (double)job_row_sets(job) * job_query_rows(job) +
                        (double)job->count * (double)MIN(job->seq_q, BWD_STATS_SINK_THREADS);

    return view_is_present(&job->dsinks) ? rows / BWD_STATS_SINK_THREADS * MEMORY_LATENCY_NS : 0;
}

uint64_t bwd_stats_bytes(const struct job *job)
{
    return (uint64_t)job_row_sets(job) * (uint64_t)job->heads * (uint64_t)job_query_rows(job) *
           BWD_STAT_FIELDS * sizeof(float);
}

static bool backward_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    if (job->kind != JOB_BACKWARD || bwd_stats_blocks(job) > LIMIT_GPU_TILES)
        return false;

    const struct mask_plan mask = mask_plan_of(target, job);
    double cost_ns = LAUNCH_NS + (double)mask.cost_ns, least_ns = sinks_cost(job) + (double)mask.cost_ns;
    uint64_t split_bytes = 0;
    for (enum stage stage = STAGE_KEYS; stage <= STAGE_QUERIES; stage++) {
        const struct launch_grid launch_grid = stage_launch_grid(target, job, stage);

        if (launch_grid.blocks > LIMIT_GPU_TILES)
            return false;
        cost_ns += LAUNCH_NS + launch_grid.cost_ns;
        least_ns = MAX(least_ns, launch_grid.least_ns);
        split_bytes += head_splits_workspace_bytes(job, &launch_grid);
    }
    plan->cost_ns = whole_ns(cost_ns);
    plan->least_ns = whole_ns(least_ns);
    plan->workspace_bytes = mask.bytes + bwd_stats_bytes(job);

    const uint64_t for_keys = plan->workspace_bytes + split_bytes;
    const bool fits = mask.fits && (!view_is_present(&job->dbias) || dbias_plan(target, job, plan));
    plan->workspace_bytes = MAX(plan->workspace_bytes, for_keys);
    return fits;
}

static void bwd_stats_launch(struct gpu_stream *stream, const struct job *job, uint64_t address,
                             const char *kernel, uint32_t blocks, uint32_t threads)
{
    struct bwd_stats_arguments arguments = {.job = *job, .bwd_stats = address};
    struct gpu_launch launch = {
        .module = "bwd_stats",
        .kernel = kernel,
        .threads = threads,
        .shared_bytes = threads * sizeof(float),
        .arguments = &arguments,
        .argument_bytes = sizeof arguments,
    };

    launch_blocks(stream, &launch, &arguments.first_block, blocks);
}

void bwd_stats_enqueue(struct gpu_stream *stream, const struct job *job, uint64_t address)
{
    bwd_stats_launch(stream, job, address, "bwd_stats_write", (uint32_t)bwd_stats_blocks(job),
                     BWD_STATS_WRITE_THREADS);
}

/* Returns whether the stage is finished. */
static bool stage_advance(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                          uint64_t bwd_stats, uint64_t budget_ns)
{
    const struct job *job = run->job;
    const struct mask_table mask_table = mask_table_at(job, run->workspace);
    const uint64_t parts = bwd_stats + bwd_stats_bytes(job);

    if (run->cursor[1] == STAGE_DBIAS) {
        const struct dbias_run dbias = {job, mask_table, bwd_stats, parts};

        return dbias_enqueue(target, stream, &dbias, &run->cursor[0], budget_ns);
    }

    const struct launch_grid launch_grid = stage_launch_grid(target, job, run->cursor[1]);
    struct attention_arguments arguments = {
        .count = 1, .lone = {.job = *job, .mask_table = mask_table, .workspace = bwd_stats}};
    head_splits_prepare(&launch_grid, parts, &arguments.lone.job);
    if (!launch_grid_advance(target, &launch_grid, stream, &arguments, &run->cursor[0], budget_ns))
        return false;
    head_splits_finish(stream, &launch_grid, job, &arguments.lone.job);
    return true;
}

static void backward_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                             unsigned count, uint64_t budget_ns)
{
    const struct job *job = run->job;
    const uint64_t bwd_stats = run->workspace + mask_plan_of(target, job).bytes;

    (void)count;
    if (run->cursor[1] == STAGE_START) {
        mask_table_enqueue(target, stream, job, run->workspace);
        bwd_stats_enqueue(stream, job, bwd_stats);
        if (view_is_present(&job->dsinks))
            bwd_stats_launch(stream, job, bwd_stats, "bwd_stats_sum_sinks", (uint32_t)job->heads,
                             BWD_STATS_SINK_THREADS);
        run->cursor[1] = STAGE_KEYS;
    }
    do {
        if (!stage_advance(target, stream, run, bwd_stats, budget_ns))
            return;
        run->cursor[0] = 0;
        run->done = run->cursor[1]++ == (view_is_present(&job->dbias) ? STAGE_DBIAS : STAGE_QUERIES);
    } while (!run->done && budget_ns >= run->plan->cost_ns);
}

const struct gpu_method gpu_backward_method = {backward_plan, backward_enqueue, ATTENTION_FEATURES};
