/* Included ahead of a kernel's source when clang builds it for the host: AMD's attributes and builtins, by
 * the ISA manuals. The kernel is otherwise unchanged. */
#pragma once

#include "tests/standin/lane.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): these are the compiler's names
#define GPU_STANDIN 1
#define __AMDGCN__ 1
#define __AMDGPU__ 1
#if defined(__gfx1030__)
#define __GFX10__ 1
#elif defined(__gfx1100__)
#define __GFX11__ 1
#elif defined(__gfx1200__)
#define __GFX12__ 1
#else
#define __GFX9__ 1
#endif

#define amdgpu_kernel used
#define address_space(number)

#define __builtin_amdgcn_workitem_id_x() (model_place().thread)
#define __builtin_amdgcn_workgroup_id_x() (model_place().block)
#define __builtin_amdgcn_kernarg_segment_ptr() (model_place().arguments)
#define __builtin_trap() lane_trap()

#define __builtin_amdgcn_s_barrier() lane_barrier()
#define __builtin_amdgcn_wave_barrier() ((void)lane_ballot(true))
#define __builtin_amdgcn_fence(...) __atomic_signal_fence(__ATOMIC_SEQ_CST)
#define __builtin_amdgcn_sched_barrier(mask) ((void)(mask))

#define __builtin_amdgcn_ballot_w32(condition) ((uint32_t)lane_ballot(condition))
#define __builtin_amdgcn_ballot_w64 lane_ballot
#define __builtin_amdgcn_readfirstlane model_readfirstlane
#define __builtin_amdgcn_ds_bpermute model_bpermute
#define __builtin_amdgcn_permlanex16 model_permlanex16

#define __builtin_amdgcn_perm model_perm
#define __builtin_amdgcn_cvt_pkrtz model_cvt_pkrtz
#define __builtin_amdgcn_exp2f(x) model_flushed(__builtin_exp2f(x))
#define __builtin_amdgcn_logf(x) __builtin_log2f(model_flushed(x))
#define __builtin_amdgcn_rcpf(x) model_flushed(1 / model_flushed(x))

#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) model_mfma_fp16(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) model_mfma_bf16(a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 model_wmma_fp16
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 model_wmma_bf16
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 model_wmma_rdna4_fp16
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 model_wmma_rdna4_bf16

extern __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];
LANE_EXPORT const struct standin_module standin_module = {GPU_THREADS, __ehdr_start, _end};

