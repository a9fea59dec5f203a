/* The instruction sets that the kernels are built for, and which of them this processor runs. Any thread. */
#pragma once

#include "kernels/cpu/kernels.h"
#include "proto/op/attnd_op.h"

/* The environment variable that names the last set that may be used. */
#define CPU_ISA_VARIABLE "ATTND_CPU_ISA"

/* One build of the kernels, as used for one type. */
struct cpu_engine {
    const struct cpu_kernels *kernels;
    float products_per_ns; /* multiply-adds on one core, roughly */
};

struct cpu_isa {
    const char *name;
    struct cpu_engine floats;                 /* its products are of floats; it also decodes */
    struct cpu_engine by_type[TYPE_FP32 + 1]; /* where one is faster than that */
};

/* The best set that the processor, the operating system and CPU_ISA_VARIABLE allow. */
attnd_status cpu_isa_choose(const struct cpu_isa **isa, attnd_error *error);
