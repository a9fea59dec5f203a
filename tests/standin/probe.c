#include "tests/standin/probe.h"

#include "kernels/gpu/target.h"

KERNEL_INLINE GLOBAL uint32_t *own_word(const struct probe *probe)
{
    return (GLOBAL uint32_t *)(uintptr_t)probe->words + thread_index();
}

/* Gives each thread the number of the one at the other end of the block. */
KERNEL void probe_reverse(struct probe probe)
{
    uint32_t self = thread_index(), other = PROBE_THREADS - 1 - self;

    *(SHARED uint32_t *)(gpu_shared + (size_t)self * probe.stride_bytes) = self;
    if (!probe.skip_barrier)
        block_barrier();
    *own_word(&probe) = *(SHARED uint32_t *)(gpu_shared + (size_t)other * probe.stride_bytes);
}

KERNEL void probe_share(struct probe probe)
{
    typedef volatile uint16_t __attribute__((aligned(1))) pair;
    struct probe_use use = thread_index() == 0 ? probe.first : probe.last;
    SHARED pair *bytes = (SHARED pair *)(gpu_shared + use.offset);

    if (thread_index() != 0 && thread_index() != PROBE_THREADS - 1)
        return;
    if (use.writes)
        *bytes = 0;
    else
        *own_word(&probe) = *bytes;
}

KERNEL void probe_fresh_lds(struct probe probe)
{
    *own_word(&probe) = ((SHARED uint32_t *)gpu_shared)[thread_index()];
}

/* The sum of 16 operands. */
KERNEL void probe_multiply(struct probe probe)
{
    _Float16 operand = (_Float16)(lane_index() < 16 ? probe.operand : probe.upper_operand);
#ifdef __GFX11__
    typedef _Float16 part __attribute__((ext_vector_type(16)));
    typedef float sums __attribute__((ext_vector_type(8)));
    float sum = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32((part)operand, (part)1, (sums)0)[0];
#else
    typedef _Float16 part __attribute__((ext_vector_type(4)));
    float sum = __builtin_amdgcn_mfma_f32_16x16x16f16((part)operand, (part)1, (f32x4)0, 0, 0, 0)[0];
#endif
    *own_word(&probe) = BIT_CAST(uint32_t, sum);
}
