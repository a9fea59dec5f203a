/* The variants of the attention kernels, and the shape of their blocks. Each family has a table of shapes,
 * which the kernels are compiled from and the host launches by. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/macros.h"

enum pass {
    PASS_FORWARD, /* holds queries, each wave its own */
    PASS_DECODE,  /* the same, but the waves hold the same few queries and share out the keys */
    PASS_QUERIES, /* backward: holds queries, and gives dq */
    PASS_KEYS,    /* backward: holds keys, and gives dk and dv */
    PASS_BIAS,    /* backward: holds queries, and gives dbias */
};

/* A job takes the first class that holds it and that its family has a shape for. */
enum dim_class {
    CLASS_48,
    CLASS_64,
    CLASS_96,
    CLASS_128,
    CLASS_160,
    CLASS_192,
    CLASS_256,
    CLASS_32_GENERAL,
    CLASS_64_GENERAL,
    CLASS_128_GENERAL,
    CLASS_256_GENERAL,
    CLASS_384_GENERAL,
    CLASS_512_GENERAL,
    CLASS_576_GENERAL,
    CLASS_FALLBACK,
    CLASS_64_GENERAL_FP32,
    CLASS_128_GENERAL_FP32,
    CLASS_FALLBACK_FP32,
    DIM_CLASSES,
};

struct class_limits {
    const char *name; /* the end of its modules' names */
    uint16_t dim,
        dim_v;    /* the most, of rows in aligned chunks. 0 in a fallback, which takes any dims and strides */
    bool general; /* it takes every feature, not only FEATURES_PLAIN */
    bool fp32;
};

static const struct class_limits class_limits[DIM_CLASSES] = {
    [CLASS_48] = {"48", 48, 48, false, false},
    [CLASS_64] = {"64", 64, 64, false, false},
    [CLASS_96] = {"96", 96, 96, false, false},
    [CLASS_128] = {"128", 128, 128, false, false},
    [CLASS_160] = {"160", 160, 160, false, false},
    [CLASS_192] = {"192", 192, 128, false, false},
    [CLASS_256] = {"256", 256, 256, false, false},
    [CLASS_32_GENERAL] = {"32_general", 32, 32, true, false},
    [CLASS_64_GENERAL] = {"64_general", 64, 64, true, false},
    [CLASS_128_GENERAL] = {"128_general", 128, 128, true, false},
    [CLASS_256_GENERAL] = {"256_general", 256, 256, true, false},
    [CLASS_384_GENERAL] = {"384_general", 384, 384, true, false},
    [CLASS_512_GENERAL] = {"512_general", 512, 512, true, false},
    [CLASS_576_GENERAL] = {"576_general", 576, 512, true, false},
    [CLASS_FALLBACK] = {"fallback", 0, 0, true, false},
    [CLASS_64_GENERAL_FP32] = {"64_general", 64, 64, true, true},
    [CLASS_128_GENERAL_FP32] = {"128_general", 128, 128, true, true},
    [CLASS_FALLBACK_FP32] = {"fallback", 0, 0, true, true},
};

struct shape {
    uint16_t waves;      /* 0: the family has no such variant */
    uint16_t rows;       /* that a wave holds */
    uint16_t step;       /* rows that stream past a block in one turn of its loop */
    uint16_t shared_kib; /* each kernel asserts that it is enough */

    /* The rest are 0 unless registers or latency call for them. */
    uint16_t dim_chunk; /* dims of the result that a block computes, if not all */
    uint16_t in_lds;    /* dims of the resident rows that wait in shared memory */
    uint16_t dim_waves; /* forward: waves that hold the same rows, and share out their dims */
    uint16_t lead;      /* steps that asynchronous copies run ahead, if more than 2 */
    bool no_prefetch;   /* a step's bias and mask are loaded where they are used */
};

#define BLOCK(waves_, rows_, step_, kib, ...) \
    {.waves = (waves_), .rows = (rows_), .step = (step_), .shared_kib = (kib), __VA_ARGS__}

struct shapes {
    uint32_t lanes;
    uint32_t flops_per_ns; /* that a processor sustains, roughly */
    struct shape forward[DIM_CLASSES], decode[DIM_CLASSES], backward[DIM_CLASSES], bias[DIM_CLASSES];
};

#define SHAPE_OF(shapes, pass, dim_class)       \
    ((pass) == PASS_FORWARD  ? (shapes).forward \
     : (pass) == PASS_DECODE ? (shapes).decode  \
     : (pass) == PASS_BIAS   ? (shapes).bias    \
                             : (shapes).backward)[dim_class]

/* In the backward passes, waves hold rows in pairs. */
#define SHAPE_BLOCK_ROWS(shape, pass)                                                    \
    ((shape).rows * ((pass) == PASS_FORWARD  ? (shape).waves / MAX((shape).dim_waves, 1) \
                     : (pass) == PASS_DECODE ? 1                                         \
                                             : (shape).waves / 2))

/* The keys of dbias that a block owns. */
#define DBIAS_COLUMNS 128
