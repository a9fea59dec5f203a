/* The HIP calls that share device memory between processes. What is shared is a memfd. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "os/clock.h"
#include "os/handle.h"
#include "tests/standin/region.h"
#include "tests/standin/stream.h"

#define IPC_MAGIC 0x5354414E44494EULL
#define HANDLE_TYPE_FD 1
#define EXPORTER_TIMEOUT_NS (10 * NS_PER_S)

struct ipc_handle {
    uint64_t magic, bytes;
    int32_t pid, fd;
    char unused[40];
};

/* What hipMemGenericAllocationHandle_t points to. */
struct backing {
    int fd;
    size_t created_bytes; /* which count as the card's; 0 if it was imported */
};

static bool map_at(void *address, size_t bytes, int protection, int fd, size_t offset)
{
    return mmap(address, bytes, protection, MAP_SHARED | MAP_FIXED, fd, (off_t)offset) != MAP_FAILED;
}

static enum hip_error region_export(struct region *region)
{
    AUTO_CLOSE int fd = memfd_create("standin", MFD_CLOEXEC);

    if (fd < 0 || write(fd, region->address, region->bytes) != (ssize_t)region->bytes ||
        !map_at(region->address, region->bytes, PROT_READ | PROT_WRITE, fd, 0))
        return HIP_OUT_OF_MEMORY;
    region->fd = os_take(&fd);
    return HIP_OK;
}

static bool uses_dma_buf(void)
{
    return standin.version >= standin_version(6, 3) && standin_number("HSA_ENABLE_IPC_MODE_LEGACY", 1) == 0;
}

/* In dma-buf mode the importer keeps trying to reach the exporter, and other threads' calls go on meanwhile.
 */
static int open_exported(const struct ipc_handle *handle)
{
    const uint64_t end_ns = clock_ns() + (uses_dma_buf() ? EXPORTER_TIMEOUT_NS : 0);
    char path[64];
    int fd;

    snprintf(path, sizeof(path), "/proc/%d/fd/%d", handle->pid, handle->fd);
    while ((fd = open(path, O_RDWR | O_CLOEXEC)) < 0 && clock_ns() < end_ns) {
        pthread_mutex_unlock(&call_lock);
        usleep(1000);
        pthread_mutex_lock(&call_lock);
    }
    return fd;
}

HIP_CALL(hipIpcGetMemHandle, struct ipc_handle *handle, void *address)
{
    CALL_BEGIN();
    stream_drain_all();
    struct region *region = region_on_card(address, 1);
    if (!region || region->kind != REGION_DEVICE || (standin.in_tree_driver && !uses_dma_buf()))
        return call_fail(HIP_INVALID_VALUE);
    if (region->fd < 0 && region_export(region) != HIP_OK)
        return HIP_OUT_OF_MEMORY;
    *handle =
        (struct ipc_handle){.magic = IPC_MAGIC, .bytes = region->bytes, .pid = getpid(), .fd = region->fd};
    return HIP_OK;
}

