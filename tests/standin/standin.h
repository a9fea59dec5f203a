/* A stand-in for the HIP library, for tests. It runs the AMD kernels' C source on the host, and ends the
 * process with a message when a kernel or a caller does what a card would not forgive.
 *
 * The environment sets it up as it is loaded; docs/amd.md lists the variables. A test that links it may also
 * use `standin` directly, while no other thread is in a HIP call. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define STANDIN_EXPORT __attribute__((visibility("default")))
#define STANDIN_MAX_DEVICES 8

struct standin_device {
    char arch[32];
    bool integrated;
};

struct standin {
    struct standin_device devices[STANDIN_MAX_DEVICES];
    unsigned device_count;
    int version;           /* as hipRuntimeGetVersion() gives it */
    unsigned processors;   /* compute units of each device */
    uint64_t memory_bytes; /* of all devices together */

    /* Each of these counts down, and strikes once, as it reaches 0. */
    uint64_t fail_in;   /* calls */
    uint64_t fault_in;  /* kernels */
    uint64_t hang_in;   /* kernels */
    uint64_t skip_in;   /* kernels */
    uint64_t spoil_in;  /* kernels */
    char fail_name[64]; /* if not empty, fail_in counts only calls of this function */
    int fail_error;

    bool lost; /* a kernel has faulted, so every call fails */
    uint64_t calls, launches;
    uint64_t objects; /* live allocations, registrations, mappings, streams, events and modules */
    uint64_t device_bytes, pinned_bytes;

    const char *comgr;   /* a library that must load by this name, or no device is shown; or NULL */
    bool old_kernel;     /* cannot share memory by descriptor */
    bool in_tree_driver; /* cannot share memory in the legacy IPC mode */
    bool verbose;        /* says on stderr what it takes on the card */
    bool skips_mappings; /* hipMemMap() fails, and reports success all the same */
    bool is_capturing; /* a blocking stream captures a graph, in global mode; what would spoil that aborts */
};

extern STANDIN_EXPORT struct standin standin;

static inline int standin_version(int major, int minor)
{
    return major * 10000000 + minor * 100000;
}

static inline bool standin_strikes(uint64_t *countdown)
{
    if (*countdown == 0)
        return false;
    return --*countdown == 0;
}

/* Writes to stderr, if `verbose` is set. */
void standin_say(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* One of HIP's own variables, or of the stand-in's. */
uint64_t standin_number(const char *name, uint64_t fallback);

_Noreturn void standin_abort(const char *format, ...) __attribute__((format(printf, 1, 2)));
