#include "kernels/gpu/hopper/schedule.h"

/* How much of the L2 cache a section's streamed tensors may take. */
#define SECTION_BYTES (16 * MIB)
/* A section has at least this many work tiles a block, or its long work tiles would outlast the rest. */
#define SECTION_ROUNDS 3
#define COST_SAMPLES 8
/* Splits take at most this many rounds, which bounds their workspace. */
#define SPLIT_ROUNDS 2
#define SPLIT_LEAST_STEPS 2
#define MERGE_NS 3000

static uint32_t reach_steps(const struct schedule *schedule, struct range reach)
{
    return reach.end > reach.begin ? DIV_UP(reach.end - reach.begin, schedule->shape->step) : 1;
}

/* Of each streamed head, for the work tile that starts at this row. */
static uint32_t row_steps(const struct schedule *schedule, int32_t row)
{
    int32_t end = MIN(row + schedule->shape->rows, pass_resident_length(schedule->pass, &schedule->span));

    return reach_steps(schedule, pass_reach(schedule->pass, &schedule->span, (struct range){row, end}));
}

static uint32_t work_steps(const struct schedule *schedule, uint32_t index)
{
    struct work_place place = work_place(&schedule->order, schedule->shape->rows, index);

    return DIV_UP(row_steps(schedule, place.row), place.partial < 0 ? 1 : schedule->order.splits.value);
}

/* No work tile meets more rows than the whole pass does, nor than its window spans. */
static uint32_t most_steps(const struct schedule *schedule)
{
    const struct span *span = &schedule->span;
    struct range all =
        pass_reach(schedule->pass, span, (struct range){0, pass_resident_length(schedule->pass, span)});
    int64_t window = (int64_t)span->high - span->low + schedule->shape->rows;

    return reach_steps(schedule, (struct range){all.begin, (int32_t)MIN(all.end, all.begin + window)});
}

static uint32_t mean_steps(const struct schedule *schedule)
{
    uint64_t head_tiles = schedule->order.head_tiles, sum = 0;

    for (uint64_t sample = 0; sample < COST_SAMPLES; sample++) {
        uint64_t tile = (2 * sample + 1) * head_tiles / COST_SAMPLES / 2;

        sum += row_steps(schedule, (int32_t)tile * schedule->shape->rows);
    }
    return (uint32_t)DIV_UP(sum, COST_SAMPLES);
}

/* The time of a work tile. */
static uint64_t steps_ns(const struct schedule *schedule, uint64_t steps)
{
    return steps * schedule->streamed_heads * schedule->shape->step_ns + schedule->shape->tile_ns;
}

static uint32_t section_heads(const struct schedule *schedule, const struct job *job)
{
    bool keeps_keys = pass_keeps_keys(schedule->pass);
    /* How many batch heads in a row stream the same head. */
    uint64_t sharing = keeps_keys || schedule->order.sequences_fastest ? 1 : job->heads / job->kv_heads;
    uint64_t bytes =
        2 * (job->dim + job->dim_v) * (keeps_keys ? job->seq_q : job->seq_k) * schedule->streamed_heads;
    uint64_t batch_heads = (uint64_t)schedule->order.sequences * schedule->order.heads;
    uint64_t fit = SECTION_BYTES / bytes * sharing;
    uint64_t least = DIV_UP(SECTION_ROUNDS * schedule->blocks, schedule->order.head_tiles);
    uint64_t sections = MAX(batch_heads / MAX(fit, least), 1);

    return (uint32_t)ROUND_UP(DIV_UP(batch_heads, sections), sharing);
}

static void order_set_sections(struct work_order *order, uint32_t heads)
{
    order->section_tiles = divisor_of(heads * order->head_tiles);
    order->section_heads = divisor_of(heads);
    order->last_section_heads = divisor_of((order->sequences * order->heads - 1) % heads + 1);
}

/* Splits the work tiles of a last round that is not full, if that saves enough of the round's time. */
static void split_last_round(struct schedule *schedule, uint32_t processors, uint64_t split_bytes)
{
    uint32_t tiles = schedule->work_count, last = tiles % processors, splits = 1;
    uint32_t steps = last == tiles ? most_steps(schedule) : work_steps(schedule, tiles - 1);
    uint64_t best_ns = steps_ns(schedule, steps);

    for (uint32_t rounds = 1; last > 0 && rounds <= SPLIT_ROUNDS; rounds++) {
        uint32_t share = MAX(DIV_UP(steps, rounds * processors / last), SPLIT_LEAST_STEPS);
        uint32_t count = DIV_UP(steps, share);
        uint64_t ns =
            rounds * steps_ns(schedule, share) + MERGE_NS + last * count * split_bytes / HOPPER_BYTES_PER_NS;

        if (ns < best_ns * 9 / 10) {
            best_ns = ns;
            splits = count;
        }
    }
    if (splits == 1)
        return;
    schedule->order.unsplit = tiles - last;
    schedule->order.splits = divisor_of(splits);
    schedule->work_count = tiles - last + last * splits;
    schedule->partial_bytes = last * splits * split_bytes;
    schedule->cost_ns += best_ns;
}

