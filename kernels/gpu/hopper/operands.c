#include "kernels/gpu/hopper/operands.h"

#include "kernels/dropout.h"
#include "kernels/gpu/mask/launch.h"
#include "kernels/gpu/small/small.h"

/* With fewer queries a tile is mostly padding, and kernels that share one among heads do better. */
#define LEAST_QUERIES 32
/* Shorter sequences are one step of one consumer, and many small blocks do better. */
#define LEAST_ROWS (WARPGROUP_ROWS + 1)
/* This keeps work tiles, statistics and the statistics' coordinates within 31 bits. */
#define MAX_ROWS ((int64_t)PACKED_ROWS)
#define VECTOR_BYTES 16
#define WORKSPACE_ALIGNMENT 256
#define LOAD_NS 600
/* Gathering a cache pays when this many queries read each key. No copy is worth more memory than this. */
#define LEAST_GATHER_READERS 512
#define MAX_COPY_BYTES (512 * MIB)
/* Drawing dropout's bits twice is only a tenth slower, so they are kept only if they are few. */
#define MAX_KEEP_BYTES (128 * MIB)
/* These treat a row alike whether it is another query or another head. */
#define FOLDABLE_FEATURES (FEATURE_WINDOW | FEATURE_SOFTCAP | FEATURE_MASK | FEATURE_BIAS)

int64_t hopper_query_rows(const struct job *job)
{
    return view_is_present(&job->q_offsets) ? job->total_q : job->seq_q;
}

int64_t hopper_key_rows(const struct job *job)
{
    return view_is_present(&job->k_offsets) ? job->total_k : job->seq_k;
}

/* Packed queries count as one sequence. */
static int32_t query_sets(const struct job *job)
{
    return view_is_present(&job->q_offsets) ? 1 : job->count;
}

bool hopper_has_index_tables(const struct job *job)
{
    return view_is_present(&job->q_offsets) || view_is_present(&job->k_offsets) ||
           view_is_present(&job->k_lengths) || view_is_present(&job->k_first);
}

struct span hopper_longest_span(const struct job *job)
{
    if (!hopper_has_index_tables(job))
        return span_of(job, 0);

    struct job uniform = *job;
    uniform.q_offsets = uniform.k_offsets = uniform.k_lengths = uniform.k_first = (struct view){0};
    return span_of(&uniform, 0);
}

bool hopper_is_dense(const struct job *job)
{
    struct span span = hopper_longest_span(job);

    return !hopper_has_index_tables(job) &&
           span_sees_all(&span, (struct range){0, span.queries}, (struct range){0, span.keys});
}

void hopper_launch_small(struct gpu_stream *stream, const char *module, const char *kernel, uint64_t blocks,
                         const void *arguments, size_t bytes)
{
    stream->launch(stream, &(struct gpu_launch){module, kernel, (uint32_t)blocks, SMALL_THREADS,
                                                SMALL_WARPS * sizeof(float), arguments, bytes, NULL});
}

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

static bool suits_sizes(const struct job *job)
{
    int64_t rows = MAX(job->seq_q, job->seq_k), batch_heads = (int64_t)job->count * job->heads;

    return job->seq_q >= LEAST_QUERIES && rows >= LEAST_ROWS && job->seq_k > 0 &&
           hopper_query_rows(job) > 0 && hopper_key_rows(job) > 0 && rows <= MAX_ROWS &&
           batch_heads <= MAX_ROWS / DIV_UP(rows, WARPGROUP_ROWS);
}

static bool suits_tensors(const struct job *job)
{
    return (job->k.type == TYPE_FP16 || job->k.type == TYPE_BF16) && job->q.type == job->k.type &&
           (!view_is_present(&job->bias) || job->bias.type == job->k.type) &&
           is_mappable(&job->q, job->dim) && is_mappable(&job->k, job->dim) &&
           is_mappable(&job->v, job->dim_v) && is_in_vectors(&job->out, job->dim_v);
}

static bool suits_backward(const struct job *job)
{
    return job->out.type == job->q.type &&
           (int64_t)query_sets(job) * job->heads <= MAX_ROWS / hopper_query_rows(job) &&
           is_mappable(&job->dout, job->dim_v) && is_in_vectors(&job->dq, job->dim) &&
           is_in_vectors(&job->dk, job->dim) && is_in_vectors(&job->dv, job->dim_v);
}

static bool suits(const struct job *job)
{
    return suits_sizes(job) && suits_tensors(job) && (job->kind == JOB_FORWARD || suits_backward(job)) &&
           (!(job->features & FEATURE_DROPOUT) || job->k_start % DROPOUT_GROUP == 0);
}

