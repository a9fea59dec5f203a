#include <cpuid.h>
#include <stdio.h>
#include <string.h>

#include "kernels/cpu/processor.h"
#include "os/process.h"

struct cpuid {
    unsigned eax, ebx, ecx, edx;
};

static struct cpuid cpuid_read(unsigned leaf, unsigned subleaf)
{
    struct cpuid id = {0};

    __get_cpuid_count(leaf, subleaf, &id.eax, &id.ebx, &id.ecx, &id.edx);
    return id;
}

static bool amx_request(void)
{
    const unsigned bf16_and_tiles = 1U << 22 | 1U << 24;

    return (cpuid_read(7, 0).edx & bf16_and_tiles) == bf16_and_tiles && process_enable_amx();
}

bool processor_has(enum processor_level level)
{
    switch (level) {
    case LEVEL_AVX2:
        return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
               (cpuid_read(1, 0).ecx & bit_F16C);
    case LEVEL_AVX512:
        return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    case LEVEL_AVX512_BF16:
        return __builtin_cpu_supports("avx512bf16");
    case LEVEL_AMX:
        return amx_request();
    default:
        return true;
    }
}

void processor_name(char *name, size_t size)
{
    struct cpuid leaves[] = {
        cpuid_read(0x80000002, 0), cpuid_read(0x80000003, 0), cpuid_read(0x80000004, 0), {0}};
    const char *brand = (const char *)leaves + strspn((const char *)leaves, " ");
    int length = (int)strlen(brand);

    while (length > 0 && brand[length - 1] == ' ')
        length--;
    snprintf(name, size, "%.*s%s", length, brand, length > 0 ? "" : "CPU");
}
