/* Plans and launches bwd_stats.c, backward.c and bias.c. A run's cursor[0] is the next block of its present
 * pass, and cursor[1] counts the stages that it has finished: the statistics, and then each pass. */
#include "base/macros.h"
#include "kernels/gpu/attention/launch.h"
#include "kernels/gpu/attention/methods.h"

static const enum pass passes[] = {PASS_KEYS, PASS_QUERIES, PASS_BIAS};

static unsigned pass_count(const struct job *job)
{
    return view_is_present(&job->dbias) ? 3 : 2;
}

static double bwd_stats_blocks(const struct job *job)
{
    const int32_t row_blocks = DIV_UP(bwd_stats_rows(job), BWD_STATS_BLOCK_ROWS);

    return (double)bwd_stats_sequences(job) * job->heads * row_blocks;
}

/* One block goes through all of a head's statistics, and waits for memory at each turn. */
static double sinks_cost(const struct job *job)
{
    const double rows = (double)bwd_stats_sequences(job) * bwd_stats_rows(job) +
                        (double)job->count * (double)MIN(job->seq_q, BWD_STATS_THREADS);

    return view_is_present(&job->dsinks) ? rows / BWD_STATS_THREADS * MEMORY_LATENCY_NS : 0;
}

static bool backward_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    double cost_ns = LAUNCH_NS, least_ns = sinks_cost(job);

    if (job->kind != JOB_BACKWARD || bwd_stats_blocks(job) > LIMIT_GPU_TILES)
        return false;
    for (unsigned i = 0; i < pass_count(job); i++) {
        const struct launch_grid launch_grid = launch_grid_of(target, job, passes[i]);

        if (launch_grid.blocks > LIMIT_GPU_TILES)
            return false;
        cost_ns += LAUNCH_NS + launch_grid.cost_ns;
        least_ns = MAX(least_ns, launch_grid.least_ns);
    }
    plan->cost_ns = whole_ns(cost_ns);
    plan->least_ns = whole_ns(least_ns);
    plan->workspace_bytes = (uint64_t)bwd_stats_sequences(job) * (uint64_t)job->heads *
                            (uint64_t)bwd_stats_rows(job) * BWD_STAT_FIELDS * sizeof(float);
    return true;
}

static void bwd_stats_launch(struct gpu_stream *stream, const struct gpu_run *run, const char *kernel,
                             uint32_t blocks)
{
    struct bwd_stats_arguments arguments = {.job = *run->job, .bwd_stats = run->workspace};
    struct gpu_launch launch = {
        .module = "bwd_stats",
        .kernel = kernel,
        .threads = BWD_STATS_THREADS,
        .shared_bytes = BWD_STATS_THREADS * sizeof(float),
        .arguments = &arguments,
        .argument_bytes = sizeof arguments,
    };

    launch_blocks(stream, &launch, &arguments.first_block, blocks);
}

static void backward_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                             unsigned count, uint64_t budget_ns)
{
    const struct job *job = run->job;
    struct attention_arguments arguments = {.count = 1, .lone = {.job = *job, .workspace = run->workspace}};
    uint64_t *block = &run->cursor[0], *stage = &run->cursor[1];

    (void)count;
    if (*stage == 0) {
        bwd_stats_launch(stream, run, "bwd_stats_write", (uint32_t)bwd_stats_blocks(job));
        if (view_is_present(&job->dsinks))
            bwd_stats_launch(stream, run, "bwd_stats_sum_sinks", (uint32_t)job->heads);
        *stage = 1;
    }
    do {
        const struct launch_grid launch_grid = launch_grid_of(target, job, passes[*stage - 1]);

        if (!launch_grid_advance(target, &launch_grid, stream, &arguments, block, budget_ns))
            return;
        *block = 0;
        run->done = (*stage)++ == pass_count(job);
    } while (!run->done && budget_ns >= run->plan->cost_ns);
}

const struct gpu_method gpu_backward_method = {backward_plan, backward_enqueue, ATTENTION_FEATURES};
