/* Plans and launches forward.c and decode.c. A run's cursor[0] is its next block. */
#include "base/macros.h"
#include "kernels/gpu/attention/launch.h"
#include "kernels/gpu/attention/methods.h"
#include "kernels/gpu/small/small.h"

/* Decode reads the keys again for each 16 of a group's rows. That beats a block of mostly empty rows, and it
 * beats leaving nearly all of the card idle over many keys. */
#define DECODE_ROWS 32
#define STARVED_SHARE 8
#define STARVED_KEYS 2048

/* Splitting aims at a block for each processor, at two if that leaves each a few steps, and at more while
 * they stay long, which evens out sequences of different lengths. But no split is worth its merge with few
 * keys, and a whole batch must find counters. */
#define SPLIT_ROUNDS 2
#define SPLIT_STEPS 4
#define SPLIT_LONG_ROUNDS 6
#define SPLIT_LONG_KEYS 2048
#define SPLIT_MIN_KEYS 128
enum {
    SPLIT_MAX_PANELS = GPU_COUNTERS / ATTENTION_BATCH
};

/* Jobs up to these sizes take less time than a launch, and share launches. */
#define SHORT_PRODUCTS 1e7
#define BATCH_MAX_NS 200000
#define BATCH_MAX_BLOCKS 65536
#define BATCH_TAG ((uint64_t)'F' << 56)

static uint32_t splits_of(const struct gpu_target *target, const struct job *job, const struct sweep *sweep)
{
    if (sweep->blocks == 0 || sweep->blocks > SPLIT_MAX_PANELS)
        return 1;

    const uint32_t steps = (uint32_t)DIV_UP(job_reach(job), sweep->variant.shape.step);
    const uint32_t panels = (uint32_t)sweep->blocks;
    const uint32_t long_ones =
        MIN(SPLIT_LONG_ROUNDS * target->processors / panels, job_reach(job) / SPLIT_LONG_KEYS);
    const uint32_t short_ones = MIN(SPLIT_ROUNDS * target->processors / panels, steps / SPLIT_STEPS);
    const uint32_t wanted = MAX(MAX(target->processors / panels, 1), MAX(short_ones, long_ones));
    const uint32_t steps_each = MAX(DIV_UP(steps, wanted), SPLIT_MIN_KEYS / sweep->variant.shape.step);
    return MAX(DIV_UP(steps, steps_each), 1);
}

static struct sweep forward_sweep(const struct gpu_target *target, const struct job *job)
{
    struct sweep sweep;

    if (job->heads / job->kv_heads * job->seq_q > DECODE_ROWS) {
        sweep = sweep_of(target, job, PASS_FORWARD);
        if (sweep.blocks * STARVED_SHARE > target->processors || job_reach(job) < STARVED_KEYS)
            return sweep;
    }
    sweep = sweep_of(target, job, PASS_DECODE);
    sweep.grid.splits = splits_of(target, job, &sweep);
    sweep.blocks *= sweep.grid.splits;
    sweep.least_ns /= sweep.grid.splits;
    return sweep;
}

/* The workspace holds the splits' partial results, and then counters for a stream that has none. */
static uint64_t partial_bytes(const struct sweep *sweep)
{
    const uint64_t rows = (uint64_t)sweep->blocks * sweep->grid.indexes * sweep->grid.heads;

    return rows * PARTIAL_FLOATS(sweep->variant.shape.slab) * sizeof(float);
}

static uint64_t counter_bytes(const struct sweep *sweep)
{
    return (uint64_t)sweep->blocks / sweep->grid.splits * sizeof(uint32_t);
}

static bool plan_sweep(const struct sweep *sweep, struct gpu_plan *plan)
{
    const struct variant *variant = &sweep->variant;

    if (sweep->blocks > LIMIT_GPU_TILES)
        return false;
    plan->cost_ns = LAUNCH_NS + whole_ns(sweep->cost_ns);
    plan->least_ns = whole_ns(sweep->least_ns);
    if (sweep->grid.splits > 1)
        plan->workspace_bytes = partial_bytes(sweep) + counter_bytes(sweep);
    if (plan->cost_ns <= BATCH_MAX_NS && sweep->blocks <= BATCH_MAX_BLOCKS)
        plan->batch_key = BATCH_TAG | variant->pass << 16 | variant->type << 8 | variant->form;
    return true;
}

static bool forward_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    if (job->kind != JOB_FORWARD)
        return false;

    const struct sweep sweep = forward_sweep(target, job);
    return plan_sweep(&sweep, plan);
}

static bool short_forward_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    if (job->kind != JOB_FORWARD)
        return false;

    const struct sweep sweep = forward_sweep(target, job);
    return (sweep.variant.pass == PASS_DECODE ||
            job_scores(job) * (double)(job->dim + job->dim_v) < SHORT_PRODUCTS) &&
           plan_sweep(&sweep, plan);
}

/* `seat` is the run's place in its batch. */
static void entry_fill(struct attention_entry *entry, struct gpu_stream *stream, const struct gpu_run *run,
                       const struct sweep *sweep, unsigned seat)
{
    *entry = (struct attention_entry){.job = *run->job, .grid = sweep->grid, .workspace = run->workspace};
    if (sweep->grid.splits == 1)
        return;
    if (stream->counters) {
        entry->counters = stream->counters + (uint64_t)seat * SPLIT_MAX_PANELS * sizeof(uint32_t);
    } else {
        entry->counters = run->workspace + partial_bytes(sweep);
        stream->zero(stream, entry->counters, counter_bytes(sweep));
    }
}

static void batch_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *runs,
                          unsigned count)
{
    struct attention_entry entries[ATTENTION_BATCH];
    struct attention_arguments arguments = {.count = count};
    struct sweep sweep;
    uint32_t end = 0;

    for (unsigned i = 0; i < ATTENTION_BATCH; i++) {
        if (i < count) {
            sweep = forward_sweep(target, runs[i].job);
            entry_fill(&entries[i], stream, &runs[i], &sweep, i);
            end += (uint32_t)sweep.blocks;
            runs[i].done = true;
        }
        arguments.ends[i] = end;
    }
    arguments.table = stream->upload(stream, entries, count * sizeof *entries);
    gpu_append_enqueue(target, stream, runs, count);
    variant_launch(&sweep.variant, stream, &arguments, end);
}

static void lone_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                         uint64_t budget_ns)
{
    const struct sweep sweep = forward_sweep(target, run->job);
    struct attention_arguments arguments = {.count = 1};

    if (run->cursor[0] == 0)
        gpu_append_enqueue(target, stream, run, 1);
    entry_fill(&arguments.lone, stream, run, &sweep, 0);
    run->done = sweep_advance(target, &sweep, stream, &arguments, &run->cursor[0], budget_ns);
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
