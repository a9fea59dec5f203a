#include "tests/standin/probe.h"

enum {
    TILE_FP16 = 1,
    DIM = 64,
    LDS_DIM = 64,
    WAVE_COLUMNS = 16,
};

#include "kernels/gpu/tile.h"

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
    const float operand = lane_index() < 16 ? probe.operand : probe.upper_operand;
    const u32x4 operands[2] = {(u32x4)pack_fp16(operand, operand), (u32x4)pack_fp16(operand, operand)};
    const struct frag_p ones = frag_p_of(1);
    struct frag_v values;

    __builtin_memcpy(&values, operands, sizeof values);
    *own_word(&probe) = BIT_CAST(uint32_t, mma_ab(0, &ones, &values)[0]);
}
