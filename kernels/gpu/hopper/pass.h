/* A pass is one kernel's loop over the scores, as the host and the kernel both see it.
 *
 * A block keeps some rows of one side in shared memory (the resident side) while the other side streams past,
 * a tile a step. The scores' rows are always the resident side's, so each block sums its results alone: there
 * are no atomics, and no bit depends on which block runs what or when.
 *
 *     pass          resident  streamed   sums
 *     forward       Q         K, V       O  = P V
 *     dq            Q, dO     K, V       dQ = dS K
 *     dkdv          K, V      Q, dO      dK = dS' Q and dV = P' dO
 *     dk, dv        (dkdv in halves, where both sums do not fit the registers) */
#pragma once

#include "kernels/span.h"

enum hopper_pass {
    HOPPER_FORWARD,
    HOPPER_DQ,
    HOPPER_DKDV,
    HOPPER_DK,
    HOPPER_DV,
    HOPPER_PASSES,
};

#define WARPGROUP_THREADS 128 /* the four warps that issue a product together */
#define WARPGROUP_ROWS 64
#define CHUNK_COLUMNS 64 /* a tile is stored in chunks of columns, as wide as the swizzle */
#define CHUNK_ROW_BYTES 128
#define MAX_STEP 128
#define MAX_STAGES 4
#define TENSOR_MAP_BYTES 128

struct pass_shape {
    int warpgroups;      /* consumers; one more is the producer */
    int step;            /* rows of a streamed tile */
    int resident_stages; /* buffers for the resident rows */
    int stages[2];       /* and for each streamed tensor */
    bool ping_pong;
    int producer_registers; /* for each thread; the consumers share the rest */
    int step_ns;            /* as measured, for estimates */
};

#include "kernels/gpu/hopper/shapes.h"

KERNEL_INLINE const struct pass_shape *pass_shape(enum hopper_pass pass, int dim)
{
    return &pass_shapes[pass][dim / 128];
}

KERNEL_INLINE bool pass_keeps_keys(enum hopper_pass pass)
{
    return pass >= HOPPER_DKDV;
}

KERNEL_INLINE int pass_resident_tensors(enum hopper_pass pass)
{
    return pass == HOPPER_FORWARD || pass == HOPPER_DV ? 1 : 2;
}

/* What the backward passes know of a query. All zeros stand for a query that sees no key. */
struct bwd_stats {
    float offset; /* log2 of the softmax's denominator */
    float delta;  /* out . dout */
    float max;    /* the denominator again, in two parts, for when the offset is too large to be exact */
    float log2_sum;
};

#define BWD_STATS_FLOATS 4

/* A box spans at most 256 elements, so a long step's statistics come in two. */
KERNEL_INLINE int bwd_stats_box_rows(const struct pass_shape *shape)
{
    return shape->step * BWD_STATS_FLOATS <= 256 ? shape->step : shape->step / 2;
}

/* A block's shared memory, in bytes from its start. */
struct pass_layout {
    uint32_t resident_bytes, tile_bytes, bwd_stats_bytes; /* of one tensor in one stage */
    uint32_t resident, streams[2], bwd_stats, control, end;
};

#define CONTROL_BYTES 1024

KERNEL_INLINE struct pass_layout pass_layout(enum hopper_pass pass, int dim)
{
    const struct pass_shape *shape = pass_shape(pass, dim);
    struct pass_layout layout = {
        .resident_bytes = shape->warpgroups * WARPGROUP_ROWS * dim * 2,
        .tile_bytes = shape->step * dim * 2,
        .bwd_stats_bytes = pass_keeps_keys(pass) ? shape->step * sizeof(struct bwd_stats) : 0,
    };

    layout.streams[0] =
        layout.resident + shape->resident_stages * pass_resident_tensors(pass) * layout.resident_bytes;
    layout.streams[1] = layout.streams[0] + shape->stages[0] * layout.tile_bytes;
    layout.bwd_stats = layout.streams[1] + shape->stages[1] * layout.tile_bytes;
    layout.control = layout.bwd_stats + shape->stages[0] * layout.bwd_stats_bytes;
    layout.end = layout.control + CONTROL_BYTES;
    return layout;
}

