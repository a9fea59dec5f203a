#include "os/handle.h"

#include "os/windows/win32.h"

void os_close(os_handle *handle)
{
    if (*handle != OS_NO_HANDLE)
        CloseHandle(handle_to_win32(os_take(handle)));
}

attnd_status os_handle_of_fd(int fd, os_handle *handle, attnd_error *error)
{
    (void)fd;
    *handle = OS_NO_HANDLE;
    return error_set(
        error, ATTND_UNSUPPORTED,
        "fd: Windows cannot share memory by a descriptor; use attnd_buffer_new(), or direct mode");
}

attnd_status os_duplicate(os_handle handle, os_handle *copy, attnd_error *error)
{
    HANDLE self = GetCurrentProcess(), made;

    if (!DuplicateHandle(self, handle_to_win32(handle), self, &made, 0, FALSE, DUPLICATE_SAME_ACCESS))
        return error_from_win32(error, "cannot duplicate a handle");
    *copy = handle_from_win32(made);
    return ATTND_OK;
}

bool os_cached_size(os_handle handle, uint64_t *bytes)
{
    (void)handle;
    *bytes = 0;
    return false;
}
