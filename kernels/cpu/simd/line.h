/* A line is a run of a tensor's elements at any stride, such as one key or one row of a bias. This file moves
 * them to and from vectors of floats, and touches no byte beyond them. */
#pragma once

#include "base/strided.h"
#include "kernels/cpu/simd/vector.h"

typedef uint16_t half_vec __attribute__((vector_size(2 * LANES)));
typedef uint8_t byte_vec __attribute__((vector_size(LANES)));

struct line {
    char *at;
    int64_t stride; /* in elements */
    uint32_t type;
};

KERNEL_INLINE struct line line_of(const struct view *view, int64_t batch, int64_t head, int64_t row)
{
    int64_t offset = view_index(view, batch, head, row, 0) * type_size(view->type);

    return (struct line){VIEW_AT(char, view, 0, 0, 0, 0) + offset, view->column, view->type};
}

KERNEL_INLINE struct line line_of_floats(float *floats)
{
    return (struct line){(char *)floats, 1, TYPE_FP32};
}

/* What is left of a line after its first `count` elements. */
KERNEL_INLINE struct line line_after(struct line line, int64_t count)
{
    line.at += count * line.stride * type_size(line.type);
    return line;
}

KERNEL_INLINE uvec halves_widen(half_vec halves)
{
#if defined(__AVX512F__)
    return (uvec)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(__AVX2__)
    return (uvec)_mm256_cvtepu16_epi32((__m128i)halves);
#else
    return __builtin_convertvector(halves, uvec);
#endif
}

KERNEL_INLINE ivec bytes_widen(byte_vec bytes)
{
#if defined(__AVX512F__)
    return (ivec)_mm512_cvtepu8_epi32((__m128i)bytes);
#elif defined(__AVX2__)
    return (ivec)_mm256_cvtepu8_epi32((__m128i){(long long)bytes, 0});
#else
    return __builtin_convertvector(bytes, ivec);
#endif
}

KERNEL_INLINE vec fp16_to_floats(half_vec halves)
{
#if defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)halves);
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__)
    return vcvt_f32_f16((float16x4_t)halves);
#else
    uvec bits = halves_widen(halves);
    ivec size = (ivec)bits & 0x7FFF;
    vec normal = (vec)(((size << 13) + ((127 - 15) << 23)) | ((size >= 0x7C00) & 0x7F800000));

    return (vec)((uvec)vec_select(size < 0x400, vec_from_ints(size) * 0x1p-24f, normal) | bits >> 15 << 31);
#endif
}

KERNEL_INLINE half_vec fp16_from_floats(vec x)
{
#if defined(__AVX512F__)
    return (half_vec)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    return (half_vec)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
    return (half_vec)vcvt_f16_f32(x);
#else
    /* Floats from 0.5 on are as far apart as fp16's denormals, so adding 0.5 rounds one. */
    vec size = vec_abs(x);
    uvec denormal = (uvec)(size + 0.5f) - (uvec)vec_splat(0.5f);
    uvec normal = ((uvec)size - ((127 - 15) << 23) + 0xFFF + ((uvec)size >> 13 & 1)) >> 13;
    ivec beyond = 0x7C00 | (((ivec)size > 0x7F800000) & 0x200);
    vec bits =
        vec_select(size < 0x1p-14f, (vec)denormal, vec_select(size < 0x1p16f, (vec)normal, (vec)beyond));

    return __builtin_convertvector((uvec)bits | (uvec)x >> 31 << 15, half_vec);
#endif
}

KERNEL_INLINE half_vec bf16_from_floats(vec x)
{
#if defined(__AVX512BF16__)
    return (half_vec)_mm512_cvtneps_pbh(x);
#else
    uvec bits = (uvec)x, rounded = bits + 0x7FFF + (bits >> 16 & 1);
    ivec is_nan = (ivec)vec_abs(x) > 0x7F800000;

    return __builtin_convertvector((uvec)vec_select(is_nan, vec_splat(NAN), (vec)rounded) >> 16, half_vec);
#endif
}

/* Converts the elements at the start of `raw`. A bool becomes its byte's value. */
KERNEL_INLINE vec elements_load(const void *raw, uint32_t type)
{
    half_vec halves;
    byte_vec bytes;

    if (type == TYPE_FP32)
        return vec_load(raw);
    if (type == TYPE_BOOL) {
        memcpy(&bytes, raw, sizeof(bytes));
        return vec_from_ints(bytes_widen(bytes));
    }
    memcpy(&halves, raw, sizeof(halves));
    return type == TYPE_FP16 ? fp16_to_floats(halves) : (vec)(halves_widen(halves) << 16);
}

