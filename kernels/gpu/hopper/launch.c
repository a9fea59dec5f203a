#include "kernels/gpu/hopper/launch.h"

#include <stdio.h>

#include "kernels/gpu/hopper/schedule.h"
#include "kernels/gpu/mask/launch.h"

/* Outside these, scale * log2(e) and its reciprocal could leave fp32's range. */
#define LEAST_PLAIN_SCALE 1e-20f
#define GREATEST_PLAIN_SCALE 1e20f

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

/* A bias is indexed by each sequence's own rows and keys, packed or not. */
static void encode_bias(struct gpu_stream *stream, const struct job *job, int rows,
                        unsigned char encoded[TENSOR_MAP_BYTES])
{
    const struct view *bias = &job->bias;
    uint64_t size = type_size(bias->type);
    struct gpu_tensor_map map = {
        .address = bias->address,
        .type = bias->type,
        .rank = 5,
        .shape = {job->seq_k, job->seq_q, 1, job->heads, job->count},
        .stride_bytes = {0, bias->row * size, 0, bias->head * size, bias->batch * size},
        .box = {CHUNK_COLUMNS, rows, 1, 1, 1},
        .swizzle_bytes = CHUNK_ROW_BYTES,
    };

    stream->encode_tensor_map(stream, &map, encoded);
}

static void encode_maps(struct gpu_stream *stream, const struct schedule *schedule,
                        struct pass_arguments *arguments)
{
    const struct job *job = &arguments->job;
    bool keeps_keys = pass_keeps_keys(schedule->pass);

    encode_side(stream, job, keeps_keys, schedule->shape->rows, &arguments->maps[MAP_RESIDENT]);
    encode_side(stream, job, !keeps_keys, schedule->shape->step, &arguments->maps[MAP_STREAM]);
    if (view_is_present(&job->bias))
        encode_bias(stream, job, bias_tile_rows(schedule->pass, schedule->shape), arguments->maps[MAP_BIAS]);
    if (keeps_keys) {
        struct gpu_tensor_map map = sequence_map(job, &arguments->bwd_stats, false);

        map.shape[0] = map.shape[1] * BWD_STATS_FLOATS;
        map.shape[1] = 1;
        map.box[0] = bwd_stats_box_rows(schedule->shape) * BWD_STATS_FLOATS;
        stream->encode_tensor_map(stream, &map, arguments->maps[MAP_BWD_STATS]);
    }
}

struct module_name {
    char text[64];
};

static struct module_name module_name(const struct job *job, enum hopper_pass pass,
                                      const struct hopper_variant *variant)
{
    static const char *const passes[HOPPER_PASSES] = {[HOPPER_FORWARD] = "forward",
                                                      [HOPPER_DV] = "dv",
                                                      [HOPPER_DK] = "dk",
                                                      [HOPPER_DKDV] = "dkdv",
                                                      [HOPPER_DQ] = "dq"};
    struct module_name name;

    snprintf(name.text, sizeof name.text, "hopper_%s_%s_%s", passes[pass],
             job->k.type == TYPE_BF16 ? "bf16" : "fp16", variant->name);
    return name;
}

/* The driver compiles a module as it loads it. A variant for short sequences brings the one for long ones
 * along, so that a program that has warmed up on a short input does not wait again at a long one. */
static void pass_launch(struct gpu_stream *stream, const struct operands *operands,
                        const struct schedule *schedule, const struct pass_arguments *arguments)
{
    const struct module_name own = module_name(&operands->job, schedule->pass, schedule->variant);
    const struct module_name first = schedule->variant == operands->variant
                                         ? own
                                         : module_name(&operands->job, schedule->pass, operands->variant);

    stream->launch(stream, &(struct gpu_launch){
                               .module = own.text,
                               .companion = first.text,
                               .kernel = "hopper_pass",
                               .blocks = MIN(schedule->blocks, arguments->work_count),
                               .threads = (schedule->shape->consumers + 1) * WARPGROUP_THREADS,
                               .shared_bytes = pass_layout(schedule->variant, schedule->pass).end,
                               .arguments = arguments,
                               .argument_bytes = sizeof *arguments,
                           });
}

static void merge_launch(struct gpu_stream *stream, const struct operands *operands,
                         const struct schedule *schedule)
{
    const struct job *job = &operands->job;
    struct merge_arguments arguments = {
        .job = *job,
        .dx = pass_keeps_keys(schedule->pass) ? job->dk : job->dq,
        .values = schedule->pass == HOPPER_FORWARD ? job->out : job->dv,
        .order = schedule->order,
        .layout = partial_layout(schedule->variant, schedule->pass),
        .partials = operands->end,
        .rows = schedule->shape->rows,
        .length = pass_resident_length(schedule->pass, &schedule->span),
    };
    uint64_t tiles = (schedule->work_count - schedule->order.unsplit) / schedule->order.splits.value;

    hopper_launch_small(stream, "hopper_merge", "hopper_merge",
                        tiles * arguments.rows * arguments.layout.stats / MERGE_COLUMNS / SMALL_THREADS,
                        &arguments, sizeof arguments);
}

bool hopper_pass_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *run,
                         const struct operands *operands, enum hopper_pass pass, uint64_t *budget_ns)
{
    const struct job *job = &operands->job;
    struct schedule schedule = hopper_schedule_of(target, operands, pass);
    uint32_t first = (uint32_t)run->cursor[1], end = hopper_schedule_slice(&schedule, first, budget_ns);
    uint64_t counter = stream->counters ? stream->counters : run->workspace;
    struct pass_arguments arguments = {
        .job = *job,
        .table = mask_table_at(job, operands->table),
        .bwd_stats = operands->bwd_stats,
        .order = schedule.order,
        .group = divisor_of(job->heads / job->kv_heads),
        .span = schedule.span,
        .has_index_tables = hopper_has_index_tables(job),
        .first_work = first,
        .work_count = end - first,
        .counter = schedule.needs_counter ? counter : 0,
        .partials = operands->end,
        .keep_bits = operands->keep_bits,
        .plain = !(job->features & (FEATURE_SOFTCAP | FEATURE_ALIBI)) && job->scale >= LEAST_PLAIN_SCALE &&
                 job->scale <= GREATEST_PLAIN_SCALE,
    };
    bool ends = end == schedule.work_count;

    /* In a backward job, the statistics' kernel has done this. */
    if (pass == HOPPER_FORWARD && schedule.needs_counter && !stream->counters)
        stream->zero(stream, counter, HOPPER_COUNTER_BYTES);
    encode_maps(stream, &schedule, &arguments);
    pass_launch(stream, operands, &schedule, &arguments);
    if (ends && schedule.order.splits.value > 1)
        merge_launch(stream, operands, &schedule);
    run->cursor[1] = ends ? 0 : end;
    return ends;
}
