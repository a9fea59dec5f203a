/* The variants of the attention kernels, and the shape of their blocks. Each family has a table of shapes,
 * which the kernels are compiled from and the host launches by. */
#pragma once

#include <stdint.h>

enum pass {
    PASS_FORWARD, /* holds queries, each wave its own */
    PASS_DECODE,  /* the same, but the waves hold the same few queries and share out the keys */
    PASS_QUERIES, /* backward: holds queries, and gives dq */
    PASS_KEYS,    /* backward: holds keys, and gives dk and dv */
    PASS_BIAS,    /* backward: holds queries, and gives dbias */
};

enum dim_class {
    /* 16-bit rows in aligned chunks, up to this many dims, and no option that changes a score. */
    CLASS_64,
    CLASS_128,
    CLASS_256,
    /* The same with any option. */
    CLASS_64_GENERAL,
    CLASS_128_GENERAL,
    CLASS_256_GENERAL,
    /* Any dims, strides and options. */
    CLASS_FALLBACK,
    CLASS_FALLBACK_FP32,
    DIM_CLASSES,
};

struct shape {
    uint16_t waves;
    uint16_t rows;       /* that a wave holds */
    uint16_t step;       /* rows that stream past a block in one turn of its loop */
    uint16_t dim_chunk;  /* dims of the result that a block computes */
    uint16_t shared_kib; /* each kernel asserts that it is enough */
    uint16_t in_lds;     /* dims of the resident rows that wait in shared memory, for want of registers */
};

struct shapes {
    uint32_t lanes;
    uint32_t flops_per_ns; /* that a processor sustains, roughly */
    struct shape forward[DIM_CLASSES], decode[DIM_CLASSES], backward[DIM_CLASSES];
};

#define SHAPE_OF(shapes, pass, dim_class)       \
    ((pass) == PASS_FORWARD  ? (shapes).forward \
     : (pass) == PASS_DECODE ? (shapes).decode  \
                             : (shapes).backward)[dim_class]

/* In the backward passes, waves hold rows in pairs. */
#define SHAPE_BLOCK_ROWS(shape, pass) \
    ((shape).rows * ((pass) == PASS_FORWARD ? (shape).waves : (pass) == PASS_DECODE ? 1 : (shape).waves / 2))
