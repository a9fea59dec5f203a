#include "proto/op/axes.h"

#include "base/strided.h"

#define LACKS (-1)

/* `source[axis]` is the tensor's own axis. */
static struct axes axes_pick(const attnd_tensor *tensor, const int source[AXIS_COUNT])
{
    struct axes axes;

    for (int axis = 0; axis < AXIS_COUNT; axis++) {
        bool has = source[axis] >= 0 && source[axis] < (int)tensor->rank;

        axes.shape[axis] = has ? tensor->shape[source[axis]] : 1;
        axes.strides[axis] = axes.shape[axis] > 1 ? tensor->strides[source[axis]] : 0;
    }
    return axes;
}

struct axes axes_of_rows(const attnd_tensor *tensor, attnd_layout layout)
{
    if (tensor->rank == 3)
        return axes_pick(tensor, (int[]){LACKS, 1, 0, 2});
    return axes_pick(tensor, layout == ATTND_BHSD ? (int[]){0, 1, 2, 3} : (int[]){0, 2, 1, 3});
}

struct axes axes_of_scales(const attnd_tensor *tensor, attnd_layout layout)
{
    if (tensor->rank < 2)
        return axes_ending_at(tensor, AXIS_HEAD);
    if (tensor->rank == 2)
        return axes_pick(tensor, (int[]){LACKS, 1, 0, LACKS});
    return axes_pick(tensor, layout == ATTND_BHSD ? (int[]){0, 1, 2, LACKS} : (int[]){0, 2, 1, LACKS});
}

struct axes axes_of_stats(const attnd_tensor *tensor, bool packed)
{
    return axes_pick(tensor, packed ? (int[]){LACKS, 0, 1, 2} : (int[]){0, 1, 2, 3});
}

struct axes axes_ending_at(const attnd_tensor *tensor, enum axis last)
{
    int first = (int)tensor->rank - 1 - (int)last;

    return axes_pick(tensor, (int[]){first, first + 1, first + 2, first + 3});
}

struct axes axes_of_table(const attnd_tensor *tensor)
{
    return axes_pick(tensor, (int[]){0, LACKS, LACKS, 1});
}

struct axes axes_of_blocks(const attnd_tensor *tensor)
{
    return axes_pick(tensor, (int[]){0, LACKS, 1, 2});
}

/* Whether one step of `stride` goes just past the whole of an axis. */
static bool axes_continue(const struct axes *axes, int axis, int64_t stride)
{
    return stride == axes->strides[axis] * axes->shape[axis];
}

bool axes_of_copy(const attnd_tensor *src, const attnd_tensor *dst, struct axes *from, struct axes *to)
{
    unsigned order[ATTND_MAX_RANK], count = strided_order(dst->shape, dst->strides, dst->rank, order);
    int axis = AXIS_COUNT;

    *from = *to = (struct axes){.shape = {1, 1, 1, 1}};
    for (unsigned i = 0; i < count; i++) {
        int64_t src_stride = src->strides[order[i]], dst_stride = dst->strides[order[i]];

        if (i == 0 || !axes_continue(from, axis, src_stride) || !axes_continue(to, axis, dst_stride)) {
            if (--axis < 0)
                return false;
            from->strides[axis] = src_stride;
            to->strides[axis] = dst_stride;
        }
        from->shape[axis] = to->shape[axis] *= dst->shape[order[i]];
    }
    return true;
}
