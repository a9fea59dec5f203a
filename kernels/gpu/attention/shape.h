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
    CLASS_64_TINY,
    CLASS_32,
    CLASS_64_SHORT,
    CLASS_48,
    CLASS_64,
    CLASS_96,
    CLASS_128,
    CLASS_160,
    CLASS_192,
    CLASS_256,
    CLASS_64_DROPOUT,
    CLASS_96_DROPOUT,
    CLASS_128_DROPOUT,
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
    CLASS_256_GENERAL_FP32,
    CLASS_512_GENERAL_FP32,
    CLASS_FALLBACK_FP32,
    CLASS_64_QUANTIZED,
    CLASS_128_QUANTIZED,
    CLASS_256_QUANTIZED,
    CLASS_576_QUANTIZED,
    CLASS_FALLBACK_QUANTIZED,
    DIM_CLASSES,
};

struct class_limits {
    const char *name; /* the end of its modules' names */
    uint16_t dim,
        dim_v;    /* the most, of rows in aligned chunks. 0 in a fallback, which takes any dims and strides */
    bool general; /* it takes every feature, not only FEATURES_PLAIN */
    bool dropout; /* it is for jobs that are plain but for dropout, and takes no others */
    bool tiny;    /* it is for many short sequences of at most TINY_ROWS, and takes no other jobs */
    bool fp32;
    bool quantized; /* it is for 8-bit caches, and computes in fp16 whatever the queries' type */
    uint16_t keys;  /* the most, if not 0: smaller steps and more blocks at once suit short rows */
};

/* With at least this many KV heads in all, and at most these keys, a job is many short sequences. */
#define MANY_UNITS 128
#define SHORT_KEYS 128
#define TINY_ROWS 32

/* A cache is not trained, and Philox would take registers that the codes need. */
#define CLASS_TAKES_DROPOUT(limits) (!(limits).quantized || (limits).dim == 0)

static const struct class_limits class_limits[DIM_CLASSES] = {
    [CLASS_64_TINY] = {.name = "64_tiny", .dim = 64, .dim_v = 64, .general = true, .tiny = true},
    [CLASS_32] = {.name = "32", .dim = 32, .dim_v = 32},
    [CLASS_64_SHORT] = {.name = "64_short", .dim = 64, .dim_v = 64, .keys = 320},
    [CLASS_48] = {.name = "48", .dim = 48, .dim_v = 48},
    [CLASS_64] = {.name = "64", .dim = 64, .dim_v = 64},
    [CLASS_96] = {.name = "96", .dim = 96, .dim_v = 96},
    [CLASS_128] = {.name = "128", .dim = 128, .dim_v = 128},
    [CLASS_160] = {.name = "160", .dim = 160, .dim_v = 160},
    [CLASS_192] = {.name = "192", .dim = 192, .dim_v = 128},
    [CLASS_256] = {.name = "256", .dim = 256, .dim_v = 256},
    [CLASS_64_DROPOUT] = {.name = "64_dropout", .dim = 64, .dim_v = 64, .dropout = true},
    [CLASS_96_DROPOUT] = {.name = "96_dropout", .dim = 96, .dim_v = 96, .dropout = true},
    [CLASS_128_DROPOUT] = {.name = "128_dropout", .dim = 128, .dim_v = 128, .dropout = true},
    [CLASS_32_GENERAL] = {.name = "32_general", .dim = 32, .dim_v = 32, .general = true},
    [CLASS_64_GENERAL] = {.name = "64_general", .dim = 64, .dim_v = 64, .general = true},
    [CLASS_128_GENERAL] = {.name = "128_general", .dim = 128, .dim_v = 128, .general = true},
    [CLASS_256_GENERAL] = {.name = "256_general", .dim = 256, .dim_v = 256, .general = true},
    [CLASS_384_GENERAL] = {.name = "384_general", .dim = 384, .dim_v = 384, .general = true},
    [CLASS_512_GENERAL] = {.name = "512_general", .dim = 512, .dim_v = 512, .general = true},
    [CLASS_576_GENERAL] = {.name = "576_general", .dim = 576, .dim_v = 512, .general = true},
    [CLASS_FALLBACK] = {.name = "fallback", .general = true},
    [CLASS_64_GENERAL_FP32] = {.name = "64_general", .dim = 64, .dim_v = 64, .general = true, .fp32 = true},
    [CLASS_128_GENERAL_FP32] =
        {.name = "128_general", .dim = 128, .dim_v = 128, .general = true, .fp32 = true},
    [CLASS_256_GENERAL_FP32] =
        {.name = "256_general", .dim = 256, .dim_v = 256, .general = true, .fp32 = true},
    [CLASS_512_GENERAL_FP32] =
        {.name = "512_general", .dim = 512, .dim_v = 512, .general = true, .fp32 = true},
    [CLASS_FALLBACK_FP32] = {.name = "fallback", .general = true, .fp32 = true},
    [CLASS_64_QUANTIZED] =
        {.name = "64_quantized", .dim = 64, .dim_v = 64, .general = true, .quantized = true},
    [CLASS_128_QUANTIZED] =
        {.name = "128_quantized", .dim = 128, .dim_v = 128, .general = true, .quantized = true},
    [CLASS_256_QUANTIZED] =
        {.name = "256_quantized", .dim = 256, .dim_v = 256, .general = true, .quantized = true},
    [CLASS_576_QUANTIZED] =
        {.name = "576_quantized", .dim = 576, .dim_v = 512, .general = true, .quantized = true},
    [CLASS_FALLBACK_QUANTIZED] = {.name = "fallback_quantized", .general = true, .quantized = true},
};

