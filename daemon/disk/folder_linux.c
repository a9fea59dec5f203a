#include "daemon/disk/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/macros.h"
#include "os/clock.h"
#include "proto/op/error.h"

#define UNFINISHED "unfinished"

/* What is left free for others: this part of the file system, but no more than this much. */
#define RESERVE_PART 20
#define RESERVE_MOST GIB

static attnd_status make_folder(const char *path, attnd_error *error)
{
    if (mkdir(path, 0700) == 0 || errno == EEXIST)
        return ATTND_OK;
    if (errno == ENOSPC || errno == EDQUOT)
        return error_set(error, ATTND_QUOTA, "--cache-dir: cannot make %s: %s", path, strerror(errno));
    return error_from_errno(error, "--cache-dir: cannot make %s", path);
}

/* SQLite opens its files by path, so nobody else may be able to put another folder in our place. */
static attnd_status check_cache_dir(const char *path, attnd_error *error)
{
    struct stat file;

    if (stat(path, &file) < 0)
        return error_from_errno(error, "--cache-dir: cannot use %s", path);
    if (!S_ISDIR(file.st_mode))
        return error_set(error, ATTND_INVALID, "--cache-dir: %s is not a folder", path);
    if (!os_user_is_privileged(file.st_uid))
        return error_set(error, ATTND_INVALID, "--cache-dir: %s belongs to another user", path);
    if ((file.st_mode & (S_IWOTH | S_ISVTX)) == S_IWOTH)
        return error_set(error, ATTND_INVALID, "--cache-dir: every user may write to %s", path);
    return ATTND_OK;
}

static attnd_status claim_folder(int fd, const char *path, attnd_error *error)
{
    struct stat file;

    if (fd < 0 || fstat(fd, &file) < 0)
        return error_from_errno(error, "--cache-dir: cannot open %s", path);
    if (file.st_uid != geteuid())
        return error_set(error, ATTND_INVALID, "--cache-dir: %s belongs to another user", path);
    if ((file.st_mode & 0777) != 0700 && fchmod(fd, 0700) < 0)
        return error_from_errno(error, "--cache-dir: cannot make %s private", path);
    if (flock(fd, LOCK_EX | LOCK_NB) == 0)
        return ATTND_OK;
    if (errno == EWOULDBLOCK)
        return error_set(error, ATTND_EXISTS, "--cache-dir: %s is in use by another daemon", path);
    return error_from_errno(error, "--cache-dir: cannot lock %s", path);
}

attnd_status folder_open(struct folder *folder, const char *cache_dir, attnd_error *error)
{
    TRY(make_folder(cache_dir, error));
    TRY(check_cache_dir(cache_dir, error));

    AUTO_FREE char *above = realpath(cache_dir, NULL);
    char *made;
    if (!above || asprintf(&made, "%s/prefixes-%d", above, ENTRY_VERSION) < 0)
        return error_from_errno(error, "--cache-dir: cannot use %s", cache_dir);

    AUTO_FREE char *path = made;
    TRY(make_folder(path, error));

    AUTO_CLOSE int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    TRY(claim_folder(fd, path, error));
    unlinkat(fd, UNFINISHED, 0);
    *folder = (struct folder){os_take(&fd), TAKE(path)};
    return ATTND_OK;
}

void folder_close(struct folder *folder)
{
    os_close(&folder->fd);
    free(TAKE(folder->path));
}

/* A file system that does not tell its size has room until a write fails. */
int64_t folder_spare_bytes(const struct folder *folder)
{
    struct statvfs system;

    if (fstatvfs(folder->fd, &system) < 0 || system.f_blocks == 0)
        return INT64_MAX;
    return (int64_t)(system.f_bavail * system.f_frsize) -
           (int64_t)MIN(system.f_blocks * system.f_frsize / RESERVE_PART, RESERVE_MOST);
}

static bool write_all(int fd, const void *data, uint64_t bytes)
{
    for (uint64_t done = 0; done < bytes;) {
        ssize_t count = write(fd, (const char *)data + done, bytes - done);

        if (count < 0 && errno != EINTR)
            return false;
        done += (uint64_t)MAX(count, 0);
    }
    return true;
}

