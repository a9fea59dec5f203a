/* A warpgroup's asynchronous matrix products, D[64][n] += A[64][16] B[16][n], for a module's ELEMENT type.
 *
 * Tiles are named by the descriptors of tile.h, and D is spread over the warpgroup as fragment.h draws it.
 * tests/hopper/model/ has a version of this file for the host. */
#pragma once

#include "kernels/gpu/hopper/ptx.h"

/* The instruction names every register of D, so there is a list for each n. */
// clang-format off
#define D_8(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), \
               "+f"(d[(i) + 4]), "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])
#define D_N32 D_8(0), D_8(8)
#define D_N48 D_N32, D_8(16)
#define D_N64 D_N48, D_8(24)
#define D_N80 D_N64, D_8(32)
#define D_N96 D_N80, D_8(40)
#define D_N128 D_N96, D_8(48), D_8(56)
#define D_N192 D_N128, D_8(64), D_8(72), D_8(80), D_8(88)
#define D_N256 D_N192, D_8(96), D_8(104), D_8(112), D_8(120)

#define NAMES_N32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_N48 NAMES_N32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_N64 NAMES_N48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_N80 NAMES_N64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_N96 NAMES_N80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_N128 NAMES_N96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_N192 NAMES_N128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
    ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_N256 NAMES_N192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
    ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define FOR_EACH_N(X) X(32) X(48) X(64) X(80) X(96) X(128) X(192) X(256)
// clang-format on

#define WGMMA_OF(n, type, operands, ...)                                                             \
    __asm__ volatile("{ .reg .pred p; setp.ne.u32 p, %[add], 0;\n\t"                                 \
                     "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" NAMES_N##n \
                     "}, " operands "; }"                                                            \
                     : D_N##n                                                                        \
                     : [add] "r"((uint32_t)add), [b] "l"(b), __VA_ARGS__)

#define WGMMA_CASE(n, ...)                    \
    case n:                                   \
        if (ELEMENT == TYPE_BF16)             \
            WGMMA_OF(n, "bf16", __VA_ARGS__); \
        else                                  \
            WGMMA_OF(n, "f16", __VA_ARGS__);  \
        break;

#define A_IN_SHARED(n) WGMMA_CASE(n, "%[a], %[b], p, 1, 1, 0, 0", [a] "l"(a))
#define A_IN_REGISTERS(n)                                                                           \
    WGMMA_CASE(n, "{%[a0], %[a1], %[a2], %[a3]}, %[b], p, 1, 1, 1", [a0] "r"(a[0]), [a1] "r"(a[1]), \
               [a2] "r"(a[2]), [a3] "r"(a[3]))

/* The depth runs along the rows of both tiles. Without `add`, D is overwritten. */
KERNEL_INLINE void wgmma_shared(int n, float *d, uint64_t a, uint64_t b, bool add)
{
    switch (n) {
        FOR_EACH_N(A_IN_SHARED)
    default:
        __builtin_trap();
    }
}

/* The depth runs down the columns of B's tile. A must be computed afresh for each product: CUDA 13.0's
 * assembler can give the registers of an A that is kept from one turn of a loop to the next to another value.
 */
KERNEL_INLINE void wgmma_registers(int n, float *d, const uint32_t a[4], uint64_t b, bool add)
{
    switch (n) {
        FOR_EACH_N(A_IN_REGISTERS)
    default:
        __builtin_trap();
    }
}

/* The compiler does not know that products use registers asynchronously. This keeps it from moving their
 * other uses across a fence or a wait. */
KERNEL_INLINE void wgmma_pin(float *d, int n)
{
    UNROLL
    for (int i = 0; i < n / 2; i++)
        __asm__ volatile("" : "+f"(d[i]));
}

/* For a D that is about to be overwritten: its old values need not be kept until then. */
KERNEL_INLINE void wgmma_discard(float *d, int n)
{
    UNROLL
    for (int i = 0; i < n / 2; i++)
        __asm__ volatile("" : "=f"(d[i]));
}

KERNEL_INLINE void wgmma_pin_operand(uint32_t *a, int depth)
{
    UNROLL
    for (int i = 0; i < depth / 4; i++)
        __asm__ volatile("" : "+r"(a[i]));
}

/* Comes between ordinary uses of registers and products on them. */
KERNEL_INLINE void wgmma_fence(void)
{
    __asm__ volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/* Makes a group of the products issued since the last. */
KERNEL_INLINE void wgmma_commit(void)
{
    __asm__ volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits for all groups but the latest `pending`, a constant. */
KERNEL_INLINE void wgmma_wait(int pending)
{
    __asm__ volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}