KERNEL_INLINE void elements_store(void *raw, uint32_t type, vec x)
{
    if (type == TYPE_FP32) {
        vec_store(raw, x);
    } else {
        half_vec halves = type == TYPE_FP16 ? fp16_from_floats(x) : bf16_from_floats(x);

        memcpy(raw, &halves, sizeof(halves));
    }
}

/* Both lines are of one type. */
KERNEL_INLINE void line_move(struct line to, struct line from, int count)
{
    int size = type_size(to.type);

    strided_copy_run(to.at, from.at, (struct strided_axis){count, to.stride * size, from.stride * size},
                     size);
}

static __attribute__((noinline)) vec line_gather(char *at, int64_t stride, uint32_t type, int count)
{
    vec raw = {0};

    if (stride == 0 && count > 0) {
        line_move((struct line){(char *)&raw, 1, type}, (struct line){at, 1, type}, 1);
        return vec_select(vec_lanes() < count, vec_splat(elements_load(&raw, type)[0]), vec_splat(0));
    }
    line_move((struct line){(char *)&raw, 1, type}, (struct line){at, stride, type}, CLAMP(count, 0, LANES));
    return elements_load(&raw, type);
}

/* The vector at element `first` of a line of `length` elements, with zeros past its end. */
KERNEL_INLINE vec line_load(struct line line, int first, int length)
{
    char *at = line_after(line, first).at;
    int count = length - first;

    if (__builtin_expect(line.stride == 1 && count >= LANES, 1))
        return elements_load(at, line.type);
#if defined(__AVX512F__)
    if (line.stride == 1) {
        __m512i raw = _mm512_maskz_loadu_epi8((1ULL << MAX(count, 0) * type_size(line.type)) - 1, at);

        return elements_load(&raw, line.type);
    }
#endif
    return line_gather(at, line.stride, line.type, count);
}

static __attribute__((noinline)) void line_scatter(char *at, int64_t stride, uint32_t type, int count, vec x)
{
    vec raw;

    elements_store(&raw, type, x);
    line_move((struct line){at, stride, type}, (struct line){(char *)&raw, 1, type}, MIN(count, LANES));
}

/* `first` is below `length`, and the line is of a float type. */
KERNEL_INLINE void line_store(struct line line, int first, int length, vec x)
{
    char *at = line_after(line, first).at;

    if (__builtin_expect(line.stride == 1 && length - first >= LANES, 1))
        elements_store(at, line.type, x);
    else
        line_scatter(at, line.stride, line.type, length - first, x);
}

/* Writes `floats` times `factor`. With a factor of 0 they are not read, and need never have been set. */
static void line_write(struct line line, const float *floats, int length, float factor)
{
    for (int i = 0; i < length; i += LANES)
        line_store(line, i, length, factor == 0 ? vec_splat(0) : vec_load(floats + i) * factor);
}

/* Converts, or between lines of one type keeps every bit. */
static void line_copy(struct line to, struct line from, int length)
{
    if (to.type == from.type) {
        line_move(to, from, length);
        return;
    }
    for (int i = 0; i < length; i += LANES)
        line_store(to, i, length, line_load(from, i, length));
}

static float line_dot(struct line a, struct line b, int length)
{
    vec sum = {0};

    for (int i = 0; i < length; i += LANES)
        sum += line_load(a, i, length) * line_load(b, i, length);
    return vec_reduce_sum(sum);
}

/* A matrix as it lies in a client's memory: `count` lines of `length` elements, each line anywhere. */
struct lines {
    char *const *at;
    int64_t stride;
    uint32_t type;
    int count, length;
};

KERNEL_INLINE struct line lines_at(struct lines lines, int index)
{
    return (struct line){lines.at[index], lines.stride, lines.type};
}

/* Up to `count` lines from `first` on. */
KERNEL_INLINE struct lines lines_part(struct lines lines, int first, int count)
{
    lines.at += first;
    lines.count = CLAMP(lines.count - first, 0, count);
    return lines;
}

/* Zero beyond either edge of the matrix. */
KERNEL_INLINE vec lines_load(struct lines lines, int index, int first)
{
    return index < lines.count ? line_load(lines_at(lines, index), first, lines.length) : vec_splat(0);
}

/* Asks for some of the lines to be brought into the level 2 cache. The hardware's own prefetcher stops at
 * the end of a page, and with several heads nearly every line is in a new one. */
KERNEL_INLINE void lines_prefetch(struct lines lines, int begin, int end)
{
    int bytes = lines.stride == 1 ? lines.length * type_size(lines.type) : 0;

    for (int i = begin; i < MIN(end, lines.count); i++)
        for (int offset = 0; offset < bytes; offset += CACHE_LINE)
            __builtin_prefetch(lines.at[i] + offset, 0, 2);
}
