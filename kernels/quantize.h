/* How an append turns numbers into the codes of an 8-bit cache. Every device runs this, so a cache has the
 * same bits wherever it was filled. An element of the cache stands for its code times its row's scale.
 *
 *                  bits           largest    NaN
 *     int8         two's compl.   127        none
 *     e4m3         s eeee mmm     448        s 1111 111     the exponent's bias is 7
 *     e4m3_fnuz    s eeee mmm     240        1 0000 000     the bias is 8, and zero has no sign
 */
#pragma once

#include "base/macros.h"
#include "kernels/job.h"

/* A row that is all below this counts as zeros, so it does not matter that some devices flush denormals. */
#define QUANTIZE_LEAST 0x1p-100F

KERNEL_INLINE uint32_t float_bits(float x)
{
    uint32_t bits;

    __builtin_memcpy(&bits, &x, sizeof bits);
    return bits;
}

KERNEL_INLINE float float_of_bits(uint32_t bits)
{
    float x;

    __builtin_memcpy(&x, &bits, sizeof x);
    return x;
}

/* A magnitude as an integer, which orders as the numbers do and puts NaN above them all. */
KERNEL_INLINE uint32_t magnitude_of(float x)
{
    return float_bits(x) & INT32_MAX;
}

KERNEL_INLINE float code_limit(uint32_t type)
{
    return type == TYPE_INT8 ? 127 : type == TYPE_FP8_E4M3 ? 448 : 240;
}

/* Kernels load an e4m3 code by moving its bits into an fp16, which makes it this many times too small. */
KERNEL_INLINE float code_unit(uint32_t type)
{
    return type == TYPE_INT8 ? 1 : type == TYPE_FP8_E4M3 ? 0x1p8F : 0x1p7F;
}

/* The scale of a row whose largest magnitude_of() is this. */
KERNEL_INLINE float row_scale_of(uint32_t largest, uint32_t type)
{
    if (largest >= magnitude_of(__builtin_inff()))
        return __builtin_nanf("");
    return largest < magnitude_of(QUANTIZE_LEAST) ? 0 : float_of_bits(largest) / code_limit(type);
}

/* Adding a large power of two rounds a number to that power's last place, and leaves it in the low bits. */
KERNEL_INLINE uint32_t rounded_units(float size, float unit)
{
    return float_bits(size + unit * 0x1p23F) - float_bits(unit * 0x1p23F);
}

/* The nearest code, or the even one of two. */
KERNEL_INLINE uint8_t code_of(float x, uint32_t type)
{
    const bool is_nan = magnitude_of(x) > magnitude_of(__builtin_inff()), fnuz = type == TYPE_FP8_E4M3_FNUZ;
    const uint32_t size = MIN(magnitude_of(x), magnitude_of(code_limit(type))), sign = float_bits(x) >> 31;

    if (type == TYPE_INT8) {
        const uint32_t units = is_nan ? 0 : rounded_units(float_of_bits(size), 1);

        return (uint8_t)(sign ? -units : units);
    }

    const uint32_t least_normal = magnitude_of(fnuz ? 0x1p-7F : 0x1p-6F);
    const uint32_t code = size < least_normal
                              ? rounded_units(float_of_bits(size), float_of_bits(least_normal) / 8)
                              : 8 + ((size - least_normal + 0x7FFFF + (size >> 20 & 1)) >> 20);
    if (is_nan)
        return fnuz ? 0x80 : 0x7F;
    return (uint8_t)(fnuz && code == 0 ? 0 : code | sign << 7);
}

/* A row that has made its own scale 0 or NaN is stored as zeros. */
KERNEL_INLINE bool row_has_codes(const struct job *job, float scale)
{
    return !(job->features & FEATURE_ROW_SCALES) || scale > 0;
}
