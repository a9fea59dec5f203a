#include "os/handle.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/op/error.h"

void os_close(os_handle *handle)
{
    if (*handle >= 0)
        close(os_take(handle));
}

attnd_status os_handle_of_fd(int fd, os_handle *handle, attnd_error *error)
{
    (void)error;
    *handle = fd;
    return ATTND_OK;
}

attnd_status os_duplicate(os_handle handle, os_handle *copy, attnd_error *error)
{
    *copy = fcntl(handle, F_DUPFD_CLOEXEC, 0);
    return *copy < 0 ? error_from_errno(error, "fd: cannot be duplicated") : ATTND_OK;
}

bool os_cached_size(os_handle handle, uint64_t *bytes)
{
    struct statx status;

    if (statx(handle, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_SIZE, &status) != 0)
        return false;
    *bytes = status.stx_size;
    return true;
}