struct shape {
    uint16_t waves;      /* 0: the family has no such variant */
    uint16_t rows;       /* that a wave holds */
    uint16_t step;       /* rows that stream past a block in one turn of its loop */
    uint16_t shared_kib; /* each kernel asserts that it is enough */

    /* The rest are 0 unless registers or latency call for them. */
    uint16_t dim_chunk; /* dims of the result that a block computes, if not all */
    uint16_t in_lds;    /* dims of the resident rows that wait in shared memory */
    uint16_t dim_waves; /* waves that hold the same rows, and share out their dims */
    uint16_t lead;      /* steps that asynchronous copies run ahead, if more than 2 */
    bool unpaired;      /* backward, with queries resident: one wave computes both S and dP of its rows */
    bool saves_lds;     /* with dim_waves: the stream has fewer LDS tiles, and more barriers */
    bool no_prefetch;   /* a step's bias and mask are loaded where they are used */
};

#define BLOCK(waves_, rows_, step_, kib, ...) \
    {.waves = (waves_), .rows = (rows_), .step = (step_), .shared_kib = (kib), __VA_ARGS__}

struct shapes {
    uint32_t lanes;
    uint32_t flops_per_ns; /* that a processor sustains, roughly */
    bool stops_early;      /* forward: a wave computes nothing past the last key that its rows see */
    bool dropout_by_head;  /* a block of one head draws faster, since its Philox key is a scalar */
    bool no_matrix_cores;  /* products are so slow that options, fp32 and the fallback add little to them */
    struct shape forward[DIM_CLASSES], decode[DIM_CLASSES], queries[DIM_CLASSES], keys[DIM_CLASSES],
        bias[DIM_CLASSES];
};

/* Around a table that includes another family's rows, and then gives some of them again. */
#define SHAPES_OVERRIDE_BEGIN \
    _Pragma("GCC diagnostic push") _Pragma("GCC diagnostic ignored \"-Woverride-init\"")
#define SHAPES_OVERRIDE_END _Pragma("GCC diagnostic pop")

#define SHAPE_OF(shapes, pass, dim_class)        \
    ((pass) == PASS_FORWARD   ? (shapes).forward \
     : (pass) == PASS_DECODE  ? (shapes).decode  \
     : (pass) == PASS_QUERIES ? (shapes).queries \
     : (pass) == PASS_KEYS    ? (shapes).keys    \
                              : (shapes).bias)[dim_class]

#define SHAPE_IS_PAIRED(shape, pass) ((pass) != PASS_FORWARD && (pass) != PASS_DECODE && !(shape).unpaired)

#define SHAPE_BLOCK_ROWS(shape, pass)                                                    \
    ((shape).rows * ((pass) == PASS_DECODE ? 1                                           \
                                           : (shape).waves / MAX((shape).dim_waves, 1) / \
                                                 (SHAPE_IS_PAIRED(shape, pass) ? 2 : 1)))

/* The keys of dbias that a block owns. */
#define DBIAS_COLUMNS 128
