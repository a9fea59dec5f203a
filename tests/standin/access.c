#include "tests/standin/access.h"

#include <string.h>

#include "tests/standin/block.h"
#include "tests/standin/lds.h"
#include "tests/standin/region.h"

static struct {
    const char *address;
    size_t bytes;
} recent[8];
static unsigned recent_count;
static const char *last_stored; /* the last byte of the last store to global memory */

void access_spoil_last_store(void)
{
    *(char *)last_stored ^= 0x40;
}

void access_forget_regions(void)
{
    memset(recent, 0, sizeof(recent));
}

static void check_global(const char *address, size_t bytes, bool is_write)
{
    const struct launch *launch = block.launch;
    const struct standin_module *module = launch->kernel->module;

    if (is_write)
        last_stored = address + bytes - 1;
    for (unsigned i = 0; i < ARRAY_SIZE(recent); i++)
        if (bytes_within(address, bytes, recent[i].address, recent[i].bytes))
            return;
    if (!is_write && (bytes_within(address, bytes, launch->arguments, launch->argument_bytes) ||
                      bytes_within(address, bytes, module->begin, (size_t)(module->end - module->begin))))
        return;

    pthread_mutex_lock(&call_lock);
    const struct region *region = region_on_card(address, bytes);
    if (!region)
        block_abort("%s %zu bytes at %p, which is not within any allocation", is_write ? "writes" : "reads",
                    bytes, (const void *)address);
    unsigned slot = recent_count++ % ARRAY_SIZE(recent);
    recent[slot].address = region->address;
    recent[slot].bytes = region->bytes;
    pthread_mutex_unlock(&call_lock);
}

static inline __attribute__((always_inline)) void check(const char *address, size_t bytes, bool is_write)
{
    if ((uintptr_t)address - (uintptr_t)block.stacks < block.stack_bytes || bytes == 0)
        return;
    ptrdiff_t offset = (ptrdiff_t)((uintptr_t)address - (uintptr_t)gpu_shared);
    if ((size_t)offset >= LDS_BYTES) {
        check_global(address, bytes, is_write);
        return;
    }
    lds_check((size_t)offset, bytes, is_write);
}

#define HOOK(type, name, ...)                  \
    LANE_EXPORT type lane_##name(__VA_ARGS__); \
    type lane_##name(__VA_ARGS__)

#define SIZED_HOOKS(bytes)                        \
    HOOK(void, load##bytes, const char *address)  \
    {                                             \
        check(address, bytes, false);             \
    }                                             \
    HOOK(void, store##bytes, const char *address) \
    {                                             \
        check(address, bytes, true);              \
    }

SIZED_HOOKS(1)
SIZED_HOOKS(2)
SIZED_HOOKS(4)
SIZED_HOOKS(8)
SIZED_HOOKS(16)

HOOK(void, loadN, const char *address, size_t bytes)
{
    check(address, bytes, false);
}

HOOK(void, storeN, const char *address, size_t bytes)
{
    check(address, bytes, true);
}

HOOK(void *, memmove, void *to, const void *from, size_t bytes)
{
    check(from, bytes, false);
    check(to, bytes, true);
    return memmove(to, from, bytes);
}

LANE_EXPORT void *lane_memcpy(void *to, const void *from, size_t bytes)
    __attribute__((alias("lane_memmove")));

HOOK(void *, memset, void *to, int value, size_t bytes)
{
    check(to, bytes, true);
    return memset(to, value, bytes);
}
