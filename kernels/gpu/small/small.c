#include "kernels/gpu/small/small.h"

#define LAUNCH_NS 3000

/* What one processor's share of the card's memory moves, roughly, on all the cards that attnd runs on. */
#define BYTES_PER_NS 10

/* A few times what is resident at once: blocks that end soon let urgent work in. */
#define BLOCKS_PER_PROCESSOR 64

/* All are resident at once, since each mostly waits for a few loads. */
#define POISON_BLOCKS_PER_PROCESSOR 2

/* Enough loads in flight to fill a PCIe 5 link. */
#define TRANSFER_BLOCKS 32

static bool plan_bytes(const struct gpu_target *target, double bytes, struct gpu_plan *plan)
{
    const double ns = bytes / (target->processors * BYTES_PER_NS);

    plan->cost_ns = LAUNCH_NS + (uint64_t)MIN(ns, 1e18);
    return true;
}

static struct grid grid_over(uint64_t first, uint64_t end, unsigned block_items, uint64_t most_blocks)
{
    return (struct grid){first, end, MIN(DIV_UP(end - first, block_items), most_blocks) * block_items};
}

static uint64_t full_grid(const struct gpu_target *target)
{
    return (uint64_t)target->processors * BLOCKS_PER_PROCESSOR;
}

/* The next of a run's items, as many as fit the budget. */
static struct grid grid_next(const struct gpu_target *target, struct gpu_run *run, uint64_t items,
                             unsigned block_items, uint64_t budget_ns)
{
    const uint64_t first = run->cursor[0];
    const uint64_t share = budget_ns >= run->plan->cost_ns
                               ? items
                               : items / DIV_UP(run->plan->cost_ns, MAX(budget_ns, 1)) + block_items;

    run->cursor[0] = MIN(first + share, items);
    run->done = run->cursor[0] == items;
    return grid_over(first, run->cursor[0], block_items, full_grid(target));
}

static void launch(struct gpu_stream *stream, const char *module, const char *kernel, uint64_t blocks,
                   const void *arguments, size_t bytes)
{
    if (blocks > 0)
        stream->launch(stream, &(struct gpu_launch){.module = module,
                                                    .kernel = kernel,
                                                    .blocks = (uint32_t)blocks,
                                                    .threads = SMALL_THREADS,
                                                    .arguments = arguments,
                                                    .argument_bytes = bytes});
}

static void launch_job(struct gpu_stream *stream, const char *kernel, const struct job *job, struct grid grid,
                       unsigned block_items)
{
    const struct job_arguments arguments = {grid, *job};

    launch(stream, "small", kernel, grid.step / block_items, &arguments, sizeof arguments);
}

static void launch_copy(struct gpu_stream *stream, const char *kernel, const struct copy *copy,
                        struct grid grid)
{
    const struct copy_arguments arguments = {grid, *copy};

    launch(stream, "small", kernel, grid.step / SMALL_THREADS, &arguments, sizeof arguments);
}

static uint64_t rows_of(const struct job *job)
{
    return (uint64_t)job->count * (uint64_t)job->heads * (uint64_t)job->seq_q;
}

void gpu_transfer_enqueue(struct gpu_stream *stream, const struct copy *copy, uint64_t first, uint64_t end)
{
    launch_copy(stream, "small_copy", copy, grid_over(first, end, SMALL_THREADS, TRANSFER_BLOCKS));
}

void gpu_checksum_enqueue(struct gpu_stream *stream, uint64_t ranges, uint32_t count, uint64_t sums)
{
    const struct checksum_arguments arguments = {ranges, sums};

    stream->launch(stream, &(struct gpu_launch){"small", "small_checksum", count, SMALL_THREADS,
                                                CHECKSUM_SHARED_BYTES, &arguments, sizeof arguments, NULL});
}

static bool copy_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    return job->kind == JOB_COPY &&
           plan_bytes(target, 2.0 * (double)rows_of(job) * (double)job->dim * type_size(job->src.type), plan);
}

static void copy_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                         unsigned count, uint64_t budget_ns)
{
    const struct job *job = run->job;

    (void)count;
    if (job->seq_q == 0 || job->dim == 0) {
        run->done = true;
        return;
    }

    const struct copy copy =
        copy_between(&job->src, &job->dst, (int64_t[]){job->count, job->heads, job->seq_q, job->dim});
    launch_copy(stream, "small_copy", &copy,
                grid_next(target, run, copy_items(&copy), SMALL_THREADS, budget_ns));
}

const struct gpu_method gpu_copy_method = {copy_plan, copy_enqueue, 0};

/* With no queries or no keys no tile adds to dbias, which still has elements if it is broadcast. */
static void zero_unreached_dbias(const struct gpu_target *target, struct gpu_stream *stream,
                                 const struct job *job)
{
    const struct view *dbias = &job->dbias;

    if (job->kind != JOB_BACKWARD || !view_is_present(dbias) || (job->seq_q > 0 && job->seq_k > 0))
        return;

    const int64_t shape[] = {dbias->batch ? job->count : 1, dbias->head ? job->heads : 1,
                             dbias->row ? job->seq_q : 1, dbias->column ? job->seq_k : 1};
    if (shape[2] == 0 || shape[3] == 0)
        return;

    const struct copy copy = copy_between(dbias, dbias, shape);
    launch_copy(stream, "small_zero", &copy,
                grid_over(0, copy_items(&copy), SMALL_THREADS, full_grid(target)));
}

