#include "kernels/cpu/plan.h"

#include <math.h>

#include "kernels/append.h"
#include "proto/op/error.h"

/* Up to this many rows for a KV head, packing its keys costs more than it saves. */
#define DECODE_MAX_ROWS 8
#define DECODE_BLOCK_KEYS 128

/* Keys are split until each thread has about this many units, but not into fewer keys than this. */
#define SPLIT_UNITS_PER_THREAD 2
#define SPLIT_MIN_KEYS 256

/* The most that a thread may hold of one KV head's dq. */
#define HEAD_GRADIENT_MAX_BYTES (8 * MIB)

/* Enough for 2^34 scores. Beyond it, every cell is taken to be partly hidden. */
#define SUMMARY_MAX_BYTES (64 * MIB)

#define POISON_MAX_PARTS 256

/* Rough costs on one core. */
#define UNIT_NS 100.0
#define SCORE_NS 0.15
#define SUMMARY_ELEMENT_NS 0.05
#define DROPOUT_NS 1.0
#define ELEMENT_NS 0.15 /* to fetch an element and pack or convert it */
#define QUANTIZE_NS 2.0

/* So many that no index overflows, and more than any machine could finish. */
#define MAX_TILES 0x1p60
#define MAX_NS 0x1p60

#define CPU_FEATURES                                                                                    \
    (FEATURES_PLAIN | FEATURE_SOFTCAP | FEATURE_ALIBI | FEATURE_BIAS | FEATURE_MASK | FEATURE_DROPOUT | \
     FEATURE_DBIAS | FEATURE_BLOCK_MASK | FEATURES_QUANTIZED)

struct planner {
    struct cpu_plan *plan;
    const struct job *job;
    struct cpu_engine engine;
    unsigned threads;
    int64_t rows;    /* that read one KV head of one sequence */
    double kv_heads; /* of all sequences together */
    double keys;     /* that a row sees, on average */
    double row_ns;   /* for one row and one key in the forward pass */
    double key_ns;   /* to fetch and pack one key and its value */
};

static void plan_add(struct planner *planner, enum cpu_pass_kind kind, int64_t units, double ns)
{
    struct cpu_plan *plan = planner->plan;

    if (units == 0)
        return;
    uint64_t core_ns = (uint64_t)MIN(ns + (double)units * UNIT_NS, MAX_NS);
    plan->passes[plan->pass_count++] = (struct cpu_planned_pass){kind, units, core_ns};
    plan->cost_ns += core_ns < CPU_PARALLEL_NS ? core_ns : core_ns / (uint64_t)MIN(units, planner->threads);
}

/* Of one sequence; packed ones are taken to be of equal length. */
static double mean_length(const struct job *job, const struct view *offsets, int32_t total, int64_t longest)
{
    return view_is_present(offsets) ? MIN((double)total / job->count, (double)longest) : (double)longest;
}

/* What the middle query sees. */
static double mean_keys_seen(const struct job *job, double queries, double keys)
{
    double middle =
        queries / 2 + (job->bottom_right ? keys - queries : (double)(job->q_start - job->k_start));
    double seen = MIN(middle + (double)job->right + 1, keys) - MAX(middle - (double)job->left, 0);

    return MAX(seen, 1);
}

static int32_t block_limit(const struct job *job, int elements, int most)
{
    int fit = elements / ROUND_UP((int)MAX(job->dim, job->dim_v), CPU_BLOCK_ALIGN);

    return MIN(fit / CPU_BLOCK_ALIGN * CPU_BLOCK_ALIGN, most);
}

/* Larger blocks pack each key fewer times, and smaller ones share out better among the threads. */
static int32_t choose_block_rows(const struct planner *planner)
{
    int32_t best = (int32_t)planner->rows;
    double best_ns = INFINITY;

    if (planner->rows <= CPU_BLOCK_ALIGN)
        return MAX(best, 1);
    for (int32_t most = block_limit(planner->job, CPU_BLOCK_ROW_ELEMENTS, CPU_BLOCK_ROWS); most > 0;
         most -= CPU_BLOCK_ALIGN) {
        int64_t blocks = DIV_UP(planner->rows, most);
        int32_t rows = (int32_t)ROUND_UP(DIV_UP(planner->rows, blocks), CPU_BLOCK_ALIGN);
        double turns = ceil(planner->kv_heads * (double)blocks / planner->threads);

        /* Units are never quite equal, and threads wait about half of one for the last. */
        double ns = (turns + (planner->threads > 1) / 2.0) * (rows * planner->row_ns + planner->key_ns);
        if (ns < best_ns) {
            best = rows;
            best_ns = ns;
        }
    }
    return best;
}

