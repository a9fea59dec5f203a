#include "tests/standin/lds.h"

#include <string.h>

#include "base/macros.h"
#include "tests/standin/block.h"

#define WORD_BITS 64

_Alignas(4096) char gpu_shared[LDS_BYTES];

/* A bit for each byte of LDS. */
struct uses {
    uint64_t read, written;
};

/* Since the last barrier: by all waves, and by those that ran before the running one. */
static struct uses so_far[LDS_BYTES / WORD_BITS], by_others[LDS_BYTES / WORD_BITS];

static size_t uses_bytes(void)
{
    return DIV_UP(block.launch->shared_bytes, WORD_BITS) * sizeof(struct uses);
}

size_t lds_bytes_of(const char *arch)
{
    return strcmp(arch, "gfx950") == 0 ? LDS_BYTES : 64 * KIB;
}

void lds_poison(void)
{
    memset(gpu_shared, 0xFF, block.launch->shared_bytes);
}

void lds_pass_barrier(void)
{
    memset(so_far, 0, uses_bytes());
}

void lds_change_wave(void)
{
    memcpy(by_others, so_far, uses_bytes());
}

static void note_use(size_t offset, size_t bytes, bool is_write)
{
    size_t word = offset / WORD_BITS;
    uint64_t bits = ~0ULL >> (WORD_BITS - bytes) << offset % WORD_BITS;
    bool written = by_others[word].written & bits;

    if (written || (is_write && by_others[word].read & bits))
        block_abort("%s LDS at %zu, which another wave %s with no barrier between",
                    is_write ? "writes" : "reads", offset, written ? "writes" : "reads");
    *(is_write ? &so_far[word].written : &so_far[word].read) |= bits;
}

void lds_check(size_t offset, size_t bytes, bool is_write)
{
    size_t end = offset + bytes;

    if (end > block.launch->shared_bytes)
        block_abort("%s %zu bytes of LDS at %zu, but was launched with %u", is_write ? "writes" : "reads",
                    bytes, offset, block.launch->shared_bytes);
    for (size_t part; offset < end; offset += part) {
        part = MIN(end - offset, WORD_BITS - offset % WORD_BITS);
        note_use(offset, part, is_write);
    }
}
