/* The whole backward pass of short sequences, such as the windows of a vision transformer, in one kernel. A
 * block has all the scores of one head of a sequence, so it computes them once and gives dq, dk and dv. It
 * goes through its split of the sequences in order, and sums dbias as it goes.
 *
 * There are as many keys as queries, and a KV head for each query head, so the rows of all three results are
 * numbered alike. */
#include "kernels/gpu/attention/short_backward.h"

#include "kernels/gpu/attention/pair.h"
#include "kernels/gpu/attention/result.h"

enum {
    SHORT_STEPS = SHORT_LENGTH / STEP,
    OPERAND_CHUNKS = DIM / CHUNK,
    OPERAND_PATCHES = SHORT_LENGTH / PATCH_ROWS * OPERAND_CHUNKS,
};

/* The second operands of the products that give dq, dk and dv. */
enum operand {
    OPERAND_K,
    OPERAND_Q,
    OPERAND_DOUT,
    OPERANDS,
};

struct memory {
    struct header header;
    struct pair_memory pair;
    char v_tiles[OPERANDS][SHORT_STEPS][V_TILE_BYTES(STEP)] __attribute__((aligned(128)));
    float transposed[SHORT_LENGTH][SHORT_LENGTH + 1];
};

_Static_assert(!PAIRED && BLOCK_ROWS == SHORT_LENGTH,
               "a block holds all the queries, and a wave their P and dS");
_Static_assert(sizeof(struct memory) <= SHORT_SHARED_KIB(WAVE_LANES) * KIB,
               "short_backward.h must allow the kernel's shared memory");

/* A wave's rows against all the columns. */
struct row_scores {
    struct scores step[SHORT_STEPS];
};

#define FOR_EACH_ROW_SCORE(s, c, e) \
    FOR_EACH (s, SHORT_STEPS)       \
        FOR_EACH (c, COLUMN_TILES)  \
            FOR_EACH (e, TILE_ELEMENTS)

KERNEL_INLINE uint32_t score_row(const struct block *block, int e)
{
    return wave_first_row(block) + lane_row(element_row(e));
}

/* Rows and dims past the end are the last ones again. */
KERNEL_INLINE void operands_stage(const struct block *block, SHARED struct memory *memory)
{
    const struct job *job = block->job;

    FOR_EACH (round, DIV_UP(OPERANDS * OPERAND_PATCHES, THREADS)) {
        const uint32_t number = round * THREADS + thread_index();

        if (number >= OPERANDS * OPERAND_PATCHES)
            continue;

        const uint32_t operand = number / OPERAND_PATCHES;
        const uint32_t row = number % OPERAND_PATCHES / OPERAND_CHUNKS * PATCH_ROWS,
                       chunk = number % OPERAND_CHUNKS;
        const struct view *view = operand == OPERAND_K   ? &job->k
                                  : operand == OPERAND_Q ? &job->q
                                                         : &job->dout;
        const int32_t dim = MIN((int32_t)chunk * CHUNK, side_dims(job, operand == OPERAND_DOUT) - CHUNK);
        const GLOBAL uint16_t *first =
            VIEW_AT(const uint16_t, view, block->block_tile->span.index, block->block_tile->kv_head, 0, dim);
        struct patch patch;

        FOR_EACH (i, PATCH_ROWS)
            patch.chunk[i] =
                *(const GLOBAL u32x4 *)(first + MIN((int32_t)row + i, (int32_t)job->seq_q - 1) * view->row);

        v_tile_store(memory->v_tiles[operand][row / STEP], row % STEP, chunk, &patch);
    }
}

KERNEL_INLINE void transposed_store(const struct block *block, SHARED struct memory *memory, int32_t first,
                                    const struct scores *scores)
{
    FOR_EACH_SCORE (t, c, e)
        memory->transposed[score_column(first, c, e)][score_row(block, e)] = scores->tile[t][c][e];
}

/* The wave gets the keys that have its queries' numbers. Keys past the end may get anything. */
KERNEL_INLINE struct row_scores transposed_load(const struct block *block, const SHARED struct memory *memory)
{
    struct row_scores scores;

    FOR_EACH_ROW_SCORE (s, c, e)
        scores.step[s].tile[0][c][e] = memory->transposed[score_row(block, e)][score_column(s * STEP, c, e)];
    return scores;
}

/* Stores P transposed, and gives dS. Both are 2^BWD_P_EXPONENT too large, and zero for queries past the end.
 */
KERNEL_INLINE void scores_compute(const struct block *block, SHARED struct memory *memory,
                                  struct row_scores *ds)
{
    struct pair pair;
    bool real[LANE_ROWS];

    pair_load_resident(&pair, block, &memory->pair);
    pair_open(&pair, block, &memory->pair, block->block_tile->kv_head,
              range_uniform(block->block_tile->columns));
    operands_stage(block, memory);
    FOR_EACH (r, LANE_ROWS)
        real[r] = resident_row(block, 0, r).real;
    stream_await_first();

