/* A checksum of some bytes is the sum of a term for each of their 64-bit words. The last word is filled up
 * with zeros. */
#pragma once

#include "kernels/job.h"

/* SplitMix64's mixing function of the word plus a multiple of its index. It is a bijection of the word, so a
 * change to one word always changes the checksum. */
KERNEL_INLINE uint64_t checksum_term(uint64_t word, uint64_t place)
{
    uint64_t x = word + (place + 1) * 0x9E3779B97F4A7C15;

    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}
