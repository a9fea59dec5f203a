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
 *     dk, dv        (dkdv in halves, where both sums do not fit the registers)
 *
 * Of either side's two tensors, the first has K's head dim and the second V's. */
#pragma once

#include "kernels/gpu/hopper/divisor.h"
#include "kernels/gpu/mask/table.h"
#include "kernels/span.h"

enum hopper_pass {
    HOPPER_FORWARD,
    HOPPER_DV,
    HOPPER_DK,
    HOPPER_DKDV,
    HOPPER_DQ,
    HOPPER_PASSES,
};

#define WARPGROUP_THREADS 128 /* the four warps that issue a product together */
#define WARPGROUP_ROWS 64
#define CHUNK_COLUMNS 64 /* a tile is stored in chunks of columns, as wide as the swizzle */
#define CHUNK_ROW_BYTES 128
#define MAX_STEP 128
#define MAX_STAGES 4
#define TENSOR_MAP_BYTES 128

/* The rings of buffers in shared memory. */
enum ring_name {
    RING_STREAM, /* two; the queries' statistics come with the first */
    RING_RESIDENT = RING_STREAM + 2,
    RING_BIAS,
    RINGS,
};

struct pass_shape {
    int rows;      /* resident; 0: the variant has no such pass */
    int consumers; /* warpgroups. Each has 64 of the rows, or if there are only 64, half of each head dim */
    int step;      /* rows of a streamed tile */
    int stages[RINGS];
    bool ping_pong;
    int producer_registers; /* for each thread; the consumers share the rest */
    int step_ns, tile_ns;   /* for estimates: of a step, and of opening and closing a work tile */
};

struct hopper_variant {
    const char *name;
    int dim, dim_v; /* the most that it serves */
    bool general;   /* it also implements a bias and dropout */
    struct pass_shape passes[HOPPER_PASSES];
};

#include "kernels/gpu/hopper/shapes.h"

KERNEL_INLINE bool pass_is_forward(enum hopper_pass pass)
{
    return pass == HOPPER_FORWARD;
}

KERNEL_INLINE bool pass_keeps_keys(enum hopper_pass pass)
{
    return pass != HOPPER_FORWARD && pass != HOPPER_DQ;
}

KERNEL_INLINE int pass_resident_tensors(enum hopper_pass pass)
{
    return pass == HOPPER_FORWARD || pass == HOPPER_DV ? 1 : 2;
}

/* Whether the pass has a result with K's head dim: dQ or dK. */
KERNEL_INLINE bool pass_has_dx(enum hopper_pass pass)
{
    return pass_resident_tensors(pass) == 2;
}

/* Whether it has one with V's: O or dV. */
KERNEL_INLINE bool pass_has_values(enum hopper_pass pass)
{
    return pass != HOPPER_DQ && pass != HOPPER_DK;
}

KERNEL_INLINE bool pass_splits_dims(const struct pass_shape *shape)
{
    return shape->rows < shape->consumers * WARPGROUP_ROWS;
}

/* What the backward passes know of a query. All zeros stand for a query that sees no key. */
struct bwd_stats {
    float offset; /* log2 of the softmax's denominator */
    float delta;  /* out . dout, without dropout's factor 1 / (1 - p) */
    float max;    /* the denominator again, in two parts, for when the offset is too large to be exact */
    float log2_sum;
};

#define BWD_STATS_FLOATS 4

KERNEL_INLINE float dropout_factor(const struct job *job)
{
    return job->features & FEATURE_DROPOUT ? job->dropout_scale : 1;
}

/* A box spans at most 256 elements, so a long step's statistics come in two. */
KERNEL_INLINE int bwd_stats_box_rows(const struct pass_shape *shape)
{
    return shape->step * BWD_STATS_FLOATS <= 256 ? shape->step : shape->step / 2;
}

/* A tile of the bias has a row for each query, whichever side is resident. */
KERNEL_INLINE int bias_tile_rows(enum hopper_pass pass, const struct pass_shape *shape)
{
    return pass_keeps_keys(pass) ? shape->step : shape->rows;
}

KERNEL_INLINE int bias_tile_columns(enum hopper_pass pass, const struct pass_shape *shape)
{
    return pass_keeps_keys(pass) ? shape->rows : ROUND_UP(shape->step, CHUNK_COLUMNS);
}

/* A block's shared memory, in bytes from its start. */
struct pass_layout {
    uint32_t rings[RINGS], stage_bytes[RINGS];
    uint32_t bwd_stats, bwd_stats_bytes; /* of one stage */
    uint32_t exchange;                   /* where consumers that split the dims add up their dots */
    uint32_t control, end;
};

#define CONTROL_BYTES 1536

KERNEL_INLINE struct pass_layout pass_layout(const struct hopper_variant *variant, enum hopper_pass pass)
{
    const struct pass_shape *shape = &variant->passes[pass];
    struct pass_layout layout = {
        .stage_bytes = {shape->step * variant->dim * 2, shape->step * variant->dim_v * 2,
                        shape->rows * (variant->dim + (pass_resident_tensors(pass) - 1) * variant->dim_v) * 2,
                        bias_tile_rows(pass, shape) * bias_tile_columns(pass, shape) * 2},
        .bwd_stats_bytes = pass_keeps_keys(pass) ? shape->step * sizeof(struct bwd_stats) : 0,
    };

    layout.rings[1] = shape->stages[0] * layout.stage_bytes[0];
    layout.rings[2] = layout.rings[1] + shape->stages[1] * layout.stage_bytes[1];
    layout.rings[3] = layout.rings[2] + shape->stages[2] * layout.stage_bytes[2];
    layout.bwd_stats = layout.rings[3] + shape->stages[3] * layout.stage_bytes[3];
    layout.exchange = layout.bwd_stats + shape->stages[0] * layout.bwd_stats_bytes;
    layout.control = layout.exchange +
                     pass_splits_dims(shape) * shape->consumers * shape->rows * shape->step * sizeof(float);
    layout.end = layout.control + CONTROL_BYTES;
    return layout;
}

