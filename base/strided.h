/* A copy between two strided tensors of one type, in its simplest form. Any thread. */
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

#define STRIDED_AXES 8

struct strided_axis {
    int64_t length;
    int64_t to, from; /* strides, in bytes */
};

/* The axes are in the destination's order, innermost first, and joined wherever both tensors allow. */
struct strided {
    char *to;
    const char *from;
    int element_size;
    unsigned rank; /* at least 1 */
    int64_t elements;
    struct strided_axis axes[STRIDED_AXES];
};

/* Lists the axes that are not of length 1, from the shortest stride to the longest, and returns how many. Of
 * two with one stride, the later comes first. */
static inline unsigned strided_order(const int64_t *shape, const int64_t *strides, unsigned rank,
                                     unsigned *order)
{
    unsigned count = 0;

    for (unsigned axis = rank; axis-- > 0;) {
        unsigned place = count;

        if (shape[axis] == 1)
            continue;
        for (; place > 0 && llabs(strides[order[place - 1]]) > llabs(strides[axis]); place--)
            order[place] = order[place - 1];
        order[place] = axis;
        count++;
    }
    return count;
}

/* Strides are in elements. This touches no memory, so the addresses may be a device's. */
static inline struct strided strided_of(void *to, const int64_t *to_strides, const void *from,
                                        const int64_t *from_strides, const int64_t *shape, unsigned rank,
                                        int size)
{
    struct strided copy = {to, from, size, .elements = 1, .axes = {{1, size, size}}};
    unsigned order[STRIDED_AXES], count = strided_order(shape, to_strides, rank, order);

    for (unsigned i = 0; i < count; i++) {
        struct strided_axis axis = {shape[order[i]], to_strides[order[i]] * size,
                                    from_strides[order[i]] * size};
        struct strided_axis *inner = &copy.axes[MAX(copy.rank, 1) - 1];

        copy.elements *= axis.length;
        if (i > 0 && axis.to == inner->to * inner->length && axis.from == inner->from * inner->length)
            inner->length *= axis.length;
        else
            copy.axes[copy.rank++] = axis;
    }
    copy.rank = MAX(copy.rank, 1);
    return copy;
}

__attribute__((always_inline)) static inline void strided_copy_each(char *to, const char *from,
                                                                    struct strided_axis run, size_t size)
{
    for (int64_t i = 0; i < run.length; i++)
        memmove(to + i * run.to, from + i * run.from, size);
}

static inline void strided_copy_run(char *to, const char *from, struct strided_axis run, int size)
{
    if (run.to == size && run.from == size)
        memmove(to, from, (size_t)(run.length * size));
    else if (size == 1)
        strided_copy_each(to, from, run, 1);
    else if (size == 2)
        strided_copy_each(to, from, run, 2);
    else if (size == 4)
        strided_copy_each(to, from, run, 4);
    else
        strided_copy_each(to, from, run, 8);
}

/* Within this process's memory, copies elements `begin` to `end`, of the `elements` that there are. */
static inline void strided_copy(const struct strided *copy, int64_t begin, int64_t end)
{
    while (begin < end) {
        struct strided_axis run = copy->axes[0];
        int64_t to = 0, from = 0, rest = begin;

        for (int i = 0; rest > 0; i++) {
            int64_t index = rest % copy->axes[i].length;

            to += index * copy->axes[i].to;
            from += index * copy->axes[i].from;
            rest /= copy->axes[i].length;
        }
        run.length = MIN(run.length - begin % run.length, end - begin);
        strided_copy_run(copy->to + to, copy->from + from, run, copy->element_size);
        begin += run.length;
    }
}
