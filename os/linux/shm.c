#include "os/shm.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "proto/op/error.h"

attnd_status shm_new(uint64_t bytes, os_handle *shm, attnd_error *error)
{
    if (bytes == 0 || bytes > INT64_MAX)
        return error_set(error, ATTND_INVALID, "bytes: a buffer cannot have %" PRIu64, bytes);

    AUTO_CLOSE int file = memfd_create("attnd", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (file < 0 || ftruncate(file, (off_t)bytes) < 0 ||
        fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0)
        return error_from_errno(error, "cannot make %" PRIu64 " bytes of shared memory", bytes);
    *shm = os_take(&file);
    return ATTND_OK;
}

attnd_status shm_check(os_handle shm, uint64_t *bytes, attnd_error *error)
{
    struct statfs system;
    struct stat file;

    /* The seals come first. Only memory has them, whereas a stat could wait for a client's own file system.
     */
    int seals = fcntl(shm, F_GET_SEALS);
    if (seals < 0)
        return error_set(error, ATTND_INVALID, "fd: is not a memfd; make one with memfd_create()");
    if (!(seals & F_SEAL_SHRINK))
        return error_set(
            error, ATTND_INVALID,
            "fd: the memfd is not sealed; create it with MFD_ALLOW_SEALING and add F_SEAL_SHRINK");
    if (fstatfs(shm, &system) < 0 || fstat(shm, &file) < 0)
        return error_from_errno(error, "fd: cannot be examined");
    if (system.f_type != TMPFS_MAGIC)
        return error_set(error, ATTND_INVALID,
                         "fd: huge pages can run out under a mapping; drop MFD_HUGETLB");
    if (file.st_size == 0)
        return error_set(error, ATTND_INVALID, "fd: the memfd is empty; size it with ftruncate()");
    *bytes = (uint64_t)file.st_size;
    return ATTND_OK;
}

attnd_status shm_map(os_handle shm, uint64_t bytes, char **data, attnd_error *error)
{
    void *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, shm, 0);

    if (mapping == MAP_FAILED && (errno == EPERM || errno == EACCES))
        return error_set(error, ATTND_INVALID,
                         "fd: the memfd must be writable, and not sealed against writes");
    if (mapping == MAP_FAILED)
        return error_from_errno(error, "cannot map %" PRIu64 " bytes of shared memory", bytes);
    *data = mapping;
    return ATTND_OK;
}

char *shm_map_again(char *data, uint64_t bytes)
{
    void *mapping = mremap(data, 0, bytes, MREMAP_MAYMOVE); /* an old size of 0 keeps the old mapping */

    return mapping == MAP_FAILED ? NULL : mapping;
}

/* Sanitizers replace mlock() with nothing. */
void shm_lock(char *data, uint64_t bytes)
{
    mlock2(data, bytes, 0);
}

void shm_unmap(char *data, uint64_t bytes)
{
    munmap(data, bytes);
}
