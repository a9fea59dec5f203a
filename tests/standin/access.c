#include "tests/standin/access.h"

#include <string.h>

#include "tests/standin/block.h"
#include "tests/standin/lds.h"
#include "tests/standin/region.h"

/* The regions that the running launch has touched, the latest first. */
static struct span {
    const char *address;
    size_t bytes;
} recent[32];
static unsigned recent_count;
static const char *last_stored; /* the last byte of the last store to global memory */

void access_spoil_last_store(void)
{
    *(char *)last_stored ^= 0x40;
}

void access_forget_regions(void)
{
    recent[0] = (struct span){0};
    recent_count = 0;
}

static struct span region_span(const char *address, size_t bytes, bool is_write)
{
    pthread_mutex_lock(&call_lock);
    const struct region *region = region_on_card(address, bytes);
    if (!region)
        block_abort("%s %zu bytes at %p, which is not within any allocation", is_write ? "writes" : "reads",
                    bytes, (const void *)address);
    struct span span = {region->address, region->bytes};
    pthread_mutex_unlock(&call_lock);
    return span;
}

static void check_global(const char *address, size_t bytes, bool is_write)
{
    const struct launch *launch = block.launch;
    const struct standin_module *module = launch->kernel->module;
    unsigned place = 0;

    if (!is_write && (bytes_within(address, bytes, launch->arguments, launch->argument_bytes) ||
                      bytes_within(address, bytes, module->begin, (size_t)(module->end - module->begin))))
        return;
    while (place < recent_count && !bytes_within(address, bytes, recent[place].address, recent[place].bytes))
        place++;

    struct span found = place < recent_count ? recent[place] : region_span(address, bytes, is_write);
    if (place == ARRAY_SIZE(recent))
        place--;
    recent_count = MAX(recent_count, place + 1);
    for (; place > 0; place--)
        recent[place] = recent[place - 1];
    recent[0] = found;
}

static inline __attribute__((always_inline)) void check(const char *address, size_t bytes, bool is_write)
{
    if ((uintptr_t)address - (uintptr_t)block.stacks < block.stack_bytes || bytes == 0)
        return;
    size_t offset = (uintptr_t)address - (uintptr_t)gpu_shared;
    if (offset < LDS_BYTES) {
        lds_check(offset, bytes, is_write);
        return;
    }
    if (is_write)
        last_stored = address + bytes - 1;
    if (!bytes_within(address, bytes, recent[0].address, recent[0].bytes))
        check_global(address, bytes, is_write);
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
