/* A driver is a GPU runtime, opened at run time, as one table of calls. HIP's driver-style functions and
 * CUDA's agree in their arguments, flags and error codes nearly everywhere, so most entries are the runtime's
 * own functions; struct runtime holds what differs. A driver never changes once it is open, so any thread may
 * use it. It is never unloaded, because neither runtime survives that. */
#pragma once

#include "kernels/gpu/plan.h"
#include "os/gpu.h"
#include "os/handle.h"

enum driver_code {
    DRIVER_OK = 0,
    DRIVER_INVALID_VALUE = 1,
    DRIVER_OUT_OF_MEMORY = 2,
    DRIVER_NO_DEVICE = 100,
    DRIVER_UNCORRECTABLE = 214,
    DRIVER_NOT_READY = 600,
    DRIVER_ILLEGAL_ADDRESS = 700,
    DRIVER_LAUNCH_TIMEOUT = 702,
    DRIVER_CONTEXT_DESTROYED = 709,
    DRIVER_ASSERT = 710,
    DRIVER_FIRST_EXCEPTION = 714, /* from here to DRIVER_LAUNCH_FAILURE, each is a fault in a kernel */
    DRIVER_LAUNCH_FAILURE = 719,
    DRIVER_NOT_SUPPORTED = 801,
    DRIVER_CAPTURE_UNSUPPORTED = 900,
};

enum driver_flag {
    DRIVER_STREAM_NON_BLOCKING = 1,
    DRIVER_EVENT_UNTIMED = 2,
    DRIVER_HOST_MAPPED = 2,
    DRIVER_IPC_LAZY_PEER_ACCESS = 1,
    DRIVER_ALLOCATION_PINNED = 1,
    DRIVER_HANDLE_FD = 1,
    DRIVER_LOCATION_DEVICE = 1,
    DRIVER_ACCESS_READ_WRITE = 3,
    DRIVER_CAPTURE_RELAXED = 2,
};

struct driver_ipc_handle {
    unsigned char bytes[64];
};

struct driver_access {
    int location, ordinal, flags;
};

struct driver_allocation {
    int type, handle_type, location, ordinal;
    uint64_t unused[2];
};

/* Each call returns an enum driver_code. */
struct driver {
    const struct runtime *runtime;
    int version;
    char release[32]; /* "HIP 6.3" */

    int (*init)(unsigned flags);
    int (*get_version)(int *version);
    int (*get_count)(int *count);
    int (*get_name)(char *name, int capacity, int ordinal);
    int (*get_pci_address)(char *address, int capacity, int ordinal);
    int (*get_memory)(size_t *bytes, int ordinal);
    int (*get_attribute)(int *value, int attribute, int ordinal);
    int (*get_priorities)(int *least, int *greatest);

    int (*allocate)(uint64_t *address, size_t bytes);
    int (*free)(uint64_t address);
    int (*host_allocate)(void **host, size_t bytes, unsigned flags);
    int (*host_free)(void *host);
    int (*host_register)(void *host, size_t bytes, unsigned flags);
    int (*host_unregister)(void *host);
    int (*host_address)(uint64_t *address, void *host, unsigned flags);

    int (*stream_create)(void **stream, unsigned flags, int priority);
    int (*stream_destroy)(void *stream);
    int (*stream_query)(void *stream);
    int (*stream_synchronize)(void *stream);
    int (*stream_wait)(void *stream, void *event, unsigned flags);
    int (*copy_in)(uint64_t to, const void *from, size_t bytes, void *stream);
    int (*copy_out)(void *to, uint64_t from, size_t bytes, void *stream);
    int (*fill)(uint64_t address, unsigned char value, size_t bytes, void *stream);

    int (*event_create)(void **event, unsigned flags);
    int (*event_destroy)(void *event);
    int (*event_record)(void *event, void *stream);
    int (*event_query)(void *event);
    int (*event_elapsed)(float *milliseconds, void *start, void *end);

    int (*module_load)(void **module, const void *code);
    int (*module_unload)(void *module);
    int (*module_function)(void **function, void *module, const char *name);
    int (*launch)(void *function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z, unsigned threads_x,
                  unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void *stream,
                  void **arguments, void **extra);

    int (*ipc_open)(uint64_t *address, struct driver_ipc_handle handle, unsigned flags);
    int (*ipc_close)(uint64_t address);
    int (*get_range)(uint64_t *base, size_t *bytes, uint64_t address);

    /* NULL in a runtime that lacks them. If handle_import is there, so are those after it. */
    int (*clear_error)(void);
    int (*exchange_capture_mode)(int *mode);
    int (*stream_write)(void *stream, uint64_t address, uint32_t value, unsigned flags);
    int (*handle_create)(uint64_t *handle, size_t bytes, const struct driver_allocation *allocation,
                         uint64_t flags);
    int (*handle_export)(void *shared, uint64_t handle, int type, uint64_t flags);
    int (*handle_import)(uint64_t *handle, void *shared, int type);
    int (*handle_release)(uint64_t handle);
    int (*range_reserve)(uint64_t *address, size_t bytes, size_t alignment, uint64_t hint, uint64_t flags);
    int (*range_free)(uint64_t address, size_t bytes);
    int (*range_map)(uint64_t address, size_t bytes, size_t offset, uint64_t handle, uint64_t flags);
    int (*range_unmap)(uint64_t address, size_t bytes);
    int (*range_allow)(uint64_t address, size_t bytes, const struct driver_access *access, size_t count);

