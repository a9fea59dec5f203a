#include "client/attnctl/files/file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/macros.h"
#include "os/handle.h"
#include "proto/op/error.h"

static attnd_status read_to_end(struct file *file, int fd, const char *path, attnd_error *error)
{
    for (size_t capacity = 0;;) {
        if (file->size == capacity) {
            capacity = MAX(2 * capacity, MIB);

            void *bytes = realloc(file->bytes, capacity);
            if (!bytes)
                return error_no_memory(error);
            file->bytes = bytes;
        }

        ssize_t got = read(fd, (char *)file->bytes + file->size, capacity - file->size);
        if (got == 0)
            return ATTND_OK;
        if (got < 0 && errno != EINTR)
            return error_from_errno(error, "cannot read %s", path);
        file->size += (size_t)MAX(got, 0);
    }
}

attnd_status file_open(struct file *file, const char *path, attnd_error *error)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    struct stat info;

    if (fd < 0 || fstat(fd, &info) != 0)
        return error_from_errno(error, "cannot open %s", path);

    void *bytes = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (bytes == MAP_FAILED)
        return read_to_end(file, fd, path, error);
    *file = (struct file){bytes, (size_t)info.st_size, true};
    return ATTND_OK;
}

void file_close(struct file *file)
{
    if (file->mapped)
        munmap(file->bytes, file->size);
    else
        free(file->bytes);
    *file = (struct file){0};
}
