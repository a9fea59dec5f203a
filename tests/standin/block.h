/* Runs a launch's blocks in order. In a block, one wave runs until it reaches a barrier, and then the next.
 * Only the card's thread is here. */
#pragma once

#include <stddef.h>

#include "tests/standin/lane.h"

#define LAUNCH_MAX_ARGUMENT_BYTES 4096
#define BLOCK_MAX_THREADS 1024

struct kernel {
    char module_name[64], name[64];
    const struct standin_module *module;
    void *entry;
    unsigned wave_size;
};

struct launch {
    const struct kernel *kernel;
    uint32_t blocks, threads, shared_bytes;
    size_t argument_bytes;
    _Alignas(16) char arguments[LAUNCH_MAX_ARGUMENT_BYTES];
};

struct block {
    const struct launch *launch;
    unsigned wave, lane; /* that is running */
    uint64_t active;     /* lanes of that wave */
    char *stacks;
    size_t stack_bytes; /* of all lanes together */
};

extern struct block block;

void block_run_all(const struct launch *launch);

/* Waits until the wave's other lanes are here too. `step` is then called once, before any goes on. */
void block_meet(void (*step)(void));

/* Ends the process, naming the kernel and the lane. */
_Noreturn void block_abort(const char *format, ...) __attribute__((format(printf, 1, 2)));
