#include "kernels/gpu/hopper/launch.h"

/* How much of the L2 cache a section's streamed tensors may take. */
#define SECTION_BYTES (16 * MIB)
/* A section has at least this many items a block, or its long items would outlast the rest. */
#define SECTION_ROUNDS 3
#define LAUNCH_NS 4000
#define COST_SAMPLES 8

/* Outside these, scale * log2(e) and its reciprocal could leave fp32's range. */
#define LEAST_PLAIN_SCALE 1e-20f
#define GREATEST_PLAIN_SCALE 1e20f

/* A pass of one job, with every sequence as long as any may be. */
struct schedule {
    enum pass pass;
    const struct pass_shape *shape;
    struct span span;
    struct item_order order;
    uint32_t heads, streamed_heads; /* own heads, and how many heads stream past each */
    uint32_t items, blocks;
    bool even; /* the items all take the same time */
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

struct view hopper_records(const struct job *job, uint64_t workspace)
{
    int64_t head = hopper_query_rows(job) * RECORD_FLOATS;

    return (struct view){
        .address = workspace + HOPPER_COUNTER_BYTES,
        .batch = hopper_query_sets(job) > 1 ? job->heads * head : 0,
        .head = head,
        .row = RECORD_FLOATS,
        .column = 1,
        .type = TYPE_FP32,
    };
}

static bool is_steered(const struct job *job)
{
    return view_is_present(&job->q_offsets) || view_is_present(&job->k_offsets) ||
           view_is_present(&job->k_lengths) || view_is_present(&job->k_first);
}

/* The host cannot read the steering views. */
static struct span longest_span(const struct job *job)
{
    struct job uniform = *job;

    uniform.q_offsets = uniform.k_offsets = uniform.k_lengths = uniform.k_first = (struct view){0};
    return span_of(&uniform, 0);
}

/* The time of an item that meets these streamed rows. Opening and closing it costs about a step. */
static uint64_t reach_ns(const struct schedule *schedule, struct range reach)
{
    uint64_t steps = (uint64_t)pass_tiles(reach, schedule->shape->step) * schedule->streamed_heads;

    return (steps + 1) * schedule->shape->step_ns;
}

/* Of the item that starts at this row. */
static uint64_t row_ns(const struct schedule *schedule, int32_t row)
{
    int32_t end =
        MIN(row + schedule->shape->teams * TEAM_ROWS, pass_own_length(schedule->pass, &schedule->span));

    return reach_ns(schedule, pass_reach(schedule->pass, &schedule->span, (struct range){row, end}));
}

/* No item meets more rows than the whole pass does, nor than its window spans. */
static uint64_t longest_item_ns(const struct schedule *schedule)
{
    const struct span *span = &schedule->span;
    struct range all =
        pass_reach(schedule->pass, span, (struct range){0, pass_own_length(schedule->pass, span)});
    int64_t window = (int64_t)span->high - span->low + (int64_t)schedule->shape->teams * TEAM_ROWS;

    return reach_ns(schedule, (struct range){all.begin, (int32_t)MIN(all.end, all.begin + window)});
}

static uint64_t item_ns(const struct schedule *schedule, uint32_t index)
{
    return row_ns(
        schedule,
        item_place(&schedule->order, schedule->heads, schedule->shape->teams * TEAM_ROWS, index).row);
}

static uint32_t section_lines(const struct schedule *schedule, const struct job *job)
{
    bool owns_keys = pass_owns_keys(schedule->pass);
    uint64_t sharing = owns_keys ? 1 : job->heads / job->kv_heads; /* lines that stream the same head */
    uint64_t bytes =
        2 * (job->dim + job->dim_v) * (owns_keys ? job->seq_q : job->seq_k) * schedule->streamed_heads;
    uint64_t fit = SECTION_BYTES / bytes * sharing;
    uint64_t least = DIV_UP(SECTION_ROUNDS * schedule->blocks, schedule->order.line_items);
    uint64_t sections = MAX(schedule->order.lines / MAX(fit, least), 1);

    return (uint32_t)ROUND_UP(DIV_UP(schedule->order.lines, sections), sharing);
}

static struct schedule schedule_of(const struct gpu_target *target, const struct job *job, enum pass pass)
{
    struct schedule schedule = {
        .pass = pass,
        .shape = pass_shape(pass, hopper_dim(job)),
        .span = longest_span(job),
        .heads = pass_owns_keys(pass) ? job->kv_heads : job->heads,
        .streamed_heads = pass_owns_keys(pass) ? job->heads / job->kv_heads : 1,
    };
    struct item_order *order = &schedule.order;
    int32_t rows = schedule.shape->teams * TEAM_ROWS;

