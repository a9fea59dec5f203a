/* Division by a number that the host knows, in three instructions. The card's own takes about 25, which the
 * scheduler cannot spare on short work tiles. */
#pragma once

#include "kernels/job.h"

struct divisor {
    uint32_t value, multiplier, shift;
};

/* `value` is from 1 to 2^31. */
static inline struct divisor divisor_of(uint32_t value)
{
    uint32_t shift = value > 1 ? 32 - (uint32_t)__builtin_clz(value - 1) : 0;

    return (struct divisor){value, (uint32_t)((((1ULL << shift) - value) << 32) / value + 1), shift};
}

/* `n` is below 2^31. */
KERNEL_INLINE uint32_t quotient_by(uint32_t n, struct divisor divisor)
{
    return ((uint32_t)((uint64_t)n * divisor.multiplier >> 32) + n) >> divisor.shift;
}

KERNEL_INLINE uint32_t remainder_by(uint32_t n, struct divisor divisor)
{
    return n - quotient_by(n, divisor) * divisor.value;
}
