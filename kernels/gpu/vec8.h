/* Eight numbers from a row of a tensor, whatever its type and alignment. */
#pragma once

#include "kernels/gpu/target.h"

KERNEL_INLINE f32x8 vec8_unpack(u32x4 chunk, uint32_t type)
{
    f32x8 vec8;

    UNROLL for (int i = 0; i < 8; i++)
    {
        uint16_t bits = (uint16_t)(chunk[i / 2] >> i % 2 * 16);

        vec8[i] = type == TYPE_FP16 ? fp16_to_float(bits) : bf16_to_float(bits);
    }
    return vec8;
}

/* Eight whole and aligned floats. */
KERNEL_INLINE f32x8 vec8_load_fp32(uint64_t address)
{
    const GLOBAL f32x4 *halves = (const GLOBAL f32x4 *)(uintptr_t)address;

    return __builtin_shufflevector(halves[0], halves[1], 0, 1, 2, 3, 4, 5, 6, 7);
}

/* Elements `first` onwards of the row at `address`, one at a time; zeros from element `end` on. */
KERNEL_INLINE f32x8 vec8_gather(uint64_t address, uint32_t type, int64_t stride, int32_t first, int32_t end)
{
    struct view row = {.address = address, .type = type};
    f32x8 vec8 = 0;

    NO_UNROLL for (int32_t i = MIN(first + 8, end) - 1; i >= first; i--)
    {
        vec8 = __builtin_shufflevector(vec8, vec8, 0, 0, 1, 2, 3, 4, 5, 6);
        vec8[0] = view_load(&row, i * stride);
    }
    return vec8;
}

/* The same of a row that is known to have them all, side by side and aligned. */
KERNEL_INLINE f32x8 vec8_load_aligned(uint64_t address, uint32_t type, int32_t first)
{
    if (type == TYPE_FP32)
        return vec8_load_fp32(address + (uint32_t)first * 4);
    return vec8_unpack(*(const GLOBAL u32x4 *)(uintptr_t)(address + (uint32_t)first * 2), type);
}

/* Whichever of the two the row allows. `first` is a multiple of 8. */
KERNEL_INLINE f32x8 vec8_load(uint64_t address, uint32_t type, int64_t stride, int32_t first, int32_t end)
{
    if (stride == 1 && first + 8 <= end && address % 16 == 0)
        return vec8_load_aligned(address, type, first);
    return vec8_gather(address, type, stride, first, end);
}