/* The order of a pass's work tiles. A batch head is one head of one sequence on the resident side, and a work
 * tile is one block's worth of its rows. Batch heads go in sections, whose streamed tensors stay in the L2
 * cache; within a section, the longest work tiles come first, so that the short ones fill the gaps at the
 * end.
 *
 * If the last work tiles would leave most blocks idle, each is split: it is listed `splits` times, each time
 * with a share of its steps. */
struct work_order {
    uint32_t sequences, heads, head_tiles;
    struct divisor section_tiles;
    struct divisor section_heads, last_section_heads; /* the last section may have fewer */
    uint32_t last_rows_first;
    uint32_t sequences_fastest; /* the sequences share a bias, which then stays in the L2 cache */
    struct divisor fastest;     /* how many sequences there are if so, and else how many heads */
    uint32_t unsplit;
    struct divisor splits;
};

struct work_place {
    int32_t sequence, head, row;
    int32_t partial; /* its number among all the splits; negative if the work tile is whole */
};

KERNEL_INLINE struct work_place work_place(const struct work_order *order, int rows, uint32_t index)
{
    int32_t partial = (int32_t)(index - order->unsplit);
    uint32_t tile = partial < 0 ? index : order->unsplit + quotient_by((uint32_t)partial, order->splits);
    uint32_t first_head = quotient_by(tile, order->section_tiles) * order->section_heads.value;
    bool is_last = first_head + order->section_heads.value > order->sequences * order->heads;
    struct divisor heads = order->section_heads;

    if (is_last)
        heads = order->last_section_heads;

    uint32_t within = tile - first_head * order->head_tiles, rank = quotient_by(within, heads);
    uint32_t batch_head = first_head + remainder_by(within, heads);
    uint32_t fast = remainder_by(batch_head, order->fastest), slow = quotient_by(batch_head, order->fastest);

    return (struct work_place){
        .sequence = (int32_t)(order->sequences_fastest ? fast : slow),
        .head = (int32_t)(order->sequences_fastest ? slow : fast),
        .row = (int32_t)(order->last_rows_first ? order->head_tiles - 1 - rank : rank) * rows,
        .partial = partial,
    };
}

/* A split leaves a row of floats for each resident row. These count floats from the row's start. */
struct partial_layout {
    int dx, values;
    int stats; /* the forward pass's max and sum */
    int end;
};

KERNEL_INLINE struct partial_layout partial_layout(const struct hopper_variant *variant,
                                                   enum hopper_pass pass)
{
    int values = pass_has_dx(pass) * variant->dim, stats = values + pass_has_values(pass) * variant->dim_v;

    /* Rows stay aligned to the L2 cache's sectors. */
    return (struct partial_layout){0, values, stats, stats + (pass == HOPPER_FORWARD ? 8 : 0)};
}

KERNEL_INLINE int32_t pass_resident_length(enum hopper_pass pass, const struct span *span)
{
    return pass_keeps_keys(pass) ? span->keys : span->queries;
}

KERNEL_INLINE int32_t pass_streamed_length(enum hopper_pass pass, const struct span *span)
{
    return pass_keeps_keys(pass) ? span->queries : span->keys;
}

/* The streamed rows that meet any of these resident rows. */
KERNEL_INLINE struct range pass_reach(enum hopper_pass pass, const struct span *span, struct range resident)
{
    return pass_keeps_keys(pass) ? span_queries_seeing(span, resident) : span_keys_seen(span, resident);
}

/* Dropout's bits are kept in tiles of 64 x 64 scores, [sequence][head][query][key]. A tile has a word from
 * each thread of the warpgroup that drew it. */
KERNEL_INLINE uint32_t keep_tiles(int64_t length)
{
    return DIV_UP((uint32_t)length, WARPGROUP_ROWS);
}

#define KEEP_TILE_BYTES (WARPGROUP_THREADS * sizeof(uint32_t))

enum pass_map {
    MAP_RESIDENT,                  /* two */
    MAP_STREAM = MAP_RESIDENT + 2, /* two */
    MAP_BWD_STATS = MAP_STREAM + 2,
    MAP_BIAS,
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
    struct mask_table table;
    struct view bwd_stats; /* fp32 (batch, head, row), in the workspace */
    struct work_order order;
    struct divisor group; /* query heads to a KV head */
    struct span span;     /* of every sequence, if the job has no index tables */
    uint32_t has_index_tables;
    uint32_t first_work, work_count; /* of this launch */
    uint64_t counter;                /* blocks claim work tiles from it, and leave it zero; 0: round robin */
    uint64_t partials;               /* the splits' results, in the workspace */
    uint64_t keep_bits; /* where the dkdv pass leaves dropout's bits for the dq pass; 0: both draw them */
    uint32_t plain;     /* no softcap and no ALiBi, and the scale is positive and of ordinary size */
};

/* The small kernels that come before or after a pass. */
#define SMALL_THREADS 256
#define SMALL_WARPS (SMALL_THREADS / 32)
#define BWD_STATS_LANES 8 /* that share a row */
#define BWD_STATS_WARP_ROWS 32
#define VECTOR_ELEMENTS 8 /* of 16 bits, in one load or store */
#define MERGE_COLUMNS 4   /* of each thread */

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

struct merge_arguments {
    struct job job;
    struct view dx, values; /* the pass's results */
    struct work_order order;
    struct partial_layout layout;
    uint64_t partials;
    uint32_t rows;   /* of a work tile */
    uint32_t length; /* of the resident side */
};
