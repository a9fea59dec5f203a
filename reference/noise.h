/* A seeded stream of random numbers, the same on every machine. One thread at a time. */
#pragma once

#include "proto/op/attnd_op.h"

struct noise {
    uint64_t state; /* any seed will do */
};

/* SplitMix64. */
static inline uint64_t noise_bits(struct noise *noise)
{
    uint64_t x = noise->state += 0x9E3779B97F4A7C15ULL;

    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ x >> 27) * 0x94D049BB133111EBULL;
    return x ^ x >> 31;
}

/* In [0, 1). */
double noise_uniform(struct noise *noise);

/* With mean 0 and variance 1. */
double noise_normal(struct noise *noise);

/* Writes `count` adjacent normal values of a float type, at about a nanosecond each if there are many. */
void noise_fill(struct noise *noise, attnd_dtype dtype, void *data, size_t count);
