/* Windows has no disk tier, so there is never a disk to call the rest with. */
#include "daemon/disk/disk.h"

#include "proto/op/error.h"

attnd_status disk_open(const char *cache_dir, uint64_t limit, struct disk **opened, attnd_error *error)
{
    (void)cache_dir, (void)limit, (void)opened;
    return error_set(error, ATTND_UNSUPPORTED,
                     "--cache-dir: on Windows, attnd keeps prefixes only in memory");
}

void disk_close(struct disk *disk)
{
    (void)disk;
}

void disk_submit(struct disk *disk, struct disk_job *job)
{
    (void)disk, (void)job;
    abort();
}

void disk_set_limit(struct disk *disk, uint64_t limit)
{
    (void)disk, (void)limit;
    abort();
}

uint64_t disk_stalls_at(struct disk *disk)
{
    (void)disk;
    abort();
}

void disk_report(struct disk *disk, struct disk_report *report)
{
    (void)disk, (void)report;
    abort();
}

bool disk_take_failure(struct disk *disk, attnd_error *failure)
{
    (void)disk, (void)failure;
    abort();
}
