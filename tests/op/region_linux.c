#include "tests/op/region.h"

#include <check.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/macros.h"

size_t region_page_size(void)
{
    return (size_t)getpagesize();
}

void region_map(struct rig *rig, struct region *region)
{
    region->mapped = ROUND_UP(region->size, region_page_size()) + 2 * region_page_size();
    region->fd = memfd_create("tensor", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    ck_assert(region->fd >= 0 && ftruncate(region->fd, (off_t)region->mapped) == 0 &&
              fcntl(region->fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    region->mapping = mmap(NULL, region->mapped, PROT_READ | PROT_WRITE, MAP_SHARED, region->fd, 0);
    ck_assert(region->mapping != MAP_FAILED);
    region->bytes = region->mapping + region_page_size();
    RIG_OK(rig, attnd_buffer_from_memfd(rig->client, region->fd, &region->host, &error));
}

void region_unmap(struct region *region)
{
    munmap(region->mapping, region->mapped);
    close(region->fd);
}

bool region_has_holes(const struct region *region)
{
    off_t start = (off_t)region_page_size(), end = (off_t)(region->mapped - region_page_size());

    return lseek(region->fd, 0, SEEK_DATA) == start && lseek(region->fd, start, SEEK_HOLE) == end;
}
