/* A page holds PAGE_ROWS tokens of one layer of a sequence. Each user has a pool for each size of page on
 * each device, so no page ever holds another user's old data. A pool grows by slabs, and gives a slab back as
 * soon as it is empty. All of it belongs to the device's worker. */
#pragma once

#include "daemon/account.h"
#include "daemon/device/device.h"

#define PAGE_ROWS 64
#define PAGE_ALIGNMENT 256

struct page {
    uint64_t address;
    unsigned refs; /* the sequences that share it */
    struct slab *slab;
    struct page *next_free;
};

/* Takes `count` pages with one reference each, or none at all. */
attnd_status pages_new(struct device *device, struct account *account, uint64_t page_bytes, size_t count,
                       struct page **pages, attnd_error *error);

void page_unref(struct page *page);
