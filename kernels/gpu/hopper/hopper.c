#include "kernels/gpu/hopper/hopper.h"

#include "kernels/gpu/hopper/launch.h"
#include "kernels/gpu/small/small.h"

#define HOPPER_FEATURES (FEATURES_PLAIN | FEATURE_SOFTCAP | FEATURE_ALIBI)
#define MAX_DIM 256
/* With fewer queries a tile is mostly padding, and kernels that share one among heads do better. */
#define LEAST_QUERIES 32
/* This keeps work tiles, statistics and the statistics' coordinates within 31 bits. */
#define MAX_ROWS ((int64_t)PACKED_ROWS)
#define VECTOR_BYTES 16
#define BYTES_PER_NS 2000
#define LOAD_NS 600
/* Gathering a cache pays when this many queries read each key, and is not worth more memory than this. */
#define LEAST_GATHER_READERS 512
#define MAX_GATHER_BYTES (512 * MIB)

/* Rows are read and written 16 bytes at a time. */
static bool is_in_vectors(const struct view *view, int64_t dim)
{
    uint64_t elements = dim | view->batch | view->head | view->row;

    return view->column == 1 && (view->address | elements * type_size(view->type)) % VECTOR_BYTES == 0;
}

/* A tensor map's strides are unsigned, and far from 64 bits wide. */
static bool is_mappable(const struct view *view, int64_t dim)
{
    uint64_t strides = view->batch | view->head | view->row;

    return is_in_vectors(view, dim) && strides < PACKED_WRAP / type_size(view->type);
}

static bool has_known_sizes(const struct job *job)
{
    int64_t rows = MAX(job->seq_q, job->seq_k), batch_heads = (int64_t)job->count * job->heads;

    return job->seq_q >= LEAST_QUERIES && job->seq_k > 0 && hopper_query_rows(job) > 0 &&
           hopper_key_rows(job) > 0 && rows <= MAX_ROWS &&
           batch_heads <= MAX_ROWS / DIV_UP(rows, WARPGROUP_ROWS) && MAX(job->dim, job->dim_v) <= MAX_DIM;
}

static bool suits(const struct gpu_target *target, const struct job *job, enum job_kind kind)
{
    return target->family == GPU_HOPPER && job->kind == kind &&
           (job->k.type == TYPE_FP16 || job->k.type == TYPE_BF16) && job->q.type == job->k.type &&
           has_known_sizes(job) && is_mappable(&job->q, job->dim) && is_mappable(&job->k, job->dim) &&
           is_mappable(&job->v, job->dim_v) && is_in_vectors(&job->out, job->dim_v);
}

static void launch_small(struct gpu_stream *stream, const char *module, const char *kernel, uint64_t blocks,
                         const void *arguments, size_t bytes)
{
    stream->launch(stream, &(struct gpu_launch){module, kernel, (uint32_t)blocks, SMALL_THREADS,
                                                SMALL_WARPS * sizeof(float), arguments, bytes});
}

static bool needs_gather(const struct job *job)
{
    return view_is_present(&job->pages) || view_is_present(&job->k_lengths) || view_is_present(&job->k_first);
}

static uint64_t gathered_bytes(const struct job *job, int64_t dim)
{
    return needs_gather(job) ? job->count * job->seq_k * job->kv_heads * dim * type_size(job->k.type) : 0;
}

static struct view gathered_view(const struct job *job, uint64_t address, int64_t dim)
{
    int64_t row = job->kv_heads * dim;

    return (struct view){.address = address,
                         .batch = job->seq_k * row,
                         .head = dim,
                         .row = row,
                         .column = 1,
                         .type = job->k.type};
}

static bool forward_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    if (!suits(target, job, JOB_FORWARD))
        return false;

    uint64_t gathered = gathered_bytes(job, job->dim + job->dim_v);
    if (gathered > 0 && (gathered > MAX_GATHER_BYTES || view_is_present(&job->k_offsets) ||
                         job->heads / job->kv_heads * job->seq_q < LEAST_GATHER_READERS))
        return false;
    *plan = (struct gpu_plan){
        .cost_ns = 2 * gathered / BYTES_PER_NS,
        .workspace_bytes = gathered > 0 ? HOPPER_COUNTER_BYTES + gathered : 0,
    };
    hopper_pass_plan(target, job, HOPPER_FORWARD, plan);
    return true;
}

/* Gathers the cache if the run is at its start, and points the job at the copy. */
static void forward_gather(struct gpu_stream *stream, const struct gpu_run *run, struct job *job,
                           uint64_t *budget_ns)
{
    uint64_t keys = run->workspace + HOPPER_COUNTER_BYTES;
    struct gather_arguments arguments = {
        .job = *job,
        .k = gathered_view(job, keys, job->dim),
        .v = gathered_view(job, keys + gathered_bytes(job, job->dim), job->dim_v),
    };

    if (run->cursor[1] == 0) {
        launch_small(stream, "hopper_gather", "hopper_gather", DIV_UP(job->count * job->seq_k, SMALL_WARPS),
                     &arguments, sizeof(arguments));
        *budget_ns -= MIN(2 * gathered_bytes(job, job->dim + job->dim_v) / BYTES_PER_NS, *budget_ns);
    }
    job->k = arguments.k;
    job->v = arguments.v;
}