    order->lines = job->count * schedule.heads;
    order->line_items = DIV_UP(pass_own_length(pass, &schedule.span), rows);
    order->last_rows_first =
        row_ns(&schedule, (int32_t)(order->line_items - 1) * rows) > row_ns(&schedule, 0);
    schedule.items = order->lines * order->line_items;
    schedule.blocks = MIN(schedule.items, target->processors);
    schedule.even =
        !is_steered(job) && span_sees_all(&schedule.span, (struct range){0, schedule.span.queries},
                                          (struct range){0, schedule.span.keys});
    order->section_lines = schedule.even ? 1 : section_lines(&schedule, job);
    return schedule;
}

static bool schedule_counts(const struct schedule *schedule)
{
    return !schedule->even && schedule->items > schedule->blocks;
}

static uint64_t schedule_ns(const struct schedule *schedule)
{
    uint64_t line_items = schedule->order.line_items, sum = 0;

    for (uint64_t sample = 0; sample < COST_SAMPLES; sample++) {
        uint64_t item = (2 * sample + 1) * line_items / COST_SAMPLES / 2;

        sum += row_ns(schedule, (int32_t)item * schedule->shape->teams * TEAM_ROWS);
    }
    return LAUNCH_NS + sum / COST_SAMPLES * DIV_UP(schedule->items, schedule->blocks);
}

/* Where a slice ends that starts at `first`. It has whole rounds, an item for each block, and at least one.
 */
static uint32_t schedule_slice(const struct schedule *schedule, uint32_t first, uint64_t *budget_ns)
{
    uint64_t spent = schedule_ns(schedule);
    uint32_t end = schedule->items;

    if (first > 0 || spent > *budget_ns) {
        for (spent = LAUNCH_NS, end = first; end < schedule->items;) {
            uint32_t next = MIN(end + schedule->blocks, schedule->items);
            uint64_t round = MAX(item_ns(schedule, end), item_ns(schedule, next - 1));

            if (end > first && spent + round / 2 > *budget_ns)
                break;
            spent += round;
            end = next;
        }
    }
    *budget_ns -= MIN(spent, *budget_ns);
    return end;
}

void hopper_pass_plan(const struct gpu_target *target, const struct job *job, enum pass pass,
                      struct gpu_plan *plan)
{
    struct schedule schedule = schedule_of(target, job, pass);

    plan->cost_ns += schedule_ns(&schedule);
    plan->least_ns = MAX(plan->least_ns, longest_item_ns(&schedule));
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
        map.box[0] = PANEL_COLUMNS;
        map.box[1] = rows;
        map.swizzle_bytes = PANEL_ROW_BYTES;
        stream->encode_tensor_map(stream, &map, encoded[i]);
    }
}

static void encode_maps(struct gpu_stream *stream, const struct schedule *schedule,
                        struct pass_arguments *arguments)
{
    const struct job *job = &arguments->job;
    bool owns_keys = pass_owns_keys(schedule->pass);

    encode_side(stream, job, owns_keys, schedule->shape->teams * TEAM_ROWS, &arguments->maps[MAP_OWN]);
    encode_side(stream, job, !owns_keys, schedule->shape->step, &arguments->maps[MAP_STREAM]);
    if (owns_keys) {
        struct gpu_tensor_map map = sequence_map(job, &arguments->records, false);

        map.shape[0] = map.shape[1] * RECORD_FLOATS;
        map.shape[1] = 1;
        map.box[0] = record_box_rows(schedule->shape) * RECORD_FLOATS;
        stream->encode_tensor_map(stream, &map, arguments->maps[MAP_RECORDS]);
    }
}

#define MODULES_OF_DIM(pass, dim) {"hopper_" pass "_fp16_" #dim, "hopper_" pass "_bf16_" #dim}
#define MODULES(pass) {MODULES_OF_DIM(pass, 64), MODULES_OF_DIM(pass, 128), MODULES_OF_DIM(pass, 256)}

static const char *const modules[PASSES][3][2] = {
    [PASS_FORWARD] = MODULES("forward"), [PASS_DQ] = MODULES("dq"), [PASS_DKDV] = MODULES("dkdv"),
    [PASS_DK] = MODULES("dk"),           [PASS_DV] = MODULES("dv"),
};

bool hopper_pass_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                         const struct job *job, enum pass pass, uint64_t *budget_ns)
{
    struct schedule schedule = schedule_of(target, job, pass);
    uint32_t first = (uint32_t)run->cursor[1], end = schedule_slice(&schedule, first, budget_ns);
    uint64_t counter = stream->counters ? stream->counters : run->workspace;
    struct pass_arguments arguments = {
        .job = *job,
        .records = hopper_records(job, run->workspace),
        .order = schedule.order,
        .first_item = first,
        .items = end - first,
        .counter = schedule_counts(&schedule) ? counter : 0,
        .plain = job_has_only(job, FEATURES_PLAIN) && job->scale >= LEAST_PLAIN_SCALE &&
                 job->scale <= GREATEST_PLAIN_SCALE,
    };
    int dim = hopper_dim(job);

    encode_maps(stream, &schedule, &arguments);
    stream->launch(stream, &(struct gpu_launch){
                               .module = modules[pass][dim / 128][job->k.type == TYPE_BF16],
                               .kernel = "hopper_pass",
                               .blocks = MIN(schedule.blocks, arguments.items),
                               .threads = (schedule.shape->teams + 1) * TEAM_THREADS,
                               .shared_bytes = pass_layout(pass, dim).end,
                               .arguments = &arguments,
                               .argument_bytes = sizeof(arguments),
                           });
    run->cursor[1] = end < schedule.items ? end : 0;
    return end == schedule.items;
}
