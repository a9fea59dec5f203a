#include "daemon/kv/page_copier.h"

void page_copier_init(struct page_copier *copier, const struct page_kind *kind, enum copy_direction direction,
                      struct memory *pinned, attnd_error *error)
{
    *copier = (struct page_copier){
        .kind = kind, .copies = {direction, copier->list, 0, pinned}, .status = ATTND_OK, .error = error};
}

/* No copy may span two allocations, though they adjoin. Within the device, only one side's slab is known. */
static bool page_copier_extend(struct page_copier *copier, const struct page *page, struct byte_copy next)
{
    if (copier->copies.count == 0 || copier->copies.direction == COPY_WITHIN_DEVICE ||
        page->slab != copier->last_slab)
        return false;

    struct byte_copy *last = &copier->list[copier->copies.count - 1];
    if (last->to + last->bytes != next.to || last->from + last->bytes != next.from)
        return false;
    last->bytes += next.bytes;
    return true;
}

void page_copier_add(struct page_copier *copier, const struct page *page, uint64_t other)
{
    const struct byte_copy next = copier->copies.direction == COPY_TO_DEVICE
                                      ? (struct byte_copy){page->address, other, copier->kind->bytes}
                                      : (struct byte_copy){other, page->address, copier->kind->bytes};

    if (page_copier_extend(copier, page, next))
        return;
    if (copier->copies.count == ARRAY_SIZE(copier->list))
        page_copier_finish(copier);
    copier->list[copier->copies.count++] = next;
    copier->last_slab = page->slab;
}

attnd_status page_copier_finish(struct page_copier *copier)
{
    struct device *device = copier->kind->device;

    if (copier->status == ATTND_OK && copier->copies.count > 0)
        copier->status = device->ops->copy(device, &copier->copies, copier->error);
    copier->copies.count = 0;
    return copier->status;
}
