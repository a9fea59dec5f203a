/* target.h's words on AMD's chips. */
#pragma once

#define KERNEL __attribute__((amdgpu_kernel, visibility("default")))
#define CONSTANT __attribute__((address_space(4)))
#define KERNEL_ARGUMENTS(name) ((const CONSTANT void *)__builtin_amdgcn_kernarg_segment_ptr())
#define SCALAR_LOADS true

/* The same value, but the compiler cannot move what is computed from it to an earlier place. */
KERNEL_INLINE uint32_t lane_pinned(uint32_t value)
{
#ifndef GPU_STANDIN
    __asm__ volatile("" : "+v"(value));
#endif
    return value;
}

/* The compiler moves no instruction across this, which bounds how many values are live. */
KERNEL_INLINE void schedule_barrier(void)
{
    __builtin_amdgcn_sched_barrier(0);
}

KERNEL_INLINE uint32_t thread_index(void)
{
    uint32_t index = __builtin_amdgcn_workitem_id_x();

#ifdef GPU_REMATERIALIZE
    index = lane_pinned(index);
    __builtin_assume(index < GPU_THREADS);
#endif
    return index;
}

KERNEL_INLINE uint32_t block_index(void)
{
    return __builtin_amdgcn_workgroup_id_x();
}

/* A release fence should wait for the LDS. clang 19 leaves that out on RDNA4, and on other chips it can drop
 * the wait at the head of a loop. */
KERNEL_INLINE void lds_await(void)
{
#if defined(__GFX12__) && !defined(GPU_STANDIN)
    __asm__ volatile("s_wait_dscnt 0x0" ::: "memory");
#elif !defined(GPU_STANDIN)
    __asm__ volatile("s_waitcnt lgkmcnt(0)" ::: "memory");
#endif
}

KERNEL_INLINE void block_barrier(void)
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    lds_await();
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

KERNEL_INLINE void shared_barrier(void)
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
    lds_await();
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

/* A wave waits only for its own stores, and on CDNA a barrier waits for none. From CDNA3 on each die has an
 * L2 cache of its own, which this writes back. */
KERNEL_INLINE void grid_release(void)
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
}

KERNEL_INLINE void grid_fence(void)
{
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
    /* The block's other waves may read once this one reaches a barrier, so the stale lines must be gone. */
#if defined(__gfx942__) || defined(__gfx950__)
    __asm__ volatile("s_waitcnt vmcnt(0)" ::: "memory");
#elif defined(__GFX12__) && !defined(GPU_STANDIN)
    __asm__ volatile("s_wait_loadcnt 0" ::: "memory");
#endif
}

KERNEL_INLINE uint64_t grid_read(const GLOBAL uint64_t *counter)
{
    return __atomic_load_n(counter, __ATOMIC_RELAXED);
}

KERNEL_INLINE uint64_t grid_count(GLOBAL uint64_t *counter)
{
    return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
}

KERNEL_INLINE void grid_replace(GLOBAL uint64_t *counter, uint64_t old, uint64_t value)
{
    __atomic_compare_exchange_n(counter, &old, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

KERNEL_INLINE uint64_t wave_ballot(bool condition)
{
#if WAVE_LANES == 32
    return __builtin_amdgcn_ballot_w32(condition);
#else
    return __builtin_amdgcn_ballot_w64(condition);
#endif
}

KERNEL_INLINE bool wave_any(bool condition)
{
    return wave_ballot(condition) != 0;
}

KERNEL_INLINE void wave_barrier(void)
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

KERNEL_INLINE uint32_t wave_read(uint32_t value, uint32_t lane)
{
    return (uint32_t)__builtin_amdgcn_ds_bpermute((int)lane * 4, (int)value);
}

KERNEL_INLINE uint32_t wave_uniform(uint32_t value)
{
    return (uint32_t)__builtin_amdgcn_readfirstlane((int)value);
}

/* For a value that all lanes hold. The compiler would otherwise fold its arithmetic into each lane's. */
KERNEL_INLINE uint64_t scalar_pinned(uint64_t value)
{
#ifndef GPU_STANDIN
    value = (uint64_t)wave_uniform((uint32_t)(value >> 32)) << 32 | wave_uniform((uint32_t)value);
    __asm__("" : "+s"(value));
#endif
    return value;
}

/* Two instructions. The compiler would otherwise make a comparison of it, which takes three. */
KERNEL_INLINE float select_by_bit(uint32_t bits, int n, float if_set, float otherwise)
{
    const uint32_t mask = lane_pinned((uint32_t)((int32_t)(bits << (31 - n)) >> 31));

    return BIT_CAST(float, (BIT_CAST(uint32_t, if_set) & mask) | (BIT_CAST(uint32_t, otherwise) & ~mask));
}

KERNEL_INLINE float fast_exp2(float x)
{
    return __builtin_amdgcn_exp2f(x);
}

KERNEL_INLINE float fast_log2(float x)
{
    return __builtin_amdgcn_logf(x);
}

KERNEL_INLINE float fast_reciprocal(float x)
{
    return __builtin_amdgcn_rcpf(x);
}

KERNEL_INLINE uint32_t pack_fp16(float low, float high)
{
    typedef _Float16 pair __attribute__((ext_vector_type(2)));

    return BIT_CAST(uint32_t, ((pair){(_Float16)low, (_Float16)high}));
}

/* Rounding must not carry a NaN into an infinity or a zero. */
KERNEL_INLINE uint32_t round_to_bf16(float x)
{
    uint32_t bits = BIT_CAST(uint32_t, x);

    return x != x ? 0x7FC00000 : bits + 0x7FFF + (bits >> 16 & 1);
}

KERNEL_INLINE uint32_t pack_bf16(float low, float high)
{
#ifdef __gfx950__
    typedef __bf16 pair __attribute__((ext_vector_type(2)));

    return BIT_CAST(uint32_t, __builtin_convertvector(((f32x2){low, high}), pair));
#else
    return round_to_bf16(low) >> 16 | (round_to_bf16(high) & 0xFFFF0000);
#endif
}
