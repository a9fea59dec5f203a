/* The words that a GPU kernel needs from its platform. Each family defines them.
 *
 *     KERNEL void name(struct arguments arguments)    an entry point
 *     SHARED, gpu_shared                              qualifies shared memory; the block's own, all dynamic
 *     CONSTANT                                        qualifies memory that nothing writes during the launch
 *     KERNEL_ARGUMENTS(name)                          a CONSTANT pointer to that entry point's arguments
 *     SCALAR_LOADS                                    whether CONSTANT memory has a fast path of its own
 *     WAVE_LANES                                      32 or 64
 *
 *     thread_index(), block_index()
 *     block_barrier()           waits for the block, and orders its accesses to memory
 *     shared_barrier()          the same for shared memory alone: loads from global memory stay in flight
 *     grid_release()            comes before a block_barrier() after which one thread's grid_fence() must
 *                               cover the stores of the whole block
 *     grid_fence()              orders this thread's accesses as every block sees them
 *     grid_read(counter)        an atomic load; it and these two are not for host memory
 *     grid_count(counter)       adds 1 atomically and returns the old value
 *     grid_replace(counter, old, value)    stores the value, atomically, if the counter still holds `old`
 *
 *     wave_barrier()            orders the accesses of a wave's lanes; it and these four need every lane
 *     wave_any(condition)
 *     wave_ballot(condition)    a bit for each lane
 *     wave_read(value, lane)    another lane's value
 *     wave_uniform(value)       tells the compiler that all lanes hold the same value
 *
 *     lane_pinned(value), schedule_barrier()          keep AMD's compiler from moving code
 *     scalar_pinned(value)                            the same, for 64 bits that all lanes hold
 *     select_by_bit(bits, n, if_set, otherwise)       one of two floats; n is a constant
 *     fast_exp2(x), fast_log2(x), fast_reciprocal(x)  to about one ulp; denormals are flushed
 *     pack_fp16(low, high), pack_bf16(low, high)      two numbers rounded to nearest even, in one word
 *
 * The compiler works out ahead of a loop whatever follows from thread_index(), and spills it if it has to. A
 * module that is built with GPU_REMATERIALIZE has no registers for that, and works such things out where it
 * uses them.
 */
#pragma once

#include "base/macros.h"
#include "kernels/gpu/family.h"
#include "kernels/job.h"

#define SHARED __attribute__((address_space(3)))
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("nounroll")
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define INFINITE __builtin_inff()

typedef uint32_t u32x2 __attribute__((ext_vector_type(2)));
typedef uint32_t u32x4 __attribute__((ext_vector_type(4)));
typedef float f32x2 __attribute__((ext_vector_type(2)));
typedef float f32x4 __attribute__((ext_vector_type(4)));
typedef float f32x8 __attribute__((ext_vector_type(8)));

extern SHARED char gpu_shared[] __attribute__((aligned(128)));

#define BIT_CAST(type, value) __builtin_bit_cast(type, value)

KERNEL_INLINE float fp16_to_float(uint16_t bits)
{
    return (float)BIT_CAST(_Float16, bits);
}

KERNEL_INLINE float bf16_to_float(uint16_t bits)
{
    return BIT_CAST(float, (uint32_t)bits << 16);
}

#include FAMILY_HEADER(target.h)

KERNEL_INLINE uint32_t lane_index(void)
{
    return thread_index() % WAVE_LANES;
}

KERNEL_INLINE uint32_t wave_index(void)
{
    return wave_uniform(thread_index() / WAVE_LANES);
}

KERNEL_INLINE float wave_read_float(float value, uint32_t lane)
{
    return BIT_CAST(float, wave_read(BIT_CAST(uint32_t, value), lane));
}

KERNEL_INLINE float lane_pinned_float(float value)
{
    return BIT_CAST(float, lane_pinned(BIT_CAST(uint32_t, value)));
}

/* Element `index` of a view of any float type. */
KERNEL_INLINE float view_load(const struct view *view, int64_t index)
{
    if (view->type == TYPE_FP32)
        return ((const GLOBAL float *)(uintptr_t)view->address)[index];
    uint16_t bits = ((const GLOBAL uint16_t *)(uintptr_t)view->address)[index];
    return view->type == TYPE_FP16 ? fp16_to_float(bits) : bf16_to_float(bits);
}

KERNEL_INLINE void view_store(const struct view *view, int64_t index, float value)
{
    if (view->type == TYPE_FP32)
        ((GLOBAL float *)(uintptr_t)view->address)[index] = value;
    else
        ((GLOBAL uint16_t *)(uintptr_t)view->address)[index] =
            (uint16_t)(view->type == TYPE_FP16 ? pack_fp16(value, 0) : pack_bf16(value, 0));
}