static void plan_blocks(struct planner *planner)
{
    const struct job *job = planner->job;
    struct cpu_tiling *tiling = &planner->plan->tiling;
    double dims = (double)(job->dim + job->dim_v);

    planner->row_ns =
        dims / planner->engine.products_per_ns + SCORE_NS + (job->dropout_threshold ? DROPOUT_NS : 0);
    planner->key_ns = dims * ELEMENT_NS;
    planner->plan->kernels = planner->engine.kernels;
    tiling->block_rows = choose_block_rows(planner);
    tiling->block_keys =
        tiling->decode ? DECODE_BLOCK_KEYS : block_limit(job, CPU_BLOCK_KEY_ELEMENTS, CPU_BLOCK_KEYS);
    tiling->row_blocks = DIV_UP(planner->rows, tiling->block_rows);
    tiling->key_blocks = DIV_UP(job->seq_k, tiling->block_keys);
}

static int64_t row_units(const struct planner *planner)
{
    return planner->plan->tiling.row_blocks * planner->job->count * planner->job->kv_heads;
}

/* The time of a forward pass. */
static double attend_ns(const struct planner *planner)
{
    const struct job *job = planner->job;
    const struct cpu_tiling *tiling = &planner->plan->tiling;
    double rows = mean_length(job, &job->q_offsets, job->total_q, job->seq_q) * tiling->group;
    double packs = ceil(rows / tiling->block_rows) * planner->keys + rows;

    return planner->kv_heads * (rows * planner->keys * planner->row_ns + packs * planner->key_ns);
}

static void plan_append(struct planner *planner)
{
    const struct job *job = planner->job;
    double elements = (double)append_rows(job) * job->kv_heads * (double)(job->dim + job->dim_v);
    double each_ns = type_is_quantized(job->k.type) ? QUANTIZE_NS : ELEMENT_NS;

    plan_add(planner, PASS_APPEND, DIV_UP(append_rows(job), CPU_APPEND_ROWS), elements * each_ns);
}

/* Returns the time that it takes to make. */
static double plan_summary(struct cpu_plan *plan, enum cpu_summary_kind kind, const struct view *source,
                           int32_t batches, int64_t queries, int64_t keys)
{
    struct cpu_summary summary = {
        .source = source,
        .batches = source->batch ? batches : 1,
        .heads = source->head ? plan->tiling.job->heads : 1,
        .queries = (int32_t)(source->row ? queries : MIN(queries, 1)),
        .keys = (int32_t)(source->column ? keys : MIN(keys, 1)),
        .offset = plan->scratch_bytes,
    };

    summary.rows = DIV_UP(summary.queries, CPU_CELL);
    summary.columns = DIV_UP(summary.keys, CPU_CELL);
    double bytes = (double)cpu_summary_rows(&summary) * (double)summary.columns;
    if (!view_is_present(source) || bytes == 0 || bytes > SUMMARY_MAX_BYTES)
        return 0;
    plan->tiling.summaries[kind] = summary;

    /* Cells are loaded a block of keys at a time, even from the last one. */
    plan->scratch_bytes += (size_t)bytes + CPU_BLOCK_KEYS / CPU_CELL;
    return bytes * CPU_CELL * MIN(summary.queries, CPU_CELL) * SUMMARY_ELEMENT_NS;
}

static void plan_summaries(struct planner *planner)
{
    const struct job *job = planner->job;
    struct cpu_plan *plan = planner->plan;
    double ns = plan_summary(plan, SUMMARY_MASK, &job->mask, job->count, job->seq_q, job->seq_k);
    int64_t units = 0;

    ns += plan_summary(plan, SUMMARY_BIAS, &job->bias, job->count, job->seq_q, job->seq_k);
    ns += plan_summary(plan, SUMMARY_PARTIAL_BLOCKS, &job->partial_blocks, job->partial_count, job->block_q,
                       job->block_k);
    for (int i = 0; i < SUMMARIES; i++)
        units += cpu_summary_rows(&plan->tiling.summaries[i]);
    plan_add(planner, PASS_SUMMARY, units, ns);
}

