/* Plans and launches short_backward.c. A run's cursor[0] is its next block. Its workspace holds the mask
 * table, the statistics, and the splits' parts of a dbias that is summed. */
#include <stdio.h>

#include "kernels/gpu/attention/launch.h"
#include "kernels/gpu/attention/methods.h"
#include "kernels/gpu/attention/short_backward.h"
#include "kernels/gpu/mask/launch.h"

#define SHORT_FEATURES (FEATURE_WINDOW | FEATURE_ALIBI | FEATURES_MASK_TABLE | FEATURE_DBIAS)
#define SHORT_DIM 64

/* A summed dbias is split among this many blocks for each processor, or more to keep them short. */
#define SPLIT_ROUNDS 3
#define SPLIT_MAX_SEQUENCES 64

/* Of one processor, for one head of a sequence. */
#define SEQUENCE_NS 4000

static bool dbias_is_summed(const struct job *job)
{
    return view_is_present(&job->dbias) && job->dbias.batch == 0;
}

static uint32_t splits_of(const struct gpu_target *target, const struct job *job)
{
    const uint32_t count = (uint32_t)job->count,
                   filling = SPLIT_ROUNDS * target->processors / (uint32_t)job->heads;

    return dbias_is_summed(job) ? CLAMP(filling, DIV_UP(count, SPLIT_MAX_SEQUENCES), count) : count;
}

static struct dense_shape parts_shape(const struct job *job, uint32_t splits)
{
    return (struct dense_shape){splits, (uint32_t)job->heads, (uint32_t)job->seq_q, (uint32_t)job->seq_k};
}

static bool sizes_suit(const struct job *job)
{
    const struct view *dbias = &job->dbias;

    return job->seq_q > 1 && job->seq_q <= SHORT_LENGTH && job->seq_k == job->seq_q &&
           job->kv_heads == job->heads && MAX(job->dim, job->dim_v) <= SHORT_DIM &&
           (double)job->count * job->heads * SHORT_LENGTH * SHORT_LENGTH <= LIMIT_GPU_TILES &&
           (!view_is_present(dbias) || ((dbias->head || job->heads == 1) && dbias->row && dbias->column));
}

static bool short_backward_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    if (job->kind != JOB_BACKWARD || !sizes_suit(job) ||
        !launch_grid_of(target, job, PASS_BIAS).variant.shape.unpaired)
        return false;

    const struct mask_plan mask = mask_plan_of(target, job);
    const uint32_t splits = splits_of(target, job);
    plan->cost_ns = 3 * LAUNCH_NS + mask.cost_ns +
                    (uint64_t)job->count * (uint64_t)job->heads * SEQUENCE_NS / target->processors;
    plan->least_ns =
        mask.cost_ns + (uint64_t)SPLIT_ROUNDS * SEQUENCE_NS * DIV_UP((uint32_t)job->count, splits);
    plan->workspace_bytes = mask.bytes + bwd_stats_bytes(job);
    if (dbias_is_summed(job))
        plan->workspace_bytes += (uint64_t)dense_elements(parts_shape(job, splits)) * sizeof(float);
    return mask.fits;
}

static void short_backward_enqueue(const struct gpu_target *target, struct gpu_stream *stream,
                                   struct gpu_run *run, unsigned count, uint64_t budget_ns)
{
    const struct job *job = run->job;
    const struct launch_grid launch_grid = launch_grid_of(target, job, PASS_BIAS);
    const uint64_t bwd_stats = run->workspace + mask_plan_of(target, job).bytes,
                   parts = bwd_stats + bwd_stats_bytes(job);
    const uint32_t splits = splits_of(target, job), blocks = splits * (uint32_t)job->heads;
    const double share = MAX((double)blocks * (double)budget_ns / (double)run->plan->cost_ns,
                             SPLIT_ROUNDS * target->processors);
    struct attention_arguments arguments = {
        .first_block = (uint32_t)run->cursor[0],
        .count = 1,
        .lone = {.job = *job,
                 .grid = launch_grid.grid,
                 .mask_table = mask_table_at(job, run->workspace),
                 .workspace = bwd_stats},
    };
    char module[32];
    struct gpu_launch launch = {
        .module = module,
        .kernel = "attention",
        .threads = launch_grid.variant.threads,
        .shared_bytes = SHORT_SHARED_KIB(shapes_of(target)->lanes) * KIB,
        .arguments = &arguments,
        .argument_bytes = sizeof arguments,
    };

    (void)count;
    snprintf(module, sizeof module, "short_%s_%s", job->k.type == TYPE_FP16 ? "fp16" : "bf16",
             class_limits[launch_grid.variant.dim_class].name);
    arguments.lone.grid.splits = splits;
    if (dbias_is_summed(job))
        arguments.lone.job.dbias = dense_view(parts, TYPE_FP32, parts_shape(job, splits));
    if (run->cursor[0] == 0) {
        mask_table_enqueue(target, stream, job, run->workspace);
        bwd_stats_enqueue(stream, job, bwd_stats);
    }
    launch_blocks(stream, &launch, &arguments.first_block,
                  (uint32_t)MIN(arguments.first_block + share, blocks));
    run->cursor[0] = arguments.first_block;
    run->done = arguments.first_block == blocks;
    if (run->done && dbias_is_summed(job))
        sum_splits_launch(stream, &job->dbias, parts_shape(job, 1), parts, splits);
}

const struct gpu_method gpu_short_backward_method = {short_backward_plan, short_backward_enqueue,
                                                     SHORT_FEATURES};
