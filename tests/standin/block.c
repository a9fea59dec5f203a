#include "tests/standin/block.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>

#include "base/macros.h"
#include "tests/standin/access.h"
#include "tests/standin/fiber.h"
#include "tests/standin/lds.h"
#include "tests/standin/standin.h"

/* Not a power of two, or all the lanes' frames would compete for a few sets of the cache. */
#define STACK_BYTES (256 * KIB + 1152)
#define MAX_WAVES (BLOCK_MAX_THREADS / 32)

struct block block;
struct lane_place lane_place;

static struct fiber scheduler, fibers[BLOCK_MAX_THREADS];
static void (*awaited)(void); /* the step that the running wave's earlier lanes wait for */
static unsigned wave_first;   /* the running wave's first thread */

void block_abort(const char *format, ...)
{
    const struct kernel *kernel = block.launch->kernel;
    char text[256];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    standin_abort("%s of %s, block %u, wave %u, lane %u: %s", kernel->name, kernel->module_name,
                  lane_place.block, block.wave, block.lane, text);
}

void lane_trap(void)
{
    block_abort("trapped");
}

static void switch_to_first_of(struct fiber *from, uint64_t lanes)
{
    block.lane = (unsigned)__builtin_ctzll(lanes);
    lane_place.thread = wave_first + block.lane;
    if (from != &fibers[lane_place.thread])
        fiber_switch(from, &fibers[lane_place.thread]);
}

static void barrier_step(void)
{
}

/* Hands on to the next lane. After the last, the wave takes its step and starts again from its first. */
static void pass_on(void)
{
    struct fiber *self = &fibers[lane_place.thread];
    uint64_t later = block.active & (~1ULL << block.lane);

    if (later) {
        switch_to_first_of(self, later);
        return;
    }
    void (*step)(void) = awaited;
    awaited = NULL;
    if (!step || step == barrier_step) {
        fiber_switch(self, &scheduler);
        return;
    }
    step();
    switch_to_first_of(self, block.active);
}

void block_meet(void (*step)(void))
{
    if (awaited && awaited != step)
        block_abort("the wave's lanes have reached different instructions that each need them all");
    awaited = step;
    pass_on();
}

void lane_barrier(void)
{
    block_meet(barrier_step);
}

static void lane_end(void)
{
    block.active &= ~(1ULL << block.lane);
    pass_on();
}

static void block_run(const struct launch *launch)
{
    unsigned wave_size = launch->kernel->wave_size, waves = DIV_UP(launch->threads, wave_size);
    uint64_t active[MAX_WAVES] = {0};

    for (unsigned thread = 0; thread < launch->threads; thread++) {
        fiber_init(&fibers[thread], block.stacks + (thread + 1) * STACK_BYTES, launch->kernel->entry,
                   launch->arguments, launch->argument_bytes, lane_end);
        active[thread / wave_size] |= 1ULL << thread % wave_size;
    }
    lds_poison();
    for (uint64_t any = 1; any;) {
        any = 0;
        lds_pass_barrier();
        for (block.wave = 0; block.wave < waves; block.wave++) {
            block.active = active[block.wave];
            wave_first = block.wave * wave_size;
            lds_change_wave();
            if (block.active)
                switch_to_first_of(&scheduler, block.active);
            active[block.wave] = block.active;
            any |= block.active;
        }
    }
}

void block_run_all(const struct launch *launch)
{
    if (!block.stacks) {
        block.stack_bytes = BLOCK_MAX_THREADS * STACK_BYTES;
        block.stacks = mmap(NULL, block.stack_bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (block.stacks == MAP_FAILED)
            standin_abort("out of host memory");
    }
    block.launch = launch;
    lane_place = (struct lane_place){.arguments = launch->arguments};
    access_forget_regions();
    for (; lane_place.block < launch->blocks; lane_place.block++)
        block_run(launch);
}
