#include "client/attnctl/files/output.h"

#include <inttypes.h>
#include <io.h>

#include "os/clock.h"
#include "os/windows/win32.h"

#define SHARE_ALL (FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE)

static HANDLE handle_of(FILE *stream)
{
    return (HANDLE)_get_osfhandle(_fileno(stream));
}

/* Takes `handle`. The stream is binary. */
static attnd_status stream_open(HANDLE handle, const char *name, FILE **stream, attnd_error *error)
{
    const int fd = _open_osfhandle((intptr_t)handle, 0);

    *stream = fd < 0 ? NULL : _fdopen(fd, "wb");
    return *stream ? ATTND_OK : error_from_errno(error, "cannot write %s", name);
}

static bool set_delete_on_close(HANDLE file, bool deletes)
{
    FILE_DISPOSITION_INFO disposition = {deletes};

    return SetFileInformationByHandle(file, FileDispositionInfo, &disposition, sizeof disposition);
}

struct temporary {
    char path[sizeof((struct output *)0)->target + 64];
};

/* A new file beside the target. It is deleted when it is closed, even by the end of the process, unless that
 * is called off. */
static attnd_status temporary_open(const struct output *output, struct temporary *temporary, FILE **stream,
                                   attnd_error *error)
{
    const int folder_length = (int)(strrchr(output->target, '\\') - output->target);

    snprintf(temporary->path, sizeof temporary->path, "%.*s\\.attnctl.%lu.%" PRIx64, folder_length,
             output->target, GetCurrentProcessId(), clock_ns());

    HANDLE file = CreateFileA(temporary->path, GENERIC_WRITE | DELETE, SHARE_ALL, NULL, CREATE_NEW, 0, NULL);
    if (file == INVALID_HANDLE_VALUE)
        return error_from_win32(error, "cannot write %s", output->name);
    set_delete_on_close(file, true);
    return stream_open(file, output->name, stream, error);
}

attnd_status output_open_path(struct output *output, const char *path, attnd_error *error)
{
    CLEANUP(output_close_stream) FILE *trial = NULL;
    struct temporary temporary;
    AUTO_CLOSE_WIN32 HANDLE existing =
        CreateFileA(path, GENERIC_WRITE, SHARE_ALL, NULL, OPEN_EXISTING, 0, NULL);
    const bool exists = existing != INVALID_HANDLE_VALUE;

    if (!exists && GetLastError() != ERROR_FILE_NOT_FOUND)
        return error_from_win32(error, "cannot write %s", path);
    if (exists && GetFileType(existing) != FILE_TYPE_DISK)
        return stream_open(TAKE(existing), path, &output->stream, error);

    const DWORD length = exists
                             ? GetFinalPathNameByHandleA(existing, output->target, sizeof output->target, 0)
                             : GetFullPathNameA(path, sizeof output->target, output->target, NULL);
    if (length >= sizeof output->target)
        SetLastError(ERROR_FILENAME_EXCED_RANGE);
    if (length == 0 || length >= sizeof output->target)
        return error_from_win32(error, "cannot write %s", path);
    return temporary_open(output, &temporary, &trial, error);
}

attnd_status output_open_stdout(struct output *output, attnd_error *error)
{
    os_handle copy;

    TRY(os_duplicate(handle_from_win32(handle_of(stdout)), &copy, error));
    return stream_open(handle_to_win32(copy), output->name, &output->stream, error);
}

bool output_is_stdout(const struct output *output)
{
    char printed[sizeof output->target] = "";

    if (output->stream)
        return strcmp(output->name, "standard output") == 0;
    GetFinalPathNameByHandleA(handle_of(stdout), printed, sizeof printed, 0);
    return strcmp(printed, output->target) == 0;
}

static attnd_status stream_fill(FILE *stream, const char *name, output_writer *write, const void *context,
                                attnd_error *error)
{
    TRY(write(stream, context, error));
    if (fflush(stream) != 0 || ferror(stream))
        return error_from_errno(error, "cannot write %s", name);
    return ATTND_OK;
}

static attnd_status replace_file(const struct output *output, output_writer *write, const void *context,
                                 attnd_error *error)
{
    CLEANUP(output_close_stream) FILE *stream = NULL;
    struct temporary temporary;

    TRY(temporary_open(output, &temporary, &stream, error));
    TRY(stream_fill(stream, output->name, write, context, error));
    if (!FlushFileBuffers(handle_of(stream)))
        return error_from_win32(error, "cannot write %s", output->name);
    if (set_delete_on_close(handle_of(stream), false) &&
        MoveFileExA(temporary.path, output->target, MOVEFILE_REPLACE_EXISTING))
        return ATTND_OK;

    const attnd_status status = error_from_win32(error, "cannot replace %s", output->name);
    set_delete_on_close(handle_of(stream), true);
    return status;
}

attnd_status output_write(const struct output *output, output_writer *write, const void *context,
                          attnd_error *error)
{
    return output->stream ? stream_fill(output->stream, output->name, write, context, error)
                          : replace_file(output, write, context, error);
}
