#include "daemon/device/gpu/stage.h"

#include <assert.h>
#include <stdlib.h>

#include "base/strided.h"

/* In elements. */
struct footprint {
    uint64_t count;  /* saturates, which only a tensor that overlaps itself can make it do */
    uint64_t span;   /* from the lowest to the highest */
    uint64_t origin; /* of element (0, 0, 0, 0), from the lowest */
    bool dense;      /* each place in the span holds exactly one */
};

static struct footprint measure(const int64_t shape[4], const int64_t strides[4], const unsigned *order,
                                unsigned axes)
{
    struct footprint footprint = {.count = 1, .span = 1, .dense = true};

    for (const unsigned *axis = order; axis < order + axes; axis++) {
        const uint64_t stride = (uint64_t)llabs(strides[*axis]),
                       reach = stride * (uint64_t)(shape[*axis] - 1);

        footprint.dense &= stride == footprint.span;
        footprint.span += reach;
        footprint.origin += strides[*axis] < 0 ? reach : 0;
        if (__builtin_mul_overflow(footprint.count, shape[*axis], &footprint.count))
            footprint.count = UINT64_MAX;
    }
    return footprint;
}

static void plan_whole_span(struct stage *stage, const struct view *view, struct footprint footprint)
{
    const uint64_t size = (uint64_t)type_size(view->type);

    stage->bytes = footprint.span * size;
    stage->origin = footprint.origin * size;
    stage->copy = (struct copy){
        .src = view->address - stage->origin,
        .shape = {stage->bytes},
        .src_step = {1},
        .dst_step = {1},
        .rank = 1,
        .unit = 1,
    };
}

void stage_plan(struct stage *stage, struct view *view, const struct extent *extent)
{
    int64_t strides[4], elements = 1;
    unsigned order[4];

    memcpy(strides, VIEW_STRIDES(view), sizeof strides);
    const unsigned axes = strided_order(extent->shape, strides, 4, order);
    const struct footprint footprint = measure(extent->shape, strides, order, axes);
    if (footprint.dense || (footprint.span <= footprint.count && !(extent->access & ACCESS_WRITE))) {
        plan_whole_span(stage, view, footprint);
        return;
    }

    for (unsigned i = 0; i < axes; i++) {
        strides[order[i]] = elements;
        elements *= extent->shape[order[i]];
    }
    const struct view packed = {
        .batch = strides[0], .head = strides[1], .row = strides[2], .column = strides[3], .type = view->type};
    *stage = (struct stage){
        .copy = copy_between(view, &packed, extent->shape),
        .bytes = (uint64_t)elements * (uint64_t)type_size(view->type),
    };
    *view = packed;
}

uint64_t stage_run_bytes(const struct stage *stage)
{
    const struct copy *copy = &stage->copy;

    return copy->src_step[0] == copy->unit ? copy->shape[0] * copy->unit : copy->unit;
}

static void move(const struct copy *copy, uint64_t first, uint64_t bytes)
{
    struct strided strided = {
        .to = (char *)(uintptr_t)copy->dst,
        .from = (const char *)(uintptr_t)copy->src,
        .element_size = (int)copy->unit,
        .rank = copy->rank,
    };

    assert(copy->rank > 0);
    for (unsigned axis = 0; axis < copy->rank; axis++)
        strided.axes[axis] =
            (struct strided_axis){(int64_t)copy->shape[axis], copy->dst_step[axis], copy->src_step[axis]};
    strided_copy(&strided, (int64_t)(first / copy->unit), (int64_t)((first + bytes) / copy->unit));
}

/* The stage's copy, had the packed form's byte `first` been at `part`. */
static struct copy copy_to_part(const struct stage *stage, const void *part, uint64_t first)
{
    struct copy copy = stage->copy;

    copy.dst = (uintptr_t)part - first;
    return copy;
}

void stage_pack(const struct stage *stage, void *part, uint64_t first, uint64_t bytes)
{
    const struct copy copy = copy_to_part(stage, part, first);

    move(&copy, first, bytes);
}

void stage_unpack(const struct stage *stage, const void *part, uint64_t first, uint64_t bytes)
{
    const struct copy forward = copy_to_part(stage, part, first), copy = copy_reversed(&forward);

    move(&copy, first, bytes);
}
