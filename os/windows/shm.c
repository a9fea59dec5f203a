#include "os/shm.h"

#include <errno.h>
#include <inttypes.h>

#include "os/windows/win32.h"

#define SECTION_BASIC_INFORMATION_CLASS 0

struct section_information {
    void *base;
    ULONG attributes;
    LARGE_INTEGER bytes; /* in whole pages */
};

/* From ntdll.dll. Win32 has no call that describes a section. */
LONG NTAPI NtQuerySection(HANDLE section, int information_class, void *information, SIZE_T capacity,
                          SIZE_T *length);

attnd_status shm_new(uint64_t bytes, os_handle *shm, attnd_error *error)
{
    if (bytes == 0 || bytes > INT64_MAX)
        return error_set(error, ATTND_INVALID, "bytes: a buffer cannot have %" PRIu64, bytes);

    HANDLE section = CreateFileMappingW(INVALID_HANDLE_VALUE, NULL, PAGE_READWRITE | SEC_COMMIT,
                                        (DWORD)(bytes >> 32), (DWORD)bytes, NULL);
    if (!section)
        return error_from_win32(error, "cannot make %" PRIu64 " bytes of shared memory", bytes);
    *shm = handle_from_win32(section);
    return ATTND_OK;
}

/* A reserved page faults when it is touched, and so may a page of a file. */
attnd_status shm_check(os_handle shm, uint64_t *bytes, attnd_error *error)
{
    struct section_information section;

    if (NtQuerySection(handle_to_win32(shm), SECTION_BASIC_INFORMATION_CLASS, &section, sizeof section, NULL))
        return error_set(error, ATTND_INVALID, "fd: is not a section; make one with CreateFileMapping()");
    if (section.attributes != SEC_COMMIT)
        return error_set(error, ATTND_INVALID, "fd: the section must be SEC_COMMIT, with no file behind it");
    *bytes = (uint64_t)section.bytes.QuadPart;
    return ATTND_OK;
}

attnd_status shm_map(os_handle shm, uint64_t bytes, char **data, attnd_error *error)
{
    char *view = MapViewOfFile(handle_to_win32(shm), FILE_MAP_WRITE, 0, 0, bytes);

    if (!view)
        return error_from_win32(error, "cannot map %" PRIu64 " bytes of shared memory", bytes);
    *data = view;
    return ATTND_OK;
}

/* A view does not lead back to its section. So no buffer is pinned, and a GPU stages every host tensor. */
char *shm_map_again(char *data, uint64_t bytes) // NOLINT(readability-non-const-parameter): as on Linux
{
    (void)data, (void)bytes;
    errno = ENOSYS;
    return NULL;
}

void shm_lock(char *data, uint64_t bytes)
{
    VirtualLock(data, bytes);
}

void shm_unmap(char *data, uint64_t bytes)
{
    (void)bytes;
    UnmapViewOfFile(data);
}
