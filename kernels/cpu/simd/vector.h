/* A vector of floats as wide as the instruction set of this build allows, and the arithmetic on it that GNU
 * C's operators lack. */
#pragma once

#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "kernels/job.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FOUR_LANES(f, x, n) f(n, x), f((n) + 1, x), f((n) + 2, x), f((n) + 3, x)

#if defined(__AVX512F__)
#define LANES 16
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0), FOUR_LANES(f, x, 4), FOUR_LANES(f, x, 8), FOUR_LANES(f, x, 12)
#elif defined(__AVX2__)
#define LANES 8
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0), FOUR_LANES(f, x, 4)
#else
#define LANES 4
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0)
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define VECTOR_REGISTERS 32
#else
#define VECTOR_REGISTERS 16
#endif

#define CACHE_LINE 64
#define CACHE_ALIGNED __attribute__((aligned(CACHE_LINE)))

/* Before a loop of constant length, so that the arrays that it indexes can live in registers. */
#if defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

/* Lane i of the result is lane f(i, x) of a followed by b. */
#if defined(__clang__)
#define VEC_SHUFFLE(a, b, f, x) __builtin_shufflevector(a, b, EACH_LANE(f, x))
#else
#define VEC_SHUFFLE(a, b, f, x) __builtin_shuffle(a, b, (ivec){EACH_LANE(f, x)})
#endif

#define LANE_SAME(lane, x) (x)
#define LANE_PLUS(lane, x) ((lane) + (x))
#define LANE_ALTERNATE(lane, x) (2 * (lane) + (x))
#define LANE_XOR(lane, x) (((lane) ^ (x)) % LANES)

KERNEL_INLINE vec vec_splat(float x)
{
    return (vec){EACH_LANE(LANE_SAME, x)};
}

/* 0, 1, 2 and so on. */
KERNEL_INLINE ivec vec_lanes(void)
{
    return (ivec){EACH_LANE(LANE_PLUS, 0)};
}

KERNEL_INLINE vec vec_from_ints(ivec x)
{
    return __builtin_convertvector(x, vec);
}

KERNEL_INLINE vec vec_load(const void *from)
{
    vec x;

    memcpy(&x, from, sizeof(x));
    return x;
}

KERNEL_INLINE void vec_store(void *to, vec x)
{
    memcpy(to, &x, sizeof(x));
}

/* `condition` is the result of a comparison. */
KERNEL_INLINE vec vec_select(ivec condition, vec yes, vec no)
{
    return (vec)((condition & (ivec)yes) | (~condition & (ivec)no));
}

KERNEL_INLINE vec vec_abs(vec x)
{
    return (vec)((ivec)x & INT32_MAX);
}

/* If b is NaN, so is the result. */
KERNEL_INLINE vec vec_max(vec a, vec b)
{
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#elif defined(__x86_64__)
    return _mm_max_ps(a, b);
#elif defined(__aarch64__)
    return vmaxq_f32(a, b);
#else
    return vec_select(a > b, a, b);
#endif
}

KERNEL_INLINE float vec_reduce_max(vec x)
{
    if (LANES > 8)
        x = vec_max(x, VEC_SHUFFLE(x, x, LANE_XOR, 8));
    if (LANES > 4)
        x = vec_max(x, VEC_SHUFFLE(x, x, LANE_XOR, 4));
    x = vec_max(x, VEC_SHUFFLE(x, x, LANE_XOR, 2));
    return vec_max(x, VEC_SHUFFLE(x, x, LANE_XOR, 1))[0];
}

KERNEL_INLINE float vec_reduce_sum(vec x)
{
    if (LANES > 8)
        x += VEC_SHUFFLE(x, x, LANE_XOR, 8);
    if (LANES > 4)
        x += VEC_SHUFFLE(x, x, LANE_XOR, 4);
    x += VEC_SHUFFLE(x, x, LANE_XOR, 2);
    return x[0] + x[1];
}

KERNEL_INLINE int32_t vec_reduce_or(ivec x)
{
    if (LANES > 8)
        x |= VEC_SHUFFLE(x, x, LANE_XOR, 8);
    if (LANES > 4)
        x |= VEC_SHUFFLE(x, x, LANE_XOR, 4);
    x |= VEC_SHUFFLE(x, x, LANE_XOR, 2);
    return x[0] | x[1];
}