void gpu_finish_enqueue(const struct gpu_target *target, struct gpu_stream *stream, const struct job *job)
{
    const uint64_t parts =
        (uint64_t)span_poison_parts(job, (int32_t)target->processors * POISON_BLOCKS_PER_PROCESSOR);

    zero_unreached_dbias(target, stream, job);
    if (parts > 0)
        launch_job(stream, "small_poison", job, grid_over(0, parts, 1, parts), 1);
}

static uint64_t append_items(const struct job *job)
{
    return (uint64_t)append_rows(job);
}

static void append_lone(struct gpu_stream *stream, const struct job *job, struct grid grid)
{
    const struct job_arguments arguments = {grid, *job};
    const bool quantized = type_is_quantized(job->k.type);

    launch(stream, quantized ? "quantize" : "small", quantized ? "quantize_append" : "small_append",
           grid.step, &arguments, sizeof arguments);
}

/* Those of the runs whose caches have 8 bits, or else the others. */
static void append_batch(const struct gpu_target *target, struct gpu_stream *stream,
                         const struct gpu_run *runs, unsigned count, bool quantized)
{
    struct append_batch_arguments arguments = {0};
    uint64_t jobs = 0, most_items = 0;

    for (const struct gpu_run *run = runs; run < runs + count; run++) {
        if (append_items(run->job) == 0 || type_is_quantized(run->job->k.type) != quantized)
            continue;
        arguments.jobs[jobs++] = stream->upload(stream, run->job, sizeof *run->job);
        most_items = MAX(most_items, append_items(run->job));
    }
    arguments.blocks_each = (uint32_t)MIN(most_items, DIV_UP(full_grid(target), count));
    launch(stream, quantized ? "quantize" : "small",
           quantized ? "quantize_append_batch" : "small_append_batch", jobs * arguments.blocks_each,
           &arguments, sizeof arguments);
}

void gpu_append_enqueue(const struct gpu_target *target, struct gpu_stream *stream,
                        const struct gpu_run *runs, unsigned count)
{
    if (count == 1 && append_items(runs->job) > 0)
        append_lone(stream, runs->job, grid_over(0, append_items(runs->job), 1, full_grid(target)));
    for (unsigned first = 0; count > 1 && first < count; first += APPEND_MAX_JOBS) {
        append_batch(target, stream, runs + first, MIN(count - first, APPEND_MAX_JOBS), false);
        append_batch(target, stream, runs + first, MIN(count - first, APPEND_MAX_JOBS), true);
    }
}

static bool append_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    if (job->kind != JOB_APPEND)
        return false;

    const double rows = (double)append_items(job);
    const double row_elements = (double)job->kv_heads * (double)(job->dim + job->dim_v);
    plan->batch_key = (uintptr_t)&gpu_append_method;
    return plan_bytes(target, rows * row_elements * (type_size(job->k_new.type) + type_size(job->k.type)),
                      plan);
}

static void append_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *runs,
                           unsigned count, uint64_t budget_ns)
{
    if (count == 1) {
        append_lone(stream, runs->job, grid_next(target, runs, append_items(runs->job), 1, budget_ns));
        return;
    }
    gpu_append_enqueue(target, stream, runs, count);
    for (unsigned i = 0; i < count; i++)
        runs[i].done = true;
}

const struct gpu_method gpu_append_method = {append_plan, append_enqueue,
                                             FEATURE_PACKED | FEATURE_CACHE | FEATURES_QUANTIZED};

static bool merge_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    return job->kind == JOB_MERGE &&
           plan_bytes(target, 3.0 * (double)rows_of(job) * (double)job->dim_v * type_size(job->out.type),
                      plan);
}

static void merge_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                          unsigned count, uint64_t budget_ns)
{
    (void)count;
    launch_job(stream, "small_merge", run->job,
               grid_next(target, run, rows_of(run->job), MERGE_BLOCK_ROWS, budget_ns), MERGE_BLOCK_ROWS);
}

const struct gpu_method gpu_merge_method = {merge_plan, merge_enqueue, 0};

/* An item's two Philox blocks take about as long as moving this much. */
#define DROPOUT_ITEM_BYTES 32.0

static bool dropout_mask_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    return job->kind == JOB_DROPOUT_MASK &&
           plan_bytes(target, DROPOUT_ITEM_BYTES * (double)rows_of(job) * (double)dropout_mask_groups(job),
                      plan);
}

static void dropout_mask_enqueue(const struct gpu_target *target, struct gpu_stream *stream,
                                 struct gpu_run *run, unsigned count, uint64_t budget_ns)
{
    const uint64_t items = rows_of(run->job) * dropout_mask_groups(run->job);

    (void)count;
    launch_job(stream, "small_dropout_mask", run->job,
               grid_next(target, run, items, SMALL_THREADS, budget_ns), SMALL_THREADS);
}

const struct gpu_method gpu_dropout_mask_method = {dropout_mask_plan, dropout_mask_enqueue,
                                                   FEATURE_PACKED | FEATURE_DROPOUT};