static void plan_masks(struct cpu_tiling *tiling)
{
    const struct job *job = tiling->job;

    tiling->masked = job->features & (FEATURE_MASK | FEATURE_BIAS | FEATURE_BLOCK_MASK);
    tiling->mask_by_head = job->mask.head || job->bias.head || job->block_mask.head;
    tiling->mask_rows = job->mask.row || job->bias.row || job->partial_blocks.row ? CPU_CELL
                        : job->block_mask.row                                     ? job->block_q
                                                                                  : JOB_MAX_LENGTH;
    tiling->tile_rows = tiling->mask_rows < JOB_MAX_LENGTH ? CPU_MASKED_TILE_ROWS : CPU_TILE_ROWS;
}

static int32_t choose_splits(const struct planner *planner, int64_t units, double ns)
{
    int64_t wanted = (int64_t)planner->threads * SPLIT_UNITS_PER_THREAD;

    if (planner->threads == 1 || units == 0 || units >= wanted || ns < 2 * CPU_PARALLEL_NS)
        return 1;
    if (!planner->plan->tiling.decode && units * 2 > planner->threads)
        return 1;
    return (int32_t)CLAMP((int64_t)planner->keys / SPLIT_MIN_KEYS, 1, DIV_UP(wanted, units));
}

static void plan_forward(struct planner *planner)
{
    struct cpu_tiling *tiling = &planner->plan->tiling;
    int64_t units = row_units(planner);
    double ns = attend_ns(planner);

    tiling->splits = choose_splits(planner, units, ns);

    int64_t splits = tiling->splits > 1 ? units * tiling->splits : 0;
    int64_t floats = splits * tiling->block_rows * (PARTIAL_VALUES + planner->job->dim_v);
    planner->plan->scratch_bytes = (size_t)floats * sizeof(float);
    plan_summaries(planner);
    plan_append(planner);
    plan_add(planner, PASS_FORWARD, units * tiling->splits, ns);
    if (tiling->splits > 1)
        plan_add(planner, PASS_JOIN_SPLITS, units, (double)floats * ELEMENT_NS);
}

static int64_t bias_units(const struct cpu_tiling *tiling)
{
    int64_t units = 1;

    for (int i = 0; i < BIAS_AXES; i++) {
        struct bias_axis axis = bias_axis_of(tiling, i);

        units *= axis.summed ? 1 : axis.blocks;
    }
    return units;
}

static double row_elements(const struct job *job, int64_t length)
{
    return (double)job->count * job->heads * (double)job->seq_q * (double)length;
}

/* Whole heads take five products and blocks seven, but blocks keep more threads busy. */
static bool plan_head_gradient(struct planner *planner, double ns)
{
    const struct job *job = planner->job;
    int64_t units = (int64_t)job->count * job->kv_heads;
    int64_t row_bytes = ROUND_UP(job->dim, CPU_BLOCK_ALIGN) * (int64_t)sizeof(float);
    int64_t spare = ROUND_UP(units, planner->threads) - units;
    double bytes = (double)(planner->rows + CPU_BLOCK_ALIGN) * (double)row_bytes, idle = (double)spare;

    /* One long sequence among packed ones could keep all other threads waiting. */
    if (view_is_present(&job->q_offsets) && planner->threads > 1)
        idle = planner->threads * (double)job->seq_q /
               MAX(mean_length(job, &job->q_offsets, job->total_q, job->seq_q), 1);
    if (bytes > HEAD_GRADIENT_MAX_BYTES || idle > planner->kv_heads / 2)
        return false;
    planner->plan->state_bytes += (size_t)bytes;
    plan_add(planner, PASS_HEAD_GRADIENT, units, 3 * ns);
    return true;
}

