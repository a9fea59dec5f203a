/* The lines of an 8-bit cache, and their scales. kernels/quantize.h has the formats.
 * A loaded code counts in code_unit(), and its scale makes up for that. */
#pragma once

#include "kernels/cpu/simd/block.h"
#include "kernels/quantize.h"

typedef int8_t code_vec __attribute__((vector_size(LANES)));
typedef int16_t short_vec __attribute__((vector_size(2 * LANES)));

KERNEL_INLINE ivec codes_to_ints(code_vec codes)
{
#if defined(__AVX512F__)
    return (ivec)_mm512_cvtepi8_epi32((__m128i)codes);
#elif defined(__AVX2__)
    return (ivec)_mm256_cvtepi8_epi32((__m128i){(long long)codes, 0});
#else
    return __builtin_convertvector(codes, ivec);
#endif
}

KERNEL_INLINE half_vec codes_to_halves(code_vec codes)
{
#if defined(__AVX512F__)
    return (half_vec)_mm256_cvtepi8_epi16((__m128i)codes);
#elif defined(__AVX2__)
    return (half_vec)_mm_cvtepi8_epi16((__m128i){(long long)codes, 0});
#else
    return (half_vec) __builtin_convertvector(codes, short_vec);
#endif
}

KERNEL_INLINE vec codes_to_floats(code_vec codes, uint32_t type)
{
    if (type == TYPE_INT8)
        return vec_from_ints(codes_to_ints(codes));

    half_vec halves = codes_to_halves(codes) << 7;
    short_vec is_nan = type == TYPE_FP8_E4M3 ? (halves & 0x3F80) == 0x3F80 : halves == 0xC000;
    return fp16_to_floats((halves & 0xBF80) | (half_vec)is_nan);
}

static __attribute__((noinline)) code_vec codes_gather(char *at, int64_t stride, int count)
{
    code_vec codes = {0};

    line_move((struct line){(char *)&codes, 1, TYPE_INT8}, (struct line){at, stride, TYPE_INT8},
              CLAMP(count, 0, LANES));
    return codes;
}

/* line_load(), for a line of codes. */
KERNEL_INLINE vec codes_load(struct line line, int first, int length)
{
    char *at = line.at + first * line.stride;
    code_vec codes;

    if (__builtin_expect(line.stride == 1 && length - first >= LANES, 1))
        memcpy(&codes, at, sizeof codes);
    else
        codes = codes_gather(at, line.stride, length - first);
    return codes_to_floats(codes, line.type);
}

/* What the loaded codes of a block of keys must be multiplied by. Zeros fill the last step of keys. */
struct key_scales {
    CACHE_ALIGNED float k[CPU_BLOCK_KEYS], v[CPU_BLOCK_KEYS];
};

static void key_scales_load(struct key_scales *scales, const struct job *job, const struct span *span,
                            int32_t kv_head, struct range keys)
{
    const struct view *k_scale = &job->k_scale, *v_scale = job_v_scale(job);
    float unit = code_unit(job->k.type);
    int count = range_length(keys);

    for (int i = 0; i < count;) {
        struct key_place place = span_key_place(job, span, keys.begin + i);
        const float *k = VIEW_AT(const float, k_scale, place.batch, kv_head, place.row, 0);
        const float *v = VIEW_AT(const float, v_scale, place.batch, kv_head, place.row, 0);
        int run = view_is_present(&job->pages) ? MIN(job->page_size - place.row, count - i) : count;

        for (int n = 0; n < run; n++, i++) {
            scales->k[i] = k[n * k_scale->row] * unit;
            scales->v[i] = v[n * v_scale->row] * unit;
        }
    }
    for (int i = count; i < ROUND_UP(count, CPU_BLOCK_ALIGN); i++)
        scales->k[i] = scales->v[i] = 0;
}

/* Multiplies each column by its factor. */
static void matrix_scale_columns(struct matrix matrix, int rows, int width, const float *factors)
{
    for (int row = 0; row < rows; row++) {
        float *at = matrix_row(matrix, row);

        for (int i = 0; i < width; i += LANES)
            vec_store(at + i, vec_load(at + i) * vec_load(factors + i));
    }
}

/* A block of K or V in floats, on its way to being packed. */
struct widened {
    char *lines[CPU_BLOCK_KEYS];
    CACHE_ALIGNED float floats[CPU_BLOCK_KEY_ELEMENTS];
};

/* `factors` has one for each line, or is NULL. */
static struct lines codes_widen(struct widened *widened, struct lines codes, const float *factors)
{
    float *to = widened->floats;

    for (int n = 0; n < codes.count; n++) {
        float factor = factors ? factors[n] : 1;

        widened->lines[n] = (char *)to;
        for (int i = 0; i < codes.length; i += LANES, to += LANES)
            vec_store(to, codes_load(lines_at(codes, n), i, codes.length) * factor);
    }
    return (struct lines){widened->lines, 1, TYPE_FP32, codes.count, codes.length};
}

static float line_row_scale(struct line line, int length, uint32_t type)
{
    uint32_t largest = 0;

    for (int i = 0; i < length; i += LANES) {
        vec numbers = line_load(line, i, length);

        for (int lane = 0; lane < LANES; lane++)
            largest = MAX(largest, magnitude_of(numbers[lane]));
    }
    return row_scale_of(largest, type);
}

static void line_quantize(const struct job *job, struct line to, struct line from, int length, float scale)
{
    for (int i = 0; i < length; i += LANES) {
        vec numbers = row_has_codes(job, scale) ? line_load(from, i, length) / scale : vec_splat(0);

        for (int lane = 0; lane < MIN(length - i, LANES); lane++)
            to.at[(i + lane) * to.stride] = (char)code_of(numbers[lane], to.type);
    }
}