static void forward_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                            unsigned count, uint64_t budget_ns)
{
    struct job job = *run->job;

    if (run->cursor[1] == 0)
        gpu_append_enqueue(target, stream, run, count);
    if (needs_gather(&job))
        forward_gather(stream, run, &job, &budget_ns);
    if (!stream->counters && run->plan->workspace_bytes > 0)
        stream->zero(stream, run->workspace, HOPPER_COUNTER_BYTES);
    run->done = hopper_pass_enqueue(target, stream, run, &job, HOPPER_FORWARD, &budget_ns);
}

const struct gpu_method hopper_forward_method = {forward_plan, forward_enqueue, HOPPER_FEATURES};

/* The list ends with HOPPER_PASSES. */
static const enum hopper_pass *backward_passes(const struct job *job)
{
    static const enum hopper_pass narrow[] = {HOPPER_DKDV, HOPPER_DQ, HOPPER_PASSES},
                                  wide[] = {HOPPER_DV, HOPPER_DK, HOPPER_DQ, HOPPER_PASSES};

    return hopper_dim(job) == MAX_DIM ? wide : narrow;
}

static int64_t query_heads(const struct job *job)
{
    return (int64_t)hopper_query_sets(job) * job->heads;
}

static uint64_t bwd_stats_count(const struct job *job)
{
    return query_heads(job) * hopper_query_rows(job);
}

static uint64_t bwd_stats_ns(const struct job *job)
{
    uint64_t bytes = bwd_stats_count(job) * 2 * job->dim_v * type_size(job->out.type);
    uint64_t sink_loads = view_is_present(&job->dsinks) ? job->count * DIV_UP(job->seq_q, SMALL_THREADS) : 0;

    return bytes / BYTES_PER_NS + sink_loads * LOAD_NS;
}

static bool suits_backward(const struct job *job)
{
    return job->out.type == job->q.type && query_heads(job) <= MAX_ROWS / hopper_query_rows(job) &&
           is_mappable(&job->dout, job->dim_v) && is_in_vectors(&job->dq, job->dim) &&
           is_in_vectors(&job->dk, job->dim) && is_in_vectors(&job->dv, job->dim_v);
}

static bool backward_plan(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan)
{
    if (!suits(target, job, JOB_BACKWARD) || !suits_backward(job))
        return false;
    *plan = (struct gpu_plan){
        .cost_ns = bwd_stats_ns(job),
        .least_ns = bwd_stats_ns(job),
        .workspace_bytes = HOPPER_COUNTER_BYTES + bwd_stats_count(job) * sizeof(struct bwd_stats),
    };
    for (const enum hopper_pass *pass = backward_passes(job); *pass != HOPPER_PASSES; pass++)
        hopper_pass_plan(target, job, *pass, plan);
    return true;
}

static void bwd_stats_enqueue(struct gpu_stream *stream, const struct gpu_run *run)
{
    const struct job *job = run->job;
    struct bwd_stats_arguments arguments = {
        .job = *job,
        .bwd_stats = hopper_bwd_stats(job, run->workspace),
        .counter = run->workspace,
        .sequences = hopper_query_sets(job),
        .rows = (uint32_t)hopper_query_rows(job),
    };

    launch_small(stream, "hopper_bwd_stats", "hopper_bwd_stats",
                 DIV_UP(bwd_stats_count(job), SMALL_THREADS / BWD_STATS_LANES), &arguments,
                 sizeof(arguments));
    if (view_is_present(&job->dsinks))
        launch_small(stream, "hopper_bwd_stats", "hopper_sinks", job->heads, &arguments, sizeof(arguments));
}

/* cursor[0] counts the stages that have ended: the statistics, then each pass. */
static void backward_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                             unsigned count, uint64_t budget_ns)
{
    const enum hopper_pass *passes = backward_passes(run->job);
    uint64_t least_ns = budget_ns / 4; /* too little to start another pass in */

    (void)count;
    if (run->cursor[0] == 0) {
        bwd_stats_enqueue(stream, run);
        budget_ns -= MIN(bwd_stats_ns(run->job), budget_ns);
        run->cursor[0]++;
    }
    while (hopper_pass_enqueue(target, stream, run, run->job, passes[run->cursor[0] - 1], &budget_ns)) {
        run->done = passes[run->cursor[0]++] == HOPPER_PASSES;
        if (run->done || budget_ns <= least_ns)
            break;
    }
}

const struct gpu_method hopper_backward_method = {backward_plan, backward_enqueue, HOPPER_FEATURES};
