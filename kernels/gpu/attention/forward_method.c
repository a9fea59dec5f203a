/* Plans and launches forward.c and decode.c. A run's cursor[0] is its next block. */
#include "base/macros.h"
#include "kernels/gpu/attention/launch.h"
#include "kernels/gpu/attention/methods.h"
#include "kernels/gpu/small/small.h"

/* Decode reads the keys again for each 16 of a group's rows. That beats a block of mostly empty rows, and it
 * beats leaving nearly all of the card idle over many keys. */
#define DECODE_ROWS 32
#define FEW_BLOCKS_SHARE 8
#define FEW_BLOCKS_KEYS 2048

/* Splitting aims at a block for each processor, at two if that leaves each a few steps, and at more while
 * they stay long, which evens out sequences of different lengths. But no split is worth its merge with few
 * keys, and a whole batch must find counters. */
#define SPLIT_ROUNDS 2
#define SPLIT_STEPS 4
#define SPLIT_LONG_ROUNDS 6
#define SPLIT_LONG_KEYS 2048
#define SPLIT_MIN_KEYS 128
enum {
    SPLIT_MAX_BLOCK_TILES = GPU_COUNTERS / ATTENTION_BATCH
};

/* Jobs up to these sizes take less time than a launch, and share launches. */
#define SHORT_PRODUCTS 1e7
#define BATCH_MAX_NS 200000
#define BATCH_MAX_BLOCKS 65536
#define BATCH_TAG ((uint64_t)'F' << 56)

static uint32_t splits_of(const struct gpu_target *target, const struct job *job,
                          const struct launch_grid *launch_grid)
{
    if (launch_grid->blocks == 0 || launch_grid->blocks > SPLIT_MAX_BLOCK_TILES)
        return 1;

    const uint32_t steps = (uint32_t)DIV_UP(job_visible_keys(job), launch_grid->variant.shape.step);
    const uint32_t block_tiles = (uint32_t)launch_grid->blocks;
    const uint32_t long_ones =
        MIN(SPLIT_LONG_ROUNDS * target->processors / block_tiles, job_visible_keys(job) / SPLIT_LONG_KEYS);
    const uint32_t short_ones = MIN(SPLIT_ROUNDS * target->processors / block_tiles, steps / SPLIT_STEPS);
    const uint32_t wanted = MAX(MAX(target->processors / block_tiles, 1), MAX(short_ones, long_ones));
    const uint32_t steps_each = MAX(DIV_UP(steps, wanted), SPLIT_MIN_KEYS / launch_grid->variant.shape.step);
    return MAX(DIV_UP(steps, steps_each), 1);
}

static struct launch_grid forward_launch_grid(const struct gpu_target *target, const struct job *job)
{
    struct launch_grid launch_grid;

    if (job->heads / job->kv_heads * job->seq_q > DECODE_ROWS) {
        launch_grid = launch_grid_of(target, job, PASS_FORWARD);
        if (launch_grid.blocks * FEW_BLOCKS_SHARE > target->processors ||
            job_visible_keys(job) < FEW_BLOCKS_KEYS)
            return launch_grid;
    }
    launch_grid = launch_grid_of(target, job, PASS_DECODE);
    launch_grid.grid.splits = splits_of(target, job, &launch_grid);
    launch_grid.blocks *= launch_grid.grid.splits;
    launch_grid.least_ns /= launch_grid.grid.splits;
    return launch_grid;
}

/* The workspace holds the splits' partial results, and then counters for a stream that has none. */
static uint64_t partial_bytes(const struct launch_grid *launch_grid)
{
    const uint64_t rows = (uint64_t)launch_grid->blocks * launch_grid->grid.indexes * launch_grid->grid.heads;

    return rows * PARTIAL_FLOATS(launch_grid->variant.shape.dim_chunk) * sizeof(float);
}

static uint64_t counter_bytes(const struct launch_grid *launch_grid)
{
    return (uint64_t)launch_grid->blocks / launch_grid->grid.splits * sizeof(uint32_t);
}

static bool plan_launch_grid(const struct launch_grid *launch_grid, struct gpu_plan *plan)
{
    const struct variant *variant = &launch_grid->variant;

    if (launch_grid->blocks > LIMIT_GPU_TILES)
        return false;
    plan->cost_ns = LAUNCH_NS + whole_ns(launch_grid->cost_ns);
    plan->least_ns = whole_ns(launch_grid->least_ns);
    if (launch_grid->grid.splits > 1)
        plan->workspace_bytes = partial_bytes(launch_grid) + counter_bytes(launch_grid);
    if (plan->cost_ns <= BATCH_MAX_NS && launch_grid->blocks <= BATCH_MAX_BLOCKS)
        plan->batch_key = BATCH_TAG | variant->pass << 16 | variant->type << 8 | variant->dim_class;
    return true;
}

static bool forward_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    if (job->kind != JOB_FORWARD)
        return false;

    const struct launch_grid launch_grid = forward_launch_grid(target, job);
    return plan_launch_grid(&launch_grid, plan);
}

static bool short_forward_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    if (job->kind != JOB_FORWARD)
        return false;

    const struct launch_grid launch_grid = forward_launch_grid(target, job);
    return (launch_grid.variant.pass == PASS_DECODE ||
            job_scores(job) * (double)(job->dim + job->dim_v) < SHORT_PRODUCTS) &&
           plan_launch_grid(&launch_grid, plan);
}

/* `place` is the run's place in its batch. */
static void entry_fill(struct attention_entry *entry, struct gpu_stream *stream, const struct gpu_run *run,
                       const struct launch_grid *launch_grid, unsigned place)
{
    *entry =
        (struct attention_entry){.job = *run->job, .grid = launch_grid->grid, .workspace = run->workspace};
    if (launch_grid->grid.splits == 1)
        return;
    if (stream->counters) {
        entry->counters = stream->counters + (uint64_t)place * SPLIT_MAX_BLOCK_TILES * sizeof(uint32_t);
    } else {
        entry->counters = run->workspace + partial_bytes(launch_grid);
        stream->zero(stream, entry->counters, counter_bytes(launch_grid));
    }
}

static void batch_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *runs,
                          unsigned count)
{
    struct attention_entry entries[ATTENTION_BATCH];
    struct attention_arguments arguments = {.count = count};
    struct launch_grid launch_grid;
    uint32_t end = 0;

    for (unsigned i = 0; i < ATTENTION_BATCH; i++) {
        if (i < count) {
            launch_grid = forward_launch_grid(target, runs[i].job);
            entry_fill(&entries[i], stream, &runs[i], &launch_grid, i);
            end += (uint32_t)launch_grid.blocks;
            runs[i].done = true;
        }
        arguments.ends[i] = end;
    }
    arguments.table = stream->upload(stream, entries, count * sizeof *entries);
    gpu_append_enqueue(target, stream, runs, count);
    variant_launch(&launch_grid.variant, stream, &arguments, end);
}

static void lone_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                         uint64_t budget_ns)
{
    const struct launch_grid launch_grid = forward_launch_grid(target, run->job);
    struct attention_arguments arguments = {.count = 1};

    if (run->cursor[0] == 0)
        gpu_append_enqueue(target, stream, run, 1);
    entry_fill(&arguments.lone, stream, run, &launch_grid, 0);
    run->done = launch_grid_advance(target, &launch_grid, stream, &arguments, &run->cursor[0], budget_ns);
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
