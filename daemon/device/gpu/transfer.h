/* A transfer moves one stage between the host and the card, by the cheapest means that its memory allows. It
 * belongs to its GPU work. */
#pragma once

#include "daemon/device/gpu/mapping.h"
#include "daemon/device/gpu/slot.h"
#include "daemon/device/gpu/stage.h"

struct transfer {
    struct stage stage;
    const struct mapping *pinned; /* NULL: through the bounce area */
    unsigned view;                /* its number in the job */
    uint8_t access;
    uint64_t moved; /* in the present direction */

    /* The part that is on its way to the bounce area. */
    const char *readback;
    uint64_t readback_bytes;
};

/* Packs `view`, whose address becomes the stage's origin. */
void transfer_plan(struct transfer *transfer, struct view *view, unsigned number, const struct extent *extent,
                   struct memory *pinned);

/* Roughly, by way of device memory. */
uint64_t transfer_cost_ns(const struct transfer *transfer);

/* Puts the whole stage in the bounce area, and returns where kernels find it. An output stays there, since a
 * write across the bus holds nobody up. An input goes on to the mirror: a read across it is not cached, and
 * every block waits for its own. */
uint64_t transfer_stage_inline(struct transfer *transfer, struct gpu_slot *slot);

/* These enqueue the next part, as far as the slot and `budget_ns` allow, and take its time off that. They
 * return whether it was the last. */
bool transfer_send(struct transfer *transfer, struct gpu_slot *slot, uint64_t *budget_ns);
bool transfer_fetch(struct transfer *transfer, struct gpu_slot *slot, uint64_t *budget_ns);

/* After a slice that succeeded: writes the part that was read back to the host's tensor. */
void transfer_deliver(struct transfer *transfer);
