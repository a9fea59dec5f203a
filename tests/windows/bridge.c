/* A HIP DLL for Wine, which winegcc builds as a Linux library. It passes each call to the stand-in,
 * STANDIN_PATH, which poses as release ROCM. It also keeps a record of launches, and can drop them.
 *
 * Every argument that attnd passes on Windows is an integer or a pointer, so one signature serves all calls.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "driver/hip_abi.h"

#define WINDOWS_ABI __attribute__((ms_abi))
#define NOT_SUPPORTED 801

#define PARAMETERS                                                                                  \
    uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f, uint64_t g, uint64_t h, \
        uint64_t i, uint64_t j, uint64_t k
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k

WINDOWS_ABI uint32_t GetEnvironmentVariableA(const char *name, char *value, uint32_t capacity);

static struct launches {
    uint64_t are_dropped, count, blocks, most_blocks, last_stream;
} launches;

static void *standin;

/* The stand-in reads Linux's environment, which a Windows process cannot set for its children. */
static void load_standin(void)
{
    static const char *const settings[] = {"STANDIN_ARCH", "STANDIN_PROCESSORS"};

    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++) {
        char value[256] = "";

        if (GetEnvironmentVariableA(settings[i], value, sizeof value))
            setenv(settings[i], value, 1);
    }
    setenv("STANDIN_ROCM", ROCM, 1);
    standin = dlopen(STANDIN_PATH, RTLD_NOW);
    if (!standin)
        abort();
}

static uint64_t pass_on(const char *name, PARAMETERS)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load_standin);
    if (strcmp(name, "hipModuleLaunchKernel") == 0) {
        const uint32_t blocks = (uint32_t)b;

        launches.count++;
        launches.blocks += blocks;
        launches.most_blocks = blocks > launches.most_blocks ? blocks : launches.most_blocks;
        launches.last_stream = i;
        if (launches.are_dropped)
            return 0;
    }

    uint64_t (*function)(PARAMETERS) = (uint64_t (*)(PARAMETERS))dlsym(standin, name);
    return function ? function(ARGUMENTS) : NOT_SUPPORTED;
}

#define BRIDGE(field, name)                        \
    WINDOWS_ABI uint64_t bridge_##name(PARAMETERS) \
    {                                              \
        return pass_on(#name, ARGUMENTS);          \
    }

HIP_ABI_CALLS(BRIDGE, BRIDGE)

WINDOWS_ABI struct launches *bridge_launches(void)
{
    return &launches;
}
