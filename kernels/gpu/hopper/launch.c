#include "kernels/gpu/hopper/launch.h"

/* How much of the L2 cache a section's streamed tensors may take. */
#define SECTION_BYTES (16 * MIB)
/* A section has at least this many work tiles a block, or its long work tiles would outlast the rest. */
#define SECTION_ROUNDS 3
#define LAUNCH_NS 4000
#define COST_SAMPLES 8

/* Outside these, scale * log2(e) and its reciprocal could leave fp32's range. */
#define LEAST_PLAIN_SCALE 1e-20f
#define GREATEST_PLAIN_SCALE 1e20f

/* A pass of one job, with every sequence as long as any may be. */
struct schedule {
    enum hopper_pass pass;
    const struct pass_shape *shape;
    struct span span;
    struct work_order order;
    uint32_t heads, streamed_heads; /* resident heads, and how many heads stream past each */
    uint32_t work_count, blocks;
    bool even; /* the work tiles all take the same time */
};

int hopper_dim(const struct job *job)
{
    int64_t dim = MAX(job->dim, job->dim_v);

    return dim <= 64 ? 64 : dim <= 128 ? 128 : 256;
}

int64_t hopper_query_rows(const struct job *job)
{
    return view_is_present(&job->q_offsets) ? job->total_q : job->seq_q;
}

int64_t hopper_key_rows(const struct job *job)
{
    return view_is_present(&job->k_offsets) ? job->total_k : job->seq_k;
}

int32_t hopper_query_sets(const struct job *job)
{
    return view_is_present(&job->q_offsets) ? 1 : job->count;
}

struct view hopper_bwd_stats(const struct job *job, uint64_t workspace)
{
    int64_t head = hopper_query_rows(job) * BWD_STATS_FLOATS;

    return (struct view){
        .address = workspace + HOPPER_COUNTER_BYTES,
        .batch = hopper_query_sets(job) > 1 ? job->heads * head : 0,
        .head = head,
        .row = BWD_STATS_FLOATS,
        .column = 1,
        .type = TYPE_FP32,
    };
}

static bool has_index_tables(const struct job *job)
{
    return view_is_present(&job->q_offsets) || view_is_present(&job->k_offsets) ||
           view_is_present(&job->k_lengths) || view_is_present(&job->k_first);
}

/* The host cannot read the index tables. */
static struct span longest_span(const struct job *job)
{
    struct job uniform = *job;

    uniform.q_offsets = uniform.k_offsets = uniform.k_lengths = uniform.k_first = (struct view){0};
    return span_of(&uniform, 0);
}

/* The time of a work tile that meets these streamed rows. Opening and closing it costs about a step. */
static uint64_t reach_ns(const struct schedule *schedule, struct range reach)
{
    uint64_t steps = (uint64_t)pass_tiles(reach, schedule->shape->step) * schedule->streamed_heads;

    return (steps + 1) * schedule->shape->step_ns;
}

/* Of the work tile that starts at this row. */
static uint64_t row_ns(const struct schedule *schedule, int32_t row)
{
    int32_t end = MIN(row + schedule->shape->warpgroups * WARPGROUP_ROWS,
                      pass_resident_length(schedule->pass, &schedule->span));

    return reach_ns(schedule, pass_reach(schedule->pass, &schedule->span, (struct range){row, end}));
}

/* No work tile meets more rows than the whole pass does, nor than its window spans. */
static uint64_t longest_work_ns(const struct schedule *schedule)
{
    const struct span *span = &schedule->span;
    struct range all =
        pass_reach(schedule->pass, span, (struct range){0, pass_resident_length(schedule->pass, span)});
    int64_t window = (int64_t)span->high - span->low + (int64_t)schedule->shape->warpgroups * WARPGROUP_ROWS;

    return reach_ns(schedule, (struct range){all.begin, (int32_t)MIN(all.end, all.begin + window)});
}

static uint64_t work_ns(const struct schedule *schedule, uint32_t index)
{
    return row_ns(schedule, work_place(&schedule->order, schedule->heads,
                                       schedule->shape->warpgroups * WARPGROUP_ROWS, index)
                                .row);
}

