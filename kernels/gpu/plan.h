/* Host code that turns jobs into kernel launches. It knows the kernels and nothing of drivers, streams or
 * staging: every address in a job is one that the card can reach. It keeps no state, so any thread may call
 * it. */
#pragma once

#include "kernels/job.h"
#include "proto/op/attnd_op.h"

enum gpu_family {
    GPU_CDNA2,
    GPU_CDNA3,
    GPU_CDNA4,
    GPU_RDNA2,
    GPU_RDNA3, /* and 3.5 */
    GPU_RDNA4,
    GPU_AMPERE, /* sm_80 and later, and Hopper when its own kernels are kept out */
    GPU_HOPPER,
};

struct gpu_target {
    enum gpu_family family;
    uint32_t processors;   /* compute units or multiprocessors */
    uint32_t shared_bytes; /* the most shared memory that a block may have */
};

/* A one-dimensional launch of a kernel that takes one struct by value. */
struct gpu_launch {
    const char *module; /* as in modules.h */
    const char *kernel;
    uint32_t blocks; /* blocks * threads is below 2^32, which is HIP's limit */
    uint32_t threads;
    uint32_t shared_bytes; /* dynamic */
    const void *arguments;
    size_t argument_bytes; /* at most 4096 */
    const char *companion; /* a module to load when this one is loaded, or NULL */
};

/* A tiled view of 16-bit or fp32 elements for Hopper's copy engine, innermost axis first. */
struct gpu_tensor_map {
    uint64_t address;
    uint32_t type; /* enum element_type */
    uint32_t rank;
    uint64_t shape[5];
    uint64_t stride_bytes[5]; /* [0] is not used */
    uint32_t box[5];
    uint32_t swizzle_bytes; /* 0, 32, 64 or 128 */
};

#define GPU_COUNTERS 16384

/* A stream, of the device layer. What is put on it runs in order. After a failure, later calls do
 * nothing, so a plan need not check each. */
struct gpu_stream {
    void (*launch)(struct gpu_stream *stream, const struct gpu_launch *launch);
    void (*zero)(struct gpu_stream *stream, uint64_t address, uint64_t bytes);
    /* Returns where later launches of this call find a copy of `data`. Only for batches of several jobs: a
     * lone job travels in the kernel's arguments, so that it can be captured in a graph. */
    uint64_t (*upload)(struct gpu_stream *stream, const void *data, size_t bytes);
    void (*encode_tensor_map)(struct gpu_stream *stream, const struct gpu_tensor_map *map,
                              unsigned char encoded[128]);
    /* GPU_COUNTERS uint64_t of device memory that no other stream uses, or 0 if there are none. They are zero
     * when a launch starts, and it leaves them so. */
    uint64_t counters;
    /* If there are none, decode can count in its workspace instead, from this number up. It must be random,
     * so that the workspace's old contents do not pass for a counter. With 0, it takes a second launch. */
    uint64_t counter_base;
};

/* How a job will run. It follows from the target and the job's shapes, strides, options and the alignment of
 * its addresses, never from the addresses themselves or from other jobs. */
struct gpu_plan {
    const struct gpu_method *method;
    uint64_t batch_key; /* plans with the same key can share launches; 0: it runs alone */
    uint64_t cost_ns;
    uint64_t least_ns; /* the longest part that no budget can cut, such as one block; 0: none is long */
    uint64_t workspace_bytes;
};

/* A job on its way through its plan. */
struct gpu_run {
    const struct job *job;
    const struct gpu_plan *plan;
    uint64_t workspace; /* aligned to 256; it holds another client's old data, which must reach no output */
    uint64_t cursor[2]; /* the method's; zero at the start */
    bool done;
};

/* One way to run some kinds of job: a family of kernels and the launches that they need. */
struct gpu_method {
    /* Fills the plan, all but `method`, and returns true if the method suits the job. */
    bool (*plan)(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan);
    /* Enqueues several runs with one batch_key whole, or about `budget_ns` more of a lone run. */
    void (*enqueue)(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *runs,
                    unsigned count, uint64_t budget_ns);
    uint32_t features; /* enum feature; it is offered no job that has others */
};

/* Picks the first method that suits the job. */
attnd_status gpu_plan_job(const struct gpu_target *target, const struct job *job, struct gpu_plan *plan,
                          attnd_error *error);

/* Calls the runs' method, and then gpu_finish_enqueue() for each run that is done. */
void gpu_enqueue(const struct gpu_target *target, struct gpu_stream *stream, struct gpu_run *runs,
                 unsigned count, uint64_t budget_ns);
