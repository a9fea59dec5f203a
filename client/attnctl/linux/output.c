#include "client/attnctl/files/output.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/cleanup.h"
#include "os/clock.h"
#include "os/handle.h"
#include "proto/op/error.h"

#define OWN_DESCRIPTORS "/proc/self/fd"
#define MAX_LINKS 40

struct path {
    char string[PATH_MAX + NAME_MAX];
};

/* `name` in the folder that holds `path`. With ".", the folder itself. */
static struct path path_beside(const char *path, const char *name)
{
    struct path result;
    int folder_length = *name == '/' ? 0 : (int)(basename(path) - path);

    snprintf(result.string, sizeof result.string, "%.*s%s", folder_length, path, name);
    return result;
}

static bool is_same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* A link there stands for an open file, and its text is no path to that file. */
static bool is_in_procfs(const char *path)
{
    struct statfs system;

    return statfs(path_beside(path, ".").string, &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
}

/* Unlike realpath(), this follows a link to a file that does not exist yet, and stops at a descriptor. */
static bool follow_links(const char *path, char target[PATH_MAX])
{
    struct path next = path_beside("", path);

    for (unsigned links = 0; links < MAX_LINKS; links++) {
        char text[PATH_MAX] = "";

        if (strlen(next.string) >= PATH_MAX) {
            errno = ENAMETOOLONG;
            return false;
        }
        memcpy(target, next.string, strlen(next.string) + 1);
        if (is_in_procfs(target) || readlink(target, text, sizeof text - 1) < 0)
            return true;
        next = path_beside(target, text);
    }
    errno = ELOOP;
    return false;
}

/* One of this process's descriptors is duplicated, which keeps its offset and its O_APPEND. */
static int open_in_place(const char *target, bool is_regular)
{
    struct stat folder, own;

    if (stat(path_beside(target, ".").string, &folder) == 0 && stat(OWN_DESCRIPTORS, &own) == 0 &&
        is_same_file(&folder, &own) && *basename(target))
        return dup((int)strtol(basename(target), NULL, 10));
    return open(target, O_WRONLY | O_NOCTTY | O_CLOEXEC | (is_regular ? O_APPEND : 0));
}

/* Takes `fd`, which is -1 after a call that has set errno. */
static attnd_status stream_open(int fd, const char *name, FILE **stream, attnd_error *error)
{
    AUTO_CLOSE int own = fd;

    if (fd >= 0 && (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDONLY)
        return error_set(error, ATTND_INVALID, "cannot write %s: it is not open for writing", name);
    *stream = fd < 0 ? NULL : fdopen(fd, "w");
    if (!*stream)
        return error_from_errno(error, "cannot write %s", name);
    os_take(&own);
    return ATTND_OK;
}

attnd_status output_open_path(struct output *output, const char *path, attnd_error *error)
{
    struct stat file;
    bool exists = stat(path, &file) == 0;

    if ((!exists && (errno != ENOENT || !*path)) || !follow_links(path, output->target))
        return error_from_errno(error, "cannot write %s", path);
    if (exists && (!S_ISREG(file.st_mode) || is_in_procfs(output->target)))
        return stream_open(open_in_place(output->target, S_ISREG(file.st_mode)), path, &output->stream,
                           error);
    if (is_in_procfs(output->target))
        return error_set(error, ATTND_INVALID, "cannot write %s: it is not open", path);
    if ((exists && access(output->target, W_OK) != 0) ||
        access(path_beside(output->target, ".").string, W_OK) != 0)
        return error_from_errno(error, "cannot write %s", path);
    return ATTND_OK;
}

attnd_status output_open_stdout(struct output *output, attnd_error *error)
{
    return stream_open(dup(STDOUT_FILENO), output->name, &output->stream, error);
}

bool output_is_stdout(const struct output *output)
{
    struct stat results, printed;

    return (output->stream ? fstat(fileno(output->stream), &results) : stat(output->target, &results)) == 0 &&
           fstat(STDOUT_FILENO, &printed) == 0 && is_same_file(&results, &printed);
}

/* A signal that comes meanwhile ends the process once the file is whole, or gone. */
static void signals_defer(void)
{
    sigset_t all;

    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
}

static attnd_status stream_fill(FILE *stream, const char *name, output_writer *write, const void *context,
                                attnd_error *error)
{
    TRY(write(stream, context, error));
    if (fflush(stream) != 0 || ferror(stream) || (fdatasync(fileno(stream)) != 0 && errno != EINVAL))
        return error_from_errno(error, "cannot write %s", name);
    return ATTND_OK;
}

/* After a failure, a regular file is cut back to the length that it had. */
static attnd_status write_in_place(const struct output *output, output_writer *write, const void *context,
                                   attnd_error *error)
{
    int fd = fileno(output->stream);
    struct stat before;
    bool is_regular = fstat(fd, &before) == 0 && S_ISREG(before.st_mode);

    if (is_regular)
        signals_defer();

    attnd_status status = stream_fill(output->stream, output->name, write, context, error);
    if (status != ATTND_OK && is_regular) {
        __fpurge(output->stream);
        if (ftruncate(fd, before.st_size) == 0)
            lseek(fd, before.st_size, SEEK_SET);
    }
    return status;
}

/* A file without a name vanishes even on SIGKILL. Not every file system has them: NFS does not. */
static int create_beside(const char *temporary, bool *is_named)
{
    int fd = access(OWN_DESCRIPTORS, X_OK) == 0
                 ? open(path_beside(temporary, ".").string, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666)
                 : -1;

    if (fd >= 0)
        return fd;
    signals_defer();
    fd = open(temporary, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
    *is_named = fd >= 0;
    return fd;
}

static bool give_name(int fd, const char *path)
{
    char source[sizeof OWN_DESCRIPTORS + 16];

    snprintf(source, sizeof source, OWN_DESCRIPTORS "/%d", fd);
    return linkat(AT_FDCWD, source, AT_FDCWD, path, AT_SYMLINK_FOLLOW) == 0;
}

/* Only root can give a file away, but any member of a group can keep that. */
static void copy_permissions(const char *path, int fd)
{
    struct stat old;

    if (stat(path, &old) != 0)
        return;

    bool has_group = fchown(fd, old.st_uid, old.st_gid) == 0 || fchown(fd, (uid_t)-1, old.st_gid) == 0;
    fchmod(fd, old.st_mode & (has_group ? 0777 : 0707));
}

/* `is_named` says whether `temporary` came to exist. */
static attnd_status write_and_rename(const struct output *output, const char *temporary, bool *is_named,
                                     output_writer *write, const void *context, attnd_error *error)
{
    CLEANUP(output_close_stream) FILE *stream = NULL;

    TRY(stream_open(create_beside(temporary, is_named), output->name, &stream, error));
    copy_permissions(output->target, fileno(stream));
    TRY(stream_fill(stream, output->name, write, context, error));
    signals_defer();
    *is_named = *is_named || give_name(fileno(stream), temporary);
    if (!*is_named || rename(temporary, output->target) != 0)
        return error_from_errno(error, "cannot replace %s", output->name);
    return ATTND_OK;
}

static attnd_status replace_file(const struct output *output, output_writer *write, const void *context,
                                 attnd_error *error)
{
    bool is_named = false;
    char name[64];

    snprintf(name, sizeof name, ".attnctl.%d.%" PRIx64, getpid(), clock_ns());

    struct path temporary = path_beside(output->target, name);
    attnd_status status = write_and_rename(output, temporary.string, &is_named, write, context, error);
    if (status != ATTND_OK && is_named)
        unlink(temporary.string);
    return status;
}

attnd_status output_write(const struct output *output, output_writer *write, const void *context,
                          attnd_error *error)
{
    sigset_t blocked;

    sigprocmask(SIG_SETMASK, NULL, &blocked);

    attnd_status status = (output->stream ? write_in_place : replace_file)(output, write, context, error);
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    return status;
}
