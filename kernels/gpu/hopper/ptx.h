/* The instructions of sm_90a that the kernels need, other than matrix products. They take shared memory by
 * 32-bit addresses. tests/hopper/model/ has a version of this file for the host. */
#pragma once

#include "kernels/gpu/target.h"

/* The 128-byte swizzle repeats every 1,024 bytes, and tiles start where it does. */
// NOLINTNEXTLINE(readability-redundant-declaration)
extern SHARED char gpu_shared[] __attribute__((aligned(1024)));

KERNEL_INLINE uint32_t shared_address(const SHARED void *pointer)
{
    return (uint32_t)(uintptr_t)pointer;
}

/* The compiler works out ahead of a loop whatever follows from thread_index(), and keeps it in registers.
 * What follows from this is worked out where it is used. */
KERNEL_INLINE uint32_t thread_index_here(void)
{
    uint32_t index;

    __asm__ volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    __builtin_assume(index < GPU_THREADS);
    return index;
}

KERNEL_INLINE uint32_t block_count(void)
{
    return (uint32_t)__nvvm_read_ptx_sreg_nctaid_x();
}

/* True in one lane. */
KERNEL_INLINE bool wave_elect(void)
{
    uint32_t elected;

    __asm__ volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

/* The value of the lane whose index differs in the bits of `flip`. */
KERNEL_INLINE uint32_t wave_exchange_bits(uint32_t value, int flip)
{
    return (uint32_t)__nvvm_shfl_sync_bfly_i32(ALL_LANES, (int)value, flip, WAVE_LANES - 1);
}

/* Orders the accesses of a warp's lanes to shared memory. */
KERNEL_INLINE void wave_sync(void)
{
    __nvvm_bar_warp_sync(ALL_LANES);
}

/* Loads four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8, and
 * gets from each matrix columns l % 4 * 2 and the next of row l / 4, or the same of its transpose. */
KERNEL_INLINE u32x4 matrices_load(uint32_t address, bool transposed)
{
    uint32_t a, b, c, d;

    if (transposed)
        __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                         : "r"(address)
                         : "memory");
    else
        __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                         : "r"(address)
                         : "memory");
    return (u32x4){a, b, c, d};
}

/* Clamps each half of a word, as an unsigned number. */
KERNEL_INLINE uint32_t pairs_clamp(uint32_t pair, uint32_t low, uint32_t high)
{
    __asm__("max.u16x2 %0, %0, %1; min.u16x2 %0, %0, %2;" : "+&r"(pair) : "r"(low), "r"(high));
    return pair;
}

/* Fills each half of a word with the top bit of its lower byte, or of its upper. */
KERNEL_INLINE uint32_t pairs_from_sign(uint32_t pair, bool upper)
{
    uint32_t filled;

    __asm__("prmt.b32 %0, %1, 0, %2;" : "=r"(filled) : "r"(pair), "r"(upper ? 0xBB99 : 0xAA88));
    return filled;
}

/* With no branch around it, the assembler can interleave the work for several stores. */
KERNEL_INLINE void vector_store_if(GLOBAL void *address, u32x4 words, bool condition)
{
    __asm__ volatile(
        "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(address),
        "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"((uint32_t)condition));
}

/* Returns the counter's value and adds one to it, or after `last` sets it to zero. */
KERNEL_INLINE uint32_t counter_advance(uint64_t address, uint32_t last)
{
    uint32_t value;

    __asm__ volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(value) : "l"(address), "r"(last));
    return value;
}

/* Registers move between the warpgroups of a block. `count` is a constant. */
#define registers_give_up(count) __asm__ volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count))
#define registers_take(count) __asm__ volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count))

/* One of the block's numbered barriers, which opens once `threads` have waited at it or passed it. */
KERNEL_INLINE void named_barrier_wait(int number, int threads)
{
    __asm__ volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

KERNEL_INLINE void named_barrier_arrive(int number, int threads)
{
    __asm__ volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

/* A barrier in shared memory ends a phase when it has had its arrivals and the bytes that it expects. */
KERNEL_INLINE void barrier_init(uint32_t barrier, uint32_t arrivals)
{
    __asm__ volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

/* Makes the barriers that this thread has initialised visible to the copy engine. */
KERNEL_INLINE void barrier_publish(void)
{
    __asm__ volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

KERNEL_INLINE void barrier_arrive(uint32_t barrier, bool condition)
{
    __asm__ volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0;\n\t"
                     "@p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier),
                     "r"((uint32_t)condition)
                     : "memory");
}

KERNEL_INLINE void barrier_arrive_expecting(uint32_t barrier, uint32_t bytes)
{
    __asm__ volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                     : "memory");
}

/* Waits for the end of the phase with this parity. A new barrier has just ended an odd one. */
KERNEL_INLINE void barrier_wait(uint32_t barrier, uint32_t parity)
{
    __asm__ volatile("{ .reg .pred p;\n"
                     "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n\t"
                     "@!p bra again; }" ::"r"(barrier),
                     "r"(parity)
                     : "memory");
}

KERNEL_INLINE void tensor_map_prefetch(uint64_t map)
{
    __asm__ volatile("prefetch.tensormap [%0];" ::"l"(map));
}

/* Has the copy engine fetch one box of a tensor map, and count its bytes at the barrier. */
KERNEL_INLINE void tensor_load(uint32_t destination, uint32_t barrier, uint64_t map, const int32_t at[5])
{
    __asm__ volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%2, {%3, %4, %5, %6, %7}], [%1];" ::"r"(destination),
                     "r"(barrier), "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
                     : "memory");
}

/* Brings the same box as far as the L2 cache. */
KERNEL_INLINE void tensor_prefetch(uint64_t map, const int32_t at[5])
{
    __asm__ volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(map),
                     "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

/* In this form, the assembler moves many bits into predicates at once. `bit` is a constant. */
KERNEL_INLINE float select_by_predicate(uint32_t bits, int bit, float set, float clear)
{
    float selected;

    __asm__("{ .reg .pred p; .reg .b32 t; and.b32 t, %1, %2; setp.ne.u32 p, t, 0; selp.f32 %0, %3, %4, p; }"
            : "=f"(selected)
            : "r"(bits), "r"(1U << bit), "f"(set), "f"(clear));
    return selected;
}
