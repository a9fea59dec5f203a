/* The variants of the attention kernels, and the shape of each one's blocks on each family of GPUs. The
 * kernels are compiled from this table and the host launches by it. */
#pragma once

#include <stdint.h>

enum pass {
    PASS_FORWARD, /* holds queries, each wave its own */
    PASS_DECODE,  /* the same, but the waves hold the same few queries and share out the keys */
    PASS_QUERIES, /* backward: holds queries, and gives dq */
    PASS_KEYS,    /* backward: holds keys, and gives dk and dv */
    PASS_BIAS,    /* backward: holds queries, and gives dbias */
};

enum form {
    /* 16-bit rows in aligned chunks, up to this many dims, and no option that changes a score. */
    FORM_64,
    FORM_128,
    FORM_256,
    /* The same with any option. */
    FORM_64_GENERAL,
    FORM_128_GENERAL,
    FORM_256_GENERAL,
    /* Any dims, strides and options. */
    FORM_WIDE,
    FORM_WIDE_FP32,
    FORMS,
};

struct shape {
    uint16_t waves;
    uint16_t rows;       /* that a wave holds */
    uint16_t step;       /* rows that stream past a block in one turn of its loop */
    uint16_t slab;       /* dims of the result that a block computes */
    uint16_t shared_kib; /* each kernel asserts that it is enough */
    uint16_t parked;     /* dims of the held rows that wait in shared memory, for want of registers */
};

struct shapes {
    uint32_t lanes;
    struct shape forward[FORMS], decode[FORMS], backward[FORMS];
};

#define SHAPE_OF(shapes, pass, form)            \
    ((pass) == PASS_FORWARD  ? (shapes).forward \
     : (pass) == PASS_DECODE ? (shapes).decode  \
                             : (shapes).backward)[form]

/* In the backward passes, waves hold rows in pairs. */
#define SHAPE_BLOCK_ROWS(shape, pass) \
    ((shape).rows * ((pass) == PASS_FORWARD ? (shape).waves : (pass) == PASS_DECODE ? 1 : (shape).waves / 2))

/* Two waves a SIMD leave 256 registers to a lane, and a compute unit has 64 KiB. */
static const struct shapes cdna_shapes = {
    .lanes = 64,

    .forward[FORM_64] = {4, 32, 64, 64, 19, 0},
    .forward[FORM_128] = {8, 32, 64, 128, 35, 0},
    .forward[FORM_256] = {8, 16, 32, 256, 34, 0},
    .forward[FORM_64_GENERAL] = {4, 32, 32, 64, 10, 0},
    .forward[FORM_128_GENERAL] = {4, 32, 32, 128, 18, 0},
    .forward[FORM_256_GENERAL] = {8, 16, 32, 256, 34, 0},
    .forward[FORM_WIDE] = {4, 16, 32, 128, 18, 0},
    .forward[FORM_WIDE_FP32] = {4, 16, 32, 64, 28, 0},

    .decode[FORM_64_GENERAL] = {4, 16, 64, 64, 19, 0},
    .decode[FORM_128_GENERAL] = {2, 16, 32, 128, 18, 0},
    .decode[FORM_256_GENERAL] = {2, 16, 32, 256, 34, 0},
    .decode[FORM_WIDE] = {2, 16, 32, 128, 18, 0},
    .decode[FORM_WIDE_FP32] = {2, 16, 32, 64, 28, 0},

    .backward[FORM_64] = {4, 32, 32, 64, 27, 0},
    .backward[FORM_128] = {8, 32, 32, 128, 51, 0},
    .backward[FORM_256] = {8, 16, 16, 256, 38, 0},
    .backward[FORM_64_GENERAL] = {4, 32, 32, 64, 27, 0},
    .backward[FORM_128_GENERAL] = {8, 16, 32, 128, 43, 0},
    .backward[FORM_256_GENERAL] = {8, 16, 16, 256, 38, 0},
    .backward[FORM_WIDE] = {8, 16, 32, 128, 43, 0},
    .backward[FORM_WIDE_FP32] = {8, 16, 16, 64, 32, 0},
};

