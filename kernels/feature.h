/* A feature is an option that a kernel must know about to give the right result. Lowering sets a bit in the
 * job for each one that the op uses, and each kernel lists the bits that it implements. A job with any other
 * bit is refused, so a new option is never ignored. */
#pragma once

#include <stdint.h>

enum feature {
    FEATURE_WINDOW = 1 << 0, /* causal included */
    FEATURE_SOFTCAP = 1 << 1,
    FEATURE_ALIBI = 1 << 2,
    FEATURE_BIAS = 1 << 3,
    FEATURE_MASK = 1 << 4,
    FEATURE_DROPOUT = 1 << 5,
    FEATURE_SINKS = 1 << 6,
    FEATURE_PACKED = 1 << 7,
    FEATURE_CACHE = 1 << 8, /* lengths, left padding, pages and appended rows */
    FEATURE_DBIAS = 1 << 9,
    FEATURE_BLOCK_MASK = 1 << 10,
    FEATURE_QUANTIZED = 1 << 11,  /* k and v have 8 bits, and scales */
    FEATURE_ROW_SCALES = 1 << 12, /* with it: each row has its own, which an append works out */
};

/* With only these, a score is scale * q.k, is hidden by nothing but the window, and is never dropped. */
#define FEATURES_PLAIN (FEATURE_WINDOW | FEATURE_SINKS | FEATURE_PACKED | FEATURE_CACHE)

#define FEATURES_QUANTIZED (FEATURE_QUANTIZED | FEATURE_ROW_SCALES)

/* The op's name for the lowest of these bits. */
static inline const char *feature_name(uint32_t features)
{
    static const char *const names[32] = {"window",     "softcap",     "alibi",        "bias",     "mask",
                                          "dropout",    "sinks",       "cu_seqlens_q", "KV cache", "dbias",
                                          "block_mask", "8-bit cache", "8-bit cache"};
    const char *name = names[__builtin_ctz(features)];

    return name ? name : "an unknown option";
}