static const struct hopper_variant *variant_of(const struct job *job)
{
    bool general = job->features & (FEATURE_BIAS | FEATURE_DROPOUT);
    enum hopper_pass pass = job->kind == JOB_FORWARD ? HOPPER_FORWARD : HOPPER_DQ;

    for (const struct hopper_variant *variant = hopper_variants; variant < hopper_variants + VARIANTS;
         variant++)
        if (variant->general == general && job->dim <= variant->dim && job->dim_v <= variant->dim_v &&
            variant->passes[pass].rows > 0)
            return variant;
    return NULL;
}

/* A lone query of each head in a group becomes as many queries of one head, which fill a tile. */
static void fold_heads(struct job *job)
{
    struct view *views[] = {&job->q,         &job->out,  &job->lse, &job->stats.max,
                            &job->stats.sum, &job->bias, &job->mask};

    if (job->kind != JOB_FORWARD || job->seq_q != 1 || !job_has_only(job, FOLDABLE_FEATURES) ||
        !hopper_is_dense(job))
        return;
    job->seq_q = job->heads / job->kv_heads;
    job->heads = job->kv_heads;
    job->left = job->right = JOB_UNLIMITED;
    for (size_t i = 0; i < ARRAY_SIZE(views); i++) {
        views[i]->row = views[i]->head;
        views[i]->head = job->heads > 1 ? views[i]->head * job->seq_q : 0;
    }
}

static uint64_t workspace_take(struct operands *operands, uint64_t bytes)
{
    uint64_t address = operands->end;

    operands->end += ROUND_UP(bytes, WORKSPACE_ALIGNMENT);
    return address;
}

static struct view place_gathered(struct operands *operands, int64_t dim)
{
    const struct job *job = &operands->job;
    int64_t row = job->kv_heads * dim;
    uint64_t bytes = job->count * job->seq_k * row * type_size(job->k.type);

    operands->cost_ns += 2 * bytes / HOPPER_BYTES_PER_NS;
    return (struct view){workspace_take(operands, bytes), job->seq_k * row, dim, row, 1, job->k.type, 0};
}

static bool place_cache(struct operands *operands)
{
    struct job *job = &operands->job;
    uint64_t start = operands->end;

    operands->gathers =
        view_is_present(&job->pages) || view_is_present(&job->k_lengths) || view_is_present(&job->k_first);
    if (!operands->gathers)
        return true;
    job->k = place_gathered(operands, job->dim);
    job->v = place_gathered(operands, job->dim_v);
    return operands->end - start <= MAX_COPY_BYTES && !view_is_present(&job->k_offsets) &&
           job->heads / job->kv_heads * job->seq_q >= LEAST_GATHER_READERS;
}

/* The job that copies a bias, without the axes that it broadcasts. The caller adds the destination. */
static struct job bias_copy_job(const struct job *job)
{
    const struct view *bias = &job->bias;

    return (struct job){
        .kind = JOB_COPY,
        .count = bias->batch ? job->count : 1,
        .heads = bias->head ? job->heads : 1,
        .kv_heads = 1,
        .seq_q = bias->row ? job->seq_q : 1,
        .dim = job->seq_k,
        .src = *bias,
    };
}

/* A bias that no tensor map can describe is copied into aligned rows. */
static bool place_bias(struct operands *operands)
{
    struct view *bias = &operands->job.bias;

    operands->copies_bias = view_is_present(bias) && !is_mappable(bias, 0);
    if (!operands->copies_bias)
        return true;

    struct job copy = bias_copy_job(&operands->job);
    int64_t row = ROUND_UP(copy.dim, VECTOR_ELEMENTS), head = copy.seq_q * row;
    double bytes = (double)copy.count * copy.heads * (double)head * type_size(bias->type);
    if (bytes > MAX_COPY_BYTES)
        return false;
    *bias = (struct view){
        .address = workspace_take(operands, (uint64_t)bytes),
        .batch = bias->batch ? copy.heads * head : 0,
        .head = bias->head ? head : 0,
        .row = bias->row ? row : 0,
        .column = 1,
        .type = bias->type,
    };
    operands->cost_ns += HOPPER_LAUNCH_NS + 2 * (uint64_t)bytes / HOPPER_BYTES_PER_NS;
    return true;
}

static bool place_table(const struct gpu_target *target, struct operands *operands)
{
    struct mask_plan plan = mask_plan_of(target, &operands->job);

    operands->table = workspace_take(operands, plan.bytes);
    operands->cost_ns += plan.cost_ns;
    return plan.fits;
}