/* The sanitizer calls this before a function that does not return. */
__attribute__((used, visibility("hidden"), no_sanitize("kernel-address"))) void __asan_handle_no_return(void)
{
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

/* A model's own accesses are not the kernel's, so they are not checked. */
#define MODEL static __attribute__((noinline, unused, no_sanitize("kernel-address")))
#define MODEL_VECTOR(type, length) model_##type##_##length

typedef float model_float_4 __attribute__((ext_vector_type(4)));
typedef float model_float_8 __attribute__((ext_vector_type(8)));
typedef float model_float_16 __attribute__((ext_vector_type(16)));
typedef int model_int_4 __attribute__((ext_vector_type(4)));
typedef int model_int_8 __attribute__((ext_vector_type(8)));
typedef int model_int_16 __attribute__((ext_vector_type(16)));
typedef uint32_t model_word_4 __attribute__((ext_vector_type(4)));
typedef short model_short_4 __attribute__((ext_vector_type(4)));
typedef short model_short_8 __attribute__((ext_vector_type(8)));
typedef short model_short_16 __attribute__((ext_vector_type(16)));
typedef _Float16 model_half_4 __attribute__((ext_vector_type(4)));
typedef _Float16 model_half_8 __attribute__((ext_vector_type(8)));
typedef _Float16 model_half_16 __attribute__((ext_vector_type(16)));

MODEL struct lane_place model_place(void)
{
    return lane_place;
}

MODEL int model_readfirstlane(int value)
{
    const struct lane_values *values = lane_exchange((uint32_t)value);

    return (int)values->of[__builtin_ctzll(values->active)];
}

MODEL uint32_t model_read_lane(uint32_t value, uint32_t lane, uint32_t otherwise)
{
    const struct lane_values *values = lane_exchange(value);

    return values->active >> lane & 1 ? values->of[lane] : otherwise;
}

MODEL int model_bpermute(int byte_offset, int value)
{
#ifdef __GFX9__
    return (int)model_read_lane((uint32_t)value, (uint32_t)byte_offset / 4 % 64, 0);
#else
    return (int)model_read_lane((uint32_t)value, (uint32_t)byte_offset / 4 % 32, 0);
#endif
}

/* A nibble for each lane picks from the other row of 16. */
MODEL uint32_t model_permlanex16(uint32_t old, uint32_t value, uint32_t low, uint32_t high,
                                 bool fetch_inactive, bool zero_if_inactive)
{
    uint32_t lane = model_place().thread % 32, pick = ((uint64_t)high << 32 | low) >> (lane % 16 * 4) & 15;

    (void)fetch_inactive;
    return model_read_lane(value, (~lane & 16) | pick, zero_if_inactive ? 0 : old);
}

/* Selectors 0 to 7 pick a byte, 8 to 11 spread the sign of a half, 12 is 0x00 and the rest are 0xFF. */
static inline uint32_t model_perm(uint32_t high, uint32_t low, uint32_t selectors)
{
    uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t result = 0;

#pragma clang loop unroll(full)
    for (int shift = 0; shift < 32; shift += 8) {
        uint32_t pick = selectors >> shift & 0xFF;
        uint64_t byte = pick < 8    ? bytes >> 8 * pick
                        : pick < 12 ? -(bytes >> (16 * (pick - 8) + 15) & 1)
                                    : -(pick > 12);

        result |= (uint32_t)(byte & 0xFF) << shift;
    }
    return result;
}

static inline uint32_t model_cvt_pkrtz(float low, float high)
{
    enum {
        TOWARDS_ZERO = 3
    };

    return ((model_int_4)__builtin_ia32_vcvtps2ph((model_float_4){low, high, 0, 0}, TOWARDS_ZERO))[0];
}

static inline float model_flushed(float x)
{
    return __builtin_fabsf(x) < 0x1p-126F ? __builtin_copysignf(0, x) : x;
}

#define MODEL_FROM_FP16(x, length) __builtin_convertvector(x, MODEL_VECTOR(float, length))
#define MODEL_FROM_BF16(x, length) \
    ((MODEL_VECTOR(float, length))(__builtin_convertvector(x, MODEL_VECTOR(int, length)) << 16))
#define MODEL_ZERO_BELOW(x, least) \
    ((__typeof__(x))((__typeof__((x) < 0))(x) & ~(__builtin_elementwise_abs(x) < (least))))

/* MI200's 16-bit products flush denormal operands and results; WMMA keeps them. */
#define MODEL_MULTIPLY(name, multiply, type, held, results, widen, least_operand, least_result)              \
    MODEL MODEL_VECTOR(float, results)                                                                       \
        model_##name(MODEL_VECTOR(type, held) a, MODEL_VECTOR(type, held) b, MODEL_VECTOR(float, results) c) \
    {                                                                                                        \
        MODEL_VECTOR(float, held) wide_a = widen(a, held), wide_b = widen(b, held);                          \
                                                                                                             \
        wide_a = MODEL_ZERO_BELOW(wide_a, least_operand);                                                    \
        wide_b = MODEL_ZERO_BELOW(wide_b, least_operand);                                                    \
        c += *(const MODEL_VECTOR(float, results) *)multiply((float *)&wide_a, (float *)&wide_b);            \
        return MODEL_ZERO_BELOW(c, least_result);                                                            \
    }

MODEL_MULTIPLY(mfma_fp16, lane_mfma, half, 4, 4, MODEL_FROM_FP16, 0x1p-14F, 0x1p-126F)
MODEL_MULTIPLY(mfma_bf16, lane_mfma, short, 4, 4, MODEL_FROM_BF16, 0x1p-126F, 0x1p-126F)
MODEL_MULTIPLY(wmma_fp16, lane_wmma, half, 16, 8, MODEL_FROM_FP16, 0.0F, 0.0F)
MODEL_MULTIPLY(wmma_bf16, lane_wmma, short, 16, 8, MODEL_FROM_BF16, 0.0F, 0.0F)
MODEL_MULTIPLY(wmma_rdna4_fp16, lane_wmma_rdna4, half, 8, 8, MODEL_FROM_FP16, 0.0F, 0.0F)
MODEL_MULTIPLY(wmma_rdna4_bf16, lane_wmma_rdna4, short, 8, 8, MODEL_FROM_BF16, 0.0F, 0.0F)

/* All of the assembly in family/rdna2/dots.h, for numbers that are already widened. Lanes that met at each
 * instruction would take a hundred times as long. */
MODEL model_float_8 model_dots(model_float_8 sum, model_float_8 first, model_float_8 second,
                               model_float_8 streamed)
{
    const model_float_8 *shared = (const model_float_8 *)lane_row_share((const float *)&streamed);

#pragma clang loop unroll(full)
    for (int i = 0; i < 8; i++)
        sum = sum + shared[2 * i] * first[i] + shared[2 * i + 1] * second[i];
    return sum;
}

#define MODEL_DOTS(name, type, widen)                                                                 \
    MODEL model_float_8 model_dots_##name(model_float_8 sum, model_word_4 first, model_word_4 second, \
                                          model_word_4 streamed)                                      \
    {                                                                                                 \
        return model_dots(sum, widen((MODEL_VECTOR(type, 8))first, 8),                                \
                          widen((MODEL_VECTOR(type, 8))second, 8),                                    \
                          widen((MODEL_VECTOR(type, 8))streamed, 8));                                 \
    }

MODEL_DOTS(fp16, half, MODEL_FROM_FP16)
MODEL_DOTS(bf16, short, MODEL_FROM_BF16)
