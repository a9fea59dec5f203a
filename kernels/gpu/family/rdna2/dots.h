/* A 16x16x16 product from RDNA2's vector instructions.
 *
 * DPP's row_share lets every lane of a half-wave take an operand from the same one of its lanes, at no cost.
 * So a half-wave reads its eight streamed rows only once, a chunk to a lane, and each lane multiplies all of
 * them with the two chunks of its own resident row:
 *
 *     sum[e] += first . (the chunk of lane e) + second . (the chunk of lane 8 + e)
 *
 * fp16 takes 64 dot products of pairs. bf16 has no such instruction, and takes 128 FMAs in fp32.
 *
 * This is assembly because the compiler takes many times as long over the same instructions as builtins.
 * RDNA2 needs no wait states between them. Every lane of the wave must take part. */
#pragma once

// clang-format off
#define DOTS_STEP(opcode, e, lane, streamed, resident) \
    opcode " %" #e ", " streamed ", " resident " row_share:" #lane " row_mask:0xf bank_mask:0xf\n"

#define DOTS_ROUND(opcode, streamed, first, second)                                             \
    DOTS_STEP(opcode, 0, 0, streamed, first)   DOTS_STEP(opcode, 1, 1, streamed, first)         \
    DOTS_STEP(opcode, 2, 2, streamed, first)   DOTS_STEP(opcode, 3, 3, streamed, first)         \
    DOTS_STEP(opcode, 4, 4, streamed, first)   DOTS_STEP(opcode, 5, 5, streamed, first)         \
    DOTS_STEP(opcode, 6, 6, streamed, first)   DOTS_STEP(opcode, 7, 7, streamed, first)         \
    DOTS_STEP(opcode, 0, 8, streamed, second)  DOTS_STEP(opcode, 1, 9, streamed, second)        \
    DOTS_STEP(opcode, 2, 10, streamed, second) DOTS_STEP(opcode, 3, 11, streamed, second)       \
    DOTS_STEP(opcode, 4, 12, streamed, second) DOTS_STEP(opcode, 5, 13, streamed, second)       \
    DOTS_STEP(opcode, 6, 14, streamed, second) DOTS_STEP(opcode, 7, 15, streamed, second)

#define DOTS_FP16(word) DOTS_ROUND("v_dot2c_f32_f16_dpp", "%[s" #word "]", "%[f" #word "]", "%[g" #word "]")

/* Widening in C would be moved out of the loop, and the resident rows would take twice the registers. */
#define DOTS_BF16_HALF(widen, constant, word)           \
    widen " %[s], " constant ", %[s" #word "]\n"        \
    widen " %[f], " constant ", %[f" #word "]\n"        \
    widen " %[g], " constant ", %[g" #word "]\n"        \
    DOTS_ROUND("v_fmac_f32_dpp", "%[s]", "%[f]", "%[g]")

#define DOTS_BF16(word) DOTS_BF16_HALF("v_lshlrev_b32", "16", word) DOTS_BF16_HALF("v_and_b32", "0xffff0000", word)

#define DOTS_SUMS(sum)                                          \
    "+&v"((sum).s0), "+&v"((sum).s1), "+&v"((sum).s2), "+&v"((sum).s3), \
    "+&v"((sum).s4), "+&v"((sum).s5), "+&v"((sum).s6), "+&v"((sum).s7)

#define DOTS_WORDS(name, chunk) \
    [name##0] "v"((chunk).x), [name##1] "v"((chunk).y), [name##2] "v"((chunk).z), [name##3] "v"((chunk).w)
// clang-format on

KERNEL_INLINE tile_t dots(tile_t sum, u32x4 first, u32x4 second, u32x4 streamed)
{
#ifdef GPU_STANDIN
    return (TILE_FP16 ? model_dots_fp16 : model_dots_bf16)(sum, first, second, streamed);
#else
    float wide[3];

    if (TILE_FP16)
        __asm__(DOTS_FP16(0) DOTS_FP16(1) DOTS_FP16(2) DOTS_FP16(3)
                : DOTS_SUMS(sum)
                : DOTS_WORDS(f, first), DOTS_WORDS(g, second), DOTS_WORDS(s, streamed));
    else
        __asm__(DOTS_BF16(0) DOTS_BF16(1) DOTS_BF16(2) DOTS_BF16(3)
                : DOTS_SUMS(sum), [f] "=&v"(wide[0]), [g] "=&v"(wide[1]), [s] "=&v"(wide[2])
                : DOTS_WORDS(f, first), DOTS_WORDS(g, second), DOTS_WORDS(s, streamed));
    return sum;
#endif
}

/* The same for eight fp32 numbers in place of each chunk, and from zero. */
KERNEL_INLINE tile_t dots_fp32(f32x8 first, f32x8 second, f32x8 streamed)
{
#ifdef GPU_STANDIN
    return model_dots(0, first, second, streamed);
#else
    tile_t sum = 0;

    FOR_EACH (i, CHUNK)
        __asm__(DOTS_ROUND("v_fmac_f32_dpp", "%[s]", "%[f]", "%[g]")
                : DOTS_SUMS(sum)
                : [f] "v"(first[i]), [g] "v"(second[i]), [s] "v"(streamed[i]));
    return sum;
#endif
}
