/* A stage is the copy, where the card can reach it, of one tensor in host memory. It is the tensor packed:
 * without its gaps, its axes in the order they had, and never larger than the memory that the tensor spans.
 * So a broadcast stays a broadcast, and unpacking touches only the tensor's own elements.
 *
 * This is arithmetic and memcpy. It belongs to its GPU work. */
#pragma once

#include "daemon/device/work.h"
#include "kernels/gpu/small/copy.h"

struct stage {
    struct copy copy; /* from the host to the packed form, which starts at `copy.dst` */
    uint64_t bytes;   /* of the packed form */
    uint64_t origin;  /* where element (0, 0, 0, 0) lies in it */
};

/* Gives `view` the packed form's strides. The tensor is not empty. `copy.dst` is left 0. */
void stage_plan(struct stage *stage, struct view *view, const struct extent *extent);

/* How many bytes lie together in the host's memory as they do in the packed form. */
uint64_t stage_run_bytes(const struct stage *stage);

/* Between the host's tensor and `part`, which holds `bytes` of the packed form from `first` on. Both are
 * multiples of `copy.unit`. */
void stage_pack(const struct stage *stage, void *part, uint64_t first, uint64_t bytes);
void stage_unpack(const struct stage *stage, const void *part, uint64_t first, uint64_t bytes);
