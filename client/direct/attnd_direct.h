/* libattnd-direct: attnd's GPU kernels launched by this process on its own stream, with no daemon.
 *
 * It takes the same attnd_op as libattnd, with each tensor's device pointer in `data`. A call returns
 * ATTND_OK or the reason why not, and explains in `error`, which may be NULL. Any thread may use an
 * attnd_direct at any time, short of closing it. The library starts no thread and prints nothing. */
#ifndef ATTND_DIRECT_H
#define ATTND_DIRECT_H

#include "attnd_op.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A workspace's address is a multiple of this, as is that of every allocation from HIP or CUDA. */
#define ATTND_WORKSPACE_ALIGNMENT 256

/* The library's version, such as "0.1.0". */
ATTND_API const char *attnd_direct_version(void);

/* One GPU, and the kernels that have been loaded onto it. */
typedef struct attnd_direct attnd_direct;

typedef struct attnd_direct_options {
    uint32_t size;
    bool portable;           /* keep Hopper's own kernels out */
    const char *device;      /* "hip:N" or "cuda:N", by the runtime's numbering; NULL: its first */
    const char *hip_library; /* NULL: the one that this process has loaded, or else the installed one */
} attnd_direct_options;

/* `options` may be NULL. On CUDA, kernels run in the calling thread's context if that is on the GPU, and else
 * in the primary one, which is the CUDA runtime's. If the CUDA library is ZLUDA, or the device is "zluda:N",
 * the AMD kernels run on the program's CUDA pointers and streams.
 *
 * It runs a self-test, and fails with ATTND_SYSTEM if the card gets that wrong. A stream may be capturing. */
ATTND_API attnd_status attnd_direct_open(const attnd_direct_options *options, attnd_direct **direct,
                                         attnd_error *error);

/* What was launched must have ended, and graphs that captured it must not be replayed. NULL is allowed. */
ATTND_API void attnd_direct_close(attnd_direct *direct);

/* Says whether the op would run, and how much workspace it needs, which is often none. The answer depends on
 * how each tensor's `data` is aligned and not on where it lies; NULL stands for a new allocation. */
ATTND_API attnd_status attnd_direct_plan(attnd_direct *direct, const attnd_op *op, uint64_t *workspace_bytes,
                                         attnd_error *error);

/* Puts the op on `stream`, a hipStream_t or cudaStream_t of the GPU, and returns without waiting. The structs
 * may go at once. The workspace is device memory with any contents, which the op uses until it ends.
 *
 * The stream may be capturing a graph. The thread's current GPU is left as it was. */
ATTND_API attnd_status attnd_direct_launch(attnd_direct *direct, const attnd_op *op, void *stream,
                                           void *workspace, uint64_t workspace_bytes, attnd_error *error);

/* Maps a slab from attnd_slab_open() on the GPU, and checks that the mapping shows the slab's bytes. After
 * any failure, copy the pages instead. It waits for the default stream, so no stream may be capturing.
 *
 * An op reaches pages in any slabs through an int64 block_table, whose entries are their addresses divided by
 * ATTND_PAGE_ALIGNMENT. k and v then describe one page, with `offset` in place of `data`: see
 * docs/sharing.md. */
ATTND_API attnd_status attnd_direct_map(attnd_direct *direct, const attnd_slab *slab, void **address,
                                        attnd_error *error);

/* The kernels that use it must have ended. NULL is allowed. Closing `direct` unmaps all. */
ATTND_API void attnd_direct_unmap(attnd_direct *direct, void *address);

typedef struct attnd_range {
    const void *data;
    uint64_t bytes;
} attnd_range;

/* Puts one kernel on `stream` that writes a checksum of each range to `sums`. It tells whether a model's
 * weights have changed since their digest was made, but cannot be that digest: it is not cryptographic, and
 * another release may give other sums. Both arrays and the ranges are in device memory. A range is read by
 * one block, so cut large tensors into ranges of about 1 MiB. */
ATTND_API attnd_status attnd_direct_checksum(attnd_direct *direct, const attnd_range *ranges, uint64_t count,
                                             uint64_t *sums, void *stream, attnd_error *error);

#ifdef __cplusplus
}
#endif

#endif