/* The costs are multiples of the forward pass's. */
static void plan_backward(struct planner *planner)
{
    const struct job *job = planner->job;
    const struct cpu_tiling *tiling = &planner->plan->tiling;
    double ns = attend_ns(planner);

    plan_summaries(planner);
    if (!plan_head_gradient(planner, ns)) {
        plan_add(planner, PASS_QUERY_GRADIENT, row_units(planner), 2 * ns);
        plan_add(planner, PASS_KEY_GRADIENT, tiling->key_blocks * job->count * job->kv_heads, 2.5 * ns);
    }
    if (view_is_present(&job->dbias))
        plan_add(planner, PASS_BIAS_GRADIENT, bias_units(tiling), 2 * ns);
    if (view_is_present(&job->dsinks))
        plan_add(planner, PASS_SINK_GRADIENT, job->heads, 2 * row_elements(job, job->dim_v) * ELEMENT_NS);
}

static void plan_attention(struct planner *planner, const struct cpu_isa *isa)
{
    const struct job *job = planner->job;
    struct cpu_tiling *tiling = &planner->plan->tiling;

    tiling->group = job->heads / job->kv_heads;
    planner->rows = job->seq_q * tiling->group;
    planner->keys = mean_keys_seen(job, mean_length(job, &job->q_offsets, job->total_q, job->seq_q),
                                   mean_length(job, &job->k_offsets, job->total_k, job->seq_k));
    tiling->decode = job->kind == JOB_FORWARD && planner->rows <= DECODE_MAX_ROWS && job->k.column == 1 &&
                     job->v.column == 1;
    if (!tiling->decode && isa->by_type[cpu_working_type(job)].kernels)
        planner->engine = isa->by_type[cpu_working_type(job)];
    plan_blocks(planner);
    plan_masks(tiling);
    if (job->kind == JOB_FORWARD)
        plan_forward(planner);
    else
        plan_backward(planner);
    tiling->poison_parts = span_poison_parts(job, POISON_MAX_PARTS);
    plan_add(planner, PASS_POISON, tiling->poison_parts, 0);
}

static int64_t query_units(const struct job *job)
{
    return DIV_UP(job->seq_q, CPU_TILE_ROWS) * job->count * job->heads;
}

attnd_status cpu_plan_make(struct cpu_plan *plan, const struct job *job, const struct cpu_isa *isa,
                           unsigned threads, attnd_error *error)
{
    struct planner planner = {.plan = plan,
                              .job = job,
                              .engine = isa->floats,
                              .threads = threads,
                              .kv_heads = (double)job->count * job->kv_heads};
    int64_t length = job->kind == JOB_COPY ? job->dim : job->seq_k / CPU_BLOCK_ALIGN;

    if (!job_has_only(job, CPU_FEATURES))
        return error_set(error, ATTND_UNSUPPORTED, "%s: the CPU's kernels do not implement it",
                         feature_name(job->features & ~CPU_FEATURES));
    if ((double)job->count * job->heads * ((double)job->seq_q + 1) * ((double)length + 1) > MAX_TILES)
        return error_set(error, ATTND_UNSUPPORTED,
                         "the op is too large for the CPU to finish; send it in parts");

    *plan = (struct cpu_plan){
        .kernels = isa->floats.kernels, .tiling = {.job = job}, .state_bytes = CPU_STATE_BYTES};
    switch ((enum job_kind)job->kind) {
    case JOB_FORWARD:
    case JOB_BACKWARD:
        plan_attention(&planner, isa);
        break;
    case JOB_APPEND:
        plan_append(&planner);
        break;
    case JOB_MERGE:
        plan_add(&planner, PASS_MERGE, query_units(job), 3 * row_elements(job, job->dim_v) * ELEMENT_NS);
        break;
    case JOB_DROPOUT_MASK:
        plan_add(&planner, PASS_DROPOUT_MASK, query_units(job), row_elements(job, job->seq_k) * DROPOUT_NS);
        break;
    case JOB_COPY:
        plan_add(&planner, PASS_COPY,
                 DIV_UP(job->seq_q * job->dim * job->count * job->heads, CPU_COPY_ELEMENTS),
                 row_elements(job, job->dim) * ELEMENT_NS);
        break;
    }
    return ATTND_OK;
}
