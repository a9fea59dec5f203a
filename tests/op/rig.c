#include "tests/op/rig.h"

#include <check.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "proto/op/limit.h"
#include "proto/op/tensor.h"
#include "reference/quantize.h"
#include "reference/verdict.h"
#include "tests/op/region.h"
#include "tests/op/view.h"

#define SENTINEL 0xFF

void rig_open(struct rig *rig, uint64_t seed)
{
    *rig = (struct rig){.noise = {seed}, .device.size = sizeof rig->device};
    RIG_OK(rig, attnd_connect(NULL, &rig->client, &error));
    RIG_OK(rig, attnd_queue_device(rig->client, NULL, &rig->device, &error));
    snprintf(rig->label, sizeof rig->label, "on %s", rig->device.arch);
}

void rig_close(struct rig *rig)
{
    attnd_disconnect(rig->client);
    for (struct region *region = rig->regions; region < rig->regions + rig->count; region++) {
        region_unmap(region);
        free(region->before);
    }
}

int64_t rig_draw(struct rig *rig, int64_t low, int64_t high)
{
    return low + (int64_t)(noise_bits(&rig->noise) % (uint64_t)(high - low + 1));
}

bool rig_chance(struct rig *rig, double probability)
{
    return noise_uniform(&rig->noise) < probability;
}

