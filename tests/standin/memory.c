/* The HIP calls that allocate, pin, copy and fill memory. */
#include <string.h>
#include <sys/mman.h>

#include "tests/standin/region.h"
#include "tests/standin/stream.h"

#define PAGE 4096
#define POISON 0xFF             /* a NaN in every float type */
#define POISON_BYTES (64 * MIB) /* of each allocation; the rest is left untouched, and so costs nothing */
#define DISCARD_BYTES (16 * MIB)

/* Followed by a page that nothing may touch, so that no two allocations adjoin. */
static char *map_poisoned(size_t bytes, int sharing)
{
    size_t rounded = ROUND_UP(bytes, PAGE);
    char *pages =
        mmap(NULL, rounded + PAGE, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    if (pages == MAP_FAILED)
        return NULL;
    mprotect(pages + rounded, PAGE, PROT_NONE);
    madvise(pages, MIN(rounded, POISON_BYTES), MADV_HUGEPAGE); /* page faults are most of the cost */
    return memset(pages, POISON, MIN(bytes, POISON_BYTES));
}

static void unmap_poisoned(void *pages, size_t bytes)
{
    munmap(pages, ROUND_UP(bytes, PAGE) + PAGE);
}

/* Shared memory gets a second address for the card, which shows up a caller who confuses the two. */
static void pin(enum region_kind kind, char *host, size_t bytes)
{
    size_t lead = (uintptr_t)host % PAGE;
    char *alias = mremap(host - lead, 0, lead + bytes, MREMAP_MAYMOVE);

    region_add(kind, alias == MAP_FAILED ? host : alias + lead, host, bytes);
}

static void unpin(struct region *region)
{
    size_t lead = (uintptr_t)region->host % PAGE;

    if (region->address != region->host)
        munmap(region->address - lead, lead + region->bytes);
    region_remove(region);
}

HIP_CALL(hipMalloc, void **address, size_t bytes)
{
    CALL_BEGIN();
    *address = NULL;
    if (bytes == 0)
        return HIP_OK;
    if (bytes > standin.memory_bytes - standin.device_bytes || !(*address = map_poisoned(bytes, MAP_PRIVATE)))
        return HIP_OUT_OF_MEMORY;
    region_add(REGION_DEVICE, *address, NULL, bytes);
    return HIP_OK;
}

HIP_CALL(hipFree, void *address)
{
    CALL_BEGIN();
    stream_drain_all();
    if (!address)
        return HIP_OK;
    struct region *region = region_on_card(address, 1);
    if (!region || region->kind != REGION_DEVICE || region->address != address)
        standin_abort("hipFree: %p is not an allocation", address);
    unmap_poisoned(address, region->bytes);
    region_remove(region);
    return HIP_OK;
}

HIP_CALL(hipHostMalloc, void **host, size_t bytes, unsigned flags)
{
    CALL_BEGIN();
    (void)flags;
    if (bytes == 0)
        return HIP_INVALID_VALUE;
    if (!(*host = map_poisoned(bytes, MAP_SHARED)))
        return HIP_OUT_OF_MEMORY;
    pin(REGION_HOST, *host, bytes);
    return HIP_OK;
}

HIP_CALL(hipHostFree, void *host)
{
    CALL_BEGIN();
    stream_drain_all();
    if (!host)
        return HIP_OK;
    struct region *region = region_on_host(host, 1);
    if (!region || region->kind != REGION_HOST || region->host != host)
        standin_abort("hipHostFree: %p is not an allocation", host);
    unmap_poisoned(host, region->bytes);
    unpin(region);
    return HIP_OK;
}

HIP_CALL(hipHostRegister, void *host, size_t bytes, unsigned flags)
{
    CALL_BEGIN();
    (void)flags;
    if (!host || bytes == 0)
        return HIP_INVALID_VALUE;
    if (region_on_host(host, 1) || region_on_host((char *)host + bytes - 1, 1))
        return HIP_ALREADY_REGISTERED;
    pin(REGION_REGISTERED, host, bytes);
    return HIP_OK;
}

HIP_CALL(hipHostUnregister, void *host)
{
    CALL_BEGIN();
    stream_drain_all();
    struct region *region = region_on_host(host, 1);
    if (!region || region->kind != REGION_REGISTERED || region->host != host)
        return HIP_NOT_REGISTERED;
    unpin(region);
    return HIP_OK;
}

HIP_CALL(hipHostGetDevicePointer, void **address, void *host, unsigned flags)
{
    CALL_BEGIN();
    struct region *region = region_on_host(host, 1);

    if (!region || flags != 0)
        return HIP_INVALID_VALUE;
    *address = region->address + ((char *)host - region->host);
    return HIP_OK;
}

HIP_CALL(hipMemGetAddressRange, void **base, size_t *bytes, void *address)
{
    CALL_BEGIN();
    struct region *region = region_on_card(address, 1);

    if (!region)
        return HIP_NOT_FOUND;
    *base = region->address;
    *bytes = region->bytes;
    return HIP_OK;
}

struct transfer {
    struct command command;
    void *to;
    const void *from; /* NULL: fill with `value` */
    size_t bytes;
    unsigned char value;
};

/* Zeroes whole pages by giving them back, so that gigabytes which no test touches cost nothing. Shared memory
 * takes the first advice, and private memory the second. */
static bool discard(void *pages, size_t bytes)
{
    return bytes % PAGE == 0 &&
           (madvise(pages, bytes, MADV_REMOVE) == 0 || madvise(pages, bytes, MADV_DONTNEED) == 0);
}

static void transfer_run(struct command *command)
{
    struct transfer *transfer = CONTAINER_OF(command, struct transfer, command);

    if (transfer->from)
        memcpy(transfer->to, transfer->from, transfer->bytes);
    else if (transfer->value != 0 || transfer->bytes < DISCARD_BYTES ||
             !discard(transfer->to, transfer->bytes))
        memset(transfer->to, transfer->value, transfer->bytes);
}

/* `address` is the end that is on the card. A copy of memory that is not pinned holds up its caller. */
static enum hip_error transfer_submit(struct transfer wanted, const void *address, const void *host,
                                      struct stream *stream)
{
    if (wanted.bytes == 0)
        return HIP_OK;
    if (!region_on_card(address, wanted.bytes))
        standin_abort("a copy or fill of %zu bytes at %p is not within one allocation", wanted.bytes,
                      address);

    struct transfer *transfer = command_new(sizeof(*transfer), transfer_run);
    wanted.command = transfer->command;
    *transfer = wanted;
    stream_submit(stream, &transfer->command);
    return host && !region_on_host(host, wanted.bytes) ? stream_drain(stream) : HIP_OK;
}

HIP_CALL(hipMemcpyHtoDAsync, void *address, const void *host, size_t bytes, struct stream *stream)
{
    CALL_BEGIN();
    return transfer_submit((struct transfer){.to = address, .from = host, .bytes = bytes}, address, host,
                           stream);
}

HIP_CALL(hipMemcpyDtoHAsync, void *host, const void *address, size_t bytes, struct stream *stream)
{
    CALL_BEGIN();
    return transfer_submit((struct transfer){.to = host, .from = address, .bytes = bytes}, address, host,
                           stream);
}

HIP_CALL(hipMemsetD8Async, void *address, unsigned char value, size_t bytes, struct stream *stream)
{
    CALL_BEGIN();
    return transfer_submit((struct transfer){.to = address, .bytes = bytes, .value = value}, address, NULL,
                           stream);
}