KERNEL_INLINE bool vec_any_above(vec x, float limit)
{
#if defined(__AVX512F__)
    return _mm512_cmp_ps_mask(x, vec_splat(limit), _CMP_GT_OQ) != 0;
#elif defined(__AVX2__)
    return _mm256_movemask_ps((vec)(x > limit)) != 0;
#else
    return vec_reduce_max(x) > limit;
#endif
}

KERNEL_INLINE vec vec_evens(vec a, vec b)
{
    return VEC_SHUFFLE(a, b, LANE_ALTERNATE, 0);
}

KERNEL_INLINE vec vec_odds(vec a, vec b)
{
    return VEC_SHUFFLE(a, b, LANE_ALTERNATE, 1);
}

#define LANE_BITS __builtin_ctz(LANES)

/* Each round rotates the bits of an element's (vector, lane) number by one. */
KERNEL_INLINE void vec_transpose(vec square[LANES])
{
    UNROLLED
    for (int round = 0; round < LANE_BITS; round++) {
        vec next[LANES];

        UNROLLED
        for (int i = 0; i < LANES; i += 2) {
            next[i / 2] = vec_evens(square[i], square[i + 1]);
            next[(i + LANES) / 2] = vec_odds(square[i], square[i + 1]);
        }
        UNROLLED
        for (int i = 0; i < LANES; i++)
            square[i] = next[i];
    }
}

/* Lane i of the result is the sum of square[i]'s lanes. The square is overwritten. */
KERNEL_INLINE vec vec_sum_each(vec square[LANES])
{
    UNROLLED
    for (int round = 0; round < LANE_BITS; round++) {
        int left = LANES >> round;

        UNROLLED
        for (int i = 0; i < left; i += 2)
            square[i / 2] = vec_evens(square[i], square[i + 1]) + vec_odds(square[i], square[i + 1]);
    }
    return square[0];
}

/* Minimax polynomials for 2^x on [0, 1], exact at 0. Their relative errors are 8.6e-5 and 8.2e-8. */
KERNEL_INLINE vec vec_exp2_fraction(vec x, bool coarse)
{
    if (coarse)
        return 1 + x * (0.695116792f + x * (0.227644965f + x * 0.0770670656f));
    return 1 + x * (0.693151312f +
                    x * (0.24016445f + x * (0.0557999137f + x * (0.00901702952f + x * 0.00186713045f))));
}

/* 0 for -inf, NaN for NaN. A coarse result is good enough to round to bf16. */
KERNEL_INLINE vec vec_exp2(vec x, bool coarse)
{
#if defined(__AVX512F__)
    vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);

    return _mm512_scalef_ps(vec_exp2_fraction(fraction, coarse), x);
#elif defined(__AVX2__)
    x = _mm256_min_ps(vec_splat(128), vec_max(vec_splat(-127), x));
    vec whole = _mm256_floor_ps(x);

    /* Adding 2^23 leaves a whole number in the low bits. */
    return vec_exp2_fraction(x - whole, coarse) * (vec)((uvec)(whole + (0x1p23f + 127)) << 23);
#else
    x = -vec_max(vec_splat(-128), -vec_max(vec_splat(-127), x));
    ivec exponent = __builtin_convertvector(x + 127, ivec);

    return vec_exp2_fraction(x - (vec_from_ints(exponent) - 127), coarse) * (vec)((uvec)exponent << 23);
#endif
}

KERNEL_INLINE vec vec_tanh(vec x)
{
    vec decay = vec_exp2(vec_abs(x) * (float)(-2 * M_LOG2E), false), square = x * x;
    vec far = (vec)((ivec)((1 - decay) / (1 + decay)) | ((ivec)x & INT32_MIN));

    /* Near 0 the quotient loses its digits to cancellation, and Taylor's series takes over. */
    vec series = -1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315 + square * (62.0f / 2835)));
    return vec_select(square < 0.1f, x + x * square * series, far);
}

/* x86 takes some 150 cycles over a denormal, and a softmax makes many. Returns the mode to restore. */
KERNEL_INLINE unsigned vec_flush_denormals(void)
{
#if defined(__x86_64__)
    unsigned mode = _mm_getcsr();

    _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
    return mode;
#else
    return 0;
#endif
}

KERNEL_INLINE void vec_restore_mode(unsigned mode)
{
#if defined(__x86_64__)
    _mm_setcsr(mode);
#else
    (void)mode;
#endif
}