/* Held rows take twice the registers here, since both halves of a wave have them. */
static const struct shapes rdna3_shapes = {
    .lanes = 32,

    .forward[FORM_64] = {4, 32, 32, 64, 10, 0},
    .forward[FORM_128] = {8, 16, 32, 128, 18, 0},
    .forward[FORM_256] = {4, 16, 16, 256, 49, 256},
    .forward[FORM_64_GENERAL] = {4, 16, 32, 64, 10, 0},
    .forward[FORM_128_GENERAL] = {8, 16, 32, 128, 18, 0},
    .forward[FORM_256_GENERAL] = {8, 16, 16, 128, 41, 96},
    .forward[FORM_WIDE] = {8, 16, 32, 128, 18, 0},
    .forward[FORM_WIDE_FP32] = {4, 16, 32, 64, 29, 0},

    .decode[FORM_64_GENERAL] = {4, 16, 64, 64, 20, 0},
    .decode[FORM_128_GENERAL] = {2, 16, 32, 128, 22, 64},
    .decode[FORM_256_GENERAL] = {2, 16, 32, 64, 50, 256},
    .decode[FORM_WIDE] = {2, 16, 32, 128, 18, 0},
    .decode[FORM_WIDE_FP32] = {2, 16, 32, 64, 29, 0},

    .backward[FORM_64] = {8, 16, 32, 64, 28, 0},
    .backward[FORM_128] = {8, 16, 32, 128, 44, 0},
    .backward[FORM_256] = {8, 16, 16, 128, 62, 96},
    .backward[FORM_64_GENERAL] = {8, 16, 32, 64, 28, 0},
    .backward[FORM_128_GENERAL] = {8, 16, 16, 128, 22, 0},
    .backward[FORM_256_GENERAL] = {8, 16, 16, 128, 62, 96},
    .backward[FORM_WIDE] = {8, 16, 16, 128, 22, 0},
    .backward[FORM_WIDE_FP32] = {8, 16, 16, 64, 33, 0},
};

/* sm_86 and sm_89 allow a block 99 KiB. */
static const struct shapes ampere_shapes = {
    .lanes = 32,

    .forward[FORM_64] = {4, 32, 64, 64, 34, 0},
    .forward[FORM_128] = {4, 32, 32, 128, 42, 32},
    .forward[FORM_256] = {4, 16, 32, 256, 66, 0},
    .forward[FORM_64_GENERAL] = {4, 16, 32, 64, 18, 0},
    .forward[FORM_128_GENERAL] = {4, 16, 32, 128, 34, 0},
    .forward[FORM_256_GENERAL] = {4, 16, 16, 256, 34, 0},
    .forward[FORM_WIDE] = {8, 16, 32, 256, 34, 0},
    .forward[FORM_WIDE_FP32] = {4, 16, 32, 64, 26, 0},

    .decode[FORM_64_GENERAL] = {4, 16, 64, 64, 34, 0},
    .decode[FORM_128_GENERAL] = {4, 16, 64, 128, 66, 0},
    .decode[FORM_256_GENERAL] = {2, 16, 32, 256, 66, 0},
    .decode[FORM_WIDE] = {4, 16, 64, 128, 35, 0},
    .decode[FORM_WIDE_FP32] = {4, 16, 64, 64, 50, 0},

    .backward[FORM_64] = {4, 32, 32, 64, 43, 0},
    .backward[FORM_128] = {8, 32, 32, 128, 83, 0},
    .backward[FORM_256] = {8, 16, 16, 256, 59, 0},
    .backward[FORM_64_GENERAL] = {8, 16, 32, 64, 43, 0},
    .backward[FORM_128_GENERAL] = {8, 16, 32, 128, 67, 0},
    .backward[FORM_256_GENERAL] = {8, 16, 16, 256, 59, 0},
    .backward[FORM_WIDE] = {8, 16, 32, 128, 42, 0},
    .backward[FORM_WIDE_FP32] = {8, 16, 32, 64, 58, 0},
};