    *ds = (struct row_scores){0};
    FOR_EACH (s, SHORT_STEPS)
        if (!steps_remain(&pair.stream.steps))
            transposed_store(block, memory, s * STEP, &ds->step[s]);
    NO_UNROLL for (; steps_remain(&pair.stream.steps); stream_advance(&pair.stream))
    {
        struct sent_weights sent;
        struct scores scores;

        steps_look_ahead(&pair.stream.steps, block, 0);
        scoring_await(&pair.scoring);
        stream_mma_abt(&pair.stream, block, &pair.resident[0], 0, &scores);
        pair_probabilities(&pair, block, &sent, &scores);
        resident_mma_abt(block, &pair.resident[1], stream_b_tiles(&pair.stream, 1), 1, &scores);
        stream_barrier(&pair.stream, block);
        pair_differentiate(&pair, block, &sent, &scores);

        const int32_t first = steps_column(&pair.stream.steps, 0);
        FOR_EACH_SCORE (t, c, e) {
            sent.kept.tile[t][c][e] = real[element_row(e)] ? sent.kept.tile[t][c][e] : 0;
            scores.tile[t][c][e] = real[element_row(e)] ? scores.tile[t][c][e] : 0;
        }
        transposed_store(block, memory, first, &sent.kept);
        FOR_EACH (s, SHORT_STEPS)
            FOR_EACH (c, COLUMN_TILES)
                ds->step[s].tile[0][c] = first == s * STEP ? scores.tile[0][c] : ds->step[s].tile[0][c];
    }
}

/* The power of two that takes a row's largest weight near the top of fp16's range. */
KERNEL_INLINE float row_scale(const struct row_scores *weights, int r)
{
    float magnitude = 0x1p-49F;

    FOR_EACH_ROW_SCORE (s, c, e)
        if (element_row(e) == r)
            magnitude = __builtin_fmaxf(magnitude, __builtin_fabsf(weights->step[s].tile[0][c][e]));
    return BIT_CAST(float, BIT_CAST(uint32_t, 0x1p14F * fast_reciprocal(row_max(magnitude))) & 0x7F800000);
}

KERNEL_INLINE void gradient_store(const struct block *block, const SHARED struct memory *memory,
                                  const struct row_scores *weights, enum operand operand,
                                  const struct view *result)
{
    const float factor = (operand == OPERAND_DOUT ? 1 : block->job->scale) / (1 << BWD_P_EXPONENT(TYPE));
    float scales[LANE_ROWS], factors[LANE_ROWS];
    struct acc acc = {0};

    FOR_EACH (r, LANE_ROWS) {
        const float scale = TILE_FP16 ? row_scale(weights, r) : 1;

        scales[r] = scale * (1 + WEIGHT_EXCESS);
        factors[r] = TILE_FP16 ? factor * fast_reciprocal(scale) : factor;
    }
    FOR_EACH (s, SHORT_STEPS) {
        struct scores scaled;

        FOR_EACH (c, COLUMN_TILES)
            scaled.tile[0][c] = weights->step[s].tile[0][c] * tile_of_rows(scales);
        planes_mma_ab(block, &scaled, memory->v_tiles[operand][s], 0, &acc);
    }
    acc_scale(&acc, 0, factors);
    acc_store(block, &acc, result, side_dims(block->job, operand == OPERAND_DOUT));
}

/* A dbias that is summed over sequences has a part for each split in their place. */
KERNEL_INLINE void dbias_store(const struct block *block, int32_t split, int32_t head,
                               const struct row_scores *totals)
{
    const struct job *job = block->job;

    FOR_EACH_ROW_SCORE (s, c, e) {
        const int32_t query = (int32_t)score_row(block, e), key = score_column(s * STEP, c, e);

        if (MAX(query, key) < (int32_t)job->seq_q)
            view_store(&job->dbias, view_index(&job->dbias, split, head, query, key),
                       totals->step[s].tile[0][c][e] / (1 << BWD_P_EXPONENT(TYPE)));
    }
}

KERNEL void attention(struct attention_arguments arguments)
{
    SHARED struct memory *memory = (SHARED struct memory *)gpu_shared;
    const struct block block = block_open(&memory->header, &arguments, KERNEL_ARGUMENTS(attention));
    const struct job *job = block.job;
    uint32_t split = block.number;
    const int32_t head = (int32_t)digit_take(&split, (uint32_t)job->heads), length = (int32_t)job->seq_q;
    struct row_scores totals = {0};

    for (int32_t sequence = (int32_t)split; sequence < job->count;
         sequence += (int32_t)block.entry->grid.splits) {
        struct row_scores weights;

        if (thread_index() == 0)
            memory->header.block_tile = (struct block_tile){.span = span_of(job, sequence),
                                                            .kv_head = head,
                                                            .heads = {head, head + 1},
                                                            .indexes = {0, length},
                                                            .columns = {0, length}};
        shared_barrier();
        scores_compute(&block, memory, &weights);
        FOR_EACH (s, SHORT_STEPS)
            FOR_EACH (c, COLUMN_TILES)
                totals.step[s].tile[0][c] += weights.step[s].tile[0][c];
        shared_barrier();
        gradient_store(&block, memory, &weights, OPERAND_K, &job->dq);

        const struct row_scores p = transposed_load(&block, memory);
        shared_barrier();
        FOR_EACH (s, SHORT_STEPS)
            transposed_store(&block, memory, s * STEP, &weights.step[s]);
        gradient_store(&block, memory, &p, OPERAND_DOUT, &job->dv);
        shared_barrier();
        weights = transposed_load(&block, memory);
        gradient_store(&block, memory, &weights, OPERAND_Q, &job->dk);
        shared_barrier();
    }
    if (view_is_present(&job->dbias))
        dbias_store(&block, (int32_t)split, head, &totals);
}
