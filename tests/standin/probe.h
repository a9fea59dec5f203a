/* The arguments of the kernels in probe.c, which show that the stand-in finds what it is meant to. */
#pragma once

#include <stdint.h>

#define PROBE_THREADS 128

struct probe {
    uint64_t words; /* one for each thread */
    uint32_t stride_bytes;
    uint32_t skip_barrier;
    struct probe_use {
        uint32_t offset, writes;
    } first, last;                /* of two bytes of LDS, by the block's first thread and by its last */
    float operand, upper_operand; /* of the matrix product, in lanes 0 to 15 and in the rest */
};
