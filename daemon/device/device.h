/* A device runs work on one GPU or on the CPU. One worker thread opens it, calls it and closes it; other
 * threads may read only `info` and `index`, which never change.
 *
 * A work's life: prepare, then launch and reap until it is done or given up, then release. */
#pragma once

#include "daemon/device/work.h"
#include "os/handle.h"

/* While one slice is answered and the next prepared, two keep the card busy: one's tail overlaps the other's
 * start. More would make batches small, and put more work ahead of an urgent op. */
#define GPU_DEPTH 3

struct device_info {
    char name[32]; /* "cpu", "hip:0", "cuda:0" */
    char model[128];
    char arch[32];
    char runtime[32]; /* "HIP 6.3"; empty for the CPU */
    char pci_address[32];
    uint64_t memory_bytes;
    bool shares_host_memory;  /* computes in pinned host memory with no copy */
    bool is_integrated;       /* a GPU that does so */
    bool pinning_needs_trust; /* a client that changes pinned pages can stall the whole device */
    uint64_t pin_from_bytes;  /* host buffers this large are worth pinning; UINT64_MAX: none are */
    uint64_t export_granule;  /* exported memory comes in multiples of this; 0: there is none */
    uint64_t slice_ns;        /* how long a slice should be when others are waiting */
    unsigned depth;           /* how many slices may be in flight; if several, one more that is urgent */
};

/* A client's GPU allocation. */
struct import {
    os_handle fd; /* stays the caller's; OS_NO_HANDLE: use ipc_handle */
    unsigned char ipc_handle[64];
    uint64_t bytes; /* as claimed: the device must check it */
};

enum copy_direction {
    COPY_TO_DEVICE,
    COPY_TO_HOST,
    COPY_WITHIN_DEVICE,
};

/* Each side lies within one allocation. */
struct byte_copy {
    uint64_t to, from, bytes;
};

struct byte_copies {
    enum copy_direction direction;
    const struct byte_copy *list;
    size_t count;
    struct memory *pinned; /* that holds the host's side of all of them, if any */
};

struct device {
    const struct device_ops *ops;
    struct device_info info;
    unsigned index; /* among the daemon's devices; its opener sets it */
};

/* ATTND_DEVICE from any call, or in a work's error, means that the device is lost: the daemon fails what is
 * in flight and exits without calling it again. Any other failure leaves it usable. */
struct device_ops {
    /* Zeroed by the time that any later slice runs, and aligned to 256 bytes. */
    attnd_status (*allocate)(struct device *device, uint64_t bytes, struct memory **memory,
                             attnd_error *error);
    /* Zeroed memory that other processes can map by `fd`, which is the caller's. Needs an export_granule. */
    attnd_status (*allocate_exported)(struct device *device, uint64_t bytes, struct memory **memory,
                                      os_handle *fd, attnd_error *error);
    /* Pins host memory. Work on memory that is not pinned still runs, staged. NULL if never worth it. */
    attnd_status (*pin)(struct device *device, void *host, uint64_t bytes, struct memory **memory,
                        attnd_error *error);
    /* NULL if the device cannot import. Any thread may call it, since an IPC handle can take seconds to fail.
     */
    attnd_status (*import)(struct device *device, const struct import *import, struct memory **memory,
                           attnd_error *error);
    /* Undoes any of the four. No slice in flight uses the memory. */
    void (*free)(struct device *device, struct memory *memory);
    /* Gives pooled memory back to the system. Called when the device has been idle for a while. */
    void (*trim)(struct device *device);
    /* Copies beside the slices in flight, and waits for that. None of them writes what it touches. */
    attnd_status (*copy)(struct device *device, const struct byte_copies *copies, attnd_error *error);

    /* Plans a work or says why it cannot run. It touches no tensor and takes no device memory. */
    attnd_status (*prepare)(struct device *device, struct work *work, attnd_error *error);
    /* Takes a prepared work's scratch memory now, while a refusal can still be remedied. Otherwise, or if
     * this is NULL, its first slice does. */
    attnd_status (*take_scratch)(struct device *device, struct work *work, attnd_error *error);
    /* Starts a slice, or runs it. Several works share a batch_key and have not been launched before. A work
     * is in one slice at a time. A failure is reported in the works when the slice is reaped. */
    void (*launch)(struct device *device, struct slice *slice);
    /* Whether a launched slice has ended. Never blocks; the engine polls, and keeps the hang deadline. */
    bool (*reap)(struct device *device, struct slice *slice);
    /* Frees what a prepared work holds, whether it ran whole, in part or not at all. */
    void (*release)(struct device *device, struct work *work);

    void (*close)(struct device *device);
};

enum device_backend {
    BACKEND_CPU,
    BACKEND_HIP,
    BACKEND_CUDA,
};

struct device_options {
    bool portable;           /* keep Hopper's own kernels out */
    bool exports_nothing;    /* so that clients copy pages, and the runtime's virtual memory is not used */
    const char *hip_library; /* NULL: search for it */
    unsigned cpu_threads;    /* 0: one for each core that this process may use */
};

attnd_status cpu_device_open(const struct device_options *options, struct device **device,
                             attnd_error *error);

/* How many GPUs a runtime shows, supported or not; or why it has none to show, with the remedy. */
attnd_status gpu_device_count(enum device_backend backend, const struct device_options *options,
                              unsigned *count, attnd_error *error);

/* Fails for a chip that is not supported. It does not open the GPU. */
attnd_status gpu_device_is_integrated(enum device_backend backend, unsigned ordinal,
                                      const struct device_options *options, bool *is_integrated,
                                      attnd_error *error);

/* The ordinal of the GPU at a PCI address. */
attnd_status gpu_device_find(enum device_backend backend, const struct device_options *options,
                             const char *pci_address, unsigned *ordinal, attnd_error *error);

attnd_status gpu_device_open(enum device_backend backend, unsigned ordinal,
                             const struct device_options *options, struct device **device,
                             attnd_error *error);