static uint32_t section_heads(const struct schedule *schedule, const struct job *job)
{
    bool keeps_keys = pass_keeps_keys(schedule->pass);
    uint64_t sharing =
        keeps_keys ? 1 : job->heads / job->kv_heads; /* batch heads that stream the same head */
    uint64_t bytes =
        2 * (job->dim + job->dim_v) * (keeps_keys ? job->seq_q : job->seq_k) * schedule->streamed_heads;
    uint64_t fit = SECTION_BYTES / bytes * sharing;
    uint64_t least = DIV_UP(SECTION_ROUNDS * schedule->blocks, schedule->order.head_tiles);
    uint64_t sections = MAX(schedule->order.batch_heads / MAX(fit, least), 1);

    return (uint32_t)ROUND_UP(DIV_UP(schedule->order.batch_heads, sections), sharing);
}

static struct schedule schedule_of(const struct gpu_target *target, const struct job *job,
                                   enum hopper_pass pass)
{
    struct schedule schedule = {
        .pass = pass,
        .shape = pass_shape(pass, hopper_dim(job)),
        .span = longest_span(job),
        .heads = pass_keeps_keys(pass) ? job->kv_heads : job->heads,
        .streamed_heads = pass_keeps_keys(pass) ? job->heads / job->kv_heads : 1,
    };
    struct work_order *order = &schedule.order;
    int32_t rows = schedule.shape->warpgroups * WARPGROUP_ROWS;

    order->batch_heads = job->count * schedule.heads;
    order->head_tiles = DIV_UP(pass_resident_length(pass, &schedule.span), rows);
    order->last_rows_first =
        row_ns(&schedule, (int32_t)(order->head_tiles - 1) * rows) > row_ns(&schedule, 0);
    schedule.work_count = order->batch_heads * order->head_tiles;
    schedule.blocks = MIN(schedule.work_count, target->processors);
    schedule.even =
        !has_index_tables(job) && span_sees_all(&schedule.span, (struct range){0, schedule.span.queries},
                                                (struct range){0, schedule.span.keys});
    order->section_heads = schedule.even ? 1 : section_heads(&schedule, job);
    return schedule;
}

static bool schedule_counts(const struct schedule *schedule)
{
    return !schedule->even && schedule->work_count > schedule->blocks;
}

static uint64_t schedule_ns(const struct schedule *schedule)
{
    uint64_t head_tiles = schedule->order.head_tiles, sum = 0;

    for (uint64_t sample = 0; sample < COST_SAMPLES; sample++) {
        uint64_t work = (2 * sample + 1) * head_tiles / COST_SAMPLES / 2;

        sum += row_ns(schedule, (int32_t)work * schedule->shape->warpgroups * WARPGROUP_ROWS);
    }
    return LAUNCH_NS + sum / COST_SAMPLES * DIV_UP(schedule->work_count, schedule->blocks);
}

/* Where a slice ends that starts at `first`. It has whole rounds, a work tile for each block, and at least
 * one.
 */
static uint32_t schedule_slice(const struct schedule *schedule, uint32_t first, uint64_t *budget_ns)
{
    uint64_t spent = schedule_ns(schedule);
    uint32_t end = schedule->work_count;

    if (first > 0 || spent > *budget_ns) {
        for (spent = LAUNCH_NS, end = first; end < schedule->work_count;) {
            uint32_t next = MIN(end + schedule->blocks, schedule->work_count);
            uint64_t round = MAX(work_ns(schedule, end), work_ns(schedule, next - 1));

            if (end > first && spent + round / 2 > *budget_ns)
                break;
            spent += round;
            end = next;
        }
    }
    *budget_ns -= MIN(spent, *budget_ns);
    return end;
}

void hopper_pass_plan(const struct gpu_target *target, const struct job *job, enum hopper_pass pass,
                      struct gpu_plan *plan)
{
    struct schedule schedule = schedule_of(target, job, pass);

    plan->cost_ns += schedule_ns(&schedule);
    plan->least_ns = MAX(plan->least_ns, longest_work_ns(&schedule));
    if (schedule_counts(&schedule))
        plan->workspace_bytes = MAX(plan->workspace_bytes, HOPPER_COUNTER_BYTES);
}

/* The axes that pass.h describes, for a tensor of keys or of queries. The caller adds the columns and the
 * box. */
static struct gpu_tensor_map sequence_map(const struct job *job, const struct view *view, bool keys)
{
    uint64_t size = type_size(view->type), rows = keys ? hopper_key_rows(job) : hopper_query_rows(job);
    uint64_t row_bytes = view->row * size;
    struct gpu_tensor_map map = {
        .address = view->address,
        .type = view->type,
        .rank = 5,
        .shape = {1, rows, 1, keys ? job->kv_heads : job->heads, job->count},
        .stride_bytes = {0, row_bytes, row_bytes, view->head * size, view->batch * size},
        .box = {1, 1, 1, 1, 1},
    };

