#include "tests/standin/region.h"

#include "os/handle.h"

static struct list regions = {&regions, &regions};

struct region *region_add(enum region_kind kind, void *address, void *host, size_t bytes)
{
    struct region *region = malloc(sizeof(*region));

    if (!region)
        standin_abort("out of host memory");
    *region = (struct region){.kind = kind, .address = address, .host = host, .bytes = bytes, .fd = -1};
    list_append(&regions, &region->link);
    standin.objects++;
    standin.device_bytes += kind == REGION_DEVICE ? bytes : 0;
    standin.pinned_bytes += host ? bytes : 0;
    return region;
}

void region_remove(struct region *region)
{
    standin.objects--;
    standin.device_bytes -= region->kind == REGION_DEVICE ? region->bytes : 0;
    standin.pinned_bytes -= region->host ? region->bytes : 0;
    os_close(&region->fd);
    list_remove(&region->link);
    free(region);
}

struct region *region_on_card(const void *address, size_t bytes)
{
    list_for_each (struct region, region, &regions, link)
        if (bytes_within(address, bytes, region->address, region->bytes))
            return region;
    return NULL;
}

struct region *region_on_host(const void *host, size_t bytes)
{
    list_for_each (struct region, region, &regions, link)
        if (region->host && bytes_within(host, bytes, region->host, region->bytes))
            return region;
    return NULL;
}
