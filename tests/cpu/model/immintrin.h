/* Takes the place of the compiler's header when the CPU kernels are built for a processor that lacks their
 * instruction set: the AVX-512 and AMX intrinsics that they use, by Intel's manual. The kernels are otherwise
 * unchanged. Each thread has tiles of its own. */
#pragma once

#include <smmintrin.h>
#include <stddef.h>
#include <stdint.h>

// NOLINTBEGIN(bugprone-reserved-identifier): these are the compiler's names
typedef float __m512 __attribute__((vector_size(64)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256bh __attribute__((vector_size(32)));
typedef uint16_t __mmask16;
typedef uint32_t __mmask32;
typedef uint64_t __mmask64;

#define _CMP_GT_OQ 0x1E

__m512i _mm512_setzero_si512(void);
__m512i _mm512_set1_epi64(long long x);
__m512i _mm512_maskz_loadu_epi8(__mmask64 mask, const void *from);
__m512i _mm512_maskz_loadu_epi16(__mmask32 mask, const void *from);

__m256i _mm512_castsi512_si256(__m512i x);
__m512i _mm512_inserti64x4(__m512i x, __m256i half, int which);
__m512i _mm512_permutexvar_epi16(__m512i indices, __m512i x);

__m256i _mm256_cvtepi8_epi16(__m128i x);
__m512i _mm512_cvtepi8_epi32(__m128i x);
__m512i _mm512_cvtepu8_epi32(__m128i x);
__m512i _mm512_cvtepu16_epi32(__m256i x);
__m512 _mm512_cvtph_ps(__m256i x);
__m256i _mm512_cvtps_ph(__m512 x, int rounding);
__m256bh _mm512_cvtneps_pbh(__m512 x);
__m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low);

__m512i _mm512_mul_epu32(__m512i a, __m512i b);
__m512 _mm512_max_ps(__m512 a, __m512 b);
__mmask16 _mm512_cmp_ps_mask(__m512 a, __m512 b, int predicate);
__m512 _mm512_reduce_ps(__m512 x, int rounding);
__m512 _mm512_scalef_ps(__m512 x, __m512 exponent);
__m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b);

/* As on the processor, the use of a tile that is not configured ends the process. */
void _tile_loadconfig(const void *configuration);
void _tile_release(void);
void _tile_zero(int number);
void _tile_loadd(int number, const void *from, ptrdiff_t stride);
void _tile_stored(int number, void *to, ptrdiff_t stride);
void _tile_dpbf16ps(int sum, int left, int right);

#define _tile_stream_loadd _tile_loadd
// NOLINTEND(bugprone-reserved-identifier)