HIP_CALL(hipIpcOpenMemHandle, void **address, struct ipc_handle handle, unsigned flags)
{
    CALL_BEGIN();
    if (handle.magic != IPC_MAGIC || flags != 1 || (standin.in_tree_driver && !uses_dma_buf()))
        return call_fail(HIP_INVALID_VALUE);
    AUTO_CLOSE int fd = open_exported(&handle);
    void *pages = mmap(NULL, handle.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (pages == MAP_FAILED)
        return HIP_INVALID_VALUE;
    *address = region_add(REGION_OPENED, pages, NULL, handle.bytes)->address;
    return HIP_OK;
}

HIP_CALL(hipIpcCloseMemHandle, void *address)
{
    CALL_BEGIN();
    stream_drain_all();
    struct region *region = region_on_card(address, 1);
    if (!region || region->kind != REGION_OPENED || region->address != address)
        return HIP_INVALID_VALUE;
    munmap(address, region->bytes);
    region_remove(region);
    return HIP_OK;
}

static enum hip_error backing_new(struct backing **backing, int *fd, size_t created_bytes)
{
    if (*fd < 0)
        return HIP_INVALID_VALUE;
    if (created_bytes > standin.memory_bytes - standin.device_bytes ||
        !(*backing = malloc(sizeof(**backing))))
        return HIP_OUT_OF_MEMORY;
    **backing = (struct backing){os_take(fd), created_bytes};
    standin.device_bytes += created_bytes;
    standin.objects++;
    return HIP_OK;
}

HIP_CALL_SINCE(6, 2, hipMemCreate, struct backing **backing, size_t bytes, const void *properties,
               uint64_t flags)
{
    CALL_BEGIN();
    AUTO_CLOSE int fd = memfd_create("standin", MFD_CLOEXEC);

    if (!properties || flags != 0 || ftruncate(fd, (off_t)bytes) != 0)
        return HIP_INVALID_VALUE;
    return backing_new(backing, &fd, bytes);
}

HIP_CALL_SINCE(6, 2, hipMemExportToShareableHandle, int *fd, struct backing *backing, int type,
               uint64_t flags)
{
    CALL_BEGIN();
    if (type != HANDLE_TYPE_FD || flags != 0)
        return HIP_INVALID_VALUE;
    *fd = fcntl(backing->fd, F_DUPFD_CLOEXEC, 0);
    return *fd >= 0 ? HIP_OK : HIP_OUT_OF_MEMORY;
}

HIP_CALL_SINCE(5, 3, hipMemImportFromShareableHandle, struct backing **backing, void *shared, int type)
{
    CALL_BEGIN();
    bool by_value = standin.version >= standin_version(7, 1);

    if (standin.version < standin_version(6, 2))
        return HIP_NOT_SUPPORTED;
    if (standin.old_kernel || type != HANDLE_TYPE_FD || by_value != ((uintptr_t)shared <= INT32_MAX))
        return HIP_INVALID_VALUE;
    AUTO_CLOSE int fd = fcntl(by_value ? (int)(uintptr_t)shared : *(int *)shared, F_DUPFD_CLOEXEC, 0);
    return backing_new(backing, &fd, 0);
}

HIP_CALL_SINCE(5, 3, hipMemRelease, struct backing *backing)
{
    CALL_BEGIN();
    close(backing->fd);
    standin.device_bytes -= backing->created_bytes;
    free(backing);
    standin.objects--;
    return HIP_OK;
}

HIP_CALL_SINCE(5, 3, hipMemAddressReserve, void **address, size_t bytes, size_t alignment, void *hint,
               uint64_t flags)
{
    CALL_BEGIN();
    if (flags != 0 || (alignment & (alignment - 1)) != 0)
        return HIP_INVALID_VALUE;
    *address = mmap(hint, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*address == MAP_FAILED)
        return HIP_OUT_OF_MEMORY;
    standin.objects++;
    return HIP_OK;
}

HIP_CALL_SINCE(5, 3, hipMemAddressFree, void *address, size_t bytes)
{
    CALL_BEGIN();
    if (region_on_card(address, 1) || munmap(address, bytes) != 0)
        return HIP_INVALID_VALUE;
    standin.objects--;
    return HIP_OK;
}

HIP_CALL_SINCE(5, 3, hipMemMap, void *address, size_t bytes, size_t offset, struct backing *backing,
               uint64_t flags)
{
    CALL_BEGIN();
    struct stat file;

    if (flags != 0 || fstat(backing->fd, &file) != 0 || offset + bytes > (size_t)file.st_size)
        return HIP_INVALID_VALUE;
    if (!standin.skips_mappings && map_at(address, bytes, PROT_NONE, backing->fd, offset))
        region_add(REGION_MAPPED, address, NULL, bytes);
    return HIP_OK;
}

HIP_CALL_SINCE(5, 3, hipMemSetAccess, void *address, size_t bytes, const void *rights, size_t count)
{
    CALL_BEGIN();
    if (!rights || count == 0 || !region_on_card(address, bytes) ||
        mprotect(address, bytes, PROT_READ | PROT_WRITE) != 0)
        return HIP_INVALID_VALUE;
    return HIP_OK;
}

/* Unlike hipFree(), this waits for no stream. */
HIP_CALL_SINCE(5, 3, hipMemUnmap, void *address, size_t bytes)
{
    CALL_BEGIN();
    struct region *region = region_on_card(address, bytes);

    if (!region && standin.version < standin_version(7, 0))
        standin_abort("hipMemUnmap: %p is not mapped, and this release follows a null pointer", address);
    if (!region)
        return HIP_INVALID_VALUE;
    region_remove(region);
    void *hole =
        mmap(address, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    return hole != MAP_FAILED ? HIP_OK : HIP_INVALID_VALUE;
}