static uint64_t bwd_stats_count(const struct job *job)
{
    return (uint64_t)query_sets(job) * job->heads * hopper_query_rows(job);
}

static void place_bwd_stats(struct operands *operands)
{
    const struct job *job = &operands->job;
    int64_t head = hopper_query_rows(job) * BWD_STATS_FLOATS;
    uint64_t read_bytes = bwd_stats_count(job) * 2 * job->dim_v * type_size(job->out.type);
    uint64_t sink_loads = view_is_present(&job->dsinks) ? job->count * DIV_UP(job->seq_q, SMALL_THREADS) : 0;

    operands->bwd_stats = (struct view){
        .address = workspace_take(operands, bwd_stats_count(job) * sizeof(struct bwd_stats)),
        .batch = query_sets(job) > 1 ? job->heads * head : 0,
        .head = head,
        .row = BWD_STATS_FLOATS,
        .column = 1,
        .type = TYPE_FP32,
    };
    operands->cost_ns += read_bytes / HOPPER_BYTES_PER_NS + sink_loads * LOAD_NS;
}

/* Index tables could change between the passes, and lead the second to bits that the first did not write. */
static void place_keep_bits(struct operands *operands)
{
    const struct job *job = &operands->job;
    double bytes =
        (double)job->count * job->heads * keep_tiles(job->seq_q) * keep_tiles(job->seq_k) * KEEP_TILE_BYTES;

    if (job->features & FEATURE_DROPOUT && operands->variant->passes[HOPPER_DKDV].rows > 0 &&
        !hopper_has_index_tables(job) && bytes <= MAX_KEEP_BYTES)
        operands->keep_bits = workspace_take(operands, (uint64_t)bytes);
}

bool hopper_operands_of(const struct gpu_target *target, const struct job *job, uint64_t workspace,
                        struct operands *operands)
{
    *operands =
        (struct operands){.job = *job, .variant = variant_of(job), .end = workspace + HOPPER_COUNTER_BYTES};
    fold_heads(&operands->job);
    if (!operands->variant || !suits(&operands->job))
        return false;
    if (job->kind == JOB_BACKWARD) {
        place_bwd_stats(operands);
        place_keep_bits(operands);
    }
    return place_cache(operands) && place_bias(operands) && place_table(target, operands);
}

static void gather_enqueue(struct gpu_stream *stream, const struct job *job, const struct operands *operands)
{
    struct gather_arguments arguments = {*job, operands->job.k, operands->job.v};

    hopper_launch_small(stream, "hopper_gather", "hopper_gather",
                        DIV_UP(job->count * job->seq_k, SMALL_WARPS), &arguments, sizeof arguments);
}

static void bias_copy_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct job job,
                              const struct operands *operands)
{
    fold_heads(&job);

    struct job copy = bias_copy_job(&job);
    struct gpu_plan plan = {0};
    copy.dst = operands->job.bias;
    gpu_copy_method.plan(target, &copy, &plan);
    gpu_copy_method.enqueue(target, stream, &(struct gpu_run){.job = &copy, .plan = &plan}, 1, UINT64_MAX);
}

static void stats_enqueue(struct gpu_stream *stream, const struct gpu_run *run,
                          const struct operands *operands)
{
    const struct job *job = run->job;
    struct bwd_stats_arguments arguments = {
        .job = *job,
        .bwd_stats = operands->bwd_stats,
        .counter = run->workspace,
        .sequences = query_sets(job),
        .rows = (uint32_t)hopper_query_rows(job),
    };
    uint64_t warps = (uint64_t)arguments.sequences * job->heads * DIV_UP(arguments.rows, BWD_STATS_WARP_ROWS);

    hopper_launch_small(stream, "hopper_bwd_stats", "hopper_bwd_stats", DIV_UP(warps, SMALL_WARPS),
                        &arguments, sizeof arguments);
    if (view_is_present(&job->dsinks))
        hopper_launch_small(stream, "hopper_bwd_stats", "hopper_sinks", job->heads, &arguments,
                            sizeof arguments);
}

void hopper_operands_enqueue(const struct gpu_target *target, struct gpu_stream *stream,
                             const struct gpu_run *run, const struct operands *operands)
{
    if (run->job->kind == JOB_FORWARD)
        gpu_append_enqueue(target, stream, run, 1);
    if (operands->gathers)
        gather_enqueue(stream, run->job, operands);
    if (operands->copies_bias)
        bias_copy_enqueue(target, stream, *run->job, operands);
    mask_table_enqueue(target, stream, &operands->job, operands->table);
    if (run->job->kind == JOB_BACKWARD)
        stats_enqueue(stream, run, operands);
}
