/* ZLUDA is a CUDA library that runs on HIP. Its GPUs are HIP's, in the same order, and its device pointers
 * are hipMalloc()'s, so a program that it hosts can run the AMD kernels. Only its streams may differ. Any
 * thread. */
#pragma once

#include "proto/op/attnd_op.h"

struct zluda_object {
    int status;
    void *hip;
};

/* A zeroed one stands for no ZLUDA, and leaves streams as they are. */
struct zluda {
    bool is_active;
    struct zluda_object (*get_hip_object)(void *object, int kind); /* NULL if its streams are HIP's own */
};

/* Whether this process's CUDA library, which this may load, is ZLUDA. */
bool zluda_provides_cuda(unsigned ordinal);

void zluda_init(struct zluda *zluda);

/* Replaces one of the program's streams with HIP's. */
attnd_status zluda_unwrap_stream(const struct zluda *zluda, void **stream, attnd_error *error);
