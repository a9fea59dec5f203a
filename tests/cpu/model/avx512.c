/* AVX-512's instructions, in what AVX2 has. */
#include <math.h>

#include "base/macros.h"
#include "reference/element.h"
#include "tests/cpu/model/model.h"

#define LANES 16

typedef uint8_t bytes16 __attribute__((vector_size(16)));
typedef int8_t signed_bytes16 __attribute__((vector_size(16)));
typedef uint64_t longs8 __attribute__((vector_size(64)));

// NOLINTBEGIN(bugprone-reserved-identifier): these are the compiler's names
__m512i _mm512_setzero_si512(void)
{
    return (__m512i){0};
}

__m512i _mm512_set1_epi64(long long x)
{
    return (__m512i){0} + x;
}

/* An element that is masked off is not touched, so it may lie outside any mapping. */
static __m512i load_masked(uint64_t mask, const char *from, size_t size)
{
    __m512i x = {0};

    for (size_t at = 0; mask != 0; at += size, mask >>= 1)
        if (mask & 1)
            memcpy((char *)&x + at, from + at, size);
    return x;
}

__m512i _mm512_maskz_loadu_epi8(__mmask64 mask, const void *from)
{
    return load_masked(mask, from, sizeof(uint8_t));
}

__m512i _mm512_maskz_loadu_epi16(__mmask32 mask, const void *from)
{
    return load_masked(mask, from, sizeof(uint16_t));
}

__m256i _mm512_castsi512_si256(__m512i x)
{
    return (__m256i){x[0], x[1], x[2], x[3]};
}

__m512i _mm512_inserti64x4(__m512i x, __m256i half, int which)
{
    for (int i = 0; i < 4; i++)
        x[4 * (which & 1) + i] = half[i];
    return x;
}

__m512i _mm512_permutexvar_epi16(__m512i indices, __m512i x)
{
    __m512bh picks = (__m512bh)indices, from = (__m512bh)x, to = {0};

    for (int i = 0; i < 2 * LANES; i++)
        to[i] = from[picks[i] % (2 * LANES)];
    return (__m512i)to;
}

__m256i _mm256_cvtepi8_epi16(__m128i x)
{
    return (__m256i) __builtin_convertvector((signed_bytes16)x, __m256bh);
}

__m512i _mm512_cvtepi8_epi32(__m128i x)
{
    return (__m512i) __builtin_convertvector((signed_bytes16)x, words16);
}

__m512i _mm512_cvtepu8_epi32(__m128i x)
{
    return (__m512i) __builtin_convertvector((bytes16)x, words16);
}

__m512i _mm512_cvtepu16_epi32(__m256i x)
{
    return (__m512i) __builtin_convertvector((__m256bh)x, words16);
}

__m512 _mm512_cvtph_ps(__m256i x)
{
    __m512 floats = {0};

    for (int i = 0; i < LANES; i++)
        floats[i] = (float)element_load(ATTND_FP16, &(uint16_t){((__m256bh)x)[i]});
    return floats;
}

__m256i _mm512_cvtps_ph(__m512 x, int rounding)
{
    __m256bh halves = {0};

    MODEL_REQUIRE(rounding == _MM_FROUND_TO_NEAREST_INT);
    for (int i = 0; i < LANES; i++)
        element_store(ATTND_FP16, (uint16_t *)&halves + i, x[i]);
    return (__m256i)halves;
}

/* A NaN stays one, and a denormal becomes zero. */
__m256bh _mm512_cvtneps_pbh(__m512 x)
{
    words16 bits = (words16)x;

    for (int i = 0; i < LANES; i++) {
        uint32_t word = bits[i], size = word & 0x7FFFFFFF;

        if (size > 0x7F800000)
            bits[i] = word | 0x400000;
        else
            bits[i] = size < 0x800000 ? word - size : word + 0x7FFF + (word >> 16 & 1);
    }
    return __builtin_convertvector(bits >> 16, __m256bh);
}

__m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low)
{
    __m256bh parts[] = {_mm512_cvtneps_pbh(low), _mm512_cvtneps_pbh(high)};
    __m512bh halves;

    memcpy(&halves, parts, sizeof(halves));
    return halves;
}

__m512i _mm512_mul_epu32(__m512i a, __m512i b)
{
    return (__m512i)(((longs8)a & UINT32_MAX) * ((longs8)b & UINT32_MAX));
}

__m512 _mm512_max_ps(__m512 a, __m512 b)
{
    for (int i = 0; i < LANES; i++)
        a[i] = a[i] > b[i] ? a[i] : b[i];
    return a;
}

__mmask16 _mm512_cmp_ps_mask(__m512 a, __m512 b, int predicate)
{
    __mmask16 mask = 0;

    MODEL_REQUIRE(predicate == _CMP_GT_OQ);
    for (int i = 0; i < LANES; i++)
        mask |= (a[i] > b[i]) << i;
    return mask;
}

/* The subtraction rounds down too, so the result is below 1 even for a tiny negative x. */
__m512 _mm512_reduce_ps(__m512 x, int rounding)
{
    MODEL_REQUIRE(rounding == (_MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC));
    for (int i = 0; i < LANES; i++) {
        double exact = isinf(x[i]) ? 0 : (double)x[i] - floorf(x[i]);
        float nearest = (float)exact;

        x[i] = nearest > exact || nearest == 1 ? nextafterf(nearest, 0) : nearest;
    }
    return x;
}

/* Beyond a float's range of exponents, but within a double's. */
static double power_of_two(float exponent)
{
    uint64_t bits = (uint64_t)(1023 + (int)CLAMP(exponent, -300, 300)) << 52;
    double power;

    memcpy(&power, &bits, sizeof(power));
    return power;
}

__m512 _mm512_scalef_ps(__m512 x, __m512 exponent)
{
    for (int i = 0; i < LANES; i++)
        x[i] = isnan(exponent[i]) ? NAN : (float)(x[i] * power_of_two(floorf(exponent[i])));
    return x;
}

/* A product of two bf16 is exact. The upper of a pair is added first. */
__m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b)
{
    for (int half = 1; half >= 0; half--)
        sum += model_widen_bf16((words16)a, half) * model_widen_bf16((words16)b, half);
    return sum;
}
// NOLINTEND(bugprone-reserved-identifier)
