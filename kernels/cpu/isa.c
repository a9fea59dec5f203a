#include "kernels/cpu/isa.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/processor.h"
#include "proto/op/error.h"

/* The names hold on every architecture, so that one setting suits them all. */
static const struct cpu_isa sets[] = {
    [LEVEL_PORTABLE] = {.name = "portable", .floats = {&cpu_kernels_portable, 8}},
#if defined(__x86_64__)
    [LEVEL_AVX2] = {.name = "avx2", .floats = {&cpu_kernels_avx2, 32}},
    [LEVEL_AVX512] = {.name = "avx512", .floats = {&cpu_kernels_avx512, 60}},
    [LEVEL_AVX512_BF16] = {"avx512bf16",
                           {&cpu_kernels_avx512, 60},
                           {[TYPE_BF16] = {&cpu_kernels_avx512bf16, 60}}},
    [LEVEL_AMX] = {"amx",
                   {&cpu_kernels_avx512, 60},
                   {[TYPE_BF16] = {&cpu_kernels_amx, 250}, [TYPE_FP16] = {&cpu_kernels_amx, 80}}},
#else
    {.name = "avx2"},
    {.name = "avx512"},
    {.name = "avx512bf16"},
    {.name = "amx"},
#endif
};

attnd_status cpu_isa_choose(const struct cpu_isa **isa, attnd_error *error)
{
    const char *cap = getenv(CPU_ISA_VARIABLE);
    int last = LEVEL_AMX, level = LEVEL_PORTABLE;

    while (cap && *cap && last >= 0 && strcmp(cap, sets[last].name) != 0)
        last--;
    if (last < 0)
        return error_set(error, ATTND_INVALID,
                         CPU_ISA_VARIABLE ": '%s' is not one of portable, avx2, avx512, avx512bf16 and amx",
                         cap);
    while (level < last && processor_has(level + 1))
        level++;
    *isa = &sets[level];
    return ATTND_OK;
}
