/* Every tensor of an op, whatever its rank and layout, seen along the same four axes. Each function expects a
 * tensor of a rank that suits it. Any thread. */
#pragma once

#include "proto/op/attnd_op.h"

enum axis {
    AXIS_BATCH,
    AXIS_HEAD,
    AXIS_ROW,
    AXIS_COLUMN,
    AXIS_COUNT,
};

/* An axis that the tensor lacks has length 1. An axis of length 1 has stride 0. */
struct axes {
    int64_t shape[AXIS_COUNT];
    int64_t strides[AXIS_COUNT];
};

/* q, k, v and their like: rank 4 in either layout, or [total, H, D]. */
struct axes axes_of_rows(const attnd_tensor *tensor, attnd_layout layout);

/* k_scale and v_scale: the axes of k but its last, or else [Hk] or none. */
struct axes axes_of_scales(const attnd_tensor *tensor, attnd_layout layout);

/* lse and stats: the last axis of stats is the column. */
struct axes axes_of_stats(const attnd_tensor *tensor, bool packed);

/* Broadcasting: the tensor's last axis becomes `last`, and the others precede it. */
struct axes axes_ending_at(const attnd_tensor *tensor, enum axis last);

/* A block table: (batch, column). */
struct axes axes_of_table(const attnd_tensor *tensor);

/* partial_blocks: (batch, row, column). */
struct axes axes_of_blocks(const attnd_tensor *tensor);

/* Folds two tensors of one shape onto as few axes as their strides allow. False if four are too few. */
bool axes_of_copy(const attnd_tensor *src, const attnd_tensor *dst, struct axes *from, struct axes *to);
