/* The kernels that only move memory: copy, zero, checksum, append, merge, the dropout mask and poison. They
 * are one module, since together they are smaller than one attention kernel. */
#include "kernels/checksum.h"
#include "kernels/gpu/block_sum.h"
#include "kernels/gpu/small/arguments.h"
#include "kernels/gpu/target.h"

#define poison_any wave_any
#include "kernels/poison.h"

#define LOG2E 1.44269504088896340736f
#define LN2 0.69314718055994530942f

/* A thread takes this many neighbouring columns of a row, which for a 16-bit type is one 16-byte access. */
#define CHUNK 8

#define AT(type, address) (*(GLOBAL type *)(uintptr_t)(address))

KERNEL_INLINE uint64_t first_item_of_thread(const struct grid *grid)
{
    return grid->first + (uint64_t)block_index() * SMALL_THREADS + thread_index();
}

/* Takes the innermost digit off a mixed-radix number. */
KERNEL_INLINE int32_t take_digit(uint64_t *item, uint64_t radix)
{
    uint64_t digit = *item % radix; // NOLINT(clang-analyzer-core.DivideZero): then there is no item

    *item /= radix;
    return (int32_t)digit;
}

KERNEL void small_copy(struct copy_arguments arguments)
{
    const struct grid *grid = &arguments.grid;

    for (uint64_t item = first_item_of_thread(grid); item < grid->end; item += grid->step) {
        struct copy_place place = copy_locate(&arguments.copy, item);

        if (arguments.copy.unit == 16)
            AT(u32x4, place.dst) = AT(const u32x4, place.src);
        else if (arguments.copy.unit == 8)
            AT(uint64_t, place.dst) = AT(const uint64_t, place.src);
        else if (arguments.copy.unit == 4)
            AT(uint32_t, place.dst) = AT(const uint32_t, place.src);
        else if (arguments.copy.unit == 2)
            AT(uint16_t, place.dst) = AT(const uint16_t, place.src);
        else
            AT(uint8_t, place.dst) = AT(const uint8_t, place.src);
    }
}

KERNEL void small_zero(struct copy_arguments arguments)
{
    const struct grid *grid = &arguments.grid;

    for (uint64_t item = first_item_of_thread(grid); item < grid->end; item += grid->step) {
        const uint64_t address = copy_locate(&arguments.copy, item).dst;

        for (uint32_t byte = 0; byte < arguments.copy.unit; byte++)
            AT(uint8_t, address + byte) = 0;
    }
}

/* Of up to 8 bytes at any address. */
KERNEL_INLINE uint64_t word_of_bytes(uint64_t address, uint64_t end)
{
    uint64_t word = 0;

    for (uint32_t i = 0; i < sizeof word && address + i < end; i++)
        word |= (uint64_t)AT(const uint8_t, address + i) << 8 * i;
    return word;
}

KERNEL void small_checksum(struct checksum_arguments arguments)
{
    const GLOBAL uint64_t *range = &AT(const uint64_t, arguments.ranges) + 2 * (uint64_t)block_index();
    const uint64_t address = range[0], bytes = range[1], aligned = address % 8 == 0 ? bytes / 8 : 0;
    uint64_t sum = 0, place = thread_index();

    _Pragma("unroll 4") for (; place < aligned; place += SMALL_THREADS) sum +=
        checksum_term(AT(const uint64_t, address + 8 * place), place);
    for (; 8 * place < bytes; place += SMALL_THREADS)
        sum += checksum_term(word_of_bytes(address + 8 * place, address + bytes), place);
    BLOCK_SUM(sum, SMALL_THREADS);
    if (thread_index() == 0)
        (&AT(uint64_t, arguments.sums))[block_index()] = sum;
}

/* An item is a part. */
KERNEL void small_poison(struct job_arguments arguments)
{
    poison_part(&arguments.job, (struct poison_thread){.part = (int32_t)block_index(),
                                                       .parts = (int32_t)arguments.grid.end,
                                                       .index = (int32_t)thread_index(),
                                                       .count = SMALL_THREADS,
                                                       .lane = (int32_t)lane_index(),
                                                       .lanes = WAVE_LANES});
}

struct chunk {
    float column[CHUNK];
};

