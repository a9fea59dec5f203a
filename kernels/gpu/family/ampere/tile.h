/* The tile layer on mma.sync, for NVIDIA's sm_80 and later. A tile is two m16n8k16 results side by side:
 *
 *                     columns 2t, 2t + 1    columns 2t + 8, 2t + 9        g = lane / 4
 *     row g           elements 0, 1         elements 4, 5                 t = lane % 4
 *     row g + 8       elements 2, 3         elements 6, 7
 *
 * A dot product may take its dims in any order, so lane t takes chunk t of both operands whole. */
#pragma once

#define TILE_COPIES_ASYNC
#define TILE_LOADS_PAIRS
#define WEIGHT_EXCESS 0.0F

#define TILE_ELEMENTS 8
#define TILE_RUN 2
#define LANE_ROWS 2
#define ROW_LANES 4
#define ROW_LANES_APART 1
#define TILE_DEPTH 32
#define FRAG_CHUNKS 2
#define FRAG_LANES WAVE_LANES

/* One LDS tile serves both products. It starts on a line, and so do its rows: cp.async reads a line of global
 * memory in pieces, some of them twice, unless it goes to one line of shared memory. */
#define LINE_BYTES 128
#define LDS_PITCH (LDS_DIM * 2)
#define B_TILE_BYTES(rows) ((rows) * LDS_PITCH)
#define V_TILE_BYTES(rows) B_TILE_BYTES(rows)

typedef f32x8 tile_t;

struct frag_a {
    u32x4 chunk[FRAG_CHUNKS];
};

struct frag_b {
    u32x4 half[2];
};

struct frag_p {
    u32x4 words;
};

struct frag_v {
    u32x4 words;
};

KERNEL_INLINE int element_row(int e)
{
    return e / 2 % 2;
}

KERNEL_INLINE int element_column(int e)
{
    return e / 4 * 8 + e % 2;
}

KERNEL_INLINE uint32_t lane_row(int r)
{
    return lane_index() / 4 + 8 * r;
}

KERNEL_INLINE uint32_t lane_column(void)
{
    return lane_index() % 4 * 2;
}

KERNEL_INLINE int frag_a_row(int i)
{
    return i;
}

KERNEL_INLINE uint32_t frag_a_chunk(int i)
{
    (void)i;
    return lane_index() % 4;
}

/* Each of eight rows permutes the chunks of a line in its own way. That puts a chunk of all eight in
 * different banks, as ldmatrix needs, and those of neighbours half the banks apart, as frag_b_load() needs.
 */
KERNEL_INLINE uint32_t b_tile_offset(uint32_t row, uint32_t chunk)
{
    return row * LDS_PITCH + (chunk ^ ((row & 1) * 4 + (row >> 1 & 3))) * CHUNK_BYTES;
}

/* The chunk that is `rows` and `chunks` past another, whose own row and chunk have none of their bits. Unlike
 * offsets from the LDS tile's start, these take no registers between one step and the next. */
KERNEL_INLINE SHARED char *b_tile_move(const SHARED char *from, uint32_t rows, uint32_t chunks)
{
    uint32_t offset = b_tile_offset(rows, chunks), within = offset % LINE_BYTES;

    return (SHARED char *)(uintptr_t)((uint32_t)(uintptr_t)from ^ within) + (offset - within);
}

KERNEL_INLINE void v_tile_store(SHARED char *lds_tile, uint32_t row, uint32_t chunk,
                                const struct patch *patch)
{
    FOR_EACH (i, PATCH_ROWS)
        *(SHARED u32x4 *)(lds_tile + b_tile_offset(row + i, chunk)) = patch->chunk[i];
}

/* Each digit of `selector` names a byte of the two words. With 8 added, it gives that byte's sign in every
 * bit. */
KERNEL_INLINE uint32_t permute_bytes(uint32_t first, uint32_t second, uint32_t selector)
{
    return (uint32_t)__nvvm_prmt((int)first, (int)second, (int)selector);
}

KERNEL_INLINE uint32_t high_halves(uint32_t first, uint32_t second)
{
    return permute_bytes(first, second, 0x7632);
}

KERNEL_INLINE uint32_t interleave_bytes(uint32_t first, uint32_t second, int half)
{
    return permute_bytes(first, second, half ? 0x7362 : 0x5140);
}

KERNEL_INLINE uint32_t shared_address(const SHARED void *pointer)
{
    return (uint32_t)(uintptr_t)pointer;
}

KERNEL_INLINE struct frag_b frag_b_load(const SHARED char *lds_tile, uint32_t tile, uint32_t depth)
{
    const SHARED char *first = lds_tile + b_tile_offset(lane_index() / 4, lane_index() % 4);
    struct frag_b frag_b;

    FOR_EACH (half, 2)
        frag_b.half[half] =
            *(const SHARED u32x4 *)b_tile_move(first, tile * TILE + half * 8, depth * TILE_DEPTH / CHUNK);
    return frag_b;
}