/* The merge cannot tell which packed rows a pass has written. With a mask, the last of many rounds is likely
 * to be much shorter than its estimate. */
static bool may_split(const struct schedule *schedule, const struct job *job, uint32_t processors)
{
    return !view_is_present(pass_keeps_keys(schedule->pass) ? &job->k_offsets : &job->q_offsets) &&
           (!(job->features & FEATURES_MASK_TABLE) || schedule->work_count < processors);
}

static struct schedule schedule_on(const struct gpu_target *target, const struct job *job,
                                   const struct hopper_variant *variant, enum hopper_pass pass)
{
    struct schedule schedule = {
        .pass = pass,
        .variant = variant,
        .shape = &variant->passes[pass],
        .span = hopper_longest_span(job),
        .streamed_heads = pass_keeps_keys(pass) ? job->heads / job->kv_heads : 1,
        .cost_ns = HOPPER_LAUNCH_NS,
    };
    struct work_order *order = &schedule.order;
    int32_t rows = schedule.shape->rows;
    bool even = hopper_is_dense(job) && !(job->features & FEATURES_MASK_TABLE);

    order->sequences = job->count;
    order->heads = pass_keeps_keys(pass) ? job->kv_heads : job->heads;
    order->head_tiles = DIV_UP(pass_resident_length(pass, &schedule.span), rows);
    order->last_rows_first =
        row_steps(&schedule, (int32_t)(order->head_tiles - 1) * rows) > row_steps(&schedule, 0);
    order->sequences_fastest = job->bias.batch == 0 && job->bias.head != 0 && job->bias.row != 0;
    order->fastest = divisor_of(order->sequences_fastest ? order->sequences : order->heads);
    order->unsplit = schedule.work_count = order->sequences * order->heads * order->head_tiles;
    order->splits = divisor_of(1);
    schedule.blocks = MIN(schedule.work_count, target->processors);
    order_set_sections(order, even ? 1 : section_heads(&schedule, job));

    if (may_split(&schedule, job, target->processors))
        split_last_round(&schedule, target->processors,
                         rows * sizeof(float) * partial_layout(variant, pass).end);
    schedule.blocks = MIN(schedule.work_count, target->processors);
    schedule.needs_counter = !even && schedule.work_count > schedule.blocks;
    schedule.cost_ns += steps_ns(&schedule, mean_steps(&schedule)) * DIV_UP(order->unsplit, schedule.blocks);
    schedule.least_ns =
        steps_ns(&schedule, DIV_UP(most_steps(&schedule), order->unsplit ? 1 : order->splits.value));
    return schedule;
}

struct schedule hopper_schedule_of(const struct gpu_target *target, const struct operands *operands,
                                   enum hopper_pass pass)
{
    const struct hopper_variant *first = operands->variant, *end = hopper_variants + VARIANTS;
    struct schedule best = schedule_on(target, &operands->job, first, pass);

    for (const struct hopper_variant *other = first + 1;
         other < end && other->dim == first->dim && other->dim_v == first->dim_v; other++) {
        if (other->passes[pass].rows == 0)
            continue;

        struct schedule schedule = schedule_on(target, &operands->job, other, pass);
        if (schedule.cost_ns < best.cost_ns)
            best = schedule;
    }
    return best;
}

uint32_t hopper_schedule_slice(const struct schedule *schedule, uint32_t first, uint64_t *budget_ns)
{
    uint64_t spent = schedule->cost_ns;
    uint32_t end = schedule->work_count;

    if (first > 0 || spent > *budget_ns) {
        for (spent = HOPPER_LAUNCH_NS, end = first; end < schedule->work_count;) {
            uint32_t next = MIN(end + schedule->blocks, schedule->work_count);
            uint64_t round =
                steps_ns(schedule, MAX(work_steps(schedule, end), work_steps(schedule, next - 1)));

            if (end > first && spent + round / 2 > *budget_ns)
                break;
            spent += round;
            end = next;
        }
    }
    *budget_ns -= MIN(spent, *budget_ns);
    return end;
}