/* Half the time the last axis stays adjacent, as the fast paths want it. */
static void scramble(struct rig *rig, attnd_tensor *tensor, enum use use)
{
    uint32_t order[ATTND_MAX_RANK], shuffled = tensor->rank - rig_chance(rig, 0.6);
    int64_t stride = shuffled == tensor->rank ? rig_draw(rig, 1, 2) : 1;

    for (uint32_t i = 0; i < tensor->rank; i++) {
        uint32_t other = i < shuffled ? (uint32_t)rig_draw(rig, 0, i) : i;

        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
    for (uint32_t i = tensor->rank; i-- > 0;) {
        uint32_t axis = order[i];

        if (use == USE_INPUT && i < shuffled && rig_chance(rig, 0.05)) {
            tensor->strides[axis] = 0;
            continue;
        }
        tensor->strides[axis] = i < shuffled && rig_chance(rig, 0.15) ? -stride : stride;
        stride *= MAX(tensor->shape[axis], 1);
        if (rig_chance(rig, 0.25))
            stride += rig_chance(rig, 0.5) ? 8 : rig_draw(rig, 1, 3);
    }
}

/* The bytes from the lowest element to the end of the highest, and where in them the first element is. */
static size_t span_of(const attnd_tensor *tensor, size_t *origin)
{
    size_t size = dtype_size(tensor->dtype), span = size;

    *origin = 0;
    if (element_count(tensor) == 0)
        return 0;
    for (uint32_t axis = 0; axis < tensor->rank; axis++) {
        size_t reach = (size_t)((tensor->shape[axis] - 1) * llabs(tensor->strides[axis])) * size;

        span += reach;
        *origin += tensor->strides[axis] < 0 ? reach : 0;
    }
    return span;
}

static void region_open(struct rig *rig, struct region *region, size_t size, bool on_device)
{
    region->size = size;
    region->before = malloc(size);
    ck_assert_ptr_nonnull(region->before);
    region_map(rig, region);
    memset(region->bytes, SENTINEL, size);

    /* Huge pages fill the holes from the start, and a GPU's driver does when it pins the buffer. */
    region->guarded = strcmp(rig->device.name, "cpu") == 0 && region_has_holes(region);
    if (on_device)
        RIG_OK(rig, attnd_buffer_new_device(rig->client, NULL, size, &region->device, &error));
}

attnd_tensor *rig_tensor(struct rig *rig, enum use use, attnd_dtype dtype, uint32_t rank,
                         const int64_t *shape)
{
    ck_assert_uint_lt(rig->count, RIG_MAX_TENSORS);

    attnd_tensor *tensor = &rig->tensors[rig->count];
    struct region *region = &rig->regions[rig->count++];
    bool on_device = rig->placement == ON_EITHER ? rig_chance(rig, 0.5) : rig->placement == ON_DEVICE;
    size_t origin, gap = 0;

    *tensor = attnd_tensor_dense(dtype, rank, shape);
    if (rig->scrambled && rig_chance(rig, 0.7))
        scramble(rig, tensor, use);
    if (rig->scrambled && rig_chance(rig, 0.3))
        gap = (size_t)rig_draw(rig, 1, 7) * dtype_size(dtype);

    /* The tensor lies against one end or the other. */
    size_t span = span_of(tensor, &origin), unit = on_device ? MAX(dtype_size(dtype), 2) : region_page_size();
    size_t size = ROUND_UP(MAX(span + gap, 1), unit);
    size_t offset = origin + (rig_chance(rig, 0.5) ? gap : size - span - gap);
    region_open(rig, region, size, on_device);
    tensor->buffer = on_device ? region->device : region->host;
    tensor->offset = offset + (on_device ? 0 : region_page_size());
    tensor->data = region->bytes + offset;
    return tensor;
}

const attnd_tensor *rig_randomise(struct rig *rig, const attnd_tensor *tensor)
{
    double size = dtype_is_quantized(tensor->dtype) ? element_largest_code(tensor->dtype) / 3 : 1;

    for (int64_t i = element_count(tensor); i-- > 0;) {
        if (tensor->dtype != ATTND_BOOL)
            element_set(tensor, i, size * noise_normal(&rig->noise));
        else
            *(uint8_t *)element_address(tensor, i) =
                (uint8_t)(rig_chance(rig, 0.8) ? rig_draw(rig, 1, 255) : 0);
    }
    return tensor;
}

static void region_transfer(struct rig *rig, const struct region *region, bool to_device)
{
    attnd_tensor host = attnd_tensor_dense(ATTND_FP16, SHAPE((int64_t)region->size / 2)), device = host;
    attnd_op copy = {.size = sizeof copy, .kind = ATTND_COPY};

    if (!region->device)
        return;
    host.buffer = region->host;
    host.offset = region_page_size();
    device.buffer = region->device;
    copy.src = to_device ? &host : &device;
    copy.dst = to_device ? &device : &host;
    RIG_OK(rig, attnd_run(rig->client, &copy, NULL, &error));
}

/* The same view, of the copy that was made before the op. */
static attnd_tensor view_before(const struct rig *rig, const attnd_tensor *tensor)
{
    attnd_tensor view = *tensor;

    for (const struct region *region = rig->regions; region < rig->regions + rig->count; region++)
        if (tensor->buffer == region->host || tensor->buffer == region->device)
            view.data = region->before + ((unsigned char *)tensor->data - region->bytes);
    return view;
}

/* One token's row of every head. `scales` has one for each head or one for all, and is written if
 * `sets_scales`. */
static void expect_codes(const attnd_op *op, const attnd_tensor *target, const attnd_tensor *source,
                         const attnd_tensor *scales, bool sets_scales)
{
    int64_t dim = target->shape[target->rank - 1];
    double row[LIMIT_HEAD_DIM];

    for (int64_t head = 0; head < element_count(target) / dim; head++) {
        for (int64_t i = 0; i < dim; i++)
            row[i] = element_get(source, head * dim + i);
        if (sets_scales)
            element_set(scales, head, quantize_scale(target->dtype, row, dim));
        quantize_row(target->dtype, row, dim, element_get(scales, head % element_count(scales)),
                     op->k_scale->rank > 1);
        for (int64_t i = 0; i < dim; i++)
            element_set(target, head * dim + i, row[i]);
    }
}

static void expect_row(const struct rig *rig, const attnd_op *op, bool values, const attnd_tensor *source,
                       int64_t sequence, int64_t slot)
{
    attnd_tensor cache = view_before(rig, values ? op->v : op->k),
                 target = view_cache_row(op, &cache, sequence, slot);

    if (!op->k_scale) {
        view_copy(&target, source);
        return;
    }

    attnd_tensor scales = view_before(rig, values && op->v_scale ? op->v_scale : op->k_scale);
    bool per_row = scales.rank > 1;
    if (per_row) {
        attnd_tensor rows = view_scales_as_rows(&scales);

        scales = view_cache_row(op, &rows, sequence, slot);
    }
    expect_codes(op, &target, source, &scales, per_row && (!values || op->v_scale));
}

/* To k, or else to v. Rows that have no place in the cache are left out. */
static void expect_append(const struct rig *rig, const attnd_op *op, bool values)
{
    const attnd_tensor *cache = op->k, *rows = values ? op->v_new : op->k_new;
    int64_t page_rows = cache->shape[view_row_axis(op, cache)],
            width = op->block_table ? op->block_table->shape[1] : 1;

    for (int64_t sequence = 0; sequence < op->k_lengths->shape[0]; sequence++) {
        int64_t first = op->cu_seqlens_q ? (int64_t)element_get(op->cu_seqlens_q, sequence) : 0;
        int64_t end = op->cu_seqlens_q ? (int64_t)element_get(op->cu_seqlens_q, sequence + 1)
                                       : rows->shape[view_row_axis(op, rows)];
        int64_t slot = (int64_t)element_get(op->k_lengths, sequence);

        if (slot < 0 || slot + end - first > page_rows * width)
            continue;
        for (int64_t row = first; row < end; row++, slot++) {
            double page =
                op->block_table ? element_get(op->block_table, sequence * width + slot / page_rows) : 0;

            if (page < 0 || page >= (double)cache->shape[0])
                continue;

            attnd_tensor source = view_row(op, rows, sequence, row);
            expect_row(rig, op, values, &source, sequence, slot);
        }
    }
}

static void expect_outputs(const struct rig *rig, const attnd_op *op)
{
    const attnd_tensor *forward[] = {op->out, op->lse, op->stats, op->keep, op->dst};
    const attnd_tensor *backward[ARRAY_SIZE(forward)] = {op->dq, op->dk, op->dv, op->dbias, op->dsinks};

    for (size_t i = 0; i < ARRAY_SIZE(forward); i++) {
        const attnd_tensor *output = op->kind == ATTND_BACKWARD ? backward[i] : forward[i];

        if (!output)
            continue;

        attnd_tensor expected = view_before(rig, output);
        for (int64_t index = element_count(output); index-- > 0;)
            memcpy(element_address(&expected, index), element_address(output, index),
                   dtype_size(output->dtype));
    }
    if (op->k_new) {
        expect_append(rig, op, false);
        expect_append(rig, op, true);
    }
}

static void region_verify(const struct rig *rig, unsigned number)
{
    const struct region *region = &rig->regions[number];
    const attnd_tensor *tensor = &rig->tensors[number];

    for (size_t at = 0; at < region->size; at++)
        if (region->bytes[at] != region->before[at])
            ck_abort_msg(
                "%s: byte %td from the start of tensor %u (%s, rank %u) is 0x%02x and should be 0x%02x",
                rig->label, region->bytes + at - (unsigned char *)tensor->data, number,
                attnd_dtype_name(tensor->dtype), tensor->rank, region->bytes[at], region->before[at]);
    if (region->guarded && !region_has_holes(region))
        ck_abort_msg("%s: a guard page of tensor %u (%s, rank %u) was touched", rig->label, number,
                     attnd_dtype_name(tensor->dtype), tensor->rank);
}

/* A merge may overwrite its parts, so it is judged from their copies. */
static void judge_as_before(struct rig *rig, attnd_op op)
{
    const attnd_tensor **parts[] = {&op.a_out, &op.a_lse, &op.a_stats, &op.b_out, &op.b_lse, &op.b_stats};
    attnd_tensor copies[ARRAY_SIZE(parts)];

    for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
        if (*parts[i]) {
            copies[i] = view_before(rig, *parts[i]);
            *parts[i] = &copies[i];
        }
    }
    rig_judge(rig, &op);
}

static void run(struct rig *rig, const attnd_op *op, bool judged)
{
    for (struct region *region = rig->regions; region < rig->regions + rig->count; region++) {
        memcpy(region->before, region->bytes, region->size);
        region_transfer(rig, region, true);
    }
    RIG_OK(rig, attnd_run(rig->client, op, NULL, &error));
    for (unsigned i = 0; i < rig->count; i++)
        region_transfer(rig, &rig->regions[i], false);
    if (judged)
        judge_as_before(rig, *op);
    expect_outputs(rig, op);
    for (unsigned i = 0; i < rig->count; i++)
        region_verify(rig, i);
}

void rig_run(struct rig *rig, const attnd_op *op)
{
    run(rig, op, false);
}

void rig_check(struct rig *rig, const attnd_op *op)
{
    run(rig, op, true);
}

void rig_judge(struct rig *rig, const attnd_op *op)
{
    struct verdict verdict;

    RIG_OK(rig, verdict_reach(op, NULL, NULL, &verdict, &error));
    for (const struct finding *finding = verdict.findings; finding < verdict.findings + verdict.count;
         finding++)
        ck_assert_msg(finding->error <= finding->bound, "%s: %s", rig->label, finding->text);
}