/* The order of a pass's work tiles. A batch head is one head of one sequence on the resident side, and a work
 * tile is one block's worth of its rows. Batch heads go in sections, whose streamed tensors stay in the L2
 * cache; within a section, the longest work tiles come first, so that the short ones fill the gaps at the
 * end. */
struct work_order {
    uint32_t batch_heads, head_tiles;
    uint32_t section_heads;
    uint32_t last_rows_first;
};

struct work_place {
    int32_t sequence, head, row;
};

KERNEL_INLINE struct work_place work_place(const struct work_order *order, uint32_t heads, int rows,
                                           uint32_t index)
{
    uint32_t first_head = index / (order->section_heads * order->head_tiles) * order->section_heads;
    uint32_t batch_heads = MIN(order->section_heads, order->batch_heads - first_head);
    uint32_t within = index - first_head * order->head_tiles;
    uint32_t batch_head = first_head + within % batch_heads, rank = within / batch_heads;

    return (struct work_place){
        .sequence = (int32_t)(batch_head / heads),
        .head = (int32_t)(batch_head % heads),
        .row = (int32_t)(order->last_rows_first ? order->head_tiles - 1 - rank : rank) * rows,
    };
}

KERNEL_INLINE int32_t pass_resident_length(enum hopper_pass pass, const struct span *span)
{
    return pass_keeps_keys(pass) ? span->keys : span->queries;
}

/* The streamed rows that meet any of these resident rows. */
KERNEL_INLINE struct range pass_reach(enum hopper_pass pass, const struct span *span, struct range resident)
{
    return pass_keeps_keys(pass) ? span_queries_seeing(span, resident) : span_keys_seen(span, resident);
}

/* A work tile that meets nothing still takes one step, all hidden, so that its zeros are written as any
 * result is. */
KERNEL_INLINE int32_t pass_tiles(struct range reach, int step)
{
    return reach.end > reach.begin ? DIV_UP(reach.end - reach.begin, step) : 1;
}

enum pass_map {
    MAP_RESIDENT,                  /* two */
    MAP_STREAM = MAP_RESIDENT + 2, /* two */
    MAP_BWD_STATS = MAP_STREAM + 2,
    MAPS,
};

/* A tensor map's axes are (column, row, shift, head, batch), and the copy engine gives zeros for whatever
 * lies past the end of one. The statistics' map has their fields on the first axis along with the rows.
 *
 * Packed sequences end anywhere, so they use the shift, whose stride is a row's, to end where the row axis
 * does:
 *
 *     row = PACKED_ROWS - length + r        shift = first + length        batch = PACKED_ROWS
 *
 * The batch axis, which they have no other use for, takes the PACKED_ROWS rows off again: its stride is
 * PACKED_WRAP less a row's, and PACKED_ROWS * PACKED_WRAP is 2^64. Starting the map that far before the
 * tensor would not do, since a box that is wholly outside a map can fault on the map's start. */
#define PACKED_ROWS (1 << 28)
#define PACKED_WRAP ((uint64_t)1 << 36)

struct pass_arguments {
    _Alignas(64) unsigned char maps[MAPS][TENSOR_MAP_BYTES];
    struct job job;
    struct view bwd_stats; /* fp32 (batch, head, row), in the workspace */
    struct work_order order;
    uint32_t first_work, work_count; /* of this launch */
    uint64_t counter;                /* blocks claim work tiles from it, and leave it zero; 0: round robin */
    uint32_t plain; /* a score is dot * scale, and the scale is positive and of ordinary size */
};

/* The small kernels that come before a pass. */
#define SMALL_THREADS 256
#define SMALL_WARPS (SMALL_THREADS / 32)
#define BWD_STATS_LANES 8 /* that share a row */
#define VECTOR_ELEMENTS 8 /* of 16 bits, in one load or store */

struct gather_arguments {
    struct job job;
    struct view k, v; /* in the workspace */
};

struct bwd_stats_arguments {
    struct job job;
    struct view bwd_stats;
    uint64_t counter;         /* to be set to zero */
    uint32_t sequences, rows; /* packed queries count as one sequence */
};
