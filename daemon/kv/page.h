/* A page holds PAGE_ROWS tokens of one layer of a sequence. Each user has a pool for each kind of page on
 * each device, so no page ever holds another user's old data. A pool grows by slabs, and gives a slab back as
 * soon as it is empty and no client has it open. All of it belongs to the device's worker. */
#pragma once

#include "daemon/account.h"
#include "daemon/device/device.h"

#define PAGE_ROWS ATTND_PAGE_TOKENS
#define PAGE_ALIGNMENT ATTND_PAGE_ALIGNMENT

/* What names a pool. */
struct page_kind {
    struct device *device;
    struct account *account;
    uint64_t bytes;
    bool is_mappable; /* its slabs are exported, where the device can do that */
};

struct page {
    uint64_t address;
    unsigned refs; /* the sequences that share it, and the prefix cache */
    struct slab *slab;
    struct page *next_free;
};

/* Takes `count` pages with one reference each, or none at all. Those of a new slab come in the order of their
 * addresses. */
attnd_status pages_new(const struct page_kind *kind, size_t count, struct page **pages, attnd_error *error);

static inline struct page *page_ref(struct page *page)
{
    page->refs++;
    return page;
}

/* NULL is allowed. */
void page_unref(struct page *page);

/* As a client names it. */
attnd_page page_place(const struct page *page);

/* A slab that a client may have mapped. The daemon keeps it and its descriptor until slab_close(). */
struct open_slab {
    struct slab *slab;
    os_handle fd;
    uint64_t bytes;
};

attnd_status slab_open(const struct page_kind *kind, uint64_t id, struct open_slab *open, attnd_error *error);
void slab_close(struct slab *slab);