/* Whether `columns` elements from `index` on are one aligned 16-byte word. */
KERNEL_INLINE bool chunk_is_word(const struct view *view, int64_t index, int32_t columns)
{
    return columns >= CHUNK && view->type != TYPE_FP32 && view->column == 1 &&
           (view->address + 2 * (uint64_t)index) % 16 == 0;
}

KERNEL_INLINE struct chunk chunk_load(const struct view *view, int64_t index, int32_t columns)
{
    struct chunk chunk;

    if (chunk_is_word(view, index, columns)) {
        u32x4 word = AT(const u32x4, view->address + 2 * (uint64_t)index);

        UNROLL
        for (int i = 0; i < CHUNK; i++) {
            uint16_t bits = (uint16_t)(word[i / 2] >> (i % 2 * 16));

            chunk.column[i] = view->type == TYPE_FP16 ? fp16_to_float(bits) : bf16_to_float(bits);
        }
        return chunk;
    }
    UNROLL
    for (int i = 0; i < CHUNK; i++)
        chunk.column[i] = i < columns ? view_load(view, index + i * view->column) : 0;
    return chunk;
}

KERNEL_INLINE void chunk_store(const struct view *view, int64_t index, int32_t columns, struct chunk chunk)
{
    if (chunk_is_word(view, index, columns)) {
        u32x4 word;

        UNROLL
        for (int i = 0; i < CHUNK; i += 2)
            word[i / 2] = view->type == TYPE_FP16 ? pack_fp16(chunk.column[i], chunk.column[i + 1])
                                                  : pack_bf16(chunk.column[i], chunk.column[i + 1]);
        AT(u32x4, view->address + 2 * (uint64_t)index) = word;
        return;
    }
    UNROLL
    for (int i = 0; i < CHUNK; i++)
        if (i < columns)
            view_store(view, index + i * view->column, chunk.column[i]);
}

/* Half of a block copies a row of keys, and the other half the row of values. */
KERNEL_INLINE void append_half(const struct view *from, const struct view *to, int32_t heads, int32_t dim,
                               struct key_place source, struct key_place place)
{
    const int32_t half = SMALL_THREADS / 2, chunks = DIV_UP(dim, CHUNK);

    for (int64_t i = thread_index() % half; i < (int64_t)heads * chunks; i += half) {
        const int64_t head = i / chunks;
        const int32_t column = (int32_t)(i % chunks) * CHUNK;

        chunk_store(to, view_index(to, place.batch, head, place.row, column), dim - column,
                    chunk_load(from, view_index(from, source.batch, head, source.row, column), dim - column));
    }
}

/* An item is one new row. Each thread checks what it reads of the index tables for itself, so threads that
 * disagree do no harm. */
KERNEL_INLINE void append_item(const struct job *job, uint64_t item)
{
    struct key_place source, place;

    if (!append_locate(job, (int64_t)item, &source, &place))
        return;
    if (thread_index() < SMALL_THREADS / 2)
        append_half(&job->k_new, &job->k, job->kv_heads, (int32_t)job->dim, source, place);
    else
        append_half(&job->v_new, &job->v, job->kv_heads, (int32_t)job->dim_v, source, place);
}

KERNEL void small_append(struct job_arguments arguments)
{
    const struct grid *grid = &arguments.grid;

    for (uint64_t item = grid->first + block_index(); item < grid->end; item += grid->step)
        append_item(&arguments.job, item);
}

KERNEL void small_append_batch(struct append_batch_arguments arguments)
{
    const struct job *job =
        (const struct job *)&AT(const char, arguments.jobs[block_index() / arguments.blocks_each]);
    const uint64_t end = (uint64_t)append_rows(job);

    for (uint64_t item = block_index() % arguments.blocks_each; item < end; item += arguments.blocks_each)
        append_item(job, item);
}

struct row {
    int32_t batch, head, index;
};

#define ROW_AT(view, row) (*VIEW_AT(float, view, (row).batch, (row).head, (row).index, 0))

struct denominator {
    float max, sum;
};

KERNEL_INLINE struct denominator denominator_load(const struct row_stats *stats, struct row row)
{
    return (struct denominator){ROW_AT(&stats->max, row),
                                view_is_present(&stats->sum) ? ROW_AT(&stats->sum, row) : 1};
}

