/* Work is a job together with what a device needs to run it: where each of its tensors lies, and how far it
 * has got. The engine owns it; only its device's worker thread touches it. */
#pragma once

#include <string.h>

#include "kernels/lower.h"

enum memory_kind {
    MEMORY_HOST,     /* a client's shared memory, as mapped in this process */
    MEMORY_DEVICE,   /* the device's own */
    MEMORY_IMPORTED, /* a client's allocation on the same card */
    MEMORY_EXPORTED, /* the device's own, which clients can map */
};

/* A range of memory that one device knows. A device embeds this in a struct of its own. */
struct memory {
    enum memory_kind kind;
    uint64_t address;
    uint64_t bytes;
};

struct work {
    struct job job;
    struct extent extents[JOB_VIEWS]; /* by job_view_number() */
    struct memory *pinned[JOB_VIEWS]; /* the pinned host memory that holds each view, if any */
    bool profile;                     /* flush the device's cache first, and measure profile_ns */

    /* Set by prepare, from the job and the device alone. */
    uint64_t batch_key;     /* works with the same key can share a slice; 0: it runs alone */
    uint64_t cost_ns;       /* a rough estimate of the time that it takes */
    uint64_t scratch_bytes; /* device memory that it holds, from its first slice until release */
    void *state;            /* the device's */

    /* Set by the time a slice is reaped. */
    bool done; /* the outputs are in place, or `error` says why not */
    attnd_error error;
    uint64_t profile_ns;              /* kernels only, without copies to and from the host */
    uint64_t copy_in_ns, copy_out_ns; /* those copies, unless they were small enough to go with the launch */
};

/* Readies a work whose job and extents are filled for its first run. */
static inline void work_init(struct work *work, bool profile)
{
    memset(work->pinned, 0, sizeof work->pinned);
    work->profile = profile;
    work->batch_key = work->cost_ns = work->scratch_bytes = 0;
    work->profile_ns = work->copy_in_ns = work->copy_out_ns = 0;
    work->state = NULL;
    work->done = false;
    work->error.size = sizeof work->error;
    work->error.status = ATTND_OK;
}

#define SLICE_MAX_WORKS 32

/* One turn on a device: several short works whole, or the next part of one. How a work is batched or sliced
 * never changes a bit of its result. */
struct slice {
    struct work *works[SLICE_MAX_WORKS];
    unsigned count;
    bool urgent;        /* short or interactive: it should not wait behind the other slices in flight */
    uint64_t budget_ns; /* about how long a lone work may run before the rest is left for another slice */
    void *state;        /* the device's */
};
