/* A GPU work is the device's state for one work: the job with addresses that the card can reach, its plan,
 * and a stage for each tensor in host memory. It belongs to its device's thread.
 *
 * An inline work runs whole in one slice, alone or in a batch, and its stages lie in the slot's bounce area.
 * Any other has its stages in device memory, and goes through three phases in as many slices as they need:
 * inputs to the card, kernels, outputs to the host. */
#pragma once

#include "daemon/device/gpu/slot.h"

/* Short enough that a decode step behind two of these still answers within a millisecond. */
#define GPU_SLICE_NS 300000

/* Fills in what daemon/device/work.h says that prepare sets. */
attnd_status gpu_work_prepare(const struct card *card, struct work *work, attnd_error *error);
attnd_status gpu_work_take_scratch(struct pool *pool, struct work *work, attnd_error *error);
void gpu_work_release(struct pool *pool, struct work *work);

/* Enqueues a slice on a slot that has begun. A timed work first writes `flush_bytes`. */
void gpu_work_launch(struct gpu_slot *slot, const struct slice *slice, uint64_t flush_bytes);

/* Once the slot's slice has ended, delivers what it brought back and sets the works' outcomes. */
void gpu_work_complete(struct gpu_slot *slot, const struct slice *slice);