    if (view_is_present(keys ? &job->k_offsets : &job->q_offsets)) {
        map.shape[1] = PACKED_ROWS;
        map.shape[2] = rows + 1;
        map.shape[4] = PACKED_ROWS + 1;
        map.stride_bytes[4] = PACKED_WRAP - row_bytes;
    }
    return map;
}

/* Encodes two maps: of Q and dO, or of K and V. */
static void encode_side(struct gpu_stream *stream, const struct job *job, bool keys, int rows,
                        unsigned char (*encoded)[TENSOR_MAP_BYTES])
{
    const struct view *views[2] = {keys ? &job->k : &job->q, keys ? &job->v : &job->dout};

    for (int i = 0; i < (keys || job->kind == JOB_BACKWARD ? 2 : 1); i++) {
        struct gpu_tensor_map map = sequence_map(job, views[i], keys);

        map.shape[0] = i == 0 ? job->dim : job->dim_v;
        map.box[0] = CHUNK_COLUMNS;
        map.box[1] = rows;
        map.swizzle_bytes = CHUNK_ROW_BYTES;
        stream->encode_tensor_map(stream, &map, encoded[i]);
    }
}

static void encode_maps(struct gpu_stream *stream, const struct schedule *schedule,
                        struct pass_arguments *arguments)
{
    const struct job *job = &arguments->job;
    bool keeps_keys = pass_keeps_keys(schedule->pass);

    encode_side(stream, job, keeps_keys, schedule->shape->warpgroups * WARPGROUP_ROWS,
                &arguments->maps[MAP_RESIDENT]);
    encode_side(stream, job, !keeps_keys, schedule->shape->step, &arguments->maps[MAP_STREAM]);
    if (keeps_keys) {
        struct gpu_tensor_map map = sequence_map(job, &arguments->bwd_stats, false);

        map.shape[0] = map.shape[1] * BWD_STATS_FLOATS;
        map.shape[1] = 1;
        map.box[0] = bwd_stats_box_rows(schedule->shape) * BWD_STATS_FLOATS;
        stream->encode_tensor_map(stream, &map, arguments->maps[MAP_BWD_STATS]);
    }
}

#define MODULES_OF_DIM(pass, dim) {"hopper_" pass "_fp16_" #dim, "hopper_" pass "_bf16_" #dim}
#define MODULES(pass) {MODULES_OF_DIM(pass, 64), MODULES_OF_DIM(pass, 128), MODULES_OF_DIM(pass, 256)}

static const char *const modules[HOPPER_PASSES][3][2] = {
    [HOPPER_FORWARD] = MODULES("forward"), [HOPPER_DQ] = MODULES("dq"), [HOPPER_DKDV] = MODULES("dkdv"),
    [HOPPER_DK] = MODULES("dk"),           [HOPPER_DV] = MODULES("dv"),
};

bool hopper_pass_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                         const struct job *job, enum hopper_pass pass, uint64_t *budget_ns)
{
    struct schedule schedule = schedule_of(target, job, pass);
    uint32_t first = (uint32_t)run->cursor[1], end = schedule_slice(&schedule, first, budget_ns);
    uint64_t counter = stream->counters ? stream->counters : run->workspace;
    struct pass_arguments arguments = {
        .job = *job,
        .bwd_stats = hopper_bwd_stats(job, run->workspace),
        .order = schedule.order,
        .first_work = first,
        .work_count = end - first,
        .counter = schedule_counts(&schedule) ? counter : 0,
        .plain = job_has_only(job, FEATURES_PLAIN) && job->scale >= LEAST_PLAIN_SCALE &&
                 job->scale <= GREATEST_PLAIN_SCALE,
    };
    int dim = hopper_dim(job);

    encode_maps(stream, &schedule, &arguments);
    stream->launch(stream, &(struct gpu_launch){
                               .module = modules[pass][dim / 128][job->k.type == TYPE_BF16],
                               .kernel = "hopper_pass",
                               .blocks = MIN(schedule.blocks, arguments.work_count),
                               .threads = (schedule.shape->warpgroups + 1) * WARPGROUP_THREADS,
                               .shared_bytes = pass_layout(pass, dim).end,
                               .arguments = &arguments,
                               .argument_bytes = sizeof(arguments),
                           });
    run->cursor[1] = end < schedule.work_count ? end : 0;
    return end == schedule.work_count;
}
