#include "tests/op/region.h"

#include <check.h>

#include "base/macros.h"

size_t region_page_size(void)
{
    return 4 * KIB;
}

void region_map(struct rig *rig, struct region *region)
{
    region->mapped = ROUND_UP(region->size, region_page_size()) + 2 * region_page_size();
    RIG_OK(rig, attnd_buffer_new(rig->client, region->mapped, &region->host, &error));
    region->mapping = attnd_buffer_data(region->host);
    region->bytes = region->mapping + region_page_size();
}

/* The buffer goes with its client. */
void region_unmap(struct region *region)
{
    (void)region;
}

bool region_has_holes(const struct region *region)
{
    (void)region;
    return false;
}