KERNEL_INLINE struct frag_v frag_v_load(const SHARED char *lds_tile, uint32_t tile, uint32_t dim_tile)
{
    const SHARED char *first = lds_tile + b_tile_offset(lane_index() % 16, lane_index() / 16);
    uint32_t a, b, c, d;

    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                     : "r"(shared_address(b_tile_move(first, tile * TILE, dim_tile * TILE / CHUNK)))
                     : "memory");
    return (struct frag_v){{a, b, c, d}};
}

/* A tile of 16-bit numbers, in which chunk n is half n / 16 of row n % 16, or of that column if `transposed`.
 * Word i of the result has elements 2i and 2i + 1. */
KERNEL_INLINE u32x4 tile_pairs_load(const SHARED u32x4 *chunks, bool transposed)
{
    const uint32_t address = shared_address(chunks + lane_index());
    uint32_t a, b, c, d;

    if (transposed)
        __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(a), "=r"(c), "=r"(b), "=r"(d)
                         : "r"(address)
                         : "memory");
    else
        __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                         : "r"(address)
                         : "memory");
    return (u32x4){a, b, c, d};
}

#define MMA(type)                                                             \
    __asm__("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "    \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
            : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                          \
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

KERNEL_INLINE f32x4 mma(f32x4 c, u32x4 a, u32x2 b)
{
    float c0 = c.x, c1 = c.y, c2 = c.z, c3 = c.w;

    if (TILE_FP16)
        MMA("f16");
    else
        MMA("bf16");
    return (f32x4){c0, c1, c2, c3};
}

/* An instruction takes its four registers from both rows in turn. */
KERNEL_INLINE void frag_a_arrange(u32x4 *chunks)
{
    u32x4 upper = chunks[0], lower = chunks[1];

    chunks[0] = (u32x4){upper.x, lower.x, upper.y, lower.y};
    chunks[1] = (u32x4){upper.z, lower.z, upper.w, lower.w};
}

KERNEL_INLINE tile_t mma_abt(tile_t scores, const struct frag_a *frag_a, const struct frag_b *frag_b)
{
    scores.lo = mma(scores.lo, frag_a->chunk[0], frag_b->half[0].lo);
    scores.hi = mma(scores.hi, frag_a->chunk[0], frag_b->half[1].lo);
    scores.lo = mma(scores.lo, frag_a->chunk[1], frag_b->half[0].hi);
    scores.hi = mma(scores.hi, frag_a->chunk[1], frag_b->half[1].hi);
    return scores;
}

KERNEL_INLINE struct frag_p frag_p_of(tile_t tile)
{
    struct frag_p weights;

    FOR_EACH (i, 4)
        weights.words[i] = pack_operands(tile[2 * i], tile[2 * i + 1]);
    return weights;
}

KERNEL_INLINE tile_t mma_ab(tile_t acc, const struct frag_p *weights, const struct frag_v *frag_v)
{
    acc.lo = mma(acc.lo, weights->words, frag_v->words.lo);
    acc.hi = mma(acc.hi, weights->words, frag_v->words.hi);
    return acc;
}

KERNEL_INLINE uint64_t wave_read_address(uint64_t address, uint32_t lane)
{
    return (uint64_t)wave_read((uint32_t)(address >> 32), lane) << 32 | wave_read((uint32_t)address, lane);
}

struct packed_run {
    uint32_t column, words[2];
};

/* Neighbouring lanes swap a word, so that one store of a row's four lanes fills a sector of 32 bytes. */
KERNEL_INLINE struct packed_run tile_pack_row(tile_t tile, int r)
{
    const bool odd = lane_index() % 2;
    const uint32_t low = pack_operands(tile[2 * r], tile[2 * r + 1]),
                   high = pack_operands(tile[2 * r + 4], tile[2 * r + 5]);
    const uint32_t other = wave_read(odd ? low : high, lane_index() ^ 1);

    return (struct packed_run){lane_column() + (odd ? 6 : 0), {odd ? other : low, odd ? high : other}};
}

/* Copies from global to shared memory that pass through no register. They are waited for in groups. */

KERNEL_INLINE void copy_chunk_async(SHARED char *to, const GLOBAL char *from)
{
    __asm__ volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
                     : "memory");
}

KERNEL_INLINE void copy_chunk_or_zeros_async(SHARED char *to, const GLOBAL char *from, bool zeros)
{
    __asm__ volatile("{ .reg .pred zeros; setp.ne.u32 zeros, %2, 0;"
                     "  cp.async.cg.shared.global [%0], [%1], 16, zeros; }" ::"r"(shared_address(to)),
                     "l"(from), "r"((uint32_t)zeros)
                     : "memory");
}

KERNEL_INLINE void copy_half_chunk_async(SHARED char *to, const GLOBAL char *from)
{
    __asm__ volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_address(to)), "l"(from)
                     : "memory");
}

KERNEL_INLINE void copy_float_async(SHARED float *to, const GLOBAL float *from)
{
    __asm__ volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
                     : "memory");
}

KERNEL_INLINE void copies_end_group(void)
{
    __asm__ volatile("cp.async.commit_group;" ::: "memory");
}

/* Until all but the last `pending` groups, a constant, have arrived. */
#define COPIES_AWAIT(pending) __asm__ volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory")