/* Nothing is flushed: what a loss of power tears fails its checksum. */
attnd_status folder_write(const struct folder *folder, const struct entry *entry, const void *pages,
                          attnd_error *error)
{
    AUTO_CLOSE int fd = openat(folder->fd, UNFINISHED, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    uint8_t header[ENTRY_HEADER_BYTES];
    char name[ENTRY_NAME_BYTES];

    entry_encode(entry, header);
    entry_name(&entry->id, name);
    if (fd >= 0 && write_all(fd, header, sizeof header) && write_all(fd, pages, entry->bytes) &&
        close(os_take(&fd)) == 0 && renameat(folder->fd, UNFINISHED, folder->fd, name) == 0)
        return ATTND_OK;

    attnd_status status = error_from_errno(error, "cannot write to %s", folder->path);
    unlinkat(folder->fd, UNFINISHED, 0);
    return status;
}

static attnd_status refuse_damaged(const struct folder *folder, attnd_error *error)
{
    return error_set(error, ATTND_INVALID, "a file in %s is damaged", folder->path);
}

static attnd_status read_all(const struct folder *folder, int fd, void *data, uint64_t bytes,
                             attnd_error *error)
{
    for (uint64_t done = 0; done < bytes;) {
        ssize_t count = read(fd, (char *)data + done, bytes - done);

        if (count == 0)
            return refuse_damaged(folder, error);
        if (count < 0 && errno != EINTR)
            return error_from_errno(error, "cannot read from %s", folder->path);
        done += (uint64_t)MAX(count, 0);
    }
    return ATTND_OK;
}

/* Leaves `fd` at the pages, for the caller to close. O_NONBLOCK is for a pipe with an entry's name. */
static attnd_status open_entry(const struct folder *folder, const struct entry_id *id, struct entry *entry,
                               int *fd, struct stat *file, attnd_error *error)
{
    uint8_t header[ENTRY_HEADER_BYTES];
    char name[ENTRY_NAME_BYTES];

    entry_name(id, name);
    *fd = openat(folder->fd, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (*fd < 0 && errno == ENOENT)
        return error_set(error, ATTND_NOT_FOUND, "%s has no such entry", folder->path);
    if (*fd < 0 && (errno == ELOOP || errno == EACCES || errno == ENXIO))
        return refuse_damaged(folder, error);
    if (*fd < 0 || fstat(*fd, file) < 0)
        return error_from_errno(error, "cannot read from %s", folder->path);
    if (!S_ISREG(file->st_mode))
        return refuse_damaged(folder, error);
    TRY(read_all(folder, *fd, header, sizeof header, error));
    if (!entry_decode(header, id, entry) || entry->bytes != (uint64_t)file->st_size - sizeof header)
        return refuse_damaged(folder, error);
    return ATTND_OK;
}

attnd_status folder_read_header(const struct folder *folder, const struct entry_id *id, struct entry *entry,
                                uint64_t *written_ns, attnd_error *error)
{
    AUTO_CLOSE int fd = -1;
    struct stat file;

    TRY(open_entry(folder, id, entry, &fd, &file, error));
    *written_ns = (uint64_t)file.st_mtim.tv_sec * NS_PER_S + (uint64_t)file.st_mtim.tv_nsec;
    return ATTND_OK;
}

attnd_status folder_read(const struct folder *folder, const struct entry_id *id, struct entry *entry,
                         void *pages, uint64_t bytes, attnd_error *error)
{
    AUTO_CLOSE int fd = -1;
    struct stat file;

    TRY(open_entry(folder, id, entry, &fd, &file, error));
    if (entry->bytes != bytes)
        return refuse_damaged(folder, error);
    TRY(read_all(folder, fd, pages, bytes, error));
    return entry_checksum(pages, bytes) == entry->checksum ? ATTND_OK : refuse_damaged(folder, error);
}

bool folder_has(const struct folder *folder, const struct entry_id *id)
{
    char name[ENTRY_NAME_BYTES];
    struct stat file;

    entry_name(id, name);
    return fstatat(folder->fd, name, &file, AT_SYMLINK_NOFOLLOW) == 0 && S_ISREG(file.st_mode);
}

/* A folder with an entry's name is no entry, and stays. */
attnd_status folder_remove(const struct folder *folder, const struct entry_id *id, attnd_error *error)
{
    char name[ENTRY_NAME_BYTES];

    entry_name(id, name);
    if (unlinkat(folder->fd, name, 0) < 0 && errno != ENOENT && errno != EISDIR)
        return error_from_errno(error, "cannot remove a file from %s", folder->path);
    return ATTND_OK;
}

void folder_create_file(const struct folder *folder, const char *name)
{
    int fd = openat(folder->fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

    os_close(&fd);
}

void folder_remove_file(const struct folder *folder, const char *name)
{
    unlinkat(folder->fd, name, 0);
}

attnd_status folder_sync(const struct folder *folder, attnd_error *error)
{
    if (fsync(folder->fd) < 0 && errno != EINVAL)
        return error_from_errno(error, "cannot flush %s", folder->path);
    return ATTND_OK;
}

static void cleanup_listing(DIR **listing)
{
    if (*listing)
        closedir(*listing);
}

attnd_status folder_visit(const struct folder *folder, entry_visitor *visit, void *context,
                          attnd_error *error)
{
    CLEANUP(cleanup_listing) DIR *listing = opendir(folder->path);
    const struct dirent *file;
    struct entry_id id;

    while (listing && (errno = 0, file = readdir(listing)))
        if (entry_parse_name(file->d_name, &id))
            TRY(visit(context, &id, error));
    return errno ? error_from_errno(error, "cannot list %s", folder->path) : ATTND_OK;
}