    struct {
        const char *(*error_text)(int code);
        int (*get_device)(int *ordinal);
        int (*set_device)(int ordinal);
        int (*is_capturing)(void *stream, int *status);
        int (*get_properties)(void *properties, int ordinal);
        int (*get_properties_before_6)(void *properties, int ordinal);
    } hip;

    struct {
        int (*error_text)(int code, const char **text);
        int (*context_retain)(void **context, int ordinal);
        int (*context_release)(int ordinal);
        int (*context_get)(void **context);
        int (*context_set)(void *context);
        int (*context_device)(int *ordinal);
        int (*set_function_attribute)(void *function, int attribute, int value);
        int (*encode_tensor_map)(void *map, int type, uint32_t rank, uint64_t address, const uint64_t *shape,
                                 const uint64_t *stride_bytes, const uint32_t *box, const uint32_t *steps,
                                 int interleave, int swizzle, int promotion, int fill);
    } cuda;
};

/* What a runtime says of one GPU. */
struct chip {
    char arch[32];
    const char *code_arch; /* the modules that it runs, as in modules.h */
    struct gpu_target target;
    bool integrated;
};

/* What makes a GPU the current one for a thread. */
struct context {
    int ordinal;
    void *handle;  /* CUDA's */
    bool retained; /* ours to release */
};

struct driver_symbol {
    const char *name;
    size_t offset; /* in struct driver */
    bool optional;
};

#define DRIVER_MUST(field, name) {#name, offsetof(struct driver, field), false},
#define DRIVER_MAY(field, name) {#name, offsetof(struct driver, field), true},

/* What is peculiar to HIP or to CUDA. The functions that return an int return an enum driver_code. */
struct runtime {
    const char *name;  /* "hip", as in a device's name */
    const char *title; /* "HIP" */
    const struct os_gpu_library *library;
    const char *ipc_advice;              /* for a handle that does not open */
    const struct driver_symbol *symbols; /* up to one with no name */
    int oldest_version;
    int minor_step; /* what a minor release adds to the version; a major one adds a hundred times that */
    unsigned bounce_flags;     /* for host memory that both sides see at once */
    bool mirrors_pinned_pages; /* in place of locking them, so that a change to one pauses every queue */

    const char *(*error_text)(const struct driver *driver, int code);
    /* The likeliest reason, on this machine, for finding no GPU, with its remedy. */
    const char *(*why_no_gpu)(void);
    /* Given the code with which it showed no GPU: whether the machine has one that it should have shown. */
    bool (*misses_gpu)(int code);
    /* Refuses a chip that no kernel was written for. */
    attnd_status (*describe)(const struct driver *driver, int ordinal, bool portable, struct chip *chip,
                             attnd_error *error);

    /* Takes the thread's context if that is on this GPU, and else the one that the whole process shares. */
    int (*context_open)(const struct driver *driver, int ordinal, struct context *context);
    /* Called only if the context was retained. */
    void (*context_close)(const struct driver *driver, const struct context *context);
    int (*context_swap)(const struct driver *driver, const struct context *next, struct context *previous);

    int (*launch)(const struct driver *driver, void *function, const struct gpu_launch *launch, void *stream);

    /* Fails if the allocation is known to be shorter than `bytes`; mapping it fails otherwise. Gives
     * DRIVER_NOT_SUPPORTED if the runtime or the kernel cannot import at all. */
    int (*import_fd)(const struct driver *driver, int ordinal, os_handle fd, uint64_t bytes,
                     uint64_t *handle);
    /* Whether memory that is made for export can be relied on, if the calls for it are there. */
    bool (*can_export)(const struct driver *driver, int ordinal);
    /* Undoes a range_map() that reported success, after access to the range could not be set. */
    void (*undo_map)(const struct driver *driver, uint64_t address, uint64_t bytes);
    int (*import_ipc)(const struct driver *driver, struct driver_ipc_handle handle, uint64_t *address);
    /* NULL if a kernel may have any amount of shared memory without asking. */
    int (*allow_shared)(const struct driver *driver, void *function, uint32_t bytes);
    /* NULL if no chip has a use for one. */
    int (*encode_tensor_map)(const struct driver *driver, const struct gpu_tensor_map *map,
                             unsigned char encoded[128]);
};

extern const struct runtime hip_runtime, cuda_runtime;

/* Sets HIP's variables for a process that runs only attnd's kernels, but for those that the user has set.
 * Call it before HIP is opened, and before any other thread starts. */
void hip_tune_environment(void);

/* Opens `library`; if that is NULL, the copy of the runtime that this process has loaded, or else the first
 * that is found. Fails unless the runtime shows a GPU: with ATTND_SYSTEM if there is one that it should show.
 */
attnd_status driver_open(struct driver *driver, const struct runtime *runtime, const char *library,
                         unsigned *gpus, attnd_error *error);

/* Whether this process has loaded the runtime. */
bool driver_is_loaded(const struct runtime *runtime);

/* The copy that this process has loaded, or else the installed one, or NULL. */
struct library *driver_find_library(const struct runtime *runtime);

attnd_status driver_attribute(const struct driver *driver, int ordinal, int attribute, int *value,
                              attnd_error *error);

attnd_status driver_fail(const struct driver *driver, int code, const char *action, attnd_error *error)
    __attribute__((cold));

/* A call's code as a status: ATTND_DEVICE if the GPU is lost. `action` completes "cannot ...". */
static inline attnd_status driver_check(const struct driver *driver, int code, const char *action,
                                        attnd_error *error)
{
    return code == DRIVER_OK ? ATTND_OK : driver_fail(driver, code, action, error);
}
