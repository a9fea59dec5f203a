/* Windows cannot replace a file that is mapped, and an input may also be the output. So a file is read. */
#include "client/attnctl/files/file.h"

#include "base/macros.h"
#include "os/windows/win32.h"

attnd_status file_open(struct file *file, const char *path, attnd_error *error)
{
    AUTO_CLOSE_WIN32 HANDLE handle =
        CreateFileA(path, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, NULL,
                    OPEN_EXISTING, FILE_FLAG_SEQUENTIAL_SCAN, NULL);
    LARGE_INTEGER expected = {0};

    if (handle == INVALID_HANDLE_VALUE)
        return error_from_win32(error, "cannot open %s", path);
    GetFileSizeEx(handle, &expected);
    for (size_t capacity = 0;;) {
        DWORD got;

        if (file->size == capacity) {
            capacity = MAX(2 * capacity, (size_t)expected.QuadPart + MIB);

            void *bytes = realloc(file->bytes, capacity);
            if (!bytes)
                return error_no_memory(error);
            file->bytes = bytes;
        }
        if (!ReadFile(handle, (char *)file->bytes + file->size, (DWORD)MIN(capacity - file->size, GIB), &got,
                      NULL))
            return GetLastError() == ERROR_BROKEN_PIPE ? ATTND_OK
                                                       : error_from_win32(error, "cannot read %s", path);
        if (got == 0)
            return ATTND_OK;
        file->size += got;
    }
}

void file_close(struct file *file)
{
    free(file->bytes);
    *file = (struct file){0};
}
