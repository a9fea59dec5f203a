/* target.h's words on NVIDIA, from sm_80 on. */
#pragma once

#define KERNEL __attribute__((nvptx_kernel, visibility("default")))
#define CONSTANT
#define SCALAR_LOADS false

/* Taking their address in C would copy the arguments to every thread's stack. */
#define KERNEL_ARGUMENTS(name)                                             \
    ({                                                                     \
        const void *address_;                                              \
        __asm__("cvta.param.u64 %0, " #name "_param_0;" : "=l"(address_)); \
        address_;                                                          \
    })

#define WAVE_LANES 32
#define ALL_LANES 0xFFFFFFFF

/* ptxas schedules the code again, whatever the PTX says. */
KERNEL_INLINE uint32_t lane_pinned(uint32_t value)
{
    return value;
}

KERNEL_INLINE uint64_t scalar_pinned(uint64_t value)
{
    return value;
}

KERNEL_INLINE void schedule_barrier(void)
{
}

KERNEL_INLINE uint32_t thread_index(void)
{
#ifdef GPU_REMATERIALIZE
    uint32_t index;

    __asm__ volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    __builtin_assume(index < GPU_THREADS);
    return index;
#else
    return (uint32_t)__nvvm_read_ptx_sreg_tid_x();
#endif
}

KERNEL_INLINE uint32_t block_index(void)
{
    return (uint32_t)__nvvm_read_ptx_sreg_ctaid_x();
}

KERNEL_INLINE void block_barrier(void)
{
    __syncthreads();
}

KERNEL_INLINE void shared_barrier(void)
{
    __syncthreads();
}

/* A fence here covers whatever a barrier has ordered before it. */
KERNEL_INLINE void grid_release(void)
{
}

KERNEL_INLINE void grid_fence(void)
{
    __asm__ volatile("fence.acq_rel.gpu;" ::: "memory");
}

KERNEL_INLINE uint64_t grid_read(const GLOBAL uint64_t *counter)
{
    uint64_t value;

    __asm__ volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(counter) : "memory");
    return value;
}

KERNEL_INLINE uint64_t grid_count(GLOBAL uint64_t *counter)
{
    uint64_t old;

    __asm__ volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], 1;" : "=l"(old) : "l"(counter) : "memory");
    return old;
}

KERNEL_INLINE void grid_replace(GLOBAL uint64_t *counter, uint64_t old, uint64_t value)
{
    __asm__ volatile("atom.relaxed.gpu.global.cas.b64 %0, [%1], %0, %2;"
                     : "+l"(old)
                     : "l"(counter), "l"(value)
                     : "memory");
}

KERNEL_INLINE uint64_t wave_ballot(bool condition)
{
    return (uint32_t)__nvvm_vote_ballot_sync(ALL_LANES, condition);
}

KERNEL_INLINE bool wave_any(bool condition)
{
    return __nvvm_vote_any_sync(ALL_LANES, condition);
}

KERNEL_INLINE void wave_barrier(void)
{
    __nvvm_bar_warp_sync(ALL_LANES);
}

KERNEL_INLINE uint32_t wave_read(uint32_t value, uint32_t lane)
{
    return (uint32_t)__nvvm_shfl_sync_idx_i32(ALL_LANES, (int)value, (int)lane, WAVE_LANES - 1);
}

KERNEL_INLINE uint32_t wave_uniform(uint32_t value)
{
    return wave_read(value, 0);
}

KERNEL_INLINE float select_by_bit(uint32_t bits, int n, float if_set, float otherwise)
{
    return bits & 1U << n ? if_set : otherwise;
}

KERNEL_INLINE float fast_exp2(float x)
{
    return __nvvm_ex2_approx_ftz_f(x);
}

KERNEL_INLINE float fast_log2(float x)
{
    return __nvvm_lg2_approx_ftz_f(x);
}

KERNEL_INLINE float fast_reciprocal(float x)
{
    return __nvvm_rcp_approx_ftz_f(x);
}

KERNEL_INLINE uint32_t pack_fp16(float low, float high)
{
    uint32_t pair;

    __asm__("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

KERNEL_INLINE uint32_t pack_bf16(float low, float high)
{
    uint32_t pair;

    __asm__("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