/* Its sum, were its maximum `max`. */
KERNEL_INLINE float denominator_under(struct denominator part, float max)
{
    return part.max == -INFINITE ? 0 : part.sum * fast_exp2((part.max - max) * LOG2E);
}

KERNEL_INLINE void denominator_store(const struct job *job, struct row row, struct denominator whole)
{
    if (view_is_present(&job->lse))
        ROW_AT(&job->lse, row) = whole.max + fast_log2(whole.sum) * LN2;
    if (view_is_present(&job->stats.max)) {
        ROW_AT(&job->stats.max, row) = whole.max;
        ROW_AT(&job->stats.sum, row) = whole.sum;
    }
}

/* A part with no weight is left unread, since it may hold anything. */
KERNEL_INLINE void merge_add(struct chunk *sum, const struct view *part, float weight, struct row row,
                             int32_t column, int32_t columns)
{
    if (weight == 0)
        return;

    struct chunk chunk = chunk_load(part, view_index(part, row.batch, row.head, row.index, column), columns);
    UNROLL
    for (int i = 0; i < CHUNK; i++)
        sum->column[i] += weight * chunk.column[i];
}

KERNEL_INLINE void merge_row(const struct job *job, struct row row, struct denominator a,
                             struct denominator b)
{
    const int32_t lane = thread_index() % MERGE_ROW_THREADS, dim = (int32_t)job->dim_v;
    const float max = MAX(a.max, b.max), share_a = denominator_under(a, max),
                share_b = denominator_under(b, max);
    const float sum = share_a + share_b, scale = sum == 0 ? 0 : 1 / sum;

    for (int32_t column = lane * CHUNK; column < dim; column += MERGE_ROW_THREADS * CHUNK) {
        struct chunk chunk = {{0}};

        merge_add(&chunk, &job->parts[0].out, share_a * scale, row, column, dim - column);
        merge_add(&chunk, &job->parts[1].out, share_b * scale, row, column, dim - column);
        chunk_store(&job->out, view_index(&job->out, row.batch, row.head, row.index, column), dim - column,
                    chunk);
    }
    if (lane == 0)
        denominator_store(job, row, (struct denominator){max, sum});
}

KERNEL void small_merge(struct job_arguments arguments)
{
    const struct grid *grid = &arguments.grid;
    const struct job *job = &arguments.job;

    for (uint64_t first = grid->first + (uint64_t)block_index() * MERGE_BLOCK_ROWS; first < grid->end;
         first += grid->step) {
        uint64_t item = first + thread_index() / MERGE_ROW_THREADS;
        const bool inside = item < grid->end;
        struct denominator a = {0, 0}, b = {0, 0};
        struct row row;

        row.index = take_digit(&item, (uint64_t)job->seq_q);
        row.head = take_digit(&item, (uint64_t)job->heads);
        row.batch = (int32_t)item;
        if (inside) {
            a = denominator_load(&job->parts[0].stats, row);
            b = denominator_load(&job->parts[1].stats, row);
        }
        /* The result's statistics may overwrite a part's. */
        block_barrier();
        if (inside)
            merge_row(job, row, a, b);
    }
}

KERNEL_INLINE void dropout_mask_item(const struct job *job, uint64_t item)
{
    const int32_t nth_group = take_digit(&item, dropout_mask_groups(job));
    const int32_t query = take_digit(&item, (uint64_t)job->seq_q),
                  head = take_digit(&item, (uint64_t)job->heads);
    const struct span span = span_of_dropout_mask(job, (int32_t)item);

    if (query >= span.queries)
        return;

    const int64_t group = (span.k_start >> DROPOUT_GROUP_BITS) + nth_group;
    const uint32_t kept = dropout_keep_group(dropout_key(job, span.index, head), job->dropout_threshold,
                                             span.q_start + query, group);
    for (int n = 0; n < DROPOUT_GROUP; n++) {
        const int64_t key = group * DROPOUT_GROUP + n - span.k_start;

        if (key >= 0 && key < span.keys)
            *VIEW_AT(uint8_t, &job->keep, span.index, head, query, key) = kept >> n & 1;
    }
}

KERNEL void small_dropout_mask(struct job_arguments arguments)
{
    const struct grid *grid = &arguments.grid;

    for (uint64_t item = first_item_of_thread(grid); item < grid->end; item += grid->step)
        dropout_mask_item(&arguments.job, item);
}
