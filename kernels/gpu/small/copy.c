#include "kernels/gpu/small/copy.h"

#include "base/strided.h"

#define WIDEST_UNIT 16

static void widen(struct copy *copy)
{
    const uint64_t run = copy->shape[0] * copy->unit;
    uint64_t bits = copy->src | copy->dst | run | WIDEST_UNIT;

    if (copy->src_step[0] != copy->unit || copy->dst_step[0] != copy->unit)
        return;
    for (unsigned axis = 1; axis < copy->rank; axis++)
        bits |= (uint64_t)copy->src_step[axis] | (uint64_t)copy->dst_step[axis];
    copy->unit = (uint32_t)(bits & -bits);
    copy->shape[0] = run / copy->unit;
    copy->src_step[0] = copy->dst_step[0] = copy->unit;
}

struct copy copy_between(const struct view *src, const struct view *dst, const int64_t shape[4])
{
    const int size = type_size(src->type);
    const struct strided strided =
        strided_of(NULL, VIEW_STRIDES(dst), NULL, VIEW_STRIDES(src), shape, 4, size);
    struct copy copy = {
        .src = src->address, .dst = dst->address, .unit = (uint32_t)size, .rank = strided.rank};

    for (unsigned axis = 0; axis < copy.rank; axis++) {
        copy.shape[axis] = (uint64_t)strided.axes[axis].length;
        copy.src_step[axis] = strided.axes[axis].from;
        copy.dst_step[axis] = strided.axes[axis].to;
    }
    widen(&copy);
    return copy;
}

struct copy copy_reversed(const struct copy *copy)
{
    struct copy reversed = *copy;

    reversed.src = copy->dst;
    reversed.dst = copy->src;
    memcpy(reversed.src_step, copy->dst_step, sizeof reversed.src_step);
    memcpy(reversed.dst_step, copy->src_step, sizeof reversed.dst_step);
    return reversed;
}

uint64_t copy_items(const struct copy *copy)
{
    uint64_t items = 1;

    for (unsigned axis = 0; axis < copy->rank; axis++)
        items *= copy->shape[axis];
    return items;
}
